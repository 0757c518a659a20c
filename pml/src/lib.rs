//! The point-to-point messaging layer (PML): matching, requests, protocols and flow control.
//!
//! [`Pml`] is generic over its transport. It makes no system call, reads no clock, and never blocks.
//!
//! | Module | Its job |
//! |---|---|
//! | `send`, `receive`, `cancel` | What callers ask for |
//! | `eager`, `rendezvous`, `windows` | Both halves of each protocol, and the pipeline of a long PUT |
//! | `inbound`, `outbox` | Frames in, and deferred work out |
//! | `matching`, `posted`, `unexpected`, `request`, `peer`, `credit` | The state |
//! | `lifecycle` | Peers that come and go, the passing of time, and closing |
//! | `counters`, `inspection` | What an endpoint tells of itself |
//! | `wire` | Every header |
//!
//! A small contiguous message costs no allocation, system call, fence or request object: see
//! [`Pml::inject`] and [`Pml::receive_now`].

mod buffer;
mod cancel;
mod completions;
mod counters;
mod credit;
mod eager;
mod envelope;
mod inbound;
mod inspection;
mod lifecycle;
pub mod matching;
mod outbox;
pub mod params;
mod peer;
mod posted;
mod receive;
mod rendezvous;
mod request;
mod send;
mod unexpected;
mod windows;
mod wire;

use std::collections::{HashMap, VecDeque};

use estafet_btl::{Armed, Identity, PeerId, Pinning, Transport};
use estafet_mca::Settings;
use slab::Slab;

pub use buffer::{ReceiveBuffer, SendBuffer, Unpack};
pub use completions::Completion;
pub use counters::Counters;
pub use envelope::{Context, Envelope, Label, Pattern, Rank, Tag};
pub use inspection::{Dialect, Stopwatch};
pub use receive::{Begun, Claim};
pub use request::{Outcome, RequestId, Status};
pub use send::Mode;

/// One endpoint. `C` is what a request hands back when it completes, such as a callback.
pub struct Pml<T, C> {
    transport: T,
    core: Core<C>,
}

/// All but the transport, so that the transport can be lent this as its sink.
struct Core<C> {
    peers: Vec<peer::Peer>,
    requests: request::Requests<C>,
    posted: matching::Posted<posted::Waiting<C>>,
    unexpected: matching::Unexpected<unexpected::Kept>,
    /// Where in `unexpected` the messages are that their senders can still cancel.
    revocable: HashMap<(PeerId, RequestId), matching::Slot>,
    /// Messages that a matched probe has taken out of `unexpected`.
    claimed: Slab<unexpected::Arrival>,
    chores: VecDeque<outbox::Chore>,
    /// The peers whose backlog is not empty.
    busy: Vec<PeerId>,
    /// RDMA that completes later, by ticket.
    in_flight: Slab<(PeerId, rendezvous::Transfer)>,
    identities: HashMap<Identity, PeerId>,
    pool: credit::Pool,
    forced: Option<rendezvous::Method>,
    /// A death that no wildcard receive has reported yet.
    unreported_death: Option<PeerId>,
    last_death: Option<PeerId>,
    probing: Option<receive::Probing>,
    /// Counts receives that took the short cut, so that the other peers get their turn.
    short_cuts: u32,
    /// This poll is a visit, and if so, whether a pack or unpack callback is at stake.
    visiting: bool,
    hands_off: bool,
    closing: bool,
    closed: bool,
    counters: Counters,
}

impl<T: Transport, C: Completion> Pml<T, C> {
    /// An endpoint with no peers. `settings` holds the parameters in [`params`].
    pub fn new(transport: T, settings: &Settings) -> Self {
        let core = Core {
            peers: Vec::new(),
            requests: request::Requests::new(),
            posted: matching::Posted::default(),
            unexpected: matching::Unexpected::default(),
            revocable: HashMap::new(),
            claimed: Slab::new(),
            chores: VecDeque::new(),
            busy: Vec::new(),
            in_flight: Slab::new(),
            identities: HashMap::new(),
            pool: credit::Pool::new(settings),
            forced: rendezvous::Method::forced(settings),
            unreported_death: None,
            last_death: None,
            probing: None,
            short_cuts: 0,
            visiting: false,
            hands_off: false,
            closing: false,
            closed: false,
            counters: Counters::default(),
        };
        Self { transport, core }
    }

    /// Takes in what has arrived and sends what was deferred. Says whether there was anything.
    #[inline]
    pub fn poll(&mut self) -> bool {
        self.transport.poll(&mut self.core) | self.flush()
    }

    /// Like [`poll`](Self::poll), for a thread that may run none of the caller's code. While a
    /// request has a pack or unpack callback, only links and their bookkeeping advance.
    pub fn visit(&mut self) -> bool {
        (self.core.visiting, self.core.hands_off) = (true, self.core.requests.any_packed());
        let active = self.poll();
        (self.core.visiting, self.core.hands_off) = (false, false);
        active
    }

    /// The oldest completion of a request that was given a `C`. That request is gone.
    #[inline(always)]
    pub fn pop_completion(&mut self) -> Option<(C, Status)> {
        self.core.requests.pop_completion()
    }

    /// The status of a request without a `C`, if it has completed.
    #[inline(always)]
    pub fn status(&self, request: RequestId) -> Option<Status> {
        self.core.requests.status(request)
    }

    /// Like [`status`](Self::status), and a completed request is then gone.
    #[inline(always)]
    pub fn take(&mut self, request: RequestId) -> Option<Status> {
        self.core.requests.take(request)
    }

    /// Gives a request its `C`, also if it has completed already.
    pub fn notify(&mut self, request: RequestId, completion: C) {
        self.core.requests.notify(request, completion);
    }

    /// Prepares for sleep. Another thread may have deferred work since the last poll, so that is tried first.
    pub fn arm(&mut self) -> Armed {
        if self.flush() || self.core.requests.has_completions() { Armed::Busy } else { self.transport.arm() }
    }

    /// Undoes [`arm`](Self::arm).
    pub fn disarm(&mut self) {
        self.transport.disarm();
    }

    /// What this endpoint has done so far.
    pub fn counters(&self) -> Counters {
        let Pinning { hits, misses, evictions, refusals, bytes } = self.transport.pinning();
        Counters {
            rcache_hits: hits,
            rcache_misses: misses,
            rcache_evictions: evictions,
            rcache_fallbacks: refusals,
            pinned_bytes: bytes,
            posted_length: self.core.posted.len() as u64,
            unexpected_length: self.core.unexpected.len() as u64,
            ..self.core.counters
        }
    }

    /// The transport, for what lies outside the contract.
    pub fn transport(&mut self) -> &mut T {
        &mut self.transport
    }
}
