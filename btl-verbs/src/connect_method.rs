//! What carries the handshake before there is a queue pair. The initiator sends two requests, and the listener
//! answers each. Neither end's queue pair accepts anything until the other has proved itself.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use estafet_btl::connection::{Call, Connections};

use crate::address::PortAddress;
use crate::ibv::Qp;

/// What `btl_verbs_cpc_include` chooses.
pub trait ConnectMethod: Send {
    /// Readable when `receive` may have something.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Opens a call to `to` for our queue pair of this number. Returns false if there is no path there.
    fn open(&mut self, call: Call, to: &PortAddress, qp_number: u32) -> bool;

    /// Whether `call` is open here.
    fn has(&self, call: Call) -> bool;

    /// Sends a request, or an answer. After `connect_qp`, the answer tells of our queue pair.
    fn send(&mut self, call: Call, message: Vec<u8>, now: Instant);

    /// Connects `qp` to the queue pair of the other end, whose last message has been received.
    fn connect_qp(&mut self, call: Call, qp: &Qp) -> io::Result<()>;

    fn close(&mut self, call: Call);

    /// The next message. A new caller gets its number from `connections`.
    fn receive(&mut self, connections: &mut Connections, now: Instant) -> Option<(Call, Vec<u8>)>;

    /// Repeats the requests that have had no answer, and returns when to come back.
    fn tick(&mut self, now: Instant) -> Option<Instant>;

    /// The last thing that went wrong with a call of ours.
    fn last_error(&self, call: Call) -> Option<&str>;
}
