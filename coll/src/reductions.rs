//! Reductions on messages. Each combines neighbouring ranks first, so operands keep the order of the ranks.

use std::ops::Range;

use estafet_datatype::{Region, RegionMut};

use crate::call::{Call, Ranks};
use crate::reduction::Reduction;
use crate::runtime::Runtime;
use crate::trees::{Binomial, doublings};
use crate::within_host::pieces;

/// A round of messages costs about as much as sending this many bytes.
const ROUND_COST: usize = 32 << 10;
/// Long data goes in segments that give each rank about this share, within these bounds. So it stays in the caches, and
/// scratch memory is bounded.
const SHARE_LEN: usize = 256 << 10;
const SEGMENT_LENS: std::ops::RangeInclusive<usize> = 512 << 10..=64 << 20;

fn segments(ranks: Ranks<'_>, reduction: &Reduction, len: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let most = (ranks.len * SHARE_LEN).clamp(*SEGMENT_LENS.start(), *SEGMENT_LENS.end());
    pieces(len, most.next_multiple_of(reduction.element_len()))
}

/// Whether exchanging halves of `len` bytes spares enough of them to pay for its second series of rounds.
fn halving_pays(ranks: Ranks<'_>, len: usize) -> bool {
    let rounds = ranks.len.ilog2() as usize;
    let sent_by_halving = 2 * (len - (len >> rounds));
    rounds * len > sent_by_halving + rounds * ROUND_COST
}

/// `output` is `input`, or does not overlap it.
pub async fn allreduce(
    call: &mut Call<'_, impl Runtime>,
    ranks: Ranks<'_>,
    reduction: &Reduction,
    input: Region,
    output: RegionMut,
) {
    if ranks.len == 1 {
        return call.copy(output, input);
    }
    let mut room = None;
    for segment in segments(ranks, reduction, input.len()) {
        let room = room.get_or_insert_with(|| call.scratch(segment.len())).part(0..segment.len());
        allreduce_segment(call, ranks, reduction, input.part(segment.clone()), output.part(segment), room).await;
    }
}

/// By recursive doubling, or for long data by recursive halving and doubling. Both combine in the same order.
async fn allreduce_segment(
    call: &mut Call<'_, impl Runtime>,
    ranks: Ranks<'_>,
    reduction: &Reduction,
    mut own: Region,
    output: RegionMut,
    room: RegionMut,
) {
    // The first ranks pair off until a power of two is left, and the odd one of a pair acts for both.
    let actors = 1 << ranks.len.ilog2();
    let pairs = ranks.len - actors;
    let is_paired = ranks.own < 2 * pairs;
    if is_paired && ranks.own.is_multiple_of(2) {
        call.send(ranks.at(ranks.own + 1), own).await;
        return call.receive(ranks.at(ranks.own + 1), output).await;
    }
    if is_paired {
        call.receive(ranks.at(ranks.own - 1), room).await;
        if call.is_sound() {
            reduction.merge(output, own, room, false);
        }
        own = output.readable();
    }
    let actor = if is_paired { ranks.own / 2 } else { ranks.own - pairs };
    let partner = |bit| ranks.at(if actor ^ bit < pairs { 2 * (actor ^ bit) + 1 } else { (actor ^ bit) + pairs });

    let element = reduction.element_len();
    let halves = halving_pays(ranks, own.len());
    // What this rank keeps in the round of `bit`, and what it gives away.
    let split = |part: Range<usize>, bit: usize| {
        let middle = part.start + part.len() / element / 2 * element;
        let (low, high) = if halves { (part.start..middle, middle..part.end) } else { (part.clone(), part) };
        if actor & bit == 0 { (low, high) } else { (high, low) }
    };
    let mut kept = 0..own.len();
    for bit in doublings(actors) {
        let given;
        (kept, given) = split(kept, bit);
        let theirs = room.part(0..kept.len());
        call.exchange(partner(bit), own.part(given), partner(bit), theirs).await;
        if call.is_sound() {
            reduction.merge(output.part(kept.clone()), own.part(kept.clone()), theirs, actor & bit == 0);
        }
        own = output.readable();
    }
    for bit in doublings(actors).rev().filter(|_| halves) {
        let (kept, given) = split(doublings(bit).fold(0..own.len(), |part, earlier| split(part, earlier).0), bit);
        call.exchange(partner(bit), own.part(kept), partner(bit), output.part(given)).await;
    }
    if is_paired {
        call.send(ranks.at(ranks.own - 1), own).await;
    }
}

/// The result goes to `output` at the place `root`. There it is `input`, or does not overlap it.
pub async fn reduce(
    call: &mut Call<'_, impl Runtime>,
    ranks: Ranks<'_>,
    reduction: &Reduction,
    input: Region,
    output: RegionMut,
    root: usize,
) {
    let is_root = ranks.own == root;
    let mut rooms = None;
    for segment in segments(ranks, reduction, input.len()) {
        let len = segment.len();
        let [room, partial] =
            rooms.get_or_insert_with(|| [call.scratch(len), call.scratch(len)]).map(|it| it.part(0..len));
        let result = if is_root { output.part(segment.clone()) } else { partial };
        let mut own = input.part(segment);
        // At the top of a tree, a rank would receive long data once for each level.
        if halving_pays(ranks, len) {
            allreduce_segment(call, ranks, reduction, own, result, room).await;
            continue;
        }

        let top = if reduction.is_commutative() { root } else { 0 };
        let tree = Binomial::new(ranks, top);
        for (child, _) in tree.children() {
            call.receive(child, room).await;
            if call.is_sound() {
                reduction.merge(result, own, room, true);
            }
            own = result.readable();
        }
        match tree.parent() {
            Some(parent) => call.send(parent, own).await,
            None if is_root => call.copy(result, own),
            None => call.send(ranks.at(root), own).await,
        }
        if is_root && top != root {
            call.receive(ranks.at(top), result).await;
        }
    }
}

/// Each rank gets the reduction of its block of `input`, for a commutative operation. `output` overlaps no other block.
pub async fn reduce_scatter(
    call: &mut Call<'_, impl Runtime>,
    ranks: Ranks<'_>,
    reduction: &Reduction,
    input: Region,
    output: RegionMut,
) {
    let len = output.capacity();
    let block = |place: usize| input.part(place * len..(place + 1) * len);
    let room = call.scratch(len);
    let mut own = block(ranks.own);
    for distance in 1..ranks.len {
        let (to, from) = ranks.around(distance);
        call.exchange(to, block((ranks.own + distance) % ranks.len), from, room).await;
        if call.is_sound() {
            reduction.merge(output, own, room, false);
        }
        own = output.readable();
    }
}
