//! The shared-memory transport.
//!
//! Two ranks meet over an abstract Unix socket, and each hands the other a [`ring`] to read. Frames
//! travel through the rings, and RDMA is cross-memory attach; `copying` chooses by timings. The [`Switchboard`] makes
//! links on the service thread; [`SmBtl`] uses them, and makes no system call for a frame to a peer that is awake.

mod attention;
mod cma;
mod contest;
mod copying;
mod link;
mod mailbox;
pub mod params;
pub mod ring;
mod segment;
mod socket;
mod streaming;
mod switchboard;

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use estafet_btl::{
    Address, Armed, Exposed, Failure, Frame, Full, Identity, Limits, Payload, PeerId, Rdma, RemoteKey, Sink, Split,
    Started, Token, Transport,
};
use estafet_mca::Settings;
use estafet_progress::Waker;
use estafet_sys::{CpuSet, Topology};

use attention::{Heat, MOST_HOT, POLLS_PER_SWEEP};
use link::Link;
use ring::FRAMES_PER_RING;
pub use segment::{RingMemory, RingSizes};
pub use streaming::Kernel;
pub use switchboard::Switchboard;
use switchboard::{Event, Shared};

/// The name of this transport, and of its entry in an address.
pub const NAME: &str = "sm";
/// One copy by the kernel takes about a millisecond at most, and then we poll again.
const LONGEST_COPY: usize = 8 << 20;

/// Tells peers whether to count on this endpoint for half of a copy. A wrong word costs only time.
pub struct Presence(Arc<Shared>);

impl Presence {
    /// Says that a wait begins, or has ended.
    #[inline(always)]
    pub fn set_waiting(&self, waiting: bool) {
        self.0.mailbox.set_waiting(waiting);
    }
}

/// One endpoint's shared-memory links.
pub struct SmBtl {
    /// By peer.
    links: Vec<Option<Box<Link>>>,
    /// The links whose rings are not cold, and those that have a stall.
    active: Vec<PeerId>,
    stalled: Vec<PeerId>,
    most_hot: usize,
    polls: u32,
    /// When a ring last began to cool.
    cooling_since: Instant,
    /// Links that we have given up. They are lost once the peer has let go of them too.
    severed: HashMap<PeerId, (Box<Link>, Failure)>,
    /// The peers that are dialled or connected.
    peers: HashMap<Identity, PeerId>,
    limits: Limits,
    single_copy: bool,
    /// What the user has forced.
    streams: Option<bool>,
    kernel: Kernel,
    /// How many more rings may grow.
    wide_rings: usize,
    shared: Arc<Shared>,
    dials: mpsc::Sender<(Token, String)>,
    events: mpsc::Receiver<Event>,
    _probe: cma::Probe,
}

impl SmBtl {
    /// Starts to listen, and says so in `own`. The switchboard belongs on the service thread.
    pub fn open(settings: &Settings, own: &mut Address) -> io::Result<(Self, Switchboard)> {
        let (eager, fragment) = (settings.get(&params::EAGER_LIMIT), settings.get(&params::MAX_SEND_SIZE));
        let narrow = settings.get(&params::RING_SIZE).max(FRAMES_PER_RING * eager.max(fragment)).next_power_of_two();
        let sizes = RingSizes { narrow, wide: settings.get(&params::WIDE_RING_SIZE).max(narrow).next_power_of_two() };
        let (mailbox, descriptor) = segment::MailboxMemory::create()?;
        let probe = cma::Probe::publish(&mailbox)?;
        // A rank that may run anywhere has no place, and need not pay for hwloc.
        let cpus: Vec<_> = CpuSet::current().iter().collect();
        let topology = (cpus.len() < CpuSet::online().count()).then(|| Topology::load(None)).flatten();
        mailbox.set_cache(topology.as_ref().and_then(|topology| topology.cache_of(&cpus)));
        let node = topology.and_then(|topology| topology.node_of(&cpus));
        let shared = Arc::new(Shared { mailbox, node, waker: Waker::new()?, bell: Waker::new()? });
        let ((dials, dialled), (told, events)) = (mpsc::channel(), mpsc::channel());
        let switchboard = Switchboard::new(own, sizes, (Arc::clone(&shared), descriptor), dialled, told)?;
        own.add_entry(NAME, Vec::new());
        let transport = Self {
            links: Vec::new(),
            active: Vec::new(),
            stalled: Vec::new(),
            most_hot: MOST_HOT,
            polls: 0,
            cooling_since: Instant::now(),
            severed: HashMap::new(),
            peers: HashMap::new(),
            limits: Limits::new(eager, fragment, LONGEST_COPY),
            single_copy: settings.get(&params::SINGLE_COPY) == "cma",
            streams: settings.get(&params::STREAMING),
            kernel: Kernel::best(),
            wide_rings: settings.get(&params::WIDE_RINGS),
            shared,
            dials,
            events,
            _probe: probe,
        };
        Ok((transport, switchboard))
    }

