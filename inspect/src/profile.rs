//! What one rank leaves for `estafet profile`. It is read once, by the same release, and is not a format that users keep.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::report::rank_in;

/// The three sorts of call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "they are MPI's words")]
pub enum CallKind {
    Messages,
    Collectives,
    Windows,
}

/// Time inside calls, in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Times {
    /// With nothing to do until a peer arrived.
    pub waiting: f64,
    /// All the rest: copying, matching, reducing, and transfers under way.
    pub moving: f64,
}

impl Times {
    /// Both together.
    pub fn total(self) -> f64 {
        self.waiting + self.moving
    }
}

impl std::ops::AddAssign for Times {
    fn add_assign(&mut self, other: Self) {
        self.waiting += other.waiting;
        self.moving += other.moving;
    }
}

/// The calls of one name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Calls {
    /// Such as "MPI_Allreduce".
    pub name: String,
    /// Their sort.
    pub kind: CallKind,
    /// Their time.
    pub seconds: Times,
}

/// Messages that have been sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    /// How many.
    pub messages: u64,
    /// Their payload.
    pub bytes: u64,
}

impl std::ops::AddAssign for Volume {
    fn add_assign(&mut self, other: Self) {
        self.messages = self.messages.saturating_add(other.messages);
        self.bytes = self.bytes.saturating_add(other.bytes);
    }
}

/// A rank's dealings with one peer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PeerProfile {
    /// That peer's rank, if it is of the same job.
    pub rank: Option<usize>,
    /// What carries its messages, if there have been any.
    pub transport: Option<String>,
    /// What it has been sent.
    pub sent: Volume,
    /// Those messages that were longer than the eager limit, and at most four times as long.
    pub just_over_eager_limit: u64,
    /// For how long this rank has waited for it.
    pub waited_seconds: f64,
}

impl PeerProfile {
    /// The rank of the peer of this `name`.
    pub fn rank_of(name: &str) -> Option<usize> {
        rank_in(name).filter(|_| !name.contains(") of job "))
    }
}

/// One endpoint, from the start of its job to its close.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankProfile {
    /// What messages call it.
    pub name: String,
    /// The name of its job. The libfabric provider is told of none.
    pub job: Option<String>,
    /// The number of ranks in that job.
    pub size: usize,
    /// The name of its process.
    pub program: String,
    /// It shares its CPU with other ranks.
    pub is_oversubscribed: bool,
    /// From the start to the close.
    pub seconds: f64,
    /// Where the time in Estafet has gone.
    pub calls: Vec<Calls>,
    /// Those that it has sent to or waited for.
    pub peers: Vec<PeerProfile>,
    /// What it has sent, by the number of bits in each length.
    pub sizes: Vec<Volume>,
    /// As `pml_show_counters` gives them.
    pub counters: BTreeMap<String, u64>,
}

impl RankProfile {
    /// Writes it to a new file.
    pub fn save(&self, path: &std::path::Path) -> std::io::Result<()> {
        std::io::Write::write_all(&mut std::fs::File::create_new(path)?, &serde_json::to_vec(self)?)
    }
}
