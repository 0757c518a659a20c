//! What a rank does in its turn: it attempts one step of its program, and may poll.

use estafet_btl::{FailureKind, PeerId};
use estafet_pml::{Mode, Outcome, Posting, SendBuffer, Status};

use super::Run;
use super::message::{RECEIVE, SEND};
use crate::node::Mark;

/// Most name a message, and some an end of it.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Send(usize),
    Receive(usize),
    ProbeAndReceive(usize),
    Cancel(usize, usize),
    Wait(usize, usize),
    /// Until this rank, which the launcher has called dead, is lost.
    AwaitLoss(usize),
    BeginClose,
    Drain,
    Close,
}

fn mark(n: usize, end: usize) -> Mark {
    Mark(2 * n + end)
}

impl Run {
    /// Says whether anything happened.
    pub(super) fn take_turn(&mut self, rank: usize) -> bool {
        let step = self.ranks[rank].program.pop_front().expect("a rank that has ended gets no turn");
        let mut is_active = self.attempt(rank, step);
        if !is_active {
            self.ranks[rank].program.push_front(step);
        }
        let node = &mut self.cluster[rank];
        if !is_active || self.rng.bool() {
            // The service thread may leave work alone, so only a poll can tell that there is none.
            is_active |= (self.rng.u8(..8) == 0 && node.poll_async()) || node.poll();
        }
        while let Some((Mark(end), status)) = self.cluster[rank].pml.pop_completion() {
            self.finish(end / 2, end % 2, status);
            is_active = true;
        }
        is_active
    }

    /// Says whether the step is over.
    fn attempt(&mut self, rank: usize, step: Step) -> bool {
        match step {
            Step::Send(n) => self.send(n),
            Step::Receive(n) => self.receive(n),
            Step::ProbeAndReceive(n) => return self.probe_and_receive(n),
            Step::Cancel(n, end) => {
                if let Some(request) = self.messages[n].ends[end].request {
                    self.cluster[rank].cancel(request);
                }
            }
            Step::Wait(n, end) => {
                let request = self.messages[n].ends[end].request;
                if let Some(status) = request.and_then(|request| self.cluster[rank].take(request)) {
                    self.finish(n, end, status);
                }
                return self.messages[n].ends[end].result.is_some();
            }
            Step::AwaitLoss(victim) => {
                let peer = self.peer(rank, victim);
                let Some(failure) = self.cluster[rank].failure(peer) else { return false };
                assert_ne!(failure.kind, FailureKind::Unreachable, "rank {rank} has been told why");
            }
            Step::BeginClose => {
                self.ranks[rank].is_closing = true;
                self.cluster[rank].begin_close();
            }
            Step::Drain if !self.cluster[rank].is_drained() => return false,
            Step::Drain => {
                // A message that both ends cancel may still be arriving, in pieces.
                let may_hold = self.cluster.network.is_mid_frame(rank) && self.has_unawaited_message(rank);
                assert!(self.cluster[rank].pml.holds_nothing() || may_hold, "rank {rank} leaks");
            }
            Step::Close => return self.cluster[rank].is_drained() && self.cluster[rank].close().is_none(),
        }
        true
    }

    /// What `rank` calls `other`, whom it adds on first use.
    fn peer(&mut self, rank: usize, other: usize) -> PeerId {
        let node = self.cluster.ranks[rank].as_mut().unwrap();
        let address = &self.cluster.addresses[other];
        *self.ranks[rank].peers.entry(other).or_insert_with(|| node.add_peer(address))
    }

    /// The peer that the receive of message `n` names.
    fn source(&mut self, n: usize) -> Option<PeerId> {
        let (to, from) = self.messages[n].ranks(RECEIVE);
        self.messages[n].style.names_source().then(|| self.peer(to, from))
    }

    fn send(&mut self, n: usize) {
        let to = self.peer(self.messages[n].from, self.messages[n].to);
        let message = &mut self.messages[n];
        self.ranks[message.from].due_faults.append(&mut message.faults);
        let node = &mut self.cluster[message.from];
        let info = message.info;
        let mode = message.mode;
        let len = message.len;
        let end = &mut message.ends[SEND];
        match end.memory.source(end.packed) {
            SendBuffer::Contiguous(region)
                if mode == Mode::Standard && node.pml.inject(&mut node.endpoint, to, info, region.bytes()) =>
            {
                message.is_injected = true;
                self.finish(n, SEND, Status { info, len, outcome: Outcome::Done });
            }
            buffer => end.request = Some(node.send(to, info, buffer, mode, self.rng.bool().then(|| mark(n, SEND)))),
        }
    }

    fn receive(&mut self, n: usize) {
        self.postings.push(n);
        let from = self.source(n);
        let message = &mut self.messages[n];
        let node = &mut self.cluster[message.to];
        let pattern = message.pattern();
        let end = &mut message.ends[RECEIVE];
        let region = end.memory.region();
        let fast_path = from.and_then(|from| match self.rng.bool() {
            true => node.pml.receive_now(&mut node.endpoint, from, pattern, region, false).map(Posting::Complete),
            false => (!end.packed)
                .then(|| node.pml.receive_or_post(&mut node.endpoint, from, pattern, region, || mark(n, RECEIVE)))?,
        });
        // A wildcard that a death fails must be posted again at once, since its sender may be waiting for it.
        let completion = (from.is_none() || self.rng.bool()).then(|| mark(n, RECEIVE));
        let buffer = end.memory.target(end.packed);
        match fast_path.unwrap_or_else(|| Posting::Pending(node.receive(from, pattern, buffer, completion))) {
            Posting::Complete(status) => self.finish(n, RECEIVE, status),
            Posting::Pending(request) => end.request = Some(request),
        }
    }

    fn probe_and_receive(&mut self, n: usize) -> bool {
        let from = self.source(n);
        let message = &mut self.messages[n];
        let node = &mut self.cluster[message.to];
        let pattern = message.pattern();
        let end = &mut message.ends[RECEIVE];
        let Some(status) = node.pml.probe(&mut node.endpoint, from, pattern, Some(node.pml.deaths())) else {
            return false;
        };
        self.postings.push(n);
        match node.pml.claim(pattern) {
            Some(claim) => {
                end.request =
                    Some(node.pml.receive_claimed(&mut node.endpoint, claim, end.memory.target(end.packed), None))
            }
            None => self.finish(n, RECEIVE, status),
        }
        true
    }

    fn finish(&mut self, n: usize, end: usize, status: Status) {
        self.check(n, end, status);
        let message = &mut self.messages[n];
        if end == RECEIVE && !message.style.names_source() && matches!(status.outcome, Outcome::Failed(_)) {
            message.ends[RECEIVE].request = None;
            return self.ranks[message.to].program.push_front(Step::Receive(n));
        }
        let contents = message.ends[end].memory.reclaim();
        assert!(message.ends[end].result.replace((status, contents)).is_none(), "completed twice");
    }
}
