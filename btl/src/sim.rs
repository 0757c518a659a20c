//! A simulated transport. One seed decides every delay, full queue and refusal, so a failure replays.
//!
//! It uses every liberty that the contract gives, and panics if its caller takes one that it does not.
//! It has no clock: what takes time takes polls of the endpoint that waits for it.
//!
//! | Module | Its job |
//! |---|---|
//! | `endpoint` | The [`Transport`](crate::Transport) |
//! | `end`, `link` | The state of each end of a link; connecting, and its events |
//! | `channel` | A link's one ordered channel of frames |
//! | `rdma` | Its RDMA, which is ordered only within a rail |
//! | `faults` | Deaths, cuts, firewalls and damage, and the count of all that has gone wrong |

mod channel;
mod end;
mod endpoint;
mod faults;
mod link;
mod rdma;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use crate::registry::Registry;
use crate::{Address, Identity, Limits, PeerId, Token};
use end::End;
pub use endpoint::SimBtl;
pub use faults::{Fault, InFlight};

/// How the network misbehaves. Every chance is from 0 to 1.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// What every link can carry.
    pub limits: Limits,
    /// The frames that fit in one direction of a link, and the operations that fit in one rail.
    pub queue: usize,
    /// The rails of a link. At least 1.
    pub rails: usize,
    /// The chance, below 1, that something which could happen now is delayed.
    pub delay: f32,
    /// The chance, below 1, that the last rail of a link delays it once more.
    pub slowness: f32,
    /// The chance that an operation stalls its rail for a while.
    pub stall: f32,
    /// The chance that a registration or an RDMA operation is refused.
    pub refusal: f32,
    /// The most polls that an endpoint takes to notice that a link or a connect has failed.
    pub detection_delay: u32,
    /// The chance that a connect which cannot succeed fails at once.
    pub immediate_failure: f32,
    /// The chance, below 1, that a `close` with frames on their way must be called again.
    pub linger: f32,
}

impl Conditions {
    /// One rail, on which nothing is late and nothing is refused.
    pub const fn ideal(limits: Limits, queue: usize) -> Self {
        Self {
            limits,
            queue,
            rails: 1,
            delay: 0.0,
            slowness: 0.0,
            stall: 0.0,
            refusal: 0.0,
            detection_delay: 0,
            immediate_failure: 0.0,
            linger: 0.0,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum NodeState {
    Open,
    Closing,
    Gone,
}

struct Node {
    identity: Identity,
    name: String,
    state: NodeState,
    /// By the node at the other end.
    ends: BTreeMap<usize, End>,
    /// Those of them that may have events. A poll looks at no others.
    ready: BTreeSet<usize>,
    /// The node behind each of its peers.
    peers: BTreeMap<PeerId, usize>,
    registry: Registry,
    /// It has been refused by chance, so no event will tell it to try again.
    was_refused: bool,
    is_asleep: bool,
}

struct World {
    rng: fastrand::Rng,
    conditions: Conditions,
    nodes: Vec<Node>,
    woken: Vec<usize>,
    /// The registrations and RDMA operations so far, and those of them that are refused for certain.
    pinnings: usize,
    refused: Range<usize>,
    /// Initiators, and the listeners that they cannot reach.
    blocked: BTreeSet<(usize, usize)>,
    /// Pairs whose link or connect has met a fault, the lesser node first.
    faulty: BTreeSet<(usize, usize)>,
    faults: BTreeMap<Fault, usize>,
}

/// A set of endpoints that can all reach each other, and themselves. They are numbered from zero.
#[derive(Clone)]
pub struct Network(Rc<RefCell<World>>);

impl Network {
    /// An empty network.
    pub fn new(seed: u64, conditions: Conditions) -> Self {
        Self(Rc::new(RefCell::new(World {
            rng: fastrand::Rng::with_seed(seed),
            conditions,
            nodes: Vec::new(),
            woken: Vec::new(),
            pinnings: 0,
            refused: 0..0,
            blocked: BTreeSet::new(),
            faulty: BTreeSet::new(),
            faults: BTreeMap::new(),
        })))
    }

    /// Adds an endpoint. The `n`th is called "node n".
    pub fn endpoint(&self) -> (SimBtl, Address) {
        let name = format!("node {}", self.0.borrow().nodes.len());
        self.endpoint_called(name)
    }

    /// Adds an endpoint of this name.
    pub fn endpoint_called(&self, name: String) -> (SimBtl, Address) {
        let mut world = self.0.borrow_mut();
        let me = world.nodes.len();
        let address = Address::new(Token((me as u128).to_le_bytes()), &name);
        world.nodes.push(Node {
            identity: address.token.identity(),
            name,
            state: NodeState::Open,
            ends: BTreeMap::new(),
            ready: BTreeSet::new(),
            peers: BTreeMap::new(),
            registry: Registry::default(),
            was_refused: false,
            is_asleep: false,
        });
        (SimBtl::new(self.clone(), me), address)
    }

    /// Takes the armed endpoints whose descriptors would have fired.
    pub fn woken(&self) -> Vec<usize> {
        std::mem::take(&mut self.0.borrow_mut().woken)
    }

    /// Refuses these registrations and RDMA operations, counted together over all endpoints.
    pub fn refuse(&self, steps: Range<usize>) {
        self.0.borrow_mut().refused = steps;
    }

    /// How many of them there have been.
    pub fn pinnings(&self) -> usize {
        self.0.borrow().pinnings
    }

    /// How many registrations the living endpoints hold.
    pub fn registrations(&self) -> usize {
        let world = self.0.borrow();
        world.nodes.iter().filter(|node| node.state != NodeState::Gone).map(|node| node.registry.len()).sum()
    }

    /// Whether `node` has been given the start of a frame, and not yet its end.
    pub fn is_mid_frame(&self, node: usize) -> bool {
        self.0.borrow().nodes[node].ends.values().any(|end| end.inbound.is_mid_frame())
    }
}

impl World {
    fn end(&mut self, me: usize, other: usize) -> &mut End {
        self.nodes[me].ends.entry(other).or_default()
    }

    /// That end, with the random generator.
    fn end_and_rng(&mut self, me: usize, other: usize) -> (&mut End, &mut fastrand::Rng) {
        (self.nodes[me].ends.entry(other).or_default(), &mut self.rng)
    }

    fn chance(&mut self, chance: f32) -> bool {
        self.rng.f32() < chance
    }

    fn delays(&mut self) -> bool {
        self.chance(self.conditions.delay)
    }

    /// Back-pressure for no reason.
    fn pushes_back(&mut self, me: usize) -> bool {
        let is_refused = self.delays();
        self.nodes[me].was_refused |= is_refused;
        is_refused
    }

    fn refuses(&mut self) -> bool {
        self.pinnings += 1;
        self.chance(self.conditions.refusal) || self.refused.contains(&(self.pinnings - 1))
    }

    /// `me` has an event from `other`.
    fn mark_ready(&mut self, me: usize, other: usize) {
        self.nodes[me].ready.insert(other);
        self.wake(me);
    }

    fn wake(&mut self, node: usize) {
        if std::mem::take(&mut self.nodes[node].is_asleep) {
            self.woken.push(node);
        }
    }
}
