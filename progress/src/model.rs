//! The real lock and wait-sync under loom. No sleep here has a time limit, so a lost wake-up shows
//! as a deadlock.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use loom::sync::atomic::AtomicBool;
use loom::sync::{Condvar, Mutex};
use loom::thread;
use std::sync::Arc;

use crate::primitive::HAS_MEMBARRIER;
use crate::{Armed, BiasedLock, NoHost, Pollable, Progress, Sleep, WaitError, WaitPolicy};

fn check(preemptions: usize, scenario: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.max_branches = 10_000;
    model.check(scenario);
}

#[test]
fn the_lock_excludes_other_threads_while_the_bias_moves() {
    HAS_MEMBARRIER.set(true);
    for keeps_bias in [true, false] {
        check(3, move || {
            let lock = Arc::new(BiasedLock::new(0));
            let other = Arc::clone(&lock);
            let contender = thread::spawn(move || {
                for _ in 0..3 {
                    *(if keeps_bias { other.lock_keeping_bias() } else { other.lock() }) += 1;
                }
            });
            *lock.lock() += 1;
            *lock.lock() += 1;
            contender.join().unwrap();
            assert_eq!(*lock.lock(), 5);
        });
    }
}

type Callback = Box<dyn FnOnce() + Send>;

/// The world outside the engine: arcontenders, and the kernel's side of a sleep.
#[derive(Default)]
struct Wire {
    state: Mutex<WireState>,
    changed: Condvar,
}

#[derive(Default)]
struct WireState {
    arrived: VecDeque<Callback>,
    armed: bool,
    signalled: bool,
}

impl Wire {
    fn deliver(&self, callback: impl FnOnce() + Send + 'static) {
        let mut wire = self.state.lock().unwrap();
        wire.arrived.push_back(Box::new(callback));
        wire.signalled |= wire.armed;
        self.changed.notify_one();
    }
}

impl Sleep for Arc<Wire> {
    fn sleep(&self, _timeout: Option<Duration>) -> bool {
        let mut wire = self.state.lock().unwrap();
        while !std::mem::take(&mut wire.signalled) {
            wire = self.changed.wait(wire).unwrap();
        }
        false
    }

    fn wake(&self) {
        self.state.lock().unwrap().signalled = true;
        self.changed.notify_one();
    }
}

struct Engine {
    wire: Arc<Wire>,
    completions: VecDeque<Callback>,
}

impl Pollable for Engine {
    type Completion = Callback;

    fn poll(&mut self) -> bool {
        let before = self.completions.len();
        self.completions.append(&mut self.wire.state.lock().unwrap().arrived);
        self.completions.len() > before
    }

    fn pop_completion(&mut self) -> Option<Callback> {
        self.completions.pop_front()
    }

    fn complete(callback: Callback) {
        callback();
    }

    fn arm(&mut self) -> Armed {
        let mut wire = self.wire.state.lock().unwrap();
        wire.armed = true;
        if wire.arrived.is_empty() && self.completions.is_empty() { Armed::Soundly } else { Armed::Busy }
    }

    fn disarm(&mut self) {
        self.wire.state.lock().unwrap().armed = false;
    }
}

/// An engine and three requests.
#[derive(Clone)]
struct Fixture {
    progress: Arc<Progress<Engine, Arc<Wire>>>,
    wire: Arc<Wire>,
    done: Arc<[AtomicBool; 3]>,
}

impl Fixture {
    fn new(nested_waits: usize) -> Self {
        Self::yielding(nested_waits, 0)
    }

    fn yielding(nested_waits: usize, yields: u32) -> Self {
        let wire = Arc::new(Wire::default());
        let engine = Engine { wire: Arc::clone(&wire), completions: VecDeque::new() };
        let spin_time = Duration::ZERO;
        let yield_time = Duration::MAX;
        let policy =
            WaitPolicy { background: false, spin_time, nested_waits, yield_when_idle: Some(true), yields, yield_time };
        let progress = Arc::new(Progress::new(engine, Arc::clone(&wire), policy));
        Self { progress, wire, done: Arc::new(std::array::from_fn(|_| AtomicBool::new(false))) }
    }

