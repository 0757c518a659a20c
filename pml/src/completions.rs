//! How requests tell of their end.

use estafet_btl::RegionMut;

use crate::status::Status;

/// What a request hands back when it ends, such as a callback. A poll queues it for its caller to run.
pub trait Completion: Sized {
    /// A fast path past that queue, for a completion that has only to record `status`. It runs in the middle of a
    /// poll, though never on the service thread, and must not call anything. `Err` declines.
    #[inline(always)]
    fn record(self, status: Status) -> Result<(), Self> {
        let _ = status;
        Err(self)
    }

    /// For the completion of a [multi-receive](crate::Pml::receive_many): that of the message which goes to `part`.
    fn for_part(&self, part: RegionMut) -> Self {
        unreachable!("no multi-receive has been posted with it, so none has {part:?}")
    }
}

/// Completions that have not been run, oldest first. Unlike a `VecDeque`, it inlines to a few
/// stores, and starts afresh whenever it runs empty, so the same few cache lines serve.
pub struct Completions<C> {
    /// Those before `next` have been taken.
    entries: Vec<(Option<C>, Status)>,
    next: usize,
}

impl<C> Completions<C> {
    pub fn new() -> Self {
        Self { entries: Vec::new(), next: 0 }
    }

    pub fn len(&self) -> usize {
        self.entries.len() - self.next
    }

    #[inline(always)]
    pub fn push(&mut self, completion: C, status: Status) {
        if self.entries.len() == self.entries.capacity() {
            self.make_room();
        }
        self.entries.push((Some(completion), status));
    }

    /// Callbacks that start requests may keep it from ever running empty.
    #[cold]
    fn make_room(&mut self) {
        self.entries.drain(..std::mem::take(&mut self.next));
        self.entries.reserve(self.entries.len() + 1);
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<(C, Status)> {
        let (completion, status) = self.entries.get_mut(self.next)?;
        let oldest = (completion.take()?, *status);
        self.next += 1;
        if self.next == self.entries.len() {
            self.entries.clear();
            self.next = 0;
        }
        Some(oldest)
    }
}
