//! The mailbox: the start of an endpoint's segment, which all its local peers map.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use estafet_btl::{Identity, PeerId};

use crate::ring::Padded;

/// The low bits of the doorbell tell the owner which of its unpolled rings to look at. Peers share them.
pub const GROUPS: usize = 61;
/// There is a new ring, or a connection has changed state.
pub const CONNECT: u64 = 1 << 61;
/// A link may have ended.
pub const DISCONNECT: u64 = 1 << 62;
const ASLEEP: u64 = 1 << 63;

/// The bit that `peer` is asked to ring.
pub fn bit_of(peer: PeerId) -> u64 {
    1 << (peer.index() % GROUPS)
}

/// All zeros is a valid mailbox, and so are any other bits.
#[repr(C, align(128))]
pub struct Mailbox {
    doorbell: Padded<AtomicU64>,
    /// Non-zero while the owner is in a wait. It changes often, so it keeps away from the doorbell.
    waiting: Padded<AtomicU64>,
    /// Non-zero once the owner has closed in good order.
    closed: AtomicU64,
    /// The bytes of the segment that writers have taken for their rings.
    allocated: AtomicU64,
    /// The newest ring that the owner has not seen, or zero. Each leads to the one before.
    new_rings: AtomicU64,
    /// The fields of [`Owner`], which are set before the address is published and then only read.
    owner: [AtomicU64; 4],
}

/// What peers need to know of a mailbox's owner.
#[derive(Clone, Copy, Default)]
pub struct Owner {
    /// Where it keeps a random word in private memory, and that word.
    pub probe: [u64; 2],
    /// The NUMA node that all its CPUs share, if there is one.
    pub node: Option<u64>,
}

impl Mailbox {
    /// Sets `bit`. Returns true if the owner sleeps and nobody has rung before: the caller must wake it.
    #[inline]
    pub fn ring(&self, bit: u64) -> bool {
        // Release, with the Acquire in `answer`: what was published before is seen after.
        self.doorbell.0.fetch_or(bit & !ASLEEP, Release) == ASLEEP
    }

    #[inline(always)]
    pub fn has_rung(&self) -> bool {
        // Relaxed: `answer` follows.
        self.doorbell.0.load(Relaxed) & !ASLEEP != 0
    }

    /// Takes the bits that have been rung.
    pub fn answer(&self) -> u64 {
        // Acquire, with the Release in `ring`.
        self.doorbell.0.fetch_and(ASLEEP, Acquire) & !ASLEEP
    }

    /// Asks to be woken by the next ring. Returns false if there has been one already.
    pub fn arm(&self) -> bool {
        // Relaxed: it and `ring` change one word, so one sees the other.
        self.doorbell.0.fetch_or(ASLEEP, Relaxed) & !ASLEEP == 0
    }

    pub fn disarm(&self) {
        // Relaxed: if this is seen late, the cost is one needless wake-up.
        self.doorbell.0.fetch_and(!ASLEEP, Relaxed);
    }

    #[inline(always)]
    pub fn set_waiting(&self, waiting: bool) {
        // Relaxed: a stale value costs only time.
        self.waiting.0.store(waiting.into(), Relaxed);
    }

    pub fn is_waiting(&self) -> bool {
        // Relaxed: a stale value costs only time.
        self.waiting.0.load(Relaxed) != 0
    }

    /// Whether the owner is likely to act on a frame at once.
    pub fn is_polling(&self) -> bool {
        // Relaxed: a stale value costs only time.
        self.is_waiting() && self.doorbell.0.load(Relaxed) & ASLEEP == 0
    }

    pub fn set_closed(&self) {
        // Release, with the Acquire in `is_closed`: the owner's last frames are seen before it.
        self.closed.store(1, Release);
    }

    pub fn is_closed(&self) -> bool {
        // Acquire, with the Release in `set_closed`.
        self.closed.load(Acquire) != 0
    }

    /// Takes `len` bytes of the space for rings, and returns their offset in it.
    pub fn allocate(&self, len: u64) -> u64 {
        // Relaxed: no other memory depends on it, since no space is given out twice.
        self.allocated.fetch_add(len, Relaxed)
    }

    /// Adds `ring` to the list of new rings. `set_next` links it to the list so far, and may be called several times.
    pub fn announce(&self, ring: u64, set_next: impl Fn(u64)) {
        let push = |next| {
            set_next(next);
            Some(ring)
        };
        // Release, with the Acquire in `take_new_rings`.
        let _ = self.new_rings.fetch_update(Release, Relaxed, push);
    }

    /// Empties that list, and returns its head.
    pub fn take_new_rings(&self) -> u64 {
        // Acquire, with the Release in `announce`: it covers every ring on the list.
        self.new_rings.swap(0, Acquire)
    }

    pub fn set_owner(&self, identity: Identity, Owner { probe, node }: Owner) {
        let words = [identity.word(), probe[0], probe[1], node.unwrap_or(u64::MAX)];
        for (place, word) in self.owner.iter().zip(words) {
            // Relaxed: peers learn of the segment later, through system calls.
            place.store(word, Relaxed);
        }
    }

    /// `None` if the mailbox is not that of `identity`.
    pub fn owner(&self, identity: Identity) -> Option<Owner> {
        // Relaxed: see `set_owner`.
        let [name, address, word, node] = self.owner.each_ref().map(|word| word.load(Relaxed));
        (name == identity.word()).then(|| Owner { probe: [address, word], node: (node != u64::MAX).then_some(node) })
    }
}
