//! Receives, peeks, and buffers that take many messages.
//!
//! Such a buffer is posted for one message at a time. Untagged receives that come after it wait in a backlog, so
//! that all are used in their order.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;

use estafet::engine::{Claim, Outcome, Pattern, PeerId, Rank, Status, Tag, lock};
use estafet_sys::fabric::*;

use crate::calls::Parts;
use crate::endpoint::Endpoint;
use crate::operation::{Operation, context_of};
use crate::queue::{Entry, Fault};
use crate::{Code, Result};

pub const RECEIVE_FLAGS: u64 = FI_COMPLETION | FI_MORE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;
/// Each message in a buffer for many starts at a multiple of this from its start.
const ALIGNMENT: usize = 8;

pub struct Receive {
    pub parts: Parts,
    pub from: fi_addr_t,
    pub tag: u64,
    pub ignore: u64,
    pub context: usize,
    /// With its kind.
    pub flags: u64,
}

/// A receive whose source has been looked up.
struct Ready {
    parts: Parts,
    from: Option<PeerId>,
    pattern: Pattern,
    context: usize,
    flags: u64,
}

pub struct Receives {
    /// The first is posted, and takes many messages.
    backlog: VecDeque<Ready>,
    /// Such a buffer is given back when it has less room than this.
    pub least_room: usize,
    /// By context.
    claims: HashMap<usize, Claim>,
}

impl Default for Receives {
    fn default() -> Self {
        Self { backlog: VecDeque::new(), least_room: 16 << 10, claims: HashMap::new() }
    }
}

impl Endpoint {
    #[inline(always)]
    pub fn receive(&self, Receive { parts, from, tag, ignore, context, flags }: Receive) -> Result<()> {
        self.bindings()?;
        let is_claimed = flags & (FI_CLAIM | FI_PEEK) == FI_CLAIM;
        let is_directed = from != fi_addr_t::MAX && self.capabilities & FI_DIRECTED_RECV != 0 && !is_claimed;
        let from = is_directed.then(|| self.peer(from)).transpose()?;
        let pattern = Pattern::ignoring(context_of(flags), from.map(|peer| Rank(peer.0)), Tag(tag as i64), ignore);
        let ready = Ready { parts, from, pattern, context, flags: flags | FI_RECV };
        if flags & (FI_PEEK | FI_CLAIM | FI_DISCARD | FI_MULTI_RECV) != 0 {
            self.receive_specially(ready)
        } else if flags & FI_MSG != 0 && self.has_backlog.load(Relaxed) {
            self.enqueue(ready)
        } else {
            self.post(ready);
            Ok(())
        }
    }

    #[inline(always)]
    fn post(&self, Ready { parts, from, pattern, context, flags }: Ready) {
        let operation = Operation::new(context, flags, parts.len());
        self.engine.with(
            #[inline(always)]
            |pml| pml.receive(from, pattern, parts.into_receive(), Some(operation)),
        );
    }

    #[inline(never)]
    fn receive_specially(&self, ready: Ready) -> Result<()> {
        if ready.flags & FI_MULTI_RECV != 0 {
            // One that named a source would hold up the receives behind it that name others.
            Code::INVALID.unless(ready.parts.region().is_some() && ready.from.is_none())?;
            self.enqueue(ready)
        } else if ready.flags & FI_PEEK != 0 {
            self.peek(ready)
        } else {
            Code::BAD_FLAGS.unless(ready.flags & FI_CLAIM != 0)?;
            let claim = lock(&self.receives).claims.remove(&ready.context).ok_or(Code::INVALID)?;
            self.receive_claimed(claim, ready);
            Ok(())
        }
    }

    fn receive_claimed(&self, claim: Claim, Ready { parts, context, flags, .. }: Ready) {
        let parts = if flags & FI_DISCARD == 0 { parts } else { Parts::NONE };
        let operation = Operation::new(context, flags, parts.len());
        self.engine.with(|pml| pml.receive_claimed(claim, parts.into_receive(), Some(operation)));
    }

    fn peek(&self, ready @ Ready { from, pattern, context, flags, .. }: Ready) -> Result<()> {
        Code::INVALID.unless(flags & FI_CLAIM == 0 || context != 0)?;
        // It need not poll, since reading its entry will.
        let probed = self.engine.with(|pml| {
            let status = pml.probe(from, pattern, false)?;
            Some((status, (flags & (FI_CLAIM | FI_DISCARD) != 0).then(|| pml.claim(pattern)).flatten()))
        });
        let entry = Entry { context, ..Entry::default() };
        match probed {
            Some((_, Some(claim))) if flags & FI_DISCARD != 0 => self.receive_claimed(claim, ready),
            Some((status, claim)) => {
                lock(&self.receives).claims.extend(claim.map(|claim| (context, claim)));
                self.report(entry, flags, usize::MAX, status);
            }
            None => {
                let fault = Fault { code: Code(libc::ENOMSG), overflow: 0, words: c"no message matches".into() };
                self.tell(Entry { flags: FI_RECV | FI_TAGGED, ..entry }, flags, Some(Box::new(fault)));
            }
        }
        Ok(())
    }

    fn enqueue(&self, ready: Ready) -> Result<()> {
        let mut receives = lock(&self.receives);
        receives.backlog.push_back(ready);
        if receives.backlog.len() == 1 {
            self.advance(&mut receives);
        }
        Ok(())
    }

    /// Posts the backlog, up to a buffer for many messages. None of it is posted yet.
    fn advance(&self, Receives { backlog, .. }: &mut Receives) {
        while let Some(plain) = backlog.pop_front_if(|ready| ready.flags & FI_MULTI_RECV == 0) {
            self.post(plain);
        }
        if let Some(first) = backlog.front() {
            self.post(Ready { parts: first.parts.clone(), ..*first });
        }
        self.has_backlog.store(!backlog.is_empty(), Relaxed);
    }

    /// The first buffer of the backlog has taken a message, or has failed.
    pub fn packed(&self, flags: u64, room: usize, status: Status) {
        let mut receives = lock(&self.receives);
        let least_room = receives.least_room.max(1);
        let first = receives.backlog.front_mut().expect("it stays there while it is posted");
        let mut entry = Entry { context: first.context, buffer: first.parts.address(), ..Entry::default() };
        first.parts.skip(status.len.next_multiple_of(ALIGNMENT));
        if status.outcome != Outcome::Done || first.parts.len() < least_room {
            entry.flags = FI_MULTI_RECV;
            receives.backlog.pop_front();
        }
        self.report(entry, flags, room, status);
        self.advance(&mut receives);
    }

    /// Cancels the receive with this context, if it waits in the backlog. The first there may have just taken a
    /// message, and is then given back with that.
    pub fn withdraw(&self, context: usize) -> bool {
        let backlog = &mut lock(&self.receives).backlog;
        let Some(at) = backlog.iter().position(|ready| ready.context == context) else { return false };
        if at == 0 {
            backlog[0].parts.shorten_to_nothing();
            self.engine.with(|pml| pml.cancel_where(1, |operation| operation.context == context));
        } else if let Some(Ready { flags, .. }) = backlog.remove(at) {
            let entry = Entry { context, flags: flags & FI_MULTI_RECV, ..Entry::default() };
            self.report(entry, flags, 0, Status::empty(Outcome::Cancelled));
        }
        true
    }
}
