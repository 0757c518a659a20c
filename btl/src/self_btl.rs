//! The `self` transport: a queue for frames, and a plain copy for RDMA.

use std::collections::VecDeque;

use estafet_mca::{Param, Settings, Spec};

use crate::registry::Registry;
use crate::{
    Address, Armed, Exposed, Failure, Flow, Frame, Full, Limits, Payload, PeerId, Rdma, RemoteKey, Sink, Split,
    Started, Transport,
};

static EAGER_LIMIT: Param<usize> = Param::number(
    "btl_self_eager_limit",
    "16k",
    0..=16 << 20,
    "The longest message that a rank sends to itself before it has been matched.",
);

/// The parameters of the `self` transport.
pub static SELF_PARAMS: &[&Spec] = &[&EAGER_LIMIT.spec];

/// Few enough that the pieces of a long message are still in cache when they are read.
const QUEUED_FRAMES: usize = 16;
const FRAGMENT: usize = 16 << 10;

#[derive(Default)]
struct Queued {
    kind: u8,
    header_len: usize,
    bytes: Vec<u8>,
}

enum Link {
    Idle,
    Connecting,
    Up(PeerId),
    Severed(PeerId, Failure),
    Lost,
}

/// Carries an endpoint's messages to itself.
pub struct SelfBtl {
    own: Address,
    limits: Limits,
    link: Link,
    queue: VecDeque<Queued>,
    /// Delivered frames, kept for their allocations.
    spare: Vec<Queued>,
    registry: Registry,
}

impl SelfBtl {
    /// For the endpoint at `own`.
    pub fn new(settings: &Settings, own: &Address) -> Self {
        let limits = Limits::new(settings.get(&EAGER_LIMIT), FRAGMENT, usize::MAX);
        let registry = Registry::default();
        Self { own: own.clone(), limits, link: Link::Idle, queue: VecDeque::new(), spare: Vec::new(), registry }
    }

    /// Whether a poll would do anything.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        !self.queue.is_empty() || matches!(self.link, Link::Connecting | Link::Severed(..))
    }

    #[inline(never)]
    fn deliver(&mut self, sink: &mut impl Sink) -> bool {
        let peer = match std::mem::replace(&mut self.link, Link::Lost) {
            Link::Up(peer) => peer,
            Link::Severed(peer, failure) => {
                self.queue.clear();
                sink.lost(peer, failure);
                return true;
            }
            _ => {
                let peer = sink.connected(self.own.token.identity(), &self.own.name, self.limits);
                self.link = peer.map_or(Link::Lost, Link::Up);
                return true;
            }
        };
        self.link = Link::Up(peer);
        let waiting = self.queue.len();
        while let Some(Queued { kind, header_len, bytes }) = self.queue.front() {
            let (header, payload) = bytes.split_at(*header_len);
            if sink.frame(peer, Frame { kind: *kind, header, payload, rest: 0 }) == Flow::Leave {
                break;
            }
            self.spare.extend(self.queue.pop_front());
        }
        self.queue.len() < waiting
    }
}

#[expect(unsafe_code)]
// SAFETY: regions are touched only in calls, while the registry holds them.
unsafe impl Transport for SelfBtl {
    fn connect(&mut self, _: PeerId, _: &Address) -> Result<(), Failure> {
        self.link = Link::Connecting;
        Ok(())
    }

    fn send(&mut self, _: PeerId, kind: u8, header: &[u8], mut payload: Payload<'_>) -> Result<(), Full> {
        if self.queue.len() >= QUEUED_FRAMES {
            return Err(Full);
        }
        let mut bytes = self.spare.pop().unwrap_or_default().bytes;
        bytes.resize(header.len() + payload.remaining(), 0);
        let (head, body) = bytes.split_at_mut(header.len());
        head.copy_from_slice(header);
        payload.take(body);
        self.queue.push_back(Queued { kind, header_len: header.len(), bytes });
        Ok(())
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.has_work() && self.deliver(sink)
    }

    fn split(&mut self, _: PeerId, len: usize) -> Split {
        Split { get: len, ..Split::default() }
    }

    fn register(&mut self, _: PeerId, memory: Exposed) -> Option<RemoteKey> {
        Some(self.registry.register(memory))
    }

    fn deregister(&mut self, _: PeerId, key: RemoteKey) {
        self.registry.deregister(key);
    }

    fn rdma(&mut self, _: PeerId, operation: Rdma, _: usize) -> Started {
        self.registry.perform(operation).map_or(Started::Refused, |()| Started::Done)
    }

    fn flush_rdma(&mut self, _: PeerId, _: usize) -> Started {
        Started::Done
    }

    fn sever(&mut self, peer: PeerId, failure: Failure) {
        self.link = Link::Severed(peer, failure);
    }

    fn arm(&mut self) -> Armed {
        if self.has_work() { Armed::Busy } else { Armed::Soundly }
    }

    fn disarm(&mut self) {}

    fn close(&mut self) -> Option<PeerId> {
        self.queue.clear();
        self.link = Link::Lost;
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Token;
    use crate::conformance::Pair;

    fn pair() -> Pair<SelfBtl> {
        let settings = Settings::load(SELF_PARAMS, &Default::default()).unwrap();
        let address = Address::new(Token::random().unwrap(), "alone");
        Pair::looped(SelfBtl::new(&settings, &address), address)
    }

    crate::conformance_suite!(looped: pair());
}
