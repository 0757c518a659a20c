//! What a message is matched by (MPI 4.1, section 3.2.3).

/// Separates traffic, as a communicator does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Context(pub u32);

/// The sender's number within a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank(pub u32);

impl Rank {
    /// For a sender that does not know what its receiver calls it. The message arrives as from the rank whose
    /// number is the receiver's [`PeerId`](estafet_btl::PeerId) for that sender.
    pub const OF_LINK: Self = Self(u32::MAX);
}

/// Negative tags are for libraries: `ANY_TAG` does not match them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(pub i64);

/// Context, source and tag, packed so that a match is two masked comparisons.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub(crate) origin: u64,
    pub(crate) tag: u64,
}

impl Envelope {
    /// The envelope of a message from `source`.
    #[inline(always)]
    pub fn new(context: Context, source: Rank, tag: Tag) -> Self {
        Self { origin: u64::from(source.0) << 32 | u64::from(context.0), tag: tag.0 as u64 }
    }

    /// Its context.
    #[inline(always)]
    pub fn context(self) -> Context {
        Context(self.origin as u32)
    }

    /// Its source.
    #[inline(always)]
    pub fn source(self) -> Rank {
        Rank((self.origin >> 32) as u32)
    }

    /// Its tag.
    #[inline(always)]
    pub fn tag(self) -> Tag {
        Tag(self.tag as i64)
    }

    #[inline(always)]
    pub(crate) fn masked(self, mask: Self) -> Self {
        Self { origin: self.origin & mask.origin, tag: self.tag & mask.tag }
    }
}

/// All that a sender attaches to a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatchInfo {
    /// What receives are matched against.
    pub envelope: Envelope,
    /// Immediate data: a word that is handed to the receiver and plays no part in matching.
    pub data: Option<u64>,
}

impl MatchInfo {
    /// As it arrives from `peer`.
    #[inline(always)]
    pub(crate) fn on_link(self, peer: estafet_btl::PeerId) -> Self {
        let Self { envelope, data } = self;
        let source = if envelope.source() == Rank::OF_LINK { Rank(peer.0) } else { envelope.source() };
        Self { envelope: Envelope::new(envelope.context(), source, envelope.tag()), data }
    }
}

impl From<Envelope> for MatchInfo {
    #[inline(always)]
    fn from(envelope: Envelope) -> Self {
        Self { envelope, data: None }
    }
}

/// The envelopes that a receive accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// Zero wherever `mask` is.
    pub(crate) bits: Envelope,
    pub(crate) mask: Envelope,
}

impl Pattern {
    /// MPI's patterns: `None` stands for `ANY_SOURCE` and for `ANY_TAG`.
    #[inline(always)]
    pub fn new(context: Context, source: Option<Rank>, tag: Option<Tag>) -> Self {
        let ignore = if tag.is_some() { 0 } else { i64::MAX as u64 };
        Self::ignoring(context, source, tag.unwrap_or(Tag(0)), ignore)
    }

    /// Accepts tags that differ from `tag` only in the bits of `ignore`.
    #[inline(always)]
    pub fn ignoring(context: Context, source: Option<Rank>, tag: Tag, ignore: u64) -> Self {
        let mask = Envelope { origin: if source.is_some() { u64::MAX } else { u32::MAX.into() }, tag: !ignore };
        Self { bits: Envelope::new(context, source.unwrap_or(Rank(0)), tag).masked(mask), mask }
    }

    /// Its context.
    pub fn context(&self) -> Context {
        self.bits.context()
    }

    /// Its source, unless it accepts any.
    pub fn source(&self) -> Option<Rank> {
        (self.mask.origin == u64::MAX).then(|| self.bits.source())
    }

    /// Its tag, and the bits of that which it ignores.
    pub fn tag(&self) -> (Tag, u64) {
        (self.bits.tag(), !self.mask.tag)
    }

    /// Whether it accepts `envelope`.
    #[inline(always)]
    pub fn matches(&self, envelope: Envelope) -> bool {
        envelope.masked(self.mask) == self.bits
    }
}

/// The pattern that accepts only this.
impl From<Envelope> for Pattern {
    fn from(bits: Envelope) -> Self {
        Self { bits, mask: Envelope { origin: u64::MAX, tag: u64::MAX } }
    }
}
