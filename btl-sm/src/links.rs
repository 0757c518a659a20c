//! Connecting and disconnecting.
//!
//! ```text
//!   sender                                          receiver
//!     opens the receiver's segment through /proc
//!     takes a ring there, and may write at once
//!     announces the ring                     ──►      in its next poll: maps the ring, and
//!                                            ◄──      does the same in the other direction
//! ```
//!
//! Where `/proc` is closed to us, the [`wireup`](crate::wireup) fetches the segment through a socket.
//!
//! An end that releases a link says so in the headers of its rings. It makes no CMA call after that, so the other
//! end's buffers are safe again. A process that dies says nothing, and is found by a look at its socket.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::ops::Bound;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use estafet_btl::manager::{Handle, Outcome};
use estafet_btl::{Address, Failure, Identity, Limits, PeerId, Sink, Token};
use serde::{Deserialize, Serialize};

use crate::cma::Cma;
use crate::inbound::{Inbound, Receivers};
use crate::mailbox::{CONNECT, DISCONNECT, Mailbox};
use crate::outbound::{Outbound, Senders};
use crate::ring::{EndState, RingMemory, RingSizes};
use crate::segment::{RingId, Segment};
use crate::wakeup::Notifier;
use crate::wireup::{SocketWireup, setup_failure};

/// The name of this transport, and of its entry in an address.
pub const NAME: &str = "sm";
const LONGEST_NAME: usize = 200;
/// The peers whose sockets one tick looks at, at about a microsecond each.
const PROBES_PER_TICK: usize = 32;

/// This transport's entry in an address: where the endpoint's segment is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Location {
    /// Its process, in its own pid namespace.
    pub pid: u32,
    /// The number of the descriptor there.
    pub descriptor: u32,
}

impl Location {
    /// That of the endpoint at `address`, if it has this transport.
    pub fn of(address: &Address) -> Option<Self> {
        postcard::from_bytes(address.entry(NAME)?).ok()
    }

    /// Adds it to `address`.
    pub fn add_to(self, address: &mut Address) {
        address.add_entry(NAME, postcard::to_stdvec(&self).expect("a vector takes any location"));
    }
}

/// Who writes to a new ring.
#[derive(Serialize, Deserialize)]
struct Sender<'a> {
    token: Token,
    name: &'a str,
    location: Location,
}

/// A link between [`Sink::connected`] and [`Sink::lost`].
struct Link {
    identity: Identity,
    /// Why the peer is gone, if that has been found in some other way than by its rings.
    failure: Option<Failure>,
    severed: Option<Severed>,
}

/// A link that we have given up. Its rings are kept until they show that the peer has too.
struct Severed {
    failure: Failure,
    outbound: Option<Box<Outbound>>,
    inbound: Option<Box<Inbound>>,
}

/// A ring to a peer that has not heard of it yet.
struct Unannounced(RingId, Outbound);

/// The rings that links add to and remove from.
pub struct Rings<'a> {
    pub senders: &'a mut Senders,
    pub receivers: &'a mut Receivers,
}

impl Rings<'_> {
    /// Lets the two rings of a link pass exchange buffers, once both are there.
    fn pair(&mut self, peer: PeerId) {
        if let (Some(outbound), Some(inbound)) = (self.senders.get_mut(peer), self.receivers.get_mut(peer)) {
            RingMemory::pair(outbound.memory_mut(), inbound.memory_mut());
        }
    }
}

/// One endpoint's links.
pub struct Links {
    links: BTreeMap<PeerId, Link>,
    peers: HashMap<Identity, PeerId>,
    /// The connections that the next poll is to make.
    requested: Vec<(PeerId, Address)>,
    last_probed: Option<PeerId>,
    segment: Arc<Segment>,
    /// This endpoint as a [`Sender`].
    announcement: Vec<u8>,
    sizes: RingSizes,
    limits: Limits,
    notifier: Notifier,
    manager: Handle<SocketWireup>,
}

