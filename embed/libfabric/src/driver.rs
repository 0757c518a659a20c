//! Progress is manual: reading a queue or a counter polls the endpoints that report to it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use estafet_progress::{BiasedLock, Waker};
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};

use crate::endpoint::Endpoint;
use crate::{Code, Result};

/// How long a blocking read polls before it sleeps: a few times what a wake-up takes.
const SPIN: Duration = Duration::from_micros(300);
/// How long a thread sleeps while another has the bell.
const NAP: Duration = Duration::from_millis(1);

/// A wait object.
struct Bell {
    /// It watches `waker` and each endpoint.
    epoll: OwnedFd,
    waker: Waker,
    /// Somebody may be asleep. Both sides swap it, with acquire and release, so one of them sees the other's work.
    is_armed: AtomicBool,
    /// Held by the one thread that waits for it. Two would take each other's rings.
    sleeper: Mutex<()>,
}

pub struct Driver {
    endpoints: BiasedLock<Vec<Arc<Endpoint>>>,
    bell: Option<Bell>,
}

fn watch(bell: &Bell, descriptor: BorrowedFd<'_>) -> std::io::Result<()> {
    Ok(epoll::add(&bell.epoll, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
}

impl Driver {
    pub fn new(may_wait: bool) -> Result<Self> {
        let bell = || {
            let (epoll, waker) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, Waker::new()?);
            let bell = Bell { epoll, waker, is_armed: AtomicBool::new(false), sleeper: Mutex::new(()) };
            watch(&bell, bell.waker.as_fd()).map(|()| bell)
        };
        Ok(Self { endpoints: BiasedLock::new(Vec::new()), bell: may_wait.then(bell).transpose()? })
    }

    pub fn add(&self, endpoint: &Arc<Endpoint>) -> Result<()> {
        let mut endpoints = self.endpoints.lock();
        if !endpoints.iter().any(|known| Arc::ptr_eq(known, endpoint)) {
            if let Some(bell) = &self.bell {
                watch(bell, endpoint.engine.descriptor()?)?;
            }
            endpoints.push(Arc::clone(endpoint));
        }
        Ok(())
    }

    pub fn remove(&self, endpoint: &Arc<Endpoint>) {
        self.endpoints.lock().retain(|known| !Arc::ptr_eq(known, endpoint));
    }

    /// Hosts spin round this call, so among more ranks than CPUs it gives way when there is nothing to do.
    #[inline]
    pub fn poll(&self, is_idle: impl FnOnce() -> bool) {
        let (mut is_active, mut is_crowded) = (false, false);
        for endpoint in self.endpoints.lock().iter() {
            is_active |= endpoint.poll();
            is_crowded |= endpoint.engine.is_polite();
        }
        if is_crowded && !is_active && is_idle() {
            std::thread::yield_now();
        }
    }

    /// Ends any sleep, after a change that a sleeper may be waiting for.
    #[inline]
    pub fn ring(&self) {
        if let Some(bell) = self.bell.as_ref().filter(|bell| bell.is_armed.swap(false, Ordering::AcqRel)) {
            bell.waker.wake();
        }
    }

    fn bell(&self) -> Result<&Bell> {
        self.bell.as_ref().ok_or(Code::UNSUPPORTED)
    }

    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.bell()?.epoll.as_fd())
    }

    /// Prepares for a sleep on the descriptor, and returns the longest that it may last.
    fn arm(&self, is_done: impl Fn() -> bool) -> Result<Option<Duration>> {
        let bell = self.bell()?;
        let was_rung = rustix::io::read(&bell.waker, &mut [0; 8]).is_ok();
        bell.is_armed.swap(true, Ordering::AcqRel);
        if is_done() {
            // It may have been meant for another sleeper too.
            was_rung.then(|| bell.waker.wake());
            return Ok(Some(Duration::ZERO));
        }
        Ok(self.endpoints.lock().iter().filter_map(|endpoint| endpoint.engine.arm()).min())
    }

    /// Returns whether the descriptor has fired.
    fn sleep(&self, longest: Option<Duration>) -> Result<bool> {
        let timeout = longest.and_then(|longest| Timespec::try_from(longest).ok());
        let fired = poll(&mut [PollFd::new(&self.bell()?.epoll, PollFlags::IN)], timeout.as_ref());
        fired.map(|count| count > 0).map_err(|error| Code(error.raw_os_error()))
    }

    /// Succeeds if the caller may sleep on the descriptor for as long as it likes.
    pub fn try_wait(&self, is_done: impl Fn() -> bool) -> Result<()> {
        while let Some(briefly) = self.arm(&is_done)? {
            Code::AGAIN.unless(!briefly.is_zero() && self.sleep(Some(briefly)) == Ok(false))?;
        }
        Ok(())
    }

    /// Polls, and then sleeps, until `is_done`. Returns false if the time runs out, or a signal comes.
    pub fn wait(&self, timeout: Option<Duration>, is_done: impl Fn() -> bool) -> Result<bool> {
        let (began, bell) = (Instant::now(), self.bell()?);
        loop {
            self.poll(|| !is_done());
            let waited = began.elapsed();
            let left = timeout.map(|timeout| timeout.saturating_sub(waited));
            if is_done() || left.is_some_and(|left| left.is_zero()) {
                return Ok(is_done());
            }
            if waited <= SPIN {
                continue;
            }
            let Ok(_turn) = bell.sleeper.try_lock() else {
                std::thread::sleep(left.unwrap_or(NAP).min(NAP));
                continue;
            };
            if self.sleep(self.arm(&is_done)?.into_iter().chain(left).min()).is_err() {
                return Ok(false);
            }
        }
    }
}
