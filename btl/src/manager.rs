//! Connection set-up on the service thread, for every transport that has one.
//!
//! ```text
//!   transport ── Handle ── commands ──► ConnectionManager ──► Connections   the handshake's state machine
//!                       ◄── events ───                    ──► Wireup        the transport's sockets or queue pairs
//! ```

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use estafet_progress::{ServiceTask, TaskResult, Waker, notice};

use crate::address::{Address, Identity, Token};
use crate::connection::{Action, Call, Connections};
use crate::contract::{PeerId, Sink};
use crate::failure::Failure;

/// After this many handshake messages, the other tasks of the service thread get their turn.
const MESSAGES_PER_RUN: usize = 64;

/// A transport's part in a handshake: it carries the messages, and turns a finished call into a link.
pub trait Wireup: Send {
    /// What the transport asks of it, beside connections.
    type Command: Send;
    /// What it tells the transport, such as a new link.
    type Event: Send;

    /// The manager runs when one of these is readable.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// Gives the state machine one new call, message or hang-up. Returns false if there is none.
    fn receive(&mut self, context: &mut Context<Self::Event>, now: Instant) -> bool;

    /// The transport wants a link to `peer`. A wireup with a limit on connections may start that later.
    fn connect(&mut self, context: &mut Context<Self::Event>, peer: Address, now: Instant) {
        context.connect(peer, now);
    }

    /// Opens `call` to the listener of `peer`.
    fn open(&mut self, call: Call, peer: &Address, now: Instant) -> Result<(), Failure>;

    /// Sends one message. If the other end `is_trusted`, what the transport hands over goes with it.
    fn send(&mut self, call: Call, message: Vec<u8>, is_trusted: bool, now: Instant);

    /// Makes `call` the link to `peer`, and posts that to the transport.
    fn establish(
        &mut self,
        context: &mut Context<Self::Event>,
        call: Call,
        peer: Peer,
        now: Instant,
    ) -> Result<(), Failure>;

    /// Makes `call` one more rail of the link to `peer`. A transport without rails closes it.
    fn add_rail(&mut self, _context: &mut Context<Self::Event>, call: Call, _peer: Identity) {
        self.close(call);
    }

    /// Closes `call`, if it is open.
    fn close(&mut self, call: Call);

    /// There will be no link to `peer`.
    fn give_up(&mut self, _peer: Identity) {}

    /// What the user should check when `peer` does not answer. It follows a sentence that has no full stop yet.
    fn advice(&self, peer: Identity) -> String;

    /// Carries out a command of the transport's.
    fn command(&mut self, _context: &mut Context<Self::Event>, _command: Self::Command, _now: Instant) {}

    /// Does what is due. It is called last in every run.
    fn tick(&mut self, context: &mut Context<Self::Event>, now: Instant) -> TaskResult;
}

/// The other end of a finished handshake.
pub struct Peer {
    /// Its public name.
    pub identity: Identity,
    /// What messages call it.
    pub name: String,
    /// Its address, if this end has asked for the connection too.
    pub address: Option<Address>,
}

enum Command<C> {
    Connect(Address),
    Transport(C),
}

enum Event<E> {
    Failed(Identity, Failure),
    Transport(E),
}

struct Shared {
    has_events: AtomicBool,
    has_commands: Waker,
}

/// What a [`Wireup`] reports to.
pub struct Context<E> {
    /// The handshake's state machine.
    pub connections: Connections,
    /// The peers that this end is connecting to.
    connecting: HashMap<Identity, Address>,
    events: mpsc::Sender<Event<E>>,
    shared: Arc<Shared>,
    has_posted: bool,
}

impl<E> Context<E> {
    /// Starts to connect to `peer`, if that is idle, and says whether it was.
    pub fn connect(&mut self, peer: Address, now: Instant) -> bool {
        let was_idle = self.connections.dial(peer.token, &peer.name, now);
        if was_idle {
            self.connecting.insert(peer.token.identity(), peer);
        }
        was_idle
    }

    /// Hands `event` to the transport, if that is still open, and has the engine polled.
    pub fn post(&mut self, event: E) {
        self.post_any(Event::Transport(event));
    }

    /// Whether this run has posted anything.
    pub fn has_posted(&self) -> bool {
        self.has_posted
    }

    fn post_any(&mut self, event: Event<E>) {
        self.has_posted |= self.events.send(event).is_ok();
        // Release, with the Acquire in `Handle::next_outcome`.
        self.shared.has_events.store(true, Release);
    }
}

/// The service thread's task of making a transport's connections.
pub struct ConnectionManager<W: Wireup> {
    wireup: W,
    context: Context<W::Event>,
    commands: mpsc::Receiver<Command<W::Command>>,
    name: String,
}

impl<W: Wireup> ConnectionManager<W> {
    /// Makes the manager of the endpoint at `own`, and the transport's handle to it.
    /// The handshake tells peers that this endpoint is called `name_to_send`.
    pub fn new(wireup: W, own: &Address, name_to_send: &str) -> io::Result<(Self, Handle<W>)> {
        let shared = Arc::new(Shared { has_events: AtomicBool::new(false), has_commands: Waker::new()? });
        let (command_sender, commands) = mpsc::channel();
        let (event_sender, events) = mpsc::channel();
        let connections = Connections::new(&Address::new(own.token, name_to_send), Token::random()?);
        let context = Context {
            connections,
            connecting: HashMap::new(),
            events: event_sender,
            shared: Arc::clone(&shared),
            has_posted: false,
        };
        let manager = Self { wireup, context, commands, name: own.name.clone() };
        Ok((manager, Handle { commands: command_sender, events, shared, connecting: HashMap::new() }))
    }

