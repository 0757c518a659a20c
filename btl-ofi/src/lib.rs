//! The transport over libfabric: the way to EFA, Slingshot and Omni-Path.
//!
//! One reliable datagram endpoint serves all peers. It has no connections, so the handshake, the order of frames,
//! flow control and noticing a death are done here, in packets. Long messages move by RMA.
//!
//! | Module | Its job |
//! |---|---|
//! | `fabric` | The library, behind safe types |
//! | `wire`, `link` | Packets, and each peer's state |
//! | `wireup`, `progress` | The handshake, and all that follows it |

mod fabric;
mod link;
pub mod params;
mod progress;
#[cfg(test)]
mod tests;
mod wire;
mod wireup;

use std::collections::HashMap;
use std::hash::RandomState;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use estafet_btl::connection::{Call, Connections};
use estafet_btl::{
    Address, Armed, Exposed, Failure, Full, Identity, Limits, MAX_HEADER, Payload, PeerId, Pinning, Rdma, RemoteKey,
    Sink, Split, Started, Token, Transport,
};
use estafet_mca::Settings;
use estafet_rcache::{Access, Budget, Cache, Lease, Statistics, Watcher};
use fabric::{Completed, Port, Refused, Registrar};
use link::{Link, WINDOW};
use slab::Slab;
use wire::{Entry, PACKET_HEADER_LEN, PacketHeader, PacketType};

/// Its name in the `btl` parameter and in addresses.
pub const NAME: &str = "ofi";
/// The drivers of the devices that only libfabric serves well.
const DRIVERS: [&str; 3] = ["/sys/bus/pci/drivers/efa", "/sys/bus/pci/drivers/hfi1", "/sys/class/cxi"];
const LONGEST_RDMA: usize = 1 << 20;
/// Of one link, so that a peer which stalls leaves slots for the others.
const MOST_RDMAS: usize = 8;

/// What an operation is known by: its link's cookie, and for RDMA its ticket and what it has pinned.
type Tag = (u64, Option<(usize, Option<Lease>)>);

/// One endpoint's links.
pub struct OfiBtl {
    /// Its registrations end before the port does.
    cache: Cache<Registrar, Watcher>,
    exposed: HashMap<(u64, u64), Vec<Lease>>,
    port: Port<Tag>,
    /// The low bits of a cookie are its link's index.
    links: Slab<Link>,
    cookies: RandomState,
    by_peer: Vec<Option<usize>>,
    /// The route and the peer's cookie of each link that was up and is gone, by our cookie.
    gone: HashMap<u64, (u64, u64)>,
    connections: Connections,
    calls: HashMap<Call, usize>,
    /// The peers that we are connecting to, with their names.
    connecting: HashMap<Identity, (PeerId, Vec<u8>)>,
    /// The links that a poll must look at, perhaps more than once each.
    active: Vec<usize>,
    completed: Vec<Completed<Tag>>,
    ended_rdmas: Vec<(u64, usize, bool)>,
    /// The packet that is being made.
    packet: Vec<u8>,
    limits: Limits,
    timeout: Duration,
    next_tick: Instant,
    next_heartbeat: Instant,
    /// The provider had nothing when it was last asked.
    is_drained: bool,
    is_closing: bool,
}

fn entry_of(address: &Address) -> Option<Entry<'_>> {
    postcard::from_bytes(address.entry(NAME)?).ok()
}

impl OfiBtl {
    /// Whether this host has a device that is worth loading libfabric for, which takes a fifth of a second.
    pub fn has_device() -> bool {
        // A driver's directory has a link for each of its devices.
        let is_device = |entry: std::fs::DirEntry| entry.path().is_symlink() && entry.file_name() != "module";
        DRIVERS.iter().any(|driver| Path::new(driver).read_dir().is_ok_and(|it| it.flatten().any(is_device)))
    }

