//! Reports, sorted into jobs.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::graph::Graph;
use crate::report::rank_in;
use crate::{Activity, Finding, Report, findings};

/// All that is known of some jobs. This is what `estafet stuck --json` prints.
#[derive(Debug, Serialize, Deserialize)]
pub struct Survey {
    /// That of this format.
    pub version: u32,
    /// By name.
    pub jobs: Vec<Job>,
}

/// The ranks of one job that have been asked.
#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    /// What they add up to, the likeliest cause first. It is worked out anew when surveys are merged.
    #[serde(skip_deserializing)]
    pub findings: Vec<Finding>,
    /// By rank.
    pub ranks: Vec<Report>,
}

impl Survey {
    /// The version that is written.
    pub const VERSION: u32 = 1;

    /// Of these `reports`. Of two from one endpoint, the later counts.
    pub fn new(reports: impl IntoIterator<Item = Report>) -> Self {
        let by_identity: BTreeMap<_, _> = reports.into_iter().map(|it| (it.identity.clone(), it)).collect();
        let mut reports: Vec<_> = by_identity.into_values().collect();
        name_the_silent(&mut reports);
        reports.sort_by_cached_key(|report| (report.job.clone(), report.rank(), report.pid));
        let jobs = || reports.chunk_by(|a, b| a.job == b.job);
        let graph = Graph::new(jobs());
        let job = |ranks: &[Report]| Job { findings: findings::of(ranks, &graph), ranks: ranks.into() };
        Self { version: Self::VERSION, jobs: jobs().map(job).collect() }
    }
}

/// A rank that does not answer is known by what its peers call it.
fn name_the_silent(reports: &mut [Report]) {
    let is_silent = |report: &Report| report.activity == Activity::Silent;
    let silent = reports.iter().enumerate().filter(|(_, report)| is_silent(report));
    let mut silent: HashMap<_, _> = silent.map(|(at, report)| (report.identity.clone(), at)).collect();
    for witness in 0..reports.len() {
        let connections = reports[witness].connections.iter();
        let known: Vec<_> = connections.filter_map(|it| Some((silent.remove(&it.peer)?, it.name.clone()))).collect();
        for (at, name) in known {
            let Report { job, size, program, .. } = &reports[witness];
            let (job, size, program) = (job.clone(), *size, program.clone());
            reports[at] = Report { name, job, size, program, ..std::mem::take(&mut reports[at]) };
        }
    }
}

/// How a listing speaks of an endpoint.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Who {
    Rank(usize),
    /// One of another job, or without a number.
    Named(String),
    Anybody,
}

impl Who {
    pub fn called(name: &str) -> Self {
        rank_in(name).map_or_else(|| Self::Named(name.into()), Self::Rank)
    }
}

/// The endpoints that a job's reports speak of, by identity.
pub(crate) struct Roster<'a>(HashMap<&'a str, Who>);

impl<'a> Roster<'a> {
    pub fn new(ranks: &'a [Report]) -> Self {
        let mut roster: HashMap<_, _> = ranks.iter().map(|it| (&it.identity[..], Who::called(&it.name))).collect();
        let mut holders: HashMap<_, _> = ranks.iter().filter_map(|it| Some((it.rank()?, &it.identity))).collect();
        for connection in ranks.iter().flat_map(|report| &report.connections) {
            // A rank of a connected job may have the same number as one of this.
            let is_foreign = rank_in(&connection.name).is_some_and(|rank| {
                rank >= ranks[0].size || **holders.entry(rank).or_insert(&connection.peer) != connection.peer
            });
            let who = || if is_foreign { Who::Named(connection.name.clone()) } else { Who::called(&connection.name) };
            roster.entry(&connection.peer).or_insert_with(who);
        }
        Self(roster)
    }

    /// `None` is any source.
    pub fn who(&self, identity: Option<&str>) -> Who {
        identity.map_or(Who::Anybody, |identity| self.0.get(identity).cloned().unwrap_or(Who::Named(identity.into())))
    }

    pub fn of(&self, report: &Report) -> Who {
        self.who(Some(&report.identity))
    }
}
