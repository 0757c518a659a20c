//! The limit on open descriptors, which a rank with many peers outgrows.

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// What we leave to the program, for as long as the hard limit allows.
const HEADROOM: u64 = 32;

/// Opens a descriptor, and raises the soft limit if that is reached or near.
pub fn open(mut open: impl FnMut() -> Result<OwnedFd>) -> Result<OwnedFd> {
    let opened = open().or_else(|error| if error == Errno::MFILE && raise() { open() } else { Err(error) })?;
    keep_headroom(&opened);
    Ok(opened)
}

/// Raises the soft limit if a new descriptor is near it. The kernel hands out the lowest free number.
pub fn keep_headroom(new: &OwnedFd) {
    if new.as_raw_fd() as u64 + HEADROOM >= limit() {
        raise();
    }
}

/// What `ulimit -n` would say.
pub fn limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Not straight to the hard limit: programs that close every descriptor in a child take time in proportion.
fn raise() -> bool {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let current = limit();
    let raised = current.saturating_add(current / 2 + 2 * HEADROOM).min(maximum.unwrap_or(u64::MAX));
    raised > current && setrlimit(Resource::Nofile, Rlimit { current: Some(raised), maximum }).is_ok()
}
