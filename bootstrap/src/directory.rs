//! Every rank's value, in one file in memory that all ranks share. A rank reads only those that it needs.
//!
//! The file starts with the offset of each value, and of the end.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::LONGEST_MESSAGE;

const OFFSET_LEN: usize = size_of::<u64>();

/// The values of a job's ranks.
#[derive(Debug)]
pub struct Directory(File);

impl Directory {
    pub(crate) fn new(values: &[Vec<u8>]) -> io::Result<Self> {
        let mut file = File::from(memfd_create("estafet-directory", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        let mut offset = 0;
        let lens = [(values.len() + 1) * OFFSET_LEN].into_iter().chain(values.iter().map(Vec::len));
        let offsets = lens.flat_map(|len| {
            offset += len as u64;
            offset.to_ne_bytes()
        });
        file.write_all(&[offsets.collect(), values.concat()].concat())?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE | SealFlags::SEAL)?;
        Ok(Self(file))
    }

    /// The value of one of the job's ranks.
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
