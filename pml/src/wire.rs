//! Every header that the PML sends. Fields are little-endian words; those in brackets are optional,
//! and the header's length tells which are there.
//!
//! | Kind | Header | Payload |
//! |---|---|---|
//! | `SHORT` | context and source, 32-bit tag | the message |
//! | `EAGER` | context and source, tag, \[data\] | the message |
//! | `SYNC` | send, context and source, tag, \[data\] | the message |
//! | `FRAG` | receive, offset | part of the message |
//! | `PULLED` | send | the message |
//! | `RNDV`, `STARVED` | send, length and whether it is packed, context and source, tag, \[data\], \[address, key\] | |
//! | `ACK` | send, receive, settled, start, end, \[address, key\] | |
//! | `FIN` | receive, offset, bytes | |
//! | `SIGNAL` | `CANCEL`, `CANCELLED`, `DECLINED` or `PULL`, send | |
//! | `CREDIT` | bytes | |

use estafet_btl::RemoteKey;
use estafet_endpoint::{Header, HeaderReader, Op};

use crate::envelope::{Envelope, MatchInfo, Rank};
use crate::status::RequestId;

pub const SHORT: u8 = 0;
pub const EAGER: u8 = 1;
const SYNC: u8 = 2;
pub const FRAG: u8 = 3;
pub const PULLED: u8 = 4;
/// The kinds below this have a payload.
pub const DATA_KINDS: u8 = 5;
const RNDV: u8 = 5;
const STARVED: u8 = 6;
pub const ACK: u8 = 7;
pub const FIN: u8 = 8;
const SIGNAL: u8 = 9;
const CREDIT: u8 = 10;
pub const KINDS: u8 = 11;

const CANCEL: u64 = 0;
const CANCELLED: u64 = 1;
const DECLINED: u64 = 2;
const PULL: u64 = 3;

/// Far above any eager limit.
const LONGEST_STARVED: usize = 1 << 32;
/// The top bit of an offer's length.
const PACKED: u64 = 1 << 63;
const SHORT_LEN: usize = 12;
const WORD: usize = size_of::<u64>();

/// A request as the endpoint's backlog knows it. Its kind is that of the frame which the operation leads to.
#[inline(always)]
pub fn op(kind: u8, id: RequestId) -> Op {
    Op { kind, id: id.to_bits() }
}

/// A frame without payload.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Control {
    Offer(MatchInfo, Offer),
    Ack(Ack),
    /// The sender has PUT this many bytes at this offset.
    Fin {
        receive: RequestId,
        offset: usize,
        bytes: usize,
    },
    Cancel(RequestId),
    Cancelled(RequestId),
    /// The receiver will never match this send.
    Declined(RequestId),
    /// The receiver has room for the payload of this starved send.
    Pull(RequestId),
    Credit(usize),
}

/// A payload that stays with its sender for now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Offer {
    pub send: RequestId,
    pub len: usize,
    /// For GET.
    pub key: Option<RemoteKey>,
    /// It would have been eager if there had been credit.
    pub is_starved: bool,
    /// The sender has to pack it, so RDMA is of no use.
    pub is_packed: bool,
}

/// Asks for `start..end`. The receiver has read `settled` other bytes itself, or has no room for them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ack {
    pub send: RequestId,
    pub receive: RequestId,
    pub settled: usize,
    pub start: usize,
    pub end: usize,
    /// For PUT, to the bytes from `start` on.
    pub key: Option<RemoteKey>,
}

impl Ack {
    /// Asks for nothing.
    pub fn settling(send: RequestId, settled: usize) -> Self {
        Self { send, receive: RequestId::NONE, settled, start: 0, end: 0, key: None }
    }
}

/// The `SHORT` header, if `info` fits one. It leaves 48 bytes of a cache line for the payload.
#[inline(always)]
pub fn encode_short(info: MatchInfo) -> Option<[u8; SHORT_LEN]> {
    let fits = info.data.is_none() && info.envelope.source() != Rank::OF_LINK;
    let tag = i32::try_from(info.envelope.tag().0).ok().filter(|_| fits)?;
    let mut bytes = [0; SHORT_LEN];
    bytes[..WORD].copy_from_slice(&info.envelope.origin.to_le_bytes());
    bytes[WORD..].copy_from_slice(&tag.to_le_bytes());
    Some(bytes)
}

#[inline(always)]
pub fn decode_short(kind: u8, header: &[u8]) -> Option<Envelope> {
    let (origin, tag) = header.split_first_chunk().filter(|_| kind == SHORT)?;
    let tag = i32::from_le_bytes(tag.try_into().ok()?);
    Some(Envelope { origin: u64::from_le_bytes(*origin), tag: i64::from(tag) as u64 })
}

/// The `EAGER` header, whose last word is left out if there is no data.
#[inline(always)]
pub fn encode_eager(MatchInfo { envelope, data }: MatchInfo) -> [[u8; WORD]; 3] {
    [envelope.origin, envelope.tag, data.unwrap_or(0)].map(u64::to_le_bytes)
}

/// The header of any eager message. If `send` is given, the sender waits for an `ACK`.
#[inline]
pub fn encode_any_eager(info: MatchInfo, send: Option<RequestId>) -> Header {
    match (send, encode_short(info)) {
        (None, Some(short)) => Header::new(SHORT, &[]).with_bytes(&short),
        (None, None) => with_info(Header::new(EAGER, &[]), info),
        (Some(send), _) => with_info(Header::new(SYNC, &[send.to_bits()]), info),
    }
}

