//! What a protocol asks of its endpoint. Every call may name a peer that has just been lost, and then does nothing.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use estafet_btl::{
    Address, Exposed, Failure, FailureKind, Full, Payload, PeerId, Rdma, RemoteKey, Split, Started, Transport,
};
use slab::Slab;

use crate::backlog::{Backlogged, Control, Op, Transfer};
use crate::header::Header;
use crate::peers::{Event, JobId, Member, PeerState, Peers, SendControl};
use crate::wire::OwnFrame;

/// A peer that has been awaited for this long is connected to, since it may have died before it ever connected.
const CONNECT_AFTER: Duration = Duration::from_secs(1);

/// An operation of the transport's that completes later.
pub(crate) struct InFlight {
    pub peer: PeerId,
    pub op: Op,
    /// `None` for a flush.
    pub range: Option<Range<usize>>,
}

/// One process's end of all its links.
pub struct Endpoint<T> {
    pub(crate) transport: T,
    pub(crate) peers: Peers,
    /// By ticket.
    pub(crate) in_flight: Slab<InFlight>,
    /// The flushes that wait for their answer, by the ticket in their frame.
    pub(crate) flushes: Slab<(PeerId, Op)>,
    /// The first frame on every link.
    pub(crate) hello: Option<Header>,
    /// The idle peers that somebody waits for, with the time at which a tick first saw that.
    awaited: BTreeMap<PeerId, Option<Instant>>,
    pub(crate) links: u64,
    /// A poll is under way, and will end with a flush.
    pub(crate) is_polling: bool,
    is_closed: bool,
}

impl<T: Transport> Endpoint<T> {
    /// An endpoint with no peers, which may be this rank of the job of this name.
    pub fn new(transport: T, place: Option<(&str, u32)>) -> Self {
        let hello =
            place.map(|(job_name, rank)| OwnFrame::Hello { rank, job: JobId::of(job_name).0, job_name }.encode());
        Self {
            transport,
            peers: Peers::new(place.map(|(job_name, _)| JobId::of(job_name))),
            in_flight: Slab::new(),
            flushes: Slab::new(),
            hello,
            awaited: BTreeMap::new(),
            links: 0,
            is_polling: false,
            is_closed: false,
        }
    }

    /// Its peers.
    #[inline(always)]
    pub fn peers(&self) -> &Peers {
        &self.peers
    }

    /// The same, to queue work for.
    #[inline(always)]
    pub fn peers_mut(&mut self) -> &mut Peers {
        &mut self.peers
    }

    /// Its transport.
    pub fn transport(&self) -> &T {
        &self.transport
    }

    /// The same, for a fast path that knows its peer to be up and stages nothing.
    #[inline(always)]
    pub fn transport_mut(&mut self) -> &mut T {
        &mut self.transport
    }

    /// Numbers the endpoint at `address`, which may be this rank of the job of this name. It may have connected to us
    /// already. We connect to it only when that is needed.
    pub fn add_peer(&mut self, address: &Address, place: Option<(&str, u32)>) -> PeerId {
        let state = || match self.is_closed {
            true => PeerState::Lost(Failure::closed_here().into()),
            false => PeerState::Idle(address.clone().into()),
        };
        let peer = self.peers.identify(address.token.identity(), &address.name, state);
        if let Some((job_name, rank)) = place {
            self.peers.set_member(peer, Member { job: JobId::of(job_name), rank }, job_name);
        }
        peer
    }

    /// Asks for a link to `peer`, if there is none.
    #[inline]
    pub fn connect(&mut self, peer: PeerId) {
        let state = &mut self.peers.get_mut(peer).state;
        if matches!(state, PeerState::Idle(_))
            && let PeerState::Idle(address) = std::mem::replace(state, PeerState::Connecting)
            && let Err(failure) = self.transport.connect(peer, &address)
        {
            self.peers.lose(peer, failure);
        }
    }

