//! The primitives under the lock and the wait-sync. Unit tests swap in loom's, so that the model
//! checker runs the real code.

#[cfg(test)]
pub(crate) use model::*;
#[cfg(not(test))]
pub(crate) use real::*;

#[cfg(not(test))]
mod real {
    pub use std::sync::atomic::{AtomicBool, AtomicUsize};
    pub use std::sync::{Arc, Mutex, MutexGuard};

    pub use estafet_sys::arch::thread_id;
    pub use rustix::thread::sched_yield as yield_now;

    use std::sync::atomic::{AtomicU32, Ordering, compiler_fence};
    use std::time::{Duration, Instant};

    use rustix::thread::{MembarrierCommand, futex, membarrier, membarrier_query};

    use crate::sleeper::timespec;

    /// What one thread sleeps on until another raises it. Relaxed: the sleeper takes a lock before it reads anything.
    pub struct Signal(AtomicU32);

    impl Signal {
        pub fn new() -> Self {
            Self(AtomicU32::new(0))
        }

        pub fn raise(&self) {
            self.0.store(1, Ordering::Relaxed);
            // It fails only for a bad argument.
            let _ = futex::wake(&self.0, futex::Flags::PRIVATE, 1);
        }

        /// It may return early. Says whether that is because a signal handler has run.
        pub fn sleep(&self, deadline: Option<Instant>) -> bool {
            let left = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
            futex::wait(&self.0, futex::Flags::PRIVATE, 0, Some(&timespec(left))) == Err(rustix::io::Errno::INTR)
        }
    }

    /// Acquisitions in a row that earn a thread the bias. They take some fifty times as long as
    /// the `membarrier` that takes it away again.
    pub const STREAK_FOR_BIAS: u32 = 4096;
    /// How many threads can ever hold a lock's bias. A power of two.
    pub const SLOTS: usize = 64;

    pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

    impl<T> UnsafeCell<T> {
        pub fn new(value: T) -> Self {
            Self(value.into())
        }

        #[inline(always)]
        pub fn with_mut<R>(&self, f: impl FnOnce(*mut T) -> R) -> R {
            f(self.0.get())
        }
    }

    /// Whether the kernel offers [`heavy_fence`].
    pub fn has_heavy_fence() -> bool {
        membarrier_query().contains_command(MembarrierCommand::PrivateExpedited)
    }

    /// In a process with threads this takes an RCU grace period, some 20 ms. So the service thread does it ahead of the
    /// first [`heavy_fence`], and start-up does not wait for it.
    pub fn register_heavy_fence() -> bool {
        membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
    }

    /// Acts as a full fence against [`heavy_fence`], and costs nothing.
    #[inline(always)]
    pub fn light_fence() {
        compiler_fence(Ordering::SeqCst);
    }

    /// Makes every running thread of the process pass a full fence. Returns false if the kernel
    /// has stopped allowing that; then it waits far longer than any store stays buffered.
    pub fn heavy_fence() -> bool {
        let fence = || membarrier(MembarrierCommand::PrivateExpedited).is_ok();
        let worked = fence() || (register_heavy_fence() && fence());
        if !worked {
            std::thread::sleep(Duration::from_millis(20));
        }
        worked
    }

    /// Waits a little for another thread, which may need this CPU or be in a long copy.
    pub fn back_off(attempt: usize) {
        if attempt < 16 { yield_now() } else { std::thread::sleep(Duration::from_micros(50)) }
    }
}

#[cfg(test)]
mod model {
    pub use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::{AtomicBool, AtomicUsize};
    pub use loom::sync::{Arc, Condvar, Mutex, MutexGuard};
    pub use loom::thread::yield_now;

    use std::sync::atomic::Ordering;

    pub struct Signal(Mutex<bool>, Condvar);

    impl Signal {
        pub fn new() -> Self {
            Self(Mutex::new(false), Condvar::new())
        }

        pub fn raise(&self) {
            *self.0.lock().unwrap() = true;
            self.1.notify_one();
        }

        pub fn sleep(&self, _deadline: Option<std::time::Instant>) -> bool {
            let mut is_raised = self.0.lock().unwrap();
            while !*is_raised {
                is_raised = self.1.wait(is_raised).unwrap();
            }
            false
        }
    }

    thread_local! {
        /// Whether the modelled kernel has `membarrier`. The lock is checked with it. The wait-sync needs only mutual
        /// exclusion, and is checked without, to keep the search small.
        pub static HAS_MEMBARRIER: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
    }

    pub const STREAK_FOR_BIAS: u32 = 2;
    pub const SLOTS: usize = 4;

    pub fn thread_id() -> usize {
        loom::thread_local!(static ANCHOR: Box<u8> = Box::new(0));
        ANCHOR.with(|anchor| std::ptr::from_ref::<u8>(anchor).addr())
    }

    pub fn has_heavy_fence() -> bool {
        HAS_MEMBARRIER.get()
    }

    pub fn register_heavy_fence() -> bool {
        true
    }

    pub fn light_fence() {
        loom::sync::atomic::fence(Ordering::SeqCst);
    }

    pub fn heavy_fence() -> bool {
        light_fence();
        true
    }

    pub fn back_off(_attempt: usize) {
        yield_now();
    }
}
