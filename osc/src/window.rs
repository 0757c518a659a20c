//! One rank's end of a window: the memory that it exposes, its lock, and its own requests.
#![expect(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use estafet_btl::PeerId;
use estafet_datatype::{BufferMut, RegionMut, StridedMut};
use rustc_hash::FxHashMap;

use crate::epochs::Epochs;
use crate::lock_queue::LockQueue;
use crate::operation::{CustomUpdate, Fault, Place, Shape};
use crate::origin::Origin;
use crate::shared::SharedWindow;

/// What a window exposes.
pub enum Memory {
    /// The program's own bytes.
    Given(RegionMut),
    /// Bytes that local origins reach by themselves.
    Allocated(Arc<SharedWindow>),
    /// The regions that have been attached, by their addresses. Places are addresses too.
    Dynamic(BTreeMap<usize, RegionMut>),
}

/// Whether `regions` cover `range` between them.
fn cover(regions: &BTreeMap<usize, RegionMut>, mut range: Range<usize>) -> bool {
    while !range.is_empty() {
        match regions.range(..=range.start).next_back().map(|(start, region)| start + region.capacity()) {
            Some(end) if end > range.start => range.start = end,
            _ => return false,
        }
    }
    true
}

impl Memory {
    /// The bytes of `place`, if all are exposed.
    pub(crate) fn find(&self, place: &Place) -> Option<BufferMut> {
        let regions = match self {
            Self::Given(region) => return place.within(*region),
            Self::Allocated(shared) => return place.within(shared.bytes()),
            Self::Dynamic(regions) => regions,
        };
        let is_covered = cover(regions, place.span()?);
        let origin = with_exposed_provenance_mut(place.offset as usize);
        match &place.shape {
            Shape::Contiguous(len) => {
                // SAFETY: attached regions cover these bytes.
                is_covered.then(|| BufferMut::Contiguous(unsafe { RegionMut::new(origin, *len) }))
            }
            Shape::Strided(count, layout) => {
                // SAFETY: it is used only if attached regions cover each of its blocks.
                let strided = unsafe { StridedMut::new(origin, *count, layout.clone()) }.ok()?;
                let mut checked = if is_covered { strided.capacity() } else { 0 };
                while checked < strided.capacity() {
                    let (start, len) = strided.readable().locate(checked..strided.capacity());
                    cover(regions, start.addr()..start.addr() + len).then(|| checked += len)?;
                }
                Some(BufferMut::Strided(strided))
            }
        }
    }

    /// Adds `region` to a dynamic window. Returns false if it is none, or the region overlaps another.
    pub fn attach(&mut self, region: RegionMut) -> bool {
        let Self::Dynamic(regions) = self else { return false };
        let start = region.start().expose_provenance();
        let before = regions.range(..start + region.capacity().max(1)).next_back();
        let overlaps = before.is_some_and(|(&other, it)| other == start || other + it.capacity() > start);
        !overlaps && regions.insert(start, region).is_none()
    }

    /// Takes out the region that starts at `address`, and says whether there was one.
    pub fn detach(&mut self, address: usize) -> bool {
        let Self::Dynamic(regions) = self else { return false };
        regions.remove(&address).is_some()
    }
}

/// One rank's end of a window.
pub struct Window {
    /// What it exposes.
    pub memory: Memory,
    /// Its requests to the others.
    pub origin: Origin,
    /// For reports.
    pub epochs: Arc<Epochs>,
    /// For reports: the context of its communicator.
    pub context: u32,
    pub(crate) custom: Option<CustomUpdate>,
    pub(crate) lock: LockQueue,
    /// The first fault of each origin that has not been told of it yet.
    pub(crate) faults: FxHashMap<PeerId, Fault>,
    pub(crate) is_served: bool,
}

impl Window {
    /// One that serves requests.
    pub fn new(
        memory: Memory,
        origin: Origin,
        epochs: Arc<Epochs>,
        context: u32,
        custom: Option<CustomUpdate>,
    ) -> Self {
        Self {
            memory,
            origin,
            epochs,
            context,
            custom,
            lock: LockQueue::default(),
            faults: FxHashMap::default(),
            is_served: true,
        }
    }
}
