//! Posting receives, and probing.

use std::time::Instant;

use estafet_btl::{FailureKind, PeerId, RegionMut, Transport};

use crate::matching::Slot;
use crate::outbox::Chore;
use crate::peer::{State, Watch};
use crate::request::Work;
use crate::unexpected::{Arrival, Body, Kept};
use crate::windows::Windows;
use crate::wire::Offer;
use crate::{Completion, Core, Label, Outcome, Pattern, Pml, ReceiveBuffer, RequestId, Status};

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
    pub windows: Windows,
    /// The transport wants to hear of its end.
    pub is_timed: bool,
}

impl Receiving {
    pub fn new(peer: PeerId, label: Label, len: usize, buffer: ReceiveBuffer) -> Self {
        Self {
            peer,
            status: Status::of(label, len, buffer.capacity()),
            buffer,
            expected: 0,
            fetching: 0,
            windows: Windows::default(),
            is_timed: false,
        }
    }

    /// How many bytes the buffer takes.
    pub fn wanted(&self) -> usize {
        self.status.len.min(self.buffer.capacity())
    }
}

/// The latest probe, if it has found nothing. Only reports need it.
#[derive(Clone, Copy)]
pub struct Probing {
    pub from: Option<PeerId>,
    pub pattern: Pattern,
    /// Otherwise it is forgotten unless it is repeated.
    pub is_waiting: bool,
    /// When a tick first saw it.
    pub seen: Option<Instant>,
}

/// A message that a matched probe has set aside, for [`Pml::receive_claimed`].
#[derive(Debug)]
pub struct Claim(pub usize);

/// What came of [`Pml::receive_soon`].
pub enum Begun {
    /// It has ended already.
    Ended(Status),
    /// Its completion will tell.
    Pending(RequestId),
}

impl<T: Transport, C: Completion> Pml<T, C> {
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
        match (buffer, completion) {
            (ReceiveBuffer::Contiguous(into), Some(completion)) => core.post_light(from, pattern, into, completion),
            (buffer, completion) => core.post_full(from, pattern, buffer, completion),
        }
    }

    /// Like [`receive`](Self::receive), for a contiguous buffer. If a short message is here for it,
    /// it ends at once and needs no completion.
    #[inline(always)]
    pub fn receive_soon(
        &mut self,
        from: PeerId,
        pattern: Pattern,
        into: RegionMut,
        completion: impl FnOnce() -> C,
    ) -> Begun {
        if let Some(slot) = self.core.unexpected.find(&pattern) {
            if let Some(status) = self.take_plain(slot, &mut ReceiveBuffer::Contiguous(into)) {
                return Begun::Ended(status);
            }
        } else if self.core.peers[from.index()].is_up() && !self.core.closing {
            // Behind older receives it is posted without a look: chasing a sender slows both ends.
            if self.core.posted.is_empty()
                && let Some(status) = self.take_short(from, pattern, into, 0)
            {
                return Begun::Ended(status);
            }
            return Begun::Pending(self.core.post_light(Some(from), pattern, into, completion()));
        }
        Begun::Pending(self.receive_slowly(from, pattern, into, completion()))
    }

    #[cold]
    #[inline(never)]
    fn receive_slowly(&mut self, from: PeerId, pattern: Pattern, into: RegionMut, completion: C) -> RequestId {
        self.receive(Some(from), pattern, ReceiveBuffer::Contiguous(into), Some(completion))
    }

    #[inline(always)]
    fn receive_unexpected(&mut self, slot: Slot, mut buffer: ReceiveBuffer, completion: Option<C>) -> RequestId {
        match self.take_plain(slot, &mut buffer) {
            Some(status) => self.core.requests.completed(completion, status),
            None => {
                let arrival = self.core.take_unexpected(slot);
                self.receive_arrival(arrival, buffer, completion)
            }
        }
    }

    #[inline(always)]
    fn take_plain(&mut self, slot: Slot, buffer: &mut ReceiveBuffer) -> Option<Status> {
        let (envelope, &Kept::Plain(peer, ref payload)) = self.core.unexpected.get(slot) else { return None };
        buffer.write(0, payload);
        let status = Status::of(envelope.into(), payload.len(), buffer.capacity());
        self.core.unexpected.discard(slot);
        if self.core.release(peer, status.len) {
            self.flush_headers(peer);
        }
        Some(status)
    }

    /// The message that a receive would match now, or the failure that it would meet. `waiting`
    /// says that the caller will go on asking until there is one.
    pub fn probe(&mut self, from: Option<PeerId>, pattern: Pattern, waiting: bool) -> Option<Status> {
        let found = match self.core.unexpected.find(&pattern) {
            Some(slot) => Some(self.core.describe(slot)),
            None if waiting => self.core.await_message(from),
            // It is legal to keep an eye on a peer that has finished.
            None => match from.map(|peer| self.failure(peer).map(|failure| failure.kind)) {
                Some(None | Some(FailureKind::Closed)) => None,
                _ => self.core.await_message(from),
            },
        };
        self.core.probing = found.is_none().then_some(Probing { from, pattern, is_waiting: waiting, seen: None });
        found
    }

    /// Says that a caller who was `waiting` has given up.
    pub fn stop_probing(&mut self) {
        self.core.probing = None;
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

    #[inline(never)]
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

impl<C: Completion> Core<C> {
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
        if matches!(peer.state, State::Idle(_)) {
            peer.detail().watch.get_or_insert((Watch::Awaited, None));
        }
        peer.failure().map(|_| id)
    }

    /// Ends a matched receive if its bytes add up.
    pub(crate) fn settle_receive(&mut self, peer: PeerId, id: RequestId) {
        if let Some(receiving @ Receiving { expected: 0, fetching: 0, .. }) = self.requests.receiving(peer, id) {
            let status = receiving.status;
            self.chores.extend(receiving.is_timed.then(|| Chore::Arrived(peer, receiving.wanted())));
            let work = self.requests.complete(id, status);
            self.retire_all(peer, work);
        }
    }
}
