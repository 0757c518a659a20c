//! The launcher's side.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use estafet_mca::Settings;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::net::{
    AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recv,
    send, sendmsg, socketpair,
};

use crate::{DIRECTORY, Directory, LONGEST_MESSAGE, RANK_VARIABLE, REFUSAL, SIZE_VARIABLE, SOCKET_VARIABLE, TIMEOUT};

const RANKS_NAMED: usize = 16;

/// Collects one value from every rank, and shares them with all.
pub struct Exchange {
    size: usize,
    timeout: Duration,
    sockets: Vec<OwnedFd>,
}

impl Exchange {
    /// For a job of `size` ranks.
    pub fn new(size: usize, settings: &Settings) -> Self {
        Self { size, timeout: settings.get(&TIMEOUT), sockets: Vec::new() }
    }

    /// Starts the next rank. No other thread may start a process meanwhile.
    pub fn spawn(&mut self, command: &mut Command) -> io::Result<Child> {
        let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        fcntl_setfd(&theirs, FdFlags::empty())?;
        command.env(SOCKET_VARIABLE, format!("{}:{}", theirs.as_raw_fd(), rustix::fs::fstat(&theirs)?.st_ino));
        command.env(RANK_VARIABLE, self.sockets.len().to_string()).env(SIZE_VARIABLE, self.size.to_string());
        self.sockets.push(ours);
        command.spawn()
    }

    /// Returns when every rank has the values, or has been told why not, or has ended.
    pub fn serve(self) {
        let share =
            |values: Vec<_>| Directory::new(&values).map_err(|why| format!("cannot share the addresses: {why}"));
        let directory = self.gather().and_then(share);
        // A rank that has ended needs no answer.
        self.sockets.iter().for_each(|socket| _ = answer(socket, &directory));
        for socket in &self.sockets {
            // Closing on a value that has not been read would reset the socket, and hide the answer.
            let _ = recv(socket, &mut [0], RecvFlags::empty());
        }
    }

    /// The clock starts with the first value: a program may work for long before it starts Estafet.
    fn gather(&self) -> Result<Vec<Vec<u8>>, String> {
        let (mut values, mut deadline) = (vec![Vec::new(); self.size], None::<Instant>);
        let (mut missing, mut message): (Vec<_>, _) = ((0..self.size).collect(), vec![0; LONGEST_MESSAGE - 1]);
        while !missing.is_empty() {
            let mut watched: Vec<_> =
                missing.iter().map(|&rank| PollFd::new(&self.sockets[rank], PollFlags::IN)).collect();
            let left = deadline.and_then(|end| Timespec::try_from(end.saturating_duration_since(Instant::now())).ok());
            if poll(&mut watched, left.as_ref()) == Ok(0) {
                return Err(self.latecomers(&missing));
            }
            for (&rank, _) in missing.iter().zip(&watched).filter(|(_, socket)| !socket.revents().is_empty()) {
                let Ok((len @ 1.., _)) = recv(&self.sockets[rank], &mut message[..], RecvFlags::empty()) else {
                    return Err(format!("rank {rank} ended without starting Estafet; see its output"));
                };
                values[rank] = message[..len].to_vec();
                deadline.get_or_insert(Instant::now() + self.timeout);
            }
            missing.retain(|&rank| values[rank].is_empty());
        }
        Ok(values)
    }

    fn latecomers(&self, missing: &[usize]) -> String {
        let named: Vec<_> = missing.iter().take(RANKS_NAMED).map(usize::to_string).collect();
        format!(
            "{} of {} ranks had not started Estafet {:?} after the first (rank {}{}); see what holds them up, or \
             raise bootstrap_timeout",
            missing.len(),
            self.size,
            self.timeout,
            named.join(", "),
            if missing.len() > RANKS_NAMED { " and more" } else { "" },
        )
    }
}

fn answer(socket: &OwnedFd, directory: &Result<Directory, String>) -> Result<usize, Errno> {
    let descriptors = match directory {
        Ok(directory) => [directory.as_fd()],
        Err(reason) => return send(socket, &[&[REFUSAL], reason.as_bytes()].concat(), SendFlags::NOSIGNAL),
    };
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    loop {
        match sendmsg(socket, &[IoSlice::new(&[DIRECTORY])], &mut control, SendFlags::NOSIGNAL) {
            // A user's descriptors in flight are limited, and the ranks are taking theirs.
            Err(Errno::TOOMANYREFS | Errno::INTR) => std::thread::sleep(Duration::from_millis(1)),
            sent => return sent,
        }
    }
}
