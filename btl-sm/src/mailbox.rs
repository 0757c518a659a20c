//! The doorbell: one word that tells an endpoint which of its unpolled rings to look at.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use estafet_btl::PeerId;

use crate::segment::MailboxPage;

/// Peers share the low bits.
pub const GROUPS: usize = 62;
/// The switchboard has events.
pub const SERVICE: u64 = 1 << 62;
const ASLEEP: u64 = 1 << 63;

/// The bit that `peer` is asked to ring.
pub fn bit_of(peer: PeerId) -> u64 {
    1 << (peer.index() % GROUPS)
}

impl MailboxPage {
    /// Sets `bit`. Returns true if the owner sleeps and nobody has rung before: the caller must wake it.
    #[inline]
    pub fn ring(&self, bit: u64) -> bool {
        // Release, with the Acquire in `answer`: what was published before is seen after.
        self.doorbell.fetch_or(bit & !ASLEEP, Release) == ASLEEP
    }

    #[inline(always)]
    pub fn has_rung(&self) -> bool {
        // Relaxed: `answer` follows.
        self.doorbell.load(Relaxed) & !ASLEEP != 0
    }

    /// Takes the bits that have been rung.
    pub fn answer(&self) -> u64 {
        // Acquire, with the Release in `ring`.
        self.doorbell.fetch_and(ASLEEP, Acquire) & !ASLEEP
    }

    /// Asks to be woken by the next ring. Returns false if there has been one already.
    pub fn doze(&self) -> bool {
        // Relaxed: it and `ring` change one word, so one sees the other.
        self.doorbell.fetch_or(ASLEEP, Relaxed) & !ASLEEP == 0
    }

    pub fn rise(&self) {
        // Relaxed: if this is seen late, the cost is one needless wake-up.
        self.doorbell.fetch_and(!ASLEEP, Relaxed);
    }

    #[inline(always)]
    pub fn set_waiting(&self, waiting: bool) {
        // Relaxed: it is a hint.
        self.waiting.0.store(waiting.into(), Relaxed);
    }

    /// Whether the owner is likely to act on a frame at once.
    pub fn is_polling(&self) -> bool {
        // Relaxed: as above.
        self.waiting.0.load(Relaxed) != 0 && self.doorbell.load(Relaxed) & ASLEEP == 0
    }

    pub fn set_cache(&self, cache: Option<usize>) {
        // Relaxed: peers get the mailbox later, through a socket.
        self.cache.store(cache.map_or(0, |cache| cache as u64 + 1), Relaxed);
    }

    /// The name of the cache that the owner's CPUs share, if it knows.
    pub fn cache(&self) -> Option<u64> {
        // Relaxed: as above.
        self.cache.load(Relaxed).checked_sub(1)
    }

    pub fn set_closed(&self) {
        // Release, with the Acquire in `is_closed`.
        self.closed.store(1, Release);
    }

    pub fn is_closed(&self) -> bool {
        // Acquire, with the Release in `set_closed`.
        self.closed.load(Acquire) != 0
    }
}
