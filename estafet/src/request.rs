//! Operations under way. A request owns its buffer, and if it is dropped, the engine does.
#![expect(unsafe_code)]

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Instant;

use bytemuck::Pod;
use estafet_engine::api::{Result, Status};
use estafet_engine::{
    self as engine, MatchInfo, Mode, NoHost, Pattern, PeerId, ReceiveBuffer, Region, RegionMut, RequestId, Requests,
    SendBuffer, Strided, StridedMut,
};

use crate::blocking::ONE_INSTANCE;
use crate::dropped::Callback;
use crate::endpoint::Endpoint;
use crate::layout::Layout;

/// A vector that the engine may be using. Losing it leaks it.
pub(crate) struct InFlight<T> {
    start: *mut T,
    len: usize,
    capacity: usize,
    /// The bytes that a receive has room for.
    room: usize,
}

// SAFETY: it owns its elements as a vector does.
unsafe impl<T: Send> Send for InFlight<T> {}
// SAFETY: a shared reference gives no access to the elements.
unsafe impl<T: Send> Sync for InFlight<T> {}

impl<T> InFlight<T> {
    pub fn new(vector: Vec<T>, room: usize) -> Self {
        let mut vector = ManuallyDrop::new(vector);
        Self { start: vector.as_mut_ptr(), len: vector.len(), capacity: vector.capacity(), room }
    }

    /// The status shows that the request has ended.
    fn reclaim(self, _ended: &engine::Status) -> Vec<T> {
        // SAFETY: the engine has done with it.
        unsafe { self.into_vec() }
    }

    /// # Safety
    /// The engine has done with it.
    pub unsafe fn into_vec(self) -> Vec<T> {
        // SAFETY: these are the parts of a vector.
        unsafe { Vec::from_raw_parts(self.start, self.len, self.capacity) }
    }

    /// # Safety
    /// The region is not used once the vector has been taken back.
    pub unsafe fn region(&self) -> RegionMut
    where
        T: Pod,
    {
        // SAFETY: the caller vouches for the lifetime, and any bytes make a `Pod`.
        unsafe { RegionMut::new(self.start.cast(), self.len * size_of::<T>()) }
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
    buffer: Option<InFlight<T>>,
    is_receive: bool,
}

impl<T: Pod + Send> Request<T> {
    pub(crate) fn send(
        endpoint: &Arc<Endpoint>,
        to: PeerId,
        info: MatchInfo,
        data: Vec<T>,
        layout: Option<&Layout<T>>,
        mode: Mode,
    ) -> Self {
        let layout = layout.map(|layout| layout.within(data.len()));
        let vector = InFlight::new(data, 0);
        // SAFETY: the vector holds the layout and is left alone until the request has ended, and a `Pod` has no padding.
        let buffer = unsafe {
            match layout {
                Some(layout) => Strided::new(vector.start.cast(), 1, layout).expect(ONE_INSTANCE).into(),
                None => SendBuffer::Contiguous(Region::new(vector.start.cast(), vector.len * size_of::<T>())),
            }
        };
        let id = endpoint.engine.start_send(to, info, buffer, mode, None, |id| id);
        Self { endpoint: Arc::clone(endpoint), id, buffer: Some(vector), is_receive: false }
    }

    pub(crate) fn receive(
        endpoint: &Arc<Endpoint>,
        from: Option<PeerId>,
        pattern: Pattern,
        into: Vec<T>,
        layout: Option<&Layout<T>>,
    ) -> Self {
        let layout = layout.map(|layout| layout.within(into.len()));
        let room = layout.as_ref().map_or(size_of_val(&into[..]), |layout| layout.size());
        let vector = InFlight::new(into, room);
        // SAFETY: the vector holds the layout and is left alone until the request has ended, and any bytes make a `Pod`.
        let buffer = unsafe {
            match layout {
                Some(layout) => {
                    ReceiveBuffer::Strided(StridedMut::new(vector.start.cast(), 1, layout).expect(ONE_INSTANCE))
                }
                None => ReceiveBuffer::Contiguous(RegionMut::new(vector.start.cast(), room)),
            }
        };
        let id = endpoint.engine.start_receive(from, pattern, buffer, None, |id| id);
        Self { endpoint: Arc::clone(endpoint), id, buffer: Some(vector), is_receive: true }
    }

