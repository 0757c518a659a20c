//! Leaving in good order. Every peer that has ever had a link is told, or it would take us for dead when it next
//! connects. So links come and go as usual until then, and only the endpoint hears no more of it.

use estafet_btl::{Failure, Flow, Frame, Identity, Limits, Payload, PeerId, RegionMut, Sink};

use crate::link::Phase;
use crate::posting::Posting;
use crate::state::{NO_LINK, VerbsBtl};
use crate::wire::{GOODBYE, Head};

/// Takes the place of the endpoint.
struct Discard;

impl Sink for Discard {
    fn connected(&mut self, _: Identity, _: &str, _: Limits) -> Option<PeerId> {
        None
    }

    fn frame(&mut self, _: PeerId, _: Frame<'_>) -> Flow {
        Flow::Continue
    }

    fn more(&mut self, _: PeerId, _: &[u8]) -> Flow {
        Flow::Continue
    }

    fn landing(&mut self, _: PeerId) -> Option<RegionMut> {
        None
    }

    fn landed(&mut self, _: PeerId, _: usize) {}

    fn rdma_done(&mut self, _: usize, _: bool) {}

    fn lost(&mut self, _: PeerId, _: Failure) {}
}

impl VerbsBtl {
    /// Polls, and says goodbye to the peers that are left. Says whether anything has happened.
    #[cold]
    pub(crate) fn advance_closing(&mut self) -> bool {
        let is_active = self.poll_links(&mut Discard);
        let peers = Vec::from_iter(self.remotes.keys().copied());
        peers.into_iter().fold(is_active, |is_active, peer| self.say_goodbye(peer) | is_active)
    }

    /// Returns true when the peer's adapter has acknowledged it.
    fn say_goodbye(&mut self, peer: PeerId) -> bool {
        let Ok(index) = self.sending_link(peer) else { return false };
        if !self.links[index].sent_goodbye {
            let sent = self.post_frame(index, &Head::new(GOODBYE, &[]), Payload::NONE, Posting::Signalled);
            self.links[index].sent_goodbye = sent.is_ok();
            return false;
        }
        if !self.links[index].is_idle() {
            return false;
        }
        // The queue pair stays for a while, to acknowledge the peer's own goodbye.
        self.links[index].enter(Phase::Gone);
        self.main_links[peer.index()] = NO_LINK;
        self.needs_upkeep |= self.evictions > 0;
        self.forget(peer, &Failure::closed_here())
    }
}
