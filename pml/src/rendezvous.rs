//! The rendezvous protocol: the payload moves after the match.
//!
//! The receiver divides the message into byte ranges, and each end completes when its bytes add up.
//!
//! ```text
//!   sender                           receiver
//!     RNDV {length, key?}       ──►    matched: split the message
//!                               ◄──    ACK {range, key?}       the sender moves this range (see `pipeline`)
//!     PUT, then FIN {range}     ──►      … with a key,
//!     FRAG + payload, …         ──►      … without one, or when PUT is refused
//!                               ◄──    GET                     the receiver moves the other
//!                               ◄──    ACK {settled}             … and says so,
//!                               ◄──    ACK {range}               … or asks, when GET is refused
//! ```

use std::collections::BTreeMap;
use std::ops::Range;

use estafet_btl::{Exposed, Flow, Frame, Full, Payload, PeerId, Rdma, RegionMut, Split, Transport};
use estafet_endpoint::{Endpoint, Peers, SendControl};
use estafet_mca::Settings;

use crate::buffer::{ReceiveBuffer, SendBuffer};
use crate::completions::Completion;
use crate::params::RENDEZVOUS;
use crate::pipeline::Pipeline;
use crate::requests::Requests;
use crate::status::{Outcome, RequestId};
use crate::transfer::{Receiving, Sending, Stage};
use crate::wire::{self, Ack, Control, Offer};

/// A [provisional](Split::is_provisional) GET first takes this much, and then three times what it has taken so far.
const FIRST_STEP: usize = 4 << 10;
/// A message of this length and its copy fill a last-level cache, so its start is evicted before the program can read it.
const BEYOND_CACHE_LEN: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Copy,
    Put,
    Get,
}

/// What has been sent this way.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub sends: u64,
    pub copy_bytes: u64,
    pub put_bytes: u64,
    pub get_bytes: u64,
}

pub struct Rendezvous {
    forced: Option<Method>,
    /// By peer: the receive that its current `FRAG` is for, and the range that is still to come.
    partial: BTreeMap<PeerId, (RequestId, Range<usize>)>,
    totals: Totals,
}

