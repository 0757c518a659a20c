//! Collective operations: shared memory within a host, and messages between hosts.
//!
//! Each algorithm is an `async fn` over a [`Runtime`], so one source serves blocking calls, non-blocking ones and the
//! simulator. This crate reads no clock and never waits by itself.
//!
//! All buffers are contiguous, and every choice of algorithm depends only on the ranks, their hosts and the lengths. So
//! does the order of a reduction: by rank within a host, and by a fixed tree between hosts.
//!
//! | Module | Its job |
//! |---|---|
//! | `team` | What callers ask for, and the choice of algorithms |
//! | `topology` | Which ranks share a host, found at the first collective |
//! | `steps`, `within_host` | Publishing through shared memory, and the algorithms on that |
//! | `trees`, `reductions`, `exchanges` | The algorithms on messages |
//! | `call`, `runtime` | One collective's messages and its fault; what lies below |
//! | `reduction` | How elements are combined |
#![expect(
    clippy::manual_async_fn,
    reason = "`inline` on an `async fn` does not reach its body, which costs a short collective a third of its time"
)]

mod call;
mod exchanges;
mod reduction;
mod reductions;
mod runtime;
mod steps;
mod team;
mod topology;
mod trees;
mod within_host;

pub use reduction::{Custom, Reduction};
pub use runtime::{Fault, Host, Kind, Runtime};
pub use steps::StepWait;
pub use team::Team;
