//! Polling, waiting, and being driven from a host's own loop.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use estafet_engine::api::Error;

use crate::endpoint::estafet_endpoint;
use crate::error::{code, estafet_code, is_set, non_null};
use crate::host::Closure;

/// A flag of `estafet_wait`: the condition depends on the host, which is then driven after every poll.
pub const ESTAFET_WAIT_FOR_HOST: u32 = 1;

/// Moves messages and runs callbacks, a bounded number of each, without waiting. Says whether there were any.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_poll(endpoint: Option<&estafet_endpoint>) -> bool {
    endpoint.is_some_and(|endpoint| endpoint.engine.poll())
}

/// Writes out the short non-blocking sends that TCP holds back to share a system call, which completes them. Polls
/// and waits do that too, and so does a thread of Estafet's within a few milliseconds.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_flush(endpoint: Option<&estafet_endpoint>) {
    if let Some(endpoint) = endpoint {
        endpoint.engine.flush();
    }
}

/// Polls, or sleeps, until `done(user_data)` returns true, or for `timeout_ms` if that is not negative. `done` runs
/// on any waiting thread, and must not call Estafet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_wait(
    endpoint: Option<&estafet_endpoint>,
    done: Option<unsafe extern "C" fn(user_data: *mut c_void) -> bool>,
    user_data: *mut c_void,
    timeout_ms: c_int,
    flags: u32,
) -> estafet_code {
    code(|| {
        let endpoint = non_null(endpoint, "endpoint")?;
        let done = Closure(non_null(done, "done")?, user_data);
        let deadline = timeout_ms.try_into().ok().map(|ms| Instant::now() + Duration::from_millis(ms));
        let host = endpoint.host.with_awaited(is_set(flags, ESTAFET_WAIT_FOR_HOST)?);
        Ok(endpoint.engine.wait(&host, deadline, move |_| done.call().then_some(())).map_err(Error::from)?)
    })
}

/// For an event loop of your own: gives the descriptor that becomes readable, after `estafet_arm`, when there is
/// work to do. Watch it level-triggered, from one thread. Never read or close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_descriptor(
    endpoint: Option<&estafet_endpoint>,
    descriptor: *mut c_int,
) -> estafet_code {
    code(|| {
        let endpoint = non_null(endpoint, "endpoint")?;
        let into = non_null(NonNull::new(descriptor), "descriptor")?;
        let descriptor = endpoint.engine.descriptor()?.as_raw_fd();
        // SAFETY: `descriptor` is not null, so it leads to an `int`.
        unsafe { into.write(descriptor) };
        Ok(())
    })
}

/// Call it before each sleep on that descriptor, and `estafet_poll` after. Returns the longest that the sleep may
/// last, as `epoll_wait` takes it: in milliseconds, or -1 for no limit. It is 0 if there is work already.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_arm(endpoint: Option<&estafet_endpoint>) -> c_int {
    let milliseconds = |longest: Duration| longest.as_micros().div_ceil(1000) as c_int;
    endpoint.map_or(0, |endpoint| endpoint.engine.arm().map_or(-1, milliseconds))
}

/// Ends that sleep, or else the next, and has every `estafet_wait` look at its condition again.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_wake(endpoint: Option<&estafet_endpoint>) {
    if let Some(endpoint) = endpoint {
        endpoint.engine.wake();
    }
}
