//! A window's synchronisation, as in MPI 4.1, section 12.5.

use estafet_engine::LockKind;
use estafet_engine::api::Result;

use crate::error::{ESTAFET_OK, array, bad_argument, code, estafet_code, is_set, non_null};
use crate::window::estafet_window;

/// In place of a target's rank, where a function allows it.
pub const ESTAFET_ALL_TARGETS: u32 = 0xffff_ffff;

/// A flag of `estafet_fence`: no epoch follows.
pub const ESTAFET_FENCE_LAST: u32 = 1;
/// A flag of `estafet_lock`: no other rank holds that lock meanwhile. Without it, the lock is shared.
pub const ESTAFET_LOCK_EXCLUSIVE: u32 = 2;
/// A flag of `estafet_lock`, `estafet_post` and `estafet_start`: as with `MPI_MODE_NOCHECK`, the caller promises that
/// there is nothing to wait for.
pub const ESTAFET_UNCHECKED: u32 = 1;
/// A flag of `estafet_flush_window`: the operations need not be done at the target, as long as their buffers are free.
pub const ESTAFET_FLUSH_LOCAL: u32 = 1;
/// Another: it may come in any epoch, and not only while a lock is held.
pub const ESTAFET_FLUSH_ANY_EPOCH: u32 = 2;

#[inline(always)]
fn on(
    window: Option<&estafet_window>,
    call: impl FnOnce(&estafet_window) -> Result<()>,
) -> std::result::Result<(), estafet_code> {
    Ok(call(non_null(window, "window")?)?)
}

/// Ends every rank's operations, and opens an epoch on all targets. Every rank calls it.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_fence(window: Option<&estafet_window>, flags: u32) -> estafet_code {
    code(|| {
        let is_last = is_set(flags, ESTAFET_FENCE_LAST)?;
        on(window, |it| it.window.fence(&it.host, is_last))
    })
}

/// Opens an access epoch on `rank`, or a shared one on `ESTAFET_ALL_TARGETS`. Locks are granted in the order in which they
/// are asked for.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_lock(window: Option<&estafet_window>, rank: u32, flags: u32) -> estafet_code {
    code(|| {
        let is_unchecked = is_set(flags & !ESTAFET_LOCK_EXCLUSIVE, ESTAFET_UNCHECKED)?;
        let kind = if flags & ESTAFET_LOCK_EXCLUSIVE != 0 { LockKind::Exclusive } else { LockKind::Shared };
        match (rank, kind) {
            (ESTAFET_ALL_TARGETS, LockKind::Exclusive) => Err(bad_argument("the lock of all targets is a shared one")),
            (ESTAFET_ALL_TARGETS, _) => on(window, |it| it.window.lock_all(&it.host, is_unchecked)),
            _ => on(window, |it| it.window.lock(&it.host, rank, kind, is_unchecked)),
        }
    })
}

/// Ends that epoch, when its operations are done at their targets.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_unlock(window: Option<&estafet_window>, rank: u32) -> estafet_code {
    code(|| match rank {
        ESTAFET_ALL_TARGETS => on(window, |it| it.window.unlock_all(&it.host)),
        _ => on(window, |it| it.window.unlock(&it.host, rank)),
    })
}

/// Returns when the operations so far on `rank`, or on `ESTAFET_ALL_TARGETS`, are done there.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_flush_window(window: Option<&estafet_window>, rank: u32, flags: u32) -> estafet_code {
    match window {
        Some(it) if flags & !ESTAFET_FLUSH_LOCAL == 0 && it.window.try_flush(rank) => ESTAFET_OK,
        _ => flush(window, rank, flags),
    }
}

/// It has the C ABI so that the fast path jumps to it, and needs no frame of its own.
#[inline(never)]
extern "C" fn flush(window: Option<&estafet_window>, rank: u32, flags: u32) -> estafet_code {
    code(|| {
        let at_target = !is_set(flags & !ESTAFET_FLUSH_ANY_EPOCH, ESTAFET_FLUSH_LOCAL)?;
        let rank = (rank != ESTAFET_ALL_TARGETS).then_some(rank);
        let estafet_window { window, host } = non_null(window, "window")?;
        if flags & ESTAFET_FLUSH_ANY_EPOCH == 0 {
            window.require_passive_epoch()?;
        }
        Ok(window.finish(host, rank, at_target)?)
    })
}

/// Orders this rank's loads and stores of its window's memory with the operations of others.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_sync(window: Option<&estafet_window>) -> estafet_code {
    code(|| non_null(window, "window").map(|it| it.window.sync(&it.host)))
}

/// Opens an exposure epoch for the `count` ranks at `origins`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_post(
    window: Option<&estafet_window>,
    origins: *const u32,
    count: usize,
    flags: u32,
) -> estafet_code {
    code(|| {
        // SAFETY: the caller passes the array with its length.
        let origins = unsafe { array(origins, count, "origins") }?;
        let is_unchecked = is_set(flags, ESTAFET_UNCHECKED)?;
        on(window, |it| it.window.post(&it.host, origins, is_unchecked))
    })
}

/// Opens an access epoch on the `count` ranks at `targets`, once they have posted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_start(
    window: Option<&estafet_window>,
    targets: *const u32,
    count: usize,
    flags: u32,
) -> estafet_code {
    code(|| {
        // SAFETY: the caller passes the array with its length.
        let targets = unsafe { array(targets, count, "targets") }?;
        let is_unchecked = is_set(flags, ESTAFET_UNCHECKED)?;
        on(window, |it| it.window.start_epoch(&it.host, targets, is_unchecked))
    })
}

/// Ends that access epoch, and tells its targets.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_complete(window: Option<&estafet_window>) -> estafet_code {
    code(|| on(window, |it| it.window.complete_epoch(&it.host)))
}

/// Ends the exposure epoch when its origins have completed. With an `is_over` that is not null, it does not wait for
/// that, and says whether they have.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_end_exposure(window: Option<&estafet_window>, is_over: *mut bool) -> estafet_code {
    code(|| {
        let estafet_window { window, host } = non_null(window, "window")?;
        let has_ended = window.end_exposure(host, is_over.is_null())?;
        if !is_over.is_null() {
            // SAFETY: it is not null, so it is writable.
            unsafe { is_over.write(has_ended) };
        }
        Ok(())
    })
}
