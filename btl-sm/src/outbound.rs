//! Sending: the ring to each peer, and what happens when it is full.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;
use std::time::{Duration, Instant};

use estafet_btl::{Armed, Full, Payload, PeerId, Rdma, Split};
use estafet_mca::Settings;
use estafet_sys::arch::StreamingCopy;

use crate::cma::Cma;
use crate::copy_method::{LONG_FRAME, Timings};
use crate::inbound::Receivers;
use crate::mailbox::{DISCONNECT, Mailbox};
use crate::params;
use crate::ring::{BUFFER_LEN, Placement, RingMemory, Writer};
use crate::segment::MappedMailbox;
use crate::wakeup::{Notifier, Target};

/// A reader that leaves its ring full for this long is taken to be computing.
const STALL_TIME: Duration = Duration::from_millis(2);
/// A ring that has carried this much in long frames may use all of its data area.
const WIDEN_AFTER: usize = 4 << 20;
/// A shorter message is not worth a system call.
const SHORTEST_CMA: usize = 4096;

/// A send has found the ring full.
struct Stall {
    /// The writer's position then.
    position: u32,
    /// When that was, until the reader's service thread has been woken.
    since: Option<Instant>,
}

/// The ring to one peer, and the means to wake that peer and to reach its memory.
pub struct Outbound {
    writer: Writer<RingMemory>,
    mailbox: MappedMailbox,
    reader: Notifier,
    stall: Option<Stall>,
    long_bytes: usize,
    cma: Cma,
    timings: Timings,
    /// Our long messages to the peer that have not ended.
    offers: usize,
}

impl Outbound {
    pub fn new(memory: RingMemory, mailbox: MappedMailbox, reader: Notifier, cma: Cma) -> Self {
        let timings = Timings::new();
        Self { writer: Writer::new(memory), mailbox, reader, stall: None, long_bytes: 0, cma, timings, offers: 0 }
    }

    pub fn memory(&self) -> &RingMemory {
        self.writer.memory()
    }

    pub fn memory_mut(&mut self) -> &mut RingMemory {
        self.writer.memory_mut()
    }

    /// The peer's.
    pub fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }

    /// Follows every frame.
    #[inline(always)]
    fn notify(&self) {
        // Only the processor may reorder the frame's last store and the load below, and only for a moment.
        // The reader makes up for it: see `inbound`.
        compiler_fence(SeqCst);
        match self.writer.memory().doorbell_bit().load(Relaxed) {
            0 => {}
            bit => self.ring_doorbell(bit),
        }
    }

    #[cold]
    pub fn ring_doorbell(&self, bit: u64) {
        if self.mailbox.ring(bit) {
            self.reader.wake(Target::Poller);
        }
    }

    /// Has the peer see soon that the link has ended, even if its program computes.
    pub fn signal_disconnect(&self) {
        self.ring_doorbell(DISCONNECT);
        self.reader.wake(Target::ServiceThread);
    }

    /// Has the peer's service thread poll, unless a thread of its program does.
    pub fn wake_unless_waiting(&self) {
        if !self.mailbox.is_waiting() {
            self.reader.wake(Target::ServiceThread);
        }
    }

    /// Has the peer's service thread empty the ring if its program has not for a while. Says whether that is done.
    fn wake_stalled_reader(&mut self) -> bool {
        let Some(Stall { since, .. }) = &mut self.stall else { return false };
        if since.take_if(|since| since.elapsed() >= STALL_TIME).is_some() {
            self.reader.wake(Target::ServiceThread);
        }
        since.is_none()
    }
}

/// The rings to all peers.
pub struct Senders {
    /// By peer.
    rings: Vec<Option<Box<Outbound>>>,
    /// Those that have a stall.
    stalled: Vec<PeerId>,
    is_oversubscribed: bool,
    pub uses_cma: bool,
    /// Whether to use streaming stores, if the user has said.
    streams: Option<bool>,
    kernel: StreamingCopy,
    /// How many more rings may widen.
    wide_rings: usize,
}

impl Senders {
    pub fn new(settings: &Settings) -> Self {
        Self {
            rings: Vec::new(),
            stalled: Vec::new(),
            is_oversubscribed: false,
            uses_cma: settings.get(&params::SINGLE_COPY) == "cma",
            streams: settings.get(&params::STREAMING),
            kernel: StreamingCopy::best(),
            wide_rings: settings.get(&params::WIDE_RINGS),
        }
    }

