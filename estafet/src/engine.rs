//! One endpoint, assembled: the PML over the transports, under the wait-sync, with a service thread.
//!
//! This is what the front ends in this workspace build on. It is no part of the stable API, and it trusts its
//! callers: through [`Pml::transport`], safe code could forge a frame that has a peer write anywhere in this process.

mod added;
mod blocking;
mod compact;
mod explainer;
mod fallback;
mod foreign;
mod inspector;
mod membership;
mod opening;
mod peers;
mod routes;
mod settings;
mod transports;

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use added::{Addition, Component};
pub use compact::CompactAddress;
pub use estafet_btl::{Address, Pack, PeerId, Region, RegionMut, WIRE_VERSION};
use estafet_btl::{Armed, Failure, Identity, Transport};
use estafet_btl_sm::Presence;
use estafet_btl_tcp::Staging;
pub use estafet_inspect::Heading;
use estafet_mca::Settings;
pub use estafet_pml::*;
pub use estafet_progress::{AbortOnUnwind, Host, NoHost, notice};
use estafet_progress::{Background, Crowd, Policy, Progress, Service, Sleeper, Source, WaitError};
use estafet_sys::CpuSet;
pub use estafet_sys::lock;
use inspector::Inspector;
pub use membership::Membership;
pub use settings::{BTL, all_params, load_settings, load_settings_with};
pub use transports::Transports;

use crate::{Error, PeerError};

/// The entry of an address that lists its endpoint's CPUs.
const CPUS: &str = "cpus";
/// The service thread holds the engine for at most this many polls.
const POLLS_PER_VISIT: usize = 32;
const REPORT_CLOSING_AFTER: Duration = Duration::from_secs(10);

fn set_cpus(address: &mut Address, cpus: &CpuSet) {
    address.add_entry(CPUS, postcard::to_stdvec(cpus).expect("a vector takes any set"));
}

fn cpus_of(address: &Address) -> CpuSet {
    address.entry(CPUS).and_then(|entry| postcard::from_bytes(entry).ok()).unwrap_or_default()
}

/// What a request does when it completes. It runs with no lock held, and may use the engine.
pub trait Runnable: Completion + Send + 'static {
    /// Runs it.
    fn run(self, status: Status);
}

struct State<C>(Pml<Transports, C>);

impl<C: Runnable> Source for State<C> {
    type Completion = (C, Status);

    #[inline]
    fn poll(&mut self) -> bool {
        self.0.poll()
    }

    #[inline(always)]
    fn pop_completion(&mut self) -> Option<(C, Status)> {
        self.0.pop_completion()
    }

    #[inline(always)]
    fn complete((completion, status): (C, Status)) {
        completion.run(status);
    }

    fn arm(&mut self) -> Armed {
        self.0.arm()
    }

    fn disarm(&mut self) {
        self.0.disarm();
    }
}

/// An endpoint that any thread may use. Dropping it without closing looks like a death to its peers.
pub struct Engine<C> {
    progress: Arc<Progress<State<C>>>,
    presence: Option<Presence>,
    staging: Option<Staging>,
    address: Address,
    job: Arc<Mutex<Option<String>>>,
    /// The endpoints on this host.
    crowd: Mutex<(HashSet<Identity>, Crowd)>,
    /// Its threads, until it is closed.
    service: Mutex<Option<(Option<Background>, Service)>>,
    /// Relaxed: it is a hint.
    is_polite: AtomicBool,
    foreign: foreign::ForeignLoop,
    show_counters: bool,
    preconnects: bool,
    transports: String,
    /// A forked child shares our sockets, and has no service thread.
    pid: u32,
}

#[doc(hidden)]
impl From<WaitError> for Error {
    #[cold]
    fn from(error: WaitError) -> Self {
        match error {
            WaitError::TimedOut => Self::TimedOut,
            WaitError::TooDeep(_) => Self::NestedWait(error.to_string()),
        }
    }
}

#[doc(hidden)]
impl From<estafet_bootstrap::Error> for Error {
    fn from(error: estafet_bootstrap::Error) -> Self {
        Self::Startup(error.to_string())
    }
}

