//! The handshake's messages on a byte stream. The first eight bytes are the same in every release.
//!
//! ```text
//!   "ESTF" | wire version: u16 | length: u16 | packet
//! ```

use std::sync::Arc;

use estafet_btl::WIRE_VERSION;
use estafet_btl::connection::LONGEST_MESSAGE;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::socket::Socket;

const MAGIC: &[u8; 4] = b"ESTF";
const HEAD_LEN: usize = 8;

/// What one end sends.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Packet {
    /// A message of the handshake.
    Message(Vec<u8>),
    /// The listener cannot take the call. Nothing vouches for this, so it only explains a failure.
    Shortage(Shortage),
}

/// A lack of descriptors.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shortage {
    /// What `ulimit -n` says.
    pub limit: u64,
    /// What would be enough for a link to every rank.
    pub needed: u64,
}

/// Why a socket is of no use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HandshakeError {
    /// The other end has hung up.
    HungUp,
    /// It is some other program.
    Foreign,
    /// It is Estafet with this wire version.
    Version(u16),
    /// The system says this.
    System(Errno),
}

impl Packet {
    /// Its bytes on the wire.
    pub fn to_bytes(&self) -> Vec<u8> {
        let body = postcard::to_stdvec(self).expect("a vector takes any message");
        [&MAGIC[..], &WIRE_VERSION.to_le_bytes(), &(body.len() as u16).to_le_bytes(), &body].concat()
    }
}

/// A socket whose handshake is under way.
pub struct HandshakeSocket {
    pub(crate) socket: Arc<Socket>,
    received: Vec<u8>,
}

impl HandshakeSocket {
    pub(crate) fn new(socket: Socket) -> Self {
        Self { socket: Arc::new(socket), received: Vec::new() }
    }

    /// A new socket has room for a whole handshake, so a short write is an error.
    pub(crate) fn send(&self, packet: &Packet) -> Result<(), HandshakeError> {
        let bytes = packet.to_bytes();
        let len = self.socket.write(&[&bytes, &[], &[]], false).map_err(HandshakeError::System)?;
        if len == bytes.len() { Ok(()) } else { Err(HandshakeError::System(Errno::NOBUFS)) }
    }

    /// The next packet, if all of it is there. It reads no further, since records may follow.
    pub fn receive(&mut self) -> Result<Option<Packet>, HandshakeError> {
        loop {
            let missing = self.whole_len()? - self.received.len();
            if missing == 0 {
                let packet = postcard::from_bytes(&std::mem::take(&mut self.received)[HEAD_LEN..]);
                return packet.map(Some).map_err(|_| HandshakeError::Foreign);
            }
            self.received.reserve(missing);
            match self.socket.scatter(None, &mut self.received, missing) {
                Ok(0) | Err(Errno::CONNRESET) => return Err(HandshakeError::HungUp),
                Ok(_) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(error) => return Err(HandshakeError::System(error)),
            }
        }
    }

    /// How long the message is, as far as that is known.
    fn whole_len(&self) -> Result<usize, HandshakeError> {
        if self.received.iter().zip(MAGIC).any(|(received, magic)| received != magic) {
            return Err(HandshakeError::Foreign);
        }
        let Some(&[_, _, _, _, a, b, c, d]) = self.received.first_chunk() else { return Ok(HEAD_LEN) };
        match (u16::from_le_bytes([a, b]), usize::from(u16::from_le_bytes([c, d]))) {
            (WIRE_VERSION, len @ ..=LONGEST_MESSAGE) => Ok(HEAD_LEN + len),
            (WIRE_VERSION, _) => Err(HandshakeError::Foreign),
            (other, _) => Err(HandshakeError::Version(other)),
        }
    }
}