#[inline(always)]
pub fn decode_any_eager(kind: u8, header: &[u8]) -> Option<(MatchInfo, Option<RequestId>)> {
    if kind == SHORT {
        return Some((decode_short(kind, header)?.into(), None));
    }
    let mut reader = HeaderReader(header);
    let send = if kind == SYNC { Some(read_request(&mut reader)?) } else { None };
    let info = read_info(&mut reader)?;
    reader.0.is_empty().then_some((info, send))
}

pub fn encode_fragment(receive: RequestId, offset: usize) -> Header {
    Header::new(FRAG, &[receive.to_bits(), offset as u64])
}

pub fn decode_fragment(header: &[u8]) -> Option<(RequestId, usize)> {
    let mut reader = HeaderReader(header);
    Some((read_request(&mut reader)?, reader.size()?)).filter(|_| reader.0.is_empty())
}

#[inline]
fn with_info(header: Header, MatchInfo { envelope, data }: MatchInfo) -> Header {
    header.with_words(&[envelope.origin, envelope.tag]).with_words(data.as_slice())
}

#[inline(always)]
fn read_info(reader: &mut HeaderReader<'_>) -> Option<MatchInfo> {
    let envelope = Envelope { origin: reader.word()?, tag: reader.word()? };
    // A key is two words, so an odd number of them starts with the data.
    Some(MatchInfo { envelope, data: if reader.words_left() % 2 == 1 { reader.word() } else { None } })
}

#[inline(always)]
fn read_request(reader: &mut HeaderReader<'_>) -> Option<RequestId> {
    reader.word().map(RequestId::from_bits)
}

impl Control {
    pub fn encode(&self) -> Header {
        let signal = |which, send: RequestId| Header::new(SIGNAL, &[which, send.to_bits()]);
        match *self {
            Self::Offer(info, Offer { send, len, key, is_starved, is_packed }) => {
                let kind = if is_starved { STARVED } else { RNDV };
                let len = len as u64 | if is_packed { PACKED } else { 0 };
                with_info(Header::new(kind, &[send.to_bits(), len]), info).with_key(key)
            }
            Self::Ack(Ack { send, receive, settled, start, end, key }) => {
                Header::new(ACK, &[send.to_bits(), receive.to_bits(), settled as u64, start as u64, end as u64])
                    .with_key(key)
            }
            Self::Fin { receive, offset, bytes } => Header::new(FIN, &[receive.to_bits(), offset as u64, bytes as u64]),
            Self::Cancel(send) => signal(CANCEL, send),
            Self::Cancelled(send) => signal(CANCELLED, send),
            Self::Declined(send) => signal(DECLINED, send),
            Self::Pull(send) => signal(PULL, send),
            Self::Credit(bytes) => Header::new(CREDIT, &[bytes as u64]),
        }
    }

    pub fn decode(kind: u8, header: &[u8]) -> Option<Self> {
        let r = &mut HeaderReader(header);
        let decoded = match kind {
            RNDV | STARVED => {
                let send = read_request(r)?;
                let word = r.word()?;
                let len = Some((word & !PACKED) as usize).filter(|&len| kind == RNDV || len <= LONGEST_STARVED)?;
                let is_packed = word & PACKED != 0;
                Self::Offer(read_info(r)?, Offer { send, len, key: r.key(), is_starved: kind == STARVED, is_packed })
            }
            ACK => {
                let [send, receive] = [read_request(r)?, read_request(r)?];
                Self::Ack(Ack { send, receive, settled: r.size()?, start: r.size()?, end: r.size()?, key: r.key() })
            }
            FIN => Self::Fin { receive: read_request(r)?, offset: r.size()?, bytes: r.size()? },
            SIGNAL => match r.word()? {
                CANCEL => Self::Cancel(read_request(r)?),
                CANCELLED => Self::Cancelled(read_request(r)?),
                DECLINED => Self::Declined(read_request(r)?),
                PULL => Self::Pull(read_request(r)?),
                _ => return None,
            },
            CREDIT => Self::Credit(r.size()?),
            _ => return None,
        };
        r.0.is_empty().then_some(decoded)
    }
}

#[cfg(test)]
mod tests {
    use estafet_btl::MAX_HEADER;

    use super::*;

    #[test]
    fn any_bytes_are_refused_or_mean_one_thing() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut accepted = [false; KINDS as usize];
        for _ in 0..100_000 {
            let kind = rng.u8(..16);
            let words = [(); 7].map(|()| if rng.bool() { rng.u64(..5) } else { rng.u64(..) }.to_le_bytes());
            let bytes = &words.as_flattened()[..rng.usize(..=MAX_HEADER)];
            let again = match kind {
                SHORT | SYNC => decode_any_eager(kind, bytes).map(|(info, send)| encode_any_eager(info, send)),
                EAGER => decode_any_eager(kind, bytes).map(|(info, _)| with_info(Header::new(EAGER, &[]), info)),
                FRAG => decode_fragment(bytes).map(|(receive, offset)| encode_fragment(receive, offset)),
                _ => Control::decode(kind, bytes).as_ref().map(Control::encode),
            };
            if let Some(again) = again {
                assert_eq!((again.kind(), again.bytes()), (kind, bytes));
                accepted[kind as usize] = true;
            }
        }
        assert!((0..KINDS).all(|kind| accepted[kind as usize] || kind == PULLED));
    }
}
