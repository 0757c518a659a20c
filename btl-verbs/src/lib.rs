//! The verbs transport, for InfiniBand and RoCE.
//!
//! | Module | Its job |
//! |---|---|
//! | `port_selection`, `port`, `adapter`, `address` | Which ports, how large their queues, and their addresses |
//! | `wireup`, `admission`, `connect_method`, `udcm`, `rdmacm` | Connecting queue pairs, on the service thread |
//! | `transport`, `state` | The contract, and what an endpoint holds |
//! | `posting`, `burst`, `completions`, `wire` | Frames |
//! | `rdma`, `registrations` | Long messages |
//! | `link`, `remote` | One queue pair, and one peer |
//! | `greeting`, `eviction`, `lifecycle`, `closing` | How a link comes up, is closed as idle, fails, and ends |
//! | `survey` | What `estafet doctor` says of the ports |
//! | `ibv` | The libraries |
//!
//! Each peer in use has one reliable queue pair. All on a port share one receive queue and one completion queue, so
//! buffers do not grow with the number of peers. A short frame is one inline work request.

mod adapter;
mod address;
mod admission;
mod burst;
mod closing;
mod completions;
mod connect_method;
mod eviction;
mod greeting;
mod ibv;
mod lifecycle;
mod link;
pub mod params;
mod port;
mod port_selection;
mod posting;
mod rdma;
mod rdmacm;
mod registrations;
mod remote;
mod state;
mod survey;
mod transport;
mod udcm;
mod wire;
mod wireup;

pub use address::NAME;
pub use port_selection::Unavailable;
pub use state::VerbsBtl;
pub use survey::{Verdict, survey};
