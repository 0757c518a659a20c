//! Messages that wait for their receive.

use estafet_btl::PeerId;
use smallvec::SmallVec;

use crate::matching::Slot;
use crate::wire::Offer;
use crate::{Completion, Core, Envelope, Label, Outcome, RequestId, Status};

pub type Bytes = SmallVec<[u8; 16]>;

/// An entry of the unexpected queue, which also holds its envelope. Together they fill a cache line.
pub enum Kept {
    /// A standard eager message without data.
    Plain(PeerId, Bytes),
    Other(Box<Arrival>),
}

impl Kept {
    pub fn peer(&self) -> PeerId {
        match self {
            Self::Plain(peer, _) => *peer,
            Self::Other(arrival) => arrival.peer,
        }
    }
}

/// Any message that came before its receive.
pub struct Arrival {
    pub peer: PeerId,
    pub label: Label,
    pub body: Body,
}

pub enum Body {
    /// The payload, and the send to acknowledge if it is synchronous.
    Eager(Bytes, Option<RequestId>),
    Offered(Offer),
}

impl Arrival {
    /// The request of a sender who waits to hear of it.
    pub fn send(&self) -> Option<RequestId> {
        match self.body {
            Body::Eager(_, send) => send,
            Body::Offered(offer) => Some(offer.send),
        }
    }

    pub fn len(&self) -> usize {
        match &self.body {
            Body::Eager(payload, _) => payload.len(),
            Body::Offered(offer) => offer.len,
        }
    }
}

impl<C: Completion> Core<C> {
    /// Keeps a message for a later receive.
    pub(crate) fn keep(&mut self, arrival: Arrival) {
        let (peer, envelope, send) = (arrival.peer, arrival.label.envelope, arrival.send());
        match arrival {
            _ if self.closing => self.discard(arrival),
            Arrival { label: Label { data: None, .. }, body: Body::Eager(payload, None), .. } => {
                self.keep_plain(peer, envelope, payload)
            }
            _ => {
                self.counters.unexpected_messages += 1;
                let slot = self.unexpected.push(envelope, Kept::Other(Box::new(arrival)));
                if send.is_some_and(|send| self.revocable.insert((peer, send), slot).is_some()) {
                    self.violation(peer, "one request twice");
                }
            }
        }
    }

    #[inline(always)]
    pub(crate) fn keep_plain(&mut self, peer: PeerId, envelope: Envelope, payload: Bytes) {
        self.counters.unexpected_messages += 1;
        self.unexpected.push(envelope, Kept::Plain(peer, payload));
    }

    pub(crate) fn take_unexpected(&mut self, slot: Slot) -> Arrival {
        let (envelope, _) = self.unexpected.get(slot);
        match self.unexpected.remove(slot) {
            Kept::Plain(peer, payload) => Arrival { peer, label: envelope.into(), body: Body::Eager(payload, None) },
            Kept::Other(arrival) => {
                if let Some(send) = arrival.send() {
                    self.revocable.remove(&(arrival.peer, send));
                }
                *arrival
            }
        }
    }

    /// What a probe learns of the message at `slot`.
    pub(crate) fn describe(&self, slot: Slot) -> Status {
        let (label, len) = match self.unexpected.get(slot) {
            (envelope, Kept::Plain(_, payload)) => (envelope.into(), payload.len()),
            (_, Kept::Other(arrival)) => (arrival.label, arrival.len()),
        };
        Status { label, len, outcome: Outcome::Done }
    }
}
