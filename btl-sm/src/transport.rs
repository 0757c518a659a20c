//! The transport as the contract sees it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use estafet_btl::manager::ConnectionManager;
use estafet_btl::{
    Address, Armed, Exposed, Failure, Frame, Full, Identity, Limits, Payload, PeerId, Rdma, RemoteKey, Sink, Split,
    Started, Transport,
};
use estafet_mca::Settings;
use estafet_progress::ServiceTask;
use estafet_sys::CpuSet;

use crate::cma::Probe;
use crate::inbound::Receivers;
use crate::links::{Links, Rings};
use crate::mailbox::{CONNECT, DISCONNECT, Owner};
use crate::outbound::Senders;
use crate::params;
use crate::ring::{EndState, FRAMES_PER_RING, RingSizes};
use crate::segment::{MappedMailbox, Segment};
use crate::wakeup::{Notifier, Target, WakeupSocket};
use crate::wireup::SocketWireup;

/// One copy by the kernel takes about a millisecond at most, and then we poll again.
const LONGEST_COPY: usize = 8 << 20;

/// CMA needs no key, so this one only marks the buffer of a long send.
const OFFER: u64 = 1;

/// One endpoint's shared-memory links.
pub struct SmBtl {
    senders: Senders,
    receivers: Receivers,
    mailbox: MappedMailbox,
    links: Box<Links>,
    wakeups: WakeupSocket,
    notifier: Notifier,
    _probe: Probe,
}

impl SmBtl {
    /// Makes the segment, and says where in `own`. The task belongs on the service thread.
    pub fn open(settings: &Settings, own: &mut Address) -> io::Result<(Self, Box<dyn ServiceTask>)> {
        let limits =
            Limits::new(settings.get(&params::EAGER_LIMIT), settings.get(&params::MAX_SEND_SIZE), LONGEST_COPY);
        let longest_frame = limits.eager.max(limits.fragment);
        let narrow = settings.get(&params::RING_SIZE).max(FRAMES_PER_RING * longest_frame).next_power_of_two();
        let sizes = RingSizes { narrow, wide: settings.get(&params::WIDE_RING_SIZE).max(narrow).next_power_of_two() };

        let identity = own.token.identity();
        let segment = Arc::new(Segment::create(identity, sizes)?);
        let mailbox = segment.map_mailbox()?;
        let probe = Probe::new()?;
        mailbox.set_owner(identity, Owner { probe: probe.published(), node: CpuSet::current().numa_node() });

        let notifier = Notifier::new(identity)?;
        let wakeups = WakeupSocket::bind(identity, Target::Poller)?;
        let wireup = SocketWireup::new(own, Arc::clone(&segment), notifier.clone())?;
        let (manager, handle) = ConnectionManager::new(wireup, own, &own.name)?;
        let links = Box::new(Links::new(own, segment, notifier.clone(), handle, sizes, limits));
        let senders = Senders::new(settings);
        let transport = Self { senders, receivers: Receivers::new(), mailbox, links, wakeups, notifier, _probe: probe };
        Ok((transport, Box::new(manager)))
    }

    /// What an armed transport wakes. Watch it edge-triggered.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.wakeups.as_fd()
    }

    /// Whether a poll would find nothing.
    #[inline(always)]
    pub fn is_idle(&mut self) -> bool {
        !self.mailbox.has_rung() && self.receivers.is_idle()
    }

    /// Says whether the local ranks outnumber their CPUs.
    pub fn set_oversubscribed(&mut self, is_oversubscribed: bool) {
        self.senders.set_oversubscribed(is_oversubscribed);
        self.receivers.set_oversubscribed(is_oversubscribed);
    }

    /// Ends the sleep of the endpoint `owner` on this host, with or without a link to it.
    pub fn wake_poller(&self, owner: Identity) {
        self.notifier.to(owner).wake(Target::Poller);
    }

    /// Whether there is a ring to `peer`.
    #[inline(always)]
    pub fn sends_to(&self, peer: PeerId) -> bool {
        self.senders.get(peer).is_some()
    }

    /// Whether there is a ring from `peer`.
    #[inline(always)]
    pub fn receives_from(&self, peer: PeerId) -> bool {
        self.receivers.get(peer).is_some()
    }

    /// Has the next poll act on `bits`, and wakes whoever sleeps.
    fn ring_own_doorbell(&self, bits: u64) {
        if bits != 0 && self.mailbox.ring(bits) {
            self.notifier.wake(Target::Poller);
        }
    }

    /// Says whether it was about links.
    #[inline(never)]
    fn answer_doorbell(&mut self, sink: &mut impl Sink) -> bool {
        let bits = self.mailbox.answer();
        self.receivers.signal_groups(bits & !(CONNECT | DISCONNECT));
        let mut rings = Rings { senders: &mut self.senders, receivers: &mut self.receivers };
        if bits & CONNECT != 0 && !self.mailbox.is_closed() {
            self.links.connect_all(&self.mailbox, &mut rings, sink);
        }
        if bits & DISCONNECT != 0 && !self.mailbox.is_closed() {
            self.links.disconnect_ended(&self.mailbox, &mut rings, sink);
        }
        bits & (CONNECT | DISCONNECT) != 0
    }

    fn release_links(&mut self, state: EndState) {
        self.links.close(state, &mut Rings { senders: &mut self.senders, receivers: &mut self.receivers });
    }
}

