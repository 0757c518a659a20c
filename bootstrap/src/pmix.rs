//! A PMIx server, such as that of Open MPI's `mpirun` or of `srun --mpi=pmix`.

mod client;

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{OnceLock, PoisonError, RwLock, mpsc};
use std::time::Duration;

use client::{Client, Lookup};
use estafet_sys::pmix::{PMIX_JOB_SIZE, PMIX_LOCAL_PEERS, PMIX_SERVER_NSPACE};

use crate::launcher::{list_ranks, no_answer};
use crate::{Events, Launcher, Members, Place};

/// For asking the server who is missing, after a fence has timed out.
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Pmix {
    client: Client,
    place: Place,
    neighbours: Vec<usize>,
    server_name: Option<String>,
    /// A rank that has arrived has put a value under it.
    first_key: OnceLock<String>,
    /// A call has not returned. Relaxed: it guards no other memory.
    is_stuck: AtomicBool,
    /// Held by each call, so that the library is not finalised under one.
    is_open: RwLock<bool>,
}

/// Not every server honours a time-out, nor could one that has stopped. So each call runs on a thread of its own,
/// which is left behind if it does not return. PMIx's own threads inherit its blocked signals.
fn within<T: Send + 'static>(
    timeout: Duration,
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (sender, receiver) = mpsc::channel();
    let thread = estafet_sys::spawn_with_signals_blocked("estafet-pmix", move || _ = sender.send(call()))?;
    let result = receiver.recv_timeout(timeout).map_err(|_| no_answer(timeout))?;
    let _ = thread.join();
    result
}

impl Pmix {
    pub fn open(timeout: Duration) -> Result<Self, String> {
        let library = estafet_sys::pmix().map_err(|why| {
            format!("the launcher speaks PMIx, which cannot be loaded ({why}); install it, or set LD_LIBRARY_PATH")
        })?;
        let open = move || {
            let (client, job, rank) = Client::open(library)?;
            let size = client.number(&job, PMIX_JOB_SIZE)?;
            let peers = client.text(&job, None, PMIX_LOCAL_PEERS).unwrap_or_default();
            Ok(Self {
                client,
                neighbours: peers.split(',').filter_map(|rank| rank.parse().ok()).collect(),
                server_name: client.text(&job, Some(rank), PMIX_SERVER_NSPACE).ok().filter(|_| !is_slurms(&job)),
                place: Place::new(job, rank, size),
                first_key: OnceLock::new(),
                is_stuck: AtomicBool::new(false),
                is_open: RwLock::new(true),
            })
        };
        within(timeout, open)
            .map_err(|cause| format!("the PMIx server did not let this rank in: {cause}; see its output"))
    }

    fn call<T: Send + 'static>(
        &self,
        timeout: Duration,
        call: impl FnOnce(Client) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let client = self.client;
        let is_open = self.is_open.read().unwrap_or_else(PoisonError::into_inner);
        if !*is_open {
            return Err(io::Error::other("this rank has left its job"));
        }
        within(timeout, move || call(client))
            .inspect_err(|error| _ = self.is_stuck.fetch_or(error.kind() == ErrorKind::TimedOut, Ordering::Relaxed))
    }

    /// A server knows of its own host's ranks alone until the fence has ended.
    fn missing_here(&self) -> Option<Vec<usize>> {
        let job = self.place.job.clone();
        let key = self.first_key.get()?.clone();
        let mut ranks = self.neighbours.clone();
        let query = move |client: Client| {
            ranks.retain(|&rank| client.bytes(&job, rank, &key, Lookup::AtServer).is_err());
            Ok(ranks)
        };
        self.call(QUERY_TIMEOUT, query).ok().filter(|missing| !missing.is_empty())
    }
}

/// Slurm cannot connect jobs, and its server on a node ends with that node's ranks.
fn is_slurms(job: &str) -> bool {
    job.starts_with("slurm.")
}

impl Launcher for Pmix {
    fn name(&self) -> &str {
        "the PMIx server"
    }

    fn place(&self) -> Place {
        self.place.clone()
    }

    fn put(&self, key: &str, value: &[u8], timeout: Duration) -> io::Result<()> {
        self.first_key.get_or_init(|| key.into());
        let key = key.to_owned();
        let value = value.to_owned();
        self.call(timeout, move |client| client.put(&key, &value))
    }

    fn fence(&self, timeout: Duration) -> io::Result<()> {
        // Values stay with their own server until they are asked for, unless that may be gone by then.
        let job = self.place.job.clone();
        let collects = is_slurms(&self.place.job);
        self.call(timeout, move |client| client.fence(&job, collects)).map_err(|error| {
            let Some(missing) = (error.kind() == ErrorKind::TimedOut).then(|| self.missing_here()).flatten() else {
                return error;
            };
            let why = format!("{} on this host had not started Estafet after {timeout:?}", list_ranks(&missing));
            io::Error::new(ErrorKind::TimedOut, why)
        })
    }

    fn get(&self, job: &str, rank: usize, key: &str, timeout: Duration) -> io::Result<Vec<u8>> {
        let job = job.to_owned();
        let key = key.to_owned();
        self.call(timeout, move |client| client.bytes(&job, rank, &key, Lookup::Anywhere))
    }

    fn neighbours(&self) -> Vec<usize> {
        self.neighbours.clone()
    }

    fn server_name(&self) -> Option<String> {
        self.server_name.clone()
    }

    fn connect(&self, members: &Members, timeout: Duration) -> io::Result<()> {
        let members = members.clone();
        self.call(timeout, move |client| client.connect(&members))
    }

    fn disconnect(&self, members: &Members, timeout: Duration) -> io::Result<()> {
        let members = members.clone();
        self.call(timeout, move |client| client.disconnect(&members))
    }

    fn events(&self) -> Option<&Events> {
        Some(&client::EVENTS)
    }

    fn leave(&self, timeout: Duration) {
        let client = self.client;
        let mut is_open = self.is_open.write().unwrap_or_else(PoisonError::into_inner);
        // It would pull the library out from under a call that was left behind.
        if std::mem::take(&mut *is_open) && !self.is_stuck.load(Ordering::Relaxed) {
            let _ = within(timeout, move || client.close());
        }
    }
}
