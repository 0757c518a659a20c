//! An endpoint's segment: one sparse memfd, with its mailbox and then the rings that it reads.
//!
//! A memfd has no name, so nothing is left behind, and it takes no room in `/dev/shm`. Its seals keep a peer from
//! shrinking it, which would be a bus error here. A ring lies with its reader, so that it outlives its writer.
#![expect(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use estafet_btl::{Identity, Token, descriptors};
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::process::{Resource, getrlimit};

use crate::mailbox::Mailbox;
use crate::ring::{Announcement, EndState, Reader, RingMemory, RingSizes, Writer};

/// Offsets are multiples of this, which is a multiple of every page size.
const UNIT: u64 = 64 << 10;
/// Room for ten thousand of the largest rings. Pages that are never touched take no memory.
const LEN: u64 = 1 << 40;

/// Where a ring lies in its segment, and its sizes, in one word that is never zero.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RingId(pub u64);

impl RingId {
    fn new(offset: u64, sizes: RingSizes) -> Self {
        Self(offset | u64::from(sizes.narrow.ilog2()) << 8 | u64::from(sizes.wide.ilog2()))
    }

    fn offset(self) -> u64 {
        self.0 / UNIT * UNIT
    }

    fn sizes(self) -> Option<RingSizes> {
        let size = |log: u64| 1usize.checked_shl((log & 0xff) as u32);
        Some(RingSizes { narrow: size(self.0 >> 8)?, wide: size(self.0)? }).filter(RingSizes::is_valid)
    }
}

/// An open segment, our own or a peer's. What has been mapped stays valid when it is dropped.
pub struct Segment {
    file: File,
    len: u64,
}

fn name_of(owner: Identity) -> String {
    format!("estafet-sm-{owner}")
}

fn invalid(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

impl Segment {
    /// It has room for at least one ring of `sizes`.
    pub fn create(owner: Identity, sizes: RingSizes) -> io::Result<Self> {
        let file = File::from(fs::memfd_create(name_of(owner), MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        // Beyond this limit the kernel would send SIGXFSZ.
        let len = getrlimit(Resource::Fsize).current.unwrap_or(LEN).min(LEN);
        if len < UNIT + sizes.total() as u64 {
            return Err(io::Error::other("`ulimit -f` leaves no room for a ring"));
        }
        file.set_len(len)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(Self { file, len })
    }

    /// Opens descriptor `number` of process `pid`, if that is the segment of `owner`. The kernel allows it to a
    /// process of the same user, whatever Yama says of tracing.
    pub fn open_in_proc(pid: u32, number: u32, owner: Identity) -> io::Result<Self> {
        let path = format!("/proc/{pid}/fd/{number}");
        // In another pid namespace the path leads to a stranger's file, which must not even be opened.
        let target = fs::readlink(&path, Vec::new())?;
        if !target.to_bytes().starts_with(format!("/memfd:{}", name_of(owner)).as_bytes()) {
            return Err(invalid("its pid is another process's here"));
        }
        let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOCTTY | OFlags::NONBLOCK;
        Self::from_descriptor(descriptors::open(|| fs::open(&path, flags, Mode::empty()))?)
    }

    pub fn from_descriptor(descriptor: OwnedFd) -> io::Result<Self> {
        if !fs::fcntl_get_seals(&descriptor).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return Err(invalid("its memory is not sealed"));
        }
        Ok(Self { len: fs::fstat(&descriptor)?.st_size as u64, file: descriptor.into() })
    }

    fn map(&self, offset: u64, len: usize) -> io::Result<MmapRaw> {
        if offset.saturating_add(len as u64) > self.len {
            return Err(io::Error::other("the segment is full, by the limit of `ulimit -f`"));
        }
        MmapOptions::new().offset(offset).len(len).map_raw(&self.file)
    }

    pub fn map_mailbox(&self) -> io::Result<MappedMailbox> {
        self.map(0, size_of::<Mailbox>()).map(MappedMailbox)
    }

    /// Takes room for a new ring, and maps it. `mailbox` is this segment's.
    pub fn allocate_ring(&self, mailbox: &Mailbox, sizes: RingSizes) -> io::Result<(RingId, RingMemory)> {
        let taken = mailbox.allocate((sizes.total() as u64).next_multiple_of(UNIT));
        let id = RingId::new(taken.saturating_add(UNIT) / UNIT * UNIT, sizes);
        Ok((id, self.map_ring(id)?))
    }

    pub fn map_ring(&self, id: RingId) -> io::Result<RingMemory> {
        let sizes = id.sizes().filter(|_| id.offset() >= UNIT).ok_or_else(|| invalid("its ring has the wrong size"))?;
        Ok(RingMemory::new(self.map(id.offset(), sizes.total())?, sizes))
    }

    /// What the writer of a new ring has said in it. This needs no mapping, so it works when there is no room for one.
    pub fn read_announcement(&self, id: RingId) -> io::Result<Announcement> {
        let mut bytes = [0; Announcement::LEN];
        self.file.read_exact_at(&mut bytes, id.offset() + Announcement::OFFSET)?;
        Ok(Announcement::from_bytes(bytes))
    }

    /// Tells the writer of a ring that nobody will read it.
    pub fn refuse_ring(&self, id: RingId) {
        // It can fail only for lack of memory, and this page exists.
        let _ = self.file.write_at(&[EndState::Refused as u8], id.offset() + EndState::READER_OFFSET);
    }
}

impl AsFd for Segment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// A mapped [`Mailbox`].
pub struct MappedMailbox(MmapRaw);

impl Deref for MappedMailbox {
    type Target = Mailbox;

    #[inline(always)]
    fn deref(&self) -> &Mailbox {
        // SAFETY: the mapping is page-aligned, of a mailbox's size and cannot shrink, and a mailbox is all atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

/// Both ends of a ring that no other process knows of, for tests and benchmarks.
pub fn private_ring(sizes: RingSizes) -> io::Result<(Writer<RingMemory>, Reader<RingMemory>)> {
    let segment = Segment::create(Token::random()?.identity(), sizes)?;
    let (id, memory) = segment.allocate_ring(&*segment.map_mailbox()?, sizes)?;
    Ok((Writer::new(memory), Reader::new(segment.map_ring(id)?)))
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    const SIZES: RingSizes = RingSizes { narrow: 4096, wide: 4096 };

    #[test]
    fn only_the_owners_segment_is_opened_through_proc() {
        let [owner, other] = [1, 2].map(|byte| Token([byte; 16]).identity());
        let segment = Segment::create(owner, SIZES).unwrap();
        let open = |owner| Segment::open_in_proc(std::process::id(), segment.as_fd().as_raw_fd() as u32, owner);
        assert!(open(owner).is_ok() && open(other).is_err());
    }

    #[test]
    fn memory_that_could_shrink_and_rings_of_odd_sizes_or_places_are_refused() {
        assert!(Segment::from_descriptor(fs::memfd_create("test", MemfdFlags::CLOEXEC).unwrap()).is_err());
        let segment = Segment::create(Token([1; 16]).identity(), SIZES).unwrap();
        let maps = |offset, narrow, wide| segment.map_ring(RingId::new(offset, RingSizes { narrow, wide })).is_ok();
        assert!(maps(UNIT, 4096, 4096));
        assert!(!maps(0, 4096, 4096) && !maps(LEN - UNIT, 4096, 1 << 20));
        assert!(!maps(UNIT, 512, 512) && !maps(UNIT, 4096, 2048) && !maps(UNIT, 4096, 128 << 20));
    }
}
