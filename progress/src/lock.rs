//! A mutex that one thread at a time may enter with plain stores.
//!
//! It is Dekker's algorithm with an asymmetric fence. The thread that has the *bias* raises its flag and checks that it
//! still has the bias. Any other thread takes the ordinary mutex, revokes the bias, pays for both sides' fences with
//! `membarrier`, and waits for the flag to drop.
//!
//! Each thread that has ever had the bias keeps a slot with a flag of its own. With one flag for all, a thread that was
//! preempted half-way in could clear the flag of its successor.
#![expect(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use estafet_sys::Sanitizer;

use crate::primitive::{
    AtomicBool, AtomicUsize, Mutex, MutexGuard, SLOTS, STREAK_FOR_BIAS, UnsafeCell, back_off, has_heavy_fence,
    heavy_fence, light_fence, thread_id,
};

const NOBODY: usize = 0;

/// A mutex whose usual owner pays for no atomic read-modify-write and no fence.
pub struct BiasedLock<T> {
    /// `thread * SLOTS + slot`, or `NOBODY`. Written only under `mutex`.
    bias: AtomicUsize,
    /// For each slot: its thread is inside, or is about to read `bias` again.
    inside: [AtomicBool; SLOTS],
    /// The thread that holds `mutex`. Relaxed: a thread compares it only with itself.
    holder: AtomicUsize,
    /// The guard of `mutex` while it is held. Kept here, it leaves [`Guard`] small enough for registers. That of a
    /// forgotten `Guard` is never dropped, since the lock may have moved.
    held: ManuallyDrop<UnsafeCell<Option<MutexGuard<'static, BiasState>>>>,
    mutex: Mutex<BiasState>,
    /// With ThreadSanitizer nobody gets the bias, and it is told of the mutex.
    sanitizer: Option<&'static Sanitizer>,
    value: UnsafeCell<T>,
}

/// What decides who gets the bias next.
struct BiasState {
    is_enabled: bool,
    /// The thread that each slot belongs to, for good.
    slots: Vec<usize>,
    last_thread: usize,
    /// How often in a row that thread has taken the mutex.
    streak: u32,
    /// What `bias` becomes when the mutex is released.
    next_bias: usize,
    /// The bias that `observe` has suspended.
    suspended: usize,
    /// A thread has taken the lock in the ordinary way since the last `observe`.
    was_used: bool,
}

/// Why a thread takes the mutex.
#[derive(Clone, Copy)]
enum Purpose<'a> {
    Use,
    /// It has found nothing to do, so it earns no bias: a thread with work would have to pay for taking that away.
    IdlePoll,
    KeepBias,
    /// It wants to know `was_used`.
    Observe(&'a Cell<bool>),
}

// SAFETY: the lock gives one thread at a time access to the value, as a mutex does.
unsafe impl<T: Send> Sync for BiasedLock<T> {}
// SAFETY: `held` is used only while a `Guard` borrows the lock, and then the lock cannot move.
unsafe impl<T: Send> Send for BiasedLock<T> {}

impl<T> BiasedLock<T> {
    /// Gives the calling thread the bias, if the kernel offers `membarrier`.
    pub fn new(value: T) -> Self {
        let sanitizer = Sanitizer::get();
        let is_enabled = sanitizer.is_none() && has_heavy_fence();
        let me = thread_id();
        Self {
            sanitizer,
            bias: AtomicUsize::new(if is_enabled { me * SLOTS } else { NOBODY }),
            inside: std::array::from_fn(|_| AtomicBool::new(false)),
            holder: AtomicUsize::new(NOBODY),
            held: ManuallyDrop::new(UnsafeCell::new(None)),
            mutex: Mutex::new(BiasState {
                is_enabled,
                slots: vec![me],
                last_thread: me,
                streak: 0,
                next_bias: NOBODY,
                suspended: NOBODY,
                was_used: true,
            }),
            value: UnsafeCell::new(value),
        }
    }

