//! What becomes of an operation: an entry in a queue, and a count.

use std::ffi::CString;
use std::sync::atomic::Ordering::Relaxed;

use estafet::engine::{Completion, Context, Outcome, Runnable, Status, lock, notice};
use estafet::{Error, PeerErrorKind};
use estafet_sys::fabric::*;

use crate::Code;
use crate::endpoint::Endpoint;
use crate::queue::{Entry, Fault};

/// In an operation's flags, beside libfabric's: its success gets no entry, however the queue is bound.
pub const SILENT: u64 = 1 << 63;
/// What an injected message that has to wait costs beyond its bytes.
pub const COST_OF_A_COPY: usize = 256;

/// The context in which the messages of an operation with these flags are matched.
#[inline]
pub fn context_of(flags: u64) -> Context {
    Context((flags & FI_TAGGED != 0).into())
}

/// A request that the engine has.
pub struct Operation {
    pub context: usize,
    /// As given, with its direction and its kind.
    pub flags: u64,
    /// The bytes that a receive has room for.
    pub room: usize,
    /// What an injected message is sent from.
    pub copy: Option<Vec<u8>>,
}

impl Operation {
    #[inline]
    pub fn new(context: usize, flags: u64, room: usize) -> Self {
        Self { context, flags, room, copy: None }
    }
}

impl Completion for Operation {
    fn is_standing(&self) -> bool {
        self.flags & FI_MULTI_RECV != 0
    }
}

impl Runnable for Operation {
    /// Only the wait of a closing endpoint comes here, and nobody is left to tell. Polls use [`Endpoint::finish`].
    fn run(self, _: Status) {}
}

impl Endpoint {
    #[inline(always)]
    pub fn finish(&self, Operation { context, flags, room, copy }: Operation, status: Status) {
        if let Some(copy) = copy {
            self.copied.fetch_sub(copy.len() + COST_OF_A_COPY, Relaxed);
        }
        if flags & FI_MULTI_RECV != 0 {
            self.packed(flags, room, status);
        } else {
            self.report(Entry { context, ..Entry::default() }, flags, room, status);
        }
    }

    /// Tells of the end of an operation that had these `flags`. `entry` has what the status does not tell.
    #[inline(always)]
    pub fn report(&self, mut entry: Entry, flags: u64, room: usize, mut status: Status) {
        entry.flags |= flags & (FI_SEND | FI_RECV | FI_MSG | FI_TAGGED);
        if flags & FI_RECV != 0 {
            let Status { label, len, .. } = status;
            (entry.len, entry.data, entry.tag) =
                (len.min(room), label.data.unwrap_or(0), label.envelope.tag().0 as u64);
            entry.flags |= if label.data.is_some() { FI_REMOTE_CQ_DATA } else { 0 };
            if flags & FI_DISCARD != 0 && status.outcome == Outcome::Truncated {
                (entry.len, status.outcome) = (len, Outcome::Done);
            }
        }
        self.tell(entry, flags, (status.outcome != Outcome::Done).then(|| self.fault(&status, room)));
    }

    #[inline(always)]
    pub fn tell(&self, entry: Entry, flags: u64, fault: Option<Box<Fault>>) {
        let Ok(bindings) = self.bindings() else { return };
        let (reports, has_failed) = (&bindings.reports[usize::from(flags & FI_RECV != 0)], fault.is_some());
        let is_wanted = flags & SILENT == 0 && (!reports.is_selective || flags & FI_COMPLETION != 0);
        if let Some(queue) =
            reports.queue.as_ref().filter(|_| is_wanted || has_failed || entry.flags & FI_MULTI_RECV != 0)
        {
            queue.push(entry, fault);
        }
        reports.counter.iter().filter(|_| flags & FI_PEEK == 0).for_each(|counter| counter.add(has_failed, 1));
    }

    #[cold]
    fn fault(&self, status: &Status, room: usize) -> Box<Fault> {
        let error = self.engine.error(status, room).expect("it has not succeeded");
        if let Outcome::Failed(peer) | Outcome::Declined(peer) = status.outcome
            && lock(&self.mourned).insert(peer)
        {
            // Hosts show only the number.
            notice(&self.engine.address().name, &error);
        }
        let (code, words) = match &error {
            Error::Truncated { .. } => (FI_ETRUNC as _, format!("{} bytes do not fit into {room}", status.len)),
            Error::Peer(lost) if lost.kind() == PeerErrorKind::Unreachable => (libc::EHOSTUNREACH, error.to_string()),
            Error::Peer(_) => (libc::ECONNRESET, error.to_string()),
            _ => (libc::ECANCELED, error.to_string()),
        };
        let overflow = if status.outcome == Outcome::Truncated { status.len - room } else { 0 };
        Box::new(Fault { code: Code(code), overflow, words: CString::new(words).unwrap_or_default() })
    }
}
