//! What the endpoint calls. Each frame and event is passed to the protocol that it belongs to.

use std::ops::Range;

use estafet_btl::{FailureKind, Flow, Frame, Full, PeerId, RegionMut, Transport};
use estafet_endpoint::{Endpoint, Op, Peers, Protocol, SendControl, Violation};

use crate::completions::Completion;
use crate::envelope::MatchInfo;
use crate::matching::{Body, Message};
use crate::pml::Pml;
use crate::pull::Pulls;
use crate::rendezvous::Rendezvous;
use crate::requests::Work;
use crate::state::State;
use crate::status::{Outcome, RequestId, Status};
use crate::transfer::{Receiving, Stage};
use crate::wire::{self, Control, Offer};

const MALFORMED: Violation = "a malformed header";
const UNFITTING: Violation = "a frame that fits no request";

impl<C: Completion> Pml<C> {
    /// It takes the frame in parts, so that the fast path need not lay it out in memory.
    #[inline(never)]
    fn on_other_data(
        &mut self,
        peers: &mut Peers,
        peer: PeerId,
        (kind, header): (u8, &[u8]),
        payload: &[u8],
        rest: usize,
    ) -> Result<Flow, Violation> {
        let state = &mut self.state;
        let frame = Frame { kind, header, payload, rest };
        match kind {
            wire::FRAG => self.rendezvous.on_fragment(&mut state.requests, peers, peer, frame).ok_or(UNFITTING),
            wire::PULLED => self.pulls.on_payload(state, peers, peer, frame).ok_or(UNFITTING),
            _ => match wire::decode_any_eager(kind, header).ok_or(MALFORMED)? {
                (info, None) if rest == 0 => self.eager.on_whole(state, peers, peer, info.on_link(peer), payload),
                (info, send) => self.eager.on_start(state, peers, peer, info.on_link(peer), send, frame),
            },
        }
    }

    /// Matches the envelope of a rendezvous.
    fn on_offer(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        info: MatchInfo,
        offer: Offer,
    ) -> Result<(), Violation> {
        let State { matching, requests, credits } = &mut self.state;
        if self.pulls.contains(peer, offer.send) {
            return Err("one request twice");
        }
        if let Some(slot) = matching.find_receive(info.envelope) {
            let id = requests.start_receiving(matching.match_receive(slot, offer.len), |buffer| {
                Receiving::new(peer, info, offer.len, buffer)
            });
            self.rendezvous.answer(requests, endpoint, peer, id, offer);
            if offer.is_starved {
                credits.repay(endpoint, peer);
            }
        } else if matching.is_closing {
            endpoint.send_control(peer, Control::Declined(offer.send).encode());
        } else if !matching.store(Message { peer, info, body: Body::Offered(offer) }) {
            return Err("one request twice");
        } else if offer.is_starved {
            self.pulls.on_starved(&mut self.state, endpoint, peer, offer);
        }
        Ok(())
    }

    /// Ends a send whose message its receiver has dropped. `None` if the send cannot end that way.
    fn on_dropped(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        send: RequestId,
        outcome: Outcome,
    ) -> Option<()> {
        let outcome = match self.state.requests.sending(peer, send)?.stage {
            Stage::Cancelling => Outcome::Cancelled,
            Stage::Offered if outcome != Outcome::Cancelled => outcome,
            _ => return None,
        };
        Rendezvous::end_send(&mut self.state.requests, endpoint, peer, send, outcome);
        Some(())
    }
}

impl<C: Completion> Protocol for Pml<C> {
    #[inline(always)]
    fn owns(kind: u8) -> bool {
        kind < wire::KINDS
    }

    #[inline(always)]
    fn is_data(kind: u8) -> bool {
        kind < wire::DATA_KINDS
    }

    fn on_connected(&mut self, peers: &mut Peers, peer: PeerId) {
        let limits = peers[peer].limits();
        self.state.credits.on_connected(peers, peer, limits);
    }

    #[inline(always)]
    fn on_data(&mut self, peers: &mut Peers, peer: PeerId, frame: Frame<'_>) -> Result<Flow, Violation> {
        self.last_sender = peer;
        match wire::decode_short(frame.kind, frame.header) {
            Some(envelope) if frame.rest == 0 => {
                self.eager.on_short(&mut self.state, peers, peer, envelope, frame.payload)
            }
            _ => self.on_other_data(peers, peer, (frame.kind, frame.header), frame.payload, frame.rest),
        }
    }

    fn on_more(&mut self, peers: &mut Peers, peer: PeerId, kind: u8, bytes: &[u8]) -> Result<Flow, Violation> {
        match kind {
            wire::FRAG => Ok(self.rendezvous.on_more(&mut self.state.requests, peers, peer, bytes)),
            wire::PULLED => Ok(self.pulls.on_more(&mut self.state, peers, peer, bytes)),
            _ => self.eager.on_more(&mut self.state, peers, peer, bytes),
        }
    }

