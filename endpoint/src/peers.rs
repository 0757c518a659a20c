//! The table of peers.
//!
//! ```text
//!            connect               Sink::connected            Sink::lost
//!   idle ─────────────► connecting ───────────────► up ───────────────────► lost
//! ```

use std::collections::{HashMap, VecDeque};
use std::ops::{Index, Range};

use estafet_btl::{Address, Failure, FailureKind, Identity, Limits, PeerId};
use sha2::{Digest, Sha256};

use crate::backlog::{Backlog, Backlogged, Control, Op};
use crate::header::Header;

/// A digest of a job's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub(crate) u64);

impl JobId {
    /// That of the job called `name`.
    pub fn of(name: &str) -> Self {
        let digest = Sha256::digest(name);
        Self(u64::from_le_bytes(std::array::from_fn(|at| digest[at])))
    }
}

/// A rank of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Member {
    /// The job.
    pub job: JobId,
    /// Its number there.
    pub rank: u32,
}

/// How far the link to a peer has come.
pub enum PeerState {
    /// Neither end has asked for one.
    Idle(Box<Address>),
    /// This end has.
    Connecting,
    /// It carries frames.
    Up,
    /// It has ended for good, or could not be made.
    Lost(Box<Failure>),
}

/// One peer.
pub struct Peer {
    pub(crate) state: PeerState,
    identity: Identity,
    name: Box<str>,
    member: Option<Member>,
    /// It is known to have died, or must still be running. Either way, a failure to reach it counts as a death.
    pub(crate) is_dead: bool,
    pub(crate) must_be_alive: bool,
    link: Option<Box<Link>>,
}

/// What only a peer that we deal with needs.
#[derive(Default)]
pub(crate) struct Link {
    pub limits: Limits,
    pub backlog: Backlog,
    /// It is in `Peers::busy`.
    pub is_busy: bool,
    /// The kind of the frame whose payload is still arriving.
    pub partial_kind: u8,
    /// It has control frames among the events.
    pub has_queued_frames: bool,
}

impl Peer {
    /// How far its link has come.
    pub fn state(&self) -> &PeerState {
        &self.state
    }

    /// Whether its link carries frames.
    #[inline(always)]
    pub fn is_up(&self) -> bool {
        matches!(self.state, PeerState::Up)
    }

    /// Why it is lost, if it is.
    pub fn failure(&self) -> Option<&Failure> {
        match &self.state {
            PeerState::Lost(failure) => Some(failure),
            _ => None,
        }
    }

    /// Whether it is lost, and has not left in good order as far as we can tell.
    pub fn has_failed(&self) -> bool {
        self.failure().is_some_and(|failure| match failure.kind {
            FailureKind::Closed => false,
            FailureKind::Unreachable => self.must_be_alive,
            _ => true,
        })
    }

    /// Its public name.
    pub fn identity(&self) -> Identity {
        self.identity
    }

    /// What messages call it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its job and rank, if we have been told.
    pub fn member(&self) -> Option<Member> {
        self.member
    }

    /// What its link can carry. All are zero unless it is up.
    #[inline]
    pub fn limits(&self) -> Limits {
        self.link.as_ref().map_or(Limits::default(), |link| link.limits)
    }
}

/// What has happened in a transport's poll, and needs the transport in order to be handled.
pub(crate) enum Event {
    Frame(Header),
    Deferred(Op),
    RdmaDone { op: Op, range: Range<usize>, succeeded: bool },
    Flushed(Op),
    FlushRefused(Op),
    Violation(&'static str),
    Lost,
}

/// All peers. This is the part of an endpoint that a handler of data frames can use.
pub struct Peers {
    table: Vec<Peer>,
    by_identity: HashMap<Identity, PeerId>,
    own_job: Option<JobId>,
    /// The peers whose backlog is not empty.
    pub(crate) busy: Vec<PeerId>,
    /// Oldest first.
    pub(crate) events: VecDeque<(PeerId, Event)>,
}

/// Sends frames without payload. They keep their order, and are dropped if their peer is lost.
pub trait SendControl {
    /// Sends one as soon as that is possible.
    fn send_control(&mut self, peer: PeerId, header: Header);
}

/// Inside a transport's poll, the frame is queued until that ends.
impl SendControl for Peers {
    fn send_control(&mut self, peer: PeerId, header: Header) {
        if let Some(backlog) = self.backlog(peer) {
            backlog.control.push_back(Control::Frame(header));
        }
    }
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, peer: PeerId) -> &Peer {
        &self.table[peer.index()]
    }
}

