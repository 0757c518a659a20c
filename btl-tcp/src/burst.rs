//! Which sends are written at once, and which are staged to share a system call.
//!
//! A burst is a run of sends to one peer with no pause and no flush between them. Its first frame
//! is written at once. The others are staged, since the program is plainly about to send more.
//! One that turns out to compute after its bursts gets more of its frames written at once.

use std::time::{Duration, Instant};

/// About what a write costs. A program that sends less often than this gains little from staging.
const PAUSE: Duration = Duration::from_micros(10);
/// A burst that goes on is written this often.
const LONGEST_STAGING: Duration = Duration::from_micros(100);
const MOST_AT_ONCE: u32 = 16;

pub struct Burst {
    /// The number of the flush that it follows.
    epoch: u64,
    frames: u32,
    at_once: u32,
    last_send: Instant,
    staged_since: Option<Instant>,
}

impl Burst {
    pub fn new(now: Instant) -> Self {
        Self { epoch: 0, frames: 0, at_once: 1, last_send: now, staged_since: None }
    }

    /// Counts a frame, and says whether it may be staged.
    #[inline(always)]
    pub fn may_stage(&mut self, epoch: u64, now: Instant) -> bool {
        let goes_on = self.epoch == epoch && now < self.last_send + PAUSE;
        self.frames = if goes_on { self.frames.saturating_add(1) } else { 1 };
        self.epoch = epoch;
        self.last_send = now;
        self.frames > self.at_once && now < *self.staged_since.get_or_insert(now) + LONGEST_STAGING
    }

    /// The burst goes on after a write that ended `now`, and has left something staged.
    pub fn continued(&mut self, now: Instant) {
        self.last_send = now;
        self.staged_since = Some(now);
    }

    /// All that was staged has been written, in a call from `began` to `ended`.
    #[inline]
    pub fn written(&mut self, began: Instant, ended: Instant) {
        if self.staged_since.take().is_some() {
            let was_left = began >= self.last_send + LONGEST_STAGING;
            self.at_once = if was_left { MOST_AT_ONCE } else { self.at_once.div_ceil(2) };
        }
        self.last_send = ended;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICROSECOND: Duration = Duration::from_micros(1);

    /// Sends `frames` back to back, computes for `pause`, flushes, and returns how many were not staged.
    fn at_once(burst: &mut Burst, now: &mut Instant, frames: usize, pause: Duration) -> usize {
        let epoch = burst.epoch + 1;
        let count = (0..frames).filter(|_| !burst.may_stage(epoch, *now)).count();
        *now += pause;
        burst.written(*now, *now);
        count
    }

    #[test]
    fn a_program_that_computes_after_short_bursts_is_held_up_once() {
        let mut now = Instant::now();
        let mut burst = Burst::new(now);
        assert_eq!([(); 3].map(|()| at_once(&mut burst, &mut now, 3, 500 * MICROSECOND)), [1, 3, 3]);
        assert_eq!([(); 6].map(|()| at_once(&mut burst, &mut now, 64, MICROSECOND)), [16, 8, 4, 2, 1, 1]);
    }

    #[test]
    fn a_pause_ends_a_burst_and_a_long_one_is_not_held_for_long() {
        let now = Instant::now();
        let mut burst = Burst::new(now);
        assert!((0..10).all(|n| !burst.may_stage(1, now + n * PAUSE)));
        let held = (1..1000).take_while(|&n| burst.may_stage(1, now + 9 * PAUSE + n * MICROSECOND)).count();
        assert_eq!(held as u32 * MICROSECOND, LONGEST_STAGING);
    }
}
