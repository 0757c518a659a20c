//! The ranks that a communicator can name.

use std::sync::OnceLock;

use crate::engine::PeerId;
use crate::world::Endpoint;
use crate::{Error, Result};

/// The ranks of one job.
pub(crate) struct Group {
    pub job: String,
    /// By rank. The engine hears of each when it is first named.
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
        let known = self.peers.get(rank).ok_or(Error::NoSuchRank { rank, size: self.size() })?;
        let peer = match self.carried.get(rank) {
            Some(address) => endpoint.engine.add_peer(&format!("rank {rank} of the other job"), address)?,
            None => endpoint.find(&self.job, rank)?,
        };
        Ok(*known.get_or_init(|| peer))
    }
}
