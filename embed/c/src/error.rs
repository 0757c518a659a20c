//! Codes, and the words that go with them.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::fmt::Display;

use estafet_engine::api::Error;
use estafet_engine::{Outcome, PeerId, Status, notice};

use crate::endpoint::estafet_endpoint;
use crate::types::estafet_status;

/// How a call or an operation has ended. Later releases may add codes.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub enum estafet_code {
    ESTAFET_OK,
    /// The message was longer than the buffer, which holds its start.
    ESTAFET_TRUNCATED,
    ESTAFET_CANCELLED,
    /// The peer will never receive the message.
    ESTAFET_DECLINED,
    /// The peer is lost, or cannot be reached.
    ESTAFET_PEER_LOST,
    /// It would have waited too deep inside other waits, and has not begun.
    ESTAFET_TOO_DEEP,
    ESTAFET_TIMED_OUT,
    /// A probe has found nothing. That is no failure, and has no words.
    ESTAFET_NO_MESSAGE,
    ESTAFET_BAD_ARGUMENT,
    /// A parameter has a bad value, or a parameter file cannot be read.
    ESTAFET_BAD_PARAMETER,
    /// The ranks, or one of them, could not be found.
    ESTAFET_LAUNCHER_FAILED,
    /// The system has refused what an endpoint needs.
    ESTAFET_SYSTEM_FAILED,
}

pub use estafet_code::*;

thread_local! {
    static LAST: RefCell<CString> = RefCell::default();
}

#[cold]
pub fn fail(code: estafet_code, words: impl Display) -> estafet_code {
    // A thread that is ending has no use for them.
    let _ = LAST.try_with(|last| last.replace(CString::new(words.to_string().replace('\0', " ")).unwrap_or_default()));
    code
}

#[cold]
pub fn bad_argument(why: impl Display) -> estafet_code {
    fail(ESTAFET_BAD_ARGUMENT, format_args!("{why}; see estafet.h"))
}

impl From<Error> for estafet_code {
    #[cold]
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Parameter(_) => ESTAFET_BAD_PARAMETER,
            Error::Startup(_) => ESTAFET_LAUNCHER_FAILED,
            Error::Peer(_) => ESTAFET_PEER_LOST,
            Error::TimedOut => ESTAFET_TIMED_OUT,
            Error::NestedWait(_) => ESTAFET_TOO_DEEP,
            _ => ESTAFET_SYSTEM_FAILED,
        };
        fail(code, error)
    }
}

/// Runs the body of a function.
#[inline(always)]
pub fn code(body: impl FnOnce() -> Result<(), estafet_code>) -> estafet_code {
    body().err().unwrap_or(ESTAFET_OK)
}

/// The argument called `name`, unless it is null.
#[inline(always)]
pub fn given<T>(argument: Option<T>, name: &str) -> Result<T, estafet_code> {
    #[cold]
    fn null(name: &str) -> estafet_code {
        bad_argument(format_args!("`{name}` is null"))
    }
    argument.ok_or_else(|| null(name))
}

/// `None` for null.
pub unsafe fn text(string: *const c_char) -> Option<String> {
    // SAFETY: by the caller's word.
    (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) }.to_string_lossy().into())
}

/// Why the latest of this thread's calls that has failed did so. The text lasts until another does.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_last_error() -> *const c_char {
    LAST.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Puts a status into words, with the peer, the cause and the remedy. They become the last error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_explain(
    endpoint: Option<&estafet_endpoint>,
    status: *const estafet_status,
) -> *const c_char {
    // SAFETY: by the caller's word. It starts with its code, which is read as a number until it is known to be one.
    code(|| unsafe {
        if *given(status.cast::<u32>().as_ref(), "status")? > ESTAFET_SYSTEM_FAILED as u32 {
            return Err(bad_argument("`status.code` is no code"));
        }
        Err(given(endpoint, "endpoint")?.explain(&*status))
    });
    estafet_last_error()
}

impl estafet_endpoint {
    #[cold]
    pub(crate) fn explain(&self, &estafet_status { code, peer, source, tag, len }: &estafet_status) -> estafet_code {
        let of_peer = |outcome: fn(PeerId) -> Outcome| self.engine.error(&Status::empty(outcome(PeerId(peer))), 0);
        let error = match code {
            ESTAFET_OK => return fail(code, "it has succeeded"),
            ESTAFET_TRUNCATED => {
                let message = format_args!("a message of {len} bytes from rank {source} with tag {tag}");
                return fail(code, format_args!("{message} does not fit; use a larger buffer, or probe first"));
            }
            ESTAFET_CANCELLED => Some(Error::Cancelled),
            ESTAFET_DECLINED => of_peer(Outcome::Declined),
            ESTAFET_PEER_LOST => of_peer(Outcome::Failed),
            ESTAFET_TOO_DEEP => Some(self.engine.too_deep().into()),
            _ => None,
        };
        error.map_or_else(|| bad_argument("this endpoint has given no such status"), |error| fail(code, error))
    }
}

/// Prints one line to stderr as Estafet does, in the name of `endpoint` unless that is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_notice(endpoint: Option<&estafet_endpoint>, line: *const c_char) {
    // SAFETY: by the caller's word.
    let line = unsafe { text(line) }.unwrap_or_default();
    notice(endpoint.map_or("error", |endpoint| &endpoint.engine.address().name), line);
}
