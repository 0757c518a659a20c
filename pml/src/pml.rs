//! What callers ask for. Each call takes the endpoint whose polls drive this PML.

use std::time::{Duration, Instant};

use estafet_btl::{FailureKind, Full, PeerId, RegionMut, Transport};
use estafet_endpoint::{Endpoint, Peers, SendControl};
use estafet_mca::Settings;

use crate::buffer::{ReceiveBuffer, SendBuffer};
use crate::completions::Completion;
use crate::credit::{Admission, Credits};
use crate::eager::Eager;
use crate::envelope::{MatchInfo, Pattern};
use crate::groups::{Group, Groups, Scope};
use crate::matching::{Body, Claim, Matching, Message, MultiReceive, Receive};
use crate::pull::{Pulls, REPORT_AFTER};
use crate::queues::Slot;
use crate::rendezvous::Rendezvous;
use crate::requests::{Requests, Work};
use crate::state::State;
use crate::status::{Outcome, RequestId, Status};
use crate::traffic::Traffic;
use crate::transfer::{Mode, Receiving, Sending, Stage};
use crate::wire::{self, Control};

const FORGET_PROBE_AFTER: Duration = Duration::from_millis(400);
/// A search for receives of some sort, in a tick or an idle poll, looks at no more than the oldest so many.
pub(crate) const MOST_EXAMINED: usize = 256;

/// The latest probe, if it has found nothing.
#[derive(Clone, Copy)]
pub(crate) struct Probing {
    pub from: Option<PeerId>,
    pub pattern: Pattern,
    /// Otherwise it is forgotten unless it is repeated.
    is_waiting: bool,
    /// When a tick first saw it.
    seen: Option<Instant>,
}

/// `C` is what a request hands back when it completes, such as a callback.
pub struct Pml<C> {
    pub(crate) state: State<C>,
    pub(crate) eager: Eager,
    pub(crate) rendezvous: Rendezvous,
    pub(crate) pulls: Pulls,
    pub(crate) groups: Groups,
    pub(crate) probing: Option<Probing>,
    pub(crate) fast_receives: u32,
    pub(crate) posts_until_look: u32,
    /// Whose frame has last been handled in a poll.
    pub(crate) last_sender: PeerId,
    pub(crate) traffic: Option<Box<Traffic>>,
}

impl<C: Completion> Pml<C> {
    /// `settings` holds the parameters in [`params`](crate::params).
    pub fn new(settings: &Settings) -> Self {
        Self {
            state: State { matching: Matching::new(), requests: Requests::new(), credits: Credits::new(settings) },
            eager: Eager::default(),
            rendezvous: Rendezvous::new(settings),
            pulls: Pulls::default(),
            groups: Groups::default(),
            probing: None,
            fast_receives: 0,
            posts_until_look: 0,
            last_sender: PeerId(0),
            traffic: None,
        }
    }

    /// Completes a standard send here and now, or does nothing and returns false. `to` may be any number.
    #[inline(always)]
    pub fn inject(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        to: PeerId,
        info: MatchInfo,
        bytes: &[u8],
    ) -> bool {
        let is_sent = self.inject_uncounted(endpoint, to, info, bytes);
        if is_sent && let Some(traffic) = &mut self.traffic {
            traffic.count(to, bytes.len(), endpoint.peers()[to].limits().eager);
        }
        is_sent
    }

    /// The same, for a caller that knows that [traffic](Self::start_counting_traffic) is not being counted.
    #[inline(always)]
    pub fn inject_uncounted(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        to: PeerId,
        info: MatchInfo,
        bytes: &[u8],
    ) -> bool {
        self.eager.inject(&mut self.state, endpoint.transport_mut(), to, info, bytes)
    }

