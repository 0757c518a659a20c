//! Where a message's bytes come from, and where they go.

use std::ops::Range;

use estafet_btl::{Pack, Payload, Region, RegionMut};
use estafet_datatype::{Buffer, BufferMut, Strided, StridedMut};

/// Consumes a message's bytes in order.
pub trait Unpack: Send {
    /// Takes the next bytes.
    fn unpack(&mut self, from: &[u8]);
}

/// A send's payload.
pub enum SendBuffer {
    /// In one piece.
    Contiguous(Region),
    /// Spread over memory by a layout. Make it with `from`.
    Strided(Cursor),
    /// This many bytes from a callback. They travel in order, through frames.
    Packed(usize, Box<dyn Pack>),
}

/// A strided buffer, and how far a transport has packed it.
pub struct Cursor {
    buffer: Strided,
    offset: usize,
}

impl Pack for Cursor {
    fn pack(&mut self, into: &mut [u8]) {
        self.buffer.pack(self.offset, into);
        self.offset += into.len();
    }
}

impl From<Strided> for SendBuffer {
    fn from(buffer: Strided) -> Self {
        Self::Strided(Cursor { buffer, offset: 0 })
    }
}

impl From<Buffer> for SendBuffer {
    fn from(buffer: Buffer) -> Self {
        match buffer {
            Buffer::Contiguous(region) => Self::Contiguous(region),
            Buffer::Strided(strided) => strided.into(),
        }
    }
}

impl From<BufferMut> for ReceiveBuffer {
    fn from(buffer: BufferMut) -> Self {
        match buffer {
            BufferMut::Contiguous(region) => Self::Contiguous(region),
            BufferMut::Strided(strided) => Self::Strided(strided),
        }
    }
}

impl SendBuffer {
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
            Self::Strided(cursor) => cursor.buffer.len(),
            Self::Packed(len, _) => *len,
        }
    }

    /// Whether its bytes are moved where they lie, by RDMA if possible, and not packed.
    pub(crate) fn is_direct(&self) -> bool {
        match self {
            Self::Contiguous(_) => true,
            Self::Strided(cursor) => cursor.buffer.has_long_blocks(),
            Self::Packed(..) => false,
        }
    }

    /// For a direct buffer: the start of `range`, which is not empty, as far as it is contiguous.
    pub(crate) fn block(&self, range: Range<usize>) -> Region {
        match self {
            Self::Contiguous(region) => region.part(range),
            Self::Strided(cursor) => cursor.buffer.block(range),
            Self::Packed(..) => unreachable!("a callback's bytes have no address"),
        }
    }

    /// For a callback, `range` must follow on from the last one.
    #[inline]
    pub(crate) fn payload(&mut self, range: Range<usize>) -> Payload<'_> {
        match self {
            Self::Contiguous(region) => Payload::Bytes(&region.bytes()[range]),
            Self::Strided(cursor) => {
                cursor.offset = range.start;
                Payload::Packed(range.len(), cursor)
            }
            Self::Packed(_, packer) => Payload::Packed(range.len(), &mut **packer),
        }
    }

    /// Like [`payload`](Self::payload), but it ends early rather than pack a direct buffer.
    pub(crate) fn fragment(&mut self, range: Range<usize>) -> Payload<'_> {
        match (self.is_direct(), self) {
            (true, Self::Strided(cursor)) => Payload::Bytes(cursor.buffer.block_bytes(range)),
            (_, buffer) => buffer.payload(range),
        }
    }
}

/// Room for a receive's payload.
pub enum ReceiveBuffer {
    /// In one piece.
    Contiguous(RegionMut),
    /// Spread over memory by a layout.
    Strided(StridedMut),
    /// Up to this many bytes for a callback. They travel in order, through frames.
    Packed(usize, Box<dyn Unpack>),
}

impl ReceiveBuffer {
    /// Whether writing it runs the caller's code.
    #[inline(always)]
    pub(crate) fn has_callback(&self) -> bool {
        matches!(self, Self::Packed(..))
    }

    /// How many bytes it takes.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        match self {
            Self::Contiguous(region) => region.capacity(),
            Self::Strided(buffer) => buffer.capacity(),
            Self::Packed(capacity, _) => *capacity,
        }
    }

    /// See [`SendBuffer::is_direct`].
    pub(crate) fn is_direct(&self) -> bool {
        match self {
            Self::Contiguous(_) => true,
            Self::Strided(buffer) => buffer.has_long_blocks(),
            Self::Packed(..) => false,
        }
    }

    /// See [`SendBuffer::block`].
    pub(crate) fn block(&self, range: Range<usize>) -> RegionMut {
        match self {
            Self::Contiguous(region) => region.part(range),
            Self::Strided(buffer) => buffer.block(range),
            Self::Packed(..) => unreachable!("a callback's bytes have no address"),
        }
    }

    /// Stores what fits of `bytes`. For a callback, `offset` must follow on from the last write.
    #[inline(always)]
    pub(crate) fn write(&mut self, offset: usize, bytes: &[u8]) {
        let Some(room) = self.capacity().checked_sub(offset) else { return };
        let bytes = &bytes[..bytes.len().min(room)];
        match self {
            Self::Contiguous(region) => region.write(offset, bytes),
            Self::Strided(buffer) => buffer.unpack(offset, bytes),
            Self::Packed(..) if bytes.is_empty() => {}
            Self::Packed(_, unpacker) => unpacker.unpack(bytes),
        }
    }
}
