//! Whoever embeds the engine.

/// The runtime that embeds the engine, and has work of its own to drive during our waits.
pub trait Host {
    /// Whether there is such a runtime.
    fn is_present(&self) -> bool;
    /// Whether this wait is for the runtime's own work, so that it is driven after every poll.
    fn is_awaited(&self) -> bool {
        false
    }
    /// Whether this wait ends when a signal interrupts its sleep.
    fn is_interruptible(&self) -> bool {
        false
    }
    /// Drives it once. Returns true while it has work that cannot wake us.
    fn progress(&self) -> bool;
}

/// The engine stands alone.
pub struct NoHost;

impl Host for NoHost {
    fn is_present(&self) -> bool {
        false
    }

    fn progress(&self) -> bool {
        false
    }
}
