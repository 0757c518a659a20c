//! The states of one end of a link.
//!
//! ```text
//!     ┌───────────── it accepts a connect ───────────┐
//!     │   connect               either end accepts   ▼    connected
//!   idle ───────► connecting ─────────────────────► made ───────────► up ───► lost
//!                     └────────────── the connect fails ───────────────────────┘
//! ```
//!
//! A listener accepts only when it is polled, so a connect to a rank that is stopped waits.

use std::collections::VecDeque;

use super::channel::Channel;
use crate::{Failure, PeerId, Rdma};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Stage {
    #[default]
    Idle,
    Connecting,
    /// There is a link, and the sink has not heard of it.
    Made,
    Up,
    Lost,
}

/// One endpoint's side of a link.
#[derive(Default)]
pub struct End {
    /// Known once the peer has been connected to, or reported as connected.
    pub id: Option<PeerId>,
    pub stage: Stage,
    /// The peer's connect waits to be accepted.
    pub has_connect_request: bool,
    /// Nothing more gets through, whether this end knows it or not.
    pub is_broken: bool,
    pub inbound: Channel,
    pub rails: Rails,
    /// To report once `inbound` is empty, and `polls_until_detected` polls have passed.
    pub pending_failure: Option<Failure>,
    pub polls_until_detected: u32,
}

impl End {
    pub fn is_linked(&self) -> bool {
        matches!(self.stage, Stage::Made | Stage::Up)
    }

    pub fn has_events(&self) -> bool {
        let is_quiet = self.pending_failure.is_none() && self.inbound.is_empty() && self.rails.is_idle();
        self.has_connect_request || self.stage == Stage::Made || !is_quiet
    }
}

pub struct Operation {
    pub rdma: Rdma,
    pub ticket: usize,
    /// Its place among all operations of its end.
    pub serial: u64,
    pub succeeded: Option<bool>,
}

#[derive(Default)]
pub struct Rail {
    pub pending: VecDeque<Operation>,
    pub stalled_for: u32,
}

/// The operations that one end of a link has started.
#[derive(Default)]
pub struct Rails {
    /// Empty until the first operation.
    pub rails: Vec<Rail>,
    pub serial: u64,
}

impl Rails {
    pub fn is_idle(&self) -> bool {
        self.rails.iter().all(|rail| rail.pending.is_empty())
    }

    /// A poll has passed.
    pub fn age(&mut self) {
        for rail in &mut self.rails {
            rail.stalled_for = rail.stalled_for.saturating_sub(1);
        }
    }

    pub fn has_older_than(&self, serial: u64) -> bool {
        self.rails.iter().filter_map(|rail| rail.pending.front()).any(|operation| operation.serial < serial)
    }
}
