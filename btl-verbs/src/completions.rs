//! Completions. They are polled without a sink, and what the sink must be told waits in one queue, in order.

use estafet_btl::{Failure, Flow, Frame, KINDS, Limits, Sink};
use estafet_sys::verbs::{IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR};

use crate::adapter::SLOT_OVERHEAD;
use crate::ibv::{Batch, Completion};
use crate::link::{Phase, SEND};
use crate::state::{Report, VerbsBtl};
use crate::wire::{self, GOODBYE};

/// Receive buffers are posted again this many at a time, or by quarters if there are few.
const REPOST_BATCH: usize = 16;

impl VerbsBtl {
    /// Takes one batch from the completion queue, and says whether there was any.
    #[inline]
    pub(crate) fn poll_cq(&mut self) -> bool {
        let mut space = Batch::new();
        let batch = self.adapter.queue.poll(&mut space);
        for completion in batch {
            self.complete(completion);
        }
        !batch.is_empty()
    }

    #[inline(always)]
    fn complete(&mut self, completion: &Completion) {
        let qp = completion.qp_num;
        let number = completion.wr_id as u32;
        let is_send = completion.wr_id & SEND != 0;
        let succeeded = completion.status == IBV_WC_SUCCESS;
        if !is_send && succeeded {
            return self.reports.push_back(Report::Received { qp, slot: number, len: completion.byte_len });
        }
        if !succeeded {
            self.complete_in_error(completion);
        }
        let Some(&index) = self.by_qp.get(&qp).filter(|_| is_send) else { return };
        let before = self.links[index].outstanding();
        while let Some(held) = self.links[index].retire(number) {
            let ticket = self.release(held).filter(|_| succeeded);
            self.reports.extend(ticket.map(|ticket| Report::RdmaDone { qp, ticket }));
            if matches!(self.links[index].phase, Phase::Draining(..)) && self.links[index].is_idle() {
                self.reports.push_back(Report::Drained { qp });
            }
        }
        self.outstanding = self.outstanding + self.links[index].outstanding() - before;
    }

    #[cold]
    fn complete_in_error(&mut self, completion: &Completion) {
        if completion.wr_id & SEND == 0 {
            self.repost(completion.wr_id as u32);
        }
        if let Some(&index) = self.by_qp.get(&completion.qp_num) {
            let is_flush = completion.status == IBV_WC_WR_FLUSH_ERR;
            let why =
                if is_flush { "its queue pair has failed".into() } else { self.adapter.queue.explain(completion) };
            self.break_link(index, &why);
        }
    }

    #[inline(always)]
    pub(crate) fn repost(&mut self, slot: u32) {
        self.spent_slots.push(slot);
        if self.spent_slots.len() >= REPOST_BATCH.min(self.inbound.count / 4) {
            let posted = self.adapter.receives.post(&self.inbound, &self.spent_slots);
            self.spent_slots.clear();
            posted.unwrap_or_else(|error| self.break_all(&error.to_string()));
        }
    }

    /// Hands `sink` the reports, and says whether it took any.
    #[inline]
    pub(crate) fn report(&mut self, sink: &mut impl Sink) -> bool {
        let mut any = false;
        while let Some(&report) = self.reports.front() {
            let flow = self.report_one(report, sink);
            if flow == Flow::Leave {
                break;
            }
            self.reports.pop_front();
            if let Report::Received { slot, .. } = report {
                self.repost(slot);
            }
            any = true;
            if flow == Flow::Stop {
                break;
            }
        }
        any
    }

    #[inline(always)]
    fn report_one(&mut self, report: Report, sink: &mut impl Sink) -> Flow {
        let (Report::Received { qp, .. } | Report::RdmaDone { qp, .. } | Report::Drained { qp }) = report;
        let Some(&index) = self.by_qp.get(&qp) else { return Flow::Continue };
        let link = &mut self.links[index];
        match (report, &link.phase, link.peer) {
            (Report::Received { slot, len, .. }, Phase::Up | Phase::Draining(_, true), Some(peer)) => {
                match wire::decode(self.inbound.bytes(slot, len as usize)) {
                    Some(frame) if frame.kind < KINDS => {
                        link.heartbeats = 0;
                        link.has_received = true;
                        return sink.frame(peer, frame);
                    }
                    Some(Frame { kind: GOODBYE, .. }) => self.on_goodbye(index, sink),
                    _ => self.drain(index, Failure::protocol("a malformed frame"), false),
                }
            }
            (Report::Received { slot, len, .. }, Phase::Starting, _) => self.on_ready(index, slot, len as usize, sink),
            (Report::RdmaDone { ticket, .. }, Phase::Up | Phase::Draining(..), _) => sink.rdma_done(ticket, true),
            (Report::Drained { .. }, ..) => self.report_lost(index, sink),
            _ => {}
        }
        Flow::Continue
    }

    #[cold]
    fn on_ready(&mut self, index: usize, slot: u32, len: usize, sink: &mut impl Sink) {
        let sizes = self.adapter.sizes;
        let identity = self.links[index].identity;
        let Some((most, name)) = wire::decode(self.inbound.bytes(slot, len)).and_then(wire::read_ready) else {
            return self.drain(index, Failure::protocol("a malformed first frame"), false);
        };
        let most = most.min(sizes.slot - SLOT_OVERHEAD);
        let limits = Limits::new(most.min(self.eager_limit), most, sizes.piece);
        let Some(peer) = sink.connected(identity, name, limits) else {
            self.manager.finish(identity);
            return self.drain(index, Failure::died(), false);
        };
        self.by_peer.resize(self.by_peer.len().max(peer.index() + 1), usize::MAX);
        self.by_peer[peer.index()] = index;
        self.links[index].peer = Some(peer);
        self.links[index].enter(Phase::Up);
        if !self.links[index].is_initiator {
            self.send_ready(index);
        }
    }
}
