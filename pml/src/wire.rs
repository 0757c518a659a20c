//! Every header that the PML sends. Fields are little-endian words; those in brackets are optional,
//! and the header's length tells which are there.
//!
//! | Kind | Header | Payload |
//! |---|---|---|
//! | `SHORT` | context and source, 32-bit tag | the message |
//! | `EAGER` | context and source, tag, \[data\] | the message |
//! | `SYNC` | send, context and source, tag, \[data\] | the message |
//! | `RNDV` | send, length, context and source, tag, \[data\], \[address, key\] | |
//! | `ACK` | send, receive, settled, start, end, \[address, key\] | |
//! | `FRAG` | receive, offset | part of the message |
//! | `FIN` | receive, offset, bytes | |
//! | `CANCEL`, `CANCELLED`, `DECLINED` | send | |
//! | `CREDIT` | bytes | |

use estafet_btl::{MAX_HEADER, RemoteKey};

use crate::{Envelope, Label, Rank, RequestId};

pub const SHORT: u8 = 0;
pub const EAGER: u8 = 1;
const SYNC: u8 = 2;
const RNDV: u8 = 3;
const ACK: u8 = 4;
const FRAG: u8 = 5;
const FIN: u8 = 6;
const CANCEL: u8 = 7;
const CANCELLED: u8 = 8;
const DECLINED: u8 = 9;
const CREDIT: u8 = 10;

const SHORT_LEN: usize = 12;
const WORD: usize = size_of::<u64>();

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Header {
    /// A whole message. If `send` is given, the sender waits for an `Ack` when it is matched.
    Eager {
        label: Label,
        send: Option<RequestId>,
    },
    Rendezvous(Label, Offer),
    Ack(Ack),
    Fragment {
        receive: RequestId,
        offset: usize,
    },
    /// The sender has PUT this many bytes at this offset.
    Fin {
        receive: RequestId,
        offset: usize,
        bytes: usize,
    },
    Cancel(RequestId),
    Cancelled(RequestId),
    /// The receiver is closing, and will never match this send.
    Declined(RequestId),
    Credit(usize),
}

/// A payload that stays with its sender until it is matched.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Offer {
    pub send: RequestId,
    pub len: usize,
    /// For GET.
    pub key: Option<RemoteKey>,
}

/// "Send me `start..end`, and never mind `settled` other bytes: I have read them, or have no room."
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

