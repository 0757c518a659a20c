//! Packets out and in, beats, and the end of a link.

use std::time::{Duration, Instant};

use estafet_btl::{Failure, Flow, Sink};
use estafet_progress::notice;

use crate::OfiBtl;
use crate::fabric::{Completed, Refused, Slot};
use crate::link::{Packet, WINDOW};
use crate::wire::{Head, Purpose};

const REMEDY: &str = "make sure that it is running and that the fabric is up, or raise btl_ofi_timeout";
/// How often the handshake's timers are looked at while a dial is under way.
const DIAL_TICK: Duration = Duration::from_millis(5);
/// How long the last packets of a link that has ended are looked for, if other traffic never pauses.
const GRACE: Duration = Duration::from_millis(100);

impl OfiBtl {
    pub(crate) fn cut_off(&self, why: impl std::fmt::Display) -> Failure {
        Failure::cut_off(format_args!("libfabric's {} {why}", self.port.provider), REMEDY)
    }

    /// Sends a packet that is no frame.
    pub(crate) fn say(&mut self, index: usize, purpose: Purpose, body: &[u8]) {
        self.packet.clear();
        self.packet.extend(self.links[index].head(purpose).to_bytes().iter().chain(body));
        self.emit(index);
    }

    /// Sends the packet that has been made, now or later.
    pub(crate) fn emit(&mut self, index: usize) {
        let packet = std::mem::take(&mut self.packet);
        if self.links[index].outbox.is_empty() && self.post(index, &packet) {
            self.packet = packet;
        } else {
            self.links[index].outbox.push_back(packet);
            self.stirred.push(index);
        }
    }

    /// Returns false if it is to be tried again.
    fn post(&mut self, index: usize, packet: &[u8]) -> bool {
        let link = &mut self.links[index];
        link.route = link.route.or_else(|| self.port.route(&link.name));
        // Our endpoint may be closed as soon as a farewell has ended.
        let is_last = Head::parse(packet).is_some_and(|(head, _)| head.purpose == Purpose::Farewell);
        let sent = link.route.map(|route| self.port.send(route, packet, is_last, (link.cookie, None)));
        let why = match sent {
            Some(Ok(())) => {
                (link.sends, link.refused_since) = (link.sends + 1, None);
                return true;
            }
            Some(Err(Refused::NoSlot)) => return false,
            Some(Err(Refused::ForNow))
                if link.refused_since.get_or_insert_with(Instant::now).elapsed() < self.timeout =>
            {
                return false;
            }
            Some(Err(Refused::ForNow)) => format!("has taken no message for it in {:?}", self.timeout),
            Some(Err(Refused::ForGood(why))) => format!("says {why:?}"),
            None => "does not accept its address".into(),
        };
        self.provider_failed(index, why);
        true
    }

    /// The window keeps the provider's queue for one peer from filling, so it fails or refuses a packet only when it
    /// has no connection to that peer. The peer's RMA has ended with the connection.
    fn provider_failed(&mut self, index: usize, why: String) {
        self.links[index].is_fenced = true;
        self.break_link(index, self.cut_off(why));
    }

    pub(crate) fn break_link(&mut self, index: usize, failure: Failure) {
        self.call_failed(index, failure.clone());
        self.links[index].fail(failure);
        self.links[index].outbox.clear();
        self.stirred.push(index);
    }

    pub(crate) fn flush_outbox(&mut self, index: usize) {
        while let Some(packet) = self.links[index].outbox.pop_front() {
            if !self.post(index, &packet) {
                return self.links[index].outbox.push_front(packet);
            }
        }
    }

    pub(crate) fn empty_inbox(&mut self, index: usize) {
        for packet in std::mem::take(&mut self.links[index].inbox).into_iter().flatten() {
            self.release(packet);
        }
    }

    fn release(&mut self, packet: Packet) {
        if let Packet::Lent(slot) = packet {
            self.port.repost(slot);
        }
    }

