//! Links that come, are probed, fail and go.

use estafet_btl::{Failure, FailureKind, Payload, PeerId, Sink};

use crate::VerbsBtl;
use crate::completing::News;
use crate::ibv::{self, Operation};
use crate::link::{Held, Link, Phase};
use crate::switchboard::Event;
use crate::wire::{GOODBYE, Head};

/// A dialler that has not greeted after this many heartbeats is probed. Its queue pair may not have been ready before.
const BEATS_TO_GREET: u32 = 6;
/// A link that has not drained after this many is destroyed: its device has stopped.
const BEATS_TO_DRAIN: u32 = 3;

impl VerbsBtl {
    /// Says whether `sink` has heard anything.
    #[cold]
    pub(crate) fn handle(&mut self, event: Event, sink: &mut impl Sink) -> bool {
        match event {
            Event::Up(identity, qp, has_dialled) => {
                let number = qp.number;
                let index = self.links.insert(Link::new(identity, qp, has_dialled, self.adapter.sizes.depth));
                self.by_qp.insert(number, index);
                if has_dialled {
                    self.say_ready(index);
                }
            }
            Event::Failed(identity, failure) => {
                return self.dialled.remove(&identity).map(|peer| sink.lost(peer, failure)).is_some();
            }
            Event::Device(ibv::Event::QueuePair(number, what)) => {
                self.by_qp.get(&number).copied().into_iter().for_each(|index| self.break_link(index, &what));
            }
            Event::Device(ibv::Event::Fatal(what)) => self.break_all(&what),
            Event::Device(ibv::Event::Port(port, what)) if port == self.adapter.port => self.port_trouble = what,
            Event::Device(_) => {}
            Event::Beat => self.beat(),
        }
        false
    }

    /// The greeting is the same for every peer, and has the last slot to itself.
    pub(crate) fn say_ready(&mut self, index: usize) {
        let greeting = self.outbound.span(self.outbound.count as u32 - 1, self.greeting_len);
        self.post(index, Operation::Send(greeting), Some(Held::Nothing));
    }

    /// Only a request shows that a peer has died, so a link that has none is probed.
    fn beat(&mut self) {
        self.adapter.cache().catch_up();
        for index in self.links.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            let link = &mut self.links[index];
            link.beats = link.beats.saturating_add(1);
            let may_probe = link.is_settled() && link.has_room();
            match (&link.phase, link.beats) {
                (Phase::Up, 2..) | (Phase::Greeting, BEATS_TO_GREET..) if may_probe => {
                    self.post(index, Operation::Probe, Some(Held::Nothing));
                }
                (Phase::Draining(..), BEATS_TO_DRAIN) => self.give_up_draining(index),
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
        while self.harvest() {}
        self.outstanding -= self.links[index].outstanding();
        self.by_qp.remove(&self.links[index].qp.number);
        self.links.remove(index).abandon().for_each(|held| _ = self.let_go(held));
    }

    /// Ends a link because the adapter has reported `what`.
    #[cold]
    pub(crate) fn break_link(&mut self, index: usize, what: &str) {
        let port = self.port_trouble.as_ref().map_or(String::new(), |trouble| format!(", after \"{trouble}\""));
        let why = format!("{} reports \"{what}\"{port}", self.adapter.name);
        let remedy = "see whether it still runs; if so, check the fabric (`ibv_devinfo`, the kernel log), or raise btl_verbs_ib_timeout";
        self.drain(index, Failure::cut_off(why, remedy), true);
    }

    #[cold]
    pub(crate) fn break_all(&mut self, what: &str) {
        self.links
            .iter()
            .map(|(index, _)| index)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|index| self.break_link(index, what));
    }

    /// Stops the queue pair. When one last request has been flushed, the adapter has let go of our memory.
    #[cold]
    pub(crate) fn drain(&mut self, index: usize, failure: Failure, delivers: bool) {
        let link = &mut self.links[index];
        match &mut link.phase {
            Phase::Greeting | Phase::Up => {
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
        self.news.push_back(News::Drained { qp: self.links[index].qp.number });
    }

    /// The peer has said goodbye. It has no RDMA under way, so only our own needs draining.
    #[cold]
    pub(crate) fn part(&mut self, index: usize, sink: &mut impl Sink) {
        let link = &mut self.links[index];
        link.has_spoken = true;
        match &mut link.phase {
            Phase::Draining(failure, _) => *failure = Failure::closed(),
            _ if link.slots + link.transfers > 0 => self.drain(index, Failure::closed(), false),
            _ => {
                link.enter(Phase::Draining(Failure::closed(), false));
                self.bury(index, sink);
            }
        }
    }

    /// Reports a link that has drained.
    #[cold]
    pub(crate) fn bury(&mut self, index: usize, sink: &mut impl Sink) {
        let link = &mut self.links[index];
        let Phase::Draining(failure, _) = link.enter(Phase::Gone) else { return };
        // A peer may have closed in good order before it heard that the link was up.
        let failure =
            if link.has_spoken || failure.kind != FailureKind::Died { failure } else { failure.before_any_link() };
        let dialled = self.dialled.remove(&link.identity);
        link.peer.inspect(|peer| self.by_peer[peer.index()] = usize::MAX);
        let peer = link.peer.or(dialled);
        // Nothing else makes the adapter let go of the requests' memory.
        if link.is_stuck {
            self.destroy(index);
        }
        if let Some(peer) = peer {
            sink.lost(peer, failure);
        }
    }

    /// Says goodbye on every link, and returns a peer that has not acknowledged that yet.
    pub(crate) fn say_goodbyes(&mut self) -> Option<PeerId> {
        self.harvest();
        while let Some(news) = self.news.pop_front() {
            let News::Received { qp, slot, len } = news else { continue };
            if let (Some(&index), [GOODBYE, ..]) = (self.by_qp.get(&qp), self.inbound.bytes(slot, len as usize)) {
                // It may not stay to acknowledge ours, and needs none.
                self.links[index].said_goodbye = true;
                self.links[index].peer = None;
            }
            self.repost(slot);
        }
        let mut awaited = None;
        for index in self.by_peer.clone() {
            if self.links.get(index).is_some_and(|link| !link.said_goodbye) {
                self.links[index].said_goodbye =
                    self.send_frame(index, &Head::new(GOODBYE, &[]), Payload::NONE, true).is_ok();
            }
            let link = self.links.get(index).filter(|link| matches!(link.phase, Phase::Up));
            awaited =
                link.filter(|link| !(link.said_goodbye && link.is_settled())).and_then(|link| link.peer).or(awaited);
        }
        awaited
    }
}
