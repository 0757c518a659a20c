//! The ranks that a communicator can name.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use estafet_engine::PeerId;
use estafet_engine::api::{Error, Result};

use crate::channel::Channel;
use crate::endpoint::Endpoint;
use crate::team::Team;

/// A rank of a communicator that a split has made.
#[derive(Clone, Copy)]
pub(crate) struct Member {
    pub rank_in_job: u32,
    /// The number that it has chosen for the communicator.
    pub number: u32,
}

/// Some of this job's ranks.
pub(crate) struct Part {
    pub members: Arc<[Member]>,
    pub endpoint: Weak<Endpoint>,
    pub inbound: Channel,
}

/// The ranks of one job, or a part of them.
pub(crate) struct Group {
    /// Empty if it is not known yet.
    pub job: String,
    pub part: Option<Part>,
    /// By context, for those that have had a collective.
    pub teams: Mutex<HashMap<u32, Arc<Team>>>,
    /// By rank. The engine is told of each when it is first named.
    peers: Box<[OnceLock<PeerId>]>,
    /// The addresses of the first so many. The launcher has the others.
    carried: Vec<Vec<u8>>,
}

impl Group {
    pub fn new(job: &str, size: usize, carried: Vec<Vec<u8>>) -> Self {
        Self {
            job: job.into(),
            part: None,
            teams: Mutex::default(),
            peers: vec![OnceLock::new(); size].into(),
            carried,
        }
    }

    pub fn of_part(job: &str, part: Part) -> Self {
        Self {
            peers: vec![OnceLock::new(); part.members.len()].into(),
            part: Some(part),
            ..Self::new(job, 0, Vec::new())
        }
    }

    pub fn size(&self) -> usize {
        self.peers.len()
    }

    pub fn rank_in_job(&self, rank: usize) -> usize {
        self.part.as_ref().map_or(rank, |part| part.members[rank].rank_in_job as usize)
    }

    #[inline]
    pub fn peer(&self, endpoint: &Endpoint, rank: usize) -> Result<PeerId> {
        match self.peers.get(rank).and_then(OnceLock::get) {
            Some(&peer) => Ok(peer),
            None => self.add_peer(endpoint, rank),
        }
    }

    #[cold]
    fn add_peer(&self, endpoint: &Endpoint, rank: usize) -> Result<PeerId> {
        let known = self.peers.get(rank).ok_or_else(|| Error::no_such_rank(rank, self.size()))?;
        let peer = match self.carried.get(rank) {
            Some(address) => {
                let address = endpoint.engine.read_address(&format!("rank {rank} of the other job"), address)?;
                endpoint.engine.add_peer(&address, (!self.job.is_empty()).then_some((&self.job, rank as u32)))
            }
            None => endpoint.find(&self.job, self.rank_in_job(rank))?,
        };
        Ok(*known.get_or_init(|| peer))
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        if let Some(endpoint) = self.endpoint.upgrade().filter(|endpoint| !endpoint.engine.is_forked()) {
            endpoint.engine.end_scope(self.inbound.scope());
        }
    }
}
