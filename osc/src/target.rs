//! The target's end: serving each origin's requests, one at a time and in order.
//!
//! ```text
//!   claimed ──► its header is received ──► its data, if that comes apart ──► it is done, and answered if it asks for that
//! ```
//!
//! A request waits among the PML's unexpected messages until its turn, so it counts against its origin's credit.
#![expect(unsafe_code)]

use std::collections::VecDeque;

use estafet_btl::{PeerId, Transport};
use estafet_datatype::{Buffer, BufferMut, Region, RegionMut};
use estafet_pml::{Claim, Completion, Outcome, ReceiveBuffer, RequestId, SendBuffer};
use slab::Slab;

use crate::lock_queue::Claimant;
use crate::operation::{Accumulation, Fault, LONGEST_COMPARED, compare_and_swap};
use crate::window::{Memory, Window};
use crate::wire::{
    DATA, Header, LONGEST_INLINE, LONGEST_REQUEST, Messages, REPLY, Request, Sending, Signal, WirePlace, room_in,
};

/// A poll serves at most this many requests of one origin.
const REQUESTS_PER_TURN: usize = 64;
/// An idle server keeps buffers of up to this length.
const LONGEST_KEPT: usize = 256 << 10;
const NOT_UNDERSTOOD: Fault = Fault::Argument("a request is malformed");

enum Stage {
    Idle,
    Header(RequestId),
    /// With the request, unless the data goes straight to its place or nowhere.
    Data(RequestId, Option<Header<WirePlace>>),
}

/// An origin that has requests here.
struct Client {
    peer: PeerId,
    /// Each with its length.
    claims: VecDeque<(usize, Claim)>,
    stage: Stage,
    /// The current request, or its data.
    bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Server {
    /// Those from `busy` on are idle, and are kept for their buffers.
    clients: Vec<Client>,
    busy: usize,
    replies: Replies,
    /// The windows whose lock somebody waits for.
    contended: Vec<u32>,
}

#[derive(Default)]
struct Replies {
    sending: Vec<Sending>,
    /// Room for what is fetched, kept while its sends end at once.
    spare: Vec<u8>,
}

/// One origin's turn.
struct Turn<'a, 'b, T, C> {
    peer: PeerId,
    windows: &'a mut Slab<Window>,
    messages: &'a mut Messages<'b, T, C>,
    replies: &'a mut Replies,
    contended: &'a mut Vec<u32>,
}

impl Server {
    pub fn serve<T: Transport, C: Completion>(
        &mut self,
        windows: &mut Slab<Window>,
        messages: &mut Messages<'_, T, C>,
    ) -> bool {
        while let Some((peer, len, claim)) = messages.pml.claim_with_sender(Messages::<T, C>::any_request()) {
            self.client(peer).claims.push_back((len, claim));
        }
        let mut is_active = false;
        for at in (0..self.busy).rev() {
            let client = &mut self.clients[at];
            let mut turn = Turn {
                peer: client.peer,
                windows,
                messages,
                replies: &mut self.replies,
                contended: &mut self.contended,
            };
            is_active |= (0..3 * REQUESTS_PER_TURN).take_while(|_| turn.advance(client)).count() > 0;
            if matches!(client.stage, Stage::Idle) && client.claims.is_empty() {
                if client.bytes.capacity() > LONGEST_KEPT {
                    client.bytes = Vec::new();
                }
                self.busy -= 1;
                self.clients.swap(at, self.busy);
                self.clients.truncate(self.busy + 2);
            }
        }
        self.contended.retain(|&number| {
            let Some(window) = windows.get_mut(number as usize) else { return false };
            is_active |= self.replies.settle_lock(window, messages);
            !window.lock.waiting.is_empty()
        });
        self.replies.sending.retain(|sending| messages.pml.take(sending.id).is_none());
        is_active
    }

    /// Whether every request that it has claimed has been served and answered.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.busy == 0 && self.contended.is_empty() && self.replies.sending.is_empty()
    }

