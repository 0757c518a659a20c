//! Timing calls for `estafet profile`.
//!
//! Two readings of the clock cost more than a short send. So short calls are sampled, and all others are timed. A call
//! that goes on polling, or sleeps, is timed from then on.
//!
//! Time counts as *waiting* while a thread spins for a peer, and from a poll that finds nothing, with no transfer under
//! way, until a poll finds something or the wait ends.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use estafet_btl::PeerId;
use estafet_inspect::{CallKind, Calls, PeerProfile, RankProfile, Times};
use estafet_pml::Counters;
use estafet_sys::lock;

use crate::state::{Runnable, State};

/// A call that moves at most this many bytes is short, unless it waits.
const SHORT_LEN: usize = 64 << 10;
/// A call that has polled this often has waited for about a microsecond.
const POLLS_OF_SHORT_CALL: u32 = 32;
/// A thread's first calls are all timed, since a sample of a few says little.
const TIMED_AT_FIRST: u32 = 1000;
/// So are those after the start of a long transfer, one of which is likely to do its copying.
const TIMED_AFTER_LONG_CALL: u32 = 64;
/// It is prime, so that the samples do not keep step with a program's loop.
const CALLS_PER_SAMPLE: u32 = 61;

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

#[derive(Clone, Copy)]
enum Activity {
    Moving,
    /// Without a peer, it is charged to the next one to send a frame.
    Waiting(Option<PeerId>),
}

/// The part of a timed call that has not been charged yet.
#[derive(Clone, Copy)]
struct Interval {
    since: Instant,
    activity: Activity,
    /// How many calls this one stands for.
    weight: u32,
}

/// What a thread is doing.
struct Thread {
    /// The outermost call that it is in.
    call: Cell<Option<Call>>,
    interval: Cell<Option<Interval>>,
    /// How often that call has polled.
    polls: Cell<u32>,
    /// The next short calls that are timed, and then those that are skipped.
    calls_to_time: Cell<u32>,
    calls_to_skip: Cell<u32>,
    /// Waiting that no peer has been charged with yet.
    unattributed: Cell<Duration>,
}

thread_local! {
    static THREAD: Thread = const {
        Thread {
            call: Cell::new(None),
            interval: Cell::new(None),
            polls: Cell::new(0),
            calls_to_time: Cell::new(TIMED_AT_FIRST),
            calls_to_skip: Cell::new(0),
            unattributed: Cell::new(Duration::ZERO),
        }
    };
}

impl Thread {
    fn start_timing(&self, activity: Activity, weight: u32) {
        self.interval.set(Some(Interval { since: Instant::now(), activity, weight }));
    }

    fn begin_short_call(&self) {
        if let Some(left) = self.calls_to_time.get().checked_sub(1) {
            self.calls_to_time.set(left);
            self.start_timing(Activity::Moving, 1);
        } else if let Some(left) = self.calls_to_skip.get().checked_sub(1) {
            self.calls_to_skip.set(left);
        } else {
            self.calls_to_skip.set(CALLS_PER_SAMPLE - 1);
            self.start_timing(Activity::Moving, CALLS_PER_SAMPLE);
        }
    }
}

/// One engine's times. Its atomics are relaxed sums.
pub struct Profiler {
    directory: PathBuf,
    began: Mutex<Instant>,
    /// By call: the nanoseconds of moving data, and of waiting.
    nanoseconds: [[AtomicU64; 2]; CALLS.len()],
    waited_for: Mutex<BTreeMap<PeerId, Duration>>,
    /// What two readings of the clock show when nothing lies between them.
    clock_cost: Duration,
    /// The polls outside any wait. Threads that count at the same instant may count once.
    polls: AtomicU32,
}

/// Ends a call when it is dropped.
pub struct Timer<'a>(&'a Profiler);

impl Drop for Timer<'_> {
    #[inline(never)]
    fn drop(&mut self) {
        THREAD.with(|thread| {
            if let Some(interval) = thread.interval.take() {
                self.0.charge(thread, interval, Instant::now());
            }
            thread.call.set(None);
        });
    }
}

impl Profiler {
    pub fn new(directory: &Path) -> Self {
        let clock_cost = (0..16).map(|_| Instant::now().elapsed()).min().unwrap_or_default();
        let (nanoseconds, waited_for, polls) = Default::default();
        Self { directory: directory.into(), began: Instant::now().into(), nanoseconds, waited_for, clock_cost, polls }
    }

    /// Leaves out the time so far, which has gone into starting the job.
    pub fn restart(&self) {
        *lock(&self.began) = Instant::now();
        self.nanoseconds.iter().flatten().for_each(|sum| sum.store(0, Relaxed));
    }