    fn landing(&mut self, peer: PeerId, kind: u8) -> Option<RegionMut> {
        match kind {
            wire::FRAG => self.rendezvous.landing(&mut self.state.requests, peer),
            wire::PULLED => None,
            _ => self.eager.landing(&mut self.state, peer),
        }
    }

    fn on_landed(&mut self, peers: &mut Peers, peer: PeerId, kind: u8, len: usize) {
        match kind {
            wire::FRAG => self.rendezvous.on_landed(&mut self.state.requests, peers, peer, len),
            _ => self.eager.on_landed(&mut self.state, peer, len),
        };
    }

    fn on_control(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        kind: u8,
        header: &[u8],
    ) -> Result<(), Violation> {
        self.last_sender = peer;
        let State { matching, requests, credits } = &mut self.state;
        let fitting = match Control::decode(kind, header).ok_or(MALFORMED)? {
            Control::Offer(info, offer) => return self.on_offer(endpoint, peer, info.on_link(peer), offer),
            Control::Credit(bytes) => return credits.on_credit(peer, bytes),
            Control::Ack(ack) => Rendezvous::on_ack(requests, endpoint, peer, ack),
            Control::Fin { receive, offset, bytes } => {
                Rendezvous::on_fin(requests, endpoint, peer, receive, offset..offset + bytes)
            }
            Control::Pull(send) => Pulls::on_pull(requests, endpoint, peer, send),
            Control::Cancel(send) => {
                // If it has been matched, the `ACK` is the answer.
                if let Some(message) = matching.find_cancellable(peer, send).map(|slot| matching.take_message(slot)) {
                    self.drop_message(endpoint, message, Control::Cancelled);
                }
                Some(())
            }
            Control::Cancelled(send) => self.on_dropped(endpoint, peer, send, Outcome::Cancelled),
            Control::Declined(send) => self.on_dropped(endpoint, peer, send, Outcome::Declined(peer)),
        };
        fitting.ok_or(UNFITTING)
    }

    fn on_deferred(&mut self, endpoint: &mut Endpoint<impl Transport>, peer: PeerId, op: Op) {
        Rendezvous::advance_receive(&mut self.state.requests, endpoint, peer, RequestId::from_bits(op.id));
    }

    fn resume(&mut self, endpoint: &mut Endpoint<impl Transport>, peer: PeerId, op: Op) -> Result<(), Full> {
        self.start_send(endpoint, peer, RequestId::from_bits(op.id))?;
        self.state.credits.count_queued_sends(peer, -1);
        Ok(())
    }

    fn send_fragment(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        op: Op,
        range: Range<usize>,
    ) -> Result<usize, Full> {
        let send = RequestId::from_bits(op.id);
        match op.kind {
            wire::PULLED => Pulls::send_payload(&mut self.state.requests, endpoint, peer, send),
            _ => self.rendezvous.send_fragment(&mut self.state.requests, endpoint, peer, send, range),
        }
    }

    fn on_rdma(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        op: Op,
        range: Range<usize>,
        moved: bool,
    ) {
        let id = RequestId::from_bits(op.id);
        match op.kind {
            wire::FIN => self.rendezvous.on_put(&mut self.state.requests, endpoint, peer, id, range, moved),
            _ => self.rendezvous.on_get(&mut self.state.requests, endpoint, peer, id, range, moved),
        }
    }

    fn on_sent(&mut self, peer: PeerId, op: Op) {
        self.state.requests.complete_send(peer, RequestId::from_bits(op.id), Outcome::Done);
    }

    fn on_flushed(&mut self, _: &mut Endpoint<impl Transport>, peer: PeerId, op: Op) {
        self.on_sent(peer, op);
    }

    /// Fails all that depends on `peer`. Its whole eager messages can still be received.
    #[cold]
    fn on_lost(&mut self, endpoint: &mut Endpoint<impl Transport>, peer: PeerId) {
        let failed = Outcome::Failed(peer);
        self.eager.on_lost(&mut self.state, endpoint.peers_mut(), peer);
        self.pulls.on_lost(&mut self.state, endpoint.peers_mut(), peer);
        self.state.credits.on_lost(peer);
        Self::withdraw_receives(&mut self.state, |from, _| (from == Some(peer)).then_some(failed));
        self.note_death(endpoint.peers(), peer);

        let has_closed = endpoint.peers()[peer].failure().is_some_and(|failure| failure.kind == FailureKind::Closed);
        let requests = &mut self.state.requests;
        let started = requests.active(usize::MAX).filter(|(_, work, _)| work.peer() == Some(peer));
        for id in Vec::from_iter(started.map(|(id, ..)| id)) {
            match requests.get(id) {
                Some(Work::Receiving(receiving)) => {
                    receiving.pipeline.close(true, |key| endpoint.deregister(peer, key));
                    requests.complete(id, Status::empty(failed));
                }
                // Its last frame may have left, and been received, since we last looked.
                Some(Work::Sending(sending)) if sending.stage == Stage::Flushing && has_closed => {
                    requests.complete_send(peer, id, Outcome::Done);
                }
                _ => Rendezvous::end_send(requests, endpoint, peer, id, failed),
            }
        }
    }
}
