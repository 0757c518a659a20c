//! What lies under the engine's lock.

use std::sync::Arc;
use std::time::Instant;

use estafet_btl::{Armed, PeerId, Transport};
use estafet_endpoint::Endpoint;
use estafet_osc::{Messages, Osc};
use estafet_pml::{Completion, MatchInfo, Mode, Pml, RequestId, SendBuffer, Status};
use estafet_progress::{AsyncPollable, Pollable};

use crate::profiler::Profiler;
use crate::registry::Transports;
use crate::waits::{Awaited, Resume, Waits};

/// A call that polls without waiting goes on for up to this many polls while a transfer advances.
const POLLS_PER_TEST: usize = 256;

/// What a request does when it completes. It runs with no lock held, and may use the engine.
pub trait Runnable: Completion + Send + 'static {
    /// Runs it.
    fn run(self, status: Status);
}

/// What the condition of a wait can see.
pub struct Requests<'a, C>(pub(crate) &'a mut Pml<C>);

impl<C: Runnable> Requests<'_, C> {
    /// Whether a request without a completion has ended.
    #[inline(always)]
    pub fn has_ended(&self, request: RequestId) -> bool {
        self.0.status(request).is_some()
    }

    /// Whether a completion that `is_wanted` accepts may be yet to run. It looks at every request.
    pub fn is_unreported(&self, is_wanted: impl Fn(&C) -> bool) -> bool {
        self.0.has_completions() || self.0.find_requests(is_wanted).next().is_some()
    }

    /// The status of a request without a completion, if it has ended. The request is then gone.
    #[inline(always)]
    pub fn take(&mut self, request: RequestId) -> Option<Status> {
        self.0.take(request)
    }
}

/// What a poll leaves to be run with no lock held.
pub enum Ready<C> {
    Request(C, Status),
    Task(Resume),
}

pub struct State<C> {
    pub endpoint: Endpoint<Transports>,
    pub pml: Pml<C>,
    pub osc: Osc,
    pub waits: Waits,
    is_waiting: bool,
    profiler: Option<Arc<Profiler>>,
}

impl<C: Runnable> State<C> {
    pub fn new(endpoint: Endpoint<Transports>, mut pml: Pml<C>, profiler: Option<Arc<Profiler>>) -> Self {
        if profiler.is_some() {
            pml.start_counting_traffic();
        }
        Self { endpoint, pml, osc: Osc::default(), waits: Waits::default(), is_waiting: false, profiler }
    }

    /// Whether [`poll_all`](Self::poll_all) is sure to do nothing, and no completion is left to run.
    #[inline(always)]
    pub fn is_idle(&mut self) -> bool {
        let has_messages = self.pml.has_completions() || self.pml.has_starved_senders();
        let has_work = has_messages || self.endpoint.peers().has_work() || self.osc.has_work(&self.pml);
        !has_work && self.waits.has_no_tasks() && self.endpoint.transport_mut().is_idle()
    }

    /// Whether `peer`, which may be any number, is up and has no frame ready to be taken.
    pub fn is_silent(&mut self, peer: PeerId) -> bool {
        let mut is_silent = self.endpoint.peers().get(peer).is_some_and(|peer| peer.is_up());
        if is_silent {
            self.endpoint.transport_mut().take_next::<()>(peer, 0, |_| {
                is_silent = false;
                None
            });
        }
        is_silent
    }

    #[inline(always)]
    pub fn poll_all(&mut self) -> bool {
        let is_active = self.poll_messages() | (self.osc.is_serving() && self.serve_windows());
        if self.waits.has_suspended() {
            self.resume_tasks();
        }
        is_active
    }

    #[cold]
    #[inline(never)]
    fn poll_with_profiler(&mut self) -> bool {
        let profiler = self.profiler.take().expect("the caller has seen it");
        let is_active = profiler.poll(self);
        self.profiler = Some(profiler);
        is_active
    }

    pub fn send(
        &mut self,
        to: PeerId,
        info: MatchInfo,
        buffer: SendBuffer,
        mode: Mode,
        completion: Option<C>,
    ) -> RequestId {
        self.prepare_to_send(to, buffer.len());
        self.pml.send(&mut self.endpoint, to, info, buffer, mode, completion)
    }

    /// See [`Pml::is_ready_to_send`].
    #[inline(always)]
    pub fn prepare_to_send(&mut self, to: PeerId, len: usize) {
        if !self.pml.is_ready_to_send(to, len) {
            self.endpoint.connect(to);
            self.poll_once();
        }
    }

    pub fn is_over(&mut self, awaited: &Awaited) -> bool {
        awaited.is_over(&mut self.osc, &mut Messages { pml: &mut self.pml, endpoint: &mut self.endpoint })
    }

