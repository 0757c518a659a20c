//! The receives that wait for a message, and the messages that wait for a receive.

use std::collections::HashMap;

use estafet_btl::{PeerId, RegionMut};
use slab::Slab;
use smallvec::SmallVec;

use crate::completions::Completion;
use crate::envelope::{Envelope, MatchInfo, Pattern};
use crate::queues::{Posted, Slot, Unexpected};
use crate::status::{Outcome, RequestId, Status};
use crate::wire::Offer;

pub type Bytes = SmallVec<[u8; 16]>;

/// A receive that is posted, or has just been matched.
pub enum Receive<C> {
    /// A contiguous buffer with a completion. Unless it meets a message in several frames, this is all there is of it.
    Inline(RegionMut, C),
    /// Any other, which has an entry among the requests.
    Request(RequestId),
    /// It stays posted, and gives each message an inline receive of its own.
    Multi(Box<MultiReceive<C>>),
}

/// A buffer that takes one message after another.
pub struct MultiReceive<C> {
    /// What is left of it.
    pub rest: RegionMut,
    /// It is used up when less than this is left.
    pub least_room: usize,
    pub completion: C,
}

impl<C: Completion> MultiReceive<C> {
    /// Each message starts at a multiple of this from the start of the buffer.
    const ALIGNMENT: usize = 8;

    /// The receive for the next message, of `len` bytes, and whether that is the last.
    pub fn next(&mut self, len: usize) -> (RegionMut, C, bool) {
        let room = self.rest.capacity();
        let part = self.rest.part(0..len.min(room));
        self.rest = self.rest.part(len.next_multiple_of(Self::ALIGNMENT).min(room)..room);
        (part, self.completion.for_part(part), self.rest.capacity() < self.least_room.max(1))
    }
}

pub struct PostedReceive<C> {
    /// The peer behind its source, if it names one.
    pub from: Option<PeerId>,
    pub receive: Receive<C>,
}

/// A message that came before its receive.
pub struct Message {
    pub peer: PeerId,
    pub info: MatchInfo,
    pub body: Body,
}

pub enum Body {
    /// The payload, and the send to acknowledge if it is synchronous.
    Eager(Bytes, Option<RequestId>),
    Offered(Offer),
}

impl Message {
    /// The request of a sender that waits for an answer.
    pub fn send(&self) -> Option<RequestId> {
        match self.body {
            Body::Eager(_, send) => send,
            Body::Offered(offer) => Some(offer.send),
        }
    }

    pub fn len(&self) -> usize {
        match &self.body {
            Body::Eager(payload, _) => payload.len(),
            Body::Offered(offer) => offer.len,
        }
    }
}

/// An entry of the unexpected queue, which also holds its envelope. Together they fill a cache line.
enum Stored {
    /// A standard eager message without immediate data.
    Compact(PeerId, Bytes),
    Boxed(Box<Message>),
}

/// A message that a matched probe has set aside, for [`Pml::receive_claimed`](crate::Pml::receive_claimed).
#[derive(Debug)]
pub struct Claim(pub usize);

pub struct Matching<C> {
    posted: Posted<PostedReceive<C>>,
    unexpected: Unexpected<Stored>,
    /// Where in `unexpected` the messages are that their senders can still cancel.
    cancellable: HashMap<(PeerId, RequestId), Slot>,
    claimed: Slab<Message>,
    /// How many messages have ever been unexpected.
    stored: u64,
    /// No more receives will be posted, so a message without one is declined.
    pub is_closing: bool,
}

impl<C: Completion> Matching<C> {
    pub fn new() -> Self {
        Self {
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            cancellable: HashMap::new(),
            claimed: Slab::new(),
            stored: 0,
            is_closing: false,
        }
    }

    #[inline(always)]
    pub fn posted(&self) -> &Posted<PostedReceive<C>> {
        &self.posted
    }

