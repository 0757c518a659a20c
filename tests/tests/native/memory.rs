//! Buffers with special mappings.
#![expect(unsafe_code)]

use std::os::fd::AsRawFd;

use memmap2::{MmapMut, MmapOptions};

const PAGE: usize = 64 << 10;
/// It divides no power of two, so an offset that has lost its high bits lands on other bytes.
const PERIOD: usize = 49 * PAGE;

/// Bytes that end where an inaccessible page begins.
pub struct Guarded {
    map: MmapMut,
    len: usize,
}

impl Guarded {
    pub fn new(len: usize) -> Self {
        let end = len.next_multiple_of(PAGE);
        let mut map = MmapOptions::new().len(end + PAGE).no_reserve_swap().map_anon().unwrap();
        // SAFETY: the page is the last of our own mapping, and `bytes` leaves it out.
        assert_eq!(unsafe { libc::mprotect(map.as_mut_ptr().add(end).cast(), PAGE, libc::PROT_NONE) }, 0);
        Self { map, len }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        let end = self.map.len() - PAGE;
        &mut self.map[end - self.len..end]
    }
}

/// A huge buffer that is one small file over and over, and then a tail of its own.
pub struct Aliased {
    map: MmapMut,
    len: usize,
}

impl Aliased {
    pub fn new(len: usize) -> Self {
        let mut map = MmapOptions::new().len(len).no_reserve_swap().map_anon().unwrap();
        let file = rustix::fs::memfd_create("period", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&file, PERIOD as u64).unwrap();
        for period in map.chunks_exact_mut(PERIOD) {
            let start = period.as_mut_ptr().cast();
            let access = libc::PROT_READ | libc::PROT_WRITE;
            // SAFETY: it replaces a part of our own mapping that holds nothing yet.
            let mapped =
                unsafe { libc::mmap(start, PERIOD, access, libc::MAP_SHARED | libc::MAP_FIXED, file.as_raw_fd(), 0) };
            assert_eq!(mapped, start);
        }
        Self { map, len }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.map
    }

    /// The period and the tail.
    pub fn distinct_parts(&mut self) -> (&mut [u8], &mut [u8]) {
        let (periods, tail) = self.map.split_at_mut(self.len / PERIOD * PERIOD);
        (&mut periods[..PERIOD], tail)
    }
}