    /// Whether a send of `len` bytes can start at once. If not, connect and poll first: a rank that only sends has not
    /// seen the room, or the credit, that has come back.
    #[inline]
    pub fn is_ready_to_send(&self, to: PeerId, len: usize) -> bool {
        let credits = &self.state.credits;
        !credits.has_queued_sends(to) && matches!(credits.admit(to, len), Some(Admission::Eager | Admission::TooLong))
    }

    /// Starts a send. With a `completion`, the request is gone once it completes, maybe already.
    pub fn send(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        to: PeerId,
        info: MatchInfo,
        buffer: SendBuffer,
        mode: Mode,
        completion: Option<C>,
    ) -> RequestId {
        endpoint.connect(to);
        if let Some(traffic) = &mut self.traffic {
            traffic.count(to, buffer.len(), endpoint.peers()[to].limits().eager);
        }
        let State { requests, credits, .. } = &mut self.state;
        if endpoint.peers()[to].failure().is_some() {
            return requests.completed(completion, Status { info, len: buffer.len(), outcome: Outcome::Failed(to) });
        }
        let id = requests.insert(completion, |_| Work::Sending(Sending::new(to, info, buffer, mode)));
        if credits.has_queued_sends(to) || self.start_send(endpoint, to, id).is_err() {
            self.state.credits.count_queued_sends(to, 1);
            endpoint.queue(to, wire::op(wire::EAGER, id));
        }
        id
    }

    /// Chooses the protocol of a send and sends its first frame, unless it has been cancelled.
    pub(crate) fn start_send(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        to: PeerId,
        id: RequestId,
    ) -> Result<(), Full> {
        let State { requests, credits, .. } = &mut self.state;
        let is_async = requests.is_async;
        let Some(sending) = requests.sending(to, id) else { return Ok(()) };
        match credits.admit(to, sending.buffer.len()).ok_or(Full)? {
            Admission::Eager if is_async && sending.buffer.has_callback() => return Err(Full),
            Admission::Eager => {
                let acknowledged = (sending.mode == Mode::Synchronous).then_some(id);
                self.eager.send(credits, endpoint, to, sending.info, &mut sending.buffer, acknowledged)?;
                sending.stage = Stage::Offered;
                if acknowledged.is_none() {
                    requests.complete_when_sent(endpoint, to, id);
                }
            }
            Admission::AwaitingGrant => {
                if credits.should_wake_for_grant(to) {
                    endpoint.wake(to);
                }
                return Err(Full);
            }
            Admission::Starved => {
                sending.is_starved = sending.mode != Mode::Synchronous;
                self.rendezvous.offer(endpoint, id, sending, false).inspect_err(|_| sending.is_starved = false)?;
                if sending.is_starved {
                    self.pulls.note_starved_send(to, id);
                }
            }
            Admission::TooLong => self.rendezvous.offer(endpoint, id, sending, true)?,
        }
        Ok(())
    }

    /// Starts a receive. `from` is the peer behind the pattern's source, if it names one. With a
    /// `completion`, the request is gone once it completes, maybe already.
    #[inline(always)]
    pub fn receive(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        from: Option<PeerId>,
        pattern: Pattern,
        mut buffer: ReceiveBuffer,
        completion: Option<C>,
    ) -> RequestId {
        if let Some(slot) = self.state.matching.find_message(&pattern) {
            if let Some(status) = Eager::take_unexpected(&mut self.state, endpoint, slot, &mut buffer) {
                return self.state.requests.completed(completion, status);
            }
            let message = self.state.matching.take_message(slot);
            return self.receive_message(endpoint, message, buffer, completion);
        }
        if let Some(outcome) = self.why_none_will_come(endpoint, from, pattern) {
            return self.state.requests.completed(completion, Status::empty(outcome));
        }
        let State { matching, requests, .. } = &mut self.state;
        match (buffer, completion) {
            (ReceiveBuffer::Contiguous(into), Some(completion)) => {
                matching.post_inline(from, pattern, into, completion)
            }
            (buffer, completion) => requests
                .insert(completion, |id| Work::Posted { slot: matching.post_request(from, pattern, id), buffer }),
        }
    }

