//! The handshake's messages on a byte stream. The first eight bytes are the same in every release.
//!
//! ```text
//!   "ESTF" | wire version: u16 | length: u16 | what is said
//! ```

use std::sync::Arc;

use estafet_btl::WIRE_VERSION;
use estafet_btl::connection::LONGEST_MESSAGE;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::socket::Socket;

const MAGIC: &[u8; 4] = b"ESTF";
const HEAD_LEN: usize = 8;

/// What one end says.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Said {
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

/// Why a line is of no use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    /// The other end has hung up.
    HungUp,
    /// It is some other program.
    Foreign,
    /// It is Estafet with this wire version.
    Version(u16),
    /// The system says this.
    System(Errno),
}

impl Said {
    /// Its bytes on the wire.
    pub fn to_bytes(&self) -> Vec<u8> {
        let body = postcard::to_stdvec(self).expect("a vector takes any message");
        [&MAGIC[..], &WIRE_VERSION.to_le_bytes(), &(body.len() as u16).to_le_bytes(), &body].concat()
    }
}

/// A socket whose handshake is under way.
pub struct Line {
    pub(crate) socket: Arc<Socket>,
    heard: Vec<u8>,
}

impl Line {
    pub(crate) fn new(socket: Socket) -> Self {
        Self { socket: Arc::new(socket), heard: Vec::new() }
    }

    /// A new socket has room for a whole handshake, so a short write is an error.
    pub(crate) fn say(&self, said: &Said) -> Result<(), Trouble> {
        let bytes = said.to_bytes();
        let len = self.socket.write(&[&bytes, &[], &[]], false).map_err(Trouble::System)?;
        if len == bytes.len() { Ok(()) } else { Err(Trouble::System(Errno::NOBUFS)) }
    }

    /// The next thing said, if all of it is there. It reads no further, since records may follow.
    pub fn hear(&mut self) -> Result<Option<Said>, Trouble> {
        loop {
            let missing = self.whole_len()? - self.heard.len();
            if missing == 0 {
                let said = postcard::from_bytes(&std::mem::take(&mut self.heard)[HEAD_LEN..]);
                return said.map(Some).map_err(|_| Trouble::Foreign);
            }
            self.heard.reserve(missing);
            match self.socket.scatter(None, &mut self.heard, missing) {
                Ok(0) | Err(Errno::CONNRESET) => return Err(Trouble::HungUp),
                Ok(_) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(error) => return Err(Trouble::System(error)),
            }
        }
    }

    /// How long the message is, as far as that is known.
    fn whole_len(&self) -> Result<usize, Trouble> {
        if self.heard.iter().zip(MAGIC).any(|(heard, magic)| heard != magic) {
            return Err(Trouble::Foreign);
        }
        let Some(&[_, _, _, _, a, b, c, d]) = self.heard.first_chunk() else { return Ok(HEAD_LEN) };
        match (u16::from_le_bytes([a, b]), usize::from(u16::from_le_bytes([c, d]))) {
            (WIRE_VERSION, len @ ..=LONGEST_MESSAGE) => Ok(HEAD_LEN + len),
            (WIRE_VERSION, _) => Err(Trouble::Foreign),
            (other, _) => Err(Trouble::Version(other)),
        }
    }
}
