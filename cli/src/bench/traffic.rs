//! One rank's messages of one length: where their buffers come from, and the check of their bytes.

use std::collections::VecDeque;

use estafet::{Communicator, Request, Result};

use super::Options;

const TAG: u32 = 0;
/// As four of them, it is a plain `f32`.
const FILLER: u8 = 0x3f;
const MOST_BUFFERS: usize = 1 << 18;

/// Buffers that are not in use, the latest last.
struct Pool {
    buffers: VecDeque<Vec<u8>>,
    len: usize,
    /// Whether to take the least recently used buffer.
    rotates: bool,
}

impl Pool {
    fn new(len: usize, off_cache: Option<(usize, usize)>) -> Self {
        let (cache, padded) = off_cache.map_or((0, len), |(cache, line)| (cache, len + 2 * line));
        let buffer = |_| {
            let mut buffer = vec![FILLER; padded];
            buffer.truncate(len);
            buffer
        };
        let count = (2 * cache / padded.max(1)).min(MOST_BUFFERS) + 1;
        Self { buffers: (0..count).map(buffer).collect(), len, rotates: off_cache.is_some() }
    }

    fn take(&mut self) -> Vec<u8> {
        let buffer = if self.rotates { self.buffers.pop_front() } else { self.buffers.pop_back() };
        buffer.unwrap_or_else(|| vec![FILLER; self.len])
    }

    fn next(&mut self) -> &mut [u8] {
        if self.rotates {
            self.buffers.rotate_left(1);
        }
        self.latest()
    }

    fn latest(&mut self) -> &mut [u8] {
        self.buffers.back_mut().expect("blocking calls come while no request has a buffer")
    }
}

/// Gives each message bytes of its own, by its sender, its receiver and its number between them.
struct Checker {
    rank: usize,
    /// By peer.
    sent: Vec<u32>,
    received: Vec<u32>,
    defects: u64,
}

fn bytes_of(from: usize, to: usize, count: &mut u32) -> fastrand::Rng {
    *count = count.wrapping_add(1);
    fastrand::Rng::with_seed((from as u64) << 48 | (to as u64) << 32 | u64::from(*count))
}

impl Checker {
    fn stamp(&mut self, to: usize, bytes: &mut [u8]) {
        bytes_of(self.rank, to, &mut self.sent[to]).fill(bytes);
    }

    fn verify(&mut self, from: usize, bytes: &[u8]) {
        let mut expected = vec![0; bytes.len()];
        bytes_of(from, self.rank, &mut self.received[from]).fill(&mut expected);
        self.defects += bytes.iter().zip(expected).filter(|&(&byte, expected)| byte != expected).count() as u64;
    }
}

/// Messages among the first `size` ranks. Between two of them, receives must end in the order of their starts.
pub struct Traffic<'a> {
    pub world: &'a Communicator,
    pub rank: usize,
    pub size: usize,
    send_buffers: Pool,
    receive_buffers: Pool,
    sends: Vec<Request<u8>>,
    receives: Vec<(usize, Request<u8>)>,
    checker: Option<Checker>,
}

impl<'a> Traffic<'a> {
    pub fn new(world: &'a Communicator, size: usize, len: usize, options: &Options) -> Self {
        let rank = world.rank();
        let [send_buffers, receive_buffers] = [(); 2].map(|()| Pool::new(len, options.off_cache));
        let checker = options.check.then(|| Checker { rank, sent: vec![0; size], received: vec![0; size], defects: 0 });
        Self { world, rank, size, send_buffers, receive_buffers, sends: Vec::new(), receives: Vec::new(), checker }
    }

    /// The wrong bytes so far, if they are looked for.
    pub fn defects(&self) -> Option<u64> {
        self.checker.as_ref().map(|checker| checker.defects)
    }

    pub fn send(&mut self, to: usize) -> Result<()> {
        send(self.world, &mut self.checker, to, self.send_buffers.next())
    }

    /// Sends on the buffer that was received last.
    pub fn relay(&mut self, to: usize) -> Result<()> {
        send(self.world, &mut self.checker, to, self.receive_buffers.latest())
    }

    pub fn recv(&mut self, from: usize) -> Result<()> {
        let bytes = self.receive_buffers.next();
        self.world.recv(from, TAG, bytes)?;
        if let Some(checker) = &mut self.checker {
            checker.verify(from, bytes);
        }
        Ok(())
    }

    /// Adds the numbers that were received last to those that were sent last.
    pub fn add(&mut self) {
        for (sum, term) in
            self.send_buffers.latest().as_chunks_mut().0.iter_mut().zip(self.receive_buffers.latest().as_chunks().0)
        {
            *sum = (f32::from_ne_bytes(*sum) + f32::from_ne_bytes(*term)).to_ne_bytes();
        }
    }

    pub fn isend(&mut self, to: usize, tag: u32) -> Result<()> {
        let mut bytes = self.send_buffers.take();
        if let Some(checker) = &mut self.checker {
            checker.stamp(to, &mut bytes);
        }
        self.world.isend(to, tag, bytes).map(|request| self.sends.push(request))
    }

    pub fn irecv(&mut self, from: usize, tag: u32) -> Result<()> {
        self.world.irecv(from, tag, self.receive_buffers.take()).map(|request| self.receives.push((from, request)))
    }

    /// For receives that were started in the reverse of their messages' order.
    pub fn reverse_receives(&mut self) {
        self.receives.reverse();
    }

    /// Waits for all that has been started.
    pub fn finish(&mut self) -> Result<()> {
        for (from, request) in self.receives.drain(..) {
            let (bytes, _) = request.wait()?;
            if let Some(checker) = &mut self.checker {
                checker.verify(from, &bytes);
            }
            self.receive_buffers.buffers.push_back(bytes);
        }
        self.sends
            .drain(..)
            .try_for_each(|request| request.wait().map(|(bytes, _)| self.send_buffers.buffers.push_back(bytes)))
    }

    pub fn sendrecv(&mut self, to: usize, from: usize) -> Result<()> {
        self.isend(to, TAG)?;
        self.recv(from)?;
        self.finish()
    }
}

fn send(world: &Communicator, checker: &mut Option<Checker>, to: usize, bytes: &mut [u8]) -> Result<()> {
    if let Some(checker) = checker {
        checker.stamp(to, bytes);
    }
    world.send(to, TAG, bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_byte_and_a_stale_message_are_defects() {
        let [mut sender, mut receiver] =
            [0, 1].map(|rank| Checker { rank, sent: vec![0; 2], received: vec![0; 2], defects: 0 });
        let mut bytes = [0; 1000];
        sender.stamp(1, &mut bytes);
        bytes[999] ^= 1;
        receiver.verify(0, &bytes);
        assert_eq!(receiver.defects, 1);
        receiver.verify(0, &bytes);
        assert!(receiver.defects > 950);
    }
}
