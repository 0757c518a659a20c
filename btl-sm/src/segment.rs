//! Shared memory: sealed memfds, and the layouts of a ring and of a mailbox.
//!
//! A memfd has no name, so nothing is left behind, and it takes no room in `/dev/shm`. Its seals
//! keep the other end from shrinking it under us, which would be a bus error.
#![expect(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create};

use crate::ring::{BODY, BYTES_PER_SLOT, LINE, Memory, Slot};

const DATA_LENS: std::ops::RangeInclusive<usize> = 1 << 10..=64 << 20;

/// Lines are fetched in pairs, so words with different writers are kept two lines apart.
#[repr(C, align(128))]
struct RingHeader {
    progress: Padded<AtomicU64>,
    attention: Padded<AtomicU64>,
}

#[repr(C, align(128))]
pub struct Padded<T>(pub T);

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

const _: () = assert!(size_of::<Line>() == LINE && size_of::<RingHeader>() == 256);

fn create(name: &str, len: usize) -> io::Result<(MmapRaw, OwnedFd)> {
    let descriptor = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    ftruncate(&descriptor, len as u64)?;
    fcntl_add_seals(&descriptor, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok((MmapOptions::new().len(len).map_raw(&descriptor)?, descriptor))
}

fn open(descriptor: &OwnedFd, plausible: impl Fn(usize) -> bool) -> io::Result<MmapRaw> {
    let sealed = fcntl_get_seals(descriptor).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    let len = fstat(descriptor)?.st_size as usize;
    if !(sealed && plausible(len)) {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "its memory is unsealed or has the wrong size"));
    }
    MmapOptions::new().len(len).map_raw(descriptor)
}

/// The bytes of a ring's data area. Both are powers of two.
#[derive(Clone, Copy)]
pub struct RingSizes {
    /// Those that it uses at first.
    pub narrow: usize,
    /// All of them. Pages that are never touched take no memory.
    pub wide: usize,
}

impl RingSizes {
    fn total(self) -> usize {
        size_of::<RingHeader>() + self.narrow / BYTES_PER_SLOT * LINE + self.wide
    }

    fn of_total(total: usize) -> Option<Self> {
        // The data area is more than half of the whole.
        let wide = total.checked_next_power_of_two()? / 2;
        let narrow = total.checked_sub(size_of::<RingHeader>() + wide)? / LINE * BYTES_PER_SLOT;
        let is_sound = |len: usize| len.is_power_of_two() && DATA_LENS.contains(&len);
        Some(Self { narrow, wide })
            .filter(|it| is_sound(narrow) && is_sound(wide) && narrow <= wide && it.total() == total)
    }
}

/// A header, the slots, and the data area.
pub struct RingMemory {
    map: MmapRaw,
    slots: u32,
    data_len: usize,
}

impl RingMemory {
    fn new(map: MmapRaw) -> Self {
        let RingSizes { narrow, wide } = RingSizes::of_total(map.len()).expect("the sizes are sound");
        Self { map, slots: (narrow / BYTES_PER_SLOT) as u32, data_len: wide }
    }

    /// A new ring, and the descriptor to give to its reader.
    pub fn create(sizes: RingSizes) -> io::Result<(Self, OwnedFd)> {
        create("estafet-ring", sizes.total()).map(|(map, descriptor)| (Self::new(map), descriptor))
    }

    /// Maps a ring that a peer has made.
    pub fn open(descriptor: &OwnedFd) -> io::Result<Self> {
        open(descriptor, |total| RingSizes::of_total(total).is_some()).map(Self::new)
    }

    /// Has its pages come from a NUMA node, whichever end touches them first. A refusal costs only time.
    pub fn prefer_node(&self, node: u32) {
        let mut nodes = vec![0u64; node as usize / 64 + 1];
        nodes[node as usize / 64] = 1 << (node % 64);
        let (start, len, policy) = (self.map.as_ptr(), self.map.len(), libc::MPOL_PREFERRED as usize);
        // SAFETY: it changes no byte of the mapping, and reads one bit fewer of `nodes` than it is told.
        unsafe { libc::syscall(libc::SYS_mbind, start, len, policy, nodes.as_ptr(), nodes.len() * 64 + 1, 0usize) };
    }

    /// The doorbell bit that the reader wants rung after every frame, or zero while it polls this ring.
    #[inline(always)]
    pub fn attention(&self) -> &AtomicU64 {
        &self.header().attention.0
    }

