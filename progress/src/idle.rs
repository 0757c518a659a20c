//! When a poller that finds nothing spins, yields and sleeps.

use std::time::{Duration, Instant};

use estafet_mca::Settings;

use crate::params::{BACKGROUND, NESTED_WAITS, SPIN_TIME, YIELD_WHEN_IDLE};

/// Polls between looks at the clock, which costs about as much as two of them.
const POLLS_PER_CLOCK: u32 = 64;
/// A spinning poller yields this often, in case the thread that it waits for wants its CPU.
const YIELD_EVERY: Duration = Duration::from_micros(200);
/// Among other waiting threads, it first spins for a few context switches' worth. Threads whose partners are running
/// then get on without any.
const SPIN_AMONG_THREADS: Duration = Duration::from_micros(20);

/// How a rank waits.
#[derive(Clone, Copy, Debug)]
pub struct WaitPolicy {
    pub(crate) spin_time: Duration,
    pub(crate) nested_waits: usize,
    pub(crate) yield_when_idle: Option<bool>,
    /// Idle polls, each with a yield, before a poller on a shared CPU sleeps. A yield passes the CPU on for a fraction
    /// of what a sleep and a wake-up cost.
    pub(crate) yields: u32,
    /// It sleeps after this long in any case: among many ranks, each yield delays the one that has work.
    pub(crate) yield_time: Duration,
    /// The service thread takes over as soon as the program has left the library.
    pub(crate) background: bool,
}

impl WaitPolicy {
    /// Reads the parameters in [`params`](crate::params).
    pub fn new(settings: &Settings) -> Self {
        Self {
            spin_time: settings.get(&SPIN_TIME),
            nested_waits: settings.get(&NESTED_WAITS),
            yield_when_idle: settings.get(&YIELD_WHEN_IDLE),
            yields: 32,
            yield_time: Duration::from_micros(250),
            background: settings.get(&BACKGROUND),
        }
    }
}

/// What a poller does next.
#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    Spin,
    Yield,
    Sleep,
    TimeOut,
}

/// The state of one wait.
pub(crate) struct Backoff {
    pub deadline: Option<Instant>,
    pub polls: u32,
    idle_polls: u32,
    /// When the clock first showed the poller to be idle, and when it last yielded since then.
    idle_since: Option<(Instant, Instant)>,
    spin_time_is_over: bool,
}

impl Backoff {
    #[inline]
    pub fn new(deadline: Option<Instant>) -> Self {
        Self { deadline, polls: 0, idle_polls: 0, idle_since: None, spin_time_is_over: false }
    }

    /// What to do after a poll that did not end the wait. `other_waiters` says that other threads of this process wait
    /// too, and will want the CPU when they wake.
    #[inline]
    pub fn step(&mut self, policy: &WaitPolicy, active: bool, yields_when_idle: bool, other_waiters: bool) -> Step {
        self.polls = self.polls.wrapping_add(1);
        if active {
            self.idle_polls = 0;
            self.idle_since = None;
            self.spin_time_is_over = false;
        } else {
            self.idle_polls = self.idle_polls.saturating_add(1);
        }
        let needs_clock = !active && (yields_when_idle || other_waiters || self.spin_time_is_over);
        if !needs_clock && !self.polls.is_multiple_of(POLLS_PER_CLOCK) {
            return Step::Spin;
        }
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Step::TimeOut;
        }
        if active || policy.yield_when_idle == Some(false) {
            return Step::Spin;
        }
        // Most such waits end after one yield, and reading the clock is slow after a context switch.
        if yields_when_idle && self.idle_polls == 1 && policy.yields > 0 {
            return Step::Yield;
        }
        let now = Instant::now();
        let (began, yielded) = self.idle_since.get_or_insert((now, now));
        if yields_when_idle {
            let is_late = now - *began >= policy.yield_time;
            return if is_late || self.idle_polls > policy.yields { Step::Sleep } else { Step::Yield };
        }
        self.spin_time_is_over = now - *began >= policy.spin_time;
        if self.spin_time_is_over {
            Step::Sleep
        } else if (other_waiters && now - *began >= SPIN_AMONG_THREADS) || now - *yielded >= YIELD_EVERY {
            *yielded = now;
            Step::Yield
        } else {
            Step::Spin
        }
    }
}
