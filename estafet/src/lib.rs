//! Estafet moves messages between the processes of a job, by MPI's rules of matching.
//!
//! Start a program with `estafet run -n N PROGRAM`, `mpirun`, `mpiexec` or `srun`. Started by itself, it is a
//! job of one rank.
//!
//! ```
//! # fn main() -> estafet::Result<()> {
//! let world = estafet::init()?;
//! let (rank, size) = (world.rank(), world.size());
//!
//! // A request owns its buffer, and gives it back when it has ended.
//! let send = world.isend((rank + 1) % size, 7, vec![rank as f64; 1000])?;
//! let mut from_left = [0.0; 1000];
//! let status = world.recv(estafet::ANY_SOURCE, 7, &mut from_left)?;
//! send.wait()?;
//!
//! assert_eq!(from_left[0], status.source as f64);
//! world.close()
//! # }
//! ```
//!
//! [`Communicator`] has the operations, and any number of threads may use them at once. Messages
//! from one sender that a receive could match arrive in the order in which they were sent. It has the collectives
//! too, and makes a [`Window`] for one-sided calls.
//!
//! No safe program can free a buffer that is in flight: a blocking call returns only when its
//! buffer is no longer in use, even with an error, and a [`Request`] owns its buffer.
//!
//! A panic in a callback aborts the process, since peers may be writing to buffers on the stack.

mod blocking;
mod channel;
mod collectives;
mod communicator;
mod connection;
mod dropped;
mod endpoint;
mod group;
mod layout;
mod nonblocking;
mod port;
mod probe;
mod reduction;
mod request;
mod team;
pub mod transport;
mod window;
mod world;

pub use bytemuck::Pod;
pub use communicator::{ANY_SOURCE, ANY_TAG, Communicator};
pub use connection::Connection;
pub use estafet_engine::api::{Error, PeerError, PeerErrorKind, Result, Status};
pub use estafet_engine::{Counters, LockKind, Op};
pub use layout::Layout;
pub use nonblocking::CollectiveRequest;
pub use port::Port;
pub use probe::Message;
pub use reduction::{Number, Reduction};
pub use request::{Request, wait_all, wait_any, wait_some};
pub use window::Window;
pub use world::{Builder, World, init, init_with};

/// For a host that starts the ranks itself: implement [`Launcher`](launch::Launcher), and give it to
/// [`Builder::launcher`].
pub mod launch {
    pub use estafet_bootstrap::{Event, Events, LONGEST_VALUE, Launcher, Place};
}
