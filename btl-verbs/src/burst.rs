//! Which sends are posted at once, and which are staged to share a doorbell.
//!
//! A burst is a run of sends on one link with no poll or flush between them. Its first frame is posted at once. The
//! others are staged only if the last bursts have been followed by a poll within moments, so that a program which
//! computes after its sends has them under way meanwhile.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::ibv::{LONGEST_LIST, Operation, Span};

/// How many bursts in a row must end promptly before the next is staged. It grows with each that is staged in vain.
const FEWEST_PROMPT_BURSTS: u32 = 2;
const MOST_PROMPT_BURSTS: u32 = 1 << 12;

pub struct Burst {
    /// The index of its link, while one is under way.
    link: Option<usize>,
    /// Only its second and later frames read the clock.
    last_send: Option<Instant>,
    longest_gap: Duration,
    prompt_bursts: u32,
    needed: u32,
}

impl Burst {
    pub fn new(longest_gap: Duration) -> Self {
        Self { link: None, last_send: None, longest_gap, prompt_bursts: 0, needed: FEWEST_PROMPT_BURSTS }
    }

    /// Whether a frame on `link` would go on with the burst that is under way.
    #[inline(always)]
    pub fn is_on(&self, link: usize) -> bool {
        self.link == Some(link)
    }

    /// Whether the frames after a burst's first are staged.
    #[inline(always)]
    pub fn is_staging(&self) -> bool {
        self.prompt_bursts >= self.needed
    }

    /// Counts a frame of the burst under way, or the first of a new one, and says whether to stage it.
    #[inline(always)]
    pub fn add_frame(&mut self, link: usize, now: impl FnOnce() -> Instant) -> bool {
        if self.link.replace(link).is_none() {
            return false;
        }
        let now = now();
        if self.last_send.replace(now).is_some_and(|last| now - last >= self.longest_gap) {
            self.note_delay();
        }
        self.is_staging()
    }

    #[inline(always)]
    pub fn end(&mut self, now: impl FnOnce() -> Instant) {
        self.link = None;
        match self.last_send.take() {
            Some(last) if now() - last >= self.longest_gap => self.note_delay(),
            Some(_) => self.prompt_bursts = self.prompt_bursts.saturating_add(1),
            None => {}
        }
    }

    fn note_delay(&mut self) {
        if self.is_staging() {
            self.needed = (4 * self.needed).min(MOST_PROMPT_BURSTS);
        }
        self.prompt_bursts = 0;
    }
}

enum Data {
    /// A range of the list's own bytes.
    Inline(Range<usize>),
    Slot(Span),
}

/// The staged work requests. They are all for one link.
#[derive(Default)]
pub struct Staged {
    pub link: usize,
    requests: Vec<(u64, Data)>,
    bytes: Vec<u8>,
    /// One of them holds something, so the last must be signalled.
    pub needs_signal: bool,
    /// How many have been staged and posted before these.
    posted: u64,
}

impl Staged {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.requests.len() == LONGEST_LIST
    }

    /// Which of all the frames ever staged are still here.
    pub fn range(&self) -> Range<u64> {
        self.posted..self.posted + self.requests.len() as u64
    }

    /// `operation` is a send.
    pub fn push(&mut self, id: u64, operation: Operation<'_>) {
        let data = match operation {
            Operation::Inline(parts) => {
                let start = self.bytes.len();
                parts.into_iter().for_each(|part| self.bytes.extend_from_slice(part));
                Data::Inline(start..self.bytes.len())
            }
            Operation::Send(span) => Data::Slot(span),
            _ => unreachable!("only frames are staged"),
        };
        self.requests.push((id, data));
    }

    pub fn requests(&self) -> impl ExactSizeIterator<Item = (u64, Operation<'_>)> + DoubleEndedIterator {
        self.requests.iter().map(|(id, data)| match data {
            Data::Inline(range) => (*id, Operation::Inline([&self.bytes[range.clone()], &[]])),
            Data::Slot(span) => (*id, Operation::Send(*span)),
        })
    }

    pub fn clear(&mut self) {
        self.posted = self.range().end;
        self.requests.clear();
        self.bytes.clear();
        self.needs_signal = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GAP: Duration = Duration::from_micros(20);

    /// Sends eight frames back to back, polls after `pause`, and returns how many were staged.
    fn staged(burst: &mut Burst, pause: Duration) -> usize {
        let now = Instant::now();
        let count = (0..8).filter(|_| burst.add_frame(0, || now)).count();
        burst.end(|| now + pause);
        count
    }

    #[test]
    fn only_a_program_that_polls_after_its_bursts_has_them_staged() {
        let mut burst = Burst::new(GAP);
        assert_eq!([GAP; 3].map(|pause| staged(&mut burst, pause)), [0; 3]);
        assert_eq!([GAP / 2; 4].map(|pause| staged(&mut burst, pause)), [0, 0, 7, 7]);
        assert_eq!(staged(&mut burst, GAP), 7);
        assert_eq!((0..20).take_while(|_| staged(&mut burst, GAP / 2) == 0).count(), 8);
    }

    #[test]
    fn with_no_gap_allowed_nothing_is_staged() {
        let mut burst = Burst::new(Duration::ZERO);
        assert_eq!([Duration::ZERO; 4].map(|pause| staged(&mut burst, pause)), [0; 4]);
    }
}
