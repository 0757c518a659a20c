//! The service thread: listeners, handshakes and deadlines go on while the program computes.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, TryRecvError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

use crate::Waker;
use crate::sleeper::timespec;

/// How often the engine is visited when no duty has news.
pub const TICK: Duration = Duration::from_millis(500);

/// A transport's or a launcher's work on the service thread.
pub trait Duty: Send {
    /// Readable while there is something to attend to. With none, it is attended to twice a second.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;
    /// Does what is due, without blocking.
    fn attend(&mut self, now: Instant) -> Attended;
}

/// What came of [`Duty::attend`].
#[derive(Debug, Default)]
pub struct Attended {
    /// The engine has something new to act on.
    pub news: bool,
    /// Attend again by then, even if the descriptor stays quiet.
    pub deadline: Option<Instant>,
}

/// The running thread. Dropping it ends the thread and drops the duties.
pub struct Service {
    /// More duties. Its end is the thread's.
    orders: Option<mpsc::Sender<Box<dyn Duty>>>,
    bell: Arc<Waker>,
    thread: Option<JoinHandle<()>>,
}

impl Service {
    /// Starts the thread, with every signal blocked. It calls `visit` after news and twice a second.
    pub fn spawn(duties: Vec<Box<dyn Duty>>, visit: impl FnMut(Instant) + Send + 'static) -> io::Result<Self> {
        let (bell, (orders, ordered)) = (Arc::new(Waker::new()?), mpsc::channel());
        let heard = Arc::clone(&bell);
        let thread = estafet_sys::spawn_deaf("estafet-service", move || serve(duties, &ordered, &heard, visit))?;
        Ok(Self { orders: Some(orders), bell, thread: Some(thread) })
    }

    /// Gives it one more duty.
    pub fn add(&self, duty: Box<dyn Duty>) {
        // The thread lives as long as we do.
        let _ = self.orders.as_ref().map(|orders| orders.send(duty));
        self.bell.wake();
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.orders = None;
        self.bell.wake();
        // A panic there has aborted the process already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn serve(
    mut duties: Vec<Box<dyn Duty>>,
    orders: &mpsc::Receiver<Box<dyn Duty>>,
    bell: &Waker,
    mut visit: impl FnMut(Instant),
) {
    // Without this thread, peers would wait for handshakes in silence.
    let no_unwinding = crate::AbortOnUnwind::new();
    let mut tick = Instant::now() + TICK;
    loop {
        let now = Instant::now();
        let attended: Vec<_> = duties.iter_mut().map(|duty| duty.attend(now)).collect();
        if now >= tick || attended.iter().any(|duty| duty.news) {
            visit(now);
            tick = now + TICK;
        }
        let until = attended.iter().filter_map(|duty| duty.deadline).fold(tick, Instant::min);
        let watched = std::iter::once(bell.as_fd()).chain(duties.iter().filter_map(|duty| duty.descriptor()));
        let mut watched: Vec<_> = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // An interruption is an early return like any other.
        let _ = poll(&mut watched, Some(&timespec(until.saturating_duration_since(Instant::now()))));
        if !watched[0].revents().is_empty() {
            let _ = rustix::io::read(bell, &mut [0; 8]);
            loop {
                match orders.try_recv() {
                    Ok(duty) => duties.push(duty),
                    Err(TryRecvError::Empty) => break,
                    Err(TryRecvError::Disconnected) => return no_unwinding.defuse(),
                }
            }
        }
    }
}
