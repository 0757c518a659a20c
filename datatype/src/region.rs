//! A user's buffer, which a request holds for longer than a borrow can express.
#![expect(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;

use estafet_sys::arch::StreamingCopy;

/// Bytes that may be read.
#[derive(Clone, Copy, Debug)]
pub struct Region(NonNull<[u8]>);

/// Bytes that may be written.
#[derive(Clone, Copy, Debug)]
pub struct RegionMut(NonNull<[u8]>);

// SAFETY: the contract of `new` holds on every thread.
unsafe impl Send for Region {}
// SAFETY: a shared reference allows no more than a copy does.
unsafe impl Sync for Region {}
// SAFETY: a shared reference allows no more than a copy does.
unsafe impl Sync for RegionMut {}
// SAFETY: the contract of `new` gives the region's holder sole access, on whichever thread.
unsafe impl Send for RegionMut {}

/// C may pass null for an empty buffer.
#[inline(always)]
fn span(start: *mut u8, len: usize) -> NonNull<[u8]> {
    NonNull::slice_from_raw_parts(NonNull::new(start).unwrap_or(NonNull::dangling()), len)
}

#[inline(always)]
fn part(whole: NonNull<[u8]>, range: Range<usize>) -> NonNull<[u8]> {
    assert!(range.start <= range.end && range.end <= whole.len(), "a range lies outside its region");
    // SAFETY: the start is within the allocation, as just checked.
    NonNull::slice_from_raw_parts(unsafe { whole.cast::<u8>().add(range.start) }, range.len())
}

impl Region {
    /// # Safety
    /// The `len` bytes at `start` stay valid and unchanged while this region, or a copy, is in use.
    /// The PML uses a request's region until that request completes.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self(span(start.cast_mut(), len))
    }

    /// No bytes.
    pub const EMPTY: Self = Self(NonNull::slice_from_raw_parts(NonNull::dangling(), 0));

    /// Its length in bytes.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len()
    }

    /// Whether it has none.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// Its first byte.
    #[inline(always)]
    pub fn start(self) -> *const u8 {
        self.0.cast().as_ptr()
    }

    /// The bytes.
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `new` requires the bytes to be valid and unchanged while the region is in use.
        unsafe { self.0.as_ref() }
    }

    /// The region of `range`, which must lie inside.
    #[inline(always)]
    pub fn part(self, range: Range<usize>) -> Self {
        Self(part(self.0, range))
    }
}

impl RegionMut {
    /// # Safety
    /// The `len` bytes at `start` stay valid, and nothing else touches them, while this region or a
    /// copy is in use. The PML uses a request's region until that request completes.
    #[inline(always)]
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self(span(start, len))
    }

    /// No bytes.
    pub const EMPTY: Self = Self(Region::EMPTY.0);

    /// Its length in bytes.
    #[inline(always)]
    pub fn capacity(self) -> usize {
        self.0.len()
    }

    /// Its first byte, for a system call to write to.
    #[inline(always)]
    pub fn start(self) -> *mut u8 {
        self.0.cast().as_ptr()
    }

    /// The region of `range`, which must lie inside.
    #[inline(always)]
    pub fn part(self, range: Range<usize>) -> Self {
        Self(part(self.0, range))
    }

    /// The same bytes, to read. Nothing writes to them while that is in use.
    #[doc(hidden)]
    #[inline(always)]
    pub fn readable(self) -> Region {
        Region(self.0)
    }

    /// Copies `from` to its start. That must fit, and may overlap it or be the same bytes.
    #[doc(hidden)]
    #[inline(always)]
    pub fn copy_from(self, from: Region) {
        let into = self.part(0..from.len());
        let distance = into.start().addr().abs_diff(from.start().addr());
        // SAFETY: both are valid for that length by the contracts of `new`, and the first copy is of disjoint bytes.
        unsafe {
            if distance >= from.len() {
                copy_raw(from.start(), into.start(), from.len());
            } else if distance > 0 {
                from.start().copy_to(into.start(), from.len());
            }
        }
    }

    /// Lends the bytes to `write`, which uses no other copy of this region.
    #[doc(hidden)]
    #[inline(always)]
    pub fn with_bytes<R>(mut self, write: impl FnOnce(&mut [u8]) -> R) -> R {
        // SAFETY: the bytes are valid, and nothing else touches them, by the contract of `new`.
        write(unsafe { self.0.as_mut() })
    }

    /// Writes `bytes` at `offset`. They must fit.
    #[inline(always)]
    pub fn write(self, offset: usize, bytes: &[u8]) {
        let into = self.part(offset..offset + bytes.len());
        // SAFETY: the target is valid by the contract of `new`, which also keeps `bytes` out of it.
        unsafe { copy_raw(bytes.as_ptr(), into.start(), bytes.len()) }
    }

    /// The same with streaming stores, which do not read the old bytes into the cache first.
    #[doc(hidden)]
    pub fn stream(self, offset: usize, bytes: &[u8]) {
        self.part(offset..offset + bytes.len()).with_bytes(|into| StreamingCopy::best().copy(bytes, into));
    }
}

/// Memory of a protocol's own, for regions that its requests use. It starts at a multiple of 16.
#[derive(Default)]
pub struct Scratch(Vec<u128>);

impl Scratch {
    /// Room for `len` bytes. It may move what it has given before.
    ///
    /// # Safety
    /// The region is not used after the next call, nor after this is dropped.
    pub unsafe fn room(&mut self, len: usize) -> RegionMut {
        let words = len.div_ceil(size_of::<u128>());
        if words > self.0.len() {
            self.0 = vec![0; words];
        }
        RegionMut(span(self.0.as_mut_ptr().cast(), len))
    }

    /// The bytes that it holds on to.
    pub fn capacity(&self) -> usize {
        self.0.len() * size_of::<u128>()
    }
}

/// `copy_from_slice`, without a call for the shortest messages.
#[inline(always)]
pub fn copy(from: &[u8], into: &mut [u8]) {
    assert_eq!(from.len(), into.len());
    // SAFETY: both are valid for that length, and a mutable borrow overlaps no other.
    unsafe { copy_raw(from.as_ptr(), into.as_mut_ptr(), from.len()) }
}

/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
pub(crate) unsafe fn copy_raw(from: *const u8, into: *mut u8, len: usize) {
    // SAFETY: each pair of moves covers the two ends of `len` bytes, and is no wider than they are.
    unsafe {
        let ends = |width| {
            from.copy_to_nonoverlapping(into, width);
            from.add(len - width).copy_to_nonoverlapping(into.add(len - width), width);
        };
        if len <= 16 {
            match len {
                8.. => ends(8),
                4.. => ends(4),
                2.. => ends(2),
                1 => ends(1),
                0 => {}
            }
        } else if len <= 32 {
            ends(16);
        } else if len <= 64 {
            ends(32);
        } else {
            from.copy_to_nonoverlapping(into, len);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_copy_of_any_short_length_moves_those_bytes_alone() {
        let from: Vec<u8> = (1..=80).collect();
        for len in 0..80 {
            let mut into = [0; 82];
            super::copy(&from[..len], &mut into[1..=len]);
            assert_eq!(into[1..=len], from[..len]);
            assert_eq!((into[0], into[len + 1]), (0, 0));
        }
    }
}
