//! x86-64.

use std::arch::asm;
use std::arch::x86_64::*;

/// An address that no other live thread has. Rust's thread-locals would cost a call into the dynamic linker from a
/// plug-in.
#[inline(always)]
pub fn thread_id() -> usize {
    let id;
    // SAFETY: the ABI keeps the address of the thread's control block at fs:0.
    unsafe { asm!("mov {}, fs:0", out(reg) id, options(pure, nomem, nostack, preserves_flags)) };
    id
}

/// Hints that a cache line will be read soon.
#[inline(always)]
pub fn prefetch_for_read<T>(line: *const T) {
    // SAFETY: a prefetch changes nothing and cannot fault.
    unsafe { asm!("prefetcht0 [{}]", in(reg) line.addr(), options(nostack, readonly, preserves_flags)) };
}

/// Hints that a cache line will be written soon.
#[inline(always)]
pub fn prefetch_for_write<T>(line: *const T) {
    // SAFETY: a prefetch changes nothing and cannot fault. Processors that lack this one ignore it.
    unsafe { asm!("prefetchw [{}]", in(reg) line.addr(), options(nostack, readonly, preserves_flags)) };
}

/// Like `copy_from_slice`, for a kilobyte or more that start at a cache line and that another core will read.
///
/// A string move writes whole lines without first fetching them from that core. libc uses one only at some sizes and
/// on some processors. A later store with `Release` publishes the bytes, as it does plain ones.
#[inline(always)]
pub fn copy_to_shared(from: &[u8], into: &mut [u8]) {
    assert_eq!(from.len(), into.len());
    if !is_x86_feature_detected!("ermsb") {
        return into.copy_from_slice(from);
    }
    // SAFETY: both slices have this length and do not overlap, and the ABI keeps the direction flag clear.
    unsafe {
        asm!(
            "rep movsb",
            inout("rsi") from.as_ptr() => _,
            inout("rdi") into.as_mut_ptr() => _,
            inout("rcx") into.len() => _,
            options(nostack, preserves_flags),
        );
    }
}

/// Runs `work`, which must be `#[inline(always)]`. If it `is_long`, it is compiled for the widest vectors that pay here.
#[inline(always)]
pub fn with_wide_vectors(is_long: bool, work: impl FnOnce()) {
    #[target_feature(enable = "avx2")]
    fn with_avx2(work: impl FnOnce()) {
        work();
    }
    #[target_feature(enable = "avx512f,avx512bw,avx512dq")]
    fn with_avx512(work: impl FnOnce()) {
        work();
    }
    // The processors that have AVX-512 without VBMI2 lower their clocks for it.
    let has_avx512 = || is_x86_feature_detected!("avx512vbmi2") && is_x86_feature_detected!("avx512dq");
    if is_long && has_avx512() {
        // SAFETY: the processor has those instructions, since VBMI2 builds on the other two sets.
        unsafe { with_avx512(work) }
    } else if is_long && is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has those instructions.
        unsafe { with_avx2(work) }
    } else {
        work();
    }
}

/// A value exists only if the processor has those instructions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Streaming {
    Avx,
    Sse2,
}

impl Streaming {
    pub fn available() -> impl Iterator<Item = Self> {
        is_x86_feature_detected!("avx").then_some(Self::Avx).into_iter().chain([Self::Sse2])
    }

    /// It ends with the fence that orders streaming stores, which `Release` alone does not.
    ///
    /// # Safety
    /// `into` is whole cache lines, and as long as `from`.
    pub unsafe fn copy_lines(self, from: &[u8], into: &mut [u8]) {
        // SAFETY: `available` has found the instructions, and the caller vouches for the alignment.
        unsafe {
            match self {
                Self::Avx => stream_avx(from, into),
                Self::Sse2 => stream_sse2(from, into),
            }
            _mm_sfence();
        }
    }
}

#[target_feature(enable = "avx")]
unsafe fn stream_avx(from: &[u8], into: &mut [u8]) {
    for (from, into) in from.chunks_exact(32).zip(into.chunks_exact_mut(32)) {
        // SAFETY: both chunks have the size of a vector, and the second has its alignment.
        unsafe { _mm256_stream_si256(into.as_mut_ptr().cast(), _mm256_loadu_si256(from.as_ptr().cast())) };
    }
}

unsafe fn stream_sse2(from: &[u8], into: &mut [u8]) {
    for (from, into) in from.chunks_exact(16).zip(into.chunks_exact_mut(16)) {
        // SAFETY: both chunks have the size of a vector, and the second has its alignment.
        unsafe { _mm_stream_si128(into.as_mut_ptr().cast(), _mm_loadu_si128(from.as_ptr().cast())) };
    }
}
