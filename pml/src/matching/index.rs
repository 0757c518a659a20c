//! A hash index over a queue's entries, under one mask.

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use crate::Envelope;

pub const NIL: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub struct Links {
    pub prev: u32,
    pub next: u32,
}

/// Entries with equal keys form a ring, oldest first. The table holds only each ring's oldest
/// slot, four bytes, so it stays in cache, and many equal keys cost a search nothing.
pub struct Index {
    pub mask: Envelope,
    oldest: HashTable<u32>,
    /// By slot.
    rings: Vec<Links>,
}

/// A folded multiplication by odd constants: every input bit reaches both ends of the result.
#[inline(always)]
fn hash(key: Envelope) -> u64 {
    let product = u128::from(key.origin ^ 0x9e37_79b9_7f4a_7c15) * u128::from(key.tag ^ 0xc2b2_ae3d_27d4_eb4f);
    product as u64 ^ (product >> 64) as u64
}

impl Index {
    pub fn new(mask: Envelope) -> Self {
        Self { mask, oldest: HashTable::new(), rings: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.oldest.is_empty()
    }

    #[inline]
    pub fn first(&self, key: Envelope, key_of: impl Fn(u32) -> Envelope) -> Option<u32> {
        let key = key.masked(self.mask);
        self.oldest.find(hash(key), |&slot| key_of(slot).masked(self.mask) == key).copied()
    }

    /// Adds `slot`, which is younger than every entry here.
    #[inline]
    pub fn insert(&mut self, slot: u32, key_of: impl Fn(u32) -> Envelope) {
        if self.rings.len() <= slot as usize {
            self.rings.resize((slot as usize + 1).next_power_of_two(), Links { prev: NIL, next: NIL });
        }
        let masked = |slot| key_of(slot).masked(self.mask);
        let key = masked(slot);
        self.rings[slot as usize] =
            match self.oldest.entry(hash(key), |&other| masked(other) == key, |&other| hash(masked(other))) {
                Entry::Vacant(vacant) => {
                    vacant.insert(slot);
                    Links { prev: slot, next: slot }
                }
                Entry::Occupied(oldest) => {
                    let next = *oldest.get();
                    let prev = std::mem::replace(&mut self.rings[next as usize].prev, slot);
                    self.rings[prev as usize].next = slot;
                    Links { prev, next }
                }
            };
    }

    #[inline]
    pub fn remove(&mut self, slot: u32, key: Envelope) {
        let Links { prev, next } = self.rings[slot as usize];
        self.rings[prev as usize].next = next;
        self.rings[next as usize].prev = prev;
        if let Ok(mut oldest) = self.oldest.find_entry(hash(key.masked(self.mask)), |&other| other == slot) {
            if next == slot {
                oldest.remove();
            } else {
                *oldest.get_mut() = next;
            }
        }
    }
}
