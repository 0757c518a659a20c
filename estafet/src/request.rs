//! Operations under way. A request owns its buffer, and if it is dropped, the engine does.
#![expect(unsafe_code)]

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Instant;

use crate::engine::{
    self, Completion, Label, Mode, NoHost, Pattern, PeerId, Pml, ReceiveBuffer, Region, RegionMut, RequestId, Runnable,
    SendBuffer, Transports,
};
use crate::lending::without_unwinding;
use crate::world::Endpoint;
use crate::{Pod, Result, Status};

pub(crate) struct Callback(pub Box<dyn FnOnce(engine::Status) + Send>);

impl Completion for Callback {}

impl Runnable for Callback {
    fn run(self, status: engine::Status) {
        without_unwinding(|| self.0(status));
    }
}

/// A vector that the engine may be using. It is freed only through `reclaim`, so losing it leaks it.
struct Lent<T>(*mut T, usize, usize);

// SAFETY: it is a vector, and gives no access through a shared reference.
unsafe impl<T: Send> Send for Lent<T> {}
// SAFETY: as above.
unsafe impl<T: Send> Sync for Lent<T> {}

impl<T> Lent<T> {
    fn new(vector: Vec<T>) -> Self {
        let mut vector = ManuallyDrop::new(vector);
        Self(vector.as_mut_ptr(), vector.len(), vector.capacity())
    }

    fn bytes(&self) -> usize {
        self.1 * size_of::<T>()
    }

    /// The status shows that the request has ended.
    fn reclaim(self, _ended: &engine::Status) -> Vec<T> {
        // SAFETY: these are the parts of a vector, and the engine has done with it.
        unsafe { Vec::from_raw_parts(self.0, self.1, self.2) }
    }
}

/// A send or a receive that has been started.
///
/// If it is dropped, a send is still delivered, and a receive is cancelled.
#[must_use = "a dropped receive is cancelled, and a dropped send reports no error"]
pub struct Request<T: Pod + Send> {
    endpoint: Arc<Endpoint>,
    id: RequestId,
    /// There until the request is waited for or given a callback.
    buffer: Option<Lent<T>>,
    is_receive: bool,
}

impl<T: Pod + Send> Request<T> {
    pub(crate) fn send(endpoint: &Arc<Endpoint>, to: PeerId, label: Label, data: Vec<T>, mode: Mode) -> Self {
        let lent = Lent::new(data);
        // SAFETY: the vector is left alone until the request has ended, and a `Pod` has no padding.
        let buffer = SendBuffer::Contiguous(unsafe { Region::new(lent.0.cast(), lent.bytes()) });
        let id = endpoint.engine.with(|pml| pml.send(to, label, buffer, mode, None));
        Self { endpoint: Arc::clone(endpoint), id, buffer: Some(lent), is_receive: false }
    }

    pub(crate) fn receive(endpoint: &Arc<Endpoint>, from: Option<PeerId>, pattern: Pattern, into: Vec<T>) -> Self {
        let lent = Lent::new(into);
        // SAFETY: the vector is left alone until the request has ended, and any bytes make a `Pod`.
        let buffer = ReceiveBuffer::Contiguous(unsafe { RegionMut::new(lent.0.cast(), lent.bytes()) });
        let id = endpoint.engine.with(|pml| pml.receive(from, pattern, buffer, None));
        Self { endpoint: Arc::clone(endpoint), id, buffer: Some(lent), is_receive: true }
    }

    /// Waits until it has ended, and gives back its buffer. For a deadline, use [`wait_all`] first.
    pub fn wait(mut self) -> Result<(Vec<T>, Status)> {
        let id = self.id;
        let status = self.endpoint.engine.wait(&NoHost, None, |pml| pml.take(id))?;
        finish(&self.endpoint, self.buffer.take().expect("a request ends once"), status)
    }

    /// Whether it has ended, so that [`wait`](Self::wait) returns at once. It moves messages, too.
    pub fn test(&self) -> bool {
        self.endpoint.engine.poll();
        self.endpoint.engine.with(|pml| self.has_ended(pml))
    }

    /// Asks that it end with [`Error::Cancelled`](crate::Error::Cancelled). If it has been matched,
    /// or is a short standard send that has left, it ends as if this had not been called.
    pub fn cancel(&self) {
        self.endpoint.engine.with(|pml| pml.cancel(self.id));
    }

