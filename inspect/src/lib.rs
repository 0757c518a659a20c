//! Who waits for whom, and why.
//!
//! | Module | Its job |
//! |---|---|
//! | `report` | What a rank says of itself. It has no field for a payload or a token. |
//! | `door` | The socket at which a rank hands that to its own user, and the asking end |
//! | `job` | Reports, sorted into jobs |
//! | `graph`, `findings` | Who waits for whom, and what that adds up to |
//! | `listing`, `words` | The same for people |

mod door;
mod findings;
mod graph;
mod job;
mod listing;
mod report;
mod words;

#[cfg(test)]
mod tests;

pub use door::{Door, ask_all};
pub use findings::{Finding, FindingKind};
pub use job::{Job, Survey};
pub use listing::Detail;
pub use report::{
    Activity, Connection, Deferred, Direction, Heading, LinkState, MOST_LISTED, Message, Operation, Report, Stage,
    Totals,
};
