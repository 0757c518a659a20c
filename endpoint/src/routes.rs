//! Which transport serves which peer: the best that both ranks have, or the next if that makes no link.
//!
//! Both ends choose by the same rule. A transport that has failed to connect also refuses that peer's own attempts,
//! so the two never settle on different ones. Once either end has had a link, its loss is final.

use std::collections::HashMap;

use estafet_btl::{Address, Failure, Flow, Frame, Identity, Limits, PeerId, RegionMut, Sink};

/// A transport, by its place in the order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TransportId(pub u8);

/// The search for a link to one peer.
pub struct Search {
    /// The peer's.
    pub address: Address,
    /// The last transport that has failed, and why they all have.
    pub failed: Option<(TransportId, Failure)>,
}

impl Search {
    /// One that has tried nothing.
    pub fn new(address: &Address) -> Self {
        Self { address: address.clone(), failed: None }
    }

    /// Whether it has yet to try `transport`.
    pub fn is_untried(&self, transport: TransportId) -> bool {
        self.failed.as_ref().is_none_or(|(last, _)| transport > *last)
    }

    /// Notes that `transport` makes no link.
    pub fn fail(&mut self, transport: TransportId, failure: Failure) {
        let all = match self.failed.take() {
            Some((_, earlier)) => failure.after(&earlier),
            None => failure,
        };
        self.failed = Some((transport, all));
    }
}

/// A link that has come up.
pub struct NewLink {
    /// Its peer.
    pub peer: PeerId,
    /// That peer's public name.
    pub identity: Identity,
    /// What messages call that peer.
    pub name: String,
    /// What carries it.
    pub transport: TransportId,
    /// The last transport in which our own search had failed, and why all had.
    pub failed: Option<(TransportId, Failure)>,
}

/// Every peer's transport.
#[derive(Default)]
pub struct Routes {
    /// By peer.
    transports: Vec<Option<TransportId>>,
    searches: HashMap<PeerId, Search>,
    new_links: Vec<NewLink>,
    /// The searches whose transport has failed in this poll.
    stalled: Vec<(PeerId, Search)>,
    has_changed: bool,
}

impl Routes {
    /// The transport that serves `peer`, or has last been tried.
    #[inline(always)]
    pub fn of(&self, peer: PeerId) -> Option<TransportId> {
        *self.transports.get(peer.index())?
    }

    /// Notes that `transport` is connecting to `peer`.
    pub fn begin(&mut self, peer: PeerId, transport: TransportId, search: Search) {
        self.set(peer, transport);
        self.searches.insert(peer, search);
    }

    /// Whether [`take_changes`](Self::take_changes) has anything.
    #[inline(always)]
    pub fn has_changed(&self) -> bool {
        self.has_changed
    }

    /// The links that have come up, and the searches that need their next transport.
    pub fn take_changes(&mut self) -> (Vec<NewLink>, Vec<(PeerId, Search)>) {
        self.has_changed = false;
        (std::mem::take(&mut self.new_links), std::mem::take(&mut self.stalled))
    }

    fn set(&mut self, peer: PeerId, transport: TransportId) {
        self.transports.resize(self.transports.len().max(peer.index() + 1), None);
        self.transports[peer.index()] = Some(transport);
    }
}

/// The sink of one transport. It keeps the routes, and holds back a failure that ends no search.
pub struct Routed<'a, S: ?Sized> {
    /// That transport.
    pub transport: TransportId,
    /// What it keeps.
    pub routes: &'a mut Routes,
    /// Where all else goes.
    pub sink: &'a mut S,
}

impl<S: Sink + ?Sized> Sink for Routed<'_, S> {
    fn connected(&mut self, identity: Identity, name: &str, limits: Limits) -> Option<PeerId> {
        let peer = self.sink.connected(identity, name, limits)?;
        let routes = &mut *self.routes;
        routes.set(peer, self.transport);
        routes.stalled.retain(|(other, _)| *other != peer);
        let failed = routes.searches.remove(&peer).and_then(|search| search.failed);
        routes.new_links.push(NewLink { peer, identity, name: name.into(), transport: self.transport, failed });
        routes.has_changed = true;
        Some(peer)
    }

    fn lost(&mut self, peer: PeerId, failure: Failure) {
        match self.routes.searches.remove(&peer) {
            Some(mut search) => {
                search.fail(self.transport, failure);
                self.routes.stalled.push((peer, search));
                self.routes.has_changed = true;
            }
            None if self.routes.of(peer) == Some(self.transport) => self.sink.lost(peer, failure),
            // Its own connection, in another transport, has overtaken ours.
            None => {}
        }
    }

    #[inline(always)]
    fn frame(&mut self, peer: PeerId, frame: Frame<'_>) -> Flow {
        self.sink.frame(peer, frame)
    }

    #[inline(always)]
    fn more(&mut self, peer: PeerId, bytes: &[u8]) -> Flow {
        self.sink.more(peer, bytes)
    }

    fn landing(&mut self, peer: PeerId) -> Option<RegionMut> {
        self.sink.landing(peer)
    }

    fn landed(&mut self, peer: PeerId, len: usize) {
        self.sink.landed(peer, len);
    }

    fn rdma_done(&mut self, ticket: usize, succeeded: bool) {
        self.sink.rdma_done(ticket, succeeded);
    }
}