    /// Takes in what the provider has, and does what is due. Says whether there was anything.
    pub(crate) fn pump(&mut self) -> bool {
        let mut completed = std::mem::take(&mut self.completed);
        self.port.poll(&mut completed);
        let is_active = !completed.is_empty();
        for completion in completed.drain(..) {
            match completion {
                Completed::Packet(slot) => self.arrived(slot).into_iter().for_each(|slot| self.port.repost(slot)),
                Completed::Operation((cookie, None), result) => {
                    let Some(index) = self.find(cookie) else { continue };
                    self.links[index].sends -= 1;
                    result.unwrap_or_else(|why| self.provider_failed(index, format!("says {why:?}")));
                }
                Completed::Operation((cookie, Some((ticket, lease))), result) => {
                    lease.into_iter().for_each(|lease| self.cache.release(lease));
                    self.ended_rdmas.push((cookie, ticket, result.is_ok()));
                }
            }
        }
        (self.completed, self.is_drained) = (completed, !is_active);
        let now = Instant::now();
        if now >= self.next_tick && !self.is_closing {
            self.tick(now);
        }
        is_active
    }

    /// Returns the slot, unless a link has kept it.
    fn arrived(&mut self, slot: Slot) -> Option<Slot> {
        let Some((head, body)) = Head::parse(self.port.bytes(&slot)) else { return Some(slot) };
        if head.purpose == Purpose::Handshake {
            let body = body.to_vec();
            self.greeted(head.cookie, &body);
            return Some(slot);
        }
        // The first frames may overtake the answer to our own dial, or be read along with it.
        let is_member = |&index: &usize| self.links[index].peer.is_some() || self.links[index].dialled.is_some();
        let Some(index) = self.find(head.cookie).filter(is_member) else {
            self.disown(head);
            return Some(slot);
        };
        let link = &mut self.links[index];
        self.stirred.push(index);
        if self.is_closing {
            matches!(head.purpose, Purpose::Farewell | Purpose::Reset).then(|| link.fail(Failure::closed()));
        } else if head.purpose == Purpose::Disowned {
            link.is_fenced = true;
            self.break_link(index, Failure::cut_off("it has given up on this rank", "look at its own messages"));
        } else if head.purpose == Purpose::Beat && link.end.is_some() && link.rdmas == 0 {
            self.disown(head);
        } else if !link.hear(head) {
            link.is_shunned = true;
            self.break_link(index, Failure::protocol("a packet outside its window"));
        } else if head.purpose != Purpose::Beat
            && !link.is_shunned
            && let Some(place) = link.place(head.number)
        {
            *place = Some(Packet::Lent(slot));
            return None;
        }
        Some(slot)
    }

    /// Tells a peer that we have given up on it, and that our RMA has ended. If this is lost, its next beat asks again.
    fn disown(&mut self, heard: Head) {
        let link = self.find(heard.cookie).map(|index| &self.links[index]).filter(|link| link.peer.is_some());
        let way =
            link.and_then(|link| Some((link.route?, link.their_cookie))).or(self.gone.get(&heard.cookie).copied());
        if let Some((route, cookie)) = way.filter(|_| heard.purpose == Purpose::Beat) {
            let _ = self.port.send(
                route,
                &Head { cookie, purpose: Purpose::Disowned, ..heard }.to_bytes(),
                false,
                (0, None),
            );
        }
    }

    fn tick(&mut self, now: Instant) {
        self.connections.tick(now);
        if now >= self.next_beat {
            self.beat(now);
        }
        self.next_tick = if self.dials.is_empty() { self.next_beat } else { now + DIAL_TICK };
    }

    /// Only a send can show that a peer is gone, so a quiet link or dial sends a beat now and then.
    fn beat(&mut self, now: Instant) {
        self.next_beat = now + (self.timeout / 8).min(Duration::from_secs(2));
        let members = self.links.iter().filter(|(_, link)| link.peer.is_some() || link.dialled.is_some());
        for index in members.map(|(index, _)| index).collect::<Vec<_>>() {
            let link = &mut self.links[index];
            let is_quiet = !std::mem::take(&mut link.has_spoken) && link.sends == 0 && link.outbox.is_empty();
            if link.end.is_none() && link.has_gap(now, self.timeout) {
                self.break_link(index, self.cut_off("has lost a message from it"));
            } else if is_quiet && (link.end.is_none() || (link.exposed > 0 && !link.is_fenced)) {
                self.say(index, Purpose::Beat, &[]);
            }
        }
    }

