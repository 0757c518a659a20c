//! The registration cache. It knows nothing of verbs: a [`Registrar`] pins memory, and a [`Monitor`]
//! tells when an address has come to mean other pages.
//!
//! A [`Cache`] stays within its [`Budget`], and never waits. When it cannot pin, it evicts; when
//! that does not help, it says no, and the caller copies.

mod cache;
mod index;
mod kernel;
mod lru;
mod maps;
pub mod params;
mod userfault;
mod watcher;

use std::ops::Range;

pub use cache::{Cache, Lease};
use estafet_mca::Settings;
use rustix::process::{Resource, getrlimit};
pub use watcher::Watcher;

/// What a registration allows. Each kind is registered apart, so that no key allows more than was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Access {
    /// Our adapter reads it.
    LocalRead,
    /// Our adapter writes it.
    LocalWrite,
    /// A peer reads it.
    RemoteRead,
    /// A peer writes it.
    RemoteWrite,
}

/// Why memory was not registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// Something has run out, and ending other registrations may help.
    Exhausted,
    /// This memory cannot be registered.
    Unfit,
}

/// Pins memory.
pub trait Registrar {
    /// Dropping it ends the registration.
    type Registration;

    /// Registers exactly these addresses.
    fn register(&mut self, range: Range<usize>, access: Access) -> Result<Self::Registration, Refusal>;
}

/// Watches memory for unmapping.
pub trait Monitor {
    /// Starts to watch `range`, or says that it cannot be watched. Tells `changed` of addresses around it that it
    /// finds to have been replaced.
    fn watch(&mut self, range: Range<usize>, changed: impl FnMut(Range<usize>)) -> bool;

    /// Tells `changed` of the watched addresses that may mean other pages since the last call. Changes that raise no
    /// event are looked for in `wanted`. Returns false if a change is under way whose addresses are not known yet.
    fn apply_changes(&mut self, wanted: Option<&Range<usize>>, changed: impl FnMut(Range<usize>)) -> bool;
}

/// How much may be pinned.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// Each registration counts with all the pages that it touches, as the kernel counts.
    pub bytes: usize,
    /// The number of registrations.
    pub regions: usize,
}

impl Budget {
    /// What the parameters and `RLIMIT_MEMLOCK` allow.
    pub fn new(settings: &Settings) -> Self {
        let limit = getrlimit(Resource::Memlock).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
        Self { bytes: limit.min(settings.get(&params::SIZE_LIMIT)), regions: settings.get(&params::REGION_LIMIT) }
    }
}

/// What a cache has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    /// Requests that an existing registration has served.
    pub hits: u64,
    /// Those that none could.
    pub misses: u64,
    /// Registrations ended to make room.
    pub evictions: u64,
    /// Misses that could not be registered either.
    pub refusals: u64,
    /// What is pinned now.
    pub bytes: usize,
    /// In how many registrations.
    pub regions: usize,
}
