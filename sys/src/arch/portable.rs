//! Processors for which there is no code of their own.

/// An address that no other live thread has.
#[inline(always)]
pub fn thread_id() -> usize {
    // SAFETY: `pthread_self` has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// Does nothing here.
#[inline(always)]
pub fn prefetch_for_read<T>(_line: *const T) {}

/// Does nothing here.
#[inline(always)]
pub fn prefetch_for_write<T>(_line: *const T) {}

/// Like `copy_from_slice`.
#[inline(always)]
pub fn copy_to_shared(from: &[u8], into: &mut [u8]) {
    into.copy_from_slice(from);
}

/// Runs `work`. The compiler uses this processor's vectors anyway.
#[inline(always)]
pub fn with_wide_vectors(_is_long: bool, work: impl FnOnce()) {
    work();
}

/// There are no streaming stores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Streaming {}

impl Streaming {
    pub fn available() -> impl Iterator<Item = Self> {
        std::iter::empty()
    }

    pub unsafe fn copy_lines(self, _from: &[u8], _into: &mut [u8]) {
        match self {}
    }
}
