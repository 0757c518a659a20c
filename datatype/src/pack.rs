//! The loops that copy between a layout and packed bytes. `PACK` gives the direction.
//!
//! # Safety
//! In every function, `user` is the address of the first item. The bytes that the layout names from there, and the
//! packed bytes, are valid for that direction and do not overlap each other.
#![expect(unsafe_code)]

use std::ptr::with_exposed_provenance_mut;

use crate::layout::{Item, Layout};
use crate::region::copy_raw;

/// An array of structures with at most this many blocks each is copied field by field, so that each loop has one
/// block size.
const FEW_BLOCKS: usize = 16;
/// That is done for this many structures at a time, which stay in the first-level cache.
const BATCH: usize = 64;

/// The address of item `index`.
#[inline(always)]
pub fn nth(first: usize, stride: isize, index: usize) -> usize {
    first.wrapping_add_signed(stride.wrapping_mul(index as isize))
}

/// Copies `len` packed bytes of items that lie `stride` apart, after the first `skip`.
pub unsafe fn copy_items<const PACK: bool>(
    item: Item<'_>,
    user: usize,
    stride: isize,
    skip: usize,
    packed: *mut u8,
    len: usize,
) {
    let mut user = nth(user, stride, skip / item.len);
    let within = skip % item.len;
    let head = if within == 0 { 0 } else { len.min(item.len - within) };
    let whole = (len - head) / item.len;
    let tail = (len - head) % item.len;
    // SAFETY: the head, the whole items and the tail are consecutive, and together they are the caller's range.
    unsafe {
        if head > 0 {
            copy_part::<PACK>(item, user, within, packed, head);
            user = nth(user, stride, 1);
        }
        copy_whole::<PACK>(item, whole, user, stride, packed.add(head), item.len);
        if tail > 0 {
            copy_part::<PACK>(item, nth(user, stride, whole), 0, packed.add(len - tail), tail);
        }
    }
}

/// Copies `len` packed bytes of one item, after the first `skip`.
unsafe fn copy_part<const PACK: bool>(item: Item<'_>, user: usize, skip: usize, packed: *mut u8, len: usize) {
    let Some(layout) = item.layout else {
        // SAFETY: the range lies within the block.
        return unsafe { copy_blocks::<PACK>(len, 1, user + skip, 0, packed, 0) };
    };
    let mut done = 0;
    for run in &layout.runs[layout.run_at(skip)..] {
        let within = skip + done - run.start;
        let part = (run.len() - within).min(len - done);
        let first = user.wrapping_add_signed(run.offset);
        // SAFETY: the part lies within both the run and the caller's range.
        unsafe {
            if part == run.len() {
                copy_whole::<PACK>(run.item(), run.count, first, run.stride, packed.add(done), run.item().len);
            } else {
                copy_items::<PACK>(run.item(), first, run.stride, within, packed.add(done), part);
            }
        }
        done += part;
        if done == len {
            return;
        }
    }
}

/// Copies `count` whole items, which lie `stride` apart, and `packed_stride` apart among the packed bytes.
#[inline(always)]
unsafe fn copy_whole<const PACK: bool>(
    item: Item<'_>,
    count: usize,
    user: usize,
    stride: isize,
    packed: *mut u8,
    packed_stride: usize,
) {
    // SAFETY: both have the same requirements as this function.
    unsafe {
        match item.layout {
            None => copy_blocks::<PACK>(item.len, count, user, stride, packed, packed_stride),
            Some(layout) => copy_instances::<PACK>(layout, count, user, stride, packed, packed_stride),
        }
    }
}

/// [`copy_whole`] for instances of a layout.
unsafe fn copy_instances<const PACK: bool>(
    layout: &Layout,
    count: usize,
    user: usize,
    stride: isize,
    packed: *mut u8,
    packed_stride: usize,
) {
    let by_field = layout.blocks <= FEW_BLOCKS && count > layout.blocks;
    for first in (0..count).step_by(if by_field { BATCH } else { 1 }) {
        for run in &layout.runs {
            let item = run.item();
            let user = nth(user, stride, first).wrapping_add_signed(run.offset);
            // SAFETY: each call covers items of this run, in instances below `count`.
            unsafe {
                let packed = packed.add(first * packed_stride + run.start);
                if !by_field {
                    copy_whole::<PACK>(item, run.count, user, run.stride, packed, item.len);
                    continue;
                }
                let batch = BATCH.min(count - first);
                for field in 0..run.count {
                    let user = nth(user, run.stride, field);
                    copy_whole::<PACK>(item, batch, user, stride, packed.add(field * item.len), packed_stride);
                }
            }
        }
    }
}

/// [`copy_whole`] for blocks of `len` bytes. The common sizes each get a loop of fixed-size moves.
#[inline]
unsafe fn copy_blocks<const PACK: bool>(
    len: usize,
    count: usize,
    user: usize,
    stride: isize,
    packed: *mut u8,
    packed_stride: usize,
) {
    let user = with_exposed_provenance_mut::<u8>(user);
    let (from, from_stride, into, into_stride) = match PACK {
        true => (user, stride, packed, packed_stride as isize),
        false => (packed, packed_stride as isize, user, stride),
    };
    let blocks =
        (0..count as isize).map(|at| (from.wrapping_offset(at * from_stride), into.wrapping_offset(at * into_stride)));
    macro_rules! each {
        ($from:ident, $into:ident => $copy:expr) => {
            for ($from, $into) in blocks {
                // SAFETY: both point to a block of `len` bytes, and the moves stay within that.
                unsafe { $copy }
            }
        };
    }
    match len {
        1 => each!(from, into => from.copy_to_nonoverlapping(into, 1)),
        2 => each!(from, into => from.copy_to_nonoverlapping(into, 2)),
        4 => each!(from, into => from.copy_to_nonoverlapping(into, 4)),
        8 => each!(from, into => from.copy_to_nonoverlapping(into, 8)),
        16 => each!(from, into => from.copy_to_nonoverlapping(into, 16)),
        65..=128 => each!(from, into => {
            from.copy_to_nonoverlapping(into, 64);
            from.add(len - 64).copy_to_nonoverlapping(into.add(len - 64), 64);
        }),
        _ => each!(from, into => copy_raw(from, into, len)),
    }
}
