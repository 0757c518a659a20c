//! The service thread's part: handshakes on every port, the devices' events, and the heartbeat's timer.

use std::collections::HashMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use estafet_btl::connection::Call;
use estafet_btl::manager::{Context, Peer, Wireup};
use estafet_btl::{Address, Failure, Identity, Token};
use estafet_mca::Settings;
use estafet_progress::TaskResult;

use crate::adapter::Adapter;
use crate::address::{PortAddress, port_pairs, ports_of};
use crate::admission::{Admission, Admitted, Caller};
use crate::connect_method::ConnectMethod;
use crate::ibv::{self, Qp};
use crate::params;
use crate::registrations::Registrations;

/// A rank that polls refills its receive queue itself, and is not to be interrupted more often.
const REARM_AFTER: Duration = Duration::from_millis(5);
const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(10);
/// Where there are several pairs of ports, one that brings no answer is left after this fraction of the timeout.
const TURNS_PER_TIMEOUT: u32 = 8;

/// A connected queue pair. It holds a permit until the transport reports it [`Command::Destroyed`].
pub struct Connected {
    pub call: Call,
    pub peer: Identity,
    pub port: usize,
    pub qp: Qp,
    /// The peer's token, if this end is the initiator.
    pub listener: Option<Token>,
    pub is_rail: bool,
}

/// What the transport is told.
pub enum Event {
    Up(Connected),
    /// Of the device of this port.
    Device(usize, ibv::Event),
    Heartbeat,
    /// So many more connections wait for a link to be closed.
    Evict(usize),
}

/// What the transport asks for.
pub enum Command {
    /// The link to this peer is being closed as idle, so either end may dial again.
    Forget(Identity),
    /// This peer is lost.
    Refuse(Identity, Failure),
    /// The queue pair of this call is gone.
    Destroyed(Call),
    /// Connect this port of ours to that of the peer, if a permit is to spare.
    DialRail(Address, [usize; 2]),
}

/// A port, as it takes calls.
pub struct Listening {
    pub adapter: Arc<Adapter>,
    pub method: Box<dyn ConnectMethod>,
}

/// A peer that we connect to, over all our calls to it. It holds a permit.
struct Dial {
    deadline: Instant,
    /// The pairs of ports that have been left.
    turns: usize,
    /// Which ports the last call has used, and what has gone wrong there.
    last_call: String,
}

/// A call of ours.
struct Outgoing {
    token: Token,
    port: usize,
    qp: Qp,
    is_rail: bool,
    /// When to hang up.
    deadline: Option<Instant>,
}

/// The verbs transport's part on the service thread.
pub struct VerbsWireup {
    outgoing: HashMap<Call, Outgoing>,
    dials: HashMap<Identity, Dial>,
    admission: Admission,
    /// Our answer to the call that is being established.
    acceptance: Option<Vec<u8>>,
    ports: Vec<Listening>,
    own: Vec<PortAddress>,
    registrations: Arc<Registrations>,
    timeout: Duration,
    heartbeat: Duration,
    next_heartbeat: Option<Instant>,
    rearm_at: Option<Instant>,
}

impl VerbsWireup {
    /// `own` has the address of each of the `ports`.
    pub fn new(
        settings: &Settings,
        ports: Vec<Listening>,
        own: Vec<PortAddress>,
        registrations: &Arc<Registrations>,
        most_queue_pairs: usize,
    ) -> Self {
        Self {
            outgoing: HashMap::new(),
            dials: HashMap::new(),
            admission: Admission::new(most_queue_pairs),
            acceptance: None,
            ports,
            own,
            registrations: Arc::clone(registrations),
            timeout: settings.get(&params::CONNECT_TIMEOUT),
            heartbeat: settings.get(&params::HEARTBEAT).max(SHORTEST_HEARTBEAT),
            next_heartbeat: None,
            rearm_at: Some(Instant::now()),
        }
    }

    fn port_of(&self, call: Call) -> Option<usize> {
        self.ports.iter().position(|port| port.method.has(call))
    }

