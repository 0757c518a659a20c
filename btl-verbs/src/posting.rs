//! Posting frames.
//!
//! The adapters do the flow control: a sender whose peer has no receive buffer waits for as long as
//! that lasts. That cannot deadlock, since a receiver empties its buffers whatever it is waiting for.
//! A frame without payload is inline, so it needs nothing that a stopped peer could hold.

use std::time::Instant;

use estafet_btl::{Full, Payload, PeerId};

use crate::ibv::Operation;
use crate::link::{Held, SEND};
use crate::state::{NO_LINK, VerbsBtl};
use crate::wire::Head;

/// When a frame is posted, and whether its completion is awaited.
#[derive(Clone, Copy, PartialEq)]
pub enum Posting {
    Now,
    Staged,
    /// The link is not idle until the frame has arrived.
    Signalled,
}

impl VerbsBtl {
    /// The index of the link that takes frames for `peer`. If it has been closed as idle, a new one is asked for.
    #[inline(always)]
    pub(crate) fn sending_link(&mut self, peer: PeerId) -> Result<usize, Full> {
        let index = self.main_link(peer);
        if self.links.get(index).is_some_and(|link| link.is_up()) {
            return Ok(index);
        }
        if index == NO_LINK {
            self.reconnect(peer);
        }
        Err(Full)
    }

    #[inline(always)]
    pub(crate) fn has_room(&self, index: usize) -> bool {
        let link = &self.links[index];
        link.has_room() && (!self.ports[link.port].is_cq_half_full() || link.is_idle())
    }

    /// Posts a request, which is signalled if it holds something. One that is refused ends the link, and is retired
    /// with the request that drains it.
    #[inline(always)]
    pub(crate) fn post(&mut self, index: usize, operation: Operation<'_>, held: Option<Held>) {
        self.post_staged();
        let link = &mut self.links[index];
        let is_signalled = held.is_some();
        let id = SEND | u64::from(link.add_request(held));
        self.ports[link.port].outstanding += 1;
        if let Err(error) = link.qp.post(id, operation, is_signalled) {
            self.break_link(index, &error.to_string());
        }
    }

    #[inline(always)]
    pub(crate) fn post_staged(&mut self) {
        if !self.staged.is_empty() {
            self.post_list();
        }
    }

    #[inline(never)]
    fn post_list(&mut self) {
        let index = self.staged.link;
        let posted = self.links[index].qp.post_list(self.staged.requests(), self.staged.needs_signal);
        self.staged.clear();
        posted.unwrap_or_else(|error| self.break_link(index, &error.to_string()));
    }

    #[inline(never)]
    fn stage(&mut self, index: usize, operation: Operation<'_>, held: Option<Held>) {
        let link = &mut self.links[index];
        self.staged.link = index;
        self.staged.needs_signal |= held.is_some();
        self.staged.push(SEND | u64::from(link.add_request(held)), operation);
        self.ports[link.port].outstanding += 1;
        if self.staged.is_full() {
            self.post_list();
        }
    }

    #[inline(always)]
    pub(crate) fn end_burst(&mut self) {
        self.burst.end(Instant::now);
        self.post_staged();
    }

    /// Sends a frame of the endpoint's. Unless it `may_stage` that, it refuses one that it would.
    #[inline(always)]
    pub(crate) fn send_frame(
        &mut self,
        peer: PeerId,
        head: &Head,
        payload: Payload<'_>,
        may_stage: bool,
    ) -> Result<(), Full> {
        let index = self.sending_link(peer)?;
        if !self.burst.is_on(index) {
            self.end_burst();
        } else if self.burst.is_staging() && !may_stage {
            return Err(Full);
        }
        self.touch(index);
        let posting = if self.burst.add_frame(index, Instant::now) { Posting::Staged } else { Posting::Now };
        self.post_frame(index, head, payload, posting)
    }

    #[inline(always)]
    pub(crate) fn post_frame(
        &mut self,
        index: usize,
        head: &Head,
        mut payload: Payload<'_>,
        posting: Posting,
    ) -> Result<(), Full> {
        let link = &self.links[index];
        // A rank that only sends has not seen its completions.
        if self.ports[link.port].free_slots.is_empty() || !link.has_room() {
            std::hint::cold_path();
            self.post_staged();
            self.poll_cqs();
        }
        if !self.has_room(index) || self.links[index].has_failed() {
            return Err(Full);
        }
        let link = &self.links[index];
        let port = &mut self.ports[link.port];
        let head = head.bytes();
        let len = head.len() + payload.remaining();
        let (operation, held) = match payload {
            Payload::Bytes(bytes) if len <= link.qp.most_inline => {
                let is_signalled = posting == Posting::Signalled || port.is_cq_half_full() || link.is_signal_due();
                (Operation::Inline([head, bytes]), is_signalled.then_some(Held::Nothing))
            }
            _ => {
                // A peer that is stopped keeps at most half of the buffers that the others have left.
                let may_take = link.slots < port.free_slots.len();
                let slot = port.free_slots.pop_if(|_| may_take).ok_or(Full)?;
                let (start, rest) = port.outbound.bytes_mut(slot, len).split_at_mut(head.len());
                start.copy_from_slice(head);
                payload.take(rest);
                (Operation::Send(port.outbound.span(slot, len)), Some(Held::Slot(slot)))
            }
        };
        match posting {
            Posting::Staged => self.stage(index, operation, held),
            Posting::Now | Posting::Signalled => self.post(index, operation, held),
        }
        Ok(())
    }

    /// Frees what a request on `port` held. Returns its ticket, if it has one.
    #[inline]
    pub(crate) fn release(&mut self, port: usize, held: Held) -> Option<usize> {
        match held {
            Held::Nothing => {}
            Held::Slot(slot) => self.ports[port].free_slots.push(slot),
            Held::Rdma { ticket, lease } => {
                self.registrations.cache().release(lease);
                return Some(ticket);
            }
        }
        None
    }
}