    /// Has `callback` run with what [`wait`](Self::wait) would return, on a thread that waits or
    /// calls [`progress`](crate::Communicator::progress). The callback may use Estafet, and may wait.
    pub fn on_completion(mut self, callback: impl FnOnce(Result<(Vec<T>, Status)>) + Send + 'static) {
        let id = self.id;
        let (endpoint, buffer) = (Arc::downgrade(&self.endpoint), self.buffer.take().expect("a request ends once"));
        let run = move |status| callback(finish(&endpoint.upgrade().expect("somebody is polling it"), buffer, status));
        self.endpoint.engine.with(|pml| pml.notify(id, Callback(Box::new(run))));
    }

    fn has_ended(&self, pml: &Pml<Transports, Callback>) -> bool {
        pml.status(self.id).is_some()
    }
}

fn finish<T>(endpoint: &Endpoint, lent: Lent<T>, status: engine::Status) -> Result<(Vec<T>, Status)> {
    let (capacity, buffer) = (lent.bytes(), lent.reclaim(&status));
    Ok((buffer, endpoint.check(status, capacity)?))
}

impl<T: Pod + Send> Drop for Request<T> {
    fn drop(&mut self) {
        let Some(buffer) = self.buffer.take().filter(|_| !self.endpoint.engine.is_forked()) else { return };
        if self.is_receive {
            self.cancel();
        }
        self.endpoint.orphans.adopt(
            &self.endpoint.engine,
            self.id,
            Callback(Box::new(|status| drop(buffer.reclaim(&status)))),
        );
    }
}

impl<T: Pod + Send> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_receive { "Request(receive)" } else { "Request(send)" })
    }
}

/// `None` for no requests.
fn wait_for<T: Pod + Send, R: Send>(
    requests: &[Request<T>],
    deadline: Option<Instant>,
    mut done: impl FnMut(&Pml<Transports, Callback>) -> Option<R> + Send,
) -> Result<Option<R>> {
    let Some(Request { endpoint, .. }) = requests.first() else { return Ok(None) };
    assert!(
        requests.iter().all(|other| Arc::ptr_eq(endpoint, &other.endpoint)),
        "the requests belong to different worlds"
    );
    Ok(Some(endpoint.engine.wait(&NoHost, deadline, |pml| done(pml))?))
}

/// Waits until one of `requests` has ended, and returns its index, or `None` if there are none.
///
/// # Panics
/// If they do not all belong to one [`World`](crate::World). So do [`wait_some`] and [`wait_all`].
pub fn wait_any<T: Pod + Send>(requests: &[Request<T>], deadline: Option<Instant>) -> Result<Option<usize>> {
    wait_for(requests, deadline, |pml| requests.iter().position(|request| request.has_ended(pml)))
}

/// Waits until one of `requests` has ended, and returns the indices of all that have.
pub fn wait_some<T: Pod + Send>(requests: &[Request<T>], deadline: Option<Instant>) -> Result<Vec<usize>> {
    let ended = |pml: &Pml<_, _>| (0..requests.len()).filter(|&at| requests[at].has_ended(pml)).collect::<Vec<_>>();
    Ok(wait_for(requests, deadline, |pml| Some(ended(pml)).filter(|ended| !ended.is_empty()))?.unwrap_or_default())
}

/// Waits until all of `requests` have ended. [`Request::wait`] then gives each one's result.
///
/// ```
/// # use std::time::{Duration, Instant};
/// let world = estafet::init().unwrap();
/// let requests = [world.irecv(0, 1, vec![0u8; 2]).unwrap()];
/// let soon = Instant::now() + Duration::from_millis(1);
/// assert!(matches!(estafet::wait_all(&requests, Some(soon)), Err(estafet::Error::TimedOut)));
///
/// world.send(0, 1, b"hi").unwrap();
/// let [receive] = requests;
/// assert_eq!(receive.wait().unwrap().0, b"hi");
/// ```
pub fn wait_all<T: Pod + Send>(requests: &[Request<T>], deadline: Option<Instant>) -> Result<()> {
    let mut ended = 0;
    let all = |pml: &Pml<_, _>| {
        ended += requests[ended..].iter().take_while(|request| request.has_ended(pml)).count();
        (ended == requests.len()).then_some(())
    };
    wait_for(requests, deadline, all).map(drop)
}
