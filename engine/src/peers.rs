//! Taking note of other endpoints, and numbering them.

use std::sync::atomic::Ordering::Relaxed;

use estafet_btl::{Address, FailureKind, PeerId};
use estafet_endpoint::PeerState;
use estafet_pml::{Outcome, Status};
use estafet_progress::Host;
use estafet_sys::lock;

use crate::api::Error;
use crate::engine::{Engine, cpus_of};
use crate::state::Runnable;

impl<C: Runnable> Engine<C> {
    /// Reads the address that has been published by the endpoint which the caller knows as `role`, and notes that peer.
    pub fn read_address(&self, role: &str, address: &[u8]) -> Result<Address, Error> {
        let address =
            Address::from_bytes(address).map_err(|why| Error::Startup(format!("{role} cannot be added: {why}")))?;
        self.note_peer(&address);
        Ok(address)
    }

    /// Takes note of an endpoint, and keeps next to nothing. Note local peers before the first wait: their number
    /// decides how this rank waits.
    pub fn note_peer(&self, address: &Address) {
        let (counted, local_ranks) = &mut *lock(&self.local_ranks);
        let mut yields = None;
        if address.host == self.address().host && counted.insert(address.token.identity()) {
            local_ranks.add(&cpus_of(address));
            let now = self.progress.set_ranks_per_cpu(local_ranks.ranks_per_cpu());
            yields = (self.local.yields_when_idle.swap(now, Relaxed) != now).then_some(now);
        }
        self.progress.with(|state| {
            let transports = state.endpoint.transport_mut();
            transports.note_peer(address);
            if let Some(yields) = yields {
                transports.set_oversubscribed(yields);
            }
        });
    }

    /// Numbers an endpoint that has been noted, and that may be this rank of the job of this name.
    pub fn add_peer(&self, address: &Address, place: Option<(&str, u32)>) -> PeerId {
        let peer = self.progress.with(|state| state.endpoint.add_peer(address, place));
        self.peer_count.fetch_max(peer.0 + 1, Relaxed);
        peer
    }

    /// Whether `peer` is a number that may be used. It takes no lock.
    #[inline(always)]
    pub fn has_peer(&self, peer: PeerId) -> bool {
        peer.0 < self.peer_count.load(Relaxed)
    }

    /// The name of the transport that serves `peer`, or has last been tried.
    pub fn route(&self, peer: PeerId) -> Option<String> {
        self.progress.with(|state| state.endpoint.transport().route(peer))
    }

    /// Asks for a link to `peer`, without waiting for it.
    pub fn connect(&self, peer: PeerId) {
        self.progress.with(|state| state.endpoint.connect(peer));
        self.poll();
    }

    /// Makes the links to `peers`, or says why one cannot be made.
    pub fn connect_all(&self, host: &impl Host, peers: &[PeerId]) -> Result<(), Error> {
        self.progress.with(|state| {
            for &peer in peers {
                state.endpoint.connect(peer);
            }
        });
        let mut pending = peers;
        let lost = self.wait_for_state(host, None, |state| {
            let table = state.endpoint.peers();
            let is_settled = |peer: &&PeerId| !matches!(table[**peer].state(), PeerState::Connecting);
            pending = &pending[pending.iter().take_while(is_settled).count()..];
            // One that has made its links may have finished already.
            let is_lost = |peer: &&PeerId| table[**peer].failure().is_some_and(|it| it.kind != FailureKind::Closed);
            pending.is_empty().then(|| peers.iter().find(is_lost).copied())
        })?;
        lost.and_then(|peer| self.error(&Status::empty(Outcome::Failed(peer)), 0)).map_or(Ok(()), Err)
    }
}