    /// Posts a buffer that takes one message after another, until less than `least_room` is left. Each message gets a
    /// completion [of its own](Completion::for_part). `completion` itself is run if the receive fails or is cancelled,
    /// and is otherwise dropped with the last match.
    pub fn receive_many(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        pattern: Pattern,
        buffer: RegionMut,
        least_room: usize,
        completion: C,
    ) {
        let mut multi = MultiReceive { rest: buffer, least_room, completion };
        while let Some(slot) = self.state.matching.find_message(&pattern) {
            let message = self.state.matching.take_message(slot);
            let (part, completion, is_last) = multi.next(message.len());
            self.receive_message(endpoint, message, ReceiveBuffer::Contiguous(part), Some(completion));
            if is_last {
                return;
            }
        }
        match self.why_none_will_come(endpoint, None, pattern) {
            Some(outcome) => _ = self.state.requests.completed(Some(multi.completion), Status::empty(outcome)),
            None => self.state.matching.post_multi(None, pattern, multi),
        }
    }

    #[inline(never)]
    fn receive_message(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        Message { peer, info, body }: Message,
        mut buffer: ReceiveBuffer,
        completion: Option<C>,
    ) -> RequestId {
        let state = &mut self.state;
        match body {
            Body::Eager(payload, send) => {
                buffer.write(0, &payload);
                Eager::release(state, endpoint, peer, payload.len(), send);
                state.requests.completed(completion, Status::of(info, payload.len(), buffer.capacity()))
            }
            Body::Offered(offer) if offer.is_starved && self.pulls.contains(peer, offer.send) => {
                self.pulls.receive(state, endpoint, (peer, offer.send), info, buffer, completion)
            }
            Body::Offered(offer) if endpoint.peers()[peer].failure().is_some() => {
                state.requests.completed(completion, Status { info, len: offer.len, outcome: Outcome::Failed(peer) })
            }
            Body::Offered(offer) => {
                let id = state
                    .requests
                    .insert(completion, |_| Work::Receiving(Receiving::new(peer, info, offer.len, buffer)));
                self.rendezvous.answer(&mut state.requests, endpoint, peer, id, offer);
                id
            }
        }
    }

    /// Notes that somebody waits for a message that is not here. Returns the failure, if it will never come.
    #[inline(always)]
    fn why_none_will_come(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        from: Option<PeerId>,
        pattern: Pattern,
    ) -> Option<Outcome> {
        match from {
            _ if self.state.matching.is_closing => Some(Outcome::Cancelled),
            Some(peer) if endpoint.peers()[peer].is_up() => None,
            Some(peer) => {
                endpoint.connect_later(peer);
                endpoint.peers()[peer].failure().map(|_| Outcome::Failed(peer))
            }
            None if self.groups.deaths() == 0 => None,
            None => self.groups.unreported_death(endpoint.peers(), pattern).map(Outcome::Failed),
        }
    }

    /// The message that a receive would match now, or the failure that it would meet. A caller that will go on asking
    /// until there is one gives `waiting_since`: what [`deaths`](Self::deaths) was when it began.
    pub fn probe(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        from: Option<PeerId>,
        pattern: Pattern,
        waiting_since: Option<usize>,
    ) -> Option<Status> {
        let peers = endpoint.peers();
        let has_failed = |peer| peers[peer].failure().is_some_and(|failure| failure.kind != FailureKind::Closed);
        let found = match (self.state.matching.find_message(&pattern), from, waiting_since) {
            (Some(slot), ..) => Some(self.state.matching.describe(slot).1),
            // It is legal to keep an eye on a peer that has finished.
            (None, Some(peer), None) if !has_failed(peer) => None,
            (None, None, Some(known))
                if known < self.groups.deaths()
                    && let Some(peer) = self.groups.death_since(peers, pattern, known) =>
            {
                Some(Status::empty(Outcome::Failed(peer)))
            }
            _ => self.why_none_will_come(endpoint, from, pattern).map(Status::empty),
        };
        let is_waiting = waiting_since.is_some();
        self.probing = found.is_none().then_some(Probing { from, pattern, is_waiting, seen: None });
        found
    }

