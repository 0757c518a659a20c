//! Opening an engine, waiting on it, and closing it.

use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use estafet_btl::{Address, Failure, Identity, PeerId};
use estafet_endpoint::Endpoint;
use estafet_inspect::RankProfile;
use estafet_mca::Settings;
use estafet_pml::{Context, Counters, Outcome, Pml, Status, TagDecoder};
use estafet_progress::{
    AsyncProgress, Host, LocalRanks, NoHost, Progress, ServiceThread, Sleeper, WaitError, WaitPolicy, notice,
};
use estafet_sys::{CpuSet, lock};

use crate::api::{Error, PeerError};
use crate::inspector::{Inspector, program_name};
use crate::local::Local;
use crate::params;
use crate::profiler::{Call, Profiler};
use crate::registry::{Addition, Transports};
use crate::state::{Requests, Runnable, State};

/// The entry of an address that lists its endpoint's CPUs.
const CPUS: &str = "cpus";
const REPORT_CLOSING_AFTER: Duration = Duration::from_secs(10);

pub(crate) fn set_cpus(address: &mut Address, cpus: &CpuSet) {
    address.add_entry(CPUS, postcard::to_stdvec(cpus).expect("a vector takes any set"));
}

pub(crate) fn cpus_of(address: &Address) -> CpuSet {
    address.entry(CPUS).and_then(|entry| postcard::from_bytes(entry).ok()).unwrap_or_default()
}

/// What an engine is opened with, beside the parameters.
pub struct Options<'a> {
    /// What messages call it, such as "rank 3".
    pub role: &'a str,
    /// The name of its job and its rank there, if a launcher has told.
    pub place: Option<(&'a str, u32)>,
    /// The number of ranks in that job.
    pub ranks: usize,
    /// What tags mean, for reports.
    pub tag_decoder: TagDecoder,
    /// Transports from other crates.
    pub additions: &'a [Addition],
    /// Its peers get only its [`CompactAddress`](crate::CompactAddress), and look up the rest.
    pub is_compact: bool,
}

/// An endpoint that any thread may use. Dropping it without closing looks like a death to its peers.
///
/// Its flags and counts are relaxed atomics: each is a hint, or is confirmed under the lock.
pub struct Engine<C> {
    pub(crate) progress: Arc<Progress<State<C>>>,
    /// A send may have left frames staged.
    pub(crate) needs_flush: AtomicBool,
    /// The numbers below this have been handed out for peers.
    pub(crate) peer_count: AtomicU32,
    pub(crate) local: Arc<Local>,
    /// Whether `local` has a profiler. The fast paths find it here with one load fewer.
    pub(crate) is_profiled: bool,
    /// Its job, if a launcher has told, and the size of that.
    job: Option<String>,
    ranks: usize,
    /// The endpoints on this host.
    pub(crate) local_ranks: Mutex<(HashSet<Identity>, LocalRanks)>,
    /// What the program's own event loop sleeps on, once it has asked for that.
    pub(crate) event_loop: OnceLock<Arc<Sleeper>>,
    /// Arming empties that descriptor, and must not swallow a wake-up.
    pub(crate) is_woken: AtomicBool,
    /// Until it is closed.
    pub(crate) service: Mutex<Option<ServiceThread>>,
    address: Address,
    job_name: Arc<Mutex<Option<String>>>,
    show_counters: bool,
    /// A forked child shares our sockets, and has no service thread.
    pid: u32,
}

impl<C: Runnable> Engine<C> {
    /// An endpoint's number for itself.
    pub const SELF: PeerId = PeerId(0);

