//! Descriptors that a forked child does not keep. A child that held a rank's sockets would hide
//! that rank's death: the kernel would go on answering for it.
#![expect(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// One bit for each descriptor, up to the kernel's usual ceiling. A child may take no lock.
/// Relaxed: a fork sees all memory as it is, and the system calls around each change order it.
static MARKED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);

/// A descriptor that is closed in the child of a `fork`. Its owner is never dropped or used there.
#[derive(Debug)]
pub struct Uninherited(OwnedFd);

impl Uninherited {
    fn place(&self) -> (usize, u64) {
        let number = self.0.as_raw_fd() as usize;
        (number / 64, 1 << (number % 64))
    }
}

impl From<OwnedFd> for Uninherited {
    fn from(descriptor: OwnedFd) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler makes only calls that a child may make. Without it, a child keeps them.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_marked)) });
        let new = Self(descriptor);
        let (index, bit) = new.place();
        WORDS_USED.fetch_max(index + 1, Relaxed);
        MARKED.get(index).map(|word| word.fetch_or(bit, Relaxed));
        new
    }
}

impl AsFd for Uninherited {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        let (index, bit) = self.place();
        MARKED.get(index).map(|word| word.fetch_and(!bit, Relaxed));
    }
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