    /// How many peers have died so far.
    pub fn deaths(&self) -> usize {
        self.groups.deaths()
    }

    /// Says that a caller who was waiting for a probe has given up.
    pub fn stop_probing(&mut self) {
        self.probing = None;
    }

    /// Sets aside the message that [`probe`](Self::probe) has just found, so that nothing else matches it.
    pub fn claim(&mut self, pattern: Pattern) -> Option<Claim> {
        let slot = self.state.matching.find_message(&pattern)?;
        Some(self.state.matching.claim(slot))
    }

    /// Sets aside the oldest message that `pattern` accepts, and gives its sender and its length.
    #[inline]
    pub fn claim_with_sender(&mut self, pattern: Pattern) -> Option<(PeerId, usize, Claim)> {
        let slot = self.state.matching.find_message(&pattern)?;
        let (peer, status) = self.state.matching.describe(slot);
        Some((peer, status.len, self.state.matching.claim(slot)))
    }

    /// Starts the receive of a claimed message.
    pub fn receive_claimed(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        claim: Claim,
        buffer: ReceiveBuffer,
        completion: Option<C>,
    ) -> RequestId {
        match self.state.matching.take_claimed(claim) {
            Some(message) => self.receive_message(endpoint, message, buffer, completion),
            // Closing has declined it.
            None => self.state.requests.completed(completion, Status::empty(Outcome::Cancelled)),
        }
    }

    /// Cancels a request unless it has been matched or is gone (MPI 4.1, section 3.8.4). Either way it completes.
    ///
    /// A send whose envelope has left asks its receiver, which answers `CANCELLED` if that is still unexpected.
    pub fn cancel(&mut self, endpoint: &mut Endpoint<impl Transport>, id: RequestId) {
        let State { matching, requests, .. } = &mut self.state;
        let slot = match requests.get(id) {
            Some(Work::Posted { slot, .. }) => *slot,
            Some(&mut Work::Sending(Sending { peer, stage: Stage::Queued, .. })) => {
                return Rendezvous::end_send(requests, endpoint, peer, id, Outcome::Cancelled);
            }
            Some(Work::Sending(Sending { peer, stage: stage @ Stage::Offered, .. })) => {
                *stage = Stage::Cancelling;
                return endpoint.send_control(*peer, Control::Cancel(id).encode());
            }
            Some(_) => return,
            None => Slot(id.index()),
        };
        if matching.id_at(slot) == Some(id) {
            requests.withdraw(matching.remove_receive(slot), Outcome::Cancelled);
        }
    }

    /// The requests that have not ended and whose completions `is_wanted` accepts. It looks at every request.
    pub fn find_requests(&self, is_wanted: impl Fn(&C) -> bool) -> impl Iterator<Item = RequestId> {
        let State { matching, requests, .. } = &self.state;
        let posted = matching
            .posted()
            .slots()
            .map(|slot| (matching.id_at(slot), requests.describe(&matching.posted().get(slot).receive).1));
        let started = requests.active(usize::MAX).filter(|(_, work, _)| work.peer().is_some());
        let all = posted.chain(started.map(|(id, _, completion)| (Some(id), completion)));
        all.filter_map(move |(id, completion)| id.filter(|_| completion.is_some_and(&is_wanted)))
    }

    /// Says whose deaths fail the receives from any source within `scope`. Without that, everybody's do.
    pub fn declare_group(&mut self, scope: Scope, group: Group) {
        self.groups.declare(scope, group);
    }

