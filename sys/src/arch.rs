//! All that depends on the processor.

#[cfg(target_arch = "aarch64")]
#[path = "arch/aarch64.rs"]
mod native;
#[cfg(not(any(target_arch = "aarch64", target_arch = "x86_64")))]
#[path = "arch/portable.rs"]
mod native;
#[cfg(target_arch = "x86_64")]
#[path = "arch/x86_64.rs"]
mod native;

pub use native::{copy_to_shared, prefetch_for_read, prefetch_for_write, thread_id, with_wide_vectors};

/// The size of a cache line.
pub const CACHE_LINE: usize = 64;

/// A way to copy with streaming (non-temporal) stores, which go to memory past the caches.
///
/// A plain store must first take its line from the reader's cache. Between cores that share no cache, that costs
/// several times as much as the way through memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StreamingCopy(Option<native::Streaming>);

impl StreamingCopy {
    /// Those that this processor can run, best first. The last uses plain stores.
    pub fn available() -> impl Iterator<Item = Self> {
        native::Streaming::available().map(Some).chain([None]).map(Self)
    }

    /// The first of them.
    pub fn best() -> Self {
        Self(native::Streaming::available().next())
    }

    /// Like `copy_from_slice`. A later store with `Release` publishes the bytes, as it does plain ones.
    pub fn copy(self, from: &[u8], into: &mut [u8]) {
        let Some(streaming) = self.0 else { return into.copy_from_slice(from) };
        assert_eq!(from.len(), into.len());
        let start = into.as_ptr().align_offset(CACHE_LINE).min(into.len());
        let end = start + (into.len() - start) / CACHE_LINE * CACHE_LINE;
        // Plain stores wait for their lines, so the partial lines go first.
        into[..start].copy_from_slice(&from[..start]);
        into[end..].copy_from_slice(&from[end..]);
        // SAFETY: `start..end` is whole cache lines of `into`, and the slices have one length.
        unsafe { streaming.copy_lines(&from[start..end], &mut into[start..end]) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_copies_exactly_its_bytes_at_every_alignment() {
        let source: Vec<u8> = (1..=255).cycle().take(400).collect();
        for kernel in StreamingCopy::available() {
            for (start, len) in (0..=CACHE_LINE).flat_map(|start| (0..300).map(move |len| (start, len))) {
                let from = &source[len % 7..][..len];
                let mut into = [0; 400];
                let mut expected = [0; 400];
                kernel.copy(from, &mut into[start..][..len]);
                expected[start..][..len].copy_from_slice(from);
                assert_eq!(into, expected, "{kernel:?}");
            }
        }
    }
}
