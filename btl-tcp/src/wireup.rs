//! The service thread's part: listeners, connects, handshakes and keepalive.
//!
//! Anybody can reach a listener. Until a caller has proved that it belongs to the job, it holds one
//! descriptor and one kilobyte, for a bounded time. Its source address plays no part.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use estafet_btl::connection::Call;
use estafet_btl::manager::{Context, Peer, Wireup};
use estafet_btl::{Address, Failure, Identity, descriptors};
use estafet_mca::Settings;
use estafet_progress::TaskResult;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventFlags};
use rustix::io::{Errno, fcntl_dupfd_cloexec};

use crate::connector::{Connector, Destination, Resources, call_of, data_of};
use crate::handshake::{HandshakeError, HandshakeSocket, Packet, Shortage};
use crate::interfaces::Interfaces;
use crate::keepalive::Keepalive;
use crate::listener::{Listener, listen};
use crate::params;
use crate::paths::{self, Entry, NAME, Path, Route};
use crate::socket::{Options, Socket};

const RETRY_ACCEPT: Duration = Duration::from_millis(100);
/// No call has this number. Its attempts stand for the listeners.
const LISTENERS: Call = Call(0);

/// What the transport is told.
pub enum Event {
    /// A link, with where to connect more rails.
    Up(Identity, String, Arc<Socket>, Option<Route>),
    Rail(Identity, Arc<Socket>),
}

/// The TCP transport's part on the service thread.
pub struct TcpWireup {
    /// Calls of ours that nobody has answered, with their peer unless they are for a rail.
    connectors: HashMap<Call, (Connector, Option<Identity>)>,
    /// The other calls, with the path of those that are ours.
    handshakes: HashMap<Call, (HandshakeSocket, Option<Path>)>,
    /// The calls, and the attempts within them, that may have something to read.
    ready: VecDeque<(Call, usize)>,
    keepalive: Keepalive,
    listeners: Vec<Listener>,
    /// When the listeners are tried again, after a lack of descriptors.
    retry_accept: Option<Instant>,
    /// Given up for a moment when there is no other, to tell a caller so.
    reserve: Option<OwnedFd>,
    epoll: OwnedFd,
    own: Address,
    interfaces: Interfaces,
    options: Options,
    links: usize,
    /// The sockets that this rank would have if it talked to all others.
    most_sockets: usize,
}

fn entry_of(address: &Address) -> Entry {
    let damaged = || Entry { listeners: Vec::new(), problem: Some("its address is damaged".into()) };
    address.entry(NAME).and_then(|entry| postcard::from_bytes(entry).ok()).unwrap_or_else(damaged)
}

fn shortage(most_sockets: usize, keepalive: &Keepalive) -> Shortage {
    let limit = descriptors::limit();
    // While two connects cross, a peer takes two.
    let missing = (2 * most_sockets).saturating_sub(keepalive.count()).max(1);
    Shortage { limit, needed: limit.saturating_add(missing as u64) }
}

impl TcpWireup {
    /// Starts to listen, and says where in `own`.
    pub fn new(settings: &Settings, own: &mut Address, ranks: usize) -> io::Result<Self> {
        let interfaces = Interfaces::find(settings)?;
        let options = Options::new(settings);
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let (listeners, entry) = listen(settings, &options, &interfaces);
        // Edge-triggered, so that a lack of descriptors cannot make us spin.
        for (number, listener) in listeners.iter().enumerate() {
            epoll::add(&epoll, listener, data_of(LISTENERS, number), EventFlags::IN | EventFlags::ET)?;
        }
        own.add_entry(NAME, postcard::to_stdvec(&entry).expect("a vector takes any entry"));
        let links = settings.get(&params::LINKS);
        Ok(Self {
            connectors: HashMap::new(),
            handshakes: HashMap::new(),
            ready: VecDeque::new(),
            keepalive: Keepalive::new(options.timeout),
            listeners,
            retry_accept: None,
            reserve: Some(fcntl_dupfd_cloexec(&epoll, 0)?),
            epoll,
            own: own.clone(),
            interfaces,
            options,
            links,
            most_sockets: (ranks - 1) * links,
        })
    }

