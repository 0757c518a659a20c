//! The C types, and what they stand for in the engine.

use std::ffi::c_void;
use std::ptr::NonNull;

use estafet_engine::{
    Completion, Context, Envelope, MatchInfo, Outcome, Pack, Pattern, Rank, ReceiveBuffer, Region, RegionMut,
    RequestId, Runnable, SendBuffer, Status, Tag, Unpack,
};

use crate::error::{bad_argument, estafet_code, non_null};
use crate::layout::{STRIDED, estafet_strided};

/// As a receive's source and as its peer: any.
pub const ESTAFET_ANY_SOURCE: u32 = 0xffff_ffff;
/// As a receive's tag: any that is not negative.
pub const ESTAFET_ANY_TAG: i64 = -0x7fff_ffff_ffff_ffff;

/// What a message is matched by.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct estafet_envelope {
    pub context: u32,
    /// The sender's rank in that context, which is below `ESTAFET_ANY_SOURCE`.
    pub source: u32,
    pub tag: i64,
}

impl estafet_envelope {
    #[inline(always)]
    pub fn info(self) -> MatchInfo {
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

/// Whether `len` bytes can be at `data`.
#[inline(always)]
pub fn is_memory(data: *const c_void, len: usize) -> bool {
    len == 0 || (!data.is_null() && len <= isize::MAX as usize)
}

/// A message's bytes, or room for them.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct estafet_buffer {
    /// The bytes, or the first argument of `convert`.
    pub data: *mut c_void,
    pub len: usize,
    /// If not null, it packs the next `len` bytes of a send into `bytes`, or unpacks those of a
    /// receive from there. It runs on any thread that calls Estafet, and must not do so itself.
    pub convert: Option<unsafe extern "C" fn(data: *mut c_void, bytes: *mut c_void, len: usize)>,
}

/// The buffer for strided data. `strided` must last only until the call that takes the buffer returns. Unlike a
/// `convert` of the caller's, it lets a transfer go on in the background, and moves long blocks without packing.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_strided_buffer(strided: *const estafet_strided) -> estafet_buffer {
    estafet_buffer { data: strided.cast_mut().cast(), len: 0, convert: Some(STRIDED) }
}

struct Converter(unsafe extern "C" fn(*mut c_void, *mut c_void, usize), *mut c_void);

// SAFETY: callers are told that callbacks run on any thread that uses the endpoint.
unsafe impl Send for Converter {}

impl Pack for Converter {
    fn pack(&mut self, into: &mut [u8]) {
        // SAFETY: the owner gave this function for this argument, and `into` has that many bytes.
        unsafe { self.0(self.1, into.as_mut_ptr().cast(), into.len()) }
    }
}

impl Unpack for Converter {
    fn unpack(&mut self, from: &[u8]) {
        // SAFETY: the owner gave this function for this argument, and a receive's converter only reads.
        unsafe { self.0(self.1, from.as_ptr().cast_mut().cast(), from.len()) }
    }
}

impl estafet_buffer {
    /// A copy, since a callback may free the original before the call has returned.
    #[inline(always)]
    pub unsafe fn checked(buffer: *const Self) -> Result<Self, estafet_code> {
        // SAFETY: `buffer` is null or valid.
        let buffer = *non_null(unsafe { buffer.as_ref() }, "buffer")?;
        if is_memory(if buffer.convert.is_some() { NonNull::dangling().as_ptr() } else { buffer.data }, buffer.len) {
            return Ok(buffer);
        }
        Err(bad_argument("`buffer.data` is null, or `buffer.len` is longer than any memory"))
    }

    #[inline(always)]
    pub unsafe fn to_send(self) -> Result<SendBuffer, estafet_code> {
        Ok(match self.convert {
            // SAFETY: the caller leaves the bytes alone until the send has ended.
            None => SendBuffer::Contiguous(unsafe { Region::new(self.data.cast(), self.len) }),
            Some(convert) if std::ptr::fn_addr_eq(convert, STRIDED) => {
                // SAFETY: `estafet_strided_buffer` has made it, and the caller leaves the bytes alone.
                unsafe { estafet_strided::readable(self.data.cast()) }?.into()
            }
            Some(convert) => SendBuffer::Packed(self.len, Box::new(Converter(convert, self.data))),
        })
    }

    /// A receive's buffer, if it is in one piece.
    #[inline(always)]
    pub unsafe fn region(&self) -> Option<RegionMut> {
        // SAFETY: the caller leaves the bytes alone until the receive has ended.
        (self.convert.is_none() && is_memory(self.data, self.len))
            .then(|| unsafe { RegionMut::new(self.data.cast(), self.len) })
    }

    #[inline(always)]
    pub unsafe fn to_receive(self) -> Result<ReceiveBuffer, estafet_code> {
        Ok(match self.convert {
            // SAFETY: the caller leaves the bytes alone until the receive has ended.
            None => ReceiveBuffer::Contiguous(unsafe { RegionMut::new(self.data.cast(), self.len) }),
            Some(convert) if std::ptr::fn_addr_eq(convert, STRIDED) => {
                // SAFETY: `estafet_strided_buffer` has made it, and the caller leaves the bytes alone.
                ReceiveBuffer::Strided(unsafe { estafet_strided::writable(self.data.cast()) }?)
            }
            Some(convert) => ReceiveBuffer::Packed(self.len, Box::new(Converter(convert, self.data))),
        })
    }
}

