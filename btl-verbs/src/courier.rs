//! What carries the handshake before there is a queue pair. The dialler asks twice, and the listener
//! answers each time. Neither end's queue pair accepts anything until the other has proved itself.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use estafet_btl::connection::{Call, Connections};

use crate::card::Card;
use crate::ibv::Qp;

pub trait Courier: Send {
    /// Readable when `collect` may have something.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Opens a call to `card` for our queue pair of this number. Returns false if there is no way there.
    fn dial(&mut self, call: Call, card: &Card, qp_number: u32) -> bool;

    /// Asks, or answers. After `join`, the answer tells of our queue pair.
    fn say(&mut self, call: Call, message: Vec<u8>, now: Instant);

    /// Connects `qp` to the queue pair of the other end, whose last message has been heard.
    fn join(&mut self, call: Call, qp: &Qp) -> io::Result<()>;

    fn hang_up(&mut self, call: Call);

    /// The next message. A new caller gets its number from `connections`.
    fn collect(&mut self, connections: &mut Connections, now: Instant) -> Option<(Call, Vec<u8>)>;

    /// Asks again where there has been no answer, and returns when to come back.
    fn tick(&mut self, now: Instant) -> Option<Instant>;

    /// The last thing that went wrong with a call of ours.
    fn trouble(&self, call: Call) -> Option<&str>;
}