impl<C: Runnable> Engine<C> {
    /// Opens an endpoint that messages call `role`, such as "rank 3", in a job of that many `ranks`.
    /// It is its own first peer, [`Transports::SELF`].
    pub fn open(
        settings: &Settings,
        role: &str,
        ranks: usize,
        dialect: Dialect,
        additions: &[Addition],
    ) -> Result<Self, Error> {
        let (pid, system) = (std::process::id(), rustix::system::uname());
        let mut address = Address::local(format!("{role} (pid {pid} on {})", system.nodename().to_string_lossy()))
            .map_err(Error::System)?;
        set_cpus(&mut address, &CpuSet::current());
        estafet_bootstrap::allow_cma_from_job();
        let (transports, mut duties) = Transports::open(settings, &mut address, ranks, additions)?;
        let (sleeper, names) = (Sleeper::new(transports.descriptors()).map_err(Error::System)?, transports.names());
        let wants_background = settings.get(&estafet_progress::params::BACKGROUND);
        let stand_in =
            wants_background.then(|| Sleeper::new(transports.descriptors())).transpose().map_err(Error::System)?;
        let (presence, staging) = (transports.presence(), transports.staging());
        let progress = Arc::new(Progress::new(State(Pml::new(transports, settings)), sleeper, Policy::new(settings)));
        let job = Arc::default();
        duties.push(Box::new(Inspector::new(settings, &address, ranks, dialect, &job, &progress)));
        let (visited, name) = (Arc::clone(&progress), address.name.clone());
        let service = Service::spawn(duties, move |now| visit(&visited, &name, now)).map_err(Error::System)?;
        let background = stand_in
            .map(|it| Background::spawn(&progress, it, |it| it.0.visit(), |it| it.0.transport().arm()))
            .transpose()
            .map_err(Error::System)?;
        let engine = Self {
            progress,
            presence,
            staging,
            address,
            job,
            crowd: Mutex::new((HashSet::new(), Crowd::under_current_quota())),
            service: Mutex::new(Some((background, service))),
            is_polite: AtomicBool::new(false),
            foreign: Default::default(),
            show_counters: settings.get(&settings::SHOW_COUNTERS),
            preconnects: settings.get(&settings::PRECONNECT),
            transports: names,
            pid,
        };
        engine.note(&engine.address);
        engine.add(&engine.address);
        Ok(engine)
    }

    /// What peers need in order to add this endpoint. It holds a secret.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Gives the name that all ranks of its job have in common, for reports.
    pub fn name_job(&self, name: String) {
        *lock(&self.job) = Some(name);
    }

    /// Says what the user should hear once per job. One rank calls it, before it adds peers. If it
    /// returns true, there may be more to say of any of them, so that rank should survey them all.
    pub fn report(&self, settings: &Settings) -> bool {
        settings.warnings().iter().for_each(|warning| notice("warning", warning));
        if settings.get(&settings::SHOW_TRANSPORTS) {
            notice(concat!("version ", env!("CARGO_PKG_VERSION")), format_args!("transports {}", self.transports));
        }
        self.with(|pml| pml.transport().speak_for_job())
    }

    /// Sends on the frames that are staged. Every call that may wait, or that asks about a request, does this first.
    #[inline(always)]
    pub fn flush(&self) {
        if self.staging.as_ref().is_some_and(Staging::is_pending) {
            self.flush_now();
        }
    }

    #[cold]
    #[inline(never)]
    fn flush_now(&self) {
        self.with(|pml| pml.transport().flush());
    }

    /// Runs `f` on the PML, under the lock. Completions are left for the next poll or wait.
    #[inline(always)]
    pub fn with<R>(&self, f: impl FnOnce(&mut Pml<Transports, C>) -> R) -> R {
        self.progress.with(
            #[inline(always)]
            |state| f(&mut state.0),
        )
    }

    /// Like [`with`](Self::with), unless that would take more than plain stores.
    #[inline(always)]
    pub fn try_with<R>(&self, f: impl FnOnce(&mut Pml<Transports, C>) -> Option<R>) -> Option<R> {
        self.progress.try_with(
            #[inline(always)]
            |state| f(&mut state.0),
        )
    }

