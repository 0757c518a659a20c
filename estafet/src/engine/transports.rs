//! All transports as one. Dispatch is static, so the fast path inlines down to the ring.

use std::os::fd::BorrowedFd;

use estafet_btl::{
    Address, Armed, Exposed, Failure, Frame, Full, Payload, PeerId, Rdma, RemoteKey, SelfBtl, Sink, Split, Started,
    Transport,
};
use estafet_btl_sm::{Presence, SmBtl};
use estafet_mca::Settings;
use estafet_progress::Duty;

use super::settings::BTL;
use crate::Error;

const BUILT: [&str; 2] = ["self", "sm"];

/// The transports of one endpoint.
pub struct Transports {
    own: SelfBtl,
    sm: Option<SmBtl>,
}

/// Evaluates `$call` with `$btl` bound to the transport that serves `$peer`.
macro_rules! route {
    ($self:ident, $peer:ident, $btl:ident => $call:expr) => {
        match &mut $self.sm {
            Some($btl) if $peer != Self::SELF => $call,
            _ => {
                std::hint::cold_path();
                let $btl = &mut $self.own;
                $call
            }
        }
    };
}

impl Transports {
    /// An endpoint's number for itself.
    pub const SELF: PeerId = PeerId(0);

    pub(super) fn open(settings: &Settings, own: &mut Address) -> Result<(Self, Vec<Box<dyn Duty>>), Error> {
        let selection = settings.get(&BTL);
        if let Some(missing) = selection.required().iter().find(|name| !BUILT.contains(name)) {
            return Err(Error::Parameter(format!(
                "btl asks for {missing}, and this release has only {}",
                BUILT.join(" and ")
            )));
        }
        let (sm, switchboard) = selection.allows("sm").then(|| SmBtl::open(settings, own)).transpose()?.unzip();
        let duties = switchboard.into_iter().map(|duty| Box::new(duty) as Box<dyn Duty>).collect();
        Ok((Self { own: SelfBtl::new(settings, own), sm }, duties))
    }

    pub(super) fn names(&self) -> String {
        BUILT[..1 + usize::from(self.sm.is_some())].join(",")
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sm.iter().map(SmBtl::descriptor)
    }

    pub(super) fn presence(&self) -> Option<Presence> {
        self.sm.as_ref().map(SmBtl::presence)
    }

    pub(super) fn set_crowded(&mut self, crowded: bool) {
        self.sm.iter_mut().for_each(|sm| sm.set_crowded(crowded));
    }
}

impl Transport for Transports {
    fn add_peer(&mut self, peer: PeerId, address: &Address) -> Result<(), Failure> {
        route!(self, peer, btl => btl.add_peer(peer, address))
    }

    fn connect(&mut self, peer: PeerId) {
        route!(self, peer, btl => btl.connect(peer));
    }

    #[inline(always)]
    fn send(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        route!(self, peer, btl => btl.send(peer, kind, header, payload))
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let local = match &mut self.sm {
            Some(sm) => sm.poll(sink),
            None => false,
        };
        local | self.own.poll(sink)
    }

    #[inline(always)]
    fn take_next<T>(&mut self, peer: PeerId, spins: u32, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        route!(self, peer, btl => btl.take_next(peer, spins, take))
    }

    fn split(&mut self, peer: PeerId, len: usize) -> Split {
        route!(self, peer, btl => btl.split(peer, len))
    }

    fn register(&mut self, peer: PeerId, memory: Exposed) -> Option<RemoteKey> {
        route!(self, peer, btl => btl.register(peer, memory))
    }

    fn deregister(&mut self, peer: PeerId, key: RemoteKey) {
        route!(self, peer, btl => btl.deregister(peer, key));
    }

    fn rdma(&mut self, peer: PeerId, operation: Rdma, ticket: usize) -> Started {
        route!(self, peer, btl => btl.rdma(peer, operation, ticket))
    }

    fn sever(&mut self, peer: PeerId, failure: Failure) {
        route!(self, peer, btl => btl.sever(peer, failure));
    }

    fn arm(&mut self) -> Armed {
        self.sm.iter_mut().map(SmBtl::arm).fold(self.own.arm(), Armed::min)
    }

    fn disarm(&mut self) {
        self.sm.iter_mut().for_each(SmBtl::disarm);
    }

    fn close(&mut self) {
        self.sm.iter_mut().for_each(SmBtl::close);
        self.own.close();
    }
}
