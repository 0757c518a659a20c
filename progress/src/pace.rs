//! When a poller spins, yields and sleeps.

use std::time::{Duration, Instant};

use estafet_mca::Settings;

use crate::params::{NESTED_WAITS, SPIN_TIME, YIELD_WHEN_IDLE};

/// Polls between looks at the clock, which costs about as much as two of them.
const POLLS_PER_CLOCK: u32 = 64;
/// A spinning poller yields this often, in case the thread that it waits for wants its CPU.
const YIELD_EVERY: Duration = Duration::from_micros(200);

/// Among other waiting threads, it first spins for a few context switches' worth. Threads whose
/// partners are running then get on without any.
const SPIN_AMONG_THREADS: Duration = Duration::from_micros(20);

/// How a rank waits.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub(crate) spin_time: Duration,
    pub(crate) nested_waits: usize,
    pub(crate) yield_when_idle: Option<bool>,
    /// Idle polls, each with a yield, before a poller on a shared CPU sleeps. A yield passes the
    /// CPU on for a fraction of what a sleep and a wake-up cost.
    pub(crate) yields: u32,
    /// It sleeps after this long in any case: in a large crowd, each yield delays the rank that has work.
    pub(crate) yield_time: Duration,
}

impl Policy {
    /// Reads the parameters in [`params`](crate::params).
    pub fn new(settings: &Settings) -> Self {
        Self {
            spin_time: settings.get(&SPIN_TIME),
            nested_waits: settings.get(&NESTED_WAITS),
            yield_when_idle: settings.get(&YIELD_WHEN_IDLE),
            yields: 32,
            yield_time: Duration::from_micros(250),
        }
    }

    /// Whether to wait as a rank must that shares its CPU.
    pub fn is_polite(&self, crowded: bool) -> bool {
        self.yield_when_idle.unwrap_or(crowded)
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    Spin,
    Yield,
    Sleep,
    GiveUp,
}

/// The state of one wait.
pub(crate) struct Pace {
    pub deadline: Option<Instant>,
    pub polls: u32,
    idle_polls: u32,
    /// When the clock first showed this idle spell, and when we last yielded in it.
    spell: Option<(Instant, Instant)>,
    spun_out: bool,
}

impl Pace {
    #[inline]
    pub fn new(deadline: Option<Instant>) -> Self {
        Self { deadline, polls: 0, idle_polls: 0, spell: None, spun_out: false }
    }

    /// What to do after a poll that did not end the wait. `threads` says that other threads of
    /// this process wait too, and will want the CPU when they wake.
    #[inline]
    pub fn step(&mut self, policy: &Policy, active: bool, polite: bool, threads: bool) -> Step {
        self.polls = self.polls.wrapping_add(1);
        if active {
            (self.idle_polls, self.spell, self.spun_out) = (0, None, false);
        } else {
            self.idle_polls = self.idle_polls.saturating_add(1);
        }
        let slow = !active && (polite || threads || self.spun_out);
        if !slow && !self.polls.is_multiple_of(POLLS_PER_CLOCK) {
            return Step::Spin;
        }
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Step::GiveUp;
        }
        if active || policy.yield_when_idle == Some(false) {
            return Step::Spin;
        }
        let now = Instant::now();
        let (began, yielded) = self.spell.get_or_insert((now, now));
        if polite {
            let is_late = now - *began >= policy.yield_time;
            return if is_late || self.idle_polls > policy.yields { Step::Sleep } else { Step::Yield };
        }
        self.spun_out = now - *began >= policy.spin_time;
        if self.spun_out {
            Step::Sleep
        } else if (threads && now - *began >= SPIN_AMONG_THREADS) || now - *yielded >= YIELD_EVERY {
            *yielded = now;
            Step::Yield
        } else {
            Step::Spin
        }
    }
}
