//! Every rank's values, in one file in memory that all ranks share. A rank reads only those that it needs.
//!
//! The file starts with the offset of each rank's, and of the end.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use super::wire::LONGEST_MESSAGE;

const OFFSET_LEN: usize = size_of::<u64>();

pub struct Directory(File);

impl Directory {
    /// An empty one, which every process that we start inherits.
    pub fn new() -> io::Result<Self> {
        Ok(memfd_create("estafet-directory", MemfdFlags::ALLOW_SEALING)?.into())
    }

    /// Writes it, once and for all.
    pub fn fill(&self, values: &[Vec<u8>]) -> io::Result<()> {
        let mut offset = 0;
        let lens = [(values.len() + 1) * OFFSET_LEN].into_iter().chain(values.iter().map(Vec::len));
        let offsets = lens.flat_map(|len| {
            offset += len as u64;
            offset.to_ne_bytes()
        });
        self.0.write_all_at(&[offsets.collect(), values.concat()].concat(), 0)?;
        Ok(fcntl_add_seals(&self.0, SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE | SealFlags::SEAL)?)
    }

    /// What one of the job's ranks has given.
    pub fn get(&self, rank: usize) -> io::Result<Vec<u8>> {
        let mut bounds = [[0; OFFSET_LEN]; 2];
        self.0.read_exact_at(bounds.as_flattened_mut(), (rank * OFFSET_LEN) as u64)?;
        let [start, end] = bounds.map(u64::from_ne_bytes);
        let mut value = vec![0; (end.saturating_sub(start) as usize).min(LONGEST_MESSAGE)];
        self.0.read_exact_at(&mut value, start).map(|()| value)
    }
}

impl From<OwnedFd> for Directory {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor.into())
    }
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
