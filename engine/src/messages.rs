//! Sends, receives and probes. A peer is one that [`Engine::add_peer`] has returned, unless a method says otherwise.
//!
//! The methods that start a request call `started` with its name under the lock, so before its completion can run.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use estafet_btl::{PeerId, Region, RegionMut};
use estafet_pml::{
    Claim, Context, Group, MatchInfo, Mode, Pattern, Posting, ReceiveBuffer, RequestId, Scope, SendBuffer, Status,
};
use estafet_progress::{Host, WaitError};

use crate::engine::Engine;
use crate::profiler::{Call, Timer};
use crate::state::{Requests, Runnable, State};

/// What a probe is to look for, and how.
#[derive(Clone, Copy)]
pub struct Probe {
    /// The peer behind the pattern's source, if it names one.
    pub from: Option<PeerId>,
    /// What it accepts.
    pub pattern: Pattern,
    /// The message is set aside, so that nothing else matches it.
    pub claims: bool,
}

/// One of the two queues of matching.
#[derive(Clone, Copy)]
pub enum Queue {
    /// The receives that wait for a message.
    Posted,
    /// The messages that wait for a receive.
    Unexpected,
}

impl Probe {
    #[inline(always)]
    fn look<C: Runnable>(self, state: &mut State<C>, waiting_since: Option<usize>) -> Option<(Status, Option<Claim>)> {
        let status = state.pml.probe(&mut state.endpoint, self.from, self.pattern, waiting_since)?;
        Some((status, self.claims.then(|| state.pml.claim(self.pattern)).flatten()))
    }
}

impl<C: Runnable> Engine<C> {
    /// Completes a standard send here and now, or does nothing and returns false. `to` may be any number.
    #[inline(always)]
    pub fn inject(&self, to: PeerId, info: MatchInfo, bytes: &[u8]) -> bool {
        // A message to ourselves is work for a poll, which the slow way arranges.
        let injected = self.progress.try_with(
            #[inline(always)]
            |State { endpoint, pml, .. }| {
                (to != Self::SELF && !self.is_profiled).then(
                    #[inline(always)]
                    || pml.inject_uncounted(endpoint, to, info, bytes),
                )
            },
        );
        injected.unwrap_or_else(|| self.inject_slowly(to, info, bytes))
    }

    #[cold]
    #[inline(never)]
    fn inject_slowly(&self, to: PeerId, info: MatchInfo, bytes: &[u8]) -> bool {
        let _timer = self.local.time(Call::Messages, bytes.len());
        self.progress.with(|state| state.pml.inject(&mut state.endpoint, to, info, bytes))
    }

    /// Sends, and returns when the request has ended. With an error, it never began.
    #[inline(never)]
    pub fn send(
        &self,
        host: &impl Host,
        to: PeerId,
        info: MatchInfo,
        buffer: SendBuffer,
        mode: Mode,
    ) -> Result<Status, WaitError> {
        self.start_and_finish(host, buffer.len(), |state| {
            let request = state.send(to, info, buffer, mode, None);
            state.flush();
            request
        })
    }

    /// Starts a send.
    #[inline]
    pub fn start_send<R>(
        &self,
        to: PeerId,
        info: MatchInfo,
        buffer: SendBuffer,
        mode: Mode,
        completion: Option<C>,
        started: impl FnOnce(RequestId) -> R,
    ) -> R {
        let _timer = self.local.time(Call::Messages, buffer.len());
        self.progress.with(|state| {
            let request = state.send(to, info, buffer, mode, completion);
            if state.endpoint.peers().has_backlog() {
                self.needs_flush.store(true, Relaxed);
            }
            started(request)
        })
    }

    /// Receives a short message that is here, or about to be, without a request. With `None`, it has done nothing: use
    /// [`receive`](Self::receive). `from` may be any number.
    #[inline(always)]
    pub fn receive_now(&self, from: PeerId, pattern: Pattern, into: RegionMut) -> Option<Status> {
        self.flush();
        let _timer = self
            .needs_preparation()
            .then(|| self.prepare_fast_receive(move |state| (!state.pml.has_message(&pattern)).then_some(from)));
        self.progress.try_alone(
            #[inline(always)]
            |state, spin| state.pml.receive_now(&mut state.endpoint, from, pattern, into, spin),
        )
    }

    #[inline(always)]
    fn needs_preparation(&self) -> bool {
        self.is_profiled || self.yields_when_idle()
    }