    #[inline(always)]
    pub fn post_inline(&mut self, from: Option<PeerId>, pattern: Pattern, into: RegionMut, completion: C) -> RequestId {
        let slot = self.posted.push(pattern, PostedReceive { from, receive: Receive::Inline(into, completion) });
        RequestId::inline(slot.0, self.posted.newest_serial())
    }

    #[inline(always)]
    pub fn post_request(&mut self, from: Option<PeerId>, pattern: Pattern, id: RequestId) -> Slot {
        self.posted.push(pattern, PostedReceive { from, receive: Receive::Request(id) })
    }

    pub fn post_multi(&mut self, from: Option<PeerId>, pattern: Pattern, multi: MultiReceive<C>) {
        self.posted.push(pattern, PostedReceive { from, receive: Receive::Multi(Box::new(multi)) });
    }

    /// The name of the receive at `slot`, if there is one.
    pub fn id_at(&self, slot: Slot) -> Option<RequestId> {
        let serial = self.posted.serial(slot)?;
        match self.posted.get(slot).receive {
            Receive::Inline(..) | Receive::Multi(_) => Some(RequestId::inline(slot.0, serial)),
            Receive::Request(id) => Some(id),
        }
    }

    /// Where the oldest receive is that accepts `envelope`.
    #[inline(always)]
    pub fn find_receive(&mut self, envelope: Envelope) -> Option<Slot> {
        self.posted.find(envelope)
    }

    /// Matches the receive at `slot` with a message of `len` bytes. What it returns is no [`Receive::Multi`].
    #[inline(always)]
    pub fn match_receive(&mut self, slot: Slot, len: usize) -> Receive<C> {
        match self.posted.get(slot).receive {
            Receive::Multi(_) => self.match_multi(slot, len),
            _ => self.remove_receive(slot),
        }
    }

    #[inline(never)]
    fn match_multi(&mut self, slot: Slot, len: usize) -> Receive<C> {
        let Receive::Multi(multi) = &mut self.posted.get_mut(slot).receive else { unreachable!("it is one") };
        let (part, completion, is_last) = multi.next(len);
        if is_last {
            self.posted.remove(slot);
        }
        Receive::Inline(part, completion)
    }

    #[inline(always)]
    pub fn remove_receive(&mut self, slot: Slot) -> Receive<C> {
        self.posted.remove(slot).receive
    }

    /// A fast path: takes the very first receive, if it accepts `envelope`, is inline and has room for `len` bytes.
    #[inline(always)]
    pub fn take_first_inline(&mut self, envelope: Envelope, len: usize) -> Option<(RegionMut, C)> {
        let fits = |it: &PostedReceive<C>| matches!(it.receive, Receive::Inline(into, _) if len <= into.capacity());
        match self.posted.take_first_if(envelope, fits)?.receive {
            Receive::Inline(into, completion) => Some((into, completion)),
            _ => unreachable!("it fits"),
        }
    }

    /// The peer, the pattern and the buffer of `id`, if it is the oldest receive, is inline and names its source.
    #[inline(always)]
    pub fn oldest_inline(&self, id: RequestId) -> Option<(PeerId, Pattern, RegionMut)> {
        let (slot, _) = self.posted.oldest().filter(|&(slot, serial)| RequestId::inline(slot.0, serial) == id)?;
        let &PostedReceive { from, receive: Receive::Inline(into, _) } = self.posted.get(slot) else { return None };
        Some((from?, self.posted.pattern(slot), into))
    }

    /// Takes that receive out, and returns its completion.
    #[inline(always)]
    pub fn remove_inline(&mut self, id: RequestId) -> C {
        match self.remove_receive(Slot(id.index())) {
            Receive::Inline(_, completion) => completion,
            _ => unreachable!("it has just been seen"),
        }
    }

