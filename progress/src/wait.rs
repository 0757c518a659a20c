//! The single-poller wait-sync, in the leader/followers pattern.
//!
//! ```text
//!            nobody polls            condition holds
//!   wait ──┬────────────► poller ──────────────────► leave, and promote a follower
//!          │ this thread    ▲ polls, runs callbacks, evaluates the followers' conditions
//!          │ polls already  │
//!          ├────────────────┘ (a callback waits: the same thread goes on polling)
//!          └────────────► follower: sleeps until its condition holds or it is promoted
//! ```
//!
//! A wait is a condition on the engine's state, so waits for one, any, some and all are the same code. Who polls, who
//! follows and who sleeps are all recorded under the engine's lock, and conditions are evaluated under it. That leaves
//! no window for a lost wake-up, and a single thread pays for no atomics.
//!
//! A poller that yields its CPU to other waiters gives up polling meanwhile, so that the thread that runs next can poll
//! for itself.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize};
use std::time::{Duration, Instant};

use crate::followers::{Followers, Woken};
use crate::host::Host;
use crate::idle::{Backoff, Step, WaitPolicy};
use crate::lock::{BiasedLock, Guard};
use crate::primitive::{thread_id, yield_now};
use crate::sleeper::{Sleep, Sleeper};
use crate::timer::Timer;
use crate::unwind::AbortOnUnwind;

/// Outlasts any store that was still buffered in a sender when we asked to be woken.
pub(crate) const BRIEF_SLEEP: Duration = Duration::from_micros(500);
/// The longest sleep inside a host, whose own events do not wake us.
const SLEEP_INSIDE_HOST: Duration = Duration::from_millis(10);
/// Idle polls between calls into a host that has nothing to do. A power of two.
const POLLS_PER_HOST_CALL: u32 = 16;
/// Callbacks may queue more of their kind without end, and the conditions must be evaluated all the same.
const COMPLETIONS_PER_POLL: usize = 256;
/// The service thread takes over pending operations when the program has not polled for this long.
const ASYNC_DELAY: Duration = Duration::from_millis(4);
/// The same with `progress_background`.
const BACKGROUND_DELAY: Duration = Duration::from_micros(50);
const LONGEST_ASYNC_DELAY: Duration = Duration::from_millis(100);
pub(crate) const NOBODY: usize = 0;

/// The state that a [`Progress`] drives. Every method runs under the lock, except `complete`.
pub trait Pollable {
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

    /// Says that a thread has begun to poll without pause, or has stopped.
    fn set_waiting(&mut self, _waiting: bool) {}

    /// Says that this thread is about to sleep, as the poller or as a follower.
    fn before_sleep(&mut self) {}

    /// Whether a peer may come to wait for this end to be polled.
    fn has_pending(&self) -> bool {
        false
    }
}

/// How well one may sleep. Of several answers, the least counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Armed {
    /// There is work already.
    Busy,
    /// An event at this very instant may not wake the sleeper: poll again soon.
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
    /// A signal has come, and the host has asked for waits to end then.
    #[error("a signal has interrupted the wait")]
    Interrupted,
    /// Callbacks have nested more waits than allowed.
    #[error(
        "a completion callback waited inside a wait, deeper than progress_nested_waits = {0} allows; \
         raise that parameter, or use non-blocking calls in callbacks"
    )]
    TooDeep(usize),
}

/// Who has armed the engine and sleeps in the kernel, or is about to, and has not been woken.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Asleep {
    Nobody,
    Poller,
    ServiceThread,
    /// The program's own event loop.
    EventLoop,
}

