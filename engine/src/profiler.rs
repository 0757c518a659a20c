//! Timing calls for `estafet profile`.
//!
//! While it is on, the fast paths decline, and each of the others is timed unless it is inside another. Time counts as
//! *waiting* from a poll that finds nothing, with no transfer under way, until a poll finds something or the wait ends.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use estafet_btl::PeerId;
use estafet_inspect::{CallKind, Calls, PeerProfile, RankProfile, Times};
use estafet_pml::Counters;
use estafet_sys::lock;

use crate::state::{Runnable, State};

/// Programs that test in a loop poll millions of times a second, so only one poll in this many is timed. It is prime, so
/// as not to keep step with such a loop.
const POLLS_PER_SAMPLE: u32 = 31;

macro_rules! calls {
    ($($call:ident $kind:ident $name:literal,)*) => {
        /// What time is charged to.
        #[derive(Clone, Copy)]
        pub enum Call { $($call,)* }

        const CALLS: &[(CallKind, &str)] = &[$((CallKind::$kind, $name),)*];
    };
}

calls! {
    Messages Messages "sends, receives and waits",
    Barrier Collectives "MPI_Barrier",
    Bcast Collectives "MPI_Bcast",
    Reduce Collectives "MPI_Reduce",
    Allreduce Collectives "MPI_Allreduce",
    ReduceScatter Collectives "MPI_Reduce_scatter",
    Gather Collectives "MPI_Gather",
    Allgather Collectives "MPI_Allgather",
    Scatter Collectives "MPI_Scatter",
    Alltoall Collectives "MPI_Alltoall",
    Nonblocking Collectives "starting non-blocking collectives",
    Access Windows "puts, gets and accumulates",
    Epoch Windows "window synchronisation",
}

/// What a thread is doing.
#[derive(Clone, Copy)]
struct Thread {
    /// How many calls the one that is being timed stands for. It is zero outside any.
    weight: u32,
    /// Since when it has had nothing to do, and the peer that it awaits in shared memory.
    idle: Option<(Instant, Option<PeerId>)>,
    /// The waiting of the call so far.
    waiting: Duration,
    /// Waiting that the next peer to send a frame will be charged with.
    unattributed: Duration,
    polls: u32,
}

thread_local! {
    static THREAD: Cell<Thread> = const {
        Cell::new(Thread { weight: 0, idle: None, waiting: Duration::ZERO, unattributed: Duration::ZERO, polls: 0 })
    };
}

/// One engine's times. Its atomics are relaxed sums.
pub struct Profiler {
    directory: PathBuf,
    began: Mutex<Instant>,
    /// By call: the nanoseconds in all, and of waiting.
    nanoseconds: [[AtomicU64; 2]; CALLS.len()],
    waited_for: Mutex<BTreeMap<PeerId, Duration>>,
    /// What two readings of the clock show when nothing lies between them.
    clock_cost: Duration,
}

/// Charges the time until it is dropped.
pub struct Timer<'a>(&'a Profiler, Call, Instant);

impl Drop for Timer<'_> {
    #[inline(never)]
    fn drop(&mut self) {
        let Self(profiler, call, began) = *self;
        let now = Instant::now();
        let mut thread = THREAD.get();
        profiler.end_idling(&mut thread, now);
        // A sampled poll is short, and has read the clock once more itself.
        let cost = profiler.clock_cost * if thread.weight > 1 { 2 } else { 0 };
        let all = (now - began).saturating_sub(cost);
        for (sum, time) in profiler.nanoseconds[call as usize].iter().zip([all, thread.waiting.min(all)]) {
            sum.fetch_add((time * thread.weight).as_nanos() as u64, Relaxed);
        }
        THREAD.set(Thread { weight: 0, waiting: Duration::ZERO, ..thread });
    }
}

impl Profiler {
    pub fn new(directory: &Path) -> Self {
        let clock_cost = (0..16).map(|_| Instant::now().elapsed()).min().unwrap_or_default();
        let (nanoseconds, waited_for) = Default::default();
        Self { directory: directory.into(), began: Instant::now().into(), nanoseconds, waited_for, clock_cost }
    }

