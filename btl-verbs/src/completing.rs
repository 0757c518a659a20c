//! Completions. They are harvested without a sink, and what the sink must hear waits in one queue, in order.

use estafet_btl::{Failure, Flow, Frame, KINDS, Limits, Sink};
use estafet_sys::verbs::{IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR};

use crate::VerbsBtl;
use crate::adapter::SLOT_OVERHEAD;
use crate::ibv::{Batch, Completion};
use crate::link::{Phase, SEND};
use crate::wire::{self, GOODBYE};

/// Receive buffers are posted again this many at a time, or by quarters if there are few.
const REPOST_BATCH: usize = 16;

/// Each is about the queue pair of its number.
#[derive(Clone, Copy)]
pub enum News {
    Received { qp: u32, slot: u32, len: u32 },
    RdmaDone { qp: u32, ticket: usize },
    Drained { qp: u32 },
}

impl VerbsBtl {
    /// Takes one batch from the completion queue, and says whether there was any.
    #[inline]
    pub(crate) fn harvest(&mut self) -> bool {
        let mut space = Batch::new();
        let batch = self.adapter.queue.poll(&mut space);
        batch.iter().for_each(|completion| self.complete(completion));
        !batch.is_empty()
    }

    #[inline(always)]
    fn complete(&mut self, completion: &Completion) {
        let (qp, number) = (completion.qp_num, completion.wr_id as u32);
        let (is_send, succeeded) = (completion.wr_id & SEND != 0, completion.status == IBV_WC_SUCCESS);
        if !is_send && succeeded {
            return self.news.push_back(News::Received { qp, slot: number, len: completion.byte_len });
        }
        if !succeeded {
            self.complete_in_error(completion);
        }
        let Some(&index) = self.by_qp.get(&qp).filter(|_| is_send) else { return };
        let before = self.links[index].outstanding();
        while let Some(held) = self.links[index].retire(number) {
            let ticket = self.let_go(held).filter(|_| succeeded);
            self.news.extend(ticket.map(|ticket| News::RdmaDone { qp, ticket }));
            if matches!(self.links[index].phase, Phase::Draining(..)) && self.links[index].is_settled() {
                self.news.push_back(News::Drained { qp });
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

    /// Tells `sink` the news, and says whether it took any.
    #[inline]
    pub(crate) fn tell(&mut self, sink: &mut impl Sink) -> bool {
        let mut any = false;
        while let Some(&news) = self.news.front() {
            let flow = self.tell_one(news, sink);
            if flow == Flow::Leave {
                break;
            }
            self.news.pop_front();
            if let News::Received { slot, .. } = news {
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
    fn tell_one(&mut self, news: News, sink: &mut impl Sink) -> Flow {
        let (News::Received { qp, .. } | News::RdmaDone { qp, .. } | News::Drained { qp }) = news;
        let Some(&index) = self.by_qp.get(&qp) else { return Flow::Continue };
        let link = &mut self.links[index];
        match (news, &link.phase, link.peer) {
            (News::Received { slot, len, .. }, Phase::Up | Phase::Draining(_, true), Some(peer)) => {
                match wire::decode(self.inbound.bytes(slot, len as usize)) {
                    Some(frame) if frame.kind < KINDS => {
                        (link.beats, link.has_spoken) = (0, true);
                        return sink.frame(peer, frame);
                    }
                    Some(Frame { kind: GOODBYE, .. }) => self.part(index, sink),
                    _ => self.drain(index, Failure::protocol("a malformed frame"), false),
                }
            }
            (News::Received { slot, len, .. }, Phase::Greeting, _) => self.greet(index, slot, len as usize, sink),
            (News::RdmaDone { ticket, .. }, Phase::Up | Phase::Draining(..), _) => sink.rdma_done(ticket, true),
            (News::Drained { .. }, ..) => self.bury(index, sink),
            _ => {}
        }
        Flow::Continue
    }

    #[cold]
    fn greet(&mut self, index: usize, slot: u32, len: usize, sink: &mut impl Sink) {
        let (sizes, identity) = (self.adapter.sizes, self.links[index].identity);
        let Some((most, name)) = wire::decode(self.inbound.bytes(slot, len)).and_then(wire::read_ready) else {
            return self.drain(index, Failure::protocol("a malformed greeting"), false);
        };
        let most = most.min(sizes.slot - SLOT_OVERHEAD);
        let limits = Limits::new(most.min(self.eager_limit), most, sizes.piece);
        let Some(peer) = sink.connected(identity, name, limits) else {
            self.dialled.remove(&identity);
            return self.drain(index, Failure::died(), false);
        };
        self.by_peer.resize(self.by_peer.len().max(peer.index() + 1), usize::MAX);
        self.by_peer[peer.index()] = index;
        self.links[index].peer = Some(peer);
        self.links[index].enter(Phase::Up);
        if !self.links[index].has_dialled {
            self.say_ready(index);
        }
    }
}
