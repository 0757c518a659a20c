//! RDMA. Each operation takes one of its link's rails, and is ordered only with the others on that rail.
//!
//! A pending operation moves its bytes in one step and is reported in a later one, so a fault can come between.

use std::ops::Range;

use super::end::{Operation, Rail, Rails};
use super::{Fault, World};
use crate::{Rdma, Sink, Started};

/// In polls: long enough for the other rails to carry whole messages meanwhile.
const STALL: Range<u32> = 20..200;

/// The first bytes of `rdma`, which is how far one that fails may have got.
fn start_of(rdma: Rdma, rng: &mut fastrand::Rng) -> Rdma {
    match rdma {
        Rdma::Get(into, at) => Rdma::Get(into.part(0..rng.usize(..=into.capacity())), at),
        Rdma::Put(from, at) => Rdma::Put(from.part(0..rng.usize(..=from.bytes().len())), at),
    }
}

impl World {
    pub(super) fn start_rdma(&mut self, me: usize, other: usize, rdma: Rdma, ticket: usize) -> Started {
        let count = self.conditions.rails;
        let queue = self.conditions.queue;
        let at = self.rng.usize(..count);
        let rails = &mut self.end(me, other).rails.rails;
        rails.resize_with(count, Rail::default);
        let ahead = rails[at].pending.len();
        if ahead >= queue || self.pushes_back(me) {
            return Started::Full;
        }
        if ahead == 0 && self.rng.u8(..3) == 0 {
            if self.perform(me, other, rdma) {
                return Started::Done;
            }
            self.note(Fault::RefusedRdma);
            return Started::Refused;
        }
        if self.chance(self.conditions.stall) {
            self.note(Fault::StalledRail);
            self.end(me, other).rails.rails[at].stalled_for = self.rng.u32(STALL);
        }
        let Rails { rails, serial } = &mut self.end(me, other).rails;
        *serial += 1;
        rails[at].pending.push_back(Operation { rdma, ticket, serial: *serial, succeeded: None });
        self.mark_ready(me, other);
        Started::Pending
    }

    /// Takes the oldest operation of some rail one step on, and says whether it could.
    pub(super) fn advance_rdma(&mut self, me: usize, other: usize, sink: &mut impl Sink) -> bool {
        let (end, rng) = self.end_and_rng(me, other);
        let rails = &end.rails.rails;
        let first = rng.usize(..rails.len().max(1));
        let is_ready = |&at: &usize| rails[at].stalled_for == 0 && !rails[at].pending.is_empty();
        let Some(at) = (first..rails.len()).chain(0..first).find(is_ready) else { return false };
        let Operation { rdma, ticket, serial, succeeded } = rails[at].pending[0];
        if at + 1 == self.conditions.rails && self.chance(self.conditions.slowness) {
            self.note(Fault::SlowRail);
            return false;
        }
        let Some(succeeded) = succeeded else {
            let succeeded = self.perform(me, other, rdma);
            self.end(me, other).rails.rails[at].pending[0].succeeded = Some(succeeded);
            return true;
        };
        let rails = &mut self.end(me, other).rails;
        rails.rails[at].pending.pop_front();
        let overtakes = rails.has_older_than(serial);
        self.note_if(overtakes, Fault::Overtaking);
        self.note_if(!succeeded, Fault::FailedRdma);
        sink.rdma_done(ticket, succeeded);
        true
    }

    fn perform(&mut self, me: usize, other: usize, rdma: Rdma) -> bool {
        if self.end(me, other).is_broken {
            return false;
        }
        if self.refuses() {
            self.nodes[other].registry.perform(start_of(rdma, &mut self.rng));
            return false;
        }
        self.nodes[other].registry.perform(rdma).expect("RDMA stays within live registrations");
        true
    }
}