    /// Leaves out the time so far, which has gone into starting the job.
    pub fn restart(&self) {
        *lock(&self.began) = Instant::now();
        self.nanoseconds.iter().flatten().for_each(|sum| sum.store(0, Relaxed));
    }

    #[cold]
    pub fn time(&self, call: Call) -> Option<Timer<'_>> {
        self.start(call, 1)
    }

    #[cold]
    pub fn sample_poll(&self) -> Option<Timer<'_>> {
        let mut thread = THREAD.get();
        thread.polls = (thread.polls + 1) % POLLS_PER_SAMPLE;
        THREAD.set(thread);
        (thread.polls == 0).then(|| self.start(Call::Messages, POLLS_PER_SAMPLE))?
    }

    fn start(&self, call: Call, weight: u32) -> Option<Timer<'_>> {
        let thread = THREAD.get();
        (thread.weight == 0).then(|| {
            THREAD.set(Thread { weight, ..thread });
            Timer(self, call, Instant::now())
        })
    }

    fn end_idling(&self, thread: &mut Thread, now: Instant) {
        let Some((since, peer)) = thread.idle.take() else { return };
        thread.waiting += now - since;
        match peer {
            Some(peer) => *lock(&self.waited_for).entry(peer).or_default() += (now - since) * thread.weight,
            None => thread.unattributed += (now - since) * thread.weight,
        }
    }

    /// A wait has ended inside a call that goes on.
    #[cold]
    pub fn end_wait(&self) {
        let mut thread = THREAD.get();
        self.end_idling(&mut thread, Instant::now());
        THREAD.set(thread);
    }

    /// Polls `state`, and notes whether this thread has anything to do.
    pub fn poll<C: Runnable>(&self, state: &mut State<C>) -> bool {
        let before = (THREAD.get().weight > 0).then(Instant::now);
        let is_active = state.poll_all();
        let mut thread = THREAD.get();
        match before {
            Some(before) if is_active => self.end_idling(&mut thread, before),
            Some(before) if thread.idle.is_none() && !state.pml.is_transferring() => {
                thread.idle = Some((before, state.waits.awaited_step()));
            }
            _ => {}
        }
        if is_active && !thread.unattributed.is_zero() {
            *lock(&self.waited_for).entry(state.pml.last_sender()).or_default() +=
                std::mem::take(&mut thread.unattributed);
        }
        THREAD.set(thread);
        is_active
    }

    fn calls(&self) -> Vec<Calls> {
        let calls = |(&(kind, name), sums): (&(CallKind, &str), &[AtomicU64; 2])| {
            let [all, waiting] = sums.each_ref().map(|sum| sum.load(Relaxed) as f64 / 1e9);
            (all > 0.0).then(|| Calls { name: name.into(), kind, seconds: Times { waiting, moving: all - waiting } })
        };
        CALLS.iter().zip(&self.nanoseconds).filter_map(calls).collect()
    }

    /// Adds to `profile` all that has been measured.
    pub fn complete<C: Runnable>(
        &self,
        profile: RankProfile,
        state: &mut State<C>,
        counters: &Counters,
    ) -> RankProfile {
        let traffic = state.pml.take_traffic();
        let mut peers: BTreeMap<PeerId, PeerProfile> = BTreeMap::new();
        for (peer, (sent, just_over_eager_limit)) in traffic.peers {
            peers.insert(peer, PeerProfile { sent, just_over_eager_limit, ..PeerProfile::default() });
        }
        for (&peer, time) in lock(&self.waited_for).iter() {
            peers.entry(peer).or_default().waited_seconds = time.as_secs_f64();
        }
        let with_link = |(id, profile): (PeerId, PeerProfile)| {
            let peer = &state.endpoint.peers()[id];
            let transport = state.endpoint.transport().route(id);
            PeerProfile { rank: PeerProfile::rank_of(peer.name()), transport, ..profile }
        };
        RankProfile {
            seconds: lock(&self.began).elapsed().as_secs_f64(),
            calls: self.calls(),
            peers: peers.into_iter().map(with_link).collect(),
            sizes: traffic.sizes,
            counters: Counters::ALL.iter().map(|&(name, _)| name.into()).zip(counters.values()).collect(),
            ..profile
        }
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }
}
