//! The algorithms on messages in which every rank gets something from every other.

use std::collections::VecDeque;

use estafet_datatype::{Region, RegionMut};

use crate::call::{Call, Ranks};
use crate::runtime::Runtime;
use crate::trees::{WINDOW, doublings};

/// Up to this mean length, the blocks of an allgather are copied once more, to take log P rounds and not P.
const LONGEST_BUNDLED: usize = 16 << 10;
/// Up to this length, and from that many ranks on, those of an all-to-all are forwarded, for the same gain.
const LONGEST_FORWARDED: usize = 256;
const FEWEST_TO_FORWARD: usize = 12;

/// Each rank has its own block at `block_of` its place already.
pub async fn allgather(call: &mut Call<'_, impl Runtime>, ranks: Ranks<'_>, block_of: impl Fn(usize) -> RegionMut) {
    let block = |distance: usize| block_of((ranks.own + distance) % ranks.len);
    let len_of =
        |distances: std::ops::Range<usize>| distances.map(|distance| block(distance).capacity()).sum::<usize>();
    let total = len_of(0..ranks.len);
    if total > LONGEST_BUNDLED * ranks.len {
        let (next, previous) = ranks.around(1);
        for distance in 1..ranks.len {
            call.exchange(previous, block(distance - 1).readable(), next, block(distance)).await;
        }
        return;
    }

    // Bruck's algorithm: the blocks that a rank has are its own and those of the next ranks, and double in each round.
    let all = call.scratch(total);
    let mut held = block(0).capacity();
    call.copy(all, block(0).readable());
    for distance in doublings(ranks.len) {
        let count = distance.min(ranks.len - distance);
        let (from, to) = ranks.around(distance);
        let arriving = len_of(distance..distance + count);
        call.exchange(to, all.readable().part(0..len_of(0..count)), from, all.part(held..held + arriving)).await;
        held += arriving;
    }
    let mut start = block(0).capacity();
    for into in (1..ranks.len).map(block) {
        call.copy(into, all.readable().part(start..start + into.capacity()));
        start += into.capacity();
    }
}

/// Sends each other rank the `block_for` its place, and receives from it into `room_for` that. Empty ones are left out.
pub async fn alltoall_directly(
    call: &mut Call<'_, impl Runtime>,
    ranks: Ranks<'_>,
    block_for: impl Fn(usize) -> Region,
    room_for: impl Fn(usize) -> RegionMut,
) {
    // Requests end in the order of their distances on every rank, so none waits for one that has not been started.
    let mut requests = VecDeque::new();
    for distance in 1..ranks.len {
        let (to, from) = ((ranks.own + distance) % ranks.len, (ranks.own + ranks.len - distance) % ranks.len);
        let (block, room) = (block_for(to), room_for(from));
        let receive = (room.capacity() > 0).then(|| call.start_receive(ranks.at(from), room));
        let send = (!block.is_empty()).then(|| call.start_send(ranks.at(to), block));
        if receive.is_some() || send.is_some() {
            requests.push_back([receive, send]);
        }
        let excess = requests.len().saturating_sub(WINDOW);
        call.finish_all(requests.drain(..excess).flatten().flatten()).await;
    }
    call.finish_all(requests.into_iter().flatten().flatten()).await;
}

/// Blocks of `len` bytes. Each rank has its own already.
pub async fn alltoall(
    call: &mut Call<'_, impl Runtime>,
    ranks: Ranks<'_>,
    input: Region,
    output: RegionMut,
    len: usize,
) {
    let at = |index: usize| index * len..(index + 1) * len;
    if len > LONGEST_FORWARDED || ranks.len < FEWEST_TO_FORWARD {
        return alltoall_directly(call, ranks, |place| input.part(at(place)), |place| output.part(at(place))).await;
    }

    // Bruck's algorithm: a block that has some distance to go moves on in the round of each of that number's bits.
    let [by_distance, outgoing, incoming] =
        [ranks.len, ranks.len / 2, ranks.len / 2].map(|count| call.scratch(count * len));
    for distance in 1..ranks.len {
        call.copy(by_distance.part(at(distance)), input.part(at((ranks.own + distance) % ranks.len)));
    }
    for bit in doublings(ranks.len) {
        let moving = || (bit..ranks.len).filter(move |distance| distance & bit != 0).enumerate();
        for (index, distance) in moving() {
            call.copy(outgoing.part(at(index)), by_distance.readable().part(at(distance)));
        }
        let (to, from) = ranks.around(bit);
        let used = 0..moving().count() * len;
        call.exchange(to, outgoing.readable().part(used.clone()), from, incoming.part(used)).await;
        for (index, distance) in moving() {
            call.copy(by_distance.part(at(distance)), incoming.readable().part(at(index)));
        }
    }
    for distance in 1..ranks.len {
        call.copy(
            output.part(at((ranks.own + ranks.len - distance) % ranks.len)),
            by_distance.readable().part(at(distance)),
        );
    }
}
