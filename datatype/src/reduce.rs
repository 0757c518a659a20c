//! The loops that combine two arrays of numbers, element by element.
#![expect(unsafe_code)]

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul};

use estafet_sys::arch::with_wide_vectors;
use serde::{Deserialize, Serialize};

use crate::region::{Region, RegionMut};

/// A loop takes this many bytes at a time, which are one or more vectors of any processor.
const STEP_LEN: usize = 64;

/// How two numbers are combined. Integers wrap round, and the bitwise operations take any type's bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "they are MPI's words")]
pub enum Op {
    Sum,
    Product,
    Min,
    Max,
    BitAnd,
    BitOr,
    BitXor,
}

/// A type of number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "they are Rust's names")]
pub enum Element {
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F32,
    F64,
}

impl Element {
    /// Its length in bytes.
    #[inline(always)]
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }
}

/// # Safety
/// All three have `len` bytes, and `into` is each of the others or does not overlap it.
#[inline(always)]
unsafe fn zip<T: Copy, const LANES: usize>(
    into: *mut u8,
    left: *const u8,
    right: *const u8,
    len: usize,
    apply: impl Fn(T, T) -> T,
) {
    let (into, left, right) = (into.cast::<T>(), left.cast::<T>(), right.cast::<T>());
    let count = len / size_of::<T>();
    let whole = count - count % LANES;
    // SAFETY: every index is below `count`, and each element is read before it is written.
    unsafe {
        // Whole arrays are read first, so the compiler uses vectors without asking whether the buffers overlap.
        for at in (0..whole).step_by(LANES) {
            let [left, right] = [left, right].map(|from| from.add(at).cast::<[T; LANES]>().read_unaligned());
            let results: [T; LANES] = std::array::from_fn(|lane| apply(left[lane], right[lane]));
            into.add(at).cast::<[T; LANES]>().write_unaligned(results);
        }
        for at in whole..count {
            into.add(at).write_unaligned(apply(left.add(at).read_unaligned(), right.add(at).read_unaligned()));
        }
    }
}

fn min<T: PartialOrd>(left: T, right: T) -> T {
    if left < right { left } else { right }
}

fn max<T: PartialOrd>(left: T, right: T) -> T {
    if left > right { left } else { right }
}

/// Expands to `$kernel!(type, function)` for the pair that `$op` and `$element` name.
macro_rules! select_kernel {
    ($op:expr, $element:expr, $kernel:ident) => {
        match $op {
            Op::Sum => select_kernel!(@arithmetic $element, $kernel, wrapping_add, Add::add),
            Op::Product => select_kernel!(@arithmetic $element, $kernel, wrapping_mul, Mul::mul),
            Op::Min => select_kernel!(@ordered $element, $kernel, min),
            Op::Max => select_kernel!(@ordered $element, $kernel, max),
            Op::BitAnd => select_kernel!(@bitwise $element, $kernel, BitAnd::bitand),
            Op::BitOr => select_kernel!(@bitwise $element, $kernel, BitOr::bitor),
            Op::BitXor => select_kernel!(@bitwise $element, $kernel, BitXor::bitxor),
        }
    };
    (@arithmetic $element:expr, $kernel:ident, $wrapping:ident, $float:expr) => {
        match $element {
            Element::I8 | Element::U8 => $kernel!(u8, u8::$wrapping),
            Element::I16 | Element::U16 => $kernel!(u16, u16::$wrapping),
            Element::I32 | Element::U32 => $kernel!(u32, u32::$wrapping),
            Element::I64 | Element::U64 => $kernel!(u64, u64::$wrapping),
            Element::F32 => $kernel!(f32, $float),
            Element::F64 => $kernel!(f64, $float),
        }
    };
    (@ordered $element:expr, $kernel:ident, $choose:expr) => {
        match $element {
            Element::I8 => $kernel!(i8, $choose),
            Element::I16 => $kernel!(i16, $choose),
            Element::I32 => $kernel!(i32, $choose),
            Element::I64 => $kernel!(i64, $choose),
            Element::U8 => $kernel!(u8, $choose),
            Element::U16 => $kernel!(u16, $choose),
            Element::U32 => $kernel!(u32, $choose),
            Element::U64 => $kernel!(u64, $choose),
            Element::F32 => $kernel!(f32, $choose),
            Element::F64 => $kernel!(f64, $choose),
        }
    };
    (@bitwise $element:expr, $kernel:ident, $apply:expr) => {
        match $element {
            Element::I8 | Element::U8 => $kernel!(u8, $apply),
            Element::I16 | Element::U16 => $kernel!(u16, $apply),
            Element::I32 | Element::U32 | Element::F32 => $kernel!(u32, $apply),
            Element::I64 | Element::U64 | Element::F64 => $kernel!(u64, $apply),
        }
    };
}

