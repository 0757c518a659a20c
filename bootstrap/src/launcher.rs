//! What Estafet needs from whoever has started the job.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::Events;

/// No value that is put is longer than this, in bytes. Real ones take a few hundred.
pub const LONGEST_VALUE: usize = 32 << 10;
const RANKS_NAMED: usize = 16;

/// A process's place in its job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Place {
    /// The job's name, which is the same in all its ranks.
    pub job: String,
    /// The process's number, from zero.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
}

impl Place {
    /// That of `rank`, among the `size` ranks of `job`.
    pub fn new(job: impl Into<String>, rank: usize, size: usize) -> Self {
        Self { job: job.into(), rank, size }
    }
}

/// The jobs that take part in a collective.
///
/// Servers tell collectives apart by their lists of members, so sides that each listed themselves first would wait
/// for ever in two different ones. This type can hold only the one canonical order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Members(Vec<String>);

impl Members {
    /// Those `jobs`, in whatever order they come.
    pub fn new<'a>(jobs: impl IntoIterator<Item = &'a str>) -> Self {
        let mut jobs: Vec<_> = jobs.into_iter().map(String::from).collect();
        jobs.sort();
        jobs.dedup();
        Self(jobs)
    }

    /// Their names.
    pub fn jobs(&self) -> &[String] {
        &self.0
    }
}

/// A launcher, or a host that stands in for one.
///
/// A rank puts its values, passes one fence, and then gets other ranks' values as it needs them, from any thread.
/// No method outlasts its `timeout`. An error's text is the cause, which Estafet puts into a sentence.
pub trait Launcher: Send + Sync {
    /// What messages call it, such as "the PMIx server".
    fn name(&self) -> &str;

    /// This process's identity.
    fn place(&self) -> Place;

    /// Stores `value` under `key`, for other ranks to read after the fence.
    fn put(&self, key: &str, value: &[u8], timeout: Duration) -> io::Result<()>;

    /// Returns when every rank of the job has called it.
    fn fence(&self, timeout: Duration) -> io::Result<()>;

    /// What `rank` of `job` has put under `key`, or [`io::ErrorKind::NotFound`].
    fn get(&self, job: &str, rank: usize, key: &str, timeout: Duration) -> io::Result<Vec<u8>>;

    /// The job's ranks on this machine, as far as they are known. Their number decides how a rank waits.
    fn neighbours(&self) -> Vec<usize> {
        Vec::new()
    }

    /// A name that is the same for all jobs that this launcher can [`connect`](Self::connect).
    #[doc(hidden)]
    fn server_name(&self) -> Option<String> {
        None
    }

    /// Lets the jobs of one server get each other's values. All their ranks call it.
    #[doc(hidden)]
    fn connect(&self, members: &Members, timeout: Duration) -> io::Result<()> {
        let _ = (members, timeout);
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Undoes that, in the same way.
    #[doc(hidden)]
    fn disconnect(&self, members: &Members, timeout: Duration) -> io::Result<()> {
        let _ = (members, timeout);
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Where it posts its events.
    fn events(&self) -> Option<&Events> {
        None
    }

    /// If it has no thread of its own to post them: a descriptor that is readable while [`poll_events`](Self::poll_events)
    /// has something to do. It is asked for after the fence, and again after each such call.
    #[doc(hidden)]
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Posts the events that have come, without blocking.
    #[doc(hidden)]
    fn poll_events(&self) {}

    /// Whether this rank is to stay in start-up until [`Event::Released`](crate::Event::Released).
    #[doc(hidden)]
    fn holds(&self) -> bool {
        false
    }

    /// Says that this rank leaves in good order. It is the last call.
    fn leave(&self, timeout: Duration) {
        let _ = timeout;
    }
}

/// `ranks` as a part of a message, such as "rank 2, 5".
pub(crate) fn list_ranks(ranks: &[usize]) -> String {
    let named: Vec<_> = ranks.iter().take(RANKS_NAMED).map(usize::to_string).collect();
    format!("rank {}{}", named.join(", "), if ranks.len() > RANKS_NAMED { " and more" } else { "" })
}

pub(crate) fn no_answer(timeout: Duration) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("there was no answer in {timeout:?}"))
}

pub(crate) fn ended() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "it has ended")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_come_in_one_order_however_they_are_listed() {
        let jobs = ["prte@2", "prte@10", "prte@1", "prte@2"];
        for turn in 0..jobs.len().pow(4) {
            let order: Vec<_> = (0..4).map(|digit| turn / jobs.len().pow(digit) % jobs.len()).collect();
            if (0..jobs.len()).all(|index| order.contains(&index)) {
                let members = Members::new(order.iter().map(|&index| jobs[index]));
                assert_eq!(members.jobs(), ["prte@1", "prte@10", "prte@2"]);
            }
        }
    }
}
