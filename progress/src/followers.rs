//! The waiters that sleep while another thread polls.
//!
//! A follower lends its condition to the list, and whoever holds the engine's lock evaluates it.
//! A follower leaves only under that lock, so nobody can touch its stack afterwards. Its bell is
//! shared, and may be rung late.
#![expect(unsafe_code)]

use std::ptr::NonNull;
use std::sync::PoisonError;
use std::time::Instant;

use crate::primitive::{Arc, Condvar, Mutex};

/// What a thread waits for. Once it has returned true it is not called again.
pub(crate) type Condition<'a, S> = dyn FnMut(&mut S) -> bool + Send + 'a;

/// What one follower sleeps on.
#[derive(Clone)]
pub(crate) struct Bell(Arc<(Mutex<bool>, Condvar)>);

impl Bell {
    pub fn ring(&self) {
        *self.0.0.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.0.1.notify_one();
    }

    fn sleep(&self, deadline: Option<Instant>) {
        let (rung, changed) = &*self.0;
        let mut rung = rung.lock().unwrap_or_else(PoisonError::into_inner);
        while !*rung {
            rung = match deadline.map(|deadline| deadline.checked_duration_since(Instant::now())) {
                None => changed.wait(rung).unwrap_or_else(PoisonError::into_inner),
                Some(Some(left)) => changed.wait_timeout(rung, left).unwrap_or_else(PoisonError::into_inner).0,
                Some(None) => return,
            };
        }
    }
}

struct Follower<S> {
    condition: NonNull<Condition<'static, S>>,
    bell: Bell,
    /// It has been woken to poll, and has not looked yet.
    summoned: bool,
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
    /// `relock`. Returns the new guard, and whether someone found the condition true.
    pub fn follow<G>(
        mut guard: G,
        list: impl Fn(&mut G) -> &mut Self,
        relock: impl FnOnce() -> G,
        condition: &mut Condition<'_, S>,
        deadline: Option<Instant>,
    ) -> (G, bool) {
        let bell = Bell(Arc::new((Mutex::new(false), Condvar::new())));
        let no_unwinding = crate::AbortOnUnwind::new();
        // SAFETY: only the lifetime changes. The entry is gone before this function returns.
        let condition = unsafe {
            std::mem::transmute::<NonNull<Condition<'_, S>>, NonNull<Condition<'static, S>>>(condition.into())
        };
        list(&mut guard).0.push(Follower { condition, bell: bell.clone(), summoned: false });
        drop(guard);
        bell.sleep(deadline);
        let mut guard = relock();
        let followers = &mut list(&mut guard).0;
        let before = followers.len();
        followers.retain(|follower| !Arc::ptr_eq(&follower.bell.0, &bell.0));
        let satisfied = followers.len() == before;
        no_unwinding.defuse();
        (guard, satisfied)
    }

    /// Removes the followers whose conditions hold and, if nobody polls, summons one of the rest.
    /// Returns the bells to ring once the lock is released.
    pub fn review(&mut self, source: &mut S, needs_poller: bool) -> Vec<Bell> {
        // SAFETY: the owner of a listed condition is inside `follow`, and does not touch it.
        let holds = |follower: &mut Follower<S>| unsafe { follower.condition.as_mut()(source) };
        let mut bells: Vec<_> = self.0.extract_if(.., holds).map(|follower| follower.bell).collect();
        if let Some(next) = self.0.first_mut().filter(|next| needs_poller && !next.summoned) {
            next.summoned = true;
            bells.push(next.bell.clone());
        }
        bells
    }
}
