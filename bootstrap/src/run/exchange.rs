//! The launcher's side.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use super::{Directory, FromRank, RANK_VARIABLE, SIZE_VARIABLE, ToRank, VARIABLE, receive_message, send_message};
use crate::inherited::left;
use crate::launcher::list_ranks;

/// Collects the values of every rank, shares them with all, and then reports deaths.
pub struct Exchange {
    size: usize,
    holds: bool,
    directory: Directory,
    sockets: Vec<OwnedFd>,
}

impl Exchange {
    /// For a job of `size` ranks. If it `holds` them, they stay in start-up until they are released.
    pub fn new(size: usize, holds: bool) -> io::Result<Self> {
        Ok(Self { size, holds, directory: Directory::new()?, sockets: Vec::new() })
    }

    /// Starts the next rank. No other thread may start a process meanwhile.
    pub fn spawn(&mut self, command: &mut Command) -> io::Result<Child> {
        let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        fcntl_setfd(&theirs, FdFlags::empty())?;
        let describe = |fd: BorrowedFd<'_>| rustix::fs::fstat(fd).map(|it| format!("{}:{}", fd.as_raw_fd(), it.st_ino));
        let fields = [describe(theirs.as_fd())?, describe(self.directory.as_fd())?, u8::from(self.holds).to_string()];
        command.env(VARIABLE, fields.join(":"));
        command.env(RANK_VARIABLE, self.sockets.len().to_string()).env(SIZE_VARIABLE, self.size.to_string());
        self.sockets.push(ours);
        command.spawn()
    }

    /// Lets the ranks go on, also those that have not come to be held yet.
    pub fn release(&self) {
        self.broadcast(0..self.size, &ToRank::Released);
    }

    /// Serves the ranks until all have left. When all have started Estafet, `arrived` is given their pids.
    pub fn serve(&self, arrived: impl FnOnce(&[u32])) {
        let pids = match self.gather() {
            Ok(pids) => pids,
            Err(refusal) => return self.broadcast(0..self.size, &refusal),
        };
        self.broadcast(0..self.size, &ToRank::Fenced);
        arrived(&pids);
        let mut present: Vec<_> = (0..self.size).collect();
        while !present.is_empty() {
            for rank in self.take_readable(&mut present, None) {
                if !matches!(receive_message(&self.sockets[rank]), Ok(Some(FromRank::Leaving))) {
                    self.broadcast(present.iter().copied(), &ToRank::Died(rank));
                }
            }
        }
    }

    /// Fills the directory. The clock starts with the first rank: a program may work for long before it starts Estafet.
    fn gather(&self) -> Result<Vec<u32>, ToRank> {
        let refuse = |why, is_late| ToRank::Refused { why, is_late };
        let mut all = vec![Vec::new(); self.size];
        let mut pids = vec![0; self.size];
        let (mut missing, mut limit): (Vec<_>, Option<(Instant, Duration)>) = ((0..self.size).collect(), None);
        while !missing.is_empty() {
            let readable = self.take_readable(&mut missing, limit.map(|(deadline, _)| deadline));
            if let Some((_, timeout)) = limit.filter(|_| readable.is_empty()) {
                let late = missing.len();
                let size = self.size;
                let named = list_ranks(&missing);
                let why =
                    format!("{late} of {size} ranks had not started Estafet {timeout:?} after the first ({named})");
                return Err(refuse(why, true));
            }
            for rank in readable {
                let Ok(Some(FromRank::Arrived { pid, timeout, values })) = receive_message(&self.sockets[rank]) else {
                    return Err(refuse(format!("rank {rank} ended without starting Estafet"), false));
                };
                all[rank] = values;
                pids[rank] = pid;
                limit = limit.into_iter().chain([(Instant::now() + timeout, timeout)]).min();
            }
        }
        self.directory.fill(&all).map(|()| pids).map_err(|why| refuse(format!("it cannot share them ({why})"), false))
    }

    /// Waits for some of `ranks` to send or end, and removes those from the list.
    fn take_readable(&self, ranks: &mut Vec<usize>, deadline: Option<Instant>) -> Vec<usize> {
        let mut watched: Vec<_> = ranks.iter().map(|&rank| PollFd::new(&self.sockets[rank], PollFlags::IN)).collect();
        let _ = retry_on_intr(|| poll(&mut watched, deadline.map(left).as_ref()));
        let mut is_readable = watched.iter().map(|socket| !socket.revents().is_empty());
        ranks.extract_if(.., |_| is_readable.next() == Some(true)).collect()
    }

    fn broadcast(&self, ranks: impl Iterator<Item = usize>, message: &ToRank) {
        // A send fails only if that rank has ended.
        for rank in ranks {
            _ = send_message(&self.sockets[rank], message);
        }
    }
}
