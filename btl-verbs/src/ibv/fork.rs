//! Keeping an adapter's queues safe from `fork`.
//!
//! Some providers map their queues and doorbells from the device's file. A forked child with those mappings
//! would keep the file open, and with it the queue pairs, which would go on answering for a dead rank.
//!
//! Others, such as mlx5, take them from the heap. A kernel that does not copy pinned pages at a fork moves the parent
//! off them at its next write, unless libibverbs has been asked to keep them from children.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Once;

use super::optional_function;

/// `IBV_FORK_DISABLED`, as opposed to enabled already or unneeded on this kernel.
const FORK_DISABLED: c_int = 0;

/// Turns on libibverbs's own protection, unless the kernel needs none. It must come before any registration, and after
/// the library has been loaded. Releases before 35 cannot say whether it is needed.
pub fn protect_pinned_pages() {
    let call = |name| {
        // SAFETY: the library is never unloaded. Both functions take nothing and return an integer.
        optional_function(name).map(|it| unsafe { std::mem::transmute::<NonNull<_>, extern "C" fn() -> c_int>(it)() })
    };
    if call(c"ibv_is_fork_initialized").is_none_or(|status| status == FORK_DISABLED) {
        // It fails if another library has registered memory already, and nothing more can be done then.
        call(c"ibv_fork_init");
    }
}

/// From now on, no child inherits a mapping of an adapter. libibverbs lets no child use one anyway.
pub fn keep_mappings_from_children() {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler runs in the parent, before libc takes its own locks.
    HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(Some(mark_mappings), None, None) });
}

extern "C" fn mark_mappings() {
    let maps = std::fs::read("/proc/thread-self/maps").unwrap_or_default();
    for line in String::from_utf8_lossy(&maps).lines().filter(|line| line.contains(" /dev/infiniband/uverbs")) {
        let mut bounds = line.split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16));
        if let (Some(Ok(start)), Some(Ok(end))) = (bounds.next(), bounds.next()) {
            // SAFETY: it changes nothing for this process.
            unsafe { libc::madvise(std::ptr::without_provenance_mut(start), end - start, libc::MADV_DONTFORK) };
        }
    }
}
