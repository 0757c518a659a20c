//! Error codes, the last error's text, and checks of arguments.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::fmt::Display;

use estafet_engine::api::Error;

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
    /// A probe has found nothing. That is no failure, and sets no text.
    ESTAFET_NO_MESSAGE,
    ESTAFET_BAD_ARGUMENT,
    /// A parameter has a bad value, or a parameter file cannot be read.
    ESTAFET_BAD_PARAMETER,
    /// The ranks, or one of them, could not be found.
    ESTAFET_LAUNCHER_FAILED,
    /// The system has refused what an endpoint needs.
    ESTAFET_SYSTEM_FAILED,
    /// The arguments of a collective or a one-sided call do not fit each other, or those of another rank.
    ESTAFET_MISUSE,
    /// A one-sided call reaches outside its target's window.
    ESTAFET_OUT_OF_RANGE,
    /// A call on a window does not fit the epochs that are open.
    ESTAFET_WRONG_EPOCH,
    /// A rank has no memory for its part of a window.
    ESTAFET_NO_MEMORY,
}

pub use estafet_code::*;

thread_local! {
    static LAST: RefCell<CString> = RefCell::default();
}

#[cold]
pub fn fail(code: estafet_code, message: impl Display) -> estafet_code {
    // A thread that is ending has no use for the text.
    let _ =
        LAST.try_with(|last| last.replace(CString::new(message.to_string().replace('\0', " ")).unwrap_or_default()));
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
            Error::NoSuchRank { .. } => ESTAFET_BAD_ARGUMENT,
            Error::Misuse(_) => ESTAFET_MISUSE,
            Error::OutOfRange(_) => ESTAFET_OUT_OF_RANGE,
            Error::Epoch(_) => ESTAFET_WRONG_EPOCH,
            Error::NoMemory(_) => ESTAFET_NO_MEMORY,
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
pub fn non_null<T>(argument: Option<T>, name: &str) -> Result<T, estafet_code> {
    #[cold]
    fn null(name: &str) -> estafet_code {
        bad_argument(format_args!("`{name}` is null"))
    }
    argument.ok_or_else(|| null(name))
}

/// Whether the one flag that a function has is set.
#[inline(always)]
pub fn is_set(flags: u32, flag: u32) -> Result<bool, estafet_code> {
    if flags & !flag == 0 { Ok(flags != 0) } else { Err(bad_argument("`flags` has one that is unknown")) }
}

/// # Safety
/// `start` is null, or leads to `len` elements.
pub unsafe fn array<'a, T>(start: *const T, len: usize, name: &str) -> Result<&'a [T], estafet_code> {
    if len == 0 {
        return Ok(&[]);
    }
    // SAFETY: it is not null, so it leads to `len` elements.
    non_null((!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, len) }), name)
}

/// `None` for null.
pub unsafe fn text(string: *const c_char) -> Option<String> {
    // SAFETY: it is not null, so the caller has ended it with a NUL.
    (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) }.to_string_lossy().into())
}

/// Why the latest of this thread's calls that has failed did so. The text lasts until another does.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_last_error() -> *const c_char {
    LAST.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
