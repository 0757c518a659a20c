//! The table of requests, and the queue of their completions.

use estafet_btl::{PeerId, Transport};
use estafet_endpoint::Endpoint;

use crate::buffer::ReceiveBuffer;
use crate::completions::{Completion, Completions};
use crate::envelope::MatchInfo;
use crate::matching::Receive;
use crate::queues::Slot;
use crate::status::{Outcome, RequestId, Status};
use crate::transfer::{Mode, Receiving, Sending, Stage};
use crate::wire;

/// What a request is doing.
pub enum Work {
    Free { next: usize },
    Posted { slot: Slot, buffer: ReceiveBuffer },
    Receiving(Receiving),
    Sending(Sending),
    Done(Status),
}

impl Work {
    /// The peer of a send, or of a receive that has been matched.
    pub fn peer(&self) -> Option<PeerId> {
        match self {
            Self::Receiving(receiving) => Some(receiving.peer),
            Self::Sending(sending) => Some(sending.peer),
            Self::Free { .. } | Self::Posted { .. } | Self::Done(_) => None,
        }
    }
}

struct Entry<C> {
    id: RequestId,
    completion: Option<C>,
    work: Work,
}

pub struct Requests<C> {
    entries: Vec<Entry<C>>,
    /// The head of the free list, which ends at `entries.len()`.
    free: usize,
    /// How many have not completed.
    active: usize,
    completions: Completions<C>,
    /// The service thread is polling, and may run none of the program's code.
    pub is_async: bool,
}

impl<C: Completion> Requests<C> {
    pub fn new() -> Self {
        Self { entries: Vec::new(), free: 0, active: 0, completions: Completions::new(), is_async: false }
    }

    #[inline(always)]
    pub fn any_active(&self) -> bool {
        self.active > 0
    }

    /// Starts a request with the work that `begin` makes for its id.
    #[inline(always)]
    pub fn insert(&mut self, completion: Option<C>, begin: impl FnOnce(RequestId) -> Work) -> RequestId {
        if self.free == self.entries.len() {
            self.grow();
        }
        let entry = &mut self.entries[self.free];
        let Work::Free { next } = entry.work else { unreachable!("the free list holds free entries") };
        self.free = next;
        self.active += 1;
        // A free entry owns nothing, and saying so spares the fast path a call to its destructor.
        std::mem::forget(std::mem::replace(&mut entry.work, begin(entry.id)));
        std::mem::forget(std::mem::replace(&mut entry.completion, completion));
        entry.id
    }

    #[cold]
    fn grow(&mut self) {
        let id = RequestId::first(u32::try_from(self.entries.len()).expect("fewer than 2^32 requests"));
        self.entries.push(Entry { id, completion: None, work: Work::Free { next: self.free + 1 } });
    }

    #[inline(always)]
    pub fn get(&mut self, id: RequestId) -> Option<&mut Work> {
        self.entries.get_mut(id.index() as usize).filter(|entry| entry.id == id).map(|entry| &mut entry.work)
    }

    /// The send that `peer` means by `id`, if there is one to that peer.
    #[inline]
    pub fn sending(&mut self, peer: PeerId, id: RequestId) -> Option<&mut Sending> {
        match self.get(id)? {
            Work::Sending(sending) if sending.peer == peer => Some(sending),
            _ => None,
        }
    }

    /// The matched receive that `peer` means by `id`, if there is one from that peer.
    #[inline]
    pub fn receiving(&mut self, peer: PeerId, id: RequestId) -> Option<&mut Receiving> {
        match self.get(id)? {
            Work::Receiving(receiving) if receiving.peer == peer => Some(receiving),
            _ => None,
        }
    }

