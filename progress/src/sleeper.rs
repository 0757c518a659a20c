//! Sleeping in the kernel until a transport, or another thread, has something to say.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd, poll};

/// How a poller sleeps. A `wake` that comes first ends the next `sleep` at once.
pub trait Sleep {
    /// Returns on an event, after `timeout`, or for no reason. Says whether a signal handler has run.
    fn sleep(&self, timeout: Option<Duration>) -> bool;
    /// Ends the sleep, from any thread.
    fn wake(&self);
}

/// An eventfd. Watch it edge-triggered and it never needs reading.
#[derive(Debug)]
pub struct Waker(OwnedFd);

impl Waker {
    /// Makes a new one.
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Wakes whoever watches it.
    #[cold]
    pub fn wake(&self) {
        // It fails only when the counter is full, after 2^64 calls.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Makes it unreadable again, and says whether it had been woken.
    pub fn reset(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// One epoll set over every transport's descriptor.
#[derive(Debug)]
pub struct Sleeper {
    epoll: OwnedFd,
    waker: Waker,
}

impl Sleeper {
    /// Watches `descriptors`, edge-triggered.
    pub fn new<'a>(descriptors: impl IntoIterator<Item = BorrowedFd<'a>>) -> io::Result<Self> {
        let sleeper = Self { epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?, waker: Waker::new()? };
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        let watch = |fd: BorrowedFd<'_>| epoll::add(&sleeper.epoll, fd, epoll::EventData::new_u64(0), flags);
        descriptors.into_iter().try_for_each(watch)?;
        watch(sleeper.waker.as_fd())?;
        Ok(sleeper)
    }
}

impl AsFd for Sleeper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Sleep for Sleeper {
    // The only error that these calls can give is EINTR.
    fn sleep(&self, mut timeout: Option<Duration>) -> bool {
        if let Some(short) = timeout.filter(|timeout| !timeout.is_zero() && timeout.as_millis() == 0) {
            // `epoll_wait` counts in milliseconds.
            if poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], Some(&timespec(short))).is_err() {
                return true;
            }
            timeout = Some(Duration::ZERO);
        }
        epoll::wait(&self.epoll, &mut [MaybeUninit::uninit(); 16], timeout.map(timespec).as_ref()).is_err()
    }

    fn wake(&self) {
        self.waker.wake();
    }
}

/// `timeout`, cut to what every kernel's `epoll_wait` can count.
pub(crate) fn timespec(timeout: Duration) -> Timespec {
    Timespec { tv_sec: timeout.as_secs().min(86_400) as _, tv_nsec: timeout.subsec_nanos().into() }
}
