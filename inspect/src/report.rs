//! A rank's report of its own state. Users keep it as JSON, so a field may be added, with a default, but never changed.

use serde::{Deserialize, Serialize};

/// A report lists at most this many of each kind of operation or message, and counts them all.
pub const MOST_LISTED: usize = 256;
/// What has not moved for this many seconds stands still.
const STILL_AFTER: f64 = 1.0;

/// One endpoint at one moment. Times are good to half a second.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Its public name, by which other reports speak of it.
    pub identity: String,
    /// What messages call it, such as "rank 3 (pid 4711 on node7)".
    pub name: String,
    /// The same in all ranks of a job.
    pub job: String,
    /// The number of ranks in that job.
    pub size: usize,
    /// The name of its process.
    pub program: String,
    /// Its process, as whoever asked sees it.
    pub pid: u32,
    /// What its threads do.
    pub activity: Activity,
    /// Since a message last moved.
    pub still_seconds: f64,
    /// Since a thread last called the library.
    pub outside_seconds: f64,
    /// Those that are pending.
    pub operations: Vec<Operation>,
    /// The messages that have come before their receives, oldest first.
    pub unexpected: Vec<Message>,
    /// How many of those two there are.
    pub totals: Totals,
    /// The peers that have had a link, or that an operation names.
    pub connections: Vec<Connection>,
    /// What it has put off.
    pub deferred: Deferred,
    /// The memory that it keeps pinned.
    pub pinned_bytes: u64,
    /// Those of its windows that have an epoch open.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub windows: Vec<WindowState>,
}

/// One rank's epochs on one window.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WindowState {
    /// The number of its communicator's context.
    pub communicator: u64,
    /// What the program has called that communicator.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub communicator_name: Option<String>,
    /// The calls that have opened them, such as "MPI_Win_fence".
    pub epochs: Vec<String>,
    /// The locks that this rank holds or waits for.
    pub locks: Vec<LockState>,
}

/// One rank's claim to a target's lock.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LockState {
    /// The target's rank in the window.
    pub target: u32,
    /// Otherwise it is shared.
    pub is_exclusive: bool,
    /// Otherwise this rank waits for it.
    pub is_held: bool,
}

/// What a rank's threads do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    /// One is in a wait, or keeps calling.
    Inside,
    /// None has called for a second.
    Outside,
    /// The rank has not answered, and its report has only a pid and an identity.
    #[default]
    Silent,
}

/// Which way an operation moves its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "they are MPI's words")]
pub enum Direction {
    Send,
    Receive,
    Probe,
}

/// How far an operation has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// No message has matched it.
    Posted,
    /// A send waits for its link to come up.
    Connecting,
    /// … for room on that link.
    Queued,
    /// … for a receive to match its envelope.
    Offered,
    /// The same, and it would have been eager if there had been credit.
    Starved,
    /// … for the answer to its cancellation.
    Cancelling,
    /// It is matched, and its bytes are on their way.
    Moving,
}

/// An envelope, less its source, in the terms of the program.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Heading {
    /// The number of its context.
    pub communicator: u64,
    /// What the program has called it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub communicator_name: Option<String>,
    /// None for any.
    pub tag: Option<i64>,
    /// What a library has sent it for, such as "MPI_Barrier", if it is not the program's own.
    pub purpose: Option<String>,
}

/// A send, a receive or a probe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    /// Which of those.
    pub direction: Direction,
    /// The identity of its peer, or none for any source.
    pub peer: Option<String>,
    /// What it sends, or accepts.
    #[serde(flatten)]
    pub heading: Heading,
    /// The length of its message, or the room that it has for one.
    pub bytes: u64,
    /// How far it has come.
    pub stage: Stage,
    /// Since it began.
    pub age_seconds: f64,
}

/// A message that waits for its receive.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    /// The identity of its sender.
    pub peer: String,
    /// What it was sent with.
    #[serde(flatten)]
    pub heading: Heading,
    /// Its length.
    pub bytes: u64,
}

/// The lengths of a rank's queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    /// Pending operations.
    pub operations: u64,
    /// Unexpected messages.
    pub unexpected: u64,
}

/// What has become of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkState {
    /// Neither end has tried to connect yet.
    Idle,
    /// A connection is being made.
    Connecting,
    /// It carries messages.
    Up,
    /// One end has left in good order.
    Closed,
    /// The peer has died, or is out of reach.
    Lost,
}

/// One peer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Connection {
    /// Its identity.
    pub peer: String,
    /// What messages call it.
    pub name: String,
    /// What has become of its link.
    pub state: LinkState,
    /// The transport that serves it, or has last been tried.
    pub transport: Option<String>,
    /// Why it is lost or closed, with the remedy.
    pub failure: Option<String>,
}

/// Work that waits for room on a link, for an adapter, or for the program to call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Deferred {
    /// Acknowledgements and credit.
    pub headers: u64,
    /// Sends whose envelope has not left.
    pub sends: u64,
    /// Ranges of matched messages.
    pub transfers: u64,
    /// RDMA operations that have started.
    pub rdma: u64,
    /// Requests that have ended, and whose callbacks have not run.
    pub completions: u64,
}

/// The rank that an endpoint's name starts with.
pub(crate) fn rank_in(name: &str) -> Option<usize> {
    name.strip_prefix("rank ")?.split_once(" (")?.0.parse().ok()
}

impl Report {
    /// Its number in its job, if its launcher has told.
    pub fn rank(&self) -> Option<usize> {
        rank_in(&self.name)
    }

    /// Adds the name that `name_of` has for each communicator's number.
    pub fn name_communicators(&mut self, name_of: impl Fn(u64) -> Option<String>) {
        let operations = self.operations.iter_mut().map(|operation| &mut operation.heading);
        for heading in operations.chain(self.unexpected.iter_mut().map(|message| &mut message.heading)) {
            heading.communicator_name = name_of(heading.communicator);
        }
        for window in &mut self.windows {
            window.communicator_name = name_of(window.communicator);
        }
    }

    /// Whether no message has moved for a second.
    pub(crate) fn is_still(&self) -> bool {
        self.still_seconds >= STILL_AFTER
    }

    /// Whether it is in the library, and gets nowhere.
    pub(crate) fn is_blocked(&self) -> bool {
        self.activity == Activity::Inside && self.is_still()
    }
}

impl Activity {
    /// That of a rank whose last call was that long ago.
    pub fn after(outside_seconds: f64) -> Self {
        if outside_seconds < STILL_AFTER { Self::Inside } else { Self::Outside }
    }
}
