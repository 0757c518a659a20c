//! An endpoint is an engine, and the objects that it is bound to.

use std::collections::{HashMap, HashSet};
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use estafet_engine::{
    BTL, Claim, CompactAddress, Engine, Identity, Members, NoHost, Options, Peer, PeerId, Scope, WaitError,
    load_settings, lock,
};
use estafet_mca::{Assignment, Level, Settings, Sources};
use estafet_progress::BiasedLock;
use estafet_sys::fabric::*;

use crate::address_vector::AddressVector;
use crate::code::{Code, Result};
use crate::driver::{Condition, Driven, Driver, Others};
use crate::operation::{Held, Operation, Reporter, Reports, context_of};
use crate::tags;

/// The flag of each direction. What there is one of for each is indexed alike.
pub const DIRECTIONS: [u64; 2] = [FI_SEND, FI_RECV];
/// The engine learns of a delivery only by the match.
pub const SYNCHRONOUS: u64 = FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;

#[derive(Clone, Default)]
pub struct Bindings {
    pub vector: Option<Arc<AddressVector>>,
    pub reports: [Reports; 2],
}

/// The engine's numbers for the entries of one version of the address vector.
#[derive(Default)]
struct PeerIds {
    version: u64,
    removals: u64,
    /// By index. Each has been noted, and is added when it is first named.
    ids: Vec<Option<PeerId>>,
}

/// Its atomics are relaxed, as none guards other memory.
pub struct Endpoint {
    pub reporter: Arc<Reporter>,
    pub name: CompactAddress,
    pub capabilities: u64,
    /// Of the operations that take none.
    pub flags: [AtomicU64; 2],
    /// A multi-receive is released when it has less room than this.
    pub least_room: AtomicUsize,
    /// By context.
    pub claims: Mutex<HashMap<usize, Claim>>,
    draft: Mutex<Bindings>,
    vector: OnceLock<Arc<AddressVector>>,
    peer_ids: BiasedLock<PeerIds>,
    /// We are told of no job, but a host gives each rank the addresses of its own job first: this many.
    job: Arc<Mutex<HashSet<Identity>>>,
    job_size: usize,
}

/// The transport over libfabric is left out, whatever `btl` allows: a host can use its provider without us.
fn settings() -> Result<Settings> {
    let mut sources = Sources::from_environment();
    let chosen = load_settings(&sources)?.get(&BTL);
    let ours = ["sm", "tcp", "verbs"].into_iter();
    let btl = match chosen.required() {
        [] => Vec::from_iter(["^ofi"].into_iter().chain(ours.filter(|name| !chosen.allows(name)))),
        _ => Vec::from_iter(["self"].into_iter().chain(ours.filter(|name| chosen.allows(name)))),
    };
    let btl = btl.join(",");
    sources.assignments.push(Assignment::new("btl", &btl, Level::CommandLine, "the libfabric provider"));
    Ok(load_settings(&sources)?)
}

fn drivers(reports: &[Reports; 2]) -> impl Iterator<Item = &Driver> {
    let queues = reports.iter().flat_map(|it| &it.queue).map(|queue| &queue.driver);
    queues.chain(reports.iter().flat_map(|it| &it.counter).map(|counter| &counter.driver))
}

impl Endpoint {
    pub fn open(capabilities: u64, flags: [u64; 2]) -> Result<Self> {
        let settings = settings()?;
        let (rank, size) = estafet_bootstrap::apparent_place().unzip();
        let role = &CompactAddress::role(rank);
        let options = Options {
            role,
            place: None,
            ranks: size.unwrap_or(1),
            tag_decoder: tags::of_host(),
            additions: &[],
            is_compact: true,
        };
        let engine = Engine::open(&settings, options)?;
        if rank.is_none_or(|rank| rank == 0) {
            engine.print_job_notices(&settings);
        }
        let name = CompactAddress::new(engine.address(), rank);
        let job = Arc::new(Mutex::new(HashSet::from([name.identity()])));
        for kind in [FI_MSG, FI_TAGGED].into_iter().filter(|_| size.is_some()) {
            let job = Arc::clone(&job);
            let is_member = Box::new(move |peer: &Peer| lock(&job).contains(&peer.identity()));
            engine.declare_group(Scope::Context(context_of(kind)), Members { is_member, watched: Vec::new() });
        }
        Ok(Self {
            reporter: Reporter::new(engine),
            name,
            capabilities,
            flags: flags.map(AtomicU64::new),
            least_room: AtomicUsize::new(16 << 10),
            claims: Mutex::default(),
            draft: Mutex::default(),
            vector: OnceLock::new(),
            peer_ids: BiasedLock::new(PeerIds::default()),
            job,
            job_size: size.unwrap_or(usize::MAX),
        })
    }

    #[inline(always)]
    pub fn engine(&self) -> &Engine<Operation> {
        &self.reporter.engine
    }

    pub fn bind(&self, change: impl FnOnce(&mut Bindings) -> Result<()>) -> Result<()> {
        Code::BAD_STATE.unless(self.vector.get().is_none())?;
        let mut draft = lock(&self.draft);
        let mut changed = draft.clone();
        change(&mut changed).map(|()| *draft = changed)
    }

