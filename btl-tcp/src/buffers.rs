//! A pool of buffers. A socket holds one only while it has bytes in it. So a quiet peer costs none, and the
//! same few stay in cache.

/// The most that is staged for one write, or taken by one read.
pub const CAPACITY: usize = 128 << 10;
/// The kernel copies with `rep movsb`, which on AMD's Zen runs several times slower when the target
/// lies up to 31 bytes further into its page than the source. Copies between like offsets in a
/// cache line are safe from that.
pub const LINE: usize = 64;
const MOST_SPARE: usize = 8;

/// A queue of bytes.
#[derive(Default)]
pub struct Buffer {
    /// Add to its end freely.
    pub bytes: Vec<u8>,
    start: usize,
}

impl Buffer {
    #[inline(always)]
    pub fn queued(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.bytes.len() - self.start
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    pub fn consume(&mut self, len: usize) {
        self.start += len;
    }

    /// Moves what is queued to the first whole cache line, if that frees more than it moves.
    #[inline]
    pub fn compact(&mut self) {
        let line = self.bytes.as_ptr().addr().wrapping_neg() % LINE;
        if self.start >= line + self.len() {
            self.bytes.drain(line..self.start);
            self.start = line;
        }
    }
}

#[derive(Default)]
pub struct Buffers(Vec<Buffer>);

impl Buffers {
    /// Gives `place` memory, unless it has some.
    #[inline(always)]
    pub fn acquire(&mut self, place: &mut Buffer) {
        if place.bytes.capacity() == 0 {
            *place = self.0.pop().unwrap_or_else(fresh);
        }
    }

    /// Takes back the memory of `place`, if nothing is queued there.
    #[inline]
    pub fn release(&mut self, place: &mut Buffer) {
        if place.is_empty() && place.bytes.capacity() > 0 {
            place.compact();
            let buffer = std::mem::take(place);
            if self.0.len() < MOST_SPARE {
                self.0.push(buffer);
            }
        }
    }
}

#[cold]
fn fresh() -> Buffer {
    let mut bytes = Vec::with_capacity(CAPACITY + 4 * LINE);
    bytes.resize(LINE, 0);
    let mut buffer = Buffer { bytes, start: LINE };
    buffer.compact();
    buffer
}
