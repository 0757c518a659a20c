//! What an endpoint can tell of itself. Nothing on the way of a message records anything for this: times come from
//! looking at the queues now and then.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use estafet_btl::{FailureKind, PeerId, Transport};
use estafet_inspect::{
    Connection, Deferred, Direction, Heading, LinkState, MOST_LISTED, Message, Operation, Report, Stage, Totals,
};

use crate::peer::State;
use crate::posted::Receive;
use crate::request::Work;
use crate::send::{self, Sending};
use crate::{Completion, Context, Core, Mode, Pattern, Pml, RequestId};

/// Turns a pattern into the terms of the program. The source plays no part.
pub type Dialect = Box<dyn Fn(Pattern) -> Heading + Send>;

/// A look walks this much of the table of requests, which never shrinks: a fraction of a millisecond.
const MOST_WALKED: usize = 1 << 15;

/// An operation as it is now.
struct Pending {
    id: RequestId,
    direction: Direction,
    peer: Option<PeerId>,
    pattern: Pattern,
    len: usize,
    /// What has not moved, once it is matched.
    left: usize,
    stage: Stage,
}

/// Times an endpoint's operations, and its lack of progress.
pub struct Stopwatch {
    /// When each of the operations that a report lists was first seen.
    began: HashMap<RequestId, Instant>,
    /// A digest of all that changes when a message moves, and since when it has been the same.
    progress: (u64, Instant),
}

impl Stopwatch {
    /// One that starts `now`.
    pub fn new(now: Instant) -> Self {
        Self { began: HashMap::new(), progress: (0, now) }
    }

    /// Looks at `pml`, and returns for how long nothing has moved.
    pub fn look<T, C: Completion>(&mut self, Pml { core, .. }: &Pml<T, C>, now: Instant) -> Duration {
        let (mut digest, pending) = (DefaultHasher::new(), core.pending(MOST_WALKED));
        (core.counters.values(), core.posted.newest_serial(), core.short_cuts, core.unexpected.len()).hash(&mut digest);
        // A program that keeps probing has made no progress by that.
        pending.iter().filter(|it| it.id != RequestId::NONE).for_each(|it| (it.id, it.left).hash(&mut digest));
        self.began = pending.iter().map(|it| (it.id, self.began.get(&it.id).copied().unwrap_or(now))).collect();
        if digest.finish() != self.progress.0 {
            self.progress = (digest.finish(), now);
        }
        now - self.progress.1
    }
}

impl<C: Completion> Core<C> {
    /// The oldest posted receives, and as many other requests among the first `walked` entries.
    fn pending(&self, walked: usize) -> Vec<Pending> {
        let posted = self.posted.slots().filter_map(|slot| {
            let waiting = self.posted.get(slot);
            let (id, len, completion) = match waiting.receive {
                Receive::Light(into, ref it) => {
                    (RequestId::light(slot, self.posted.serial(slot)?), into.capacity(), Some(it))
                }
                Receive::Full(id) => match self.requests.peek(id) {
                    (Work::Posted { buffer, .. }, completion) => (id, buffer.capacity(), completion),
                    _ => unreachable!("the posted queue holds posted receives"),
                },
            };
            let (direction, peer, pattern) = (Direction::Receive, waiting.from, self.posted.pattern(slot));
            let pending = Pending { id, direction, peer, pattern, len, left: 0, stage: Stage::Posted };
            (!completion.is_some_and(C::is_standing)).then_some(pending)
        });
        let others = self.requests.active_among(walked).filter_map(|(id, work)| {
            let (direction, peer, label, len, left, stage) = match work {
                Work::Sending(it) => {
                    (Direction::Send, it.peer, it.label, it.buffer.len(), it.unasked + it.moving, self.stage_of(it))
                }
                Work::Receiving(it) => (
                    Direction::Receive,
                    it.peer,
                    it.status.label,
                    it.status.len,
                    it.expected + it.fetching,
                    Stage::Moving,
                ),
                _ => return None,
            };
            Some(Pending { id, direction, peer: Some(peer), pattern: label.envelope.into(), len, left, stage })
        });
        let probe = self.probing.map(|probing| Pending {
            id: RequestId::NONE,
            direction: Direction::Probe,
            peer: probing.from,
            pattern: probing.pattern,
            len: 0,
            left: 0,
            stage: Stage::Posted,
        });
        others.take(MOST_LISTED).chain(posted.take(MOST_LISTED)).chain(probe).collect()
    }