pub(crate) struct State<S> {
    pub engine: S,
    /// The polling thread, or `NOBODY`.
    pub poller: usize,
    /// How many waits that thread is inside.
    depth: usize,
    pub asleep: Asleep,
    /// What the program's event loop sleeps on, if it has one.
    pub event_loop: Option<Arc<Sleeper>>,
    /// The pollers that have given up polling for the length of a yield.
    yielding: usize,
    yields_when_idle: bool,
    /// Counts polls that did something, by any thread.
    pub events: u64,
    followers: Followers<S>,
    /// The service thread is going to check whether the program still polls.
    pub is_watched: bool,
    /// The time between two of those checks.
    pub async_delay: Duration,
}

pub(crate) type Locked<'a, S> = Guard<'a, State<S>>;

/// An engine's state, and the means for any number of threads to use it and wait on it.
pub struct Progress<S, Z = Sleeper> {
    pub(crate) state: BiasedLock<State<S>>,
    pub(crate) sleeper: Z,
    policy: WaitPolicy,
    /// There is none without [`AsyncProgress`](crate::AsyncProgress).
    pub(crate) timer: Option<Timer>,
    /// The program has polled since the last check. Relaxed: a wrong reading costs only time.
    pub(crate) was_polled: AtomicBool,
    /// See [`add_urgency`](Self::add_urgency). Relaxed, likewise.
    urgencies: AtomicIsize,
}

impl<S: Pollable, Z: Sleep> Progress<S, Z> {
    /// `sleeper` must watch the descriptors that `engine` arms.
    pub fn new(engine: S, sleeper: Z, policy: WaitPolicy) -> Self {
        let state = State {
            engine,
            poller: NOBODY,
            depth: 0,
            asleep: Asleep::Nobody,
            event_loop: None,
            yielding: 0,
            yields_when_idle: policy.yield_when_idle.unwrap_or(false),
            events: 0,
            followers: Followers::new(),
            is_watched: false,
            async_delay: ASYNC_DELAY,
        };
        Self {
            state: BiasedLock::new(state),
            sleeper,
            policy,
            timer: None,
            was_polled: AtomicBool::new(false),
            urgencies: AtomicIsize::new(0),
        }
    }

    /// Says how many local ranks share each CPU. Returns whether an idle poller now yields at once.
    pub fn set_ranks_per_cpu(&self, ranks: f64) -> bool {
        let mut state = self.state.lock();
        state.yields_when_idle = self.policy.yield_when_idle.unwrap_or(ranks > 1.0);
        // The service threads of all ranks on a CPU together wake no more often than one rank's would.
        state.async_delay = ASYNC_DELAY.mul_f64(ranks.max(1.0)).min(LONGEST_ASYNC_DELAY);
        state.yields_when_idle
    }

    /// Runs `f` under the lock, then wakes a sleeping poller to see what has changed.
    #[inline(always)]
    pub fn with<R>(&self, f: impl FnOnce(&mut S) -> R) -> R {
        let mut state = self.state.lock();
        let result = f(&mut state.engine);
        self.wake_sleeper(&mut state);
        self.watch_pending(&mut state);
        result
    }

    /// Like [`with`](Self::with), unless that would take more than plain stores, for an `f` that leaves nothing
    /// pending. A fast path that tries this first keeps the rest out of its own code.
    #[inline(always)]
    pub fn try_with<R>(&self, f: impl FnOnce(&mut S) -> Option<R>) -> Option<R> {
        let mut state = self.state.lock_if_biased()?;
        if state.asleep == Asleep::Nobody { f(&mut state.engine) } else { None }
    }

    /// Like [`try_with`](Self::try_with), for an `f` that may leave an operation pending.
    #[inline(always)]
    pub fn try_start<R>(&self, f: impl FnOnce(&mut S) -> Option<R>) -> Option<R> {
        let mut state = self.state.lock_if_biased()?;
        if state.asleep == Asleep::Nobody && state.is_watched { f(&mut state.engine) } else { None }
    }

