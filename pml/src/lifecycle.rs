//! Peers that come and go, the passing of time, and closing.

use std::time::{Duration, Instant};

use estafet_btl::{Address, Failure, FailureKind, Identity, Limits, PeerId, Transport};

use crate::inbound::Partial;
use crate::peer::{Peer, State, Watch};
use crate::request::Work;
use crate::send::Stage;
use crate::{Completion, Core, Outcome, Pml, Status};

/// A receive that has waited this long dials its peer, which may have died before it ever connected.
const DIAL_AFTER: Duration = Duration::from_secs(1);
const FORGET_PROBE_AFTER: Duration = Duration::from_millis(400);
const REPORT_STARVATION_AFTER: Duration = Duration::from_secs(10);

impl<T: Transport, C: Completion> Pml<T, C> {
    /// Numbers the endpoint at `address`, which may have written to us already. Nothing is dialled yet.
    pub fn add_peer(&mut self, address: &Address) -> PeerId {
        let is_closed = self.core.closed;
        let state =
            || if is_closed { State::Lost(Failure::closed_here().into()) } else { State::Idle(address.clone().into()) };
        self.core.identify(address.token.identity(), &address.name, state)
    }

    /// Asks for a link to `peer`, if there is none. If it is out of reach, the requests that name it fail.
    #[inline]
    pub fn connect(&mut self, peer: PeerId) {
        let state = &mut self.core.peers[peer.index()].state;
        if matches!(state, State::Idle(_))
            && let State::Idle(address) = std::mem::replace(state, State::Connecting)
            && let Err(failure) = self.transport.connect(peer, &address)
        {
            self.core.lose(peer, failure);
        }
    }

    /// Takes the launcher's word that the endpoint at `address` has died. It is dialled all the same, since a link
    /// with its last messages may be on the way up.
    pub fn mourn(&mut self, address: &Address) {
        let id = self.add_peer(address);
        let peer = &mut self.core.peers[id.index()];
        match peer.failure().map(|failure| failure.kind) {
            None => {
                peer.detail().is_mourned = true;
                self.connect(id);
            }
            Some(FailureKind::Unreachable) => {
                peer.lose(Failure::died());
                self.core.report_death(id);
            }
            Some(_) => {}
        }
    }

    /// Whether `peer` is a number that has been handed out.
    #[inline(always)]
    pub fn has_peer(&self, peer: PeerId) -> bool {
        peer.index() < self.core.peers.len()
    }

    /// Whether a link to `peer` has been asked for, and has neither come up nor failed.
    pub fn is_connecting(&self, peer: PeerId) -> bool {
        matches!(self.core.peers[peer.index()].state, State::Connecting)
    }

    /// What messages call `peer`.
    pub fn name(&self, peer: PeerId) -> &str {
        &self.core.peers[peer.index()].name
    }

    /// Why `peer` is lost, if it is.
    pub fn failure(&self, peer: PeerId) -> Option<&Failure> {
        self.core.peers[peer.index()].failure()
    }

    /// The peer that has died last. A probe from any source is not pending here, so one that waits must watch this.
    pub fn last_death(&self) -> Option<PeerId> {
        self.core.last_death
    }

    /// Acts on what has taken too long, and returns what the user should be told. Call it about twice a second.
    pub fn tick(&mut self, now: Instant) -> Vec<String> {
        let mut notices = Vec::new();
        self.core.probing.take_if(|it| !it.is_waiting && now - *it.seen.get_or_insert(now) >= FORGET_PROBE_AFTER);
        for id in (0..self.core.peers.len() as u32).map(PeerId) {
            let Some(detail) = self.core.peers[id.index()].detail_if_any() else { continue };
            let Some((watch, since)) = &mut detail.watch else { continue };
            match (*watch, now - *since.get_or_insert(now)) {
                (Watch::Awaited, waited) if waited >= DIAL_AFTER => {
                    detail.watch = None;
                    self.connect(id);
                }
                (Watch::Starved(send), waited) if waited >= REPORT_STARVATION_AFTER => {
                    detail.watch = None;
                    let blocked = self.core.requests.sending(id, send).is_some_and(|send| send.stage == Stage::Offered);
                    if blocked && !std::mem::replace(&mut detail.starvation_reported, true) {
                        notices.push(format!(
                            "a send to {} has waited {REPORT_STARVATION_AFTER:?} for its receive, because that rank \
                             holds as many unexpected messages as it allows; still waiting. Post the receives \
                             earlier, or raise pml_peer_credit and pml_total_credit",
                            self.name(id)
                        ));
                    }
                }
                _ => {}
            }
        }
        notices
    }