/// The result of an operation. `estafet_explain` describes a failure.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct estafet_status {
    pub code: estafet_code,
    /// The one that is lost, or has declined.
    pub peer: u32,
    pub source: u32,
    pub tag: i64,
    /// The whole message's, even if it was truncated.
    pub len: usize,
}

impl From<Status> for estafet_status {
    #[inline(always)]
    fn from(Status { info: MatchInfo { envelope, .. }, len, outcome }: Status) -> Self {
        if outcome != Outcome::Done {
            std::hint::cold_path();
        }
        let (code, peer) = match outcome {
            Outcome::Done => (estafet_code::ESTAFET_OK, 0),
            Outcome::Truncated => (estafet_code::ESTAFET_TRUNCATED, 0),
            Outcome::Cancelled => (estafet_code::ESTAFET_CANCELLED, 0),
            Outcome::Declined(peer) => (estafet_code::ESTAFET_DECLINED, peer.0),
            Outcome::Failed(peer) => (estafet_code::ESTAFET_PEER_LOST, peer.0),
        };
        Self { code, peer, source: envelope.source().0, tag: envelope.tag().0, len }
    }
}

/// It stays where it is, such as in the caller's own request, until it has been told of its operation's end, once.
#[repr(C)]
pub struct estafet_callback {
    /// Runs on a thread that has called Estafet, with no lock held. It may call Estafet, wait, and free this.
    pub run: Option<unsafe extern "C" fn(callback: *mut estafet_callback, status: *const estafet_status)>,
    /// Estafet leaves it alone.
    pub user_data: *mut c_void,
    /// A short cut, or null. It may be offered a success first, under Estafet's lock or by the call that starts the
    /// operation, and may only store to memory. If it returns true, `run` is not called.
    pub record:
        Option<unsafe extern "C" fn(callback: *mut estafet_callback, source: u32, tag: i64, len: usize) -> bool>,
    /// Set by Estafet, for `estafet_cancel`. It is stale once the request has ended.
    pub request: u64,
}

/// A callback whose `run` is not null.
#[derive(Clone, Copy)]
pub struct Callback(NonNull<estafet_callback>);

impl Callback {
    #[inline(always)]
    pub unsafe fn new(callback: Option<NonNull<estafet_callback>>) -> Option<Self> {
        // SAFETY: a callback that is not null stays valid until it has run.
        callback.filter(|callback| unsafe { (*callback.as_ptr()).run }.is_some()).map(Self)
    }

    #[inline(always)]
    pub unsafe fn checked(callback: Option<NonNull<estafet_callback>>) -> Result<Self, estafet_code> {
        // SAFETY: `new` has the same requirements as this function.
        non_null(unsafe { Self::new(Some(non_null(callback, "callback")?)) }, "callback.run")
    }

    /// Tells the caller what to cancel. The engine's lock must be held: after that, the callback may be gone.
    #[inline(always)]
    pub unsafe fn set_request(self, request: RequestId) {
        // SAFETY: it lives until it has run, and it cannot run while the lock is held.
        unsafe { (*self.0.as_ptr()).request = request.to_bits() };
    }

    /// Tells of the end of an operation that is no message. The text of a failure becomes this thread's last error.
    pub fn run_with(self, outcome: estafet_engine::api::Result<()>) {
        let code = outcome.map_or_else(estafet_code::from, |()| estafet_code::ESTAFET_OK);
        self.run_with_status(&estafet_status { code, peer: 0, source: 0, tag: 0, len: 0 });
    }

    #[inline(always)]
    fn run_with_status(self, status: &estafet_status) {
        // SAFETY: the callback has not run yet, so it is still valid.
        unsafe {
            if let Some(run) = (*self.0.as_ptr()).run {
                run(self.0.as_ptr(), status);
            }
        }
    }
}

// SAFETY: callers are told that callbacks run on any thread that uses the endpoint.
unsafe impl Send for Callback {}

impl Completion for Callback {
    #[inline(always)]
    fn record(self, Status { info: MatchInfo { envelope, .. }, len, outcome }: Status) -> Result<(), Self> {
        // SAFETY: the callback has not run yet, so it is still valid.
        let record = unsafe { (*self.0.as_ptr()).record }.filter(|_| outcome == Outcome::Done);
        // SAFETY: the callback has not run yet, so it is still valid.
        let recorded =
            record.is_some_and(|record| unsafe { record(self.0.as_ptr(), envelope.source().0, envelope.tag().0, len) });
        if recorded { Ok(()) } else { Err(self) }
    }
}

impl Runnable for Callback {
    #[inline(always)]
    fn run(self, status: Status) {
        self.run_with_status(&status.into());
    }
}
