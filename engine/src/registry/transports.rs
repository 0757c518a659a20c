//! All transports as one. Dispatch to the built-in ones is static, so the fast path inlines down to the ring.

use std::net::IpAddr;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use estafet_btl::{
    Address, Armed, Exposed, Failure, Frame, Full, Identity, Payload, PeerId, Pinning, Rdma, RemoteKey, SelfBtl, Sink,
    Split, Started, Transport,
};
use estafet_btl_sm::{Location, SmBtl};
use estafet_btl_tcp::TcpBtl;
use estafet_btl_verbs::VerbsBtl;
use estafet_endpoint::routes::{Routed, Routes, Search, TransportId};
use estafet_mca::Settings;
use estafet_progress::ServiceTask;

use super::candidates::{Candidates, FIRST_ADDED, SELF, SM, TCP, VERBS, why_not_local};
use super::component::Added;
use super::explainer::Explainer;
use super::fallback::{Fallback, has_port, why_not_verbs};
use super::lookup::{self, Lookup};
use super::opening::Opening;
use super::params::VERBOSE;
use crate::api::Error;
use crate::engine::Options;

/// The transports of one endpoint.
pub struct Transports {
    own: SelfBtl,
    sm: Option<SmBtl>,
    verbs: Option<Box<VerbsBtl>>,
    added: Vec<Added>,
    tcp: Option<TcpBtl>,
    lookup: Option<Box<Lookup>>,
    candidates: Candidates,
    routes: Routes,
    fallback: Fallback,
    explainer: Option<Box<Explainer>>,
    address: Address,
}

/// Evaluates `$call` with `$btl` bound to the transport `$id`, which is open.
macro_rules! on {
    ($self:ident, $id:expr, $btl:ident => $call:expr) => {
        match ($id, &mut *$self) {
            (Some(SELF), Self { own: $btl, .. }) => $call,
            (Some(SM), Self { sm: Some($btl), .. }) => $call,
            (Some(VERBS), Self { verbs: Some($btl), .. }) => $call,
            (Some(TCP), Self { tcp: Some($btl), .. }) => $call,
            (Some(TransportId(id)), Self { added, .. }) => {
                let $btl = &mut added[usize::from(id - FIRST_ADDED)];
                $call
            }
            (None, _) => unreachable!("a peer that is connecting or connected has a route"),
        }
    };
}

/// Evaluates `$call` with `$btl` bound to each transport that is open, and `$id` to its id.
macro_rules! each {
    ($self:ident, $id:pat, $btl:ident => $call:expr) => {
        if let ($id, Some($btl)) = (SM, &mut $self.sm) {
            $call;
        }
        if let ($id, Some($btl)) = (VERBS, &mut $self.verbs) {
            $call;
        }
        for ($id, $btl) in (FIRST_ADDED..).map(TransportId).zip(&mut $self.added) {
            $call;
        }
        if let ($id, Some($btl)) = (TCP, &mut $self.tcp) {
            $call;
        }
        let $id = SELF;
        let $btl = &mut $self.own;
        $call;
    };
}

/// Writes into `room`, which holds zeros, how to reach `own` by shared memory, and where to look up the rest.
pub fn shrink_entries(own: &Address, room: &mut [u8]) {
    let (descriptor, rest) = room.split_first_chunk_mut().expect("it has room for more than that");
    // A number that does not fit sends peers to the handshake.
    let number = Location::of(own).map_or(0, |location| location.descriptor.saturating_add(1));
    *descriptor = u16::try_from(number).unwrap_or(u16::MAX).to_le_bytes();
    estafet_btl_tcp::compact::shrink(own.entry(lookup::NAME).unwrap_or_default(), rest);
}

/// The reverse, for the process `pid`. Returns its first IP address.
pub fn expand_entries(bytes: &[u8], pid: u32, address: &mut Address) -> Option<IpAddr> {
    let (&descriptor, rest) = bytes.split_first_chunk()?;
    if let Some(descriptor) = u16::from_le_bytes(descriptor).checked_sub(1) {
        Location { pid, descriptor: descriptor.into() }.add_to(address);
    }
    let (entry, first) = estafet_btl_tcp::compact::expand(rest)?;
    address.add_entry(lookup::NAME, entry);
    Some(first)
}

