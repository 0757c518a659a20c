//! A user's buffer whose bytes are spread over memory by a layout.
#![expect(unsafe_code)]

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use crate::layout::{Item, Layout, LayoutBuilder, LayoutError};
use crate::pack::{copy_items, nth};
use crate::region::{Region, RegionMut};

/// From this mean length on, blocks repay an RDMA operation or a system call each, and are not packed.
const LONG_BLOCK: usize = 32 << 10;

/// Bytes that may be read.
#[derive(Clone, Debug)]
pub struct Strided {
    /// The origin of the first instance. With `MPI_BOTTOM` it is zero, and the layout's offsets are addresses.
    origin: usize,
    len: usize,
    layout: Arc<Layout>,
}

/// Bytes that may be written.
#[derive(Clone, Debug)]
pub struct StridedMut(Strided);

impl Strided {
    /// `count` instances of `layout`.
    ///
    /// # Safety
    /// The bytes that they name stay valid and unchanged while this buffer, or a copy, is in use.
    pub unsafe fn new(origin: *const u8, count: usize, layout: Arc<Layout>) -> Result<Self, LayoutError> {
        let len = count.checked_mul(layout.size()).filter(|&len| len <= isize::MAX as usize);
        Ok(Self { origin: origin.expose_provenance(), len: len.ok_or(LayoutError::TooLarge)?, layout })
    }

    /// These regions, one after another.
    pub fn from_parts(parts: impl IntoIterator<Item = Region>) -> Result<Self, LayoutError> {
        Self::from_spans(parts.into_iter().map(|part| (part.bytes().as_ptr(), part.bytes().len())))
    }

    fn from_spans(spans: impl Iterator<Item = (*const u8, usize)>) -> Result<Self, LayoutError> {
        let mut builder = LayoutBuilder::default();
        for (start, len) in spans {
            builder.blocks(start.expose_provenance() as isize, 1, 0, len)?;
        }
        let layout = Arc::new(builder.finish(0));
        Ok(Self { origin: 0, len: layout.size(), layout })
    }

    /// How many bytes it packs to.
    #[inline(always)]
    #[expect(clippy::len_without_is_empty, reason = "an empty message is no special case")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether its blocks are best moved where they lie.
    #[inline]
    pub fn has_long_blocks(&self) -> bool {
        self.layout.size() / LONG_BLOCK >= self.layout.blocks.max(1)
    }

    /// The start of this `range` of the packed bytes, as far as it is contiguous in memory. The range is not empty.
    pub fn block(&self, range: Range<usize>) -> Region {
        let (start, len) = self.locate(range);
        // SAFETY: the layout names these bytes, so the contract of `new` covers them.
        unsafe { Region::new(start, len) }
    }

    /// The same as a slice.
    pub fn block_bytes(&self, range: Range<usize>) -> &[u8] {
        let (start, len) = self.locate(range);
        // SAFETY: the layout names these bytes, and `new` requires them to be valid and unchanged.
        unsafe { std::slice::from_raw_parts(start, len) }
    }

    /// Fills `into` with the packed bytes from `offset` on, which must be there.
    pub fn pack(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: the user's bytes may be read, and a mutable borrow overlaps none of them.
        unsafe { self.copy::<true>(offset, into.as_mut_ptr(), into.len()) }
    }

    /// The same as an address and a length.
    pub fn locate(&self, range: Range<usize>) -> (*mut u8, usize) {
        assert!(range.start < range.end && range.end <= self.len, "a range lies outside its buffer");
        let mut item = self.instance();
        let mut address = self.origin;
        let mut stride = self.layout.extent();
        let mut at = range.start;
        loop {
            address = nth(address, stride, at / item.len);
            at %= item.len;
            let Some(layout) = item.layout else {
                return (with_exposed_provenance_mut(address + at), range.len().min(item.len - at));
            };
            let run = &layout.runs[layout.run_at(at)];
            item = run.item();
            address = address.wrapping_add_signed(run.offset);
            stride = run.stride;
            at -= run.start;
        }
    }

    fn instance(&self) -> Item<'_> {
        Item { len: self.layout.size(), layout: Some(&self.layout) }
    }

    /// # Safety
    /// `packed` has `len` bytes, and both they and the user's bytes are valid for the direction.
    unsafe fn copy<const PACK: bool>(&self, offset: usize, packed: *mut u8, len: usize) {
        assert!(offset <= self.len && len <= self.len - offset, "a range lies outside its buffer");
        if len > 0 {
            // SAFETY: the range lies within the instances, as just checked.
            unsafe { copy_items::<PACK>(self.instance(), self.origin, self.layout.extent(), offset, packed, len) }
        }
    }
}

impl StridedMut {
    /// `count` instances of `layout`.
    ///
    /// # Safety
    /// The bytes that they name stay valid, and nothing else touches them, while this buffer or a copy is in use.
    pub unsafe fn new(origin: *mut u8, count: usize, layout: Arc<Layout>) -> Result<Self, LayoutError> {
        // SAFETY: this function's contract is the stricter one.
        unsafe { Strided::new(origin, count, layout) }.map(Self)
    }

    /// `count` instances of `layout` from byte `origin` of `region`, if all their bytes lie inside that.
    pub fn within(region: RegionMut, origin: isize, count: usize, layout: Arc<Layout>) -> Option<Self> {
        let span = layout.span_of(count)?;
        let fits = origin.checked_add(span.start)? >= 0 && origin.checked_add(span.end)? <= region.capacity() as isize;
        // SAFETY: the region's own contract covers those bytes.
        fits.then(|| unsafe { Self::new(region.start().wrapping_offset(origin), count, layout) }.ok())?
    }

    /// The same bytes, to read. Nothing writes to them while that is in use.
    pub fn readable(&self) -> &Strided {
        &self.0
    }

    /// These regions, one after another.
    pub fn from_parts(parts: impl IntoIterator<Item = RegionMut>) -> Result<Self, LayoutError> {
        Strided::from_spans(parts.into_iter().map(|part| (part.start().cast_const(), part.capacity()))).map(Self)
    }

    /// How many packed bytes it takes.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.0.len
    }

    /// See [`Strided::has_long_blocks`].
    #[inline]
    pub fn has_long_blocks(&self) -> bool {
        self.0.has_long_blocks()
    }

    /// See [`Strided::block`].
    pub fn block(&self, range: Range<usize>) -> RegionMut {
        let (start, len) = self.0.locate(range);
        // SAFETY: the layout names these bytes, so the contract of `new` covers them.
        unsafe { RegionMut::new(start, len) }
    }

    /// Stores `from` as the packed bytes from `offset` on. They must fit.
    pub fn unpack(&self, offset: usize, from: &[u8]) {
        // SAFETY: the user's bytes may be written and nothing else borrows them. `from` is only read.
        unsafe { self.0.copy::<false>(offset, from.as_ptr().cast_mut(), from.len()) }
    }
}
