//! Messages whose elements are not contiguous, such as a face of a grid.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use estafet_engine::{self as engine, LayoutBuilder};

const TOO_LARGE: &str = "a layout reaches further than any slice";

/// Which elements of a slice a message has, in which order. Make it once and use it often.
///
/// The elements are packed straight into the transport, and long blocks are not packed at all. The two ends of a
/// message may use different layouts, or none.
///
/// ```
/// let world = estafet::init().unwrap();
/// let grid: Vec<u32> = (0..12).collect();
/// let last_column = estafet::Layout::subarray(&[3, 4], &[0..3, 3..4]);
/// world.send_strided(0, 1, &grid, &last_column).unwrap();
///
/// let mut column = [0u32; 3];
/// world.recv(0, 1, &mut column).unwrap();
/// assert_eq!(column, [3, 7, 11]);
/// ```
///
/// # Panics
/// Each constructor panics if no slice could be long enough, and each operation if its slice is too short.
#[derive(Clone, Debug)]
pub struct Layout<T> {
    bytes: Arc<engine::Layout>,
    element: PhantomData<fn(T) -> T>,
}

impl<T> Layout<T> {
    /// `count` blocks of `len` elements, which start `stride` elements apart, as in `MPI_Type_vector`.
    pub fn vector(count: usize, len: usize, stride: usize) -> Self {
        let mut builder = LayoutBuilder::default();
        builder.blocks(0, count, Self::bytes(stride), Self::bytes(len) as usize).expect(TOO_LARGE);
        Self::from_builder(builder)
    }

    /// These ranges of elements, as in `MPI_Type_indexed`.
    pub fn indexed(blocks: impl IntoIterator<Item = Range<usize>>) -> Self {
        let mut builder = LayoutBuilder::default();
        for block in blocks {
            builder.blocks(Self::bytes(block.start), 1, 0, Self::bytes(block.len()) as usize).expect(TOO_LARGE);
        }
        Self::from_builder(builder)
    }

    /// A box within a row-major array of these `sizes`, as in `MPI_Type_create_subarray`.
    ///
    /// # Panics
    /// Unless there is one range for each size, and it lies within that size.
    pub fn subarray(sizes: &[usize], ranges: &[Range<usize>]) -> Self {
        assert_eq!(sizes.len(), ranges.len(), "a subarray has one range for each dimension");
        let mut layout = Self::vector(1, 1, 1);
        let mut stride = 1usize;
        for (&size, range) in sizes.iter().zip(ranges).rev() {
            assert!(range.start <= range.end && range.end <= size, "{range:?} is no range of a dimension of {size}");
            let next_stride = stride.checked_mul(size).expect(TOO_LARGE);
            let mut builder = LayoutBuilder::default();
            let offset = Self::bytes(range.start * stride);
            builder.nested(offset, range.len(), Self::bytes(stride), &layout.bytes).expect(TOO_LARGE);
            layout = Self::from_builder(builder);
            stride = next_stride;
        }
        layout
    }

    /// The layout in bytes, which lies within a slice of `len` elements.
    #[track_caller]
    pub(crate) fn within(&self, len: usize) -> Arc<engine::Layout> {
        let end = self.bytes.span().end as usize;
        assert!(
            end <= len * size_of::<T>(),
            "the layout needs {} elements, and the slice has {len}",
            end / size_of::<T>()
        );
        Arc::clone(&self.bytes)
    }

    fn bytes(elements: usize) -> isize {
        elements.checked_mul(size_of::<T>()).and_then(|bytes| bytes.try_into().ok()).expect(TOO_LARGE)
    }

    fn from_builder(builder: LayoutBuilder) -> Self {
        Self { bytes: Arc::new(builder.finish(0)), element: PhantomData }
    }
}
