//! One peer's queue pair, and the accounting of its send queue.
//!
//! ```text
//!              READY both ways               GOODBYE
//!   starting ──────────────────► up ─────────────────────────────► gone
//!       └─────────────────────────┴──► draining ───────────────────┘
//!          an error, or we give up               the last request is flushed
//! ```

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use estafet_btl::{Failure, Identity, PeerId};
use estafet_rcache::Lease;

use crate::ibv::{Operation, Qp};

/// In the id of a work request: it is not a receive, and the rest is its number on its link.
pub const SEND: u64 = 1 << 63;
/// Requests that hold nothing are signalled only this often. That retires those before them too.
const SIGNAL_EVERY: u32 = 16;

pub enum Phase {
    Starting,
    Up,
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

pub struct Link {
    pub qp: Arc<Qp>,
    pub identity: Identity,
    pub is_initiator: bool,
    /// Known once it has been up.
    pub peer: Option<PeerId>,
    pub phase: Phase,
    /// The heartbeats since it entered that phase, or, while it is up, since its last frame.
    pub heartbeats: u32,
    pub has_received: bool,
    pub sent_goodbye: bool,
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
    pub fn new(identity: Identity, qp: Arc<Qp>, is_initiator: bool, depth: usize) -> Self {
        Self {
            qp,
            identity,
            is_initiator,
            peer: None,
            phase: Phase::Starting,
            heartbeats: 0,
            has_received: false,
            sent_goodbye: false,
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

    /// Posts a request, which is signalled if it holds something. After an error, that comes back.
    #[inline(always)]
    pub fn post(&mut self, operation: Operation<'_>, held: Option<Held>) -> Result<(), (io::Error, Option<Held>)> {
        let number = self.posted.wrapping_add(1);
        if let Err(error) = self.qp.post(SEND | u64::from(number), operation, held.is_some()) {
            return Err((error, held));
        }
        self.posted = number;
        if let Some(held) = held {
            self.slots += usize::from(matches!(held, Held::Slot(_)));
            self.transfers += usize::from(matches!(held, Held::Rdma { .. }));
            self.held.push_back((number, held));
            self.signalled = number;
        }
        Ok(())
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
