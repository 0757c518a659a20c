//! Where a message's bytes come from, and where they go.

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

impl SendBuffer {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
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
