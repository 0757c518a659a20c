//! A list of keyed entries in order of arrival, with indexes that catch up on demand.

use std::iter::successors;

use slab::Slab;

use super::index::{Index, Links, NIL};
use crate::Envelope;

/// One bit each in [`Node::indexes`].
const MOST_INDEXES: usize = u8::BITS as usize;

/// Where an entry is, until it is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(u32);

struct Node<T> {
    key: Envelope,
    links: Links,
    /// The indexes that hold it. Those not yet in an index that they belong in come last in the list.
    indexes: u8,
    value: T,
}

pub struct Queue<T> {
    nodes: Slab<Node<T>>,
    head: u32,
    tail: u32,
    indexes: Vec<Index>,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { nodes: Slab::new(), head: NIL, tail: NIL, indexes: Vec::new() }
    }
}

#[inline(always)]
fn some(slot: u32) -> Option<Slot> {
    (slot != NIL).then_some(Slot(slot))
}

impl<T> Queue<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    #[inline(always)]
    pub fn head(&self) -> Option<Slot> {
        some(self.head)
    }

    #[inline(always)]
    pub fn get(&self, slot: Slot) -> (Envelope, &T) {
        let node = self.node(slot);
        #[cfg(test)]
        super::tests::count_a_look();
        (node.key, &node.value)
    }

    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        successors(self.head(), |&slot| some(self.node(slot).links.next))
    }

    #[inline(always)]
    pub fn push(&mut self, key: Envelope, value: T) -> Slot {
        let links = Links { prev: self.tail, next: NIL };
        let slot = self.nodes.insert(Node { key, links, indexes: 0, value }) as u32;
        match std::mem::replace(&mut self.tail, slot) {
            NIL => self.head = slot,
            prev => self.nodes[prev as usize].links.next = slot,
        }
        Slot(slot)
    }

    #[inline(always)]
    pub fn remove(&mut self, slot: Slot) -> T {
        if self.node(slot).indexes != 0 {
            self.unindex(slot);
        }
        let Node { links: Links { prev, next }, value, .. } = self.nodes.remove(slot.0 as usize);
        match prev {
            NIL => self.head = next,
            _ => self.nodes[prev as usize].links.next = next,
        }
        match next {
            NIL => self.tail = prev,
            _ => self.nodes[next as usize].links.prev = prev,
        }
        value
    }

    /// Brings every entry into the index of `mask`, and returns that, unless there is no room for it.
    pub fn index_all_under(&mut self, mask: Envelope) -> Option<usize> {
        let index = self.index_for(mask)?;
        let mut next = self.first_outside(1 << index);
        while let Some(slot) = next {
            next = self.enter(index, slot);
        }
        Some(index)
    }

    /// Brings every entry into the index of its own mask. Says whether there was room for them all.
    pub fn index_each_under(&mut self, mask_of: impl Fn(&T) -> Envelope) -> bool {
        let mut next = self.first_outside(u8::MAX);
        while let Some(slot) = next {
            let Some(index) = self.index_for(mask_of(&self.node(slot).value)) else { return false };
            next = self.enter(index, slot);
        }
        true
    }

    /// The oldest entry in `index` whose key equals `key` under that index's mask.
    #[inline]
    pub fn first_in(&self, index: usize, key: Envelope) -> Option<Slot> {
        self.indexes[index].first(key, |slot| self.get(Slot(slot)).0).map(Slot)
    }

    pub fn first_in_every_index(&self, key: Envelope) -> impl Iterator<Item = Slot> {
        (0..self.indexes.len()).filter_map(move |index| self.first_in(index, key))
    }

    #[inline(always)]
    fn node(&self, slot: Slot) -> &Node<T> {
        &self.nodes[slot.0 as usize]
    }

    /// The oldest entry that is in none of `indexes`.
    #[inline]
    fn first_outside(&self, indexes: u8) -> Option<Slot> {
        let backwards = successors(some(self.tail), |&slot| some(self.node(slot).links.prev));
        backwards.take_while(|&slot| self.node(slot).indexes & indexes == 0).last()
    }

    #[inline]
    fn index_for(&mut self, mask: Envelope) -> Option<usize> {
        if let Some(index) = self.indexes.iter().position(|index| index.mask == mask) {
            return Some(index);
        }
        if self.indexes.len() < MOST_INDEXES {
            self.indexes.push(Index::new(mask));
            return Some(self.indexes.len() - 1);
        }
        let index = self.indexes.iter().position(Index::is_empty)?;
        self.indexes[index].mask = mask;
        Some(index)
    }

    /// Puts `slot` into `index`, and returns the entry after it.
    #[inline]
    fn enter(&mut self, index: usize, slot: Slot) -> Option<Slot> {
        self.indexes[index].insert(slot.0, |slot| self.nodes[slot as usize].key);
        let node = &mut self.nodes[slot.0 as usize];
        node.indexes |= 1 << index;
        some(node.links.next)
    }

    #[inline(never)]
    fn unindex(&mut self, slot: Slot) {
        let Node { key, indexes, .. } = *self.node(slot);
        for (_, index) in self.indexes.iter_mut().enumerate().filter(|(bit, _)| indexes & (1 << bit) != 0) {
            index.remove(slot.0, key);
        }
    }
}
