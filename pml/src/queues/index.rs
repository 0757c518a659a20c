//! A hash index over a queue's entries, under one mask.
//!
//! Entries with equal keys form a ring, oldest first, so any number of them costs a search nothing.
//! Only the oldest of each ring is in a bucket's chain.

use crate::envelope::Envelope;

pub const NIL: u32 = u32::MAX;
const FIRST_BUCKETS: usize = 64;
/// The buckets in a cache line.
const PER_LINE: u32 = 16;

#[derive(Clone, Copy)]
pub struct Links {
    pub prev: u32,
    pub next: u32,
}

#[derive(Clone, Copy)]
struct Member {
    ring: Links,
    /// The next ring in the same bucket. It counts only in a ring's oldest.
    chain: u32,
    /// Enough to find the bucket, and to pass over most other keys, without a look at the queue.
    hash: u32,
}

pub struct Index {
    pub mask: Envelope,
    /// A power of two, and at least twice `rings`.
    buckets: Vec<u32>,
    rings: usize,
    /// By slot.
    members: Vec<Member>,
}

/// Fibonacci hashing: tags and ranks mostly come in even steps, which it spreads with hardly a
/// collision. The tag's lowest bits are kept as they are, so that neighbours share a line of buckets.
#[inline(always)]
fn hash(key: Envelope) -> u32 {
    let origin = key.origin.rotate_left(32).wrapping_mul(0xc2b2_ae3d_27d4_eb4f);
    let line = (key.tag / u64::from(PER_LINE)).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(origin) >> 32;
    line as u32 / PER_LINE * PER_LINE + key.tag as u32 % PER_LINE
}

impl Index {
    pub fn new(mask: Envelope) -> Self {
        Self { mask, buckets: vec![NIL; FIRST_BUCKETS], rings: 0, members: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.rings == 0
    }

    /// By the top bits, which are the well-mixed ones, and within that line by the tag.
    #[inline(always)]
    fn bucket(&self, hash: u32) -> usize {
        ((u64::from(hash) * self.buckets.len() as u64) >> 32) as usize ^ (hash % PER_LINE) as usize
    }

    /// The oldest entry whose key equals `key` under the mask.
    #[inline(always)]
    pub fn first(&self, key: Envelope, key_of: impl Fn(u32) -> Envelope) -> Option<u32> {
        let key = key.masked(self.mask);
        let mut slot = self.buckets[self.bucket(hash(key))];
        loop {
            // NIL is beyond any slot.
            let member = self.members.get(slot as usize)?;
            if member.hash == hash(key) && key_of(slot).masked(self.mask) == key {
                return Some(slot);
            }
            slot = member.chain;
        }
    }

    /// Adds `slot`, which is younger than every entry here.
    #[inline(always)]
    pub fn insert(&mut self, slot: u32, key: Envelope, key_of: impl Fn(u32) -> Envelope) {
        if self.members.len() <= slot as usize || self.rings * 2 >= self.buckets.len() {
            self.grow(slot);
        }
        let hash = hash(key.masked(self.mask));
        self.members[slot as usize] = if let Some(next) = self.first(key, key_of) {
            let prev = std::mem::replace(&mut self.members[next as usize].ring.prev, slot);
            self.members[prev as usize].ring.next = slot;
            Member { ring: Links { prev, next }, chain: NIL, hash }
        } else {
            let bucket = self.bucket(hash);
            self.rings += 1;
            Member {
                ring: Links { prev: slot, next: slot },
                chain: std::mem::replace(&mut self.buckets[bucket], slot),
                hash,
            }
        };
    }

    #[inline(always)]
    pub fn remove(&mut self, slot: u32) {
        let Member { ring: Links { prev, next }, chain, hash } = self.members[slot as usize];
        let bucket = self.bucket(hash);
        let successor = if next == slot {
            self.rings -= 1;
            chain
        } else {
            self.members[prev as usize].ring.next = next;
            self.members[next as usize].ring.prev = prev;
            next
        };
        let mut before = NIL;
        let mut at = self.buckets[bucket];
        while at != slot {
            // If it is not in the chain, it was not its ring's oldest.
            let Some(member) = self.members.get(at as usize) else { return };
            before = at;
            at = member.chain;
        }
        if next != slot {
            self.members[next as usize].chain = chain;
        }
        *self.members.get_mut(before as usize).map_or(&mut self.buckets[bucket], |member| &mut member.chain) =
            successor;
    }

    /// Makes room for `slot` and for one more ring.
    #[cold]
    fn grow(&mut self, slot: u32) {
        let unused = Member { ring: Links { prev: NIL, next: NIL }, chain: NIL, hash: 0 };
        self.members.resize(self.members.len().max((slot as usize + 1).next_power_of_two()), unused);
        if self.rings * 2 < self.buckets.len() {
            return;
        }
        let doubled = vec![NIL; self.buckets.len() * 2];
        for mut slot in std::mem::replace(&mut self.buckets, doubled) {
            while slot != NIL {
                let bucket = self.bucket(self.members[slot as usize].hash);
                let head = std::mem::replace(&mut self.buckets[bucket], slot);
                slot = std::mem::replace(&mut self.members[slot as usize].chain, head);
            }
        }
    }
}
