//! The records on a socket whose handshake is over. Numbers are little-endian.
//!
//! ```text
//!   kind: u8 | header length: u8 | padding length: u8 | payload length: u32 | header | padding | payload
//! ```
//!
//! | Kind | Header | Payload |
//! |---|---|---|
//! | below 16 | a frame's | the frame's |
//! | `PUT` | key, offset | bytes for registered memory |
//! | `LANDED` | | none: the oldest `PUT` on this extra rail is in place |
//! | `GOODBYE` | | none: the sender has closed in good order |

use estafet_btl::{KINDS, MAX_HEADER, RemoteKey};

pub const PUT: u8 = KINDS;
pub const LANDED: u8 = KINDS + 1;
pub const GOODBYE: u8 = KINDS + 2;

pub const PREFIX_LEN: usize = 7;
pub const LONGEST_PAYLOAD: usize = 16 << 20;

/// The start of a record.
pub enum Record<'a> {
    Frame { kind: u8, header: &'a [u8] },
    Put(RemoteKey),
    Landed,
    Goodbye,
}

/// What a peer has sent that no correct one does.
pub type ProtocolError = &'static str;

#[inline(always)]
pub fn prefix(kind: u8, header_len: usize, padding: usize, payload_len: usize) -> [u8; PREFIX_LEN] {
    let [a, b, c, d] = (payload_len as u32).to_le_bytes();
    [kind, header_len as u8, padding as u8, a, b, c, d]
}

pub fn put_header(at: RemoteKey) -> [u8; 16] {
    (u128::from(at.address) << 64 | u128::from(at.key)).to_le_bytes()
}

/// A record, the length of its payload, and all that has been read of that and after it.
pub type Decoded<'a> = (Record<'a>, usize, &'a [u8]);

/// The record at the start of `bytes`, or `None` if its header has not arrived.
#[inline(always)]
pub fn decode(bytes: &[u8]) -> Result<Option<Decoded<'_>>, ProtocolError> {
    let Some((&[kind, header_len, padding, a, b, c, d], rest)) = bytes.split_first_chunk() else { return Ok(None) };
    let header_len = usize::from(header_len);
    let len = u32::from_le_bytes([a, b, c, d]) as usize;
    if header_len > MAX_HEADER || len > LONGEST_PAYLOAD {
        return Err("a record that is too long");
    }
    let Some((header, rest)) = rest.split_at_checked(header_len) else { return Ok(None) };
    let Some(rest) = rest.get(padding.into()..) else { return Ok(None) };
    let record = match (kind, header.try_into().map(u128::from_le_bytes)) {
        (..KINDS, _) => Record::Frame { kind, header },
        (PUT, Ok(at)) if len > 0 => Record::Put(RemoteKey { address: (at >> 64) as u64, key: at as u64 }),
        (LANDED, _) if header_len + len == 0 => Record::Landed,
        (GOODBYE, _) if header_len + len == 0 => Record::Goodbye,
        _ => return Err("a malformed record"),
    };
    Ok(Some((record, len, rest)))
}
