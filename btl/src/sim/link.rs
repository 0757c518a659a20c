//! Connecting, and reporting the events of a link.

use super::end::{End, Stage};
use super::{Fault, NodeState, World};
use crate::{Failure, FailureKind, Flow, PeerId, Sink};

pub fn nobody_listens() -> Failure {
    Failure::unreachable("nobody listens", "start it")
}

impl World {
    pub(super) fn connect(&mut self, me: usize, other: usize, peer: PeerId) -> Result<(), Failure> {
        let end = self.end(me, other);
        end.id = Some(peer);
        if end.stage == Stage::Made {
            return Ok(());
        }
        assert_eq!(end.stage, Stage::Idle, "only a peer that is not connected is connected to");
        end.stage = Stage::Connecting;
        let failure = if end.is_broken || self.nodes[other].state == NodeState::Gone {
            self.note(Fault::ConnectToNobody);
            nobody_listens()
        } else if !self.blocked.contains(&(me, other)) {
            self.end(other, me).has_connect_request = true;
            self.mark_ready(other, me);
            return Ok(());
        } else if self.rng.u8(..8) == 0 {
            Failure::protocol("a damaged address")
        } else {
            Failure::unreachable("a firewall is in the way", "open it")
        };
        if self.chance(self.conditions.immediate_failure) {
            self.end(me, other).stage = Stage::Lost;
            self.note_failed_connect(me, other, Fault::ConnectFailedAtOnce);
            return Err(failure);
        }
        self.schedule_failure(me, other, failure);
        Ok(())
    }

    /// Has `me` report `failure` in a while, unless it has one to report already.
    pub(super) fn schedule_failure(&mut self, me: usize, other: usize, failure: Failure) {
        let most = self.conditions.detection_delay;
        let (end, rng) = self.end_and_rng(me, other);
        if end.pending_failure.is_none() && end.stage != Stage::Lost {
            end.pending_failure = Some(failure);
            end.polls_until_detected = rng.u32(..=most);
            self.mark_ready(me, other);
        }
    }

    /// Hands `sink` some of the events of one link, and says whether there was any.
    pub(super) fn poll_link(&mut self, me: usize, other: usize, sink: &mut impl Sink) -> bool {
        let end = self.end(me, other);
        end.polls_until_detected = end.polls_until_detected.saturating_sub(1);
        end.rails.age();
        let mut flow = Flow::Continue;
        let mut active = false;
        while flow == Flow::Continue && !self.delays() {
            flow = self.step(me, other, sink);
            active |= flow != Flow::Leave;
        }
        if !self.end(me, other).has_events() {
            self.nodes[me].ready.remove(&other);
        }
        active
    }

    /// Reports the next event of one link, if there is one that the sink takes.
    fn step(&mut self, me: usize, other: usize, sink: &mut impl Sink) -> Flow {
        let (end, rng) = self.end_and_rng(me, other);
        // A broken link need not report its operations.
        let rdma_first = !end.rails.is_idle() && (rng.bool() || (end.inbound.is_empty() && !end.is_broken));
        if std::mem::take(&mut end.has_connect_request) {
            self.accept(me, other, sink);
        } else if end.stage == Stage::Made {
            let id = self.announce(other, sink).expect("there is one link to each peer");
            let end = self.end(me, other);
            assert_eq!(*end.id.get_or_insert(id), id, "a peer keeps its number");
            end.stage = Stage::Up;
            self.nodes[me].peers.insert(id, other);
        } else if !(rdma_first && self.advance_rdma(me, other, sink)) {
            return self.deliver(me, other, sink);
        }
        Flow::Continue
    }

    fn announce(&self, other: usize, sink: &mut impl Sink) -> Option<PeerId> {
        sink.connected(self.nodes[other].identity, &self.nodes[other].name, self.conditions.limits)
    }

    fn accept(&mut self, me: usize, caller: usize, sink: &mut impl Sink) {
        let theirs = self.end(caller, me);
        if theirs.stage != Stage::Connecting || theirs.is_broken {
            return;
        }
        if self.end(me, caller).stage != Stage::Lost {
            self.note_if(self.blocked.contains(&(me, caller)), Fault::LinkDespiteFirewall);
            for (one, other) in [(me, caller), (caller, me)] {
                let end = self.end(one, other);
                end.stage = Stage::Made;
                end.pending_failure = None;
                self.mark_ready(one, other);
            }
        } else if self.rng.bool() {
            self.note(Fault::ConnectRefused);
            self.schedule_failure(
                caller,
                me,
                Failure::unreachable("it has already given up on this rank", "see its error"),
            );
        } else {
            // The connect that failed was another transport's, so this one lets the caller in.
            assert_eq!(self.announce(caller, sink), None, "a peer is lost for good");
            self.note(Fault::LinkDropped);
            let theirs = self.end(caller, me);
            theirs.stage = Stage::Made;
            theirs.is_broken = true;
            self.schedule_failure(caller, me, Failure::died());
        }
    }

    /// Reports a piece of a frame, or with none left, the loss of the peer.
    fn deliver(&mut self, me: usize, other: usize, sink: &mut impl Sink) -> Flow {
        let (end, rng) = self.end_and_rng(me, other);
        if !end.inbound.is_empty() {
            let flow = end.inbound.deliver(end.id.expect("it is up"), rng, sink);
            // There may be room for its next frame.
            self.wake(other);
            return flow;
        }
        let Some(mut failure) = end.pending_failure.take_if(|_| end.polls_until_detected == 0) else {
            return Flow::Leave;
        };
        let last = std::mem::replace(end, End { id: end.id, stage: Stage::Lost, is_broken: true, ..End::default() });
        self.note_if(last.inbound.is_mid_frame(), Fault::TornFrame);
        self.note_if(!last.rails.is_idle(), Fault::AbandonedRdma);
        if last.stage == Stage::Connecting {
            self.note_failed_connect(me, other, Fault::ConnectFailedLater);
        } else if !last.inbound.has_delivered && failure.kind != FailureKind::Protocol && self.rng.bool() {
            self.note(Fault::SilentLink);
            failure = Failure::unreachable("it hung up as soon as its link was made", "see whether it has ended");
        }
        sink.lost(last.id.expect("a peer with a pending failure is known"), failure);
        Flow::Stop
    }

    fn note_failed_connect(&mut self, me: usize, other: usize, fault: Fault) {
        if self.blocked.contains(&(me, other)) {
            self.mark_faulty(me, other);
            self.note_if(self.nodes[other].state != NodeState::Gone, fault);
        }
    }
}
