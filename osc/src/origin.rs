//! The origin's end: sending requests, and keeping what they use until they have ended.
#![expect(unsafe_code)]

use std::collections::VecDeque;

use estafet_btl::{PeerId, Transport};
use estafet_datatype::{Buffer, BufferMut, Region, RegionMut};
use estafet_pml::{Completion, RequestId, SendBuffer};
use rustc_hash::FxHashMap;

use crate::epochs::LockKind;
use crate::operation::{Fault, Operation, Place, Update};
use crate::wire::{
    DATA, Header, LONGEST_INLINE, Messages, REPLY, REQUEST, Request, Sending, Signal, WirePlace, room_in,
};

/// A target receives an accumulate whole before it applies it, so a long one goes in pieces of this length.
const PIECE_LEN: usize = 128 << 10;
/// Beyond these, a window's caller waits before it starts more.
const MOST_PENDING: usize = 1024;
const MOST_PENDING_BYTES: usize = 16 << 20;

/// A target, as an origin names it.
#[derive(Clone, Copy)]
pub struct Remote {
    /// Its rank in the window.
    pub rank: u32,
    /// Its endpoint.
    pub peer: PeerId,
    /// Its own number for the window.
    pub window: u32,
}

struct Pending {
    /// It counts the window's requests.
    serial: u64,
    id: RequestId,
    /// What the request uses, if that is no buffer of the caller's.
    bytes: Vec<u8>,
    /// Where those go once they have come, and from which offset.
    result: Option<(BufferMut, usize)>,
}

struct Target {
    remote: Remote,
    pending: VecDeque<Pending>,
    /// No reply has been asked for since a request that writes.
    needs_flush: bool,
    fault: Option<Fault>,
}

/// One window's requests to its targets.
pub struct Origin {
    rank: u32,
    size: usize,
    targets: FxHashMap<u32, Target>,
    /// The serial of the latest request.
    last: u64,
    pending: usize,
    pending_bytes: usize,
    /// Room for a request, kept while its sends end at once.
    spare: Vec<u8>,
}

impl Origin {
    /// For `rank` of a window of that `size`.
    pub fn new(rank: u32, size: usize) -> Self {
        Self { rank, size, targets: FxHashMap::default(), last: 0, pending: 0, pending_bytes: 0, spare: Vec::new() }
    }

    /// The number of its latest request.
    pub fn last(&self) -> u64 {
        self.last
    }

    /// Whether the caller should let its requests end before it starts more.
    pub fn is_full(&self) -> bool {
        self.pending > MOST_PENDING || self.pending_bytes > MOST_PENDING_BYTES
    }

    fn target(&mut self, remote: Remote) -> &mut Target {
        let new = || Target { remote, pending: VecDeque::new(), needs_flush: false, fault: None };
        self.targets.entry(remote.rank).or_insert_with(new)
    }

    fn keep(&mut self, remote: Remote, sending: Option<Sending>, result: Option<(BufferMut, usize)>) {
        let Some(Sending { id, bytes }) = sending else { return };
        self.last += 1;
        self.pending += 1;
        self.pending_bytes += bytes.capacity();
        let pending = Pending { serial: self.last, id, bytes, result };
        self.target(remote).pending.push_back(pending);
    }

    /// Sends `request`, with the bytes that `append` adds to it.
    fn request(
        &mut self,
        messages: &mut Messages<'_, impl Transport, impl Completion>,
        remote: Remote,
        request: Request<&WirePlace>,
        append: impl FnOnce(&mut Vec<u8>),
    ) {
        // A target serves an origin's requests in order, so any reply says that the earlier ones are done.
        if !matches!(request, Request::Lock(..)) {
            self.target(remote).needs_flush = !request.has_reply();
        }
        self.spare.clear();
        let header = Header { window: remote.window, origin: self.rank, request };
        let mut bytes =
            postcard::to_extend(&header, std::mem::take(&mut self.spare)).expect("a vector takes any header");
        append(&mut bytes);
        let sending = messages.send_own(remote.peer, REQUEST, &mut bytes, None);
        self.spare = bytes;
        self.keep(remote, sending, None);
    }

