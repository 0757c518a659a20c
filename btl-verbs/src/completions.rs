//! Completions. They are polled without a sink, and what the sink must be told waits in one queue, in order.

use estafet_btl::{Failure, Flow, Frame, KINDS, Sink};
use estafet_sys::verbs::{IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR};

use crate::ibv::{Batch, Completion};
use crate::link::{Phase, QpId, SEND};
use crate::state::{Report, VerbsBtl};
use crate::wire::{self, DISCONNECT, GOODBYE, Greeting};

/// Receive buffers are posted again this many at a time, or by quarters if there are few.
const REPOST_BATCH: usize = 16;

impl VerbsBtl {
    /// Takes one batch from the completion queue of each port in use, and says whether there was any.
    #[inline]
    pub(crate) fn poll_cqs(&mut self) -> bool {
        let mut any = false;
        for port in 0..self.ports.len() {
            if self.ports[port].links > 0 {
                let mut space = Batch::new();
                for completion in self.ports[port].adapter.queue.poll(&mut space) {
                    self.complete(port, completion);
                    any = true;
                }
            }
        }
        self.needs_upkeep |= any && !self.unsettled.is_empty();
        any
    }

    #[inline(always)]
    fn complete(&mut self, port: usize, completion: &Completion) {
        let qp = QpId::new(port, completion.qp_num);
        let number = completion.wr_id as u32;
        let is_send = completion.wr_id & SEND != 0;
        let succeeded = completion.status == IBV_WC_SUCCESS;
        if !is_send && succeeded {
            return self.reports.push_back((qp, Report::Received { slot: number, len: completion.byte_len }));
        }
        if !succeeded {
            self.complete_in_error(qp, completion);
        }
        let Some(&index) = self.by_qp.get(&qp).filter(|_| is_send) else { return };
        let before = self.links[index].outstanding();
        while let Some(held) = self.links[index].retire(number) {
            // What fails on a rail is copied. What fails on the main link ends with the peer.
            let ticket = self.release(port, held).filter(|_| succeeded || self.links[index].is_rail);
            self.reports.extend(ticket.map(|ticket| (qp, Report::RdmaDone { ticket, succeeded })));
            if matches!(self.links[index].phase, Phase::Draining(..)) && self.links[index].is_idle() {
                self.reports.push_back((qp, Report::Drained));
            }
        }
        self.ports[port].outstanding = self.ports[port].outstanding + self.links[index].outstanding() - before;
    }

    #[cold]
    fn complete_in_error(&mut self, qp: QpId, completion: &Completion) {
        if completion.wr_id & SEND == 0 {
            self.repost(qp.port(), completion.wr_id as u32);
        }
        if let Some(&index) = self.by_qp.get(&qp) {
            let why = match completion.status {
                IBV_WC_WR_FLUSH_ERR => "its queue pair has failed".into(),
                _ => self.ports[qp.port()].adapter.queue.explain(completion),
            };
            self.break_link(index, &why);
        }
    }

    #[inline(always)]
    pub(crate) fn repost(&mut self, number: usize, slot: u32) {
        let port = &mut self.ports[number];
        port.spent_slots.push(slot);
        if port.spent_slots.len() >= REPOST_BATCH.min(port.inbound.count / 4) {
            let posted = port.adapter.receives.post(&port.inbound, &port.spent_slots);
            port.spent_slots.clear();
            posted.unwrap_or_else(|error| self.break_port(number, &error.to_string()));
        }
    }

    /// Hands `sink` the reports, and says whether it took any.
    #[inline]
    pub(crate) fn report(&mut self, sink: &mut impl Sink) -> bool {
        let mut any = false;
        while let Some(&(qp, report)) = self.reports.front() {
            let flow = self.report_one(qp, report, sink);
            if flow == Flow::Leave {
                break;
            }
            self.reports.pop_front();
            if let Report::Received { slot, .. } = report {
                self.repost(qp.port(), slot);
            }
            any = true;
            if flow == Flow::Stop {
                break;
            }
        }
        any
    }

    #[inline(always)]
    fn report_one(&mut self, qp: QpId, report: Report, sink: &mut impl Sink) -> Flow {
        let Some(&index) = self.by_qp.get(&qp) else { return Flow::Continue };
        let link = &mut self.links[index];
        match (report, &link.phase, link.peer) {
            (
                Report::Received { slot, len },
                Phase::Up | Phase::Disconnecting(_) | Phase::Draining(_, true),
                Some(peer),
            ) => {
                let frame = wire::decode(self.ports[link.port].inbound.bytes(slot, len as usize));
                match frame.filter(|_| !link.is_rail) {
                    Some(frame) if frame.kind < KINDS => {
                        link.heartbeats = 0;
                        link.has_received = true;
                        link.last_used = self.uses;
                        return sink.frame(peer, frame);
                    }
                    Some(Frame { kind: GOODBYE, .. }) => self.on_goodbye(index, sink),
                    Some(Frame { kind: DISCONNECT, .. }) => self.on_disconnect(index),
                    _ => self.drain(index, Failure::protocol("a malformed frame"), false),
                }
            }
            (Report::Received { slot, len }, Phase::Starting, _) => {
                let frame = wire::decode(self.ports[link.port].inbound.bytes(slot, len as usize));
                self.on_ready(index, frame.and_then(Greeting::read), sink);
            }
            (Report::RdmaDone { ticket, succeeded }, Phase::Up | Phase::Disconnecting(_) | Phase::Draining(..), _) => {
                sink.rdma_done(ticket, succeeded);
            }
            (Report::Disconnected, Phase::Disconnecting(_), _) => self.finish_disconnecting(index),
            (Report::Drained, ..) => self.on_drained(index, sink),
            _ => {}
        }
        Flow::Continue
    }
}
