//! The service thread's part: the listener, the handshakes, and the watch for peers that end.
//!
//! Any local user can reach an abstract socket, so nothing is handed over or mapped before the
//! other end has proved that it belongs to the job.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use estafet_btl::connection::{Action, Call, Connections, LONGEST_MESSAGE};
use estafet_btl::{Address, Failure, Identity, Token};
use estafet_progress::{Attended, Duty, Waker, notice};
use estafet_sys::Uninherited;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use crate::link::Link;
use crate::mailbox::SERVICE;
use crate::segment::{MailboxMemory, RingMemory, RingSizes};
use crate::socket;

/// How soon to try again after back-pressure, and after running out of descriptors.
const RETRY: Duration = Duration::from_millis(2);
const RETRY_ACCEPT: Duration = Duration::from_millis(100);
/// Callers accepted in one go, so that handshakes under way keep their turn.
const ACCEPTS_PER_TURN: usize = 32;
/// Epoll's data is a call's number, which is never zero, with this bit for the peer's pidfd.
const PROCESS: u64 = 1 << 63;
const NO_CALL: u64 = 0;

/// What the transport is told.
pub enum Event {
    Up(Identity, String, Box<Link>),
    Failed(Identity, Failure),
    /// The peer's socket or process has ended.
    Ended(Identity),
}

/// What the transport and the switchboard both hold.
pub struct Shared {
    pub mailbox: MailboxMemory,
    /// The NUMA node of this endpoint's CPUs, if they have just one.
    pub node: Option<u32>,
    /// Wakes this endpoint's poller.
    pub waker: Waker,
    /// Wakes the switchboard.
    pub bell: Waker,
}

/// A call whose handshake is under way.
struct Line {
    socket: Arc<OwnedFd>,
    /// Actions that back-pressure has held up.
    todo: VecDeque<Action>,
    outbound: Option<(RingMemory, OwnedFd)>,
    /// What came with the last message.
    offer: rustix::io::Result<Vec<OwnedFd>>,
}

/// A link that is up.
struct Watched {
    peer: Identity,
    socket: Arc<OwnedFd>,
    process: Option<Arc<OwnedFd>>,
}

enum Trouble {
    BackPressure,
    HungUp,
    Fatal(Identity, Failure),
}

/// The shared-memory transport's duty on the service thread.
pub struct Switchboard {
    connections: Connections,
    lines: HashMap<Call, Line>,
    watched: HashMap<Call, Watched>,
    epoll: OwnedFd,
    listener: Uninherited,
    shared: Arc<Shared>,
    dials: mpsc::Receiver<(Token, String)>,
    events: mpsc::Sender<Event>,
    mailbox: OwnedFd,
    process: Option<OwnedFd>,
    ring_sizes: RingSizes,
    name: String,
    news: bool,
    shortage_reported: bool,
}

fn shortage(error: impl Into<io::Error>) -> Failure {
    let remedy = "each local peer takes three descriptors and two mappings: check `ulimit -n` and `ulimit -v`";
    Failure::unreachable(format_args!("shared memory could not be set up: {}", error.into()), remedy)
}

fn sending_trouble(error: Errno) -> Trouble {
    if socket::is_back_pressure(error) { Trouble::BackPressure } else { Trouble::HungUp }
}

