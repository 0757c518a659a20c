//! The eager protocol: the payload travels with its envelope.
//!
//! ```text
//!   sender                          receiver
//!     SHORT or EAGER + payload ──►    into a posted buffer, or kept as unexpected
//!
//!     SYNC + payload           ──►    the same
//!                              ◄──    ACK, when it is matched
//! ```

use estafet_btl::{Flow, Frame, Next, Payload, PeerId, RegionMut, Transport};
use smallvec::SmallVec;

use crate::credit::cost;
use crate::inbound::Partial;
use crate::receive::{Arrival, Body, Receiving};
use crate::request::Work;
use crate::wire::{self, Ack, Header};
use crate::{Core, Label, Pattern, Pml, RequestId, Status};

/// After this many receives by the short cut, one takes the long way, which polls everything.
const SHORT_CUTS_PER_POLL: u32 = 64;
/// How often a receive looks at its one peer before it takes the long way: a few microseconds.
const SHORT_CUT_LOOKS: u32 = 1024;

impl<T: Transport, C> Pml<T, C> {
    /// Completes a standard send here and now, or does nothing and returns false.
    #[inline(always)]
    pub fn inject(&mut self, to: PeerId, label: Label, bytes: &[u8]) -> bool {
        let peer = &mut self.core.peers[to.index()];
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
        if !(first_in_line && its_turn && core.peers[from.index()].is_up()) {
            return None;
        }
        let take = |frame: Frame<'_>| {
            let envelope = wire::decode_short(frame.kind, frame.header)?;
            (pattern.matches(envelope) && frame.payload.len() <= into.capacity()).then(|| {
                into.write(0, frame.payload);
                (envelope, frame.payload.len())
            })
        };
        for _ in 0..if spin { SHORT_CUT_LOOKS } else { 1 } {
            match self.transport.take_next(from, take) {
                Next::Taken((envelope, len)) => {
                    self.core.owe(from, len);
                    self.flush_headers(from);
                    return Some(Status::of(envelope.into(), len, len));
                }
                Next::Empty => {}
                Next::Poll => break,
            }
        }
        None
    }
}

#[inline(never)]
fn inject_long(transport: &mut impl Transport, to: PeerId, label: Label, bytes: &[u8]) -> bool {
    let header = Header::Eager { label, send: None }.encode();
    transport.send(to, header.kind, header.bytes(), Payload::Bytes(bytes)).is_ok()
}

impl<C> Core<C> {
    /// Takes in the start of an eager message.
    #[inline(always)]
    pub(crate) fn eager(&mut self, peer: PeerId, label: Label, send: Option<RequestId>, frame: Frame<'_>) -> Flow {
        let Some(id) = self.posted.take(label.envelope) else {
            return self.eager_unexpected(peer, label, send, frame.payload, frame.rest);
        };
        let len = frame.payload.len() + frame.rest;
        match self.requests.get(id) {
            Some(Work::Posted { buffer, .. }) if frame.rest == 0 => {
                buffer.write(0, frame.payload);
                let status = Status::of(label, len, buffer.capacity());
                // Named, so that the compiler sees that little is left to drop.
                let Work::Posted { buffer: _buffer, .. } = self.requests.complete(id, status) else { unreachable!() };
            }
            _ => self.eager_in_pieces(peer, id, label, frame.payload, len),
        }
        self.owe(peer, len);
        self.acknowledge(peer, send, len);
        // What follows will find its receive if it stays where it is, and be copied twice if not.
        if self.posted.is_empty() && frame.rest == 0 { Flow::Stop } else { Flow::Continue }
    }

    #[inline(never)]
    fn eager_in_pieces(&mut self, peer: PeerId, id: RequestId, label: Label, first: &[u8], len: usize) {
        self.requests.promote(id, |buffer| Receiving { expected: len, ..Receiving::new(peer, label, len, buffer) });
        self.fill(peer, id, 0..len, first);
    }

    #[inline(never)]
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
        let mut payload = SmallVec::with_capacity(first.len() + rest);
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
        let Some(id) = self.posted.take(arrival.label.envelope) else { return self.keep(arrival) };
        let Arrival { peer, label, body: Body::Eager(payload, send) } = arrival else { unreachable!("it is eager") };
        self.eager_in_pieces(peer, id, label, &payload, payload.len());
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