    /// The same with its data, which are the bytes of `from` after the first `skip`.
    fn request_with_data(
        &mut self,
        messages: &mut Messages<'_, impl Transport, impl Completion>,
        remote: Remote,
        request: Request<&WirePlace>,
        from: &Buffer,
        skip: usize,
    ) {
        let len = request.data_len();
        let pack = |bytes: &mut Vec<u8>| {
            let start = bytes.len();
            // SAFETY: the region is used only here.
            from.pack(skip, unsafe { room_in(bytes, start + len) }.part(start..start + len));
        };
        if len <= LONGEST_INLINE {
            return self.request(messages, remote, request, |bytes| {
                if len > 0 {
                    pack(bytes)
                }
            });
        }
        self.request(messages, remote, request, |_| {});
        let sending = match from {
            Buffer::Contiguous(region) => {
                messages.send(remote.peer, DATA, SendBuffer::Contiguous(region.part(skip..skip + len)), None)
            }
            Buffer::Strided(_) if len == from.len() => messages.send(remote.peer, DATA, from.clone().into(), None),
            Buffer::Strided(_) => {
                let mut bytes = Vec::new();
                pack(&mut bytes);
                messages.send_own(remote.peer, DATA, &mut bytes, None)
            }
        };
        self.keep(remote, sending, None);
    }

    /// Starts the receive of the next reply, of `len` bytes, which go to `into` after its first `skip`.
    fn expect_reply(
        &mut self,
        messages: &mut Messages<'_, impl Transport, impl Completion>,
        remote: Remote,
        into: &BufferMut,
        skip: usize,
        len: usize,
    ) {
        let mut bytes = Vec::new();
        let (buffer, result) = match into {
            BufferMut::Contiguous(region) => (BufferMut::Contiguous(region.part(skip..skip + len)), None),
            BufferMut::Strided(_) if skip == 0 => (into.clone(), None),
            BufferMut::Strided(_) => {
                // SAFETY: the vector is kept until the receive has ended.
                (BufferMut::Contiguous(unsafe { room_in(&mut bytes, len) }), Some((into.clone(), skip)))
            }
        };
        let id = messages.receive(remote.peer, REPLY, buffer.into());
        self.keep(remote, Some(Sending { id, bytes }), result);
    }

    /// Starts `operation` on `len` bytes of `place`. Its buffers are in use until it [has completed](Self::has_completed).
    pub fn start(
        &mut self,
        messages: &mut Messages<'_, impl Transport, impl Completion>,
        remote: Remote,
        place: &Place,
        len: usize,
        operation: &Operation,
    ) {
        let place = &WirePlace::new(place);
        match operation {
            Operation::Put(from) => self.request_with_data(messages, remote, Request::Put(place, len), from, 0),
            Operation::Get(into) => {
                self.request(messages, remote, Request::Get(place), |_| {});
                self.expect_reply(messages, remote, into, 0, len);
            }
            &Operation::Accumulate { update, element_len, ref from, ref result } => {
                // Each piece repeats the layout, so it is no shorter than that.
                let step = PIECE_LEN.max(place.layout_len()).next_multiple_of(element_len);
                let from = if matches!(update, Update::Keep) { &Buffer::Contiguous(Region::EMPTY) } else { from };
                for skip in (0..len).step_by(step) {
                    let len = step.min(len - skip);
                    let request =
                        Request::Accumulate { place, skip, len, update, element_len, fetches: result.is_some() };
                    self.request_with_data(messages, remote, request, from, skip);
                    if let Some(result) = result {
                        self.expect_reply(messages, remote, result, skip, len);
                    }
                }
            }
            Operation::CompareAndSwap { new, expected, result } => {
                let append =
                    |bytes: &mut Vec<u8>| [new, expected].iter().for_each(|it| bytes.extend_from_slice(it.bytes()));
                self.request(messages, remote, Request::CompareAndSwap(place), append);
                self.expect_reply(messages, remote, &BufferMut::Contiguous(*result), 0, len);
            }
        }
        self.reap(messages, remote.rank);
    }

