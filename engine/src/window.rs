//! A window on the engine: making and freeing it, and its operations. `epochs` has its synchronisation.

mod epochs;
mod fast_path;
mod setup;

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use estafet_btl::Transport;
use estafet_datatype::RegionMut;
use estafet_osc::{
    Access, CustomUpdate, Epoch, Epochs, Fault, LockKind, Messages, Operation, Origin, Place, Remote, Shape,
    SharedWindow,
};
use estafet_pml::RequestId;
use estafet_progress::Host;
pub use setup::Flavor;

use crate::api::{Error, Result};
use crate::collective_args::Collective;
use crate::collectives::Blocking;
use crate::group::Group;
use crate::local::Counter;
use crate::profiler::Call;
use crate::registry::Transports;
use crate::state::{Runnable, State};
use crate::waits::Awaited;

/// A target that has not answered by then may be computing, so its service thread is woken.
const WAKE_TARGET_AFTER: Duration = Duration::from_micros(20);
/// A program may spin on shared memory with flushes. This many of those poll the engine once.
const SYNCS_PER_POLL: u64 = 64;

/// What a rank knows of each target.
struct Target {
    /// Its own number for the window.
    number: u32,
    /// Of a displacement, in bytes.
    unit: isize,
    /// Its length, or `usize::MAX` for a dynamic window.
    len: usize,
    /// No link through shared memory leads to it, so neither rank can wake the other's service thread.
    is_remote: bool,
    /// Its memory, if this rank reaches that by loads and stores.
    shared: Option<Arc<SharedWindow>>,
    /// The bytes of `shared`, if the fast path may use them. It may not while a profile is taken, since it has no timer.
    direct: Option<RegionMut>,
}

/// Where an operation goes.
pub struct Destination {
    /// The target.
    pub rank: u32,
    /// In that target's units.
    pub displacement: isize,
    /// More bytes to add to that.
    pub offset: isize,
    /// Where the bytes lie from there.
    pub shape: Shape,
}

/// One rank's handle on a window. If it is dropped without [`free`](Self::free), its memory stays exposed.
pub struct Window<C> {
    group: Arc<Group<C>>,
    collectives: Mutex<Blocking<C>>,
    number: u32,
    own: RegionMut,
    targets: Box<[Target]>,
    /// Every rank reaches every other by loads and stores, so locks are in shared memory too, and nothing is served.
    is_all_shared: bool,
    custom: Option<CustomUpdate>,
    epochs: Arc<Epochs>,
    /// It is held while a lock of [`Epoch::LockAll`] is taken.
    locking: Mutex<()>,
    /// The origins of an exposure epoch, each with the receive of its end.
    exposure: Mutex<Vec<(u32, RequestId)>>,
    syncs: Counter,
}

impl<C: Runnable> Window<C> {
    /// The bytes that this rank exposes, unless the window is dynamic.
    pub fn memory(&self) -> RegionMut {
        self.own
    }

    /// The number of its ranks.
    pub fn size(&self) -> usize {
        self.targets.len()
    }

    #[cold]
    fn error(&self, fault: Fault) -> Error {
        match fault {
            Fault::Lost(rank) => self.group.loss_of(rank),
            Fault::Range(rank) => {
                let has = match self.targets[rank as usize].len {
                    usize::MAX => "the memory that it has attached".into(),
                    len => format!("its {len} bytes"),
                };
                let name = self.group.name_of(rank);
                Error::OutOfRange(format!(
                    "an access to the window of {name} reaches outside {has}; check the displacement and the count"
                ))
            }
            Fault::Sync(why) => Error::Epoch(format!("{why}; check the order of the window's synchronisation calls")),
            Fault::Argument(why) => Error::Misuse(format!("{why}; check the arguments of the one-sided call")),
        }
    }

    #[inline(always)]
    fn require(&self, condition: bool, otherwise: Fault) -> Result<()> {
        if condition { Ok(()) } else { Err(self.error(otherwise)) }
    }

    #[inline(always)]
    fn target(&self, rank: u32) -> Result<&Target> {
        self.targets.get(rank as usize).ok_or_else(|| Error::no_such_rank(rank as usize, self.size()))
    }

