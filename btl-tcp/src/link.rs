//! One peer's sockets. The first rail carries the frames, and a PUT is striped in chunks over all.
//!
//! A chunk on the first rail is complete once it is written, since later frames follow it. One on
//! another rail is complete when the peer says that it has landed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use estafet_btl::{Failure, Payload, PeerId, Region, Registry, RemoteKey, Sink};
use rustix::io::Errno;
use slab::Slab;

use crate::buffers::{Buffers, CAPACITY};
use crate::burst::Burst;
use crate::inbound::{Counts, End, Inbound, Target};
use crate::outbound::{Outbound, Then};
use crate::paths::Route;
use crate::socket::Socket;
use crate::{keepalive, wire};

/// A frame waits behind at most this much of a PUT, beside what the kernel holds.
const CHUNK: usize = 1 << 20;
/// The same when there are several rails, and how many of those an extra rail may have under way.
const STRIPE: usize = 256 << 10;
const STRIPES_IN_FLIGHT: usize = 8;

pub struct Rail {
    pub socket: Arc<Socket>,
    pub inbound: Inbound,
    pub outbound: Outbound,
    /// The PUTs of its chunks that are not complete, oldest first.
    in_flight: VecDeque<usize>,
}

impl Rail {
    pub fn new(socket: Arc<Socket>) -> Self {
        Self { socket, inbound: Inbound::default(), outbound: Outbound::default(), in_flight: VecDeque::new() }
    }

    fn has_room_for_chunk(&self) -> bool {
        !self.outbound.has_chunk() && self.in_flight.len() < STRIPES_IN_FLIGHT
    }

    fn failure(&self, end: End) -> Failure {
        match (end, self.socket.failure.get()) {
            (End::Goodbye, _) => Failure::closed(),
            (End::ProtocolError(what), _) => Failure::protocol(what),
            (End::Stream(_), Some(failure)) => failure.clone(),
            (End::Stream(None | Some(Errno::CONNRESET | Errno::PIPE)), _) => Failure::died(),
            (End::Stream(Some(error)), _) => keepalive::cut_off(&self.socket, error),
        }
    }
}

struct Put {
    ticket: usize,
    /// What has not been given to a rail, and where it goes.
    rest: Region,
    at: RemoteKey,
    in_flight: usize,
}

pub struct Link {
    pub rails: Vec<Rail>,
    pub burst: Burst,
    pub registry: Registry,
    puts: Slab<Put>,
    /// Those with bytes that no rail has yet, oldest first.
    unassigned: VecDeque<usize>,
    /// The tickets of those that have ended.
    pub done: Vec<usize>,
    /// Where to connect more rails, once it has carried a PUT.
    pub spare: Option<Route>,
    pub has_carried_put: bool,
    /// Why an extra rail has ended the link.
    rail_failure: Option<Failure>,
    /// It is in the transport's list of that name.
    pub is_active: bool,
    pub is_unflushed: bool,
}

impl Link {
    pub fn new(socket: Arc<Socket>, spare: Option<Route>) -> Self {
        Self {
            rails: vec![Rail::new(socket)],
            burst: Burst::new(Instant::now()),
            registry: Registry::default(),
            puts: Slab::new(),
            unassigned: VecDeque::new(),
            done: Vec::new(),
            spare,
            has_carried_put: false,
            rail_failure: None,
            is_active: false,
            is_unflushed: false,
        }
    }

    /// Whether a turn could do anything without a new event.
    #[inline]
    pub fn has_work(&self) -> bool {
        let can_write =
            |rail: &Rail| !rail.outbound.is_empty() || (!self.unassigned.is_empty() && rail.has_room_for_chunk());
        !self.done.is_empty()
            || self.rails.iter().any(|rail| rail.inbound.has_work() || (!rail.outbound.blocked && can_write(rail)))
    }

    pub fn start_put(&mut self, from: Region, at: RemoteKey, ticket: usize) {
        self.unassigned.push_back(self.puts.insert(Put { ticket, rest: from, at, in_flight: 0 }));
        self.has_carried_put = true;
    }

    /// Gives each rail that has room one chunk and one write. Says whether there was one.
    #[inline]
    pub fn write_rails(&mut self, buffers: &mut Buffers) -> bool {
        let is_striped = self.rails.len() > 1;
        let mut any = false;
        let most = if is_striped { STRIPE } else { CHUNK };
        for rail in self.rails.iter_mut().filter(|rail| !rail.outbound.blocked) {
            if let Some(&index) = self.unassigned.front().filter(|_| rail.has_room_for_chunk()) {
                let put = &mut self.puts[index];
                let left = put.rest.bytes().len();
                let len = left.min(most);
                rail.outbound.begin_put(buffers, put.rest.part(0..len), put.at);
                rail.in_flight.push_back(index);
                put.rest = put.rest.part(len..left);
                put.at = put.at.at(len);
                put.in_flight += 1;
                self.unassigned.pop_front_if(|_| len == left);
            }
            if !rail.outbound.is_empty() {
                // Only a frame that follows it makes a PUT count, and that can share its last segment.
                let is_followed = !is_striped && rail.outbound.ends_with_chunk();
                rail.outbound.write(&rail.socket, buffers, if is_followed { Then::More } else { Then::Push });
                any = true;
            }
        }
        let first = &mut self.rails[0];
        if !first.outbound.has_chunk() {
            for put in first.in_flight.drain(..) {
                complete_chunk(&mut self.puts, &mut self.done, put);
            }
        }
        any
    }