    /// Keeps a message for a later receive. Returns false if its sender has used that request before.
    pub fn store(&mut self, message: Message) -> bool {
        let Message { peer, info, .. } = message;
        let send = message.send();
        if let (None, None, Body::Eager(..)) = (info.data, send, &message.body) {
            let Body::Eager(payload, _) = message.body else { unreachable!("it is eager") };
            self.store_compact(peer, info.envelope, payload);
            return true;
        }
        self.stored += 1;
        let slot = self.unexpected.push(info.envelope, Stored::Boxed(Box::new(message)));
        send.is_none_or(|send| self.cancellable.insert((peer, send), slot).is_none())
    }

    #[inline(always)]
    pub fn store_compact(&mut self, peer: PeerId, envelope: Envelope, payload: Bytes) {
        self.stored += 1;
        self.unexpected.push(envelope, Stored::Compact(peer, payload));
    }

    /// Where the oldest message is that `pattern` accepts.
    #[inline(always)]
    pub fn find_message(&mut self, pattern: &Pattern) -> Option<Slot> {
        self.unexpected.find(pattern)
    }

    pub fn take_message(&mut self, slot: Slot) -> Message {
        let (envelope, _) = self.unexpected.get(slot);
        match self.unexpected.remove(slot) {
            Stored::Compact(peer, payload) => Message { peer, info: envelope.into(), body: Body::Eager(payload, None) },
            Stored::Boxed(message) => {
                if let Some(send) = message.send() {
                    self.cancellable.remove(&(message.peer, send));
                }
                *message
            }
        }
    }

    /// A fast path: if the message at `slot` is a standard eager one, shows it to `take` where it lies, and drops it.
    #[inline(always)]
    pub fn take_compact<R>(&mut self, slot: Slot, take: impl FnOnce(PeerId, Envelope, &[u8]) -> R) -> Option<R> {
        let (envelope, Stored::Compact(peer, payload)) = self.unexpected.get(slot) else { return None };
        let result = take(*peer, envelope, payload);
        self.unexpected.discard(slot);
        Some(result)
    }

    /// The sender of the message at `slot`, and what a probe learns of it.
    pub fn describe(&self, slot: Slot) -> (PeerId, Status) {
        let (peer, info, len) = match self.unexpected.get(slot) {
            (envelope, Stored::Compact(peer, payload)) => (*peer, envelope.into(), payload.len()),
            (_, Stored::Boxed(message)) => (message.peer, message.info, message.len()),
        };
        (peer, Status { info, len, outcome: Outcome::Done })
    }

    /// Where the messages are, oldest first.
    pub fn messages(&self) -> impl Iterator<Item = Slot> {
        self.unexpected.slots()
    }

    /// How many there are now, and how many there have been.
    pub fn message_counts(&self) -> (usize, u64) {
        (self.unexpected.len(), self.stored)
    }

    /// Where the message of this `send` is, if that can still be cancelled.
    pub fn find_cancellable(&self, peer: PeerId, send: RequestId) -> Option<Slot> {
        self.cancellable.get(&(peer, send)).copied()
    }

    /// From now on it cannot.
    pub fn forbid_cancel(&mut self, peer: PeerId, send: RequestId) {
        self.cancellable.remove(&(peer, send));
    }

    pub fn claim(&mut self, slot: Slot) -> Claim {
        let message = self.take_message(slot);
        Claim(self.claimed.insert(message))
    }

    pub fn take_claimed(&mut self, claim: Claim) -> Option<Message> {
        self.claimed.try_remove(claim.0)
    }

    /// Takes every message, claimed or not.
    pub fn take_all_messages(&mut self) -> Vec<Message> {
        let mut messages = Vec::from_iter(self.claimed.drain());
        for slot in Vec::from_iter(self.messages()) {
            messages.push(self.take_message(slot));
        }
        messages
    }

    pub fn is_empty(&self) -> bool {
        self.posted.is_empty() && self.unexpected.is_empty() && self.claimed.is_empty() && self.cancellable.is_empty()
    }
}
