//! The receiver's side of a long PUT. It registers a few chunks of its buffer at a time, and asks for each. So
//! registration overlaps with transfer, and a message of any length pins only so much. A chunk that cannot be
//! registered is asked for without a key, and is copied.

use std::ops::Range;

use estafet_btl::RemoteKey;
use smallvec::SmallVec;

/// One chunk is being filled, and the others cover the time to register the next and to ask for it.
const DEPTH: usize = 4;

struct Chunk {
    range: Range<usize>,
    /// The bytes that have not been announced, by a `FIN` or a `FRAG`.
    missing: usize,
    key: Option<RemoteKey>,
}

#[derive(Default)]
pub struct Pipeline {
    open: SmallVec<[Chunk; 1]>,
    /// What has not been asked for.
    unasked: Range<usize>,
}

impl Pipeline {
    /// For this range of a message.
    pub fn new(range: Range<usize>) -> Self {
        Self { open: SmallVec::new(), unasked: range }
    }

    /// The next range to ask for, of at most `len` bytes, if there is room for one more chunk.
    pub fn next_range(&self, len: usize) -> Option<Range<usize>> {
        let Range { start, end } = self.unasked;
        (start < end && self.open.len() < DEPTH).then(|| start..end.min(start.saturating_add(len)))
    }

    /// That range has been asked for.
    pub fn open(&mut self, range: Range<usize>, key: Option<RemoteKey>) {
        self.unasked.start = range.end;
        self.open.push(Chunk { missing: range.len(), range, key });
    }

    /// Whether the peer may PUT at `offset`.
    pub fn is_registered_at(&self, offset: usize) -> bool {
        self.open.iter().any(|chunk| chunk.key.is_some() && chunk.range.contains(&offset))
    }

    /// Counts `len` bytes at `offset` as announced, out of all that are `expected`. Returns whether they fill a chunk,
    /// or `None` if they have not been asked for.
    pub fn announce(&mut self, offset: usize, len: usize, expected: usize) -> Option<bool> {
        if let Some(chunk) = self.open.iter_mut().find(|chunk| chunk.range.contains(&offset)) {
            (len <= chunk.missing.min(chunk.range.end - offset)).then_some(())?;
            chunk.missing -= len;
            return Some(chunk.missing == 0);
        }
        let reserved = self.unasked.len() + self.open.iter().map(|chunk| chunk.missing).sum::<usize>();
        (len + reserved <= expected).then_some(false)
    }

    /// Closes the chunks that are full, or `all` of them, and has `deregister` end their registrations.
    pub fn close(&mut self, all: bool, mut deregister: impl FnMut(RemoteKey)) {
        self.open.retain(|chunk| {
            let stays = !all && chunk.missing > 0;
            if let Some(key) = chunk.key.filter(|_| !stays) {
                deregister(key);
            }
            stays
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_count_only_for_the_chunk_that_they_lie_in() {
        let admits = |(offset, len)| {
            let mut pipeline = Pipeline::new(0..300);
            pipeline.open(0..100, None);
            pipeline.open(100..200, None);
            pipeline.announce(100, 70, 310).unwrap();
            // The last ten bytes are of a GET that was refused.
            pipeline.announce(offset, len, 240).is_some()
        };
        assert!([(0, 100), (99, 1), (170, 30), (300, 10)].into_iter().all(admits));
        assert!(![(0, 101), (99, 2), (100, 31), (200, 100), (300, 11)].into_iter().any(admits));
    }
}
