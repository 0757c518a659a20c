//! A simulated transport. One seed decides every delay, full queue and refusal, so a failure replays.
//!
//! It uses every liberty that the contract gives, and panics if its caller takes one that it does not.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use crate::registry::Registry;
use crate::{
    Address, Armed, Exposed, Failure, Flow, Frame, Full, KINDS, Limits, MAX_HEADER, Payload, PeerId, Rdma, RemoteKey,
    Sink, Split, Started, Token, Transport,
};

/// How unkind the network is.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// What every link can carry.
    pub limits: Limits,
    /// The frames that fit in one direction of a link.
    pub queue: usize,
    /// The chance, below 1, that something which could happen now is put off.
    pub delay: f32,
    /// The chance that a registration or an RDMA operation is refused.
    pub refusal: f32,
}

struct Flying {
    kind: u8,
    header: Vec<u8>,
    payload: Vec<u8>,
    /// How much of the payload has been delivered, once the frame has begun.
    delivered: Option<usize>,
}

/// One endpoint's side of a link.
#[derive(Default)]
struct End {
    /// Known once the peer has been dialled, or reported as connected.
    id: Option<PeerId>,
    dialled: bool,
    connected: bool,
    inbound: VecDeque<Flying>,
    pending: VecDeque<(Rdma, usize)>,
    /// To report once `inbound` is empty.
    fate: Option<Failure>,
    lost: bool,
}

struct Node {
    address: Address,
    ends: BTreeMap<usize, End>,
    registry: Registry,
    gone: bool,
}

struct World {
    rng: fastrand::Rng,
    conditions: Conditions,
    nodes: Vec<Node>,
    /// The registrations and RDMA operations so far, and those of them that are refused for certain.
    pinnings: usize,
    refused: Range<usize>,
}

/// A set of endpoints that can all reach each other, and themselves.
#[derive(Clone)]
pub struct Network(Rc<RefCell<World>>);

impl Network {
    /// An empty network.
    pub fn new(seed: u64, conditions: Conditions) -> Self {
        let rng = fastrand::Rng::with_seed(seed);
        Self(Rc::new(RefCell::new(World { rng, conditions, nodes: Vec::new(), pinnings: 0, refused: 0..0 })))
    }

    /// Refuses these registrations and RDMA operations, counted together over all endpoints.
    pub fn refuse(&self, steps: Range<usize>) {
        self.0.borrow_mut().refused = steps;
    }

    /// How many of them there have been.
    pub fn pinnings(&self) -> usize {
        self.0.borrow().pinnings
    }

    /// Adds an endpoint. The `n`th is called "node n".
    pub fn endpoint(&self) -> (SimBtl, Address) {
        let mut world = self.0.borrow_mut();
        let me = world.nodes.len();
        let address = Address::new(Token((me as u128).to_le_bytes()), format!("node {me}"));
        let node = Node { address: address.clone(), ends: BTreeMap::new(), registry: Registry::default(), gone: false };
        world.nodes.push(node);
        (SimBtl { network: self.clone(), me, nodes: BTreeMap::new() }, address)
    }

    /// How many registrations the living endpoints hold.
    pub fn registrations(&self) -> usize {
        self.0.borrow().nodes.iter().filter(|node| !node.gone).map(|node| node.registry.len()).sum()
    }
}

impl World {
    fn end(&mut self, me: usize, other: usize) -> &mut End {
        self.nodes[me].ends.entry(other).or_default()
    }

    fn refuses(&mut self) -> bool {
        self.pinnings += 1;
        self.rng.f32() < self.conditions.refusal || self.refused.contains(&(self.pinnings - 1))
    }

    fn put_off(&mut self) -> bool {
        self.rng.f32() < self.conditions.delay
    }

    fn leave(&mut self, me: usize, failure: &Failure) {
        if !std::mem::replace(&mut self.nodes[me].gone, true) {
            for end in self.nodes.iter_mut().filter_map(|node| node.ends.get_mut(&me)).filter(|end| end.dialled) {
                end.fate.get_or_insert_with(|| failure.clone());
            }
        }
    }