impl Op {
    /// Sets each element of `into` to the combination of those of `left` and `right`. All three have one length, and
    /// `into` is each of the others or does not overlap it.
    #[doc(hidden)]
    #[inline(never)]
    pub fn combine(self, element: Element, into: RegionMut, left: Region, right: Region) {
        let len = into.capacity();
        assert!(left.len() == len && right.len() == len, "the operands of a reduction have one length");
        macro_rules! zip {
            ($type:ty, $apply:expr) => {
                with_wide_vectors(
                    len >= STEP_LEN,
                    #[inline(always)]
                    // SAFETY: the regions are valid for that length, and any bytes are a number.
                    || unsafe {
                        zip::<$type, { STEP_LEN / size_of::<$type>() }>(
                            into.start(),
                            left.start(),
                            right.start(),
                            len,
                            $apply,
                        )
                    },
                )
            };
        }
        select_kernel!(self, element, zip);
    }

    /// Combines the one element of `from` into that of `target`, as [`combine`](Self::combine) would, and copies what
    /// was there to `old`.
    #[doc(hidden)]
    #[inline(always)]
    pub fn update_one(self, element: Element, target: RegionMut, from: Region, old: Option<RegionMut>) {
        let len = element.size();
        let are_whole = target.capacity() == len && from.len() == len && old.is_none_or(|old| old.capacity() == len);
        assert!(are_whole, "the operands of an update are one element each");
        macro_rules! update {
            ($type:ty, $apply:expr) => {
                // SAFETY: each region holds one element of that size, and any bytes are a number.
                unsafe {
                    let before = target.start().cast::<$type>().read_unaligned();
                    let after = $apply(from.start().cast::<$type>().read_unaligned(), before);
                    target.start().cast::<$type>().write_unaligned(after);
                    if let Some(old) = old {
                        old.start().cast::<$type>().write_unaligned(before);
                    }
                }
            };
        }
        select_kernel!(self, element, update);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Compares each operation on `$type` with a plain loop, at every alignment and with each operand in place.
    macro_rules! compare {
        ($element:ident, $type:ty, $draw:expr, $sum:expr, $product:expr) => {
            let mut rng = fastrand::Rng::with_seed(1);
            let plain: [(Op, fn($type, $type) -> $type); 4] =
                [(Op::Sum, $sum), (Op::Product, $product), (Op::Min, <$type>::min), (Op::Max, <$type>::max)];
            for ((op, apply), count) in plain.into_iter().flat_map(|it| (0..70).map(move |count| (it, count))) {
                let numbers = [(); 2].map(|()| Vec::from_iter((0..count).map(|_| $draw(&mut rng))));
                let expected = numbers[0].iter().zip(&numbers[1]).flat_map(|(&a, &b)| apply(a, b).to_ne_bytes());
                let (skew, len) = (count % 5, count * size_of::<$type>());
                let operands = numbers.iter().flatten().flat_map(|number: &$type| number.to_ne_bytes());
                let mut memory = [vec![0; skew], operands.collect(), vec![0; len]].concat();
                // SAFETY: `memory` outlives the regions.
                let all = unsafe { RegionMut::new(memory.as_mut_ptr().add(skew), 3 * len) };
                let [left, right, into] = [0, 1, count % 3].map(|at| all.part(at * len..(at + 1) * len));
                op.combine(Element::$element, into, left.readable(), right.readable());
                assert!(
                    into.readable().bytes().iter().copied().eq(expected),
                    "{op:?} of {count} {}",
                    stringify!($type)
                );
            }
        };
    }

    #[test]
    fn every_kernel_agrees_with_a_plain_loop() {
        macro_rules! integers {
            ($($element:ident $type:ident)*) => {$(
                compare!($element, $type, |rng: &mut fastrand::Rng| rng.$type(..), $type::wrapping_add, $type::wrapping_mul);
            )*};
        }
        integers!(I8 i8 I16 i16 I32 i32 I64 i64 U8 u8 U16 u16 U32 u32 U64 u64);
        compare!(F32, f32, |rng: &mut fastrand::Rng| rng.f32() - 0.5, Add::add, Mul::mul);
        compare!(F64, f64, |rng: &mut fastrand::Rng| rng.f64() - 0.5, Add::add, Mul::mul);
    }

    #[test]
    fn an_update_of_one_element_agrees_with_the_loop_and_touches_no_other_byte() {
        use Element::*;
        let mut rng = fastrand::Rng::with_seed(1);
        for op in [Op::Sum, Op::Product, Op::Min, Op::Max, Op::BitAnd, Op::BitOr, Op::BitXor] {
            for element in [I8, I16, I32, I64, U8, U16, U32, U64, F32, F64].repeat(20) {
                // No float is a NaN, whose bits a sum need not keep.
                let mut memory = [std::array::from_fn::<u8, 30, _>(|_| rng.u8(..) & !0x40); 2];
                let [by_loop, alone] = memory.each_mut().map(|bytes| {
                    // SAFETY: `memory` outlives the regions.
                    let all = unsafe { RegionMut::new(bytes.as_mut_ptr(), bytes.len()) };
                    [1, 11, 21].map(|at| all.part(at..at + element.size()))
                });
                let [target, from, old] = by_loop;
                old.copy_from(target.readable());
                op.combine(element, target, from.readable(), target.readable());
                let [target, from, old] = alone;
                op.update_one(element, target, from.readable(), Some(old));
                assert_eq!(memory[0], memory[1], "{op:?} of {element:?}");
            }
        }
    }
}
