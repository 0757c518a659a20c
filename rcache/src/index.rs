//! Finding the cached regions that cover, or touch, some addresses.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::Access;

const KINDS: [Access; 4] = [Access::LocalRead, Access::LocalWrite, Access::RemoteRead, Access::RemoteWrite];

/// Regions may overlap, but none covers another of its kind. So in order of their starts their ends
/// ascend too, and every search looks at one place.
#[derive(Default)]
pub struct Index {
    /// By kind and start: the end and the region's number.
    ordered: [BTreeMap<usize, (usize, usize)>; KINDS.len()],
    /// Most requests repeat an earlier one's start.
    by_start: FxHashMap<(usize, Access), (usize, usize)>,
}

impl Index {
    #[inline]
    pub fn covering(&self, range: &Range<usize>, access: Access) -> Option<usize> {
        let before = || self.ordered[access as usize].range(..range.start).next_back().map(|(_, found)| found);
        let &(end, region) = self.by_start.get(&(range.start, access)).or_else(before)?;
        (range.end <= end).then_some(region)
    }

    /// The regions of that kind that lie within `range`.
    pub fn within(&self, range: &Range<usize>, access: Access) -> Vec<usize> {
        let later = self.ordered[access as usize].range(range.start..).map(|(_, found)| found);
        later.take_while(|(end, _)| *end <= range.end).map(|(_, region)| *region).collect()
    }

    /// The regions of any kind that have an address in `range`.
    pub fn touching(&self, range: &Range<usize>) -> Vec<usize> {
        let of_kind = |access: Access| {
            let earlier = self.ordered[access as usize].range(..range.end).rev().map(|(_, found)| found);
            earlier.take_while(|(end, _)| *end > range.start).map(|(_, region)| *region)
        };
        KINDS.into_iter().flat_map(of_kind).collect()
    }

    /// No region of that kind covers `range`, or lies within it.
    pub fn insert(&mut self, range: &Range<usize>, access: Access, region: usize) {
        self.ordered[access as usize].insert(range.start, (range.end, region));
        self.by_start.insert((range.start, access), (range.end, region));
    }

    pub fn remove(&mut self, range: &Range<usize>, access: Access) {
        self.ordered[access as usize].remove(&range.start);
        self.by_start.remove(&(range.start, access));
    }
}
