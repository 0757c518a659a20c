//! Synchronisation through words of shared memory. Zero is the first state of each.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, compiler_fence, fence};

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

/// About a microsecond. A holder that takes longer may have lost its CPU.
const SPINS_PER_YIELD: u32 = 64;
const SPINS_PER_CHECK: u32 = 1 << 16;

/// A lock that is held only while memory is updated. Its word is the holder's pid.
pub struct SpinLock<'a>(&'a AtomicU64);

impl<'a> SpinLock<'a> {
    /// Takes it for the process `pid`, which is this one, until the result is dropped.
    #[inline(always)]
    pub fn take(word: &'a AtomicU64, pid: u32) -> Self {
        // Acquire, with the Release in `drop`.
        if word.compare_exchange(0, pid.into(), Acquire, Relaxed).is_err() {
            Self::contend(word, pid);
        }
        Self(word)
    }

    #[cold]
    fn contend(word: &AtomicU64, pid: u32) {
        let is_dead = |holder| Pid::from_raw(holder as i32).is_none_or(|it| test_kill_process(it) == Err(Errno::SRCH));
        for spins in (1..=SPINS_PER_CHECK).cycle() {
            let holder = word.load(Relaxed);
            // A dead holder is passed over, and its death is reported by whatever waits for that rank next.
            let is_free = holder == 0 || (spins == SPINS_PER_CHECK && is_dead(holder));
            // Acquire, with the Release in `drop`.
            if is_free && word.compare_exchange(holder, pid.into(), Acquire, Relaxed).is_ok() {
                return;
            }
            if spins.is_multiple_of(SPINS_PER_YIELD) { std::thread::yield_now() } else { std::hint::spin_loop() }
        }
    }
}

impl Drop for SpinLock<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // Release, with the Acquire in `take`.
        self.0.store(0, Release);
    }
}

/// The ranks that sleep until some other word changes. Ranks whose indices differ by 64 share a bit.
///
/// Whoever changes that word pays for no fence, so it may miss a rank that is just going to sleep. That rank's first
/// sleep is therefore brief: by its end the change has left every store buffer.
pub struct Sleepers<'a>(pub &'a AtomicU64);

impl Sleepers<'_> {
    /// Asks that the rank of that `index` be woken, and returns whether that had been asked already. The caller looks at
    /// the other word once more before it sleeps.
    pub fn add(&self, index: usize) -> bool {
        let bit = 1 << (index % 64);
        let before = self.0.fetch_or(bit, Relaxed);
        // With the program order in `wake`: either that sees the bit, or its store is on its way to us.
        fence(SeqCst);
        before & bit != 0
    }

    /// Call it after a change. It calls `wake` with each index below `count` that may be asleep.
    #[inline(always)]
    pub fn wake(&self, count: usize, wake: impl FnMut(usize)) {
        compiler_fence(SeqCst);
        // Relaxed: a woken rank reads the other word for itself.
        if self.0.load(Relaxed) != 0 {
            std::hint::cold_path();
            let bits = self.0.swap(0, SeqCst);
            (0..count).filter(|index| bits & 1 << (index % 64) != 0).for_each(wake);
        }
    }
}
