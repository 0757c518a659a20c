//! Keeping apart the messages of the world, of each connection between jobs, and of Estafet itself.

use estafet_engine::{Heading, Pattern, Scope, Tag};
use serde::{Deserialize, Serialize};

/// The upper half of the engine's tags. That of a connection is chosen by the job that receives.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Channel(u32);

impl Channel {
    pub const WORLD: Self = Self(0);
    /// For Estafet's own collectives.
    pub const JOB: Self = Self(1);
    /// For requests to connect.
    pub const PORTS: Self = Self(2);
    pub const FIRST_FREE: Self = Self(4);

    /// Takes this one and its [`private`](Self::private) one.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self(self.0.checked_add(2).unwrap_or(Self::FIRST_FREE.0)))
    }

    pub fn is_free(self) -> bool {
        self.0 >= Self::FIRST_FREE.0
    }

    /// For Estafet's own messages about a connection.
    pub fn private(self) -> Self {
        Self(self.0 | 1)
    }

    #[inline]
    pub fn tag(self, tag: u32) -> Tag {
        Tag(i64::from(self.0) << 32 | i64::from(tag))
    }

    /// For reports.
    pub fn heading(pattern: Pattern) -> Heading {
        let (Tag(tag), ignored) = pattern.tag();
        let channel = Self((tag >> 32) as u32);
        let is_own = channel.0 == Self::PORTS.0 || channel.0 == channel.private().0;
        let tag = (ignored == 0).then_some(i64::from(tag as u32));
        Heading { communicator: pattern.context().0.into(), tag, purpose: is_own.then(|| "connecting jobs".into()) }
    }

    /// Its messages, as the engine knows them.
    pub fn scope(self) -> Scope {
        Scope::TagPrefix(self.0)
    }
}
