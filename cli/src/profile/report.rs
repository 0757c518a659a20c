//! A profile, and its file. Every later release must read each `FORMAT` that has been written.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use estafet_inspect::{CallKind, Calls, PeerProfile, RankProfile, Times, Volume};
use serde::{Deserialize, Serialize};

use super::advice;
use crate::output::read_text;

const FORMAT: u32 = 1;
/// The traffic map has at most this many rows and columns. In a larger job each stands for a run of ranks.
pub const MOST_CELLS: usize = 128;
const MOST_RANKS: usize = 1 << 22;
/// A length has at most 64 bits.
const MOST_SIZES: usize = 65;
const MOST_LATE_RANKS: usize = 5;
/// A rank stands out if it has held up another for this share of the run.
const LATE_SHARE: f64 = 0.02;

#[derive(Serialize, Deserialize)]
pub struct Profile {
    format: u32,
    pub estafet: String,
    pub command: String,
    /// The one with the most ranks first.
    pub jobs: Vec<Job>,
}

/// Unless a field says otherwise, times and counts are sums over its ranks.
#[derive(Default, Serialize, Deserialize)]
pub struct Job {
    pub program: String,
    pub size: usize,
    /// Its MPI has loaded the libfabric provider, which sees only a part of what the MPI does.
    pub is_provider: bool,
    pub is_oversubscribed: bool,
    /// Those that have left a file, in order.
    pub ranks: Vec<Rank>,
    /// The longest first.
    pub calls: Vec<Calls>,
    /// By the number of bits in a message's length.
    pub sizes: Vec<Volume>,
    pub transports: BTreeMap<String, Transport>,
    pub counters: BTreeMap<String, u64>,
    pub map: Map,
    /// Those that others wait for, the worst first.
    pub late_ranks: Vec<usize>,
    pub advice: Vec<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Rank {
    pub rank: usize,
    pub name: String,
    /// From `MPI_Init` to `MPI_Finalize`.
    pub seconds: f64,
    pub in_mpi: Times,
    /// For how long the others have waited for it: together, and the one that has waited longest.
    pub awaited_seconds: f64,
    pub longest_wait_seconds: f64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Transport {
    pub sent: Volume,
    pub just_over_eager_limit: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Map {
    pub ranks_per_cell: usize,
    /// The sender's row, the receiver's column, and the bytes. Empty cells are left out.
    pub cells: Vec<(usize, usize, u64)>,
}

impl Rank {
    /// The part of its lateness that is its own. A rank that waits as long itself only passes another's on.
    fn delay_caused(&self) -> f64 {
        self.longest_wait_seconds - self.in_mpi.waiting
    }
}

impl Job {
    /// The time of the rank that has run longest.
    pub fn seconds(&self) -> f64 {
        self.ranks.iter().map(|rank| rank.seconds).fold(0.0, f64::max)
    }

    /// `seconds` as a share of the time of all ranks.
    pub fn share(&self, seconds: f64) -> f64 {
        seconds / self.ranks.iter().map(|rank| rank.seconds).sum::<f64>().max(f64::MIN_POSITIVE)
    }

    /// In the calls of that `kind`, or in all.
    pub fn times(&self, kind: Option<CallKind>) -> Times {
        let mut sum = Times::default();
        self.calls
            .iter()
            .filter(|calls| kind.is_none_or(|kind| kind == calls.kind))
            .for_each(|calls| sum += calls.seconds);
        sum
    }

    pub fn sent(&self) -> Volume {
        let mut sum = Volume::default();
        self.sizes.iter().for_each(|&volume| sum += volume);
        sum
    }

    pub fn counter(&self, name: &str) -> u64 {
        self.counters.get(name).copied().unwrap_or(0)
    }

    /// The ranks that others wait for, the worst first.
    pub fn late(&self) -> impl Iterator<Item = &Rank> {
        self.late_ranks.iter().filter_map(|&late| self.ranks.iter().find(|rank| rank.rank == late))
    }
}

/// A job whose files are being read. It keeps no more of each than a few numbers.
#[derive(Default)]
struct Gathering {
    job: Job,
    ranks: BTreeMap<usize, Rank>,
    cells: BTreeMap<(usize, usize), u64>,
}

impl Gathering {
    fn add(&mut self, profile: RankProfile) {
        let job = &mut self.job;
        let own = PeerProfile::rank_of(&profile.name).unwrap_or(0);
        if self.ranks.is_empty() || own == 0 {
            job.program = profile.program;
        }
        job.size = profile.size;
        job.is_provider = profile.job.is_none();
        job.is_oversubscribed |= profile.is_oversubscribed;
        job.map.ranks_per_cell = profile.size.div_ceil(MOST_CELLS).max(1);
        let rank = self.ranks.entry(own).or_default();
        rank.name = profile.name;
        rank.seconds = rank.seconds.max(profile.seconds);
        for calls in profile.calls {
            rank.in_mpi += calls.seconds;
            match job.calls.iter_mut().find(|known| known.name == calls.name) {
                Some(known) => known.seconds += calls.seconds,
                None => job.calls.push(calls),
            }
        }
        job.sizes.resize(job.sizes.len().max(profile.sizes.len()), Volume::default());
        job.sizes.iter_mut().zip(profile.sizes).for_each(|(sum, volume)| *sum += volume);
        for (name, count) in profile.counters {
            let sum = job.counters.entry(name).or_default();
            *sum = sum.saturating_add(count);
        }
        profile.peers.into_iter().for_each(|peer| self.add_peer(own, peer));
    }

    fn add_peer(&mut self, own: usize, peer: PeerProfile) {
        if let Some(name) = peer.transport.filter(|_| peer.sent.messages > 0) {
            let transport = self.job.transports.entry(name).or_default();
            transport.sent += peer.sent;
            transport.just_over_eager_limit =
                transport.just_over_eager_limit.saturating_add(peer.just_over_eager_limit);
        }
        let Some(other) = peer.rank.filter(|&rank| rank.max(own) < self.job.size) else { return };
        if peer.sent.bytes > 0 {
            let step = self.job.map.ranks_per_cell;
            let cell = self.cells.entry((own / step, other / step)).or_default();
            *cell = cell.saturating_add(peer.sent.bytes);
        }
        if other != own {
            let awaited = self.ranks.entry(other).or_default();
            awaited.awaited_seconds += peer.waited_seconds;
            awaited.longest_wait_seconds = awaited.longest_wait_seconds.max(peer.waited_seconds);
        }
    }

    fn finish(Self { mut job, ranks, cells }: Self) -> Job {
        job.ranks =
            ranks.into_iter().filter(|(_, it)| !it.name.is_empty()).map(|(rank, it)| Rank { rank, ..it }).collect();
        job.map.cells = cells.into_iter().map(|((from, to), bytes)| (from, to, bytes)).collect();
        job.calls.sort_by(|one, other| other.seconds.total().total_cmp(&one.seconds.total()));
        let least = LATE_SHARE * job.seconds();
        let mut late = Vec::from_iter(job.ranks.iter().filter(|rank| rank.delay_caused() > least));
        late.sort_by(|one, other| other.delay_caused().total_cmp(&one.delay_caused()));
        job.late_ranks = late.iter().take(MOST_LATE_RANKS).map(|rank| rank.rank).collect();
        job.advice = advice::for_job(&job);
        job
    }
}

impl Profile {
    /// Of the jobs whose ranks have left `profiles`.
    pub fn of(profiles: impl Iterator<Item = Result<RankProfile>>, command: String) -> Result<Self> {
        let mut jobs: BTreeMap<_, Gathering> = BTreeMap::new();
        for profile in profiles {
            let profile = profile?;
            ensure!(profile.size <= MOST_RANKS, "a profile holds at most {MOST_RANKS} ranks");
            jobs.entry((profile.job.clone(), profile.size)).or_default().add(profile);
        }
        let mut jobs = Vec::from_iter(jobs.into_values().map(Gathering::finish));
        jobs.sort_by_key(|job| std::cmp::Reverse(job.size));
        Ok(Self { format: FORMAT, estafet: crate::VERSION.into(), command, jobs })
    }

    /// The same for the files in `directory`.
    pub fn gather(directory: &Path, command: String) -> Result<Self> {
        let files = std::fs::read_dir(directory).with_context(|| format!("cannot read {}", directory.display()))?;
        let read = |path: &Path| {
            let profile = serde_json::from_str(&read_text(path)?);
            // A rank may have been ended while it wrote.
            anyhow::Ok(profile.inspect_err(|why| eprintln!("estafet: {} is left out: {why}", path.display())).ok())
        };
        Self::of(
            files.filter_map(|file| file.map_err(Into::into).and_then(|file| read(&file.path())).transpose()),
            command,
        )
    }

    pub fn load(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Any {
            format: u32,
        }
        let text = read_text(path)?;
        let name = path.display();
        let foreign = || format!("{name} is not what `estafet profile` saves");
        let Any { format } = serde_json::from_str(&text).with_context(foreign)?;
        ensure!(format <= FORMAT, "{name} has format {format}, and this release reads up to {FORMAT}; use a later one");
        let profile: Self = serde_json::from_str(&text).with_context(foreign)?;
        let is_sound = |job: &Job| {
            job.size <= MOST_RANKS
                && job.map.ranks_per_cell == job.size.div_ceil(MOST_CELLS).max(1)
                && job.map.cells.iter().all(|&(from, to, _)| from.max(to) < MOST_CELLS)
                && job.sizes.len() <= MOST_SIZES
                && job.late_ranks.len() <= MOST_LATE_RANKS
        };
        ensure!(profile.jobs.iter().all(is_sound), foreign());
        Ok(profile)
    }

    pub fn to_json(&self) -> Result<String> {
        Ok(serde_json::to_string(self)? + "\n")
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// A ring in which each rank sends to the next and waits a second for the one before, except that `late` computes.
    pub fn ring(size: usize, late: usize) -> Profile {
        let rank = |rank: usize| {
            let waiting = if rank == late { 0.0 } else { 1.0 };
            let sent = Volume { messages: 10, bytes: 10_000 };
            let next =
                PeerProfile { rank: Some((rank + 1) % size), transport: Some("sm".into()), sent, ..Default::default() };
            let previous =
                PeerProfile { rank: Some((rank + size - 1) % size), waited_seconds: waiting, ..Default::default() };
            Ok(RankProfile {
                name: format!("rank {rank} (pid 1 on <b>)"),
                job: Some("ring".into()),
                size,
                program: "<script>".into(),
                seconds: 4.0,
                calls: vec![Calls {
                    name: "sends".into(),
                    kind: CallKind::Messages,
                    seconds: Times { waiting, moving: 0.5 },
                }],
                peers: vec![next, previous],
                sizes: [vec![Volume::default(); 10], vec![sent]].concat(),
                ..Default::default()
            })
        };
        Profile::of((0..size).map(rank), "mpirun a&b".into()).unwrap()
    }

    #[test]
    fn only_the_rank_that_starts_a_chain_of_waits_is_called_late() {
        let profile = ring(10_000, 4321);
        let job = &profile.jobs[0];
        assert_eq!(job.late_ranks, [4321]);
        assert_eq!(job.map.cells.iter().map(|cell| cell.2).sum::<u64>(), job.sent().bytes);
        assert!(job.map.cells.len() <= 2 * MOST_CELLS && (job.share(job.times(None).moving) - 0.125).abs() < 1e-9);
    }
}
