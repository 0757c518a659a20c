//! What an endpoint has done, and what it holds.

use std::ffi::c_char;
use std::sync::LazyLock;

use estafet_engine::{Context, Counters, Queue};

use crate::endpoint::estafet_endpoint;
use crate::error::{bad_argument, code, estafet_code, non_null};
use crate::params::leak_c_string;

/// A queue for `estafet_queue_lengths`: the receives that wait for a message, and name its source.
pub const ESTAFET_QUEUE_POSTED: u32 = 0;
/// The messages that wait for a receive.
pub const ESTAFET_QUEUE_UNEXPECTED: u32 = 1;

/// A counter's declaration.
#[repr(C)]
pub struct estafet_counter {
    pub name: *const c_char,
    pub help: *const c_char,
    /// It only ever grows. The others are present sizes.
    pub is_total: bool,
}

// SAFETY: its strings never change, and are never freed.
unsafe impl Send for estafet_counter {}
// SAFETY: its strings never change, and are never freed.
unsafe impl Sync for estafet_counter {}

/// The counter at `index`, or null past the last. It lasts for ever. Later releases may give a name another index.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_describe_counter(index: usize) -> Option<&'static estafet_counter> {
    static COUNTERS: LazyLock<Vec<estafet_counter>> = LazyLock::new(|| {
        let declare = |(at, &(name, help))| estafet_counter {
            name: leak_c_string(name),
            help: leak_c_string(help),
            is_total: at < Counters::TOTALS,
        };
        Counters::ALL.iter().enumerate().map(declare).collect()
    });
    COUNTERS.get(index)
}

/// The value of the counter at `index`, or 0 for null or past the last.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_read_counter(endpoint: Option<&estafet_endpoint>, index: usize) -> u64 {
    endpoint.and_then(|it| it.engine.counters().values().get(index).copied()).unwrap_or(0)
}

/// Sets `lengths[n]` to the number of entries of `queue` that have this `context` and source `n`, for the first
/// `sources` of them. It takes time in proportion to the whole queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_queue_lengths(
    endpoint: Option<&estafet_endpoint>,
    queue: u32,
    context: u32,
    lengths: *mut u32,
    sources: u32,
) -> estafet_code {
    code(|| {
        let endpoint = non_null(endpoint, "endpoint")?;
        let into = non_null(std::ptr::NonNull::new(lengths), "lengths")?;
        // SAFETY: `lengths` has room for `sources` numbers, which are initialised before they are borrowed.
        let lengths = unsafe {
            into.write_bytes(0, sources as usize);
            std::slice::from_raw_parts_mut(into.as_ptr(), sources as usize)
        };
        let queue = match queue {
            ESTAFET_QUEUE_POSTED => Queue::Posted,
            ESTAFET_QUEUE_UNEXPECTED => Queue::Unexpected,
            _ => return Err(bad_argument("there is no such `queue`")),
        };
        endpoint.engine.visit_sources(queue, Context(context), |source| {
            if let Some(length) = lengths.get_mut(source as usize) {
                *length += 1;
            }
        });
        Ok(())
    })
}