    /// See [`Waits::end`].
    #[inline]
    pub fn end_wait(&mut self, key: usize) -> bool {
        self.waits.end(key, &mut self.osc, &mut Messages { pml: &mut self.pml, endpoint: &mut self.endpoint })
    }

    /// Serves the requests to this rank's windows, and says whether there were any.
    #[inline(never)]
    fn serve_windows(&mut self) -> bool {
        let is_active = self.osc.serve(&mut Messages { pml: &mut self.pml, endpoint: &mut self.endpoint });
        is_active | self.endpoint.progress(&mut self.pml)
    }

    #[inline(never)]
    fn resume_tasks(&mut self) {
        self.waits.resume_ready(&mut self.osc, &mut Messages { pml: &mut self.pml, endpoint: &mut self.endpoint });
    }

    #[inline(always)]
    fn poll_messages(&mut self) -> bool {
        if !self.endpoint.poll(&mut self.pml) {
            return self.pml.has_starved_senders() && self.pml.on_idle_poll(&mut self.endpoint, self.is_waiting);
        }
        if !self.is_waiting && self.pml.has_requests() {
            self.poll_while_transferring();
        }
        true
    }

    /// Sends on what is staged or queued.
    #[inline(always)]
    pub fn flush(&mut self) {
        self.endpoint.progress(&mut self.pml);
    }

    /// One copy of the poll, for all callers but the poller's loop.
    #[inline(never)]
    fn poll_once(&mut self) -> bool {
        self.endpoint.poll(&mut self.pml)
    }

    /// A program that tests now and then would otherwise need a call for each piece of a long message.
    #[inline(never)]
    fn poll_while_transferring(&mut self) {
        for _ in 0..POLLS_PER_TEST {
            if !(self.pml.has_requests() && self.poll_once()) {
                break;
            }
        }
    }

    /// Runs `f` as the service thread, which may run none of the program's code.
    fn asynchronously<R>(&mut self, f: impl FnOnce(&mut Self) -> R) -> R {
        self.pml.set_async(true);
        let result = f(self);
        self.pml.set_async(false);
        result
    }
}

impl<C: Runnable> Pollable for State<C> {
    type Completion = Ready<C>;

    #[inline]
    fn poll(&mut self) -> bool {
        if self.profiler.is_some() { self.poll_with_profiler() } else { self.poll_all() }
    }

    #[inline(always)]
    fn pop_completion(&mut self) -> Option<Ready<C>> {
        match self.pml.pop_completion() {
            Some((completion, status)) => Some(Ready::Request(completion, status)),
            None => self.waits.pop_ready().map(Ready::Task),
        }
    }

    #[inline(always)]
    fn complete(ready: Ready<C>) {
        match ready {
            Ready::Request(completion, status) => completion.run(status),
            Ready::Task(resume) => resume(),
        }
    }

    fn arm(&mut self) -> Armed {
        let has_served = self.osc.is_serving() && self.serve_windows();
        if has_served || self.pml.has_completions() || self.pml.on_blocked(&mut self.endpoint) {
            return Armed::Busy;
        }
        // This comes first: it discards the wake-ups that have come so far.
        let armed = self.endpoint.arm(&mut self.pml);
        armed.min(self.waits.arm(&mut self.osc, &mut Messages { pml: &mut self.pml, endpoint: &mut self.endpoint }))
    }

    fn before_sleep(&mut self) {
        if let Some(profiler) = &self.profiler {
            profiler.before_sleep(self);
        }
    }

    fn disarm(&mut self) {
        self.endpoint.transport_mut().disarm();
    }

    #[inline(always)]
    fn set_waiting(&mut self, waiting: bool) {
        if std::mem::replace(&mut self.is_waiting, waiting) != waiting {
            self.endpoint.transport_mut().set_waiting(waiting);
        }
    }

    #[inline(always)]
    fn has_pending(&self) -> bool {
        self.pml.has_pending() || self.endpoint.peers().has_work() || self.osc.is_serving()
    }
}

impl<C: Runnable> AsyncPollable for State<C> {
    fn poll_async(&mut self) -> bool {
        self.asynchronously(|state| state.poll_once() | (state.osc.is_serving() && state.serve_windows()))
    }

    fn arm_async(&mut self) -> Armed {
        self.asynchronously(|state| {
            if state.osc.is_serving() && state.serve_windows() {
                Armed::Busy
            } else {
                state.endpoint.arm(&mut state.pml)
            }
        })
    }

    fn tick(&mut self, now: Instant) -> Vec<String> {
        self.waits.awaited_peers().for_each(|peer| self.endpoint.connect_later(peer));
        self.endpoint.tick(now);
        self.pml.tick(&mut self.endpoint, now)
    }
}
