//! The algorithms within a host. A rank is named by its place there. Each returns `None` once there is a fault.
//!
//! Long data goes in pieces of one step each, so a rank writes one piece while others read the last.

use std::ops::Range;

use estafet_datatype::{Region, RegionMut};

use crate::call::Call;
use crate::reduction::Reduction;
use crate::runtime::Runtime;
use crate::steps::{BUFFER_LEN, Steps, fill};

/// A step costs about as much as reading this many bytes from other cores.
const STEP_COST: usize = 4 << 10;
/// Reading a cell costs at least as much as this many bytes do.
const CELL_COST: usize = 256;
/// The least that a rank reduces for the others.
const SHORTEST_SHARE: usize = 256;

/// `len` bytes in pieces of up to `most`. No bytes are one empty piece.
#[inline(always)]
pub fn pieces(len: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let piece = move |start: usize| start..len.min(start + most);
    std::iter::successors(Some(piece(0)), move |last| (last.end < len).then(|| piece(last.end)))
}

/// The part of `range` that lies below `len`.
#[inline(always)]
fn clip(range: &Range<usize>, len: usize) -> Range<usize> {
    range.start.min(len)..range.end.min(len)
}

/// Whether it is cheaper for a rank to read `len` bytes of every other than to take a second step, in which it reads
/// only results.
#[inline(always)]
fn reads_everybody(steps: &Steps, len: usize) -> bool {
    (steps.ranks().len() - 2) * len.max(CELL_COST) <= STEP_COST
}

/// Returns at `place`, or with `None` at every rank, when all have called it.
#[inline(always)]
pub fn arrive(
    steps: &mut Steps,
    call: &mut Call<'_, impl Runtime>,
    place: Option<usize>,
) -> impl Future<Output = Option<()>> {
    #[inline(always)]
    async move {
        steps.publish(call, Some(Region::EMPTY)).await?;
        if place.is_none_or(|place| place == steps.own()) {
            for member in steps.others() {
                steps.read(call, member, BUFFER_LEN).await?;
            }
            steps.note_all_read();
        }
        Some(())
    }
}

#[inline(always)]
pub fn barrier(steps: &mut Steps, call: &mut Call<'_, impl Runtime>) -> impl Future<Output = Option<()>> {
    #[inline(always)]
    async move {
        if reads_everybody(steps, 0) {
            return arrive(steps, call, None).await;
        }
        arrive(steps, call, Some(0)).await?;
        bcast(steps, call, RegionMut::EMPTY, 0).await
    }
}

#[inline(always)]
pub fn bcast(
    steps: &mut Steps,
    call: &mut Call<'_, impl Runtime>,
    data: RegionMut,
    root: usize,
) -> impl Future<Output = Option<()>> {
    #[inline(always)]
    async move {
        for piece in pieces(data.capacity(), BUFFER_LEN).map(|range| data.part(range)) {
            let is_root = steps.own() == root;
            steps.publish(call, is_root.then_some(piece.readable())).await?;
            if !is_root {
                piece.copy_from(steps.read(call, root, piece.capacity()).await?);
            }
        }
        Some(())
    }
}

/// Combines that `part` of every rank's current step, each of `len` bytes, from the last rank to the first. `own` stands
/// for this rank's.
#[inline(always)]
fn fold(
    steps: &mut Steps,
    call: &mut Call<'_, impl Runtime>,
    reduction: &Reduction,
    own: Region,
    part: Range<usize>,
    into: RegionMut,
) -> impl Future<Output = Option<()>> {
    #[inline(always)]
    async move {
        let mut so_far = None;
        for member in (0..steps.ranks().len()).rev() {
            let term = if member == steps.own() { own } else { steps.read_exact(call, member, own.len()).await? };
            so_far = Some(match so_far {
                None => term.part(part.clone()),
                Some(right) => {
                    reduction.combine(into, term.part(part.clone()), right);
                    into.readable()
                }
            });
        }
        steps.note_all_read();
        Some(())
    }
}

/// The result goes to `output` at `root`, or with `None` at every rank. There it is `input`, or does not overlap it. An
/// element fits into one step.
#[inline(always)]
pub fn reduce(
    steps: &mut Steps,
    call: &mut Call<'_, impl Runtime>,
    reduction: &Reduction,
    input: Region,
    output: RegionMut,
    root: Option<usize>,
) -> impl Future<Output = Option<()>> {
    #[inline(always)]
    async move {
        let element = reduction.element_len();
        let wants_result = root.is_none_or(|root| root == steps.own());
        let is_in_place = input.start() == output.start();
        let most = if input.len() <= BUFFER_LEN { BUFFER_LEN } else { BUFFER_LEN - BUFFER_LEN % element };
        for piece in pieces(input.len(), most) {
            let len = piece.len();
            let own = input.part(piece.clone());
            let into = if wants_result { output.part(piece) } else { RegionMut::EMPTY };
            if reads_everybody(steps, len) {
                // The result overwrites an input that is in place, so the published copy is read instead.
                let is_needed = root != Some(steps.own()) || is_in_place;
                let copy = steps.publish(call, is_needed.then_some(own)).await?;
                if wants_result {
                    fold(steps, call, reduction, if is_in_place { copy } else { own }, 0..len, into).await?;
                }
            } else {
                reduce_in_shares(steps, call, reduction, own, wants_result.then_some(into)).await?;
            }
        }
        Some(())
    }
}

