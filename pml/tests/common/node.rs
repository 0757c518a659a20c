//! A simulated rank: the PML over its endpoint, used as the engine uses them.
#![allow(dead_code, reason = "each test program uses a part")]

use std::time::Instant;

use estafet_btl::sim::SimBtl;
use estafet_btl::{Address, Armed, Failure, PeerId, Transport};
use estafet_endpoint::Endpoint;
use estafet_mca::Settings;
use estafet_pml::{Completion, Counters, MatchInfo, Mode, Pattern, Pml, ReceiveBuffer, RequestId, SendBuffer, Status};

/// Names a request that has completed.
pub struct Mark(pub usize);

impl Completion for Mark {}

pub struct Node {
    pub endpoint: Endpoint<SimBtl>,
    pub pml: Pml<Mark>,
}

impl Node {
    pub fn new(transport: SimBtl, settings: &Settings) -> Self {
        Self { endpoint: Endpoint::new(transport, None), pml: Pml::new(settings) }
    }

    pub fn add_peer(&mut self, address: &Address) -> PeerId {
        self.endpoint.add_peer(address, None)
    }

    pub fn report_death(&mut self, address: &Address) {
        let peer = self.add_peer(address);
        self.endpoint.report_death(peer);
    }

    pub fn failure(&self, peer: PeerId) -> Option<&Failure> {
        self.endpoint.peers()[peer].failure()
    }

    pub fn send(
        &mut self,
        to: PeerId,
        info: MatchInfo,
        buffer: SendBuffer,
        mode: Mode,
        mark: Option<Mark>,
    ) -> RequestId {
        self.pml.send(&mut self.endpoint, to, info, buffer, mode, mark)
    }

    pub fn receive(
        &mut self,
        from: Option<PeerId>,
        pattern: Pattern,
        buffer: ReceiveBuffer,
        mark: Option<Mark>,
    ) -> RequestId {
        self.pml.receive(&mut self.endpoint, from, pattern, buffer, mark)
    }

    pub fn probe(&mut self, from: Option<PeerId>, pattern: Pattern) -> Option<Status> {
        self.pml.probe(&mut self.endpoint, from, pattern, None)
    }

    pub fn cancel(&mut self, request: RequestId) {
        self.pml.cancel(&mut self.endpoint, request);
    }

    pub fn take(&mut self, request: RequestId) -> Option<Status> {
        self.pml.take(request)
    }

    pub fn poll(&mut self) -> bool {
        self.endpoint.poll(&mut self.pml)
    }

    /// Polls as the service thread does.
    pub fn poll_async(&mut self) -> bool {
        self.pml.set_async(true);
        let is_active = self.poll();
        self.pml.set_async(false);
        is_active
    }

    pub fn arm(&mut self) -> Armed {
        if self.pml.has_completions() || self.pml.on_blocked(&mut self.endpoint) {
            return Armed::Busy;
        }
        self.endpoint.arm(&mut self.pml)
    }

    pub fn disarm(&mut self) {
        self.endpoint.transport_mut().disarm();
    }

    pub fn tick(&mut self, now: Instant) -> Vec<String> {
        self.endpoint.tick(now);
        self.pml.tick(&mut self.endpoint, now)
    }

    pub fn counters(&self) -> Counters {
        self.pml.counters(&self.endpoint)
    }

    pub fn begin_close(&mut self) {
        self.pml.begin_close(&mut self.endpoint);
    }

    pub fn is_drained(&self) -> bool {
        self.pml.is_drained() && !self.endpoint.peers().has_work()
    }

    pub fn close(&mut self) -> Option<PeerId> {
        self.pml.close();
        self.endpoint.close()
    }
}
