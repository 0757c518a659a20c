//! What an origin may access now (MPI 4.1, section 12.5).
//!
//! The values are relaxed atomics: a program orders its synchronisation calls with the accesses that depend on them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};

use serde::{Deserialize, Serialize};

/// A lock's kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "they are MPI's words")]
pub enum LockKind {
    Shared,
    Exclusive,
}

/// An access epoch of the window as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Epoch {
    /// Only single targets may be locked.
    None,
    /// A fence has opened it, though locks may follow instead.
    Fence,
    /// On the targets that are [`Access::Started`].
    Start,
    /// Each target's lock is taken when it is first accessed.
    LockAll,
    /// The program has promised that none conflicts, so no lock is taken.
    LockAllUnchecked,
}

/// This origin's access epoch on one target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// That of the window as a whole holds.
    None,
    /// It is in the group of [`Epoch::Start`].
    Started,
    /// The program has promised that no lock conflicts.
    Unchecked,
    /// It has asked for the lock.
    Awaiting(LockKind),
    /// It holds the lock.
    Holding(LockKind),
}

const EPOCHS: [Epoch; 5] = [Epoch::None, Epoch::Fence, Epoch::Start, Epoch::LockAll, Epoch::LockAllUnchecked];
/// Those from `FIRST_OPEN` on allow operations.
const ACCESSES: [Access; 7] = [
    Access::None,
    Access::Awaiting(LockKind::Shared),
    Access::Awaiting(LockKind::Exclusive),
    Access::Started,
    Access::Unchecked,
    Access::Holding(LockKind::Shared),
    Access::Holding(LockKind::Exclusive),
];
const FIRST_OPEN: u8 = 3;

/// The epochs of one window on one rank.
pub struct Epochs {
    epoch: AtomicU8,
    targets: Box<[AtomicU8]>,
    /// The targets that are not [`Access::None`].
    open: AtomicU32,
    is_exposed: AtomicBool,
}

impl Epochs {
    /// For a window of that many ranks, with none open.
    pub fn new(size: usize) -> Self {
        let targets = (0..size).map(|_| AtomicU8::new(0)).collect();
        Self { epoch: AtomicU8::new(0), targets, open: AtomicU32::new(0), is_exposed: AtomicBool::new(false) }
    }

    /// That of the window as a whole.
    #[inline(always)]
    pub fn epoch(&self) -> Epoch {
        EPOCHS[usize::from(self.epoch.load(Relaxed))]
    }

    #[inline(always)]
    fn is(&self, epoch: Epoch) -> bool {
        self.epoch.load(Relaxed) == epoch as u8
    }

    /// Sets it.
    pub fn set_epoch(&self, epoch: Epoch) {
        self.epoch.store(epoch as u8, Relaxed);
    }

    /// That on `rank`.
    #[inline(always)]
    pub fn access(&self, rank: u32) -> Access {
        ACCESSES[usize::from(self.targets[rank as usize].load(Relaxed))]
    }

    /// Sets it. One thread at a time does so for a rank.
    #[inline]
    pub fn set_access(&self, rank: u32, access: Access) {
        match (self.access(rank) == Access::None, access == Access::None) {
            (true, false) => _ = self.open.fetch_add(1, Relaxed),
            (false, true) => _ = self.open.fetch_sub(1, Relaxed),
            _ => {}
        }
        let index = ACCESSES.iter().position(|&it| it == access).expect("all are listed");
        self.targets[rank as usize].store(index as u8, Relaxed);
    }

    /// Whether an operation on `rank`, which may be any number, may start now.
    #[inline(always)]
    pub fn allows(&self, rank: u32) -> bool {
        let Some(access) = self.targets.get(rank as usize) else { return false };
        match access.load(Relaxed) {
            FIRST_OPEN.. => true,
            0 => self.is(Epoch::LockAllUnchecked) || (self.is(Epoch::Fence) && self.open.load(Relaxed) == 0),
            _ => false,
        }
    }

    /// The ranks that have one of their own.
    pub fn open_targets(&self) -> impl Iterator<Item = (u32, Access)> {
        let all = (0..self.targets.len() as u32).map(|rank| (rank, self.access(rank)));
        all.filter(|(_, access)| *access != Access::None).take(self.open.load(Relaxed) as usize)
    }

    /// Whether no access epoch is open but a fence's.
    #[inline(always)]
    pub fn is_free(&self) -> bool {
        matches!(self.epoch(), Epoch::None | Epoch::Fence) && self.open.load(Relaxed) == 0
    }

    /// Whether a passive-target epoch is open.
    #[inline(always)]
    pub fn is_passive(&self) -> bool {
        let epoch = self.epoch.load(Relaxed);
        [Epoch::LockAll as u8, Epoch::LockAllUnchecked as u8].contains(&epoch)
            || (epoch != Epoch::Start as u8 && self.open.load(Relaxed) > 0)
    }

    /// Whether this rank has posted its window, and not yet waited.
    pub fn is_exposed(&self) -> bool {
        self.is_exposed.load(Relaxed)
    }

    /// Sets that.
    pub fn set_exposed(&self, is_exposed: bool) {
        self.is_exposed.store(is_exposed, Relaxed);
    }
}
