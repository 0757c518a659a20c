//! The service thread's part: handshakes, the device's events, and the heartbeat's timer.

use std::collections::HashMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use estafet_btl::connection::Call;
use estafet_btl::manager::{Context, Peer, Wireup};
use estafet_btl::{Address, Failure, Identity};
use estafet_mca::Settings;
use estafet_progress::TaskResult;

use crate::adapter::Adapter;
use crate::address::{NAME, PortAddress};
use crate::connect_method::ConnectMethod;
use crate::ibv::{self, Qp};
use crate::params;
use crate::rdmacm::Rdmacm;
use crate::udcm::Udcm;

/// A rank that polls refills its receive queue itself, and is not to be interrupted more often.
const REARM_AFTER: Duration = Duration::from_millis(5);
const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(10);

/// What the transport is told.
pub enum Event {
    /// A connected queue pair, and whether this end has asked for it.
    Up(Identity, Arc<Qp>, bool),
    Device(ibv::Event),
    Heartbeat,
}

/// A call of ours.
struct Outgoing {
    peer: Identity,
    to: PortAddress,
    qp: Arc<Qp>,
}

/// The verbs transport's part on the service thread.
pub struct VerbsWireup {
    method: Box<dyn ConnectMethod>,
    outgoing: HashMap<Call, Outgoing>,
    /// When we give up on each peer that we connect to, over all our calls to it.
    deadlines: HashMap<Identity, Instant>,
    /// Our answer to the call that is being established.
    acceptance: Option<Vec<u8>>,
    adapter: Arc<Adapter>,
    own: PortAddress,
    timeout: Duration,
    heartbeat: Duration,
    next_heartbeat: Option<Instant>,
    rearm_at: Option<Instant>,
}

impl VerbsWireup {
    /// Starts to listen at `port`, and says so in `own`.
    pub fn new(
        settings: &Settings,
        own: &mut Address,
        adapter: &Arc<Adapter>,
        mut port: PortAddress,
    ) -> io::Result<Self> {
        let method: Box<dyn ConnectMethod> = match settings.get(&params::CPC) {
            "rdmacm" => Box::new(Rdmacm::open(adapter, &mut port)?),
            _ => Box::new(Udcm::open(adapter, &mut port)?),
        };
        own.add_entry(NAME, postcard::to_stdvec(&port).expect("a vector takes any address"));
        Ok(Self {
            method,
            outgoing: HashMap::new(),
            deadlines: HashMap::new(),
            acceptance: None,
            adapter: Arc::clone(adapter),
            own: port,
            timeout: settings.get(&params::CONNECT_TIMEOUT),
            heartbeat: settings.get(&params::HEARTBEAT).max(SHORTEST_HEARTBEAT),
            next_heartbeat: None,
            rearm_at: Some(Instant::now()),
        })
    }

    fn unreachable(&self, call: Call, to: &PortAddress, what: &str) -> Failure {
        let error = self.method.last_error(call).map_or(String::new(), |error| format!(" ({error})"));
        let why = format!("by verbs, from {} to {to}: {what}{error}", self.own);
        let remedy = "see whether it runs, and compare btl_verbs_gid_index, _pkey and _cpc_include on both hosts";
        Failure::unreachable(why, remedy)
    }

    fn no_queue_pair(&self, error: &io::Error) -> Failure {
        let why = format!("by verbs, {} cannot make a queue pair: {error}", self.adapter.name);
        Failure::unreachable(why, "check `ulimit -l`, and that the adapter can reach that host")
    }

    /// Says whether the receive queue may be running low.
    fn watch_device(&mut self, context: &mut Context<Event>, now: Instant) -> bool {
        let mut is_low = false;
        while let Some(event) = self.adapter.device.next_event() {
            match event {
                ibv::Event::FewReceives => {
                    is_low = true;
                    self.rearm_at = Some(now + REARM_AFTER);
                }
                ibv::Event::Other => {}
                event => context.post(Event::Device(event)),
            }
        }
        if self.rearm_at.take_if(|at| *at <= now).is_some() {
            self.adapter.receives.warn_below(self.adapter.sizes.receives / 4);
            // One that has run dry meanwhile raises no event.
            is_low = true;
        }
        is_low
    }
}

