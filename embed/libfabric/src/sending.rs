//! Sends.

use std::sync::atomic::Ordering::Relaxed;

use estafet::engine::{Envelope, Label, Mode, PeerId, Rank, Tag};
use estafet_sys::fabric::*;

use crate::calls::Parts;
use crate::endpoint::Endpoint;
use crate::operation::{COST_OF_A_COPY, Operation, context_of};
use crate::queue::Entry;
use crate::{Code, Result};

pub const LONGEST_INJECTED: usize = 16 << 10;
/// Beyond this many bytes of injected messages that are waiting to leave, a sender is told to try again.
const MOST_COPIED: usize = 64 << 20;
/// The engine hears of a delivery only by the match.
pub const SYNCHRONOUS: u64 = FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
pub const SEND_FLAGS: u64 =
    FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_MORE | FI_REMOTE_CQ_DATA | SYNCHRONOUS;

pub struct Send {
    pub parts: Parts,
    pub to: fi_addr_t,
    pub tag: u64,
    pub data: u64,
    pub context: usize,
    /// With its kind.
    pub flags: u64,
}

impl Endpoint {
    #[inline(always)]
    pub fn send(&self, Send { parts, to, tag, data, context, flags }: Send) -> Result<()> {
        Code(libc::EMSGSIZE).unless(flags & FI_INJECT == 0 || parts.len() <= LONGEST_INJECTED)?;
        let (peer, flags) = (self.peer(to)?, flags | FI_SEND);
        let envelope = Envelope::new(context_of(flags), Rank::OF_LINK, Tag(tag as i64));
        let label = Label { envelope, data: (flags & FI_REMOTE_CQ_DATA != 0).then_some(data) };
        if let Some(region) = parts.region().filter(|_| flags & SYNCHRONOUS == 0)
            && self.engine.with(
                #[inline(always)]
                |pml| pml.inject(peer, label, region.bytes()),
            )
        {
            if flags & FI_TRANSMIT_COMPLETE != 0 {
                self.engine.flush();
            }
            self.tell(
                Entry { context, flags: flags & (FI_SEND | FI_MSG | FI_TAGGED), ..Entry::default() },
                flags,
                None,
            );
            return Ok(());
        }
        self.start_send(peer, label, parts, Operation::new(context, flags, 0))
    }

    #[inline(never)]
    fn start_send(&self, peer: PeerId, label: Label, mut parts: Parts, mut operation: Operation) -> Result<()> {
        if operation.flags & FI_INJECT != 0 {
            Code::AGAIN.unless(self.copied.load(Relaxed) < MOST_COPIED)?;
            self.copied.fetch_add(parts.len() + COST_OF_A_COPY, Relaxed);
            parts = parts.copy_for(&mut operation);
        }
        let mode = if operation.flags & SYNCHRONOUS == 0 { Mode::Standard } else { Mode::Synchronous };
        self.engine.with(|pml| pml.send(peer, label, parts.into_send(), mode, Some(operation)));
        Ok(())
    }
}
