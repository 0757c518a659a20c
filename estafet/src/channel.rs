//! Keeping apart the messages of the world, of each part of it, of each connection between jobs, and of Estafet itself.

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
    /// Those from here on are for the communicators that a split makes. Each rank chooses its own.
    const FIRST_PART: u32 = 1 << 30;

    /// That of this rank's part of that `number`.
    pub fn of_part(number: u32) -> Self {
        Self(Self::FIRST_PART + number % (Self::FIRST_PART / 2) * 2)
    }

    /// Takes this one and its [`private`](Self::private) one.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, if self.0 + 2 < Self::FIRST_PART { Self(self.0 + 2) } else { Self::FIRST_FREE })
    }

    pub fn is_free(self) -> bool {
        (Self::FIRST_FREE.0..Self::FIRST_PART).contains(&self.0)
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
        Heading {
            communicator: pattern.context().0.into(),
            tag,
            purpose: is_own.then(|| "connecting jobs".into()),
            ..Heading::default()
        }
    }

    /// Its messages, as the engine knows them.
    pub fn scope(self) -> Scope {
        Scope::TagPrefix(self.0)
    }
}
