//! The endpoint's own frames. They share one kind, and their first word tells them apart.
//!
//! | Frame | Header | Meaning |
//! |---|---|---|
//! | `HELLO` | rank, job, the start of the job's name | The first on a link, from an endpoint that is in a job |
//! | `FLUSH` | ticket | Answer when all frames before this one have been handled |
//! | `FLUSHED` | ticket | That answer |

use std::ops::Range;

use estafet_btl::{KINDS, MAX_HEADER};

use crate::header::{Header, HeaderReader};

pub const OWN_KIND: u8 = KINDS - 1;
/// The kinds of frame that protocols may use.
pub const PROTOCOL_KINDS: Range<u8> = 0..OWN_KIND;

const HELLO: u32 = 0;
const FLUSH: u32 = 1;
const FLUSHED: u32 = 2;
const LONGEST_JOB_NAME: usize = MAX_HEADER - 16;

pub enum OwnFrame<'a> {
    Hello { rank: u32, job: u64, job_name: &'a str },
    Flush(u64),
    Flushed(u64),
}

impl<'a> OwnFrame<'a> {
    pub fn encode(&self) -> Header {
        match *self {
            Self::Hello { rank, job, job_name } => {
                let name = &job_name[..job_name.floor_char_boundary(LONGEST_JOB_NAME)];
                Header::new(OWN_KIND, &[u64::from(rank) << 32 | u64::from(HELLO), job]).with_bytes(name.as_bytes())
            }
            Self::Flush(ticket) => Header::new(OWN_KIND, &[FLUSH.into(), ticket]),
            Self::Flushed(ticket) => Header::new(OWN_KIND, &[FLUSHED.into(), ticket]),
        }
    }

    pub fn decode(header: &'a [u8]) -> Option<Self> {
        let mut reader = HeaderReader(header);
        let first = reader.word()?;
        let second = reader.word()?;
        match first as u32 {
            HELLO => {
                Some(Self::Hello { rank: (first >> 32) as u32, job: second, job_name: str::from_utf8(reader.0).ok()? })
            }
            FLUSH => Some(Self::Flush(second)),
            FLUSHED => Some(Self::Flushed(second)),
            _ => None,
        }
    }
}
