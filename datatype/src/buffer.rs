//! A buffer that is either contiguous or strided, for layers that copy between two such.

use std::ops::Range;

use crate::region::{Region, RegionMut};
use crate::strided::{Strided, StridedMut};

/// Between two strided buffers, bytes go through the stack in pieces of this length.
const BOUNCE_LEN: usize = 4 << 10;

/// Bytes that may be read.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each is named after its type")]
pub enum Buffer {
    Contiguous(Region),
    Strided(Strided),
}

/// Bytes that may be written.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each is named after its type")]
pub enum BufferMut {
    Contiguous(RegionMut),
    Strided(StridedMut),
}

impl Buffer {
    /// How many bytes it packs to.
    #[inline(always)]
    #[expect(clippy::len_without_is_empty, reason = "an empty buffer is no special case")]
    pub fn len(&self) -> usize {
        match self {
            Self::Contiguous(region) => region.len(),
            Self::Strided(strided) => strided.len(),
        }
    }

    /// Fills `into` with the packed bytes from `offset` on, which must be there.
    #[inline]
    pub fn pack(&self, offset: usize, into: RegionMut) {
        match self {
            Self::Contiguous(region) => into.copy_from(region.part(offset..offset + into.capacity())),
            Self::Strided(strided) => into.with_bytes(|bytes| strided.pack(offset, bytes)),
        }
    }

    /// That `range` of the packed bytes: where it lies if it is contiguous, and otherwise packed into `room`.
    #[inline]
    pub fn packed(&self, range: Range<usize>, room: impl FnOnce(usize) -> RegionMut) -> Region {
        match self {
            Self::Contiguous(region) => region.part(range),
            Self::Strided(_) => {
                let into = room(range.len());
                self.pack(range.start, into);
                into.readable()
            }
        }
    }
}

impl BufferMut {
    /// How many packed bytes it takes.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        match self {
            Self::Contiguous(region) => region.capacity(),
            Self::Strided(strided) => strided.capacity(),
        }
    }

    /// The same bytes, to read. Nothing writes to them while that is in use.
    #[inline(always)]
    pub fn readable(&self) -> Buffer {
        match self {
            Self::Contiguous(region) => Buffer::Contiguous(region.readable()),
            Self::Strided(strided) => Buffer::Strided(strided.readable().clone()),
        }
    }

    /// Stores `from` as the packed bytes from `offset` on. They must fit.
    #[inline]
    pub fn unpack(&self, offset: usize, from: Region) {
        match self {
            Self::Contiguous(region) => region.part(offset..region.capacity()).copy_from(from),
            Self::Strided(strided) => strided.unpack(offset, from.bytes()),
        }
    }

    /// Stores all of `from`, which must fit.
    #[inline(always)]
    pub fn copy_from(&self, from: &Buffer) {
        match (self, from) {
            (Self::Contiguous(into), Buffer::Contiguous(from)) => into.copy_from(*from),
            (Self::Contiguous(into), _) => from.pack(0, into.part(0..from.len())),
            (_, Buffer::Contiguous(from)) => self.unpack(0, *from),
            (Self::Strided(into), Buffer::Strided(from)) => bounce(from, into),
        }
    }
}

#[inline(never)]
fn bounce(from: &Strided, into: &StridedMut) {
    let mut room = [0; BOUNCE_LEN];
    for offset in (0..from.len()).step_by(BOUNCE_LEN) {
        let piece = &mut room[..BOUNCE_LEN.min(from.len() - offset)];
        from.pack(offset, piece);
        into.unpack(offset, piece);
    }
}
