//! What an endpoint calls in the protocols above it.

use std::ops::Range;

use estafet_btl::{Flow, Frame, Full, PeerId, RegionMut, Transport};

use crate::backlog::Op;
use crate::endpoint::Endpoint;
use crate::peers::Peers;

/// What a peer has sent that no correct one does, as the rest of "it has sent …". The endpoint gives up on that peer.
pub type Violation = &'static str;

/// A layer that sends and handles active messages, such as the PML.
///
/// A *data frame* is handled inside the transport's poll, where its payload lies, so its handler can only queue
/// replies. A *control frame* has no payload. It is handled as soon as that poll returns, with the whole endpoint.
/// A peer's frames of both sorts are handled in the order in which they were sent.
#[expect(unused_variables, reason = "a protocol implements only what it uses")]
pub trait Protocol {
    /// Whether frames and [`Op`]s of this kind are its own.
    fn owns(kind: u8) -> bool;

    /// Whether they are its own, and data frames.
    fn is_data(kind: u8) -> bool;

    /// A link has come up. Its frames may follow in the same poll.
    fn on_connected(&mut self, peers: &mut Peers, peer: PeerId) {}

    /// A data frame begins.
    fn on_data(&mut self, peers: &mut Peers, peer: PeerId, frame: Frame<'_>) -> Result<Flow, Violation>;

    /// The next bytes of the payload of `peer`'s current frame, which is of this `kind`.
    fn on_more(&mut self, peers: &mut Peers, peer: PeerId, kind: u8, bytes: &[u8]) -> Result<Flow, Violation>;

    /// Where those bytes belong, if the transport may put them there itself.
    fn landing(&mut self, peer: PeerId, kind: u8) -> Option<RegionMut> {
        None
    }

    /// The first `len` bytes of the landing have been written.
    fn on_landed(&mut self, peers: &mut Peers, peer: PeerId, kind: u8, len: usize) {}

    /// A control frame has arrived.
    fn on_control(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        kind: u8,
        header: &[u8],
    ) -> Result<(), Violation>;

    /// Follows [`Peers::defer`].
    fn on_deferred(&mut self, endpoint: &mut Endpoint<impl Transport>, peer: PeerId, op: Op) {}

    /// Follows [`Endpoint::queue`]: sends the operation's first frame, if there is room.
    fn resume(&mut self, endpoint: &mut Endpoint<impl Transport>, peer: PeerId, op: Op) -> Result<(), Full> {
        Ok(())
    }

    /// Follows [`Endpoint::queue_fragments`]: sends one frame with the start of `range`, and returns how much that is.
    fn send_fragment(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        op: Op,
        range: Range<usize>,
    ) -> Result<usize, Full> {
        Ok(range.len())
    }

    /// Follows [`Endpoint::queue_rdma`]: this `range` has moved, or else has to be sent in frames.
    fn on_rdma(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        op: Op,
        range: Range<usize>,
        moved: bool,
    ) {
    }

    /// Follows [`Endpoint::when_sent`].
    fn on_sent(&mut self, peer: PeerId, op: Op) {}

    /// Follows [`Endpoint::flush_rdma`] and [`Endpoint::flush_frames`].
    fn on_flushed(&mut self, endpoint: &mut Endpoint<impl Transport>, peer: PeerId, op: Op) {}

    /// `peer` is lost, and nothing else will be called for it. This is called again if the launcher then reports that
    /// a peer which was out of reach has died.
    fn on_lost(&mut self, endpoint: &mut Endpoint<impl Transport>, peer: PeerId);
}

/// Evaluates `$call` on the member of a pair that owns `$kind`.
macro_rules! owner {
    ($pair:ident, $kind:expr, $($call:tt)*) => {
        if A::owns($kind) { $pair.0.$($call)* } else { $pair.1.$($call)* }
    };
}

/// Two protocols over one endpoint. They own different kinds.
impl<A: Protocol, B: Protocol> Protocol for (&mut A, &mut B) {
    #[inline(always)]
    fn owns(kind: u8) -> bool {
        A::owns(kind) || B::owns(kind)
    }

    #[inline(always)]
    fn is_data(kind: u8) -> bool {
        A::is_data(kind) || B::is_data(kind)
    }

    fn on_connected(&mut self, peers: &mut Peers, peer: PeerId) {
        self.0.on_connected(peers, peer);
        self.1.on_connected(peers, peer);
    }

    #[inline(always)]
    fn on_data(&mut self, peers: &mut Peers, peer: PeerId, frame: Frame<'_>) -> Result<Flow, Violation> {
        owner!(self, frame.kind, on_data(peers, peer, frame))
    }

    fn on_more(&mut self, peers: &mut Peers, peer: PeerId, kind: u8, bytes: &[u8]) -> Result<Flow, Violation> {
        owner!(self, kind, on_more(peers, peer, kind, bytes))
    }

    fn landing(&mut self, peer: PeerId, kind: u8) -> Option<RegionMut> {
        owner!(self, kind, landing(peer, kind))
    }

    fn on_landed(&mut self, peers: &mut Peers, peer: PeerId, kind: u8, len: usize) {
        owner!(self, kind, on_landed(peers, peer, kind, len));
    }

    fn on_control(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        kind: u8,
        header: &[u8],
    ) -> Result<(), Violation> {
        owner!(self, kind, on_control(endpoint, peer, kind, header))
    }

    fn on_deferred(&mut self, endpoint: &mut Endpoint<impl Transport>, peer: PeerId, op: Op) {
        owner!(self, op.kind, on_deferred(endpoint, peer, op));
    }

    fn resume(&mut self, endpoint: &mut Endpoint<impl Transport>, peer: PeerId, op: Op) -> Result<(), Full> {
        owner!(self, op.kind, resume(endpoint, peer, op))
    }

    fn send_fragment(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        op: Op,
        range: Range<usize>,
    ) -> Result<usize, Full> {
        owner!(self, op.kind, send_fragment(endpoint, peer, op, range))
    }

    fn on_rdma(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        op: Op,
        range: Range<usize>,
        moved: bool,
    ) {
        owner!(self, op.kind, on_rdma(endpoint, peer, op, range, moved));
    }

    fn on_sent(&mut self, peer: PeerId, op: Op) {
        owner!(self, op.kind, on_sent(peer, op));
    }

    fn on_flushed(&mut self, endpoint: &mut Endpoint<impl Transport>, peer: PeerId, op: Op) {
        owner!(self, op.kind, on_flushed(endpoint, peer, op));
    }

    fn on_lost(&mut self, endpoint: &mut Endpoint<impl Transport>, peer: PeerId) {
        self.0.on_lost(endpoint, peer);
        self.1.on_lost(endpoint, peer);
    }
}