    pub fn enable(self: &Arc<Self>) -> Result<()> {
        let Bindings { vector, reports } = lock(&self.draft).clone();
        let vector = vector.ok_or(Code(FI_ENOAV as _))?;
        for (direction, reports) in DIRECTIONS.into_iter().zip(&reports) {
            Code(FI_ENOCQ as _).unless(reports.queue.is_some() || self.capabilities & direction == 0)?;
        }
        let reports = self.reporter.reports.get_or_init(|| reports);
        self.vector.get_or_init(|| vector);
        drivers(reports).try_for_each(|driver| driver.add(&(Arc::clone(self) as _)))
    }

    /// Its address vector, once it is enabled.
    #[inline]
    pub fn vector(&self) -> Result<&AddressVector> {
        self.vector.get().map(|vector| &**vector).ok_or(Code::BAD_STATE)
    }

    #[inline]
    pub fn peer(&self, index: u64) -> Result<PeerId> {
        let vector = self.vector()?;
        let mut peers = self.peer_ids.lock();
        match peers.ids.get(index as usize) {
            Some(&Some(peer)) if peers.version == vector.version() => Ok(peer),
            _ => self.add_peer(vector, &mut peers, index as usize),
        }
    }

    #[cold]
    fn add_peer(&self, vector: &AddressVector, peers: &mut PeerIds, index: usize) -> Result<PeerId> {
        self.note_new_addresses(vector, peers);
        let (id, address) = peers.ids.get_mut(index).zip(vector.get(index)).ok_or(Code::INVALID)?;
        Ok(*id.insert(self.engine().add_peer(&address.expand(self.engine().address()), None)))
    }

    #[cold]
    fn note_new_addresses(&self, vector: &AddressVector, peers: &mut PeerIds) {
        if std::mem::replace(&mut peers.version, vector.version()) == peers.version {
            return;
        }
        let (len, removals) = vector.extent();
        // After a removal an index may come to mean another peer, so a table with gaps is read anew.
        if std::mem::replace(&mut peers.removals, removals) != removals {
            peers.ids.clear();
        }
        for address in (peers.ids.len()..len).filter_map(|index| vector.get(index)) {
            self.engine().note_peer(&address.expand(self.engine().address()));
            let mut job = lock(&self.job);
            if job.len() < self.job_size {
                job.insert(address.identity());
            }
        }
        let least = lock(&self.job).iter().min().copied();
        self.engine().name_job(least.expect("it has ourselves").to_string());
        peers.ids.resize(len, None);
    }

    /// Cancels the operation with this context. One that has ended already has its own entry, and that is no error.
    ///
    /// MPICH takes a receive for cancelled unless its entry is among the next few that it reads, and then drops the
    /// message. So a receive that has been matched is finished here, and its entry goes to the front of the queue.
    pub fn cancel(&self, context: usize) {
        let Some(reports) = self.reporter.reports.get().filter(|_| context != 0) else { return };
        self.engine().cancel_where(1, |operation| operation.context == context);
        let is_receiving = |it: &Operation| it.context == context && it.flags & (FI_RECV | FI_MULTI_RECV) == FI_RECV;
        // No code of the host's runs inside a wait, so this one cannot be too deep.
        let _ = self.engine().wait(&NoHost, None, |requests| (!requests.is_unreported(is_receiving)).then_some(()));
        if let Some(queue) = &reports[1].queue {
            queue.move_to_front(context);
        }
    }

    /// Drops what is outstanding, in silence. Injected messages have been promised, and are delivered.
    pub fn close(self: &Arc<Self>) {
        for driver in self.reporter.reports.get().into_iter().flat_map(drivers) {
            driver.remove(&(Arc::clone(self) as _));
        }
        self.reporter.is_closed.store(true, Relaxed);
        if !self.engine().is_forked() {
            let is_dropped = |it: &Operation| !matches!(it.held, Held::Copy(_)) || it.flags & SYNCHRONOUS != 0;
            self.engine().cancel_where(usize::MAX, is_dropped);
        }
        self.engine().close().expect("no code of the host's runs inside a wait");
    }
}

impl Driven for Endpoint {
    fn poll(&self) -> bool {
        // A rank that only receives must know its neighbours too.
        if let Some(vector) = self.vector.get().filter(|vector| vector.version() != self.peer_ids.lock().version) {
            self.note_new_addresses(vector, &mut self.peer_ids.lock());
        }
        self.engine().poll()
    }

    fn yields_when_idle(&self) -> bool {
        self.engine().yields_when_idle()
    }

    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.engine().descriptor()?)
    }

    fn arm(&self) -> Option<Duration> {
        self.engine().arm()
    }

    fn wait(
        &self,
        others: &Others<'_>,
        deadline: Option<Instant>,
        done: &Condition<'_>,
    ) -> std::result::Result<(), WaitError> {
        self.engine().wait(others, deadline, |_| done().then_some(()))
    }

    fn wake_waits(&self) {
        self.engine().wake_waits();
    }
}
