//! The TCP transport.
//!
//! | Module | Its job |
//! |---|---|
//! | `interfaces`, `paths`, `listener` | Where we listen, and where to dial |
//! | `switchboard`, `race`, `greeting`, `liveness` | Making and watching links, on the service thread |
//! | `link`, `inbound`, `outbound`, `wire` | Frames, and PUTs that are striped over a link's rails |
//! | `burst`, `alarm` | Sends that share a system call |
//! | `attention`, `farewell` | Polling, and closing |
//!
//! A message costs one system call to send and one to receive. RDMA PUT is done in software, so that
//! a long message is neither staged by its sender nor buffered by its receiver.

mod alarm;
mod attention;
mod buffers;
mod burst;
pub mod compact;
mod farewell;
mod greeting;
mod inbound;
mod interfaces;
mod link;
mod listener;
mod liveness;
mod outbound;
pub mod params;
mod paths;
mod race;
mod socket;
mod switchboard;
#[cfg(feature = "testing")]
pub mod testing;
mod wire;

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use estafet_btl::post::{self, Front};
use estafet_btl::{
    Address, Armed, Exposed, Failure, Frame, Full, Identity, Limits, Payload, PeerId, Rdma, RemoteKey, Sink, Split,
    Started, Transport,
};
use estafet_mca::Settings;
use rustix::event::epoll;

pub use alarm::Staging;
use alarm::{Alarm, SOON};
use attention::Attention;
use buffers::{Buffers, CAPACITY};
use farewell::Farewells;
pub use interfaces::Interfaces;
use link::{Link, MOST_RAILS, Rail};
use outbound::Then;
pub use switchboard::Switchboard;
use switchboard::{Event, Order};

/// The name of this transport, and of its entry in an address.
pub const NAME: &str = "tcp";
/// Up to this size, copying a payload beside its header costs less than a gathering write.
const COPIED_TO_WRITE: usize = 4 << 10;
/// Up to this size, copying a payload costs less than a write of its own.
const COPIED_TO_HOLD: usize = 16 << 10;
/// The service thread comes by this often in any case.
const LONGEST_ALARM: Duration = Duration::from_millis(500);

/// One endpoint's TCP links.
pub struct TcpBtl {
    /// By peer, and how many there are.
    links: Vec<Option<Box<Link>>>,
    linked: usize,
    /// The links that get a turn in the next poll, and those that have staged frames.
    active: Vec<PeerId>,
    holding: Vec<PeerId>,
    attention: Attention,
    /// Counts flushes.
    epoch: u64,
    alarm: Alarm,
    last_write: Instant,
    buffers: Buffers,
    /// The peers that are dialled or connected.
    peers: HashMap<Identity, PeerId>,
    severed: Vec<(PeerId, Failure)>,
    farewells: Farewells,
    limits: Limits,
    epoll: OwnedFd,
    post: Front<Order, Event>,
}

impl TcpBtl {
    /// Starts to listen, and says where in `own`. The switchboard belongs on the service thread.
    /// The number of `ranks` in the job serves only to tell a user how many descriptors are needed.
    pub fn open(settings: &Settings, own: &mut Address, ranks: usize) -> io::Result<(Self, Switchboard)> {
        let ((front, back), alarm) = (post::open()?, Alarm::new()?);
        let (eager, fragment) = (settings.get(&params::EAGER_LIMIT), settings.get(&params::MAX_SEND_SIZE));
        let transport = Self {
            links: Vec::new(),
            linked: 0,
            active: Vec::new(),
            holding: Vec::new(),
            attention: Attention::new(),
            epoch: 0,
            alarm,
            last_write: Instant::now(),
            buffers: Buffers::default(),
            peers: HashMap::new(),
            severed: Vec::new(),
            farewells: Farewells::default(),
            limits: Limits::new(eager, fragment, usize::MAX),
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            post: front,
        };
        let switchboard = Switchboard::new(settings, own, ranks, back, transport.staging())?;
        Ok((transport, switchboard))
    }

    /// The means to see whether a flush is needed.
    pub fn staging(&self) -> Staging {
        self.alarm.staging.clone()
    }

