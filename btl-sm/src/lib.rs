//! The shared-memory transport.
//!
//! Each endpoint has one segment, which holds its mailbox and the rings that it reads. A sender opens that segment,
//! takes a ring in it and announces the ring, with no help from the receiver. Frames travel through the rings, and
//! RDMA is cross-memory attach (CMA). A peer costs no descriptor, and a frame to one that is awake no system call.
//!
//! | Module | Its job |
//! |---|---|
//! | `segment`, `mailbox`, `ring` | What lies in shared memory |
//! | `links`, `wireup` | Connecting and disconnecting; the handshake for peers whose `/proc` is closed to us |
//! | `outbound`, `inbound` | Sending; receiving, and which rings are polled |
//! | `cma`, `copy_method`, `selector` | How long messages are copied |
//! | `wakeup` | Waking a peer, and telling whether it lives |

mod cma;
mod copy_method;
mod inbound;
mod links;
mod mailbox;
mod outbound;
pub mod params;
pub mod ring;
mod segment;
mod selector;
mod transport;
mod wakeup;
mod wireup;

pub use links::{Location, NAME};
pub use segment::private_ring;
pub use transport::SmBtl;
