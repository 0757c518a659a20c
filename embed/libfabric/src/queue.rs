//! Completion queues. One grows as needed, and keeps failures in their order among the successes.

use std::collections::VecDeque;
use std::ffi::CString;
use std::time::Duration;

use estafet_progress::BiasedLock;
use estafet_sys::fabric::FI_EAVAIL;

use crate::driver::Driver;
use crate::{Code, Result};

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

pub struct Fault {
    pub code: Code,
    /// The bytes that a truncated message has lost.
    pub overflow: usize,
    pub words: CString,
}

#[derive(Default)]
struct State {
    entries: VecDeque<(Entry, Option<Box<Fault>>)>,
    /// The next reader returns at once for it, and those that are waiting for a change in the count.
    is_signalled: bool,
    signals: u64,
    /// The words of the last fault, which a reader may have been lent.
    lent: CString,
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
    pub fn push(&self, entry: Entry, fault: Option<Box<Fault>>) {
        self.state.lock().entries.push_back((entry, fault));
        self.driver.ring();
    }

    /// Polls, and hands `take` up to `most` successes, each with its index.
    #[inline]
    pub fn read(&self, most: usize, mut take: impl FnMut(usize, &Entry)) -> Result<usize> {
        self.driver.poll(|| self.state.lock().entries.is_empty());
        let (entries, mut taken) = (&mut self.state.lock().entries, 0);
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

    /// Hands `take` the oldest failure. Its words last until the next one is read.
    pub fn read_fault(&self, take: impl FnOnce(&Entry, &Fault)) -> Result<usize> {
        let mut state = self.state.lock();
        let at = state.entries.iter().position(|(_, fault)| fault.is_some()).ok_or(Code::AGAIN)?;
        let Some((entry, Some(fault))) = state.entries.remove(at) else { unreachable!("it was just found") };
        take(&entry, &fault);
        state.lent = fault.words;
        Ok(1)
    }

    fn has_news(&self) -> bool {
        let state = self.state.lock();
        state.is_signalled || !state.entries.is_empty()
    }

    /// Returns true when there has been an entry, and false at a signal or when the time has run out.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<bool> {
        let signals = self.state.lock().signals;
        let has_ended = self.driver.wait(timeout, || self.has_news() || self.state.lock().signals != signals)?;
        let mut state = self.state.lock();
        let is_signalled = state.is_signalled || state.signals != signals;
        state.is_signalled &= !state.entries.is_empty();
        Ok(has_ended && !is_signalled)
    }

    pub fn try_wait(&self) -> Result<()> {
        self.driver.try_wait(|| self.has_news()).inspect_err(|_| self.state.lock().is_signalled = false)
    }

    pub fn signal(&self) -> Result<()> {
        self.driver.descriptor()?;
        let mut state = self.state.lock();
        (state.is_signalled, state.signals) = (true, state.signals + 1);
        drop(state);
        self.driver.ring();
        Ok(())
    }
}
