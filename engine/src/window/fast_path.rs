//! Operations on contiguous bytes in shared memory, and their flushes.
//!
//! Each does all of its work here and now, or does nothing and returns false. [`Window::start`] or [`Window::finish`]
//! then does it, or reports what is wrong. A rank may be any number.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use estafet_datatype::{Element, Op, Region, RegionMut};

use super::{SYNCS_PER_POLL, Target, Window};
use crate::state::Runnable;

impl<C: Runnable> Window<C> {
    /// The `len` bytes at that place, if this rank may load and store them now.
    #[inline(always)]
    fn reachable(&self, rank: u32, displacement: isize, len: usize) -> Option<(&Target, RegionMut)> {
        let target = self.targets.get(rank as usize)?;
        let bytes = self.epochs.allows(rank).then_some(target.direct?)?;
        // A negative offset becomes one that is out of range.
        let start = displacement.checked_mul(target.unit)?.cast_unsigned();
        let end = start.checked_add(len).filter(|&end| end <= bytes.capacity())?;
        self.group.local.one_sided_calls.add();
        Some((target, bytes.part(start..end)))
    }

    /// A put.
    #[inline(always)]
    pub fn try_put(&self, rank: u32, displacement: isize, from: Region) -> bool {
        self.reachable(rank, displacement, from.len()).map(|(_, bytes)| bytes.copy_from(from)).is_some()
    }

    /// A get.
    #[inline(always)]
    pub fn try_get(&self, rank: u32, displacement: isize, into: RegionMut) -> bool {
        self.reachable(rank, displacement, into.capacity()).map(|(_, bytes)| into.copy_from(bytes.readable())).is_some()
    }

    /// An accumulate. `from` and `old` have one element each.
    #[inline(always)]
    pub fn try_update(
        &self,
        rank: u32,
        displacement: isize,
        op: Op,
        element: Element,
        from: Region,
        old: Option<RegionMut>,
    ) -> bool {
        let Some((Target { shared: Some(shared), .. }, bytes)) = self.reachable(rank, displacement, element.size())
        else {
            return false;
        };
        let _lock = shared.lock_updates();
        op.update_one(element, bytes, from, old);
        true
    }

    /// A flush in a passive-target epoch, unless it is the turn of this one to poll.
    #[inline(always)]
    pub fn try_flush(&self, rank: u32) -> bool {
        let is_direct = self.targets.get(rank as usize).is_some_and(|target| target.direct.is_some());
        if !(is_direct && self.epochs.is_passive()) || (self.syncs.get() + 1).is_multiple_of(SYNCS_PER_POLL) {
            return false;
        }
        self.syncs.add();
        // With the same fence on the rank that accesses those bytes next.
        fence(SeqCst);
        true
    }
}
