//! What has been sent to whom. It is counted only for a profile.

use std::collections::BTreeMap;

use estafet_btl::PeerId;
use estafet_inspect::Volume;

use crate::completions::Completion;
use crate::pml::{MOST_EXAMINED, Pml};
use crate::requests::Work;
use crate::transfer::Stage;

/// A message up to this many times the eager limit might gain from a higher one.
const JUST_OVER: usize = 4;

/// The sends of one endpoint.
#[derive(Default)]
pub struct Traffic {
    /// For each peer: all of them, and the number that were just over its eager limit.
    pub peers: BTreeMap<PeerId, (Volume, u64)>,
    /// By the number of bits in their length.
    pub sizes: Vec<Volume>,
}

impl Traffic {
    /// `eager_limit` is zero while the link is not up.
    #[cold]
    pub(crate) fn count(&mut self, to: PeerId, len: usize, eager_limit: usize) {
        let message = Volume { messages: 1, bytes: len as u64 };
        let (sent, just_over) = self.peers.entry(to).or_default();
        *sent += message;
        *just_over += u64::from(len > eager_limit && len <= eager_limit.saturating_mul(JUST_OVER));
        let bits = (usize::BITS - len.leading_zeros()) as usize;
        self.sizes.resize(self.sizes.len().max(bits + 1), Volume::default());
        self.sizes[bits] += message;
    }
}

impl<C: Completion> Pml<C> {
    /// Counts the sends from now on.
    pub fn start_counting_traffic(&mut self) {
        self.traffic = Some(Box::default());
    }

    /// What has been counted.
    pub fn take_traffic(&mut self) -> Traffic {
        *self.traffic.take().unwrap_or_default()
    }

    /// Whose frame has last been handled in a poll.
    pub fn last_sender(&self) -> PeerId {
        self.last_sender
    }

    /// Whether the bytes of a matched message are on their way, as far as the oldest requests tell.
    pub fn is_transferring(&self) -> bool {
        self.state.requests.active(MOST_EXAMINED).any(|(_, work, _)| match work {
            Work::Sending(sending) => matches!(sending.stage, Stage::Matched | Stage::Pulled | Stage::Flushing),
            work => matches!(work, Work::Receiving(_)),
        })
    }
}
