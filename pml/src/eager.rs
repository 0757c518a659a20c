//! The eager protocol: the payload travels with its envelope.
//!
//! ```text
//!   sender                          receiver
//!     SHORT or EAGER + payload ──►    into a posted buffer, or stored as unexpected
//!
//!     SYNC + payload           ──►    the same
//!                              ◄──    ACK, when it is matched
//! ```

use std::collections::BTreeMap;
use std::ops::Range;

use estafet_btl::{Flow, Frame, Full, Payload, PeerId, RegionMut, Transport};
use estafet_endpoint::{Endpoint, Peers, SendControl, Violation};

use crate::buffer::{ReceiveBuffer, SendBuffer};
use crate::completions::Completion;
use crate::credit::Credits;
use crate::envelope::{Envelope, MatchInfo, Pattern};
use crate::matching::{Body, Bytes, Message};
use crate::queues::Slot;
use crate::state::State;
use crate::status::{RequestId, Status};
use crate::transfer::Receiving;
use crate::wire::{self, Ack, Control};

/// Where the rest of a peer's current frame goes.
enum Partial {
    /// Into this range of a matched receive's message.
    Matched(RequestId, Range<usize>),
    /// Into a message that lacks this many bytes. It is matched only once it is whole: its sender can send nothing past
    /// it meanwhile.
    Unexpected(Box<Message>, usize),
}

#[derive(Default)]
pub struct Eager {
    /// The frames of which only a part has arrived. A peer has at most one.
    partial: BTreeMap<PeerId, Partial>,
    sends: u64,
}

impl Eager {
    /// How many messages have been sent this way.
    pub fn sends(&self) -> u64 {
        self.sends
    }

    /// Sends a standard message without a request, or does nothing and returns false.
    #[inline(always)]
    pub fn inject<C: Completion>(
        &mut self,
        state: &mut State<C>,
        transport: &mut impl Transport,
        to: PeerId,
        info: MatchInfo,
        bytes: &[u8],
    ) -> bool {
        let is_sent = state.credits.inject(
            to,
            bytes.len(),
            #[inline(always)]
            || match wire::encode_short(info) {
                Some(header) => transport.inject(to, wire::SHORT, &header, Payload::Bytes(bytes)).is_ok(),
                None => inject_with_long_header(transport, to, info, bytes),
            },
        );
        if is_sent {
            self.sends += 1;
        }
        is_sent
    }

    /// Sends a message for which there is credit. With `send`, the peer is to acknowledge its match.
    pub fn send(
        &mut self,
        credits: &mut Credits,
        endpoint: &mut Endpoint<impl Transport>,
        to: PeerId,
        info: MatchInfo,
        buffer: &mut SendBuffer,
        send: Option<RequestId>,
    ) -> Result<(), Full> {
        let len = buffer.len();
        endpoint.send(to, &wire::encode_any_eager(info, send), buffer.payload(0..len))?;
        credits.spend(to, len);
        self.sends += 1;
        Ok(())
    }

