//! Closing idle links to stay under the limit on queue pairs, and connecting again on demand.
//!
//! ```text
//!   the end that needs room             its peer
//!     its last frames, DISCONNECT  ──►
//!                                  ◄──  its last frames, DISCONNECT
//! ```
//!
//! Each end destroys its queue pair when it has received the other's DISCONNECT and its own has completed. Neither
//! brings a new link up before that, so no frame is lost or overtaken. The sink sees only back-pressure.

use estafet_btl::{Payload, PeerId, Sink};

use crate::link::{Link, Phase};
use crate::posting::Posting;
use crate::state::{NO_LINK, Report, VerbsBtl};
use crate::wire::{DISCONNECT, Head};
use crate::wireup::Command;

impl VerbsBtl {
    /// Has the link at `index` looked at in the next poll, and again after each completion until it has settled.
    pub(crate) fn unsettle(&mut self, index: usize) {
        self.unsettled.push(self.links[index].id());
        self.needs_upkeep = true;
    }

    /// Goes on with all that is to be done for links. It comes first in a poll, so that the endpoint has had its turn
    /// on a new link before either end stops sending there.
    #[cold]
    pub(crate) fn upkeep(&mut self, sink: &mut impl Sink) {
        self.needs_upkeep = false;
        for (peer, failure) in std::mem::take(&mut self.severed) {
            self.lose(peer, failure, sink);
        }
        while self.evictions > 0 && self.evict() {
            self.evictions -= 1;
        }
        let mut unsettled = std::mem::take(&mut self.unsettled);
        unsettled.retain(|id| self.by_qp.get(id).copied().is_some_and(|index| !self.settle(index, sink)));
        self.unsettled.append(&mut unsettled);
    }

    /// Returns false if the link still waits for something.
    fn settle(&mut self, index: usize, sink: &mut impl Sink) -> bool {
        let link = &mut self.links[index];
        match link.phase {
            Phase::Starting => self.start(index, sink),
            Phase::Up if link.received_disconnect && !link.sent_goodbye => {
                link.enter(Phase::Disconnecting(None));
                self.evictions = self.evictions.saturating_sub(1);
                self.disconnect(index)
            }
            Phase::Disconnecting(_) => self.disconnect(index),
            _ => true,
        }
    }

    /// Frees a queue pair whose peer has left, or starts to close the least recently used. Says whether there was one.
    fn evict(&mut self) -> bool {
        let is_spent = |link: &Link| matches!(link.phase, Phase::Gone);
        let may_close = |link: &Link| link.is_up() && !link.is_rail && !link.sent_goodbye;
        let candidates = self.links.iter().filter(|(_, link)| is_spent(link) || may_close(link));
        let Some((index, link)) = candidates.min_by_key(|(_, it)| (!is_spent(it), it.transfers > 0, it.last_used))
        else {
            return false;
        };
        if is_spent(link) {
            self.destroy(index);
        } else {
            self.links[index].enter(Phase::Disconnecting(None));
            self.unsettled.push(self.links[index].id());
        }
        true
    }

    #[cold]
    pub(crate) fn on_disconnect(&mut self, index: usize) {
        self.links[index].received_disconnect = true;
        self.links[index].has_received = true;
        self.unsettle(index);
    }

    /// Returns false if the link waits for its RDMA, for room, or for its DISCONNECT to complete.
    fn disconnect(&mut self, index: usize) -> bool {
        let link = &self.links[index];
        if let Phase::Disconnecting(Some(request)) = link.phase {
            let is_sent = link.has_completed(request);
            if is_sent && link.received_disconnect {
                // The reports before this one still need the link.
                self.reports.push_back((link.id(), Report::Disconnected));
            }
            return is_sent;
        }
        let rail = link.peer.and_then(|peer| self.remotes[&peer].rail);
        let has_transfers = link.transfers > 0 || rail.is_some_and(|rail| self.links[rail].transfers > 0);
        if !has_transfers
            && self.post_frame(index, &Head::new(DISCONNECT, &[]), Payload::NONE, Posting::Signalled).is_ok()
        {
            let link = &mut self.links[index];
            link.sent_disconnect = true;
            self.manager.command(Command::Forget(link.identity));
            if !link.has_failed() {
                link.phase = Phase::Disconnecting(Some(link.last_request()));
            }
        }
        false
    }

    #[cold]
    pub(crate) fn finish_disconnecting(&mut self, index: usize) {
        let peer = self.links[index].peer.expect("it has been up");
        self.main_links[peer.index()] = NO_LINK;
        self.destroy_rail(peer);
        self.destroy(index);
        // Its next link may be waiting for this.
        self.needs_upkeep = true;
    }

    /// Asks for a new link to a peer that has none.
    #[cold]
    pub(crate) fn reconnect(&mut self, peer: PeerId) {
        if let Some(remote) = self.remotes.get_mut(&peer)
            && !std::mem::replace(&mut remote.is_reconnecting, true)
        {
            self.manager.connect(peer, &remote.address);
        }
    }

    /// Has a peer without a link connected to at the next heartbeat, since only that shows whether it lives.
    pub(crate) fn await_peer(&mut self, peer: PeerId) {
        if self.main_link(peer) == NO_LINK
            && let Some(remote) = self.remotes.get_mut(&peer)
            && !std::mem::replace(&mut remote.is_awaited, true)
        {
            self.awaited.push(peer);
        }
    }
}