impl Transports {
    pub fn open(
        settings: &Settings,
        own: &mut Address,
        &Options { ranks, additions, is_compact, .. }: &Options<'_>,
    ) -> Result<(Self, Vec<Box<dyn ServiceTask>>), Error> {
        let mut opening = Opening::new(settings, own);
        let sm = opening.open_with_task(estafet_btl_sm::NAME, SmBtl::open)?;
        let (opened, added) = opening.added(additions)?;
        let verbs = opening.verbs()?;
        let tcp = opening.open_with_task(estafet_btl_tcp::NAME, |settings, own| TcpBtl::open(settings, own, ranks))?;
        let Opening { own, mut tasks, unavailable, .. } = opening;
        let needs_lookup = is_compact && (tcp.is_some() || verbs.is_some());
        let lookup = needs_lookup.then(|| Lookup::open(settings, own, ranks)).transpose().map_err(Error::System)?;
        let (lookup, task) = lookup.map(|(lookup, task)| (Box::new(lookup), task)).unzip();
        tasks.extend(task);
        let transports = Self {
            own: SelfBtl::new(settings, own),
            sm,
            verbs,
            added,
            tcp,
            lookup,
            candidates: Candidates::new(&opened),
            routes: Routes::default(),
            fallback: Fallback::new(settings, own),
            explainer: (settings.get(&VERBOSE) > 0).then(|| Box::new(Explainer::new(unavailable))),
            address: own.clone(),
        };
        Ok((transports, tasks))
    }

    /// The name of the transport that serves `peer`, or has last been tried.
    pub fn route(&self, peer: PeerId) -> Option<String> {
        self.routes.of(peer).map(|id| self.candidates.name(id).into())
    }

    pub fn names(&self) -> String {
        self.candidates.names(&self.address)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let verbs = self.verbs.iter().flat_map(|verbs| verbs.descriptors());
        let built_in =
            self.sm.iter().map(SmBtl::descriptor).chain(verbs).chain(self.tcp.iter().map(TcpBtl::descriptor));
        let lookup = self.lookup.as_deref().map(Lookup::descriptor);
        built_in.chain(lookup).chain(self.added.iter().map(|added| added.descriptor()))
    }

    /// Whether a poll is sure to find nothing. It makes no call, and so needs no stack frame.
    #[inline(always)]
    pub fn is_idle(&mut self) -> bool {
        self.added.is_empty()
            && self.lookup.is_none()
            && !self.own.has_work()
            && self.tcp.as_ref().is_none_or(TcpBtl::is_idle)
            && self.verbs.as_deref().is_none_or(VerbsBtl::is_idle)
            && self.sm.as_mut().is_none_or(SmBtl::is_idle)
    }

    /// Says whether the local ranks outnumber their CPUs.
    pub fn set_oversubscribed(&mut self, is_oversubscribed: bool) {
        if let Some(sm) = &mut self.sm {
            sm.set_oversubscribed(is_oversubscribed);
        }
    }

    /// Whether this endpoint may share memory with those on its host.
    pub fn has_shared_memory(&self) -> bool {
        self.sm.is_some()
    }

    /// Ends the sleep of one of those.
    pub fn wake_local(&self, identity: Identity) {
        self.sm.iter().for_each(|sm| sm.wake_poller(identity));
    }

    /// Makes this the endpoint that warns of a fallback. Returns whether it should then note every peer, to see one.
    pub fn warn_for_job(&mut self) -> bool {
        self.fallback.warns_for_job = true;
        has_port(&self.address)
    }

    pub fn note_peer(&mut self, address: &Address) {
        self.fallback.note_peer(&self.candidates, &self.address, address);
        if let Some(explainer) = &mut self.explainer {
            explainer.note_peer(address);
        }
    }

    /// Tries the next transports, until one starts to connect.
    fn search(&mut self, peer: PeerId, mut search: Search) -> Result<(), Failure> {
        loop {
            let next = self.candidates.between(&self.address, &search.address).find(|&id| search.is_untried(id));
            let Some(id) = next else {
                if let Some(lookup) = self.lookup.as_mut().filter(|_| search.address.entry(lookup::NAME).is_some()) {
                    return lookup.start(peer, search);
                }
                return Err(search
                    .failed
                    .map_or_else(|| self.nothing_in_common(&search.address), |(_, failure)| failure));
            };
            if id == TCP {
                self.fallback.allow(&self.address, &search)?;
            }
            match on!(self, Some(id), btl => btl.connect(peer, &search.address)) {
                Ok(()) => break self.routes.begin(peer, id, search),
                Err(failure) => search.fail(id, failure),
            }
        }
        Ok(())
    }

    fn nothing_in_common(&self, other: &Address) -> Failure {
        let place = why_not_local(&self.address, other).map_or(String::new(), |why| format!("{why}, "));
        let theirs = self.candidates.names(other) + other.entry(lookup::NAME).map_or("", |_| " and a network,");
        let mut why = format!("{place}its transports are {theirs} and this rank's are {}", self.names());
        why.extend(why_not_verbs(&self.address, other).map(|why| format!(" ({why})")));
        Failure::unreachable(why, "give the `btl` parameter a value that allows tcp on every rank")
    }