    fn destination(&self, address: &Address) -> Destination {
        let entry = entry_of(address);
        let is_local = address.is_beside(&self.own);
        let paths = paths::rank(&entry, &self.interfaces, is_local);
        let mut problems: Vec<_> = entry.problem.iter().map(|problem| format!("at that rank {problem}")).collect();
        if paths.is_empty() && !entry.listeners.is_empty() {
            let subnets: Vec<_> = entry.listeners.iter().map(|(at, _)| at.subnet.to_string()).collect();
            problems.push(format!("none of its addresses ({}) can be reached from here", subnets.join(", ")));
        }
        let own = entry_of(&self.own);
        let may_connect_to_us = own.listeners.iter().any(|(at, _)| is_local || !at.subnet.addr().is_loopback());
        problems.extend(own.problem.map(|problem| format!("at this rank {problem}")));
        Destination { paths, is_local, problems, may_connect_to_us }
    }

    fn find_ready(&mut self, now: Instant) {
        let mut space = [MaybeUninit::uninit(); 64];
        // The only error is EINTR, and the descriptor then stays readable.
        if let Ok((ready, _)) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default())) {
            self.ready.extend(ready.iter().map(|event| call_of(event.data)));
        }
        if self.retry_accept.take_if(|at| *at <= now).is_some() {
            self.ready.extend((0..self.listeners.len()).map(|number| (LISTENERS, number)));
        }
    }

    /// Takes one call at a listener.
    fn accept(&mut self, context: &mut Context<Event>, number: usize, now: Instant) -> Result<(), Errno> {
        match self.listeners[number].accept() {
            Ok(Some(socket)) => {
                let call = context.connections.accept(now);
                match epoll::add(&self.epoll, &socket, data_of(call, 0), EventFlags::IN | EventFlags::ET) {
                    Ok(()) => _ = self.handshakes.insert(call, (HandshakeSocket::new(socket), None)),
                    Err(_) => context.connections.hung_up(call, now),
                }
                Ok(())
            }
            Ok(None) | Err(Errno::CONNABORTED | Errno::INTR) => Ok(()),
            Err(Errno::MFILE) if context.connections.evict_idle_caller(now) => Ok(()),
            Err(Errno::MFILE) => self.reject(number),
            Err(error) => Err(error),
        }
    }

    /// Tells one caller that we are out of descriptors.
    fn reject(&mut self, number: usize) -> Result<(), Errno> {
        self.reserve = None;
        let packet = Packet::Shortage(shortage(self.most_sockets, &self.keepalive));
        let accepted = self.listeners[number].accept();
        let result = accepted.map(|socket| _ = socket.map(|socket| HandshakeSocket::new(socket).send(&packet)));
        self.reserve = fcntl_dupfd_cloexec(&self.epoll, 0).ok();
        result
    }

    /// Reads one message of `call`, and says whether there was one.
    fn read(&mut self, context: &mut Context<Event>, call: Call, attempt: usize, now: Instant) -> bool {
        if let Some((connector, _)) = self.connectors.get_mut(&call) {
            let answered = connector.on_event(attempt, &context.connections, &mut self.keepalive, now);
            let Some((socket, answer)) = answered else { return false };
            self.handshakes.insert(call, (socket, Some(connector.destination.paths[attempt].clone())));
            self.connectors.remove(&call);
            context.connections.heard(call, &answer, now);
            return true;
        }
        let Some((socket, _)) = self.handshakes.get_mut(&call) else { return false };
        match socket.receive() {
            Ok(None) => return false,
            Ok(Some(Packet::Message(bytes))) => context.connections.heard(call, &bytes, now),
            other => {
                if let Err(HandshakeError::Version(_)) = other {
                    // Any message shows ours.
                    let _ = socket.send(&Packet::Message(Vec::new()));
                }
                self.handshakes.remove(&call);
                context.connections.hung_up(call, now);
            }
        }
        true
    }

    /// Takes the socket of a finished call out of the handshakes, with its path if the call is ours.
    fn take_socket(&mut self, call: Call) -> (Arc<Socket>, Option<Path>) {
        let (handshake, path) = self.handshakes.remove(&call).expect("its last message has just been read");
        // It fails only for one that was never added.
        let _ = epoll::delete(&self.epoll, &*handshake.socket);
        // The connector has added ours already.
        if path.is_none() {
            self.keepalive.add(&handshake.socket);
        }
        (handshake.socket, path)
    }
}