    #[inline(always)]
    pub fn get(&self, peer: PeerId) -> Option<&Outbound> {
        self.rings.get(peer.index())?.as_deref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut Outbound> {
        self.rings.get_mut(peer.index())?.as_deref_mut()
    }

    pub fn insert(&mut self, peer: PeerId, mut ring: Outbound) {
        ring.writer.set_compact(self.is_oversubscribed);
        self.rings.resize_with(self.rings.len().max(peer.index() + 1), || None);
        self.rings[peer.index()] = Some(Box::new(ring));
    }

    pub fn remove(&mut self, peer: PeerId) -> Option<Box<Outbound>> {
        self.stalled.retain(|&other| other != peer);
        let ring = self.rings.get_mut(peer.index())?.take()?;
        self.wide_rings += usize::from(ring.writer.is_wide());
        Some(ring)
    }

    pub fn set_oversubscribed(&mut self, is_oversubscribed: bool) {
        self.is_oversubscribed = is_oversubscribed;
        for ring in self.rings.iter_mut().flatten() {
            ring.writer.set_compact(is_oversubscribed);
        }
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        receivers: &mut Receivers,
        peer: PeerId,
        kind: u8,
        header: &[u8],
        payload: Payload<'_>,
    ) -> Result<(), Full> {
        let sent = if payload.remaining() < LONG_FRAME {
            let ring = self.get_mut(peer).ok_or(Full)?;
            ring.writer.write(kind, header, payload).map(|()| ring.notify())
        } else {
            self.send_long(receivers, peer, kind, header, payload)
        };
        sent.inspect_err(|_| self.note_stall(peer))
    }

    #[inline(never)]
    fn send_long(
        &mut self,
        receivers: &mut Receivers,
        peer: PeerId,
        kind: u8,
        header: &[u8],
        payload: Payload<'_>,
    ) -> Result<(), Full> {
        let ring = self.rings.get_mut(peer.index()).and_then(Option::as_deref_mut).ok_or(Full)?;
        let len = payload.remaining();
        let may_exchange = len <= BUFFER_LEN && !self.is_oversubscribed && self.streams != Some(true);
        let owned =
            receivers.get_mut(peer).filter(|_| may_exchange && ring.memory().is_paired()).map(|it| it.owned_buffers());
        let buffer =
            owned.as_ref().and_then(|owned| owned.last().map(|it| it.reversed()).or(ring.writer.fresh_buffer()));
        let stores = ring.timings.stores_for(&payload);
        let write = |placement| ring.writer.write_long(kind, header, payload, placement);
        let in_ring = |streams| if streams { Placement::Streamed(self.kernel) } else { Placement::Cached };
        match (buffer, self.streams) {
            (Some(buffer), _) => write(Placement::Exchange(buffer)).map(|()| _ = owned.and_then(Vec::pop))?,
            (None, Some(streams)) => write(in_ring(streams))?,
            (None, None) => stores.choose_and_time(len, |streams| write(in_ring(streams)))?,
        }
        ring.notify();
        ring.long_bytes = ring.long_bytes.saturating_add(len);
        if ring.long_bytes >= WIDEN_AFTER && self.wide_rings > 0 && !self.is_oversubscribed && ring.writer.widen() {
            self.wide_rings -= 1;
        }
        Ok(())
    }

    #[cold]
    fn note_stall(&mut self, peer: PeerId) {
        let Some(Some(ring)) = self.rings.get_mut(peer.index()) else { return };
        let position = ring.writer.position();
        if ring.stall.is_none() {
            self.stalled.push(peer);
        }
        if ring.stall.as_ref().is_some_and(|stall| stall.position == position) {
            ring.wake_stalled_reader();
        } else {
            ring.stall = Some(Stall { position, since: Some(Instant::now()) });
        }
    }

    /// Arranges to be woken when a ring that was full has room.
    pub fn arm(&mut self) -> Armed {
        let mut armed = Armed::Soundly;
        self.stalled.retain(|&peer| {
            let ring = self.rings[peer.index()].as_mut().expect("a stalled ring exists");
            // If something has been sent since, the next poll shows whether anything still waits.
            let is_unchanged = ring.stall.as_ref().is_some_and(|stall| stall.position == ring.writer.position());
            if !(is_unchanged && ring.writer.await_room()) {
                ring.stall = None;
                armed = Armed::Busy;
            } else if !ring.wake_stalled_reader() {
                armed = armed.min(Armed::Briefly);
            }
            ring.stall.is_some()
        });
        armed
    }

    /// Whether the kernel lets us copy to and from the memory of `peer`.
    pub fn has_cma(&mut self, peer: PeerId) -> bool {
        self.uses_cma && self.get_mut(peer).is_some_and(|ring| ring.cma.works())
    }

    /// Says whether all the bytes have moved.
    pub fn copy_by_cma(&mut self, peer: PeerId, operation: Rdma) -> bool {
        self.uses_cma && self.get_mut(peer).is_some_and(|ring| ring.cma.perform(operation))
    }

    /// Counts a long message to `peer` as begun, or as ended.
    pub fn count_offer(&mut self, peer: PeerId, change: isize) {
        if let Some(ring) = self.get_mut(peer) {
            ring.offers = ring.offers.saturating_add_signed(change);
        }
    }

    /// How a matched message of `len` bytes is to come from `peer`. This end `is_waiting` for it, or may leave.
    pub fn split(&mut self, peer: PeerId, len: usize, is_waiting: bool) -> Split {
        if len < SHORTEST_CMA || !self.has_cma(peer) {
            return Split::default();
        }
        let is_oversubscribed = self.is_oversubscribed;
        match self.get_mut(peer).filter(|_| !is_oversubscribed) {
            None => Split::new(len, false),
            // A sender that computes or sleeps would hold up the ring. Often it is just about to wait.
            Some(ring) if !ring.mailbox.is_polling() => Split::provisional_get(len),
            // With traffic both ways the exchange buffers win, and our clock would count the wrong copies.
            Some(ring) if ring.offers > 0 || !is_waiting => Split::default(),
            Some(ring) => ring.timings.begin_message(len),
        }
    }

    /// All of a message whose split is timed is here.
    pub fn arrived(&mut self, peer: PeerId, len: usize) {
        if let Some(ring) = self.get_mut(peer) {
            ring.timings.end_message(len);
        }
    }
}
