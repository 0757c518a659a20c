//! Links that are probed, fail and go, and the peers that are lost with them.

use estafet_btl::{Failure, FailureKind, PeerId, Sink};

use crate::ibv::{self, Operation};
use crate::link::{Held, Link, Phase, QpId, SEND};
use crate::state::{NO_LINK, Report, VerbsBtl};
use crate::wireup::{Command, Event};

/// An initiator that has not sent READY after this many heartbeats is probed. Its queue pair may not have been ready before.
const HEARTBEATS_TO_START: u32 = 6;
/// A link that has not drained after this many is destroyed: its device has stopped.
const HEARTBEATS_TO_DRAIN: u32 = 3;

impl VerbsBtl {
    #[cold]
    pub(crate) fn handle(&mut self, event: Event) {
        match event {
            Event::Up(connected) => self.add_link(connected),
            Event::Device(port, ibv::Event::QueuePair(number, what)) => {
                if let Some(&index) = self.by_qp.get(&QpId::new(port, number)) {
                    self.break_link(index, &what);
                }
            }
            Event::Device(port, ibv::Event::Fatal(what)) => self.break_port(port, &what),
            Event::Device(port, ibv::Event::Port(number, what)) if number == self.ports[port].adapter.port => {
                self.ports[port].event = what;
            }
            Event::Device(..) => {}
            Event::Heartbeat => self.heartbeat(),
            Event::Evict(links) => {
                self.evictions += links;
                self.needs_upkeep = true;
            }
        }
    }

