//! Taking note of other endpoints, and naming them.

use std::sync::atomic::Ordering;

use estafet_btl::{Address, FailureKind, PeerId};
use estafet_pml::{Outcome, Status};
use estafet_progress::Host;

use super::{Engine, Runnable, cpus_of, lock};
use crate::Error;

impl<C: Runnable> Engine<C> {
    /// Takes note of the endpoint that published `address`, and that the caller knows as `role`, and
    /// keeps next to nothing. Survey local peers before the first wait: their number decides how this rank waits.
    pub fn survey(&self, role: &str, address: &[u8]) -> Result<Address, Error> {
        let address =
            Address::from_bytes(address).map_err(|why| Error::Startup(format!("{role} cannot be added: {why}")))?;
        self.note(&address);
        Ok(address)
    }

    /// Surveys it, and gives it a number.
    pub fn add_peer(&self, role: &str, address: &[u8]) -> Result<PeerId, Error> {
        self.survey(role, address).map(|address| self.add(&address))
    }

    /// The same for an address that has been read, and surveyed.
    pub fn add(&self, address: &Address) -> PeerId {
        self.with(|pml| pml.add_peer(address))
    }

    /// Whether a thread that waits should yield its CPU.
    #[inline]
    pub fn is_polite(&self) -> bool {
        self.is_polite.load(Ordering::Relaxed)
    }

    /// Like [`survey`](Self::survey), for an address that has been read.
    pub fn note(&self, address: &Address) {
        let (counted, crowd) = &mut *lock(&self.crowd);
        if address.host == self.address.host && counted.insert(address.token.identity()) {
            crowd.add(&cpus_of(address));
            let polite = self.progress.set_crowded(crowd.is_crowded());
            self.is_polite.store(polite, Ordering::Relaxed);
            self.with(|pml| pml.transport().set_crowded(polite));
        }
        self.with(|pml| pml.transport().survey(address));
    }

    /// Makes the links to `peers`, or says why one cannot be made.
    pub fn connect_all(&self, host: &impl Host, peers: &[PeerId]) -> Result<(), Error> {
        self.with(|pml| peers.iter().for_each(|&peer| pml.connect(peer)));
        let mut pending = peers;
        let lost = self.wait(host, None, |pml| {
            pending = &pending[pending.iter().take_while(|&&peer| !pml.is_connecting(peer)).count()..];
            // One that has made its links may have finished already.
            let is_lost = |&&peer: &&PeerId| pml.failure(peer).is_some_and(|it| it.kind != FailureKind::Closed);
            pending.is_empty().then(|| peers.iter().find(is_lost).copied())
        })?;
        lost.and_then(|peer| self.error(&Status::empty(Outcome::Failed(peer)), 0)).map_or(Ok(()), Err)
    }
}
