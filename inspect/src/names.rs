//! The names that a listing gives to endpoints.

use std::collections::HashMap;

use crate::Report;
use crate::report::rank_in;

/// The name of an endpoint in a listing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PeerName {
    Rank(usize),
    /// One of another job, or without a number.
    Named(String),
    AnySource,
}

impl PeerName {
    pub fn called(name: &str) -> Self {
        rank_in(name).map_or_else(|| Self::Named(name.into()), Self::Rank)
    }
}

/// The endpoints that a job's reports mention, by identity.
pub(crate) struct PeerNames<'a>(HashMap<&'a str, PeerName>);

impl<'a> PeerNames<'a> {
    pub fn new(ranks: &'a [Report]) -> Self {
        let mut peer_names: HashMap<_, _> =
            ranks.iter().map(|it| (&it.identity[..], PeerName::called(&it.name))).collect();
        let mut holders: HashMap<_, _> = ranks.iter().filter_map(|it| Some((it.rank()?, &it.identity))).collect();
        for connection in ranks.iter().flat_map(|report| &report.connections) {
            // A rank of a connected job may have the same number as one of this.
            let is_foreign = rank_in(&connection.name).is_some_and(|rank| {
                rank >= ranks[0].size || **holders.entry(rank).or_insert(&connection.peer) != connection.peer
            });
            let name = || {
                if is_foreign { PeerName::Named(connection.name.clone()) } else { PeerName::called(&connection.name) }
            };
            peer_names.entry(&connection.peer).or_insert_with(name);
        }
        Self(peer_names)
    }

    /// `None` is any source.
    pub fn name_of(&self, identity: Option<&str>) -> PeerName {
        identity.map_or(PeerName::AnySource, |identity| {
            self.0.get(identity).cloned().unwrap_or(PeerName::Named(identity.into()))
        })
    }

    pub fn of(&self, report: &Report) -> PeerName {
        self.name_of(Some(&report.identity))
    }
}