    fn ask(
        &mut self,
        messages: &mut Messages<'_, impl Transport, impl Completion>,
        remote: Remote,
        request: Request<&WirePlace>,
    ) {
        self.request(messages, remote, request, |_| {});
        self.expect_reply(messages, remote, &BufferMut::Contiguous(RegionMut::EMPTY), 0, 0);
    }

    /// Once the requests so far have completed, they are done at `rank` too, or with `None` at every target.
    pub fn flush(&mut self, messages: &mut Messages<'_, impl Transport, impl Completion>, rank: Option<u32>) {
        let unflushed = |target: &Target| target.needs_flush.then_some(target.remote);
        let remotes = match rank {
            Some(rank) => Vec::from_iter(self.targets.get(&rank).and_then(unflushed)),
            None => self.targets.values().filter_map(unflushed).collect(),
        };
        for remote in remotes {
            self.ask(messages, remote, Request::Flush);
        }
    }

    /// Asks for a target's lock, for this rank's window of that `number`. The result ends with the grant.
    pub fn lock(
        &mut self,
        messages: &mut Messages<'_, impl Transport, impl Completion>,
        remote: Remote,
        kind: LockKind,
        number: u32,
    ) -> RequestId {
        self.request(messages, remote, Request::Lock(kind, number), |_| {});
        messages.expect(remote.peer, Signal::Grant, number)
    }

    /// Gives it back, which is a flush too.
    pub fn unlock(&mut self, messages: &mut Messages<'_, impl Transport, impl Completion>, remote: Remote) {
        self.ask(messages, remote, Request::Unlock);
    }

    /// Sends a `signal` to the window there.
    pub fn signal(
        &mut self,
        messages: &mut Messages<'_, impl Transport, impl Completion>,
        remote: Remote,
        signal: Signal,
    ) {
        let sending =
            messages.send(remote.peer, signal.tag(remote.window), SendBuffer::Contiguous(Region::EMPTY), None);
        self.keep(remote, sending, None);
    }

    /// Lets go of the oldest requests to `rank` that have ended. Returns the number of the oldest that has not.
    fn reap(&mut self, messages: &mut Messages<'_, impl Transport, impl Completion>, rank: u32) -> Option<u64> {
        let target = self.targets.get_mut(&rank)?;
        loop {
            let oldest = target.pending.front()?;
            let Some(status) = messages.pml.take(oldest.id) else { return Some(oldest.serial) };
            let Pending { bytes, result, .. } = target.pending.pop_front()?;
            let fault = Fault::of(&status, rank, self.size);
            target.fault = target.fault.or(fault);
            if let (Some((into, skip)), None) = (result, fault) {
                // SAFETY: the region is used only here.
                into.unpack(skip, unsafe { Region::new(bytes.as_ptr(), bytes.len()) });
            }
            self.pending -= 1;
            self.pending_bytes -= bytes.capacity();
        }
    }

    /// Whether the requests to `rank`, or to all, have ended up to the one numbered `last`.
    pub fn has_completed(
        &mut self,
        messages: &mut Messages<'_, impl Transport, impl Completion>,
        rank: Option<u32>,
        last: u64,
    ) -> bool {
        if let Some(rank) = rank {
            return self.reap(messages, rank).is_none_or(|oldest| oldest > last);
        }
        let is_busy = |target: &&Target| target.pending.front().is_some_and(|oldest| oldest.serial <= last);
        while self.pending > 0
            && let Some(rank) = self.targets.values().find(is_busy).map(|target| target.remote.rank)
        {
            if !self.has_completed(messages, Some(rank), last) {
                return false;
            }
        }
        true
    }

    /// The first fault of the requests to `rank`, or to any, since the last such call.
    pub fn take_fault(&mut self, rank: Option<u32>) -> Option<Fault> {
        match rank {
            Some(rank) => self.targets.get_mut(&rank)?.fault.take(),
            None => self.targets.values_mut().fold(None, |first, target| first.or(target.fault.take())),
        }
    }

    pub(crate) fn awaited_peers(&self) -> impl Iterator<Item = PeerId> {
        self.targets.values().filter(|target| !target.pending.is_empty()).map(|target| target.remote.peer)
    }
}
