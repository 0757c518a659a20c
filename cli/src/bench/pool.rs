//! The buffers of one length that a benchmark goes through.

use std::collections::VecDeque;

/// So that every page of a buffer has been written.
const FILLER: u8 = 0x3f;
const MOST_BUFFERS: usize = 1 << 18;

/// Buffers that are not in use, the latest last.
pub struct Pool<T> {
    buffers: VecDeque<Vec<T>>,
    len: usize,
    /// Whether to take the least recently used buffer.
    rotates: bool,
}

impl<T: From<u8> + Clone> Pool<T> {
    /// Each has `len` elements. `off_cache` gives the bytes of a cache that they are to miss, and of its lines.
    pub fn new(len: usize, off_cache: Option<(usize, usize)>) -> Self {
        let (cache, line) = off_cache.unwrap_or_default();
        let padded = len + 2 * line / size_of::<T>();
        let buffer = |_| {
            let mut buffer = vec![T::from(FILLER); padded];
            buffer.truncate(len);
            buffer
        };
        let count = (2 * cache / (padded * size_of::<T>()).max(1)).min(MOST_BUFFERS) + 1;
        Self { buffers: (0..count).map(buffer).collect(), len, rotates: off_cache.is_some() }
    }

    pub fn take(&mut self) -> Vec<T> {
        let buffer = if self.rotates { self.buffers.pop_front() } else { self.buffers.pop_back() };
        buffer.unwrap_or_else(|| vec![T::from(FILLER); self.len])
    }

    pub fn give_back(&mut self, buffer: Vec<T>) {
        self.buffers.push_back(buffer);
    }

    /// For a blocking call.
    pub fn next(&mut self) -> &mut [T] {
        if self.rotates {
            self.buffers.rotate_left(1);
        }
        self.buffers.back_mut().expect("blocking calls come while no request has a buffer")
    }
}
