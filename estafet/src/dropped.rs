//! Callbacks, and the requests that were dropped before they ended, whose buffers must be freed when they have.
//!
//! Completions would not do for those: a program that only starts sends never runs any.

use std::collections::VecDeque;
use std::sync::Mutex;

use estafet_engine::{AbortOnUnwind, Completion, Engine, RequestId, Runnable, Status, lock};

/// More than one, so that those which have ended go faster than new ones come.
const CHECKS_PER_DROP: usize = 3;

pub(crate) struct Callback(pub Box<dyn FnOnce(Status) + Send>);

impl Completion for Callback {}

impl Runnable for Callback {
    fn run(self, status: Status) {
        without_unwinding(|| self.0(status));
    }
}

#[inline(always)]
pub(crate) fn without_unwinding<R>(f: impl FnOnce() -> R) -> R {
    let guard = AbortOnUnwind::new();
    let result = f();
    guard.dismiss();
    result
}

#[derive(Default)]
pub(crate) struct DroppedRequests(Mutex<VecDeque<(RequestId, Callback)>>);

impl DroppedRequests {
    /// Takes over `request`, and runs `free` some time after it has ended.
    pub fn add(&self, engine: &Engine<Callback>, request: RequestId, free: Callback) {
        lock(&self.0).push_front((request, free));
        self.free_ended(engine, CHECKS_PER_DROP);
    }

    /// Checks up to `most` of them, in rotation.
    pub fn free_ended(&self, engine: &Engine<Callback>, most: usize) {
        let mut dropped = lock(&self.0);
        for _ in 0..most.min(dropped.len()) {
            let Some((request, free)) = dropped.pop_front() else { break };
            match engine.with_requests(|requests| requests.take(request)) {
                Some(status) => free.run(status),
                None => dropped.push_back((request, free)),
            }
        }
    }
}