impl Wireup for TcpWireup {
    /// Connects more rails.
    type Command = Route;
    type Event = Event;

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.epoll.as_fd()]
    }

    fn receive(&mut self, context: &mut Context<Event>, now: Instant) -> bool {
        if self.ready.is_empty() {
            self.find_ready(now);
        }
        let Some((call, number)) = self.ready.pop_front() else { return false };
        let may_have_more = if call == LISTENERS {
            let accepted = self.accept(context, number, now);
            if accepted.is_err_and(|error| error != Errno::AGAIN) {
                self.retry_accept = Some(now + RETRY_ACCEPT);
            }
            // Handshakes under way keep their turn, however many callers there are.
            self.find_ready(now);
            accepted.is_ok()
        } else {
            self.read(context, call, number, now)
        };
        if may_have_more && !self.ready.contains(&(call, number)) {
            self.ready.push_back((call, number));
        }
        true
    }

    fn open(&mut self, call: Call, peer: &Address, now: Instant) -> Result<(), Failure> {
        self.connectors.insert(call, (Connector::new(call, self.destination(peer), now), Some(peer.token.identity())));
        Ok(())
    }

    fn send(&mut self, call: Call, message: Vec<u8>, _: bool, _: Instant) {
        if let Some((connector, _)) = self.connectors.get_mut(&call) {
            connector.hello = message;
        } else if let Some((socket, _)) = self.handshakes.get(&call) {
            // If this fails, reading the socket will.
            let _ = socket.send(&Packet::Message(message));
        }
    }

    fn establish(&mut self, context: &mut Context<Event>, call: Call, peer: Peer, _: Instant) -> Result<(), Failure> {
        let (socket, path) = self.take_socket(call);
        let rails = peer.address.zip(path).map(|(address, first)| Route {
            token: address.token,
            paths: paths::rails(&first, &self.destination(&address).paths, &self.interfaces, self.links),
        });
        context.post(Event::Up(peer.identity, peer.name, socket, rails.filter(|route| !route.paths.is_empty())));
        Ok(())
    }

    fn add_rail(&mut self, context: &mut Context<Event>, call: Call, peer: Identity) {
        context.post(Event::Rail(peer, self.take_socket(call).0));
    }

    fn close(&mut self, call: Call) {
        self.connectors.remove(&call);
        self.handshakes.remove(&call);
    }

    fn advice(&self, peer: Identity) -> String {
        let connector = self.connectors.values().find(|(_, to)| *to == Some(peer));
        let so_far = connector.map_or(String::new(), |(connector, _)| format!(" ({connector})"));
        format!("{so_far}. Check that it is not stopped, and that no firewall lies between")
    }

    fn command(&mut self, context: &mut Context<Event>, Route { token, paths }: Route, now: Instant) {
        for path in paths {
            let call = context.connections.dial_rail(token);
            let destination = Destination { paths: vec![path], ..Destination::default() };
            self.connectors.insert(call, (Connector::new(call, destination, now), None));
        }
    }

    fn tick(&mut self, context: &mut Context<Event>, now: Instant) -> TaskResult {
        let Self { epoll, options, keepalive, most_sockets, .. } = self;
        let shortage = |keepalive: &Keepalive| shortage(*most_sockets, keepalive);
        let mut resources = Resources { epoll, options, keepalive, shortage: &shortage };
        let mut deadlines = Vec::from_iter(self.retry_accept);
        self.connectors.retain(|&call, (connector, peer)| {
            let result = connector.tick(&mut resources, now).map(|next| deadlines.extend(next));
            if connector.lacks_descriptors() {
                context.connections.evict_idle_caller(now);
            }
            match (&result, peer) {
                (Ok(()), _) => {}
                (Err(failure), Some(peer)) => context.connections.fail(*peer, failure.clone()),
                (Err(_), None) => context.connections.hung_up(call, now),
            }
            result.is_ok()
        });
        deadlines.extend(self.keepalive.tick(now));
        TaskResult { needs_poll: false, deadline: deadlines.into_iter().min() }
    }
}
