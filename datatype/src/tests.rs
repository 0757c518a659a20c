//! Random layouts against a plain list of their bytes' offsets.
#![expect(unsafe_code)]

use std::collections::HashSet;
use std::sync::Arc;

use fastrand::Rng;

use super::*;

fn draw(rng: &mut Rng, depth: u32) -> (Arc<Layout>, Vec<isize>) {
    let mut builder = LayoutBuilder::default();
    let mut offsets = Vec::new();
    for _ in 0..rng.usize(..5).max(usize::from(rng.bool())) {
        let inner = (depth > 0 && rng.bool()).then(|| draw(rng, depth - 1));
        let len = [1, 2, 4, 8, 16, rng.usize(..150)][rng.usize(..6)];
        let item = inner.as_ref().map_or(Vec::from_iter(0..len as isize), |(_, offsets)| offsets.clone());
        let reach = item.iter().max().map_or(0, |last| last + 1 - item.iter().min().unwrap());
        let count = [1, 1, rng.usize(..4), rng.usize(..150).min(3000 / item.len().max(1))][rng.usize(..4)];
        let stride = [reach, reach + rng.isize(..9).rem_euclid(9), -reach - 3, 2 * reach][rng.usize(..4)];
        let offset = offsets.iter().max().map_or(rng.isize(-50..50), |last| last + [1, 1, 9][rng.usize(..3)]);
        match &inner {
            Some((inner, _)) => builder.nested(offset, count, stride, inner).unwrap(),
            None => builder.blocks(offset, count, stride, len).unwrap(),
        }
        offsets.extend((0..count as isize).flat_map(|n| item.iter().map(move |at| offset + n * stride + at)));
    }
    let reach = offsets.iter().max().map_or(0, |last| last + 1 - offsets.iter().min().unwrap());
    (Arc::new(builder.finish([reach, reach + 5, -reach][rng.usize(..3)])), offsets)
}

#[test]
fn any_range_of_any_layout_moves_exactly_its_bytes() {
    for seed in 0..1500 {
        let rng = &mut Rng::with_seed(seed);
        let (layout, one) = draw(rng, 3);
        let count = rng.usize(1..100).min(20_000 / one.len().max(1)).max(1);
        let extent = layout.extent();
        let all = Vec::from_iter((0..count as isize).flat_map(|n| one.iter().map(move |at| n * extent + at)));
        let Some((&low, &high)) = all.iter().min().zip(all.iter().max()) else { continue };
        assert_eq!(layout.span(), *one.iter().min().unwrap()..one.iter().max().unwrap() + 1, "seed {seed}");
        let places = Vec::from_iter(all.iter().map(|at| (at - low) as usize));

        let mut source = vec![0; (high + 1 - low) as usize];
        rng.fill(&mut source);
        let mut target = vec![0; source.len()];
        // SAFETY: the vectors cover every offset, and are left alone until the loop below has ended.
        let (from, into) = unsafe {
            let from = Strided::new(source.as_ptr().wrapping_offset(-low), count, Arc::clone(&layout));
            (from.unwrap(), StridedMut::new(target.as_mut_ptr().wrapping_offset(-low), count, layout).unwrap())
        };
        let mut start = 0;
        while start < places.len() {
            let most = 1 << rng.u32(..15);
            let range = start..places.len().min(start + rng.usize(1..=most));
            let mut packed = vec![0; range.len()];
            from.pack(start, &mut packed);
            assert!(packed.iter().eq(places[range.clone()].iter().map(|&at| &source[at])), "seed {seed}");
            assert!(packed.starts_with(from.block_bytes(range.clone())), "seed {seed}");
            into.unpack(start, &packed);
            start = range.end;
        }
        let named: HashSet<_> = places.into_iter().collect();
        let expected = source.iter().enumerate().map(|(at, &byte)| if named.contains(&at) { byte } else { 0 });
        assert!(target.into_iter().eq(expected), "seed {seed}");
    }
}

#[test]
fn a_regular_list_and_a_vector_of_vectors_are_one_run() {
    let mut list = LayoutBuilder::default();
    for block in 0..1000 {
        list.blocks(24 * block, 1, 0, 8).unwrap();
    }
    let mut outer = LayoutBuilder::default();
    outer.nested(0, 1 << 30, 24_000, &Arc::new(list.finish(0))).unwrap();
    let layout = outer.finish(0);
    assert_eq!((layout.runs.len(), layout.runs[0].count, layout.size()), (1, 1000 << 30, 8000 << 30));
}

#[test]
fn what_no_memory_could_hold_is_refused() {
    let mut builder = LayoutBuilder::default();
    assert_eq!(builder.blocks(0, usize::MAX, 0, 2), Err(LayoutError::TooLarge));
    assert_eq!(builder.blocks(0, 3, isize::MAX, 1), Err(LayoutError::TooLarge));
    assert_eq!(builder.blocks(isize::MAX, 1, 0, 1), Err(LayoutError::TooLarge));
    let wrap = |inner: Arc<Layout>, _| {
        let mut outer = LayoutBuilder::default();
        outer.blocks(-2, 1, 0, 1)?;
        outer.nested(5, 1, 0, &inner).map(|()| Arc::new(outer.finish(0)))
    };
    assert_eq!((0..1000).try_fold(Arc::default(), wrap).err(), Some(LayoutError::TooDeep));
}
