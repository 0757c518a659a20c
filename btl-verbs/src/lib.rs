//! The verbs transport, for InfiniBand and RoCE.
//!
//! | Module | Its job |
//! |---|---|
//! | `choice`, `adapter`, `card` | Which port, how large its queues, and its addresses |
//! | `switchboard`, `courier`, `udcm`, `rdmacm` | Connecting queue pairs, on the service thread |
//! | `sending`, `completing`, `wire` | Frames and RDMA |
//! | `link`, `lifecycle` | One peer's queue pair, and how it ends |
//! | `ibv` | The libraries |
//!
//! Each peer has one reliable queue pair. All share one receive queue and one completion queue, so
//! buffers do not grow with the number of peers. A short frame is one inline work request.

mod adapter;
mod card;
mod choice;
mod completing;
mod courier;
mod ibv;
mod lifecycle;
mod link;
pub mod params;
mod rdmacm;
mod sending;
mod switchboard;
mod udcm;
mod wire;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use estafet_btl::post::{self, Front};
use estafet_btl::{
    Address, Armed, Exposed, Failure, Frame, Full, Identity, KINDS, Payload, PeerId, Pinning, Rdma, RemoteKey, Sink,
    Split, Started, Transport,
};
use estafet_mca::Settings;
use estafet_rcache::{Budget, Lease};
use rustc_hash::FxHashMap;
use slab::Slab;

use adapter::{Adapter, SLOT_OVERHEAD};
use card::Card;
use choice::Choice;
use completing::News;
use ibv::Slots;
use link::{Link, Phase};
use switchboard::Event;
pub use switchboard::Switchboard;
use wire::Head;

/// The name of this transport, and of its entry in an address.
pub const NAME: &str = "verbs";

/// Why an endpoint has no verbs.
#[derive(Debug)]
pub enum Absence {
    /// There is no active port, which is no news to anybody.
    NoDevice(String),
    /// There is one, and the user should hear why it is of no use.
    Unusable(String),
}

/// One endpoint's queue pairs.
pub struct VerbsBtl {
    /// They go first, and with them all that the adapter could still do to the buffers.
    links: Slab<Link>,
    /// Indices of links. That of a peer is good from when it is up until it is lost.
    by_peer: Vec<usize>,
    by_qp: FxHashMap<u32, usize>,
    dialled: HashMap<Identity, PeerId>,
    news: VecDeque<News>,
    inbound: Slots,
    /// Those of `inbound` that are neither posted nor in `news`.
    spent_slots: Vec<u32>,
    outbound: Slots,
    free_slots: Vec<u32>,
    greeting_len: usize,
    /// The requests of all links that are not known to have completed.
    outstanding: usize,
    exposed: Slab<Lease>,
    /// Offers that were too large to register.
    unoffered: u64,
    /// The last event of our port, unless it has recovered.
    port_trouble: Option<String>,
    eager_limit: usize,
    is_armed: bool,
    is_closed: bool,
    post: Front<Address, Event>,
    adapter: Arc<Adapter>,
}

impl VerbsBtl {
    /// Opens the nearest port, and says so in `own`. The switchboard belongs on the service thread.
    pub fn open(settings: &Settings, own: &mut Address) -> Result<(Self, Switchboard), Absence> {
        let choice = choice::choose(settings)?;
        Self::open_port(settings, own, &choice).map_err(|error| {
            let mut why = format!("{}:{} cannot be used: {error}", choice.device.name, choice.number);
            if error.kind() == io::ErrorKind::OutOfMemory {
                let limit = Budget::new(settings).bytes >> 10;
                why += &format!(", and `ulimit -l` and rcache_size_limit let it pin {limit} KiB");
            }
            Absence::Unusable(why)
        })
    }

    fn open_port(settings: &Settings, own: &mut Address, choice: &Choice) -> io::Result<(Self, Switchboard)> {
        let (adapter, (front, back)) = (Arc::new(Adapter::open(settings, choice)?), post::open()?);
        let sizes = adapter.sizes;
        let inbound = Slots::new(&adapter.device, sizes.receives, sizes.slot)?;
        adapter.receives.post(&inbound, &(0..sizes.receives as u32).collect::<Vec<_>>())?;
        let mut outbound = Slots::new(&adapter.device, sizes.sends + 1, sizes.slot)?;
        let greeting = wire::ready(sizes.slot - SLOT_OVERHEAD, &own.name);
        outbound.bytes_mut(sizes.sends as u32, greeting.len()).copy_from_slice(&greeting);
        let card = Card::new(choice, settings.get(&params::GID_INDEX).map(|index| index as u8));
        let switchboard = Switchboard::new(settings, own, &adapter, card, back)?;
        let transport = Self {
            links: Slab::new(),
            by_peer: Vec::new(),
            by_qp: FxHashMap::default(),
            dialled: HashMap::new(),
            news: VecDeque::new(),
            inbound,
            spent_slots: Vec::new(),
            outbound,
            free_slots: (0..sizes.sends as u32).collect(),
            greeting_len: greeting.len(),
            outstanding: 0,
            exposed: Slab::new(),
            unoffered: 0,
            port_trouble: None,
            eager_limit: settings.get(&params::EAGER_LIMIT),
            is_armed: false,
            is_closed: false,
            post: front,
            adapter,
        };
        Ok((transport, switchboard))
    }

