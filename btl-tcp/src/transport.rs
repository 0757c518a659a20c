//! The transport as the contract sees it.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use estafet_btl::manager::{ConnectionManager, Handle};
use estafet_btl::{
    Address, Armed, Exposed, Failure, Frame, Full, Identity, Limits, Payload, PeerId, Rdma, RemoteKey, Sink, Split,
    Started, Transport,
};
use estafet_mca::Settings;
use estafet_progress::ServiceTask;

use crate::buffers::{Buffers, CAPACITY};
use crate::closing::Closing;
use crate::link::{Link, Links, Rail};
use crate::outbound::Then;
use crate::params;
use crate::paths::MOST_RAILS;
use crate::polling::PollSet;
use crate::wireup::{Event, TcpWireup};

/// Up to this size, copying a payload beside its header costs less than a gathering write.
const COPIED_TO_WRITE: usize = 4 << 10;
/// Up to this size, copying a payload costs less than a write of its own.
const COPIED_TO_STAGE: usize = 16 << 10;

/// One endpoint's TCP links.
pub struct TcpBtl {
    links: Links,
    poll_set: PollSet,
    /// The links that have staged frames.
    unflushed: Vec<PeerId>,
    /// Counts flushes.
    epoch: u64,
    buffers: Buffers,
    peers: HashMap<Identity, PeerId>,
    closing: Closing,
    limits: Limits,
    manager: Handle<TcpWireup>,
}

impl TcpBtl {
    /// Starts to listen, and says where in `own`. The task belongs on the service thread.
    /// The number of `ranks` in the job serves only to tell a user how many descriptors are needed.
    pub fn open(settings: &Settings, own: &mut Address, ranks: usize) -> io::Result<(Self, Box<dyn ServiceTask>)> {
        Self::with_manager(settings, own, ranks).map(|(transport, manager)| (transport, Box::new(manager) as _))
    }

    pub(crate) fn with_manager(
        settings: &Settings,
        own: &mut Address,
        ranks: usize,
    ) -> io::Result<(Self, ConnectionManager<TcpWireup>)> {
        let poll_set = PollSet::new()?;
        let (manager, handle) = ConnectionManager::new(TcpWireup::new(settings, own, ranks)?, own, &own.name)?;
        let limits = Limits::new(settings.get(&params::EAGER_LIMIT), settings.get(&params::MAX_SEND_SIZE), usize::MAX);
        let transport = Self {
            links: Links::default(),
            poll_set,
            unflushed: Vec::new(),
            epoch: 0,
            buffers: Buffers::default(),
            peers: HashMap::new(),
            closing: Closing::default(),
            limits: limits.staging(),
            manager: handle,
        };
        Ok((transport, manager))
    }

    /// What an armed transport wakes. Watch it edge-triggered.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.poll_set.as_fd()
    }

    /// Says that some transport has had traffic. Unless it was this one, the next polls are spared most system calls.
    #[inline(always)]
    pub fn note_traffic(&mut self) {
        self.poll_set.note_traffic();
    }

    #[cold]
    fn handle_events(&mut self, sink: &mut impl Sink) {
        while let Some(event) = self.manager.next_event(sink) {
            match event {
                Event::Up(identity, name, socket, spare) => {
                    self.manager.finish(identity);
                    let Some(peer) = sink.connected(identity, &name, self.limits) else { continue };
                    match self.poll_set.watch(peer, &socket) {
                        Ok(()) => self.links.insert(peer, Link::new(socket, spare)),
                        Err(failure) => sink.lost(peer, failure),
                    }
                    self.peers.insert(identity, peer);
                }
                Event::Rail(identity, socket) => {
                    if let Some(&peer) = self.peers.get(&identity)
                        && let Some(link) = self.links.get_mut(peer).filter(|link| link.rails.len() < MOST_RAILS)
                        && self.poll_set.watch(peer, &socket).is_ok()
                    {
                        link.rails.push(Rail::new(socket));
                        self.poll_set.activate(&mut self.links, peer);
                    }
                }
            }
        }
        for (peer, failure) in self.links.severed.drain(..) {
            sink.lost(peer, failure);
        }
    }

    /// Whether a poll has nothing to look at.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.links.len() == 0 && !self.has_events()
    }

    #[inline(always)]
    fn has_events(&self) -> bool {
        self.manager.has_events() || !self.links.severed.is_empty()
    }

    #[inline(never)]
    fn poll_links(&mut self, sink: &mut impl Sink) -> bool {
        let mut active = self.has_events();
        if active {
            self.handle_events(sink);
        }
        self.flush();
        self.poll_set.find_active(&mut self.links);
        // Backwards, because a link may leave the list.
        for at in (0..self.poll_set.active.len()).rev() {
            let peer = self.poll_set.active[at];
            active |= self.turn(peer, sink);
            let stays = self.links.get_mut(peer).is_some_and(|link| {
                link.is_active = link.has_work();
                link.is_active
            });
            if !stays {
                self.poll_set.active.swap_remove(at);
            }
        }
        active
    }

    #[inline(always)]
    fn turn(&mut self, peer: PeerId, sink: &mut impl Sink) -> bool {
        let Some(link) = self.links.get_mut(peer) else { return false };
        match link.turn(peer, sink, &mut self.buffers) {
            Ok(false) => return false,
            Ok(true) => {
                if let Some(route) = link.spare.take_if(|_| link.has_carried_put) {
                    self.manager.command(route);
                }
                self.poll_set.set_hot(&mut self.links, peer);
            }
            Err(failure) => {
                self.links.remove(peer);
                sink.lost(peer, failure);
            }
        }
        true
    }

    #[inline(never)]
    fn write_staged(&mut self) {
        self.unflushed.retain(|&peer| {
            let Some(link) = self.links.get_mut(peer) else { return false };
            let first = &mut link.rails[0];
            if first.outbound.staged() > 0 && !first.outbound.blocked && !first.outbound.has_chunk() {
                let now = Instant::now();
                first.outbound.write(&first.socket, &mut self.buffers, Then::Push);
                link.burst.written(now, now);
            }
            link.is_unflushed = first.outbound.staged() > 0 && !first.outbound.broken;
            link.is_unflushed
        });
    }
}