    /// Only a request shows that a peer has died, so a link that has none is probed.
    fn heartbeat(&mut self) {
        self.registrations.cache().apply_changes();
        for peer in std::mem::take(&mut self.awaited) {
            self.remotes.entry(peer).and_modify(|remote| remote.is_awaited = false);
            if self.main_link(peer) == NO_LINK {
                self.reconnect(peer);
            }
        }
        for index in Vec::from_iter(self.links.iter().map(|(index, _)| index)) {
            let link = &mut self.links[index];
            link.heartbeats = link.heartbeats.saturating_add(1);
            if matches!((&link.phase, link.heartbeats), (Phase::Disconnecting(_), 2)) {
                // Its peer may be stopped, so another link makes the room.
                self.evictions += 1;
                self.needs_upkeep = true;
            }
            let may_probe = link.is_idle() && link.has_room();
            match (&link.phase, link.heartbeats) {
                (Phase::Up | Phase::Disconnecting(_), 2..) | (Phase::Starting, HEARTBEATS_TO_START..) if may_probe => {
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

    /// Destroys the queue pair, and returns the tickets of the RDMA that was still under way.
    fn destroy_with_tickets(&mut self, index: usize) -> Vec<usize> {
        self.end_burst();
        // Some providers discard its completions with it, and those have buffers of the shared queue.
        while self.poll_cqs() {}
        let link = self.links.remove(index);
        let Link { port, call, .. } = link;
        self.by_qp.remove(&link.id());
        self.ports[port].links -= 1;
        self.ports[port].outstanding -= link.outstanding();
        let tickets = link.abandon().filter_map(|held| self.release(port, held)).collect();
        self.manager.command(Command::Destroyed(call));
        // A link that is starting may be waiting for one of its buffers.
        self.needs_upkeep |= !self.unsettled.is_empty();
        tickets
    }

    pub(crate) fn destroy(&mut self, index: usize) {
        self.destroy_with_tickets(index);
    }

    pub(crate) fn destroy_rail(&mut self, peer: PeerId) {
        if let Some(rail) = self.remotes.get_mut(&peer).and_then(|remote| remote.rail.take()) {
            self.destroy(rail);
        }
    }

    /// Ends a link because the adapter has reported `what`.
    #[cold]
    pub(crate) fn break_link(&mut self, index: usize, what: &str) {
        let port = &self.ports[self.links[index].port];
        let event = port.event.as_ref().map_or(String::new(), |event| format!(", after \"{event}\""));
        let why = format!("{} reports \"{what}\"{event}", port.adapter.name);
        let remedy = "see whether it still runs; if so, check the fabric (`ibv_devinfo`, the kernel log), or raise btl_verbs_ib_timeout";
        self.drain(index, Failure::cut_off(why, remedy), true);
    }

    #[cold]
    pub(crate) fn break_port(&mut self, port: usize, what: &str) {
        for index in Vec::from_iter(self.links.iter().filter(|(_, link)| link.port == port).map(|(index, _)| index)) {
            self.break_link(index, what);
        }
    }

    /// Stops the queue pair. When one last request has been flushed, the adapter no longer touches our memory.
    #[cold]
    pub(crate) fn drain(&mut self, index: usize, failure: Failure, delivers: bool) {
        self.post_staged();
        let link = &mut self.links[index];
        match &mut link.phase {
            Phase::Starting | Phase::Up | Phase::Disconnecting(_) => {
                link.enter(Phase::Draining(failure, delivers));
                link.qp.fail();
                self.ports[link.port].outstanding += 1;
                let id = SEND | u64::from(link.add_request(Some(Held::Nothing)));
                if link.qp.post(id, Operation::Probe, true).is_err() {
                    self.give_up_draining(index);
                }
            }
            Phase::Draining(_, still_delivers) => *still_delivers &= delivers,
            Phase::Gone => {}
        }
    }

    fn give_up_draining(&mut self, index: usize) {
        self.links[index].is_stuck = true;
        self.reports.push_back((self.links[index].id(), Report::Drained));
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
                self.on_drained(index, sink);
            }
        }
    }

    #[cold]
    pub(crate) fn on_drained(&mut self, index: usize, sink: &mut impl Sink) {
        let link = &mut self.links[index];
        let Phase::Draining(failure, delivers) = link.enter(Phase::Gone) else { return };
        let Link { identity, peer, is_rail, is_stuck, has_received, .. } = *link;
        if delivers && link.sent_disconnect && link.received_disconnect {
            // The peer has destroyed its end before it acknowledged our last request. It notices if that did not arrive.
            return self.finish_disconnecting(index);
        }
        self.needs_upkeep |= self.evictions > 0;
        // Nothing else makes the adapter stop touching the requests' memory.
        let abandoned = if is_stuck { self.destroy_with_tickets(index) } else { Vec::new() };
        if is_rail {
            if let Some(remote) = peer.and_then(|peer| self.remotes.get_mut(&peer)) {
                remote.rail = None;
                abandoned.into_iter().for_each(|ticket| sink.rdma_done(ticket, false));
            }
            return;
        }
        let requested = self.manager.finish(identity);
        match (peer, self.by_identity.get(&identity).copied()) {
            (Some(peer), _) => {
                self.main_links[peer.index()] = NO_LINK;
                // A peer may have closed in good order before it learnt that its first link was up.
                let has_worked =
                    has_received || self.remotes[&peer].has_reconnected || failure.kind != FailureKind::Died;
                self.lose(peer, if has_worked { failure } else { failure.before_any_link() }, sink);
            }
            (None, Some(peer)) => self.lose(peer, failure, sink),
            (None, None) => {
                let failure = if failure.kind == FailureKind::Died { failure.before_any_link() } else { failure };
                self.manager.command(Command::Refuse(identity, failure.clone()));
                requested.into_iter().for_each(|peer| sink.lost(peer, failure.clone()));
            }
        }
    }

    /// No link to `peer` could be made.
    #[cold]
    pub(crate) fn on_dial_failed(&mut self, peer: PeerId, failure: Failure, sink: &mut impl Sink) {
        if !self.remotes.contains_key(&peer) {
            return sink.lost(peer, failure);
        }
        let why = format!("its queue pair had been closed as idle, and it now {}", failure.cause);
        let remedy = format!(
            "{}. If it is stopped in a debugger, raise btl_verbs_connect_timeout or btl_verbs_max_queue_pairs",
            failure.remedy
        );
        self.lose(peer, Failure::cut_off(why, &remedy), sink);
    }

    /// Gives up on a peer that has been connected. It is reported once its main link, if it has one, has drained.
    pub(crate) fn lose(&mut self, peer: PeerId, failure: Failure, sink: &mut impl Sink) {
        match self.main_link(peer) {
            NO_LINK if self.forget(peer, &failure) => sink.lost(peer, failure),
            NO_LINK => {}
            index => self.drain(index, failure, true),
        }
    }

    /// Drops all that is kept of a peer without a main link, and says whether there was anything.
    pub(crate) fn forget(&mut self, peer: PeerId, failure: &Failure) -> bool {
        self.destroy_rail(peer);
        let Some(remote) = self.remotes.remove(&peer) else { return false };
        let identity = remote.address.token.identity();
        self.by_identity.remove(&identity);
        self.manager.finish(identity);
        self.manager.command(Command::Refuse(identity, failure.clone()));
        self.needs_upkeep |= !self.unsettled.is_empty();
        true
    }
}