    /// Starts to close: from now on, it cancels unmatched receives and declines unmatched messages.
    pub fn begin_close(&mut self) {
        self.core.closing = true;
        self.core.withdraw_all(Outcome::Cancelled, |_| true);
        self.core.discard_unexpected(|_| true);
        std::mem::take(&mut self.core.claimed).into_iter().for_each(|(_, arrival)| self.core.discard(arrival));
    }

    /// Whether every request has ended, every completion has been taken, and nothing is owed to any peer.
    pub fn is_drained(&self) -> bool {
        let requests = &self.core.requests;
        !requests.any_active()
            && !requests.has_completions()
            && self.core.busy.is_empty()
            && self.core.chores.is_empty()
    }

    /// A peer that keeps this endpoint from being drained.
    pub fn awaited_peer(&self) -> Option<PeerId> {
        let mut peers = self.core.requests.active().filter_map(|(_, work)| peer_of(work));
        peers.next().or(self.core.busy.first().copied())
    }

    /// Ends the closing of an endpoint that is drained. Later requests fail. While it returns a peer,
    /// messages are still on their way to that one: call it again.
    pub fn close(&mut self) -> Option<PeerId> {
        assert!(self.is_drained(), "only a drained endpoint is closed");
        if !std::mem::replace(&mut self.core.closed, true) {
            self.core.peers.iter_mut().for_each(|peer| peer.lose(Failure::closed_here()));
        }
        self.transport.close()
    }

    /// Whether it holds no request, message or credit at all: for leak checks.
    pub fn holds_nothing(&self) -> bool {
        let core = &self.core;
        let no_messages = core.unexpected.is_empty() && core.claimed.is_empty() && core.revocable.is_empty();
        let no_requests = core.requests.is_empty() && core.posted.is_empty() && core.in_flight.is_empty();
        no_messages
            && no_requests
            && !core.requests.any_packed()
            && core.peers.iter().all(|p| p.account.holds_nothing())
    }
}

/// The peer of a send, or of a receive that has been matched.
fn peer_of(work: &Work) -> Option<PeerId> {
    match work {
        Work::Receiving(receiving) => Some(receiving.peer),
        Work::Sending(sending) => Some(sending.peer),
        Work::Free { .. } | Work::Posted { .. } | Work::Done(_) => None,
    }
}

impl<C: Completion> Core<C> {
    fn identify(&mut self, identity: Identity, name: &str, state: impl FnOnce() -> State) -> PeerId {
        *self.identities.entry(identity).or_insert_with(|| {
            self.peers.push(Peer::new(name, state()));
            PeerId(self.peers.len() as u32 - 1)
        })
    }

    pub(crate) fn link_up(&mut self, identity: Identity, name: &str, limits: Limits) -> Option<PeerId> {
        let id = self.identify(identity, name, || State::Connecting);
        let peer = &mut self.peers[id.index()];
        matches!(peer.state, State::Idle(_) | State::Connecting).then_some(())?;
        (peer.state, peer.eager_limit) = (State::Up, limits.eager);
        let detail = peer.detail();
        (detail.limits, detail.watch) = (limits, None);
        self.counters.links += 1;
        self.grant(id);
        Some(id)
    }

    /// Fails all that depends on `peer`. Its whole eager messages can still be received.
    ///
    /// A death also fails the receives that accept any source, or the next one if there is none:
    /// the dead peer may have been the one that they wait for. Later ones wait as usual.
    #[cold]
    pub(crate) fn lose(&mut self, peer: PeerId, failure: Failure) {
        let is_explained = failure.kind == FailureKind::Unreachable && self.peers[peer.index()].detail().is_mourned;
        let failure = if is_explained { Failure::died() } else { failure };
        let death = matches!(failure.kind, FailureKind::Died | FailureKind::Protocol);
        let partial = self.peers[peer.index()].detail().partial.take();
        self.peers[peer.index()].lose(failure);
        if let Some(Partial::Unexpected { arrival, rest }) = partial {
            self.release(peer, arrival.len() + rest);
        }
        self.pool.take_back(&self.peers[peer.index()].account);
        self.busy.retain(|&busy| busy != peer);
        self.in_flight.retain(|_, (with, ..)| *with != peer);
        let failed = Outcome::Failed(peer);
        self.withdraw_all(failed, |from| from == Some(peer));
        if death {
            self.report_death(peer);
        }
        let doomed = self.requests.active().filter(|(_, work)| peer_of(work) == Some(peer));
        for id in doomed.map(|(id, _)| id).collect::<Vec<_>>() {
            let work = self.requests.complete(id, Status::empty(failed));
            self.retire_all(peer, work);
        }
    }

    fn report_death(&mut self, peer: PeerId) {
        self.last_death = Some(peer);
        if !self.withdraw_all(Outcome::Failed(peer), |from| from.is_none()) {
            self.unreported_death = Some(peer);
        }
    }
}
