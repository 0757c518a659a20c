//! Messages and receives that end without a match (MPI 4.1, section 3.8.4).
//!
//! ```text
//!   sender                 receiver
//!     CANCEL        ──►      still unexpected: drop it
//!                   ◄──      CANCELLED
//!
//!     CANCEL        ──►      matched already: the ACK is the answer
//! ```

use estafet_btl::{PeerId, Transport};

use crate::posted::Receive;
use crate::request::Work;
use crate::send::Stage;
use crate::unexpected::{Arrival, Body};
use crate::wire::Header;
use crate::{Completion, Core, Envelope, Outcome, Pml, RequestId};

impl<T: Transport, C: Completion> Pml<T, C> {
    /// Cancels a request unless it has been matched or is gone. Either way it completes, in its own time.
    pub fn cancel(&mut self, id: RequestId) {
        let core = &mut self.core;
        if let Some(slot) = core.slot_of(id) {
            return core.withdraw(slot, Outcome::Cancelled);
        }
        let Some(Work::Sending(sending)) = core.requests.get(id) else { return };
        match (sending.peer, sending.stage) {
            (peer, Stage::Queued) => {
                core.finish_send(peer, id, Outcome::Cancelled);
                self.do_chores();
            }
            (peer, Stage::Offered) => {
                sending.stage = Stage::Cancelling;
                core.defer(peer, Header::Cancel(id));
                self.flush_headers(peer);
            }
            (_, Stage::Cancelling | Stage::Matched) => {}
        }
    }

    /// Cancels up to `most` of the requests whose completions are `doomed`. It looks at every request.
    pub fn cancel_where(&mut self, most: usize, doomed: impl Fn(&C) -> bool) {
        let Core { posted, requests, .. } = &self.core;
        let light = posted.slots().filter_map(|slot| match &posted.get(slot).receive {
            Receive::Light(_, completion) => Some((RequestId::light(slot, posted.serial(slot)?), completion)),
            Receive::Full(_) => None,
        });
        let found = light.chain(requests.with_completions()).filter(|(_, completion)| doomed(completion));
        found.map(|(id, _)| id).take(most).collect::<Vec<_>>().into_iter().for_each(|id| self.cancel(id));
    }

    /// Drops unexpected messages, such as those of a context that has ended, so that its number can be used again.
    pub fn discard_messages(&mut self, doomed: impl Fn(Envelope) -> bool) {
        self.core.discard_unexpected(doomed);
    }
}

impl<C: Completion> Core<C> {
    /// Takes in a `Cancel`.
    pub(crate) fn revoke(&mut self, peer: PeerId, send: RequestId) {
        if let Some(&slot) = self.revocable.get(&(peer, send)) {
            let arrival = self.take_unexpected(slot);
            self.let_go(arrival, Header::Cancelled);
        }
    }

    /// Takes in a `Cancelled` or a `Declined`. `None` if the send cannot end that way.
    pub(crate) fn turned_down(&mut self, peer: PeerId, send: RequestId, outcome: Outcome) -> Option<()> {
        let outcome = match self.requests.sending(peer, send)?.stage {
            Stage::Cancelling => Outcome::Cancelled,
            Stage::Offered if outcome != Outcome::Cancelled => outcome,
            _ => return None,
        };
        self.finish_send(peer, send, outcome);
        Some(())
    }

    pub(crate) fn discard_unexpected(&mut self, doomed: impl Fn(Envelope) -> bool) {
        let slots: Vec<_> = self.unexpected.slots().filter(|&slot| doomed(self.unexpected.get(slot).0)).collect();
        for slot in slots {
            let arrival = self.take_unexpected(slot);
            self.discard(arrival);
        }
    }

    /// Drops a message that will never be received.
    #[cold]
    pub(crate) fn discard(&mut self, arrival: Arrival) {
        self.let_go(arrival, Header::Declined);
    }

    fn let_go(&mut self, arrival: Arrival, reply: fn(RequestId) -> Header) {
        if let Body::Eager(payload, _) = &arrival.body {
            self.release(arrival.peer, payload.len());
        }
        if let Some(send) = arrival.send() {
            self.defer(arrival.peer, reply(send));
        }
    }
}
