//! The table of requests, and how they end.

use estafet_btl::PeerId;

use crate::completions::Completions;
use crate::matching::Slot;
use crate::receive::Receiving;
use crate::send::Sending;
use crate::{Envelope, Label, ReceiveBuffer};

/// Names a request. It carries a generation, so a stale or forged one finds nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(u64);

impl RequestId {
    /// Names no request, ever.
    pub(crate) const NONE: Self = Self(u64::MAX);

    /// For a light receive, which is in the posted queue alone. Its generation is even.
    #[inline(always)]
    pub(crate) fn light(slot: Slot, serial: u64) -> Self {
        Self(serial << 33 | u64::from(slot.0))
    }

    /// Where a light receive of this name would be.
    pub(crate) fn slot(self) -> Slot {
        Slot(self.0 as u32)
    }

    /// For the wire, and for C.
    #[inline(always)]
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The reverse of [`to_bits`](Self::to_bits).
    #[inline(always)]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    #[inline(always)]
    fn index(self) -> usize {
        self.0 as u32 as usize
    }

    /// The next name for the same place in the table. Its generations are odd.
    #[inline(always)]
    fn successor(self) -> Self {
        Self(self.0.wrapping_add(2 << 32))
    }
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// As asked.
    Done,
    /// The message was longer than the buffer, which holds its start.
    Truncated,
    /// It was cancelled before any match.
    Cancelled,
    /// This peer is closing, and will never receive the message.
    Declined(PeerId),
    /// This peer is lost: see [`Pml::failure`](crate::Pml::failure).
    Failed(PeerId),
}

/// The result of a request or a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    /// The message's label, or zeros if there was no message.
    pub label: Label,
    /// The message's whole length, even if it was truncated.
    pub len: usize,
    /// How it ended.
    pub outcome: Outcome,
}

impl Status {
    /// Of a message of `len` bytes, given room for `capacity`.
    #[inline(always)]
    pub(crate) fn of(label: Label, len: usize, capacity: usize) -> Self {
        Self { label, len, outcome: if len > capacity { Outcome::Truncated } else { Outcome::Done } }
    }

    /// Of a request that met no message.
    pub fn empty(outcome: Outcome) -> Self {
        Self { label: Envelope { origin: 0, tag: 0 }.into(), len: 0, outcome }
    }
}

/// What a request is doing. The large states are boxed, to keep the table small.
pub enum Work {
    Free { next: usize },
    Posted { slot: Slot, buffer: ReceiveBuffer },
    Receiving(Box<Receiving>),
    Sending(Box<Sending>),
    Done(Status),
}

impl Work {
    #[inline(always)]
    fn is_packed(&self) -> bool {
        match self {
            Self::Posted { buffer, .. } => buffer.region().is_none(),
            Self::Receiving(receiving) => receiving.buffer.region().is_none(),
            Self::Sending(sending) => sending.buffer.region().is_none(),
            Self::Free { .. } | Self::Done(_) => false,
        }
    }
}

struct Entry<C> {
    id: RequestId,
    work: Work,
    completion: Option<C>,
}

pub struct Requests<C> {
    entries: Vec<Entry<C>>,
    /// The head of the free list, which ends at `entries.len()`.
    free: usize,
    /// How many have not completed, and how many of those have a pack or unpack callback.
    active: usize,
    packed: usize,
    completions: Completions<C>,
}

impl<C> Requests<C> {
    pub fn new() -> Self {
        Self { entries: Vec::new(), free: 0, active: 0, packed: 0, completions: Completions::new() }
    }

    pub fn any_active(&self) -> bool {
        self.active > 0
    }

    pub fn any_packed(&self) -> bool {
        self.packed > 0
    }

    /// Starts a request with the work that `begin` makes for its id.
    #[inline(always)]
    pub fn insert(&mut self, completion: Option<C>, begin: impl FnOnce(RequestId) -> Work) -> RequestId {
        if self.free == self.entries.len() {
            self.grow();
        }
        let entry = &mut self.entries[self.free];
        let Work::Free { next } = entry.work else { unreachable!("the free list holds free entries") };
        let work = begin(entry.id);
        (self.free, self.active, self.packed) = (next, self.active + 1, self.packed + usize::from(work.is_packed()));
        // A free entry owns nothing, and saying so spares the fast path a call to its destructor.
        std::mem::forget((
            std::mem::replace(&mut entry.work, work),
            std::mem::replace(&mut entry.completion, completion),
        ));
        entry.id
    }

    #[cold]
    fn grow(&mut self) {
        let index = u32::try_from(self.entries.len()).expect("fewer than 2^32 requests");
        let id = RequestId(1 << 32 | u64::from(index));
        self.entries.push(Entry { id, work: Work::Free { next: self.free + 1 }, completion: None });
    }