    fn perform(&mut self, me: usize, other: usize, operation: Rdma) -> bool {
        if self.end(me, other).fate.is_some() || self.refuses() {
            return false;
        }
        self.nodes[other].registry.perform(operation).expect("RDMA stays within live registrations");
        true
    }

    /// Reports the next event of one link, if there is one that the sink takes.
    fn step(&mut self, me: usize, other: usize, sink: &mut impl Sink) -> Flow {
        let (limits, finish_rdma) = (self.conditions.limits, self.rng.bool());
        let Address { token, name, .. } = self.nodes[other].address.clone();
        let end = self.end(me, other);
        if end.dialled && !end.connected {
            let id = sink.connected(token.identity(), &name, limits).expect("there is one link to each peer");
            assert_eq!(*end.id.get_or_insert(id), id, "a peer keeps its number");
            end.connected = true;
        } else if let Some((operation, ticket)) = end.pending.pop_front_if(|_| finish_rdma || end.inbound.is_empty()) {
            sink.rdma_done(ticket, self.perform(me, other, operation));
        } else if !end.inbound.is_empty() {
            return self.deliver(me, other, sink);
        } else if let Some(failure) = end.fate.clone() {
            end.lost = true;
            sink.lost(end.id.expect("a peer with a fate is known"), failure);
            return Flow::Stop;
        } else {
            return Flow::Leave;
        }
        Flow::Continue
    }

    fn deliver(&mut self, me: usize, other: usize, sink: &mut impl Sink) -> Flow {
        let end = self.nodes[me].ends.get_mut(&other).expect("the link exists");
        let (peer, Flying { kind, header, payload, delivered }) = (end.id.expect("it is up"), &mut end.inbound[0]);
        let left = &payload[delivered.unwrap_or(0)..];
        let least = usize::from(delivered.is_some());
        let mut piece = if self.rng.bool() { left } else { &left[..self.rng.usize(least..=left.len())] };
        let flow = if delivered.is_none() {
            sink.frame(peer, Frame { kind: *kind, header, payload: piece, rest: left.len() - piece.len() })
        } else if let Some(landing) = self.rng.bool().then(|| sink.landing(peer)).flatten() {
            piece = &piece[..piece.len().min(landing.capacity())];
            landing.write(0, piece);
            sink.landed(peer, piece.len());
            Flow::Continue
        } else {
            sink.more(peer, piece)
        };
        if flow != Flow::Leave && *delivered.insert(delivered.unwrap_or(0) + piece.len()) == payload.len() {
            end.inbound.pop_front();
        }
        flow
    }
}

/// One simulated endpoint. Dropping it without closing is a death.
pub struct SimBtl {
    network: Network,
    me: usize,
    nodes: BTreeMap<PeerId, usize>,
}

impl SimBtl {
    /// The world, and the node behind a peer that must not be lost.
    fn reach(&self, peer: PeerId) -> (std::cell::RefMut<'_, World>, usize) {
        let (mut world, other) = (self.network.0.borrow_mut(), self.nodes[&peer]);
        assert!(!world.end(self.me, other).lost, "a lost peer is left alone");
        (world, other)
    }
}

impl Transport for SimBtl {
    fn connect(&mut self, peer: PeerId, address: &Address) -> Result<(), Failure> {
        assert!(self.nodes.insert(peer, u128::from_le_bytes(address.token.0) as usize).is_none(), "dialled twice");
        let (mut world, other) = self.reach(peer);
        world.end(self.me, other).id = Some(peer);
        if !world.nodes[other].gone {
            world.end(self.me, other).dialled = true;
            world.end(other, self.me).dialled = true;
        } else if !world.end(self.me, other).dialled {
            world.end(self.me, other).fate = Some(Failure::unreachable("nobody listens", "start it"));
        }
        Ok(())
    }

