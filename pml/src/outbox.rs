//! All deferred work. Every poll revisits it, so nothing waits for traffic that may never come.

use std::collections::VecDeque;

use estafet_btl::{Failure, Payload, PeerId, RemoteKey, Transport};

use crate::rendezvous::Transfer;
use crate::request::Work;
use crate::wire::{Header, Offer};
use crate::{Completion, Core, Pml, RequestId};

/// After moving this many bytes for one peer, a poll turns to the others and to what has arrived.
const BYTES_PER_TURN: usize = 64 << 10;

/// What a sink needs the transport for. It never meets back-pressure.
pub enum Chore {
    Answer(PeerId, RequestId, Offer),
    /// A receive has room for another window.
    Ask(PeerId, RequestId),
    Arrived(PeerId, usize),
    Deregister(PeerId, RemoteKey),
    Sever(PeerId, &'static str),
}

/// What waits for room on the link to one peer. Bulk data never holds up a header or an envelope.
#[derive(Default)]
pub struct Backlog {
    /// It is in `Core::busy`.
    listed: bool,
    pub headers: VecDeque<Header>,
    /// In the order in which they must be matched. Cancelled ones stay, and are skipped.
    pub sends: VecDeque<RequestId>,
    pub transfers: VecDeque<Transfer>,
}

impl Backlog {
    fn is_empty(&self) -> bool {
        self.headers.is_empty() && self.sends.is_empty() && self.transfers.is_empty()
    }
}

impl<C: Completion> Core<C> {
    /// The backlog of a peer that is not lost, to add to.
    pub(crate) fn backlog(&mut self, peer: PeerId) -> &mut Backlog {
        let backlog = &mut self.peers[peer.index()].detail().backlog;
        if !std::mem::replace(&mut backlog.listed, true) {
            self.busy.push(peer);
        }
        backlog
    }

    /// Queues a frame without payload, unless the peer is lost.
    pub(crate) fn defer(&mut self, peer: PeerId, header: Header) {
        if self.peers[peer.index()].is_up() {
            self.backlog(peer).headers.push_back(header);
        }
    }

    /// Ends a registration. That happens before any caller can see its request complete.
    pub(crate) fn retire(&mut self, peer: PeerId, key: Option<RemoteKey>) {
        self.chores.extend(key.map(|key| Chore::Deregister(peer, key)));
    }

    /// Ends the registrations of a request that has ended.
    pub(crate) fn retire_all(&mut self, peer: PeerId, work: Work) {
        match work {
            Work::Receiving(receiving) => receiving.windows.keys().for_each(|key| self.retire(peer, Some(key))),
            Work::Sending(sending) => self.retire(peer, sending.key),
            _ => {}
        }
    }
}

impl<T: Transport, C: Completion> Pml<T, C> {
    /// Does deferred work, and says whether any of it advanced.
    #[inline(always)]
    pub(crate) fn flush(&mut self) -> bool {
        !(self.core.chores.is_empty() && self.core.busy.is_empty()) && self.flush_all()
    }

    #[inline(never)]
    fn flush_all(&mut self) -> bool {
        let mut active = self.do_chores();
        // Work for one peer never lists another, so `busy` keeps its length meanwhile.
        for at in 0..self.core.busy.len() {
            active |= self.flush_peer(self.core.busy[at]);
        }
        let Core { busy, peers, .. } = &mut self.core;
        busy.retain(|peer| {
            let backlog = &mut peers[peer.index()].detail().backlog;
            backlog.listed = !backlog.is_empty();
            backlog.listed
        });
        self.transport.flush();
        active | self.do_chores()
    }

    pub(crate) fn do_chores(&mut self) -> bool {
        let any = !self.core.chores.is_empty();
        while let Some(chore) = self.core.chores.pop_front() {
            match chore {
                Chore::Answer(peer, receive, offer) => self.answer(peer, receive, offer),
                Chore::Ask(peer, receive) => self.ask(peer, receive),
                Chore::Deregister(peer, key) => self.transport.deregister(peer, key),
                Chore::Arrived(peer, _) | Chore::Sever(peer, _) if self.failure(peer).is_some() => {}
                Chore::Arrived(peer, len) => self.transport.arrived(peer, len),
                Chore::Sever(peer, what) => self.transport.sever(peer, Failure::protocol(what)),
            }
        }
        any
    }

    fn flush_peer(&mut self, peer: PeerId) -> bool {
        let mut active = self.send_headers(peer);
        if !self.core.hands_off {
            active |= self.flush_sends(peer);
            let mut moved = 0;
            while moved < BYTES_PER_TURN
                && let Some(len) = self.advance(peer)
            {
                moved += len;
            }
            active |= self.send_headers(peer) | (moved > 0);
        }
        active
    }

    /// Sends what has just been deferred for `peer`, if there is room, and leaves bulk data to a poll.
    #[inline(always)]
    pub(crate) fn flush_headers(&mut self, peer: PeerId) {
        if !self.core.busy.is_empty() {
            self.send_headers(peer);
        }
    }

    #[inline(never)]
    fn send_headers(&mut self, peer: PeerId) -> bool {
        let Some(detail) = self.core.peers[peer.index()].detail_if_any() else { return false };
        let (headers, mut any) = (&mut detail.backlog.headers, false);
        while let Some(header) = headers.front().map(Header::encode)
            && self.transport.send(peer, header.kind, header.bytes(), Payload::NONE).is_ok()
        {
            any = headers.pop_front().is_some();
        }
        any
    }

    pub(crate) fn flush_sends(&mut self, peer: PeerId) -> bool {
        let mut any = false;
        while let Some(&id) = self.core.peers[peer.index()].detail().backlog.sends.front() {
            if self.open(peer, id).is_err() {
                return any;
            }
            any = self.core.peers[peer.index()].detail().backlog.sends.pop_front().is_some();
        }
        self.core.peers[peer.index()].held_up = false;
        any
    }
}
