//! Packets out and in, heartbeats, and the end of a link.

use std::time::{Duration, Instant};

use estafet_btl::{Failure, Flow, Sink};
use estafet_progress::notice;

use crate::OfiBtl;
use crate::fabric::{Completed, Refused, Slot};
use crate::link::{Packet, WINDOW};
use crate::wire::{PacketHeader, PacketType};

const REMEDY: &str = "make sure that it is running and that the fabric is up, or raise btl_ofi_timeout";
/// How often the handshake's timers are looked at while a connect is under way.
const CONNECT_TICK: Duration = Duration::from_millis(5);
/// How long the last packets of a link that has ended are looked for, if other traffic never pauses.
const LAST_PACKETS_TIMEOUT: Duration = Duration::from_millis(100);

impl OfiBtl {
    pub(crate) fn cut_off(&self, why: impl std::fmt::Display) -> Failure {
        Failure::cut_off(format_args!("libfabric's {} {why}", self.port.provider), REMEDY)
    }

    /// Sends a packet that is no frame.
    pub(crate) fn send_control(&mut self, index: usize, packet_type: PacketType, body: &[u8]) {
        self.packet.clear();
        self.packet.extend(self.links[index].head(packet_type).to_bytes().iter().chain(body));
        self.send_packet(index);
    }

    /// Sends the packet that has been made, now or later.
    pub(crate) fn send_packet(&mut self, index: usize) {
        let packet = std::mem::take(&mut self.packet);
        if self.links[index].send_queue.is_empty() && self.post(index, &packet) {
            self.packet = packet;
        } else {
            self.links[index].send_queue.push_back(packet);
            self.active.push(index);
        }
    }

