//! What both ends of a ring agree on: its sizes, control words and positions.

use std::ops::Range;
use std::sync::atomic::Ordering;

/// The size of a slot, and the unit of the data area.
pub const LINE: usize = 64;
/// What a slot holds beside its control word.
pub const BODY: usize = LINE - size_of::<u32>();
/// There is one slot for this many bytes of the narrow data area.
pub const BYTES_PER_SLOT: usize = 256;
/// No frame's payload is more than this fraction of the narrow data area. With what may be skipped at the
/// end and what the reader has not yet given back, it still fits into a ring that has been read.
pub const FRAMES_PER_RING: usize = 4;
/// The reader gives back this fraction of the ring at a time.
const BATCHES: u32 = 8;
/// A compact writer starts over from here on, if the reader is at most a compact batch behind.
pub const COMPACT_LEN: usize = 12 << 10;
pub const COMPACT_BATCH: usize = 4 << 10;
/// The size of an exchange buffer, and how many lie in each ring.
pub const BUFFER_LEN: usize = 64 << 10;
pub const BUFFERS: u8 = 8;
/// In the progress word: the writer sleeps until it changes. Byte counts leave this bit free.
pub const WRITER_WAITS: u64 = 1 << 32;

/// What a ring is made of. Slot numbers wrap round.
pub trait Memory {
    /// The size of the data area, a power of two.
    fn data_len(&self) -> usize;
    /// The number of slots, a power of two.
    fn slots(&self) -> u32;
    /// How much of the data area is used at first.
    #[inline(always)]
    fn narrow_len(&self) -> usize {
        self.slots() as usize * BYTES_PER_SLOT
    }
    /// A slot to read.
    fn slot(&self, slot: u32) -> &impl Slot;
    /// Has `fill` write a free slot's bytes, and then stores the control word that it returns.
    fn fill_slot(&mut self, slot: u32, order: Ordering, fill: impl FnOnce(&mut [u8; BODY]) -> u32);
    /// Reads the progress word.
    fn load_progress(&self, order: Ordering) -> u64;
    /// Replaces the progress word.
    fn swap_progress(&self, progress: u64, order: Ordering) -> u64;
    /// Sets bits in the progress word.
    fn or_progress(&self, bits: u64, order: Ordering) -> u64;
    /// Published bytes of the data area, if `range` lies within it.
    fn data(&self, range: Range<usize>) -> Option<&[u8]>;
    /// Free bytes of the data area.
    fn data_mut(&mut self, range: Range<usize>) -> &mut [u8];
    /// Published bytes of an exchange buffer, if there is such a buffer and `range` lies within it.
    fn buffer(&self, _buffer: Buffer, _range: Range<usize>) -> Option<&[u8]> {
        None
    }
    /// Bytes of an exchange buffer that this end owns.
    fn buffer_mut(&mut self, _buffer: Buffer, _range: Range<usize>) -> &mut [u8] {
        unreachable!("this memory has no exchange buffers")
    }
    /// Stores to a free slot's bytes, to gain its cache line.
    fn claim(&mut self, slot: u32);
    /// Hints that a slot will be written soon.
    fn prefetch(&self, _slot: u32) {}
    /// Hints that a line of the data area will be read soon.
    fn prefetch_data(&self, _offset: usize) {}
}

/// An exchange buffer, as one ring names it. The first `BUFFERS` lie in that ring, and the others in the reverse ring.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Buffer(pub u8);

impl Buffer {
    /// Its name in the reverse ring.
    pub fn reversed(self) -> Self {
        Self(self.0 ^ BUFFERS)
    }
}

/// The end of the first slot of a frame whose payload lies outside it. From the low bit: the bytes that follow in later
/// pieces (24), and the exchange buffer plus one, or zero for the data area (8).
#[derive(Clone, Copy)]
pub struct Trailer {
    pub rest: usize,
    pub buffer: Option<Buffer>,
}

impl Trailer {
    #[inline(always)]
    pub fn write(self, body: &mut [u8; BODY]) {
        let word = self.rest as u32 | self.buffer.map_or(0, |buffer| u32::from(buffer.0) + 1) << 24;
        body[BODY - 4..].copy_from_slice(&word.to_le_bytes());
    }

    #[inline(always)]
    pub fn read(body: &[u8; BODY]) -> Self {
        let word = u32::from_le_bytes(std::array::from_fn(|at| body[BODY - 4 + at]));
        Self { rest: (word & 0xff_ffff) as usize, buffer: ((word >> 24) as u8).checked_sub(1).map(Buffer) }
    }
}

/// The reader's view of a slot.
pub trait Slot {
    /// Reads its control word.
    fn load_control(&self, order: Ordering) -> u32;
    /// Its bytes, once that has shown it to be published.
    fn body(&self) -> &[u8; BODY];
}

/// From the low bit: lap (1), more pieces follow (1), kind (4), header length (6), payload at the
/// start of the data area (1), payload length (19).
#[derive(Clone, Copy)]
pub struct Control(pub u32);

impl Control {
    pub const MORE: u32 = 2;
    pub const RESTARTS: u32 = 1 << 12;

    #[inline(always)]
    pub fn new(kind: u8, header_len: usize, len: usize) -> Self {
        Self(u32::from(kind) << 2 | (header_len as u32) << 6 | (len as u32) << 13)
    }

    /// The lap bit of the slot at `position`. It starts at 1, since fresh memory is zero.
    #[inline(always)]
    pub fn lap(position: u32, slots: u32) -> u32 {
        u32::from(position & slots == 0)
    }

    #[inline(always)]
    pub fn kind(self) -> u8 {
        (self.0 >> 2 & 0xf) as u8
    }

    #[inline(always)]
    pub fn header_len(self) -> usize {
        (self.0 >> 6 & 0x3f) as usize
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        (self.0 >> 13) as usize
    }

    #[inline(always)]
    pub fn restarts(self) -> bool {
        self.0 & Self::RESTARTS != 0
    }

    /// The [`Trailer`] then has the number of bytes that follow.
    #[inline(always)]
    pub fn has_more(self) -> bool {
        self.0 & Self::MORE != 0
    }
}

/// Counts of slots and of bytes, which wrap.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Position {
    pub slots: u32,
    pub bytes: u32,
}

impl Position {
    pub fn to_word(self) -> u64 {
        u64::from(self.slots) | u64::from(self.bytes) << 32
    }

    pub fn from_word(word: u64) -> Self {
        Self { slots: word as u32, bytes: ((word & !WRITER_WAITS) >> 32) as u32 }
    }

    pub fn after_batch(self, memory: &impl Memory, is_compact: bool) -> Self {
        let bytes = memory.narrow_len() / BATCHES as usize;
        self.after(memory.slots() / BATCHES, if is_compact { bytes.min(COMPACT_BATCH) } else { bytes })
    }

    /// Where a payload lies: here, or if it `restarts`, at the start of the data area.
    #[inline(always)]
    pub fn start(self, restarts: bool, data_len: usize) -> Self {
        if restarts { self.after(0, data_len - self.offset(data_len)) } else { self }
    }

    #[inline(always)]
    pub fn offset(self, data_len: usize) -> usize {
        self.bytes as usize & (data_len - 1)
    }

    #[inline(always)]
    pub fn after(self, slots: u32, bytes: usize) -> Self {
        Self {
            slots: self.slots.wrapping_add(slots),
            bytes: self.bytes.wrapping_add(bytes.next_multiple_of(LINE) as u32),
        }
    }
}
