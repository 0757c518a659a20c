//! A window's synchronisation: fences, locks, and post, start, complete and wait.

use estafet_osc::{Access, Epoch, Fault, LockKind, Remote, Signal};
use estafet_pml::RequestId;
use estafet_progress::Host;
use estafet_sys::lock;

use super::Window;
use crate::api::Result;
use crate::profiler::Call;
use crate::state::Runnable;
use crate::waits::Awaited;

/// How often a thread looks at a lock in shared memory before it polls the engine too.
const LOCK_SPINS: u32 = 1024;

impl<C: Runnable> Window<C> {
    /// Ends every rank's operations. Unless it `is_last`, an epoch on all targets follows.
    pub fn fence(&self, host: &impl Host, is_last: bool) -> Result<()> {
        let _timer = self.group.local.time(Call::Epoch, 0);
        self.require(
            self.epochs.is_free() && !self.epochs.is_exposed(),
            Fault::Sync("a fence comes inside another epoch"),
        )?;
        let finished = if self.is_all_shared { Ok(()) } else { self.finish(host, None, true) };
        self.epochs.set_epoch(if is_last { Epoch::None } else { Epoch::Fence });
        finished.and(self.barrier(host))
    }

    /// The outcome of a signal from `rank`, whose receive has ended.
    fn take_signal(&self, rank: u32, id: RequestId) -> Result<()> {
        let status = self.group.progress.with(|state| state.pml.take(id)).expect("it has been waited for");
        Fault::of(&status, rank, self.size()).map_or(Ok(()), |fault| Err(self.error(fault)))
    }

    fn await_signals(&self, host: &impl Host, receives: Vec<(u32, RequestId)>) -> Result<()> {
        let outcomes = Vec::from_iter(receives.into_iter().map(|(rank, id)| {
            self.group.block(host, Awaited::Request(id), None);
            self.take_signal(rank, id)
        }));
        outcomes.into_iter().collect()
    }

    /// Returns when this rank holds the lock of `rank`.
    pub(super) fn acquire(&self, host: &impl Host, rank: u32, kind: LockKind) -> Result<()> {
        self.epochs.set_access(rank, Access::Awaiting(kind));
        let outcome = if self.is_all_shared {
            self.acquire_ticket(host, rank, kind)
        } else {
            self.acquire_by_request(host, rank, kind)
        };
        self.epochs.set_access(rank, if outcome.is_ok() { Access::Holding(kind) } else { Access::None });
        outcome
    }

    fn acquire_by_request(&self, host: &impl Host, rank: u32, kind: LockKind) -> Result<()> {
        let remote = self.remote(rank)?;
        let grant = self.with_origin(|origin, messages| origin.lock(messages, remote, kind, self.number));
        self.await_answers(host, Awaited::Request(grant), Some(remote));
        self.take_signal(rank, grant)
    }

    #[inline]
    fn acquire_ticket(&self, host: &impl Host, rank: u32, kind: LockKind) -> Result<()> {
        let ranks = &self.group.ranks;
        let ticket =
            self.targets[rank as usize].shared.as_ref().and_then(|shared| shared.request_lock(kind, ranks.own));
        let Some(ticket) = ticket.filter(|ticket| !(0..LOCK_SPINS).any(|_| ticket.is_over())) else { return Ok(()) };
        // Which rank holds the lock is not known, and none leaves before it has freed the window.
        let others = Vec::from_iter((0..self.size() as u32).filter(|&other| other != ranks.own));
        let peers = others.iter().map(|&other| ranks.peer(other)).collect::<Result<Vec<_>>>()?;
        self.group.block(host, Awaited::Ticket(ticket.clone(), peers.clone()), None);
        if ticket.is_over() {
            return Ok(());
        }
        let lost = self
            .group
            .progress
            .with(|state| peers.iter().position(|&peer| state.endpoint.peers()[peer].failure().is_some()));
        Err(self.error(Fault::Lost(lost.map_or(rank, |at| others[at]))))
    }

    /// Ends the access epoch on `rank`. Returns it if a request has to give its lock back.
    fn release(&self, rank: u32) -> Option<Remote> {
        let access = self.epochs.access(rank);
        self.epochs.set_access(rank, Access::None);
        let Access::Holding(kind) = access else { return None };
        match &self.targets[rank as usize].shared {
            Some(shared) if self.is_all_shared => {
                shared.release_lock(kind, self.size(), |sleeper| self.group.wake(sleeper as u32));
                None
            }
            _ => self.remote(rank).ok(),
        }
    }

    /// With `is_unchecked`, the program promises that no other lock conflicts.
    pub fn lock(&self, host: &impl Host, rank: u32, kind: LockKind, is_unchecked: bool) -> Result<()> {
        let _timer = self.group.local.time(Call::Epoch, 0);
        self.target(rank)?;
        let is_allowed =
            matches!(self.epochs.epoch(), Epoch::None | Epoch::Fence) && self.epochs.access(rank) == Access::None;
        self.require(is_allowed, Fault::Sync("a target is locked while an access epoch on it is open"))?;
        if is_unchecked {
            self.epochs.set_access(rank, Access::Unchecked);
            return Ok(());
        }
        self.acquire(host, rank, kind)
    }

    /// Ends the operations on `rank`, and gives its lock back.
    pub fn unlock(&self, host: &impl Host, rank: u32) -> Result<()> {
        let _timer = self.group.local.time(Call::Epoch, 0);
        self.target(rank)?;
        let is_single = matches!(self.epochs.epoch(), Epoch::None | Epoch::Fence);
        let is_locked = matches!(self.epochs.access(rank), Access::Holding(_) | Access::Unchecked);
        self.require(is_single && is_locked, Fault::Sync("a target that is not locked is unlocked"))?;
        let Some(remote) = self.release(rank) else { return self.finish(host, Some(rank), true) };
        self.sync(host);
        self.complete(host, Some(rank), |origin, messages| origin.unlock(messages, remote))
    }

