//! One endpoint, assembled: the PML over the transports, under the wait-sync, with a service thread.
//!
//! This is what the front ends in this workspace build on. It is no part of the stable API.
//!
//! | Module | Its job |
//! |---|---|
//! | `engine`, `state` | Opening, waiting and closing; what lies under the lock |
//! | `messages`, `peers`, `event_loop` | What front ends call |
//! | `membership`, `compact` | An engine as a rank of a job; its address for hosts with no launcher of ours |
//! | `collectives`, `collective_args`, `window` | Collectives and windows, with their waiting |
//! | `group`, `ranks`, `waits`, `local` | What those two share |
//! | `inspector`, `reports` | Answering `estafet stuck` |
//! | `profiler` | Timing calls for `estafet profile` |
//! | `registry` | The only module that knows particular transports |
//! | `params`, `open_mpi`, `api` | Parameters, and those of Open MPI's that are followed; the types that the Rust API shows to users |

pub mod api;
mod collective_args;
mod collectives;
mod compact;
mod engine;
mod event_loop;
mod group;
mod inspector;
mod local;
mod membership;
mod messages;
pub mod open_mpi;
mod params;
mod peers;
mod profiler;
mod ranks;
mod registry;
mod reports;
mod state;
mod waits;
mod window;

pub use collective_args::{Collective, OwnedCollective};
pub use collectives::{Blocking, Nonblocking};
pub use compact::CompactAddress;
pub use engine::{Engine, Options};
pub use estafet_btl::{Address, Identity, Pack, PeerId, Region, RegionMut, WIRE_VERSION};
pub use estafet_coll::{Custom, Reduction};
pub use estafet_datatype::{Buffer, BufferMut, Element, Layout, LayoutBuilder, LayoutError, Op, Strided, StridedMut};
pub use estafet_endpoint::{JobId, Member, Peer};
pub use estafet_inspect::Heading;
pub use estafet_osc::{CustomUpdate, LockKind, Operation, Shape, Update};
pub use estafet_pml::{
    Claim, Completion, Context, Counters, Envelope, Group as Members, MatchInfo, Mode, Outcome, Pattern, Rank,
    ReceiveBuffer, RequestId, Scope, SendBuffer, Status, Tag, TagDecoder, Unpack,
};
pub use estafet_progress::{AbortOnUnwind, Host, NoHost, WaitError, notice};
pub use estafet_sys::lock;
pub use group::Group;
pub use membership::Membership;
pub use messages::{Probe, Queue};
pub use params::{PROFILE_DIRECTORY, all_params, load_settings, load_settings_with};
pub use ranks::Ranks;
pub use registry::{Addition, BTL, Component};
pub use state::{Requests, Runnable};
pub use window::{Destination, Flavor, Window};