    fn client(&mut self, peer: PeerId) -> &mut Client {
        let at = self.clients[..self.busy].iter().rposition(|client| client.peer == peer).unwrap_or(self.busy);
        if at == self.clients.len() {
            self.clients.push(Client { peer, claims: VecDeque::new(), stage: Stage::Idle, bytes: Vec::new() });
        }
        self.busy = self.busy.max(at + 1);
        self.clients[at].peer = peer;
        &mut self.clients[at]
    }
}

impl Replies {
    /// Grants the lock to whoever may have it, or fails all that wait if a holder is lost. Says whether it has done either.
    fn settle_lock(
        &mut self,
        window: &mut Window,
        messages: &mut Messages<'_, impl Transport, impl Completion>,
    ) -> bool {
        let waiting = window.lock.waiting.len();
        let is_lost = |holder: &&Claimant| messages.endpoint.peers()[holder.peer].failure().is_some();
        let fault = window.lock.holders.iter().find(is_lost).map(|holder| Fault::Lost(holder.rank));
        while let Some(next) = if fault.is_some() { window.lock.waiting.pop_front() } else { window.lock.grant_next() }
        {
            let nothing = SendBuffer::Contiguous(Region::EMPTY);
            self.sending.extend(messages.send(next.peer, Signal::Grant.tag(next.window), nothing, fault));
        }
        window.lock.waiting.len() < waiting
    }
}

impl<T: Transport, C: Completion> Turn<'_, '_, T, C> {
    /// Takes `client` one stage on, if it can.
    fn advance(&mut self, client: &mut Client) -> bool {
        let (Stage::Header(id) | Stage::Data(id, _)) = client.stage else {
            let Some((len, claim)) = client.claims.pop_front() else { return false };
            // SAFETY: the vector is left alone until the receive has ended. A longer request is truncated, and dropped.
            let room = ReceiveBuffer::Contiguous(unsafe { room_in(&mut client.bytes, len.min(LONGEST_REQUEST)) });
            client.stage = Stage::Header(self.messages.pml.receive_claimed(self.messages.endpoint, claim, room, None));
            return true;
        };
        let Some(status) = self.messages.pml.take(id) else { return false };
        client.stage = match std::mem::replace(&mut client.stage, Stage::Idle) {
            _ if status.outcome != Outcome::Done => Stage::Idle,
            Stage::Header(_) => self.begin(&mut client.bytes),
            Stage::Data(_, Some(header)) => self.perform(header, &client.bytes[..status.len]),
            _ => Stage::Idle,
        };
        true
    }

    fn place_of(&self, window: u32, place: &WirePlace) -> Result<BufferMut, Fault> {
        let window = self.windows.get(window as usize).ok_or(NOT_UNDERSTOOD)?;
        window.memory.find(&place.decode().ok_or(NOT_UNDERSTOOD)?).ok_or(Fault::Range(0))
    }

    /// Acts on the request in `bytes`.
    fn begin(&mut self, bytes: &mut Vec<u8>) -> Stage {
        let Ok((header, inline)) = postcard::take_from_bytes::<Header<WirePlace>>(bytes) else {
            self.messages.endpoint.sever(self.peer, "a malformed one-sided request");
            return Stage::Idle;
        };
        let len = header.request.data_len();
        if len <= LONGEST_INLINE {
            return self.perform(header, inline);
        }
        let (room, header) = match &header.request {
            Request::Put(place, _) => {
                let place = self.place_of(header.window, place).inspect_err(|&fault| self.note(header.window, fault));
                (place.unwrap_or(BufferMut::Contiguous(RegionMut::EMPTY)), None)
            }
            // SAFETY: the vector is left alone until the receive has ended.
            _ => (BufferMut::Contiguous(unsafe { room_in(bytes, len.min(LONGEST_REQUEST)) }), Some(header)),
        };
        Stage::Data(self.messages.receive(self.peer, DATA, room.into()), header)
    }

