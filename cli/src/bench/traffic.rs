//! One rank's messages of one length: where their buffers come from, and the check of their bytes.

use estafet::{Communicator, Request, Result};

use super::Options;
use super::pool::Pool;

const TAG: u32 = 0;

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

/// Between two ranks, receives must end in the order of their starts.
pub struct Traffic<'a> {
    pub world: &'a Communicator,
    pub rank: usize,
    pub size: usize,
    send_buffers: Pool<u8>,
    receive_buffers: Pool<u8>,
    sends: Vec<Request<u8>>,
    receives: Vec<(usize, Request<u8>)>,
    checker: Option<Checker>,
}

impl<'a> Traffic<'a> {
    pub fn new(world: &'a Communicator, len: usize, options: &Options) -> Self {
        let size = world.size();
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
        let bytes = self.send_buffers.next();
        if let Some(checker) = &mut self.checker {
            checker.stamp(to, bytes);
        }
        self.world.send(to, TAG, bytes)
    }

    pub fn recv(&mut self, from: usize) -> Result<()> {
        let bytes = self.receive_buffers.next();
        self.world.recv(from, TAG, bytes)?;
        if let Some(checker) = &mut self.checker {
            checker.verify(from, bytes);
        }
        Ok(())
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
            self.receive_buffers.give_back(bytes);
        }
        self.sends.drain(..).try_for_each(|request| request.wait().map(|(bytes, _)| self.send_buffers.give_back(bytes)))
    }

    pub fn sendrecv(&mut self, to: usize, from: usize) -> Result<()> {
        self.isend(to, TAG)?;
        self.recv(from)?;
        self.finish()
    }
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
