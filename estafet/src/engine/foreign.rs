//! Being driven from a runtime's own event loop.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use estafet_progress::{Sleep, Sleeper};

use super::{Engine, Runnable};
use crate::{Error, Result};

/// It takes no descriptor until a runtime asks for one.
#[derive(Default)]
pub(super) struct ForeignLoop {
    sleeper: OnceLock<Arc<Sleeper>>,
    /// Arming empties the descriptor, and must not swallow a wake-up.
    woken: AtomicBool,
}

impl<C: Runnable> Engine<C> {
    /// What becomes readable after [`arm`](Self::arm).
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        if self.foreign.sleeper.get().is_none() {
            // If another thread's comes first, that one is as good.
            let _ = self
                .foreign
                .sleeper
                .set(Arc::new(self.with(|pml| Sleeper::new(pml.transport().descriptors())).map_err(Error::System)?));
        }
        Ok(self.foreign.sleeper.wait().as_fd())
    }

    /// Prepares for a sleep on that descriptor, and returns the longest that it may last.
    pub fn arm(&self) -> Option<Duration> {
        self.flush();
        let longest = self.foreign.sleeper.get().map_or(Some(Duration::ZERO), |sleeper| self.progress.arm(sleeper));
        // Acquire and release, with the swap in `wake`: if that comes later, it sees the sleeper, and fires it anew.
        if self.foreign.woken.swap(false, Ordering::AcqRel) { Some(Duration::ZERO) } else { longest }
    }

    /// Ends that sleep, or else the next, and has every wait look at its condition again.
    pub fn wake(&self) {
        // Acquire and release, with the swap in `arm`.
        self.foreign.woken.swap(true, Ordering::AcqRel);
        self.foreign.sleeper.get().into_iter().for_each(|sleeper| sleeper.wake());
        self.with(|_| {});
    }
}