    /// Takes this rank's own lock now, since the program may load and store there, and each other one when it is needed.
    pub fn lock_all(&self, host: &impl Host, is_unchecked: bool) -> Result<()> {
        let _timer = self.group.local.time(Call::Epoch, 0);
        self.require(self.epochs.is_free(), Fault::Sync("all targets are locked while an access epoch is open"))?;
        if !is_unchecked {
            self.acquire(host, self.group.ranks.own, LockKind::Shared)?;
        }
        self.epochs.set_epoch(if is_unchecked { Epoch::LockAllUnchecked } else { Epoch::LockAll });
        Ok(())
    }

    /// Ends all operations, and gives back every lock.
    pub fn unlock_all(&self, host: &impl Host) -> Result<()> {
        let _timer = self.group.local.time(Call::Epoch, 0);
        let is_locked = matches!(self.epochs.epoch(), Epoch::LockAll | Epoch::LockAllUnchecked);
        self.require(is_locked, Fault::Sync("all targets are unlocked, and were not all locked"))?;
        self.epochs.set_epoch(Epoch::None);
        self.sync(host);
        let remotes = Vec::from_iter(self.epochs.open_targets().filter_map(|(rank, _)| self.release(rank)));
        if self.is_all_shared {
            return Ok(());
        }
        self.complete(host, None, |origin, messages| {
            remotes.into_iter().for_each(|remote| origin.unlock(messages, remote));
            origin.flush(messages, None);
        })
    }

    /// What a flush needs, before it [finishes](Self::finish) the operations.
    #[inline(always)]
    pub fn require_passive_epoch(&self) -> Result<()> {
        self.require(self.epochs.is_passive(), Fault::Sync("a flush comes while no target is locked"))
    }

    fn remotes(&self, ranks: &[u32]) -> Result<Vec<Remote>> {
        ranks.iter().map(|&rank| self.remote(rank)).collect()
    }

    fn expect(&self, remotes: &[Remote], signal: Signal) -> Vec<(u32, RequestId)> {
        self.with_origin(|_, messages| {
            remotes.iter().map(|it| (it.rank, messages.expect(it.peer, signal, self.number))).collect()
        })
    }

    fn signal(&self, remotes: &[Remote], signal: Signal) {
        self.with_origin(|origin, messages| remotes.iter().for_each(|&remote| origin.signal(messages, remote, signal)));
        self.group.progress.with(|state| state.flush());
    }

    /// Opens an exposure epoch for `origins`. With `is_unchecked`, they are not told, and do not ask.
    pub fn post(&self, host: &impl Host, origins: &[u32], is_unchecked: bool) -> Result<()> {
        let _timer = self.group.local.time(Call::Epoch, 0);
        self.require(!self.epochs.is_exposed(), Fault::Sync("a window is posted twice"))?;
        let remotes = self.remotes(origins)?;
        self.sync(host);
        *lock(&self.exposure) = self.expect(&remotes, Signal::Complete);
        self.epochs.set_exposed(true);
        self.signal(if is_unchecked { &[] } else { &remotes }, Signal::Post);
        Ok(())
    }

    /// Opens an access epoch on `targets`, once they have posted.
    pub fn start_epoch(&self, host: &impl Host, targets: &[u32], is_unchecked: bool) -> Result<()> {
        let _timer = self.group.local.time(Call::Epoch, 0);
        self.require(self.epochs.is_free(), Fault::Sync("an access epoch is started inside another"))?;
        let remotes = self.remotes(targets)?;
        self.epochs.set_epoch(Epoch::Start);
        targets.iter().for_each(|&rank| self.epochs.set_access(rank, Access::Started));
        self.await_signals(host, self.expect(if is_unchecked { &[] } else { &remotes }, Signal::Post))
    }

    /// Ends that epoch and its operations, and tells the targets.
    pub fn complete_epoch(&self, host: &impl Host) -> Result<()> {
        let _timer = self.group.local.time(Call::Epoch, 0);
        self.require(
            self.epochs.epoch() == Epoch::Start,
            Fault::Sync("an access epoch that has not been started is completed"),
        )?;
        let targets = Vec::from_iter(self.epochs.open_targets().map(|(rank, _)| rank));
        let finished = self.finish(host, None, true);
        targets.iter().for_each(|&rank| self.epochs.set_access(rank, Access::None));
        self.epochs.set_epoch(Epoch::None);
        self.signal(&self.remotes(&targets)?, Signal::Complete);
        finished.and(self.complete(host, None, |_, _| {}))
    }

    /// Ends the exposure epoch if its origins have completed, and says so. With `waits`, it returns only then.
    pub fn end_exposure(&self, host: &impl Host, waits: bool) -> Result<bool> {
        let _timer = self.group.local.time(Call::Epoch, 0);
        self.require(self.epochs.is_exposed(), Fault::Sync("a window that has not been posted is waited for"))?;
        if !waits {
            self.poll(host);
            let receives = lock(&self.exposure);
            if self.group.progress.with(|state| receives.iter().any(|&(_, id)| state.pml.status(id).is_none())) {
                return Ok(false);
            }
        }
        let receives = std::mem::take(&mut *lock(&self.exposure));
        let outcome = self.await_signals(host, receives);
        self.epochs.set_exposed(false);
        self.sync(host);
        outcome.map(|()| true)
    }
}
