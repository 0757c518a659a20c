//! The poll. It has three steps:
//!
//! 1. The transport is polled. Data frames go straight to their protocol, and all else is queued as events.
//! 2. The events are handled, in order.
//! 3. Each backlog sends what it can.

use estafet_btl::{
    Armed, Failure, Flow, Frame, Full, Identity, Limits, Payload, PeerId, RegionMut, Sink, Started, Transport,
};
use slab::Slab;

use crate::backlog::{Backlog, Control, Transfer};
use crate::endpoint::{Endpoint, InFlight};
use crate::header::Header;
use crate::peers::{Event, JobId, Member, PeerState, Peers, SendControl};
use crate::protocol::{Protocol, Violation};
use crate::wire::{OWN_KIND, OwnFrame};

/// After moving this many bytes for one peer, a poll turns to the others and to what has arrived.
const BYTES_PER_TURN: usize = 128 << 10;
/// The `partial_kind` of a frame that was a violation, and whose payload is dropped.
const REJECTED: u8 = u8::MAX;

/// The transport's sink.
struct Dispatcher<'a, P> {
    protocol: &'a mut P,
    peers: &'a mut Peers,
    in_flight: &'a mut Slab<InFlight>,
    hello: &'a Option<Header>,
    links: &'a mut u64,
}

impl<P: Protocol> Dispatcher<'_, P> {
    #[inline(always)]
    fn data_frame(&mut self, peer: PeerId, frame: Frame<'_>) -> Flow {
        if frame.rest > 0 {
            self.set_partial_kind(peer, frame.kind);
        }
        match self.protocol.on_data(self.peers, peer, frame) {
            Ok(flow) => flow,
            Err(violation) => self.reject(peer, violation),
        }
    }

    /// It takes the frame in parts, so that the fast path need not lay it out in memory.
    #[inline(never)]
    fn other_frame(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: &[u8], rest: usize) -> Flow {
        let Some(link) = self.peers.link(peer) else { return Flow::Stop };
        if P::is_data(kind) {
            // It may not overtake the control frames before it, which are handled when the transport returns.
            let frame = Frame { kind, header, payload, rest };
            return if link.has_queued_frames { Flow::Leave } else { self.data_frame(peer, frame) };
        }
        let is_known = P::owns(kind) || kind == OWN_KIND;
        let Some(copy) = Header::copied(kind, header).filter(|_| is_known && payload.len() + rest == 0) else {
            return self.reject(peer, "a malformed frame");
        };
        link.has_queued_frames = true;
        self.peers.events.push_back((peer, Event::Frame(copy)));
        Flow::Continue
    }

    #[cold]
    fn reject(&mut self, peer: PeerId, violation: Violation) -> Flow {
        self.set_partial_kind(peer, REJECTED);
        self.peers.events.push_back((peer, Event::Violation(violation)));
        Flow::Stop
    }

    fn set_partial_kind(&mut self, peer: PeerId, kind: u8) {
        if let Some(link) = self.peers.link(peer) {
            link.partial_kind = kind;
        }
    }

    fn partial_kind(&mut self, peer: PeerId) -> Option<u8> {
        Some(self.peers.link(peer)?.partial_kind).filter(|&kind| kind != REJECTED)
    }
}

impl<P: Protocol> Sink for Dispatcher<'_, P> {
    fn connected(&mut self, identity: Identity, name: &str, limits: Limits) -> Option<PeerId> {
        let peer = self.peers.identify(identity, name, || PeerState::Connecting);
        let state = &mut self.peers.get_mut(peer).state;
        matches!(state, PeerState::Idle(_) | PeerState::Connecting).then_some(())?;
        *state = PeerState::Up;
        self.peers.link(peer)?.limits = limits;
        *self.links += 1;
        if let Some(hello) = *self.hello {
            self.peers.backlog(peer)?.control.push_front(Control::Frame(hello));
        }
        self.protocol.on_connected(self.peers, peer);
        Some(peer)
    }

    #[inline(always)]
    fn frame(&mut self, peer: PeerId, frame: Frame<'_>) -> Flow {
        if P::is_data(frame.kind) && self.peers.events.is_empty() {
            return self.data_frame(peer, frame);
        }
        self.other_frame(peer, frame.kind, frame.header, frame.payload, frame.rest)
    }

    fn more(&mut self, peer: PeerId, bytes: &[u8]) -> Flow {
        let Some(kind) = self.partial_kind(peer) else { return Flow::Continue };
        self.protocol.on_more(self.peers, peer, kind, bytes).unwrap_or_else(|violation| self.reject(peer, violation))
    }

    fn landing(&mut self, peer: PeerId) -> Option<RegionMut> {
        let kind = self.partial_kind(peer)?;
        self.protocol.landing(peer, kind)
    }

    fn landed(&mut self, peer: PeerId, len: usize) {
        if let Some(kind) = self.partial_kind(peer) {
            self.protocol.on_landed(self.peers, peer, kind, len);
        }
    }

    fn rdma_done(&mut self, ticket: usize, succeeded: bool) {
        let InFlight { peer, op, range } = self.in_flight.remove(ticket);
        let event = match range {
            Some(range) => Event::RdmaDone { op, range, succeeded },
            None if succeeded => Event::Flushed(op),
            None => Event::FlushRefused(op),
        };
        self.peers.events.push_back((peer, event));
    }

    fn lost(&mut self, peer: PeerId, failure: Failure) {
        self.in_flight.retain(|_, it| it.peer != peer);
        self.peers.lose(peer, failure);
    }
}

