//! What a byte-transfer layer (BTL) is. A transport moves frames and bytes, and never sees a tag.
//!
//! - [`Transport`] and [`Sink`] are the two halves of the contract.
//! - An [`Address`] is all that one endpoint needs in order to reach another.
//! - [`connection`] is the handshake, which decides whom to let in and which of two crossing connections survives.
//! - [`manager`] runs that handshake on the service thread.
//! - [`SelfBtl`] carries a rank's messages to itself.
//!
//! The `testing` feature adds a simulated transport and the suite that every transport must pass.

mod address;
pub mod connection;
mod contract;
pub mod descriptors;
mod failure;
mod handshake;
pub mod manager;
mod registry;
mod self_btl;

#[cfg(any(test, feature = "testing"))]
pub mod conformance;
#[cfg(any(test, feature = "testing"))]
pub mod sim;

pub use address::{Address, AddressError, Identity, Token, WIRE_VERSION};
pub use contract::{
    Exposed, Flow, Frame, Full, KINDS, Limits, MAX_HEADER, Pack, Payload, PeerId, Pinning, Rdma, RemoteKey, Sink,
    Split, Started, Transport,
};
pub use estafet_datatype::{Region, RegionMut};
pub use estafet_progress::Armed;
pub use failure::{Failure, FailureKind};
pub use registry::Registry;
pub use self_btl::{SELF_PARAMS, SelfBtl};
