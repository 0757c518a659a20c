//! The algorithms on messages that have a root, and the barrier. A root is named by its place among the ranks.

use std::collections::VecDeque;

use estafet_datatype::{Region, RegionMut};

use crate::call::{Call, Ranks};
use crate::runtime::Runtime;
use crate::within_host::pieces;

/// A longer broadcast is pipelined in pieces of this length, so that no rank sends more than twice its length.
const BCAST_PIECE: usize = 256 << 10;
/// Up to this length, blocks are forwarded along a tree. Longer ones go straight to and from the root.
const LONGEST_FORWARDED: usize = 2 << 10;
/// The most messages that a rank has in flight in each direction.
pub const WINDOW: usize = 32;

/// The powers of two below `len`, from the least.
pub fn doublings(len: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..len.next_power_of_two().ilog2()).map(|log2| 1 << log2)
}

/// This rank in the binomial tree under a root. Positions count from the root, and a subtree's are consecutive.
pub struct Binomial<'a> {
    ranks: Ranks<'a>,
    root: usize,
    position: usize,
}

impl<'a> Binomial<'a> {
    pub fn new(ranks: Ranks<'a>, root: usize) -> Self {
        Self { ranks, root, position: (ranks.own + ranks.len - root) % ranks.len }
    }

    fn rank_at(&self, position: usize) -> u32 {
        self.ranks.at((position + self.root) % self.ranks.len)
    }

    pub fn parent(&self) -> Option<u32> {
        (self.position > 0).then(|| self.rank_at(self.position & (self.position - 1)))
    }

    /// Each child's rank and the positions of its subtree, counted from this rank's. The smallest comes first.
    pub fn children(&self) -> impl DoubleEndedIterator<Item = (u32, std::ops::Range<usize>)> {
        let below = self.ranks.len - self.position;
        let bits = doublings(below).filter(|bit| self.position.is_multiple_of(2 * bit));
        bits.map(move |bit| (self.rank_at(self.position + bit), bit..below.min(2 * bit)))
    }

    /// The number of ranks in this one's subtree.
    fn subtree_len(&self) -> usize {
        self.children().next_back().map_or(1, |(_, positions)| positions.end)
    }
}

/// By dissemination.
pub async fn barrier(call: &mut Call<'_, impl Runtime>, ranks: Ranks<'_>) {
    for distance in doublings(ranks.len) {
        let (to, from) = ranks.around(distance);
        call.exchange(to, Region::EMPTY, from, RegionMut::EMPTY).await;
    }
}

pub async fn bcast(call: &mut Call<'_, impl Runtime>, ranks: Ranks<'_>, data: RegionMut, root: usize) {
    let tree = Binomial::new(ranks, root);
    // In a binomial tree of up to three ranks, none has more than two children.
    if data.capacity() <= BCAST_PIECE || ranks.len <= 3 {
        if let Some(parent) = tree.parent() {
            call.receive(parent, data).await;
        }
        let sends = Vec::from_iter(tree.children().rev().map(|(child, _)| call.start_send(child, data.readable())));
        return call.finish_all(sends).await;
    }

    let parent = tree.position.checked_sub(1).map(|before| tree.rank_at(before / 2));
    let mut sends = VecDeque::new();
    for piece in pieces(data.capacity(), BCAST_PIECE).map(|range| data.part(range)) {
        if let Some(parent) = parent {
            call.receive(parent, piece).await;
        }
        let children = (2 * tree.position + 1..ranks.len).take(2);
        sends.extend(children.map(|child| call.start_send(tree.rank_at(child), piece.readable())));
        let excess = sends.len().saturating_sub(WINDOW);
        call.finish_all(sends.drain(..excess)).await;
    }
    call.finish_all(sends).await;
}

/// `root` receives from each other rank into `room_for` its place.
pub async fn gather_directly(
    call: &mut Call<'_, impl Runtime>,
    ranks: Ranks<'_>,
    own: Region,
    root: usize,
    room_for: impl Fn(usize) -> RegionMut,
) {
    if ranks.own != root {
        return call.send(ranks.at(root), own).await;
    }
    let mut receives = VecDeque::new();
    for place in (0..ranks.len).filter(|&place| place != root) {
        receives.push_back(call.start_receive(ranks.at(place), room_for(place)));
        let excess = receives.len().saturating_sub(WINDOW);
        call.finish_all(receives.drain(..excess)).await;
    }
    call.finish_all(receives).await;
}

/// `root` sends each other rank the `block_for` its place.
pub async fn scatter_directly(
    call: &mut Call<'_, impl Runtime>,
    ranks: Ranks<'_>,
    own: RegionMut,
    root: usize,
    block_for: impl Fn(usize) -> Region,
) {
    if ranks.own != root {
        return call.receive(ranks.at(root), own).await;
    }
    let mut sends = VecDeque::new();
    for place in (0..ranks.len).filter(|&place| place != root) {
        sends.push_back(call.start_send(ranks.at(place), block_for(place)));
        let excess = sends.len().saturating_sub(WINDOW);
        call.finish_all(sends.drain(..excess)).await;
    }
    call.finish_all(sends).await;
}

/// Blocks of `len` bytes go to `all` at `root`, which has its own there already.
pub async fn gather(
    call: &mut Call<'_, impl Runtime>,
    ranks: Ranks<'_>,
    own: Region,
    all: RegionMut,
    len: usize,
    root: usize,
) {
    if len > LONGEST_FORWARDED {
        return gather_directly(call, ranks, own, root, |place| all.part(place * len..(place + 1) * len)).await;
    }
    let tree = Binomial::new(ranks, root);
    let subtree = call.scratch(tree.subtree_len() * len);
    call.copy(subtree, own);
    let receive =
        |(child, at): (_, std::ops::Range<_>)| call.start_receive(child, subtree.part(at.start * len..at.end * len));
    let receives = Vec::from_iter(tree.children().map(receive));
    call.finish_all(receives).await;
    match tree.parent() {
        Some(parent) => call.send(parent, subtree.readable()).await,
        None => {
            let (turn, end) = ((ranks.len - root) * len, ranks.len * len);
            call.copy(all.part(root * len..end), subtree.readable().part(0..turn));
            call.copy(all, subtree.readable().part(turn..end));
        }
    }
}

/// Blocks of `len` bytes come from `all` at `root`, which has its own already.
pub async fn scatter(
    call: &mut Call<'_, impl Runtime>,
    ranks: Ranks<'_>,
    all: Region,
    own: RegionMut,
    len: usize,
    root: usize,
) {
    if len > LONGEST_FORWARDED {
        return scatter_directly(call, ranks, own, root, |place| all.part(place * len..(place + 1) * len)).await;
    }
    let tree = Binomial::new(ranks, root);
    let subtree = call.scratch(tree.subtree_len() * len);
    if let Some(parent) = tree.parent() {
        call.receive(parent, subtree).await;
        call.copy(own, subtree.readable().part(0..len));
    } else {
        let (turn, end) = ((ranks.len - root) * len, ranks.len * len);
        call.copy(subtree, all.part(root * len..end));
        call.copy(subtree.part(turn..end), all.part(0..root * len));
    }
    let send = |(child, at): (_, std::ops::Range<_>)| {
        call.start_send(child, subtree.readable().part(at.start * len..at.end * len))
    };
    let sends = Vec::from_iter(tree.children().rev().map(send));
    call.finish_all(sends).await;
}
