//! Owning wrappers around libibverbs and librdmacm. All of this crate's `unsafe` is here.
//!
//! Each object holds those that it was made from, so they are destroyed in the order that verbs
//! asks for. libibverbs lets any thread use any of them.
#![expect(unsafe_code)]

pub mod cm;
mod device;
mod fork;
mod memory;
mod qp;
mod queues;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::ptr::NonNull;

pub use device::{Device, Event, Port};
pub use memory::{Mr, Slots, Span};
pub use qp::{Ah, LONGEST_LIST, Operation, Qp};
pub use queues::{Batch, Completion, Cq, Srq};

/// A pointer to an object of one of the libraries, which its holder destroys.
struct Handle<T>(NonNull<T>);

// SAFETY: the libraries lock their objects themselves.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: every verb may be called from several threads at once.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// For the result of the call `what`, which sets `errno` if it fails.
    fn new(what: &str, pointer: *mut T) -> io::Result<Self> {
        NonNull::new(pointer).map(Self).ok_or_else(|| named(what, io::Error::last_os_error()))
    }

    /// For a call that may fail without setting `errno`, as Broadcom's `ibv_create_qp` does.
    fn from_call(what: &str, call: impl FnOnce() -> *mut T) -> io::Result<Self> {
        nix::errno::Errno::set_raw(libc::EINVAL);
        Self::new(what, call())
    }

    #[inline(always)]
    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// For calls that return zero, or an error's number, or -1 with `errno`.
#[inline(always)]
fn check(what: &str, result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        -1 => Err(named(what, io::Error::last_os_error())),
        number => Err(named(what, io::Error::from_raw_os_error(number.abs()))),
    }
}

#[cold]
fn named(what: &str, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{what}: {error}"))
}

/// # Safety
/// `string` is a C string.
unsafe fn text(string: *const c_char) -> String {
    // SAFETY: `string` ends in NUL, and the library does not change it.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

/// A function that only later releases of libibverbs have. The library must have been loaded.
fn optional_function(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: both take C strings, and neither loads or runs anything.
    unsafe {
        let library = NonNull::new(libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
        NonNull::new(libc::dlsym(library.as_ptr(), name.as_ptr()))
    }
}
