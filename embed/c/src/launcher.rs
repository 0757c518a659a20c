//! A host that stands in for the launcher.

use std::ffi::{CString, c_char, c_void};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use estafet_bootstrap::{Events, LONGEST_VALUE, Launcher, Place};

use crate::error::{estafet_code, non_null, text};

/// How the ranks find each other, for a host that has started them itself.
///
/// Each callback returns null, or else the cause of its failure, which Estafet copies at once. None may call
/// Estafet, or take longer than `timeout_ms`. `get` is called from any thread, and from several at once.
#[repr(C)]
pub struct estafet_launcher {
    /// What messages call it, or null.
    pub name: *const c_char,
    /// The job's name, which is the same in all its ranks.
    pub job: *const c_char,
    pub rank: u32,
    pub size: u32,
    /// The first argument of each callback.
    pub user_data: *mut c_void,
    /// Stores a value, for other ranks to read after the fence. It holds a secret.
    pub put: Option<
        unsafe extern "C" fn(
            user_data: *mut c_void,
            key: *const c_char,
            value: *const c_void,
            len: usize,
        ) -> *const c_char,
    >,
    /// Returns when every rank has called it. Null if the host sees to that between `estafet_open` and `estafet_join`.
    pub fence: Option<unsafe extern "C" fn(user_data: *mut c_void, timeout_ms: u64) -> *const c_char>,
    /// Copies what `rank` of `job` has stored into `value`, which has room for `*len` bytes, and sets `*len`.
    pub get: Option<
        unsafe extern "C" fn(
            user_data: *mut c_void,
            job: *const c_char,
            rank: u32,
            key: *const c_char,
            value: *mut c_void,
            len: *mut usize,
            timeout_ms: u64,
        ) -> *const c_char,
    >,
}

pub struct Callbacks {
    /// Its strings are not used.
    host: estafet_launcher,
    name: String,
    place: Place,
    events: Arc<Events>,
}

// SAFETY: hosts are told that callbacks run on any thread.
unsafe impl Send for Callbacks {}
// SAFETY: hosts are told that `get` runs on several threads at once.
unsafe impl Sync for Callbacks {}

impl Callbacks {
    pub unsafe fn new(host: &estafet_launcher, events: Arc<Events>) -> Result<Self, estafet_code> {
        non_null(host.put, "launcher.put")?;
        non_null(host.get, "launcher.get")?;
        // SAFETY: both strings are null or end in NUL.
        let (name, job) = unsafe { (text(host.name), text(host.job)) };
        let place = Place::new(non_null(job, "launcher.job")?, host.rank as usize, host.size as usize);
        Ok(Self { host: estafet_launcher { ..*host }, name: name.unwrap_or("the host".into()), place, events })
    }
}

unsafe fn result(cause: *const c_char) -> io::Result<()> {
    // SAFETY: a callback returns null or a string that ends in NUL.
    unsafe { text(cause) }.map_or(Ok(()), |cause| Err(io::Error::other(cause)))
}

impl Launcher for Callbacks {
    fn name(&self) -> &str {
        &self.name
    }

    fn place(&self) -> Place {
        self.place.clone()
    }

    fn put(&self, key: &str, value: &[u8], _: Duration) -> io::Result<()> {
        let put = self.host.put.expect("`new` has seen it");
        let key = CString::new(key)?;
        // SAFETY: the host gave this callback for this `user_data`, and the arguments outlive the call.
        unsafe { result(put(self.host.user_data, key.as_ptr(), value.as_ptr().cast(), value.len())) }
    }

    fn fence(&self, timeout: Duration) -> io::Result<()> {
        // SAFETY: the host gave this callback for this `user_data`.
        self.host.fence.map_or(Ok(()), |fence| unsafe { result(fence(self.host.user_data, timeout.as_millis() as _)) })
    }

    fn get(&self, job: &str, rank: usize, key: &str, timeout: Duration) -> io::Result<Vec<u8>> {
        let get = self.host.get.expect("`new` has seen it");
        let job = CString::new(job)?;
        let key = CString::new(key)?;
        let mut value = vec![0u8; LONGEST_VALUE];
        let mut len = LONGEST_VALUE;
        let timeout = timeout.as_millis() as _;
        let state = self.host.user_data;
        let room = value.as_mut_ptr().cast();
        // SAFETY: the strings end in NUL, and `room` has `len` bytes.
        unsafe { result(get(state, job.as_ptr(), rank as _, key.as_ptr(), room, &raw mut len, timeout)) }?;
        let too_long = || io::Error::other(format!("its answer takes {len} bytes, and the limit is {LONGEST_VALUE}"));
        value.get(..len).map(Vec::from).ok_or_else(too_long)
    }

    fn events(&self) -> Option<&Events> {
        Some(&self.events)
    }
}
