//! The faults of a run. Most strike a few turns after some send, while that message is on its way.

use std::collections::HashSet;
use std::time::Duration;

use estafet_btl::sim::InFlight;
use fastrand::Rng;

use super::steps::Step;
use super::{Coverage, Run};

/// A pending incident happens in one of this many turns.
const TURNS_PER_FAULT: u8 = 6;

/// What happens to a rank. Some name another.
#[derive(Clone, Copy, Debug)]
pub enum InjectedFault {
    Death(InFlight),
    AdapterFailure,
    Stop(Duration),
    Cut(usize),
    /// That rank's transport finds nonsense from this one.
    Damage(usize),
    /// That rank's PML does.
    Garble(usize),
    /// The launcher tells it of that rank's death.
    DeathReport(usize),
}

#[derive(Default)]
pub struct Plan {
    /// Each follows the send of a message.
    faults: Vec<(usize, InjectedFault)>,
    /// Ranks that die as they start.
    dead_at_start: Vec<usize>,
    firewalls: Vec<(usize, usize)>,
    affected_ranks: HashSet<usize>,
    affected_routes: HashSet<(usize, usize)>,
}

impl Plan {
    pub fn draw(rng: &mut Rng, faults: usize, routes: &[(usize, usize)]) -> Self {
        let mut plan = Self::default();
        for _ in 0..faults {
            // Links are made early, so early messages get more than their share.
            let among = if rng.u8(..4) == 0 { routes.len() / 20 } else { routes.len() };
            let n = rng.usize(..among);
            plan.add(rng, n, routes[n]);
        }
        plan
    }

    fn add(&mut self, rng: &mut Rng, n: usize, (from, to): (usize, usize)) {
        let kind = rng.u8(..12);
        match kind {
            0 => self.dead_at_start.push(from),
            1 => self.faults.push((n, InjectedFault::Death(InFlight::Delivered))),
            2 | 3 => self.faults.push((n, InjectedFault::Death(InFlight::AtRisk))),
            4 => self.faults.push((n, InjectedFault::AdapterFailure)),
            5 => return self.faults.push((n, InjectedFault::Stop(Duration::from_secs(rng.u64(15..60))))),
            _ if from == to => return,
            6 | 7 => self.faults.push((n, InjectedFault::Cut(to))),
            8 => self.faults.push((n, [InjectedFault::Damage(to), InjectedFault::Garble(to)][rng.usize(..2)])),
            9 | 10 => self.firewalls.push(if rng.bool() { (from, to) } else { (to, from) }),
            _ => self.firewalls.extend([(from, to), (to, from)]),
        }
        if kind <= 4 {
            self.affected_ranks.insert(from);
        } else {
            self.affected_routes.extend([(from, to), (to, from)]);
        }
    }

    pub fn affects(&self, (from, to): (usize, usize)) -> bool {
        self.affected_routes.contains(&(from, to)) || [from, to].iter().any(|rank| self.affected_ranks.contains(rank))
    }
}

impl Run {
    pub(super) fn adopt(&mut self, plan: Plan) {
        for (n, fault) in plan.faults {
            self.messages[n].faults.push(fault);
        }
        for (initiator, listener) in plan.firewalls {
            self.cluster.network.block(initiator, listener);
        }
        for rank in plan.dead_at_start {
            self.kill(rank, InFlight::Delivered);
        }
    }

    /// May let one incident strike `rank`. If that stops it, says for how long.
    pub(super) fn maybe_inject_fault(&mut self, rank: usize) -> Option<Duration> {
        let due_faults = &mut self.ranks[rank].due_faults;
        if due_faults.is_empty() || self.rng.u8(..TURNS_PER_FAULT) > 0 {
            return None;
        }
        let fault = due_faults.swap_remove(self.rng.usize(..due_faults.len()));
        let network = self.cluster.network.clone();
        let has_happened = match fault {
            InjectedFault::Stop(time) => return Some(time),
            InjectedFault::Death(in_flight) => {
                self.kill(rank, in_flight);
                true
            }
            InjectedFault::DeathReport(victim) => {
                self.report_death(rank, victim);
                true
            }
            InjectedFault::AdapterFailure => network.fail_adapter(rank),
            InjectedFault::Cut(other) => network.cut(rank, other),
            InjectedFault::Damage(other) => network.damage(rank, other),
            InjectedFault::Garble(other) => network.inject_malformed_frame(rank, other),
        };
        // There may be a link by its next turn.
        self.ranks[rank].due_faults.extend((!has_happened).then_some(fault));
        None
    }

    fn kill(&mut self, victim: usize, in_flight: InFlight) {
        self.cluster.network.kill(victim, in_flight);
        self.cluster.ranks[victim] = None;
        self.ranks[victim].program.clear();
        self.ranks[victim].death = Some(in_flight);
        // Not every launcher tells.
        if self.rng.bool() {
            for process in &mut self.ranks {
                process.due_faults.push(InjectedFault::DeathReport(victim));
            }
        }
    }

    fn report_death(&mut self, rank: usize, victim: usize) {
        let node = self.cluster.ranks[rank].as_mut().unwrap();
        let address = &self.cluster.addresses[victim];
        node.report_death(address);
        if self.rng.bool() {
            let peer = node.add_peer(address);
            if node.failure(peer).is_none() {
                self.note(Coverage::ReportedDeath);
            }
            self.ranks[rank].program.push_front(Step::AwaitLoss(victim));
        }
    }
}
