//! The layer between the transports and the protocols, as `ucp_ep` and active messages are in UCX.
//!
//! An [`Endpoint`] knows the peers, queues what a link has no room for, tracks RDMA, and hands each frame to the
//! [`Protocol`] that owns its kind. It knows nothing of tags, makes no system call, reads no clock and never blocks.
//!
//! | Module | Its job |
//! |---|---|
//! | `endpoint` | What protocols call: connect, send, queue, put and get |
//! | `protocol`, `dispatch` | What they are called with, and the poll that calls them |
//! | `peers`, `backlog` | Each peer's state, and the work that waits for its link |
//! | `routes` | Which of several transports serves a peer |
//! | `header`, `wire` | Frame headers, and the endpoint's own frames |

mod backlog;
mod dispatch;
mod endpoint;
mod header;
mod peers;
mod protocol;
pub mod routes;
mod wire;

pub use backlog::{Backlogged, Op};
pub use endpoint::Endpoint;
pub use header::{Header, HeaderReader};
pub use peers::{JobId, Member, Peer, PeerState, Peers, SendControl};
pub use protocol::{Protocol, Violation};
pub use wire::PROTOCOL_KINDS;
