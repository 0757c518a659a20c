//! libfabric behind safe types. Its calls are inline functions in C, which only pick an entry from an object's table.
#![expect(unsafe_code)]

mod choice;
mod memory;
mod port;

use std::ffi::CStr;
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use estafet_sys::fabric::{Fabric, fid};
pub use memory::{Registrar, Registration};
pub use port::{Completed, Port, Refused, Slot};

/// Calls an entry of one of `$object`'s tables, with `$object` as its first argument.
macro_rules! call {
    ($object:expr, $($table:ident).+, $entry:ident $(, $argument:expr)*) => {{
        let object = $object;
        (*(*object).$($table).+).$entry.map_or(-libc::ENOSYS as _, |entry| entry(object.cast() $(, $argument)*))
    }};
}
use call;

fn library() -> io::Result<&'static Fabric> {
    estafet_sys::fabric().map_err(io::Error::other)
}

fn describe(code: i32) -> String {
    // SAFETY: it returns a constant string for any code.
    let text = library().map(|library| unsafe { CStr::from_ptr(library.fi_strerror(code.abs())) });
    text.unwrap_or_default().to_string_lossy().into()
}

fn check(what: &str, code: i32) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::other(format!("libfabric's {what} fails: {}", describe(code)))) }
}

/// An open object, which starts with a `fid`. It keeps open those that it needs.
struct Handle<T> {
    raw: *mut T,
    _needs: Vec<Arc<dyn Send + Sync>>,
}

// SAFETY: the domain is asked for as one whose objects any thread may use, one at a time. They all belong to one
// transport, which does so through `&mut`.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: a shared handle gives access to nothing but its pointer, which is used only through that `&mut`.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// # Safety
    /// If `open` returns zero, it has stored a new object where it is told to.
    unsafe fn open(
        what: &str,
        needs: Vec<Arc<dyn Send + Sync>>,
        open: impl FnOnce(*mut *mut T) -> i32,
    ) -> io::Result<Arc<Self>> {
        let mut raw = null_mut();
        check(what, open(&raw mut raw)).map(|()| Arc::new(Self { raw, _needs: needs }))
    }

    fn fid(&self) -> *mut fid {
        self.raw.cast()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: it is open, and nothing that needs it is.
        let _ = unsafe { call!(self.fid(), ops, close) };
    }
}
