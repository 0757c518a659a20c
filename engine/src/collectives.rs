//! Collectives on the engine: blocking ones, and a queue of non-blocking ones.
//!
//! The two kinds are separate series, each with its own tags and shared memory. A host may start a non-blocking one from
//! its progress loop, so ranks need not agree on how the two are interleaved.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use estafet_coll::{Fault, Kind, Runtime, StepWait, Team};
use estafet_datatype::{Region, RegionMut};
use estafet_pml::{Envelope, MatchInfo, Mode, Outcome, Rank, ReceiveBuffer, RequestId, SendBuffer, Tag};
use estafet_progress::Host;
use estafet_sys::lock;

use crate::api::{Error, Result};
use crate::collective_args::{Collective, OwnedCollective};
use crate::group::{Group, Task};
use crate::profiler::Call;
use crate::state::{Runnable, State};
use crate::waits::Awaited;

/// The tags of all series lie above this one, and far below those of any host.
const FIRST_TAG: i64 = -(1 << 62);
const SERIES_BITS: u32 = 53;
/// How often a thread looks at a peer's shared memory before it polls the engine too: about two microseconds.
const SPINS: u32 = 64;

/// The collective whose messages have this tag, if any.
pub(crate) fn kind_of(Tag(tag): Tag) -> Option<Kind> {
    let offset = tag.checked_sub(FIRST_TAG).filter(|offset| (0..256 << SERIES_BITS).contains(offset))?;
    Kind::from_number(offset as u64 % 256)
}

/// How a collective waits.
trait Waiter<C> {
    /// Whether a thread waits, which may then spin.
    const BLOCKS: bool;

    fn wait(&self, group: &Group<C>, awaited: Awaited, kind: Kind) -> impl Future<Output = ()>;
}

impl<C: Runnable, H: Host> Waiter<C> for &H {
    const BLOCKS: bool = true;

    async fn wait(&self, group: &Group<C>, awaited: Awaited, kind: Kind) {
        group.block(*self, awaited, Some(kind));
    }
}

struct Suspend;

impl<C: Runnable> Waiter<C> for Suspend {
    const BLOCKS: bool = false;

    fn wait(&self, group: &Group<C>, awaited: Awaited, kind: Kind) -> impl Future<Output = ()> {
        group.suspend(awaited, Some(kind))
    }
}

/// What one series' algorithms run on.
struct Series<'a, C, W> {
    group: &'a Group<C>,
    number: u64,
    waiter: W,
}

impl<C, W> Series<'_, C, W> {
    fn envelope(&self, source: u32, kind: Kind) -> Envelope {
        let tag = FIRST_TAG + ((self.number % (1 << SERIES_BITS)) << 8) as i64 + kind as i64;
        Envelope::new(self.group.ranks.context, Rank(source), Tag(tag))
    }
}

impl<C: Runnable, W: Waiter<C>> Runtime for Series<'_, C, W> {
    /// The other rank, and the PML's request unless it has ended or could not begin.
    type Request = (u32, std::result::Result<Option<RequestId>, Fault>);

    #[inline(never)]
    fn send(&self, to: u32, kind: Kind, data: Region, note: Option<u64>) -> Self::Request {
        let info = MatchInfo { envelope: self.envelope(self.group.ranks.own, kind), data: note };
        let send = |peer| {
            self.group.progress.with(|state| {
                let is_sent = state.pml.inject(&mut state.endpoint, peer, info, data.bytes());
                let request =
                    (!is_sent).then(|| state.send(peer, info, SendBuffer::Contiguous(data), Mode::Standard, None));
                state.flush();
                request
            })
        };
        (to, self.group.ranks.peer(to).map(send).map_err(|_| Fault::Lost(to)))
    }

    #[inline(never)]
    fn receive(&self, from: u32, kind: Kind, into: RegionMut) -> Self::Request {
        let (pattern, buffer) = (self.envelope(from, kind).into(), ReceiveBuffer::Contiguous(into));
        let receive = |peer| {
            self.group
                .progress
                .with(|State { endpoint, pml, .. }| Some(pml.receive(endpoint, Some(peer), pattern, buffer, None)))
        };
        (from, self.group.ranks.peer(from).map(receive).map_err(|_| Fault::Lost(from)))
    }

    async fn finish(&self, (rank, request): Self::Request, kind: Kind) -> std::result::Result<Option<u64>, Fault> {
        let Some(id) = request? else { return Ok(None) };
        let status = loop {
            match self.group.progress.with(|state| state.pml.take(id)) {
                Some(status) => break status,
                None => self.waiter.wait(self.group, Awaited::Request(id), kind).await,
            }
        };
        match status.outcome {
            Outcome::Done => Ok(status.info.data),
            Outcome::Truncated => Err(Fault::Length(rank)),
            Outcome::Cancelled => Err(Fault::Lost(self.group.ranks.own)),
            Outcome::Declined(_) | Outcome::Failed(_) => Err(Fault::Lost(rank)),
        }
    }

    fn host(&self) -> Option<estafet_coll::Host> {
        let local = &self.group.local;
        local.host.map(|id| estafet_coll::Host { id, arena: Arc::clone(&local.arena) })
    }

    fn owner_of(&self, rank: u32) -> Option<u64> {
        self.group.owner_of(rank)
    }

    #[inline(always)]
    fn spin(&self, rank: u32, mut is_over: impl FnMut() -> bool) {
        let local = &self.group.local;
        if !W::BLOCKS || local.yields_when_idle.load(Relaxed) {
            return;
        }
        // The awaited rank may first need an answer from one of this rank's windows.
        let serves_windows = local.served_windows.load(Relaxed) > 0;
        let profiler = local.profiler.as_ref().filter(|profiler| profiler.is_timing());
        if let Some(profiler) = profiler {
            profiler.begin_wait(self.group.ranks.known_peer(rank));
        }
        for _ in 0..SPINS {
            // Reading without a pause would take the line from its owner between two of its stores.
            std::hint::spin_loop();
            if is_over() || (serves_windows && !self.group.is_idle()) {
                break;
            }
        }
        if let Some(profiler) = profiler {
            profiler.end_wait();
        }
    }

    async fn wait(&self, wait: StepWait, kind: Kind) {
        let peer = self.group.ranks.known_peer(wait.rank()).expect("its memory was found through its peer");
        self.waiter.wait(self.group, Awaited::Step(wait, peer), kind).await;
    }

    fn wake(&self, rank: u32) {
        self.group.wake(rank);
    }
}