    /// The capacity and the completion of a posted receive, and whether its buffer has a callback.
    pub fn describe<'a>(&'a self, receive: &'a Receive<C>) -> (usize, Option<&'a C>, bool) {
        match receive {
            Receive::Inline(into, completion) => (into.capacity(), Some(completion), false),
            Receive::Multi(multi) => (multi.rest.capacity(), Some(&multi.completion), false),
            Receive::Request(id) => match &self.entries[id.index() as usize] {
                Entry { work: Work::Posted { buffer, .. }, completion, .. } => {
                    (buffer.capacity(), completion.as_ref(), buffer.has_callback())
                }
                _ => unreachable!("the posted queue holds posted receives"),
            },
        }
    }

    /// Whether this thread may not write to the buffer of a posted receive.
    #[inline]
    pub fn must_leave(&self, receive: &Receive<C>) -> bool {
        self.is_async && self.describe(receive).2
    }

    /// Completes a receive that has been taken out of the posted queue, with a whole message.
    #[inline(always)]
    pub fn deliver(&mut self, receive: Receive<C>, info: MatchInfo, payload: &[u8]) {
        match receive {
            Receive::Inline(into, completion) => {
                ReceiveBuffer::Contiguous(into).write(0, payload);
                self.record(completion, Status::of(info, payload.len(), into.capacity()));
            }
            Receive::Request(id) => {
                let Some(Work::Posted { buffer, .. }) = self.get(id) else { unreachable!("it was posted") };
                buffer.write(0, payload);
                let status = Status::of(info, payload.len(), buffer.capacity());
                self.complete(id, status);
            }
            Receive::Multi(_) => unreachable!("a message is matched with a part of it"),
        }
    }

    /// Ends a request that has no entry, inside a poll.
    #[inline(always)]
    pub fn record(&mut self, completion: C, status: Status) {
        if let Err(completion) = if self.is_async { Err(completion) } else { completion.record(status) } {
            self.completions.push(completion, status);
        }
    }

    /// Ends a receive that has been taken out of the posted queue, without a message.
    pub fn withdraw(&mut self, receive: Receive<C>, outcome: Outcome) {
        match receive {
            Receive::Inline(_, completion) => self.completions.push(completion, Status::empty(outcome)),
            Receive::Request(id) => self.complete(id, Status::empty(outcome)),
            Receive::Multi(multi) => self.completions.push(multi.completion, Status::empty(outcome)),
        }
    }

    /// Has a receive that has been taken out of the posted queue wait for the bytes of its message.
    #[inline]
    pub fn start_receiving(
        &mut self,
        receive: Receive<C>,
        begin: impl FnOnce(ReceiveBuffer) -> Receiving,
    ) -> RequestId {
        match receive {
            Receive::Inline(into, completion) => {
                self.insert(Some(completion), |_| Work::Receiving(begin(ReceiveBuffer::Contiguous(into))))
            }
            Receive::Request(id) => {
                let work = self.get(id).expect("it was posted");
                let Work::Posted { buffer, .. } = std::mem::replace(work, Work::Free { next: 0 }) else {
                    unreachable!("it was posted")
                };
                *work = Work::Receiving(begin(buffer));
                id
            }
            Receive::Multi(_) => unreachable!("a message is matched with a part of it"),
        }
    }

    /// Ends a send whose last frame has been accepted, as soon as that frame would survive the end of this process, or
    /// has arrived if its mode asks for that.
    pub fn complete_when_sent(&mut self, endpoint: &mut Endpoint<impl Transport>, peer: PeerId, id: RequestId) {
        let sending = self.sending(peer, id).expect("the send is active");
        sending.stage = Stage::Flushing;
        if sending.mode == Mode::Acknowledged {
            endpoint.flush_frames(peer, wire::op(wire::EAGER, id));
            endpoint.wake(peer);
        } else if endpoint.is_sent(peer) {
            self.complete_send(peer, id, Outcome::Done);
        } else {
            endpoint.when_sent(peer, wire::op(wire::EAGER, id));
        }
    }

    /// Ends a send whose buffer is not registered.
    pub fn complete_send(&mut self, peer: PeerId, id: RequestId, outcome: Outcome) {
        if let Some(status) = self.sending(peer, id).map(|sending| sending.status(outcome)) {
            self.complete(id, status);
        }
    }

    /// Ends an active request that holds no registration.
    #[inline(always)]
    pub fn complete(&mut self, id: RequestId, status: Status) {
        let entry = &mut self.entries[id.index() as usize];
        self.active -= 1;
        match entry.completion.take() {
            Some(completion) => {
                self.completions.push(completion, status);
                entry.id = id.successor();
                entry.work = Work::Free { next: std::mem::replace(&mut self.free, id.index() as usize) };
            }
            None => entry.work = Work::Done(status),
        }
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

    /// The requests among the `first` so many entries that have not completed.
    pub fn active(&self, first: usize) -> impl Iterator<Item = (RequestId, &Work, Option<&C>)> {
        let entries = self.entries.iter().take(first).map(|entry| (entry.id, &entry.work, entry.completion.as_ref()));
        entries.filter(|(_, work, _)| !matches!(work, Work::Free { .. } | Work::Done(_))).take(self.active)
    }

    #[inline(always)]
    pub fn status(&self, id: RequestId) -> Option<Status> {
        match self.entries.get(id.index() as usize)? {
            Entry { id: current, work: Work::Done(status), .. } if *current == id => Some(*status),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn take(&mut self, id: RequestId) -> Option<Status> {
        let status = self.status(id)?;
        let entry = &mut self.entries[id.index() as usize];
        entry.id = id.successor();
        let free = Work::Free { next: std::mem::replace(&mut self.free, id.index() as usize) };
        // A completed entry owns nothing, and saying so spares the fast path a call to its destructor.
        std::mem::forget(std::mem::replace(&mut entry.work, free));
        Some(status)
    }

    pub fn notify(&mut self, id: RequestId, completion: C) {
        match self.take(id) {
            Some(status) => self.completions.push(completion, status),
            None => {
                assert!(self.get(id).is_some(), "only a live request can be given a completion");
                self.entries[id.index() as usize].completion = Some(completion);
            }
        }
    }

    /// How many completions have not been taken.
    pub fn completions(&self) -> usize {
        self.completions.len()
    }

    #[inline(always)]
    pub fn pop_completion(&mut self) -> Option<(C, Status)> {
        self.completions.pop()
    }

    /// Whether every request has ended and been collected.
    pub fn is_empty(&self) -> bool {
        self.completions() == 0 && self.entries.iter().all(|entry| matches!(entry.work, Work::Free { .. }))
    }
}
