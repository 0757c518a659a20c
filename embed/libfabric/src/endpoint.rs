//! An endpoint is an engine, and the objects that it is bound to.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use estafet::engine::{BTL, CompactAddress, Engine, PeerId, load_settings, lock};
use estafet::transport::Identity;
use estafet_mca::{Assignment, Level, Settings, Sources};
use estafet_progress::BiasedLock;
use estafet_sys::fabric::{FI_ENOAV, FI_ENOCQ, FI_RECV, FI_SEND};

use crate::counter::Counter;
use crate::driver::Driver;
use crate::operation::Operation;
use crate::queue::Queue;
use crate::receiving::Receives;
use crate::sending::SYNCHRONOUS;
use crate::vector::Vector;
use crate::{Code, Result, dialect};

/// The flag of each direction. What there is one of for each is indexed alike.
pub const DIRECTIONS: [u64; 2] = [FI_SEND, FI_RECV];

/// Where one direction's operations are reported.
#[derive(Clone, Default)]
pub struct Reports {
    pub queue: Option<Arc<Queue>>,
    /// A success gets an entry only if it asks for one.
    pub is_selective: bool,
    pub counter: Option<Arc<Counter>>,
}

#[derive(Clone, Default)]
pub struct Bindings {
    pub vector: Option<Arc<Vector>>,
    pub reports: [Reports; 2],
}

impl Bindings {
    fn drivers(&self) -> impl Iterator<Item = &Driver> {
        let queues = self.reports.iter().flat_map(|it| &it.queue).map(|queue| &queue.driver);
        queues.chain(self.reports.iter().flat_map(|it| &it.counter).map(|counter| &counter.driver))
    }
}

/// What an endpoint knows of one edition of its address vector.
#[derive(Default)]
struct Peers {
    edition: u64,
    removals: u64,
    /// By index. Each has been surveyed, and is added when it is first named.
    numbers: Vec<Option<PeerId>>,
    /// Of all that it has seen.
    least: Option<Identity>,
}

/// Its atomics are relaxed, as none guards other memory.
pub struct Endpoint {
    pub engine: Engine<Operation>,
    pub name: CompactAddress,
    pub capabilities: u64,
    /// Of the operations that take none.
    pub flags: [AtomicU64; 2],
    pub receives: Mutex<Receives>,
    /// A buffer for many messages is posted, and untagged receives must queue behind it.
    pub has_backlog: AtomicBool,
    /// The bytes of the injected messages that are waiting to leave.
    pub copied: AtomicUsize,
    /// The peers whose loss has been printed.
    pub mourned: Mutex<HashSet<PeerId>>,
    draft: Mutex<Bindings>,
    enabled: OnceLock<Bindings>,
    peers: BiasedLock<Peers>,
}

/// Our addresses have no room for verbs or ofi, whatever `btl` allows.
fn settings() -> Result<Settings> {
    let mut sources = Sources::from_environment();
    let chosen = load_settings(&sources)?.get(&BTL);
    let left_out = ["sm", "tcp"].into_iter().filter(|name| !chosen.allows(name));
    let btl = Vec::from_iter(["^verbs", "ofi"].into_iter().chain(left_out)).join(",");
    sources.assignments.push(Assignment::new("btl", &btl, Level::CommandLine, "the libfabric provider"));
    Ok(load_settings(&sources)?)
}

impl Endpoint {
    pub fn open(capabilities: u64, flags: [u64; 2]) -> Result<Self> {
        let (settings, place) = (settings()?, estafet_bootstrap::apparent_place());
        let (rank, size) = (place.map(|(rank, _)| rank), place.map_or(1, |(_, size)| size));
        let engine = Engine::open(&settings, &CompactAddress::role(rank), size, dialect::of_host(), &[])?;
        if rank.is_none_or(|rank| rank == 0) {
            engine.report(&settings);
        }
        // We cannot see when a host waits, and they all poll when they do.
        engine.set_waiting(true);
        Ok(Self {
            name: CompactAddress::new(engine.address(), rank),
            engine,
            capabilities,
            flags: flags.map(AtomicU64::new),
            receives: Mutex::default(),
            has_backlog: AtomicBool::new(false),
            copied: AtomicUsize::new(0),
            mourned: Mutex::default(),
            draft: Mutex::default(),
            enabled: OnceLock::new(),
            peers: BiasedLock::new(Peers::default()),
        })
    }