impl<C: Runnable> Group<C> {
    /// The number by which the shared memory of `rank` is known.
    pub(crate) fn owner_of(&self, rank: u32) -> Option<u64> {
        let peer = self.ranks.peer(rank).ok()?;
        Some(self.progress.with(|state| state.endpoint.peers()[peer].identity().word()))
    }

    #[cold]
    fn collective_error(&self, fault: Fault) -> Error {
        let place = format!("on communicator {}", self.ranks.context.0);
        Error::Misuse(match fault {
            Fault::Lost(rank) => return self.loss_of(rank),
            Fault::Mismatch(rank, kind, root) => {
                let has_root = matches!(
                    kind,
                    Kind::Bcast | Kind::Reduce | Kind::Gather | Kind::Gatherv | Kind::Scatter | Kind::Scatterv
                );
                let root = if has_root { format!(" with root {root}") } else { String::new() };
                format!(
                    "{} has called {}{root} {place}, where another rank has called another collective or given another root; \
                     have every rank call the same collectives in the same order",
                    self.name_of(rank),
                    kind.name()
                )
            }
            Fault::Length(rank) => format!(
                "{} has given a collective {place} another amount of data than was expected; check the counts and datatypes \
                 on every rank",
                self.name_of(rank)
            ),
        })
    }
}

/// A series of blocking collectives.
pub struct Blocking<C> {
    group: Arc<Group<C>>,
    number: u64,
    team: Team,
}

impl<C: Runnable> Blocking<C> {
    /// Every rank gives the same `number`, which no other series in that context has while this one lasts.
    pub fn new(group: Arc<Group<C>>, number: u64) -> Self {
        Self { team: Team::new(group.ranks.own(), group.ranks.size()), group, number }
    }

    /// Runs `collective`, and waits for it. Its buffers are free when this returns, with an error too.
    #[inline(always)]
    pub fn run(&mut self, host: &impl Host, collective: Collective<'_>) -> Result<()> {
        collective.check(&self.group.ranks)?;
        self.group.local.collectives.add();
        let profiler = self.group.local.profiler.as_ref();
        let _timer = profiler.map(|profiler| profiler.time(call_of(&collective), collective.longest_buffer()));
        let series = &Series { group: &self.group, number: self.number, waiter: host };
        let team = &mut self.team;
        let outcome = match collective {
            Collective::Barrier => to_end(team.barrier(series)),
            Collective::Bcast(data, root) => to_end(team.bcast(series, data, root)),
            Collective::Reduce(how, input, output, root) => to_end(team.reduce(series, how, input, output, root)),
            Collective::ReduceScatter(how, input, output) => to_end(team.reduce_scatter(series, how, input, output)),
            Collective::Gather(own, all, Some(root)) => to_end(team.gather(series, own, all, root)),
            Collective::Gather(own, all, None) => to_end(team.allgather(series, own, all)),
            Collective::Gatherv(own, all, Some(root)) => to_end(team.gatherv(series, own, all, root)),
            Collective::Gatherv(own, all, None) => to_end(team.allgatherv(series, own, all)),
            Collective::Scatter(all, own, root) => to_end(team.scatter(series, all, own, root)),
            Collective::Scatterv(all, own, root) => to_end(team.scatterv(series, all, own, root)),
            Collective::Alltoall(input, output) => to_end(team.alltoall(series, input, output)),
            Collective::Alltoallv(input, output) => to_end(team.alltoallv(series, input, output)),
        };
        outcome.map_err(|fault| self.group.collective_error(fault))
    }
}