    /// Takes the lock. A thread that takes it many times in a row gets the bias.
    ///
    /// # Panics
    /// If this thread holds it already.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.lock_if_biased().unwrap_or_else(|| self.lock_mutex(Purpose::Use))
    }

    /// Like [`lock`](Self::lock), for a poller whose last poll has found nothing.
    #[inline(always)]
    pub fn lock_idle(&self) -> Guard<'_, T> {
        self.lock_if_biased().unwrap_or_else(|| self.lock_mutex(Purpose::IdlePoll))
    }

    /// Takes the lock if this thread has the bias, so that plain stores are enough.
    #[inline(always)]
    pub fn lock_if_biased(&self) -> Option<Guard<'_, T>> {
        // Relaxed: it is read again below.
        let bias = self.bias.load(Relaxed);
        let inside = &self.inside[bias % SLOTS];
        if bias / SLOTS == thread_id() && !inside.load(Relaxed) {
            inside.store(true, Relaxed);
            // With `heavy_fence` in `revoke`: we see the revocation, or it sees our flag.
            light_fence();
            // Acquire, with the Release in `unlock_mutex`: another thread may have come and gone.
            if self.bias.load(Acquire) == bias {
                return Some(Guard { lock: self, flag: Some(inside), not_send: PhantomData });
            }
            // Release, with the Acquire in `revoke`.
            inside.store(false, Release);
        }
        std::hint::cold_path();
        None
    }

    /// Takes the lock for a thread that seldom does, and afterwards gives the bias back to its owner.
    pub fn lock_keeping_bias(&self) -> Guard<'_, T> {
        self.lock_mutex(Purpose::KeepBias)
    }

    /// Takes the lock, and says whether any thread has called [`lock`](Self::lock) since the last such call. To learn
    /// that at no cost to the fast path, it suspends the bias until the next use.
    pub fn observe(&self) -> (Guard<'_, T>, bool) {
        let was_used = Cell::new(false);
        (self.lock_mutex(Purpose::Observe(&was_used)), was_used.get())
    }

    #[cold]
    fn lock_mutex(&self, purpose: Purpose<'_>) -> Guard<'_, T> {
        let me = thread_id();
        let bias = self.bias.load(Relaxed);
        let is_inside = bias / SLOTS == me && self.inside[bias % SLOTS].load(Relaxed);
        assert!(!is_inside && self.holder.load(Relaxed) != me, "a pack or unpack callback called back into Estafet");

        let mut state = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
        self.sanitizer.inspect(|sanitizer| sanitizer.acquired(self));
        self.holder.store(me, Relaxed);
        let bias = self.bias.load(Relaxed);
        if bias != NOBODY {
            self.revoke(bias, &mut state);
        }
        let next = match purpose {
            Purpose::KeepBias => bias,
            Purpose::Use | Purpose::IdlePoll => {
                // At most one of the two is somebody's.
                let bias = bias | std::mem::replace(&mut state.suspended, NOBODY);
                state.was_used = true;
                if bias / SLOTS == me { bias } else { state.count_use(me, matches!(purpose, Purpose::Use)) }
            }
            Purpose::Observe(was_used) => {
                was_used.set(std::mem::take(&mut state.was_used));
                state.suspended |= bias;
                NOBODY
            }
        };
        state.next_bias = if state.is_enabled { next } else { NOBODY };
        // SAFETY: we hold the mutex, which guards `held`. `Guard::drop` takes the borrow out before the lock can move.
        self.held.with_mut(|held| unsafe { held.cast::<Option<MutexGuard<'_, BiasState>>>().write(Some(state)) });
        Guard { lock: self, flag: None, not_send: PhantomData }
    }

    fn revoke(&self, bias: usize, state: &mut BiasState) {
        self.bias.store(NOBODY, Relaxed);
        if bias / SLOTS == thread_id() {
            return;
        }
        state.is_enabled &= heavy_fence();
        let mut attempt = 0;
        // Acquire, with the Release in `Guard::drop`.
        while self.inside[bias % SLOTS].load(Acquire) {
            back_off(attempt);
            attempt += 1;
        }
    }

    #[cold]
    fn unlock_mutex(&self) {
        // SAFETY: we hold the mutex, which guards `held`.
        let state = self.held.with_mut(|held| unsafe { (*held).take() });
        self.holder.store(NOBODY, Relaxed);
        self.sanitizer.inspect(|sanitizer| sanitizer.releasing(self));
        // Release, with the Acquire in `lock_if_biased`.
        self.bias.store(state.as_ref().map_or(NOBODY, |state| state.next_bias), Release);
    }
}

impl BiasState {
    /// Counts an acquisition by `thread`, and returns the bias that it has earned, if any.
    fn count_use(&mut self, thread: usize, has_work: bool) -> usize {
        self.streak = if self.last_thread == thread { self.streak } else { 0 } + u32::from(has_work);
        self.last_thread = thread;
        if self.streak < STREAK_FOR_BIAS {
            return NOBODY;
        }
        self.streak = 0;
        if !self.slots.contains(&thread) && self.slots.len() < SLOTS {
            self.slots.push(thread);
        }
        self.slots.iter().position(|&owner| owner == thread).map_or(NOBODY, |slot| thread * SLOTS + slot)
    }
}

/// Access to the value of a [`BiasedLock`].
pub struct Guard<'a, T> {
    lock: &'a BiasedLock<T>,
    /// The flag that we raised, unless we took the mutex.
    flag: Option<&'a AtomicBool>,
    not_send: PhantomData<*mut T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: there is one guard at a time.
        self.lock.value.with_mut(|value| unsafe { &*value })
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: there is one guard at a time, and it is borrowed mutably.
        self.lock.value.with_mut(|value| unsafe { &mut *value })
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.flag {
            // Release, with the Acquire in `revoke`.
            Some(inside) => inside.store(false, Release),
            None => self.lock.unlock_mutex(),
        }
    }
}
