//! Code that must not unwind.

/// Aborts if a panic unwinds past it: for frames that others hold pointers into.
#[must_use]
pub struct AbortOnUnwind(());

impl AbortOnUnwind {
    /// Starts the section that must not unwind.
    #[inline(always)]
    #[expect(clippy::new_without_default, reason = "a default that aborts would be a trap")]
    pub fn new() -> Self {
        Self(())
    }

    /// Ends it.
    #[inline(always)]
    pub fn dismiss(self) {
        std::mem::forget(self);
    }
}

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}
