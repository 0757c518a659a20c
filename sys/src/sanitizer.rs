//! ThreadSanitizer, in a program that is built with it.
//!
//! It sees our calls into libc and none of our atomics, so unless it is told more it reports races that are none, at
//! such a rate that the program all but stops.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;

type SyncAnnotation = unsafe extern "C" fn(*const c_void);
type Annotation = unsafe extern "C" fn(*const c_char, c_int);

/// Its entry points.
pub struct Sanitizer {
    acquire_release: [SyncAnnotation; 2],
    ignore_begin: [Annotation; 2],
    ignore_end: [Annotation; 2],
}

/// # Safety
/// The functions of those names have the type `F`.
unsafe fn find<F: Copy>(names: [&CStr; 2]) -> Option<[F; 2]> {
    // SAFETY: the caller guarantees the type, and the sanitizer is never unloaded.
    let [first, second] = names.map(|name| unsafe {
        let function = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (!function.is_null()).then(|| std::mem::transmute_copy(&function))
    });
    Some([first?, second?])
}

impl Sanitizer {
    /// It, if it is there.
    pub fn get() -> Option<&'static Self> {
        // SAFETY: these are the types of its public interface.
        static FOUND: LazyLock<Option<Sanitizer>> = LazyLock::new(|| unsafe {
            Some(Sanitizer {
                acquire_release: find([c"__tsan_acquire", c"__tsan_release"])?,
                ignore_begin: find([c"AnnotateIgnoreReadsBegin", c"AnnotateIgnoreWritesBegin"])?,
                ignore_end: find([c"AnnotateIgnoreReadsEnd", c"AnnotateIgnoreWritesEnd"])?,
            })
        });
        FOUND.as_ref()
    }

    /// This thread has taken `lock`.
    pub fn acquired<T>(&self, lock: &T) {
        // SAFETY: the sanitizer uses the address only as a key.
        unsafe { self.acquire_release[0](std::ptr::from_ref(lock).cast()) }
    }

    /// This thread is about to give it up.
    pub fn releasing<T>(&self, lock: &T) {
        // SAFETY: the sanitizer uses the address only as a key.
        unsafe { self.acquire_release[1](std::ptr::from_ref(lock).cast()) }
    }

    /// Runs `body`, which has none of the program's code, with its reads and writes ignored.
    pub(crate) fn ignoring_accesses(&self, body: impl FnOnce()) {
        // SAFETY: each takes a place in the source, for its reports.
        let call = |annotation: Annotation| unsafe { annotation(c"estafet".as_ptr(), 0) };
        self.ignore_begin.into_iter().for_each(call);
        body();
        self.ignore_end.into_iter().for_each(call);
    }
}
