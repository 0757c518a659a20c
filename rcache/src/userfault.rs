//! The kernel's userfaultfd, in write-protect mode with no page protected: it brings no faults, and
//! tells of every unmapping. The thread that unmaps sleeps until that has been read.
#![expect(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use estafet_sys::Uninherited;

/// From `linux/userfaultfd.h`. The requests are encoded alike on x86-64 and Arm.
const USER_MODE_ONLY: libc::c_int = 1;
const API: u64 = 0xaa;
const FEATURES_REMAP_REMOVE_UNMAP: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const FEATURE_WRITE_PROTECT: u64 = 1 << 0;
const MODE_WRITE_PROTECT: u64 = 1 << 1;
const IOCTL_API: libc::c_ulong = 0xc018_aa3f;
const IOCTL_REGISTER: libc::c_ulong = 0xc020_aa00;
const IOCTL_UNREGISTER: libc::c_ulong = 0x8010_aa01;
const IOCTL_WRITEPROTECT: libc::c_ulong = 0xc018_aa06;
const IOCTL_CONTINUE: libc::c_ulong = 0xc020_aa07;
const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;
const EVENT_UNMAP: u8 = 0x16;

/// Addresses that have lost their pages.
pub struct Change {
    pub range: Range<usize>,
    /// Whatever is mapped there next is not watched.
    pub is_unmapped: bool,
}

/// A kernel without write-protect mode, such as Arm's before 6.10, would open the descriptor and then watch nothing.
fn check_features(offered: u64) -> io::Result<()> {
    match offered & FEATURE_WRITE_PROTECT {
        0 => Err(io::Error::new(io::ErrorKind::Unsupported, "this kernel's has no write-protect mode")),
        _ => Ok(()),
    }
}

/// What the kernel says of some pages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Probed {
    /// They lie in one mapping that is watched, or the kernel is too old to tell.
    Watched,
    /// They are not watched, or lie in several mappings.
    Doubtful,
    /// As [`Userfault::is_changing`].
    Changing,
}

pub struct Userfault {
    descriptor: Uninherited,
    /// The kernel has the request that `probe` makes, as all have from 5.13.
    can_probe: bool,
}

impl Userfault {
    pub fn open() -> io::Result<Self> {
        // SAFETY: it takes flags, and returns a new descriptor.
        let open = |flags: libc::c_int| unsafe {
            libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | libc::O_NONBLOCK | flags)
        };
        // Kernels before 5.11 do not know the flag, and need no privilege without it.
        let number = [USER_MODE_ONLY, 0]
            .into_iter()
            .map(open)
            .find(|&number| number >= 0)
            .ok_or_else(io::Error::last_os_error)?;
        // SAFETY: it is ours alone.
        let mut opened = Self { descriptor: unsafe { OwnedFd::from_raw_fd(number as _) }.into(), can_probe: true };
        let mut request = [API, FEATURES_REMAP_REMOVE_UNMAP, 0, 0];
        opened.control(IOCTL_API, Some(&mut request))?;
        check_features(request[1])?;
        // Our own code is never watched.
        let page = rustix::param::page_size();
        let code = (Self::open as *const ()).addr() / page * page;
        opened.can_probe = opened.probe(&(code..code + page)) == Probed::Doubtful;
        Ok(opened)
    }

    pub fn can_probe(&self) -> bool {
        self.can_probe
    }

    /// `range` is whole pages.
    pub fn watch(&self, range: &Range<usize>) -> io::Result<()> {
        self.control(IOCTL_REGISTER, Some(&mut [range.start as u64, range.len() as u64, MODE_WRITE_PROTECT, 0]))
    }

    pub fn unwatch(&self, range: &Range<usize>) -> io::Result<()> {
        self.control(IOCTL_UNREGISTER, Some(&mut [range.start as u64, range.len() as u64, 0, 0]))
    }

    /// Whether some thread has begun to unmap watched memory, and is still blocked on that event. Its addresses
    /// may be in use again before its event can be read, and nothing cheaper shows that: the
    /// kernel then refuses this request before it looks at the argument.
    #[inline]
    pub fn is_changing(&self) -> bool {
        self.control(IOCTL_WRITEPROTECT, None).is_err_and(|error| error.raw_os_error() == Some(libc::EAGAIN))
    }

    /// Checks `pages`, in constant time. `shmat` with `SHM_REMAP` replaces a mapping without an event, and only this
    /// shows it. The request is one that anonymous memory always refuses, and the reason tells how far it has got.
    #[inline]
    pub fn probe(&self, pages: &Range<usize>) -> Probed {
        if !self.can_probe {
            return if self.is_changing() { Probed::Changing } else { Probed::Watched };
        }
        let refusal = self.control(IOCTL_CONTINUE, Some(&mut [pages.start as u64, pages.len() as u64, 0, 0])).err();
        match refusal.and_then(|error| error.raw_os_error()) {
            Some(libc::EINVAL) => Probed::Watched,
            Some(libc::EAGAIN) => Probed::Changing,
            _ => Probed::Doubtful,
        }
    }

    /// Takes the next event, and lets its thread go on. It allocates nothing.
    pub fn next(&self) -> Option<Change> {
        let mut message = [0; 32];
        rustix::io::read(self, &mut message).ok()?;
        let [start, second, third] =
            [8, 16, 24].map(|at| usize::from_ne_bytes(std::array::from_fn(|n| message[at + n])));
        Some(match message[0] {
            EVENT_REMAP => Change { range: start..start + third, is_unmapped: true },
            kind @ (EVENT_REMOVE | EVENT_UNMAP) => Change { range: start..second, is_unmapped: kind == EVENT_UNMAP },
            _ => Change { range: 0..usize::MAX, is_unmapped: true },
        })
    }

    #[inline]
    fn control(&self, request: libc::c_ulong, argument: Option<&mut [u64; 4]>) -> io::Result<()> {
        let argument = argument.map_or(std::ptr::null_mut(), |words| words.as_mut_ptr());
        // SAFETY: none of our requests has an argument of more than four words, and the kernel refuses null.
        let result = unsafe { libc::ioctl(self.as_fd().as_raw_fd(), request as _, argument) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

impl AsFd for Userfault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_without_write_protect_mode_is_refused() {
        // Arm's 6.1 offers all that x86-64's does, except bits 0 and 12.
        assert!(check_features(0x1fff).is_ok() && check_features(0x0ffe).is_err());
    }

    #[test]
    fn an_unmapping_shows_before_its_event_is_read() {
        let userfault = Userfault::open().unwrap();
        let map = memmap2::MmapMut::map_anon(1 << 16).unwrap();
        let range = map.as_ptr().addr()..map.as_ptr().addr() + map.len();
        userfault.watch(&range).unwrap();
        assert!(!userfault.is_changing());
        let unmapping = std::thread::spawn(|| drop(map));
        let mut ready = [rustix::event::PollFd::new(&userfault, rustix::event::PollFlags::IN)];
        assert_eq!(rustix::event::poll(&mut ready, Some(&rustix::event::Timespec { tv_sec: 30, tv_nsec: 0 })), Ok(1));
        assert!(userfault.is_changing() && userfault.probe(&range) == Probed::Changing);
        assert_eq!(userfault.next().map(|change| change.range), Some(range));
        unmapping.join().unwrap();
        assert!(!userfault.is_changing());
    }
}