    /// The means to tell peers when this endpoint is in a wait.
    pub fn presence(&self) -> Presence {
        Presence(Arc::clone(&self.shared))
    }

    /// What an armed transport wakes. Watch it edge-triggered.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.shared.waker.as_fd()
    }

    /// Whether the link to `peer` is here, and up.
    #[inline(always)]
    pub fn serves(&self, peer: PeerId) -> bool {
        self.links.get(peer.index()).is_some_and(Option::is_some)
    }

    #[inline(always)]
    fn link(&mut self, peer: PeerId) -> Option<&mut Link> {
        self.links.get_mut(peer.index())?.as_deref_mut()
    }

    fn unlink(&mut self, peer: PeerId) -> Option<Box<Link>> {
        self.active.retain(|&other| other != peer);
        self.stalled.retain(|&other| other != peer);
        self.links.get_mut(peer.index())?.take().inspect(|link| self.wide_rings += usize::from(link.writer.is_wide()))
    }

    /// Says whether the switchboard had rung.
    #[inline(never)]
    fn answer_doorbell(&mut self, sink: &mut impl Sink) -> bool {
        let bits = self.shared.mailbox.answer();
        self.enlist_groups(bits & !mailbox::SERVICE);
        if bits & mailbox::SERVICE == 0 {
            return false;
        }
        while let Ok(event) = self.events.try_recv() {
            self.handle(event, sink);
        }
        self.severed.extract_if(|_, (link, _)| link.ended).for_each(|(peer, (_, failure))| sink.lost(peer, failure));
        true
    }

    #[cold]
    fn handle(&mut self, event: Event, sink: &mut impl Sink) {
        match event {
            Event::Up(identity, name, mut link) => {
                let Some(peer) = sink.connected(identity, &name, self.limits) else { return };
                link.set_frugal(self.most_hot == 0);
                self.peers.insert(identity, peer);
                self.links.resize_with(self.links.len().max(peer.index() + 1), || None);
                self.links[peer.index()] = Some(link);
                self.active.push(peer);
            }
            Event::Failed(identity, failure) => {
                if let Some(peer) = self.peers.remove(&identity) {
                    sink.lost(peer, failure);
                }
            }
            Event::Ended(identity) => {
                let Some(peer) = self.peers.remove(&identity) else { return };
                if let Some(link) = self.link(peer) {
                    link.ended = true;
                    self.enlist(peer);
                } else if let Some((link, _)) = self.severed.get_mut(&peer) {
                    link.ended = true;
                }
            }
        }
    }

    /// Gives one ring its turn. Says whether it delivered anything.
    #[inline(always)]
    fn drain(&mut self, peer: PeerId, sink: &mut impl Sink) -> bool {
        let Some(link) = self.link(peer) else { return false };
        let before = link.reader.position();
        if link.drain(peer, sink).is_err() {
            self.sever(peer, Failure::protocol("a damaged slot in shared memory"));
            return true;
        }
        let delivered = link.reader.position() != before;
        if delivered && !matches!(link.heat, Heat::Hot { .. }) {
            self.warm(peer);
        }
        delivered
    }

    /// Reports a peer that has ended and has nothing left in its ring.
    #[cold]
    fn bury(&mut self, peer: PeerId, sink: &mut impl Sink) {
        if let Some(link) = self.unlink(peer) {
            sink.lost(peer, link.fate());
        }
    }
}