    /// Opens the transports and starts the service thread.
    pub fn open(settings: &Settings, options: Options<'_>) -> Result<Self, Error> {
        let Options { role, place, ranks, .. } = options;
        let pid = std::process::id();
        let name = format!("{role} (pid {pid} on {})", rustix::system::uname().nodename().to_string_lossy());
        let mut address = Address::local(name).map_err(Error::System)?;
        set_cpus(&mut address, &CpuSet::current());
        estafet_bootstrap::allow_cma_from_job();

        let (transports, mut tasks) = Transports::open(settings, &mut address, &options)?;
        let sleeper = Sleeper::new(transports.descriptors()).map_err(Error::System)?;
        let profiler = settings.get(&params::PROFILE_DIRECTORY).first().map(|path| Arc::new(Profiler::new(path)));
        let local = Arc::new(Local::new(&address, transports.has_shared_memory(), profiler.clone()));
        let state = State::new(Endpoint::new(transports, place), Pml::new(settings), profiler);
        let (progress, async_progress) =
            AsyncProgress::new(state, sleeper, WaitPolicy::new(settings), &address.name).map_err(Error::System)?;
        let job_name = Arc::new(Mutex::new(place.map(|(job, _)| job.into())));
        tasks.push(Box::new(Inspector::new(
            settings,
            &address,
            ranks,
            options.tag_decoder,
            &job_name,
            &progress,
            &local,
        )));
        tasks.push(Box::new(async_progress));

        let engine = Self {
            progress,
            needs_flush: AtomicBool::new(false),
            peer_count: AtomicU32::new(0),
            is_profiled: local.profiler.is_some(),
            job: place.map(|(job, _)| job.into()),
            ranks,
            local,
            local_ranks: Mutex::new((HashSet::new(), LocalRanks::under_current_quota())),
            event_loop: OnceLock::new(),
            is_woken: AtomicBool::new(false),
            service: Mutex::new(Some(ServiceThread::spawn(tasks).map_err(Error::System)?)),
            address,
            job_name,
            show_counters: settings.get(&params::SHOW_COUNTERS),
            pid,
        };
        engine.note_peer(&engine.address);
        engine.add_peer(&engine.address, place);
        Ok(engine)
    }

    /// What peers need in order to add this endpoint. It holds a secret.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Gives the name that all ranks of its job have in common, for reports.
    pub fn name_job(&self, name: String) {
        *lock(&self.job_name) = Some(name);
    }

    /// Prints what the user should see once per job. One rank calls it, before it notes peers. If it returns true,
    /// there may be more to say of any of them, so that rank should note them all.
    pub fn print_job_notices(&self, settings: &Settings) -> bool {
        for warning in settings.warnings() {
            notice("warning", warning);
        }
        self.progress.with(|state| {
            let transports = state.endpoint.transport_mut();
            if settings.get(&params::SHOW_TRANSPORTS) {
                notice(
                    concat!("version ", env!("CARGO_PKG_VERSION")),
                    format_args!("transports {}", transports.names()),
                );
            }
            transports.warn_for_job()
        })
    }

    /// Sends on the frames that are staged. Every call that may wait, or that asks about a request, does this first.
    #[inline(always)]
    pub fn flush(&self) {
        if self.needs_flush.load(Relaxed) {
            self.flush_now();
        }
    }

    #[cold]
    #[inline(never)]
    fn flush_now(&self) {
        let _timer = self.local.time(Call::Messages, 0);
        self.progress.with(|state| {
            self.needs_flush.store(false, Relaxed);
            state.flush();
        });
    }

    /// The error of a wait that is too deep.
    pub fn too_deep(&self) -> WaitError {
        self.progress.too_deep()
    }

    /// Polls once and runs the completions. Says whether anything happened.
    #[inline]
    pub fn poll(&self) -> bool {
        if self.is_profiled && self.profiler().is_poll_due() {
            return self.poll_with_timer();
        }
        // A program that tests in a loop finds nothing nearly every time.
        !self.poll_if_idle() && self.poll_fully()
    }

    #[inline(always)]
    fn poll_if_idle(&self) -> bool {
        self.progress.poll_if_idle(
            #[inline(always)]
            |state| state.is_idle(),
        )
    }

    #[inline(never)]
    fn poll_fully(&self) -> bool {
        let _timer = self.local.time(Call::Messages, 0);
        self.progress.poll()
    }

    #[cold]
    #[inline(never)]
    fn poll_with_timer(&self) -> bool {
        let timer = self.profiler().time_idle_poll();
        let is_idle = self.poll_if_idle();
        drop(timer);
        !is_idle && self.poll_fully()
    }

    #[inline(always)]
    pub(crate) fn profiler(&self) -> &Profiler {
        self.local.profiler.as_ref().expect("`is_profiled` says so")
    }

