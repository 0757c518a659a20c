//! Starting a send, and choosing its protocol.

use estafet_btl::{Exposed, Full, Payload, PeerId, RemoteKey, Transport};

use crate::credit::cost;
use crate::peer::Watch;
use crate::rendezvous::Method;
use crate::request::Work;
use crate::wire::{Header, Offer};
use crate::{Completion, Core, Label, Outcome, Pml, RequestId, SendBuffer, Status};

/// When a send may complete (MPI 4.1, section 3.4).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// As soon as its buffer can be reused.
    Standard,
    /// Not before a receive has matched it.
    Synchronous,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// Its first frame has not left.
    Queued,
    /// The peer has its envelope.
    Offered,
    /// As `Offered`, and a `Cancel` has followed.
    Cancelling,
    Matched,
}

/// A send that could not be finished at once.
pub struct Sending {
    pub peer: PeerId,
    pub label: Label,
    pub buffer: SendBuffer,
    pub mode: Mode,
    pub stage: Stage,
    /// Bytes that no `Ack` has spoken of yet.
    pub unasked: usize,
    /// Where the last range that was asked for ends.
    pub asked_through: usize,
    /// Bytes that were asked for and have not left.
    pub moving: usize,
    pub key: Option<RemoteKey>,
}

impl Sending {
    pub fn status(&self, outcome: Outcome) -> Status {
        Status { label: self.label, len: self.buffer.len(), outcome }
    }
}

impl<T: Transport, C: Completion> Pml<T, C> {
    /// Starts a send. With a `completion`, the request is gone once it completes, maybe already.
    pub fn send(
        &mut self,
        to: PeerId,
        label: Label,
        buffer: SendBuffer,
        mode: Mode,
        completion: Option<C>,
    ) -> RequestId {
        let (peer, len) = (&self.core.peers[to.index()], buffer.len());
        if len <= peer.eager_limit && cost(len) > peer.credit && !peer.held_up {
            // A rank that only sends has not seen the credit that came back.
            self.poll();
        }
        self.connect(to);
        let sending = Sending {
            peer: to,
            label,
            buffer,
            mode,
            stage: Stage::Queued,
            unasked: len,
            asked_through: 0,
            moving: 0,
            key: None,
        };
        if self.failure(to).is_some() {
            return self.core.requests.completed(completion, sending.status(Outcome::Failed(to)));
        }
        let id = self.core.requests.insert(completion, |_| Work::Sending(Box::new(sending)));
        self.core.backlog(to).sends.push_back(id);
        self.core.peers[to.index()].held_up = true;
        self.flush_sends(to);
        // An older send may have ended, and its registration must before anybody sees that.
        self.do_chores();
        id
    }

    /// Sends the first frame of the oldest queued send, unless that has been cancelled.
    pub(crate) fn open(&mut self, to: PeerId, id: RequestId) -> Result<(), Full> {
        let Core { peers, requests, counters, forced, .. } = &mut self.core;
        let (peer, Some(sending)) = (&mut peers[to.index()], requests.sending(to, id)) else { return Ok(()) };
        if !peer.detail().granted {
            return Err(Full);
        }
        let (label, len) = (sending.label, sending.buffer.len());
        let short = len <= peer.eager_limit;
        if short && cost(len) <= peer.credit {
            let send = (sending.mode == Mode::Synchronous).then_some(id);
            let header = Header::Eager { label, send }.encode();
            self.transport.send(to, header.kind, header.bytes(), sending.buffer.payload(0..len))?;
            (peer.credit, sending.stage) = (peer.credit - cost(len), Stage::Offered);
            counters.eager_sends += 1;
            if send.is_none() {
                self.core.finish_send(to, id, Outcome::Done);
            }
            return Ok(());
        }
        if let Some(region) = sending.buffer.region().filter(|_| sending.key.is_none() && len > 0)
            && forced.map_or_else(|| self.transport.is_worth_offering(to, len), |method| method == Method::Get)
        {
            sending.key = self.transport.register(to, Exposed::Readable(region));
        }
        let header = Header::Rendezvous(label, Offer { send: id, len, key: sending.key }).encode();
        self.transport.send(to, header.kind, header.bytes(), Payload::NONE)?;
        sending.stage = Stage::Offered;
        counters.rendezvous_sends += 1;
        if short && sending.mode == Mode::Standard {
            counters.starved_sends += 1;
            peer.detail().watch = Some((Watch::Starved(id), None));
        }
        Ok(())
    }
}

impl<C: Completion> Core<C> {
    /// Ends an active send whose buffer the peer has done with.
    pub(crate) fn finish_send(&mut self, peer: PeerId, id: RequestId, outcome: Outcome) {
        let sending = self.requests.sending(peer, id).expect("the send is active");
        let status = sending.status(outcome);
        let work = self.requests.complete(id, status);
        self.retire_all(peer, work);
    }
}