impl<T: Transport> Endpoint<T> {
    /// Takes in what has arrived and sends what is queued. Says whether there was anything.
    #[inline(always)]
    pub fn poll(&mut self, protocol: &mut impl Protocol) -> bool {
        let Self { transport, peers, in_flight, hello, links, .. } = self;
        transport.poll(&mut Dispatcher { protocol, peers, in_flight, hello, links }) | self.progress(protocol)
    }

    /// The last two steps of a poll. Staged frames are flushed too.
    #[inline(always)]
    pub fn progress(&mut self, protocol: &mut impl Protocol) -> bool {
        self.peers.has_work() && self.do_work(protocol)
    }

    /// Prepares for sleep. Another thread may have queued work since the last poll, so that is tried first.
    pub fn arm(&mut self, protocol: &mut impl Protocol) -> Armed {
        if self.progress(protocol) {
            return Armed::Busy;
        }
        let armed = self.transport.arm();
        // Arming may have flushed.
        if self.report_all_sent(protocol) { Armed::Busy } else { armed }
    }

    #[inline(never)]
    fn do_work(&mut self, protocol: &mut impl Protocol) -> bool {
        self.is_polling = true;
        let mut active = self.handle_events(protocol);
        // A handler may list more peers meanwhile.
        let mut next = 0;
        while let Some(&peer) = self.peers.busy.get(next) {
            active |= self.peers[peer].is_up() && self.serve(peer, protocol);
            next += 1;
        }
        active |= self.handle_events(protocol);
        if !self.peers.busy.is_empty() {
            self.transport.flush();
            active |= self.report_all_sent(protocol);
            self.peers.drop_idle();
        }
        self.is_polling = false;
        active
    }

    fn handle_events(&mut self, protocol: &mut impl Protocol) -> bool {
        let any = !self.peers.events.is_empty();
        while let Some((peer, event)) = self.peers.events.pop_front() {
            match event {
                Event::Frame(header) => {
                    if let Some(link) = self.peers.link(peer) {
                        link.has_queued_frames = false;
                    }
                    let handled = match header.kind() {
                        OWN_KIND => self.on_own_frame(peer, header.bytes(), protocol).ok_or("a malformed frame"),
                        kind => protocol.on_control(self, peer, kind, header.bytes()),
                    };
                    if let Err(violation) = handled {
                        self.sever(peer, violation);
                    }
                }
                Event::Deferred(op) => protocol.on_deferred(self, peer, op),
                Event::RdmaDone { op, range, succeeded } => protocol.on_rdma(self, peer, op, range, succeeded),
                Event::Flushed(op) => protocol.on_flushed(self, peer, op),
                Event::FlushRefused(op) => self.flush_frames(peer, op),
                Event::Violation(violation) => self.sever(peer, violation),
                Event::Lost => {
                    self.flushes.retain(|_, (with, _)| *with != peer);
                    protocol.on_lost(self, peer);
                }
            }
        }
        any
    }

    /// Gives up on `peer`. Its operations end when the transport reports it lost.
    #[cold]
    pub fn sever(&mut self, peer: PeerId, violation: Violation) {
        if let Some(transport) = self.if_up(peer) {
            transport.sever(peer, Failure::protocol(violation));
        }
    }

