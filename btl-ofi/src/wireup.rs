//! The handshake, in packets. A call's first has no cookie.

use std::hash::BuildHasher;
use std::time::Instant;

use estafet_btl::connection::{Action, Call};
use estafet_btl::{Failure, Sink};
use estafet_progress::notice;

use crate::OfiBtl;
use crate::link::Link;
use crate::wire::{HandshakePacket, PacketType};

const INDEX_BITS: u32 = 24;

impl OfiBtl {
    /// The link that `cookie` names.
    pub(crate) fn find(&self, cookie: u64) -> Option<usize> {
        let index = (cookie % (1 << INDEX_BITS)) as usize;
        self.links.get(index).filter(|link| link.cookie == cookie).map(|_| index)
    }

    fn open_call(&mut self, call: Call, name: &[u8]) -> usize {
        let place = self.links.vacant_entry();
        let index = place.key();
        place.insert(Link::new((self.cookies.hash_one(call) | 1) << INDEX_BITS | index as u64, call, name));
        self.calls.insert(call, index);
        index
    }

    /// Takes in a packet of the handshake. `None` if it makes no sense.
    pub(crate) fn on_handshake(&mut self, cookie: u64, body: &[u8]) -> Option<()> {
        let HandshakePacket { cookie: theirs, name, message } = postcard::from_bytes(body).ok()?;
        let now = Instant::now();
        let index = match cookie {
            0 if !message.is_empty() => {
                let call = self.connections.accept(now);
                self.open_call(call, name)
            }
            _ => self.find(cookie)?,
        };
        let link = &mut self.links[index];
        let call = link.call?;
        link.their_cookie = theirs;
        if message.is_empty() {
            self.end_call(call);
            self.connections.hung_up(call, now);
        } else {
            self.connections.heard(call, message, now);
        }
        Some(())
    }

    fn send_handshake(&mut self, call: Call, message: &[u8]) {
        let Some(&index) = self.calls.get(&call) else { return };
        let packet = HandshakePacket { cookie: self.links[index].cookie, name: &self.port.name, message };
        self.send_control(
            index,
            PacketType::Handshake,
            &postcard::to_stdvec(&packet).expect("a vector takes any packet"),
        );
    }

    /// Its link goes once its last packets have.
    fn end_call(&mut self, call: Call) {
        if let Some(index) = self.calls.remove(&call) {
            self.links[index].call = None;
            self.links[index].fail(Failure::closed());
            self.active.push(index);
        }
    }

    /// The provider cannot carry a call.
    pub(crate) fn call_failed(&mut self, index: usize, failure: Failure) {
        let Link { call: Some(call), connecting_to, .. } = self.links[index] else { return };
        self.end_call(call);
        match connecting_to {
            Some(peer) => self.connections.fail(peer, failure.before_any_link()),
            None => self.connections.hung_up(call, Instant::now()),
        }
    }

    /// Does what the handshake asks for, and says whether that was anything.
    pub(crate) fn run_handshakes(&mut self, sink: &mut impl Sink) -> bool {
        let mut is_active = false;
        while let Some(action) = self.connections.next_action() {
            is_active = true;
            match action {
                Action::Dial(call, peer) => {
                    let name = self.connecting.get(&peer).map(|(_, name)| name.clone()).unwrap_or_default();
                    let index = self.open_call(call, &name);
                    self.links[index].connecting_to = Some(peer);
                }
                Action::Say(call, message) | Action::Offer(call, _, message) => self.send_handshake(call, &message),
                Action::Up(call, identity, name) => {
                    let Some(index) = self.calls.remove(&call) else {
                        self.connections.fail(identity, self.cut_off("has dropped its call").before_any_link());
                        continue;
                    };
                    self.connecting.remove(&identity);
                    self.links[index].call = None;
                    self.links[index].peer = sink.connected(identity, &name, self.limits);
                    if let Some(peer) = self.links[index].peer {
                        self.by_peer.resize(self.by_peer.len().max(peer.index() + 1), None);
                        self.by_peer[peer.index()] = Some(index);
                    } else {
                        self.send_control(index, PacketType::Reset, &[]);
                        self.links[index].fail(Failure::closed());
                    }
                    self.active.push(index);
                }
                Action::HangUp(call) | Action::Rail(call, _) => {
                    // A caller that has not been answered gets no place in the address vector.
                    if self.calls.get(&call).is_some_and(|&index| self.links[index].route.is_some()) {
                        self.send_handshake(call, &[]);
                    }
                    self.end_call(call);
                }
                Action::Fail(identity, failure) => {
                    if let Some((peer, _)) = self.connecting.remove(&identity) {
                        sink.lost(peer, failure.clone());
                    }
                }
                Action::Notice(_, text) => notice("by libfabric", text),
            }
        }
        is_active
    }
}