    /// Drops the group and the unexpected messages of a communicator that has ended, so that its number can be reused.
    pub fn end_scope(&mut self, endpoint: &mut Endpoint<impl Transport>, scope: Scope) {
        self.groups.remove(scope);
        while let Some(slot) = self.state.matching.find_message(&scope.pattern()) {
            let message = self.state.matching.take_message(slot);
            self.drop_message(endpoint, message, Control::Declined);
        }
    }

    /// Drops a message that will never be received. A sender that waits for it gets `reply`.
    pub(crate) fn drop_message(
        &mut self,
        out: &mut impl SendControl,
        message: Message,
        reply: fn(RequestId) -> Control,
    ) {
        let peer = message.peer;
        match &message.body {
            Body::Offered(offer) if self.pulls.contains(peer, offer.send) => {
                return self.pulls.discard(&mut self.state, out, peer, offer.send);
            }
            Body::Offered(_) => {}
            Body::Eager(payload, _) => self.state.credits.release(out, peer, payload.len()),
        }
        if let Some(send) = message.send() {
            out.send_control(peer, reply(send).encode());
        }
    }

    /// Ends the posted receives for which `outcome_of` has an outcome, by their peer and their pattern.
    pub(crate) fn withdraw_receives(
        state: &mut State<C>,
        mut outcome_of: impl FnMut(Option<PeerId>, Pattern) -> Option<Outcome>,
    ) {
        let posted = state.matching.posted();
        let ended =
            posted.slots().filter_map(|slot| Some((slot, outcome_of(posted.get(slot).from, posted.pattern(slot))?)));
        for (slot, outcome) in Vec::from_iter(ended) {
            state.requests.withdraw(state.matching.remove_receive(slot), outcome);
        }
    }

    /// Fails the receives from any source that `peer` might have sent to, if it has just turned out to be dead.
    pub(crate) fn note_death(&mut self, peers: &Peers, peer: PeerId) {
        let known = self.groups.deaths();
        if peers[peer].has_failed() && self.groups.add_death(peer) {
            Self::withdraw_receives(&mut self.state, |from, pattern| {
                from.is_none().then(|| self.groups.death_since(peers, pattern, known))?.map(Outcome::Failed)
            });
        }
    }

    /// The oldest completion of a request that was given a `C`. That request is gone.
    #[inline(always)]
    pub fn pop_completion(&mut self) -> Option<(C, Status)> {
        self.state.requests.pop_completion()
    }

    /// Whether there is one.
    pub fn has_completions(&self) -> bool {
        self.state.requests.completions() > 0
    }

    /// The status of a request without a `C`, if it has completed.
    #[inline(always)]
    pub fn status(&self, request: RequestId) -> Option<Status> {
        self.state.requests.status(request)
    }

    /// Like [`status`](Self::status), and a completed request is then gone.
    #[inline(always)]
    pub fn take(&mut self, request: RequestId) -> Option<Status> {
        self.state.requests.take(request)
    }

    /// Gives a request its `C`, also if it has completed already.
    pub fn notify(&mut self, request: RequestId, completion: C) {
        self.state.requests.notify(request, completion);
    }

    /// Whether any send or receive has not ended.
    #[inline(always)]
    pub fn has_pending(&self) -> bool {
        self.has_requests() || !self.state.matching.posted().is_empty()
    }

    /// Whether one that is more than a posted contiguous receive has not.
    #[inline(always)]
    pub fn has_requests(&self) -> bool {
        self.state.requests.any_active()
    }

    /// Says whether the next polls are the service thread's, which may run none of the caller's code.
    #[inline(always)]
    pub fn set_async(&mut self, is_async: bool) {
        self.state.requests.is_async = is_async;
    }

    /// Whether a sender lacks credit, so that [`on_idle_poll`](Self::on_idle_poll) is of use.
    #[inline(always)]
    pub fn has_starved_senders(&self) -> bool {
        self.pulls.has_waiting()
    }