    /// Receives the next frame from a peer that is up, if it is a `SHORT` message that matches and fits.
    #[inline(always)]
    pub fn take_next<C: Completion>(
        state: &mut State<C>,
        endpoint: &mut Endpoint<impl Transport>,
        from: PeerId,
        pattern: Pattern,
        into: RegionMut,
        spins: u32,
    ) -> Option<Status> {
        let (envelope, len) = endpoint.transport_mut().take_next(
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
        state.credits.consume(endpoint, from, len);
        Some(Status::of(envelope.into(), len, len))
    }

    /// Receives the unexpected message at `slot`, if it is a standard one without immediate data.
    #[inline(always)]
    pub fn take_unexpected<C: Completion>(
        state: &mut State<C>,
        out: &mut impl SendControl,
        slot: Slot,
        buffer: &mut ReceiveBuffer,
    ) -> Option<Status> {
        let (peer, status) = state.matching.take_compact(
            slot,
            #[inline(always)]
            |peer, envelope, payload| {
                buffer.write(0, payload);
                (peer, Status::of(envelope.into(), payload.len(), buffer.capacity()))
            },
        )?;
        state.credits.release(out, peer, status.len);
        Some(status)
    }

    /// Ends the stay of any unexpected eager message, which has been copied to its receive.
    pub fn release<C: Completion>(
        state: &mut State<C>,
        out: &mut impl SendControl,
        peer: PeerId,
        len: usize,
        send: Option<RequestId>,
    ) {
        state.credits.release(out, peer, len);
        acknowledge(out, peer, send, len);
    }

    /// Takes in a whole `SHORT` message. This is [`on_whole`](Self::on_whole), less all that is rare.
    #[inline(always)]
    pub fn on_short<C: Completion>(
        &mut self,
        state: &mut State<C>,
        peers: &mut Peers,
        peer: PeerId,
        envelope: Envelope,
        payload: &[u8],
    ) -> Result<Flow, Violation> {
        let Some((into, completion)) = state.matching.take_first_inline(envelope, payload.len()) else {
            return self.on_short_searching(state, peers, peer, envelope, payload);
        };
        into.write(0, payload);
        state.credits.consume(peers, peer, payload.len());
        state.requests.record(completion, Status::of(envelope.into(), payload.len(), payload.len()));
        Ok(flow_after_match(state))
    }

    #[inline(never)]
    fn on_short_searching<C: Completion>(
        &mut self,
        state: &mut State<C>,
        peers: &mut Peers,
        peer: PeerId,
        envelope: Envelope,
        payload: &[u8],
    ) -> Result<Flow, Violation> {
        self.on_whole(state, peers, peer, envelope.into(), payload)
    }

    /// Takes in a standard message that has come in one piece.
    #[inline(always)]
    pub fn on_whole<C: Completion>(
        &mut self,
        state: &mut State<C>,
        peers: &mut Peers,
        peer: PeerId,
        info: MatchInfo,
        payload: &[u8],
    ) -> Result<Flow, Violation> {
        match state.matching.find_receive(info.envelope) {
            Some(slot) if state.requests.must_leave(&state.matching.posted().get(slot).receive) => Ok(Flow::Leave),
            Some(slot) => {
                state.requests.deliver(state.matching.match_receive(slot, payload.len()), info, payload);
                state.credits.consume(peers, peer, payload.len());
                Ok(flow_after_match(state))
            }
            None if info.data.is_none() && !state.matching.is_closing => {
                state.credits.hold(peer, payload.len())?;
                state.matching.store_compact(peer, info.envelope, Bytes::from_slice(payload));
                Ok(Flow::Continue)
            }
            None => self.on_start(
                state,
                peers,
                peer,
                info,
                None,
                Frame { kind: wire::EAGER, header: &[], payload, rest: 0 },
            ),
        }
    }

    /// Takes in the start of any eager message.
    #[inline(never)]
    pub fn on_start<C: Completion>(
        &mut self,
        state: &mut State<C>,
        peers: &mut Peers,
        peer: PeerId,
        info: MatchInfo,
        send: Option<RequestId>,
        Frame { payload, rest, .. }: Frame<'_>,
    ) -> Result<Flow, Violation> {
        let len = payload.len() + rest;
        let Some(slot) = state.matching.find_receive(info.envelope) else {
            state.credits.hold(peer, len)?;
            let mut bytes = Bytes::with_capacity(len);
            bytes.extend_from_slice(payload);
            let message = Message { peer, info, body: Body::Eager(bytes, send) };
            if rest == 0 {
                store(state, peers, message)?;
            } else {
                self.partial.insert(peer, Partial::Unexpected(Box::new(message), rest));
            }
            return Ok(Flow::Continue);
        };
        if state.requests.must_leave(&state.matching.posted().get(slot).receive) {
            return Ok(Flow::Leave);
        }
        let receive = state.matching.match_receive(slot, len);
        state.credits.consume(peers, peer, len);
        acknowledge(peers, peer, send, len);
        if rest == 0 {
            state.requests.deliver(receive, info, payload);
            return Ok(flow_after_match(state));
        }
        let id = state.requests.start_receiving(receive, |mut buffer| {
            buffer.write(0, payload);
            Receiving { expected: rest, ..Receiving::new(peer, info, len, buffer) }
        });
        self.partial.insert(peer, Partial::Matched(id, payload.len()..len));
        Ok(Flow::Continue)
    }

    /// Takes in the next bytes of `peer`'s current frame.
    pub fn on_more<C: Completion>(
        &mut self,
        state: &mut State<C>,
        peers: &mut Peers,
        peer: PeerId,
        bytes: &[u8],
    ) -> Result<Flow, Violation> {
        match self.partial.get_mut(&peer).expect("a frame has begun") {
            Partial::Matched(id, range) => {
                let is_async = state.requests.is_async;
                let receiving = state.requests.receiving(peer, *id).expect("a receive outlives its frame");
                if is_async && receiving.buffer.has_callback() {
                    return Ok(Flow::Leave);
                }
                receiving.buffer.write(range.start, bytes);
                Ok(self.on_landed(state, peer, bytes.len()))
            }
            Partial::Unexpected(message, rest) => {
                // A receive may have been posted since the message began.
                let slot = (*rest == bytes.len()).then(|| state.matching.find_receive(message.info.envelope)).flatten();
                if slot.is_some_and(|slot| state.requests.must_leave(&state.matching.posted().get(slot).receive)) {
                    return Ok(Flow::Leave);
                }
                let Body::Eager(payload, send) = &mut message.body else { unreachable!("it is eager") };
                payload.extend_from_slice(bytes);
                *rest -= bytes.len();
                if let Some(slot) = slot {
                    state.requests.deliver(state.matching.match_receive(slot, payload.len()), message.info, payload);
                    Self::release(state, peers, peer, payload.len(), *send);
                    self.partial.remove(&peer);
                } else if *rest == 0
                    && let Some(Partial::Unexpected(message, _)) = self.partial.remove(&peer)
                {
                    store(state, peers, *message)?;
                }
                Ok(Flow::Continue)
            }
        }
    }

    /// Where those bytes belong, if that is a direct buffer.
    pub fn landing<C: Completion>(&self, state: &mut State<C>, peer: PeerId) -> Option<RegionMut> {
        let Some(Partial::Matched(id, range)) = self.partial.get(&peer) else { return None };
        state.requests.receiving(peer, *id)?.landing(range)
    }

    /// `len` of them are in the buffer of a matched receive.
    pub fn on_landed<C: Completion>(&mut self, state: &mut State<C>, peer: PeerId, len: usize) -> Flow {
        let Some(Partial::Matched(id, range)) = self.partial.get_mut(&peer) else { unreachable!("it is matched") };
        let receiving = state.requests.receiving(peer, *id).expect("a receive outlives its frame");
        range.start += len;
        receiving.expected -= len;
        if receiving.expected > 0 {
            return Flow::Continue;
        }
        let status = receiving.status;
        state.requests.complete(*id, status);
        self.partial.remove(&peer);
        flow_after_match(state)
    }

    /// Drops the frame that a lost peer had begun.
    pub fn on_lost<C: Completion>(&mut self, state: &mut State<C>, peers: &mut Peers, peer: PeerId) {
        if let Some(Partial::Unexpected(message, rest)) = self.partial.remove(&peer) {
            state.credits.release(peers, peer, message.len() + rest);
        }
    }
}

#[inline(never)]
fn inject_with_long_header(transport: &mut impl Transport, to: PeerId, info: MatchInfo, bytes: &[u8]) -> bool {
    let words = wire::encode_eager(info);
    // Two calls, so that each copies a header of a known length.
    match info.data {
        Some(_) => transport.inject(to, wire::EAGER, words.as_flattened(), Payload::Bytes(bytes)).is_ok(),
        None => transport.inject(to, wire::EAGER, words[..2].as_flattened(), Payload::Bytes(bytes)).is_ok(),
    }
}

/// Stores a whole message whose credit is held, or declines it if no receive will come.
fn store<C: Completion>(state: &mut State<C>, peers: &mut Peers, message: Message) -> Result<(), Violation> {
    if !state.matching.is_closing {
        return state.matching.store(message).then_some(()).ok_or("one request twice");
    }
    state.credits.release(peers, message.peer, message.len());
    if let Some(send) = message.send() {
        peers.send_control(message.peer, Control::Declined(send).encode());
    }
    Ok(())
}

/// Tells the sender of an eager message that it is matched, if it wants to know.
#[inline(always)]
fn acknowledge(out: &mut impl SendControl, peer: PeerId, send: Option<RequestId>, len: usize) {
    if let Some(send) = send {
        out.send_control(peer, Control::Ack(Ack::settling(send, len)).encode());
    }
}

/// With no receive left, what follows would be copied twice. It may find one if it stays where it is.
#[inline(always)]
fn flow_after_match<C: Completion>(state: &State<C>) -> Flow {
    if state.matching.posted().is_empty() { Flow::Stop } else { Flow::Continue }
}
