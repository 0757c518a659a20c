//! An origin that names any place, with any layout, in a one-sided call.
#![expect(unsafe_code)]

use estafet_datatype::{Layout, Region, RegionMut};
use estafet_osc::{Place, Shape};

/// Of the window, and of the memory on either side of it.
const LEN: usize = 512;
const UNTOUCHED: u8 = 0xee;

/// Panics if a put reaches outside the window, or outside the span of its place. Says whether the place was accepted.
pub fn feed(input: &[u8]) -> bool {
    let words = Vec::from_iter(input.as_chunks().0.iter().map(|&word| i64::from_le_bytes(word)));
    let Some((&[offset, count], description)) = words.split_first_chunk() else { return false };
    let Some(layout) = Layout::decode(description) else { return false };
    let place = Place { offset: offset as isize, shape: Shape::Strided(count as usize, layout.into()) };

    let mut memory = vec![UNTOUCHED; 3 * LEN];
    let data = [7; LEN];
    // SAFETY: both outlive their regions, and `memory` is not read until the last write through its region.
    let (whole, from) = unsafe { (RegionMut::new(memory.as_mut_ptr(), 3 * LEN), Region::new(data.as_ptr(), LEN)) };
    let Some(target) = place.within(whole.part(LEN..2 * LEN)) else { return false };
    // Blocks that overlap may add up to any size, so only the start, the middle and the end are written.
    let len = target.capacity().min(LEN);
    let last = target.capacity() - len;
    for at in [0, last / 2, last] {
        target.unpack(at, from.part(0..len));
    }
    let span = place.span().expect("it lies within the window");
    assert!(memory[..LEN + span.start].iter().chain(&memory[LEN + span.end..]).all(|&byte| byte == UNTOUCHED));
    true
}

/// A number that is mostly small, and now and then at a limit.
fn draw(rng: &mut fastrand::Rng, usual: std::ops::Range<i64>) -> i64 {
    if rng.u8(..30) == 0 { rng.choice([i64::MIN, -1, 0, 1 << 31, 1 << 62, i64::MAX]).unwrap() } else { rng.i64(usual) }
}

/// See [`Layout::encode`].
fn describe(words: &mut Vec<i64>, rng: &mut fastrand::Rng, levels: u8) {
    let runs = rng.i64(0..4);
    words.extend([draw(rng, -20..60), runs]);
    for _ in 0..runs {
        let is_nested = levels > 0 && rng.bool();
        words.extend([-20..60, 0..4, -20..40].map(|usual| draw(rng, usual)));
        words.push(if is_nested { 0 } else { draw(rng, 1..20) });
        if is_nested {
            describe(words, rng, levels - 1);
        }
    }
}

/// An offset, a count and a layout.
pub fn sample(seed: u64) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut words = [0..LEN as i64, 0..4].map(|usual| draw(&mut rng, usual)).to_vec();
    describe(&mut words, &mut rng, 2);
    words.into_iter().flat_map(i64::to_le_bytes).collect()
}

#[test]
fn no_layout_reaches_outside_a_window() {
    let accepted = (0..20_000).filter(|&seed| feed(&sample(seed))).count();
    assert!((5000..18_000).contains(&accepted), "{accepted}");
}
