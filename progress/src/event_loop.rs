//! The program's own event loop, which sleeps in place of a poller.
//!
//! It is recorded as asleep under the engine's lock, as a poller is, so whatever would wake a poller fires its
//! descriptor.

use std::sync::Arc;
use std::time::Duration;

use crate::sleeper::{Sleep, Sleeper};
use crate::wait::{Armed, Asleep, BRIEF_SLEEP, NOBODY, Pollable, Progress};

impl<S: Pollable> Progress<S> {
    /// Prepares for a sleep on the descriptor of `sleeper`, and returns the longest that it may last.
    pub fn arm(&self, sleeper: &Arc<Sleeper>) -> Option<Duration> {
        let mut state = self.state.lock();
        if state.poller != NOBODY {
            // That thread will not wake the loop when it stops polling.
            return Some(BRIEF_SLEEP);
        }
        if state.asleep == Asleep::EventLoop {
            state.asleep = Asleep::Nobody;
            state.engine.disarm();
        }
        self.wake_sleeper(&mut state);
        // This clears the events that have been acted on, or that `arm` is about to find.
        sleeper.sleep(Some(Duration::ZERO));
        let armed = state.engine.arm();
        if armed == Armed::Busy {
            state.engine.disarm();
            // Another thread may sleep on it.
            sleeper.wake();
            return Some(Duration::ZERO);
        }
        state.asleep = Asleep::EventLoop;
        state.event_loop.get_or_insert_with(|| Arc::clone(sleeper));
        (armed == Armed::Briefly).then_some(BRIEF_SLEEP)
    }
}
