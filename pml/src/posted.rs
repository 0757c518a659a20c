//! Receives that wait for their message.

use estafet_btl::{PeerId, RegionMut};

use crate::matching::Slot;
use crate::request::Work;
use crate::{Completion, Core, Outcome, Pattern, ReceiveBuffer, RequestId, Status};

/// An entry of the posted queue.
pub struct Waiting<C> {
    /// The peer behind its source, if it names one.
    pub from: Option<PeerId>,
    pub receive: Receive<C>,
}

impl<C> Waiting<C> {
    /// Whether it is light, and has room for `len` bytes.
    #[inline(always)]
    pub fn is_light_for(&self, len: usize) -> bool {
        matches!(self.receive, Receive::Light(into, _) if len <= into.capacity())
    }
}

pub enum Receive<C> {
    /// A contiguous buffer with a completion. Until it meets a message that is not short, this is
    /// all there is of it: it has no entry among the requests.
    Light(RegionMut, C),
    Full(RequestId),
}

impl<C: Completion> Core<C> {
    #[inline(always)]
    pub(crate) fn post_light(
        &mut self,
        from: Option<PeerId>,
        pattern: Pattern,
        into: RegionMut,
        completion: C,
    ) -> RequestId {
        let slot = self.posted.push(pattern, Waiting { from, receive: Receive::Light(into, completion) });
        RequestId::light(slot, self.posted.newest_serial())
    }

    #[inline]
    pub(crate) fn post_full(
        &mut self,
        from: Option<PeerId>,
        pattern: Pattern,
        buffer: ReceiveBuffer,
        completion: Option<C>,
    ) -> RequestId {
        let mut post = |id| self.posted.push(pattern, Waiting { from, receive: Receive::Full(id) });
        self.requests.insert(completion, |id| Work::Posted { slot: post(id), buffer })
    }

    /// Where the receive `id` is, if it is still posted.
    pub(crate) fn slot_of(&mut self, id: RequestId) -> Option<Slot> {
        match self.requests.get(id) {
            Some(Work::Posted { slot, .. }) => Some(*slot),
            _ => Some(id.slot())
                .filter(|&slot| self.posted.serial(slot).is_some_and(|n| RequestId::light(slot, n) == id)),
        }
    }

    /// Takes a receive out of the queue, as a request that is still [`Work::Posted`].
    #[inline]
    pub(crate) fn unpost(&mut self, slot: Slot) -> RequestId {
        match self.posted.remove(slot).receive {
            Receive::Full(id) => id,
            Receive::Light(into, completion) => self
                .requests
                .insert(Some(completion), |_| Work::Posted { slot, buffer: ReceiveBuffer::Contiguous(into) }),
        }
    }

    /// Ends a receive without a message.
    pub(crate) fn withdraw(&mut self, slot: Slot, outcome: Outcome) {
        let id = self.unpost(slot);
        self.requests.complete(id, Status::empty(outcome));
    }

    /// Ends the receives whose peer `doomed` accepts, and says whether there were any.
    pub(crate) fn withdraw_all(&mut self, outcome: Outcome, doomed: impl Fn(Option<PeerId>) -> bool) -> bool {
        let slots: Vec<_> = self.posted.slots().filter(|&slot| doomed(self.posted.get(slot).from)).collect();
        slots.iter().for_each(|&slot| self.withdraw(slot, outcome));
        !slots.is_empty()
    }
}
