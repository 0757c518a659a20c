//! `estafet run`. A rank inherits a socket to the launcher's [`Exchange`], and a file for the [`Directory`].
//!
//! ```text
//!   rank                     launcher
//!     Arrived + values ──►     when all have, it fills the directory
//!                      ◄──     Fenced, or Refused
//!                      ◄──     Released and Died, at any time
//!     Leaving          ──►     a socket that ends without it is a death
//! ```

mod directory;
mod exchange;
mod wire;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use directory::Directory;
pub use exchange::Exchange;
use rustix::event::PollFlags;
use wire::{FromRank, ToRank, receive_message, send_message};

use crate::launcher::no_answer;
use crate::{Event, Events, Launcher, Place, inherited};

/// The number and inode of the socket and of the directory, and 1 if the rank is held, with colons between them.
/// The inodes show that the descriptors are still the ones meant.
pub const VARIABLE: &str = "ESTAFET_LAUNCHER";
/// A rank's number and the number of ranks, which programs and scripts may read too.
pub const RANK_VARIABLE: &str = "ESTAFET_RANK";
pub const SIZE_VARIABLE: &str = "ESTAFET_SIZE";
/// The launcher keeps a fence's deadline, since it can name who is missing. A rank waits this much longer for it.
const GRACE: Duration = Duration::from_secs(2);

type Values = BTreeMap<String, Vec<u8>>;

/// A rank's side.
pub struct Run {
    place: Place,
    socket: OwnedFd,
    directory: Directory,
    is_held: bool,
    values: Mutex<Values>,
    events: Events,
    has_ended: OnceLock<()>,
}

impl Run {
    pub fn inherit() -> Result<Self, String> {
        let inherit = || {
            let fields = std::env::var(VARIABLE).ok()?;
            let fields: Vec<u64> = fields.split(':').map(|field| field.parse().ok()).collect::<Option<_>>()?;
            let [socket, socket_inode, file, file_inode, hold] = fields[..] else { return None };
            let take = |number, inode| inherited::descriptor(number as usize, |found| found.st_ino == inode);
            let rank = inherited::number(RANK_VARIABLE)?;
            let size = inherited::number(SIZE_VARIABLE)?;
            Some(Self {
                place: Place::new(file_inode.to_string(), rank, size),
                socket: take(socket, socket_inode)?,
                directory: take(file, file_inode)?.into(),
                is_held: hold == 1,
                values: Mutex::default(),
                events: Events::default(),
                has_ended: OnceLock::new(),
            })
        };
        inherit()
            .ok_or("the socket to `estafet run` is gone; whatever starts a rank must leave descriptors open".into())
    }

    /// Posts the events that have come, up to the answer to the fence.
    fn read(&self) -> Option<io::Result<()>> {
        loop {
            match receive_message(&self.socket).transpose()? {
                Ok(ToRank::Released) => self.events.post(Event::Released),
                Ok(ToRank::Died(rank)) => self.events.post(Event::Died(self.place.job.clone(), rank)),
                Ok(ToRank::Fenced) => return Some(Ok(())),
                Ok(ToRank::Refused { why, is_late }) => {
                    return Some(Err(io::Error::new(
                        if is_late { ErrorKind::TimedOut } else { ErrorKind::Other },
                        why,
                    )));
                }
                Err(error) => return Some(Err(error)),
            }
        }
    }
}

impl Launcher for Run {
    fn name(&self) -> &str {
        "`estafet run`"
    }

    fn place(&self) -> Place {
        self.place.clone()
    }

    fn put(&self, key: &str, value: &[u8], _: Duration) -> io::Result<()> {
        estafet_sys::lock(&self.values).insert(key.into(), value.into());
        Ok(())
    }

    fn fence(&self, timeout: Duration) -> io::Result<()> {
        let values = std::mem::take(&mut *estafet_sys::lock(&self.values));
        let values = postcard::to_stdvec(&values).expect("a vector takes any values");
        // If the launcher has ended, the next read says so.
        let _ = send_message(&self.socket, &FromRank::Arrived { pid: std::process::id(), timeout, values });
        let deadline = Instant::now() + timeout + GRACE;
        while inherited::is_ready(&self.socket, PollFlags::IN, deadline) {
            if let Some(answer) = self.read() {
                return answer;
            }
        }
        Err(no_answer(timeout))
    }

    fn get(&self, job: &str, rank: usize, key: &str, _: Duration) -> io::Result<Vec<u8>> {
        if job != self.place.job || rank >= self.place.size {
            return Err(ErrorKind::NotFound.into());
        }
        let mut values: Values = postcard::from_bytes(&self.directory.get(rank)?).map_err(io::Error::other)?;
        values.remove(key).ok_or(ErrorKind::NotFound.into())
    }

    fn neighbours(&self) -> Vec<usize> {
        (0..self.place.size).collect()
    }

    fn events(&self) -> Option<&Events> {
        Some(&self.events)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.has_ended.get().is_none().then(|| self.socket.as_fd())
    }

    fn poll_events(&self) {
        // Nobody is left who could release us.
        if self.read().is_some() && self.has_ended.set(()).is_ok() {
            self.events.post(Event::Released);
        }
    }

    fn holds(&self) -> bool {
        self.is_held
    }

    fn leave(&self, _: Duration) {
        // This fails only if the launcher has ended.
        let _ = send_message(&self.socket, &FromRank::Leaving);
    }
}
