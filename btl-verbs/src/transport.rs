//! The transport as the contract sees it.

use estafet_btl::manager::Outcome;
use estafet_btl::{
    Address, Armed, Exposed, Failure, Frame, Full, KINDS, Payload, PeerId, Pinning, Rdma, RemoteKey, Sink, Split,
    Started, Transport,
};

use crate::link::Phase;
use crate::state::{Report, VerbsBtl};
use crate::wire::{self, Head};

impl VerbsBtl {
    #[inline(never)]
    fn poll_links(&mut self, sink: &mut impl Sink) -> bool {
        if self.reports.is_empty() {
            self.poll_cq();
        }
        let mut active = false;
        // After the poll of the queue: the event of a queue pair comes before any completion that it has.
        if self.manager.has_events() {
            while let Some(outcome) = self.manager.next_outcome() {
                match outcome {
                    Outcome::Failed(peer, failure) => {
                        sink.lost(peer, failure);
                        active = true;
                    }
                    Outcome::Event(event) => self.handle(event),
                }
            }
        }
        active | self.report(sink)
    }
}

#[expect(unsafe_code)]
// SAFETY: a peer is reported lost only once its queue pair has drained, and completions name their own link.
unsafe impl Transport for VerbsBtl {
    fn connect(&mut self, peer: PeerId, address: &Address) -> Result<(), Failure> {
        self.manager.connect(peer, address);
        Ok(())
    }

    #[inline]
    fn send(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        self.send_frame(self.by_peer[peer.index()], &Head::new(kind, header), payload, false)
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        (!self.links.is_empty() || self.manager.has_events()) && !self.is_closed && self.poll_links(sink)
    }

    #[inline]
    fn take_next<T>(&mut self, peer: PeerId, spins: u32, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        for _ in 0..spins {
            if !self.reports.is_empty() {
                break;
            }
            self.poll_cq();
        }
        let &Report::Received { qp, slot, len } = self.reports.front()? else { return None };
        let link = &mut self.links[self.by_peer[peer.index()]];
        (qp == link.qp.number && matches!(link.phase, Phase::Up)).then_some(())?;
        let taken = take(wire::decode(self.inbound.bytes(slot, len as usize)).filter(|frame| frame.kind < KINDS)?)?;
        link.heartbeats = 0;
        self.reports.pop_front();
        self.repost(slot);
        Some(taken)
    }

    fn is_worth_offering(&mut self, _: PeerId, len: usize) -> bool {
        // A registration that is not kept is better made in pieces, beside the transfer.
        len > self.eager_limit && (self.adapter.is_caching || len <= self.adapter.sizes.piece)
    }

    fn split(&mut self, _: PeerId, len: usize) -> Split {
        if len > self.eager_limit { Split::new(len, true) } else { Split::default() }
    }

    fn register(&mut self, _: PeerId, memory: Exposed) -> Option<RemoteKey> {
        self.expose(memory)
    }

    fn deregister(&mut self, _: PeerId, key: RemoteKey) {
        self.unexpose(key);
    }

    fn rdma(&mut self, peer: PeerId, operation: Rdma, ticket: usize) -> Started {
        self.start_rdma(self.by_peer[peer.index()], operation, ticket)
    }

    fn describe(&mut self, _: PeerId) -> String {
        format!("from {}", self.adapter.device.name)
    }

    fn pinning(&self) -> Pinning {
        let cache = self.adapter.cache().statistics();
        let refusals = cache.refusals + self.unoffered;
        let bytes = (cache.bytes + self.adapter.sizes.pinned) as u64;
        Pinning { hits: cache.hits, misses: cache.misses, evictions: cache.evictions, refusals, bytes }
    }

    fn sever(&mut self, peer: PeerId, failure: Failure) {
        self.drain(self.by_peer[peer.index()], failure, false);
    }

    fn arm(&mut self) -> Armed {
        self.is_armed = !self.links.is_empty();
        if self.is_armed {
            self.adapter.queue.arm().unwrap_or_else(|error| self.break_all(&error.to_string()));
        }
        // A completion from before the arming raises no event.
        let is_busy = (self.is_armed && self.poll_cq())
            || !self.reports.is_empty()
            || (self.manager.has_events() && !self.is_closed);
        if is_busy { Armed::Busy } else { Armed::Soundly }
    }

    fn disarm(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            self.adapter.queue.take_events();
        }
    }

    fn close(&mut self) -> Option<PeerId> {
        self.is_closed = true;
        self.manager.close();
        let awaited = self.send_goodbyes();
        if awaited.is_none() {
            self.adapter.cache().evict_all();
        }
        awaited
    }
}
