//! All transports as one. Dispatch to the built-in ones is static, so the fast path inlines down to the ring.

use std::io;
use std::os::fd::BorrowedFd;

use estafet_btl::{
    Address, Armed, Exposed, Failure, Frame, Full, Payload, PeerId, Pinning, Rdma, RemoteKey, SelfBtl, Sink, Split,
    Started, Transport,
};
use estafet_btl_ofi::OfiBtl;
use estafet_btl_sm::{Presence, SmBtl};
use estafet_btl_tcp::{Staging, TcpBtl};
use estafet_btl_verbs::{Absence, VerbsBtl};
use estafet_mca::{Selection, Settings};
use estafet_progress::{Duty, notice};

use super::added::{Added, Addition};
use super::fallback::{EXCUSE, Fallback, has_port};
use super::routes::{Menu, Routed, Routes, Search, Via};
use super::settings::BTL;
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

/// Opens one transport, if it is allowed. One that the user has not asked for by name may be missing.
fn open<T>(
    name: &str,
    selection: &Selection,
    own: &mut Address,
    open: impl FnOnce(&mut Address) -> io::Result<T>,
) -> Result<Option<T>, Error> {
    match selection.allows(name).then(|| open(own)).transpose() {
        Ok(opened) => Ok(opened),
        Err(error) if selection.required().contains(&name) => Err(match error.raw_os_error() {
            Some(_) => error.into(),
            None => Error::Parameter(format!("btl asks for {name}, and {error}")),
        }),
        Err(error) => {
            notice(&own.name, format_args!("{name} cannot be used ({error}); btl=^{name} silences this"));
            Ok(None)
        }
    }
}

fn enlist<T>((transport, duty): (T, impl Duty + 'static), duties: &mut Vec<Box<dyn Duty>>) -> T {
    duties.push(Box::new(duty));
    transport
}

/// The same for verbs, whose absence is news only where it makes a rank use TCP.
fn open_verbs(
    settings: &Settings,
    own: &mut Address,
    duties: &mut Vec<Box<dyn Duty>>,
) -> Result<Option<Box<VerbsBtl>>, Error> {
    let selection = settings.get(&BTL);
    let is_required = selection.required().contains(&estafet_btl_verbs::NAME);
    match selection.allows(estafet_btl_verbs::NAME).then(|| VerbsBtl::open(settings, own)) {
        Some(Ok(opened)) => return Ok(Some(Box::new(enlist(opened, duties)))),
        Some(Err(Absence::Unusable(why))) if !is_required || selection.allows(estafet_btl_tcp::NAME) => {
            own.add_entry(EXCUSE, why.into())
        }
        Some(Err(Absence::NoDevice(why) | Absence::Unusable(why))) if is_required => {
            return Err(Error::Parameter(format!("btl asks for verbs, and {why}")));
        }
        _ => {}
    }
    Ok(None)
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
        let (selection, mut duties) = (settings.get(&BTL), Vec::new());
        let sm = open(estafet_btl_sm::NAME, &selection, own, |own| SmBtl::open(settings, own))?;
        let sm = sm.map(|opened| enlist(opened, &mut duties));
        let verbs = open_verbs(settings, own, &mut duties)?;
        let (mut opened, mut added) = (Vec::new(), Vec::new());
        let wants_ofi = selection.required().contains(&estafet_btl_ofi::NAME) || OfiBtl::has_device();
        for addition in additions.iter().chain(&wants_ofi.then(Addition::of::<OfiBtl>)) {
            if let Some(transport) = open(addition.name, &selection, own, |own| (addition.open)(settings, own))? {
                opened.push(*addition);
                added.push(transport);
            }
        }
        let tcp = open(estafet_btl_tcp::NAME, &selection, own, |own| TcpBtl::open(settings, own, ranks))?;
        let tcp = tcp.map(|opened| enlist(opened, &mut duties));
        let (menu, routes, address) = (Menu::new(&opened), Routes::new(Fallback::new(settings, own)), own.clone());
        Ok((Self { own: SelfBtl::new(settings, own), sm, verbs, added, tcp, menu, routes, address }, duties))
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

    /// Makes this the endpoint that tells of a fallback. Returns whether it should then add every peer, to see it.
    pub(super) fn speak_for_job(&mut self) -> bool {
        self.routes.fallback.speaks_for_job = true;
        has_port(&self.address)
    }

    pub(super) fn survey(&mut self, address: &Address) {
        self.routes.fallback.survey(&self.menu, &self.address, address);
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
    fn search_on(&mut self, sink: &mut impl Sink) {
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

impl Transport for Transports {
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
            if !self.routes.setbacks.is_empty() {
                self.search_on(sink);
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
        self.verbs.as_ref().map(|verbs| verbs.pinning()).unwrap_or_default()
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
