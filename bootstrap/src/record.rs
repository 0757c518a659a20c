//! A stored value with a header that identifies it. A launcher's store may hand back another value than the one asked for, even one
//! of the same type, and the reader must not act on that.
//!
//! ```text
//!   format (1 byte) │ key, job, rank, type, version │ the value │ CRC-32 of all before it
//! ```

use serde::{Deserialize, Serialize};

/// It comes first in every release, and the checksum last.
const FORMAT: u8 = 1;

/// The name and type of a value that ranks publish.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key<'a> {
    /// Its name in the launcher's store: up to 32 letters and hyphens.
    pub name: &'a str,
    /// Its type.
    pub kind: &'a str,
    /// The version of that type's layout.
    pub version: u16,
}

/// The key and the owner of a value.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct RecordId<'a> {
    pub key: Key<'a>,
    pub job: &'a str,
    pub rank: usize,
}

/// Why a record is not the one asked for.
#[derive(Debug, PartialEq)]
pub(crate) enum Mismatch {
    /// The store is at fault, and has returned this.
    Returned(String),
    /// The owner runs another release, and has written this.
    Version(String),
}

impl RecordId<'_> {
    pub fn encode(&self, value: &[u8]) -> Vec<u8> {
        let mut record = postcard::to_extend(self, vec![FORMAT]).expect("a vector takes any header");
        record.extend(value);
        record.extend(crc32fast::hash(&record).to_le_bytes());
        record
    }

    /// The value in `record`, if its header matches this one.
    pub fn decode<'r>(&self, record: &'r [u8]) -> Result<&'r [u8], Mismatch> {
        let damaged = || Mismatch::Returned(format!("{} bytes that are damaged, or not Estafet's", record.len()));
        let intact = record.split_last_chunk().filter(|(body, sum)| crc32fast::hash(body).to_le_bytes() == **sum);
        let (&format, body) = intact.and_then(|(body, _)| body.split_first()).ok_or_else(damaged)?;
        if format != FORMAT {
            return Err(Mismatch::Version(format!("format {format}, and this rank reads format {FORMAT}")));
        }
        let (RecordId { key, job, rank }, value) = postcard::take_from_bytes(body).map_err(|_| damaged())?;
        if (key.name, key.kind, job, rank) != (self.key.name, self.key.kind, self.job, self.rank) {
            let of_job = if job == self.job { String::new() } else { format!(" of job {job:?}") };
            return Err(Mismatch::Returned(format!("{:?} of rank {rank}{of_job}, of type {:?}", key.name, key.kind)));
        }
        match (key.version, self.key.version) {
            (theirs, ours) if theirs == ours => Ok(value),
            (theirs, ours) => Err(Mismatch::Version(format!("version {theirs}, and this rank has version {ours}"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: Key = Key { name: "pml", kind: "text", version: 3 };
    const ASKED: RecordId = RecordId { key: KEY, job: "a", rank: 2 };

    #[test]
    fn any_other_value_than_the_one_asked_for_is_named() {
        assert_eq!(ASKED.decode(&ASKED.encode(b"estafet")), Ok(&b"estafet"[..]));
        let returned = |text: &str| Mismatch::Returned(text.into());
        for (found, mismatch) in [
            (RecordId { key: Key { name: "tcp", ..KEY }, ..ASKED }, returned(r#""tcp" of rank 2, of type "text""#)),
            (RecordId { key: Key { kind: "cpus", ..KEY }, ..ASKED }, returned(r#""pml" of rank 2, of type "cpus""#)),
            (RecordId { rank: 1, ..ASKED }, returned(r#""pml" of rank 1, of type "text""#)),
            (RecordId { job: "b", ..ASKED }, returned(r#""pml" of rank 2 of job "b", of type "text""#)),
            (
                RecordId { key: Key { version: 4, ..KEY }, ..ASKED },
                Mismatch::Version("version 4, and this rank has version 3".into()),
            ),
        ] {
            assert_eq!(ASKED.decode(&found.encode(b"estafet")), Err(mismatch));
        }
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_damage() {
        let record = ASKED.encode(b"estafet");
        let flipped = (0..8 * record.len()).map(|bit| {
            let mut record = record.clone();
            record[bit / 8] ^= 1 << (bit % 8);
            record
        });
        for damaged in flipped.chain((0..record.len()).map(|len| record[..len].to_vec())) {
            assert!(matches!(ASKED.decode(&damaged), Err(Mismatch::Returned(text)) if text.contains("damaged")));
        }
    }
}
