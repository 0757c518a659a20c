//! Where a message's bytes come from, and where they go.

use std::collections::VecDeque;
use std::ops::Range;

use estafet_btl::{Pack, Payload, Region, RegionMut};

/// Consumes a message's bytes in order.
pub trait Unpack: Send {
    /// Takes the next bytes.
    fn unpack(&mut self, from: &[u8]);
}

/// A send's payload.
pub enum SendBuffer {
    /// In one piece, so RDMA can reach it.
    Contiguous(Region),
    /// This many bytes from a packer. They travel in order, through frames.
    Packed(usize, Box<dyn Pack>),
}

/// The parts of a vectored buffer that have not been used up.
struct Parts<R>(VecDeque<R>);

impl Pack for Parts<Region> {
    fn pack(&mut self, mut into: &mut [u8]) {
        while let Some(part) = self.0.front_mut().filter(|_| !into.is_empty()) {
            let len = part.bytes().len().min(into.len());
            let left = part.bytes().len();
            into.split_off_mut(..len).expect("it has that many").copy_from_slice(&part.bytes()[..len]);
            *part = part.part(len..left);
            self.0.pop_front_if(|_| len == left);
        }
    }
}

impl Unpack for Parts<RegionMut> {
    fn unpack(&mut self, mut from: &[u8]) {
        while let Some(part) = self.0.front_mut().filter(|_| !from.is_empty()) {
            let len = part.capacity().min(from.len());
            let left = part.capacity();
            part.write(0, from.split_off(..len).expect("it has that many"));
            *part = part.part(len..left);
            self.0.pop_front_if(|_| len == left);
        }
    }
}

impl SendBuffer {
    /// These parts, one after another.
    pub fn vectored(parts: impl IntoIterator<Item = Region>) -> Self {
        let parts = VecDeque::from_iter(parts);
        Self::Packed(parts.iter().map(|part| part.bytes().len()).sum(), Box::new(Parts(parts)))
    }

    /// Whether reading it runs the caller's code.
    #[inline(always)]
    pub(crate) fn has_callback(&self) -> bool {
        matches!(self, Self::Packed(..))
    }

    /// Its length in bytes.
    #[inline(always)]
    #[expect(clippy::len_without_is_empty, reason = "an empty message is no special case")]
    pub fn len(&self) -> usize {
        match self {
            Self::Contiguous(region) => region.bytes().len(),
            Self::Packed(len, _) => *len,
        }
    }

    pub(crate) fn region(&self) -> Option<Region> {
        match self {
            Self::Contiguous(region) => Some(*region),
            Self::Packed(..) => None,
        }
    }

    /// For a packer, `range` must follow on from the last one.
    pub(crate) fn payload(&mut self, range: Range<usize>) -> Payload<'_> {
        match self {
            Self::Contiguous(region) => Payload::Bytes(&region.bytes()[range]),
            Self::Packed(_, packer) => Payload::Packed(range.len(), &mut **packer),
        }
    }
}

/// Room for a receive's payload.
pub enum ReceiveBuffer {
    /// In one piece, so RDMA can reach it.
    Contiguous(RegionMut),
    /// Up to this many bytes for an unpacker. They travel in order, through frames.
    Packed(usize, Box<dyn Unpack>),
}

impl ReceiveBuffer {
    /// These parts, one after another.
    pub fn vectored(parts: impl IntoIterator<Item = RegionMut>) -> Self {
        let parts = VecDeque::from_iter(parts);
        Self::Packed(parts.iter().map(|part| part.capacity()).sum(), Box::new(Parts(parts)))
    }

    /// Whether writing it runs the caller's code.
    #[inline(always)]
    pub(crate) fn has_callback(&self) -> bool {
        matches!(self, Self::Packed(..))
    }

    #[inline(always)]
    pub(crate) fn capacity(&self) -> usize {
        match self {
            Self::Contiguous(region) => region.capacity(),
            Self::Packed(capacity, _) => *capacity,
        }
    }

    #[inline(always)]
    pub(crate) fn region(&self) -> Option<RegionMut> {
        match self {
            Self::Contiguous(region) => Some(*region),
            Self::Packed(..) => None,
        }
    }

    /// Stores what fits of `bytes`. For an unpacker, `offset` must follow on from the last write.
    #[inline(always)]
    pub(crate) fn write(&mut self, offset: usize, bytes: &[u8]) {
        let Some(room) = self.capacity().checked_sub(offset) else { return };
        let bytes = &bytes[..bytes.len().min(room)];
        match self {
            Self::Contiguous(region) => region.write(offset, bytes),
            Self::Packed(..) if bytes.is_empty() => {}
            Self::Packed(_, unpacker) => unpacker.unpack(bytes),
        }
    }
}
