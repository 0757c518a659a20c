//! Packets. Each starts with a head of little-endian fields:
//!
//! ```text
//!   the receiver's cookie (8) │ number (8) │ taken (8) │ purpose (1) │ kind (1) │ length of the header (1)
//! ```

use estafet_btl::{Frame, KINDS, MAX_HEADER};
use serde::{Deserialize, Serialize};

pub const HEAD_LEN: usize = 27;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// A [`Greeting`] follows.
    Handshake,
    /// Only the head counts. It returns credit, and finds out whether the peer is still there.
    Beat,
    /// These three are numbered, since completions need not come in order.
    Frame,
    Farewell,
    Reset,
    /// The answer to a packet for a link that is gone.
    Disowned,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Head {
    /// It names a link, and is random: any endpoint of the fabric can send to any other.
    pub cookie: u64,
    /// How many numbered packets came before this one.
    pub number: u64,
    /// How many the sender of this one has taken in.
    pub taken: u64,
    pub purpose: Purpose,
    pub kind: u8,
    pub header_len: u8,
}

impl Head {
    pub fn to_bytes(self) -> [u8; HEAD_LEN] {
        let mut bytes = [0; HEAD_LEN];
        let (words, rest) = bytes.as_chunks_mut();
        words.copy_from_slice(&[self.cookie, self.number, self.taken].map(u64::to_le_bytes));
        rest.copy_from_slice(&[self.purpose as u8, self.kind, self.header_len]);
        bytes
    }

    /// Returns what follows it too.
    pub fn parse(packet: &[u8]) -> Option<(Self, &[u8])> {
        let (head, body) = packet.split_first_chunk::<HEAD_LEN>()?;
        let (&[cookie, number, taken], &[purpose, kind, header_len]) = head.as_chunks() else { return None };
        use Purpose::*;
        let purposes = [Handshake, Beat, Frame, Farewell, Reset, Disowned];
        let [cookie, number, taken] = [cookie, number, taken].map(u64::from_le_bytes);
        let head = Self { cookie, number, taken, purpose: *purposes.get(usize::from(purpose))?, kind, header_len };
        (kind < KINDS && usize::from(header_len) <= body.len().min(MAX_HEADER)).then_some((head, body))
    }

    pub fn frame(self, body: &[u8]) -> Frame<'_> {
        let (header, payload) = body.split_at(self.header_len.into());
        Frame { kind: self.kind, header, payload, rest: 0 }
    }
}

/// One message of the handshake, and where its answer goes. With no message, the call has been hung up.
#[derive(Serialize, Deserialize)]
pub struct Greeting<'a> {
    pub cookie: u64,
    pub name: &'a [u8],
    pub message: &'a [u8],
}

/// This transport's entry in an address.
#[derive(Serialize, Deserialize)]
pub struct Entry<'a> {
    pub provider: &'a str,
    /// The endpoint's, as its provider has it.
    pub name: &'a [u8],
    /// The longest packet that it has room for.
    pub longest: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_head_survives_the_trip_and_cannot_claim_more_than_there_is() {
        let head = Head { cookie: 1 << 63, number: 2, taken: 3, purpose: Purpose::Frame, kind: 4, header_len: 2 };
        let packet = [&head.to_bytes()[..], b"abc"].concat();
        assert_eq!(Head::parse(&packet), Some((head, &b"abc"[..])));
        assert!((0..HEAD_LEN + 2).all(|len| Head::parse(&packet[..len]).is_none()));
        assert_eq!(Head::parse(&Head { kind: KINDS, header_len: 0, ..head }.to_bytes()), None);
    }
}