    /// Waits until `done`, which runs under the lock on any waiting thread, returns a value.
    #[inline]
    pub fn wait<R: Send>(
        &self,
        host: &impl Host,
        deadline: Option<Instant>,
        mut done: impl FnMut(&mut Requests<'_, C>) -> Option<R> + Send,
    ) -> Result<R, WaitError> {
        self.wait_for_state(host, deadline, move |state| done(&mut Requests(&mut state.pml)))
    }

    #[inline]
    pub(crate) fn wait_for_state<R: Send>(
        &self,
        host: &impl Host,
        deadline: Option<Instant>,
        mut done: impl FnMut(&mut State<C>) -> Option<R> + Send,
    ) -> Result<R, WaitError> {
        let _timer = self.local.time(Call::Messages, 0);
        let mut result = None;
        self.flush();
        self.progress.wait(host, deadline, |state| done(state).map(|value| result = Some(value)).is_some())?;
        Ok(result.expect("a wait ends when its condition holds"))
    }

    /// Whether a thread that finds nothing to do should yield its CPU.
    #[inline]
    pub fn yields_when_idle(&self) -> bool {
        self.local.yields_when_idle.load(Relaxed)
    }

    /// What this endpoint has done so far.
    pub fn counters(&self) -> Counters {
        let mut counters = self.progress.with(|state| state.pml.counters(&state.endpoint));
        counters.collectives = self.local.collectives.get();
        counters.one_sided_calls = self.local.one_sided_calls.get();
        counters
    }

    /// The error, if any, of a request that had room for `capacity` bytes. A status that names no peer has none.
    #[cold]
    pub fn error(&self, status: &Status, capacity: usize) -> Option<Error> {
        let peer = match status.outcome {
            Outcome::Done => return None,
            Outcome::Truncated => return Some(Error::Truncated { status: (*status).into(), capacity }),
            Outcome::Cancelled => return Some(Error::Cancelled),
            Outcome::Declined(peer) | Outcome::Failed(peer) => peer,
        };
        self.progress.with(|state| {
            let peer = state.endpoint.peers().get(peer)?;
            let failure = peer.failure().filter(|_| matches!(status.outcome, Outcome::Failed(_))).cloned();
            Some(Error::Peer(PeerError::new(peer.name().into(), failure.unwrap_or_else(Failure::declined))))
        })
    }

    fn save_profile(&self, profiler: &Profiler) {
        let profile = RankProfile {
            name: self.address.name.clone(),
            job: self.job.clone(),
            size: self.ranks,
            program: program_name(),
            is_oversubscribed: self.yields_when_idle(),
            ..RankProfile::default()
        };
        let counters = self.counters();
        let profile = self.progress.with(|state| profiler.complete(profile, state, &counters));
        let path = profiler.directory().join(format!("{}.json", self.address.token.identity()));
        if let Err(error) = profile.save(&path) {
            let remedy = "run `estafet profile` in a directory that all hosts share";
            notice(&self.address.name, format_args!("cannot write {}: {error}; {remedy}", path.display()));
        }
    }

    /// Has reports call communicators by the names that `name_of` gives. It runs on the service thread.
    pub fn name_contexts(&self, name_of: impl Fn(Context) -> Option<String> + Send + Sync + 'static) {
        self.local.context_names.get_or_init(|| Box::new(name_of));
    }

    /// Delivers what is owed, tells the peers that we leave in good order, and ends the service thread.
    pub fn close(&self) -> Result<(), WaitError> {
        if self.is_forked() || lock(&self.service).is_none() {
            return Ok(());
        }
        if let Some(profiler) = &self.local.profiler {
            self.save_profile(profiler);
        }
        self.progress.start_and_wait(&NoHost, |state| state.pml.begin_close(&mut state.endpoint), |_, ()| true)?;
        let is_closed = |state: &mut State<C>| try_close(state).is_ok().then_some(());
        if self.wait_for_state(&NoHost, Some(Instant::now() + REPORT_CLOSING_AFTER), is_closed).is_err() {
            let awaited = |state: &mut State<C>| {
                try_close(state).err()?.map(|peer| state.endpoint.peers()[peer].name().to_owned())
            };
            if let Some(peer) = self.progress.with(awaited) {
                let advice = "still waiting. Make sure that it receives all that was sent to it";
                notice(
                    &self.address.name,
                    format_args!("closing has waited {REPORT_CLOSING_AFTER:?} for {peer}; {advice}"),
                );
            }
            self.wait_for_state(&NoHost, None, is_closed)?;
        }
        drop(lock(&self.service).take());
        if self.show_counters {
            notice(&self.address.name, self.counters());
        }
        Ok(())
    }
}

/// Closes the endpoint if nothing is owed to any peer. Otherwise names one that it waits for, if it can.
fn try_close<C: Runnable>(State { endpoint, pml, .. }: &mut State<C>) -> Result<(), Option<PeerId>> {
    if !pml.is_drained() || endpoint.peers().has_work() {
        return Err(pml.awaited_peer().or(endpoint.peers().busy_peer()));
    }
    pml.close();
    endpoint.close().map_or(Ok(()), |peer| Err(Some(peer)))
}

impl<C> Engine<C> {
    /// Whether this is a forked child, which must leave the engine alone.
    pub fn is_forked(&self) -> bool {
        self.pid != std::process::id()
    }
}

impl<C> Drop for Engine<C> {
    fn drop(&mut self) {
        if self.is_forked() {
            // The thread, the links and the queues are the parent's, also after it has closed.
            std::mem::forget((lock(&self.service).take(), Arc::clone(&self.progress)));
        }
    }
}