impl Peers {
    pub(crate) fn new(own_job: Option<JobId>) -> Self {
        Self { table: Vec::new(), by_identity: HashMap::new(), own_job, busy: Vec::new(), events: VecDeque::new() }
    }

    /// The peer of this number, if that has been handed out.
    #[inline(always)]
    pub fn get(&self, peer: PeerId) -> Option<&Peer> {
        self.table.get(peer.index())
    }

    /// All of them.
    pub fn iter(&self) -> impl Iterator<Item = (PeerId, &Peer)> {
        (0..).map(PeerId).zip(&self.table)
    }

    /// Has [`Protocol::on_deferred`](crate::Protocol::on_deferred) called at the end of this poll.
    pub fn defer(&mut self, peer: PeerId, op: Op) {
        self.events.push_back((peer, Event::Deferred(op)));
    }

    /// Whether any work waits for a poll.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        !(self.busy.is_empty() && self.events.is_empty())
    }

    /// Whether any waits for room on a link.
    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        !self.busy.is_empty()
    }

    /// A peer for which some does.
    pub fn busy_peer(&self) -> Option<PeerId> {
        self.busy.first().copied()
    }

    pub(crate) fn get_mut(&mut self, peer: PeerId) -> &mut Peer {
        &mut self.table[peer.index()]
    }

    /// The number of `identity`, which is new if it has none.
    pub(crate) fn identify(&mut self, identity: Identity, name: &str, state: impl FnOnce() -> PeerState) -> PeerId {
        *self.by_identity.entry(identity).or_insert_with(|| {
            let name = name.into();
            let state = state();
            self.table.push(Peer {
                state,
                identity,
                name,
                member: None,
                is_dead: false,
                must_be_alive: false,
                link: None,
            });
            PeerId(self.table.len() as u32 - 1)
        })
    }

    /// Notes which rank of which job `peer` is, unless that is known. Messages then name any job but our own.
    pub(crate) fn set_member(&mut self, peer: PeerId, member: Member, job_name: &str) {
        let peer = &mut self.table[peer.index()];
        if peer.member.is_none() {
            peer.member = Some(member);
            if self.own_job != Some(member.job) {
                peer.name = format!("{} of job {job_name}", peer.name).into();
            }
        }
    }

    /// The link of a peer that is not lost.
    #[inline]
    pub(crate) fn link(&mut self, peer: PeerId) -> Option<&mut Link> {
        let peer = &mut self.table[peer.index()];
        (!matches!(peer.state, PeerState::Lost(_))).then(|| &mut **peer.link.get_or_insert_default())
    }

    /// The backlog of a peer that is not lost, to add to.
    pub(crate) fn backlog(&mut self, id: PeerId) -> Option<&mut Backlog> {
        if !std::mem::replace(&mut self.link(id)?.is_busy, true) {
            self.busy.push(id);
        }
        Some(&mut self.link(id)?.backlog)
    }

    /// Takes the peers whose backlog has run empty off the busy list.
    pub(crate) fn drop_idle(&mut self) {
        self.busy.retain(|peer| {
            self.table[peer.index()].link.as_mut().is_some_and(|link| {
                link.is_busy = !link.backlog.is_empty();
                link.is_busy
            })
        });
    }

    /// Drops all that waits for `id`. Its protocols are told in their turn, after the frames that have arrived.
    pub(crate) fn lose(&mut self, id: PeerId, failure: Failure) {
        let peer = &mut self.table[id.index()];
        let failure = if peer.is_dead && failure.kind == FailureKind::Unreachable { Failure::died() } else { failure };
        peer.state = PeerState::Lost(Box::new(failure));
        peer.link = None;
        self.events.push_back((id, Event::Lost));
    }

    /// Makes every later operation fail, without telling the protocols: they have nothing pending.
    pub(crate) fn close(&mut self) {
        for peer in &mut self.table {
            peer.state = PeerState::Lost(Box::new(Failure::closed_here()));
            peer.link = None;
        }
    }

    pub(crate) fn backlogged(&self) -> Backlogged {
        let mut sum = Backlogged::default();
        for link in self.busy.iter().filter_map(|&peer| self[peer].link.as_ref()) {
            sum.control += link.backlog.control.len();
            sum.pending += link.backlog.pending.len();
            sum.transfers += link.backlog.bulk.len();
        }
        sum
    }
}
