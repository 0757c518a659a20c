//! What a launcher leaves in a rank's environment, and among its descriptors.
#![expect(unsafe_code)]

use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Stat, fstat};
use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd, retry_on_intr};

pub fn number(variable: &str) -> Option<usize> {
    std::env::var(variable).ok()?.parse().ok()
}

/// Takes the descriptor of that `number`, if it is open and `is_expected`. A process joins one launcher once, so
/// none is taken twice.
pub fn descriptor(number: usize, is_expected: impl FnOnce(&Stat) -> bool) -> Option<OwnedFd> {
    let number = RawFd::try_from(number).ok()?;
    // SAFETY: it is only looked at, and a closed descriptor gives an error.
    let borrowed = unsafe { BorrowedFd::borrow_raw(number) };
    fstat(borrowed).ok().filter(is_expected)?;
    // With this flag it has not come through `exec`: a child of a rank has the variable, and a file of its own there.
    fcntl_getfd(borrowed).ok().filter(|flags| !flags.contains(FdFlags::CLOEXEC))?;
    // SAFETY: the launcher has left it for us alone.
    let descriptor = unsafe { OwnedFd::from_raw_fd(number) };
    fcntl_setfd(&descriptor, FdFlags::CLOEXEC).ok().map(|()| descriptor)
}

/// The time until `deadline`, for `poll`.
pub fn left(deadline: Instant) -> Timespec {
    deadline.saturating_duration_since(Instant::now()).try_into().expect("parameters are far shorter than its range")
}

/// Whether `socket` has become `ready`, or has ended, by `deadline`.
pub fn is_ready(socket: &OwnedFd, ready: PollFlags, deadline: Instant) -> bool {
    retry_on_intr(|| poll(&mut [PollFd::new(socket, ready)], Some(&left(deadline)))) != Ok(0)
}

#[cfg(test)]
mod tests {
    use std::os::fd::{AsRawFd, IntoRawFd};

    use super::*;

    #[test]
    fn a_socket_of_the_programs_own_is_not_taken_for_the_launchers() {
        let (own, inherited) = std::os::unix::net::UnixStream::pair().unwrap();
        assert!(descriptor(own.as_raw_fd() as usize, |_| true).map(std::mem::forget).is_none());
        fcntl_setfd(&inherited, FdFlags::empty()).unwrap();
        assert!(descriptor(inherited.into_raw_fd() as usize, |_| true).is_some());
    }
}
