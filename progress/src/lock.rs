//! A mutex that one thread at a time may enter with plain stores.
//!
//! It is Dekker's algorithm with an asymmetric fence. The favoured thread raises its flag and
//! checks that it is still favoured. Anyone else takes the ordinary mutex, withdraws the favour,
//! pays for both sides' fences with `membarrier`, and waits for the flag to drop.
//!
//! Each thread that has ever been favoured keeps a seat with a flag of its own. One flag would
//! not do: a thread that was preempted half-way in could clear it under its successor.
#![expect(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use estafet_sys::Sanitizer;

use crate::primitive::{
    AtomicBool, AtomicUsize, Mutex, MutexGuard, SEATS, STREAK_FOR_BIAS, UnsafeCell, back_off, enable_heavy_fence,
    heavy_fence, light_fence, thread_id,
};

const NOBODY: usize = 0;

/// A mutex whose usual owner pays for no atomic read-modify-write and no fence.
pub struct BiasedLock<T> {
    /// `thread * SEATS + seat`, or `NOBODY`. Written only under `ledger`.
    favour: AtomicUsize,
    /// Per seat: its thread is inside, or about to look at `favour` again.
    inside: [AtomicBool; SEATS],
    /// The thread that holds `ledger`. A thread compares it only with itself, so it is relaxed.
    holder: AtomicUsize,
    /// The guard of `ledger` while it is held. Kept here, it leaves [`Guard`] small enough for registers. That of
    /// a forgotten `Guard` is never dropped, since the lock may have moved.
    held: ManuallyDrop<UnsafeCell<Option<MutexGuard<'static, Ledger>>>>,
    ledger: Mutex<Ledger>,
    /// It is told of the mutex, and nobody is favoured.
    sanitizer: Option<&'static Sanitizer>,
    value: UnsafeCell<T>,
}

struct Ledger {
    may_favour: bool,
    /// The thread that each seat belongs to, for good.
    seats: Vec<usize>,
    last_thread: usize,
    streak: u32,
    /// What `favour` becomes when the mutex is released.
    next_favour: usize,
    /// The favour that an observer has put aside, and whether anybody but a visitor has come since.
    suspended: usize,
    was_taken: bool,
}

/// Why a thread takes the mutex.
#[derive(Clone, Copy)]
enum Errand<'a> {
    Use,
    Visit,
    /// It wants to know `was_taken`.
    Observe(&'a Cell<bool>),
}

// SAFETY: the lock gives one thread at a time access to the value, as a mutex does.
unsafe impl<T: Send> Sync for BiasedLock<T> {}
// SAFETY: `held` is used only while a `Guard` borrows the lock, and then the lock cannot move.
unsafe impl<T: Send> Send for BiasedLock<T> {}

impl<T> BiasedLock<T> {
    /// Favours the calling thread, if the kernel offers `membarrier`.
    pub fn new(value: T) -> Self {
        let (sanitizer, me) = (Sanitizer::get(), thread_id());
        let may_favour = sanitizer.is_none() && enable_heavy_fence();
        Self {
            sanitizer,
            favour: AtomicUsize::new(if may_favour { me * SEATS } else { NOBODY }),
            inside: std::array::from_fn(|_| AtomicBool::new(false)),
            holder: AtomicUsize::new(NOBODY),
            held: ManuallyDrop::new(UnsafeCell::new(None)),
            ledger: Mutex::new(Ledger {
                may_favour,
                seats: vec![me],
                last_thread: me,
                streak: 0,
                next_favour: NOBODY,
                suspended: NOBODY,
                was_taken: true,
            }),
            value: UnsafeCell::new(value),
        }
    }

