//! The waiters that sleep while another thread polls.
//!
//! A follower lends its condition to the list, and whoever holds the engine's lock evaluates it.
//! A follower leaves only under that lock, so nobody can touch its stack afterwards. Its signal is
//! reference-counted, so it may be raised late.
#![expect(unsafe_code)]

use std::ptr::NonNull;
use std::time::Instant;

use crate::primitive::{Arc, Signal};
use crate::unwind::AbortOnUnwind;

/// What a thread waits for. Once it has returned true it is not called again.
pub(crate) type Condition<'a, S> = dyn FnMut(&mut S) -> bool + Send + 'a;

#[derive(PartialEq)]
pub(crate) enum Woken {
    /// Somebody has found its condition true.
    Satisfied,
    /// A signal handler has run.
    Interrupted,
    Otherwise,
}

struct Follower<S> {
    condition: NonNull<Condition<'static, S>>,
    signal: Arc<Signal>,
    /// It has been woken to poll, and has not run yet.
    promoted: bool,
}

// SAFETY: the condition is `Send`, and is called only by the thread that has the list.
unsafe impl<S> Send for Follower<S> {}

/// The followers, oldest first.
pub(crate) struct Followers<S>(Vec<Follower<S>>);

impl<S> Followers<S> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Joins the list that `list` finds behind `guard`, unlocks, sleeps, and locks again with
    /// `relock`. Returns the new guard, and why the sleep has ended.
    pub fn follow<G>(
        mut guard: G,
        list: impl Fn(&mut G) -> &mut Self,
        relock: impl FnOnce() -> G,
        condition: &mut Condition<'_, S>,
        deadline: Option<Instant>,
    ) -> (G, Woken) {
        let signal = Arc::new(Signal::new());
        let no_unwinding = AbortOnUnwind::new();
        // SAFETY: only the lifetime changes. The entry is gone before this function returns.
        let condition = unsafe {
            std::mem::transmute::<NonNull<Condition<'_, S>>, NonNull<Condition<'static, S>>>(condition.into())
        };
        list(&mut guard).0.push(Follower { condition, signal: signal.clone(), promoted: false });
        drop(guard);
        let is_interrupted = signal.sleep(deadline);
        let mut guard = relock();
        let followers = &mut list(&mut guard).0;
        let before = followers.len();
        followers.retain(|follower| !Arc::ptr_eq(&follower.signal, &signal));
        let woken = match followers.len() == before {
            true => Woken::Satisfied,
            false if is_interrupted => Woken::Interrupted,
            false => Woken::Otherwise,
        };
        no_unwinding.dismiss();
        (guard, woken)
    }

    /// Removes the followers whose conditions hold and, if nobody polls, promotes one of the rest.
    /// Returns the signals to raise once the lock is released.
    pub fn take_ready(&mut self, source: &mut S, needs_poller: bool) -> Vec<Arc<Signal>> {
        // SAFETY: the owner of a listed condition is inside `follow`, and does not touch it.
        let holds = |follower: &mut Follower<S>| unsafe { follower.condition.as_mut()(source) };
        let mut signals: Vec<_> = self.0.extract_if(.., holds).map(|follower| follower.signal).collect();
        if let Some(next) = self.0.first_mut().filter(|next| needs_poller && !next.promoted) {
            next.promoted = true;
            signals.push(next.signal.clone());
        }
        signals
    }
}