    /// What an armed transport wakes. Watch it edge-triggered.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    #[inline(always)]
    fn link(&mut self, peer: PeerId) -> Option<&mut Link> {
        self.links.get_mut(peer.index())?.as_deref_mut()
    }

    fn unlink(&mut self, peer: PeerId) -> Option<Box<Link>> {
        let link = self.links.get_mut(peer.index())?.take()?;
        self.linked -= 1;
        Some(link)
    }

    #[cold]
    fn handle(&mut self, event: Event, sink: &mut impl Sink) {
        match event {
            Event::Up(identity, name, socket, spare) => {
                let Some(peer) = sink.connected(identity, &name, self.limits) else { return };
                if let Err(failure) = self.watch(peer, &socket) {
                    return sink.lost(peer, failure);
                }
                self.peers.insert(identity, peer);
                self.links.resize_with(self.links.len().max(peer.index() + 1), || None);
                self.links[peer.index()] = Some(Box::new(Link::new(socket, spare)));
                self.linked += 1;
            }
            Event::Rail(identity, socket) => {
                let Some(&peer) = self.peers.get(&identity) else { return };
                if self.watch(peer, &socket).is_ok()
                    && let Some(link) = self.link(peer).filter(|link| link.rails.len() < MOST_RAILS)
                {
                    link.rails.push(Rail::new(socket));
                    self.enlist(peer);
                }
            }
            Event::Failed(identity, failure) => {
                if let Some(peer) = self.peers.remove(&identity) {
                    sink.lost(peer, failure);
                }
            }
        }
    }

    #[inline(never)]
    fn poll_links(&mut self, sink: &mut impl Sink) -> bool {
        let mut active = false;
        if self.post.has_events() || !self.severed.is_empty() {
            self.post.events().into_iter().for_each(|event| self.handle(event, sink));
            self.severed.drain(..).for_each(|(peer, failure)| sink.lost(peer, failure));
            active = true;
        }
        self.flush();
        self.look_around();
        // Backwards, because a link may leave the list.
        for at in (0..self.active.len()).rev() {
            let peer = self.active[at];
            active |= self.turn(peer, sink);
            let stays = self.link(peer).is_some_and(|link| {
                link.active = link.has_work();
                link.active
            });
            if !stays {
                self.active.swap_remove(at);
            }
        }
        active
    }

    #[inline(always)]
    fn turn(&mut self, peer: PeerId, sink: &mut impl Sink) -> bool {
        let Some(link) = &mut self.links[peer.index()] else { return false };
        match link.turn(peer, sink, &mut self.buffers) {
            Ok(false) => return false,
            Ok(true) => {
                if let Some(route) = link.spare.take_if(|_| link.is_bulky) {
                    self.post.order(Order::Rails(route));
                }
                self.warm(peer);
            }
            Err(failure) => {
                self.unlink(peer);
                sink.lost(peer, failure);
            }
        }
        true
    }

    #[inline(never)]
    fn flush_holding(&mut self) {
        let Self { links, holding, buffers, last_write, .. } = self;
        holding.retain(|peer| {
            let Some(link) = &mut links[peer.index()] else { return false };
            let first = &mut link.rails[0];
            if first.outbound.staged() > 0 && !first.outbound.blocked && !first.outbound.has_chunk() {
                *last_write = Instant::now();
                first.outbound.write(&first.socket, buffers, Then::Push);
                link.burst.written(*last_write, *last_write);
            }
            link.holding = first.outbound.staged() > 0 && !first.outbound.broken;
            link.holding
        });
        if self.holding.is_empty() {
            self.alarm.clear();
        } else {
            // The longer a peer has not read, the less often we look.
            self.alarm.set(self.last_write.elapsed().clamp(SOON, LONGEST_ALARM));
        }
    }
}

#[expect(unsafe_code)]
// SAFETY: regions are touched only in calls, while their registry or their PUT holds them.
unsafe impl Transport for TcpBtl {
    fn connect(&mut self, peer: PeerId, address: &Address) -> Result<(), Failure> {
        self.peers.insert(address.token.identity(), peer);
        self.post.order(Order::Dial(address.clone()));
        Ok(())
    }

