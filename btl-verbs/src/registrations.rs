//! The registration cache, over all ports of an endpoint. Only one userfaultfd can watch a mapping, so they share it.

use std::cell::OnceCell;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use estafet_mca::Settings;
use estafet_rcache::{Access, Budget, Cache, Lease, Refusal, Watcher};

use crate::address::MOST_PORTS;
use crate::ibv::{Device, Mr};
use crate::params;
use crate::port::Port;

/// A buffer, as registered with each port that has needed it.
pub struct Registration {
    range: Range<usize>,
    access: Access,
    by_port: [OnceCell<Mr>; MOST_PORTS],
}

pub struct Registrar {
    /// By port.
    devices: Vec<Arc<Device>>,
    is_relaxed: bool,
    /// The port that the next registration is for.
    port: usize,
}

impl estafet_rcache::Registrar for Registrar {
    type Registration = Registration;

    fn register(&mut self, range: Range<usize>, access: Access) -> Result<Registration, Refusal> {
        let made = Mr::new(&self.devices[self.port], range.clone(), access, self.is_relaxed);
        let mut registration = Registration { range, access, by_port: Default::default() };
        registration.by_port[self.port] = OnceCell::from(made.map_err(|error| match error.kind() {
            io::ErrorKind::OutOfMemory | io::ErrorKind::WouldBlock => Refusal::Exhausted,
            _ => Refusal::Unfit,
        })?);
        Ok(registration)
    }
}

/// The service thread takes the lock only to make room for a queue pair.
pub struct Registrations {
    cache: Mutex<Cache<Registrar, Watcher>>,
    pub is_caching: bool,
}

impl Registrations {
    pub fn new(settings: &Settings, ports: &[Port]) -> io::Result<Self> {
        let watcher = Watcher::new(settings)
            .map_err(|error| io::Error::other(format!("mpi_leave_pinned needs userfaultfd, which fails: {error}")))?;
        let devices = Vec::from_iter(ports.iter().map(|port| Arc::clone(&port.adapter.device)));
        let Budget { bytes, regions } = Budget::new(settings);
        let queues: usize = ports.iter().map(|port| port.adapter.sizes.pinned).sum();
        // An adapter's table of regions is every rank's. The kernel counts a page once for each port that has it.
        let shares = devices.iter().map(|device| (device.limits.max_mr as usize / 16).max(1));
        let budget = Budget { bytes: (bytes - queues) / ports.len(), regions: shares.fold(regions, usize::min) };
        let registrar = Registrar { devices, is_relaxed: settings.get(&params::RELAXED_ORDERING), port: 0 };
        Ok(Self { is_caching: watcher.is_watching(), cache: Mutex::new(Cache::new(registrar, watcher, budget)) })
    }

    pub fn cache(&self) -> MutexGuard<'_, Cache<Registrar, Watcher>> {
        estafet_sys::lock(&self.cache)
    }

    /// Leases a registration of `range` with `port`, and returns what `read` takes from it.
    pub fn acquire<T>(
        &self,
        port: usize,
        range: Range<usize>,
        access: Access,
        read: impl FnOnce(&Mr) -> T,
    ) -> Option<(Lease, T)> {
        let mut cache = self.cache();
        cache.registrar().port = port;
        let lease = cache.acquire(range, access)?;
        match with_port(&mut cache, &lease, port, read) {
            Some(value) => Some((lease, value)),
            None => {
                cache.release(lease);
                None
            }
        }
    }

    /// The remote key of a leased buffer for one more port.
    pub fn remote_key(&self, lease: &Lease, port: usize) -> Option<u32> {
        with_port(&mut self.cache(), lease, port, |mr| mr.remote_key)
    }
}

/// Registers a leased buffer with `port`, unless that has been done.
fn with_port<T>(
    cache: &mut Cache<Registrar, Watcher>,
    lease: &Lease,
    port: usize,
    read: impl FnOnce(&Mr) -> T,
) -> Option<T> {
    let Registration { range, access, by_port } = cache.registration(lease);
    if let Some(mr) = by_port[port].get() {
        return Some(read(mr));
    }
    let (range, access) = (range.clone(), *access);
    let registrar = cache.registrar();
    let mr = Mr::new(&registrar.devices[port], range, access, registrar.is_relaxed).ok()?;
    Some(read(cache.registration(lease).by_port[port].get_or_init(|| mr)))
}
