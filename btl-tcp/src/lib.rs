//! The TCP transport.
//!
//! | Module | Its job |
//! |---|---|
//! | `interfaces`, `paths`, `listener` | Where we listen, and where to connect |
//! | `wireup`, `connector`, `handshake`, `keepalive` | Making and watching links, on the service thread |
//! | `link`, `inbound`, `outbound`, `wire` | Frames, and PUTs that are striped over a link's rails |
//! | `burst` | Sends that share a system call |
//! | `transport`, `polling`, `closing` | The contract, which sockets are read, and closing |
//!
//! A message costs one system call to send and one to receive. RDMA PUT is done in software, so that
//! a long message is neither staged by its sender nor buffered by its receiver.

mod buffers;
mod burst;
mod closing;
pub mod compact;
mod connector;
mod handshake;
mod inbound;
mod interfaces;
mod keepalive;
mod link;
mod listener;
mod outbound;
pub mod params;
mod paths;
mod polling;
mod socket;
#[cfg(feature = "testing")]
pub mod testing;
mod transport;
mod wire;
mod wireup;

pub use interfaces::Interfaces;
pub use paths::NAME;
pub use transport::TcpBtl;