    /// Hands `sink` what the stirred links have, and says whether that was anything.
    pub(crate) fn serve(&mut self, sink: &mut impl Sink) -> bool {
        let mut is_active = !self.ended_rdmas.is_empty();
        for (cookie, ticket, succeeded) in std::mem::take(&mut self.ended_rdmas) {
            if let Some(link) = self.find(cookie).map(|index| &mut self.links[index]).filter(|link| link.peer.is_some())
            {
                link.rdmas -= 1;
                sink.rdma_done(ticket, succeeded);
            }
        }
        self.stirred.sort_unstable();
        self.stirred.dedup();
        let served = self.stirred.len();
        for at in 0..served {
            let index = self.stirred[at];
            if self.links.contains(index) {
                self.flush_outbox(index);
                is_active |= self.deliver(index, sink) | self.settle(index, sink);
            }
        }
        self.stirred.drain(..served);
        is_active
    }

    fn deliver(&mut self, index: usize, sink: &mut impl Sink) -> bool {
        let (link, mut flow) = (&mut self.links[index], Flow::Continue);
        let before = link.taken;
        while let (Flow::Continue, Some(peer), Some(Some(packet))) = (flow, link.peer, link.inbox.front()) {
            let bytes = match packet {
                Packet::Lent(slot) => self.port.bytes(slot),
                Packet::Kept(bytes) => bytes,
            };
            let (head, body) = Head::parse(bytes).expect("it was parsed when it arrived");
            match head.purpose {
                Purpose::Frame => flow = sink.frame(peer, head.frame(body)),
                // It is why a send has failed, if one has.
                Purpose::Farewell => {
                    link.end = Some((Failure::closed(), Instant::now()));
                    link.is_fenced = true;
                }
                _ => link.fail(Failure::died()),
            }
            if flow != Flow::Leave {
                link.taken += 1;
                if let Some(Some(Packet::Lent(slot))) = link.inbox.pop_front() {
                    self.port.repost(slot);
                }
            }
        }
        for packet in link.inbox.iter_mut().flatten() {
            if let Packet::Lent(slot) = packet
                && let Packet::Lent(slot) = {
                    let copy = Packet::Kept(self.port.bytes(slot).into());
                    std::mem::replace(packet, copy)
                }
            {
                self.port.repost(slot);
            }
        }
        let is_active = link.taken > before;
        if link.taken - link.reported >= WINDOW / 2 && link.end.is_none() {
            self.say(index, Purpose::Beat, &[]);
        }
        is_active
    }

    /// Reports a link that has ended, and removes it, as soon as each is possible. Says whether it has reported it.
    fn settle(&mut self, index: usize, sink: &mut impl Sink) -> bool {
        let (link, mut has_reported) = (&mut self.links[index], false);
        // RDMA cannot be called back, and until it has ended the provider may touch the user's buffer.
        if let Some((failure, since)) = &link.end
            && link.may_touch_buffers()
            && since.elapsed() > self.timeout
            && !std::mem::replace(&mut link.is_overdue, true)
        {
            notice(
                "by libfabric",
                format_args!("a peer {}; waiting until its RDMA has ended. Resume or end it", failure.cause),
            );
        }
        if let Some((failure, since)) = &link.end
            && !link.may_touch_buffers()
            && (self.is_drained || since.elapsed() > GRACE)
            && !link.has_packet()
            && let Some(peer) = link.peer.take()
        {
            self.by_peer[peer.index()] = None;
            self.gone.extend(link.route.map(|route| (link.cookie, (route, link.their_cookie))));
            sink.lost(peer, failure.clone());
            has_reported = true;
        }
        if link.end.is_some() && link.peer.is_none() && link.outbox.is_empty() {
            self.empty_inbox(index);
            self.links.remove(index);
        } else if link.end.is_some() || link.has_packet() || !link.outbox.is_empty() {
            self.stirred.push(index);
        }
        has_reported
    }
}
