//! The faults of a run. Most strike a few turns after some send, while that message is on its way.

use std::collections::HashSet;
use std::time::Duration;

use estafet_btl::sim::InFlight;
use fastrand::Rng;

use super::steps::Step;
use super::{Run, Sight};

/// An incident that looms strikes in one of this many turns.
const TURNS_TO_STRIKE: u8 = 6;

/// What happens to a rank. Some name another.
#[derive(Clone, Copy, Debug)]
pub enum Incident {
    Death(InFlight),
    AdapterFailure,
    Stop(Duration),
    Cut(usize),
    /// That rank's transport finds nonsense from this one.
    Damage(usize),
    /// That rank's PML does.
    Garble(usize),
    /// The launcher tells it of that rank's death.
    Obituary(usize),
}

#[derive(Default)]
pub struct Plan {
    /// Each follows the send of a message.
    incidents: Vec<(usize, Incident)>,
    /// Ranks that die as they start.
    unborn: Vec<usize>,
    firewalls: Vec<(usize, usize)>,
    threatened_ranks: HashSet<usize>,
    threatened_routes: HashSet<(usize, usize)>,
}

impl Plan {
    pub fn draw(rng: &mut Rng, incidents: usize, routes: &[(usize, usize)]) -> Self {
        let mut plan = Self::default();
        for _ in 0..incidents {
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
            0 => self.unborn.push(from),
            1 => self.incidents.push((n, Incident::Death(InFlight::Delivered))),
            2 | 3 => self.incidents.push((n, Incident::Death(InFlight::AtRisk))),
            4 => self.incidents.push((n, Incident::AdapterFailure)),
            5 => return self.incidents.push((n, Incident::Stop(Duration::from_secs(rng.u64(15..60))))),
            _ if from == to => return,
            6 | 7 => self.incidents.push((n, Incident::Cut(to))),
            8 => self.incidents.push((n, [Incident::Damage(to), Incident::Garble(to)][rng.usize(..2)])),
            9 | 10 => self.firewalls.push(if rng.bool() { (from, to) } else { (to, from) }),
            _ => self.firewalls.extend([(from, to), (to, from)]),
        }
        if kind <= 4 {
            self.threatened_ranks.insert(from);
        } else {
            self.threatened_routes.extend([(from, to), (to, from)]);
        }
    }

    pub fn threatens(&self, (from, to): (usize, usize)) -> bool {
        self.threatened_routes.contains(&(from, to))
            || [from, to].iter().any(|rank| self.threatened_ranks.contains(rank))
    }
}

impl Run {
    pub(super) fn adopt(&mut self, plan: Plan) {
        plan.incidents.into_iter().for_each(|(n, incident)| self.messages[n].omens.push(incident));
        plan.firewalls.into_iter().for_each(|(dialler, listener)| self.cluster.network.block(dialler, listener));
        plan.unborn.into_iter().for_each(|rank| self.kill(rank, InFlight::Delivered));
    }

    /// May let one incident strike `rank`. If that stops it, says for how long.
    pub(super) fn tempt_fate(&mut self, rank: usize) -> Option<Duration> {
        let looming = &mut self.ranks[rank].looming;
        if looming.is_empty() || self.rng.u8(..TURNS_TO_STRIKE) > 0 {
            return None;
        }
        let (incident, network) = (looming.swap_remove(self.rng.usize(..looming.len())), self.cluster.network.clone());
        let has_struck = match incident {
            Incident::Stop(time) => return Some(time),
            Incident::Death(in_flight) => {
                self.kill(rank, in_flight);
                true
            }
            Incident::Obituary(victim) => {
                self.mourn(rank, victim);
                true
            }
            Incident::AdapterFailure => network.fail_adapter(rank),
            Incident::Cut(other) => network.cut(rank, other),
            Incident::Damage(other) => network.damage(rank, other),
            Incident::Garble(other) => network.garble(rank, other),
        };
        // There may be a link by its next turn.
        self.ranks[rank].looming.extend((!has_struck).then_some(incident));
        None
    }

    fn kill(&mut self, victim: usize, in_flight: InFlight) {
        self.cluster.network.kill(victim, in_flight);
        self.cluster.ranks[victim] = None;
        self.ranks[victim].program.clear();
        self.ranks[victim].death = Some(in_flight);
        // Not every launcher tells.
        if self.rng.bool() {
            self.ranks.iter_mut().for_each(|process| process.looming.push(Incident::Obituary(victim)));
        }
    }

    fn mourn(&mut self, rank: usize, victim: usize) {
        let (pml, address) = (self.cluster.ranks[rank].as_mut().unwrap(), &self.cluster.addresses[victim]);
        pml.mourn(address);
        if self.rng.bool() {
            let peer = pml.add_peer(address);
            if pml.failure(peer).is_none() {
                self.note(Sight::Mourning);
            }
            self.ranks[rank].program.push_front(Step::AwaitLoss(victim));
        }
    }
}