    /// Opens an endpoint, and says where in `own`.
    pub fn open(settings: &Settings, own: &mut Address) -> io::Result<Self> {
        let eager = settings.get(&params::EAGER_LIMIT);
        let longest = PACKET_HEADER_LEN + MAX_HEADER + eager;
        let port = Port::open(settings, longest)?;
        let Budget { bytes, regions } = Budget::new(settings);
        let budget = Budget { bytes: bytes.saturating_sub(port.pinned()), regions };
        let transport = Self {
            cache: Cache::new(port.registrar.clone(), Watcher::new(settings)?, budget),
            exposed: HashMap::new(),
            links: Slab::new(),
            cookies: RandomState::new(),
            by_peer: Vec::new(),
            gone: HashMap::new(),
            connections: Connections::new(own, Token::random()?),
            calls: HashMap::new(),
            connecting: HashMap::new(),
            active: Vec::new(),
            completed: Vec::new(),
            ended_rdmas: Vec::new(),
            packet: Vec::new(),
            limits: Limits::new(eager, eager, port.longest_rdma.min(LONGEST_RDMA)).staging(),
            timeout: settings.get(&params::TIMEOUT),
            next_tick: Instant::now(),
            next_heartbeat: Instant::now(),
            is_drained: true,
            is_closing: false,
            port,
        };
        let entry = Entry { provider: &transport.port.provider, name: &transport.port.name, longest };
        own.add_entry(NAME, postcard::to_stdvec(&entry).expect("a vector takes any entry"));
        Ok(transport)
    }

    /// What an armed transport wakes. Watch it edge-triggered.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.port.descriptor()
    }

    fn index_of(&self, peer: PeerId) -> Option<usize> {
        *self.by_peer.get(peer.index())?
    }
}

impl Drop for OfiBtl {
    fn drop(&mut self) {
        self.port.drain();
    }
}

#[expect(unsafe_code)]
// SAFETY: a peer is reported lost only once `Link::may_touch_buffers` is false, and its keys are then closed.
unsafe impl Transport for OfiBtl {
    fn connect(&mut self, peer: PeerId, address: &Address) -> Result<(), Failure> {
        let ours = &self.port.provider;
        let longest = PACKET_HEADER_LEN + MAX_HEADER + self.limits.eager;
        let Some(entry) = entry_of(address).filter(|it| it.provider == ours && it.longest == longest) else {
            let theirs = entry_of(address).map_or("damaged", |entry| entry.provider);
            let why = format!("by libfabric, its provider ({theirs}) or its eager limit is not this rank's ({ours})");
            return Err(Failure::unreachable(why, "give every rank the same btl_ofi_ parameters"));
        };
        self.connecting.insert(address.token.identity(), (peer, entry.name.into()));
        self.connections.dial(address.token, &address.name, Instant::now());
        self.next_tick = Instant::now();
        Ok(())
    }

    fn send(&mut self, peer: PeerId, kind: u8, header: &[u8], mut payload: Payload<'_>) -> Result<(), Full> {
        let index = self.index_of(peer).ok_or(Full)?;
        let link = &mut self.links[index];
        if link.end.is_some() || !link.send_queue.is_empty() || link.sent - link.delivered >= WINDOW {
            return Err(Full);
        }
        let head = PacketHeader { kind, header_len: header.len() as u8, ..link.head(PacketType::Frame) };
        self.packet.clear();
        self.packet.extend(head.to_bytes().iter().chain(header));
        let start = self.packet.len();
        self.packet.resize(start + payload.remaining(), 0);
        payload.take(&mut self.packet[start..]);
        if !link.route.is_some_and(|route| self.port.inject(route, &self.packet)) {
            self.send_packet(index);
        }
        Ok(())
    }

    fn staged(&mut self, peer: PeerId) -> Range<u64> {
        let link = self.index_of(peer).map(|index| &self.links[index]);
        link.map_or(0..0, |link| link.sent.saturating_sub(link.send_queue.len() as u64)..link.sent)
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        !self.is_closing && self.poll_provider() | self.run_handshakes(sink) | self.poll_links(sink)
    }

    fn split(&mut self, _: PeerId, len: usize) -> Split {
        Split::new(len, true)
    }

    fn register(&mut self, peer: PeerId, memory: Exposed) -> Option<RemoteKey> {
        let (start, len, access) = match memory {
            Exposed::Readable(region) => (region.bytes().as_ptr(), region.bytes().len(), Access::RemoteRead),
            Exposed::Writable(region) => (region.start().cast_const(), region.capacity(), Access::RemoteWrite),
        };
        let start = start.expose_provenance();
        let index = self.index_of(peer)?;
        let lease = self.cache.acquire(start..start + len, access)?;
        self.links[index].exposed += 1;
        let key = self.cache.registration(&lease).key(start);
        self.exposed.entry((key.address, key.key)).or_default().push(lease);
        Some(key)
    }

