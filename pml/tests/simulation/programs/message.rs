//! A message of a random program, and both of its requests.

use estafet_pml::{Context, Envelope, MatchInfo, Mode, Outcome, Pattern, Rank, RequestId, Status, Tag};
use fastrand::Rng;

use crate::cluster::{EAGER, Memory, noise};

/// How a context's messages are received. The number is the context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Style {
    Exact,
    AnyTag,
    /// Both ends cancel. Each message has a tag of its own.
    Cancelled,
    AnySource,
    AnyBoth,
}

impl Style {
    pub const NAMING_SOURCE: &[Self] = &[Self::Exact, Self::AnyTag, Self::Cancelled];
    pub const ALL: &[Self] = &[Self::Exact, Self::AnyTag, Self::Cancelled, Self::AnySource, Self::AnyBoth];

    pub fn names_source(self) -> bool {
        Self::NAMING_SOURCE.contains(&self)
    }

    fn names_tag(self) -> bool {
        !matches!(self, Self::AnyTag | Self::AnyBoth)
    }
}

pub const SEND: usize = 0;
pub const RECEIVE: usize = 1;

pub struct Message {
    pub from: usize,
    pub to: usize,
    pub style: Style,
    pub info: MatchInfo,
    pub len: usize,
    pub mode: Mode,
    /// The transport had all of it before its send returned.
    pub is_injected: bool,
    /// The send, and the receive that was drawn with it.
    pub ends: [End; 2],
    /// The incident that its send makes pending for its sender.
    pub faults: Vec<super::InjectedFault>,
}

pub struct End {
    pub memory: Memory,
    pub packed: bool,
    pub request: Option<RequestId>,
    pub result: Option<(Status, Vec<u8>)>,
}

impl Message {
    pub fn draw(rng: &mut Rng, n: usize, (from, to): (usize, usize), styles: &[Style]) -> Self {
        let style = *rng.choice(styles).unwrap();
        let tag = if style == Style::Cancelled { n as i64 } else { [0, 1, 2, 1 << 40][rng.usize(..4)] };
        let envelope = Envelope::new(Context(style as u32), Rank(from as u32), Tag(tag));
        let info = MatchInfo { envelope, data: (rng.u8(..4) == 0).then_some(n as u64) };
        let len = [0, rng.usize(..20), rng.usize(EAGER - 2..EAGER + 3), rng.usize(..3000)][rng.usize(..4)];
        let capacity = [len, len, len + 5, rng.usize(..=len)][rng.usize(..4)];
        let ends = [Memory::holding(noise(n, len)), Memory::empty(capacity)];
        let ends = ends.map(|memory| End { memory, packed: rng.u8(..4) == 0, request: None, result: None });
        let mode = if rng.u8(..4) == 0 { Mode::Synchronous } else { Mode::Standard };
        Self { from, to, style, info, len, mode, is_injected: false, ends, faults: Vec::new() }
    }

    pub fn pattern(&self) -> Pattern {
        let envelope = self.info.envelope;
        let style = self.style;
        let source = style.names_source().then(|| envelope.source());
        let tag = style.names_tag().then(|| envelope.tag());
        Pattern::new(envelope.context(), source, tag)
    }

    /// The rank that has the request `end`, and the other one.
    pub fn ranks(&self, end: usize) -> (usize, usize) {
        if end == SEND { (self.from, self.to) } else { (self.to, self.from) }
    }

    pub fn outcome(&self, end: usize) -> Option<Outcome> {
        self.ends[end].result.as_ref().map(|(status, _)| status.outcome)
    }

    pub fn is_delivered(&self) -> bool {
        matches!(self.outcome(RECEIVE), Some(Outcome::Done | Outcome::Truncated))
    }
}