    /// Waits until it has ended, and gives back its buffer. For a deadline, use [`wait_all`] first.
    pub fn wait(mut self) -> Result<(Vec<T>, Status)> {
        let id = self.id;
        let status = self.endpoint.engine.wait(&NoHost, None, |requests| requests.take(id))?;
        finish(&self.endpoint, self.buffer.take().expect("a request ends once"), status)
    }

    /// Whether it has ended, so that [`wait`](Self::wait) returns at once. It moves messages, too.
    pub fn test(&self) -> bool {
        self.endpoint.engine.poll();
        self.endpoint.engine.with_requests(|requests| requests.has_ended(self.id))
    }

    /// Asks that it end with [`Error::Cancelled`](crate::Error::Cancelled). If it has been matched,
    /// or is a short standard send that has left, it ends as if this had not been called.
    pub fn cancel(&self) {
        self.endpoint.engine.cancel(self.id);
    }

    /// Has `callback` run with what [`wait`](Self::wait) would return, on a thread that waits or
    /// calls [`progress`](crate::Communicator::progress). The callback may use Estafet, and may wait.
    pub fn on_completion(mut self, callback: impl FnOnce(Result<(Vec<T>, Status)>) + Send + 'static) {
        let endpoint = Arc::downgrade(&self.endpoint);
        let buffer = self.buffer.take().expect("a request ends once");
        let run = move |status| callback(finish(&endpoint.upgrade().expect("somebody is polling it"), buffer, status));
        self.endpoint.engine.notify(self.id, Callback(Box::new(run)));
    }
}

fn finish<T>(endpoint: &Endpoint, vector: InFlight<T>, status: engine::Status) -> Result<(Vec<T>, Status)> {
    let capacity = vector.room;
    Ok((vector.reclaim(&status), endpoint.check(status, capacity)?))
}

impl<T: Pod + Send> Drop for Request<T> {
    fn drop(&mut self) {
        let Some(buffer) = self.buffer.take().filter(|_| !self.endpoint.engine.is_forked()) else { return };
        if self.is_receive {
            self.cancel();
        }
        self.endpoint.dropped.add(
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
    mut done: impl FnMut(&Requests<'_, Callback>) -> Option<R> + Send,
) -> Result<Option<R>> {
    let Some(Request { endpoint, .. }) = requests.first() else { return Ok(None) };
    assert!(
        requests.iter().all(|other| Arc::ptr_eq(endpoint, &other.endpoint)),
        "the requests belong to different worlds"
    );
    Ok(Some(endpoint.engine.wait(&NoHost, deadline, |table| done(table))?))
}

/// Waits until one of `requests` has ended, and returns its index, or `None` if there are none.
///
/// # Panics
/// If they do not all belong to one [`World`](crate::World). So do [`wait_some`] and [`wait_all`].
pub fn wait_any<T: Pod + Send>(requests: &[Request<T>], deadline: Option<Instant>) -> Result<Option<usize>> {
    wait_for(requests, deadline, |table| requests.iter().position(|request| table.has_ended(request.id)))
}

/// Waits until one of `requests` has ended, and returns the indices of all that have.
pub fn wait_some<T: Pod + Send>(requests: &[Request<T>], deadline: Option<Instant>) -> Result<Vec<usize>> {
    let ended = |table: &Requests<'_, _>| {
        (0..requests.len()).filter(|&at| table.has_ended(requests[at].id)).collect::<Vec<_>>()
    };
    Ok(wait_for(requests, deadline, |table| Some(ended(table)).filter(|ended| !ended.is_empty()))?.unwrap_or_default())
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
    let all = |table: &Requests<'_, _>| {
        ended += requests[ended..].iter().take_while(|request| table.has_ended(request.id)).count();
        (ended == requests.len()).then_some(())
    };
    wait_for(requests, deadline, all).map(drop)
}