    #[inline(always)]
    pub fn get(&mut self, id: RequestId) -> Option<&mut Work> {
        self.entries.get_mut(id.index()).filter(|entry| entry.id == id).map(|entry| &mut entry.work)
    }

    /// What a live request is doing, and its completion.
    pub fn peek(&self, id: RequestId) -> (&Work, Option<&C>) {
        let entry = &self.entries[id.index()];
        (&entry.work, entry.completion.as_ref())
    }

    /// The send that `peer` means by `id`, if there is one to that peer.
    pub fn sending(&mut self, peer: PeerId, id: RequestId) -> Option<&mut Sending> {
        match self.get(id)? {
            Work::Sending(sending) if sending.peer == peer => Some(sending),
            _ => None,
        }
    }

    /// The matched receive that `peer` means by `id`, if there is one from that peer.
    pub fn receiving(&mut self, peer: PeerId, id: RequestId) -> Option<&mut Receiving> {
        match self.get(id)? {
            Work::Receiving(receiving) if receiving.peer == peer => Some(receiving),
            _ => None,
        }
    }

    /// Moves a posted receive, which has been matched, on to `Receiving`.
    pub fn promote(&mut self, id: RequestId, begin: impl FnOnce(ReceiveBuffer) -> Receiving) {
        let work = &mut self.entries[id.index()].work;
        let Work::Posted { buffer, .. } = std::mem::replace(work, Work::Free { next: 0 }) else {
            unreachable!("the posted queue holds posted receives")
        };
        *work = Work::Receiving(Box::new(begin(buffer)));
    }

    /// The requests that have not completed.
    pub fn active(&self) -> impl Iterator<Item = (RequestId, &Work)> {
        self.active_among(usize::MAX)
    }

    /// Those in the `first` so many entries.
    pub fn active_among(&self, first: usize) -> impl Iterator<Item = (RequestId, &Work)> {
        let entries = self.entries.iter().take(first).map(|entry| (entry.id, &entry.work));
        entries.filter(|(_, work)| !matches!(work, Work::Free { .. } | Work::Done(_))).take(self.active)
    }

    /// Those of them that have a completion.
    pub fn with_completions(&self) -> impl Iterator<Item = (RequestId, &C)> {
        self.entries.iter().filter_map(|entry| Some((entry.id, entry.completion.as_ref()?)))
    }

    /// Ends an active request, and returns what it was doing.
    #[inline(always)]
    pub fn complete(&mut self, id: RequestId, status: Status) -> Work {
        let entry = &mut self.entries[id.index()];
        let after = match entry.completion.take() {
            Some(completion) => {
                self.completions.push(completion, status);
                entry.id = id.successor();
                Work::Free { next: std::mem::replace(&mut self.free, id.index()) }
            }
            None => Work::Done(status),
        };
        let before = std::mem::replace(&mut entry.work, after);
        (self.active, self.packed) = (self.active - 1, self.packed - usize::from(before.is_packed()));
        before
    }

    /// A request that has ended as it began.
    #[inline(always)]
    pub fn completed(&mut self, completion: Option<C>, status: Status) -> RequestId {
        if let Some(completion) = completion {
            self.completions.push(completion, status);
            return RequestId::NONE;
        }
        let id = self.insert(None, |_| Work::Done(status));
        self.active -= 1;
        id
    }

    #[inline(always)]
    pub fn status(&self, id: RequestId) -> Option<Status> {
        match self.entries.get(id.index())? {
            Entry { id: current, work: Work::Done(status), .. } if *current == id => Some(*status),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn take(&mut self, id: RequestId) -> Option<Status> {
        let status = self.status(id)?;
        let entry = &mut self.entries[id.index()];
        (entry.id, entry.work) = (id.successor(), Work::Free { next: std::mem::replace(&mut self.free, id.index()) });
        Some(status)
    }

    pub fn notify(&mut self, id: RequestId, completion: C) {
        match self.take(id) {
            Some(status) => self.completions.push(completion, status),
            None => {
                assert!(self.get(id).is_some(), "only a live request can be given a completion");
                self.entries[id.index()].completion = Some(completion);
            }
        }
    }

    /// How many have not been taken.
    pub fn completions(&self) -> usize {
        self.completions.len()
    }

    pub fn has_completions(&self) -> bool {
        !self.completions.is_empty()
    }

    #[inline(always)]
    pub fn pop_completion(&mut self) -> Option<(C, Status)> {
        self.completions.pop()
    }

    /// Whether every request has ended and been collected.
    pub fn is_empty(&self) -> bool {
        self.completions.is_empty() && self.entries.iter().all(|entry| matches!(entry.work, Work::Free { .. }))
    }
}
