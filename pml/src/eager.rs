//! The eager protocol: the payload travels with its envelope.
//!
//! ```text
//!   sender                          receiver
//!     SHORT or EAGER + payload ──►    into a posted buffer, or kept as unexpected
//!
//!     SYNC + payload           ──►    the same
//!                              ◄──    ACK, when it is matched
//! ```

use estafet_btl::{Flow, Frame, Payload, PeerId, RegionMut, Transport};

use crate::credit::cost;
use crate::inbound::Partial;
use crate::matching::Slot;
use crate::posted::{Receive, Waiting};
use crate::receive::Receiving;
use crate::request::Work;
use crate::unexpected::{Arrival, Body, Bytes};
use crate::wire::{self, Ack, Header};
use crate::{Completion, Core, Envelope, Label, Pattern, Pml, RequestId, Status};

/// After this many receives by the short cut, one takes the long way, which polls everything.
const SHORT_CUTS_PER_POLL: u32 = 64;
/// How often a receive looks at its one peer before it takes the long way: a few microseconds.
const SHORT_CUT_LOOKS: u32 = 256;

impl<T: Transport, C: Completion> Pml<T, C> {
    /// Completes a standard send here and now, or does nothing and returns false.
    #[inline(always)]
    pub fn inject(&mut self, to: PeerId, label: Label, bytes: &[u8]) -> bool {
        let Some(peer) = self.core.peers.get_mut(to.index()) else { return false };
        if bytes.len() > peer.eager_limit || cost(bytes.len()) > peer.credit || peer.held_up {
            return false;
        }
        let sent = match wire::encode_short(label) {
            Some(header) => self.transport.send(to, wire::SHORT, &header, Payload::Bytes(bytes)).is_ok(),
            None => inject_long(&mut self.transport, to, label, bytes),
        };
        if sent {
            peer.credit -= cost(bytes.len());
            self.core.counters.eager_sends += 1;
        }
        sent
    }

    /// Completes a receive straight from the transport, or does nothing and returns `None`. With
    /// `spin`, it gives the message a moment to arrive.
    #[inline(always)]
    pub fn receive_now(&mut self, from: PeerId, pattern: Pattern, into: RegionMut, spin: bool) -> Option<Status> {
        let core = &mut self.core;
        core.short_cuts = core.short_cuts.wrapping_add(1);
        // An older receive or an older message would have to go first.
        let first_in_line = core.posted.is_empty() && core.unexpected.find(&pattern).is_none();
        let its_turn = core.busy.is_empty() && !core.short_cuts.is_multiple_of(SHORT_CUTS_PER_POLL);
        if !(first_in_line && its_turn && core.peers.get(from.index())?.is_up()) {
            return None;
        }
        self.take_short(from, pattern, into, if spin { SHORT_CUT_LOOKS } else { 0 })
    }

    /// Receives the next frame from a peer that is up, if it is a `SHORT` message that matches and fits.
    #[inline(always)]
    pub(crate) fn take_short(&mut self, from: PeerId, pattern: Pattern, into: RegionMut, spins: u32) -> Option<Status> {
        let (envelope, len) = self.transport.take_next(
            from,
            spins,
            #[inline(always)]
            |frame| {
                let envelope = wire::decode_short(frame.kind, frame.header)?;
                if !pattern.matches(envelope) || frame.payload.len() > into.capacity() {
                    return None;
                }
                into.write(0, frame.payload);
                Some((envelope, frame.payload.len()))
            },
        )?;
        if self.core.owe(from, len) {
            self.flush_headers(from);
        }
        Some(Status::of(envelope.into(), len, len))
    }
}

#[inline(never)]
fn inject_long(transport: &mut impl Transport, to: PeerId, label: Label, bytes: &[u8]) -> bool {
    let (words, payload) = (wire::encode_eager(label), Payload::Bytes(bytes));
    // Two calls, so that each copies a header of a known length.
    match label.data {
        Some(_) => transport.send(to, wire::EAGER, words.as_flattened(), payload).is_ok(),
        None => transport.send(to, wire::EAGER, words[..2].as_flattened(), payload).is_ok(),
    }
}

impl<C: Completion> Core<C> {
    /// Takes in a whole `SHORT` message. This is [`whole`](Self::whole), less all that is rare.
    #[inline(always)]
    pub(crate) fn short(&mut self, peer: PeerId, envelope: Envelope, payload: &[u8]) -> Flow {
        match self.posted.take_first_if(envelope, |waiting| waiting.is_light_for(payload.len())) {
            Some(waiting) => self.whole_to_light(peer, waiting, envelope.into(), payload),
            None => self.short_searching(peer, envelope, payload),
        }
    }

