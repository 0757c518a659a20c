//! 64-bit Arm, where every processor has NEON.

use std::arch::asm;

use super::CACHE_LINE;

/// An address that no other live thread has. Rust's thread-locals would cost a call into the dynamic linker from a
/// plug-in.
#[inline(always)]
pub fn thread_id() -> usize {
    let id;
    // SAFETY: the ABI keeps the address of the thread's control block in this register.
    unsafe { asm!("mrs {}, tpidr_el0", out(reg) id, options(pure, nomem, nostack, preserves_flags)) };
    id
}

/// Hints that a cache line will be read soon.
#[inline(always)]
pub fn prefetch_for_read<T>(line: *const T) {
    // SAFETY: a prefetch changes nothing and cannot fault.
    unsafe { asm!("prfm pldl1keep, [{}]", in(reg) line.addr(), options(nostack, readonly, preserves_flags)) };
}

/// Hints that a cache line will be written soon.
#[inline(always)]
pub fn prefetch_for_write<T>(line: *const T) {
    // SAFETY: a prefetch changes nothing and cannot fault.
    unsafe { asm!("prfm pstl1keep, [{}]", in(reg) line.addr(), options(nostack, readonly, preserves_flags)) };
}

/// Like `copy_from_slice`. libc's copy already writes whole lines with NEON.
#[inline(always)]
pub fn copy_to_shared(from: &[u8], into: &mut [u8]) {
    into.copy_from_slice(from);
}

/// Runs `work`. The compiler uses this processor's vectors anyway.
#[inline(always)]
pub fn with_wide_vectors(_is_long: bool, work: impl FnOnce()) {
    work();
}

/// Pairs of NEON registers, stored with the non-temporal hint.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Streaming;

impl Streaming {
    pub fn available() -> impl Iterator<Item = Self> {
        [Self].into_iter()
    }

    /// These stores are ordered like any other, so no fence is needed.
    ///
    /// # Safety
    /// `into` is whole cache lines, and as long as `from`.
    pub unsafe fn copy_lines(self, from: &[u8], into: &mut [u8]) {
        for (from, into) in from.chunks_exact(CACHE_LINE).zip(into.chunks_exact_mut(CACHE_LINE)) {
            // SAFETY: both chunks have the 64 bytes that these instructions touch.
            unsafe {
                asm!(
                    "ldp q0, q1, [{from}]",
                    "ldp q2, q3, [{from}, #32]",
                    "stnp q0, q1, [{into}]",
                    "stnp q2, q3, [{into}, #32]",
                    from = in(reg) from.as_ptr(),
                    into = in(reg) into.as_mut_ptr(),
                    out("v0") _,
                    out("v1") _,
                    out("v2") _,
                    out("v3") _,
                    options(nostack, preserves_flags),
                );
            }
        }
    }
}
