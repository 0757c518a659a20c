//! The PML as a transport's sink. Nothing here can send: answers go to the outbox.

use std::ops::Range;

use estafet_btl::{Failure, Flow, Frame, Identity, Limits, PeerId, RegionMut, Sink};

use crate::outbox::Chore;
use crate::unexpected::{Arrival, Body};
use crate::wire::{self, Header};
use crate::{Completion, Core, Outcome, RequestId};

/// Where the rest of a peer's current frame goes.
pub enum Partial {
    /// Into this range of a matched receive's message.
    Matched { receive: RequestId, range: Range<usize> },
    /// Into a message that is matched only once it is whole. Its sender can send nothing past it meanwhile.
    Unexpected { arrival: Arrival, rest: usize },
}

impl<C: Completion> Sink for Core<C> {
    fn connected(&mut self, identity: Identity, name: &str, limits: Limits) -> Option<PeerId> {
        self.link_up(identity, name, limits)
    }

    #[inline(always)]
    fn frame(&mut self, peer: PeerId, frame: Frame<'_>) -> Flow {
        match wire::decode_short(frame.kind, frame.header) {
            Some(envelope) if frame.rest == 0 && !self.visiting => self.short(peer, envelope, frame.payload),
            _ => self.other_frame(peer, frame.kind, frame.header, frame.payload, frame.rest),
        }
    }

    fn more(&mut self, peer: PeerId, bytes: &[u8]) -> Flow {
        if self.hands_off {
            return Flow::Leave;
        }
        let partial = &mut self.peers[peer.index()].detail().partial;
        match partial.take() {
            Some(Partial::Matched { receive, range }) => return self.fill(peer, receive, range, bytes),
            Some(Partial::Unexpected { mut arrival, rest }) => {
                if let Body::Eager(payload, _) = &mut arrival.body {
                    payload.extend_from_slice(bytes);
                }
                match rest - bytes.len() {
                    0 => self.eager_assembled(arrival),
                    rest => *partial = Some(Partial::Unexpected { arrival, rest }),
                }
            }
            // The frame was a violation.
            None => {}
        }
        Flow::Continue
    }

    fn landing(&mut self, peer: PeerId) -> Option<RegionMut> {
        let Some(Partial::Matched { receive, range }) = &self.peers[peer.index()].detail().partial else { return None };
        let region = self.requests.receiving(peer, *receive)?.buffer.region()?;
        (range.start < region.capacity()).then(|| region.part(range.start..range.end.min(region.capacity())))
    }

    fn landed(&mut self, peer: PeerId, len: usize) {
        if let Some(Partial::Matched { receive, range }) = self.peers[peer.index()].detail().partial.take() {
            self.filled(peer, receive, range, len);
        }
    }

    fn rdma_done(&mut self, ticket: usize, succeeded: bool) {
        self.rdma_ended(ticket, succeeded);
    }

    fn lost(&mut self, peer: PeerId, failure: Failure) {
        self.lose(peer, failure);
    }
}

impl<C: Completion> Core<C> {
    /// It takes the frame in parts, so that the fast path need not lay it out in memory.
    #[inline(never)]
    fn other_frame(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: &[u8], rest: usize) -> Flow {
        match wire::decode_eager(kind, header) {
            Some(label) if rest == 0 && !self.visiting => self.whole(peer, label.on_link(peer), payload),
            _ => self.any_frame(peer, Frame { kind, header, payload, rest }),
        }
    }

    #[inline(never)]
    fn any_frame(&mut self, peer: PeerId, frame: Frame<'_>) -> Flow {
        if self.hands_off {
            return Flow::Leave;
        }
        let Some(header) = Header::decode(frame.kind, frame.header) else {
            return self.violation(peer, "a malformed header");
        };
        let fitting = match header {
            Header::Eager { label, send } => return self.eager(peer, label.on_link(peer), send, frame),
            Header::Fragment { receive, offset } => match self.fragment(peer, receive, offset, frame) {
                Some(flow) => return flow,
                None => None,
            },
            _ if frame.payload.len() + frame.rest > 0 => None,
            Header::Rendezvous(label, offer) => {
                self.offered(peer, label.on_link(peer), offer);
                Some(())
            }
            Header::Ack(ack) => self.acked(peer, ack),
            Header::Fin { receive, offset, bytes } => self.finned(peer, receive, offset, bytes),
            Header::Cancel(send) => {
                self.revoke(peer, send);
                Some(())
            }
            Header::Cancelled(send) => self.turned_down(peer, send, Outcome::Cancelled),
            Header::Declined(send) => self.turned_down(peer, send, Outcome::Declined(peer)),
            Header::Credit(bytes) => self.credited(peer, bytes),
        };
        fitting.map_or_else(|| self.violation(peer, "a frame that fits no request"), |()| Flow::Continue)
    }

    /// Stores `bytes`, the first of a frame's remaining `range` of a matched receive's message.
    pub(crate) fn fill(&mut self, peer: PeerId, id: RequestId, range: Range<usize>, bytes: &[u8]) -> Flow {
        self.requests.receiving(peer, id).expect("a receive outlives its frames").buffer.write(range.start, bytes);
        self.filled(peer, id, range, bytes.len())
    }

    fn filled(&mut self, peer: PeerId, receive: RequestId, mut range: Range<usize>, len: usize) -> Flow {
        let receiving = self.requests.receiving(peer, receive).expect("a receive outlives its frames");
        receiving.expected -= len;
        range.start += len;
        if !range.is_empty() {
            self.peers[peer.index()].detail().partial = Some(Partial::Matched { receive, range });
        } else if receiving.expected == 0 {
            self.settle_receive(peer, receive);
            return self.flow_after_match();
        }
        Flow::Continue
    }

    /// Gives up on a peer that has sent `what`. Its requests end when the transport reports it lost.
    #[cold]
    pub(crate) fn violation(&mut self, peer: PeerId, what: &'static str) -> Flow {
        self.chores.push_back(Chore::Sever(peer, what));
        Flow::Stop
    }
}
