//! Who is at the other end of a Unix socket.

use std::os::fd::{AsRawFd, BorrowedFd};

/// That process's pid, which is zero if it lies outside our pid namespace, and its user.
pub fn credentials_behind(socket: BorrowedFd<'_>) -> Option<(u32, u32)> {
    let mut credentials = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of::<libc::ucred>() as _;
    let into = (&raw mut credentials).cast();
    // SAFETY: the kernel writes at most `len` bytes. This is not rustix's call because the pid may be zero.
    let result = unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len) };
    (result == 0).then_some((credentials.pid as u32, credentials.uid))
}
