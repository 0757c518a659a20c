//! Who waits for whom, and why.
//!
//! | Module | Its job |
//! |---|---|
//! | `report` | A rank's report of its own state. It has no field for a payload or a token. |
//! | `socket` | The socket at which a rank hands that to its own user, and the asking end |
//! | `job` | Reports, sorted into jobs |
//! | `graph`, `findings` | Who waits for whom, and what that adds up to |
//! | `listing`, `names`, `phrases` | The same as text |
//! | `profile` | Where a rank's time has gone, when its job has ended |

mod findings;
mod graph;
mod job;
mod listing;
mod names;
mod phrases;
mod profile;
mod report;
mod socket;

#[cfg(test)]
mod tests;

pub use findings::{Finding, FindingKind};
pub use job::{Job, Survey};
pub use listing::Detail;
pub use profile::{CallKind, Calls, PeerProfile, RankProfile, Times, Volume};
pub use report::{
    Activity, Connection, Deferred, Direction, Heading, LinkState, LockState, MOST_LISTED, Message, Operation, Report,
    Stage, Totals, WindowState,
};
pub use socket::{ReportSocket, ask_all};