    fn on_own_frame(&mut self, peer: PeerId, header: &[u8], protocol: &mut impl Protocol) -> Option<()> {
        match OwnFrame::decode(header)? {
            OwnFrame::Hello { rank, job, job_name } => {
                self.peers.set_member(peer, Member { job: JobId(job), rank }, job_name);
            }
            OwnFrame::Flush(ticket) => self.send_control(peer, OwnFrame::Flushed(ticket).encode()),
            OwnFrame::Flushed(ticket) => {
                let &(_, op) = self.flushes.get(ticket as usize).filter(|(with, _)| *with == peer)?;
                self.flushes.remove(ticket as usize);
                protocol.on_flushed(self, peer, op);
            }
        }
        Some(())
    }

    /// The backlog of a peer that is up. Only a transport's poll can change that.
    fn backlog_of(&mut self, peer: PeerId) -> &mut Backlog {
        &mut self.peers.link(peer).expect("the peer is up").backlog
    }

    /// Sends what it can of one backlog, and says whether that was anything.
    fn serve(&mut self, peer: PeerId, protocol: &mut impl Protocol) -> bool {
        let mut active = self.send_queued_control(peer, protocol);
        while let Some(&op) = self.backlog_of(peer).pending.front()
            && protocol.resume(self, peer, op).is_ok()
        {
            self.backlog_of(peer).pending.pop_front();
            active = true;
        }
        let mut moved = 0;
        while moved < BYTES_PER_TURN
            && let Some(mut transfer) = self.backlog_of(peer).bulk.pop_front()
        {
            let result = self.advance(peer, &mut transfer, protocol);
            if result.is_err() || !transfer.range.is_empty() {
                self.backlog_of(peer).bulk.push_front(transfer);
            }
            let Ok(len) = result else { break };
            moved += len;
            active = true;
        }
        active
    }

    fn send_queued_control(&mut self, peer: PeerId, protocol: &mut impl Protocol) -> bool {
        let mut any = false;
        while let Some(control) = self.backlog_of(peer).control.pop_front() {
            match control {
                Control::Frame(header) if self.send(peer, &header, Payload::NONE).is_err() => {
                    self.backlog_of(peer).control.push_front(control);
                    break;
                }
                Control::Frame(_) => {}
                Control::WhenSent(op) if self.backlog_of(peer).is_staged => {
                    let end = self.transport.staged(peer).end;
                    self.backlog_of(peer).unsent.push_back((end, op));
                }
                Control::WhenSent(op) => protocol.on_sent(peer, op),
            }
            any = true;
        }
        any
    }

    /// Moves the next piece of `transfer`, takes that off its range, and returns its length.
    fn advance(&mut self, peer: PeerId, transfer: &mut Transfer, protocol: &mut impl Protocol) -> Result<usize, Full> {
        let Transfer { op, range, rdma } = transfer;
        let Some(rest) = rdma else {
            let len = protocol.send_fragment(self, peer, *op, range.clone())?;
            range.start += len;
            return Ok(len);
        };
        let len = range.len().min(self.peers[peer].limits().rdma);
        let mut piece = range.start..range.start + len;
        let started = self.transport.rdma(peer, rest.part(0..len), self.in_flight.vacant_key());
        match started {
            Started::Full => return Err(Full),
            Started::Refused => piece.end = range.end,
            Started::Done | Started::Pending => *rest = rest.part(len..range.len()),
        }
        range.start = piece.end;
        if started == Started::Pending {
            // The next piece is registered and started while this one is on its way.
            self.in_flight.insert(InFlight { peer, op: *op, range: Some(piece) });
        } else {
            protocol.on_rdma(self, peer, *op, piece, started == Started::Done);
        }
        Ok(len)
    }

    /// Reports the operations whose staged frames have left, and says whether there were any.
    fn report_all_sent(&mut self, protocol: &mut impl Protocol) -> bool {
        let mut any = false;
        for at in 0..self.peers.busy.len() {
            let peer = self.peers.busy[at];
            let Some(link) = self.peers.link(peer).filter(|link| link.backlog.is_staged) else { continue };
            let staged = self.transport.staged(peer);
            let is_sent = |(end, _): &mut (u64, _)| staged.is_empty() || *end <= staged.start;
            while let Some((_, op)) = link.backlog.unsent.pop_front_if(is_sent) {
                protocol.on_sent(peer, op);
                any = true;
            }
            link.backlog.is_staged = !staged.is_empty();
        }
        any
    }
}
