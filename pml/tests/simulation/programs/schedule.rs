//! Whose turn it is. A rank with nothing to do arms its transport and sleeps until the network wakes
//! it, so a turn costs the same in a cluster of any size, and a missed wake-up is a stall.

use std::time::Duration;

use estafet_btl::Armed;

use super::{Coverage, Run};
use crate::node::Node;

const TICK: Duration = Duration::from_millis(500);
/// While ranks are busy, a tick comes about once in this many turns of each.
const TURNS_PER_TICK: usize = 500;
/// With all asleep, a receive connects within three ticks.
const MOST_IDLE_TICKS: usize = 6;
/// Far more than any delay lasts, for each rank that is awake.
const MOST_IDLE_TURNS: usize = 50_000;

struct Stopped {
    rank: usize,
    node: Node,
    left: Duration,
}

struct Schedule {
    awake: Vec<usize>,
    is_asleep: Vec<bool>,
    stopped: Vec<Stopped>,
    /// Since anything last happened.
    idle_ticks: usize,
    idle_turns: usize,
}

impl Run {
    pub(super) fn execute(&mut self) {
        let size = self.ranks.len();
        let awake = (0..size).filter(|&rank| self.cluster.ranks[rank].is_some()).collect();
        let mut schedule =
            Schedule { awake, is_asleep: vec![false; size], stopped: Vec::new(), idle_ticks: 0, idle_turns: 0 };
        loop {
            for rank in self.cluster.network.woken() {
                self.wake(&mut schedule, rank);
            }
            if !schedule.awake.is_empty() && self.rng.usize(..TURNS_PER_TICK * size) > 0 {
                self.give_turn(&mut schedule);
            } else if self.ranks.iter().all(|process| process.program.is_empty()) {
                break;
            } else {
                self.tick(&mut schedule);
            }
            let is_spinning = schedule.idle_turns > MOST_IDLE_TURNS * schedule.awake.len().max(1) + size;
            assert!(schedule.idle_ticks < MOST_IDLE_TICKS && !is_spinning, "stuck at {:?}", self.next_steps());
        }
    }

    fn give_turn(&mut self, schedule: &mut Schedule) {
        let at = self.rng.usize(..schedule.awake.len());
        let rank = schedule.awake[at];
        let is_active = self.take_turn(rank);
        if is_active {
            schedule.idle_ticks = 0;
            schedule.idle_turns = 0;
        } else {
            schedule.idle_turns += 1;
        }
        if self.ranks[rank].program.is_empty() {
            self.cluster.ranks[rank] = None;
        } else if !is_active && self.cluster[rank].arm() == Armed::Soundly {
            schedule.is_asleep[rank] = true;
            schedule.idle_turns = 0;
        } else if let Some(left) = self.maybe_inject_fault(rank) {
            schedule.stopped.push(Stopped { rank, node: self.cluster.ranks[rank].take().unwrap(), left });
        }
        if schedule.is_asleep[rank] || self.cluster.ranks[rank].is_none() {
            schedule.awake.swap_remove(at);
        }
    }

    fn wake(&mut self, schedule: &mut Schedule, rank: usize) {
        if std::mem::take(&mut schedule.is_asleep[rank]) {
            self.cluster[rank].disarm();
            schedule.awake.push(rank);
        }
    }

    fn tick(&mut self, schedule: &mut Schedule) {
        schedule.idle_ticks += usize::from(schedule.awake.is_empty() && schedule.stopped.is_empty());
        for rank in 0..self.ranks.len() {
            // Whatever a sleeper could do now, no event would have told it of.
            if schedule.is_asleep[rank] && schedule.awake.is_empty() {
                assert!(!self.cluster[rank].poll(), "rank {rank} sleeps with work to do");
            }
        }
        self.cluster.pass(TICK);
        for rank in 0..self.ranks.len() {
            self.wake(schedule, rank);
        }
        for stopped in schedule.stopped.iter_mut() {
            stopped.left = stopped.left.saturating_sub(TICK);
        }
        for Stopped { rank, node, .. } in schedule.stopped.extract_if(.., |stopped| stopped.left.is_zero()) {
            self.cluster.ranks[rank] = Some(node);
            schedule.awake.push(rank);
            self.note(Coverage::LongStop);
        }
    }

    fn next_steps(&self) -> Vec<(usize, super::Step)> {
        self.ranks.iter().enumerate().filter_map(|(rank, process)| Some((rank, *process.program.front()?))).collect()
    }
}
