//! The ranks of a communicator, as collectives and windows name them.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use estafet_btl::PeerId;
use estafet_pml::Context;

use crate::api::Result;

/// Gives the peer of a rank. It is called with no lock held, on any thread that uses the engine.
pub type FindPeer = Box<dyn Fn(u32) -> Result<PeerId> + Send + Sync>;

/// A communicator's ranks, and this process's place among them.
pub struct Ranks {
    pub(crate) context: Context,
    pub(crate) own: u32,
    find: FindPeer,
    /// Each rank's peer plus one, or zero until it is first needed.
    peers: Box<[AtomicU32]>,
}

impl Ranks {
    /// `own` is below `size`.
    pub fn new(context: Context, own: u32, size: u32, find: FindPeer) -> Self {
        Self { context, own, find, peers: (0..size).map(|_| AtomicU32::new(0)).collect() }
    }

    /// How many they are.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    /// This process's.
    #[inline(always)]
    pub fn own(&self) -> usize {
        self.own as usize
    }

    #[inline(always)]
    pub(crate) fn known_peer(&self, rank: u32) -> Option<PeerId> {
        // Acquire, with the Release in `peer`.
        self.peers[rank as usize].load(Acquire).checked_sub(1).map(PeerId)
    }

    #[inline]
    pub(crate) fn peer(&self, rank: u32) -> Result<PeerId> {
        let find = || (self.find)(rank).inspect(|peer| self.peers[rank as usize].store(peer.0 + 1, Release));
        self.known_peer(rank).map_or_else(find, Ok)
    }
}
