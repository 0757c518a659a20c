//! What the world, its communicators and its requests share.

use std::ops::Deref;

use estafet_engine::api::{Result, Status};
use estafet_engine::{Membership, Outcome};

use crate::dropped::{Callback, DroppedRequests};

pub(crate) struct Endpoint {
    membership: Membership<Callback>,
    pub dropped: DroppedRequests,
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
        Self { membership, dropped: DroppedRequests::default() }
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
