//! The service thread: listeners, handshakes and deadlines go on while the program computes.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::mpsc::{self, TryRecvError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

use crate::primitive::register_heavy_fence;
use crate::sleeper::{Waker, timespec};
use crate::unwind::AbortOnUnwind;

/// Every task runs at least this often.
pub const TICK: Duration = Duration::from_millis(500);

/// Work on the service thread, such as a transport's or a launcher's.
pub trait ServiceTask: Send {
    /// It runs when one of these is readable.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// Does what is due, without blocking.
    fn run(&mut self, now: Instant) -> TaskResult;

    /// Another task has work for the engine. The task that drives the engine polls it, and returns its new deadline.
    fn poll_engine(&mut self, _now: Instant) -> Option<Instant> {
        None
    }
}

/// What came of [`ServiceTask::run`].
#[derive(Debug, Default)]
pub struct TaskResult {
    /// The engine has something new to act on.
    pub needs_poll: bool,
    /// It is to run again by then, even if its descriptors stay quiet.
    pub deadline: Option<Instant>,
}

/// The running thread. Dropping it ends the thread and drops the tasks.
pub struct ServiceThread {
    /// The thread ends when this channel is closed.
    new_tasks: Option<mpsc::Sender<Box<dyn ServiceTask>>>,
    waker: Arc<Waker>,
    thread: Option<JoinHandle<()>>,
}

impl ServiceThread {
    /// Starts the thread, with every signal blocked. Tasks that are due together run in this order.
    pub fn spawn(tasks: Vec<Box<dyn ServiceTask>>) -> io::Result<Self> {
        let waker = Arc::new(Waker::new()?);
        let (sender, receiver) = mpsc::channel();
        let theirs = Arc::clone(&waker);
        let thread =
            estafet_sys::spawn_with_signals_blocked("estafet-service", move || serve(tasks, &receiver, &theirs))?;
        Ok(Self { new_tasks: Some(sender), waker, thread: Some(thread) })
    }

    /// Gives it one more task.
    pub fn add(&self, task: Box<dyn ServiceTask>) {
        // The thread lives as long as we do.
        let _ = self.new_tasks.as_ref().map(|sender| sender.send(task));
        self.waker.wake();
    }
}

impl Drop for ServiceThread {
    fn drop(&mut self) {
        self.new_tasks = None;
        self.waker.wake();
        // A panic there has aborted the process already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Scheduled {
    task: Box<dyn ServiceTask>,
    due: Instant,
}

fn serve(tasks: Vec<Box<dyn ServiceTask>>, new_tasks: &mpsc::Receiver<Box<dyn ServiceTask>>, waker: &Waker) {
    // Without this thread, peers would wait for handshakes in silence.
    let no_unwinding = AbortOnUnwind::new();
    register_heavy_fence();
    let schedule = |task| Scheduled { task, due: Instant::now() };
    let mut tasks: Vec<_> = tasks.into_iter().map(schedule).collect();
    let mut next_tick = Instant::now() + TICK;
    loop {
        let now = Instant::now();
        if now >= next_tick {
            next_tick = now + TICK;
        }
        run_due(&mut tasks, now, next_tick);
        if !sleep(&mut tasks, waker) {
            continue;
        }
        waker.reset();
        loop {
            match new_tasks.try_recv() {
                Ok(task) => tasks.push(schedule(task)),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return no_unwinding.dismiss(),
            }
        }
    }
}

/// Tasks without a deadline of their own share one tick, so that the thread wakes once for them all.
fn run_due(tasks: &mut [Scheduled], now: Instant, next_tick: Instant) {
    let mut needs_poll = false;
    for Scheduled { task, due } in tasks.iter_mut().filter(|it| it.due <= now) {
        let result = task.run(now);
        needs_poll |= result.needs_poll;
        *due = result.deadline.map_or(next_tick, |deadline| deadline.min(next_tick));
    }
    if needs_poll {
        for Scheduled { task, due } in tasks {
            if let Some(deadline) = task.poll_engine(now) {
                *due = deadline.min(*due);
            }
        }
    }
}

/// Sleeps until a task is due, and marks those whose descriptors are readable. Says whether `waker` has fired.
fn sleep(tasks: &mut [Scheduled], waker: &Waker) -> bool {
    let mut watched = vec![PollFd::new(waker, PollFlags::IN)];
    let mut owners = Vec::new();
    for (index, Scheduled { task, .. }) in tasks.iter().enumerate() {
        for descriptor in task.descriptors() {
            watched.push(PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
            owners.push(index);
        }
    }
    let now = Instant::now();
    let timeout = tasks.iter().map(|it| it.due.saturating_duration_since(now)).min().unwrap_or(TICK);
    // An interruption is an early return like any other.
    let _ = poll(&mut watched, Some(&timespec(timeout)));
    let fired: Vec<_> = watched.iter().map(|it| !it.revents().is_empty()).collect();
    for (&owner, _) in owners.iter().zip(&fired[1..]).filter(|(_, fired)| **fired) {
        tasks[owner].due = now;
    }
    fired[0]
}
