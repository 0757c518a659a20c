//! The point-to-point messaging layer (PML): MPI's matching, and the two-sided protocols.
//!
//! [`Pml`] is a [`Protocol`](estafet_endpoint::Protocol) over an [`Endpoint`](estafet_endpoint::Endpoint). It makes no
//! system call, reads no clock, and never blocks.
//!
//! | Module | Its job |
//! |---|---|
//! | `pml`, `fast_receive` | What callers ask for: send, receive, probe, cancel, close |
//! | `handlers` | What the endpoint calls, each passed to its protocol |
//! | `eager`, `rendezvous`, `pull` | Both halves of each protocol |
//! | `matching`, `requests`, `credit` | The state that they share |
//! | `queues`, `transfer`, `pipeline`, `completions` | The parts of that state |
//! | `groups` | Whose death fails a receive from any source |
//! | `counters`, `inspection`, `traffic` | What an endpoint tells of itself |
//! | `wire` | Every header |
//!
//! A small contiguous message costs no allocation, system call, fence or request object: see
//! [`Pml::inject`] and [`Pml::receive_now`].

mod buffer;
mod completions;
mod counters;
mod credit;
mod eager;
mod envelope;
mod fast_receive;
mod groups;
mod handlers;
mod inspection;
mod matching;
pub mod params;
mod pipeline;
mod pml;
mod pull;
pub mod queues;
mod rendezvous;
mod requests;
mod state;
mod status;
mod traffic;
mod transfer;
mod wire;

pub use buffer::{Cursor, ReceiveBuffer, SendBuffer, Unpack};
pub use completions::Completion;
pub use counters::Counters;
pub use envelope::{Context, Envelope, MatchInfo, Pattern, Rank, Tag};
pub use fast_receive::Posting;
pub use groups::{Group, Scope};
pub use inspection::{ProgressTimer, TagDecoder};
pub use matching::Claim;
pub use pml::Pml;
pub use status::{Outcome, RequestId, Status};
pub use traffic::Traffic;
pub use transfer::Mode;
