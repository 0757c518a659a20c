//! The copy engine: how long payloads move, for each peer and size, by the timings of real transfers.
//!
//! The sender chooses between plain and streaming stores into its ring. The receiver of a
//! rendezvous chooses among that ring, CMA by both ends, and CMA by itself.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use estafet_btl::{Full, Payload, PeerId, Split};

use crate::SmBtl;
use crate::contest::Contest;
use crate::link::Link;

/// Below this, plain stores win at any distance.
pub const LONG_FRAME: usize = 1 << 10;
const PAGE: usize = 4096;

const PLAIN: usize = 0;
const STREAMING: usize = 1;
/// The writer's clock misses that streamed bytes come to the reader from memory: more slowly, and later.
const STORE_HANDICAPS: [(f32, Duration); 2] = [(1.0, Duration::ZERO), (1.4, Duration::from_nanos(150))];
/// A timing takes a fence and two looks at the clock.
const FRAMES_PER_SAMPLE: u32 = 16;
/// This much time counts as a frame, so that a ring that is seldom used does not keep an old choice.
const MICROS_PER_FRAME: u128 = 10;
/// Frames of up to 2, 4 and 16 KiB, longer ones, and packed ones.
const FRAME_CLASSES: usize = 5;
/// A link that has carried this much in long frames may have the whole of its ring.
const WIDEN_AFTER: usize = 4 << 20;

const RING: usize = 0;
const HALVES: usize = 1;
const GET: usize = 2;
/// The receiver's clock misses that the sender's half stays in the sender's cache, for the program to fetch back.
const WAY_HANDICAPS: [f32; 3] = [1.0, 1.2, 1.0];
/// Messages below 32 KiB, and each fourfold of that.
const MESSAGE_CLASSES: usize = 6;
/// A spell that does not end by itself is sampled after this many messages.
const MESSAGES_PER_SPELL: u32 = 64;
/// A sender has a nanosecond for each this many bytes to begin its wait, a few hundredths of their copy.
const BYTES_PER_NANOSECOND_OF_GRACE: usize = 256;
const LONGEST_GRACE: Duration = Duration::from_micros(20);

/// What has been learnt about one peer.
pub struct Timings {
    /// Each with the time of its last sample, and the frames since.
    stores: [(Contest<2>, Instant, u32); FRAME_CLASSES],
    carried: usize,
    ways: [Contest<3>; MESSAGE_CLASSES],
    spell: Option<Spell>,
}

/// A time during which messages from the peer are under way. They overlap, so they are timed together.
struct Spell {
    began: Instant,
    /// The class and the way of the latest message, and how many in a row have been like it.
    kind: (usize, usize),
    alike: u32,
    /// Whether all of its messages are.
    is_pure: bool,
    pending: u32,
    arrived: u32,
    bytes: usize,
}

impl Timings {
    /// The first guess is streaming if the peer `is_far`, by the topology.
    pub fn new(is_far: bool) -> Self {
        let stores = std::array::from_fn(|_| (Contest::new(if is_far { STREAMING } else { PLAIN }), Instant::now(), 0));
        Self { stores, carried: 0, ways: std::array::from_fn(|_| Contest::new(RING)), spell: None }
    }

    fn begin(&mut self, len: usize) -> Split {
        let class = ((len / (8 << 10)).max(1).ilog2() as usize / 2).min(MESSAGE_CLASSES - 1);
        let kind = (class, self.ways[class].current());
        let fresh = || Spell { began: Instant::now(), kind, alike: 0, is_pure: true, pending: 0, arrived: 0, bytes: 0 };
        let spell = self.spell.get_or_insert_with(fresh);
        if spell.kind != kind {
            (spell.kind, spell.alike, spell.is_pure) = (kind, 0, false);
        }
        (spell.pending, spell.alike) = (spell.pending + 1, spell.alike.saturating_add(1));
        let (get, put) = match kind.1 {
            HALVES => (len - len / 2 / PAGE * PAGE, true),
            GET => (len, false),
            _ => (0, false),
        };
        Split::new(get, put).timed()
    }

