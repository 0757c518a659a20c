//! Cross-memory attach: one copy, by the kernel, straight between two processes.
#![expect(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use estafet_btl::{Rdma, RegionMut, RemoteKey, Token};
use estafet_sys::credentials_behind;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::segment::MailboxPage;

/// A random word in private memory. Reading it back proves that a pid names its owner.
pub struct Probe {
    _word: Box<u64>,
}

impl Probe {
    pub fn publish(mailbox: &MailboxPage) -> io::Result<Self> {
        let word = Box::new(Token::random()?.word());
        // Relaxed: peers get the mailbox later, through a socket.
        mailbox.probe[0].store((&raw const *word).expose_provenance() as u64, Relaxed);
        mailbox.probe[1].store(*word, Relaxed);
        Ok(Self { _word: word })
    }
}

enum Trust {
    /// The probe's address and value. Across namespaces the pid may be somebody else's, or our own.
    Unproven([u64; 2]),
    Proven,
    Refused,
}

/// Access to one peer's memory.
pub struct Cma {
    pid: libc::pid_t,
    socket: Arc<OwnedFd>,
    process: Option<Arc<OwnedFd>>,
    trust: Trust,
}

impl Cma {
    /// To the peer at the other end of `socket`, whose pidfd is `process`.
    pub fn new(socket: Arc<OwnedFd>, process: Option<Arc<OwnedFd>>, mailbox: &MailboxPage) -> Self {
        let pid = credentials_behind(socket.as_fd()).map_or(0, |(pid, _)| pid as libc::pid_t);
        // Relaxed: see `Probe::publish`.
        let unproven = Trust::Unproven(mailbox.probe.each_ref().map(|word| word.load(Relaxed)));
        Self { pid, socket, process, trust: if pid > 0 { unproven } else { Trust::Refused } }
    }

    /// Whether it is worth trying.
    pub fn works(&mut self) -> bool {
        if let Trust::Unproven([address, expected]) = self.trust {
            let mut word = [0; 8];
            // SAFETY: the region is not used after the copy.
            let into = unsafe { RegionMut::new(word.as_mut_ptr(), word.len()) };
            let read = self.copy(Rdma::Get(into, RemoteKey { address, key: 0 }));
            self.trust = if read.is_ok() && word == expected.to_ne_bytes() { Trust::Proven } else { Trust::Refused };
        }
        matches!(self.trust, Trust::Proven)
    }

    /// Says whether all the bytes have moved.
    pub fn perform(&mut self, operation: Rdma) -> bool {
        if !self.works() || self.has_ended() {
            return false;
        }
        let result = self.copy(operation);
        // The kernel may be unable to pin one buffer, such as device memory, and able to pin the next.
        if result.as_ref().is_err_and(|error| error.raw_os_error() != Some(libc::EFAULT)) {
            self.trust = Trust::Refused;
        }
        result.is_ok()
    }

    /// Its pid may then be another process's. After `exec` it is another program's, and only the socket tells.
    fn has_ended(&self) -> bool {
        let hung_up = PollFd::new(&self.socket, PollFlags::RDHUP);
        let exited = self.process.as_ref().map_or(hung_up.clone(), |process| PollFd::new(process, PollFlags::IN));
        poll(&mut [hung_up, exited], Some(&Timespec::default())) != Ok(0)
    }

    fn copy(&self, operation: Rdma) -> io::Result<()> {
        let (call, local, len, remote): (unsafe extern "C" fn(_, _, _, _, _, _) -> _, _, _, _) = match operation {
            Rdma::Get(into, key) => (libc::process_vm_readv, into.start(), into.capacity(), key),
            Rdma::Put(from, key) => {
                (libc::process_vm_writev, from.bytes().as_ptr().cast_mut(), from.bytes().len(), key)
            }
        };
        let mut done = 0;
        while done < len {
            let here = libc::iovec { iov_base: local.wrapping_add(done).cast(), iov_len: len - done };
            let there = libc::iovec { iov_base: remote.at(done).address as *mut _, iov_len: len - done };
            // SAFETY: `here` lies within a region that allows this access. The kernel checks `there`.
            match unsafe { call(self.pid, &raw const here, 1, &raw const there, 1, 0) } {
                moved @ 1.. => done += moved as usize,
                _ => return Err(io::Error::last_os_error()),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::segment::MailboxMemory;

    #[test]
    fn a_pid_is_trusted_only_if_the_probe_is_behind_it() {
        let (mailbox, _) = MailboxMemory::create().unwrap();
        let _probe = Probe::publish(&mailbox).unwrap();
        let works = || Cma::new(Arc::new(UnixStream::pair().unwrap().0.into()), None, &mailbox).works();
        assert!(works());
        mailbox.probe[1].fetch_add(1, Relaxed);
        assert!(!works());
    }

    #[test]
    fn nothing_is_copied_once_the_peers_socket_has_closed() {
        let ((mailbox, _), (ours, theirs)) = (MailboxMemory::create().unwrap(), UnixStream::pair().unwrap());
        let (_probe, mut word) = (Probe::publish(&mailbox).unwrap(), [0u8; 8]);
        let mut cma = Cma::new(Arc::new(ours.into()), None, &mailbox);
        // SAFETY: it outlives the copies.
        let into = unsafe { RegionMut::new(word.as_mut_ptr(), word.len()) };
        let get = Rdma::Get(into, RemoteKey { address: mailbox.probe[0].load(Relaxed), key: 0 });
        assert!(cma.perform(get));
        drop(theirs);
        assert!(!cma.perform(get));
    }
}
