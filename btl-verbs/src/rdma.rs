//! RDMA, and striping it over two ports.
//!
//! A remote key holds the adapter's key for each port of its owner, with zero for a port that has none. Only reads
//! are striped: a frame on the main link could overtake the bytes that another adapter is still writing to memory.

use std::collections::hash_map::Entry;
use std::ops::Range;

use estafet_btl::{Exposed, PeerId, Rdma, RemoteKey, Started};
use estafet_rcache::Access;

use crate::ibv::{Mr, Operation};
use crate::link::Held;
use crate::remote::Remote;
use crate::state::VerbsBtl;
use crate::wireup::Command;

/// RDMA operations under way on one link: enough to register one while the others move.
const TRANSFERS: usize = 4;
/// The pieces of a message that is striped.
const STRIPE: usize = 256 << 10;
const KEY_BITS: usize = 32;

fn addresses(start: *const u8, len: usize) -> Range<usize> {
    start.expose_provenance()..start.expose_provenance() + len
}

/// The adapter's key to use on a link that leads to this `port` of the peer.
fn key_for(RemoteKey { address, key }: RemoteKey, port: usize) -> Option<RemoteKey> {
    let key = (key >> (KEY_BITS * port)) as u32;
    (key != 0).then_some(RemoteKey { address, key: key.into() })
}

impl VerbsBtl {
    fn can_stripe(&self, remote: &Remote) -> bool {
        remote.has_equal_ports && self.ports.get(1).is_some_and(|second| second.is_preferred)
    }

    /// The most that one operation to `remote` should move.
    pub(crate) fn piece_for(&self, remote: &Remote) -> usize {
        if self.can_stripe(remote) { self.piece.min(STRIPE) } else { self.piece }
    }

    /// Says whether a message of `len` bytes is to be striped, and asks for the rail that this needs. Only the initiator
    /// of the main link does, so that two rails never cross.
    pub(crate) fn prepare_to_stripe(&mut self, peer: PeerId, len: usize) -> bool {
        let is_striped = self.remotes.get(&peer).is_some_and(|it| self.can_stripe(it) && len > self.piece_for(it));
        if is_striped
            && let Some(link) =
                self.links.get(self.main_link(peer)).filter(|link| link.is_up() && link.listener.is_some())
            && let Some(remote) = self.remotes.get_mut(&peer)
            && !std::mem::replace(&mut remote.has_dialled_rail, true)
        {
            self.manager.command(Command::DialRail(remote.address.clone(), [1 - link.port, 1 - link.remote_port]));
        }
        is_striped
    }

    pub(crate) fn start_rdma(&mut self, peer: PeerId, operation: Rdma, ticket: usize) -> Started {
        let Ok(main) = self.sending_link(peer) else { return Started::Full };
        let (range, access, key) = match operation {
            Rdma::Get(into, key) => (addresses(into.start(), into.capacity()), Access::LocalWrite, key),
            Rdma::Put(from, key) => (addresses(from.bytes().as_ptr(), from.bytes().len()), Access::LocalRead, key),
        };
        let is_read = matches!(operation, Rdma::Get(..));
        let rail = self.remotes[&peer].rail.filter(|&rail| is_read && self.links[rail].is_up());
        let with_key = |index: usize| Some((index, key_for(key, self.links[index].remote_port)?));
        // Links that are equally busy take the pieces in turn.
        let is_odd = (key.address / STRIPE as u64) % 2 == 1;
        let ways = if is_odd { [rail, Some(main)] } else { [Some(main), rail] };
        let ways = ways.into_iter().flatten().filter_map(with_key);
        // A link that has been made anew may lead to a port for which the peer has given no key.
        let Some((index, key)) = ways.min_by_key(|&(index, _)| self.links[index].transfers) else {
            return Started::Refused;
        };
        if !self.has_room(index) || self.links[index].transfers >= TRANSFERS {
            return Started::Full;
        }
        let span = |mr: &Mr| mr.span(range.start, range.len());
        let Some((lease, span)) = self.registrations.acquire(self.links[index].port, range.clone(), access, span)
        else {
            return Started::Refused;
        };
        self.touch(main);
        let operation = if is_read { Operation::Read(span, key) } else { Operation::Write(span, key) };
        self.post(index, operation, Some(Held::Rdma { ticket, lease }));
        Started::Pending
    }

    pub(crate) fn expose(&mut self, peer: PeerId, memory: Exposed) -> Option<RemoteKey> {
        let (range, access) = match memory {
            Exposed::Writable(into) => (addresses(into.start(), into.capacity()), Access::RemoteWrite),
            // An offer may wait for long, and must leave room for the pieces of other messages.
            Exposed::Readable(from)
                if from.bytes().len() + TRANSFERS * self.piece > self.registrations.cache().room() =>
            {
                self.unoffered += 1;
                return None;
            }
            Exposed::Readable(from) => (addresses(from.bytes().as_ptr(), from.bytes().len()), Access::RemoteRead),
        };
        let port = self.remotes.get(&peer)?.port;
        let (lease, first) = self.registrations.acquire(port, range.clone(), access, |mr| mr.remote_key)?;
        let mut key = u64::from(first) << (KEY_BITS * port);
        if matches!(memory, Exposed::Readable(_)) && self.prepare_to_stripe(peer, range.len()) {
            key |= u64::from(self.registrations.remote_key(&lease, 1 - port).unwrap_or(0)) << (KEY_BITS * (1 - port));
        }
        match self.exposed.entry(key) {
            Entry::Vacant(entry) => _ = entry.insert((lease, 1)),
            // The same key is the same registration, for which one lease is enough.
            Entry::Occupied(entry) => {
                entry.into_mut().1 += 1;
                self.registrations.cache().release(lease);
            }
        }
        Some(RemoteKey { address: range.start as u64, key })
    }

    pub(crate) fn unexpose(&mut self, key: RemoteKey) {
        let Entry::Occupied(mut entry) = self.exposed.entry(key.key) else { unreachable!("a key ends only once") };
        entry.get_mut().1 -= 1;
        if entry.get().1 == 0 {
            self.registrations.cache().release(entry.remove().0);
        }
    }
}
