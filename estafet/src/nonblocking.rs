//! Non-blocking collectives. Each owns its buffer until it has ended.
#![expect(unsafe_code)]

use std::fmt;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use estafet_engine::api::Result;
use estafet_engine::{NoHost, OwnedCollective, RegionMut, lock};

use crate::communicator::Communicator;
use crate::endpoint::Endpoint;
use crate::reduction::Reduction;
use crate::request::InFlight;

/// A collective that has been started. It advances while any thread of this rank waits, or calls
/// [`progress`](Communicator::progress). If this is dropped, it goes on.
#[must_use = "a dropped collective reports no error"]
pub struct CollectiveRequest<T> {
    endpoint: Arc<Endpoint>,
    outcome: Arc<Mutex<Option<Result<Vec<T>>>>>,
}

impl Communicator {
    fn start<T: Pod + Send>(
        &self,
        data: Vec<T>,
        collective: impl FnOnce(RegionMut) -> OwnedCollective,
    ) -> Result<CollectiveRequest<T>> {
        let series = &self.team()?.nonblocking;
        let vector = InFlight::new(data, 0);
        // SAFETY: the vector is left alone until the collective has ended.
        let collective = collective(unsafe { vector.region() });
        if let Err(error) = series.check(&collective) {
            // SAFETY: the engine has not been given it.
            drop(unsafe { vector.into_vec() });
            return Err(error);
        }
        let request = CollectiveRequest { endpoint: Arc::clone(&self.endpoint), outcome: Arc::default() };
        let outcome = Arc::clone(&request.outcome);
        let done = move |result: Result<()>| {
            // SAFETY: the collective has ended.
            let vector = unsafe { vector.into_vec() };
            *lock(&outcome) = Some(result.map(|()| vector));
        };
        series.start(collective, Box::new(done)).map(|()| request)
    }

    /// Starts a [`barrier`](Self::barrier).
    pub fn ibarrier(&self) -> Result<CollectiveRequest<()>> {
        self.start(Vec::new(), |_| OwnedCollective::Barrier)
    }

    /// Starts a [`bcast`](Self::bcast).
    pub fn ibcast<T: Pod + Send>(&self, root: usize, data: Vec<T>) -> Result<CollectiveRequest<T>> {
        self.start(data, |data| OwnedCollective::Bcast(data, root))
    }

    /// Starts an [`allreduce_in_place`](Self::allreduce_in_place).
    pub fn iallreduce<T: Pod + Send>(
        &self,
        how: impl Into<Reduction<T>>,
        data: Vec<T>,
    ) -> Result<CollectiveRequest<T>> {
        let how = how.into().0;
        self.start(data, |data| OwnedCollective::Allreduce(how, data.readable(), data))
    }
}

impl<T: Send> CollectiveRequest<T> {
    /// Waits until it has ended, and gives back its buffer.
    pub fn wait(self) -> Result<Vec<T>> {
        self.endpoint.engine.wait(&NoHost, None, |_| lock(&self.outcome).take())?
    }

    /// Whether it has ended, so that [`wait`](Self::wait) returns at once. It moves messages, too.
    pub fn test(&self) -> bool {
        self.endpoint.engine.poll();
        lock(&self.outcome).is_some()
    }
}

impl<T> fmt::Debug for CollectiveRequest<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CollectiveRequest")
    }
}