impl Links {
    /// Says in `own` where the segment is.
    pub fn new(
        own: &mut Address,
        segment: Arc<Segment>,
        notifier: Notifier,
        manager: Handle<SocketWireup>,
        sizes: RingSizes,
        limits: Limits,
    ) -> Self {
        let location = Location { pid: std::process::id(), descriptor: segment.as_fd().as_raw_fd() as u32 };
        location.add_to(own);
        let name = &own.name[..own.name.floor_char_boundary(LONGEST_NAME)];
        let sender = Sender { token: own.token, name, location };
        Self {
            links: BTreeMap::new(),
            peers: HashMap::new(),
            requested: Vec::new(),
            last_probed: None,
            segment,
            announcement: postcard::to_stdvec(&sender).expect("a vector takes any sender"),
            sizes,
            limits,
            notifier,
            manager,
        }
    }

    /// Has the next [`connect_all`](Self::connect_all) connect to `peer`.
    pub fn request(&mut self, peer: PeerId, address: &Address) {
        self.requested.push((peer, address.clone()));
    }

    /// Makes the links that we, or our peers, have asked for.
    pub fn connect_all(&mut self, mailbox: &Mailbox, rings: &mut Rings<'_>, sink: &mut impl Sink) {
        self.accept_rings(mailbox, rings, sink);
        for (peer, address) in std::mem::take(&mut self.requested) {
            if !self.peers.contains_key(&address.token.identity()) {
                self.connect(peer, &address, rings, sink);
            }
        }
        while let Some(outcome) = self.manager.next_outcome() {
            let (peer, failure) = match outcome {
                Outcome::Failed(peer, failure) => (peer, failure),
                Outcome::Event(fetched) => {
                    let requested = self.manager.finish(fetched.identity);
                    match (self.attach(&fetched.segment, fetched.identity, fetched.pid), requested) {
                        (Ok(ring), _) => {
                            self.announce(ring, fetched.identity, &fetched.name, rings, sink);
                            continue;
                        }
                        (Err(error), Some(peer)) => (peer, setup_failure(error)),
                        // Its ring will be announced, and we then try again.
                        (Err(_), None) => continue,
                    }
                }
            };
            match self.links.get_mut(&peer) {
                Some(_) if rings.senders.get(peer).is_some() => {}
                Some(link) => {
                    let has_died = self.notifier.to(link.identity).is_gone();
                    link.failure = Some(if has_died { Failure::died() } else { failure });
                    mailbox.ring(DISCONNECT);
                }
                None => sink.lost(peer, failure),
            }
        }
    }

    /// Makes the ring to `peer`, or leaves that to the handshake.
    fn connect(&mut self, peer: PeerId, address: &Address, rings: &mut Rings<'_>, sink: &mut impl Sink) {
        let identity = address.token.identity();
        let Location { pid, descriptor } = Location::of(address).unwrap_or_default();
        match Segment::open_in_proc(pid, descriptor, identity).and_then(|segment| self.attach(&segment, identity, pid))
        {
            Ok(ring) => self.announce(ring, identity, &address.name, rings, sink),
            Err(_) => self.manager.connect(peer, address),
        }
    }

    /// Takes a ring in the segment of `identity`.
    fn attach(&self, segment: &Segment, identity: Identity, pid: u32) -> io::Result<Unannounced> {
        let mailbox = segment.map_mailbox()?;
        let owner = mailbox.owner(identity).filter(|_| !mailbox.is_closed());
        let owner = owner.ok_or_else(|| io::Error::other("it has closed"))?;
        let (id, memory) = segment.allocate_ring(&mailbox, self.sizes)?;
        if let Some(node) = owner.node {
            memory.prefer_node(node);
        }
        let cma = Cma::new(pid, owner.probe);
        Ok(Unannounced(id, Outbound::new(memory, mailbox, self.notifier.to(identity), cma)))
    }

