//! Requests that were dropped before they ended, and whose buffers must be freed when they have.
//!
//! Completions would not do: a program that only starts sends never runs any.

use std::collections::VecDeque;
use std::sync::Mutex;

use crate::engine::{Engine, RequestId, Runnable, lock};
use crate::request::Callback;

/// More than one, so that those which have ended go faster than new ones come.
const LOOKS_PER_ADOPTION: usize = 3;

#[derive(Default)]
pub(crate) struct Orphans(Mutex<VecDeque<(RequestId, Callback)>>);

impl Orphans {
    /// Takes over `request`, and runs `free` some time after it has ended.
    pub fn adopt(&self, engine: &Engine<Callback>, request: RequestId, free: Callback) {
        lock(&self.0).push_front((request, free));
        self.reap(engine, LOOKS_PER_ADOPTION);
    }

    /// Looks at that many, in rotation.
    pub fn reap(&self, engine: &Engine<Callback>, looks: usize) {
        let mut orphans = lock(&self.0);
        for _ in 0..looks.min(orphans.len()) {
            let Some((request, free)) = orphans.pop_front() else { break };
            match engine.with(|pml| pml.take(request)) {
                Some(status) => free.run(status),
                None => orphans.push_back((request, free)),
            }
        }
    }
}
