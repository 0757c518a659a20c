//! One queue pair, and the accounting of its send queue.
//!
//! ```text
//!                                ┌──► disconnecting ──► destroyed      DISCONNECT both ways
//!              READY both ways   │          │
//!   starting ──────────────────► up ────────┼─────────────────────► gone      GOODBYE
//!       └─────────────────────────┴─────────┴──► draining ──────────┘
//!          an error, or we give up                    the last request is flushed
//! ```

use std::collections::VecDeque;

use estafet_btl::connection::Call;
use estafet_btl::{Failure, Identity, PeerId, Token};
use estafet_rcache::Lease;

use crate::ibv::Qp;
use crate::remote::Remote;
use crate::wireup::Connected;

/// In the id of a work request: it is not a receive, and the rest is its number on its link.
pub const SEND: u64 = 1 << 63;
/// Requests that hold nothing are signalled only this often. That retires those before them too.
const SIGNAL_EVERY: u32 = 16;

pub enum Phase {
    Starting,
    Up,
    /// It takes no more frames to send. With the number of our DISCONNECT, once that is posted.
    Disconnecting(Option<u32>),
    /// With whether the frames that have arrived still count.
    Draining(Failure, bool),
    Gone,
}

/// What a signalled request holds until it completes.
pub enum Held {
    Nothing,
    Slot(u32),
    Rdma { ticket: usize, lease: Lease },
}

/// Names a queue pair among those of all ports. An adapter's numbers have 24 bits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct QpId(u32);

impl QpId {
    #[inline(always)]
    pub fn new(port: usize, number: u32) -> Self {
        Self((port as u32) << 24 | number)
    }

    #[inline(always)]
    pub fn port(self) -> usize {
        (self.0 >> 24) as usize
    }
}

pub struct Link {
    pub qp: Qp,
    pub port: usize,
    pub call: Call,
    pub identity: Identity,
    /// The peer's token, if this end is the initiator.
    pub listener: Option<Token>,
    /// It carries only RDMA reads, beside the peer's main link.
    pub is_rail: bool,
    /// Known once it has been up, and which of that peer's ports it leads to.
    pub peer: Option<PeerId>,
    pub remote_port: usize,
    /// What the peer's READY has said, until the link is up.
    pub greeted_by: Option<Box<Remote>>,
    pub phase: Phase,
    /// The heartbeats since it entered that phase, or, while it is up, since its last frame.
    pub heartbeats: u32,
    /// When it last carried anything, by the transport's count of uses.
    pub last_used: u64,
    pub has_received: bool,
    pub sent_ready: bool,
    pub sent_goodbye: bool,
    pub sent_disconnect: bool,
    pub received_disconnect: bool,
    /// Its device does not flush it.
    pub is_stuck: bool,
    /// The numbers of the last request that was posted, that was signalled, and that has completed.
    posted: u32,
    signalled: u32,
    retired: u32,
    depth: u32,
    held: VecDeque<(u32, Held)>,
    /// How many of those are slots, and RDMA.
    pub slots: usize,
    pub transfers: usize,
}

impl Link {
    pub fn new(Connected { call, peer: identity, port, qp, listener, is_rail }: Connected, depth: usize) -> Self {
        Self {
            qp,
            port,
            call,
            identity,
            listener,
            is_rail,
            peer: None,
            remote_port: 0,
            greeted_by: None,
            phase: Phase::Starting,
            heartbeats: 0,
            last_used: 0,
            has_received: false,
            sent_ready: false,
            sent_goodbye: false,
            sent_disconnect: false,
            received_disconnect: false,
            is_stuck: false,
            posted: 0,
            signalled: 0,
            retired: 0,
            depth: depth as u32,
            held: VecDeque::new(),
            slots: 0,
            transfers: 0,
        }
    }

    #[inline(always)]
    pub fn id(&self) -> QpId {
        QpId::new(self.port, self.qp.number)
    }

    #[inline(always)]
    pub fn is_up(&self) -> bool {
        matches!(self.phase, Phase::Up)
    }

    #[inline(always)]
    pub fn has_failed(&self) -> bool {
        matches!(self.phase, Phase::Draining(..) | Phase::Gone)
    }

    pub fn enter(&mut self, phase: Phase) -> Phase {
        self.heartbeats = 0;
        std::mem::replace(&mut self.phase, phase)
    }

    /// The requests that are not known to have completed.
    #[inline(always)]
    pub fn outstanding(&self) -> usize {
        self.posted.wrapping_sub(self.retired) as usize
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.outstanding() < self.depth as usize
    }

    /// Whether the next request must be signalled, so that a full queue always has one that is.
    #[inline(always)]
    pub fn is_signal_due(&self) -> bool {
        self.posted.wrapping_sub(self.signalled) + 1 >= SIGNAL_EVERY.min(self.depth / 2)
    }

    /// Whether no completion is to come.
    pub fn is_idle(&self) -> bool {
        self.held.is_empty()
    }

    /// Accounts for a request that is about to be posted, and returns its number. If it holds something, it or a later
    /// one in its list must be signalled.
    #[inline(always)]
    pub fn add_request(&mut self, held: Option<Held>) -> u32 {
        self.posted = self.posted.wrapping_add(1);
        if let Some(held) = held {
            self.slots += usize::from(matches!(held, Held::Slot(_)));
            self.transfers += usize::from(matches!(held, Held::Rdma { .. }));
            self.held.push_back((self.posted, held));
            self.signalled = self.posted;
        }
        self.posted
    }

    /// The number of the last request.
    pub fn last_request(&self) -> u32 {
        self.posted
    }

    pub fn has_completed(&self, number: u32) -> bool {
        self.retired.wrapping_sub(number) as i32 >= 0
    }

    /// Request `number` has completed, and so have all before it. Returns what the oldest of them held.
    #[inline]
    pub fn retire(&mut self, number: u32) -> Option<Held> {
        self.retired = number;
        let (_, held) = self.held.pop_front_if(|(oldest, _)| number.wrapping_sub(*oldest) as i32 >= 0)?;
        self.slots -= usize::from(matches!(held, Held::Slot(_)));
        self.transfers -= usize::from(matches!(held, Held::Rdma { .. }));
        Some(held)
    }

    /// Destroys the queue pair, and returns all that its requests held.
    pub fn abandon(self) -> impl Iterator<Item = Held> {
        drop(self.qp);
        self.held.into_iter().map(|(_, held)| held)
    }
}
