//! How long payloads move when traffic goes one way, so that there are no exchange buffers.
//!
//! The rule is a string move into the ring. On some processors, and at some distances, streaming stores or CMA are much
//! faster, and the distance can change while a job runs. So they get rare trials, for each peer and size, and replace
//! the rule only if they beat it clearly. The sender chooses its stores, and the receiver of a rendezvous chooses among
//! the ring, CMA by both ends, and CMA by itself.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use estafet_btl::{Full, Payload, Split};

use crate::selector::Selector;

/// Below this, plain stores win at any distance.
pub const LONG_FRAME: usize = 1 << 10;
/// A message that both ends copy is split at a multiple of this.
const SPLIT_UNIT: usize = 4096;

const PLAIN: usize = 0;
const STREAMING: usize = 1;
/// The writer's clock misses that streamed bytes come to the reader from memory: more slowly, and later.
const STORE_PENALTIES: [(f32, Duration); 2] = [(1.0, Duration::ZERO), (1.6, Duration::from_nanos(150))];
/// A timing takes a fence and two looks at the clock.
const FRAMES_PER_SAMPLE: u32 = 16;
/// This much time counts as a frame, so that a ring that is seldom used does not keep an old choice.
const MICROS_PER_FRAME: u128 = 10;
/// Frames of up to 2, 4 and 16 KiB, longer ones, and packed ones.
const FRAME_CLASSES: usize = 5;

const RING: usize = 0;
const HALVES: usize = 1;
const GET: usize = 2;
/// The receiver's clock misses that CMA leaves lines of one end's buffer in the other's cache, for the program to fetch
/// back.
const METHOD_PENALTIES: [f32; 3] = [1.0, 1.4, 1.4];
/// Messages below 32 KiB, and each fourfold of that.
const MESSAGE_CLASSES: usize = 6;
/// A batch that does not end by itself is sampled after this many messages.
const MESSAGES_PER_BATCH: u32 = 64;

fn cost(time: Duration, bytes: usize) -> f32 {
    time.as_secs_f32() / bytes as f32
}

/// The choice of stores for one class of frames.
pub struct Stores {
    selector: Selector<2>,
    last_sample: Instant,
    frames_since: u32,
}

impl Stores {
    /// Calls `write` for a frame of `len` bytes, with whether it is to stream.
    #[inline(always)]
    pub fn choose_and_time(&mut self, len: usize, write: impl FnOnce(bool) -> Result<(), Full>) -> Result<(), Full> {
        let began = (self.selector.is_trial() || self.frames_since + 1 >= FRAMES_PER_SAMPLE).then(Instant::now);
        write(self.selector.current() == STREAMING)?;
        self.frames_since = self.frames_since.saturating_add(1);
        if let Some(began) = began {
            // It orders nothing: plain stores have to land before the clock is read.
            fence(SeqCst);
            let took = began.elapsed();
            let pause = began - std::mem::replace(&mut self.last_sample, began);
            let work = u32::try_from(pause.as_micros() / MICROS_PER_FRAME).unwrap_or(u32::MAX);
            let (factor, delay) = STORE_PENALTIES[self.selector.current()];
            self.selector.record(cost(took + delay, len) * factor, work.max(std::mem::take(&mut self.frames_since)));
        }
        Ok(())
    }
}

/// Messages from the peer whose transfers overlap, and which are therefore timed together.
struct Batch {
    began: Instant,
    /// The class and the method of the latest message, and how many in a row have been like it.
    kind: (usize, usize),
    alike: u32,
    /// Whether all of its messages are.
    is_uniform: bool,
    pending: u32,
    arrived: u32,
    bytes: usize,
}

/// What has been learnt about one peer.
pub struct Timings {
    stores: [Stores; FRAME_CLASSES],
    methods: [Selector<3>; MESSAGE_CLASSES],
    batch: Option<Batch>,
}

impl Timings {
    pub fn new() -> Self {
        let last_sample = Instant::now();
        let stores = std::array::from_fn(|_| Stores { selector: Selector::new(PLAIN), last_sample, frames_since: 0 });
        Self { stores, methods: std::array::from_fn(|_| Selector::new(RING)), batch: None }
    }

    pub fn stores_for(&mut self, payload: &Payload<'_>) -> &mut Stores {
        let class = match payload {
            Payload::Bytes(bytes) => [2 << 10, 4 << 10, 16 << 10].partition_point(|&bound| bound <= bytes.len()),
            Payload::Packed(..) => FRAME_CLASSES - 1,
        };
        &mut self.stores[class]
    }

    /// Chooses how a matched message of `len` bytes is to come.
    pub fn begin_message(&mut self, len: usize) -> Split {
        let class = ((len / (8 << 10)).max(1).ilog2() as usize / 2).min(MESSAGE_CLASSES - 1);
        let kind = (class, self.methods[class].current());
        let new =
            || Batch { began: Instant::now(), kind, alike: 0, is_uniform: true, pending: 0, arrived: 0, bytes: 0 };
        let batch = self.batch.get_or_insert_with(new);
        if batch.kind != kind {
            *batch = Batch { kind, alike: 0, is_uniform: false, ..*batch };
        }
        batch.pending += 1;
        batch.alike = batch.alike.saturating_add(1);
        let split = match kind.1 {
            HALVES => Split::new(len - len / 2 / SPLIT_UNIT * SPLIT_UNIT, true),
            GET => Split::new(len, false),
            _ => Split::default(),
        };
        split.timed()
    }

    /// Such a message is here.
    pub fn end_message(&mut self, len: usize) {
        let Some(batch) = &mut self.batch else { return };
        batch.pending -= 1;
        batch.arrived += 1;
        batch.bytes += len;
        if batch.pending == 0 || batch.arrived == MESSAGES_PER_BATCH {
            let (class, method) = batch.kind;
            if batch.is_uniform && method == self.methods[class].current() {
                self.methods[class].record(cost(batch.began.elapsed(), batch.bytes) * METHOD_PENALTIES[method], 1);
            }
            let is_uniform = batch.alike >= batch.pending;
            let next = Batch { began: Instant::now(), is_uniform, arrived: 0, bytes: 0, ..*batch };
            self.batch = (next.pending > 0).then_some(next);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pipeline_that_never_drains_is_still_timed_after_an_odd_message() {
        let mut timings = Timings::new();
        timings.begin_message(1 << 20);
        timings.begin_message(16 << 20);
        let step = |_| {
            timings.end_message(1 << 20);
            timings.begin_message(1 << 20)
        };
        let splits: Vec<_> = (0..40_000).map(step).collect();
        assert!(splits.iter().any(|split| split.put) && splits.iter().any(|split| split.get == 1 << 20));
    }
}
