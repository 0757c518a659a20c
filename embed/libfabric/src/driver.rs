//! Progress is manual: reading a queue or a counter polls the endpoints that report to it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use estafet_engine::{Host, WaitError, lock};
use estafet_progress::{BiasedLock, Waker};
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};

use crate::code::{Code, Result};

/// How often a wait looks at its condition while there is no endpoint to wait on.
const NAP: Duration = Duration::from_millis(1);

/// Among the sleepers: the program on the descriptor, and a thread in a wait.
const ON_DESCRIPTOR: u8 = 1;
const IN_WAIT: u8 = 2;

/// What a waiting thread waits for.
pub type Condition<'a> = dyn Fn() -> bool + Sync + 'a;

/// An endpoint, as a queue or a counter sees it. The methods are those of its engine.
pub trait Driven: Send + Sync {
    fn poll(&self) -> bool;
    fn yields_when_idle(&self) -> bool;
    fn descriptor(&self) -> Result<BorrowedFd<'_>>;
    fn arm(&self) -> Option<Duration>;
    fn wait(
        &self,
        others: &Others<'_>,
        deadline: Option<Instant>,
        done: &Condition<'_>,
    ) -> std::result::Result<(), WaitError>;
    fn wake_waits(&self);
}

/// The endpoints that a wait on the first has to poll as well.
pub struct Others<'a>(&'a [Arc<dyn Driven>]);

impl Host for Others<'_> {
    fn is_present(&self) -> bool {
        !self.0.is_empty()
    }

    fn is_interruptible(&self) -> bool {
        true
    }

    fn progress(&self) -> bool {
        self.0.iter().fold(false, |is_active, endpoint| endpoint.poll() | is_active)
    }
}

struct WaitObject {
    /// What the program may sleep on. It watches `waker` and each endpoint.
    epoll: OwnedFd,
    waker: Waker,
    /// The endpoint of each thread that is in a wait.
    waited_on: Mutex<Vec<Arc<dyn Driven>>>,
    /// Who may be asleep. Both sides change it with acquire and release, so one of them sees the other's work.
    sleepers: AtomicU8,
}

pub struct Driver {
    endpoints: BiasedLock<Vec<Arc<dyn Driven>>>,
    /// Counts changes to those. Relaxed: `wake` follows each.
    changes: AtomicU64,
    wait_object: Option<WaitObject>,
}

impl WaitObject {
    fn new() -> std::io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let object = Self { epoll, waker: Waker::new()?, waited_on: Mutex::default(), sleepers: AtomicU8::new(0) };
        object.watch(object.waker.as_fd()).map(|()| object)
    }

    fn watch(&self, descriptor: BorrowedFd<'_>) -> std::io::Result<()> {
        Ok(epoll::add(&self.epoll, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
    }
}

impl Driver {
    pub fn new(may_wait: bool) -> Result<Self> {
        let wait_object = may_wait.then(WaitObject::new).transpose()?;
        Ok(Self { endpoints: BiasedLock::new(Vec::new()), changes: AtomicU64::new(0), wait_object })
    }

    pub fn add(&self, endpoint: &Arc<dyn Driven>) -> Result<()> {
        let mut endpoints = self.endpoints.lock();
        if !endpoints.iter().any(|known| Arc::ptr_eq(known, endpoint)) {
            if let Some(object) = &self.wait_object {
                object.watch(endpoint.descriptor()?)?;
            }
            endpoints.push(Arc::clone(endpoint));
            self.changes.fetch_add(1, Relaxed);
            self.wake();
        }
        Ok(())
    }

    pub fn remove(&self, endpoint: &Arc<dyn Driven>) {
        self.endpoints.lock().retain(|known| !Arc::ptr_eq(known, endpoint));
        self.changes.fetch_add(1, Relaxed);
        self.wake();
    }

    /// Hosts spin round this call, so among more ranks than CPUs it yields when there is nothing to do.
    #[inline]
    pub fn poll(&self, is_idle: impl FnOnce() -> bool) {
        let mut is_active = false;
        let mut yields = false;
        for endpoint in self.endpoints.lock().iter() {
            is_active |= endpoint.poll();
            yields |= !is_active && endpoint.yields_when_idle();
        }
        if yields && !is_active && is_idle() {
            std::thread::yield_now();
        }
    }

    /// Ends any sleep, after a change that a sleeper may be waiting for.
    #[inline]
    pub fn wake(&self) {
        let Some(object) = &self.wait_object else { return };
        let sleepers = object.sleepers.swap(0, AcqRel);
        if sleepers & ON_DESCRIPTOR != 0 {
            object.waker.wake();
        }
        if sleepers & IN_WAIT != 0 {
            for endpoint in lock(&object.waited_on).iter() {
                endpoint.wake_waits();
            }
        }
    }

    fn wait_object(&self) -> Result<&WaitObject> {
        self.wait_object.as_ref().ok_or(Code::UNSUPPORTED)
    }

    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.wait_object()?.epoll.as_fd())
    }

    /// Succeeds if the caller may sleep on the descriptor for as long as it likes.
    pub fn try_wait(&self, is_done: impl Fn() -> bool) -> Result<()> {
        let object = self.wait_object()?;
        loop {
            let was_woken = object.waker.reset();
            object.sleepers.fetch_or(ON_DESCRIPTOR, AcqRel);
            if is_done() {
                // It may have been meant for another sleeper too.
                was_woken.then(|| object.waker.wake());
                return Err(Code::AGAIN);
            }
            let Some(briefly) = self.endpoints.lock().iter().filter_map(|endpoint| endpoint.arm()).min() else {
                return Ok(());
            };
            let timeout = Timespec::try_from(briefly).ok();
            Code::AGAIN.unless(
                !briefly.is_zero() && poll(&mut [PollFd::new(&object.epoll, PollFlags::IN)], timeout.as_ref()) == Ok(0),
            )?;
        }
    }

    /// Waits until `is_done`. Returns false if the deadline passes, or a signal comes.
    pub fn wait(&self, deadline: Option<Instant>, is_done: impl Fn() -> bool + Sync) -> Result<bool> {
        let object = self.wait_object()?;
        loop {
            self.poll(|| false);
            if is_done() || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(is_done());
            }
            let changes = self.changes.load(Relaxed);
            let endpoints = self.endpoints.lock().clone();
            let Some((first, others)) = endpoints.split_first() else {
                std::thread::sleep(NAP);
                continue;
            };
            lock(&object.waited_on).push(Arc::clone(first));
            let done = || {
                // Relaxed: whoever clears the bit then has this evaluated again.
                if object.sleepers.load(Relaxed) & IN_WAIT == 0 {
                    object.sleepers.fetch_or(IN_WAIT, AcqRel);
                }
                is_done() || self.changes.load(Relaxed) != changes
            };
            object.sleepers.fetch_or(IN_WAIT, AcqRel);
            let waited = first.wait(&Others(others), deadline, &done);
            let mut waited_on = lock(&object.waited_on);
            waited_on.iter().position(|it| Arc::ptr_eq(it, first)).map(|at| waited_on.swap_remove(at));
            if waited.is_err() {
                return Ok(is_done());
            }
        }
    }
}