impl Wireup for VerbsWireup {
    type Command = ();
    type Event = Event;

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.method.descriptor(), self.adapter.device.events()]
    }

    fn receive(&mut self, context: &mut Context<Event>, now: Instant) -> bool {
        let Some((call, message)) = self.method.receive(&mut context.connections, now) else { return false };
        context.connections.heard(call, &message, now);
        true
    }

    fn open(&mut self, call: Call, peer: &Address, now: Instant) -> Result<(), Failure> {
        let to = peer.entry(NAME).and_then(|entry| postcard::from_bytes(entry).ok());
        let to: PortAddress = to.ok_or_else(|| Failure::protocol("a damaged address"))?;
        let qp = self.adapter.new_qp().map_err(|error| self.no_queue_pair(&error))?;
        if !self.method.open(call, &to, qp.number) {
            return Err(self.unreachable(call, &to, "they have no kind of address, or of connecting, in common"));
        }
        let peer = peer.token.identity();
        self.deadlines.entry(peer).or_insert(now + self.timeout);
        self.outgoing.insert(call, Outgoing { peer, to, qp });
        Ok(())
    }

    fn send(&mut self, call: Call, message: Vec<u8>, is_trusted: bool, now: Instant) {
        if is_trusted && !self.outgoing.contains_key(&call) {
            // It waits until the transport knows of the queue pair, at which the caller's first frame will arrive.
            self.acceptance = Some(message);
        } else {
            self.method.send(call, message, now);
        }
    }

    fn establish(&mut self, context: &mut Context<Event>, call: Call, peer: Peer, now: Instant) -> Result<(), Failure> {
        self.deadlines.remove(&peer.identity);
        let acceptance = self.acceptance.take();
        let ours = self.outgoing.remove(&call).map(|outgoing| outgoing.qp);
        let is_initiator = ours.is_some();
        let qp = ours.map_or_else(|| self.adapter.new_qp(), Ok).map_err(|error| self.no_queue_pair(&error))?;
        self.method.connect_qp(call, &qp).map_err(|error| self.no_queue_pair(&error))?;
        context.post(Event::Up(peer.identity, qp, is_initiator));
        self.next_heartbeat.get_or_insert(now + self.heartbeat);
        if let Some(acceptance) = acceptance {
            self.method.send(call, acceptance, now);
        }
        Ok(())
    }

    fn close(&mut self, call: Call) {
        self.method.close(call);
        self.outgoing.remove(&call);
    }

    fn advice(&self, _: Identity) -> String {
        format!(". Check that it is not stopped, and that {} reaches it", self.own)
    }

    fn tick(&mut self, context: &mut Context<Event>, now: Instant) -> TaskResult {
        let is_low = self.watch_device(context, now);
        let mut deadlines = Vec::new();
        for (&call, Outgoing { peer, to, .. }) in &self.outgoing {
            match self.deadlines.get(peer) {
                Some(&deadline) if deadline <= now => {
                    let what = format!("no answer in {:?} (btl_verbs_connect_timeout)", self.timeout);
                    context.connections.fail(*peer, self.unreachable(call, to, &what));
                }
                deadline => deadlines.extend(deadline),
            }
        }
        if let Some(next) = self.next_heartbeat.as_mut().filter(|next| **next <= now) {
            *next = now + self.heartbeat;
            context.post(Event::Heartbeat);
        }
        deadlines.extend([self.method.tick(now), self.next_heartbeat, self.rearm_at].into_iter().flatten());
        TaskResult { needs_poll: is_low, deadline: deadlines.into_iter().min() }
    }
}