impl Switchboard {
    pub(crate) fn new(
        own: &Address,
        ring_sizes: RingSizes,
        (shared, mailbox): (Arc<Shared>, OwnedFd),
        dials: mpsc::Receiver<(Token, String)>,
        events: mpsc::Sender<Event>,
    ) -> io::Result<Self> {
        let (epoll, listener) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, socket::listen(own.token.identity())?);
        for descriptor in [listener.as_fd(), shared.bell.as_fd()] {
            epoll::add(&epoll, descriptor, EventData::new_u64(NO_CALL), EventFlags::IN | EventFlags::ET)?;
        }
        Ok(Self {
            connections: Connections::new(own, Token::random()?),
            lines: HashMap::new(),
            watched: HashMap::new(),
            epoll,
            listener,
            shared,
            dials,
            events,
            mailbox,
            // Without one, peers learn of our death when the last holder of our sockets has gone.
            process: pidfd_open(getpid(), PidfdFlags::empty()).ok(),
            ring_sizes,
            name: own.name.clone(),
            news: false,
            shortage_reported: false,
        })
    }

    fn tell(&mut self, event: Event) {
        // If the transport is gone, so is the need.
        let _ = self.events.send(event);
        self.shared.mailbox.ring(SERVICE);
        self.news = true;
    }

    fn watch(&self, descriptor: &OwnedFd, data: u64) -> rustix::io::Result<()> {
        epoll::add(&self.epoll, descriptor, EventData::new_u64(data), EventFlags::IN)
    }

    /// Closing is not enough while another process holds the same file.
    fn unwatch(&self, descriptor: &OwnedFd) {
        // It fails only for one that was never added.
        let _ = epoll::delete(&self.epoll, descriptor);
    }

    fn open_line(&mut self, call: Call, socket: OwnedFd) {
        let line = Line { socket: Arc::new(socket), todo: VecDeque::new(), outbound: None, offer: Ok(Vec::new()) };
        self.lines.insert(call, line);
    }

    /// Returns how soon to try again. The listener is edge-triggered, so that a shortage cannot make us spin.
    fn accept(&mut self, now: Instant) -> Option<Duration> {
        for _ in 0..ACCEPTS_PER_TURN {
            match socket::accept(&self.listener) {
                Ok(socket) => {
                    let call = self.connections.accept(now);
                    match self.watch(&socket, call.0) {
                        Ok(()) => self.open_line(call, socket),
                        Err(_) => self.connections.hung_up(call, now),
                    }
                }
                Err(Errno::AGAIN) => return None,
                // The kernel looks for a free descriptor before it looks for a caller.
                Err(_) if !socket::has_caller(&self.listener) => return None,
                Err(error) => {
                    if !std::mem::replace(&mut self.shortage_reported, true) {
                        notice(&self.name, format_args!("a peer is waiting to connect, and {}", shortage(error)));
                    }
                    return Some(RETRY_ACCEPT);
                }
            }
        }
        Some(Duration::ZERO)
    }

    fn hear(&mut self, call: Call, now: Instant) {
        let mut bytes = [0; LONGEST_MESSAGE];
        let socket =
            self.lines.get(&call).map(|line| &line.socket).or(self.watched.get(&call).map(|link| &link.socket));
        let Some(socket) = socket else { return };
        match (socket::receive(socket, &mut bytes), self.lines.get_mut(&call)) {
            (Err(Errno::AGAIN | Errno::INTR), _) => {}
            (Ok((len @ 1.., offer)), Some(line)) if line.todo.is_empty() => {
                line.offer = offer;
                self.connections.heard(call, &bytes[..len], now);
            }
            (_, Some(_)) => self.end_line(call, Trouble::HungUp, now),
            // A nudge: the visit that follows empties the peer's ring.
            (Ok((1.., _)), None) => self.news = true,
            (_, None) => self.end_link(call),
        }
    }

    fn end_link(&mut self, call: Call) {
        if let Some(Watched { peer, socket, process }) = self.watched.remove(&call) {
            [Some(socket), process].iter().flatten().for_each(|descriptor| self.unwatch(descriptor));
            self.tell(Event::Ended(peer));
        }
    }

    fn end_line(&mut self, call: Call, trouble: Trouble, now: Instant) {
        let Some(line) = self.lines.remove(&call) else { return };
        self.unwatch(&line.socket);
        match (trouble, line.todo.back()) {
            (Trouble::Fatal(peer, failure), _) => self.connections.fail(peer, failure),
            // We have accepted it, so no other call will follow.
            (_, Some(Action::Up(_, peer, _))) => self.connections.fail(*peer, Failure::died()),
            _ => self.connections.hung_up(call, now),
        }
    }

    /// Carries out the state machine's actions, as far as back-pressure allows.
    fn act(&mut self, now: Instant) {
        let mut touched = Vec::new();
        loop {
            match self.connections.next_action() {
                Some(Action::Fail(peer, failure)) => self.tell(Event::Failed(peer, failure)),
                Some(Action::Notice(_, text)) => {
                    let advice = "Check that it is not stopped, and has descriptors to spare (`ulimit -n`)";
                    notice(&self.name, format_args!("{text}. {advice}"));
                }
                // No member asks for one.
                Some(Action::Rail(call, _)) => self.end_line(call, Trouble::HungUp, now),
                Some(Action::HangUp(call)) => {
                    // A refusal may be waiting to be said first.
                    self.work_off(call, now);
                    self.end_line(call, Trouble::HungUp, now);
                }
                Some(
                    action @ (Action::Dial(call, _)
                    | Action::Say(call, _)
                    | Action::Offer(call, ..)
                    | Action::Up(call, ..)),
                ) => {
                    if let Action::Dial(_, peer) = action {
                        match socket::new() {
                            Ok(socket) => self.open_line(call, socket),
                            Err(error) => self.connections.fail(peer, shortage(error)),
                        }
                    }
                    self.lines.entry(call).and_modify(|line| line.todo.push_back(action));
                    touched.push(call);
                }
                None => match touched.pop() {
                    Some(call) => self.work_off(call, now),
                    None => return,
                },
            }
        }
    }

    fn work_off(&mut self, call: Call, now: Instant) {
        let Some(mut line) = self.lines.remove(&call) else { return };
        let mut result = Ok(());
        while result.is_ok()
            && let Some(action) = line.todo.pop_front()
        {
            result = match &action {
                Action::Dial(_, peer) => self.dial(call, &line, *peer),
                Action::Say(_, bytes) => socket::send(&line.socket, bytes, &[]).map_err(sending_trouble),
                Action::Offer(_, peer, bytes) => self.offer(&mut line, *peer, bytes),
                Action::Up(_, peer, name) => match self.link_up(call, &mut line, *peer, name) {
                    Ok(()) => return,
                    Err(error) => Err(Trouble::Fatal(*peer, shortage(error))),
                },
                _ => unreachable!("only actions on a call are queued"),
            };
            if result.is_err() {
                line.todo.push_front(action);
            }
        }
        self.lines.insert(call, line);
        match result {
            Ok(()) | Err(Trouble::BackPressure) => {}
            Err(trouble) => self.end_line(call, trouble, now),
        }
    }

    fn dial(&self, call: Call, line: &Line, peer: Identity) -> Result<(), Trouble> {
        socket::connect(&line.socket, peer).and_then(|()| self.watch(&line.socket, call.0)).map_err(|error| match error
        {
            _ if socket::is_back_pressure(error) => Trouble::BackPressure,
            Errno::CONNREFUSED => Trouble::Fatal(
                peer,
                Failure::unreachable("nobody listens at its shared-memory socket", "see whether it has ended"),
            ),
            _ => Trouble::Fatal(peer, shortage(error)),
        })
    }

    fn offer(&self, line: &mut Line, peer: Identity, bytes: &[u8]) -> Result<(), Trouble> {
        let made = line.outbound.take().map_or_else(|| RingMemory::create(self.ring_sizes), Ok);
        let (_, ring) = &*line.outbound.insert(made.map_err(|error| Trouble::Fatal(peer, shortage(error)))?);
        let mut descriptors = vec![ring.as_fd(), self.mailbox.as_fd(), self.shared.waker.as_fd()];
        descriptors.extend(self.process.as_ref().map(AsFd::as_fd));
        socket::send(&line.socket, bytes, &descriptors).map_err(sending_trouble)
    }

    fn link_up(&mut self, call: Call, line: &mut Line, peer: Identity, name: &str) -> io::Result<()> {
        let (outbound, _) = line.outbound.take().expect("an offer comes before a link");
        let offer = std::mem::replace(&mut line.offer, Ok(Vec::new()))?;
        let (link, process) = Link::new(Arc::clone(&line.socket), outbound, offer, &self.shared)?;
        process.iter().try_for_each(|process| self.watch(process, call.0 | PROCESS))?;
        self.watched.insert(call, Watched { peer, socket: Arc::clone(&line.socket), process });
        self.tell(Event::Up(peer, name.into(), Box::new(link)));
        Ok(())
    }
}