    pub fn bind(&self, change: impl FnOnce(&mut Bindings) -> Result<()>) -> Result<()> {
        Code::BAD_STATE.unless(self.enabled.get().is_none())?;
        let mut draft = lock(&self.draft);
        let mut changed = draft.clone();
        change(&mut changed).map(|()| *draft = changed)
    }

    pub fn enable(self: &Arc<Self>) -> Result<()> {
        let draft = lock(&self.draft).clone();
        Code(FI_ENOAV as _).unless(draft.vector.is_some())?;
        for (direction, reports) in DIRECTIONS.into_iter().zip(&draft.reports) {
            Code(FI_ENOCQ as _).unless(reports.queue.is_some() || self.capabilities & direction == 0)?;
        }
        self.enabled.get_or_init(|| draft).drivers().try_for_each(|driver| driver.add(self))
    }

    #[inline]
    pub fn bindings(&self) -> Result<&Bindings> {
        self.enabled.get().ok_or(Code::BAD_STATE)
    }

    #[inline]
    fn vector(&self) -> Result<&Vector> {
        self.bindings()?.vector.as_deref().ok_or(Code::BAD_STATE)
    }

    #[inline]
    pub fn poll(&self) -> bool {
        // A rank that only receives must know its neighbours too.
        if let Some(vector) = self.vector().ok().filter(|vector| vector.edition() != self.peers.lock().edition) {
            self.survey(vector, &mut self.peers.lock());
        }
        self.engine.poll_with(
            #[inline(always)]
            |operation, status| self.finish(operation, status),
        )
    }

    #[inline]
    pub fn peer(&self, index: u64) -> Result<PeerId> {
        let (vector, mut peers) = (self.vector()?, self.peers.lock());
        match peers.numbers.get(index as usize) {
            Some(&Some(peer)) if peers.edition == vector.edition() => Ok(peer),
            _ => self.add_peer(vector, &mut peers, index as usize),
        }
    }

    #[cold]
    fn add_peer(&self, vector: &Vector, peers: &mut Peers, index: usize) -> Result<PeerId> {
        self.survey(vector, peers);
        let (number, address) = peers.numbers.get_mut(index).zip(vector.get(index)).ok_or(Code::INVALID)?;
        Ok(*number.insert(self.engine.add(&address.expand(self.engine.address()))))
    }

    #[cold]
    fn survey(&self, vector: &Vector, peers: &mut Peers) {
        peers.edition = vector.edition();
        let (len, removals) = vector.extent();
        // After a removal an index may come to mean another peer, so a table with gaps is read anew.
        if std::mem::replace(&mut peers.removals, removals) != removals {
            peers.numbers.clear();
        }
        for address in (peers.numbers.len()..len).filter_map(|index| vector.get(index)) {
            self.engine.note(&address.expand(self.engine.address()));
            peers.least = Some(address.identity().min(peers.least.unwrap_or(self.name.identity())));
        }
        // We are told of no job, but hosts give each rank the addresses of all.
        peers.least.into_iter().for_each(|least| self.engine.name_job(least.to_string()));
        peers.numbers.resize(len, None);
    }

    /// Cancels the operation with this context. One that has ended already has its own entry, and that is no error.
    pub fn cancel(&self, context: usize) {
        if context != 0 && !self.withdraw(context) {
            self.engine.with(|pml| pml.cancel_where(1, |operation| operation.context == context));
        }
    }

    /// Drops what is outstanding, in silence. Injected messages have been promised, and are delivered.
    pub fn close(self: &Arc<Self>) {
        self.enabled.get().into_iter().flat_map(Bindings::drivers).for_each(|driver| driver.remove(self));
        if !self.engine.is_forked() {
            let is_dropped = |operation: &Operation| operation.copy.is_none() || operation.flags & SYNCHRONOUS != 0;
            self.engine.with(|pml| pml.cancel_where(usize::MAX, is_dropped));
        }
        self.engine.close().expect("no code of the host's runs inside a wait");
    }
}