    fn remote(&self, rank: u32) -> Result<Remote> {
        let window = self.target(rank)?.number;
        Ok(Remote { rank, peer: self.group.ranks.peer(rank)?, window })
    }

    /// Runs `f` on this window's requests, under the engine's lock.
    fn with_origin<R>(&self, f: impl FnOnce(&mut Origin, &mut Messages<'_, Transports, C>) -> R) -> R {
        self.group.progress.with(|State { endpoint, pml, osc, .. }| {
            f(&mut osc.window(self.number).origin, &mut Messages { pml, endpoint })
        })
    }

    /// Starts `operation`. Its buffers are in use until a flush, or the end of the epoch.
    #[inline(always)]
    pub fn start(
        &self,
        host: &impl Host,
        Destination { rank, displacement, offset, shape }: Destination,
        operation: &Operation,
    ) -> Result<()> {
        let target = self.target(rank)?;
        if !self.epochs.allows(rank) {
            self.enter(host, rank)?;
        }
        self.group.local.one_sided_calls.add();
        let offset = displacement.checked_mul(target.unit).and_then(|bytes| bytes.checked_add(offset));
        let place = Place { offset: offset.ok_or_else(|| self.error(Fault::Range(rank)))?, shape };
        let len = place.size().and_then(|size| operation.len_within(size));
        let len =
            len.ok_or_else(|| self.error(Fault::Argument("the origin's and the target's data differ in length")))?;
        let _timer = self.group.local.time(Call::Access, len);
        match &target.shared {
            _ if len == 0 => Ok(()),
            Some(shared) => {
                shared.access(rank, &place, len, operation, self.custom.as_ref()).map_err(|fault| self.error(fault))
            }
            None => self.request(host, rank, &place, len, operation),
        }
    }

    /// Takes the lock that [`Epoch::LockAll`] has put off, or else fails.
    #[cold]
    fn enter(&self, host: &impl Host, rank: u32) -> Result<()> {
        let _timer = self.group.local.time(Call::Epoch, 0);
        self.require(self.epochs.epoch() == Epoch::LockAll, Fault::Sync("no access epoch is open on that target"))?;
        let _alone = estafet_sys::lock(&self.locking);
        if self.epochs.access(rank) == Access::None { self.acquire(host, rank, LockKind::Shared) } else { Ok(()) }
    }

    #[inline(never)]
    fn request(&self, host: &impl Host, rank: u32, place: &Place, len: usize, operation: &Operation) -> Result<()> {
        self.require(place.span().is_some_and(|span| span.end <= self.targets[rank as usize].len), Fault::Range(rank))?;
        let remote = self.remote(rank)?;
        let is_full = self.group.progress.with(|state| {
            state.prepare_to_send(remote.peer, 0);
            let origin = &mut state.osc.window(self.number).origin;
            origin.start(
                &mut Messages { pml: &mut state.pml, endpoint: &mut state.endpoint },
                remote,
                place,
                len,
                operation,
            );
            origin.is_full().then(|| origin.last())
        });
        if let Some(last) = is_full {
            self.await_answers(host, Awaited::Operations { window: self.number, rank: None, last }, None);
        }
        Ok(())
    }

    /// Waits for something that needs targets to serve requests: those with requests pending, and `also`.
    fn await_answers(&self, host: &impl Host, awaited: Awaited, also: Option<Remote>) {
        let is_over = self.group.progress.with(|state| {
            state.flush();
            state.is_over(&awaited)
        });
        if is_over || self.group.block_until(host, &awaited, Instant::now() + WAKE_TARGET_AFTER) {
            return;
        }
        self.group.progress.with(|State { endpoint, osc, .. }| {
            for peer in osc.awaited_peers(self.number).into_iter().chain(also.map(|remote| remote.peer)) {
                endpoint.wake(peer);
            }
        });
        self.group.block(host, awaited, None);
    }

    /// Waits until the requests so far to `rank`, or to all, have ended, after those that `add` starts.
    #[inline(never)]
    fn complete(
        &self,
        host: &impl Host,
        rank: Option<u32>,
        add: impl FnOnce(&mut Origin, &mut Messages<'_, Transports, C>),
    ) -> Result<()> {
        let last = self.with_origin(|origin, messages| {
            add(origin, messages);
            origin.last()
        });
        self.await_answers(host, Awaited::Operations { window: self.number, rank, last }, None);
        self.with_origin(|origin, _| origin.take_fault(rank)).map_or(Ok(()), |fault| Err(self.error(fault)))
    }

    /// Whether operations on `rank`, or on any, are requests.
    #[inline(always)]
    fn has_requests(&self, rank: Option<u32>) -> bool {
        rank.map_or(!self.is_all_shared, |rank| self.targets[rank as usize].shared.is_none())
    }

    /// Waits until the buffers of the operations so far on `rank`, or on all, are free. With `at_target` they are done there too.
    #[inline(always)]
    pub fn finish(&self, host: &impl Host, rank: Option<u32>, at_target: bool) -> Result<()> {
        let _timer = self.group.local.time(Call::Epoch, 0);
        rank.map(|rank| self.target(rank)).transpose()?;
        if self.has_requests(rank) {
            self.complete(host, rank, |origin, messages| {
                if at_target {
                    origin.flush(messages, rank)
                }
            })?;
        }
        self.sync(host);
        Ok(())
    }

    /// Orders this rank's loads and stores of window memory with those of others.
    #[inline(always)]
    pub fn sync(&self, host: &impl Host) {
        // With the same fence on the rank that accesses those bytes next.
        fence(SeqCst);
        if self.syncs.add().is_multiple_of(SYNCS_PER_POLL) {
            self.poll(host);
        }
    }

    #[cold]
    fn poll(&self, host: &impl Host) {
        let is_active = self.group.progress.poll();
        host.progress();
        if !is_active && self.group.local.yields_when_idle.load(Relaxed) {
            std::thread::yield_now();
        }
    }

    /// Has `done` called, with no lock held, when the buffers of the operations so far on `rank` are free.
    pub fn notify(self: &Arc<Self>, rank: u32, done: impl FnOnce(Result<()>) + Send + 'static) {
        match self.target(rank) {
            Ok(Target { shared: None, .. }) => {}
            other => return done(other.map(drop)),
        }
        let window = Arc::clone(self);
        let last = self.with_origin(|origin, messages| {
            messages.endpoint.transport_mut().flush();
            origin.last()
        });
        Arc::clone(&self.group).resume(Box::pin(async move {
            window.group.suspend(Awaited::Operations { window: window.number, rank: Some(rank), last }, None).await;
            let fault = window.group.progress.with(|state| state.osc.take_fault(window.number, &window.epochs, rank));
            done(fault.map_or(Ok(()), |fault| Err(window.error(fault))));
        }));
    }

    /// Adds `region` to a dynamic window.
    pub fn attach(&self, region: RegionMut) -> Result<()> {
        let is_added = self.group.progress.with(|state| state.osc.window(self.number).memory.attach(region));
        self.require(
            is_added,
            Fault::Argument("the window is not dynamic, or the memory overlaps some that is attached"),
        )
    }

    /// Takes out the region that starts at `address`.
    pub fn detach(&self, address: usize) -> Result<()> {
        let is_removed = self.group.progress.with(|state| state.osc.window(self.number).memory.detach(address));
        self.require(is_removed, Fault::Argument("no memory has been attached at that address"))
    }

    /// Returns when every rank has called it, and then nothing touches its memory. It is the last call, unless it fails.
    pub fn free(&self, host: &impl Host) -> Result<()> {
        let _timer = self.group.local.time(Call::Epoch, 0);
        self.require(
            self.epochs.is_free() && !self.epochs.is_exposed(),
            Fault::Sync("a window is freed with an epoch open"),
        )?;
        self.finish(host, None, true).and(self.barrier(host))?;
        self.group.progress.with(|state| state.osc.remove(self.number));
        self.group.local.served_windows.fetch_sub((!self.is_all_shared).into(), Relaxed);
        self.group.progress.add_urgency(-isize::from(self.targets.iter().any(|target| target.is_remote)));
        Ok(())
    }

    fn barrier(&self, host: &impl Host) -> Result<()> {
        estafet_sys::lock(&self.collectives).run(host, Collective::Barrier)
    }
}