impl Drop for Switchboard {
    fn drop(&mut self) {
        // A forked child may hold them too, and callers would then wait for as long as it lives.
        self.lines.values().for_each(|line| socket::end(&line.socket));
    }
}

impl Duty for Switchboard {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn attend(&mut self, now: Instant) -> Attended {
        let mut space = [MaybeUninit::uninit(); 64];
        // The only error is EINTR, and the descriptor then stays readable.
        let ready = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default())).map(|(ready, _)| ready);
        for data in ready.iter().flat_map(|ready| ready.iter()).map(|event| { event.data }.u64()) {
            if data & PROCESS == 0 {
                self.hear(Call(data), now);
            } else {
                self.end_link(Call(data & !PROCESS));
            }
            self.act(now);
        }
        let accept_again = self.accept(now);
        while let Ok((token, name)) = self.dials.try_recv() {
            self.connections.dial(token, &name, now);
        }
        let held_up = |lines: &HashMap<Call, Line>| -> Vec<_> {
            lines.iter().filter(|(_, line)| !line.todo.is_empty()).map(|(&call, _)| call).collect()
        };
        held_up(&self.lines).into_iter().for_each(|call| self.work_off(call, now));
        self.connections.tick(now);
        self.act(now);
        let retry = (!held_up(&self.lines).is_empty()).then_some(RETRY);
        let deadlines = [accept_again, retry].into_iter().flatten().map(|pause| now + pause);
        Attended { news: std::mem::take(&mut self.news), deadline: deadlines.chain(self.connections.deadline()).min() }
    }
}