    #[inline(never)]
    fn short_searching(&mut self, peer: PeerId, envelope: Envelope, payload: &[u8]) -> Flow {
        self.whole(peer, envelope.into(), payload)
    }

    /// Takes in a standard message that has come in one piece, and not in a visit.
    #[inline(always)]
    pub(crate) fn whole(&mut self, peer: PeerId, label: Label, payload: &[u8]) -> Flow {
        let Some(slot) = self.posted.find(label.envelope) else { return self.whole_unexpected(peer, label, payload) };
        if self.posted.get(slot).is_light_for(payload.len()) {
            let waiting = self.posted.remove(slot);
            return self.whole_to_light(peer, waiting, label, payload);
        }
        self.deliver(slot, label, payload);
        self.owe(peer, payload.len());
        self.flow_after_match()
    }

    #[inline(always)]
    fn whole_to_light(&mut self, peer: PeerId, waiting: Waiting<C>, label: Label, payload: &[u8]) -> Flow {
        let Receive::Light(into, completion) = waiting.receive else { unreachable!("it is light") };
        into.write(0, payload);
        self.owe(peer, payload.len());
        if let Err(completion) = completion.record(Status::of(label, payload.len(), payload.len())) {
            self.requests.completed(Some(completion), Status::of(label, payload.len(), payload.len()));
        }
        self.flow_after_match()
    }

    #[inline(always)]
    fn whole_unexpected(&mut self, peer: PeerId, label: Label, payload: &[u8]) -> Flow {
        if self.closing || label.data.is_some() || self.peers[peer.index()].account.hold(payload.len()).is_none() {
            return self.eager_unexpected(peer, label, None, payload, 0);
        }
        self.keep_plain(peer, label.envelope, Bytes::from_slice(payload));
        Flow::Continue
    }

    /// Takes in the start of any eager message.
    pub(crate) fn eager(&mut self, peer: PeerId, label: Label, send: Option<RequestId>, frame: Frame<'_>) -> Flow {
        let Some(slot) = self.posted.find(label.envelope) else {
            return self.eager_unexpected(peer, label, send, frame.payload, frame.rest);
        };
        let len = frame.payload.len() + frame.rest;
        self.owe(peer, len);
        self.acknowledge(peer, send, len);
        if frame.rest == 0 {
            self.deliver(slot, label, frame.payload);
            return self.flow_after_match();
        }
        let id = self.unpost(slot);
        self.requests.promote(id, |buffer| Receiving { expected: len, ..Receiving::new(peer, label, len, buffer) });
        self.fill(peer, id, 0..len, frame.payload)
    }

    /// Completes the receive at `slot` with a whole message.
    #[inline(always)]
    fn deliver(&mut self, slot: Slot, label: Label, payload: &[u8]) {
        let id = self.unpost(slot);
        let Some(Work::Posted { buffer, .. }) = self.requests.get(id) else { unreachable!("it was posted") };
        buffer.write(0, payload);
        let status = Status::of(label, payload.len(), buffer.capacity());
        self.requests.complete(id, status);
    }

    /// With no receive left, what follows would be copied twice. It may find one if it stays where it is.
    #[inline(always)]
    pub(crate) fn flow_after_match(&self) -> Flow {
        if self.posted.is_empty() { Flow::Stop } else { Flow::Continue }
    }

    fn eager_unexpected(
        &mut self,
        peer: PeerId,
        label: Label,
        send: Option<RequestId>,
        first: &[u8],
        rest: usize,
    ) -> Flow {
        if self.peers[peer.index()].account.hold(first.len() + rest).is_none() {
            return self.violation(peer, "more than its credit allows");
        }
        let mut payload = Bytes::with_capacity(first.len() + rest);
        payload.extend_from_slice(first);
        let arrival = Arrival { peer, label, body: Body::Eager(payload, send) };
        match rest {
            0 => self.keep(arrival),
            _ => self.peers[peer.index()].detail().partial = Some(Partial::Unexpected { arrival, rest }),
        }
        Flow::Continue
    }

    /// The last piece of a message that had no receive when it began. It may have one by now.
    pub(crate) fn eager_assembled(&mut self, arrival: Arrival) {
        let Some(slot) = self.posted.find(arrival.label.envelope) else { return self.keep(arrival) };
        let Arrival { peer, label, body: Body::Eager(payload, send) } = arrival else { unreachable!("it is eager") };
        self.deliver(slot, label, &payload);
        self.release(peer, payload.len());
        self.acknowledge(peer, send, payload.len());
    }

    /// Tells the sender of an eager message that it is matched, if it wants to know.
    #[inline(always)]
    pub(crate) fn acknowledge(&mut self, peer: PeerId, send: Option<RequestId>, len: usize) {
        if let Some(send) = send {
            self.defer(peer, Header::Ack(Ack::settling(send, len)));
        }
    }
}