    /// Reads and writes a bounded share. Says whether there was anything, or why the peer is lost.
    #[inline]
    pub fn turn(&mut self, peer: PeerId, sink: &mut impl Sink, buffers: &mut Buffers) -> Result<bool, Failure> {
        let mut active = false;
        for number in (1..self.rails.len()).rev() {
            match self.read_extra(number, peer, sink, buffers) {
                Ok(any) => active |= any,
                Err(end) => self.drop_rail(number, end),
            }
        }
        let first = &mut self.rails[0];
        let mut counts = Counts::default();
        let mut target = Target { peer, sink, registry: &self.registry, is_first: true };
        if let Err(end) = first.inbound.turn(&first.socket, buffers, &mut target, &mut counts) {
            return Err(self.rail_failure.take().unwrap_or_else(|| self.failure(end)));
        }
        self.has_carried_put |= counts.puts > 0;
        active |= counts.active | self.write_rails(buffers) | !self.done.is_empty();
        for ticket in self.done.drain(..) {
            sink.rdma_done(ticket, true);
        }
        Ok(active)
    }

    #[cold]
    fn failure(&self, end: End) -> Failure {
        let first = &self.rails[0];
        if first.inbound.has_received || first.socket.failure.get().is_some() {
            return first.failure(end);
        }
        // It may have closed in good order before it heard that the link was up.
        Failure::unreachable("it hung up as soon as its link was made", "see whether it has ended")
    }

    #[inline(never)]
    fn read_extra(
        &mut self,
        number: usize,
        peer: PeerId,
        sink: &mut impl Sink,
        buffers: &mut Buffers,
    ) -> Result<bool, End> {
        let rail = &mut self.rails[number];
        let mut counts = Counts::default();
        let mut target = Target { peer, sink, registry: &self.registry, is_first: false };
        let result = rail.inbound.turn(&rail.socket, buffers, &mut target, &mut counts);
        let written = rail.in_flight.len() - usize::from(rail.outbound.has_chunk());
        if counts.landings > written || rail.outbound.staged() > CAPACITY {
            return Err(End::ProtocolError(
                "receipts for bytes that it cannot have, or more bytes than it awaits receipts for",
            ));
        }
        for put in rail.in_flight.drain(..counts.landings) {
            complete_chunk(&mut self.puts, &mut self.done, put);
        }
        for _ in 0..counts.puts {
            rail.outbound.stage(buffers, wire::LANDED, &[], Payload::NONE);
        }
        result.map(|()| counts.active)
    }

    /// If no chunk is lost with it, the other rails go on. Otherwise the link ends, after the frames that have arrived.
    #[cold]
    fn drop_rail(&mut self, number: usize, end: End) {
        let rail = self.rails.remove(number);
        if !rail.in_flight.is_empty() || matches!(end, End::ProtocolError(_)) {
            self.rail_failure.get_or_insert_with(|| rail.failure(end));
            self.rails[0].socket.end();
        }
    }
}

fn complete_chunk(puts: &mut Slab<Put>, done: &mut Vec<usize>, index: usize) {
    let put = &mut puts[index];
    put.in_flight -= 1;
    if put.in_flight == 0 && put.rest.bytes().is_empty() {
        done.push(puts.remove(index).ticket);
    }
}

/// The links that are up, by peer.
#[derive(Default)]
pub struct Links {
    table: Vec<Option<Box<Link>>>,
    len: usize,
    /// Those that we have given up, until the next poll reports them.
    pub severed: Vec<(PeerId, Failure)>,
}

impl Links {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut Link> {
        self.table.get_mut(peer.index())?.as_deref_mut()
    }

    pub fn insert(&mut self, peer: PeerId, link: Link) {
        self.table.resize_with(self.table.len().max(peer.index() + 1), || None);
        self.table[peer.index()] = Some(Box::new(link));
        self.len += 1;
    }

    pub fn remove(&mut self, peer: PeerId) -> Option<Box<Link>> {
        self.table.get_mut(peer.index())?.take().inspect(|_| self.len -= 1)
    }

    pub fn sever(&mut self, peer: PeerId, failure: Failure) {
        if self.remove(peer).is_some() {
            self.severed.push((peer, failure));
        }
    }

    pub fn into_links(self) -> impl Iterator<Item = (PeerId, Link)> {
        (0..).map(PeerId).zip(self.table).filter_map(|(peer, link)| Some((peer, *link?)))
    }
}
