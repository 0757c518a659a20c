//! The life of one end of a link.
//!
//! ```text
//!     ┌──────────── it answers a call ─────────────┐
//!     │    dial              either end answers    ▼    connected
//!   idle ───────► dialling ─────────────────────► made ───────────► up ───► lost
//!                    └─────────────── the dial fails ────────────────────────┘
//! ```
//!
//! A listener answers only when it is polled, so a dial to a rank that is stopped waits.

use super::channel::Channel;
use super::rails::Rails;
use super::{Fault, Life, World};
use crate::{Failure, FailureKind, Flow, PeerId, Sink};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Stage {
    #[default]
    Idle,
    Dialling,
    /// There is a link, and the sink has not heard of it.
    Made,
    Up,
    Lost,
}

/// One endpoint's side of a link.
#[derive(Default)]
pub struct End {
    /// Known once the peer has been dialled, or reported as connected.
    pub id: Option<PeerId>,
    pub stage: Stage,
    /// The peer's dial waits for an answer.
    pub is_called: bool,
    /// Nothing more gets through, whether this end knows it or not.
    pub is_broken: bool,
    pub inbound: Channel,
    pub rails: Rails,
    /// To report once `inbound` is empty, and `unaware_for` polls have passed.
    pub fate: Option<Failure>,
    pub unaware_for: u32,
}

impl End {
    pub fn is_linked(&self) -> bool {
        matches!(self.stage, Stage::Made | Stage::Up)
    }

    fn has_news(&self) -> bool {
        let is_quiet = self.fate.is_none() && self.inbound.is_empty() && self.rails.is_idle();
        self.is_called || self.stage == Stage::Made || !is_quiet
    }
}

pub fn nobody_listens() -> Failure {
    Failure::unreachable("nobody listens", "start it")
}

impl World {
    pub(super) fn dial(&mut self, me: usize, other: usize, peer: PeerId) -> Result<(), Failure> {
        let end = self.end(me, other);
        end.id = Some(peer);
        if end.stage == Stage::Made {
            return Ok(());
        }
        assert_eq!(end.stage, Stage::Idle, "only a peer that is not connected is dialled");
        end.stage = Stage::Dialling;
        let failure = if end.is_broken || self.nodes[other].life == Life::Gone {
            self.note(Fault::DialToNobody);
            nobody_listens()
        } else if !self.blocked.contains(&(me, other)) {
            self.end(other, me).is_called = true;
            self.stir(other, me);
            return Ok(());
        } else if self.rng.u8(..8) == 0 {
            Failure::protocol("a damaged address")
        } else {
            Failure::unreachable("a firewall is in the way", "open it")
        };
        if self.chance(self.conditions.haste) {
            self.end(me, other).stage = Stage::Lost;
            self.note_failed_dial(me, other, Fault::DialFailedAtOnce);
            return Err(failure);
        }
        self.doom(me, other, failure);
        Ok(())
    }

    /// Has `me` report `failure` in a while, unless it has one to report already.
    pub(super) fn doom(&mut self, me: usize, other: usize, failure: Failure) {
        let most = self.conditions.unawareness;
        let (end, rng) = self.end_and_rng(me, other);
        if end.fate.is_none() && end.stage != Stage::Lost {
            (end.fate, end.unaware_for) = (Some(failure), rng.u32(..=most));
            self.stir(me, other);
        }
    }

    /// Hands `sink` some of the news of one link, and says whether there was any.
    pub(super) fn serve(&mut self, me: usize, other: usize, sink: &mut impl Sink) -> bool {
        let end = self.end(me, other);
        end.unaware_for = end.unaware_for.saturating_sub(1);
        end.rails.age();
        let (mut flow, mut active) = (Flow::Continue, false);
        while flow == Flow::Continue && !self.put_off() {
            flow = self.step(me, other, sink);
            active |= flow != Flow::Leave;
        }
        if !self.end(me, other).has_news() {
            self.nodes[me].stirred.remove(&other);
        }
        active
    }

    /// Reports the next event of one link, if there is one that the sink takes.
    fn step(&mut self, me: usize, other: usize, sink: &mut impl Sink) -> Flow {
        let (end, rng) = self.end_and_rng(me, other);
        // A broken link need not report its operations.
        let rdma_first = !end.rails.is_idle() && (rng.bool() || (end.inbound.is_empty() && !end.is_broken));
        if std::mem::take(&mut end.is_called) {
            self.answer(me, other, sink);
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

    fn answer(&mut self, me: usize, caller: usize, sink: &mut impl Sink) {
        let theirs = self.end(caller, me);
        if theirs.stage != Stage::Dialling || theirs.is_broken {
            return;
        }
        if self.end(me, caller).stage != Stage::Lost {
            self.note_if(self.blocked.contains(&(me, caller)), Fault::LinkDespiteFirewall);
            for (one, other) in [(me, caller), (caller, me)] {
                let end = self.end(one, other);
                (end.stage, end.fate) = (Stage::Made, None);
                self.stir(one, other);
            }
        } else if self.rng.bool() {
            self.note(Fault::DialRefused);
            self.doom(caller, me, Failure::unreachable("it has already given up on this rank", "see its error"));
        } else {
            // The dial that failed was another transport's, so this one lets the caller in.
            assert_eq!(self.announce(caller, sink), None, "a peer is lost for good");
            self.note(Fault::LinkDropped);
            let theirs = self.end(caller, me);
            (theirs.stage, theirs.is_broken) = (Stage::Made, true);
            self.doom(caller, me, Failure::died());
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
        let Some(mut failure) = end.fate.take_if(|_| end.unaware_for == 0) else { return Flow::Leave };
        let last = std::mem::replace(end, End { id: end.id, stage: Stage::Lost, is_broken: true, ..End::default() });
        self.note_if(last.inbound.is_amid_frame(), Fault::TornFrame);
        self.note_if(!last.rails.is_idle(), Fault::AbandonedRdma);
        if last.stage == Stage::Dialling {
            self.note_failed_dial(me, other, Fault::DialFailedLater);
        } else if !last.inbound.has_spoken && failure.kind != FailureKind::Protocol && self.rng.bool() {
            self.note(Fault::SilentLink);
            failure = Failure::unreachable("it hung up as soon as its link was made", "see whether it has ended");
        }
        sink.lost(last.id.expect("a peer with a fate is known"), failure);
        Flow::Stop
    }

    fn note_failed_dial(&mut self, me: usize, other: usize, fault: Fault) {
        if self.blocked.contains(&(me, other)) {
            self.harm(me, other);
            self.note_if(self.nodes[other].life != Life::Gone, fault);
        }
    }
}