#[expect(unsafe_code)]
// SAFETY: our copies end within their call, and a peer is reported lost only when it has let go of its socket.
unsafe impl Transport for SmBtl {
    fn connect(&mut self, peer: PeerId, address: &Address) -> Result<(), Failure> {
        self.peers.insert(address.token.identity(), peer);
        if self.dials.send((address.token, address.name.clone())).is_ok() {
            self.shared.bell.wake();
        }
        Ok(())
    }

    #[inline(always)]
    fn send(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        let sent = if payload.remaining() < copying::LONG_FRAME {
            self.link(peer).ok_or(Full)?.send(kind, header, payload)
        } else {
            self.send_long(peer, kind, header, payload)
        };
        sent.inspect_err(|_| self.note_stall(peer))
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut active = self.shared.mailbox.has_rung() && self.answer_doorbell(sink);
        // Backwards, because a ring may leave the list.
        for at in (0..self.active.len()).rev() {
            let peer = self.active[at];
            let Some(link) = self.link(peer) else { continue };
            if !link.reader.is_empty() {
                active |= self.drain(peer, sink);
            } else if link.ended {
                self.bury(peer, sink);
                active = true;
            } else if matches!(link.heat, Heat::Rung) {
                link.heat = Heat::Cold;
                self.active.swap_remove(at);
            }
        }
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(POLLS_PER_SWEEP) {
            self.sweep();
        }
        active
    }

    #[inline(always)]
    fn take_next<T>(&mut self, peer: PeerId, spins: u32, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        let link = self.link(peer)?;
        let taken = link.take_whole(spins, take)?;
        if !matches!(link.heat, Heat::Hot { .. }) {
            self.warm(peer);
        }
        Some(taken)
    }

    fn split(&mut self, peer: PeerId, len: usize) -> Split {
        self.plan(peer, len)
    }

    fn arrived(&mut self, peer: PeerId, len: usize) {
        self.link(peer).into_iter().for_each(|link| link.timings.arrived(len));
    }

    fn register(&mut self, _: PeerId, memory: Exposed) -> Option<RemoteKey> {
        let start = match memory {
            Exposed::Readable(region) => region.bytes().as_ptr(),
            Exposed::Writable(region) => region.start(),
        };
        self.single_copy.then(|| RemoteKey { address: start.expose_provenance() as u64, key: 0 })
    }

    fn deregister(&mut self, _: PeerId, _: RemoteKey) {}

    fn rdma(&mut self, peer: PeerId, operation: Rdma, _: usize) -> Started {
        let done = self.single_copy && self.link(peer).is_some_and(|link| !link.ended && link.cma.perform(operation));
        if done { Started::Done } else { Started::Refused }
    }

    fn describe(&mut self, peer: PeerId) -> String {
        match self.single_copy.then(|| self.link(peer).is_some_and(|link| link.cma.works())) {
            Some(true) => "with CMA",
            Some(false) => "without CMA, which the kernel refuses",
            None => "without CMA, by btl_sm_single_copy_mechanism",
        }
        .into()
    }

    #[cold]
    fn sever(&mut self, peer: PeerId, failure: Failure) {
        let Some(link) = self.unlink(peer) else { return };
        link.hang_up();
        self.severed.insert(peer, (link, failure));
        // Its end may have been told already.
        self.shared.mailbox.ring(mailbox::SERVICE);
    }

    fn arm(&mut self) -> Armed {
        self.arm_writers().min(self.arm_readers())
    }

    fn disarm(&mut self) {
        self.shared.mailbox.rise();
    }

    fn close(&mut self) -> Option<PeerId> {
        self.shared.mailbox.set_closed();
        // Links that the switchboard has made, or still makes, are dropped unseen.
        self.events = mpsc::channel().1;
        (self.links, self.active, self.stalled, self.severed) = Default::default();
        None
    }
}
