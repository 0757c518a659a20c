//! The transport as the contract sees it.

use std::ops::Range;

use estafet_btl::manager::Outcome;
use estafet_btl::{
    Address, Armed, Exposed, Failure, Frame, Full, KINDS, Payload, PeerId, Pinning, Rdma, RemoteKey, Sink, Split,
    Started, Transport,
};

use crate::state::{Life, NO_LINK, Report, VerbsBtl};
use crate::wire::{self, Head};

impl VerbsBtl {
    /// Whether a poll has nothing to look at.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.links.is_empty() && !self.has_work()
    }

    #[inline(never)]
    pub(crate) fn poll_links(&mut self, sink: &mut impl Sink) -> bool {
        self.end_burst();
        let mut active = self.needs_upkeep;
        if active {
            self.upkeep(sink);
        }
        if self.reports.is_empty() {
            self.poll_cqs();
        }
        // After the poll of the queues: the event of a queue pair comes before any completion that it has.
        if self.manager.has_events() {
            while let Some(outcome) = self.manager.next_outcome() {
                match outcome {
                    Outcome::Failed(peer, failure) => {
                        self.on_dial_failed(peer, failure, sink);
                        active = true;
                    }
                    Outcome::Event(event) => self.handle(event),
                }
            }
        }
        active | self.report(sink) | self.needs_upkeep
    }

    #[inline(always)]
    fn has_work(&self) -> bool {
        self.needs_upkeep || !self.reports.is_empty() || self.manager.has_events()
    }

    fn is_long(&self, len: usize) -> bool {
        len > self.eager_limit && len >= self.min_rdma_size
    }
}

#[expect(unsafe_code)]
// SAFETY: a peer is reported lost only once its queue pairs have drained or are gone, and completions name their own link.
unsafe impl Transport for VerbsBtl {
    fn connect(&mut self, peer: PeerId, address: &Address) -> Result<(), Failure> {
        self.manager.connect(peer, address);
        Ok(())
    }

    #[inline]
    fn send(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        self.send_frame(peer, &Head::new(kind, header), payload, true)
    }

    #[inline]
    fn inject(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        self.send_frame(peer, &Head::new(kind, header), payload, false)
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.end_burst();
    }

    fn staged(&mut self, peer: PeerId) -> Range<u64> {
        if self.staged.link == self.main_link(peer) { self.staged.range() } else { 0..0 }
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        !self.is_idle()
            && match self.life {
                Life::Open => self.poll_links(sink),
                Life::Closing => self.advance_closing(),
                Life::Closed => false,
            }
    }

    #[inline]
    fn take_next<T>(&mut self, peer: PeerId, spins: u32, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        self.end_burst();
        for _ in 0..spins {
            if !self.reports.is_empty() {
                break;
            }
            self.poll_cqs();
        }
        let &(qp, Report::Received { slot, len }) = self.reports.front()? else { return None };
        let index = self.main_link(peer);
        let link = self.links.get_mut(index).filter(|link| link.id() == qp && link.is_up())?;
        let frame = wire::decode(self.ports[link.port].inbound.bytes(slot, len as usize));
        let taken = take(frame.filter(|frame| frame.kind < KINDS)?)?;
        link.heartbeats = 0;
        link.last_used = self.uses;
        self.reports.pop_front();
        self.repost(qp.port(), slot);
        Some(taken)
    }

    fn is_worth_offering(&mut self, _: PeerId, len: usize) -> bool {
        // A registration that is not kept is better made in pieces, beside the transfer.
        self.is_long(len) && (self.registrations.is_caching || len <= self.piece)
    }

    fn split(&mut self, peer: PeerId, len: usize) -> Split {
        self.prepare_to_stripe(peer, len);
        if self.is_long(len) { Split::new(len, true) } else { Split::default() }
    }

    fn register(&mut self, peer: PeerId, memory: Exposed) -> Option<RemoteKey> {
        self.expose(peer, memory)
    }

    fn deregister(&mut self, _: PeerId, key: RemoteKey) {
        self.unexpose(key);
    }

    fn rdma(&mut self, peer: PeerId, operation: Rdma, ticket: usize) -> Started {
        self.start_rdma(peer, operation, ticket)
    }

    fn check_liveness(&mut self, peer: PeerId) {
        self.await_peer(peer);
    }

    fn describe(&mut self, peer: PeerId) -> String {
        format!("from {}", self.ports[self.remotes.get(&peer).map_or(0, |remote| remote.port)].adapter.name)
    }

    fn pinning(&self) -> Pinning {
        let cache = self.registrations.cache().statistics();
        let refusals = cache.refusals + self.unoffered;
        let bytes = (cache.bytes + self.ports.iter().map(|port| port.adapter.sizes.pinned).sum::<usize>()) as u64;
        Pinning { hits: cache.hits, misses: cache.misses, evictions: cache.evictions, refusals, bytes }
    }

    fn sever(&mut self, peer: PeerId, failure: Failure) {
        match self.main_link(peer) {
            NO_LINK => {
                self.severed.push((peer, failure));
                self.needs_upkeep = true;
            }
            index => self.drain(index, failure, false),
        }
    }

    fn arm(&mut self) -> Armed {
        if self.life == Life::Closed {
            return Armed::Soundly;
        }
        self.end_burst();
        for port in 0..self.ports.len() {
            if self.ports[port].links > 0 {
                // mlx5 ignores the arming of a queue whose last event has not been read.
                let queue = &self.ports[port].adapter.queue;
                queue.take_events();
                queue.arm().unwrap_or_else(|error| self.break_port(port, &error.to_string()));
            }
        }
        // A completion from before the arming raises no event.
        if self.poll_cqs() || self.has_work() { Armed::Busy } else { Armed::Soundly }
    }

    fn disarm(&mut self) {}

    fn close(&mut self) -> Option<PeerId> {
        if self.life != Life::Closed {
            self.life = Life::Closing;
            self.advance_closing();
        }
        let awaited = self.remotes.keys().next().copied();
        if awaited.is_none() {
            self.life = Life::Closed;
            self.manager.close();
            self.registrations.cache().evict_all();
        }
        awaited
    }
}
