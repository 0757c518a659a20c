//! Joining and leaving the job.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use estafet_bootstrap::{Directory, Job};
use estafet_mca::{Assignment, Level, Sources};

use crate::engine::{self, Engine, NoHost, Outcome, PeerId, load_settings};
use crate::orphans::Orphans;
use crate::request::Callback;
use crate::{Communicator, Counters, Error, Result, Status};

/// What the world, its communicators and its requests share.
pub(crate) struct Endpoint {
    pub engine: Engine<Callback>,
    pub rank: usize,
    /// By rank. The engine hears of each when it is first named.
    pub peers: Vec<OnceLock<PeerId>>,
    directory: Directory,
    pub orphans: Orphans,
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if !self.engine.is_forked() {
            self.orphans.reap(&self.engine, usize::MAX);
        }
    }
}

impl Endpoint {
    #[inline]
    pub fn peer(&self, rank: usize) -> Result<PeerId> {
        match self.peers.get(rank).and_then(OnceLock::get) {
            Some(&peer) => Ok(peer),
            None => self.add_peer(rank),
        }
    }

    #[cold]
    fn add_peer(&self, rank: usize) -> Result<PeerId> {
        let known = self.peers.get(rank).ok_or(Error::NoSuchRank { rank, size: self.peers.len() })?;
        let peer = self.engine.add_peer(&format!("rank {rank}"), &self.directory.get(rank)?)?;
        Ok(*known.get_or_init(|| peer))
    }

    /// The result of a request that had room for `capacity` bytes.
    #[inline]
    pub fn check(&self, status: engine::Status, capacity: usize) -> Result<Status> {
        match status.outcome {
            Outcome::Done => Ok(status.into()),
            _ => self.engine.error(&status, capacity).map_or(Ok(status.into()), Err),
        }
    }
}

/// This process's membership of its job. It is the [`Communicator`] of context 0.
///
/// Dropping it closes it. Dropped by a panic, it does not wait, and its peers see a death.
#[derive(Debug)]
pub struct World(Communicator);

/// Joins the job, with the parameters from the environment and the parameter files. Returns when
/// every rank has called it.
pub fn init() -> Result<World> {
    init_with(&[])
}

/// Like [`init`], with parameters that count as if given on the command line.
///
/// ```
/// let world = estafet::init_with(&[("btl_sm_eager_limit", "8k")]).unwrap();
/// assert!(estafet::init_with(&[("btl_sm_eager_limit", "plenty")]).is_err());
/// ```
pub fn init_with(params: &[(&str, &str)]) -> Result<World> {
    let mut sources = Sources::from_environment();
    sources
        .assignments
        .extend(params.iter().map(|(name, text)| Assignment::new(name, text, Level::CommandLine, "the program")));
    let settings = load_settings(&sources)?;
    let startup = |error: estafet_bootstrap::Error| Error::Startup(error.to_string());
    let job = Job::join().map_err(startup)?;
    let (rank, engine) = (job.rank, Engine::open(&settings, &format!("rank {}", job.rank), job.size)?);
    if rank == 0 {
        engine.report(&settings);
    }
    let (peers, directory) =
        (vec![OnceLock::new(); job.size], job.exchange(&engine.address().to_bytes()).map_err(startup)?);
    (0..peers.len()).try_for_each(|rank| engine.survey(&format!("rank {rank}"), &directory.get(rank)?).map(drop))?;
    let endpoint = Endpoint { engine, rank, peers, directory, orphans: Orphans::default() };
    if endpoint.engine.preconnects() {
        let peers: Vec<_> = (0..endpoint.peers.len()).map(|rank| endpoint.peer(rank)).collect::<Result<_>>()?;
        endpoint.engine.connect_all(&NoHost, &peers)?;
    }
    Ok(World(Communicator::new(Arc::new(endpoint))))
}

impl World {
    /// What this rank has done so far.
    pub fn counters(&self) -> Counters {
        self.0.endpoint.engine.with(|pml| pml.counters())
    }

    /// Leaves the job, once every send has been delivered or has failed. Receives that nothing has
    /// matched are cancelled. It does not wait for the other ranks to close.
    pub fn close(self) -> Result<()> {
        Ok(self.0.endpoint.engine.close()?)
    }
}

impl Deref for World {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        &self.0
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // It fails only inside a callback that may not wait, and the peers then see a death.
            let _ = self.0.endpoint.engine.close();
        }
    }
}
