//! What an origin asks for, and doing that to memory.
#![expect(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use estafet_datatype::{Buffer, BufferMut, Element, Layout, Op, Region, RegionMut, Scratch, StridedMut};
use serde::{Deserialize, Serialize};

/// Strided elements are combined in pieces of about this length.
const PIECE_LEN: usize = 8 << 10;

/// Why a call on a window has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// An access lies outside the window of this rank.
    Range(u32),
    /// The call does not fit the epoch, for this reason.
    Sync(&'static str),
    /// An argument is wrong, for this reason.
    Argument(&'static str),
    /// This rank, a target or the holder of a lock, is lost.
    Lost(u32),
}

/// Where the bytes lie from their place on.
#[derive(Clone, Debug)]
pub enum Shape {
    /// This many in one piece.
    Contiguous(usize),
    /// This many instances of a layout.
    Strided(usize, Arc<Layout>),
}

/// Bytes of a target's window.
#[derive(Clone, Debug)]
pub struct Place {
    /// From the window's start. In a dynamic window it is an address.
    pub offset: isize,
    /// Where they lie from there.
    pub shape: Shape,
}

impl Place {
    /// How many they are, or `None` for more than any memory.
    #[inline(always)]
    pub fn size(&self) -> Option<usize> {
        match &self.shape {
            Shape::Contiguous(len) => Some(*len),
            Shape::Strided(count, layout) => count.checked_mul(layout.size()),
        }
    }

    /// The offsets of the lowest, and of the end of the highest, unless one is negative or overflows.
    #[inline(always)]
    pub fn span(&self) -> Option<Range<usize>> {
        let span = match &self.shape {
            Shape::Contiguous(len) => 0..isize::try_from(*len).ok()?,
            Shape::Strided(count, layout) => layout.span_of(*count)?,
        };
        let absolute = |offset| usize::try_from(self.offset.checked_add(offset)?).ok();
        Some(absolute(span.start)?..absolute(span.end)?)
    }

    /// Those bytes of `region`, if it has them all.
    #[inline(always)]
    pub fn within(&self, region: RegionMut) -> Option<BufferMut> {
        let span = self.span().filter(|span| span.end <= region.capacity())?;
        match &self.shape {
            Shape::Contiguous(_) => Some(BufferMut::Contiguous(region.part(span))),
            Shape::Strided(count, layout) => {
                StridedMut::within(region, self.offset, *count, layout.clone()).map(BufferMut::Strided)
            }
        }
    }
}

/// Combines the first elements into the second, for the caller's own code. It runs on any thread, and must not call
/// Estafet. It returns false for a code that it does not know.
pub type CustomUpdate = Arc<dyn Fn(u32, Region, RegionMut) -> bool + Send + Sync>;

/// What an accumulate does to each element of the target.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Update {
    /// Nothing, so it only fetches.
    Keep,
    /// It becomes the origin's.
    Replace,
    /// It is combined with the origin's.
    Builtin(Op, Element),
    /// The same by the window's [`CustomUpdate`], with this code.
    Custom(u32),
}

/// One call's access to a target.
#[expect(missing_docs, reason = "they are MPI's words")]
pub enum Operation {
    Put(Buffer),
    Get(BufferMut),
    /// With a `result`, that gets the elements as they were.
    Accumulate {
        update: Update,
        element_len: usize,
        from: Buffer,
        result: Option<BufferMut>,
    },
    CompareAndSwap {
        new: Region,
        expected: Region,
        result: RegionMut,
    },
}

impl Operation {
    /// The bytes that it touches of a place that has `size`, if the buffers agree with that.
    #[inline(always)]
    pub fn len_within(&self, size: usize) -> Option<usize> {
        match self {
            Self::Put(from) => Some(from.len()).filter(|&len| len <= size),
            Self::Get(into) => Some(size).filter(|&size| size <= into.capacity()),
            Self::Accumulate { update, element_len, from, result } => {
                let len = if matches!(update, Update::Keep) { size } else { from.len() };
                let fits = len <= size && result.as_ref().is_none_or(|result| len <= result.capacity());
                let is_whole = len == *element_len || len.checked_rem(*element_len) == Some(0);
                (fits && is_whole).then_some(len)
            }
            Self::CompareAndSwap { new, expected, result } => {
                ([new.len(), expected.len(), result.capacity()] == [size; 3] && size <= LONGEST_COMPARED)
                    .then_some(size)
            }
        }
    }
}

impl Update {
    #[inline(always)]
    fn apply(self, custom: Option<&CustomUpdate>, from: Region, into: RegionMut) -> bool {
        match self {
            Self::Keep => {}
            Self::Replace => into.copy_from(from),
            Self::Builtin(op, element) => op.combine(element, into, from, into.readable()),
            Self::Custom(code) => return custom.is_some_and(|custom| custom(code, from, into)),
        }
        true
    }
}

/// One accumulate, or a piece of one, at its target. The caller keeps it apart from all others.
pub struct Accumulation<'a> {
    pub update: Update,
    /// It is not zero.
    pub element_len: usize,
    pub custom: Option<&'a CustomUpdate>,
    pub target: &'a BufferMut,
    /// Of the target's packed bytes. Those of `from` and `result` count from its start.
    pub range: Range<usize>,
    pub from: &'a Buffer,
    pub result: Option<&'a BufferMut>,
}

impl Accumulation<'_> {
    /// Returns false if the update is unknown.
    #[inline(always)]
    pub fn run(&self) -> bool {
        let (BufferMut::Contiguous(target), Buffer::Contiguous(from)) = (self.target, self.from) else {
            return self.run_in_pieces();
        };
        let target = target.part(self.range.clone());
        if let Some(result) = self.result {
            result.unpack(0, target.readable());
        }
        self.update.apply(self.custom, *from, target)
    }

    #[inline(never)]
    fn run_in_pieces(&self) -> bool {
        let step = PIECE_LEN.next_multiple_of(self.element_len).min(self.range.len()).max(1);
        let [mut first, mut second] = [(); 2].map(|()| Scratch::default());
        // SAFETY: both regions are used only in this function.
        let (old_room, new_room) = unsafe { (first.room(step), second.room(step)) };
        let target = self.target.readable();
        (0..self.range.len()).step_by(step).all(|done| {
            let old = old_room.part(0..step.min(self.range.len() - done));
            target.pack(self.range.start + done, old);
            if let Some(result) = self.result {
                result.unpack(done, old.readable());
            }
            if matches!(self.update, Update::Keep) {
                return true;
            }
            let from = self.from.packed(done..done + old.capacity(), |len| new_room.part(0..len));
            let is_known = self.update.apply(self.custom, from, old);
            self.target.unpack(self.range.start + done, old.readable());
            is_known
        })
    }
}

/// All have one length. `result` may be the same bytes as `expected` or `new`.
#[inline]
pub fn compare_and_swap(target: &BufferMut, new: Region, expected: Region, result: RegionMut) {
    let mut bytes = [0; LONGEST_COMPARED];
    // SAFETY: the region is used only in this function.
    let old = unsafe { RegionMut::new(bytes.as_mut_ptr(), bytes.len()) }.part(0..new.len());
    target.readable().pack(0, old);
    if old.readable().bytes() == expected.bytes() {
        target.unpack(0, new);
    }
    result.copy_from(old.readable());
}

/// The longest element of a compare-and-swap.
pub const LONGEST_COMPARED: usize = 16;