    fn deregister(&mut self, peer: PeerId, RemoteKey { address, key }: RemoteKey) {
        let mut leases = self.exposed.remove(&(address, key)).unwrap_or_default();
        if let Some(lease) = leases.pop() {
            self.cache.release(lease);
        }
        self.exposed.extend((!leases.is_empty()).then_some(((address, key), leases)));
        match self.index_of(peer) {
            Some(index) => self.links[index].exposed -= 1,
            // The cache would keep the key of a lost peer valid.
            None => self.cache.evict_all(),
        }
    }

    fn rdma(&mut self, peer: PeerId, operation: Rdma, ticket: usize) -> Started {
        let link = self.index_of(peer).map(|index| &mut self.links[index]);
        let link = link.filter(|link| link.end.is_none() && link.rdmas < MOST_RDMAS);
        let Some((route, link)) = link.and_then(|link| Some((link.route?, link))) else { return Started::Full };
        let (start, len, access) = match operation {
            Rdma::Get(into, _) => (into.start().cast_const(), into.capacity(), Access::LocalWrite),
            Rdma::Put(from, _) => (from.bytes().as_ptr(), from.bytes().len(), Access::LocalRead),
        };
        let start = start.expose_provenance();
        let mut lease = None;
        if self.port.registrar.needs_local() {
            let Some(local) = self.cache.acquire(start..start + len, access) else { return Started::Refused };
            lease = Some(local);
        }
        let descriptor = lease.as_ref().map(|lease| self.cache.registration(lease)).into();
        let Err(((_, tag), refusal)) =
            self.port.rdma(route, operation, descriptor, (link.cookie, Some((ticket, lease))))
        else {
            link.rdmas += 1;
            return Started::Pending;
        };
        if let Some(lease) = tag.and_then(|(_, lease)| lease) {
            self.cache.release(lease);
        }
        // With nothing of its own under way, nothing would wake us to try again.
        if !matches!(refusal, Refused::ForGood(_)) && link.rdmas > 0 { Started::Full } else { Started::Refused }
    }

    fn describe(&mut self, _: PeerId) -> String {
        format!("with the provider {}", self.port.provider)
    }

    fn pinning(&self) -> Pinning {
        let Statistics { hits, misses, evictions, refusals, bytes, .. } = self.cache.statistics();
        Pinning { hits, misses, evictions, refusals, bytes: (bytes + self.port.pinned()) as u64 }
    }

    fn sever(&mut self, peer: PeerId, failure: Failure) {
        let Some(index) = self.index_of(peer) else { return };
        self.send_control(index, PacketType::Reset, &[]);
        self.links[index].fail(failure);
        self.links[index].is_severed = true;
        self.clear_reorder_queue(index);
        self.active.push(index);
    }

    fn arm(&mut self) -> Armed {
        let has_work = |link: &Link| {
            link.peer.is_some() && (link.has_packet() || (link.end.is_some() && !link.may_touch_buffers()))
        };
        if self.is_closing {
            Armed::Briefly
        } else if self.poll_provider() || self.active.iter().filter_map(|&index| self.links.get(index)).any(has_work) {
            Armed::Busy
        } else {
            // What the provider has refused, it may take at any time without an event.
            self.port.arm().min(if self.active.is_empty() { Armed::Soundly } else { Armed::Briefly })
        }
    }

    fn disarm(&mut self) {}

    fn close(&mut self) -> Option<PeerId> {
        let up: Vec<_> = self.by_peer.iter().flatten().copied().collect();
        if !std::mem::replace(&mut self.is_closing, true) {
            for &index in up.iter() {
                if self.links[index].end.is_none() {
                    self.send_control(index, PacketType::Goodbye, &[]);
                }
            }
            self.next_heartbeat = Instant::now() + self.timeout;
        }
        self.poll_provider();
        for &index in up.iter() {
            self.clear_reorder_queue(index);
            self.flush_send_queue(index);
        }
        let is_owed = |link: &&Link| link.end.is_none() && (link.sends > 0 || !link.send_queue.is_empty());
        up.iter().map(|&index| &self.links[index]).find(is_owed).filter(|_| Instant::now() < self.next_heartbeat)?.peer
    }
}
