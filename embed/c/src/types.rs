//! The C types, and what they stand for in the engine.

use std::ffi::c_void;

use estafet::engine::{
    Completion, Context, Envelope, Label, Outcome, Pack, Pattern, PeerId, Rank, ReceiveBuffer, Region, RegionMut,
    Runnable, SendBuffer, Status, Tag, Unpack,
};

/// As a receive's source and as its peer: any.
pub const ESTAFET_ANY_SOURCE: u32 = 0xffff_ffff;
/// As a receive's tag: any that is not negative.
pub const ESTAFET_ANY_TAG: i64 = -0x7fff_ffff_ffff_ffff;

/// What a message is matched by.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct estafet_envelope {
    pub context: u32,
    /// The sender's rank in that context.
    pub source: u32,
    pub tag: i64,
}

impl estafet_envelope {
    #[inline(always)]
    pub fn label(self) -> Label {
        Envelope::new(Context(self.context), Rank(self.source), Tag(self.tag)).into()
    }

    /// The pattern of a receive without wildcards, whose mask is a constant.
    #[inline(always)]
    pub fn exact(self) -> Pattern {
        Pattern::new(Context(self.context), Some(Rank(self.source)), Some(Tag(self.tag)))
    }

    #[inline(always)]
    pub fn pattern(self) -> Pattern {
        let source = (self.source != ESTAFET_ANY_SOURCE).then_some(Rank(self.source));
        Pattern::new(Context(self.context), source, (self.tag != ESTAFET_ANY_TAG).then_some(Tag(self.tag)))
    }
}

#[inline(always)]
pub fn source_peer(peer: u32) -> Option<PeerId> {
    (peer != ESTAFET_ANY_SOURCE).then_some(PeerId(peer))
}

/// A message's bytes, or room for them.
#[repr(C)]
pub struct estafet_buffer {
    /// The bytes, or the first argument of `convert`.
    pub data: *mut c_void,
    pub len: usize,
    /// If not null, it packs the next `len` bytes of a send into `bytes`, or unpacks those of a
    /// receive from there. It must not call Estafet.
    pub convert: Option<unsafe extern "C" fn(data: *mut c_void, bytes: *mut c_void, len: usize)>,
}

struct Converter(unsafe extern "C" fn(*mut c_void, *mut c_void, usize), *mut c_void);

// SAFETY: callers are told that callbacks run on any thread that uses the endpoint.
unsafe impl Send for Converter {}

impl Pack for Converter {
    fn pack(&mut self, into: &mut [u8]) {
        // SAFETY: this is the call that the buffer's owner asked for.
        unsafe { self.0(self.1, into.as_mut_ptr().cast(), into.len()) }
    }
}

impl Unpack for Converter {
    fn unpack(&mut self, from: &[u8]) {
        // SAFETY: as above. A receive's converter only reads.
        unsafe { self.0(self.1, from.as_ptr().cast_mut().cast(), from.len()) }
    }
}

impl estafet_buffer {
    #[inline(always)]
    pub unsafe fn to_send(&self) -> SendBuffer {
        match self.convert {
            // SAFETY: the caller leaves the bytes alone until the send has ended.
            None => SendBuffer::Contiguous(unsafe { Region::new(self.data.cast(), self.len) }),
            Some(convert) => SendBuffer::Packed(self.len, Box::new(Converter(convert, self.data))),
        }
    }

    /// A receive's buffer, if it is in one piece.
    #[inline(always)]
    pub unsafe fn region(&self) -> Option<RegionMut> {
        // SAFETY: the caller leaves the bytes alone until the receive has ended.
        self.convert.is_none().then(|| unsafe { RegionMut::new(self.data.cast(), self.len) })
    }

    #[inline(always)]
    pub unsafe fn to_receive(&self) -> ReceiveBuffer {
        match self.convert {
            // SAFETY: the caller leaves the bytes alone until the receive has ended.
            None => ReceiveBuffer::Contiguous(unsafe { RegionMut::new(self.data.cast(), self.len) }),
            Some(convert) => ReceiveBuffer::Packed(self.len, Box::new(Converter(convert, self.data))),
        }
    }
}

/// How an operation ended.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub enum estafet_outcome {
    ESTAFET_DONE,
    ESTAFET_TRUNCATED,
    ESTAFET_CANCELLED,
    /// `peer` will never receive the message.
    ESTAFET_DECLINED,
    /// `peer` is lost.
    ESTAFET_FAILED,
    /// It never began, since it would have waited too deep inside other waits.
    ESTAFET_TOO_DEEP,
}

/// The result of an operation. `estafet_explain` puts a failure into words.
#[repr(C)]
pub struct estafet_status {
    pub outcome: estafet_outcome,
    pub peer: u32,
    pub source: u32,
    pub tag: i64,
    /// The whole message's, even if it was truncated.
    pub len: usize,
}

impl estafet_status {
    pub const fn empty(outcome: estafet_outcome) -> Self {
        Self { outcome, peer: 0, source: 0, tag: 0, len: 0 }
    }
}

impl From<Status> for estafet_status {
    #[inline(always)]
    fn from(Status { label: Label { envelope, .. }, len, outcome }: Status) -> Self {
        if outcome != Outcome::Done {
            std::hint::cold_path();
        }
        let (outcome, peer) = match outcome {
            Outcome::Done => (estafet_outcome::ESTAFET_DONE, 0),
            Outcome::Truncated => (estafet_outcome::ESTAFET_TRUNCATED, 0),
            Outcome::Cancelled => (estafet_outcome::ESTAFET_CANCELLED, 0),
            Outcome::Declined(peer) => (estafet_outcome::ESTAFET_DECLINED, peer.0),
            Outcome::Failed(peer) => (estafet_outcome::ESTAFET_FAILED, peer.0),
        };
        Self { outcome, peer, source: envelope.source().0, tag: envelope.tag().0, len }
    }
}

/// Lives in the caller's own request until it has been told of its end, once.
#[repr(C)]
pub struct estafet_callback {
    /// Called from a poll or a wait, with no lock held.
    pub run: unsafe extern "C" fn(callback: *mut estafet_callback, status: *const estafet_status),
    /// If not null, it may be offered a success first, even in the middle of a poll. It may
    /// only store to memory. If it returns true, `run` is not called.
    pub record:
        Option<unsafe extern "C" fn(callback: *mut estafet_callback, source: u32, tag: i64, len: usize) -> bool>,
    /// Set by Estafet, for `estafet_cancel`. It is stale once the request has ended.
    pub request: u64,
}

pub struct Callback(pub std::ptr::NonNull<estafet_callback>);

// SAFETY: callers are told that callbacks run on any thread that uses the endpoint.
unsafe impl Send for Callback {}

impl Completion for Callback {
    #[inline(always)]
    fn record(self, Status { label: Label { envelope, .. }, len, outcome }: Status) -> Result<(), Self> {
        // SAFETY: the caller keeps it until it has been told.
        let record = unsafe { (*self.0.as_ptr()).record }.filter(|_| outcome == Outcome::Done);
        // SAFETY: as above.
        let recorded =
            record.is_some_and(|record| unsafe { record(self.0.as_ptr(), envelope.source().0, envelope.tag().0, len) });
        if recorded { Ok(()) } else { Err(self) }
    }
}

impl Runnable for Callback {
    #[inline(always)]
    fn run(self, status: Status) {
        if let Err(Self(callback)) = self.record(status) {
            // SAFETY: the caller keeps it until it has been told.
            unsafe { ((*callback.as_ptr()).run)(callback.as_ptr(), &status.into()) }
        }
    }
}
