//! Packets. Each starts with a header of little-endian fields:
//!
//! ```text
//!   the receiver's cookie (8) │ number (8) │ taken (8) │ type (1) │ kind (1) │ length of the frame's header (1)
//! ```

use estafet_btl::{Frame, KINDS, MAX_HEADER};
use serde::{Deserialize, Serialize};

pub const PACKET_HEADER_LEN: usize = 27;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PacketType {
    /// A [`HandshakePacket`] follows.
    Handshake,
    /// It has only a header. It returns credit, and finds out whether the peer is still there.
    Heartbeat,
    /// These three are numbered, since completions need not come in order.
    Frame,
    Goodbye,
    Reset,
    /// The answer to a packet for a link that is gone.
    Fenced,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PacketHeader {
    /// It names a link, and is random: any endpoint of the fabric can send to any other.
    pub cookie: u64,
    /// How many numbered packets came before this one.
    pub number: u64,
    /// How many the sender of this one has taken in.
    pub taken: u64,
    pub packet_type: PacketType,
    pub kind: u8,
    pub header_len: u8,
}

impl PacketHeader {
    pub fn to_bytes(self) -> [u8; PACKET_HEADER_LEN] {
        let mut bytes = [0; PACKET_HEADER_LEN];
        let (words, rest) = bytes.as_chunks_mut();
        words.copy_from_slice(&[self.cookie, self.number, self.taken].map(u64::to_le_bytes));
        rest.copy_from_slice(&[self.packet_type as u8, self.kind, self.header_len]);
        bytes
    }

    /// Returns what follows it too.
    pub fn parse(packet: &[u8]) -> Option<(Self, &[u8])> {
        let (head, body) = packet.split_first_chunk::<PACKET_HEADER_LEN>()?;
        let (&[cookie, number, taken], &[packet_type, kind, header_len]) = head.as_chunks() else { return None };
        use PacketType::*;
        let types = [Handshake, Heartbeat, Frame, Goodbye, Reset, Fenced];
        let [cookie, number, taken] = [cookie, number, taken].map(u64::from_le_bytes);
        let head = Self { cookie, number, taken, packet_type: *types.get(usize::from(packet_type))?, kind, header_len };
        (kind < KINDS && usize::from(header_len) <= body.len().min(MAX_HEADER)).then_some((head, body))
    }

    pub fn frame(self, body: &[u8]) -> Frame<'_> {
        let (header, payload) = body.split_at(self.header_len.into());
        Frame { kind: self.kind, header, payload, rest: 0 }
    }
}

/// One message of the handshake, and where its answer goes. With no message, the call has been hung up.
#[derive(Serialize, Deserialize)]
pub struct HandshakePacket<'a> {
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
        let head = PacketHeader {
            cookie: 1 << 63,
            number: 2,
            taken: 3,
            packet_type: PacketType::Frame,
            kind: 4,
            header_len: 2,
        };
        let packet = [&head.to_bytes()[..], b"abc"].concat();
        assert_eq!(PacketHeader::parse(&packet), Some((head, &b"abc"[..])));
        assert!((0..PACKET_HEADER_LEN + 2).all(|len| PacketHeader::parse(&packet[..len]).is_none()));
        assert_eq!(PacketHeader::parse(&PacketHeader { kind: KINDS, header_len: 0, ..head }.to_bytes()), None);
    }
}