#[expect(unsafe_code)]
// SAFETY: regions are touched only in calls, while their registry or their PUT holds them.
unsafe impl Transport for TcpBtl {
    fn connect(&mut self, peer: PeerId, address: &Address) -> Result<(), Failure> {
        self.manager.connect(peer, address);
        Ok(())
    }

    #[inline]
    fn send(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        let link = self.links.get_mut(peer).ok_or(Full)?;
        let Rail { socket, outbound, .. } = &mut link.rails[0];
        let len = payload.remaining();
        // A chunk is written, and completed, in a poll.
        let must_stage = outbound.blocked || outbound.has_chunk();
        if outbound.broken || (must_stage && outbound.staged() >= CAPACITY) {
            return Err(Full);
        }
        let now = Instant::now();
        let buffers = &mut self.buffers;
        let then = if link.burst.may_stage(self.epoch, now) { Then::More } else { Then::Push };
        let fits = outbound.staged() + len <= CAPACITY;
        match (payload, then) {
            (payload, _) if must_stage => outbound.stage(buffers, kind, header, payload),
            (payload, Then::More) if len <= COPIED_TO_STAGE && fits => outbound.stage(buffers, kind, header, payload),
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
                match then {
                    Then::More => link.burst.continued(Instant::now()),
                    Then::Push => link.burst.written(now, Instant::now()),
                }
            }
        }
        if outbound.staged() > 0 && !std::mem::replace(&mut link.is_unflushed, true) {
            self.unflushed.push(peer);
        }
        Ok(())
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.epoch += 1;
        if !self.unflushed.is_empty() {
            self.write_staged();
        }
    }

    fn staged(&mut self, peer: PeerId) -> Range<u64> {
        // The bytes of a link that has been severed will never leave.
        self.links.get_mut(peer).map_or(0..u64::MAX, |link| link.rails[0].outbound.staged_range())
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        !self.is_idle() && self.poll_links(sink)
    }

    #[inline]
    fn take_next<T>(&mut self, peer: PeerId, _: u32, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        self.links.get_mut(peer)?.rails[0].inbound.take_whole(take)
    }

    fn split(&mut self, _: PeerId, len: usize) -> Split {
        Split::new(0, len > self.limits.fragment)
    }

    fn register(&mut self, peer: PeerId, memory: Exposed) -> Option<RemoteKey> {
        // A GET would be a PUT with one more round trip.
        matches!(memory, Exposed::Writable(_)).then_some(())?;
        Some(self.links.get_mut(peer)?.registry.register(memory))
    }

    fn deregister(&mut self, peer: PeerId, key: RemoteKey) {
        if let Some(link) = self.links.get_mut(peer) {
            link.registry.deregister(key);
        }
    }

    fn rdma(&mut self, peer: PeerId, operation: Rdma, ticket: usize) -> Started {
        let (Some(link), Rdma::Put(from, at)) = (self.links.get_mut(peer), operation) else {
            return Started::Refused;
        };
        link.start_put(from, at, ticket);
        link.write_rails(&mut self.buffers);
        let done = link.done.pop_if(|done| *done == ticket).is_some();
        self.poll_set.activate(&mut self.links, peer);
        if done { Started::Done } else { Started::Pending }
    }

    #[cold]
    fn describe(&mut self, peer: PeerId) -> String {
        self.links.get_mut(peer).map(|link| format!("at {}", link.rails[0].socket.peer.ip())).unwrap_or_default()
    }

    fn sever(&mut self, peer: PeerId, failure: Failure) {
        self.links.sever(peer, failure);
    }

    fn arm(&mut self) -> Armed {
        self.flush();
        self.poll_set.clear_hot(&mut self.links);
        if self.links.len() > 0 {
            self.poll_set.ask_epoll(&mut self.links);
        }
        if !self.poll_set.active.is_empty() || self.has_events() {
            Armed::Busy
        } else if self.closing.is_over() {
            Armed::Soundly
        } else {
            // An acknowledgement raises no event.
            Armed::Briefly
        }
    }

    fn disarm(&mut self) {}

    fn close(&mut self) -> Option<PeerId> {
        self.manager.close();
        for (peer, link) in std::mem::take(&mut self.links).into_links() {
            self.closing.begin(peer, link, &mut self.buffers);
        }
        self.poll_set.active.clear();
        self.unflushed.clear();
        self.closing.advance(&mut self.buffers)
    }
}
