//! A rank's side.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, io};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, recvmsg, send};

use crate::{DIRECTORY, Directory, LONGEST_MESSAGE, RANK_VARIABLE, SIZE_VARIABLE, SOCKET_VARIABLE};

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
    /// This process cannot hold the job's addresses.
    #[error("cannot open the job's addresses ({0}); check `ulimit -n`")]
    Directory(io::Error),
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
    pub fn exchange(self, value: &[u8]) -> Result<Directory, Error> {
        let Some(launcher) = self.launcher else { return Directory::new(&[value.to_vec()]).map_err(Error::Directory) };
        // It keeps a place for the directory: ranks that have theirs may dial us until we have no descriptor left.
        let spare = launcher.try_clone().map_err(Error::Directory)?;
        // If the launcher has given up already, its reason is waiting to be read.
        let _ = retry_on_intr(|| send(&launcher, value, SendFlags::NOSIGNAL));
        let _ = retry_on_intr(|| poll(&mut [PollFd::new(&launcher, PollFlags::IN)], None));
        let (mut message, mut space) =
            (vec![0; LONGEST_MESSAGE], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        drop(spare);
        let receive =
            || recvmsg(&launcher, &mut [IoSliceMut::new(&mut message)], &mut control, RecvFlags::CMSG_CLOEXEC);
        let len = retry_on_intr(receive).map_err(io::Error::from)?.bytes;
        match (&message[..len], control.drain().next()) {
            ([DIRECTORY], Some(RecvAncillaryMessage::ScmRights(mut rights))) if rights.len() == 1 => {
                Ok(rights.next().expect("there is one").into())
            }
            ([DIRECTORY], _) => Err(Error::Directory(Errno::MFILE.into())),
            ([_, reason @ ..], _) => Err(Error::Refused(String::from_utf8_lossy(reason).into())),
            ([], _) => Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
        }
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