    fn finish(&self, request: usize) {
        let done = Arc::clone(&self.done);
        self.wire.deliver(move || done[request].store(true, Relaxed));
    }

    /// Waits until `needed` of `requests` are done: one, any, some or all.
    fn wait(&self, requests: &[usize], needed: usize) -> Result<(), WaitError> {
        self.progress
            .wait(&NoHost, None, |_| requests.iter().filter(|&&r| self.done[r].load(Relaxed)).count() >= needed)
    }

    fn spawn(&self, f: impl FnOnce(Fixture) + 'static) -> thread::JoinHandle<()> {
        let fixture = self.clone();
        thread::spawn(move || f(fixture))
    }
}

#[test]
fn every_waiter_returns_whoever_polls_and_whoever_leaves_first() {
    for (first, second) in [((&[0][..], 1), (&[1][..], 1)), ((&[2, 1], 1), (&[0, 1], 2))] {
        check(1, move || {
            let fixture = Fixture::new(0);
            let waiters =
                [first, second].map(|(set, needed)| fixture.spawn(move |fixture| fixture.wait(set, needed).unwrap()));
            fixture.finish(0);
            fixture.finish(1);
            for waiter in waiters {
                waiter.join().unwrap();
            }
        });
    }
}

#[test]
fn a_poller_that_steps_aside_strands_nobody() {
    check(0, || {
        let fixture = Fixture::yielding(0, 2);
        let waiters = [1, 2].map(|request| fixture.spawn(move |fixture| fixture.wait(&[request], 1).unwrap()));
        fixture.finish(0);
        fixture.wait(&[0], 1).unwrap();
        for request in [1, 2] {
            fixture.finish(request);
        }
        for waiter in waiters {
            waiter.join().unwrap();
        }
    });
}

#[test]
fn the_role_passes_down_a_chain_of_three() {
    check(0, || {
        let fixture = Fixture::new(0);
        let waiters = [1, 2].map(|request| {
            fixture.spawn(move |fixture| {
                fixture.wait(&[request], 1).unwrap();
                fixture.finish((request + 1) % 3);
            })
        });
        fixture.finish(1);
        fixture.wait(&[0], 1).unwrap();
        for waiter in waiters {
            waiter.join().unwrap();
        }
    });
}

#[test]
fn a_completion_run_by_a_bystander_wakes_the_poller() {
    check(3, || {
        let fixture = Fixture::new(0);
        let waiter = fixture.spawn(|fixture| fixture.wait(&[0], 1).unwrap());
        fixture.finish(0);
        fixture.progress.poll();
        waiter.join().unwrap();
    });
}

#[test]
fn work_queued_by_another_thread_wakes_the_poller() {
    check(4, || {
        let fixture = Fixture::new(0);
        let waiter = fixture.spawn(|fixture| fixture.wait(&[0], 1).unwrap());
        let done = Arc::clone(&fixture.done);
        fixture.progress.with(|engine| engine.completions.push_back(Box::new(move || done[0].store(true, Relaxed))));
        waiter.join().unwrap();
    });
}

#[test]
fn a_wait_inside_a_callback_completes_beside_another_waiter() {
    check(1, || {
        let fixture = Fixture::new(1);
        let inner = fixture.clone();
        fixture.wire.deliver(move || {
            inner.wait(&[1], 1).unwrap();
            inner.done[0].store(true, Relaxed);
        });
        let waiters = [0, 0].map(|request| fixture.spawn(move |fixture| fixture.wait(&[request], 1).unwrap()));
        fixture.finish(1);
        for waiter in waiters {
            waiter.join().unwrap();
        }
    });
}

#[test]
fn a_wait_past_the_depth_limit_fails_at_once() {
    check(1, || {
        let fixture = Fixture::new(0);
        let inner = fixture.clone();
        fixture.wire.deliver(move || {
            assert_eq!(inner.wait(&[1], 1), Err(WaitError::TooDeep(0)));
            inner.finish(0);
        });
        fixture.wait(&[0], 1).unwrap();
    });
}
