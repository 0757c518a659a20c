//! Asynchronous progress: the service thread polls while the program is outside the library.
//!
//! ```text
//!             a call leaves an operation pending             no poll for a whole period
//!   idle ─────────────────────────────────────────► watching ───────────────────────────► driving
//!     ▲           a thread is in a wait                │                                     │
//!     └────────────────────────────────────────────────┴──────────── any call ◄──────────────┘
//! ```
//!
//! While it watches, it reads one flag each period, and takes no lock. While it drives, it sleeps on the poller's
//! descriptors, so a program that computes with nothing arriving pays nothing.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::idle::WaitPolicy;
use crate::notice::notice;
use crate::service::{ServiceTask, TICK, TaskResult};
use crate::sleeper::{Sleep, Sleeper};
use crate::timer::Timer;
use crate::wait::{Armed, Asleep, BRIEF_SLEEP, Locked, NOBODY, Pollable, Progress};

/// The service thread holds the engine's lock for at most this many polls.
const POLLS_PER_LOCK: usize = 16;
/// With `progress_background`, every other period grows to this fraction of the time for which the program has polled.
const BACKOFF_DIVISOR: u32 = 8;

/// An engine that the service thread can drive. That thread runs none of the program's code.
pub trait AsyncPollable: Pollable {
    /// Like [`Pollable::poll`], but leaves alone whatever would run a callback.
    fn poll_async(&mut self) -> bool;
    /// Like [`Pollable::arm`], but ignores completions, which wait for the program.
    fn arm_async(&mut self) -> Armed;
    /// Acts on what has taken too long, about twice a second. Returns what the user should be told.
    fn tick(&mut self, now: Instant) -> Vec<String>;
}

#[derive(Clone, Copy)]
enum Mode {
    Idle,
    Watching { since: Instant, next_check: Instant, period: Duration },
    Driving { next_poll: Option<Instant> },
}

/// The time until the next check. A long period is followed by a short one, since a program that computes for less than
/// the long one would otherwise seem to poll without pause for ever.
fn next_period(last: Duration, polled_for: Duration, shortest: Duration, longest: Duration) -> Duration {
    if last > shortest { shortest } else { (polled_for / BACKOFF_DIVISOR).min(longest).max(shortest) }
}

/// The service thread's task of polling the engine.
pub struct AsyncProgress<S> {
    progress: Arc<Progress<S>>,
    /// What notices call this rank.
    name: String,
    mode: Mode,
    /// The engine's `async_delay`, when we last held its lock.
    period: Duration,
    next_tick: Instant,
}

impl<S: AsyncPollable> AsyncProgress<S> {
    /// Like [`Progress::new`], with the task that drives it.
    pub fn new(engine: S, sleeper: Sleeper, policy: WaitPolicy, name: &str) -> io::Result<(Arc<Progress<S>>, Self)> {
        let mut progress = Progress::new(engine, sleeper, policy);
        progress.timer = Some(Timer::new()?);
        let period = progress.state.lock().async_delay;
        let progress = Arc::new(progress);
        let next_tick = Instant::now() + TICK / 2;
        Ok((Arc::clone(&progress), Self { progress, name: name.into(), mode: Mode::Idle, period, next_tick }))
    }

    fn deadline(&self) -> Option<Instant> {
        match self.mode {
            Mode::Idle => None,
            Mode::Watching { next_check, .. } => Some(next_check),
            Mode::Driving { next_poll } => next_poll,
        }
    }

    fn watch(&self, since: Instant, now: Instant, last: Duration) -> Mode {
        let shortest = self.progress.first_async_delay(self.period);
        let longest = self.progress.longest_async_delay(self.period);
        let period = next_period(last, now - since, shortest, longest);
        Mode::Watching { since, next_check: now + period, period }
    }

    /// Polls. Then, if `takes_over` and no other thread polls, arms the engine for the service thread.
    fn poll(&mut self, now: Instant, takes_over: bool) {
        let progress = Arc::clone(&self.progress);
        let mut state = progress.state.lock_keeping_bias();
        self.period = state.async_delay;
        let mut notices = Vec::new();
        if now >= self.next_tick {
            notices = state.engine.tick(now);
            // The thread's own tick, which all tasks share, then always finds this one due.
            self.next_tick = now + TICK * 9 / 10;
        }
        let was_driving = state.asleep == Asleep::ServiceThread;
        if was_driving {
            progress.wake_sleeper(&mut state);
        }
        let active = (0..POLLS_PER_LOCK).take_while(|_| state.engine.poll_async()).count() > 0;
        state.events += u64::from(active);
        let has_poller = state.poller != NOBODY || state.asleep == Asleep::EventLoop;
        if active {
            progress.wake_sleeper(&mut state);
        }
        if has_poller && takes_over {
            // The poller starts the timer again if it leaves anything pending.
            state.is_watched = false;
            self.mode = Mode::Idle;
        } else if !has_poller && (takes_over || was_driving) {
            self.mode = self.drive(&mut state, now, active);
        } else if matches!(self.mode, Mode::Driving { .. }) {
            self.mode = Mode::Idle;
        }
        progress.unlock(state);
        for text in notices {
            notice(&self.name, text);
        }
    }

    fn drive(&self, state: &mut Locked<'_, S>, now: Instant, was_active: bool) -> Mode {
        // This clears the events that have been acted on, or that arming is about to find.
        self.progress.sleeper.sleep(Some(Duration::ZERO));
        let armed = state.engine.arm_async();
        if armed == Armed::Busy && !was_active {
            // The work has just come, or needs a callback of the program's.
            state.engine.disarm();
            if !state.engine.poll_async() {
                state.is_watched = true;
                return Mode::Watching { since: now, next_check: now + self.period, period: self.period };
            }
            state.events += 1;
        }
        state.asleep = Asleep::ServiceThread;
        state.is_watched = false;
        let pause = match armed {
            Armed::Busy => Some(Duration::ZERO),
            Armed::Briefly => Some(BRIEF_SLEEP),
            Armed::Soundly => None,
        };
        Mode::Driving { next_poll: pause.map(|pause| now + pause) }
    }
}

impl<S: AsyncPollable + Send> ServiceTask for AsyncProgress<S> {
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let sleeper = matches!(self.mode, Mode::Driving { .. }).then(|| self.progress.sleeper.as_fd());
        self.progress.timer.iter().map(Timer::as_fd).chain(sleeper).collect()
    }

    fn run(&mut self, now: Instant) -> TaskResult {
        if self.progress.timer.as_ref().is_some_and(Timer::has_fired) {
            self.mode = Mode::Watching { since: now, next_check: now, period: Duration::ZERO };
        }
        let mut takes_over = false;
        if let Mode::Watching { since, next_check, period } = self.mode
            && now >= next_check
        {
            takes_over = !self.progress.was_polled.swap(false, Relaxed);
            self.mode = self.watch(since, now, period);
        }
        if takes_over || now >= self.next_tick || matches!(self.mode, Mode::Driving { .. }) {
            self.poll(now, takes_over);
        }
        TaskResult { needs_poll: false, deadline: self.deadline() }
    }

    fn poll_engine(&mut self, now: Instant) -> Option<Instant> {
        self.poll(now, true);
        self.deadline()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_checks_go_on_however_long_the_program_has_polled() {
        let [shortest, longest, polled_for] = [50, 4000, 60_000_000].map(Duration::from_micros);
        let next = |&last: &Duration| Some(next_period(last, polled_for, shortest, longest));
        let periods = Vec::from_iter(std::iter::successors(Some(shortest), next).take(4));
        assert_eq!(periods, [shortest, longest, shortest, longest]);
    }
}