    fn unreachable(between: &str, what: &str) -> Failure {
        let remedy = "see whether it runs, and compare btl_verbs_gid_index, _pkey and _cpc_include on both hosts";
        Failure::unreachable(format!("by verbs, {between}: {what}"), remedy)
    }

    fn no_queue_pair(&self, port: usize, error: &io::Error) -> Failure {
        let adapter = &self.ports[port].adapter;
        let why = format!("by verbs, {} cannot make a queue pair: {error}", adapter.name);
        let remedy = format!(
            "check `ulimit -l` and that the adapter can reach that host, or lower btl_verbs_max_queue_pairs, since all \
             processes here share its max_qp of {}",
            adapter.device.limits.max_qp
        );
        Failure::unreachable(why, &remedy)
    }

    /// Its send queue is pinned, and the cache may hold what that needs.
    fn new_qp(&self, port: usize) -> Result<Qp, Failure> {
        let adapter = &self.ports[port].adapter;
        let made = adapter.new_qp().or_else(|error| {
            if error.kind() == io::ErrorKind::OutOfMemory {
                self.registrations.cache().evict_all();
            }
            adapter.new_qp()
        });
        made.map_err(|error| self.no_queue_pair(port, &error))
    }

    /// Opens `call` from `port`, and returns its queue pair.
    fn open_call(&mut self, call: Call, port: usize, to: &PortAddress) -> Result<Qp, Failure> {
        let qp = self.new_qp(port)?;
        if !self.ports[port].method.open(call, to, qp.number) {
            let what = "they have no subnet, kind of address, or way of connecting in common";
            return Err(Self::unreachable(&format!("from {} to {to}", self.own[port]), what));
        }
        Ok(qp)
    }

    /// Connects the queue pair of a call that holds a permit, and hands it to the transport.
    fn finish(
        &mut self,
        context: &mut Context<Event>,
        call: Call,
        peer: Identity,
        is_rail: bool,
    ) -> Result<(), Failure> {
        let outgoing = self.outgoing.remove(&call);
        let listener = outgoing.as_ref().map(|outgoing| outgoing.token);
        let connected = self.port_of(call).ok_or_else(Failure::died).and_then(|port| {
            let qp = outgoing.map_or_else(|| self.new_qp(port), |outgoing| Ok(outgoing.qp))?;
            self.ports[port].method.connect_qp(call, &qp).map_err(|error| self.no_queue_pair(port, &error))?;
            Ok(Connected { call, peer, port, qp, listener, is_rail })
        });
        context.post(Event::Up(connected.inspect_err(|_| self.admission.release())?));
        self.next_heartbeat.get_or_insert(Instant::now() + self.heartbeat);
        Ok(())
    }

    /// The answer follows the event, since the caller's first frame may arrive right after it.
    fn accept(&mut self, context: &mut Context<Event>, caller: Caller, is_rail: bool) -> Result<(), Failure> {
        self.finish(context, caller.call, caller.peer, is_rail)?;
        self.send(caller.call, caller.acceptance, false, Instant::now());
        Ok(())
    }

    /// Starts what has been waiting for a permit, and asks for more of those.
    fn admit(&mut self, context: &mut Context<Event>, now: Instant) {
        while let Some(admitted) = self.admission.admit() {
            match admitted {
                Admitted::Dial(address) => {
                    let peer = address.token.identity();
                    if context.connect(address, now) {
                        self.dials
                            .insert(peer, Dial { deadline: now + self.timeout, turns: 0, last_call: String::new() });
                    } else {
                        self.admission.end_dial();
                        self.admission.release();
                    }
                }
                Admitted::Accept(caller @ Caller { call, peer, .. }) => {
                    if let Err(failure) = self.accept(context, caller, false) {
                        self.close(call);
                        context.connections.fail(peer, failure);
                    }
                }
            }
        }
        if let shortfall @ 1.. = self.admission.take_shortfall() {
            context.post(Event::Evict(shortfall));
        }
    }

