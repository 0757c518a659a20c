//! Where the bytes of one instance of a datatype lie, in the order in which they are sent.
//!
//! A layout is a list of *runs*. A run is `count` items, `stride` bytes apart, and an item is a block of bytes or
//! another layout. So its memory grows with the description of a type, and not with any count in it.

use std::ops::Range;
use std::sync::Arc;

/// Packing recurses once for each level. A type whose every level repeats at least twice has at most 63.
const DEEPEST: u8 = 128;

/// Why a layout cannot be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LayoutError {
    /// A size or an offset does not fit into an `isize`.
    #[error("the layout reaches further than any memory")]
    TooLarge,
    /// Too many layouts lie inside each other.
    #[error("layouts are nested more than {DEEPEST} deep")]
    TooDeep,
}

/// What a run repeats.
#[derive(Clone, Copy)]
pub(crate) struct Item<'a> {
    /// Its packed size, which is not zero.
    pub len: usize,
    /// Without one, it is a contiguous block.
    pub layout: Option<&'a Layout>,
}

#[derive(Clone, Debug)]
pub(crate) struct Run {
    /// Of its first item, from the origin of the layout.
    pub offset: isize,
    pub stride: isize,
    pub count: usize,
    /// Where it starts among the packed bytes.
    pub start: usize,
    item_len: usize,
    nested: Option<Arc<Layout>>,
}

impl Run {
    #[inline(always)]
    pub fn item(&self) -> Item<'_> {
        Item { len: self.item_len, layout: self.nested.as_deref() }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.count * self.item_len
    }

    /// Where one more item would lie.
    fn next_offset(&self) -> Option<isize> {
        self.offset.checked_add(self.stride.checked_mul(self.count as isize)?)
    }

    /// Takes in `next`, if the two make one run.
    fn absorb(&mut self, next: &Self) -> Option<()> {
        (self.nested.is_none() && next.nested.is_none() && next.count == 1).then_some(())?;
        if self.count == 1 && self.offset.checked_add_unsigned(self.item_len) == Some(next.offset) {
            self.item_len += next.item_len;
            return Some(());
        }
        (self.item_len == next.item_len).then_some(())?;
        if self.count == 1 {
            self.stride = next.offset.checked_sub(self.offset)?;
        }
        (self.next_offset() == Some(next.offset)).then(|| self.count += 1)
    }
}

/// The layout of one instance of a datatype.
#[derive(Debug, Default)]
pub struct Layout {
    pub(crate) runs: Vec<Run>,
    size: usize,
    extent: isize,
    span: Range<isize>,
    depth: u8,
    /// The number of contiguous blocks.
    pub(crate) blocks: usize,
}

impl Layout {
    /// The bytes that one instance packs to.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The distance from one instance to the next.
    #[inline(always)]
    pub fn extent(&self) -> isize {
        self.extent
    }

    /// The offsets of its lowest byte, and of the end of its highest.
    pub fn span(&self) -> Range<isize> {
        self.span.clone()
    }

    /// The same for `count` instances, unless that overflows.
    pub fn span_of(&self, count: usize) -> Option<Range<isize>> {
        let last = self.extent.checked_mul(isize::try_from(count).ok()? - 1)?;
        let (start, end) = (self.span.start.checked_add(last.min(0))?, self.span.end.checked_add(last.max(0))?);
        Some(if count == 0 || self.size == 0 { 0..0 } else { start..end })
    }

    /// Appends words from which another process can [`decode`](Self::decode) it.
    pub fn encode(&self, words: &mut Vec<i64>) {
        words.extend([self.extent as i64, self.runs.len() as i64]);
        for run in &self.runs {
            let len = if run.nested.is_some() { 0 } else { run.item_len };
            words.extend([run.offset as i64, run.count as i64, run.stride as i64, len as i64]);
            if let Some(nested) = &run.nested {
                nested.encode(words);
            }
        }
    }

    /// `None` if the words, which may be any, are no layout.
    pub fn decode(words: &[i64]) -> Option<Self> {
        Self::decode_level(&mut words.iter().map(|&word| word as isize), DEEPEST)
    }

