//! The rendezvous protocol: the payload moves after the match.
//!
//! The receiver divides the message into byte ranges, and each end completes when its bytes add up.
//!
//! ```text
//!   sender                           receiver
//!     RNDV {length, key?}       ──►    matched: split the message
//!                               ◄──    ACK {range, key?}       the sender moves this range (see `windows`)
//!     PUT, then FIN {range}     ──►      … with a key,
//!     FRAG + payload, …         ──►      … without one, or when PUT is refused
//!                               ◄──    GET                     the receiver moves the other
//!                               ◄──    ACK {settled}             … and says so,
//!                               ◄──    ACK {range}               … or asks, when GET is refused
//! ```

use std::ops::Range;

use estafet_btl::{Flow, Frame, Full, PeerId, Rdma, RemoteKey, Split, Started, Transport};
use estafet_mca::Settings;

use crate::outbox::Chore;
use crate::params::RENDEZVOUS;
use crate::receive::Receiving;
use crate::send::Stage;
use crate::unexpected::{Arrival, Body};
use crate::windows::Windows;
use crate::wire::{Ack, Header, Offer};
use crate::{Completion, Core, Label, Outcome, Pml, RequestId};

#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    Copy,
    Put,
    Get,
}

impl Method {
    pub fn forced(settings: &Settings) -> Option<Self> {
        match settings.get(&RENDEZVOUS) {
            "copy" => Some(Self::Copy),
            "put" => Some(Self::Put),
            "get" => Some(Self::Get),
            _ => None,
        }
    }
}

/// A range of a matched message that this end has to move. It is never empty.
pub struct Transfer {
    send: RequestId,
    receive: RequestId,
    range: Range<usize>,
    way: Way,
}

/// The keys are to the start of the peer's buffer.
#[derive(Clone, Copy)]
enum Way {
    Copy,
    Put(RemoteKey),
    Get(RemoteKey),
}

impl<C: Completion> Core<C> {
    /// Takes in a `Rendezvous` header.
    pub(crate) fn offered(&mut self, peer: PeerId, label: Label, offer: Offer) {
        let Some(id) = self.posted.find(label.envelope).map(|slot| self.unpost(slot)) else {
            return self.keep(Arrival { peer, label, body: Body::Offered(offer) });
        };
        // Until it is answered, no frame can add to it or end it.
        self.requests.promote(id, |buffer| Receiving { fetching: 1, ..Receiving::new(peer, label, offer.len, buffer) });
        self.chores.push_back(Chore::Answer(peer, id, offer));
    }

    /// Takes in an `Ack`. `None` if it does not fit the send.
    pub(crate) fn acked(&mut self, peer: PeerId, Ack { send, receive, settled, start, end, key }: Ack) -> Option<()> {
        let sending = self.requests.sending(peer, send).filter(|sending| sending.stage != Stage::Queued)?;
        let (len, packed) = (end.checked_sub(start)?, sending.buffer.region().is_none());
        // A packer serves its bytes in order.
        let in_order = !packed || len == 0 || start == sending.asked_through;
        (in_order && end <= sending.buffer.len()).then_some(())?;
        sending.unasked = sending.unasked.checked_sub(settled + len)?;
        (sending.moving, sending.stage) = (sending.moving + len, Stage::Matched);
        if len > 0 {
            sending.asked_through = end;
            let way = key.filter(|_| !packed).map_or(Way::Copy, |key| Way::Put(key.at(start.wrapping_neg())));
            self.backlog(peer).transfers.push_back(Transfer { send, receive, range: start..end, way });
        }
        self.sent(peer, send, 0);
        Some(())
    }

    /// Takes in the start of a `Fragment`. `None` if it does not fit the receive.
    pub(crate) fn fragment(&mut self, peer: PeerId, id: RequestId, offset: usize, frame: Frame<'_>) -> Option<Flow> {
        let (receiving, len) = (self.requests.receiving(peer, id)?, frame.payload.len() + frame.rest);
        let in_order = receiving.buffer.region().is_some() || offset + receiving.expected == receiving.wanted();
        let fits = offset + len <= receiving.wanted() && receiving.windows.admit(offset, len, receiving.expected);
        (in_order && fits).then_some(())?;
        self.count_in_window(peer, id, offset, len);
        Some(self.fill(peer, id, offset..offset + len, frame.payload))
    }

    /// Takes in a `Fin`. `None` if it does not fit the receive.
    pub(crate) fn finned(&mut self, peer: PeerId, id: RequestId, offset: usize, bytes: usize) -> Option<()> {
        let receiving = self.requests.receiving(peer, id).filter(|receiving| receiving.windows.is_open_at(offset))?;
        receiving.windows.admit(offset, bytes, receiving.expected).then_some(())?;
        receiving.expected -= bytes;
        self.count_in_window(peer, id, offset, bytes);
        self.settle_receive(peer, id);
        Some(())
    }

    /// Counts `len` bytes of a matched send as gone, and ends it if they add up.
    fn sent(&mut self, peer: PeerId, id: RequestId, len: usize) {
        let sending = self.requests.sending(peer, id).expect("a send outlives its transfers");
        sending.moving -= len;
        if sending.moving == 0 && sending.unasked == 0 {
            self.finish_send(peer, id, Outcome::Done);
        }
    }

    /// Books the end of an operation that was pending.
    pub(crate) fn rdma_ended(&mut self, ticket: usize, succeeded: bool) {
        let (peer, transfer) = self.in_flight.remove(ticket);
        let len = transfer.range.len();
        self.moved(peer, transfer, len, succeeded);
    }

