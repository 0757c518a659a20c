//! A transport over Unix sockets, written to be read: it has no RDMA, and looks at every socket when any is readable.
//!
//! A frame is one packet: its kind, its header's length, the header and the payload.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use estafet::transport::*;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

static EAGER_LIMIT: Param<usize> =
    Param::number("btl_unix_eager_limit", "8k", 0..=FRAGMENT, "The longest message that is sent before its match.");

const FRAGMENT: usize = 16 << 10;
const FRAMES_PER_POLL: usize = 16;
/// No frame is this short.
const GOODBYE: &[u8] = &[0];
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// One endpoint's links.
pub struct UnixBtl {
    listener: OwnedFd,
    /// It watches every socket, edge-triggered.
    epoll: OwnedFd,
    /// There may be work for which no further edge will come.
    may_have_work: bool,
    connections: Connections,
    calls: HashMap<Call, OwnedFd>,
    connecting: HashMap<Identity, PeerId>,
    links: HashMap<PeerId, OwnedFd>,
    failed: Vec<(PeerId, Failure)>,
    limits: Limits,
    packet: Vec<u8>,
}

fn socket() -> rustix::io::Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
}

fn place(listener: Identity) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("btl-unix-{listener}").as_bytes())
}

fn watch(epoll: &OwnedFd, socket: OwnedFd) -> rustix::io::Result<OwnedFd> {
    let events = epoll::EventFlags::IN | epoll::EventFlags::OUT | epoll::EventFlags::ET;
    epoll::add(epoll, &socket, epoll::EventData::new_u64(0), events).map(|()| socket)
}

/// Any failure but back-pressure shows when the socket is next read.
fn write(socket: &OwnedFd, packet: &[u8]) -> Result<(), Full> {
    if net::send(socket, packet, SendFlags::NOSIGNAL) == Err(Errno::AGAIN) { Err(Full) } else { Ok(()) }
}

/// The next packet, if there is one. It is empty at the end.
fn read<'a>(socket: &OwnedFd, into: &'a mut [u8], flags: RecvFlags) -> Option<&'a [u8]> {
    match net::recv(socket, &mut *into, flags) {
        Err(Errno::AGAIN) => None,
        // It is reported once, and ahead of the last packets.
        Err(Errno::CONNRESET) => read(socket, into, flags),
        result => Some(&into[..result.map_or(0, |(len, _)| len)]),
    }
}

impl Component for UnixBtl {
    const NAME: &'static str = "unix";
    const PARAMS: &'static [&'static Spec] = &[&EAGER_LIMIT.spec];

    fn open(settings: &Settings, own: &mut Address) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let listener = socket()?;
        net::bind(&listener, &place(own.token.identity())?)?;
        net::listen(&listener, i32::MAX)?;
        // The listener's name follows from the identity, so there is nothing more to say.
        own.add_entry(Self::NAME, Vec::new());
        Ok(Self {
            listener: watch(&epoll, listener)?,
            epoll,
            may_have_work: false,
            connections: Connections::new(own, Token::random()?),
            calls: HashMap::new(),
            connecting: HashMap::new(),
            links: HashMap::new(),
            failed: Vec::new(),
            limits: Limits::new(settings.get(&EAGER_LIMIT), FRAGMENT, 1),
            packet: vec![0; 2 + MAX_HEADER + FRAGMENT],
        })
    }

    fn reaches(own: &Address, other: &Address) -> bool {
        own.is_beside(other)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl UnixBtl {
    fn has_work(&mut self) -> bool {
        let mut events = [MaybeUninit::uninit(); 64];
        let fired = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())).is_ok_and(|it| !it.0.is_empty());
        self.may_have_work |= fired || self.connections.deadline().is_some_and(|due| due <= Instant::now());
        self.may_have_work
    }

    /// Feeds the handshake what has happened, and does what it asks.
    fn run_handshakes(&mut self, sink: &mut impl Sink) {
        let now = Instant::now();
        self.connections.tick(now);
        while let Ok(caller) = net::accept_with(&self.listener, FLAGS).and_then(|it| watch(&self.epoll, it)) {
            self.calls.insert(self.connections.accept(now), caller);
        }
        for (&call, socket) in &self.calls {
            if let Some(message) = read(socket, &mut self.packet[..LONGEST_MESSAGE], RecvFlags::empty()) {
                self.connections.heard(call, message, now);
                self.may_have_work = true;
            }
        }
        while let Some(action) = self.connections.next_action() {
            self.may_have_work = true;
            match action {
                Action::Dial(call, peer) => self.dial(call, peer, now),
                Action::Say(call, bytes) | Action::Offer(call, _, bytes) => {
                    // A new socket has room.
                    if let Some(socket) = self.calls.get(&call) {
                        _ = write(socket, &bytes);
                    }
                }
                Action::Up(call, identity, name) => {
                    self.links.extend(sink.connected(identity, &name, self.limits).zip(self.calls.remove(&call)));
                }
                Action::HangUp(call) | Action::Rail(call, _) => drop(self.calls.remove(&call)),
                Action::Fail(identity, failure) => {
                    self.failed.extend(self.connecting.remove(&identity).zip(Some(failure)))
                }
                Action::Notice(_, text) => eprintln!("btl-unix: {text}"),
            }
        }
    }

    fn dial(&mut self, call: Call, peer: Identity, now: Instant) {
        match socket().and_then(|it| net::connect(&it, &place(peer)?).and_then(|()| watch(&self.epoll, it))) {
            Ok(socket) => drop(self.calls.insert(call, socket)),
            Err(Errno::AGAIN) => self.connections.hung_up(call, now),
            Err(why) => self.connections.fail(peer, Failure::unreachable(why, "make sure that it is still running")),
        }
    }
}

