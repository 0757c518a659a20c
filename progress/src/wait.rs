//! The single-poller wait-sync.
//!
//! ```text
//!            role vacant            condition holds
//!   wait ──┬────────────► poller ──────────────────► leave, and summon a follower
//!          │ role is mine   ▲ polls, runs callbacks, evaluates the followers' conditions
//!          ├────────────────┘ (a callback waits: the same thread goes on polling)
//!          └────────────► follower: sleeps until satisfied or summoned
//! ```
//!
//! A wait is a condition on the engine's state, so one, any, some and all are the same code. The
//! role, the followers and the poller's sleep are all recorded under the engine's lock, and
//! conditions are evaluated under it. That leaves no window for a lost wake-up, and a single
//! thread pays for no atomics.
//!
//! A poller that yields its CPU to other waiters leaves the role vacant meanwhile, so that the
//! thread that runs next can poll for itself.

mod background;
mod foreign;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use background::Background;

use crate::followers::{Bell, Followers};
use crate::lock::{BiasedLock, Guard};
use crate::pace::{Pace, Policy, Step};
use crate::primitive::{thread_id, yield_now};
use crate::sleeper::{Sleep, Sleeper};
use crate::{AbortOnUnwind, Host};

/// Outlasts any store that was still buffered in a sender when we asked to be woken.
const BRIEF_NAP: Duration = Duration::from_micros(500);
/// The longest sleep inside a host, whose own events do not wake us.
const HOSTED_NAP: Duration = Duration::from_millis(10);
/// Idle polls between calls into a host that has nothing to do. A power of two.
const POLLS_PER_HOST_CALL: u32 = 16;
/// Callbacks may queue more of their kind without end, and the waits must be looked at all the same.
const COMPLETIONS_PER_TURN: usize = 256;
const VACANT: usize = 0;

/// The state that a [`Progress`] drives. Every method runs under the lock, except `complete`.
pub trait Source {
    /// A callback with its result.
    type Completion;

    /// Does what can be done without blocking, and says whether that was anything.
    fn poll(&mut self) -> bool;
    /// The oldest completion that has not been run.
    fn pop_completion(&mut self) -> Option<Self::Completion>;
    /// Runs a completion. It may call into the engine, and wait.
    fn complete(completion: Self::Completion);
    /// Asks for the sleeper's descriptors to fire on the next event.
    fn arm(&mut self) -> Armed;
    /// Undoes `arm`, whatever that returned.
    fn disarm(&mut self);
}

/// How well one may sleep. Of several answers, the least counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Armed {
    /// There is work already.
    Busy,
    /// An event at this very instant may not wake the sleeper: look again soon.
    Briefly,
    /// Every event wakes the sleeper.
    Soundly,
}

/// Why a wait ended before its condition held. What it waited for is still pending.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WaitError {
    /// The deadline passed.
    #[error("the deadline passed")]
    TimedOut,
    /// Callbacks have nested more waits than allowed.
    #[error(
        "a completion callback waited inside a wait, deeper than progress_nested_waits = {0} allows; \
         raise that parameter, or use non-blocking calls in callbacks"
    )]
    TooDeep(usize),
}

/// Who has armed the source and sleeps in the kernel, or is about to, and has not been woken.
#[derive(Clone, Copy, PartialEq)]
enum Asleep {
    Nobody,
    Poller,
    StandIn,
    /// A runtime's own event loop.
    Foreign,
}

struct State<S> {
    source: S,
    /// The polling thread, or `VACANT`.
    poller: usize,
    /// How many waits that thread is inside.
    depth: usize,
    asleep: Asleep,
    /// What those two sleep on, if they are there.
    stand_in: Option<Arc<Sleeper>>,
    foreign: Option<Arc<Sleeper>>,
    /// The pollers that have stepped aside.
    aside: usize,
    polite: bool,
    /// Counts polls that did something, by any thread.
    events: u64,
    followers: Followers<S>,
}

type Locked<'a, S> = Guard<'a, State<S>>;

/// An engine's state, and the means for any number of threads to use it and wait on it.
pub struct Progress<S, Z = Sleeper> {
    state: BiasedLock<State<S>>,
    sleeper: Z,
    policy: Policy,
}

impl<S: Source, Z: Sleep> Progress<S, Z> {
    /// `sleeper` must watch the descriptors that `source` arms.
    pub fn new(source: S, sleeper: Z, policy: Policy) -> Self {
        let (polite, followers) = (policy.is_polite(false), Followers::new());
        let (asleep, stand_in, foreign) = (Asleep::Nobody, None, None);
        let state = State {
            source,
            poller: VACANT,
            depth: 0,
            asleep,
            stand_in,
            foreign,
            aside: 0,
            polite,
            events: 0,
            followers,
        };
        Self { state: BiasedLock::new(state), sleeper, policy }
    }

    /// Says whether the local ranks outnumber their CPUs. Returns whether waits now yield at once.
    pub fn set_crowded(&self, crowded: bool) -> bool {
        let polite = self.policy.is_polite(crowded);
        self.state.lock().polite = polite;
        polite
    }

