//! A ring in shared memory: a header, the slots, the data area, and the exchange buffers.
#![expect(unsafe_code)]

use std::mem::offset_of;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};

use estafet_sys::arch::{prefetch_for_read, prefetch_for_write};
use memmap2::MmapRaw;

use super::format::{BODY, BUFFER_LEN, BUFFERS, BYTES_PER_SLOT, Buffer, LINE, Memory, Slot};

const DATA_LENS: RangeInclusive<usize> = 1 << 10..=64 << 20;
const BUFFERS_LEN: usize = BUFFERS as usize * BUFFER_LEN;
/// That of the exchange buffers within a ring's memory. Mappings are aligned by the segment, for pages of up to 64 KiB.
const BUFFER_ALIGNMENT: usize = 4096;
const SENDER_LEN: usize = 246;
/// No kernel has more NUMA nodes.
const MOST_NODES: u64 = 1024;

/// Lines are fetched in pairs, so words with different writers are kept two lines apart.
#[repr(C, align(128))]
pub(crate) struct Padded<T>(pub T);

#[repr(C, align(128))]
struct RingHeader {
    progress: Padded<AtomicU64>,
    doorbell_bit: Padded<AtomicU64>,
    /// The two fields of an [`Announcement`].
    next: AtomicU64,
    sender: [AtomicU8; SENDER_LEN],
    writer_state: AtomicU8,
    reader_state: AtomicU8,
}

/// What the writer of a new ring tells its reader.
pub(crate) struct Announcement {
    /// The next in the list of new rings.
    pub next: u64,
    pub sender: [u8; SENDER_LEN],
}

impl Announcement {
    /// Where it lies in a ring.
    pub const OFFSET: u64 = offset_of!(RingHeader, next) as u64;
    pub const LEN: usize = size_of::<u64>() + SENDER_LEN;

    pub fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        let next = u64::from_ne_bytes(std::array::from_fn(|at| bytes[at]));
        Self { next, sender: std::array::from_fn(|at| bytes[size_of::<u64>() + at]) }
    }
}

/// Whether one end of a ring still uses it, and if not, why.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum EndState {
    Open,
    /// Its endpoint has closed in good order.
    Closed,
    /// It has given up on the link, or was dropped without closing.
    Dropped,
    /// The reader has never been able, or willing, to use the link.
    Refused,
}

impl EndState {
    /// Where the reader's lies in a ring.
    pub const READER_OFFSET: u64 = offset_of!(RingHeader, reader_state) as u64;

    fn load(state: &AtomicU8) -> Self {
        // Acquire, with the Release in `store`: that end's last frames and copies come before it.
        let known = [Self::Open, Self::Closed, Self::Dropped, Self::Refused].get(usize::from(state.load(Acquire)));
        known.copied().unwrap_or(Self::Dropped)
    }

    fn store(self, state: &AtomicU8) {
        // Release, with the Acquire in `load`.
        state.store(self as u8, Release);
    }
}

#[repr(C, align(64))]
struct Line {
    control: AtomicU32,
    body: std::cell::UnsafeCell<[u8; BODY]>,
}

impl Slot for Line {
    #[inline(always)]
    fn load_control(&self, order: Ordering) -> u32 {
        self.control.load(order)
    }

    #[inline(always)]
    fn body(&self) -> &[u8; BODY] {
        // SAFETY: a published slot is the reader's until it is given back.
        unsafe { &*self.body.get() }
    }
}

const _: () = assert!(size_of::<Line>() == LINE && size_of::<RingHeader>() == 512);

/// The bytes of a ring's data area. Both are powers of two.
#[derive(Clone, Copy)]
pub struct RingSizes {
    /// Those that it uses at first.
    pub narrow: usize,
    /// All of them. Pages that are never touched take no memory.
    pub wide: usize,
}

impl RingSizes {
    pub(crate) fn total(self) -> usize {
        (self.data_offset() + self.wide).next_multiple_of(BUFFER_ALIGNMENT) + BUFFERS_LEN
    }

    fn data_offset(self) -> usize {
        size_of::<RingHeader>() + self.narrow / BYTES_PER_SLOT * LINE
    }

    pub(crate) fn is_valid(&self) -> bool {
        let is_valid = |len: usize| len.is_power_of_two() && DATA_LENS.contains(&len);
        is_valid(self.narrow) && is_valid(self.wide) && self.narrow <= self.wide
    }
}