    /// Like [`try_with`](Self::try_with), when no thread waits. `f` is told whether it may spin for a moment.
    #[inline(always)]
    pub fn try_alone<R>(&self, f: impl FnOnce(&mut S, bool) -> Option<R>) -> Option<R> {
        let mut state =
            self.state.lock_if_biased().filter(|state| state.poller == NOBODY && state.asleep == Asleep::Nobody)?;
        let may_spin = !state.yields_when_idle && state.yielding == 0;
        self.was_polled.store(true, Relaxed);
        f(&mut state.engine, may_spin)
    }

    /// Like [`with`](Self::with), for the service thread. `f` says whether it has changed anything.
    pub fn with_from_service(&self, f: impl FnOnce(&mut S) -> bool) {
        let mut state = self.state.lock_keeping_bias();
        if f(&mut state.engine) {
            self.wake_sleeper(&mut state);
        }
    }

    /// Lets `f` read the state, and tells it whether the program is in a wait, or has called since the last such call.
    pub fn observe<R>(&self, f: impl FnOnce(&S, bool) -> R) -> R {
        let (state, was_used) = self.state.observe();
        f(&state.engine, was_used || state.poller != NOBODY || state.asleep == Asleep::EventLoop)
    }

    /// Stands in for a [`poll`](Self::poll) if that takes only plain stores and `is_idle` holds. Says whether it has.
    #[inline(always)]
    pub fn poll_if_idle(&self, is_idle: impl FnOnce(&mut S) -> bool) -> bool {
        let Some(mut state) = self.state.lock_if_biased() else { return false };
        self.was_polled.store(true, Relaxed);
        state.asleep == Asleep::Nobody && is_idle(&mut state.engine)
    }

