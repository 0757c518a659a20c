//! Posting frames and RDMA.
//!
//! The adapters do the flow control: a sender whose peer has no receive buffer waits for as long as
//! that lasts. That cannot deadlock, since a receiver empties its buffers whatever it is waiting for.
//! A frame without payload is inline, so it needs nothing that a paused peer could hold.

use std::ops::Range;

use estafet_btl::{Exposed, Full, Payload, Rdma, RemoteKey, Started};
use estafet_rcache::Access;

use crate::ibv::Operation;
use crate::link::{Held, Link, Phase};
use crate::state::VerbsBtl;
use crate::wire::Head;

/// RDMA operations under way to one peer: enough to register one while the others move.
const TRANSFERS: usize = 4;

fn addresses(start: *const u8, len: usize) -> Range<usize> {
    start.expose_provenance()..start.expose_provenance() + len
}

impl VerbsBtl {
    /// The link at `index`, if it is up and has room for a request.
    #[inline(always)]
    fn open_link(&mut self, index: usize) -> Result<&mut Link, Full> {
        let is_cq_half_full = self.is_cq_half_full();
        let has_room = |link: &Link| link.has_room() && (!is_cq_half_full || link.is_idle());
        self.links.get_mut(index).filter(|link| matches!(link.phase, Phase::Up) && has_room(link)).ok_or(Full)
    }

    /// Whether a flush of all requests would fill half of the completion queue. Each link then has one
    /// more at a time, signalled, so that paused peers neither overrun the queue nor hold up the others.
    #[inline(always)]
    fn is_cq_half_full(&self) -> bool {
        self.outstanding >= self.adapter.sizes.completions / 2
    }

    /// A request that is refused ends the link.
    #[inline(always)]
    pub(crate) fn post(&mut self, index: usize, operation: Operation<'_>, held: Option<Held>) {
        match self.links[index].post(operation, held) {
            Ok(()) => self.outstanding += 1,
            Err((error, held)) => {
                held.and_then(|held| self.release(held));
                self.break_link(index, &error.to_string());
            }
        }
    }

    /// With `signal`, the link is not settled until the frame has arrived.
    #[inline(always)]
    pub(crate) fn send_frame(
        &mut self,
        index: usize,
        head: &Head,
        mut payload: Payload<'_>,
        signal: bool,
    ) -> Result<(), Full> {
        // A rank that only sends has not seen its completions.
        if self.free_slots.is_empty() || self.links.get(index).is_some_and(|link| !link.has_room()) {
            std::hint::cold_path();
            self.poll_cq();
        }
        let signal = signal || self.is_cq_half_full();
        let free = self.free_slots.len();
        let head = head.bytes();
        let link = self.open_link(index)?;
        let len = head.len() + payload.remaining();
        if let (Payload::Bytes(bytes), true) = (&payload, len <= link.qp.most_inline) {
            let signal = signal || link.is_signal_due();
            self.post(index, Operation::Inline([head, bytes]), signal.then_some(Held::Nothing));
            return Ok(());
        }
        // A peer that is paused keeps at most half of the buffers that the others have left.
        let slot = (link.slots < free).then(|| self.free_slots.pop()).flatten().ok_or(Full)?;
        let (start, rest) = self.outbound.bytes_mut(slot, len).split_at_mut(head.len());
        start.copy_from_slice(head);
        payload.take(rest);
        self.post(index, Operation::Send(self.outbound.span(slot, len)), Some(Held::Slot(slot)));
        Ok(())
    }

    pub(crate) fn start_rdma(&mut self, index: usize, operation: Rdma, ticket: usize) -> Started {
        if !self.open_link(index).is_ok_and(|link| link.transfers < TRANSFERS) {
            return Started::Full;
        }
        let (range, access) = match operation {
            Rdma::Get(into, _) => (addresses(into.start(), into.capacity()), Access::LocalWrite),
            Rdma::Put(from, _) => (addresses(from.bytes().as_ptr(), from.bytes().len()), Access::LocalRead),
        };
        let mut cache = self.adapter.cache();
        let Some(lease) = cache.acquire(range.clone(), access) else { return Started::Refused };
        let span = cache.registration(&lease).span(range.start, range.len());
        drop(cache);
        let operation = match operation {
            Rdma::Get(_, at) => Operation::Read(span, at),
            Rdma::Put(_, at) => Operation::Write(span, at),
        };
        self.post(index, operation, Some(Held::Rdma { ticket, lease }));
        Started::Pending
    }

    /// The key has the adapter's in its low half, and our number for the lease in its high half.
    pub(crate) fn expose(&mut self, memory: Exposed) -> Option<RemoteKey> {
        let mut cache = self.adapter.cache();
        let (range, access) = match memory {
            Exposed::Writable(into) => (addresses(into.start(), into.capacity()), Access::RemoteWrite),
            // An offer may wait for long, and must leave room for the pieces of other messages.
            Exposed::Readable(from) if from.bytes().len() + TRANSFERS * self.adapter.sizes.piece > cache.room() => {
                self.unoffered += 1;
                return None;
            }
            Exposed::Readable(from) => (addresses(from.bytes().as_ptr(), from.bytes().len()), Access::RemoteRead),
        };
        let lease = cache.acquire(range.clone(), access)?;
        let key = u64::from(cache.registration(&lease).remote_key);
        Some(RemoteKey { address: range.start as u64, key: (self.exposed.insert(lease) as u64) << 32 | key })
    }

    pub(crate) fn unexpose(&mut self, key: RemoteKey) {
        self.adapter.cache().release(self.exposed.remove((key.key >> 32) as usize));
    }

    /// Frees what a request held. Returns its ticket, if it has one.
    #[inline]
    pub(crate) fn release(&mut self, held: Held) -> Option<usize> {
        match held {
            Held::Nothing => {}
            Held::Slot(slot) => self.free_slots.push(slot),
            Held::Rdma { ticket, lease } => {
                self.adapter.cache().release(lease);
                return Some(ticket);
            }
        }
        None
    }
}
