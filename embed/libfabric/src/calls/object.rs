//! What all objects have in common.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::time::{Duration, Instant};

use estafet_sys::fabric::{fi_ops, fid, fid_domain, fid_ep};

use crate::code::{Code, Result};
use crate::endpoint::Endpoint;

/// The number of a release of libfabric.
pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// What an object is opened on, which cannot be closed before it. It holds the version of the API in use.
pub type Parent = Arc<u32>;

/// libfabric's part of an object, which starts with a `fid`, and ours.
#[repr(C)]
pub struct Object<Head, T> {
    head: Head,
    pub inner: Arc<T>,
    pub parent: Parent,
}

pub type DomainObject = Object<fid_domain, u32>;
pub type EndpointObject = Object<fid_ep, Endpoint>;

impl<Head, T> Object<Head, T> {
    /// Hands a new one to the caller.
    pub unsafe fn open(head: Head, inner: T, parent: &Parent, into: *mut *mut Head) -> Result<usize> {
        let object = Self { head, inner: Arc::new(inner), parent: Arc::clone(parent) };
        // SAFETY: the caller passes a writable `into`.
        unsafe { into.write(Box::into_raw(Box::new(object)).cast()) };
        Ok(0)
    }

    /// The object whose libfabric handle is `start`.
    #[inline(always)]
    pub unsafe fn at<'a, Start>(start: *const Start) -> &'a Self {
        // SAFETY: the caller passes an open object of this type, whose head is its first field.
        unsafe { &*start.cast() }
    }

    /// Closes it, unless another object still uses it.
    pub unsafe extern "C" fn close(object: *mut fid) -> c_int {
        // SAFETY: this function is only in the tables of objects of this type, which `open` has boxed.
        unsafe {
            if Arc::strong_count(&Self::at(object).inner) > 1 {
                return int(Err(Code::BUSY));
            }
            drop(Box::from_raw(object.cast::<Self>()));
        }
        0
    }
}

pub fn head(class: u32, context: *mut c_void, ops: &'static fi_ops) -> fid {
    fid { fclass: class as usize, context, ops: table(ops) }
}

/// Nobody writes to a table.
pub const fn table<T>(ops: &'static T) -> *mut T {
    std::ptr::from_ref(ops).cast_mut()
}

/// A table of type `$type` with these functions. Its other entries return `FI_ENOSYS`.
macro_rules! ops {
    ($type:ident { $($name:ident: $function:expr),* $(,)? }) => {
        $type {
            $($name: Some($function),)*
            // SAFETY: a table is its size and then functions.
            ..unsafe { $crate::calls::object::unsupported_ops::<$type, { size_of::<$type>() / size_of::<usize>() - 1 }>() }
        }
    };
}
pub(super) use ops;

/// A table of `N` functions that all return `FI_ENOSYS`. In C's convention, one that takes nothing can be called with anything.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UnsupportedOps<const N: usize>(usize, [extern "C" fn() -> isize; N]);

impl<const N: usize> UnsupportedOps<N> {
    pub const ALL: Self = {
        extern "C" fn refuse() -> isize {
            size(Err(Code::UNSUPPORTED))
        }
        Self(size_of::<Self>(), [refuse; N])
    };
}

/// # Safety
/// `T` is a table of `N` functions.
pub const unsafe fn unsupported_ops<T, const N: usize>() -> T {
    // SAFETY: `T` has the layout of `UnsupportedOps<N>`, as the caller guarantees.
    unsafe { std::mem::transmute_copy(&UnsupportedOps::<N>::ALL) }
}

/// A result as most calls return it.
#[inline(always)]
pub fn size(result: Result<usize>) -> isize {
    result.map_or_else(|Code(code)| -(code as isize), usize::cast_signed)
}

/// A result as the calls that return an `int` do.
pub fn int(result: Result<usize>) -> c_int {
    size(result) as c_int
}

/// Runs the body of a call that returns zero for a success.
pub fn attempt(body: impl FnOnce() -> Result<()>) -> c_int {
    int(body().map(|()| 0))
}

/// The deadline for a timeout. A negative timeout has none.
pub fn deadline(milliseconds: c_int) -> Option<Instant> {
    milliseconds.try_into().ok().map(|milliseconds| Instant::now() + Duration::from_millis(milliseconds))
}

/// Copies as much of `bytes` as there is `room` for, and returns how much that is.
pub unsafe fn copy_out(bytes: &[u8], into: *mut c_void, room: usize) -> usize {
    let len = if into.is_null() { 0 } else { bytes.len().min(room) };
    // SAFETY: `into` is not null here, and has `room` bytes.
    (len > 0).then(|| unsafe { into.copy_from(bytes.as_ptr().cast(), len) });
    len
}

/// The same for a string, which then ends in NUL.
pub unsafe fn copy_text(text: &[u8], into: *mut c_void, room: usize) -> usize {
    let text = [&text[..text.len().min(room.saturating_sub(1))], b"\0"].concat();
    // SAFETY: `into` is null or has `room` bytes, as `copy_out` requires.
    unsafe { copy_out(&text, into, room) }
}
