//! One peer's sockets. The first rail carries the frames, and a PUT is dealt out in chunks to all.
//!
//! A chunk on the first rail is settled once it is written, since later frames follow it. One on
//! another rail is settled when the peer says that it has landed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use estafet_btl::{Failure, Payload, PeerId, Region, Registry, RemoteKey, Sink};
use rustix::io::Errno;
use slab::Slab;

use crate::buffers::{Buffers, CAPACITY};
use crate::burst::Burst;
use crate::inbound::{End, Inbound, Tally, Target};
use crate::outbound::{Outbound, Then};
use crate::paths::Route;
use crate::socket::Socket;
use crate::{liveness, wire};

/// A frame waits behind at most this much of a PUT, beside what the kernel holds.
const CHUNK: usize = 1 << 20;
/// The same when there are several rails, and how many of those an extra rail may have under way.
const STRIPE: usize = 256 << 10;
const STRIPES_IN_FLIGHT: usize = 8;
pub const MOST_RAILS: usize = 64;

pub struct Rail {
    pub socket: Arc<Socket>,
    pub inbound: Inbound,
    pub outbound: Outbound,
    /// The PUTs of its chunks that are not settled, oldest first.
    unsettled: VecDeque<usize>,
}

impl Rail {
    pub fn new(socket: Arc<Socket>) -> Self {
        Self { socket, inbound: Inbound::default(), outbound: Outbound::default(), unsettled: VecDeque::new() }
    }

    fn has_room_for_chunk(&self) -> bool {
        !self.outbound.has_chunk() && self.unsettled.len() < STRIPES_IN_FLIGHT
    }

    fn failure(&self, end: End) -> Failure {
        match (end, self.socket.verdict.get()) {
            (End::Goodbye, _) => Failure::closed(),
            (End::Nonsense(what), _) => Failure::protocol(what),
            (End::Stream(_), Some(verdict)) => verdict.clone(),
            (End::Stream(None | Some(Errno::CONNRESET | Errno::PIPE)), _) => Failure::died(),
            (End::Stream(Some(error)), _) => liveness::cut_off(&self.socket, error),
        }
    }
}

struct Put {
    ticket: usize,
    /// What has not been dealt out, and where it goes.
    rest: Region,
    at: RemoteKey,
    unsettled: usize,
}

pub struct Link {
    pub rails: Vec<Rail>,
    pub burst: Burst,
    pub registry: Registry,
    puts: Slab<Put>,
    /// Those with bytes to deal out, oldest first.
    dealing: VecDeque<usize>,
    /// The tickets of those that have ended.
    pub done: Vec<usize>,
    /// Where to dial more rails, once `is_bulky`.
    pub spare: Option<Route>,
    pub is_bulky: bool,
    /// Why an extra rail has ended the link.
    fate: Option<Failure>,
    /// It is in the transport's list of that name.
    pub active: bool,
    pub holding: bool,
}

impl Link {
    pub fn new(socket: Arc<Socket>, spare: Option<Route>) -> Self {
        let (registry, puts, dealing, done, is_bulky, fate, active, holding) = Default::default();
        let (rails, burst) = (vec![Rail::new(socket)], Burst::new(Instant::now()));
        Self { rails, burst, registry, puts, dealing, done, spare, is_bulky, fate, active, holding }
    }

    /// Whether a turn could do anything without a new event.
    #[inline]
    pub fn has_work(&self) -> bool {
        let can_write =
            |rail: &Rail| !rail.outbound.is_empty() || (!self.dealing.is_empty() && rail.has_room_for_chunk());
        !self.done.is_empty()
            || self.rails.iter().any(|rail| rail.inbound.has_work() || (!rail.outbound.blocked && can_write(rail)))
    }

    pub fn start_put(&mut self, from: Region, at: RemoteKey, ticket: usize) {
        self.dealing.push_back(self.puts.insert(Put { ticket, rest: from, at, unsettled: 0 }));
        self.is_bulky = true;
    }

    /// Gives each rail that has room one chunk and one write. Says whether there was one.
    #[inline]
    pub fn pump(&mut self, buffers: &mut Buffers) -> bool {
        let (is_striped, mut any) = (self.rails.len() > 1, false);
        let most = if is_striped { STRIPE } else { CHUNK };
        for rail in self.rails.iter_mut().filter(|rail| !rail.outbound.blocked) {
            if let Some(&index) = self.dealing.front().filter(|_| rail.has_room_for_chunk()) {
                let put = &mut self.puts[index];
                let (left, len) = (put.rest.bytes().len(), put.rest.bytes().len().min(most));
                rail.outbound.begin_put(buffers, put.rest.part(0..len), put.at);
                rail.unsettled.push_back(index);
                (put.rest, put.at, put.unsettled) = (put.rest.part(len..left), put.at.at(len), put.unsettled + 1);
                self.dealing.pop_front_if(|_| len == left);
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
            first.unsettled.drain(..).for_each(|put| settle(&mut self.puts, &mut self.done, put));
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
        let (first, mut tally) = (&mut self.rails[0], Tally::default());
        let mut target = Target { peer, sink, registry: &self.registry, is_first: true };
        if let Err(end) = first.inbound.turn(&first.socket, buffers, &mut target, &mut tally) {
            return Err(self.fate.take().unwrap_or_else(|| self.last_word(end)));
        }
        self.is_bulky |= tally.puts > 0;
        active |= tally.active | self.pump(buffers) | !self.done.is_empty();
        self.done.drain(..).for_each(|ticket| sink.rdma_done(ticket, true));
        Ok(active)
    }

    #[cold]
    fn last_word(&self, end: End) -> Failure {
        let first = &self.rails[0];
        if first.inbound.has_spoken || first.socket.verdict.get().is_some() {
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
        let (rail, mut tally) = (&mut self.rails[number], Tally::default());
        let mut target = Target { peer, sink, registry: &self.registry, is_first: false };
        let result = rail.inbound.turn(&rail.socket, buffers, &mut target, &mut tally);
        let written = rail.unsettled.len() - usize::from(rail.outbound.has_chunk());
        if tally.landings > written || rail.outbound.staged() > CAPACITY {
            return Err(End::Nonsense(
                "receipts for bytes that it cannot have, or more bytes than it awaits receipts for",
            ));
        }
        rail.unsettled.drain(..tally.landings).for_each(|put| settle(&mut self.puts, &mut self.done, put));
        (0..tally.puts).for_each(|_| rail.outbound.stage(buffers, wire::LANDED, &[], Payload::NONE));
        result.map(|()| tally.active)
    }

    /// If no chunk is lost with it, the other rails go on. Otherwise the link ends, after the frames that have arrived.
    #[cold]
    fn drop_rail(&mut self, number: usize, end: End) {
        let rail = self.rails.remove(number);
        if !rail.unsettled.is_empty() || matches!(end, End::Nonsense(_)) {
            self.fate.get_or_insert_with(|| rail.failure(end));
            self.rails[0].socket.end();
        }
    }
}

fn settle(puts: &mut Slab<Put>, done: &mut Vec<usize>, index: usize) {
    let put = &mut puts[index];
    put.unsettled -= 1;
    if put.unsettled == 0 && put.rest.bytes().is_empty() {
        done.push(puts.remove(index).ticket);
    }
}
