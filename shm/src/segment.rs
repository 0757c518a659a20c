//! Making, finding and mapping shared memory.
#![expect(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;

use estafet_datatype::RegionMut;
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::process::{Resource, getrlimit};

/// Where another process finds a segment: the owner's pid and descriptor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Locator(pub u64);

/// An open memfd. What has been mapped stays valid when it is dropped.
pub struct Segment(File);

fn name_of(owner: u64) -> String {
    format!("estafet-shm-{owner:016x}")
}

impl Segment {
    /// An empty one. `owner` is a random number that its peers know this rank by.
    pub fn create(owner: u64) -> io::Result<Self> {
        let file = File::from(fs::memfd_create(name_of(owner), MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        // Shrinking would be a bus error in whoever has mapped it.
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(Self(file))
    }

    /// Makes it `len` bytes long. Pages that are never touched take no memory.
    pub fn grow(&self, len: usize) -> io::Result<()> {
        // Beyond this limit the kernel would send SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.set_len(len as u64)
    }

    /// It holds while this is open.
    pub fn locator(&self) -> Locator {
        Locator(u64::from(std::process::id()) << 32 | self.0.as_raw_fd() as u64)
    }

    /// Opens the one at `locator`, if that is `owner`'s.
    pub fn open(Locator(bits): Locator, owner: u64) -> io::Result<Self> {
        let path = format!("/proc/{}/fd/{}", bits >> 32, bits as u32);
        // In another pid namespace the path leads to a stranger's file, which must not even be opened.
        if !fs::readlink(&path, Vec::new())?.to_bytes().starts_with(format!("/memfd:{}", name_of(owner)).as_bytes()) {
            return Err(io::ErrorKind::NotFound.into());
        }
        let file = fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOCTTY | OFlags::NONBLOCK, Mode::empty())?;
        let is_sealed = fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        is_sealed.then(|| Self(file.into())).ok_or(io::ErrorKind::InvalidData.into())
    }

    /// Maps `range`, which starts at a multiple of 64 KiB.
    pub fn map(&self, range: Range<usize>) -> io::Result<Mapping> {
        if range.end as u64 > self.0.metadata()?.len() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        MmapOptions::new().offset(range.start as u64).len(range.len()).map_raw(&self.0).map(Mapping)
    }
}

/// Memory that other processes may write at any time.
pub struct Mapping(MmapRaw);

impl Mapping {
    /// `len` bytes of zeros that no other process has.
    pub fn private(len: usize) -> io::Result<Self> {
        MmapOptions::new().len(len).map_anon().map(|memory| Self(memory.into()))
    }

    /// The word at `offset`, which is a multiple of its size.
    #[inline(always)]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset < self.0.len() / 8 * 8, "a word lies outside its mapping");
        // SAFETY: it is aligned and inside the mapping, which cannot shrink, and any bits are an atomic word.
        unsafe { AtomicU64::from_ptr(self.0.as_mut_ptr().add(offset).cast()) }
    }

    /// The bytes of `range`, which must lie inside.
    ///
    /// # Safety
    /// The region is not used once this is dropped, and the ranks' protocol keeps a writer apart from all others.
    #[inline(always)]
    pub unsafe fn region(&self, range: Range<usize>) -> RegionMut {
        // SAFETY: the mapping is valid for its length, and the caller vouches for the rest.
        unsafe { RegionMut::new(self.0.as_mut_ptr(), self.0.len()) }.part(range)
    }
}
