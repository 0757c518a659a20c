//! Bringing a connected queue pair up: READY from the initiator, and READY back.

use estafet_btl::{Failure, Limits, Payload, PeerId, Sink};

use crate::adapter::SLOT_OVERHEAD;
use crate::address::NAME;
use crate::link::{Link, Phase};
use crate::posting::Posting;
use crate::remote::Remote;
use crate::state::{Life, NO_LINK, VerbsBtl};
use crate::wire::{Greeting, Head, LONGEST_NAME, READY};
use crate::wireup::Connected;

impl VerbsBtl {
    pub(crate) fn add_link(&mut self, connected: Connected) {
        let port = &mut self.ports[connected.port];
        port.links += 1;
        let link = Link::new(connected, port.adapter.sizes.depth);
        let is_unwanted = self.life != Life::Open && !self.by_identity.contains_key(&link.identity);
        let id = link.id();
        let index = self.links.insert(link);
        self.by_qp.insert(id, index);
        if is_unwanted {
            self.destroy(index);
        } else {
            self.unsettle(index);
        }
    }

    fn most_payload(&self) -> usize {
        self.ports[0].adapter.sizes.slot - SLOT_OVERHEAD
    }

    /// Says whether there was a buffer for it.
    fn send_ready(&mut self, index: usize) -> bool {
        let Self { own, links, .. } = &*self;
        let greeting = Greeting {
            most_payload: self.most_payload(),
            port: links[index].port,
            name: own.name[..own.name.floor_char_boundary(LONGEST_NAME)].into(),
            token: own.token.masked(&links[index].listener.unwrap_or(own.token), own.token.identity()),
            entry: own.entry(NAME).expect("it has been added").into(),
        };
        let bytes = postcard::to_stdvec(&greeting).expect("a vector takes any greeting");
        let is_sent =
            self.post_frame(index, &Head::new(READY, &[]), Payload::Bytes(&bytes), Posting::Signalled).is_ok();
        self.links[index].sent_ready = is_sent;
        is_sent
    }

    #[cold]
    pub(crate) fn on_ready(&mut self, index: usize, greeting: Option<Greeting>, sink: &mut impl Sink) {
        let link = &mut self.links[index];
        let is_due = link.greeted_by.is_none() && link.sent_ready == link.listener.is_some();
        let listener = link.listener.unwrap_or(self.own.token);
        let read = greeting.filter(|_| is_due).and_then(|greeting| Remote::new(greeting, link.identity, &listener));
        let Some((remote, port)) = read else {
            return self.drain(index, Failure::protocol("a malformed first frame"), false);
        };
        link.greeted_by = Some(Box::new(remote));
        link.remote_port = port;
        if !self.start(index, sink) {
            self.unsettle(index);
        }
    }

    /// Takes a link that is starting as far as it can go. Returns false if it waits for something other than READY.
    pub(crate) fn start(&mut self, index: usize, sink: &mut impl Sink) -> bool {
        let link = &self.links[index];
        let known = self.by_identity.get(&link.identity).copied();
        // The frames on the peer's last link come first.
        if !link.is_rail && known.is_some_and(|peer| self.main_link(peer) != NO_LINK) {
            return false;
        }
        if link.listener.is_some() && !link.sent_ready {
            return self.send_ready(index);
        }
        if link.greeted_by.is_none() {
            return true;
        }
        if !link.sent_ready && (self.ports[link.port].free_slots.is_empty() || !self.has_room(index)) {
            return false;
        }
        let remote = self.links[index].greeted_by.take().expect("it has just been seen");
        let peer = match self.links[index].is_rail {
            true => known.filter(|&peer| self.adopt_rail(peer, index)),
            false => self.adopt_main_link(known, remote, index, sink),
        };
        if peer.is_none() {
            self.drain(index, Failure::died(), false);
            return true;
        }
        self.links[index].peer = peer;
        self.links[index].enter(Phase::Up);
        self.touch(index);
        self.needs_upkeep |= self.evictions > 0;
        self.links[index].sent_ready || self.send_ready(index)
    }

    fn adopt_rail(&mut self, peer: PeerId, index: usize) -> bool {
        let has_main_link = self.links.get(self.main_link(peer)).is_some_and(Link::is_up);
        let remote = self.remotes.get_mut(&peer).filter(|remote| has_main_link && remote.rail.is_none());
        remote.map(|remote| remote.rail = Some(index)).is_some()
    }

    /// Returns the peer, unless the sink wants no link to it.
    fn adopt_main_link(
        &mut self,
        known: Option<PeerId>,
        mut remote: Box<Remote>,
        index: usize,
        sink: &mut impl Sink,
    ) -> Option<PeerId> {
        let Link { identity, port, .. } = self.links[index];
        self.manager.finish(identity);
        let most = remote.most_payload.min(self.most_payload());
        let limits = Limits::new(most.min(self.eager_limit), most, self.piece_for(&remote)).staging_unless_injected();
        let peer = known.or_else(|| sink.connected(identity, &remote.address.name, limits))?;
        remote.port = port;
        remote.has_reconnected = known.is_some();
        self.remotes.insert(peer, remote);
        self.by_identity.insert(identity, peer);
        self.main_links.resize(self.main_links.len().max(peer.index() + 1), NO_LINK);
        self.main_links[peer.index()] = index;
        Some(peer)
    }
}
