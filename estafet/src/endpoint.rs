//! What the world, its communicators and its requests share.

use std::ops::Deref;
use std::sync::atomic::{AtomicU32, Ordering};

use estafet_engine::api::{Result, Status};
use estafet_engine::{Membership, Outcome};

use crate::dropped::{Callback, DroppedRequests};

pub(crate) const NUMBER_BITS: u32 = 28;

pub(crate) struct Endpoint {
    membership: Membership<Callback>,
    pub dropped: DroppedRequests,
    last_number: AtomicU32,
}

impl Deref for Endpoint {
    type Target = Membership<Callback>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.membership
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if !self.engine.is_forked() {
            self.dropped.free_ended(&self.engine, usize::MAX);
        }
    }
}

impl Endpoint {
    pub fn new(membership: Membership<Callback>) -> Self {
        Self { membership, dropped: DroppedRequests::default(), last_number: AtomicU32::new(0) }
    }

    /// One for a new communicator or window. It is never that of the world, which is zero.
    pub fn next_number(&self) -> u32 {
        // Relaxed: only its uniqueness matters.
        self.last_number.fetch_add(1, Ordering::Relaxed) % ((1 << NUMBER_BITS) - 1) + 1
    }

    /// The result of a request that had room for `capacity` bytes.
    #[inline]
    pub fn check(&self, status: estafet_engine::Status, capacity: usize) -> Result<Status> {
        match status.outcome {
            Outcome::Done => Ok(status.into()),
            _ => self.engine.error(&status, capacity).map_or(Ok(status.into()), Err),
        }
    }
}