impl Drop for SmBtl {
    fn drop(&mut self) {
        self.release_links(EndState::Dropped);
    }
}

#[expect(unsafe_code)]
// SAFETY: our copies end within their call, and a peer is reported lost only when it has released the link or died.
unsafe impl Transport for SmBtl {
    fn connect(&mut self, peer: PeerId, address: &Address) -> Result<(), Failure> {
        self.links.request(peer, address);
        self.ring_own_doorbell(CONNECT);
        Ok(())
    }

    #[inline(always)]
    fn send(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        self.senders.send(&mut self.receivers, peer, kind, header, payload)
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let has_links_changed = self.mailbox.has_rung() && self.answer_doorbell(sink);
        self.receivers.poll(sink, &self.mailbox) | has_links_changed
    }

    #[inline(always)]
    fn take_next<T>(&mut self, peer: PeerId, spins: u32, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        self.receivers.take_next(peer, spins, take)
    }

    fn split(&mut self, peer: PeerId, len: usize) -> Split {
        self.senders.split(peer, len, self.mailbox.is_polling())
    }

    fn arrived(&mut self, peer: PeerId, len: usize) {
        self.senders.arrived(peer, len);
    }

    fn register(&mut self, peer: PeerId, memory: Exposed) -> Option<RemoteKey> {
        self.senders.uses_cma.then_some(())?;
        let (start, key) = match memory {
            Exposed::Readable(region) => (region.bytes().as_ptr(), OFFER),
            Exposed::Writable(region) => (region.start().cast_const(), 0),
        };
        self.senders.count_offer(peer, (key == OFFER).into());
        Some(RemoteKey { address: start.expose_provenance() as u64, key })
    }

    fn deregister(&mut self, peer: PeerId, key: RemoteKey) {
        self.senders.count_offer(peer, -isize::from(key.key == OFFER));
    }

    fn rdma(&mut self, peer: PeerId, operation: Rdma, _: usize) -> Started {
        if self.senders.copy_by_cma(peer, operation) { Started::Done } else { Started::Refused }
    }

    fn flush_rdma(&mut self, _: PeerId, _: usize) -> Started {
        Started::Done
    }

    #[inline(always)]
    fn set_waiting(&mut self, waiting: bool) {
        self.mailbox.set_waiting(waiting);
    }

    fn wake(&mut self, peer: PeerId) {
        if let Some(ring) = self.senders.get(peer) {
            ring.wake_unless_waiting();
        }
    }

    fn tick(&mut self) {
        let has_ended = self.links.probe(&Rings { senders: &mut self.senders, receivers: &mut self.receivers });
        self.ring_own_doorbell(self.receivers.find_unsignalled() | if has_ended { DISCONNECT } else { 0 });
    }

    fn describe(&mut self, peer: PeerId) -> String {
        let words = match self.senders.has_cma(peer) {
            true => "with CMA",
            false if self.senders.uses_cma => "without CMA, which the kernel refuses",
            false => "without CMA, by btl_sm_single_copy_mechanism",
        };
        words.into()
    }

    #[cold]
    fn sever(&mut self, peer: PeerId, failure: Failure) {
        self.links.sever(peer, failure, &mut Rings { senders: &mut self.senders, receivers: &mut self.receivers });
        // The peer may have released the link already.
        self.ring_own_doorbell(DISCONNECT);
    }

    fn arm(&mut self) -> Armed {
        self.wakeups.drain();
        self.senders.arm().min(self.receivers.arm(&self.mailbox))
    }

    fn disarm(&mut self) {
        self.mailbox.disarm();
    }

    fn close(&mut self) -> Option<PeerId> {
        self.mailbox.set_closed();
        self.release_links(EndState::Closed);
        None
    }
}