    /// Starts to use a ring, unless the link has one already or `sink` wants none.
    fn announce(
        &mut self,
        ring: Unannounced,
        identity: Identity,
        name: &str,
        rings: &mut Rings<'_>,
        sink: &mut impl Sink,
    ) {
        let Unannounced(id, ring) = ring;
        let Some(peer) = self.link_to(identity, name, sink).filter(|&peer| rings.senders.get(peer).is_none()) else {
            return;
        };
        ring.memory().set_sender(&self.announcement);
        ring.mailbox().announce(id.0, |next| ring.memory().set_next(next));
        ring.ring_doorbell(CONNECT);
        rings.senders.insert(peer, ring);
        rings.pair(peer);
    }

    /// The peer of a link that can take a ring. A new link is reported to `sink`.
    fn link_to(&mut self, identity: Identity, name: &str, sink: &mut impl Sink) -> Option<PeerId> {
        if let Some(peer) = self.peers.get(&identity) {
            return self.links[peer].severed.is_none().then_some(*peer);
        }
        let peer = sink.connected(identity, name, self.limits)?;
        self.peers.insert(identity, peer);
        self.links.insert(peer, Link { identity, failure: None, severed: None });
        Some(peer)
    }

    /// Starts to read the rings that peers have announced.
    fn accept_rings(&mut self, mailbox: &Mailbox, rings: &mut Rings<'_>, sink: &mut impl Sink) {
        let mut id = RingId(mailbox.take_new_rings());
        // A list that has been damaged may run in a circle.
        let mut seen = HashSet::new();
        while id.0 != 0 && seen.insert(id) {
            let Ok(announcement) = self.segment.read_announcement(id) else { break };
            let sender = postcard::from_bytes(&announcement.sender).ok();
            if sender.and_then(|sender| self.accept_ring(id, sender, mailbox, rings, sink)).is_none() {
                self.segment.refuse_ring(id);
            }
            id = RingId(announcement.next);
        }
    }

    /// `None` refuses the ring.
    fn accept_ring(
        &mut self,
        id: RingId,
        Sender { token, name, location }: Sender<'_>,
        mailbox: &Mailbox,
        rings: &mut Rings<'_>,
        sink: &mut impl Sink,
    ) -> Option<()> {
        let identity = token.identity();
        let peer = self.link_to(identity, name, sink).filter(|&peer| rings.receivers.get(peer).is_none())?;
        match self.segment.map_ring(id) {
            Ok(memory) => {
                if memory.writer_state() != EndState::Open {
                    mailbox.ring(DISCONNECT);
                }
                rings.receivers.insert(peer, Inbound::new(memory, self.notifier.to(identity)));
                rings.pair(peer);
            }
            // With a ring of ours, it may be copying from our buffers.
            Err(error) if rings.senders.get(peer).is_some() => {
                self.sever(peer, setup_failure(error), rings);
                return None;
            }
            Err(error) => {
                self.links.get_mut(&peer)?.failure = Some(setup_failure(error));
                mailbox.ring(DISCONNECT);
                return None;
            }
        }
        if rings.senders.get(peer).is_none() {
            let mut address = Address::new(token, name);
            location.add_to(&mut address);
            self.connect(peer, &address, rings, sink);
        }
        Some(())
    }

    /// Looks at the sockets of the next few peers, and says whether any link has ended.
    pub fn probe(&mut self, rings: &Rings<'_>) -> bool {
        let after = self.last_probed.take().map_or(Bound::Unbounded, Bound::Excluded);
        let mut any = false;
        for (count, (&peer, link)) in (1..=PROBES_PER_TICK).zip(self.links.range_mut((after, Bound::Unbounded))) {
            if self.notifier.to(link.identity).is_gone() {
                link.failure.get_or_insert_with(Failure::died);
            }
            any |= link.end(peer, rings).is_some();
            self.last_probed = (count == PROBES_PER_TICK).then_some(peer);
        }
        any
    }