/// Each rank reduces its share of one piece, and publishes the result. With an `output`, this rank collects them all.
async fn reduce_in_shares(
    steps: &mut Steps,
    call: &mut Call<'_, impl Runtime>,
    reduction: &Reduction,
    own: Region,
    output: Option<RegionMut>,
) -> Option<()> {
    let len = own.len();
    let share_len = len.div_ceil(steps.ranks().len()).max(SHORTEST_SHARE).next_multiple_of(reduction.element_len());
    let share = |member: usize| clip(&(member * share_len..(member + 1) * share_len), len);
    let own_share = share(steps.own());
    steps.publish(call, Some(own)).await?;
    let result = steps.reserve(call, own_share.len()).await?;
    if !own_share.is_empty() {
        fold(steps, call, reduction, own, own_share.clone(), result).await?;
    }
    steps.commit(call, own_share.len(), !own_share.is_empty());
    if let Some(output) = output {
        output.part(own_share).copy_from(result.readable());
        for member in steps.others().filter(|&member| !share(member).is_empty()) {
            output.part(share(member)).copy_from(steps.read_exact(call, member, share(member).len()).await?);
        }
    }
    Some(())
}

/// Gives `own` to `root`, or with `None` to every rank, where `room_for` says where each other rank's goes. None has more
/// than `longest` bytes.
#[inline(always)]
pub fn gather(
    steps: &mut Steps,
    call: &mut Call<'_, impl Runtime>,
    own: Region,
    longest: usize,
    root: Option<usize>,
    room_for: impl Fn(usize) -> RegionMut,
) -> impl Future<Output = Option<()>> {
    #[inline(always)]
    async move {
        for piece in pieces(longest, BUFFER_LEN) {
            steps.publish(call, (root != Some(steps.own())).then(|| own.part(clip(&piece, own.len())))).await?;
            if root.is_none_or(|root| root == steps.own()) {
                for member in steps.others() {
                    let room = room_for(member);
                    let room = room.part(clip(&piece, room.capacity()));
                    room.copy_from(steps.read(call, member, room.capacity()).await?);
                }
                steps.note_all_read();
            }
        }
        Some(())
    }
}

/// How much one step of [`scatter`] carries for each rank.
#[inline(always)]
fn slice_len(steps: &Steps) -> usize {
    BUFFER_LEN / (steps.ranks().len() - 1) / 8 * 8
}

/// Whether blocks of `len` bytes take few enough steps, or go in long enough slices, to be faster so than as messages.
pub fn suits_scatter(steps: &Steps, len: usize) -> bool {
    slice_len(steps) > 0 && (len <= 4 * slice_len(steps) || slice_len(steps) >= STEP_COST)
}

/// `root`, or with `None` every rank, gives each other rank its block of `len` bytes in `blocks`. `room_for` says where the
/// block from a rank goes.
#[inline(always)]
pub fn scatter(
    steps: &mut Steps,
    call: &mut Call<'_, impl Runtime>,
    blocks: Region,
    len: usize,
    root: Option<usize>,
    room_for: impl Fn(usize) -> RegionMut,
) -> impl Future<Output = Option<()>> {
    #[inline(always)]
    async move {
        let (own, others) = (steps.own(), steps.ranks().len() - 1);
        // A step holds the slices for the other ranks, in order.
        let slot = |from: usize, to: usize, len: usize| {
            let index = to - usize::from(to > from);
            index * len..(index + 1) * len
        };
        for piece in pieces(len, slice_len(steps)) {
            if root.is_none_or(|root| root == own) {
                let room = steps.reserve(call, others * piece.len()).await?;
                for to in steps.others() {
                    fill(
                        room.part(slot(own, to, piece.len())),
                        blocks.part(to * len + piece.start..to * len + piece.end),
                    );
                }
                steps.commit(call, room.capacity(), true);
            } else {
                steps.publish(call, None).await?;
            }
            for from in steps.others().filter(|&from| root.is_none_or(|root| root == from)) {
                let all = steps.read(call, from, others * piece.len()).await?;
                room_for(from).part(piece.clone()).copy_from(all.part(slot(from, own, all.len() / others)));
            }
            if root.is_none() {
                steps.note_all_read();
            }
        }
        Some(())
    }
}

/// Comes before a collective that uses messages, so that a rank sees whether those from which it is going to receive
/// have called the same. Those are `root`, or with `None` all, if it `receives` at all.
pub async fn announce(
    steps: &mut Steps,
    call: &mut Call<'_, impl Runtime>,
    receives: bool,
    root: Option<usize>,
) -> Option<()> {
    steps.publish(call, Some(Region::EMPTY)).await?;
    for member in steps.others().filter(|&member| receives && root.is_none_or(|root| root == member)) {
        steps.read(call, member, BUFFER_LEN).await?;
    }
    Some(())
}
