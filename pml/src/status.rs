//! The names of requests, and how they end.

use estafet_btl::PeerId;

use crate::envelope::{Envelope, MatchInfo};

/// Names a request. It carries a generation, so a stale or forged one finds nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(u64);

impl RequestId {
    /// Names no request, ever.
    pub(crate) const NONE: Self = Self(u64::MAX);

    /// The first name of an entry in the table of requests. Its generations are odd.
    pub(crate) fn first(index: u32) -> Self {
        Self(1 << 32 | u64::from(index))
    }

    /// The next name of the same entry.
    #[inline(always)]
    pub(crate) fn successor(self) -> Self {
        Self(self.0.wrapping_add(2 << 32))
    }

    /// For a receive that is in the posted queue alone, at `slot`. Its generation is even.
    #[inline(always)]
    pub(crate) fn inline(slot: u32, serial: u64) -> Self {
        Self(serial << 33 | u64::from(slot))
    }

    /// That index, or that slot.
    #[inline(always)]
    pub(crate) fn index(self) -> u32 {
        self.0 as u32
    }

    /// For the wire, and for C.
    #[inline(always)]
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The reverse of [`to_bits`](Self::to_bits).
    #[inline(always)]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// As asked.
    Done,
    /// The message was longer than the buffer, which holds its start.
    Truncated,
    /// It was cancelled before any match.
    Cancelled,
    /// This peer is closing, and will never receive the message.
    Declined(PeerId),
    /// This peer is lost. Its endpoint knows why.
    Failed(PeerId),
}

/// The result of a request or a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    /// The message's envelope and data, or zeros if there was no message.
    pub info: MatchInfo,
    /// The message's whole length, even if it was truncated.
    pub len: usize,
    /// How it ended.
    pub outcome: Outcome,
}

impl Status {
    /// Of a message of `len` bytes, given room for `capacity`.
    #[inline(always)]
    pub(crate) fn of(info: MatchInfo, len: usize, capacity: usize) -> Self {
        Self { info, len, outcome: if len > capacity { Outcome::Truncated } else { Outcome::Done } }
    }

    /// Of a request that met no message.
    pub fn empty(outcome: Outcome) -> Self {
        Self { info: Envelope { origin: 0, tag: 0 }.into(), len: 0, outcome }
    }
}