/// The `SHORT` header, if `label` fits one. It leaves 48 bytes of a cache line for the payload.
#[inline(always)]
pub fn encode_short(label: Label) -> Option<[u8; SHORT_LEN]> {
    let tag = i32::try_from(label.envelope.tag().0)
        .ok()
        .filter(|_| label.data.is_none() && label.envelope.source() != Rank::OF_LINK)?;
    let mut bytes = [0; SHORT_LEN];
    bytes[..WORD].copy_from_slice(&label.envelope.origin.to_le_bytes());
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
pub fn encode_eager(Label { envelope, data }: Label) -> [[u8; WORD]; 3] {
    [envelope.origin, envelope.tag, data.unwrap_or(0)].map(u64::to_le_bytes)
}

#[inline(always)]
pub fn decode_eager(kind: u8, header: &[u8]) -> Option<Label> {
    let (origin, tag, data) = match (kind, header.as_chunks()) {
        (EAGER, (&[origin, tag], [])) => (origin, tag, None),
        (EAGER, (&[origin, tag, data], [])) => (origin, tag, Some(u64::from_le_bytes(data))),
        _ => return None,
    };
    Some(Label { envelope: Envelope { origin: u64::from_le_bytes(origin), tag: u64::from_le_bytes(tag) }, data })
}

/// A header's bytes.
pub struct Encoded {
    pub kind: u8,
    len: usize,
    bytes: [u8; MAX_HEADER],
}

impl Encoded {
    fn new(kind: u8, words: &[u64]) -> Self {
        Self { kind, len: 0, bytes: [0; MAX_HEADER] }.words(words)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.bytes[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
        self
    }

    fn words(self, words: &[u64]) -> Self {
        words.iter().fold(self, |encoded, word| encoded.raw(&word.to_le_bytes()))
    }

    fn label(self, Label { envelope, data }: Label) -> Self {
        self.words(&[envelope.origin, envelope.tag]).words(data.as_slice())
    }

    fn key(self, key: Option<RemoteKey>) -> Self {
        key.into_iter().fold(self, |encoded, key| encoded.words(&[key.address, key.key]))
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn word(&mut self) -> Option<u64> {
        let (word, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(u64::from_le_bytes(*word))
    }

    /// No buffer is longer than `isize::MAX`, so the sum of two sizes cannot overflow.
    fn size(&mut self) -> Option<usize> {
        isize::try_from(self.word()?).ok().map(isize::cast_unsigned)
    }

    fn request(&mut self) -> Option<RequestId> {
        self.word().map(RequestId::from_bits)
    }

    fn label(&mut self) -> Option<Label> {
        let envelope = Envelope { origin: self.word()?, tag: self.word()? };
        // A key is two words, so an odd number of them starts with the data.
        Some(Label { envelope, data: if self.0.len() / WORD % 2 == 1 { self.word() } else { None } })
    }

    fn key(&mut self) -> Option<RemoteKey> {
        (self.0.len() == 2 * WORD).then_some(())?;
        Some(RemoteKey { address: self.word()?, key: self.word()? })
    }
}

impl Header {
    pub fn encode(&self) -> Encoded {
        match *self {
            Self::Eager { label, send: None } => match encode_short(label) {
                Some(short) => Encoded::new(SHORT, &[]).raw(&short),
                None => Encoded::new(EAGER, &[]).label(label),
            },
            Self::Eager { label, send: Some(send) } => Encoded::new(SYNC, &[send.to_bits()]).label(label),
            Self::Rendezvous(label, Offer { send, len, key }) => {
                Encoded::new(RNDV, &[send.to_bits(), len as u64]).label(label).key(key)
            }
            Self::Ack(Ack { send, receive, settled, start, end, key }) => {
                Encoded::new(ACK, &[send.to_bits(), receive.to_bits(), settled as u64, start as u64, end as u64])
                    .key(key)
            }
            Self::Fragment { receive, offset } => Encoded::new(FRAG, &[receive.to_bits(), offset as u64]),
            Self::Fin { receive, offset, bytes } => {
                Encoded::new(FIN, &[receive.to_bits(), offset as u64, bytes as u64])
            }
            Self::Cancel(send) => Encoded::new(CANCEL, &[send.to_bits()]),
            Self::Cancelled(send) => Encoded::new(CANCELLED, &[send.to_bits()]),
            Self::Declined(send) => Encoded::new(DECLINED, &[send.to_bits()]),
            Self::Credit(bytes) => Encoded::new(CREDIT, &[bytes as u64]),
        }
    }

    pub fn decode(kind: u8, header: &[u8]) -> Option<Self> {
        let mut r = Reader(header);
        let decoded = match kind {
            SHORT => return Some(Self::Eager { label: decode_short(kind, header)?.into(), send: None }),
            EAGER => return Some(Self::Eager { label: decode_eager(kind, header)?, send: None }),
            SYNC => Self::Eager { send: Some(r.request()?), label: r.label()? },
            RNDV => {
                let (send, len) = (r.request()?, r.size()?);
                Self::Rendezvous(r.label()?, Offer { send, len, key: r.key() })
            }
            ACK => {
                let (send, receive) = (r.request()?, r.request()?);
                Self::Ack(Ack { send, receive, settled: r.size()?, start: r.size()?, end: r.size()?, key: r.key() })
            }
            FRAG => Self::Fragment { receive: r.request()?, offset: r.size()? },
            FIN => Self::Fin { receive: r.request()?, offset: r.size()?, bytes: r.size()? },
            CANCEL => Self::Cancel(r.request()?),
            CANCELLED => Self::Cancelled(r.request()?),
            DECLINED => Self::Declined(r.request()?),
            CREDIT => Self::Credit(r.size()?),
            _ => return None,
        };
        r.0.is_empty().then_some(decoded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_are_refused_or_mean_one_thing() {
        let (mut rng, mut accepted) = (fastrand::Rng::with_seed(1), [false; CREDIT as usize + 1]);
        for _ in 0..100_000 {
            let (kind, mut bytes) = (rng.u8(..16), vec![0; rng.usize(..=MAX_HEADER)]);
            rng.fill(&mut bytes);
            if let Some(header) = Header::decode(kind, &bytes) {
                let again = header.encode();
                assert_eq!((again.kind, again.bytes()), (kind, &bytes[..]));
                accepted[kind as usize] = true;
            }
        }
        assert!(accepted.iter().all(|&seen| seen));
    }
}
