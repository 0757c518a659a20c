//! Copying with streaming stores, which go to memory past the caches.
//!
//! A plain store must first take its line from the reader's cache. Between cores that share no
//! cache, that costs several times as much as the way through memory.
#![expect(unsafe_code)]

use crate::ring::LINE;

/// One way to stream whole lines.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kernel(Instructions);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Instructions {
    #[cfg(target_arch = "x86_64")]
    Avx,
    #[cfg(target_arch = "x86_64")]
    Sse2,
    /// Plain stores, for processors whose own we have not measured.
    Portable,
}

impl Kernel {
    /// Those that this processor can run, best first.
    pub fn available() -> impl Iterator<Item = Self> {
        let all = [
            #[cfg(target_arch = "x86_64")]
            is_x86_feature_detected!("avx").then_some(Instructions::Avx),
            #[cfg(target_arch = "x86_64")]
            Some(Instructions::Sse2),
            Some(Instructions::Portable),
        ];
        all.into_iter().flatten().map(Self)
    }

    /// The first of them.
    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self(Instructions::Portable))
    }

    /// Like `copy_from_slice`. A later store with `Release` publishes the bytes, as it does plain ones.
    pub fn copy(self, from: &[u8], into: &mut [u8]) {
        assert_eq!(from.len(), into.len());
        let start = into.as_ptr().align_offset(LINE).min(into.len());
        let end = start + (into.len() - start) / LINE * LINE;
        // These wait for their lines, so they go first.
        into[..start].copy_from_slice(&from[..start]);
        into[end..].copy_from_slice(&from[end..]);
        let (from, into) = (&from[start..end], &mut into[start..end]);
        match self.0 {
            // SAFETY: `available` has found the instructions, and `into` is whole lines, as long as `from`.
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx => unsafe { x86::avx(from, into) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Instructions::Sse2 => unsafe { x86::sse2(from, into) },
            Instructions::Portable => into.copy_from_slice(from),
        }
    }
}

/// Both need slices of one length, the second of whole lines. They end with the fence that orders
/// streaming stores, which `Release` alone does not.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    #[target_feature(enable = "avx")]
    pub unsafe fn avx(from: &[u8], into: &mut [u8]) {
        for (from, into) in from.chunks_exact(32).zip(into.chunks_exact_mut(32)) {
            // SAFETY: both chunks have the size of a vector, and the second has its alignment.
            unsafe { _mm256_stream_si256(into.as_mut_ptr().cast(), _mm256_loadu_si256(from.as_ptr().cast())) };
        }
        _mm_sfence();
    }

    #[target_feature(enable = "sse2")]
    pub unsafe fn sse2(from: &[u8], into: &mut [u8]) {
        for (from, into) in from.chunks_exact(16).zip(into.chunks_exact_mut(16)) {
            // SAFETY: as above.
            unsafe { _mm_stream_si128(into.as_mut_ptr().cast(), _mm_loadu_si128(from.as_ptr().cast())) };
        }
        _mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_copies_exactly_its_bytes_at_every_alignment() {
        let from: Vec<u8> = (1..=255).cycle().take(400).collect();
        assert_eq!(Kernel::available().last(), Some(Kernel(Instructions::Portable)));
        for kernel in Kernel::available() {
            for (start, len) in (0..=LINE).flat_map(|start| (0..300).map(move |len| (start, len))) {
                let (mut into, mut expected, from) = ([0; 400], [0; 400], &from[len % 7..][..len]);
                kernel.copy(from, &mut into[start..][..len]);
                expected[start..][..len].copy_from_slice(from);
                assert_eq!(into, expected, "{kernel:?}");
            }
        }
    }
}