/// Hands over a share of one link's frames. Says whether there were any, or how the link has ended.
fn deliver(peer: PeerId, socket: &OwnedFd, packet: &mut [u8], sink: &mut impl Sink) -> Result<bool, Failure> {
    for taken in 0..FRAMES_PER_POLL {
        let frame = match read(socket, packet, RecvFlags::PEEK) {
            None => return Ok(taken > 0),
            Some([]) => return Err(Failure::died()),
            Some(GOODBYE) => return Err(Failure::closed()),
            Some(&[kind @ ..KINDS, len, ref rest @ ..]) if usize::from(len) <= rest.len().min(MAX_HEADER) => {
                Frame { kind, header: &rest[..len.into()], payload: &rest[len.into()..], rest: 0 }
            }
            Some(_) => return Err(Failure::protocol("a packet that is no frame")),
        };
        if sink.frame(peer, frame) == Flow::Leave {
            break;
        }
        read(socket, &mut [], RecvFlags::empty());
    }
    Ok(true)
}

// SAFETY: it takes no region, and hands on each frame as it came from that peer's socket.
unsafe impl Transport for UnixBtl {
    fn connect(&mut self, peer: PeerId, address: &Address) -> Result<(), Failure> {
        self.connecting.insert(address.token.identity(), peer);
        self.connections.dial(address.token, &address.name, Instant::now());
        self.may_have_work = true;
        Ok(())
    }

    fn send(&mut self, peer: PeerId, kind: u8, header: &[u8], mut payload: Payload<'_>) -> Result<(), Full> {
        let Some(socket) = self.links.get(&peer) else { return Ok(()) };
        // A packer must be left alone if the frame is refused, so we ask first. A socket is writable while three
        // quarters of its buffer are free.
        let mut asked = [rustix::event::PollFd::new(socket, rustix::event::PollFlags::OUT)];
        if rustix::event::poll(&mut asked, Some(&Timespec::default())) != Ok(1) {
            return Err(Full);
        }
        let start = 2 + header.len();
        let end = 2 + header.len() + payload.remaining();
        self.packet[..start].copy_from_slice(&[&[kind, header.len() as u8], header].concat());
        payload.take(&mut self.packet[start..end]);
        write(socket, &self.packet[..end])
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        if !self.has_work() {
            return false;
        }
        self.may_have_work = false;
        self.run_handshakes(sink);
        self.links.retain(|&peer, socket| {
            let delivered = deliver(peer, socket, &mut self.packet, sink);
            self.may_have_work |= delivered == Ok(true);
            delivered.map_err(|failure| sink.lost(peer, failure)).is_ok()
        });
        for (peer, failure) in self.failed.drain(..) {
            sink.lost(peer, failure);
        }
        true
    }

    fn sever(&mut self, peer: PeerId, failure: Failure) {
        self.failed.extend(self.links.remove(&peer).map(|_| (peer, failure)));
        self.may_have_work = true;
    }

    fn arm(&mut self) -> Armed {
        if self.has_work() { Armed::Busy } else { Armed::Soundly }
    }

    fn disarm(&mut self) {}

    fn close(&mut self) -> Option<PeerId> {
        self.links.retain(|_, socket| write(socket, GOODBYE).is_err());
        self.links.keys().next().copied()
    }
}
