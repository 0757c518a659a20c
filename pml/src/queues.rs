//! The two queues of MPI's matching (MPI 4.1, section 3.5). In both, the oldest eligible entry wins.
//!
//! A search looks at the head, walks a short queue, and otherwise goes through hash indexes: one
//! for each mask in use. Entries are indexed only when a search needs it, so traffic that matches
//! in order never hashes. MPI has four masks. With more than eight, deep searches are linear.

mod index;
mod list;
#[cfg(test)]
mod tests;

use list::Queue;
pub use list::Slot;

use crate::envelope::{Envelope, Pattern};

/// Up to this many entries, a walk is quicker than keeping an index.
const SHALLOW: usize = 8;
/// So many receives are tried before any index, since traffic in order may pass a few that stand ready for rare messages.
const TRIED_FIRST: usize = 3;

struct Receive<T> {
    mask: Envelope,
    /// Orders the candidates that different indexes offer.
    serial: u64,
    value: T,
}

/// Receives that wait for a message. Each is in the index of its own mask.
pub struct Posted<T> {
    queue: Queue<Receive<T>>,
    serial: u64,
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self { queue: Queue::default(), serial: 0 }
    }
}

impl<T> Posted<T> {
    /// Whether no receive waits.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.queue.head().is_none()
    }

    /// How many do.
    pub fn len(&self) -> usize {
        self.queue.len()
    }

    /// Where the oldest one is, and its [`serial`](Self::serial).
    #[inline(always)]
    pub fn oldest(&self) -> Option<(Slot, u64)> {
        self.queue.head().map(|slot| (slot, self.queue.get(slot).1.serial))
    }

    /// What the receive at `slot` accepts.
    #[inline(always)]
    pub fn pattern(&self, slot: Slot) -> Pattern {
        let (bits, receive) = self.queue.get(slot);
        Pattern { bits, mask: receive.mask }
    }

    /// Adds the youngest receive.
    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, value: T) -> Slot {
        self.serial += 1;
        self.queue.push(pattern.bits, Receive { mask: pattern.mask, serial: self.serial, value })
    }

    /// Takes out the receive that `push` put at `slot`.
    #[inline(always)]
    pub fn remove(&mut self, slot: Slot) -> T {
        self.queue.remove(slot).value
    }

    /// The receive at `slot`.
    #[inline(always)]
    pub fn get(&self, slot: Slot) -> &T {
        &self.queue.get(slot).1.value
    }

    /// The same, to change.
    pub fn get_mut(&mut self, slot: Slot) -> &mut T {
        &mut self.queue.get_mut(slot).value
    }

    /// The number of the receive at `slot`, if there is one. No two receives get the same.
    pub fn serial(&self, slot: Slot) -> Option<u64> {
        self.queue.contains(slot).then(|| self.queue.get(slot).1.serial)
    }

    /// The number of the last receive to be added.
    #[inline(always)]
    pub fn newest_serial(&self) -> u64 {
        self.serial
    }

    /// Where the receives are, oldest first.
    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        self.queue.slots()
    }

    /// A fast path: may take out the very first receive, if that accepts `envelope` and is `wanted`.
    #[inline(always)]
    pub fn take_first_if(&mut self, envelope: Envelope, wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        let first = self.queue.pop_if(|bits, receive| envelope.masked(receive.mask) == bits && wanted(&receive.value));
        first.map(|receive| receive.value)
    }

    /// Where the oldest receive is that accepts `envelope`.
    #[inline(always)]
    pub fn find(&mut self, envelope: Envelope) -> Option<Slot> {
        let head = self.queue.head()?;
        if self.accepts(head, envelope) { Some(head) } else { (self.queue.len() > 1).then(|| self.search(envelope))? }
    }

    #[inline(always)]
    fn accepts(&self, slot: Slot, envelope: Envelope) -> bool {
        let (bits, receive) = self.queue.get(slot);
        envelope.masked(receive.mask) == bits
    }

    #[inline(never)]
    fn search(&mut self, envelope: Envelope) -> Option<Slot> {
        if let Some(slot) = self.queue.slots().take(TRIED_FIRST).skip(1).find(|&slot| self.accepts(slot, envelope)) {
            Some(slot)
        } else if self.queue.len() > SHALLOW && self.queue.index_each_under(|receive| receive.mask) {
            let serial = |slot| self.queue.get(slot).1.serial;
            self.queue.first_in_every_index(envelope).reduce(|a, b| if serial(a) < serial(b) { a } else { b })
        } else {
            self.queue.slots().find(|&slot| self.accepts(slot, envelope))
        }
    }
}

/// Messages that wait for a receive. Each is in the index of every mask that has been searched by.
pub struct Unexpected<T> {
    queue: Queue<T>,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self { queue: Queue::default() }
    }
}

impl<T> Unexpected<T> {
    /// Whether no message waits.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.queue.head().is_none()
    }

    /// How many do.
    pub fn len(&self) -> usize {
        self.queue.len()
    }

    /// Adds the youngest message.
    #[inline(always)]
    pub fn push(&mut self, envelope: Envelope, value: T) -> Slot {
        self.queue.push(envelope, value)
    }

    /// The message at `slot`.
    #[inline(always)]
    pub fn get(&self, slot: Slot) -> (Envelope, &T) {
        self.queue.get(slot)
    }

    /// Takes out the message at `slot`.
    #[inline(always)]
    pub fn remove(&mut self, slot: Slot) -> T {
        self.queue.remove(slot)
    }

    /// Drops the message at `slot` where it lies.
    #[inline(always)]
    pub fn discard(&mut self, slot: Slot) {
        *self.queue.unlink(slot) = None;
    }

    /// Where the messages are, oldest first.
    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        self.queue.slots()
    }

    /// Where the oldest message is that `pattern` accepts.
    #[inline(always)]
    pub fn find(&mut self, pattern: &Pattern) -> Option<Slot> {
        let head = self.queue.head()?;
        if pattern.matches(self.queue.get(head).0) { Some(head) } else { self.search(pattern.bits, pattern.mask) }
    }

    #[inline(never)]
    fn search(&mut self, bits: Envelope, mask: Envelope) -> Option<Slot> {
        let pattern = Pattern { bits, mask };
        if self.queue.len() > SHALLOW
            && let Some(index) = self.queue.index_all_under(pattern.mask)
        {
            self.queue.first_in(index, pattern.bits)
        } else {
            self.queue.slots().find(|&slot| pattern.matches(self.queue.get(slot).0))
        }
    }
}