    /// A poll of the program's has found nothing, perhaps in a wait. Says whether it has led to anything after all.
    #[cold]
    pub fn on_idle_poll(&mut self, endpoint: &mut Endpoint<impl Transport>, is_in_wait: bool) -> bool {
        let State { matching, requests, .. } = &self.state;
        let is_awaited = |slot| !matches!(matching.posted().get(slot).receive, Receive::Multi(_));
        let has_own_work =
            || is_in_wait || requests.any_active() || matching.posted().slots().take(MOST_EXAMINED).any(is_awaited);
        self.pulls.count_idle_poll(has_own_work) && self.on_blocked(endpoint)
    }

    /// The program is about to sleep. Says whether that has led to anything.
    pub fn on_blocked(&mut self, endpoint: &mut Endpoint<impl Transport>) -> bool {
        self.pulls.extend_windows(&mut self.state, endpoint)
    }

    /// Acts on what has taken too long, and returns what the user should be told. Call it about twice a second.
    pub fn tick(&mut self, endpoint: &mut Endpoint<impl Transport>, now: Instant) -> Vec<String> {
        self.probing.take_if(|it| !it.is_waiting && now - *it.seen.get_or_insert(now) >= FORGET_PROBE_AFTER);
        let posted = self.state.matching.posted();
        let receives = posted.slots().take(MOST_EXAMINED).map(|slot| (posted.get(slot).from, posted.pattern(slot)));
        let waiting = receives.chain(self.probing.map(|probing| (probing.from, probing.pattern)));
        let waiting = Vec::from_iter(waiting);
        let started = self.state.requests.active(MOST_EXAMINED).filter_map(|(_, work, _)| work.peer());
        for peer in waiting.iter().filter_map(|(from, _)| *from).chain(started) {
            endpoint.check_liveness(peer);
        }
        let waiting = waiting.into_iter();
        for peer in self.groups.tick(waiting.filter(|(from, _)| from.is_none()).map(|(_, pattern)| pattern)) {
            endpoint.watch(peer);
            self.note_death(endpoint.peers(), peer);
        }
        let notice = |peer: PeerId| {
            format!(
                "a send to {} has waited {REPORT_AFTER:?} for its receive, because that rank holds as many unexpected \
                 messages as it allows; still waiting. Post the receives earlier, or raise pml_peer_credit and \
                 pml_total_credit, or pml_unexpected_limit",
                endpoint.peers()[peer].name()
            )
        };
        self.pulls.tick(&mut self.state.requests, now).into_iter().map(notice).collect()
    }

    /// Starts to close: from now on, it cancels unmatched receives and declines unmatched messages.
    pub fn begin_close(&mut self, endpoint: &mut Endpoint<impl Transport>) {
        self.state.matching.is_closing = true;
        Self::withdraw_receives(&mut self.state, |_, _| Some(Outcome::Cancelled));
        for message in self.state.matching.take_all_messages() {
            self.drop_message(endpoint, message, Control::Declined);
        }
    }

    /// Whether every request has ended and every completion has been taken. A sender that has been asked for its
    /// payload is waited for too, since its send would fail otherwise.
    pub fn is_drained(&self) -> bool {
        !self.has_requests() && !self.has_completions() && self.pulls.is_empty()
    }

    /// A peer that keeps it from being drained.
    pub fn awaited_peer(&self) -> Option<PeerId> {
        self.state.requests.active(usize::MAX).find_map(|(_, work, _)| work.peer()).or_else(|| self.pulls.any_peer())
    }

    /// Ends the closing, once it is drained. Nothing is sent after this.
    pub fn close(&mut self) {
        self.state.credits.close();
    }

    /// Whether it holds no request, message or credit at all: for leak checks.
    pub fn holds_nothing(&self) -> bool {
        let State { matching, requests, credits } = &self.state;
        matching.is_empty() && requests.is_empty() && credits.holds_nothing() && self.pulls.is_empty()
    }
}
