//! The real [`Monitor`]: a thread that reads userfaultfd.
//!
//! Whoever unmaps watched memory waits for that thread, perhaps with malloc's lock or the engine's.
//! So it takes no lock, and neither allocates nor frees. It only queues addresses for the cache.
//!
//! Mappings are watched whole. Watching a part would split the mapping, which uses up
//! the process's quota of them and makes a later `mremap` of the whole fail.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::thread::JoinHandle;

use crossbeam_queue::ArrayQueue;
use estafet_mca::Settings;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use crate::Monitor;
use crate::kernel::reports_every_change;
use crate::maps::{Mapping, Spans, around};
use crate::params::LEAVE_PINNED;
use crate::userfault::{Change, Probed, Userfault};

/// When more changes than this wait, all addresses count as changed.
const QUEUED_CHANGES: usize = 1024;
/// Memory that cannot be watched is looked up again after this many requests for such memory.
const REFUSALS_PER_LOOK: u32 = 256;

/// SeqCst throughout, between `read_events` and `apply_changes`.
struct Shared {
    changes: ArrayQueue<Change>,
    overflowed: AtomicBool,
    /// Up from before an event is read until it is queued: its thread goes on in between.
    reading: AtomicBool,
    stop: OwnedFd,
}

struct Running {
    userfault: Option<Arc<Userfault>>,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    watched: Spans,
    /// Where one mapping ended and the next began, when we last read the list. A probe cannot span two.
    boundaries: BTreeSet<usize>,
    unwatchable: Spans,
    refusals: u32,
    forks: u64,
}

/// Watches private anonymous memory, or nothing at all.
pub struct Watcher(Option<Running>);

impl Watcher {
    /// One that watches nothing, so that nothing is cached.
    pub const DISABLED: Self = Self(None);

    /// As `mpi_leave_pinned` says. It is an error only if the user has asked for what cannot be had.
    pub fn new(settings: &Settings) -> io::Result<Self> {
        match settings.get(&LEAVE_PINNED) {
            Some(false) => Ok(Self::DISABLED),
            Some(true) => Self::start(),
            None if reports_every_change() => Self::start().or(Ok(Self::DISABLED)),
            None => Ok(Self::DISABLED),
        }
    }

    /// Whether it can watch anything.
    pub fn is_watching(&self) -> bool {
        self.0.is_some()
    }

    /// Starts the thread.
    pub fn start() -> io::Result<Self> {
        let userfault = Arc::new(Userfault::open()?);
        let started = Arc::new(Barrier::new(2));
        let changes = ArrayQueue::new(QUEUED_CHANGES);
        let stop = eventfd(0, EventfdFlags::CLOEXEC)?;
        let shared = Arc::new(Shared { changes, overflowed: false.into(), reading: false.into(), stop });
        let theirs = (Arc::clone(&userfault), Arc::clone(&shared), Arc::clone(&started));
        let thread = estafet_sys::spawn_with_signals_blocked("estafet-rcache", move || {
            read_events(theirs.0, &theirs.1, &theirs.2)
        })?;
        // A thread allocates as it starts.
        started.wait();
        let (watched, boundaries, unwatchable, refusals) = Default::default();
        let userfault = Some(userfault);
        let thread = Some(thread);
        let forks = estafet_sys::forks();
        Ok(Self(Some(Running { userfault, shared, thread, watched, boundaries, unwatchable, refusals, forks })))
    }
}

fn read_events(userfault: Arc<Userfault>, shared: &Shared, started: &Barrier) {
    started.wait();
    loop {
        let mut ready = [PollFd::new(&*userfault, PollFlags::IN), PollFd::new(&shared.stop, PollFlags::IN)];
        // An interruption is an early return like any other.
        let _ = poll(&mut ready, None);
        if !ready[1].revents().is_empty() {
            return;
        }
        shared.reading.store(true, SeqCst);
        while let Some(change) = userfault.next() {
            if shared.changes.push(change).is_err() {
                shared.overflowed.store(true, SeqCst);
            }
        }
        shared.reading.store(false, SeqCst);
    }
}

impl Running {
    fn userfault(&self) -> &Userfault {
        self.userfault.as_ref().expect("it is there until the end")
    }

