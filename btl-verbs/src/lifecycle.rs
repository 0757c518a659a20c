//! Links that come, are probed, fail and go.

use estafet_btl::{Failure, FailureKind, Payload, PeerId, Sink};

use crate::ibv::{self, Operation};
use crate::link::{Held, Link, Phase};
use crate::state::{Report, VerbsBtl};
use crate::wire::{GOODBYE, Head};
use crate::wireup::Event;

/// An initiator that has not sent READY after this many heartbeats is probed. Its queue pair may not have been ready before.
const HEARTBEATS_TO_START: u32 = 6;
/// A link that has not drained after this many is destroyed: its device has stopped.
const HEARTBEATS_TO_DRAIN: u32 = 3;

impl VerbsBtl {
    #[cold]
    pub(crate) fn handle(&mut self, event: Event) {
        match event {
            Event::Up(identity, qp, is_initiator) => {
                let number = qp.number;
                let index = self.links.insert(Link::new(identity, qp, is_initiator, self.adapter.sizes.depth));
                self.by_qp.insert(number, index);
                if is_initiator {
                    self.send_ready(index);
                }
            }
            Event::Device(ibv::Event::QueuePair(number, what)) => {
                if let Some(&index) = self.by_qp.get(&number) {
                    self.break_link(index, &what);
                }
            }
            Event::Device(ibv::Event::Fatal(what)) => self.break_all(&what),
            Event::Device(ibv::Event::Port(port, what)) if port == self.adapter.port => self.port_event = what,
            Event::Device(_) => {}
            Event::Heartbeat => self.heartbeat(),
        }
    }

    /// READY is the same for every peer, and has the last slot to itself.
    pub(crate) fn send_ready(&mut self, index: usize) {
        let ready = self.outbound.span(self.outbound.count as u32 - 1, self.ready_len);
        self.post(index, Operation::Send(ready), Some(Held::Nothing));
    }

    /// Only a request shows that a peer has died, so a link that has none is probed.
    fn heartbeat(&mut self) {
        self.adapter.cache().apply_changes();
        for index in self.links.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            let link = &mut self.links[index];
            link.heartbeats = link.heartbeats.saturating_add(1);
            let may_probe = link.is_idle() && link.has_room();
            match (&link.phase, link.heartbeats) {
                (Phase::Up, 2..) | (Phase::Starting, HEARTBEATS_TO_START..) if may_probe => {
                    self.post(index, Operation::Probe, Some(Held::Nothing));
                }
                (Phase::Draining(..), HEARTBEATS_TO_DRAIN) => self.give_up_draining(index),
                // By now our adapter has acknowledged the goodbye.
                (Phase::Gone, 2) => link.qp.fail(),
                // And by now the receives that it had taken from the shared queue have come back.
                (Phase::Gone, 3..) => self.destroy(index),
                _ => {}
            }
        }
    }

    fn destroy(&mut self, index: usize) {
        // Some providers discard its completions with it, and those have buffers of the shared queue.
        while self.poll_cq() {}
        self.outstanding -= self.links[index].outstanding();
        self.by_qp.remove(&self.links[index].qp.number);
        for held in self.links.remove(index).abandon() {
            self.release(held);
        }
    }

    /// Ends a link because the adapter has reported `what`.
    #[cold]
    pub(crate) fn break_link(&mut self, index: usize, what: &str) {
        let port = self.port_event.as_ref().map_or(String::new(), |event| format!(", after \"{event}\""));
        let why = format!("{} reports \"{what}\"{port}", self.adapter.name);
        let remedy = "see whether it still runs; if so, check the fabric (`ibv_devinfo`, the kernel log), or raise btl_verbs_ib_timeout";
        self.drain(index, Failure::cut_off(why, remedy), true);
    }

    #[cold]
    pub(crate) fn break_all(&mut self, what: &str) {
        for index in Vec::from_iter(self.links.iter().map(|(index, _)| index)) {
            self.break_link(index, what);
        }
    }

    /// Stops the queue pair. When one last request has been flushed, the adapter no longer touches our memory.
    #[cold]
    pub(crate) fn drain(&mut self, index: usize, failure: Failure, delivers: bool) {
        let link = &mut self.links[index];
        match &mut link.phase {
            Phase::Starting | Phase::Up => {
                link.enter(Phase::Draining(failure, delivers));
                link.qp.fail();
                match link.post(Operation::Probe, Some(Held::Nothing)) {
                    Ok(()) => self.outstanding += 1,
                    Err(_) => self.give_up_draining(index),
                }
            }
            Phase::Draining(_, still_delivers) => *still_delivers &= delivers,
            Phase::Gone => {}
        }
    }

    fn give_up_draining(&mut self, index: usize) {
        self.links[index].is_stuck = true;
        self.reports.push_back(Report::Drained { qp: self.links[index].qp.number });
    }

    /// The peer has said goodbye. It has no RDMA under way, so only our own needs draining.
    #[cold]
    pub(crate) fn on_goodbye(&mut self, index: usize, sink: &mut impl Sink) {
        let link = &mut self.links[index];
        link.has_received = true;
        match &mut link.phase {
            Phase::Draining(failure, _) => *failure = Failure::closed(),
            _ if link.slots + link.transfers > 0 => self.drain(index, Failure::closed(), false),
            _ => {
                link.enter(Phase::Draining(Failure::closed(), false));
                self.report_lost(index, sink);
            }
        }
    }

    /// Reports a link that has drained.
    #[cold]
    pub(crate) fn report_lost(&mut self, index: usize, sink: &mut impl Sink) {
        let link = &mut self.links[index];
        let Phase::Draining(failure, _) = link.enter(Phase::Gone) else { return };
        // A peer may have closed in good order before it learnt that the link was up.
        let failure =
            if link.has_received || failure.kind != FailureKind::Died { failure } else { failure.before_any_link() };
        let requested = self.manager.finish(link.identity);
        link.peer.inspect(|peer| self.by_peer[peer.index()] = usize::MAX);
        let peer = link.peer.or(requested);
        // Nothing else makes the adapter stop touching the requests' memory.
        if link.is_stuck {
            self.destroy(index);
        }
        if let Some(peer) = peer {
            sink.lost(peer, failure);
        }
    }

    /// Says goodbye on every link, and returns a peer that has not acknowledged that yet.
    pub(crate) fn send_goodbyes(&mut self) -> Option<PeerId> {
        self.poll_cq();
        while let Some(report) = self.reports.pop_front() {
            let Report::Received { qp, slot, len } = report else { continue };
            if let (Some(&index), [GOODBYE, ..]) = (self.by_qp.get(&qp), self.inbound.bytes(slot, len as usize)) {
                // It may not stay to acknowledge ours, and needs none.
                self.links[index].sent_goodbye = true;
                self.links[index].peer = None;
            }
            self.repost(slot);
        }
        let mut awaited = None;
        for index in self.by_peer.clone() {
            if self.links.get(index).is_some_and(|link| !link.sent_goodbye) {
                self.links[index].sent_goodbye =
                    self.send_frame(index, &Head::new(GOODBYE, &[]), Payload::NONE, true).is_ok();
            }
            let link = self.links.get(index).filter(|link| matches!(link.phase, Phase::Up));
            awaited = link.filter(|link| !(link.sent_goodbye && link.is_idle())).and_then(|link| link.peer).or(awaited);
        }
        awaited
    }
}