/// A mapped ring.
pub struct RingMemory {
    /// The start of `map`, where the fast path finds it without following a pointer.
    start: *mut u8,
    slots: u32,
    data_offset: usize,
    data_len: usize,
    map: Arc<MmapRaw>,
    /// The mapping of the ring in the other direction.
    reverse: Option<Arc<MmapRaw>>,
}

// SAFETY: `start` points into `map`, which any thread may use.
unsafe impl Send for RingMemory {}

impl RingMemory {
    pub(crate) fn new(map: MmapRaw, sizes: RingSizes) -> Self {
        assert!(sizes.is_valid() && map.len() == sizes.total());
        Self {
            start: map.as_mut_ptr(),
            slots: (sizes.narrow / BYTES_PER_SLOT) as u32,
            data_offset: sizes.data_offset(),
            data_len: sizes.wide,
            map: Arc::new(map),
            reverse: None,
        }
    }

    /// Lets the two rings of a link reach each other's exchange buffers.
    pub(crate) fn pair(one: &mut Self, other: &mut Self) {
        one.reverse = Some(Arc::clone(&other.map));
        other.reverse = Some(Arc::clone(&one.map));
    }

    /// Whether that has been done.
    pub(crate) fn is_paired(&self) -> bool {
        self.reverse.is_some()
    }

    /// Has its pages come from a NUMA node, whichever end touches them first. A refusal costs only time.
    pub(crate) fn prefer_node(&self, node: u64) {
        let mut nodes = [0u64; MOST_NODES as usize / 64];
        let Some(word) = nodes.get_mut(node as usize / 64) else { return };
        *word = 1 << (node % 64);
        let start = self.map.as_ptr();
        let len = self.map.len();
        let policy = libc::MPOL_PREFERRED as usize;
        // SAFETY: it changes no byte of the mapping, and reads one bit fewer of `nodes` than it is told.
        unsafe { libc::syscall(libc::SYS_mbind, start, len, policy, nodes.as_ptr(), MOST_NODES + 1, 0usize) };
    }

    /// Gives the memory of a ring that both ends have left back to the system.
    pub(crate) fn free_pages(self) {
        // SAFETY: the range is this mapping. Nothing is borrowed from it, since both rings of its link are out of use.
        unsafe { libc::madvise(self.map.as_mut_ptr().cast(), self.map.len(), libc::MADV_REMOVE) };
    }

    /// The doorbell bit that the reader wants rung after every frame, or zero while it polls this ring.
    #[inline(always)]
    pub(crate) fn doorbell_bit(&self) -> &AtomicU64 {
        &self.header().doorbell_bit.0
    }

    pub(crate) fn set_sender(&self, sender: &[u8]) {
        for (place, &byte) in self.header().sender[..sender.len()].iter().zip(sender) {
            // Relaxed: `Mailbox::announce` publishes it.
            place.store(byte, Relaxed);
        }
    }

    pub(crate) fn set_next(&self, next: u64) {
        // Relaxed: `Mailbox::announce` publishes it.
        self.header().next.store(next, Relaxed);
    }

    pub(crate) fn writer_state(&self) -> EndState {
        EndState::load(&self.header().writer_state)
    }

    pub(crate) fn reader_state(&self) -> EndState {
        EndState::load(&self.header().reader_state)
    }

    pub(crate) fn set_writer_state(&self, state: EndState) {
        state.store(&self.header().writer_state);
    }

    pub(crate) fn set_reader_state(&self, state: EndState) {
        state.store(&self.header().reader_state);
    }

    #[inline(always)]
    fn header(&self) -> &RingHeader {
        // SAFETY: the mapping is page-aligned and starts with the header, which is all atomics.
        unsafe { &*self.start.cast() }
    }

    #[inline(always)]
    fn line(&self, slot: u32) -> &Line {
        let index = (slot & (self.slots - 1)) as usize;
        // SAFETY: `new` checked that this many slots follow the header. Any bits make a slot.
        unsafe { &*self.start.add(size_of::<RingHeader>()).cast::<Line>().add(index) }
    }

    #[inline(always)]
    fn span(&self, range: Range<usize>) -> Option<*mut [u8]> {
        let start = self.start.wrapping_add(self.data_offset).wrapping_add(range.start);
        let inside = range.start <= range.end && range.end <= self.data_len;
        inside.then(|| std::ptr::slice_from_raw_parts_mut(start, range.end - range.start))
    }