    /// Reports the new links, and goes on with the searches whose transport has failed.
    #[cold]
    fn follow_changes(&mut self, sink: &mut impl Sink) {
        let (new_links, stalled) = self.routes.take_changes();
        for link in new_links.iter().filter(|link| link.transport != SELF) {
            self.fallback.note_link(link);
            if let Some(lookup) = &mut self.lookup {
                lookup.cancel(link.identity);
            }
            if let Some(explainer) = self.explainer.take() {
                let detail = on!(self, Some(link.transport), btl => btl.describe(link.peer));
                explainer.explain(&self.candidates, &self.address, link, detail);
                self.explainer = Some(explainer);
            }
        }
        for (peer, search) in stalled {
            if let Err(failure) = self.search(peer, search) {
                sink.lost(peer, failure);
            }
        }
    }

    /// Goes on with the searches whose peer's whole address has come, and says whether anything has happened.
    #[inline(never)]
    fn poll_lookup(&mut self, sink: &mut impl Sink) -> bool {
        let Some(answers) = self.lookup.as_mut().and_then(|lookup| lookup.poll().then(|| lookup.advance())) else {
            return false;
        };
        for (peer, search, outcome) in answers {
            let searched = match (outcome, &search.failed) {
                (Err(failure), Some((_, earlier))) => Err(failure.after(earlier)),
                (Err(failure), None) => Err(failure),
                (Ok(()), _) => {
                    self.note_peer(&search.address);
                    self.search(peer, search)
                }
            };
            searched.unwrap_or_else(|failure| sink.lost(peer, failure));
        }
        true
    }

    #[inline(never)]
    fn send_by_route(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        on!(self, self.routes.of(peer), btl => btl.send(peer, kind, header, payload))
    }

    #[inline(never)]
    fn inject_by_route(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        on!(self, self.routes.of(peer), btl => btl.inject(peer, kind, header, payload))
    }

    #[inline(always)]
    fn note_traffic(tcp: &mut Option<TcpBtl>) {
        if let Some(tcp) = tcp {
            tcp.note_traffic();
        }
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
            Some(sm) if sm.sends_to(peer) => sm.send(peer, kind, header, payload),
            _ => {
                std::hint::cold_path();
                self.send_by_route(peer, kind, header, payload)
            }
        }
    }

    #[inline(always)]
    fn inject(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        match &mut self.sm {
            Some(sm) if sm.sends_to(peer) => sm.send(peer, kind, header, payload),
            _ => {
                std::hint::cold_path();
                self.inject_by_route(peer, kind, header, payload)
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
        each!(self, transport, btl => active |= btl.poll(&mut Routed { transport, routes: &mut self.routes, sink }));
        if active {
            Self::note_traffic(&mut self.tcp);
            if self.routes.has_changed() {
                self.follow_changes(sink);
            }
        }
        active | (self.lookup.is_some() && self.poll_lookup(sink))
    }

    #[inline(always)]
    fn take_next<T>(&mut self, peer: PeerId, spins: u32, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        match (&mut self.sm, &mut self.tcp) {
            (Some(sm), tcp) if sm.receives_from(peer) => {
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

    fn staged(&mut self, peer: PeerId) -> Range<u64> {
        on!(self, self.routes.of(peer), btl => btl.staged(peer))
    }

    fn flush_rdma(&mut self, peer: PeerId, ticket: usize) -> Started {
        on!(self, self.routes.of(peer), btl => btl.flush_rdma(peer, ticket))
    }

    #[inline(always)]
    fn set_waiting(&mut self, waiting: bool) {
        each!(self, _, btl => btl.set_waiting(waiting));
    }

    fn wake(&mut self, peer: PeerId) {
        on!(self, self.routes.of(peer), btl => btl.wake(peer));
    }

    fn check_liveness(&mut self, peer: PeerId) {
        on!(self, self.routes.of(peer), btl => btl.check_liveness(peer));
    }

    fn tick(&mut self) {
        each!(self, _, btl => btl.tick());
    }

    fn sever(&mut self, peer: PeerId, failure: Failure) {
        on!(self, self.routes.of(peer), btl => btl.sever(peer, failure));
    }

    fn arm(&mut self) -> Armed {
        let mut armed = self.lookup.as_mut().map_or(Armed::Soundly, |lookup| lookup.arm());
        each!(self, _, btl => armed = armed.min(btl.arm()));
        armed
    }

    fn disarm(&mut self) {
        each!(self, _, btl => btl.disarm());
    }

    fn close(&mut self) -> Option<PeerId> {
        self.lookup = None;
        let mut awaited = None;
        each!(self, _, btl => awaited = btl.close().or(awaited));
        awaited
    }
}