    /// Polls once and runs the completions, from any thread. Says whether anything happened.
    #[inline]
    pub fn poll(&self) -> bool {
        let (mut state, active) = self.poll_and_complete(self.state.lock());
        if active || state.asleep == Asleep::ServiceThread {
            self.wake_sleeper(&mut state);
            self.watch_pending(&mut state);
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
        done: impl FnMut(&mut S) -> bool + Send,
    ) -> Result<(), WaitError> {
        self.wait_locked(self.state.lock(), host, deadline, done)
    }

    /// Runs `start`, and waits until `done` returns true for its result. With an error, `start` has not run.
    #[inline(always)]
    pub fn start_and_wait<R: Copy + Send>(
        &self,
        host: &impl Host,
        start: impl FnOnce(&mut S) -> R,
        mut done: impl FnMut(&mut S, R) -> bool + Send,
    ) -> Result<(), WaitError> {
        let mut state = self.state.lock();
        if state.poller == thread_id() {
            self.check_depth(&state)?;
        }
        // A peer that hears of the operation may look at once whether we wait.
        state.engine.set_waiting(true);
        let started = start(&mut state.engine);
        self.wake_sleeper(&mut state);
        self.wait_locked(state, host, None, move |engine| done(engine, started))
    }

    #[inline]
    fn wait_locked<'a>(
        &'a self,
        mut state: Locked<'a, S>,
        host: &impl Host,
        deadline: Option<Instant>,
        mut done: impl FnMut(&mut S) -> bool + Send,
    ) -> Result<(), WaitError> {
        let result = loop {
            if done(&mut state.engine) {
                break Ok(());
            }
            if state.poller == NOBODY || state.poller == thread_id() {
                self.check_depth(&state)?;
                // A callback that unwound would leave this thread recorded as the poller for ever.
                let no_unwinding = AbortOnUnwind::new();
                state.poller = thread_id();
                state.depth += 1;
                state.engine.set_waiting(true);
                self.wake_sleeper(&mut state);
                let result;
                (state, result) = self.lead(state, host, Backoff::new(deadline), &mut done);
                no_unwinding.dismiss();
                let Some(result) = result else { continue };
                state.depth -= 1;
                if state.depth == 0 {
                    state.poller = NOBODY;
                }
                break result;
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                break Err(WaitError::TimedOut);
            }
            // Our host may have work for the poller now.
            self.wake_sleeper(&mut state);
            state.engine.before_sleep();
            let woken;
            (state, woken) =
                Followers::follow(state, |state| &mut state.followers, || self.state.lock(), &mut done, deadline);
            match woken {
                Woken::Satisfied => break Ok(()),
                Woken::Interrupted if host.is_interruptible() => break Err(WaitError::Interrupted),
                _ => {}
            }
        };
        if state.poller == NOBODY {
            state.engine.set_waiting(false);
            self.watch_pending(&mut state);
        }
        // The next poller is not assigned: a thread that is running can take over sooner than the promoted one.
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

    /// Polls until the wait ends, or, with `None`, until another thread has become the poller.
    #[inline]
    fn lead<'a>(
        &'a self,
        mut state: Locked<'a, S>,
        host: &impl Host,
        mut backoff: Backoff,
        done: &mut impl FnMut(&mut S) -> bool,
    ) -> (Locked<'a, S>, Option<Result<(), WaitError>>) {
        let mut seen = state.events;
        let mut host_busy = false;
        loop {
            (state, _) = self.poll_and_complete(state);
            if done(&mut state.engine) {
                return (state, Some(Ok(())));
            }
            let active = std::mem::replace(&mut seen, state.events) != state.events;
            let yields = state.yields_when_idle;
            let other_waiters = !state.followers.is_empty() || state.yielding > 0;
            // A busy host's events are hidden from us, so it gets a whole CPU if nobody else wants that.
            let keeps_cpu = active || (host_busy && !yields && !other_waiters);
            let step = backoff.step(&self.policy, keeps_cpu, yields, other_waiters);
            if step == Step::TimeOut {
                return (state, Some(Err(WaitError::TimedOut)));
            }
            let hands_over = step == Step::Yield && other_waiters && state.depth == 1;
            if hands_over {
                state = self.yield_to_waiters(state);
                if state.poller != thread_id() {
                    return (state, None);
                }
            }
            self.unlock(state);
            let due = host_busy || host.is_awaited() || backoff.polls.is_multiple_of(POLLS_PER_HOST_CALL);
            // The host may yield too, but it polls us first. So every yield is followed by a poll.
            if (step == Step::Yield && !hands_over) || (step == Step::Sleep && host_busy) {
                yield_now();
                // A condition on shared memory makes no poll active, and the host would yield once more.
                state = self.state.lock_idle();
                if done(&mut state.engine) {
                    return (state, Some(Ok(())));
                }
                // After a context switch, a call into an idle host costs more than a message.
                if !due && yields {
                    continue;
                }
                self.unlock(state);
            }
            if due || active || step != Step::Spin {
                host_busy = host.progress();
            }
            state = if active { self.state.lock() } else { self.state.lock_idle() };
            if done(&mut state.engine) {
                return (state, Some(Ok(())));
            }
            if step == Step::Sleep && !host_busy && state.events == seen {
                let is_interrupted;
                (state, is_interrupted) =
                    self.sleep(state, host.is_present().then_some(SLEEP_INSIDE_HOST), backoff.deadline);
                if is_interrupted && host.is_interruptible() {
                    return (state, Some(Err(WaitError::Interrupted)));
                }
            }
        }
    }

    /// Yields with nobody polling, and polls again unless another thread does. No follower is promoted, since we are
    /// back soon.
    #[cold]
    fn yield_to_waiters<'a>(&'a self, mut state: Locked<'a, S>) -> Locked<'a, S> {
        state.poller = NOBODY;
        state.depth = 0;
        state.yielding += 1;
        Self::wake_followers(state, false);
        yield_now();
        state = self.state.lock();
        state.yielding -= 1;
        if state.poller == NOBODY {
            state.poller = thread_id();
            state.depth = 1;
            state.engine.set_waiting(true);
            self.wake_sleeper(&mut state);
        }
        state
    }

