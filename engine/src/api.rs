//! The results that the Rust API shows to users. Every error gives the cause and the remedy.

use std::fmt;

use estafet_btl::{Failure, FailureKind};
use estafet_progress::WaitError;

/// A message's envelope and length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rank that sent it.
    pub source: usize,
    /// Its tag.
    pub tag: u32,
    /// Its length in bytes.
    pub len: usize,
}

#[doc(hidden)]
impl From<estafet_pml::Status> for Status {
    #[inline]
    fn from(status: estafet_pml::Status) -> Self {
        let envelope = status.info.envelope;
        Self { source: envelope.source().0 as usize, tag: envelope.tag().0 as u32, len: status.len }
    }
}

/// A result with an [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call or a request failed.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A parameter has a bad value, or a parameter file cannot be read.
    #[error("{0}")]
    Parameter(String),
    /// The ranks could not find each other.
    #[error("{0}")]
    Startup(String),
    /// Two jobs could not connect, or disconnect.
    #[error("{0}")]
    Connect(String),
    /// The system refused what an endpoint needs.
    #[error("cannot open an endpoint: {0}; check `ulimit -n`, `ulimit -u` and any seccomp filter")]
    System(std::io::Error),
    /// The operation depends on a peer that is out of reach. Other peers are not affected.
    #[error(transparent)]
    Peer(PeerError),
    /// The job has no such rank.
    #[error("there is no rank {rank}: ranks count from 0, and this job has {size}")]
    #[non_exhaustive]
    NoSuchRank {
        /// The rank asked for.
        rank: usize,
        /// The number of ranks.
        size: usize,
    },
    /// A message was longer than its receive. It is consumed, and a borrowed buffer holds its start.
    #[error(
        "a message of {} bytes from rank {} with tag {} does not fit into {capacity} bytes; \
         use a larger buffer, or probe first",
        status.len, status.source, status.tag
    )]
    #[non_exhaustive]
    Truncated {
        /// The message, with its whole length.
        status: Status,
        /// The bytes that there was room for.
        capacity: usize,
    },
    /// The request was cancelled before any match, by its owner or because this rank closed.
    #[error("the request was cancelled")]
    Cancelled,
    /// A wait's deadline passed. Its requests are still pending.
    #[error("the deadline passed")]
    TimedOut,
    /// A callback waited, deeper than the parameter `progress_nested_waits` allows.
    #[error("{0}")]
    NestedWait(String),
    /// The arguments of a collective or a one-sided call do not fit each other, or those of another rank.
    #[error("{0}")]
    Misuse(String),
    /// A one-sided call reaches outside its target's window.
    #[error("{0}")]
    OutOfRange(String),
    /// A call on a window does not fit the epochs that are open.
    #[error("{0}")]
    Epoch(String),
    /// A rank has no memory for its part of a window.
    #[error("{0}")]
    NoMemory(String),
}

impl Error {
    #[doc(hidden)]
    pub fn no_such_rank(rank: usize, size: usize) -> Self {
        Self::NoSuchRank { rank, size }
    }

    #[doc(hidden)]
    #[cold]
    pub fn nested_collective() -> Self {
        let advice = "give each thread, and each callback, a communicator of its own";
        Self::Misuse(format!("a collective is called while another is under way on the same communicator; {advice}"))
    }
}

#[doc(hidden)]
impl From<WaitError> for Error {
    #[cold]
    fn from(error: WaitError) -> Self {
        match error {
            WaitError::TimedOut | WaitError::Interrupted => Self::TimedOut,
            WaitError::TooDeep(_) => Self::NestedWait(error.to_string()),
        }
    }
}

#[doc(hidden)]
impl From<estafet_bootstrap::Error> for Error {
    fn from(error: estafet_bootstrap::Error) -> Self {
        Self::Startup(error.to_string())
    }
}

/// The message, since this is the form in which `main` and `unwrap` print an error.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The loss of a peer.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{name} {failure}")]
pub struct PeerError {
    name: String,
    failure: Failure,
}

/// How a peer was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerErrorKind {
    /// It, or this rank, has closed in good order.
    Closed,
    /// It ended without closing, or its link was cut.
    Died,
    /// No link to it could be made.
    Unreachable,
    /// It sent what no correct peer sends.
    Protocol,
}

impl PeerError {
    pub(crate) fn new(name: String, failure: Failure) -> Self {
        Self { name, failure }
    }

    /// The peer, in words, such as `rank 3 (pid 4711 on node7)`.
    pub fn peer(&self) -> &str {
        &self.name
    }

    /// How it was lost.
    pub fn kind(&self) -> PeerErrorKind {
        match self.failure.kind {
            FailureKind::Closed => PeerErrorKind::Closed,
            FailureKind::Unreachable => PeerErrorKind::Unreachable,
            FailureKind::Protocol => PeerErrorKind::Protocol,
            _ => PeerErrorKind::Died,
        }
    }
}