    /// For tests that hand the transport a link without a handshake.
    pub fn context(&mut self) -> &mut Context<W::Event> {
        &mut self.context
    }

    /// Carries out the state machine's actions.
    fn act(&mut self, now: Instant) {
        let Self { wireup, context, .. } = self;
        while let Some(action) = context.connections.next_action() {
            match action {
                // The wireup opens the calls for rails by itself.
                Action::Dial(call, peer) => {
                    let opened = context.connecting.get(&peer).map(|address| wireup.open(call, address, now));
                    if let Some(Err(failure)) = opened {
                        context.connections.fail(peer, failure);
                    }
                }
                Action::Say(call, message) => wireup.send(call, message, false, now),
                Action::Offer(call, _, message) => wireup.send(call, message, true, now),
                Action::Up(call, identity, name) => {
                    let peer = Peer { identity, name, address: context.connecting.remove(&identity) };
                    if let Err(failure) = wireup.establish(context, call, peer, now) {
                        wireup.close(call);
                        context.connections.fail(identity, failure);
                    }
                }
                Action::Rail(call, peer) => wireup.add_rail(context, call, peer),
                Action::HangUp(call) => wireup.close(call),
                Action::Fail(peer, failure) => {
                    context.connecting.remove(&peer);
                    wireup.give_up(peer);
                    context.post_any(Event::Failed(peer, failure));
                }
                Action::Notice(peer, text) => notice(&self.name, format_args!("{text}{}", wireup.advice(peer))),
            }
        }
    }
}

impl<W: Wireup> ServiceTask for ConnectionManager<W> {
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let mut descriptors = self.wireup.descriptors();
        descriptors.push(self.context.shared.has_commands.as_fd());
        descriptors
    }

    fn run(&mut self, now: Instant) -> TaskResult {
        let mut received = 0;
        while received < MESSAGES_PER_RUN && self.wireup.receive(&mut self.context, now) {
            self.act(now);
            received += 1;
        }
        self.context.shared.has_commands.reset();
        while let Ok(command) = self.commands.try_recv() {
            match command {
                Command::Connect(address) => self.wireup.connect(&mut self.context, address, now),
                Command::Transport(command) => self.wireup.command(&mut self.context, command, now),
            }
        }
        self.context.connections.tick(now);
        self.act(now);
        let result = self.wireup.tick(&mut self.context, now);
        let had_actions = self.context.connections.has_actions();
        self.act(now);
        // The wireup gets one more tick after whatever its own tick has led to.
        let again = (had_actions || received == MESSAGES_PER_RUN).then_some(now);
        TaskResult {
            needs_poll: result.needs_poll | std::mem::take(&mut self.context.has_posted),
            deadline: [again, result.deadline, self.context.connections.deadline()].into_iter().flatten().min(),
        }
    }
}

/// A transport's end of its [`ConnectionManager`].
pub struct Handle<W: Wireup> {
    commands: mpsc::Sender<Command<W::Command>>,
    events: mpsc::Receiver<Event<W::Event>>,
    shared: Arc<Shared>,
    /// The peers that [`connect`](Self::connect) was called for, and whose outcome is open.
    connecting: HashMap<Identity, PeerId>,
}

/// What has come of a handshake.
pub enum Outcome<E> {
    /// There will be no link to this peer.
    Failed(PeerId, Failure),
    /// The wireup has posted this.
    Event(E),
}

impl<W: Wireup> Handle<W> {
    /// Starts to connect to `peer`.
    pub fn connect(&mut self, peer: PeerId, address: &Address) {
        self.connecting.insert(address.token.identity(), peer);
        self.send(Command::Connect(address.clone()));
    }

    /// Forgets the request for a connection to `identity`, and returns the peer if there was one.
    pub fn finish(&mut self, identity: Identity) -> Option<PeerId> {
        self.connecting.remove(&identity)
    }

    /// Has the wireup do something.
    pub fn command(&self, command: W::Command) {
        self.send(Command::Transport(command));
    }

    fn send(&self, command: Command<W::Command>) {
        if self.commands.send(command).is_ok() {
            self.shared.has_commands.wake();
        }
    }

    /// Whether there may be events, for the price of a load.
    #[inline(always)]
    pub fn has_events(&self) -> bool {
        // Relaxed: `next_outcome` follows.
        self.shared.has_events.load(Relaxed)
    }

    /// The oldest outcome.
    pub fn next_outcome(&mut self) -> Option<Outcome<W::Event>> {
        loop {
            let event = self.events.try_recv().or_else(|_| {
                // Acquire, with the Release in `Context::post_any`: an event that this hides is found below.
                self.shared.has_events.swap(false, Acquire);
                self.events.try_recv().inspect(|_| self.shared.has_events.store(true, Relaxed))
            });
            match event.ok()? {
                Event::Transport(event) => return Some(Outcome::Event(event)),
                Event::Failed(identity, failure) => {
                    if let Some(peer) = self.finish(identity) {
                        return Some(Outcome::Failed(peer, failure));
                    }
                }
            }
        }
    }

    /// The wireup's oldest event. Connections that have failed before it are reported to `sink`.
    pub fn next_event(&mut self, sink: &mut impl Sink) -> Option<W::Event> {
        loop {
            match self.next_outcome()? {
                Outcome::Failed(peer, failure) => sink.lost(peer, failure),
                Outcome::Event(event) => return Some(event),
            }
        }
    }

    /// Drops the events that have come, and those that will.
    pub fn close(&mut self) {
        self.events = mpsc::channel().1;
    }
}