    fn send(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        let (mut world, other) = self.reach(peer);
        let Conditions { limits, queue, .. } = world.conditions;
        assert!(world.end(self.me, other).connected && kind < KINDS && header.len() <= MAX_HEADER);
        assert!(payload.remaining() <= limits.eager.max(limits.fragment));
        if world.end(self.me, other).fate.is_some()
            || world.end(other, self.me).inbound.len() >= queue
            || world.put_off()
        {
            return Err(Full);
        }
        let frame = Flying { kind, header: header.to_vec(), payload: payload.into_vec(), delivered: None };
        world.end(other, self.me).inbound.push_back(frame);
        Ok(())
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut world = self.network.0.borrow_mut();
        let busy: Vec<_> =
            world.nodes[self.me].ends.iter().filter(|(_, end)| end.has_news()).map(|(&n, _)| n).collect();
        let mut active = false;
        for other in busy {
            let mut flow = Flow::Continue;
            while flow == Flow::Continue && !world.put_off() {
                flow = world.step(self.me, other, sink);
                active |= flow != Flow::Leave;
            }
            self.nodes.extend(world.end(self.me, other).id.map(|id| (id, other)));
        }
        active
    }

    fn take_next<T>(&mut self, peer: PeerId, _: u32, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        let (mut world, other) = self.reach(peer);
        let end = world.end(self.me, other);
        let next = end.inbound.front().filter(|frame| end.connected && frame.delivered.is_none())?;
        let taken = take(Frame { kind: next.kind, header: &next.header, payload: &next.payload, rest: 0 })?;
        end.inbound.pop_front();
        Some(taken)
    }

    fn split(&mut self, peer: PeerId, len: usize) -> Split {
        let rng = &mut self.reach(peer).0.rng;
        Split { get: [0, len, rng.usize(..=len)][rng.usize(..3)], put: rng.bool(), is_timed: rng.bool() }
    }

    fn register(&mut self, peer: PeerId, memory: Exposed) -> Option<RemoteKey> {
        let (mut world, _) = self.reach(peer);
        (!world.refuses()).then(|| world.nodes[self.me].registry.register(memory))
    }

    fn deregister(&mut self, _: PeerId, key: RemoteKey) {
        self.network.0.borrow_mut().nodes[self.me].registry.deregister(key);
    }

    fn rdma(&mut self, peer: PeerId, operation: Rdma, ticket: usize) -> Started {
        let (mut world, other) = self.reach(peer);
        if world.end(self.me, other).pending.len() >= world.conditions.queue || world.put_off() {
            Started::Full
        } else if world.rng.bool() {
            world.end(self.me, other).pending.push_back((operation, ticket));
            Started::Pending
        } else if world.perform(self.me, other, operation) {
            Started::Done
        } else {
            Started::Refused
        }
    }

    fn sever(&mut self, peer: PeerId, failure: Failure) {
        let (mut world, other) = self.reach(peer);
        world.end(other, self.me).fate.get_or_insert_with(Failure::died);
        let end = world.end(self.me, other);
        end.inbound.clear();
        end.fate = Some(failure);
    }

    fn arm(&mut self) -> Armed {
        // There is no descriptor to sleep on.
        Armed::Busy
    }

    fn disarm(&mut self) {}

    fn close(&mut self) -> Option<PeerId> {
        let mut world = self.network.0.borrow_mut();
        assert_eq!(world.nodes[self.me].registry.len(), 0, "nothing is registered at close");
        world.leave(self.me, &Failure::closed());
        None
    }
}

impl End {
    fn has_news(&self) -> bool {
        let quiet = self.dialled == self.connected && self.inbound.is_empty() && self.pending.is_empty();
        !self.lost && (!quiet || self.fate.is_some())
    }
}

impl Drop for SimBtl {
    fn drop(&mut self) {
        if let Ok(mut world) = self.network.0.try_borrow_mut() {
            world.leave(self.me, &Failure::died());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conformance::Pair;

    fn pair() -> Pair<SimBtl> {
        let limits = Limits { eager: 300, fragment: 1000, rdma: 1 << 20 };
        let network = Network::new(1, Conditions { limits, queue: 3, delay: 0.3, refusal: 0.0 });
        Pair::new(network.endpoint(), network.endpoint())
    }

    crate::conformance_suite!(pair());
}