    /// Books an attempt to move the first `len` bytes of `transfer`, and queues what is left of it.
    fn moved(&mut self, peer: PeerId, mut transfer: Transfer, len: usize, succeeded: bool) {
        let Transfer { send, receive, range: Range { start, end }, way } = transfer;
        match (way, succeeded) {
            (Way::Copy, _) => {
                self.counters.copy_bytes += len as u64;
                self.sent(peer, send, len);
            }
            (Way::Put(_), true) => {
                self.counters.put_bytes += len as u64;
                self.defer(peer, Header::Fin { receive, offset: start, bytes: len });
                self.sent(peer, send, len);
            }
            (Way::Get(_), true) => {
                self.counters.get_bytes += len as u64;
                self.defer(peer, Header::Ack(Ack::settling(send, len)));
                self.fetcher(peer, receive).fetching -= len;
                self.settle_receive(peer, receive);
            }
            (Way::Put(_), false) => transfer.way = Way::Copy,
            (Way::Get(_), false) => {
                let receiving = self.fetcher(peer, receive);
                receiving.fetching -= end - start;
                receiving.expected += end - start;
                return self.defer(peer, Header::Ack(Ack { send, receive, settled: 0, start, end, key: None }));
            }
        }
        transfer.range.start += if succeeded { len } else { 0 };
        if !transfer.range.is_empty() {
            self.backlog(peer).transfers.push_front(transfer);
        }
    }

    fn fetcher(&mut self, peer: PeerId, id: RequestId) -> &mut Receiving {
        self.requests.receiving(peer, id).expect("a receive outlives its transfers")
    }
}

impl<T: Transport, C: Completion> Pml<T, C> {
    /// Decides how a matched offer is to move, unless the peer has been lost meanwhile.
    pub(crate) fn answer(&mut self, peer: PeerId, receive: RequestId, offer: Offer) {
        let Some(receiving) = self.core.requests.receiving(peer, receive) else { return };
        let (wanted, region) = (receiving.wanted(), receiving.buffer.region());
        let split = match self.core.forced {
            _ if region.is_none() => Split::default(),
            Some(Method::Get) => Split::new(wanted, false),
            Some(method) => Split::new(0, method == Method::Put),
            None => self.transport.split(peer, wanted),
        };
        let get = offer.key.filter(|_| split.get > 0);
        let end = if get.is_some() { wanted - split.get } else { wanted };
        (receiving.expected, receiving.fetching, receiving.is_timed) = (end, wanted - end, split.is_timed);
        let ack = Ack { send: offer.send, receive, settled: offer.len - wanted, start: 0, end, key: None };
        if split.put && end > 0 {
            receiving.windows = Windows::new(ack);
            self.ask(peer, receive);
        // The ack that follows a GET tells of the match as well.
        } else if get.is_none() || end > 0 || ack.settled > 0 {
            self.core.defer(peer, Header::Ack(ack));
        }
        if let Some(key) = get {
            let transfer = Transfer { send: offer.send, receive, range: end..wanted, way: Way::Get(key) };
            self.core.backlog(peer).transfers.push_back(transfer);
        }
        self.core.settle_receive(peer, receive);
    }

    /// Moves the next piece of the oldest transfer to or from `peer`, and returns its length.
    pub(crate) fn advance(&mut self, peer: PeerId) -> Option<usize> {
        let detail = self.core.peers[peer.index()].detail();
        let transfer = detail.backlog.transfers.pop_front()?;
        let most = if matches!(transfer.way, Way::Copy) { detail.limits.fragment } else { detail.limits.rdma };
        let len = transfer.range.len().min(most);
        match self.start(peer, &transfer, transfer.range.start..transfer.range.start + len) {
            Started::Done => self.core.moved(peer, transfer, len, true),
            Started::Refused => self.core.moved(peer, transfer, len, false),
            Started::Pending => {
                // The next piece is registered and started while this one is on its way.
                let Range { start, end } = transfer.range;
                self.core.in_flight.insert((peer, Transfer { range: start..start + len, ..transfer }));
                if start + len < end {
                    self.core.backlog(peer).transfers.push_front(Transfer { range: start + len..end, ..transfer });
                }
            }
            Started::Full => {
                self.core.backlog(peer).transfers.push_front(transfer);
                return None;
            }
        }
        Some(len)
    }

    fn start(&mut self, peer: PeerId, transfer: &Transfer, piece: Range<usize>) -> Started {
        const CONTIGUOUS: &str = "RDMA is planned for contiguous buffers";
        let (offset, ticket) = (piece.start, self.core.in_flight.vacant_key());
        if let Way::Get(key) = transfer.way {
            let into = self.core.fetcher(peer, transfer.receive).buffer.region().expect(CONTIGUOUS);
            return self.transport.rdma(peer, Rdma::Get(into.part(piece), key.at(offset)), ticket);
        }
        let buffer =
            &mut self.core.requests.sending(peer, transfer.send).expect("a send outlives its transfers").buffer;
        if let Way::Put(key) = transfer.way {
            let from = buffer.region().expect(CONTIGUOUS);
            return self.transport.rdma(peer, Rdma::Put(from.part(piece), key.at(offset)), ticket);
        }
        let header = Header::Fragment { receive: transfer.receive, offset }.encode();
        match self.transport.send(peer, header.kind, header.bytes(), buffer.payload(piece)) {
            Ok(()) => Started::Done,
            Err(Full) => Started::Full,
        }
    }
}