    fn dial_rail(&mut self, context: &mut Context<Event>, peer: &Address, [port, to]: [usize; 2], now: Instant) {
        let Some(ports) = ports_of(peer).filter(|ports| to < ports.len() && self.admission.take_spare()) else {
            return;
        };
        let call = context.connections.dial_rail(peer.token);
        if let Ok(qp) = self.open_call(call, port, &ports[to]) {
            let deadline = Some(now + self.timeout);
            self.outgoing.insert(call, Outgoing { token: peer.token, port, qp, is_rail: true, deadline });
        } else {
            context.connections.hung_up(call, now);
            self.admission.release();
        }
    }

    /// Ends the calls and the dials that have taken too long.
    fn enforce_deadlines(&mut self, context: &mut Context<Event>, now: Instant) {
        let is_overdue = |outgoing: &Outgoing| outgoing.deadline.is_some_and(|deadline| deadline <= now);
        for call in Vec::from_iter(self.outgoing.iter().filter(|(_, it)| is_overdue(it)).map(|(&call, _)| call)) {
            if let Some(dial) = self.dials.get_mut(&self.outgoing[&call].token.identity()) {
                dial.turns += 1;
            }
            context.connections.hung_up(call, now);
            self.close(call);
        }
        for (&peer, dial) in self.dials.iter().filter(|(_, dial)| dial.deadline <= now) {
            let mut calls = self.outgoing.iter().filter(|(_, outgoing)| outgoing.token.identity() == peer);
            let error = calls.find_map(|(&call, outgoing)| self.ports[outgoing.port].method.last_error(call));
            let error = error.map_or(String::new(), |error| format!(" ({error})"));
            let what = format!("no answer in {:?} (btl_verbs_connect_timeout){error}", self.timeout);
            context.connections.fail(peer, Self::unreachable(&dial.last_call, &what));
        }
    }

    /// Says whether a receive queue may be running low.
    fn watch_devices(&mut self, context: &mut Context<Event>, now: Instant) -> bool {
        let mut is_low = false;
        for (port, Listening { adapter, .. }) in self.ports.iter().enumerate() {
            while let Some(event) = adapter.device.next_event() {
                match event {
                    ibv::Event::FewReceives => {
                        is_low = true;
                        self.rearm_at = Some(now + REARM_AFTER);
                    }
                    ibv::Event::Other => {}
                    event => context.post(Event::Device(port, event)),
                }
            }
        }
        if self.rearm_at.take_if(|at| *at <= now).is_some() {
            for Listening { adapter, .. } in &self.ports {
                adapter.receives.warn_below(adapter.sizes.receives / 4);
            }
            // One that has run dry meanwhile raises no event.
            is_low = true;
        }
        is_low
    }
}