    /// `awaited` finds the receive's peer, unless its message has been taken in.
    #[cold]
    #[inline(never)]
    fn prepare_fast_receive(&self, awaited: impl Fn(&mut State<C>) -> Option<PeerId>) -> Option<Timer<'_>> {
        let timer = self.time_fast_receive(&awaited);
        self.yield_before_waiting(&awaited);
        timer
    }

    /// Starts the profile's timer. The time counts as waiting if the peer has sent nothing yet.
    fn time_fast_receive(&self, awaited: impl Fn(&mut State<C>) -> Option<PeerId>) -> Option<Timer<'_>> {
        let timer = self.local.time(Call::Messages, 0)?;
        if self.profiler().is_timing()
            && let Some(late) = self.progress.try_alone(|state, _| awaited(state).filter(|&it| state.is_silent(it)))
        {
            self.profiler().begin_wait(Some(late));
        }
        Some(timer)
    }

    /// Yields if the receive is going to wait among ranks that share a CPU. The wait would yield too, but it touches far
    /// more pages, which counts after a context switch.
    fn yield_before_waiting(&self, awaited: impl Fn(&mut State<C>) -> Option<PeerId>) {
        if self.yields_when_idle()
            && self.progress.try_alone(|state, _| awaited(state).filter(|_| state.is_idle())).is_some()
        {
            rustix::thread::sched_yield();
        }
    }

    /// Receives, and returns when the request has ended. With an error, it never began.
    #[inline(never)]
    pub fn receive(
        &self,
        host: &impl Host,
        from: Option<PeerId>,
        pattern: Pattern,
        buffer: ReceiveBuffer,
    ) -> Result<Status, WaitError> {
        self.start_and_finish(host, buffer.capacity(), |state| {
            state.pml.receive(&mut state.endpoint, from, pattern, buffer, None)
        })
    }

    /// Sends and receives at the same time, and returns when both have ended. With an error, neither began.
    pub fn exchange(
        &self,
        host: &impl Host,
        (to, info, data): (PeerId, MatchInfo, Region),
        (from, pattern, into): (Option<PeerId>, Pattern, RegionMut),
    ) -> Result<[Status; 2], WaitError> {
        let _timer = self.local.time(Call::Messages, data.len().max(into.capacity()));
        let start = |state: &mut State<C>| {
            let receive = state.pml.receive(&mut state.endpoint, from, pattern, ReceiveBuffer::Contiguous(into), None);
            let send = state.send(to, info, SendBuffer::Contiguous(data), Mode::Standard, None);
            state.flush();
            [send, receive]
        };
        let mut statuses = [None; 2];
        self.progress.start_and_wait(host, start, |state, requests| {
            for (status, request) in statuses.iter_mut().zip(requests) {
                *status = status.or_else(|| state.pml.take(request));
            }
            statuses.iter().all(Option::is_some)
        })?;
        Ok(statuses.map(|status| status.expect("the wait has no deadline")))
    }

    /// Starts a receive.
    #[inline(always)]
    pub fn start_receive<R>(
        &self,
        from: Option<PeerId>,
        pattern: Pattern,
        buffer: ReceiveBuffer,
        completion: Option<C>,
        started: impl FnOnce(RequestId) -> R,
    ) -> R {
        let _timer = self.local.time(Call::Messages, buffer.capacity());
        self.progress.with(
            #[inline(always)]
            |state| started(state.pml.receive(&mut state.endpoint, from, pattern, buffer, completion)),
        )
    }

    /// The fast path of [`start_receive`](Self::start_receive), which may also run the completion at once. With false,
    /// it has done nothing. `from` may be any number.
    #[inline(always)]
    pub fn try_start_receive(
        &self,
        from: PeerId,
        pattern: Pattern,
        into: RegionMut,
        completion: C,
        started: impl FnOnce(RequestId),
    ) -> bool
    where
        C: Copy,
    {
        let _timer = self.is_profiled.then(|| self.profiler().time(Call::Messages, into.capacity()));
        let ended = self.progress.try_start(
            #[inline(always)]
            |state| match state.pml.receive_or_post(&mut state.endpoint, from, pattern, into, || completion)? {
                Posting::Complete(status) => Some(Some(status)),
                Posting::Pending(request) => {
                    started(request);
                    Some(None)
                }
            },
        );
        if let Some(Some(status)) = ended
            && let Err(completion) = completion.record(status)
        {
            completion.run(status);
        }
        ended.is_some()
    }

    /// See [`Pml::finish_now`](estafet_pml::Pml::finish_now).
    #[inline(always)]
    pub fn finish_now(&self, request: RequestId) -> bool {
        let _timer = self
            .needs_preparation()
            .then(|| self.prepare_fast_receive(move |state| state.pml.source_of_oldest(request)));
        let finished = self.progress.try_alone(
            #[inline(always)]
            |state, spin| state.pml.finish_now(&mut state.endpoint, request, spin).then_some(()),
        );
        finished.is_some()
    }

    /// See [`Pml::receive_many`](estafet_pml::Pml::receive_many).
    pub fn start_multi_receive(&self, pattern: Pattern, buffer: RegionMut, least_room: usize, completion: C) {
        self.progress
            .with(|state| state.pml.receive_many(&mut state.endpoint, pattern, buffer, least_room, completion));
    }

    /// Receives the message that `claim` returns. With an error, it has not been called.
    pub fn receive_claimed(
        &self,
        host: &impl Host,
        claim: impl FnOnce() -> Claim,
        buffer: ReceiveBuffer,
    ) -> Result<Status, WaitError> {
        self.start_and_finish(host, buffer.capacity(), |state| {
            state.pml.receive_claimed(&mut state.endpoint, claim(), buffer, None)
        })
    }

    /// Starts the receive of a claimed message.
    pub fn start_claimed(&self, claim: Claim, buffer: ReceiveBuffer, completion: C, started: impl FnOnce(RequestId)) {
        let _timer = self.local.time(Call::Messages, buffer.capacity());
        self.progress
            .with(|state| started(state.pml.receive_claimed(&mut state.endpoint, claim, buffer, Some(completion))));
    }

    #[inline(always)]
    fn start_and_finish(
        &self,
        host: &impl Host,
        len: usize,
        start: impl FnOnce(&mut State<C>) -> RequestId,
    ) -> Result<Status, WaitError> {
        let _timer = self.local.time(Call::Messages, len);
        let mut status = None;
        self.flush();
        self.progress.start_and_wait(host, start, |state, request| {
            status = state.pml.take(request);
            status.is_some()
        })?;
        Ok(status.expect("the wait has no deadline"))
    }

    /// Looks among the messages that have been taken in, without polling.
    #[inline(always)]
    pub fn peek(&self, probe: Probe) -> Option<(Status, Option<Claim>)> {
        self.progress.with(|state| probe.look(state, None))
    }

    /// The same, and if there is no message, polls and looks again.
    pub fn try_probe(&self, host: &impl Host, probe: Probe) -> Option<(Status, Option<Claim>)> {
        self.flush();
        self.peek(probe).or_else(|| {
            // The host polls us in its turn.
            let _ = if host.is_present() { host.progress() } else { self.poll() };
            self.peek(probe)
        })
    }

    /// Waits for a message.
    pub fn probe(
        &self,
        host: &impl Host,
        probe: Probe,
        deadline: Option<Instant>,
    ) -> Result<(Status, Option<Claim>), WaitError> {
        let mut deaths = None;
        let found = self.wait_for_state(host, deadline, |state| {
            let since = *deaths.get_or_insert(state.pml.deaths());
            probe.look(state, Some(since))
        });
        self.progress.with(|state| state.pml.stop_probing());
        found
    }

    /// Lets `f` look at the requests that have no completion.
    #[inline]
    pub fn with_requests<R>(&self, f: impl FnOnce(&mut Requests<'_, C>) -> R) -> R {
        self.progress.with(|state| f(&mut Requests(&mut state.pml)))
    }

    /// Gives such a request a completion, also if it has ended already.
    pub fn notify(&self, request: RequestId, completion: C) {
        self.progress.with(|state| state.pml.notify(request, completion));
    }

    /// Cancels a request unless it has been matched or is gone. Either way it completes.
    pub fn cancel(&self, request: RequestId) {
        self.progress.with(|state| state.pml.cancel(&mut state.endpoint, request));
    }

    /// The same for up to `most` requests whose completions `is_wanted` accepts. It looks at every request.
    pub fn cancel_where(&self, most: usize, is_wanted: impl Fn(&C) -> bool) {
        self.progress.with(|State { endpoint, pml, .. }| {
            for request in Vec::from_iter(pml.find_requests(is_wanted).take(most)) {
                pml.cancel(endpoint, request);
            }
        });
    }

    /// Says whose deaths fail the receives from any source within `scope`. Without that, everybody's do.
    pub fn declare_group(&self, scope: Scope, group: Group) {
        self.progress.with(|state| state.pml.declare_group(scope, group));
    }

    /// Drops the group and the unexpected messages of a communicator that has ended.
    pub fn end_scope(&self, scope: Scope) {
        self.progress.with(|state| state.pml.end_scope(&mut state.endpoint, scope));
    }

    /// Calls `count` with the source of each entry of `queue` that is in `context`, and names a source.
    pub fn visit_sources(&self, queue: Queue, context: Context, count: impl FnMut(u32)) {
        self.progress.with(|state| match queue {
            Queue::Posted => state.pml.posted_sources(context).for_each(count),
            Queue::Unexpected => state.pml.unexpected_sources(context).for_each(count),
        });
    }
}