    fn unwatch_all(&mut self) {
        self.boundaries.clear();
        // It is refused where the memory has gone meanwhile.
        for span in self.watched.take() {
            _ = self.userfault().unwatch(&span);
        }
    }

    /// Asks the kernel about a range that we believe to be watched.
    #[inline]
    fn probe(&self, range: &Range<usize>) -> Probed {
        let page = rustix::param::page_size();
        let mut start = range.start / page * page;
        let end = range.end.next_multiple_of(page);
        for &boundary in self.boundaries.range(start + 1..end).chain([&end]) {
            match self.userfault().probe(&(start..boundary)) {
                Probed::Watched => start = boundary,
                other => return other,
            }
        }
        Probed::Watched
    }

    /// Reads which mappings hold `range`. Those that are not watched are new to us, whatever we had cached there.
    #[cold]
    fn read_mappings(&mut self, range: &Range<usize>, mut changed: impl FnMut(Range<usize>)) -> Vec<Mapping> {
        let Some(mappings) = around(range) else {
            self.watched.remove(range);
            changed(range.clone());
            return Vec::new();
        };
        for Mapping { range, .. } in &mappings {
            self.boundaries.extract_if(range.clone(), |_| true).for_each(drop);
            self.boundaries.extend([range.start, range.end]);
            if self.userfault().probe(range) != Probed::Watched {
                self.watched.remove(range);
                changed(range.clone());
            }
        }
        mappings
    }

    fn watch_anew(&mut self, range: &Range<usize>, mut changed: impl FnMut(Range<usize>)) -> Option<()> {
        let mappings = self.read_mappings(range, &mut changed);
        let whole = mappings.first()?.range.start..mappings.last()?.range.end;
        if mappings.iter().any(|mapping| !mapping.is_anonymous) || self.userfault().watch(&whole).is_err() {
            self.unwatchable.add(whole);
            return None;
        }
        // Another thread may have replaced a part of them meanwhile, though not `range` itself.
        for mapping in around(range)? {
            self.watched.add(mapping.range);
        }
        Some(())
    }
}

impl Monitor for Watcher {
    fn watch(&mut self, range: Range<usize>, changed: impl FnMut(Range<usize>)) -> bool {
        let Some(running) = &mut self.0 else { return false };
        if running.watched.covers(&range) {
            return true;
        }
        if running.unwatchable.covers(&range) {
            running.refusals += 1;
            if running.refusals < REFUSALS_PER_LOOK {
                return false;
            }
            (running.unwatchable, running.refusals) = Default::default();
        }
        running.watch_anew(&range, changed).is_some()
    }

    #[inline]
    fn apply_changes(&mut self, wanted: Option<&Range<usize>>, mut changed: impl FnMut(Range<usize>)) -> bool {
        let Some(running) = &mut self.0 else { return true };
        // The kernel, the thread and the queue are asked in the order in which a change passes them.
        let wanted = wanted.filter(|range| running.watched.covers(range));
        let probed = match wanted {
            Some(range) => running.probe(range),
            None if running.userfault().is_changing() => Probed::Changing,
            None => Probed::Watched,
        };
        let is_settled = probed != Probed::Changing && !running.shared.reading.load(SeqCst);
        while let Some(Change { range, is_unmapped }) = running.shared.changes.pop() {
            if is_unmapped {
                running.watched.remove(&range);
                running.boundaries.extract_if(range.start + 1..range.end, |_| true).for_each(drop);
            }
            changed(range);
        }
        // Before Linux 5.12, a write after a fork moves the parent off its pinned page.
        let has_forked = std::mem::replace(&mut running.forks, estafet_sys::forks()) != running.forks;
        if has_forked || (running.shared.overflowed.load(SeqCst) && running.shared.overflowed.swap(false, SeqCst)) {
            running.unwatch_all();
            changed(0..usize::MAX);
        }
        if let Some(range) = wanted.filter(|range| probed == Probed::Doubtful && running.watched.covers(range)) {
            running.read_mappings(range, changed);
        }
        is_settled
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // A child that no fork handler has seen may hold the descriptor open.
        self.unwatch_all();
        // The thread closes the descriptor, which unblocks every thread that waits on an event, before it frees anything.
        self.userfault = None;
        let _ = rustix::io::write(&self.shared.stop, &1u64.to_ne_bytes());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