    /// Connects to `peer` in a second or so, unless it has connected to us by then.
    pub fn connect_later(&mut self, peer: PeerId) {
        if matches!(self.peers[peer].state, PeerState::Idle(_)) {
            self.awaited.entry(peer).or_default();
        }
    }

    /// Connects to a peer that cannot have finished yet, so that its death is noticed even if it came before the link.
    pub fn watch(&mut self, peer: PeerId) {
        self.peers.get_mut(peer).must_be_alive = true;
        self.check_liveness(peer);
        self.connect(peer);
    }

    /// Says that somebody waits for `peer`, so that its death is noticed although its connection has been closed as idle.
    pub fn check_liveness(&mut self, peer: PeerId) {
        if let Some(transport) = self.if_up(peer) {
            transport.check_liveness(peer);
        }
    }

    /// Takes the launcher's report that `peer` has died. We connect all the same, since a link with its last messages
    /// may be on the way up.
    pub fn report_death(&mut self, peer: PeerId) {
        self.peers.get_mut(peer).is_dead = true;
        self.check_liveness(peer);
        match self.peers[peer].failure().map(|failure| failure.kind) {
            None => self.connect(peer),
            Some(FailureKind::Unreachable) => self.peers.lose(peer, Failure::died()),
            Some(_) => {}
        }
    }

    /// Acts on what has taken too long. Call it about twice a second, and then poll.
    pub fn tick(&mut self, now: Instant) {
        let is_due = |_: &PeerId, since: &mut Option<Instant>| now - *since.get_or_insert(now) >= CONNECT_AFTER;
        for (peer, _) in Vec::from_iter(self.awaited.extract_if(.., is_due)) {
            self.connect(peer);
        }
        if !self.is_closed {
            self.transport.tick();
        }
    }

    /// Sends a frame now, or not at all. It may overtake what is queued.
    #[inline]
    pub fn send(&mut self, peer: PeerId, header: &Header, payload: Payload<'_>) -> Result<(), Full> {
        if !self.peers[peer].is_up() {
            return Err(Full);
        }
        self.transport.send(peer, header.kind(), header.bytes(), payload)?;
        if self.peers[peer].limits().stages
            && !self.transport.staged(peer).is_empty()
            && let Some(backlog) = self.peers.backlog(peer)
        {
            backlog.is_staged = true;
        }
        Ok(())
    }

    /// Whether all that has been sent to `peer`, control frames included, would survive the end of this process.
    pub fn is_sent(&mut self, peer: PeerId) -> bool {
        self.peers.link(peer).is_some_and(|link| {
            link.backlog.control.is_empty() && (!link.backlog.is_staged || self.transport.staged(peer).is_empty())
        })
    }

    /// Has [`Protocol::on_sent`](crate::Protocol::on_sent) called when that holds for all that has been sent so far.
    pub fn when_sent(&mut self, peer: PeerId, op: Op) {
        let Some(backlog) = self.peers.backlog(peer) else { return };
        if backlog.control.is_empty() && backlog.is_staged {
            backlog.unsent.push_back((self.transport.staged(peer).end, op));
        } else {
            backlog.control.push_back(Control::WhenSent(op));
        }
    }

    /// Has [`Protocol::resume`](crate::Protocol::resume) called for `op` in each poll, after the operations that were
    /// queued before it, until it succeeds. The link need not be up yet.
    pub fn queue(&mut self, peer: PeerId, op: Op) {
        if let Some(backlog) = self.peers.backlog(peer) {
            backlog.pending.push_back(op);
        }
    }

    /// Has [`Protocol::send_fragment`](crate::Protocol::send_fragment) called until it has sent all of `range`.
    pub fn queue_fragments(&mut self, peer: PeerId, op: Op, range: Range<usize>) {
        if let Some(backlog) = self.peers.backlog(peer) {
            backlog.bulk.push_back(Transfer { op, range, rdma: None });
        }
    }