    #[inline]
    fn send(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        let link = self.links.get_mut(peer.index()).and_then(Option::as_deref_mut).ok_or(Full)?;
        let (Rail { socket, outbound, .. }, len) = (&mut link.rails[0], payload.remaining());
        // A chunk is written, and settled, in a poll.
        let must_hold = outbound.blocked || outbound.has_chunk();
        if outbound.broken || (must_hold && outbound.staged() >= CAPACITY) {
            return Err(Full);
        }
        let (now, buffers) = (Instant::now(), &mut self.buffers);
        let then = if link.burst.may_hold(self.epoch, now) { Then::More } else { Then::Push };
        let fits = outbound.staged() + len <= CAPACITY;
        match (payload, then) {
            (payload, _) if must_hold => outbound.stage(buffers, kind, header, payload),
            (payload, Then::More) if len <= COPIED_TO_HOLD && fits => outbound.stage(buffers, kind, header, payload),
            (payload, _) => {
                let then = match payload {
                    Payload::Bytes(bytes) if len > COPIED_TO_WRITE => {
                        outbound.write_record(socket, buffers, (kind, header), bytes, then);
                        then
                    }
                    short => {
                        outbound.stage(buffers, kind, header, short);
                        outbound.write(socket, buffers, Then::Push);
                        Then::Push
                    }
                };
                self.last_write = Instant::now();
                match then {
                    Then::More => link.burst.continued(self.last_write),
                    Then::Push => link.burst.written(now, self.last_write),
                }
            }
        }
        if outbound.staged() > 0 && !std::mem::replace(&mut link.holding, true) {
            self.holding.push(peer);
            self.alarm.set(SOON);
        }
        Ok(())
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.epoch += 1;
        if !self.holding.is_empty() {
            self.flush_holding();
        }
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        (self.linked + self.severed.len() > 0 || self.post.has_events()) && self.poll_links(sink)
    }

    #[inline]
    fn take_next<T>(&mut self, peer: PeerId, _: u32, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        self.link(peer)?.rails[0].inbound.take_whole(take)
    }

    fn split(&mut self, _: PeerId, len: usize) -> Split {
        Split::new(0, len > self.limits.fragment)
    }

    fn register(&mut self, peer: PeerId, memory: Exposed) -> Option<RemoteKey> {
        // A GET would be a PUT with one more round trip.
        matches!(memory, Exposed::Writable(_)).then_some(())?;
        Some(self.link(peer)?.registry.register(memory))
    }

    fn deregister(&mut self, peer: PeerId, key: RemoteKey) {
        if let Some(link) = self.link(peer) {
            link.registry.deregister(key);
        }
    }

    fn rdma(&mut self, peer: PeerId, operation: Rdma, ticket: usize) -> Started {
        let (Some(Some(link)), Rdma::Put(from, at)) = (self.links.get_mut(peer.index()), operation) else {
            return Started::Refused;
        };
        link.start_put(from, at, ticket);
        link.pump(&mut self.buffers);
        let done = link.done.pop_if(|done| *done == ticket).is_some();
        self.enlist(peer);
        if done { Started::Done } else { Started::Pending }
    }

    #[cold]
    fn describe(&mut self, peer: PeerId) -> String {
        self.link(peer).map(|link| format!("at {}", link.rails[0].socket.peer.ip())).unwrap_or_default()
    }

    fn sever(&mut self, peer: PeerId, failure: Failure) {
        if self.unlink(peer).is_some() {
            self.severed.push((peer, failure));
        }
    }

    fn arm(&mut self) -> Armed {
        self.flush();
        self.cool();
        if self.linked > 0 {
            self.ask_epoll();
        }
        if !self.active.is_empty() || !self.severed.is_empty() || self.post.has_events() {
            Armed::Busy
        } else if self.farewells.is_over() {
            Armed::Soundly
        } else {
            // An acknowledgement raises no event.
            Armed::Briefly
        }
    }

    fn disarm(&mut self) {}

    fn close(&mut self) -> Option<PeerId> {
        self.post.close();
        for (index, link) in std::mem::take(&mut self.links).into_iter().enumerate() {
            link.into_iter().for_each(|link| self.farewells.begin(PeerId(index as u32), *link, &mut self.buffers));
        }
        (self.linked, self.active, self.holding, self.severed) = Default::default();
        self.alarm.clear();
        self.farewells.advance(&mut self.buffers)
    }
}