#[inline(always)]
fn call_of(collective: &Collective<'_>) -> Call {
    match collective {
        Collective::Barrier => Call::Barrier,
        Collective::Bcast(..) => Call::Bcast,
        Collective::Reduce(.., Some(_)) => Call::Reduce,
        Collective::Reduce(.., None) => Call::Allreduce,
        Collective::ReduceScatter(..) => Call::ReduceScatter,
        Collective::Gather(.., Some(_)) | Collective::Gatherv(.., Some(_)) => Call::Gather,
        Collective::Gather(.., None) | Collective::Gatherv(.., None) => Call::Allgather,
        Collective::Scatter(..) | Collective::Scatterv(..) => Call::Scatter,
        Collective::Alltoall(..) | Collective::Alltoallv(..) => Call::Alltoall,
    }
}

#[inline(always)]
fn to_end<R>(collective: impl Future<Output = R>) -> R {
    match pin!(collective).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => unreachable!("a blocking collective waits on its own thread"),
    }
}

type Done = Box<dyn FnOnce(Result<()>) + Send>;

struct Queue {
    /// The collective that is running has it.
    team: Option<Box<Team>>,
    waiting: VecDeque<(OwnedCollective, Done)>,
}

/// A series of non-blocking collectives. They run one after another, whenever the engine is polled.
pub struct Nonblocking<C> {
    group: Arc<Group<C>>,
    number: u64,
    queue: Mutex<Queue>,
}

impl<C: Runnable> Nonblocking<C> {
    /// For `number`, see [`Blocking::new`].
    pub fn new(group: Arc<Group<C>>, number: u64) -> Arc<Self> {
        let team = Some(Box::new(Team::new(group.ranks.own(), group.ranks.size())));
        Arc::new(Self { group, number, queue: Mutex::new(Queue { team, waiting: VecDeque::new() }) })
    }

    /// The error, if any, that [`start`](Self::start) would return.
    pub fn check(&self, collective: &OwnedCollective) -> Result<()> {
        collective.borrowed().check(&self.group.ranks)
    }

    /// It never waits. Unless it returns an error, `done` runs with no lock held, perhaps before this returns.
    pub fn start(self: &Arc<Self>, collective: OwnedCollective, done: Done) -> Result<()> {
        self.check(&collective)?;
        self.group.local.collectives.add();
        let profiler = self.group.local.profiler.as_ref();
        let _timer = profiler.map(|profiler| profiler.time(Call::Nonblocking, collective.borrowed().longest_buffer()));
        let mut queue = lock(&self.queue);
        let Some(team) = queue.team.take() else {
            queue.waiting.push_back((collective, done));
            return Ok(());
        };
        drop(queue);
        Arc::clone(&self.group).resume(Arc::clone(self).task(team, collective, done));
        Ok(())
    }

    fn task(self: Arc<Self>, mut team: Box<Team>, collective: OwnedCollective, done: Done) -> Task {
        Box::pin(async move {
            let series = Series { group: &self.group, number: self.number, waiter: Suspend };
            let outcome = match collective {
                OwnedCollective::Barrier => team.barrier(&series).await,
                OwnedCollective::Bcast(data, root) => team.bcast(&series, data, root).await,
                OwnedCollective::Allreduce(reduction, input, output) => {
                    team.reduce(&series, &reduction, input, output, None).await
                }
            };
            // The next is on its way first, since `done` may wait for it.
            self.pass_on(team);
            done(outcome.map_err(|fault| self.group.collective_error(fault)));
        })
    }

    fn pass_on(self: &Arc<Self>, team: Box<Team>) {
        let mut queue = lock(&self.queue);
        let Some((collective, done)) = queue.waiting.pop_front() else { return queue.team = Some(team) };
        drop(queue);
        let (group, task) = (Arc::clone(&self.group), Arc::clone(self).task(team, collective, done));
        self.group.progress.with(|state| state.waits.schedule(Box::new(|| group.resume(task))));
    }
}
