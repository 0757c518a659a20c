//! The simulated network as one endpoint sees it.

use std::cell::RefMut;

use super::end::Stage;
use super::{Fault, InFlight, Network, NodeState, World};
use crate::{
    Address, Armed, Exposed, Failure, Frame, Full, KINDS, MAX_HEADER, Payload, PeerId, Rdma, RemoteKey, Sink, Split,
    Started, Transport,
};

/// One simulated endpoint. Dropping it without closing is a death. All its memory is the network's.
pub struct SimBtl {
    network: Network,
    me: usize,
}

impl SimBtl {
    pub(super) fn new(network: Network, me: usize) -> Self {
        Self { network, me }
    }

    fn world(&self) -> RefMut<'_, World> {
        self.network.0.borrow_mut()
    }

    /// The world, and the node behind a peer that must be connected.
    fn reach(&self, peer: PeerId) -> (RefMut<'_, World>, usize) {
        let mut world = self.world();
        assert!(world.nodes[self.me].state == NodeState::Open, "a closed endpoint is left alone");
        let other = world.nodes[self.me].peers[&peer];
        assert_eq!(world.end(self.me, other).stage, Stage::Up, "a peer is used between `connected` and `lost`");
        (world, other)
    }
}

#[expect(unsafe_code)]
// SAFETY: regions are touched only in calls, while a registry or a pending operation holds them.
unsafe impl Transport for SimBtl {
    fn connect(&mut self, peer: PeerId, address: &Address) -> Result<(), Failure> {
        let mut world = self.world();
        let other = u128::from_le_bytes(address.token.0) as usize;
        assert!(world.nodes[self.me].state == NodeState::Open, "a closed endpoint does not connect");
        assert!(world.nodes[self.me].peers.insert(peer, other).is_none(), "connected twice");
        world.connect(self.me, other, peer)
    }

    fn send(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        let (mut world, other) = self.reach(peer);
        let limits = world.conditions.limits;
        let queue = world.conditions.queue;
        assert!(kind < KINDS && header.len() <= MAX_HEADER);
        assert!(payload.remaining() <= limits.eager.max(limits.fragment));
        if world.end(self.me, other).is_broken {
            // A socket or a ring takes frames for a while after its reader has gone.
            world.rng.bool().then(|| payload.into_vec()).ok_or(Full)?;
            let theirs = world.nodes[other].ends.get(&self.me).map(|end| end.stage);
            world.note_if(theirs == Some(Stage::Lost), Fault::SendAfterLoss);
        } else if world.end(other, self.me).inbound.len() >= queue || world.pushes_back(self.me) {
            return Err(Full);
        } else {
            world.end(other, self.me).inbound.push(kind, header, payload.into_vec());
            world.mark_ready(other, self.me);
        }
        Ok(())
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut world = self.world();
        if world.nodes[self.me].state != NodeState::Open {
            return false;
        }
        let mut ready: Vec<_> = world.nodes[self.me].ready.iter().copied().collect();
        world.rng.shuffle(&mut ready);
        ready.into_iter().fold(false, |active, other| world.poll_link(self.me, other, sink) | active)
    }

    fn take_next<T>(&mut self, peer: PeerId, _: u32, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        let (mut world, other) = self.reach(peer);
        let taken = world.end(self.me, other).inbound.take_whole(take)?;
        world.wake(other);
        Some(taken)
    }

    fn split(&mut self, peer: PeerId, len: usize) -> Split {
        let rng = &mut self.reach(peer).0.rng;
        Split {
            get: [0, len, rng.usize(..=len)][rng.usize(..3)],
            put: rng.bool(),
            is_timed: rng.bool(),
            is_provisional: rng.bool(),
        }
    }

    fn arrived(&mut self, peer: PeerId, _: usize) {
        self.reach(peer);
    }

    fn register(&mut self, peer: PeerId, memory: Exposed) -> Option<RemoteKey> {
        let (mut world, _) = self.reach(peer);
        let is_refused = world.refuses();
        world.note_if(is_refused, Fault::RefusedRegistration);
        (!is_refused).then(|| world.nodes[self.me].registry.register(memory))
    }

    fn deregister(&mut self, _: PeerId, key: RemoteKey) {
        self.world().nodes[self.me].registry.deregister(key);
    }

    fn rdma(&mut self, peer: PeerId, operation: Rdma, ticket: usize) -> Started {
        let (mut world, other) = self.reach(peer);
        world.start_rdma(self.me, other, operation, ticket)
    }

    fn sever(&mut self, peer: PeerId, failure: Failure) {
        let (mut world, other) = self.reach(peer);
        world.note(Fault::Severed);
        world.sever(self.me, other, failure);
    }

    /// [`Network::woken`] stands in for the descriptor.
    fn arm(&mut self) -> Armed {
        let node = &mut self.world().nodes[self.me];
        if node.state == NodeState::Closing {
            return Armed::Briefly;
        }
        node.is_asleep = !std::mem::take(&mut node.was_refused) && node.ready.is_empty();
        if node.is_asleep { Armed::Soundly } else { Armed::Busy }
    }

    fn disarm(&mut self) {
        self.world().nodes[self.me].is_asleep = false;
    }

    fn close(&mut self) -> Option<PeerId> {
        let mut world = self.world();
        let node = &world.nodes[self.me];
        assert_eq!(node.registry.len(), 0, "nothing is registered at close");
        assert!(node.ends.values().all(|end| end.rails.is_idle()), "nothing is pending at close");
        let is_owed = |other: usize| world.nodes[other].ends.get(&self.me).is_some_and(|end| !end.inbound.is_empty());
        let owed = node.ends.iter().find(|&(&other, end)| !end.is_broken && is_owed(other)).and_then(|(_, end)| end.id);
        let linger = world.conditions.linger;
        if owed.is_some() && world.chance(linger) {
            world.nodes[self.me].state = NodeState::Closing;
            world.note(Fault::CloseAgain);
            return owed;
        }
        world.leave(self.me, &Failure::closed(), InFlight::Delivered);
        None
    }
}

impl Drop for SimBtl {
    fn drop(&mut self) {
        if let Ok(mut world) = self.network.0.try_borrow_mut() {
            let has_left_early = world.nodes[self.me].state == NodeState::Closing;
            world.leave(self.me, &Failure::died(), if has_left_early { InFlight::AtRisk } else { InFlight::Delivered });
        }
    }
}