    #[inline]
    fn buffer_span(&self, Buffer(number): Buffer, range: Range<usize>) -> Option<*mut [u8]> {
        let map = if number < BUFFERS { &self.map } else { self.reverse.as_ref()? };
        (number < 2 * BUFFERS && range.start <= range.end && range.end <= BUFFER_LEN).then_some(())?;
        let offset = map.len() - BUFFERS_LEN + usize::from(number % BUFFERS) * BUFFER_LEN + range.start;
        Some(std::ptr::slice_from_raw_parts_mut(map.as_mut_ptr().wrapping_add(offset), range.len()))
    }
}

// The ring's protocol gives each byte to one end at a time. The slices rest on the peer keeping to it, as
// members trust each other with their memory. Even if it does not, each length is read once and checked.
impl Memory for RingMemory {
    #[inline(always)]
    fn data_len(&self) -> usize {
        self.data_len
    }

    #[inline(always)]
    fn slots(&self) -> u32 {
        self.slots
    }

    #[inline(always)]
    fn slot(&self, slot: u32) -> &impl Slot {
        self.line(slot)
    }

    #[inline(always)]
    fn fill_slot(&mut self, slot: u32, order: Ordering, fill: impl FnOnce(&mut [u8; BODY]) -> u32) {
        let line = self.line(slot);
        // SAFETY: a free slot is the writer's until it is published.
        line.control.store(fill(unsafe { &mut *line.body.get() }), order);
    }

    fn load_progress(&self, order: Ordering) -> u64 {
        self.header().progress.0.load(order)
    }

    #[inline]
    fn swap_progress(&self, progress: u64, order: Ordering) -> u64 {
        self.header().progress.0.swap(progress, order)
    }

    fn or_progress(&self, bits: u64, order: Ordering) -> u64 {
        self.header().progress.0.fetch_or(bits, order)
    }

    #[inline(always)]
    fn data(&self, range: Range<usize>) -> Option<&[u8]> {
        // SAFETY: the span lies in the mapping, and published bytes are the reader's.
        self.span(range).map(|span| unsafe { &*span })
    }

    #[inline(always)]
    fn data_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: the span lies in the mapping, and free bytes are the writer's.
        unsafe { &mut *self.span(range).expect("a payload is placed inside the data area") }
    }

    #[inline]
    fn buffer(&self, buffer: Buffer, range: Range<usize>) -> Option<&[u8]> {
        // SAFETY: the span lies in a mapping that we hold, and published bytes are the reader's.
        self.buffer_span(buffer, range).map(|span| unsafe { &*span })
    }

    #[inline]
    fn buffer_mut(&mut self, buffer: Buffer, range: Range<usize>) -> &mut [u8] {
        // SAFETY: the span lies in a mapping that we hold, and a buffer is its owner's until it is published.
        unsafe { &mut *self.buffer_span(buffer, range).expect("a payload is placed inside its buffer") }
    }

    #[inline(always)]
    fn claim(&mut self, slot: u32) {
        // SAFETY: a free slot is the writer's until it is published.
        unsafe { self.line(slot).body.get().cast::<u8>().write_volatile(0) };
    }

    #[inline(always)]
    fn prefetch(&self, slot: u32) {
        prefetch_for_write(self.line(slot));
    }

    #[inline(always)]
    fn prefetch_data(&self, offset: usize) {
        prefetch_for_read(self.start.wrapping_add(self.data_offset + offset));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_that_one_end_prefers_holds_for_the_pages_that_the_other_touches() {
        const MPOL_F_ADDR: usize = 2;
        let (writer, reader) = crate::private_ring(RingSizes { narrow: 4096, wide: 1 << 20 }).unwrap();
        writer.memory().prefer_node(0);
        let page = reader.memory().map.as_ptr().wrapping_add(1 << 19);
        let mut policy = -1;
        let mut nodes = [0u64; 16];
        // SAFETY: it writes one number, and the bits of 1024 nodes.
        unsafe {
            libc::syscall(libc::SYS_get_mempolicy, &raw mut policy, &raw mut nodes, 1024usize, page, MPOL_F_ADDR)
        };
        assert_eq!((policy, nodes[0]), (libc::MPOL_PREFERRED, 1));
    }
}
