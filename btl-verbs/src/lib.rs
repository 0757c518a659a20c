//! The verbs transport, for InfiniBand and RoCE.
//!
//! | Module | Its job |
//! |---|---|
//! | `port_selection`, `adapter`, `address` | Which port, how large its queues, and its addresses |
//! | `wireup`, `connect_method`, `udcm`, `rdmacm` | Connecting queue pairs, on the service thread |
//! | `transport`, `state` | The contract, and what an endpoint holds |
//! | `posting`, `completions`, `wire` | Frames and RDMA |
//! | `link`, `lifecycle` | One peer's queue pair, and how it ends |
//! | `ibv` | The libraries |
//!
//! Each peer has one reliable queue pair. All share one receive queue and one completion queue, so
//! buffers do not grow with the number of peers. A short frame is one inline work request.

mod adapter;
mod address;
mod completions;
mod connect_method;
mod ibv;
mod lifecycle;
mod link;
pub mod params;
mod port_selection;
mod posting;
mod rdmacm;
mod state;
mod transport;
mod udcm;
mod wire;
mod wireup;

pub use address::NAME;
pub use port_selection::Unavailable;
pub use state::VerbsBtl;