    /// Runs `f` under the lock, then wakes a sleeping poller to see what changed.
    #[inline(always)]
    pub fn with<R>(&self, f: impl FnOnce(&mut S) -> R) -> R {
        let mut state = self.state.lock();
        let result = f(&mut state.source);
        self.rouse(&mut state);
        result
    }

    /// Like [`with`](Self::with), unless that would take more than plain stores. A fast path that
    /// tries this first keeps the rest out of its own code.
    #[inline(always)]
    pub fn try_with<R>(&self, f: impl FnOnce(&mut S) -> Option<R>) -> Option<R> {
        let mut state = self.state.lock_if_favoured()?;
        if state.asleep == Asleep::Nobody { f(&mut state.source) } else { None }
    }

    /// Like [`with`](Self::with), to start an operation that the caller must then wait for: it
    /// fails now if that wait would.
    #[inline(always)]
    pub fn before_wait<R>(&self, f: impl FnOnce(&mut S) -> R) -> Result<R, WaitError> {
        let mut state = self.state.lock();
        if state.poller == thread_id() {
            self.check_depth(&state)?;
        }
        let result = f(&mut state.source);
        self.rouse(&mut state);
        Ok(result)
    }

    /// Like [`try_with`](Self::try_with), when no thread waits. `f` is told whether it may spin for a moment.
    #[inline(always)]
    pub fn try_alone<R>(&self, f: impl FnOnce(&mut S, bool) -> Option<R>) -> Option<R> {
        let mut state =
            self.state.lock_if_favoured().filter(|state| state.poller == VACANT && state.asleep == Asleep::Nobody)?;
        let may_spin = !state.polite;
        f(&mut state.source, may_spin)
    }

    /// Like [`with`](Self::with), for the service thread. `f` says whether it changed anything.
    pub fn visit(&self, f: impl FnOnce(&mut S) -> bool) {
        let mut state = self.state.visit();
        if f(&mut state.source) {
            self.rouse(&mut state);
        }
    }

    /// Lets `f` look, and tells it whether the program is in a wait, or has called since the last look.
    pub fn observe<R>(&self, f: impl FnOnce(&S, bool) -> R) -> R {
        let (state, was_taken) = self.state.observe();
        f(&state.source, was_taken || state.poller != VACANT || state.asleep == Asleep::Foreign)
    }

    /// Polls once and runs the completions, from any thread. Says whether anything happened.
    #[inline]
    pub fn poll(&self) -> bool {
        self.poll_with(S::complete)
    }

    /// The same, with `complete` in place of the source's own.
    #[inline(always)]
    pub fn poll_with(&self, complete: impl Fn(S::Completion)) -> bool {
        let (mut state, active) = self.turn(self.state.lock(), complete);
        if active {
            self.rouse(&mut state);
            self.unlock(state);
        }
        active
    }

    /// Returns when `done` has returned true. `done` runs under the lock, on any waiting thread.
    #[inline]
    pub fn wait(
        &self,
        host: &impl Host,
        deadline: Option<Instant>,
        mut done: impl FnMut(&mut S) -> bool + Send,
    ) -> Result<(), WaitError> {
        let mut state = self.state.lock();
        let result = loop {
            if done(&mut state.source) {
                break Ok(());
            }
            if state.poller == VACANT || state.poller == thread_id() {
                self.check_depth(&state)?;
                // A callback that unwound would leave the role taken for ever.
                let no_unwinding = AbortOnUnwind::new();
                (state.poller, state.depth) = (thread_id(), state.depth + 1);
                self.rouse(&mut state);
                let result;
                (state, result) = self.lead(state, host, Pace::new(deadline), &mut done);
                no_unwinding.defuse();
                let Some(result) = result else { continue };
                state.depth -= 1;
                if state.depth == 0 {
                    state.poller = VACANT;
                }
                break result;
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                break Err(WaitError::TimedOut);
            }
            // Our host may have work for the poller now.
            self.rouse(&mut state);
            let satisfied;
            (state, satisfied) =
                Followers::follow(state, |state| &mut state.followers, || self.state.lock(), &mut done, deadline);
            if satisfied {
                break Ok(());
            }
        };
        // The role is left vacant, not assigned: a running thread can take it sooner than the summoned one.
        self.unlock(state);
        result
    }

    /// The error of a wait that is too deep.
    pub fn too_deep(&self) -> WaitError {
        WaitError::TooDeep(self.policy.nested_waits)
    }

    #[inline(always)]
    fn check_depth(&self, state: &State<S>) -> Result<(), WaitError> {
        if state.depth > self.policy.nested_waits {
            return Err(self.too_deep());
        }
        Ok(())
    }