    #[inline(always)]
    fn header(&self) -> &RingHeader {
        // SAFETY: the mapping is page-aligned and starts with the header, which is all atomics.
        unsafe { &*self.map.as_ptr().cast() }
    }

    #[inline(always)]
    fn line(&self, slot: u32) -> &Line {
        let index = (slot & (self.slots - 1)) as usize;
        // SAFETY: `new` checked that this many slots follow the header. Any bits make a slot.
        unsafe { &*self.map.as_ptr().add(size_of::<RingHeader>()).cast::<Line>().add(index) }
    }

    #[inline(always)]
    fn span(&self, range: Range<usize>) -> Option<*mut [u8]> {
        let start = self.map.as_mut_ptr().wrapping_add(self.map.len() - self.data_len).wrapping_add(range.start);
        let inside = range.start <= range.end && range.end <= self.data_len;
        inside.then(|| std::ptr::slice_from_raw_parts_mut(start, range.end - range.start))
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

    #[inline(always)]
    fn claim(&mut self, slot: u32) {
        // SAFETY: a free slot is the writer's until it is published.
        unsafe { self.line(slot).body.get().cast::<u8>().write_volatile(0) };
    }

    #[inline(always)]
    fn prefetch(&self, slot: u32) {
        prefetch_for_writing(std::ptr::from_ref(self.line(slot)).cast());
    }

    #[inline(always)]
    fn prefetch_data(&self, offset: usize) {
        let line = self.map.as_ptr().wrapping_add(self.map.len() - self.data_len + offset);
        // SAFETY: a prefetch changes nothing and cannot fault.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
        let _ = line;
    }
}

#[inline(always)]
fn prefetch_for_writing(line: *const u8) {
    // SAFETY: a prefetch changes nothing and cannot fault. Processors without this one ignore it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
    let _ = line;
}

/// One page per endpoint, which all its local peers map.
#[repr(C, align(128))]
pub struct MailboxPage {
    pub doorbell: AtomicU64,
    /// Non-zero once the owner has closed in good order.
    pub closed: AtomicU64,
    /// Where the owner keeps a random word in private memory, and that word.
    pub probe: [AtomicU64; 2],
    pub cache: AtomicU64,
    /// Non-zero while the owner is in a wait. It changes often, so it keeps away from the doorbell.
    pub waiting: Padded<AtomicU64>,
}

/// A mapped [`MailboxPage`].
pub struct MailboxMemory(MmapRaw);

impl MailboxMemory {
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        create("estafet-mailbox", size_of::<MailboxPage>()).map(|(map, descriptor)| (Self(map), descriptor))
    }

    pub fn open(descriptor: &OwnedFd) -> io::Result<Self> {
        open(descriptor, |size| size == size_of::<MailboxPage>()).map(Self)
    }
}

impl std::ops::Deref for MailboxMemory {
    type Target = MailboxPage;

    #[inline(always)]
    fn deref(&self) -> &MailboxPage {
        // SAFETY: the mapping is page-aligned and of this size, and the page is all atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_readers_node_holds_for_the_pages_that_the_writer_touches() {
        const MPOL_F_ADDR: usize = 2;
        let (writers, descriptor) = RingMemory::create(RingSizes { narrow: 4096, wide: 1 << 20 }).unwrap();
        RingMemory::open(&descriptor).unwrap().prefer_node(0);
        let (mut policy, mut nodes, page) = (-1, [0u64; 16], writers.map.as_ptr().wrapping_add(1 << 19));
        // SAFETY: it writes one number, and the bits of 1024 nodes.
        unsafe {
            libc::syscall(libc::SYS_get_mempolicy, &raw mut policy, &raw mut nodes, 1024usize, page, MPOL_F_ADDR)
        };
        assert_eq!((policy, nodes[0]), (libc::MPOL_PREFERRED, 1));
    }

    #[test]
    fn memory_that_could_shrink_or_has_an_odd_size_is_refused() {
        let unsealed = memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
        let size = |narrow, wide| RingSizes { narrow, wide }.total();
        ftruncate(&unsealed, size(4096, 4096) as u64).unwrap();
        assert!(RingMemory::open(&unsealed).is_err());
        for size in [1, 4096, size(512, 512), size(4096, 4096) - 1, size(4096, 2048), size(4096, 128 << 20)] {
            let (_, sealed) = create("test", size).unwrap();
            assert!(RingMemory::open(&sealed).is_err() && MailboxMemory::open(&sealed).is_err(), "{size}");
        }
    }
}