    /// Starts a put or a get, which moves in pieces as polls find room. [`Protocol::on_rdma`](crate::Protocol::on_rdma)
    /// is told of each, by offsets that count from `offset`. The region is in use until then, or until `peer` is lost.
    pub fn queue_rdma(&mut self, peer: PeerId, op: Op, offset: usize, rdma: Rdma) {
        if let Some(backlog) = self.peers.backlog(peer) {
            backlog.bulk.push_back(Transfer { op, range: offset..offset + rdma.len(), rdma: Some(rdma) });
        }
    }

    /// Has [`Protocol::on_flushed`](crate::Protocol::on_flushed) called when the bytes of every put that has completed
    /// are in the memory of `peer`.
    pub fn flush_rdma(&mut self, peer: PeerId, op: Op) {
        if !self.peers[peer].is_up() {
            return;
        }
        match self.transport.flush_rdma(peer, self.in_flight.vacant_key()) {
            Started::Done => self.peers.events.push_back((peer, Event::Flushed(op))),
            Started::Pending => _ = self.in_flight.insert(InFlight { peer, op, range: None }),
            Started::Full | Started::Refused => self.flush_frames(peer, op),
        }
    }

    /// The same, and `peer` has also handled every frame that has been sent to it. It takes a round trip.
    pub fn flush_frames(&mut self, peer: PeerId, op: Op) {
        if self.peers[peer].failure().is_none() {
            let ticket = self.flushes.insert((peer, op));
            self.send_control(peer, OwnFrame::Flush(ticket as u64).encode());
        }
    }

    /// Lets `peer` reach `memory`, if the transport can.
    pub fn register(&mut self, peer: PeerId, memory: Exposed) -> Option<RemoteKey> {
        self.if_up(peer)?.register(peer, memory)
    }

    /// Ends a registration, also if `peer` is lost.
    pub fn deregister(&mut self, peer: PeerId, key: RemoteKey) {
        self.transport.deregister(peer, key);
    }

    /// See [`Transport::is_worth_offering`].
    pub fn is_worth_offering(&mut self, peer: PeerId, len: usize) -> bool {
        self.if_up(peer).is_some_and(|transport| transport.is_worth_offering(peer, len))
    }

    /// See [`Transport::split`].
    pub fn split(&mut self, peer: PeerId, len: usize) -> Split {
        self.if_up(peer).map_or(Split::default(), |transport| transport.split(peer, len))
    }

    /// See [`Transport::arrived`].
    pub fn arrived(&mut self, peer: PeerId, len: usize) {
        if let Some(transport) = self.if_up(peer) {
            transport.arrived(peer, len);
        }
    }

    /// See [`Transport::wake`].
    pub fn wake(&mut self, peer: PeerId) {
        if let Some(transport) = self.if_up(peer) {
            transport.wake(peer);
        }
    }

    pub(crate) fn if_up(&mut self, peer: PeerId) -> Option<&mut T> {
        self.peers[peer].is_up().then_some(&mut self.transport)
    }

    /// How many links have come up.
    pub fn links(&self) -> u64 {
        self.links
    }

    /// How much waits for room on a link, or for the transport.
    pub fn backlogged(&self) -> Backlogged {
        Backlogged { rdma: self.in_flight.len(), ..self.peers.backlogged() }
    }

    /// Tells the peers that we leave in good order. No protocol has anything pending, and later operations fail.
    /// While it returns a peer, frames are still on their way to that one: call it again.
    pub fn close(&mut self) -> Option<PeerId> {
        assert!(!self.peers.has_work(), "only an endpoint without work is closed");
        if !std::mem::replace(&mut self.is_closed, true) {
            self.peers.close();
        }
        self.transport.close()
    }
}

impl<T: Transport> SendControl for Endpoint<T> {
    fn send_control(&mut self, peer: PeerId, header: Header) {
        let is_first = self.peers.link(peer).is_some_and(|link| link.backlog.control.is_empty());
        if !is_first || self.send(peer, &header, Payload::NONE).is_err() {
            self.peers.send_control(peer, header);
        } else if !self.is_polling && self.peers[peer].limits().stages {
            self.transport.flush();
        }
    }
}