impl Rendezvous {
    pub fn new(settings: &Settings) -> Self {
        let forced = match settings.get(&RENDEZVOUS) {
            "copy" => Some(Method::Copy),
            "put" => Some(Method::Put),
            "get" => Some(Method::Get),
            _ => None,
        };
        Self { forced, partial: BTreeMap::new(), totals: Totals::default() }
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// Sends the envelope. Only a message that `is_long`, and so can never go eagerly, is registered for GET.
    pub fn offer(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        id: RequestId,
        sending: &mut Sending,
        is_long: bool,
    ) -> Result<(), Full> {
        let Sending { peer, info, is_starved, .. } = *sending;
        let len = sending.buffer.len();
        if let SendBuffer::Contiguous(region) = sending.buffer
            && is_long
            && sending.key.is_none()
            && self.forced.map_or_else(|| endpoint.is_worth_offering(peer, len), |method| method == Method::Get)
        {
            sending.key = endpoint.register(peer, Exposed::Readable(region));
        }
        let offer = Offer { send: id, len, key: sending.key, is_starved, is_packed: !sending.buffer.is_direct() };
        endpoint.send(peer, &Control::Offer(info, offer).encode(), Payload::NONE)?;
        sending.stage = Stage::Offered;
        self.totals.sends += 1;
        Ok(())
    }

    /// Decides how the message of a receive that has just been matched is to move.
    pub fn answer<C: Completion>(
        &mut self,
        requests: &mut Requests<C>,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        receive: RequestId,
        offer: Offer,
    ) {
        let receiving = requests.receiving(peer, receive).expect("it has just been matched");
        let wanted = receiving.wanted();
        receiving.send = offer.send;
        receiving.key = offer.key;
        receiving.unplanned = wanted;
        receiving.fetching = wanted;
        let may_use_rdma = receiving.buffer.is_direct() && !offer.is_packed;
        let ack = Ack { settled: offer.len - wanted, ..self.plan(receiving, endpoint, receive, may_use_rdma) };
        // Any later `ACK` tells of the match as well.
        if ack.end > 0 || ack.settled > 0 || wanted == 0 {
            endpoint.send_control(peer, Control::Ack(ack).encode());
        }
        Self::advance_receive(requests, endpoint, peer, receive);
    }

    /// Chooses how the unplanned bytes move, and queues any GET. Returns the `ACK` for what is to be copied.
    fn plan(
        &self,
        receiving: &mut Receiving,
        endpoint: &mut Endpoint<impl Transport>,
        receive: RequestId,
        may_use_rdma: bool,
    ) -> Ack {
        let Receiving { peer, send, unplanned: len, .. } = *receiving;
        let split = match self.forced {
            _ if !may_use_rdma => Split::default(),
            Some(Method::Get) => Split::new(len, false),
            Some(method) => Split::new(0, method == Method::Put),
            None => endpoint.split(peer, len),
        };
        let mut end = len;
        if let Some(key) = receiving.key.filter(|_| split.get > 0) {
            let step = FIRST_STEP.max((receiving.wanted() - len).saturating_mul(3));
            end -= if split.is_provisional { step.min(split.get) } else { split.get };
            let mut at = end;
            while at < len {
                let into = receiving.buffer.block(at..len);
                endpoint.queue_rdma(peer, wire::op(wire::ACK, receive), at, Rdma::Get(into, key.at(at)));
                at += into.capacity();
            }
        }
        receiving.timed = if split.is_timed { len } else { 0 };
        receiving.unplanned = if split.is_provisional && end < len { end } else { 0 };
        let asked = end - receiving.unplanned;
        receiving.fetching -= asked;
        receiving.expected += asked;
        if split.put && asked > 0 {
            receiving.pipeline = Pipeline::new(0..asked);
        }
        Ack { send, receive, settled: 0, start: 0, end: if split.put { 0 } else { asked }, key: None }
    }

    /// Closes the chunks that are full, asks for more, and ends the receive if its bytes add up.
    pub fn advance_receive<C: Completion>(
        requests: &mut Requests<C>,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        receive: RequestId,
    ) {
        let Some(receiving) = requests.receiving(peer, receive) else { return };
        receiving.pipeline.close(false, |key| endpoint.deregister(peer, key));
        while endpoint.peers()[peer].is_up()
            && let Some(range) = receiving.pipeline.next_range(endpoint.peers()[peer].limits().rdma)
        {
            let region = receiving.buffer.block(range.clone());
            let range = range.start..range.start + region.capacity();
            let key = endpoint.register(peer, Exposed::Writable(region));
            let ack = Ack { send: receiving.send, receive, settled: 0, start: range.start, end: range.end, key };
            // The first bytes are on their way while the next chunk is registered.
            endpoint.send_control(peer, Control::Ack(ack).encode());
            receiving.pipeline.open(range, key);
        }
        if receiving.expected == 0 && receiving.fetching == 0 {
            if receiving.timed > 0 {
                endpoint.arrived(peer, receiving.timed);
            }
            let status = receiving.status;
            requests.complete(receive, status);
        }
    }

    /// Takes in an `ACK`. `None` if it does not fit the send.
    pub fn on_ack<C: Completion>(
        requests: &mut Requests<C>,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        Ack { send, receive, settled, start, end, key }: Ack,
    ) -> Option<()> {
        let sending = requests.sending(peer, send)?;
        matches!(sending.stage, Stage::Offered | Stage::Cancelling | Stage::Matched).then_some(())?;
        let len = end.checked_sub(start)?;
        // A callback serves its bytes in order.
        let is_in_order = !sending.buffer.has_callback() || len == 0 || start == sending.asked_through;
        (is_in_order && end <= sending.buffer.len()).then_some(())?;
        sending.unasked = sending.unasked.checked_sub(settled + len)?;
        sending.moving += len;
        sending.stage = Stage::Matched;
        if len > 0 {
            sending.receive = Some(receive);
            sending.asked_through = end;
            if let Some(key) = key.filter(|_| sending.buffer.is_direct()) {
                let mut at = start;
                while at < end {
                    let from = sending.buffer.block(at..end);
                    endpoint.queue_rdma(peer, wire::op(wire::FIN, send), at, Rdma::Put(from, key.at(at - start)));
                    at += from.bytes().len();
                }
            } else {
                endpoint.queue_fragments(peer, wire::op(wire::FRAG, send), start..end);
            }
        }
        Self::count_sent(requests, endpoint, peer, send, 0);
        Some(())
    }

    /// Sends the start of `range` in a `FRAG`, and returns how much that is.
    pub fn send_fragment<C: Completion>(
        &mut self,
        requests: &mut Requests<C>,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        send: RequestId,
        range: Range<usize>,
    ) -> Result<usize, Full> {
        let is_async = requests.is_async;
        let sending = requests.sending(peer, send).expect("a send outlives its transfers");
        if is_async && sending.buffer.has_callback() {
            return Err(Full);
        }
        let most = range.len().min(endpoint.peers()[peer].limits().fragment);
        let header = wire::encode_fragment(sending.receive.expect("it has asked"), range.start);
        let payload = sending.buffer.fragment(range.start..range.start + most);
        let len = payload.remaining();
        endpoint.send(peer, &header, payload)?;
        self.totals.copy_bytes += len as u64;
        Self::count_sent(requests, endpoint, peer, send, len);
        Ok(len)
    }

    /// A PUT of `range` has ended. If it has not `moved` the bytes, they are copied.
    pub fn on_put<C: Completion>(
        &mut self,
        requests: &mut Requests<C>,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        send: RequestId,
        range: Range<usize>,
        moved: bool,
    ) {
        if !moved {
            return endpoint.queue_fragments(peer, wire::op(wire::FRAG, send), range);
        }
        let receive = requests.sending(peer, send).and_then(|it| it.receive).expect("a send outlives its transfers");
        endpoint.send_control(peer, Control::Fin { receive, offset: range.start, bytes: range.len() }.encode());
        self.totals.put_bytes += range.len() as u64;
        Self::count_sent(requests, endpoint, peer, send, range.len());
    }

    /// A GET of `range` has ended. If it has not `moved` the bytes, the sender is asked for them.
    pub fn on_get<C: Completion>(
        &mut self,
        requests: &mut Requests<C>,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        receive: RequestId,
        range: Range<usize>,
        moved: bool,
    ) {
        let receiving = requests.receiving(peer, receive).expect("a receive outlives its transfers");
        receiving.fetching -= range.len();
        let ack = if moved {
            self.totals.get_bytes += range.len() as u64;
            Ack::settling(receiving.send, range.len())
        } else {
            receiving.expected += range.len();
            Ack { send: receiving.send, receive, settled: 0, start: range.start, end: range.end, key: None }
        };
        endpoint.send_control(peer, Control::Ack(ack).encode());
        if receiving.unplanned > 0 && receiving.fetching == receiving.unplanned {
            let ack = self.plan(receiving, endpoint, receive, true);
            if ack.end > 0 {
                endpoint.send_control(peer, Control::Ack(ack).encode());
            }
        }
        Self::advance_receive(requests, endpoint, peer, receive);
    }

    /// Counts `len` bytes of a matched send as gone, and ends it if they add up.
    fn count_sent<C: Completion>(
        requests: &mut Requests<C>,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        send: RequestId,
        len: usize,
    ) {
        let sending = requests.sending(peer, send).expect("a send outlives its transfers");
        sending.moving -= len;
        if sending.moving > 0 || sending.unasked > 0 {
            return;
        }
        if sending.receive.is_none() {
            // The peer has read all of it, so no frame of ours is outstanding.
            return Self::end_send(requests, endpoint, peer, send, Outcome::Done);
        }
        if let Some(key) = sending.key.take() {
            endpoint.deregister(peer, key);
        }
        requests.complete_when_sent(endpoint, peer, send);
    }

    /// Ends any send, and its registration if it has one.
    pub fn end_send<C: Completion>(
        requests: &mut Requests<C>,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        send: RequestId,
        outcome: Outcome,
    ) {
        if let Some(key) = requests.sending(peer, send).and_then(|sending| sending.key.take()) {
            endpoint.deregister(peer, key);
        }
        requests.complete_send(peer, send, outcome);
    }

    /// Takes in a `FIN`. `None` if it does not fit the receive.
    pub fn on_fin<C: Completion>(
        requests: &mut Requests<C>,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        receive: RequestId,
        range: Range<usize>,
    ) -> Option<()> {
        let receiving = requests.receiving(peer, receive).filter(|it| it.pipeline.is_registered_at(range.start))?;
        receiving.pipeline.announce(range.start, range.len(), receiving.expected)?;
        receiving.expected -= range.len();
        Self::advance_receive(requests, endpoint, peer, receive);
        Some(())
    }

    /// Takes in the start of a `FRAG`. `None` if it does not fit the receive.
    pub fn on_fragment<C: Completion>(
        &mut self,
        requests: &mut Requests<C>,
        peers: &mut Peers,
        peer: PeerId,
        frame: Frame<'_>,
    ) -> Option<Flow> {
        let (receive, offset) = wire::decode_fragment(frame.header)?;
        let is_async = requests.is_async;
        let receiving = requests.receiving(peer, receive)?;
        if is_async && receiving.buffer.has_callback() {
            return Some(Flow::Leave);
        }
        let len = frame.payload.len() + frame.rest;
        // A callback takes its bytes in order.
        let is_in_order = !receiving.buffer.has_callback() || offset + receiving.expected == receiving.wanted();
        (is_in_order && len > 0 && offset + len <= receiving.wanted()).then_some(())?;
        if receiving.pipeline.announce(offset, len, receiving.expected)? {
            peers.defer(peer, wire::op(wire::FRAG, receive));
        }
        self.partial.insert(peer, (receive, offset..offset + len));
        Some(self.on_more(requests, peers, peer, frame.payload))
    }

    /// Takes in the next bytes of `peer`'s current `FRAG`.
    pub fn on_more<C: Completion>(
        &mut self,
        requests: &mut Requests<C>,
        peers: &mut Peers,
        peer: PeerId,
        bytes: &[u8],
    ) -> Flow {
        let (receive, range) = &self.partial[&peer];
        let is_async = requests.is_async;
        let receiving = requests.receiving(peer, *receive).expect("a receive outlives its frames");
        if is_async && receiving.buffer.has_callback() {
            return Flow::Leave;
        }
        let is_beyond_cache = receiving.wanted() >= BEYOND_CACHE_LEN;
        match &mut receiving.buffer {
            ReceiveBuffer::Contiguous(region) if is_beyond_cache => region.stream(range.start, bytes),
            buffer => buffer.write(range.start, bytes),
        }
        self.on_landed(requests, peers, peer, bytes.len())
    }

    /// Where those bytes belong, if that is a direct buffer.
    pub fn landing<C: Completion>(&self, requests: &mut Requests<C>, peer: PeerId) -> Option<RegionMut> {
        let (receive, range) = &self.partial[&peer];
        requests.receiving(peer, *receive)?.landing(range)
    }

    /// `len` of them are in the buffer.
    pub fn on_landed<C: Completion>(
        &mut self,
        requests: &mut Requests<C>,
        peers: &mut Peers,
        peer: PeerId,
        len: usize,
    ) -> Flow {
        let (receive, range) = self.partial.get_mut(&peer).expect("a frame has begun");
        let receiving = requests.receiving(peer, *receive).expect("a receive outlives its frames");
        range.start += len;
        receiving.expected -= len;
        if receiving.expected > 0 {
            // The peer may be waiting for our own fragments, and would idle while we read on.
            return if range.start == range.end && peers.has_backlog() { Flow::Stop } else { Flow::Continue };
        }
        peers.defer(peer, wire::op(wire::FRAG, *receive));
        Flow::Stop
    }
}
