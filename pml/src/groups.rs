//! Whose death fails a receive from any source.
//!
//! Such a receive cannot tell whether the dead peer was the one that it waits for. So the death of a member of its
//! group fails those that are posted, or the next one if there is none. Later ones wait as usual.

use std::collections::{HashMap, HashSet};

use estafet_btl::PeerId;
use estafet_endpoint::{Peer, Peers};

use crate::envelope::{Context, Envelope, Pattern};

/// A receive that has waited for this many ticks has the group's watched peers connected to.
const TICKS_UNTIL_WATCHED: u32 = 3;

/// The messages of one communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// Those of one context.
    Context(Context),
    /// Those of any context whose tags have this upper half.
    TagPrefix(u32),
}

impl Scope {
    /// The pattern that accepts them all.
    pub(crate) fn pattern(self) -> Pattern {
        let (bits, mask) = match self {
            Self::Context(context) => ((context.0.into(), 0), (u32::MAX.into(), 0)),
            Self::TagPrefix(prefix) => ((0, u64::from(prefix) << 32), (0, u64::MAX << 32)),
        };
        Pattern { bits: Envelope { origin: bits.0, tag: bits.1 }, mask: Envelope { origin: mask.0, tag: mask.1 } }
    }
}

/// The ranks that can send within a [`Scope`].
pub struct Group {
    /// Whether a peer is one of them.
    pub is_member: Box<dyn Fn(&Peer) -> bool + Send>,
    /// Members that cannot finish while we wait, and whose deaths might go unreported without a link.
    pub watched: Vec<PeerId>,
}

struct Declared {
    group: Group,
    /// So many of the deaths have been reported to it, or do not concern it.
    reported: usize,
    waited_ticks: u32,
}

#[derive(Default)]
pub struct Groups {
    declared: HashMap<Scope, Declared>,
    /// In the order in which they were noticed.
    deaths: Vec<PeerId>,
    dead: HashSet<PeerId>,
    /// As [`Declared::reported`], for all scopes that have no group. Every death concerns those.
    reported: usize,
}

impl Groups {
    pub fn declare(&mut self, scope: Scope, group: Group) {
        let reported = self.declared.get(&scope).map_or(0, |earlier| earlier.reported);
        self.declared.insert(scope, Declared { group, reported, waited_ticks: 0 });
    }

    pub fn remove(&mut self, scope: Scope) {
        self.declared.remove(&scope);
    }

    /// The number of deaths so far.
    #[inline(always)]
    pub fn deaths(&self) -> usize {
        self.deaths.len()
    }

    /// Notes a death, and says whether it is new.
    pub fn add_death(&mut self, peer: PeerId) -> bool {
        let is_new = self.dead.insert(peer);
        self.deaths.extend(is_new.then_some(peer));
        is_new
    }

    fn scope_of(&self, pattern: Pattern) -> Option<Scope> {
        let scopes = [Scope::Context(pattern.context()), Scope::TagPrefix((pattern.bits.tag >> 32) as u32)];
        scopes.into_iter().find(|scope| self.declared.contains_key(scope))
    }

    /// The latest death, after the first `known`, that concerns a receive of `pattern`. It then counts as reported.
    #[cold]
    pub fn death_since(&mut self, peers: &Peers, pattern: Pattern, known: usize) -> Option<PeerId> {
        let mut deaths = self.deaths[known..].iter().rev().copied();
        let (death, reported) = match self.scope_of(pattern).and_then(|scope| self.declared.get_mut(&scope)) {
            Some(Declared { group, reported, .. }) => (deaths.find(|&peer| (group.is_member)(&peers[peer])), reported),
            None => (deaths.next(), &mut self.reported),
        };
        if death.is_some() || known <= *reported {
            *reported = self.deaths.len();
        }
        death
    }

    /// The latest such death that has not been reported.
    #[cold]
    pub fn unreported_death(&mut self, peers: &Peers, pattern: Pattern) -> Option<PeerId> {
        let known = self.scope_of(pattern).map_or(self.reported, |scope| self.declared[&scope].reported);
        self.death_since(peers, pattern, known)
    }

    /// Takes the patterns of the receives from any source that wait at a tick. Returns the peers to watch from now on.
    pub fn tick(&mut self, waiting: impl Iterator<Item = Pattern>) -> Vec<PeerId> {
        let mut watched = Vec::new();
        for scope in HashSet::<_>::from_iter(waiting.filter_map(|pattern| self.scope_of(pattern))) {
            let declared = self.declared.get_mut(&scope).expect("it has just been found");
            declared.waited_ticks = declared.waited_ticks.saturating_add(1);
            if declared.waited_ticks >= TICKS_UNTIL_WATCHED {
                watched.append(&mut declared.group.watched);
            }
        }
        watched
    }
}
