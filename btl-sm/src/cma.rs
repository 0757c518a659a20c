//! Cross-memory attach: one copy, by the kernel, straight between two processes.
//!
//! A pid may name another process: in another namespace, or once the peer has ended. So each endpoint keeps a random
//! *probe* word in private memory, and every copy counts only if that word is found behind the pid.
#![expect(unsafe_code)]

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use estafet_btl::{Rdma, Token};

/// This endpoint's probe word.
pub struct Probe(Box<AtomicU64>);

impl Probe {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Box::new(AtomicU64::new(Token::random()?.word()))))
    }

    /// Its address and its value.
    pub fn published(&self) -> [u64; 2] {
        // Relaxed: only the kernel reads it on others' behalf.
        [self.0.as_ptr().expose_provenance() as u64, self.0.load(Relaxed)]
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        // SAFETY: the word is ours until the box is freed. A plain store before that would be optimised away.
        unsafe { self.0.as_ptr().write_volatile(0) };
    }
}

/// Access to one peer's memory.
pub struct Cma {
    pid: libc::pid_t,
    probe: [u64; 2],
    /// `None` until it has been tried.
    works: Option<bool>,
}

fn iovec(address: u64, len: usize) -> libc::iovec {
    libc::iovec { iov_base: address as *mut _, iov_len: len }
}

impl Cma {
    /// To the peer that has published `probe`, and whose pid seems to be `pid`.
    pub fn new(pid: u32, probe: [u64; 2]) -> Self {
        Self { pid: pid as libc::pid_t, probe, works: None }
    }

    /// Whether it is worth trying.
    pub fn works(&mut self) -> bool {
        let works = self.works.unwrap_or_else(|| self.check_probe().is_ok());
        *self.works.insert(works)
    }

    /// Says whether all the bytes have moved.
    pub fn perform(&mut self, operation: Rdma) -> bool {
        if !self.works() {
            return false;
        }
        let result = self.copy(operation);
        // The kernel may be unable to pin one buffer, such as device memory, and able to pin the next.
        if result.as_ref().is_err_and(|error| error.raw_os_error() != Some(libc::EFAULT)) {
            self.works = Some(false);
        }
        result.is_ok()
    }

    fn copy(&self, operation: Rdma) -> io::Result<()> {
        let (local, len, remote) = match operation {
            Rdma::Get(into, key) => (into.start(), into.capacity(), key),
            Rdma::Put(from, key) => (from.bytes().as_ptr().cast_mut(), from.bytes().len(), key),
        };
        let mut done = 0;
        while done < len {
            let here = libc::iovec { iov_base: local.wrapping_add(done).cast(), iov_len: len - done };
            let there = iovec(remote.at(done).address, len - done);
            let moved = match operation {
                // SAFETY: `here` lies within a writable region.
                Rdma::Get(..) => unsafe { self.read_with_probe(here, there) }?,
                Rdma::Put(..) => self.check_probe().and_then(|()| self.write(here, there))?,
            };
            if moved == 0 {
                return Err(io::Error::from_raw_os_error(libc::EFAULT));
            }
            done += moved;
        }
        Ok(())
    }

    fn check_probe(&self) -> io::Result<()> {
        // SAFETY: an empty range is not written.
        unsafe { self.read_with_probe(iovec(0, 0), iovec(0, 0)) }.map(drop)
    }

    /// Reads the probe and `there` in one call, so from one process. Returns how much of `there` has come.
    ///
    /// # Safety
    /// `here` may be written.
    unsafe fn read_with_probe(&self, here: libc::iovec, there: libc::iovec) -> io::Result<usize> {
        let mut word = 0u64;
        let local = [libc::iovec { iov_base: (&raw mut word).cast(), iov_len: size_of::<u64>() }, here];
        let remote = [iovec(self.probe[0], size_of::<u64>()), there];
        // SAFETY: it writes `word`, and `here`, which the caller allows. The kernel checks the remote ranges.
        let read = unsafe { libc::process_vm_readv(self.pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
        let beyond_probe = usize::try_from(read).ok().and_then(|read| read.checked_sub(size_of::<u64>()));
        beyond_probe.filter(|_| word == self.probe[1]).ok_or_else(|| io::Error::from_raw_os_error(libc::ESRCH))
    }

    fn write(&self, here: libc::iovec, there: libc::iovec) -> io::Result<usize> {
        // SAFETY: it only reads this process's memory, and the kernel checks both ranges.
        let written = unsafe { libc::process_vm_writev(self.pid, &raw const here, 1, &raw const there, 1, 0) };
        usize::try_from(written).map_err(|_| io::Error::last_os_error())
    }
}

#[cfg(test)]
mod tests {
    use estafet_btl::{Region, RegionMut, RemoteKey};

    use super::*;

    #[test]
    fn nothing_is_copied_unless_the_probe_is_behind_the_pid() {
        let source = [7u8; 8];
        for is_put in [false, true] {
            let probe = Probe::new().unwrap();
            let mut cma = Cma::new(std::process::id(), probe.published());
            let mut target = [0u8; 8];
            let key = |start: *const u8| RemoteKey { address: start.expose_provenance() as u64, key: 0 };
            // SAFETY: both arrays outlive the copies, and nothing else touches them meanwhile.
            let (from, into) = unsafe { (Region::new(source.as_ptr(), 8), RegionMut::new(target.as_mut_ptr(), 8)) };
            let operation = if is_put { Rdma::Put(from, key(into.start())) } else { Rdma::Get(into, key(&source[0])) };
            assert!(cma.perform(operation));
            probe.0.fetch_add(1, Relaxed);
            assert!(!cma.perform(operation) && !cma.works());
            assert_eq!(target, source);
        }
    }
}
