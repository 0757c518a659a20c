//! All transports as one. Dispatch to the built-in ones is static, so the fast path inlines down to the ring.

use std::os::fd::BorrowedFd;

use estafet_btl::{
    Address, Armed, Exposed, Failure, Frame, Full, Payload, PeerId, Pinning, Rdma, RemoteKey, SelfBtl, Sink, Split,
    Started, Transport,
};
use estafet_btl_sm::{Presence, SmBtl};
use estafet_btl_tcp::{Staging, TcpBtl};
use estafet_btl_verbs::VerbsBtl;
use estafet_mca::Settings;
use estafet_progress::Duty;

use super::added::{Added, Addition};
use super::explainer::Explainer;
use super::fallback::{Fallback, has_port};
use super::opening::Opening;
use super::routes::{Menu, Routed, Routes, Search, Via};
use super::settings::VERBOSE;
use crate::Error;

/// The transports of one endpoint.
pub struct Transports {
    own: SelfBtl,
    sm: Option<SmBtl>,
    verbs: Option<Box<VerbsBtl>>,
    added: Vec<Added>,
    tcp: Option<TcpBtl>,
    menu: Menu,
    routes: Routes,
    address: Address,
}

/// Evaluates `$call` with `$btl` bound to the transport `$via`, which is open.
macro_rules! on {
    ($self:ident, $via:expr, $btl:ident => $call:expr) => {
        match ($via, $self) {
            (Some(Via::Own), Self { own: $btl, .. }) => $call,
            (Some(Via::Sm), Self { sm: Some($btl), .. }) => $call,
            (Some(Via::Verbs), Self { verbs: Some($btl), .. }) => $call,
            (Some(Via::Tcp), Self { tcp: Some($btl), .. }) => $call,
            (Some(Via::Added(index)), Self { added, .. }) => {
                let $btl = &mut added[usize::from(index)];
                $call
            }
            _ => unreachable!("a peer that is dialled or connected has a route"),
        }
    };
}

/// Evaluates `$call` with `$btl` bound to each transport that is open, and `$via` to its name.
macro_rules! each {
    ($self:ident, $via:pat, $btl:ident => $call:expr) => {
        if let ($via, Some($btl)) = (Via::Sm, &mut $self.sm) {
            $call;
        }
        if let ($via, Some($btl)) = (Via::Verbs, &mut $self.verbs) {
            $call;
        }
        for ($via, $btl) in (0..).map(Via::Added).zip(&mut $self.added) {
            $call;
        }
        if let ($via, Some($btl)) = (Via::Tcp, &mut $self.tcp) {
            $call;
        }
        let ($via, $btl) = (Via::Own, &mut $self.own);
        $call;
    };
}

impl Transports {
    /// An endpoint's number for itself.
    pub const SELF: PeerId = PeerId(0);

    pub(super) fn open(
        settings: &Settings,
        own: &mut Address,
        ranks: usize,
        additions: &[Addition],
    ) -> Result<(Self, Vec<Box<dyn Duty>>), Error> {
        let mut opening = Opening::new(settings, own);
        let sm = opening.with_duty(estafet_btl_sm::NAME, SmBtl::open)?;
        let (opened, added) = opening.added(additions)?;
        let verbs = opening.verbs()?;
        let tcp = opening.with_duty(estafet_btl_tcp::NAME, |settings, own| TcpBtl::open(settings, own, ranks))?;
        let Opening { own, duties, absences, .. } = opening;
        let explainer = (settings.get(&VERBOSE) > 0).then(|| Box::new(Explainer::new(absences)));
        let (menu, routes) = (Menu::new(&opened), Routes::new(Fallback::new(settings, own), explainer));
        Ok((
            Self { own: SelfBtl::new(settings, own), sm, verbs, added, tcp, menu, routes, address: own.clone() },
            duties,
        ))
    }

    /// The name of the transport that serves `peer`, or has last been tried.
    pub(super) fn route(&self, peer: PeerId) -> Option<String> {
        self.routes.of(peer).map(|via| self.menu.name(via).into())
    }

    pub(super) fn names(&self) -> String {
        self.menu.names(&self.address)
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let verbs = self.verbs.as_deref().map(VerbsBtl::descriptor);
        let built_in =
            self.sm.iter().map(SmBtl::descriptor).chain(verbs).chain(self.tcp.iter().map(TcpBtl::descriptor));
        built_in.chain(self.added.iter().map(|added| added.descriptor()))
    }

    pub(super) fn presence(&self) -> Option<Presence> {
        self.sm.as_ref().map(SmBtl::presence)
    }

    pub(super) fn staging(&self) -> Option<Staging> {
        self.tcp.as_ref().map(TcpBtl::staging)
    }

    pub(super) fn set_crowded(&mut self, crowded: bool) {
        self.sm.iter_mut().for_each(|sm| sm.set_crowded(crowded));
    }

    /// Makes this the endpoint that tells of a fallback. Returns whether it should then survey every peer, to see it.
    pub(super) fn speak_for_job(&mut self) -> bool {
        self.routes.fallback.speaks_for_job = true;
        has_port(&self.address)
    }

