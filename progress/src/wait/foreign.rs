//! A runtime's own event loop, which sleeps in place of a poller.
//!
//! It is recorded as asleep under the engine's lock, as a poller is, so whatever would wake a poller fires its
//! descriptor.

use std::sync::Arc;
use std::time::Duration;

use super::{Armed, Asleep, BRIEF_NAP, Progress, Source, VACANT};
use crate::{Sleep, Sleeper};

impl<S: Source> Progress<S> {
    /// Prepares for a sleep on the descriptor of `sleeper`, and returns the longest that it may last.
    pub fn arm(&self, sleeper: &Arc<Sleeper>) -> Option<Duration> {
        let mut state = self.state.lock();
        if state.poller != VACANT {
            // That thread will leave without a word.
            return Some(BRIEF_NAP);
        }
        if state.asleep == Asleep::Foreign {
            state.asleep = Asleep::Nobody;
            state.source.disarm();
        }
        self.rouse(&mut state);
        // It takes the events that have been acted on, or that `arm` is about to find.
        sleeper.sleep(Some(Duration::ZERO));
        let armed = state.source.arm();
        if armed == Armed::Busy {
            state.source.disarm();
            // Another thread may sleep on it.
            sleeper.wake();
            return Some(Duration::ZERO);
        }
        state.asleep = Asleep::Foreign;
        state.foreign.get_or_insert_with(|| Arc::clone(sleeper));
        (armed == Armed::Briefly).then_some(BRIEF_NAP)
    }
}