    fn stage_of(&self, sending: &Sending) -> Stage {
        let peer = &self.peers[sending.peer.index()];
        match sending.stage {
            send::Stage::Queued if peer.is_up() => Stage::Queued,
            send::Stage::Queued => Stage::Connecting,
            send::Stage::Offered if sending.mode == Mode::Standard && sending.buffer.len() <= peer.eager_limit => {
                Stage::Starved
            }
            send::Stage::Offered => Stage::Offered,
            send::Stage::Cancelling => Stage::Cancelling,
            send::Stage::Matched => Stage::Moving,
        }
    }

    fn deferred(&self) -> Deferred {
        let (rdma, completions) = (self.in_flight.len() as u64, self.requests.completions() as u64);
        let mut deferred = Deferred { rdma, completions, ..Deferred::default() };
        for backlog in self.busy.iter().filter_map(|peer| self.peers[peer.index()].backlog()) {
            deferred.headers += backlog.headers.len() as u64;
            deferred.sends += backlog.sends.len() as u64;
            deferred.transfers += backlog.transfers.len() as u64;
        }
        deferred
    }
}

impl<T: Transport, C: Completion> Pml<T, C> {
    /// The part of a report that this layer knows. `stopwatch` has just looked, and `route` names a peer's transport.
    pub fn report(
        &self,
        stopwatch: &Stopwatch,
        now: Instant,
        dialect: &Dialect,
        route: impl Fn(&T, PeerId) -> Option<String>,
    ) -> Report {
        let (core, pending) = (&self.core, self.core.pending(usize::MAX));
        let named: HashSet<_> = pending.iter().filter_map(|it| it.peer).collect();
        let is_idle = |peer: &PeerId| matches!(core.peers[peer.index()].state, State::Idle(_));
        let peers = core.identities.iter().filter(|(_, peer)| !is_idle(peer) || named.contains(peer));
        let identities: HashMap<_, _> = peers.map(|(identity, &peer)| (peer, identity.to_string())).collect();
        let operation = |it: &Pending| Operation {
            direction: it.direction,
            peer: it.peer.map(|peer| identities[&peer].clone()),
            heading: dialect(it.pattern),
            bytes: it.len as u64,
            stage: it.stage,
            age_seconds: (now - *stopwatch.began.get(&it.id).unwrap_or(&stopwatch.progress.1)).as_secs_f64(),
        };
        let message = |slot| {
            let (envelope, kept) = core.unexpected.get(slot);
            let (peer, bytes) = (identities[&kept.peer()].clone(), core.describe(slot).len as u64);
            Message { peer, heading: dialect(envelope.into()), bytes }
        };
        let connection = |(&peer, identity): (&PeerId, &String)| {
            let (state, failure) = match &core.peers[peer.index()].state {
                State::Idle(_) => (LinkState::Idle, None),
                State::Connecting => (LinkState::Connecting, None),
                State::Up => (LinkState::Up, None),
                State::Lost(failure) if failure.kind == FailureKind::Closed => {
                    (LinkState::Closed, Some(failure.to_string()))
                }
                State::Lost(failure) => (LinkState::Lost, Some(failure.to_string())),
            };
            let (name, transport) = (self.name(peer).into(), route(&self.transport, peer));
            Connection { peer: identity.clone(), name, state, transport, failure }
        };
        let started = core.requests.active().filter(|(_, work)| !matches!(work, Work::Posted { .. })).count();
        let listed_posted = pending.iter().filter(|it| it.stage == Stage::Posted).count();
        let posted = if listed_posted < MOST_LISTED { listed_posted } else { core.posted.len() };
        Report {
            still_seconds: (now - stopwatch.progress.1).as_secs_f64(),
            operations: pending.iter().map(operation).collect(),
            unexpected: core.unexpected.slots().take(MOST_LISTED).map(message).collect(),
            totals: Totals { operations: (started + posted) as u64, unexpected: core.unexpected.len() as u64 },
            connections: identities.iter().map(connection).collect(),
            deferred: core.deferred(),
            pinned_bytes: self.transport.pinning().bytes,
            ..Report::default()
        }
    }

    /// The sources that the posted receives of `context` name, one for each receive that names any.
    pub fn posted_sources(&self, context: Context) -> impl Iterator<Item = u32> {
        let patterns = self.core.posted.slots().map(|slot| self.core.posted.pattern(slot));
        patterns.filter(move |it| it.context() == context).filter_map(|it| Some(it.source()?.0))
    }

    /// The same for its unexpected messages.
    pub fn unexpected_sources(&self, context: Context) -> impl Iterator<Item = u32> {
        let envelopes = self.core.unexpected.slots().map(|slot| self.core.unexpected.get(slot).0);
        envelopes.filter(move |it| it.context() == context).map(|it| it.source().0)
    }
}
