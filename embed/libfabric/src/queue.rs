//! Completion queues. One grows as needed, and keeps failures in their order among the successes.

use std::collections::VecDeque;
use std::ffi::CString;
use std::time::Instant;

use estafet_progress::BiasedLock;
use estafet_sys::fabric::{FI_EAVAIL, FI_RECV};

use crate::code::{Code, Result};
use crate::driver::Driver;

/// A `fi_cq_tagged_entry`. Each other format is a part of it, from its start.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Entry {
    pub context: usize,
    pub flags: u64,
    pub len: usize,
    pub buffer: usize,
    pub data: u64,
    pub tag: u64,
}

pub struct ErrorEntry {
    pub code: Code,
    /// The bytes that a truncated message has lost.
    pub overflow: usize,
    pub text: CString,
}

#[derive(Default)]
struct State {
    entries: VecDeque<(Entry, Option<Box<ErrorEntry>>)>,
    /// The next reader returns at once for it, and those that are waiting for a change in the count.
    is_signalled: bool,
    signals: u64,
    /// The text of the last error, which a reader may still point to.
    last_text: CString,
}

pub struct Queue {
    pub driver: Driver,
    /// How much of an [`Entry`] its format has.
    pub entry_len: usize,
    /// The version of libfabric's API that its reader speaks.
    pub version: u32,
    state: BiasedLock<State>,
}

impl Queue {
    pub fn new(driver: Driver, entry_len: usize, version: u32) -> Self {
        Self { driver, entry_len, version, state: BiasedLock::new(State::default()) }
    }

    #[inline(always)]
    pub fn push(&self, entry: Entry, error: Option<Box<ErrorEntry>>) {
        self.state.lock().entries.push_back((entry, error));
        self.driver.wake();
    }

    /// Polls, and hands `take` up to `most` successes, each with its index.
    #[inline]
    pub fn read(&self, most: usize, mut take: impl FnMut(usize, &Entry)) -> Result<usize> {
        self.driver.poll(|| self.state.lock().entries.is_empty());
        let entries = &mut self.state.lock().entries;
        let mut taken = 0;
        while let Some((entry, None)) = entries.front().filter(|_| taken < most) {
            take(taken, entry);
            entries.pop_front();
            taken += 1;
        }
        match entries.front() {
            _ if taken > 0 => Ok(taken),
            None => Err(Code::AGAIN),
            Some((_, Some(_))) => Err(Code(FI_EAVAIL as _)),
            Some((_, None)) => Ok(0),
        }
    }

    /// Hands `take` the oldest failure. Its text lasts until the next one is read.
    pub fn read_error(&self, take: impl FnOnce(&Entry, &ErrorEntry)) -> Result<usize> {
        let mut state = self.state.lock();
        let at = state.entries.iter().position(|(_, error)| error.is_some()).ok_or(Code::AGAIN)?;
        let Some((entry, Some(error))) = state.entries.remove(at) else { unreachable!("it was just found") };
        take(&entry, &error);
        state.last_text = error.text;
        Ok(1)
    }

    /// Has the latest entry of the plain receive with this context read next.
    pub fn move_to_front(&self, context: usize) {
        let entries = &mut self.state.lock().entries;
        let is_wanted =
            |(entry, _): &(Entry, _)| entry.context == context && entry.flags & FI_RECV != 0 && entry.buffer == 0;
        if let Some(found) = entries.iter().rposition(is_wanted).and_then(|at| entries.remove(at)) {
            entries.push_front(found);
        }
    }

    fn is_ready(&self) -> bool {
        let state = self.state.lock();
        state.is_signalled || !state.entries.is_empty()
    }

    /// Returns true when there has been an entry, and false at a signal or when the time has run out.
    pub fn wait(&self, deadline: Option<Instant>) -> Result<bool> {
        let signals = self.state.lock().signals;
        let has_ended = self.driver.wait(deadline, || self.is_ready() || self.state.lock().signals != signals)?;
        let mut state = self.state.lock();
        let is_signalled = state.is_signalled || state.signals != signals;
        state.is_signalled &= !state.entries.is_empty();
        Ok(has_ended && !is_signalled)
    }

    pub fn try_wait(&self) -> Result<()> {
        self.driver.try_wait(|| self.is_ready()).inspect_err(|_| self.state.lock().is_signalled = false)
    }

    pub fn signal(&self) -> Result<()> {
        self.driver.descriptor()?;
        let mut state = self.state.lock();
        state.is_signalled = true;
        state.signals += 1;
        drop(state);
        self.driver.wake();
        Ok(())
    }
}
