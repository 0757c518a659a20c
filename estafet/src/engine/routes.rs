//! Which transport serves which peer: the best that both ranks have, or the next if that makes no link.
//!
//! Both ends choose by the same rule. A transport in which a dial has failed also refuses that peer's
//! own dials, so the two never settle on different ones. Once either end has had a link, its loss is final.

use std::collections::HashMap;

use estafet_btl::{Address, Failure, Flow, Frame, Identity, Limits, PeerId, RegionMut, Sink};

use super::Addition;
use super::explainer::{Explainer, News};
use super::fallback::{self, Fallback};

/// A transport. Those that come first are better.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Via {
    Own,
    Sm,
    /// By its place among those that are open. On Omni-Path, ofi is faster than that adapter's verbs.
    Added(u8),
    Verbs,
    Tcp,
}

pub struct Choice {
    pub via: Via,
    pub name: &'static str,
    pub reaches: fn(&Address, &Address) -> bool,
}

impl Choice {
    pub fn is_offered_by(&self, address: &Address) -> bool {
        self.via == Via::Own || address.entry(self.name).is_some()
    }
}

/// The transports that an endpoint knows of, best first.
pub struct Menu(Vec<Choice>);

impl Menu {
    pub fn new(added: &[Addition]) -> Self {
        let choice = |via, name, reaches| Choice { via, name, reaches };
        let mut choices = vec![
            choice(Via::Own, "self", |own, other| own.token == other.token),
            choice(Via::Sm, estafet_btl_sm::NAME, Address::is_beside),
        ];
        choices.extend((0..).zip(added).map(|(index, it)| choice(Via::Added(index), it.name, it.reaches)));
        choices.push(choice(Via::Verbs, estafet_btl_verbs::NAME, |_, _| true));
        choices.push(choice(Via::Tcp, estafet_btl_tcp::NAME, |_, _| true));
        Self(choices)
    }

    pub fn choices(&self) -> impl Iterator<Item = &Choice> {
        self.0.iter()
    }

    pub fn name(&self, via: Via) -> &'static str {
        self.choices().find(|choice| choice.via == via).expect("every transport is on the menu").name
    }

    /// The transports to try between two endpoints, in turn.
    pub fn between(&self, own: &Address, other: &Address) -> impl Iterator<Item = Via> {
        let joins = move |it: &&Choice| it.is_offered_by(own) && it.is_offered_by(other) && (it.reaches)(own, other);
        self.0.iter().filter(joins).map(|choice| choice.via)
    }

    /// The transports that the endpoint at `address` has, as the `btl` parameter would list them.
    pub fn names(&self, address: &Address) -> String {
        self.0.iter().filter(|it| it.is_offered_by(address)).map(|it| it.name).collect::<Vec<_>>().join(",")
    }
}

/// Why two endpoints cannot share memory, if their places tell.
pub fn distance(own: &Address, other: &Address) -> Option<&'static str> {
    let why = if own.host == other.host { "it is in another network namespace" } else { "it is on another host" };
    (!own.is_beside(other)).then_some(why)
}

/// The search for a link to one peer.
pub struct Search {
    pub address: Address,
    /// The last transport that has failed, and why they all have.
    tried: Option<(Via, Failure)>,
}

impl Search {
    pub fn new(address: &Address) -> Self {
        Self { address: address.clone(), tried: None }
    }

    /// The transport to try next, or else the end of the search.
    pub fn next(&self, menu: &Menu, own: &Address) -> Result<Via, Failure> {
        let is_untried = |via: &Via| self.tried.as_ref().is_none_or(|(last, _)| via > last);
        menu.between(own, &self.address).find(is_untried).ok_or_else(|| match &self.tried {
            Some((_, failure)) => failure.clone(),
            None => self.nothing_in_common(menu, own),
        })
    }

    /// Why verbs has made no link, if it was the last to be tried.
    pub fn failure_of_verbs(&self) -> Option<&Failure> {
        self.tried.as_ref().filter(|(via, _)| *via == Via::Verbs).map(|(_, failure)| failure)
    }

    pub fn failed(&mut self, via: Via, failure: Failure) {
        let all = match self.tried.take() {
            Some((_, earlier)) => failure.after(&earlier),
            None => failure,
        };
        self.tried = Some((via, all));
    }

    fn nothing_in_common(&self, menu: &Menu, own: &Address) -> Failure {
        let place = distance(own, &self.address).map_or(String::new(), |distance| format!("{distance}, "));
        let [theirs, ours] = [&self.address, own].map(|address| menu.names(address));
        let mut why = format!("{place}its transports are {theirs} and this rank's are {ours}");
        why.extend(fallback::excuse(own, &self.address).map(|excuse| format!(" ({excuse})")));
        Failure::unreachable(why, "give the `btl` parameter a value that allows tcp on every rank")
    }
}

/// Every peer's transport.
pub struct Routes {
    pub fallback: Fallback,
    pub explainer: Option<Box<Explainer>>,
    /// By peer.
    via: Vec<Option<Via>>,
    searches: HashMap<PeerId, Search>,
    /// Searches whose transport has failed in this poll.
    pub setbacks: Vec<(PeerId, Search)>,
    /// This poll has left setbacks, or news to explain.
    pub has_sequel: bool,
}

impl Routes {
    pub fn new(fallback: Fallback, explainer: Option<Box<Explainer>>) -> Self {
        Self { fallback, explainer, via: Vec::new(), searches: HashMap::new(), setbacks: Vec::new(), has_sequel: false }
    }

    #[inline(always)]
    pub fn of(&self, peer: PeerId) -> Option<Via> {
        *self.via.get(peer.index())?
    }

    pub fn begin(&mut self, peer: PeerId, via: Via, search: Search) {
        self.set(peer, via);
        self.searches.insert(peer, search);
    }

    fn set(&mut self, peer: PeerId, via: Via) {
        self.via.resize(self.via.len().max(peer.index() + 1), None);
        self.via[peer.index()] = Some(via);
    }
}

/// The sink of one transport. It keeps the routes, and holds back a failure that ends no search.
pub struct Routed<'a, S: ?Sized> {
    pub via: Via,
    pub routes: &'a mut Routes,
    pub sink: &'a mut S,
}

impl<S: Sink + ?Sized> Sink for Routed<'_, S> {
    fn connected(&mut self, identity: Identity, name: &str, limits: Limits) -> Option<PeerId> {
        let peer = self.sink.connected(identity, name, limits)?;
        self.routes.set(peer, self.via);
        let search = self.routes.searches.remove(&peer);
        if let Some(failure) = search.as_ref().and_then(Search::failure_of_verbs) {
            self.routes.fallback.tell(format_args!("{name} {failure}"));
        }
        if let Some(explainer) = self.routes.explainer.as_mut().filter(|_| self.via != Via::Own) {
            let failure = search.and_then(|search| search.tried).map(|(_, failure)| failure);
            explainer.news.push(News { peer, identity, name: name.into(), via: self.via, failure });
            self.routes.has_sequel = true;
        }
        self.routes.setbacks.retain(|(other, _)| *other != peer);
        Some(peer)
    }

    fn lost(&mut self, peer: PeerId, failure: Failure) {
        match self.routes.searches.remove(&peer) {
            Some(mut search) => {
                search.failed(self.via, failure);
                self.routes.setbacks.push((peer, search));
                self.routes.has_sequel = true;
            }
            None if self.routes.of(peer) == Some(self.via) => self.sink.lost(peer, failure),
            // Its own dial, in another transport, has overtaken ours.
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
