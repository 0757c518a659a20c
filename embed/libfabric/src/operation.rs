//! What becomes of an operation: an entry in a queue, and a count.
#![expect(unsafe_code)]

use std::collections::HashSet;
use std::ffi::CString;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use estafet_engine::api::{Error, PeerErrorKind};
use estafet_engine::{Completion, Context, Engine, Outcome, PeerId, RegionMut, Runnable, Status, lock, notice};
use estafet_sys::fabric::*;

use crate::code::Code;
use crate::counter::Counter;
use crate::queue::{Entry, ErrorEntry, Queue};

/// In an operation's flags, beside libfabric's: its success gets no entry, however the queue is bound.
pub const SILENT: u64 = 1 << 63;
/// What an injected message that has to wait costs beyond its bytes.
pub const COST_OF_A_COPY: usize = 256;

/// The context in which the messages of an operation with these flags are matched.
#[inline]
pub fn context_of(flags: u64) -> Context {
    Context((flags & FI_TAGGED != 0).into())
}

/// Where one direction's operations are reported.
#[derive(Clone, Default)]
pub struct Reports {
    pub queue: Option<Arc<Queue>>,
    /// A success gets an entry only if it asks for one.
    pub is_selective: bool,
    pub counter: Option<Arc<Counter>>,
}

/// An engine, and where its operations are reported.
pub struct Reporter {
    pub engine: Engine<Operation>,
    /// For sends and for receives, once the endpoint is enabled.
    pub reports: OnceLock<[Reports; 2]>,
    /// The bytes of the injected messages that are waiting to leave. Relaxed: it guards no other memory.
    pub copied: AtomicUsize,
    /// Nothing is reported any more. Relaxed: only the thread that closes still runs operations.
    pub is_closed: AtomicBool,
    /// The peers whose loss has been printed.
    printed: Mutex<HashSet<PeerId>>,
}

/// What an operation owns until it ends.
pub enum Held {
    Nothing,
    /// What an injected message is sent from.
    Copy(Vec<u8>),
    /// Where in a multi-receive its message goes, and a share in that buffer. The last share releases the buffer.
    Part(usize, Arc<()>),
}

/// A request that an engine has.
pub struct Operation {
    reporter: NonNull<Reporter>,
    pub context: usize,
    /// As given, with its direction and its kind.
    pub flags: u64,
    /// The bytes that a receive has room for.
    room: usize,
    pub held: Held,
}

// SAFETY: a reporter is `Sync`, and this only reads it.
unsafe impl Send for Operation {}

impl Completion for Operation {
    fn for_part(&self, part: RegionMut) -> Self {
        let Held::Part(_, share) = &self.held else { unreachable!("a multi-receive holds a share") };
        Self { room: part.capacity(), held: Held::Part(part.start().addr(), Arc::clone(share)), ..*self }
    }
}

impl Runnable for Operation {
    #[inline(always)]
    fn run(self, status: Status) {
        // SAFETY: it is run inside a call to its reporter's engine, and a reporter stays in its `Arc`.
        let reporter = unsafe { self.reporter.as_ref() };
        let mut entry = Entry { context: self.context, ..Entry::default() };
        match self.held {
            Held::Nothing => {}
            Held::Copy(copy) => _ = reporter.copied.fetch_sub(copy.len() + COST_OF_A_COPY, Relaxed),
            Held::Part(address, share) => {
                entry.buffer = address;
                entry.flags = if Arc::into_inner(share).is_some() { FI_MULTI_RECV } else { 0 };
            }
        }
        if !reporter.is_closed.load(Relaxed) {
            reporter.report(entry, self.flags, self.room, status);
        }
    }
}

impl Reporter {
    pub fn new(engine: Engine<Operation>) -> Arc<Self> {
        Arc::new(Self {
            engine,
            reports: OnceLock::new(),
            copied: 0.into(),
            is_closed: false.into(),
            printed: Mutex::default(),
        })
    }

    /// An operation to give to this reporter's engine, and to no other.
    #[inline]
    pub fn operation(self: &Arc<Self>, context: usize, flags: u64, room: usize) -> Operation {
        Operation { reporter: NonNull::from(&**self), context, flags, room, held: Held::Nothing }
    }

    /// Reports the end of an operation that had these `flags`. `entry` has what the status does not tell.
    #[inline(always)]
    pub fn report(&self, mut entry: Entry, flags: u64, room: usize, mut status: Status) {
        entry.flags |= flags & (FI_SEND | FI_RECV | FI_MSG | FI_TAGGED);
        if flags & FI_RECV != 0 {
            let Status { info, len, .. } = status;
            entry.len = len.min(room);
            entry.data = info.data.unwrap_or(0);
            entry.tag = info.envelope.tag().0 as u64;
            entry.flags |= if info.data.is_some() { FI_REMOTE_CQ_DATA } else { 0 };
            if flags & FI_DISCARD != 0 && status.outcome == Outcome::Truncated {
                entry.len = len;
                status.outcome = Outcome::Done;
            }
        }
        self.write(entry, flags, (status.outcome != Outcome::Done).then(|| self.error(&status, room)));
    }

    /// Adds the entry to the queue, if it is wanted there, and counts it.
    #[inline(always)]
    pub fn write(&self, entry: Entry, flags: u64, error: Option<Box<ErrorEntry>>) {
        let Some(reports) = self.reports.get() else { return };
        let reports = &reports[usize::from(flags & FI_RECV != 0)];
        let has_failed = error.is_some();
        let is_wanted = flags & SILENT == 0 && (!reports.is_selective || flags & FI_COMPLETION != 0);
        if let Some(queue) =
            reports.queue.as_ref().filter(|_| is_wanted || has_failed || entry.flags & FI_MULTI_RECV != 0)
        {
            queue.push(entry, error);
        }
        if let Some(counter) = reports.counter.as_ref().filter(|_| flags & FI_PEEK == 0) {
            counter.add(has_failed, 1);
        }
    }

    #[cold]
    fn error(&self, status: &Status, room: usize) -> Box<ErrorEntry> {
        let error = self.engine.error(status, room).expect("it has not succeeded");
        if let Outcome::Failed(peer) | Outcome::Declined(peer) = status.outcome
            && lock(&self.printed).insert(peer)
        {
            // Hosts show only the number.
            notice(&self.engine.address().name, &error);
        }
        let (code, text) = match &error {
            Error::Truncated { .. } => (FI_ETRUNC as _, format!("{} bytes do not fit into {room}", status.len)),
            Error::Peer(lost) if lost.kind() == PeerErrorKind::Unreachable => (libc::EHOSTUNREACH, error.to_string()),
            Error::Peer(_) => (libc::ECONNRESET, error.to_string()),
            _ => (libc::ECANCELED, error.to_string()),
        };
        let overflow = if status.outcome == Outcome::Truncated { status.len - room } else { 0 };
        Box::new(ErrorEntry { code: Code(code), overflow, text: CString::new(text).unwrap_or_default() })
    }
}
