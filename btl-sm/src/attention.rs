//! Which rings are polled, and falling asleep. A poll costs nothing for peers that are quiet.
//!
//! ```text
//!               doorbell            a frame, and room among the hot
//!   cold ───────────────────► rung ─────────────────────────────────► hot
//!     ▲       found empty      │ ▲                                     │ idle, or we sleep
//!     └────────────────────────┘ └────────────── cooling ◄─────────────┘
//! ```
//!
//! The writer of a hot ring just writes. For any other, the reader has raised the ring's *attention*
//! word, and the writer rings the doorbell after each frame. The writer pays for no fence between
//! its frame and its look at that word, so it can miss the word's rise while the frame is still in
//! its store buffer. That is why a ring goes on being polled while it cools.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use estafet_btl::{Armed, PeerId};

use crate::SmBtl;
use crate::link::Link;
use crate::mailbox::{GROUPS, bit_of};

/// Hundreds of times longer than a store stays buffered.
const COOLING_TIME: Duration = Duration::from_micros(100);
pub const POLLS_PER_SWEEP: u32 = 1024;
/// So few rings cost too little to poll to be worth cooling.
const ALWAYS_HOT: usize = 4;
pub const MOST_HOT: usize = 32;
/// A reader that leaves its ring full for this long is taken to be computing.
const NUDGE_AFTER: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub enum Heat {
    Cold,
    Rung,
    /// With the reader's position at the last sweep.
    Hot {
        swept_at: u32,
    },
    Cooling,
}

/// A send has found the ring full.
pub struct Stall {
    /// The writer's position then.
    position: u32,
    /// When we first slept on it.
    since: Option<Instant>,
    nudged: bool,
}

fn link(links: &mut [Option<Box<Link>>], peer: PeerId) -> &mut Link {
    links[peer.index()].as_mut().expect("the lists hold links that are up")
}

fn cool(link: &mut Link, peer: PeerId) {
    // Relaxed: cooling stands in for an ordering with the load in `Link::notify`.
    link.reader.memory().attention().store(bit_of(peer), Relaxed);
    link.heat = Heat::Cooling;
}

impl SmBtl {
    /// Says whether the local ranks share CPUs. No ring then stays hot, so a rank can sleep soundly at once.
    pub fn set_crowded(&mut self, crowded: bool) {
        let most_hot = if crowded { 0 } else { MOST_HOT };
        if std::mem::replace(&mut self.most_hot, most_hot) != most_hot {
            self.links.iter_mut().flatten().for_each(|link| link.set_frugal(crowded));
        }
    }

    /// Has the next poll look at `peer`'s ring.
    pub(crate) fn enlist(&mut self, peer: PeerId) {
        if let Some(link) = self.links[peer.index()].as_mut().filter(|link| matches!(link.heat, Heat::Cold)) {
            link.heat = Heat::Rung;
            self.active.push(peer);
        }
    }

    pub(crate) fn enlist_groups(&mut self, mut groups: u64) {
        while groups != 0 {
            for index in (groups.trailing_zeros() as usize..self.links.len()).step_by(GROUPS) {
                self.enlist(PeerId(index as u32));
            }
            groups &= groups - 1;
        }
    }

    /// A ring that is not hot has delivered a frame.
    #[cold]
    pub(crate) fn warm(&mut self, peer: PeerId) {
        if self.active.len() < self.most_hot {
            self.enlist(peer);
            let link = link(&mut self.links, peer);
            // Relaxed: if this is seen late, the doorbell rings once more.
            link.reader.memory().attention().store(0, Relaxed);
            link.heat = Heat::Hot { swept_at: link.reader.position().wrapping_sub(1) };
        }
    }

    /// Cools the rings that have been idle since the last sweep.
    #[cold]
    pub(crate) fn sweep(&mut self) {
        if self.active.len() > ALWAYS_HOT.min(self.most_hot) {
            let crowded = self.most_hot == 0;
            self.cool_where(|link, swept_at| crowded || link.reader.position() == swept_at);
        }
    }

    /// Ends the cooling that has lasted, and starts it for hot rings that are `idle`. Says whether any ring is cooling.
    fn cool_where(&mut self, idle: impl Fn(&Link, u32) -> bool) -> bool {
        let (cooled, mut started, mut any) = (self.cooling_since.elapsed() >= COOLING_TIME, false, false);
        for &peer in &self.active {
            let link = link(&mut self.links, peer);
            match link.heat {
                Heat::Cooling if cooled => link.heat = Heat::Rung,
                Heat::Hot { swept_at } if idle(link, swept_at) => {
                    cool(link, peer);
                    started = true;
                }
                Heat::Hot { .. } => link.heat = Heat::Hot { swept_at: link.reader.position() },
                _ => {}
            }
            any |= matches!(link.heat, Heat::Cooling);
        }
        if started {
            self.cooling_since = Instant::now();
        }
        any
    }

    #[cold]
    pub(crate) fn note_stall(&mut self, peer: PeerId) {
        let Some(Some(link)) = self.links.get_mut(peer.index()) else { return };
        let position = link.writer.position();
        if link.stall.is_none() {
            self.stalled.push(peer);
        }
        if link.stall.as_ref().is_none_or(|stall| stall.position != position) {
            link.stall = Some(Stall { position, since: None, nudged: false });
        }
    }

    /// Arranges to be woken by any frame.
    pub(crate) fn arm_readers(&mut self) -> Armed {
        let cooling = self.cool_where(|_, _| true);
        let quiet = |link: &mut Link| link.reader.is_empty() && !link.ended;
        match self.shared.mailbox.doze() && self.active.iter().all(|&peer| quiet(link(&mut self.links, peer))) {
            false => Armed::Busy,
            true if cooling => Armed::Briefly,
            true => Armed::Soundly,
        }
    }

    /// Arranges to be woken when a ring that was full has room.
    pub(crate) fn arm_writers(&mut self) -> Armed {
        let mut armed = Armed::Soundly;
        self.stalled.retain(|&peer| {
            let link = link(&mut self.links, peer);
            let position = link.writer.position();
            // If something has been sent since, the next poll shows whether anything still waits.
            let Some(mut stall) =
                link.stall.take().filter(|stall| stall.position == position && link.writer.await_room())
            else {
                armed = Armed::Busy;
                return false;
            };
            if stall.since.get_or_insert_with(Instant::now).elapsed() < NUDGE_AFTER {
                armed = armed.min(Armed::Briefly);
            } else if !std::mem::replace(&mut stall.nudged, true) {
                link.nudge();
            }
            link.stall = Some(stall);
            true
        });
        armed
    }
}
