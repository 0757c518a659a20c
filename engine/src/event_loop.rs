//! Being driven from a runtime's own event loop.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::AcqRel;
use std::time::Duration;

use estafet_progress::{Sleep, Sleeper};

use crate::api::Error;
use crate::engine::Engine;
use crate::state::Runnable;

impl<C: Runnable> Engine<C> {
    /// What becomes readable after [`arm`](Self::arm).
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>, Error> {
        if self.event_loop.get().is_none() {
            let sleeper = self.progress.with(|state| Sleeper::new(state.endpoint.transport().descriptors()));
            // If another thread's comes first, that one is as good.
            let _ = self.event_loop.set(Arc::new(sleeper.map_err(Error::System)?));
        }
        Ok(self.event_loop.wait().as_fd())
    }

    /// Prepares for a sleep on that descriptor, and returns the longest that it may last.
    pub fn arm(&self) -> Option<Duration> {
        let longest = self.event_loop.get().map_or(Some(Duration::ZERO), |sleeper| self.progress.arm(sleeper));
        // Acquire and release, with the swap in `wake`: if that comes later, it sees the sleeper, and fires it anew.
        if self.is_woken.swap(false, AcqRel) { Some(Duration::ZERO) } else { longest }
    }

    /// Ends that sleep, or else the next, and has every wait look at its condition again.
    pub fn wake(&self) {
        // Acquire and release, with the swap in `arm`.
        self.is_woken.swap(true, AcqRel);
        if let Some(sleeper) = self.event_loop.get() {
            sleeper.wake();
        }
        self.wake_waits();
    }

    /// Has every wait look at its condition again.
    pub fn wake_waits(&self) {
        self.progress.with(|_| {});
    }
}