    /// The error of a wait that is too deep.
    pub fn too_deep(&self) -> WaitError {
        self.progress.too_deep()
    }

    /// Polls once and runs the completions. Says whether anything happened.
    #[inline]
    pub fn poll(&self) -> bool {
        self.progress.poll()
    }

    /// The same, with `run` in place of each completion's own.
    #[inline(always)]
    pub fn poll_with(&self, run: impl Fn(C, Status)) -> bool {
        self.progress.poll_with(|(completion, status)| run(completion, status))
    }

    /// Waits until `done`, which runs under the lock on any waiting thread, returns a value.
    #[inline]
    pub fn wait<R: Send>(
        &self,
        host: &impl Host,
        deadline: Option<Instant>,
        mut done: impl FnMut(&mut Pml<Transports, C>) -> Option<R> + Send,
    ) -> Result<R, WaitError> {
        let mut result = None;
        self.flush();
        self.set_waiting(true);
        let waited =
            self.progress.wait(host, deadline, |state| done(&mut state.0).map(|value| result = Some(value)).is_some());
        self.set_waiting(false);
        waited?;
        Ok(result.expect("a wait ends when its condition holds"))
    }

    /// Tells local peers whether this rank will answer at once. Waits do so by themselves.
    #[inline(always)]
    pub fn set_waiting(&self, waiting: bool) {
        self.presence.iter().for_each(|presence| presence.set_waiting(waiting));
    }

    /// The error, if any, of a request that had room for `capacity` bytes.
    #[cold]
    pub fn error(&self, status: &Status, capacity: usize) -> Option<Error> {
        let (peer, declined) = match status.outcome {
            Outcome::Done => return None,
            Outcome::Truncated => return Some(Error::Truncated { status: (*status).into(), capacity }),
            Outcome::Cancelled => return Some(Error::Cancelled),
            Outcome::Declined(peer) => (peer, true),
            Outcome::Failed(peer) => (peer, false),
        };
        let (name, failure) =
            self.with(|pml| (pml.name(peer).to_owned(), pml.failure(peer).filter(|_| !declined).cloned()));
        Some(Error::Peer(PeerError::new(name, failure.unwrap_or_else(Failure::declined))))
    }

    /// Delivers what is owed, tells the peers that we leave in good order, and ends the service thread.
    pub fn close(&self) -> Result<(), WaitError> {
        if self.is_forked() || lock(&self.service).is_none() {
            return Ok(());
        }
        self.progress.before_wait(|state| state.0.begin_close())?;
        let close = |pml: &mut Pml<Transports, C>| (pml.is_drained() && pml.close().is_none()).then_some(());
        let awaited = |pml: &mut Pml<Transports, C>| if pml.is_drained() { pml.close() } else { pml.awaited_peer() };
        if self.wait(&NoHost, Some(Instant::now() + REPORT_CLOSING_AFTER), close).is_err() {
            if let Some(peer) = self.with(|pml| awaited(pml).map(|peer| pml.name(peer).to_owned())) {
                let advice = "still waiting. Make sure that it receives all that was sent to it";
                notice(
                    &self.address.name,
                    format_args!("closing has waited {REPORT_CLOSING_AFTER:?} for {peer}; {advice}"),
                );
            }
            self.wait(&NoHost, None, close)?;
        }
        drop(lock(&self.service).take());
        if self.show_counters {
            notice(&self.address.name, self.with(|pml| pml.counters()));
        }
        Ok(())
    }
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
            // The threads, links and queues are the parent's, also after it has closed.
            std::mem::forget((lock(&self.service).take(), Arc::clone(&self.progress)));
        }
    }
}

/// The service thread's turn: links come up, full rings empty and time passes while the program computes.
fn visit<C: Runnable>(progress: &Progress<State<C>>, name: &str, now: Instant) {
    let mut notices = Vec::new();
    progress.visit(|State(pml)| {
        notices = pml.tick(now);
        (0..POLLS_PER_VISIT).take_while(|_| pml.visit()).count() > 0
    });
    notices.iter().for_each(|text| notice(name, text));
}
