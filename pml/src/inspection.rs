//! What an endpoint can tell of itself. Nothing on the way of a message records anything for this: times come from
//! looking at the queues now and then.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use estafet_btl::{FailureKind, PeerId, Pinning, Transport};
use estafet_endpoint::{Endpoint, Peer, PeerState, Peers};
use estafet_inspect::{
    Connection, Deferred, Direction, Heading, LinkState, MOST_LISTED, Message, Operation, Report, Stage, Totals,
};

use crate::completions::Completion;
use crate::counters::Counters;
use crate::envelope::{Context, Pattern};
use crate::matching::Receive;
use crate::pml::Pml;
use crate::requests::Work;
use crate::state::State;
use crate::status::RequestId;
use crate::transfer::{self, Sending};

/// Turns a pattern into the terms of the program. The source plays no part.
pub type TagDecoder = Box<dyn Fn(Pattern) -> Heading + Send>;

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
pub struct ProgressTimer {
    /// When each of the operations that a report lists was first seen.
    began: HashMap<RequestId, Instant>,
    /// A digest of all that changes when a message moves, and since when it has been the same.
    digest: u64,
    since: Instant,
}

impl ProgressTimer {
    /// One that starts `now`.
    pub fn new(now: Instant) -> Self {
        Self { began: HashMap::new(), digest: 0, since: now }
    }

    /// Looks at `pml`, and returns for how long nothing has moved. `calls` counts those that need no message.
    pub fn look<C: Completion>(&mut self, pml: &Pml<C>, peers: &Peers, calls: u64, now: Instant) -> Duration {
        let pending = pml.pending(peers, MOST_WALKED);
        let mut digest = DefaultHasher::new();
        (pml.own_counters().values(), pml.state.matching.posted().newest_serial(), pml.fast_receives).hash(&mut digest);
        calls.hash(&mut digest);
        // A program that keeps probing has made no progress by that.
        for it in pending.iter().filter(|it| it.id != RequestId::NONE) {
            (it.id, it.left).hash(&mut digest);
        }
        self.began = pending.iter().map(|it| (it.id, self.began.get(&it.id).copied().unwrap_or(now))).collect();
        if std::mem::replace(&mut self.digest, digest.finish()) != self.digest {
            self.since = now;
        }
        now - self.since
    }
}

fn stage_of(sending: &Sending, peers: &Peers) -> Stage {
    match sending.stage {
        transfer::Stage::Queued if !peers[sending.peer].is_up() => Stage::Connecting,
        transfer::Stage::Queued | transfer::Stage::Flushing => Stage::Queued,
        transfer::Stage::Offered if sending.is_starved => Stage::Starved,
        transfer::Stage::Offered => Stage::Offered,
        transfer::Stage::Cancelling => Stage::Cancelling,
        transfer::Stage::Matched | transfer::Stage::Pulled => Stage::Moving,
    }
}

fn connection(peer: &Peer, transport: Option<String>) -> Connection {
    let state = match peer.state() {
        PeerState::Idle(_) => LinkState::Idle,
        PeerState::Connecting => LinkState::Connecting,
        PeerState::Up => LinkState::Up,
        PeerState::Lost(failure) if failure.kind == FailureKind::Closed => LinkState::Closed,
        PeerState::Lost(_) => LinkState::Lost,
    };
    let failure = peer.failure().map(ToString::to_string);
    Connection { peer: peer.identity().to_string(), name: peer.name().into(), state, transport, failure }
}

