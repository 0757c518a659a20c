//! Providers map their queues and doorbells from the device's file. A forked child with those mappings
//! would keep the file open, and with it the queue pairs, which would go on answering for a dead rank.

use std::sync::Once;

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