    /// Times a call that moves `len` bytes, or samples it if they are few. Inside another call it is a part of that.
    #[cold]
    pub fn time(&self, call: Call, len: usize) -> Option<Timer<'_>> {
        THREAD.with(|thread| {
            let timer = self.enter(thread, call);
            if len > SHORT_LEN {
                thread.calls_to_time.update(|calls| calls.max(TIMED_AFTER_LONG_CALL));
                self.time_the_rest(thread);
            } else if timer.is_some() {
                thread.begin_short_call();
            }
            timer
        })
    }

    /// Whether it is the turn of this poll to be timed. A program that tests in a loop makes millions a second.
    #[inline(always)]
    pub fn is_poll_due(&self) -> bool {
        let polls = self.polls.load(Relaxed);
        self.polls.store(polls.checked_sub(1).unwrap_or(CALLS_PER_SAMPLE - 1), Relaxed);
        polls == 0
    }

    /// Times such a poll as waiting.
    pub fn time_idle_poll(&self) -> Option<Timer<'_>> {
        THREAD.with(|thread| {
            let timer = self.enter(thread, Call::Messages)?;
            thread.start_timing(Activity::Waiting(None), CALLS_PER_SAMPLE);
            Some(timer)
        })
    }

    fn enter(&self, thread: &Thread, call: Call) -> Option<Timer<'_>> {
        thread.call.get().is_none().then(|| {
            thread.call.set(Some(call));
            thread.polls.set(0);
            Timer(self)
        })
    }

    /// The thread's call, if it is in one, has turned out not to be short.
    fn time_the_rest(&self, thread: &Thread) {
        match thread.interval.get() {
            Some(Interval { weight: 1, .. }) => {}
            Some(sample) => {
                self.charge(thread, sample, Instant::now());
                thread.start_timing(sample.activity, 1);
            }
            None if thread.call.get().is_some() => thread.start_timing(Activity::Moving, 1),
            None => {}
        }
    }

    fn charge(&self, thread: &Thread, Interval { since, activity, weight }: Interval, until: Instant) {
        let time = (until - since).saturating_sub(self.clock_cost) * weight;
        let [moving, waiting] = &self.nanoseconds[thread.call.get().expect("an interval lies within a call") as usize];
        let sum = match activity {
            Activity::Moving => moving,
            Activity::Waiting(Some(peer)) => {
                *lock(&self.waited_for).entry(peer).or_default() += time;
                waiting
            }
            Activity::Waiting(None) => {
                thread.unattributed.update(|earlier| earlier + time);
                waiting
            }
        };
        sum.fetch_add(time.as_nanos() as u64, Relaxed);
    }

    /// Has the time from `now` on count as `activity`, if this thread's call is timed.
    fn switch(&self, activity: Activity, now: impl FnOnce() -> Instant) {
        THREAD.with(|thread| {
            let Some(interval) = thread.interval.get() else { return };
            let since = now();
            self.charge(thread, interval, since);
            thread.interval.set(Some(Interval { since, activity, ..interval }));
        });
    }

    fn activity() -> Option<Activity> {
        THREAD.with(|thread| thread.interval.get()).map(|interval| interval.activity)
    }

    /// Whether this thread is in a call that is being timed.
    pub fn is_timing(&self) -> bool {
        Self::activity().is_some()
    }

    /// This thread has nothing to do but wait for `peer`, or for anybody.
    #[cold]
    pub fn begin_wait(&self, peer: Option<PeerId>) {
        self.switch(Activity::Waiting(peer), Instant::now);
    }

    /// A wait has ended inside a call that goes on.
    #[cold]
    pub fn end_wait(&self) {
        if let Some(Activity::Waiting(_)) = Self::activity() {
            self.switch(Activity::Moving, Instant::now);
        }
    }

    /// This thread is about to sleep, for who knows how long.
    pub fn before_sleep<C: Runnable>(&self, state: &State<C>) {
        THREAD.with(|thread| self.time_the_rest(thread));
        self.wait_unless_transferring(state);
    }

    fn wait_unless_transferring<C: Runnable>(&self, state: &State<C>) {
        if matches!(Self::activity(), Some(Activity::Moving)) && !state.pml.is_transferring() {
            self.begin_wait(state.waits.awaited_step());
        }
    }

    /// Polls `state`, and notes whether this thread has anything to do.
    pub fn poll<C: Runnable>(&self, state: &mut State<C>) -> bool {
        let interval = THREAD.with(|thread| {
            if thread.polls.replace(thread.polls.get().wrapping_add(1)) == POLLS_OF_SHORT_CALL {
                self.time_the_rest(thread);
            }
            thread.interval.get()
        });
        let is_waiting = interval.is_some_and(|it| matches!(it.activity, Activity::Waiting(_)));
        // Reading the clock before every poll would make the wait slower to see its end.
        if is_waiting && state.is_idle() {
            return false;
        }
        let waited_until = is_waiting.then(Instant::now);
        if !state.poll_all() {
            if interval.is_some() {
                self.wait_unless_transferring(state);
            }
            return false;
        }
        if let Some(until) = waited_until {
            self.switch(Activity::Moving, || until);
        }
        let waited = THREAD.with(|thread| thread.unattributed.take());
        if !waited.is_zero() {
            *lock(&self.waited_for).entry(state.pml.last_sender()).or_default() += waited;
        }
        true
    }

    fn calls(&self) -> Vec<Calls> {
        let calls = |(&(kind, name), sums): (&(CallKind, &str), &[AtomicU64; 2])| {
            let [moving, waiting] = sums.each_ref().map(|sum| sum.load(Relaxed) as f64 / 1e9);
            (moving + waiting > 0.0).then(|| Calls { name: name.into(), kind, seconds: Times { waiting, moving } })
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
