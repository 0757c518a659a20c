//! The MPIR Process Acquisition Interface, by which parallel debuggers find the ranks of `estafet run`.
//!
//! A debugger reads and writes these symbols from outside while we are stopped, so they are atomics that need no
//! ordering, and the compiler is told that they are in use.
#![expect(unsafe_code)]

use std::ffi::{CString, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicPtr};

const MPIR_DEBUG_SPAWNED: c_int = 1;

#[repr(C)]
struct MPIR_PROCDESC {
    host_name: *const c_char,
    executable_name: *const c_char,
    pid: c_int,
}

macro_rules! symbols {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $value:expr;)*) => {$(
        $(#[$doc])*
        #[used]
        #[unsafe(no_mangle)]
        static $name: $type = <$type>::new($value);
    )*};
}

symbols! {
    MPIR_being_debugged: AtomicI32 = 0;
    MPIR_debug_state: AtomicI32 = 0;
    MPIR_proctable: AtomicPtr<MPIR_PROCDESC> = std::ptr::null_mut();
    MPIR_proctable_size: AtomicI32 = 0;
    /// By being there, they say that this process is no rank, and that we release the ranks ourselves.
    MPIR_i_am_starter: AtomicI32 = 0;
    MPIR_partial_attach_ok: AtomicI32 = 0;
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn MPIR_Breakpoint() {
    // It gives the function a body that is like no other's, so that it is neither dropped nor merged.
    std::hint::black_box(&MPIR_debug_state);
}

/// Whether a debugger wants the ranks held until it has seen them.
pub fn is_being_debugged() -> bool {
    std::hint::black_box(&MPIR_being_debugged).load(Relaxed) != 0
}

/// Publishes the ranks, also for a debugger that comes later, and stops for one that is here.
pub fn announce(program: &OsStr, pids: &[u32]) {
    let host_name = CString::from(rustix::system::uname().nodename()).into_raw();
    let describe = |&pid: &u32| {
        let path = std::fs::read_link(format!("/proc/{pid}/exe")).map_or(program.into(), |path| path.into_os_string());
        let executable_name = CString::new(path.as_bytes()).unwrap_or_default().into_raw();
        MPIR_PROCDESC { host_name, executable_name, pid: pid as c_int }
    };
    MPIR_proctable.store(Vec::leak(pids.iter().map(describe).collect()).as_mut_ptr(), Relaxed);
    MPIR_proctable_size.store(pids.len() as c_int, Relaxed);
    MPIR_debug_state.store(MPIR_DEBUG_SPAWNED, Relaxed);
    std::hint::black_box((&MPIR_proctable, &MPIR_proctable_size));
    if is_being_debugged() {
        MPIR_Breakpoint();
    }
}
