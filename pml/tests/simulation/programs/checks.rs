//! A request may fail only for a fault that has touched it, by then. All others must end with the right bytes.

use std::collections::{HashMap, HashSet};

use estafet_btl::sim::InFlight;
use estafet_btl::{FailureKind, PeerId};
use estafet_pml::{Mode, Outcome, Status};

use super::message::{Message, RECEIVE, SEND, Style};
use super::{Coverage, Run};
use crate::cluster::{EAGER, UNTOUCHED, noise};

impl Run {
    /// Checks a request as it ends.
    pub(super) fn check(&mut self, n: usize, end: usize, status: Status) {
        let message = &self.messages[n];
        let (rank, other) = message.ranks(end);
        let style = message.style;
        match status.outcome {
            Outcome::Failed(peer) if end == RECEIVE && !style.names_source() => self.check_wildcard(n, peer),
            Outcome::Failed(peer) => self.check_failure(n, end, peer),
            Outcome::Declined(peer) => {
                assert_eq!(self.rank_behind(rank, peer), other, "message {n} blames the wrong rank");
                assert!(style == Style::Cancelled && self.ranks[other].is_closing, "message {n} was declined");
            }
            Outcome::Cancelled => assert_eq!(style, Style::Cancelled, "nobody has cancelled message {n}"),
            _ if end == SEND => {
                let receive = &message.ends[RECEIVE];
                let must_wait = message.mode == Mode::Synchronous && style.names_source();
                assert!(!must_wait || receive.request.is_some() || receive.result.is_some(), "send {n} did not wait");
            }
            _ if !self.ranks[rank].peers.contains_key(&(status.info.envelope.source().0 as usize)) => {
                self.note(Coverage::UnknownSender);
            }
            _ if message.is_injected && self.ranks[other].death.is_some() => self.note(Coverage::DeliveredAfterDeath),
            _ => {}
        }
    }

    /// The rank that an error about `peer` would name.
    fn rank_behind(&self, rank: usize, peer: PeerId) -> usize {
        self.cluster[rank].endpoint.peers()[peer]
            .name()
            .strip_prefix("node ")
            .and_then(|number| number.parse().ok())
            .unwrap()
    }

    fn cause(&self, rank: usize, peer: PeerId) -> FailureKind {
        self.cluster[rank].failure(peer).expect("a peer that is blamed is lost").kind
    }

    fn check_failure(&self, n: usize, end: usize, peer: PeerId) {
        let message = &self.messages[n];
        let (rank, other) = message.ranks(end);
        assert_eq!(self.rank_behind(rank, peer), other, "message {n} blames the wrong rank");
        let cause = self.cause(rank, peer);
        let theirs = &self.ranks[other];
        let has_closed = theirs.program.is_empty() && theirs.death.is_none();
        let is_right = match (cause, theirs.death) {
            (FailureKind::Closed, _) if !has_closed => false,
            _ if self.cluster.network.is_faulty(rank, other) => true,
            (FailureKind::Protocol, _) => false,
            // What a rank had sent is delivered before its death is.
            (_, Some(InFlight::Delivered)) => !(end == RECEIVE && message.is_injected),
            (_, Some(InFlight::AtRisk)) => true,
            (_, None) => cause != FailureKind::Died && has_closed && message.style == Style::Cancelled,
        };
        assert!(is_right, "message {n}: rank {rank} has lost rank {other} as {cause:?}");
    }

    fn check_wildcard(&mut self, n: usize, peer: PeerId) {
        let rank = self.messages[n].to;
        let other = self.rank_behind(rank, peer);
        let cause = self.cause(rank, peer);
        assert!(matches!(cause, FailureKind::Died | FailureKind::Protocol), "receive {n} has failed for {cause:?}");
        assert!(self.is_touched(rank, other), "receive {n} blames rank {other}, which is well");
        assert!(self.messages[n].ends[RECEIVE].memory.is_untouched(), "receive {n} had been matched");
        self.note(Coverage::FailedWildcard);
    }

    fn is_touched(&self, one: usize, other: usize) -> bool {
        [one, other].iter().any(|&rank| self.ranks[rank].death.is_some()) || self.cluster.network.is_faulty(one, other)
    }

    /// Whether a message may be on its way to `rank` that no receive waits for.
    pub(super) fn has_unawaited_message(&self, rank: usize) -> bool {
        self.messages.iter().any(|it| it.to == rank && it.style == Style::Cancelled && !it.is_delivered())
    }

    /// Checks the whole of a run that has ended.
    pub(super) fn verify(&self) {
        for (n, message) in self.messages.iter().enumerate() {
            for (end, request) in message.ends.iter().enumerate() {
                let is_dead = self.ranks[message.ranks(end).0].death.is_some();
                assert!(request.result.is_some() || is_dead, "message {n} has not ended");
                let is_left_alone = request.result.is_none() || request.memory.is_untouched();
                assert!(is_left_alone, "message {n}: a buffer was written after its request had ended");
            }
            let sent = message.outcome(SEND);
            let got = message.outcome(RECEIVE);
            let is_right = match message.style {
                _ if self.is_touched(message.from, message.to) => true,
                Style::Cancelled if !message.is_delivered() => {
                    sent != Some(Outcome::Done) || (message.mode == Mode::Standard && message.len <= EAGER)
                }
                _ => message.is_delivered() && sent == Some(Outcome::Done),
            };
            assert!(is_right, "message {n}: {:?} ended as {sent:?} and {got:?}", message.style);
        }
        self.verify_deliveries();
    }

    /// Each receive holds the oldest message from its source that it could match when it was posted.
    fn verify_deliveries(&self) {
        let mut unreceived = HashMap::<_, Vec<usize>>::new();
        for (m, message) in self.messages.iter().enumerate().filter(|(_, message)| !message.style.names_source()) {
            unreceived.entry((message.from, message.to, message.style)).or_default().push(m);
        }
        let mut seen = HashSet::new();
        let last_postings: Vec<_> = self.postings.iter().rev().filter(|&n| seen.insert(n)).collect();
        for &n in last_postings.into_iter().rev().filter(|&&n| self.messages[n].is_delivered()) {
            let drawn = &self.messages[n];
            let (status, contents) = drawn.ends[RECEIVE].result.as_ref().unwrap();
            let m = if drawn.style.names_source() {
                n
            } else {
                let source = status.info.envelope.source().0 as usize;
                let sent = unreceived.get_mut(&(source, drawn.to, drawn.style)).expect("it was sent");
                let oldest = sent.iter().position(|&m| drawn.pattern().matches(self.messages[m].info.envelope));
                sent.remove(oldest.expect("it was sent"))
            };
            let Message { info, len, .. } = self.messages[m];
            let outcome = if len > contents.len() { Outcome::Truncated } else { Outcome::Done };
            assert_eq!(*status, Status { info, len, outcome }, "receive {n}");
            let mut expected = noise(m, len);
            expected.resize(contents.len(), UNTOUCHED);
            assert!(*contents == expected, "receive {n} has the wrong bytes");
        }
    }
}
