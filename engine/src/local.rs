//! What an engine's collectives and windows share, and read without its lock.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};

use estafet_btl::Address;
use estafet_pml::Context;
use estafet_shm::Arena;

use crate::profiler::{Call, Profiler, Timer};

/// Its atomics are relaxed: each is a hint or a statistic.
pub struct Local {
    /// The same in the endpoints that might share memory with this one, if it may share any.
    pub host: Option<u64>,
    /// The number by which those know its memory.
    pub owner: u64,
    pub arena: Arc<Arena>,
    pub yields_when_idle: AtomicBool,
    /// The windows that other ranks send requests to.
    pub served_windows: AtomicU32,
    pub collectives: Counter,
    pub one_sided_calls: Counter,
    pub profiler: Option<Arc<Profiler>>,
    /// Gives the name that the program has given to a context. It is called on the service thread, with no lock held.
    pub context_names: OnceLock<Box<dyn Fn(Context) -> Option<String> + Send + Sync>>,
}

impl Local {
    pub fn new(address: &Address, shares_memory: bool, profiler: Option<Arc<Profiler>>) -> Self {
        let mut host = DefaultHasher::new();
        (&address.host, address.network).hash(&mut host);
        let owner = address.token.identity().word();
        Self {
            host: shares_memory.then(|| host.finish()),
            owner,
            arena: Arc::new(Arena::new(owner)),
            yields_when_idle: AtomicBool::new(false),
            served_windows: AtomicU32::new(0),
            collectives: Counter::default(),
            one_sided_calls: Counter::default(),
            profiler,
            context_names: OnceLock::new(),
        }
    }

    /// Charges the time until the result is dropped to a `call` that moves `len` bytes, if a profile is being taken.
    #[inline(always)]
    pub fn time(&self, call: Call, len: usize) -> Option<Timer<'_>> {
        self.profiler.as_ref()?.time(call, len)
    }
}

/// It costs no atomic read-modify-write, so threads that count at the same instant may count once.
#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Returns the new count.
    #[inline(always)]
    pub fn add(&self) -> u64 {
        let count = self.get() + 1;
        self.0.store(count, Relaxed);
        count
    }

    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}
