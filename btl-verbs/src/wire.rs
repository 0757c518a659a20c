//! What one send carries: a frame's kind and the length of its header, a byte each, then the header
//! and the payload. Two more kinds are the link's own.

use estafet_btl::{Frame, KINDS, MAX_HEADER};

/// The first send each way. Its header is the size of the sender's buffers, and its payload the sender's name.
/// The initiator's shows the listener that both queue pairs are ready, and the answer that the path works.
pub const READY: u8 = KINDS;
/// The sender has closed in good order.
pub const GOODBYE: u8 = KINDS + 1;

pub const PREFIX_LEN: usize = 2;
const LONGEST_NAME: usize = 200;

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

pub fn ready(most_payload: usize, name: &str) -> Vec<u8> {
    let name = &name[..name.floor_char_boundary(LONGEST_NAME)];
    [Head::new(READY, &(most_payload as u32).to_le_bytes()).bytes(), name.as_bytes()].concat()
}

/// The longest payload that the sender of a `READY` can take, and its name.
pub fn read_ready(frame: Frame<'_>) -> Option<(usize, &str)> {
    let most_payload = u32::from_le_bytes(frame.header.try_into().ok()?) as usize;
    let is_sound = frame.kind == READY && most_payload > 0 && frame.payload.len() <= LONGEST_NAME;
    is_sound.then_some(most_payload).zip(str::from_utf8(frame.payload).ok())
}

#[inline(always)]
pub fn decode(bytes: &[u8]) -> Option<Frame<'_>> {
    let (&[kind, header_len], rest) = bytes.split_first_chunk()?;
    let (header, payload) =
        rest.split_at_checked(header_len.into()).filter(|(header, _)| header.len() <= MAX_HEADER)?;
    Some(Frame { kind, header, payload, rest: 0 })
}
