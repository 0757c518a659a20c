//! Reports, sorted into jobs.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::graph::Graph;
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
        name_silent_ranks(&mut reports);
        reports.sort_by_cached_key(|report| (report.job.clone(), report.rank(), report.pid));
        let jobs = || reports.chunk_by(|a, b| a.job == b.job);
        let graph = Graph::new(jobs());
        let job = |ranks: &[Report]| Job { findings: findings::of(ranks, &graph), ranks: ranks.into() };
        Self { version: Self::VERSION, jobs: jobs().map(job).collect() }
    }
}

/// A rank that does not answer is known by what its peers call it.
fn name_silent_ranks(reports: &mut [Report]) {
    let is_silent = |report: &Report| report.activity == Activity::Silent;
    let silent = reports.iter().enumerate().filter(|(_, report)| is_silent(report));
    let mut silent: HashMap<_, _> = silent.map(|(at, report)| (report.identity.clone(), at)).collect();
    for reporter in 0..reports.len() {
        let connections = reports[reporter].connections.iter();
        let known: Vec<_> = connections.filter_map(|it| Some((silent.remove(&it.peer)?, it.name.clone()))).collect();
        for (at, name) in known {
            let Report { job, size, program, .. } = &reports[reporter];
            let job = job.clone();
            let size = *size;
            let program = program.clone();
            reports[at] = Report { name, job, size, program, ..std::mem::take(&mut reports[at]) };
        }
    }
}
