//! Posting receives, and probing.

use estafet_btl::{FailureKind, PeerId, RemoteKey, Transport};
use smallvec::SmallVec;

use crate::matching::Slot;
use crate::peer::{State, Watch};
use crate::request::Work;
use crate::wire::Offer;
use crate::{Core, Label, Outcome, Pattern, Pml, ReceiveBuffer, RequestId, Status};

/// A message that came before its receive.
pub struct Arrival {
    pub peer: PeerId,
    pub label: Label,
    pub body: Body,
}

pub enum Body {
    /// The payload, and the send to acknowledge if it is synchronous.
    Eager(SmallVec<[u8; 16]>, Option<RequestId>),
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

    fn status(&self) -> Status {
        Status { label: self.label, len: self.len(), outcome: Outcome::Done }
    }
}

/// A matched receive whose bytes are still on their way.
pub struct Receiving {
    pub peer: PeerId,
    pub buffer: ReceiveBuffer,
    /// What it completes with.
    pub status: Status,
    /// Bytes that the peer has yet to deliver, and that we have yet to GET. They are counted apart,
    /// so that nothing a peer sends can end the request under a GET.
    pub expected: usize,
    pub fetching: usize,
    pub key: Option<RemoteKey>,
}

impl Receiving {
    pub fn new(peer: PeerId, label: Label, len: usize, buffer: ReceiveBuffer) -> Self {
        Self { peer, status: Status::of(label, len, buffer.capacity()), buffer, expected: 0, fetching: 0, key: None }
    }

    /// How many bytes the buffer takes.
    pub fn wanted(&self) -> usize {
        self.status.len.min(self.buffer.capacity())
    }
}

/// A message that a matched probe has set aside, for [`Pml::receive_claimed`].
#[derive(Debug)]
pub struct Claim(pub usize);

impl<T: Transport, C> Pml<T, C> {
    /// Starts a receive. `from` is the peer behind the pattern's source, if it names one. With a
    /// `completion`, the request is gone once it completes, maybe already.
    #[inline(always)]
    pub fn receive(
        &mut self,
        from: Option<PeerId>,
        pattern: Pattern,
        buffer: ReceiveBuffer,
        completion: Option<C>,
    ) -> RequestId {
        let core = &mut self.core;
        if let Some(slot) = core.unexpected.find(&pattern) {
            return self.receive_unexpected(slot, buffer, completion);
        }
        if let Some(failure) = core.await_message(from) {
            return core.requests.completed(completion, failure);
        }
        core.requests.insert(completion, |id| Work::Posted { from, slot: core.posted.push(pattern, id), buffer })
    }

    #[inline(never)]
    fn receive_unexpected(&mut self, slot: Slot, buffer: ReceiveBuffer, completion: Option<C>) -> RequestId {
        let arrival = self.core.take_unexpected(slot);
        self.receive_arrival(arrival, buffer, completion)
    }

    /// The message that a receive would match now, or the failure that it would meet. `waiting`
    /// says that the caller will go on asking until there is one.
    pub fn probe(&mut self, from: Option<PeerId>, pattern: Pattern, waiting: bool) -> Option<Status> {
        match self.core.unexpected.find(&pattern) {
            Some(slot) => Some(self.core.unexpected.get(slot).status()),
            None if waiting => self.core.await_message(from),
            // It is legal to keep an eye on a peer that has finished.
            None => match from.map(|peer| self.failure(peer).map(|failure| failure.kind)) {
                Some(None | Some(FailureKind::Closed)) => None,
                _ => self.core.await_message(from),
            },
        }
    }

    /// Sets aside the message that [`probe`](Self::probe) has just found, so that nothing else matches it.
    pub fn claim(&mut self, pattern: Pattern) -> Option<Claim> {
        let slot = self.core.unexpected.find(&pattern)?;
        let arrival = self.core.take_unexpected(slot);
        Some(Claim(self.core.claimed.insert(arrival)))
    }

    /// Starts the receive of a claimed message.
    pub fn receive_claimed(&mut self, claim: Claim, buffer: ReceiveBuffer, completion: Option<C>) -> RequestId {
        match self.core.claimed.try_remove(claim.0) {
            Some(arrival) => self.receive_arrival(arrival, buffer, completion),
            // Closing has declined it.
            None => self.core.requests.completed(completion, Status::empty(Outcome::Cancelled)),
        }
    }

    #[inline(always)]
    fn receive_arrival(&mut self, arrival: Arrival, mut buffer: ReceiveBuffer, completion: Option<C>) -> RequestId {
        let (core, Arrival { peer, label, body }) = (&mut self.core, arrival);
        let id = match body {
            Body::Eager(payload, send) => {
                buffer.write(0, &payload);
                core.release(peer, payload.len());
                core.acknowledge(peer, send, payload.len());
                core.requests.completed(completion, Status::of(label, payload.len(), buffer.capacity()))
            }
            Body::Offered(Offer { len, .. }) if core.peers[peer.index()].failure().is_some() => {
                core.requests.completed(completion, Status { label, len, outcome: Outcome::Failed(peer) })
            }
            Body::Offered(offer) => {
                let receiving = Box::new(Receiving::new(peer, label, offer.len, buffer));
                let id = core.requests.insert(completion, |_| Work::Receiving(receiving));
                self.answer(peer, id, offer);
                id
            }
        };
        self.flush_headers(peer);
        id
    }
}

impl<C> Core<C> {
    /// Notes that somebody waits for a message that is not here. Returns the failure, if it will never come.
    #[inline(always)]
    fn await_message(&mut self, from: Option<PeerId>) -> Option<Status> {
        let culprit = match from {
            _ if self.closing => return Some(Status::empty(Outcome::Cancelled)),
            Some(peer) if self.peers[peer.index()].is_up() => return None,
            Some(peer) => self.await_link(peer),
            None => self.unreported_death.take(),
        };
        culprit.map(|peer| Status::empty(Outcome::Failed(peer)))
    }

    #[cold]
    fn await_link(&mut self, id: PeerId) -> Option<PeerId> {
        let peer = &mut self.peers[id.index()];
        if matches!(peer.state, State::Idle) {
            peer.detail().watch.get_or_insert((Watch::Awaited, None));
        }
        peer.failure().map(|_| id)
    }

    /// Keeps a message for a later receive.
    #[inline]
    pub(crate) fn keep(&mut self, arrival: Arrival) {
        if self.closing {
            return self.discard(arrival);
        }
        self.counters.unexpected_messages += 1;
        let (peer, send) = (arrival.peer, arrival.send());
        let slot = self.unexpected.push(arrival.label.envelope, arrival);
        if let Some(send) = send
            && self.revocable.insert((peer, send), slot).is_some()
        {
            self.violation(peer, "one request twice");
        }
    }

    #[inline]
    pub(crate) fn take_unexpected(&mut self, slot: Slot) -> Arrival {
        let arrival = self.unexpected.remove(slot);
        if let Some(send) = arrival.send() {
            self.revocable.remove(&(arrival.peer, send));
        }
        arrival
    }

    /// Ends a matched receive if its bytes add up.
    pub(crate) fn settle_receive(&mut self, peer: PeerId, id: RequestId) {
        if let Some(&mut Receiving { expected: 0, fetching: 0, status, key, .. }) = self.requests.receiving(peer, id) {
            self.requests.complete(id, status);
            self.retire(peer, key);
        }
    }
}