    /// Returns false if it is to be tried again.
    fn post(&mut self, index: usize, packet: &[u8]) -> bool {
        let link = &mut self.links[index];
        link.route = link.route.or_else(|| self.port.route(&link.name));
        // Our endpoint may be closed as soon as a goodbye has ended.
        let is_last = PacketHeader::parse(packet).is_some_and(|(head, _)| head.packet_type == PacketType::Goodbye);
        let sent = link.route.map(|route| self.port.send(route, packet, is_last, (link.cookie, None)));
        let why = match sent {
            Some(Ok(())) => {
                link.sends += 1;
                link.refused_since = None;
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
        self.links[index].send_queue.clear();
        self.active.push(index);
    }

    pub(crate) fn flush_send_queue(&mut self, index: usize) {
        while let Some(packet) = self.links[index].send_queue.pop_front() {
            if !self.post(index, &packet) {
                return self.links[index].send_queue.push_front(packet);
            }
        }
    }

    pub(crate) fn clear_reorder_queue(&mut self, index: usize) {
        for packet in std::mem::take(&mut self.links[index].reorder_queue).into_iter().flatten() {
            self.release(packet);
        }
    }

    fn release(&mut self, packet: Packet) {
        if let Packet::InSlot(slot) = packet {
            self.port.repost(slot);
        }
    }

    /// Takes in what the provider has, and does what is due. Says whether there was anything.
    pub(crate) fn poll_provider(&mut self) -> bool {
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
                    if let Some(lease) = lease {
                        self.cache.release(lease);
                    }
                    self.ended_rdmas.push((cookie, ticket, result.is_ok()));
                }
            }
        }
        self.completed = completed;
        self.is_drained = !is_active;
        let now = Instant::now();
        if now >= self.next_tick && !self.is_closing {
            self.tick(now);
        }
        is_active
    }

    /// Returns the slot, unless a link has kept it.
    fn arrived(&mut self, slot: Slot) -> Option<Slot> {
        let Some((head, body)) = PacketHeader::parse(self.port.bytes(&slot)) else { return Some(slot) };
        if head.packet_type == PacketType::Handshake {
            let body = body.to_vec();
            self.on_handshake(head.cookie, &body);
            return Some(slot);
        }
        // The first frames may overtake the answer to our own connect, or be read along with it.
        let is_member = |&index: &usize| self.links[index].peer.is_some() || self.links[index].connecting_to.is_some();
        let Some(index) = self.find(head.cookie).filter(is_member) else {
            self.confirm_fence(head);
            return Some(slot);
        };
        let link = &mut self.links[index];
        self.active.push(index);
        if self.is_closing {
            matches!(head.packet_type, PacketType::Goodbye | PacketType::Reset).then(|| link.fail(Failure::closed()));
        } else if head.packet_type == PacketType::Fenced {
            link.is_fenced = true;
            self.break_link(index, Failure::cut_off("it has given up on this rank", "look at its own messages"));
        } else if head.packet_type == PacketType::Heartbeat && link.end.is_some() && link.rdmas == 0 {
            self.confirm_fence(head);
        } else if !link.apply_header(head) {
            link.is_severed = true;
            self.break_link(index, Failure::protocol("a packet outside its window"));
        } else if head.packet_type != PacketType::Heartbeat
            && !link.is_severed
            && let Some(place) = link.place(head.number)
        {
            *place = Some(Packet::InSlot(slot));
            return None;
        }
        Some(slot)
    }

    /// Tells a peer that we have given up on it, and that our RMA has ended. If this is lost, its next heartbeat asks again.
    fn confirm_fence(&mut self, received: PacketHeader) {
        let link = self.find(received.cookie).map(|index| &self.links[index]).filter(|link| link.peer.is_some());
        let way =
            link.and_then(|link| Some((link.route?, link.their_cookie))).or(self.gone.get(&received.cookie).copied());
        if let Some((route, cookie)) = way.filter(|_| received.packet_type == PacketType::Heartbeat) {
            let _ = self.port.send(
                route,
                &PacketHeader { cookie, packet_type: PacketType::Fenced, ..received }.to_bytes(),
                false,
                (0, None),
            );
        }
    }

    fn tick(&mut self, now: Instant) {
        self.connections.tick(now);
        if now >= self.next_heartbeat {
            self.heartbeat(now);
        }
        self.next_tick = if self.connecting.is_empty() { self.next_heartbeat } else { now + CONNECT_TICK };
    }

    /// Only a send can show that a peer is gone, so a quiet link or connect sends a heartbeat now and then.
    fn heartbeat(&mut self, now: Instant) {
        self.next_heartbeat = now + (self.timeout / 8).min(Duration::from_secs(2));
        let members = self.links.iter().filter(|(_, link)| link.peer.is_some() || link.connecting_to.is_some());
        for index in members.map(|(index, _)| index).collect::<Vec<_>>() {
            let link = &mut self.links[index];
            let is_quiet = !std::mem::take(&mut link.has_sent) && link.sends == 0 && link.send_queue.is_empty();
            if link.end.is_none() && link.has_gap(now, self.timeout) {
                self.break_link(index, self.cut_off("has lost a message from it"));
            } else if is_quiet && (link.end.is_none() || (link.exposed > 0 && !link.is_fenced)) {
                self.send_control(index, PacketType::Heartbeat, &[]);
            }
        }
    }

    /// Hands `sink` what the active links have, and says whether that was anything.
    pub(crate) fn poll_links(&mut self, sink: &mut impl Sink) -> bool {
        let mut is_active = !self.ended_rdmas.is_empty();
        for (cookie, ticket, succeeded) in std::mem::take(&mut self.ended_rdmas) {
            if let Some(link) = self.find(cookie).map(|index| &mut self.links[index]).filter(|link| link.peer.is_some())
            {
                link.rdmas -= 1;
                sink.rdma_done(ticket, succeeded);
            }
        }
        self.active.sort_unstable();
        self.active.dedup();
        let served = self.active.len();
        for at in 0..served {
            let index = self.active[at];
            if self.links.contains(index) {
                self.flush_send_queue(index);
                is_active |= self.deliver(index, sink) | self.finish_if_ended(index, sink);
            }
        }
        self.active.drain(..served);
        is_active
    }

    fn deliver(&mut self, index: usize, sink: &mut impl Sink) -> bool {
        let link = &mut self.links[index];
        let mut flow = Flow::Continue;
        let before = link.taken;
        while let (Flow::Continue, Some(peer), Some(Some(packet))) = (flow, link.peer, link.reorder_queue.front()) {
            let bytes = match packet {
                Packet::InSlot(slot) => self.port.bytes(slot),
                Packet::Copied(bytes) => bytes,
            };
            let (head, body) = PacketHeader::parse(bytes).expect("it was parsed when it arrived");
            match head.packet_type {
                PacketType::Frame => flow = sink.frame(peer, head.frame(body)),
                // It is why a send has failed, if one has.
                PacketType::Goodbye => {
                    link.end = Some((Failure::closed(), Instant::now()));
                    link.is_fenced = true;
                }
                _ => link.fail(Failure::died()),
            }
            if flow != Flow::Leave {
                link.taken += 1;
                if let Some(Some(Packet::InSlot(slot))) = link.reorder_queue.pop_front() {
                    self.port.repost(slot);
                }
            }
        }
        for packet in link.reorder_queue.iter_mut().flatten() {
            if let Packet::InSlot(slot) = packet
                && let Packet::InSlot(slot) = {
                    let copy = Packet::Copied(self.port.bytes(slot).into());
                    std::mem::replace(packet, copy)
                }
            {
                self.port.repost(slot);
            }
        }
        let is_active = link.taken > before;
        if link.taken - link.reported >= WINDOW / 2 && link.end.is_none() {
            self.send_control(index, PacketType::Heartbeat, &[]);
        }
        is_active
    }

    /// Reports a link that has ended, and removes it, as soon as each is possible. Says whether it has reported it.
    fn finish_if_ended(&mut self, index: usize, sink: &mut impl Sink) -> bool {
        let link = &mut self.links[index];
        let mut has_reported = false;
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
            && (self.is_drained || since.elapsed() > LAST_PACKETS_TIMEOUT)
            && !link.has_packet()
            && let Some(peer) = link.peer.take()
        {
            self.by_peer[peer.index()] = None;
            self.gone.extend(link.route.map(|route| (link.cookie, (route, link.their_cookie))));
            sink.lost(peer, failure.clone());
            has_reported = true;
        }
        if link.end.is_some() && link.peer.is_none() && link.send_queue.is_empty() {
            self.clear_reorder_queue(index);
            self.links.remove(index);
        } else if link.end.is_some() || link.has_packet() || !link.send_queue.is_empty() {
            self.active.push(index);
        }
        has_reported
    }
}
