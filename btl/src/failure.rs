//! Why a peer is out of reach, in words for the user.

const CUT_OFF: &str = "is cut off: ";
const UNREACHABLE: &str = "cannot be reached: ";

/// How a peer was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FailureKind {
    /// It left in good order.
    Closed,
    /// It ended, or its link did, without closing.
    Died,
    /// There never was a link.
    Unreachable,
    /// It sent what no correct peer sends.
    Protocol,
}

/// The end of a peer. Whoever reports it adds the peer's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}; {remedy}")]
#[non_exhaustive]
pub struct Failure {
    /// For programs.
    pub kind: FailureKind,
    /// What happened, as the rest of a sentence that starts with the peer.
    pub cause: String,
    /// What the user can do about it.
    pub remedy: String,
}

impl Failure {
    /// The peer left in good order.
    pub fn closed() -> Self {
        Self::new(
            FailureKind::Closed,
            "has closed its endpoint",
            "make sure that every send has its receive before a rank finishes",
        )
    }

    /// The peer has turned a message down.
    #[doc(hidden)]
    pub fn declined() -> Self {
        Self {
            cause: "has closed its endpoint, or freed the context, without receiving this message".into(),
            ..Self::closed()
        }
    }

    /// It is this endpoint that has left.
    #[doc(hidden)]
    pub fn closed_here() -> Self {
        Self::new(
            FailureKind::Closed,
            "is out of reach, since this rank has closed",
            "close only after the last message",
        )
    }

    /// The peer's process is gone.
    pub fn died() -> Self {
        Self::new(
            FailureKind::Died,
            "ended or dropped its link without closing",
            "look in its output and its host's kernel log for a crash, a signal or the out-of-memory killer",
        )
    }

    /// The link has stopped working, because of `why`.
    pub fn cut_off(why: impl std::fmt::Display, remedy: &str) -> Self {
        Self::new(FailureKind::Died, &format!("{CUT_OFF}{why}"), remedy)
    }

    /// No link could be made, because of `why`.
    pub fn unreachable(why: impl std::fmt::Display, remedy: &str) -> Self {
        Self::new(FailureKind::Unreachable, &format!("{UNREACHABLE}{why}"), remedy)
    }

    /// This failure, of a link that never carried anything.
    pub fn before_any_link(self) -> Self {
        Self::unreachable(self.cause.trim_start_matches(CUT_OFF), &self.remedy)
    }

    /// That of [`unreachable`](Self::unreachable), when another transport has failed to make a link before.
    #[doc(hidden)]
    pub fn after(self, earlier: &Self) -> Self {
        let cause = self.cause.trim_start_matches(UNREACHABLE);
        let remedy = &self.remedy;
        Self::new(self.kind, &format!("{}, and {cause}", earlier.cause), &format!("{}, or {remedy}", earlier.remedy))
    }

    /// The peer sent `what`, which breaks the protocol.
    #[cold]
    pub fn protocol(what: &str) -> Self {
        Self::new(
            FailureKind::Protocol,
            &format!("sent {what}"),
            "run the same build of Estafet on every rank, and check that rank for memory corruption",
        )
    }

    fn new(kind: FailureKind, cause: &str, remedy: &str) -> Self {
        Self { kind, cause: cause.into(), remedy: remedy.into() }
    }
}