    /// Takes the lock. A thread that takes it many times in a row becomes the favoured one.
    ///
    /// # Panics
    /// If this thread holds it already.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.lock_if_favoured().unwrap_or_else(|| self.lock_mutex(Errand::Use))
    }

    /// Takes the lock if that needs only plain stores.
    #[inline(always)]
    pub fn lock_if_favoured(&self) -> Option<Guard<'_, T>> {
        let favour = self.favour.load(Relaxed);
        let inside = &self.inside[favour % SEATS];
        if favour / SEATS == thread_id() && !inside.load(Relaxed) {
            inside.store(true, Relaxed);
            // With `heavy_fence` in `withdraw`: we see the withdrawal, or it sees our flag.
            light_fence();
            // Acquire, with the Release in `unlock_mutex`: a visitor may have come and gone.
            if self.favour.load(Acquire) == favour {
                return Some(Guard { lock: self, seat: Some(inside), not_send: PhantomData });
            }
            // Release, with the Acquire in `withdraw`.
            inside.store(false, Release);
        }
        std::hint::cold_path();
        None
    }

    /// Takes the lock for a rare visit, and afterwards leaves the favour where it was.
    pub fn visit(&self) -> Guard<'_, T> {
        self.lock_mutex(Errand::Visit)
    }

    /// Visits, and says whether anybody has used the lock since the last such visit. To learn that without a cost
    /// to each use, it leaves nobody favoured until the next.
    pub fn observe(&self) -> (Guard<'_, T>, bool) {
        let was_taken = Cell::new(false);
        (self.lock_mutex(Errand::Observe(&was_taken)), was_taken.get())
    }

    #[cold]
    fn lock_mutex(&self, errand: Errand<'_>) -> Guard<'_, T> {
        let (me, favour) = (thread_id(), self.favour.load(Relaxed));
        let seated = favour / SEATS == me && self.inside[favour % SEATS].load(Relaxed);
        assert!(!seated && self.holder.load(Relaxed) != me, "a pack or unpack callback called back into Estafet");

        let mut ledger = self.ledger.lock().unwrap_or_else(PoisonError::into_inner);
        self.sanitizer.inspect(|sanitizer| sanitizer.acquired(self));
        self.holder.store(me, Relaxed);
        let favour = self.favour.load(Relaxed);
        if favour != NOBODY {
            self.withdraw(favour, &mut ledger);
        }
        let next = match errand {
            Errand::Visit => favour,
            Errand::Use => {
                // At most one of the two is somebody's.
                let favour = favour | std::mem::replace(&mut ledger.suspended, NOBODY);
                ledger.was_taken = true;
                if favour / SEATS == me { favour } else { ledger.count(me) }
            }
            Errand::Observe(was_taken) => {
                was_taken.set(std::mem::take(&mut ledger.was_taken));
                ledger.suspended |= favour;
                NOBODY
            }
        };
        ledger.next_favour = if ledger.may_favour { next } else { NOBODY };
        // SAFETY: we hold the mutex, which guards `held`. The `Guard` takes the borrow out again.
        self.held.with_mut(|held| unsafe { held.cast::<Option<MutexGuard<'_, Ledger>>>().write(Some(ledger)) });
        Guard { lock: self, seat: None, not_send: PhantomData }
    }

    fn withdraw(&self, favour: usize, ledger: &mut Ledger) {
        self.favour.store(NOBODY, Relaxed);
        if favour / SEATS == thread_id() {
            return;
        }
        ledger.may_favour &= heavy_fence();
        // Acquire, with the Release in `Guard::drop`.
        (0..).take_while(|_| self.inside[favour % SEATS].load(Acquire)).for_each(back_off);
    }

    #[cold]
    fn unlock_mutex(&self) {
        // SAFETY: we hold the mutex, which guards `held`.
        let ledger = self.held.with_mut(|held| unsafe { (*held).take() });
        self.holder.store(NOBODY, Relaxed);
        self.sanitizer.inspect(|sanitizer| sanitizer.releasing(self));
        // Release, with the Acquire in `lock`.
        self.favour.store(ledger.as_ref().map_or(NOBODY, |ledger| ledger.next_favour), Release);
    }
}

impl Ledger {
    /// Counts an acquisition by `thread`, and returns the favour that it has earned, if any.
    fn count(&mut self, thread: usize) -> usize {
        self.streak = if self.last_thread == thread { self.streak + 1 } else { 1 };
        self.last_thread = thread;
        if self.streak < STREAK_FOR_BIAS {
            return NOBODY;
        }
        self.streak = 0;
        if !self.seats.contains(&thread) && self.seats.len() < SEATS {
            self.seats.push(thread);
        }
        self.seats.iter().position(|&seated| seated == thread).map_or(NOBODY, |seat| thread * SEATS + seat)
    }
}

/// Access to the value of a [`BiasedLock`].
pub struct Guard<'a, T> {
    lock: &'a BiasedLock<T>,
    /// The flag that we raised, unless we took the mutex.
    seat: Option<&'a AtomicBool>,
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
        match self.seat {
            // Release, with the Acquire in `withdraw`.
            Some(inside) => inside.store(false, Release),
            None => self.lock.unlock_mutex(),
        }
    }
}
