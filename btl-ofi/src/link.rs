//! What is known of one call, and of the link that it may become.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use estafet_btl::connection::Call;
use estafet_btl::{Failure, Identity, PeerId};

use crate::fabric::Slot;
use crate::wire::{PacketHeader, PacketType};

/// The frames that may be on their way to a peer, or waiting there.
pub const WINDOW: u64 = 32;

/// A packet that has arrived. One that has to wait is copied out, so that no peer can hold our buffers.
pub enum Packet {
    InSlot(Slot),
    Copied(Vec<u8>),
}

pub struct Link {
    pub cookie: u64,
    /// Zero until the peer has told us.
    pub their_cookie: u64,
    /// The peer's name with its provider.
    pub name: Vec<u8>,
    pub route: Option<u64>,
    /// Until it is up.
    pub call: Option<Call>,
    /// The peer that this end has called.
    pub connecting_to: Option<Identity>,
    pub peer: Option<PeerId>,
    /// Counts of numbered packets: sent, taken in by the peer, taken in here, and what the peer knows of that.
    pub sent: u64,
    pub delivered: u64,
    pub taken: u64,
    pub reported: u64,
    /// By number, from `taken` on.
    pub reorder_queue: VecDeque<Option<Packet>>,
    /// What the provider has had no room for, and since when.
    pub send_queue: VecDeque<Vec<u8>>,
    pub refused_since: Option<Instant>,
    /// How many the peer has sent for certain, and since when the next of those has been missing.
    pub announced: u64,
    missing_since: Option<(u64, Instant)>,
    /// Operations that the provider has.
    pub sends: usize,
    pub rdmas: usize,
    /// The keys that the peer holds for buffers of ours.
    pub exposed: usize,
    /// The peer's RMA is known to have stopped: it has said so, or the provider has no connection to it.
    pub is_fenced: bool,
    /// Whether anything has been sent since the last heartbeat was due.
    pub has_sent: bool,
    /// Why it has ended, and since when. It stays until its last packets have been dealt with.
    pub end: Option<(Failure, Instant)>,
    /// Nothing more is taken from it. After a failure of the provider, what the peer had sent still is.
    pub is_severed: bool,
    /// The user has been told that its RDMA keeps it from ending.
    pub is_overdue: bool,
}

impl Link {
    pub fn new(cookie: u64, call: Call, name: &[u8]) -> Self {
        Self {
            cookie,
            their_cookie: 0,
            name: name.into(),
            route: None,
            call: Some(call),
            connecting_to: None,
            peer: None,
            sent: 0,
            delivered: 0,
            taken: 0,
            reported: 0,
            reorder_queue: VecDeque::new(),
            send_queue: VecDeque::new(),
            refused_since: None,
            announced: 0,
            missing_since: None,
            sends: 0,
            rdmas: 0,
            exposed: 0,
            is_fenced: false,
            has_sent: false,
            end: None,
            is_severed: false,
            is_overdue: false,
        }
    }

    /// The header of the next packet.
    pub fn head(&mut self, packet_type: PacketType) -> PacketHeader {
        let number = self.sent;
        let taken = self.taken;
        self.sent += u64::from(!matches!(packet_type, PacketType::Handshake | PacketType::Heartbeat));
        self.reported = taken;
        self.has_sent = true;
        PacketHeader { cookie: self.their_cookie, number, taken, packet_type, kind: 0, header_len: 0 }
    }

    /// The first reason counts.
    pub fn fail(&mut self, failure: Failure) {
        self.end.get_or_insert_with(|| (failure, Instant::now()));
    }

    /// Whether RMA of either end may still touch a buffer of ours. Closing a key does not stop RMA that has begun.
    pub fn may_touch_buffers(&self) -> bool {
        self.rdmas > 0 || (self.exposed > 0 && !self.is_fenced)
    }

    /// Takes in what a header tells. Returns false if that cannot be true. A goodbye needs no credit.
    pub fn apply_header(&mut self, head: PacketHeader) -> bool {
        self.delivered = self.delivered.max(head.taken.min(self.sent));
        self.announced = self.announced.max(head.number);
        head.taken <= self.sent && head.number <= self.taken + WINDOW + 1
    }

    /// The place of a numbered packet, if that is still empty.
    pub fn place(&mut self, number: u64) -> Option<&mut Option<Packet>> {
        let at = number.checked_sub(self.taken)? as usize;
        self.reorder_queue.resize_with(self.reorder_queue.len().max(at + 1), || None);
        Some(&mut self.reorder_queue[at]).filter(|place| place.is_none())
    }

    pub fn has_packet(&self) -> bool {
        matches!(self.reorder_queue.front(), Some(Some(_)))
    }

    /// Whether one packet has been missing for all of `timeout`.
    pub fn has_gap(&mut self, now: Instant, timeout: Duration) -> bool {
        let is_missing = self.announced > self.taken && !self.has_packet();
        let earlier = self.missing_since.filter(|(number, _)| *number == self.taken);
        self.missing_since = is_missing.then(|| earlier.unwrap_or((self.taken, now)));
        self.missing_since.is_some_and(|(_, since)| now > since + timeout)
    }
}