    /// Polls until the wait ends, or, with `None`, until another thread has taken the role.
    #[inline]
    fn lead<'a>(
        &'a self,
        mut state: Locked<'a, S>,
        host: &impl Host,
        mut pace: Pace,
        done: &mut impl FnMut(&mut S) -> bool,
    ) -> (Locked<'a, S>, Option<Result<(), WaitError>>) {
        let (mut seen, mut host_busy) = (state.events, false);
        loop {
            (state, _) = self.turn(state, S::complete);
            if done(&mut state.source) {
                return (state, Some(Ok(())));
            }
            let active = std::mem::replace(&mut seen, state.events) != state.events;
            let (polite, threads) = (state.polite, !state.followers.is_empty() || state.aside > 0);
            // A busy host's events are hidden from us, so it gets a whole CPU if nobody else wants that.
            let step = pace.step(&self.policy, active || (host_busy && !polite && !threads), polite, threads);
            if step == Step::GiveUp {
                return (state, Some(Err(WaitError::TimedOut)));
            }
            let steps_aside = step == Step::Yield && threads && state.depth == 1;
            if steps_aside {
                state = self.step_aside(state);
                if state.poller != thread_id() {
                    return (state, None);
                }
            }
            self.unlock(state);
            // The host may yield too, but it polls us first. So every yield is followed by a poll.
            if (step == Step::Yield && !steps_aside) || (step == Step::Sleep && host_busy) {
                yield_now();
            }
            let due = host.is_awaited() || pace.polls.is_multiple_of(POLLS_PER_HOST_CALL);
            if due || active || host_busy || step != Step::Spin {
                host_busy = host.progress();
            }
            state = self.state.lock();
            if done(&mut state.source) {
                return (state, Some(Ok(())));
            }
            if step == Step::Sleep && !host_busy && state.events == seen {
                state = self.nap(state, host.is_present().then_some(HOSTED_NAP), pace.deadline);
            }
        }
    }

    /// Yields with the role vacant, and takes it again unless another thread has. Nobody is summoned: we are back soon.
    #[cold]
    fn step_aside<'a>(&'a self, mut state: Locked<'a, S>) -> Locked<'a, S> {
        (state.poller, state.depth, state.aside) = (VACANT, 0, state.aside + 1);
        Self::review_followers(state, false);
        yield_now();
        state = self.state.lock();
        state.aside -= 1;
        if state.poller == VACANT {
            (state.poller, state.depth) = (thread_id(), 1);
            self.rouse(&mut state);
        }
        state
    }

    /// Polls, and runs completions one at a time with the lock released. Those not yet run stay
    /// queued, where a wait inside a callback can reach them.
    #[inline(always)]
    fn turn<'a>(&'a self, mut state: Locked<'a, S>, complete: impl Fn(S::Completion)) -> (Locked<'a, S>, bool) {
        let mut active = state.source.poll();
        for _ in 0..COMPLETIONS_PER_TURN {
            let Some(completion) = state.source.pop_completion() else { break };
            drop(state);
            complete(completion);
            state = self.state.lock();
            // The next callback may wait for the poller to do something about this one.
            self.rouse(&mut state);
            active = true;
        }
        state.events += u64::from(active);
        (state, active)
    }

    #[cold]
    fn nap<'a>(
        &'a self,
        mut state: Locked<'a, S>,
        limit: Option<Duration>,
        deadline: Option<Instant>,
    ) -> Locked<'a, S> {
        let armed = state.source.arm();
        if armed == Armed::Busy {
            state.events += 1;
        } else {
            state.asleep = Asleep::Poller;
            self.unlock(state);
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let brief = (armed == Armed::Briefly).then_some(BRIEF_NAP);
            self.sleeper.sleep([limit, left, brief].into_iter().flatten().min());
            state = self.state.lock();
            state.asleep = Asleep::Nobody;
        }
        state.source.disarm();
        state
    }

    #[inline(always)]
    fn rouse(&self, state: &mut State<S>) {
        if state.asleep != Asleep::Nobody {
            self.wake(state);
        }
    }

    #[cold]
    fn wake(&self, state: &mut State<S>) {
        let asleep = std::mem::replace(&mut state.asleep, Asleep::Nobody);
        if asleep == Asleep::Poller {
            return self.sleeper.wake();
        }
        // Here and now, since a poller may have armed it anew by the time that the sleeper runs.
        state.source.disarm();
        let sleeper = if asleep == Asleep::Foreign { &state.foreign } else { &state.stand_in };
        sleeper.iter().for_each(|sleeper| sleeper.wake());
    }

    /// Unlocks, and wakes the followers that have a reason to.
    #[inline(always)]
    fn unlock(&self, state: Locked<'_, S>) {
        if !state.followers.is_empty() {
            let needs_poller = state.poller == VACANT;
            Self::review_followers(state, needs_poller);
        }
    }

    #[cold]
    fn review_followers(mut state: Locked<'_, S>, needs_poller: bool) {
        let State { source, followers, .. } = &mut *state;
        let bells = followers.review(source, needs_poller);
        drop(state);
        bells.iter().for_each(Bell::ring);
    }
}