    /// Polls, and runs completions one at a time with the lock released. Those not yet run stay queued, where a wait
    /// inside a callback can reach them.
    #[inline(always)]
    fn poll_and_complete<'a>(&'a self, mut state: Locked<'a, S>) -> (Locked<'a, S>, bool) {
        self.was_polled.store(true, Relaxed);
        let mut active = state.engine.poll();
        for _ in 0..COMPLETIONS_PER_POLL {
            let Some(completion) = state.engine.pop_completion() else { break };
            drop(state);
            S::complete(completion);
            state = self.state.lock();
            // The next callback may wait for the poller to act on what this one has done.
            self.wake_sleeper(&mut state);
            active = true;
        }
        state.events += u64::from(active);
        (state, active)
    }

    /// Also says whether a signal has ended the sleep.
    #[cold]
    fn sleep<'a>(
        &'a self,
        mut state: Locked<'a, S>,
        limit: Option<Duration>,
        deadline: Option<Instant>,
    ) -> (Locked<'a, S>, bool) {
        let mut is_interrupted = false;
        let armed = state.engine.arm();
        if armed == Armed::Busy {
            state.events += 1;
        } else {
            state.engine.before_sleep();
            state.asleep = Asleep::Poller;
            self.unlock(state);
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let brief = (armed == Armed::Briefly).then_some(BRIEF_SLEEP);
            is_interrupted = self.sleeper.sleep([limit, left, brief].into_iter().flatten().min());
            state = self.state.lock();
            state.asleep = Asleep::Nobody;
        }
        state.engine.disarm();
        (state, is_interrupted)
    }

    /// Has the service thread take over whatever is pending, if the program stops polling.
    #[inline(always)]
    fn watch_pending(&self, state: &mut State<S>) {
        if !state.is_watched && state.engine.has_pending() {
            self.start_timer(state);
        }
    }

    #[cold]
    fn start_timer(&self, state: &mut State<S>) {
        state.is_watched = true;
        self.was_polled.store(false, Relaxed);
        if let Some(timer) = &self.timer {
            timer.start(self.first_async_delay(state.async_delay));
        }
    }

    /// Counts the reasons for which peers may wait for this rank without being able to wake its service thread. While
    /// there are any, that thread takes over sooner.
    pub fn add_urgency(&self, change: isize) {
        self.urgencies.fetch_add(change, Relaxed);
    }

    /// The longest time between two of the service thread's checks.
    pub(crate) fn longest_async_delay(&self, usual: Duration) -> Duration {
        if self.urgencies.load(Relaxed) > 0 { usual / 4 } else { usual }
    }

    /// The time from the start of an operation to its first check.
    pub(crate) fn first_async_delay(&self, usual: Duration) -> Duration {
        if self.policy.background { BACKGROUND_DELAY } else { self.longest_async_delay(usual) }
    }

    #[inline(always)]
    pub(crate) fn wake_sleeper(&self, state: &mut State<S>) {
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
        // The others cannot disarm for themselves: a poller may have armed the engine anew by the time that they run.
        state.engine.disarm();
        // The service thread is left asleep. It finds out at its next wake-up.
        if let (Asleep::EventLoop, Some(sleeper)) = (asleep, &state.event_loop) {
            sleeper.wake();
        }
    }

    /// Unlocks, and wakes the followers that have a reason to run.
    #[inline(always)]
    pub(crate) fn unlock(&self, state: Locked<'_, S>) {
        if !state.followers.is_empty() {
            let needs_poller = state.poller == NOBODY;
            Self::wake_followers(state, needs_poller);
        }
    }

    #[cold]
    fn wake_followers(mut state: Locked<'_, S>, needs_poller: bool) {
        let State { engine, followers, .. } = &mut *state;
        let signals = followers.take_ready(engine, needs_poller);
        drop(state);
        for signal in signals {
            signal.raise();
        }
    }
}