    /// Reports the links that their peers have released, as soon as their last frames have been delivered.
    pub fn disconnect_ended(&mut self, mailbox: &Mailbox, rings: &mut Rings<'_>, sink: &mut impl Sink) {
        let is_corrupt = |peer: &&PeerId| rings.receivers.get(**peer).is_some_and(Inbound::is_corrupt);
        for peer in Vec::from_iter(self.links.keys().filter(is_corrupt).copied()) {
            self.sever(peer, Failure::protocol("a damaged slot in shared memory"), rings);
        }
        let ended = Vec::from_iter(self.links.iter().filter_map(|(&peer, link)| Some((peer, link.end(peer, rings)?))));
        // A peer may have announced its ring, and filled it, just before it ended.
        self.accept_rings(mailbox, rings, sink);
        for (peer, mut failure) in ended {
            if !rings.receivers.finish(peer) {
                continue;
            }
            let link = self.links.remove(&peer).expect("it has just been found");
            self.peers.remove(&link.identity);
            if link.severed.is_none() && rings.receivers.get(peer).is_some_and(has_closed) {
                failure = Failure::closed();
            }
            let outbound = rings.senders.remove(peer);
            let inbound = rings.receivers.remove(peer);
            release_rings(outbound.as_deref(), inbound.as_deref(), EndState::Dropped);
            // A peer that has severed the link still reads our answer in the header.
            if let Some(ring) = inbound.filter(|ring| has_closed(ring) || self.notifier.to(link.identity).is_gone()) {
                ring.into_memory().free_pages();
            }
            sink.lost(peer, failure);
        }
    }

    /// Gives up on `peer`. It is reported lost once it has released the link too.
    pub fn sever(&mut self, peer: PeerId, failure: Failure, rings: &mut Rings<'_>) {
        let Some(link) = self.links.get_mut(&peer).filter(|link| link.severed.is_none()) else { return };
        let outbound = rings.senders.remove(peer);
        let inbound = rings.receivers.remove(peer);
        release_rings(outbound.as_deref(), inbound.as_deref(), EndState::Dropped);
        if let Some(ring) = &outbound {
            ring.signal_disconnect();
        }
        link.severed = Some(Severed { failure, outbound, inbound });
    }

    /// Releases every link, and takes no more.
    pub fn close(&mut self, state: EndState, rings: &mut Rings<'_>) {
        self.manager.close();
        self.requested.clear();
        self.peers.clear();
        for peer in std::mem::take(&mut self.links).into_keys() {
            release_rings(rings.senders.remove(peer).as_deref(), rings.receivers.remove(peer).as_deref(), state);
        }
    }
}

impl Link {
    /// Why the link is to be reported lost, if the peer has released it.
    fn end(&self, peer: PeerId, rings: &Rings<'_>) -> Option<Failure> {
        let (outbound, inbound) = match &self.severed {
            Some(severed) => (severed.outbound.as_deref(), severed.inbound.as_deref()),
            None => (rings.senders.get(peer), rings.receivers.get(peer)),
        };
        let states =
            [inbound.map(|ring| ring.memory().writer_state()), outbound.map(|ring| ring.memory().reader_state())];
        let failure = match states.into_iter().flatten().find(|&state| state != EndState::Open) {
            Some(EndState::Refused) => refusal(),
            _ if outbound.is_some_and(|ring| ring.mailbox().is_closed()) => Failure::closed(),
            Some(EndState::Closed) => Failure::closed(),
            Some(_) => Failure::died(),
            None => self.failure.clone()?,
        };
        Some(self.severed.as_ref().map_or(failure, |severed| severed.failure.clone()))
    }
}

fn has_closed(ring: &Inbound) -> bool {
    ring.memory().writer_state() == EndState::Closed
}

fn refusal() -> Failure {
    let remedy = "see that rank's own error, and check its `ulimit -n` and `ulimit -v`";
    Failure::cut_off("it could not set up shared memory, or has given up on this rank", remedy)
}

/// Tells the peer that this end has done with a link. Without a ring of ours, we have never been able to answer it.
fn release_rings(outbound: Option<&Outbound>, inbound: Option<&Inbound>, state: EndState) {
    if let Some(ring) = inbound {
        let is_refusal = outbound.is_none() && state == EndState::Dropped;
        ring.memory().set_reader_state(if is_refusal { EndState::Refused } else { state });
    }
    if let Some(ring) = outbound {
        ring.memory().set_writer_state(state);
        ring.ring_doorbell(DISCONNECT);
    }
}