impl<C: Completion> Pml<C> {
    /// The oldest posted receives, and as many other requests among the first `walked` entries.
    fn pending(&self, peers: &Peers, walked: usize) -> Vec<Pending> {
        let State { matching, requests, .. } = &self.state;
        let posted = matching.posted().slots().filter_map(|slot| {
            let receive = matching.posted().get(slot);
            let (len, ..) = requests.describe(&receive.receive);
            // A multi-receive stands ready for whatever may come, and nobody waits for it.
            let id = matching.id_at(slot).filter(|_| !matches!(receive.receive, Receive::Multi(_)))?;
            let pattern = matching.posted().pattern(slot);
            Some(Pending {
                id,
                direction: Direction::Receive,
                peer: receive.from,
                pattern,
                len,
                left: 0,
                stage: Stage::Posted,
            })
        });
        let started = requests.active(walked).filter_map(|(id, work, _)| {
            let (direction, status, left, stage) = match work {
                Work::Sending(it) => {
                    (Direction::Send, (it.info, it.buffer.len()), it.unasked + it.moving, stage_of(it, peers))
                }
                Work::Receiving(it) => {
                    (Direction::Receive, (it.status.info, it.status.len), it.expected + it.fetching, Stage::Moving)
                }
                _ => return None,
            };
            let (info, len) = status;
            Some(Pending { id, direction, peer: work.peer(), pattern: info.envelope.into(), len, left, stage })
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
        started.take(MOST_LISTED).chain(posted.take(MOST_LISTED)).chain(probe).collect()
    }

    fn own_counters(&self) -> Counters {
        let rendezvous = self.rendezvous.totals();
        let (unexpected_length, unexpected_messages) = self.state.matching.message_counts();
        Counters {
            eager_sends: self.eager.sends(),
            rendezvous_sends: rendezvous.sends,
            starved_sends: self.pulls.sends(),
            unexpected_messages,
            copy_bytes: rendezvous.copy_bytes,
            put_bytes: rendezvous.put_bytes,
            get_bytes: rendezvous.get_bytes,
            posted_length: self.state.matching.posted().len() as u64,
            unexpected_length: unexpected_length as u64,
            ..Counters::default()
        }
    }

    /// What this PML and its endpoint have done so far.
    pub fn counters(&self, endpoint: &Endpoint<impl Transport>) -> Counters {
        let Pinning { hits, misses, evictions, refusals, bytes } = endpoint.transport().pinning();
        Counters {
            links: endpoint.links(),
            rcache_hits: hits,
            rcache_misses: misses,
            rcache_evictions: evictions,
            rcache_fallbacks: refusals,
            pinned_bytes: bytes,
            ..self.own_counters()
        }
    }

    /// The part of a report that these two layers know. `timer` has just looked, and `route` names a peer's transport.
    pub fn report(
        &self,
        endpoint: &Endpoint<impl Transport>,
        timer: &ProgressTimer,
        now: Instant,
        decode: &TagDecoder,
        route: impl Fn(PeerId) -> Option<String>,
    ) -> Report {
        let State { matching, requests, .. } = &self.state;
        let peers = endpoint.peers();
        let pending = self.pending(peers, usize::MAX);
        let operation = |it: &Pending| Operation {
            direction: it.direction,
            peer: it.peer.map(|peer| peers[peer].identity().to_string()),
            heading: decode(it.pattern),
            bytes: it.len as u64,
            stage: it.stage,
            age_seconds: (now - *timer.began.get(&it.id).unwrap_or(&timer.since)).as_secs_f64(),
        };
        let message = |slot| {
            let (peer, status) = matching.describe(slot);
            let heading = decode(status.info.envelope.into());
            Message { peer: peers[peer].identity().to_string(), heading, bytes: status.len as u64 }
        };
        let named: HashSet<_> = pending.iter().filter_map(|it| it.peer).collect();
        let listed =
            peers.iter().filter(|(id, peer)| !matches!(peer.state(), PeerState::Idle(_)) || named.contains(id));
        let started = requests.active(usize::MAX).filter(|(_, work, _)| work.peer().is_some()).count();
        let listed_posted = pending.iter().filter(|it| it.stage == Stage::Posted).count();
        let posted = if listed_posted < MOST_LISTED { listed_posted } else { matching.posted().len() };
        let backlogged = endpoint.backlogged();
        Report {
            still_seconds: (now - timer.since).as_secs_f64(),
            operations: pending.iter().map(operation).collect(),
            unexpected: matching.messages().take(MOST_LISTED).map(message).collect(),
            totals: Totals { operations: (started + posted) as u64, unexpected: matching.message_counts().0 as u64 },
            connections: listed.map(|(id, peer)| connection(peer, route(id))).collect(),
            deferred: Deferred {
                headers: backlogged.control as u64,
                sends: backlogged.pending as u64,
                transfers: backlogged.transfers as u64,
                rdma: backlogged.rdma as u64,
                completions: requests.completions() as u64,
            },
            pinned_bytes: endpoint.transport().pinning().bytes,
            ..Report::default()
        }
    }

    /// The sources that the posted receives of `context` name, one for each receive that names any.
    pub fn posted_sources(&self, context: Context) -> impl Iterator<Item = u32> {
        let posted = self.state.matching.posted();
        let patterns = posted.slots().map(|slot| posted.pattern(slot));
        patterns.filter(move |it| it.context() == context).filter_map(|it| Some(it.source()?.0))
    }

    /// The same for its unexpected messages.
    pub fn unexpected_sources(&self, context: Context) -> impl Iterator<Item = u32> {
        let matching = &self.state.matching;
        let envelopes = matching.messages().map(|slot| matching.describe(slot).1.info.envelope);
        envelopes.filter(move |it| it.context() == context).map(|it| it.source().0)
    }
}
