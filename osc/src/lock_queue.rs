//! The lock of a window that is served by requests. It is granted in the order in which it was asked for.

use std::collections::VecDeque;

use estafet_btl::PeerId;

use crate::epochs::LockKind;

/// An origin that holds the lock, or waits for it.
#[derive(Clone, Copy)]
pub struct Claimant {
    pub peer: PeerId,
    pub rank: u32,
    pub kind: LockKind,
    /// Its own number for the window.
    pub window: u32,
}

#[derive(Default)]
pub struct LockQueue {
    pub holders: Vec<Claimant>,
    pub waiting: VecDeque<Claimant>,
}

impl LockQueue {
    /// The next origin that may have the lock, which then holds it.
    pub fn grant_next(&mut self) -> Option<Claimant> {
        let is_shared = |claimant: &Claimant| claimant.kind == LockKind::Shared;
        let may_have =
            |next: &mut Claimant| self.holders.first().is_none_or(|holder| is_shared(holder) && is_shared(next));
        let next = self.waiting.pop_front_if(may_have)?;
        self.holders.push(next);
        Some(next)
    }

    pub fn release(&mut self, peer: PeerId) {
        self.holders.retain(|holder| holder.peer != peer);
    }
}