impl Wireup for VerbsWireup {
    type Command = Command;
    type Event = Event;

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.ports.iter().flat_map(|port| [port.method.descriptor(), port.adapter.device.events()]).collect()
    }

    fn receive(&mut self, context: &mut Context<Event>, now: Instant) -> bool {
        let heard = self.ports.iter_mut().find_map(|port| port.method.receive(&mut context.connections, now));
        let Some((call, message)) = heard else { return false };
        // These ports reach each other. The peer may take a while to find a permit.
        if let Some(outgoing) = self.outgoing.get_mut(&call).filter(|outgoing| !outgoing.is_rail) {
            outgoing.deadline = None;
        }
        context.connections.heard(call, &message, now);
        true
    }

    fn connect(&mut self, _: &mut Context<Event>, peer: Address, _: Instant) {
        self.admission.add_dial(peer);
    }

    fn open(&mut self, call: Call, peer: &Address, now: Instant) -> Result<(), Failure> {
        let identity = peer.token.identity();
        let Some(dial) = self.dials.get(&identity).filter(|_| !self.outgoing.contains_key(&call)) else {
            return Ok(());
        };
        let theirs = ports_of(peer).ok_or_else(|| Failure::protocol("a damaged address"))?;
        let pairs = port_pairs(&self.own, &theirs);
        let mut first_failure = None;
        for turns in dial.turns..dial.turns + pairs.len() {
            let [port, to] = pairs[turns % pairs.len()];
            match self.open_call(call, port, &theirs[to]) {
                Ok(qp) => {
                    let deadline = (pairs.len() > 1).then(|| now + self.timeout / TURNS_PER_TIMEOUT);
                    self.outgoing.insert(call, Outgoing { token: peer.token, port, qp, is_rail: false, deadline });
                    let last_call = format!("from {} to {}", self.own[port], theirs[to]);
                    self.dials.entry(identity).and_modify(|dial| *dial = Dial { turns, last_call, ..*dial });
                    return Ok(());
                }
                Err(failure) => _ = first_failure.get_or_insert(failure),
            }
        }
        Err(first_failure.expect("each end has a port"))
    }

    fn send(&mut self, call: Call, message: Vec<u8>, is_trusted: bool, now: Instant) {
        if is_trusted && !self.outgoing.contains_key(&call) {
            self.acceptance = Some(message);
        } else if let Some(port) = self.port_of(call) {
            self.ports[port].method.send(call, message, now);
        }
    }

    fn establish(&mut self, context: &mut Context<Event>, call: Call, peer: Peer, _: Instant) -> Result<(), Failure> {
        let peer = peer.identity;
        self.admission.cancel_dial(peer);
        // If our dial has crossed the peer's, its permit serves for that.
        let has_permit = self.dials.remove(&peer).inspect(|_| self.admission.end_dial()).is_some();
        match self.acceptance.take().map(|acceptance| Caller { call, peer, acceptance }) {
            None => self.finish(context, call, peer, false),
            Some(caller) if has_permit => self.accept(context, caller, false),
            Some(caller) => {
                self.admission.add_caller(caller);
                Ok(())
            }
        }
    }

    fn add_rail(&mut self, context: &mut Context<Event>, call: Call, peer: Identity) {
        let is_added = match self.acceptance.take() {
            None => self.finish(context, call, peer, true).is_ok(),
            Some(acceptance) => {
                self.admission.take_spare() && self.accept(context, Caller { call, peer, acceptance }, true).is_ok()
            }
        };
        if !is_added {
            self.close(call);
        }
    }

    fn close(&mut self, call: Call) {
        for port in &mut self.ports {
            port.method.close(call);
        }
        if self.outgoing.remove(&call).is_some_and(|outgoing| outgoing.is_rail) {
            self.admission.release();
        }
    }

    fn give_up(&mut self, peer: Identity) {
        self.admission.cancel_dial(peer);
        if self.dials.remove(&peer).is_some() {
            self.admission.end_dial();
            self.admission.release();
        }
    }

    fn advice(&self, _: Identity) -> String {
        format!(". Check that it is not stopped, and that {} reaches it", self.own[0])
    }

    fn command(&mut self, context: &mut Context<Event>, command: Command, now: Instant) {
        match command {
            Command::Forget(peer) => context.connections.forget(peer),
            Command::Refuse(peer, failure) => context.connections.fail(peer, failure),
            Command::Destroyed(call) => {
                self.close(call);
                self.admission.release();
            }
            Command::DialRail(peer, ports) => self.dial_rail(context, &peer, ports, now),
        }
    }

    fn tick(&mut self, context: &mut Context<Event>, now: Instant) -> TaskResult {
        let is_low = self.watch_devices(context, now);
        self.enforce_deadlines(context, now);
        self.admit(context, now);
        if let Some(next) = self.next_heartbeat.as_mut().filter(|next| **next <= now) {
            *next = now + self.heartbeat;
            context.post(Event::Heartbeat);
        }
        let retries = self.ports.iter_mut().map(|port| port.method.tick(now));
        let calls = self.outgoing.values().map(|outgoing| outgoing.deadline);
        let dials = self.dials.values().map(|dial| Some(dial.deadline));
        let deadline = retries.chain(calls).chain(dials).chain([self.next_heartbeat, self.rearm_at]).flatten().min();
        TaskResult { needs_poll: is_low, deadline }
    }
}
