//! A list of keyed entries in order of arrival, with indexes that catch up on demand.

use std::iter::successors;

use super::index::{Index, Links, NIL};
use crate::envelope::Envelope;

/// One bit each in [`Node::indexes`].
const MOST_INDEXES: usize = u8::BITS as usize;

const OCCUPIED: &str = "a slot is not used after its entry is removed";

/// Where an entry is, until it is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub(crate) u32);

struct Node<T> {
    key: Envelope,
    links: Links,
    /// The indexes that hold it. Those not yet in an index that they belong in come last in the list.
    indexes: u8,
    /// `None` in a free node, whose `next` leads to the other free ones.
    value: Option<T>,
}

pub struct Queue<T> {
    /// `NIL` is beyond them all, so one check serves for the bounds and for the end of a list.
    nodes: Vec<Node<T>>,
    len: usize,
    free: u32,
    head: u32,
    tail: u32,
    indexes: Vec<Index>,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { nodes: Vec::new(), len: 0, free: NIL, head: NIL, tail: NIL, indexes: Vec::new() }
    }
}

#[inline(always)]
fn some(slot: u32) -> Option<Slot> {
    (slot != NIL).then_some(Slot(slot))
}

impl<T> Queue<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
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
        (node.key, node.value.as_ref().expect(OCCUPIED))
    }

    pub fn get_mut(&mut self, slot: Slot) -> &mut T {
        self.nodes[slot.0 as usize].value.as_mut().expect(OCCUPIED)
    }

    pub fn contains(&self, slot: Slot) -> bool {
        self.nodes.get(slot.0 as usize).is_some_and(|node| node.value.is_some())
    }

    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        successors(self.head(), |&slot| some(self.node(slot).links.next))
    }

    #[inline(always)]
    pub fn push(&mut self, key: Envelope, value: T) -> Slot {
        if self.free as usize >= self.nodes.len() {
            self.grow(key);
        }
        let slot = self.free;
        let prev = self.tail;
        let node = &mut self.nodes[self.free as usize];
        self.free = node.links.next;
        self.len += 1;
        node.key = key;
        node.links = Links { prev, next: NIL };
        // A free node holds nothing, and saying so spares us a call to its destructor.
        std::mem::forget(node.value.replace(value));
        self.tail = slot;
        match self.nodes.get_mut(prev as usize) {
            Some(prev) => prev.links.next = slot,
            None => self.head = slot,
        }
        Slot(slot)
    }

    #[cold]
    fn grow(&mut self, key: Envelope) {
        self.free = u32::try_from(self.nodes.len()).expect("fewer than 2^32 entries");
        self.nodes.push(Node { key, links: Links { prev: NIL, next: NIL }, indexes: 0, value: None });
    }

    #[inline(always)]
    pub fn remove(&mut self, slot: Slot) -> T {
        self.unlink(slot).take().expect(OCCUPIED)
    }

    /// Frees a node, and returns its value, which the caller must take or drop.
    #[inline(always)]
    pub fn unlink(&mut self, slot: Slot) -> &mut Option<T> {
        let Node { links: Links { prev, next }, indexes, .. } = *self.node(slot);
        if indexes != 0 {
            self.unindex(slot);
        }
        *self.nodes.get_mut(prev as usize).map_or(&mut self.head, |prev| &mut prev.links.next) = next;
        *self.nodes.get_mut(next as usize).map_or(&mut self.tail, |next| &mut next.links.prev) = prev;
        let node = &mut self.nodes[slot.0 as usize];
        node.links.next = self.free;
        self.free = slot.0;
        self.len -= 1;
        &mut node.value
    }

    /// Takes out the head if it is `wanted`, unless an index holds it.
    #[inline(always)]
    pub fn pop_if(&mut self, wanted: impl FnOnce(Envelope, &T) -> bool) -> Option<T> {
        let slot = self.head;
        let node = self.nodes.get_mut(self.head as usize)?;
        let value = node.value.take_if(|value| node.indexes == 0 && wanted(node.key, value))?;
        self.head = std::mem::replace(&mut node.links.next, self.free);
        self.free = slot;
        self.len -= 1;
        match self.nodes.get_mut(self.head as usize) {
            Some(next) => next.links.prev = NIL,
            None => self.tail = NIL,
        }
        Some(value)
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
            let Some(index) = self.index_for(mask_of(self.node(slot).value.as_ref().expect(OCCUPIED))) else {
                return false;
            };
            next = self.enter(index, slot);
        }
        true
    }

    /// The oldest entry in `index` whose key equals `key` under that index's mask.
    #[inline(always)]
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
    #[inline(always)]
    fn first_outside(&self, indexes: u8) -> Option<Slot> {
        if self.head().is_some_and(|head| self.node(head).indexes & indexes == 0) {
            return self.head();
        }
        let backwards = successors(some(self.tail), |&slot| some(self.node(slot).links.prev));
        backwards.take_while(|&slot| self.node(slot).indexes & indexes == 0).last()
    }

    #[inline(always)]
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
    #[inline(always)]
    fn enter(&mut self, index: usize, slot: Slot) -> Option<Slot> {
        let key = self.node(slot).key;
        self.indexes[index].insert(slot.0, key, |slot| self.nodes[slot as usize].key);
        let node = &mut self.nodes[slot.0 as usize];
        node.indexes |= 1 << index;
        some(node.links.next)
    }

    #[cold]
    fn unindex(&mut self, slot: Slot) {
        let mut indexes = std::mem::take(&mut self.nodes[slot.0 as usize].indexes);
        while indexes != 0 {
            self.indexes[indexes.trailing_zeros() as usize].remove(slot.0);
            indexes &= indexes - 1;
        }
    }
}
