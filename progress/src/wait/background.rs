//! Background progress: a thread that stands in for the poller while the program computes.
//!
//! It sleeps on the same descriptors as a poller. Any thread that enters the engine takes them back
//! and wakes it, so it costs a program that communicates all the time only a look now and then.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::{Armed, Asleep, BRIEF_NAP, Progress, Source, VACANT};
use crate::{AbortOnUnwind, Sleep};

/// After looks that were of no use it pauses for an eighth of the time that they have gone on, within these.
const PAUSES: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(10)];
/// A sleep that lasts this long shows that the program was not using the engine.
const UNDISTURBED: Duration = Duration::from_micros(100);

/// The running thread. Dropping it ends the thread.
pub struct Background {
    dismiss: Box<dyn Fn() + Send>,
    thread: Option<JoinHandle<()>>,
}

impl Background {
    /// Starts the thread, which sleeps on `sleeper`. `work` polls without running the program's code and says whether
    /// it did anything. `arm` is like [`Source::arm`], but ignores completions, which wait for the program.
    pub fn spawn<S: Source + Send + 'static>(
        progress: &Arc<Progress<S>>,
        sleeper: crate::Sleeper,
        work: fn(&mut S) -> bool,
        arm: fn(&mut S) -> Armed,
    ) -> io::Result<Self> {
        let (sleeper, ours, theirs) = (Arc::new(sleeper), Arc::clone(progress), Arc::clone(progress));
        progress.state.lock().stand_in = Some(Arc::clone(&sleeper));
        let thread = estafet_sys::spawn_deaf("estafet-progress", move || theirs.stand_in(&sleeper, work, arm))?;
        let dismiss = move || {
            let mut state = ours.state.lock();
            ours.rouse(&mut state);
            state.stand_in = None;
        };
        Ok(Self { dismiss: Box::new(dismiss), thread: Some(thread) })
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        (self.dismiss)();
        // A panic there has aborted the process already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl<S: Source> Progress<S> {
    fn stand_in(&self, sleeper: &crate::Sleeper, work: fn(&mut S) -> bool, arm: fn(&mut S) -> Armed) {
        let (no_unwinding, mut last_use) = (AbortOnUnwind::new(), Instant::now());
        loop {
            let mut state = self.state.visit();
            if state.stand_in.is_none() {
                return no_unwinding.defuse();
            }
            if state.asleep == Asleep::StandIn {
                state.asleep = Asleep::Nobody;
                state.source.disarm();
            }
            let is_needed = state.poller == VACANT && state.asleep != Asleep::Foreign;
            if is_needed && work(&mut state.source) {
                state.events += 1;
                self.unlock(state);
                last_use = Instant::now();
                continue;
            }
            let armed = is_needed.then(|| arm(&mut state.source));
            match armed {
                Some(Armed::Busy) => state.source.disarm(),
                Some(_) => state.asleep = Asleep::StandIn,
                None => {}
            }
            drop(state);
            if let Some(armed @ (Armed::Briefly | Armed::Soundly)) = armed {
                let began = Instant::now();
                sleeper.sleep((armed == Armed::Briefly).then_some(BRIEF_NAP));
                if began.elapsed() >= UNDISTURBED {
                    last_use = Instant::now();
                }
            }
            let pause = last_use.elapsed() / 8;
            if pause >= PAUSES[0] || armed.is_none_or(|armed| armed == Armed::Busy) {
                std::thread::sleep(pause.clamp(PAUSES[0], PAUSES[1]));
            }
        }
    }
}
