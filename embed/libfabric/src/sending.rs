//! Sends.

use std::sync::atomic::Ordering::Relaxed;

use estafet_engine::{Envelope, MatchInfo, Mode, PeerId, Rank, Tag};
use estafet_sys::fabric::*;

use crate::buffer::Buffer;
use crate::code::{Code, Result};
use crate::endpoint::{Endpoint, SYNCHRONOUS};
use crate::operation::{COST_OF_A_COPY, Held, context_of};
use crate::queue::Entry;

pub const LONGEST_INJECTED: usize = 16 << 10;
/// Beyond this many bytes of injected messages that are waiting to leave, a sender is told to try again.
const MOST_COPIED: usize = 64 << 20;
pub const SEND_FLAGS: u64 =
    FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_MORE | FI_REMOTE_CQ_DATA | SYNCHRONOUS;

pub struct Send {
    pub buffer: Buffer,
    pub to: fi_addr_t,
    pub tag: u64,
    pub data: u64,
    pub context: usize,
    /// With its kind.
    pub flags: u64,
}

impl Endpoint {
    #[inline(always)]
    pub fn send(&self, Send { buffer, to, tag, data, context, flags }: Send) -> Result<()> {
        Code(libc::EMSGSIZE).unless(flags & FI_INJECT == 0 || buffer.len() <= LONGEST_INJECTED)?;
        let peer = self.peer(to)?;
        let flags = flags | FI_SEND;
        let envelope = Envelope::new(context_of(flags), Rank::OF_LINK, Tag(tag as i64));
        let info = MatchInfo { envelope, data: (flags & FI_REMOTE_CQ_DATA != 0).then_some(data) };
        if let Some(region) = buffer.region().filter(|_| flags & (SYNCHRONOUS | FI_TRANSMIT_COMPLETE) == 0)
            && self.engine().inject(peer, info, region.readable().bytes())
        {
            let entry = Entry { context, flags: flags & (FI_SEND | FI_MSG | FI_TAGGED), ..Entry::default() };
            self.reporter.write(entry, flags, None);
            return Ok(());
        }
        self.start_send(peer, info, buffer, context, flags)
    }

    #[inline(never)]
    fn start_send(&self, peer: PeerId, info: MatchInfo, buffer: Buffer, context: usize, flags: u64) -> Result<()> {
        let mut operation = self.reporter.operation(context, flags, 0);
        let buffer = if flags & FI_INJECT == 0 {
            buffer.into_send()
        } else {
            Code::AGAIN.unless(self.reporter.copied.load(Relaxed) < MOST_COPIED)?;
            self.reporter.copied.fetch_add(buffer.len() + COST_OF_A_COPY, Relaxed);
            let (copy, buffer) = buffer.copy();
            operation.held = Held::Copy(copy);
            buffer
        };
        let mode = match flags {
            _ if flags & SYNCHRONOUS != 0 => Mode::Synchronous,
            _ if flags & FI_TRANSMIT_COMPLETE != 0 => Mode::Acknowledged,
            _ => Mode::Standard,
        };
        self.engine().start_send(peer, info, buffer, mode, Some(operation), drop);
        // No completion may follow, so the caller can take it for sent.
        if flags & (FI_INJECT | FI_MORE) == FI_INJECT {
            self.engine().flush();
        }
        Ok(())
    }
}
