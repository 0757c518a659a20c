//! The primitives under the lock and the wait-sync. Unit tests swap in loom's, so that the model
//! checker runs the real code.

#[cfg(test)]
pub(crate) use model::*;
#[cfg(not(test))]
pub(crate) use real::*;

#[cfg(not(test))]
#[expect(unsafe_code)]
mod real {
    pub use std::sync::atomic::{AtomicBool, AtomicUsize};
    pub use std::sync::{Arc, Condvar, Mutex, MutexGuard};
    pub use std::thread::yield_now;

    use std::sync::atomic::{Ordering, compiler_fence};
    use std::time::Duration;

    use rustix::thread::{MembarrierCommand, membarrier};

    /// Acquisitions in a row that earn a thread the bias. They take some fifty times as long as
    /// the `membarrier` that takes it away again.
    pub const STREAK_FOR_BIAS: u32 = 4096;
    /// How many threads can ever hold a lock's bias. A power of two.
    pub const SEATS: usize = 64;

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

    /// A user-space address that no other live thread has. Rust's thread-locals would cost a call
    /// into the dynamic linker from a plug-in.
    #[inline(always)]
    pub fn thread_id() -> usize {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the x86-64 ABI keeps the thread's control block address at fs:0.
        unsafe {
            let id;
            std::arch::asm!("mov {}, fs:0", out(reg) id, options(pure, nomem, nostack, preserves_flags));
            id
        }
        #[cfg(not(target_arch = "x86_64"))]
        // SAFETY: `pthread_self` has no preconditions.
        unsafe {
            libc::pthread_self() as usize
        }
    }

    /// Whether [`heavy_fence`] works in this process.
    pub fn enable_heavy_fence() -> bool {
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
        let worked = membarrier(MembarrierCommand::PrivateExpedited).is_ok();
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

    pub const STREAK_FOR_BIAS: u32 = 2;
    pub const SEATS: usize = 4;

    pub fn thread_id() -> usize {
        loom::thread_local!(static ANCHOR: Box<u8> = Box::new(0));
        ANCHOR.with(|anchor| std::ptr::from_ref::<u8>(anchor).addr())
    }

    pub fn enable_heavy_fence() -> bool {
        crate::model::BIASED.get()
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
