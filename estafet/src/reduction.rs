//! How the elements of a reduction are combined.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use estafet_engine::{self as engine, Custom, Element, Op, Region, RegionMut};

use crate::dropped::without_unwinding;

mod sealed {
    pub trait Sealed {
        const ELEMENT: super::Element;
    }
}

/// The integers of up to 64 bits, `f32` and `f64`: the types that an [`Op`] works on.
pub trait Number: Pod + sealed::Sealed {}

macro_rules! numbers {
    ($($type:ident $element:ident)*) => {$(
        impl sealed::Sealed for $type {
            const ELEMENT: Element = Element::$element;
        }
        impl Number for $type {}
    )*};
}

numbers!(i8 I8 i16 I16 i32 I32 i64 I64 isize I64 u8 U8 u16 U16 u32 U32 u64 U64 usize U64 f32 F32 f64 F64);
const _: () = assert!(size_of::<usize>() == size_of::<u64>());

pub(crate) fn element_of<T: Number>() -> Element {
    T::ELEMENT
}

/// An associative operation on elements of type `T`. An [`Op`] turns into one.
///
/// The same ranks on the same hosts with the same input get the same bits, on every rank and in every run.
pub struct Reduction<T>(pub(crate) engine::Reduction, PhantomData<fn(T) -> T>);

impl<T: Number> From<Op> for Reduction<T> {
    #[inline(always)]
    fn from(op: Op) -> Self {
        Self(engine::Reduction::Builtin(op, T::ELEMENT), PhantomData)
    }
}

impl<T: Pod> Reduction<T> {
    /// One whose operands keep the order of their ranks. `combine` runs on any thread that uses Estafet, and must not use
    /// Estafet itself.
    pub fn ordered(combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Self::custom(false, combine)
    }

    /// One whose operands may come in another order, which is faster where the ranks of a host are not consecutive.
    pub fn commutative(combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Self::custom(true, combine)
    }

    fn custom(is_commutative: bool, combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        let element_len = size_of::<T>().max(1);
        let combine_all = move |left: &[u8], right: &mut [u8]| {
            for (left, right) in left.chunks_exact(element_len).zip(right.chunks_exact_mut(element_len)) {
                right.copy_from_slice(bytes_of(&combine(pod_read_unaligned(left), pod_read_unaligned(right))));
            }
        };
        let apply = Box::new(move |left: Region, right: RegionMut| {
            without_unwinding(|| right.with_bytes(|right| combine_all(left.bytes(), right)));
        });
        Self(engine::Reduction::Custom(Custom { element_len, is_commutative, apply }), PhantomData)
    }
}

impl<T> fmt::Debug for Reduction<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Reduction")
    }
}
