//! Receives, peeks and claims.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use estafet_engine::{Claim, Pattern, Probe, Rank, Tag, lock};
use estafet_sys::fabric::*;

use crate::buffer::Buffer;
use crate::code::{Code, Result};
use crate::endpoint::Endpoint;
use crate::operation::{Held, context_of};
use crate::queue::{Entry, ErrorEntry};

pub const RECEIVE_FLAGS: u64 = FI_COMPLETION | FI_MORE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;

pub struct Receive {
    pub buffer: Buffer,
    pub from: fi_addr_t,
    pub tag: u64,
    pub ignore: u64,
    pub context: usize,
    /// With its kind.
    pub flags: u64,
}

impl Endpoint {
    #[inline(always)]
    pub fn receive(&self, Receive { buffer, from, tag, ignore, context, flags }: Receive) -> Result<()> {
        self.vector()?;
        let is_claimed = flags & (FI_CLAIM | FI_PEEK) == FI_CLAIM;
        let is_directed = from != fi_addr_t::MAX && self.capabilities & FI_DIRECTED_RECV != 0 && !is_claimed;
        let from = is_directed.then(|| self.peer(from)).transpose()?;
        let pattern = Pattern::ignoring(context_of(flags), from.map(|peer| Rank(peer.0)), Tag(tag as i64), ignore);
        let flags = flags | FI_RECV;
        if flags & (FI_PEEK | FI_CLAIM | FI_DISCARD | FI_MULTI_RECV) != 0 {
            let probe = Probe { from, pattern, claims: flags & (FI_CLAIM | FI_DISCARD) != 0 };
            return self.receive_specially(probe, buffer, context, flags);
        }
        let operation = self.reporter.operation(context, flags, buffer.len());
        self.engine().start_receive(from, pattern, buffer.into_receive(), Some(operation), drop);
        Ok(())
    }

    #[inline(never)]
    fn receive_specially(&self, probe: Probe, buffer: Buffer, context: usize, flags: u64) -> Result<()> {
        if flags & FI_MULTI_RECV != 0 {
            let region = buffer.region().filter(|_| probe.from.is_none()).ok_or(Code::INVALID)?;
            let mut operation = self.reporter.operation(context, flags, 0);
            operation.held = Held::Part(region.start().addr(), Arc::new(()));
            self.engine().start_multi_receive(probe.pattern, region, self.least_room.load(Relaxed), operation);
        } else if flags & FI_PEEK != 0 {
            Code::INVALID.unless(flags & FI_CLAIM == 0 || context != 0)?;
            self.peek(probe, context, flags);
        } else {
            Code::BAD_FLAGS.unless(flags & FI_CLAIM != 0)?;
            let claim = lock(&self.claims).remove(&context).ok_or(Code::INVALID)?;
            self.receive_claimed(claim, buffer, context, flags);
        }
        Ok(())
    }

    fn receive_claimed(&self, claim: Claim, buffer: Buffer, context: usize, flags: u64) {
        let operation = self.reporter.operation(context, flags, buffer.len());
        self.engine().start_claimed(claim, buffer.into_receive(), operation, drop);
    }

    /// It need not poll, since reading its entry will.
    fn peek(&self, probe: Probe, context: usize, flags: u64) {
        let entry = Entry { context, ..Entry::default() };
        match self.engine().peek(probe) {
            Some((_, Some(claim))) if flags & FI_DISCARD != 0 => {
                self.receive_claimed(claim, Buffer::empty(), context, flags)
            }
            Some((status, claim)) => {
                lock(&self.claims).extend(claim.map(|claim| (context, claim)));
                self.reporter.report(entry, flags, usize::MAX, status);
            }
            None => {
                let error = ErrorEntry { code: Code(libc::ENOMSG), overflow: 0, text: c"no message matches".into() };
                self.reporter.write(Entry { flags: FI_RECV | FI_TAGGED, ..entry }, flags, Some(Box::new(error)));
            }
        }
    }
}