    fn note(&mut self, window: u32, fault: Fault) {
        if let Some(window) = self.windows.get_mut(window as usize) {
            window.faults.entry(self.peer).or_insert(fault);
        }
    }

    /// Does a request whose `data` has come, and answers it.
    fn perform(&mut self, header: Header<WirePlace>, data: &[u8]) -> Stage {
        // SAFETY: the region is used only within this call.
        let data = unsafe { Region::new(data.as_ptr(), data.len()) };
        self.replies.spare.clear();
        let outcome = self.apply(&header, data);
        if !header.request.has_reply() {
            outcome.err().into_iter().for_each(|fault| self.note(header.window, fault));
            return Stage::Idle;
        }
        let window = self.windows.get_mut(header.window as usize).filter(|window| !window.faults.is_empty());
        let fault = window.and_then(|window| window.faults.remove(&self.peer)).or(outcome.as_ref().err().copied());
        let sending = match outcome {
            Ok(Some(buffer)) => self.messages.send(self.peer, REPLY, buffer.into(), fault),
            _ => self.messages.send_own(self.peer, REPLY, &mut self.replies.spare, fault),
        };
        self.replies.sending.extend(sending);
        Stage::Idle
    }

    /// Returns what to reply with, if that is not what it has left in the spare buffer.
    fn apply(
        &mut self,
        &Header { window: number, origin, ref request }: &Header<WirePlace>,
        data: Region,
    ) -> Result<Option<Buffer>, Fault> {
        let require = |condition: bool| condition.then_some(()).ok_or(NOT_UNDERSTOOD);
        require(self.windows.contains(number as usize) && request.is_consistent())?;
        match *request {
            Request::Put(ref place, len) => {
                let target = self.place_of(number, place)?;
                require(data.len() == len && len <= target.capacity())?;
                target.unpack(0, data);
            }
            Request::Get(ref place) => return Ok(Some(self.place_of(number, place)?.readable())),
            Request::Accumulate { ref place, skip, len, update, element_len, fetches } => {
                let target = &self.place_of(number, place)?;
                let end = skip.checked_add(len).filter(|&end| end <= target.capacity() && len <= LONGEST_REQUEST);
                require(end.is_some() && data.len() == request.data_len())?;
                // SAFETY: the region is used only within this call.
                let result = fetches.then(|| BufferMut::Contiguous(unsafe { room_in(&mut self.replies.spare, len) }));
                let window = &self.windows[number as usize];
                let (custom, from, result) = (window.custom.as_ref(), &Buffer::Contiguous(data), result.as_ref());
                let accumulation =
                    Accumulation { update, element_len, custom, target, range: skip..skip + len, from, result };
                require(atomically(window, || accumulation.run()))?;
            }
            Request::CompareAndSwap(ref place) => {
                let target = self.place_of(number, place)?;
                let len = target.capacity();
                require(len <= LONGEST_COMPARED && data.len() == 2 * len)?;
                // SAFETY: the region is used only within this call.
                let result = unsafe { room_in(&mut self.replies.spare, len) };
                let swap = || compare_and_swap(&target, data.part(0..len), data.part(len..2 * len), result);
                atomically(&self.windows[number as usize], swap);
            }
            Request::Flush => {}
            Request::Lock(kind, window) => {
                let lock = &mut self.windows[number as usize].lock;
                self.contended.extend((lock.waiting.is_empty() && !self.contended.contains(&number)).then_some(number));
                lock.waiting.push_back(Claimant { peer: self.peer, rank: origin, kind, window });
            }
            Request::Unlock => self.windows[number as usize].lock.release(self.peer),
        }
        Ok(None)
    }
}

/// Requests are served one at a time, so only local origins have to be kept out.
fn atomically<R>(window: &Window, update: impl FnOnce() -> R) -> R {
    let _lock = if let Memory::Allocated(shared) = &window.memory { Some(shared.lock_updates()) } else { None };
    update()
}