    pub(super) fn survey(&mut self, address: &Address) {
        self.routes.fallback.survey(&self.menu, &self.address, address);
        self.routes.explainer.iter_mut().for_each(|explainer| explainer.survey(address));
    }

    fn search(&mut self, peer: PeerId, mut search: Search) -> Result<(), Failure> {
        loop {
            let via = search.next(&self.menu, &self.address)?;
            if via == Via::Tcp {
                self.routes.fallback.allow(&self.address, &search)?;
            }
            let this = &mut *self;
            match on!(this, Some(via), btl => btl.connect(peer, &search.address)) {
                Ok(()) => break self.routes.begin(peer, via, search),
                Err(failure) => search.failed(via, failure),
            }
        }
        Ok(())
    }

    #[cold]
    fn follow_up(&mut self, sink: &mut impl Sink) {
        self.routes.has_sequel = false;
        for news in self.routes.explainer.as_mut().map(|it| std::mem::take(&mut it.news)).unwrap_or_default() {
            let this = &mut *self;
            let detail = on!(this, Some(news.via), btl => btl.describe(news.peer));
            self.routes.explainer.as_ref().expect("it had news").tell(&self.menu, &self.address, news, detail);
        }
        for (peer, search) in std::mem::take(&mut self.routes.setbacks) {
            self.search(peer, search).unwrap_or_else(|failure| sink.lost(peer, failure));
        }
    }

    #[inline(never)]
    fn send_by_route(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        on!(self, self.routes.of(peer), btl => btl.send(peer, kind, header, payload))
    }

    #[inline(always)]
    fn note_traffic(tcp: &mut Option<TcpBtl>) {
        tcp.iter_mut().for_each(TcpBtl::stand_back);
    }
}

#[expect(unsafe_code)]
// SAFETY: it passes each call to the transport that serves the peer, and each report back.
unsafe impl Transport for Transports {
    fn connect(&mut self, peer: PeerId, address: &Address) -> Result<(), Failure> {
        self.search(peer, Search::new(address))
    }

    #[inline(always)]
    fn send(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        match &mut self.sm {
            Some(sm) if sm.serves(peer) => sm.send(peer, kind, header, payload),
            _ => {
                std::hint::cold_path();
                self.send_by_route(peer, kind, header, payload)
            }
        }
    }

    #[inline(always)]
    fn flush(&mut self) {
        each!(self, _, btl => btl.flush());
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut active = false;
        each!(self, via, btl => active |= btl.poll(&mut Routed { via, routes: &mut self.routes, sink }));
        if active {
            Self::note_traffic(&mut self.tcp);
            if self.routes.has_sequel {
                self.follow_up(sink);
            }
        }
        active
    }

    #[inline(always)]
    fn take_next<T>(&mut self, peer: PeerId, spins: u32, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        match (&mut self.sm, &mut self.tcp) {
            (Some(sm), tcp) if sm.serves(peer) => {
                Self::note_traffic(tcp);
                sm.take_next(peer, spins, take)
            }
            _ => {
                std::hint::cold_path();
                on!(self, self.routes.of(peer), btl => btl.take_next(peer, spins, take))
            }
        }
    }

    fn is_worth_offering(&mut self, peer: PeerId, len: usize) -> bool {
        on!(self, self.routes.of(peer), btl => btl.is_worth_offering(peer, len))
    }

    fn pinning(&self) -> Pinning {
        self.verbs.iter().map(|verbs| verbs.pinning()).chain(self.added.iter().map(|added| added.pinning())).sum()
    }

    fn split(&mut self, peer: PeerId, len: usize) -> Split {
        on!(self, self.routes.of(peer), btl => btl.split(peer, len))
    }

    fn arrived(&mut self, peer: PeerId, len: usize) {
        on!(self, self.routes.of(peer), btl => btl.arrived(peer, len));
    }

    fn register(&mut self, peer: PeerId, memory: Exposed) -> Option<RemoteKey> {
        on!(self, self.routes.of(peer), btl => btl.register(peer, memory))
    }

    fn deregister(&mut self, peer: PeerId, key: RemoteKey) {
        on!(self, self.routes.of(peer), btl => btl.deregister(peer, key));
    }

    fn rdma(&mut self, peer: PeerId, operation: Rdma, ticket: usize) -> Started {
        on!(self, self.routes.of(peer), btl => btl.rdma(peer, operation, ticket))
    }

    fn sever(&mut self, peer: PeerId, failure: Failure) {
        on!(self, self.routes.of(peer), btl => btl.sever(peer, failure));
    }

    fn arm(&mut self) -> Armed {
        let mut armed = Armed::Soundly;
        each!(self, _, btl => armed = armed.min(btl.arm()));
        armed
    }

    fn disarm(&mut self) {
        each!(self, _, btl => btl.disarm());
    }

    fn close(&mut self) -> Option<PeerId> {
        let mut awaited = None;
        each!(self, _, btl => awaited = btl.close().or(awaited));
        awaited
    }
}