    fn decode_level(words: &mut impl Iterator<Item = isize>, levels_left: u8) -> Option<Self> {
        let (extent, runs) = (words.next()?, words.next()?);
        let mut builder = LayoutBuilder::default();
        for _ in 0..runs {
            let (offset, count, stride) = (words.next()?, words.next()?.try_into().ok()?, words.next()?);
            match words.next()?.try_into().ok()? {
                0 => builder.nested(
                    offset,
                    count,
                    stride,
                    &Self::decode_level(words, levels_left.checked_sub(1)?)?.into(),
                ),
                len => builder.blocks(offset, count, stride, len),
            }
            .ok()?;
        }
        Some(builder.finish(extent))
    }

    /// The index of the run that holds packed byte `at`.
    #[inline]
    pub(crate) fn run_at(&self, at: usize) -> usize {
        self.runs.partition_point(|run| run.start <= at) - 1
    }
}

/// Builds a [`Layout`] run by run, and merges the runs that continue each other.
#[derive(Default)]
pub struct LayoutBuilder(Layout);

impl LayoutBuilder {
    /// Adds `count` blocks of `len` bytes. The first lies at `offset`, and each further one `stride` bytes on.
    pub fn blocks(&mut self, offset: isize, count: usize, stride: isize, len: usize) -> Result<(), LayoutError> {
        self.push(Run { offset, stride, count, start: 0, item_len: len, nested: None }).ok_or(LayoutError::TooLarge)
    }

    /// The same for `count` instances of `inner`, whose own extent plays no part.
    pub fn nested(
        &mut self,
        offset: isize,
        count: usize,
        stride: isize,
        inner: &Arc<Layout>,
    ) -> Result<(), LayoutError> {
        let outer = Run { offset, stride, count, start: 0, item_len: inner.size, nested: Some(Arc::clone(inner)) };
        let run = collapse(&outer, inner).unwrap_or(outer);
        let depth = run.nested.as_ref().map_or(0, |nested| nested.depth + 1);
        if depth > DEEPEST {
            return Err(LayoutError::TooDeep);
        }
        self.0.depth = self.0.depth.max(depth);
        self.push(run).ok_or(LayoutError::TooLarge)
    }

    /// The layout, whose instances lie `extent` bytes apart.
    pub fn finish(mut self, extent: isize) -> Layout {
        self.0.runs.shrink_to_fit();
        Layout { extent, ..self.0 }
    }

    /// `None` on overflow.
    fn push(&mut self, mut run: Run) -> Option<()> {
        let layout = &mut self.0;
        let len = run.count.checked_mul(run.item_len)?;
        if len == 0 {
            return Some(());
        }
        let size = isize::try_from(layout.size.checked_add(len)?).ok()?;
        let item = run.nested.as_ref().map_or(0..run.item_len as isize, |nested| nested.span());
        let last = run.offset.checked_add(run.stride.checked_mul(run.count as isize - 1)?)?;
        let low = run.offset.min(last).checked_add(item.start)?;
        let high = run.offset.max(last).checked_add(item.end)?;
        layout.span = if layout.size == 0 { low..high } else { low.min(layout.span.start)..high.max(layout.span.end) };
        run.start = std::mem::replace(&mut layout.size, size as usize);

        if run.nested.is_none() && run.stride == run.item_len as isize {
            run.count = 1;
            run.item_len = len;
        }
        if let Some(previous) = layout.runs.last_mut() {
            let count = previous.count;
            if previous.absorb(&run).is_some() {
                layout.blocks += previous.count - count;
                return Some(());
            }
        }
        layout.blocks += run.count * run.nested.as_ref().map_or(1, |nested| nested.blocks);
        layout.runs.push(run);
        Some(())
    }
}

/// `outer`, which repeats `inner`, with one level less, if `inner` is a single run that allows it.
fn collapse(outer: &Run, inner: &Layout) -> Option<Run> {
    let [only] = &inner.runs[..] else { return None };
    let offset = outer.offset.checked_add(only.offset)?;
    if only.count == 1 {
        return Some(Run { offset, count: outer.count, stride: outer.stride, ..only.clone() });
    }
    let continues = outer.count == 1 || only.stride.checked_mul(only.count as isize) == Some(outer.stride);
    Some(Run { offset, count: outer.count.checked_mul(only.count).filter(|_| continues)?, ..only.clone() })
}
