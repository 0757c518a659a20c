//! A rank's side.

use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, io};

use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::{LONGEST_MESSAGE, RANK_VARIABLE, SIZE_VARIABLE, SOCKET_VARIABLE, VALUE};

/// Why a rank could not join its job.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The environment speaks of a launcher that is not there.
    #[error(
        "the socket to `estafet run` is gone: a rank can start Estafet once, and whatever starts it must leave \
         descriptors open. To run this program as a job of its own, unset {SOCKET_VARIABLE}"
    )]
    NoLauncher,
    /// The launcher has given up on the exchange, for this reason.
    #[error("{0}")]
    Refused(String),
    /// The launcher has ended.
    #[error("`estafet run` ended before all ranks had started ({0}); see its output")]
    LauncherEnded(#[from] io::Error),
}

/// This process's place in its job.
#[derive(Debug)]
pub struct Job {
    /// Its number, from zero.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    launcher: Option<OwnedFd>,
}

impl Job {
    /// This process's rank, if `estafet run` started it.
    pub fn launched_rank() -> Option<usize> {
        env::var_os(SOCKET_VARIABLE).and(number(RANK_VARIABLE))
    }

    /// Finds out from the environment.
    pub fn join() -> Result<Self, Error> {
        if env::var_os(SOCKET_VARIABLE).is_none() {
            return Ok(Self { rank: 0, size: 1, launcher: None });
        }
        let place = number(RANK_VARIABLE).zip(number(SIZE_VARIABLE)).filter(|(rank, size)| rank < size);
        let ((rank, size), socket) = place.zip(inherited_socket()).ok_or(Error::NoLauncher)?;
        Ok(Self { rank, size, launcher: Some(socket) })
    }

    /// Gives `value`, which is not empty, and returns every rank's. The launcher keeps the deadline.
    pub fn exchange(self, value: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let Some(launcher) = self.launcher else { return Ok(vec![value.to_vec()]) };
        // If the launcher has given up already, its reason is waiting to be read.
        let _ = retry_on_intr(|| send(&launcher, value, SendFlags::NOSIGNAL));
        let mut message = vec![0; LONGEST_MESSAGE];
        let mut next = || {
            let (len, _) =
                retry_on_intr(|| recv(&launcher, &mut message[..], RecvFlags::empty())).map_err(io::Error::from)?;
            match &message[..len] {
                [VALUE, value @ ..] => Ok(value.to_vec()),
                [_, reason @ ..] => Err(Error::Refused(String::from_utf8_lossy(reason).into())),
                [] => Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
            }
        };
        (0..self.size).map(|_| next()).collect()
    }
}

fn number(variable: &str) -> Option<usize> {
    env::var(variable).ok()?.parse().ok()
}

#[expect(unsafe_code)]
fn inherited_socket() -> Option<OwnedFd> {
    static TAKEN: AtomicBool = AtomicBool::new(false);
    let variable = env::var(SOCKET_VARIABLE).ok()?;
    let (number, inode) = variable.split_once(':')?;
    let number = number.parse::<RawFd>().ok().filter(|&number| number >= 0)?;
    // SAFETY: it is only looked at, and a closed descriptor gives an error.
    let found = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(number) }).ok()?;
    // Relaxed: the flag guards no other memory.
    if inode != found.st_ino.to_string() || TAKEN.swap(true, Ordering::Relaxed) {
        return None;
    }
    // SAFETY: it is the launcher's socket, which is here for us alone, and is taken once.
    let socket = unsafe { OwnedFd::from_raw_fd(number) };
    fcntl_setfd(&socket, FdFlags::CLOEXEC).ok().map(|()| socket)
}