    /// What an armed transport wakes. Watch it edge-triggered.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.adapter.queue.as_fd()
    }

    #[inline(never)]
    fn poll_links(&mut self, sink: &mut impl Sink) -> bool {
        if self.news.is_empty() {
            self.harvest();
        }
        let mut active = false;
        // After the harvest: the event of a queue pair comes before any completion that it has.
        if self.post.has_events() {
            self.post.events().into_iter().for_each(|event| active |= self.handle(event, sink));
        }
        active | self.tell(sink)
    }
}

#[expect(unsafe_code)]
// SAFETY: a peer is reported lost only once its queue pair has drained, and completions name their own link.
unsafe impl Transport for VerbsBtl {
    fn connect(&mut self, peer: PeerId, address: &Address) -> Result<(), Failure> {
        self.dialled.insert(address.token.identity(), peer);
        self.post.order(address.clone());
        Ok(())
    }

    #[inline]
    fn send(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        self.send_frame(self.by_peer[peer.index()], &Head::new(kind, header), payload, false)
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        (!self.links.is_empty() || self.post.has_events()) && !self.is_closed && self.poll_links(sink)
    }

    #[inline]
    fn take_next<T>(&mut self, peer: PeerId, spins: u32, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        for _ in 0..spins {
            if !self.news.is_empty() {
                break;
            }
            self.harvest();
        }
        let (link, &News::Received { qp, slot, len }) =
            (&mut self.links[self.by_peer[peer.index()]], self.news.front()?)
        else {
            return None;
        };
        (qp == link.qp.number && matches!(link.phase, Phase::Up)).then_some(())?;
        let taken = take(wire::decode(self.inbound.bytes(slot, len as usize)).filter(|frame| frame.kind < KINDS)?)?;
        link.beats = 0;
        self.news.pop_front();
        self.repost(slot);
        Some(taken)
    }

    fn is_worth_offering(&mut self, _: PeerId, len: usize) -> bool {
        // A registration that is not kept is better made in pieces, beside the transfer.
        len > self.eager_limit && (self.adapter.is_caching || len <= self.adapter.sizes.piece)
    }

    fn split(&mut self, _: PeerId, len: usize) -> Split {
        if len > self.eager_limit { Split::new(len, true) } else { Split::default() }
    }

    fn register(&mut self, _: PeerId, memory: Exposed) -> Option<RemoteKey> {
        self.expose(memory)
    }

    fn deregister(&mut self, _: PeerId, key: RemoteKey) {
        self.withdraw(key);
    }

    fn rdma(&mut self, peer: PeerId, operation: Rdma, ticket: usize) -> Started {
        self.start_rdma(self.by_peer[peer.index()], operation, ticket)
    }

    fn describe(&mut self, _: PeerId) -> String {
        format!("from {}", self.adapter.device.name)
    }

    fn pinning(&self) -> Pinning {
        let cache = self.adapter.cache().statistics();
        let (refusals, bytes) = (cache.refusals + self.unoffered, (cache.bytes + self.adapter.sizes.pinned) as u64);
        Pinning { hits: cache.hits, misses: cache.misses, evictions: cache.evictions, refusals, bytes }
    }

    fn sever(&mut self, peer: PeerId, failure: Failure) {
        self.drain(self.by_peer[peer.index()], failure, false);
    }

    fn arm(&mut self) -> Armed {
        self.is_armed = !self.links.is_empty();
        if self.is_armed {
            self.adapter.queue.arm().unwrap_or_else(|error| self.break_all(&error.to_string()));
        }
        // A completion from before the arming raises no event.
        let is_busy =
            (self.is_armed && self.harvest()) || !self.news.is_empty() || (self.post.has_events() && !self.is_closed);
        if is_busy { Armed::Busy } else { Armed::Soundly }
    }

    fn disarm(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            self.adapter.queue.take_events();
        }
    }

    fn close(&mut self) -> Option<PeerId> {
        self.is_closed = true;
        self.post.close();
        let awaited = self.say_goodbyes();
        if awaited.is_none() {
            self.adapter.cache().evict_all();
        }
        awaited
    }
}
