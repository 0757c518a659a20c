//! The alarm that has the service thread flush, when the program has gone off to compute.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};

/// Each ring costs a busy rank some ten microseconds.
pub const SOON: Duration = Duration::from_millis(2);

/// Whether an endpoint has staged frames, for any thread to see without its lock.
#[derive(Clone)]
pub struct Staging(Arc<(AtomicBool, OwnedFd)>);

impl Staging {
    /// Whether a flush would find anything of this thread's.
    #[inline(always)]
    pub fn is_pending(&self) -> bool {
        // Relaxed: the flush takes the lock.
        self.0.0.load(Relaxed)
    }

    /// The same for the service thread, when the timer has fired.
    pub(crate) fn is_overdue(&self) -> bool {
        // SeqCst, with the store in `Alarm::set`.
        self.0.0.load(SeqCst)
    }
}

impl AsFd for Staging {
    /// The timer. Watch it edge-triggered.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.1.as_fd()
    }
}

/// The transport's side. The timer is never cancelled, so a stream of bursts sets it once per period.
pub struct Alarm {
    pub staging: Staging,
    /// The timer fires no sooner.
    due: Instant,
}

impl Alarm {
    pub fn new() -> io::Result<Self> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        Ok(Self { staging: Staging(Arc::new((AtomicBool::new(false), timer))), due: Instant::now() })
    }

    /// Asks for a flush within `delay`.
    pub fn set(&mut self, delay: Duration) {
        // SeqCst, with the load in `is_overdue`, and before the look at the clock: a timer that is
        // not due then will see it.
        self.staging.0.0.store(true, SeqCst);
        let now = Instant::now();
        if !(now..=now + delay).contains(&self.due) {
            self.due = now + delay;
            let once = Itimerspec { it_interval: Default::default(), it_value: delay.try_into().expect("it is short") };
            // It fails only for a bad argument.
            let _ = timerfd_settime(&self.staging, TimerfdTimerFlags::empty(), &once);
        }
    }

    pub fn clear(&mut self) {
        // Relaxed: if this is seen late, the cost is one needless visit.
        self.staging.0.0.store(false, Relaxed);
    }
}
