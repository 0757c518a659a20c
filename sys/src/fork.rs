//! Descriptors that a forked child does not keep. A child that held a rank's sockets or queue pairs
//! would hide that rank's death: the kernel would go on answering for it.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// One bit for each descriptor, up to the kernel's usual ceiling. A child may take no lock.
/// Relaxed, as are the others: a fork sees all memory as it is, and system calls order the rest.
static MARKED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicU64 = AtomicU64::new(0);

/// How often this process has forked since it first marked a descriptor.
#[inline(always)]
pub fn forks() -> u64 {
    FORKS.load(Relaxed)
}

/// While this lives, a descriptor is closed in the child of a `fork`. Drop it before closing that.
#[derive(Debug)]
pub struct CloseOnFork(usize);

impl CloseOnFork {
    /// The owner of `descriptor` is never dropped or used in a child.
    pub fn new(descriptor: BorrowedFd<'_>) -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers make only calls that a child may make. Without them, a child keeps all.
        HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(None, Some(count_fork), Some(close_marked)) });
        let number = descriptor.as_raw_fd() as usize;
        WORDS_USED.fetch_max(number / 64 + 1, Relaxed);
        MARKED.get(number / 64).map(|word| word.fetch_or(1 << (number % 64), Relaxed));
        Self(number)
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        MARKED.get(self.0 / 64).map(|word| word.fetch_and(!(1 << (self.0 % 64)), Relaxed));
    }
}

/// A descriptor that is closed in the child of a `fork`.
#[derive(Debug)]
pub struct Uninherited {
    _mark: CloseOnFork,
    descriptor: OwnedFd,
}

impl From<OwnedFd> for Uninherited {
    fn from(descriptor: OwnedFd) -> Self {
        Self { _mark: CloseOnFork::new(descriptor.as_fd()), descriptor }
    }
}

impl AsFd for Uninherited {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Relaxed);
}

extern "C" fn close_marked() {
    for (index, word) in MARKED.iter().enumerate().take(WORDS_USED.load(Relaxed)) {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: it is open, and its owner does nothing in this process.
            unsafe { libc::close((index * 64 + bit) as _) };
        }
    }
}
