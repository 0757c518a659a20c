//! A communicator's ranks on one engine: how their collectives and windows wait, and what their faults mean.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use estafet_btl::Failure;
use estafet_coll::Kind;
use estafet_progress::{Host, Progress, WaitError};

use crate::api::{Error, PeerError};
use crate::engine::Engine;
use crate::local::Local;
use crate::ranks::Ranks;
use crate::state::{Runnable, State};
use crate::waits::{Awaited, Wait};

thread_local! {
    /// What the task that this thread has just polled waits for.
    static SUSPENDED: Cell<Option<Wait>> = const { Cell::new(None) };
}

pub(crate) type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

/// It keeps the engine's state alive, though not open.
pub struct Group<C> {
    pub(crate) progress: Arc<Progress<State<C>>>,
    pub(crate) local: Arc<Local>,
    pub(crate) ranks: Arc<Ranks>,
}

impl<C: Runnable> Engine<C> {
    /// The group of those `ranks`, on which teams and windows are made.
    pub fn group(&self, ranks: Ranks) -> Arc<Group<C>> {
        Arc::new(Group { progress: Arc::clone(&self.progress), local: Arc::clone(&self.local), ranks: ranks.into() })
    }
}

impl<C: Runnable> Group<C> {
    /// Its ranks.
    #[inline(always)]
    pub fn ranks(&self) -> &Ranks {
        &self.ranks
    }

    fn wait_for(&self, awaited: Awaited, kind: Option<Kind>) -> Wait {
        Wait { awaited, collective: kind.map(|kind| (kind, self.ranks.context)), ranks: Arc::clone(&self.ranks) }
    }

    /// Waits on this thread, perhaps as part of a collective of that `kind`. It cannot fail, since peers may be using buffers.
    #[inline(never)]
    pub(crate) fn block(&self, host: &impl Host, awaited: Awaited, kind: Option<Kind>) {
        let wait = self.wait_for(awaited, kind);
        let key = self.progress.with(|state| state.waits.insert(wait, None));
        if self.progress.wait(host, None, |state| state.end_wait(key)).is_err() {
            // It is too deep among other waits to sleep.
            while !self.progress.with(|state| state.end_wait(key)) {
                self.progress.poll();
                host.progress();
            }
        }
        if let Some(profiler) = &self.local.profiler {
            profiler.end_wait();
        }
    }

    /// Waits on this thread until `deadline` at most, and says whether `awaited` is over.
    pub(crate) fn block_until(&self, host: &impl Host, awaited: &Awaited, deadline: Instant) -> bool {
        let outcome: Result<(), WaitError> = self.progress.wait(host, Some(deadline), |state| state.is_over(awaited));
        outcome.is_ok()
    }

    /// Whether a poll is sure to find nothing to do.
    #[inline(never)]
    pub(crate) fn is_idle(&self) -> bool {
        self.progress.poll_if_idle(State::is_idle)
    }

    /// Suspends the task that awaits this, until a poll finds that `awaited` is over.
    pub(crate) fn suspend(&self, awaited: Awaited, kind: Option<Kind>) -> impl Future<Output = ()> + Send + use<C> {
        let mut wait = Some(self.wait_for(awaited, kind));
        poll_fn(move |_| {
            wait.take().map_or(Poll::Ready(()), |wait| {
                SUSPENDED.set(Some(wait));
                Poll::Pending
            })
        })
    }

    /// Runs `task` until it ends or is suspended.
    pub(crate) fn resume(self: Arc<Self>, mut task: Task) {
        if task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            let wait = SUSPENDED.take().expect("only `suspend` leaves a task pending");
            let group = Arc::clone(&self);
            self.progress.with(|state| state.waits.insert(wait, Some(Box::new(|| group.resume(task)))));
        }
    }

    /// Ends the sleep of a rank that waits for shared memory.
    #[cold]
    pub(crate) fn wake(&self, rank: u32) {
        let Ok(peer) = self.ranks.peer(rank) else { return };
        self.progress.with(|State { endpoint, .. }| endpoint.transport().wake_local(endpoint.peers()[peer].identity()));
    }

    /// What messages call `rank`.
    #[cold]
    pub(crate) fn name_of(&self, rank: u32) -> String {
        let name = |peer| self.progress.with(|state| state.endpoint.peers()[peer].name().to_owned());
        self.ranks.peer(rank).map_or_else(|_| format!("rank {rank} of the communicator"), name)
    }

    /// The error for a `rank` that this one, or another, has lost.
    #[cold]
    pub(crate) fn loss_of(&self, rank: u32) -> Error {
        let loss = |peer| {
            let failure = self.progress.with(|state| state.endpoint.peers()[peer].failure().cloned());
            Error::Peer(PeerError::new(self.name_of(rank), failure.unwrap_or_else(Failure::died)))
        };
        self.ranks.peer(rank).map_or_else(|error| error, loss)
    }
}
