//! What one send carries: a frame's kind and the length of its header, a byte each, then the header
//! and the payload. Three more kinds are the link's own.

use estafet_btl::{Frame, KINDS, MAX_HEADER, Token};
use serde::{Deserialize, Serialize};

/// The first send each way, with a [`Greeting`]. The initiator's shows the listener that both queue pairs are ready,
/// and the answer that the path works.
pub const READY: u8 = KINDS;
/// The sender has closed in good order.
pub const GOODBYE: u8 = KINDS + 1;
/// The sender's last on this queue pair, with none of its RDMA under way. It will connect again when it needs to.
pub const DISCONNECT: u8 = KINDS + 2;

/// Every buffer has room for this much payload. Two ports with all their addresses take about 1,300 bytes.
pub const LONGEST_GREETING: usize = 2 << 10;
pub const PREFIX_LEN: usize = 2;
pub const LONGEST_NAME: usize = 200;

/// A prefix and a header.
pub struct Head([u8; PREFIX_LEN + MAX_HEADER], usize);

impl Head {
    #[inline(always)]
    pub fn new(kind: u8, header: &[u8]) -> Self {
        let mut head = Self([0; PREFIX_LEN + MAX_HEADER], PREFIX_LEN + header.len());
        head.0[..PREFIX_LEN].copy_from_slice(&[kind, header.len() as u8]);
        head.0[PREFIX_LEN..head.1].copy_from_slice(header);
        head
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        &self.0[..self.1]
    }
}

/// What each end tells the other of itself. It is enough to connect again, which the listener could not otherwise.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    /// The longest payload that its buffers take.
    pub most_payload: usize,
    /// Which of its ports has this queue pair.
    pub port: usize,
    pub name: String,
    /// Its token, masked with the listener's.
    pub token: Token,
    /// This transport's entry in its address.
    pub entry: Vec<u8>,
}

impl Greeting {
    pub fn read(frame: Frame<'_>) -> Option<Self> {
        let greeting: Self = postcard::from_bytes(frame.payload).ok().filter(|_| frame.kind == READY)?;
        (greeting.most_payload >= LONGEST_GREETING && greeting.name.len() <= LONGEST_NAME).then_some(greeting)
    }
}

#[inline(always)]
pub fn decode(bytes: &[u8]) -> Option<Frame<'_>> {
    let (&[kind, header_len], rest) = bytes.split_first_chunk()?;
    let (header, payload) =
        rest.split_at_checked(header_len.into()).filter(|(header, _)| header.len() <= MAX_HEADER)?;
    Some(Frame { kind, header, payload, rest: 0 })
}
