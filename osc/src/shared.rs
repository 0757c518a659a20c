//! A window in shared memory. A page before its bytes holds its two locks.
//!
//! Every accumulate takes the *update lock*, whether a local origin makes it or the target serves it. The *ticket lock*
//! is that of `MPI_Win_lock`, for a window whose ranks are all on one host. It is fair: a request waits for exactly
//! those that came before it, and a shared one only for the exclusive ones among them.
#![expect(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use estafet_datatype::RegionMut;
use estafet_shm::{Mapping, Sleepers, SpinLock};

use crate::epochs::LockKind;
use crate::operation::{Accumulation, CustomUpdate, Fault, Operation, Place, compare_and_swap};

const UPDATE_LOCK: usize = 0;
/// This spin lock guards the counts of requests, of which there is one for each kind of lock.
const TICKET_GUARD: usize = 128;
const REQUESTED: [usize; 2] = [136, 144];
const RELEASED: [usize; 2] = [152, 160];
const SLEEPERS: usize = 168;

/// One rank's window, as mapped here.
pub struct SharedWindow {
    mapping: Mapping,
    bytes: RegionMut,
    /// This process's.
    pid: u32,
}

impl SharedWindow {
    /// What a mapping needs before the window's bytes.
    pub const HEADER_LEN: usize = 4 << 10;

    /// `mapping` has the header, and then `len` bytes.
    pub fn new(mapping: Mapping, len: usize, pid: u32) -> Self {
        // SAFETY: this value keeps the mapping. Epochs keep conflicting accesses apart, and bytes cannot be invalid.
        let bytes = unsafe { mapping.region(Self::HEADER_LEN..Self::HEADER_LEN + len) };
        Self { mapping, bytes, pid }
    }

    /// They last as long as this does.
    #[inline(always)]
    pub fn bytes(&self) -> RegionMut {
        self.bytes
    }

    /// Keeps all other accumulates out until the result is dropped.
    #[inline(always)]
    pub fn lock_updates(&self) -> SpinLock<'_> {
        SpinLock::take(self.mapping.word(UPDATE_LOCK), self.pid)
    }

    /// Does `operation` to `len` bytes of `place` here and now. This is the window of `rank`.
    #[inline(always)]
    pub fn access(
        &self,
        rank: u32,
        place: &Place,
        len: usize,
        operation: &Operation,
        custom: Option<&CustomUpdate>,
    ) -> Result<(), Fault> {
        let target = &place.within(self.bytes).ok_or(Fault::Range(rank))?;
        match operation {
            Operation::Put(from) => target.copy_from(from),
            Operation::Get(into) => into.copy_from(&target.readable()),
            &Operation::Accumulate { update, element_len, ref from, ref result } => {
                let _lock = self.lock_updates();
                let accumulation =
                    Accumulation { update, element_len, custom, target, range: 0..len, from, result: result.as_ref() };
                if !accumulation.run() {
                    return Err(Fault::Argument("the operation is unknown"));
                }
            }
            &Operation::CompareAndSwap { new, expected, result } => {
                let _lock = self.lock_updates();
                compare_and_swap(target, new, expected, result);
            }
        }
        Ok(())
    }

    /// Asks for the lock, for the rank `own`. Returns what to wait for, unless it has been granted.
    #[inline]
    pub fn request_lock(self: &Arc<Self>, kind: LockKind, own: u32) -> Option<TicketWait> {
        let guard = SpinLock::take(self.mapping.word(TICKET_GUARD), self.pid);
        // Relaxed: the guard orders them.
        let mut ahead = REQUESTED.map(|offset| self.mapping.word(offset).load(Relaxed));
        self.mapping.word(REQUESTED[kind as usize]).store(ahead[kind as usize] + 1, Relaxed);
        drop(guard);
        if kind == LockKind::Shared {
            ahead[LockKind::Shared as usize] = 0;
        }
        (!self.have_released(ahead)).then(|| TicketWait { window: Arc::clone(self), ahead, own })
    }

    #[inline(always)]
    fn have_released(&self, ahead: [u64; 2]) -> bool {
        // Acquire, with the Release in `release_lock`.
        (0..2).all(|kind| self.mapping.word(RELEASED[kind]).load(Acquire) >= ahead[kind])
    }

    /// It calls `wake` for each of the window's `size` ranks that may sleep until then.
    #[inline]
    pub fn release_lock(&self, kind: LockKind, size: usize, wake: impl FnMut(usize)) {
        // Release, with the Acquire in `have_released`.
        self.mapping.word(RELEASED[kind as usize]).fetch_add(1, Release);
        Sleepers(self.mapping.word(SLEEPERS)).wake(size, wake);
    }
}

/// A wait for a ticket lock.
#[derive(Clone)]
pub struct TicketWait {
    window: Arc<SharedWindow>,
    ahead: [u64; 2],
    own: u32,
}

impl TicketWait {
    /// Whether the lock has been granted.
    pub fn is_over(&self) -> bool {
        self.window.have_released(self.ahead)
    }

    /// See [`Sleepers::add`].
    pub fn ask_for_wakeup(&self) -> bool {
        Sleepers(self.window.mapping.word(SLEEPERS)).add(self.own as usize)
    }
}
