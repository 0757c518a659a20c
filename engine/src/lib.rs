//! One endpoint, assembled: the PML over the transports, under the wait-sync, with a service thread.
//!
//! This is what the front ends in this workspace build on. It is no part of the stable API.
//!
//! | Module | Its job |
//! |---|---|
//! | `engine`, `state` | Opening, waiting and closing; what lies under the lock |
//! | `messages`, `peers`, `event_loop` | What front ends call |
//! | `membership`, `compact` | An engine as a rank of a job; its address for hosts with no launcher of ours |
//! | `inspector` | Answering `estafet stuck` |
//! | `registry` | The only module that knows particular transports |
//! | `params`, `open_mpi`, `api` | Parameters, and those of Open MPI's that are followed; the types that the Rust API shows to users |

pub mod api;
mod compact;
mod engine;
mod event_loop;
mod inspector;
mod membership;
mod messages;
pub mod open_mpi;
mod params;
mod peers;
mod registry;
mod state;

pub use compact::CompactAddress;
pub use engine::{Engine, Options};
pub use estafet_btl::{Address, Identity, Pack, PeerId, Region, RegionMut, WIRE_VERSION};
pub use estafet_datatype::{Layout, LayoutBuilder, LayoutError, Strided, StridedMut};
pub use estafet_endpoint::{JobId, Member, Peer};
pub use estafet_inspect::Heading;
pub use estafet_pml::{
    Claim, Completion, Context, Counters, Envelope, Group, MatchInfo, Mode, Outcome, Pattern, Rank, ReceiveBuffer,
    RequestId, Scope, SendBuffer, Status, Tag, TagDecoder, Unpack,
};
pub use estafet_progress::{AbortOnUnwind, Host, NoHost, WaitError, notice};
pub use estafet_sys::lock;
pub use membership::Membership;
pub use messages::{Probe, Queue};
pub use params::{all_params, load_settings, load_settings_with};
pub use registry::{Addition, BTL, Component};
pub use state::{Requests, Runnable};
