//! The ranks that a communicator can name.

use std::sync::OnceLock;

use estafet_engine::PeerId;
use estafet_engine::api::{Error, Result};

use crate::endpoint::Endpoint;

/// The ranks of one job.
pub(crate) struct Group {
    /// Empty if it is not known yet.
    pub job: String,
    /// By rank. The engine is told of each when it is first named.
    peers: Box<[OnceLock<PeerId>]>,
    /// The addresses of the first so many. The launcher has the others.
    carried: Vec<Vec<u8>>,
}

impl Group {
    pub fn new(job: &str, size: usize, carried: Vec<Vec<u8>>) -> Self {
        Self { job: job.into(), peers: vec![OnceLock::new(); size].into(), carried }
    }

    pub fn size(&self) -> usize {
        self.peers.len()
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
            None => endpoint.find(&self.job, rank)?,
        };
        Ok(*known.get_or_init(|| peer))
    }
}