    /// A message that `begin` has split is here.
    pub fn arrived(&mut self, len: usize) {
        let Some(spell) = &mut self.spell else { return };
        (spell.pending, spell.arrived, spell.bytes) = (spell.pending - 1, spell.arrived + 1, spell.bytes + len);
        if spell.pending == 0 || spell.arrived == MESSAGES_PER_SPELL {
            let ((class, way), is_pure) = (spell.kind, spell.alike >= spell.pending);
            if spell.is_pure && way == self.ways[class].current() {
                self.ways[class].record(cost(spell.began.elapsed(), spell.bytes) * WAY_HANDICAPS[way], 1);
            }
            let next = Spell { began: Instant::now(), is_pure, arrived: 0, bytes: 0, ..*spell };
            self.spell = (next.pending > 0).then_some(next);
        }
    }
}

fn cost(time: Duration, bytes: usize) -> f32 {
    time.as_secs_f32() / bytes as f32
}

impl SmBtl {
    /// Sends a frame of at least [`LONG_FRAME`] bytes.
    #[inline(never)]
    pub(crate) fn send_long(
        &mut self,
        peer: PeerId,
        kind: u8,
        header: &[u8],
        payload: Payload<'_>,
    ) -> Result<(), Full> {
        let link = self.links.get_mut(peer.index()).and_then(Option::as_deref_mut).ok_or(Full)?;
        let len = payload.remaining();
        let class = match payload {
            Payload::Bytes(_) => [2 << 10, 4 << 10, 16 << 10].partition_point(|&bound| bound <= len),
            Payload::Packed(..) => FRAME_CLASSES - 1,
        };
        let (contest, sampled, frames) = &mut link.timings.stores[class];
        let kernel = self.streams.unwrap_or(contest.current() == STREAMING).then_some(self.kernel);
        let began =
            (self.streams.is_none() && (contest.is_trial() || *frames + 1 >= FRAMES_PER_SAMPLE)).then(Instant::now);
        link.writer.write_long(kind, header, payload, kernel)?;
        *frames = frames.saturating_add(1);
        if let Some(began) = began {
            // It orders nothing: plain stores have to land before the clock is read.
            fence(SeqCst);
            let (factor, delay) = STORE_HANDICAPS[contest.current()];
            let (took, pause) = (began.elapsed(), began - std::mem::replace(sampled, began));
            let work = u32::try_from(pause.as_micros() / MICROS_PER_FRAME).unwrap_or(u32::MAX);
            contest.record(cost(took + delay, len) * factor, work.max(std::mem::take(frames)));
        }
        link.notify();
        link.timings.carried = link.timings.carried.saturating_add(len);
        if link.timings.carried >= WIDEN_AFTER && self.wide_rings > 0 && self.most_hot > 0 && link.writer.widen() {
            self.wide_rings -= 1;
        }
        Ok(())
    }

    /// How a matched message of `len` bytes is to come from `peer`.
    pub(crate) fn plan(&mut self, peer: PeerId, len: usize) -> Split {
        let (may_attach, is_crowded) = (self.single_copy && len >= PAGE, self.most_hot == 0);
        let Some(link) = self.link(peer).filter(|_| may_attach) else { return Split::default() };
        if !link.cma.works() {
            Split::default()
        } else if is_crowded || !will_help(link, len) {
            Split::new(len, false)
        } else {
            link.timings.begin(len)
        }
    }
}

/// Whether the sender can be counted on. One that computes or sleeps would hold up its share.
fn will_help(link: &Link, len: usize) -> bool {
    link.is_polling() || {
        let grace = Duration::from_nanos((len / BYTES_PER_NANOSECOND_OF_GRACE) as u64).min(LONGEST_GRACE);
        let began = Instant::now();
        std::iter::repeat_with(|| link.is_polling()).take_while(|_| began.elapsed() < grace).any(|polls| polls)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pipeline_that_never_drains_is_still_timed_after_an_odd_message() {
        let mut timings = Timings::new(false);
        [1 << 20, 16 << 20].into_iter().for_each(|len| _ = timings.begin(len));
        let step = |_| {
            timings.arrived(1 << 20);
            timings.begin(1 << 20)
        };
        let splits: Vec<_> = (0..5000).map(step).collect();
        assert!(splits.iter().any(|split| split.put) && splits.iter().any(|split| split.get == 1 << 20));
    }
}
