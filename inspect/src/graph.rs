//! Who waits for whom.
//!
//! A rank is *blocked* if it is in the library and nothing has moved for a second. It is taken to wait for the peers
//! of all its pending operations, since no report says which of them the program needs first. It is *stuck* if no
//! chain of such waits leads to anything that could still move.

use std::collections::{HashMap, HashSet};

use crate::{Operation, Report, Stage};

/// The operations of a rank that name a peer which it has not lost, each with that peer.
pub fn awaited(report: &Report) -> impl Iterator<Item = (&Operation, &str)> {
    let gone: HashSet<_> = report.connections.iter().filter(|it| it.failure.is_some()).map(|it| &it.peer[..]).collect();
    let named = report.operations.iter().filter_map(|operation| Some((operation, operation.peer.as_deref()?)));
    named.filter(move |(_, peer)| !gone.contains(peer))
}

impl Operation {
    /// Whether it waits for a link, and not for the program at the other end.
    pub(crate) fn is_in_transit(&self) -> bool {
        matches!(self.stage, Stage::Connecting | Stage::Queued | Stage::Cancelling | Stage::Moving)
    }
}

/// The waits of all jobs, since those that are connected wait for each other.
pub struct Graph<'a> {
    reports: HashMap<&'a str, &'a Report>,
    stuck: HashSet<&'a str>,
}

impl<'a> Graph<'a> {
    pub fn new(jobs: impl Iterator<Item = &'a [Report]>) -> Self {
        let mut reports = HashMap::new();
        let mut stuck = HashSet::new();
        let mut waiters = HashMap::<_, Vec<_>>::new();
        for ranks in jobs {
            let has_running_rank = ranks.iter().any(|report| !report.is_blocked() || report.size > ranks.len());
            for report in ranks {
                let is_cut = report.totals.operations > report.operations.len() as u64;
                let takes_any = is_cut || report.operations.iter().any(|operation| operation.peer.is_none());
                let can_progress =
                    (has_running_rank && takes_any) || report.operations.iter().any(Operation::is_in_transit);
                reports.insert(&report.identity[..], report);
                stuck.extend((report.is_blocked() && !can_progress).then_some(&report.identity[..]));
                for (_, peer) in awaited(report) {
                    waiters.entry(peer).or_default().push(&report.identity[..]);
                }
            }
        }
        let mut unstuck: Vec<_> = waiters.keys().copied().filter(|peer| !stuck.contains(peer)).collect();
        while let Some(peer) = unstuck.pop() {
            unstuck.extend(waiters.get(peer).into_iter().flatten().filter(|waiter| stuck.remove(*waiter)));
        }
        Self { reports, stuck }
    }

    pub fn report(&self, identity: &str) -> Option<&'a Report> {
        self.reports.get(identity).copied()
    }

    pub fn is_stuck(&self, identity: &str) -> bool {
        self.stuck.contains(identity)
    }

    /// Cycles of stuck ranks that can be reached from `ranks`, as each member with the operation that leads on.
    pub fn cycles(&self, ranks: &'a [Report]) -> Vec<Vec<(&'a Report, &'a Operation)>> {
        let mut seen = HashSet::new();
        let mut cycles = Vec::new();
        for start in ranks.iter().filter(|report| self.is_stuck(&report.identity)) {
            let mut path = Vec::new();
            let mut at = start;
            while seen.insert(&at.identity) {
                let onward = awaited(at).filter_map(|(operation, peer)| Some((operation, self.report(peer)?)));
                // A send that waits is the surer sign: programs often post receives long before they need them.
                let best = onward.min_by_key(|(operation, next)| (next.operations.is_empty(), operation.direction));
                let Some((operation, next)) = best else { break };
                path.push((std::mem::replace(&mut at, next), operation));
            }
            let entry = path.iter().position(|(report, _)| report.identity == at.identity);
            cycles.extend(entry.map(|entry| path.split_off(entry)));
        }
        cycles
    }
}
