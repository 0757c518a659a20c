//! The handshake over an abstract Unix socket, in which two endpoints hand each other their segments.
//!
//! It serves peers that cannot open each other's descriptors in `/proc`, such as those in different containers. Any
//! local user can reach the socket, so nothing is handed over before the other end has proved that it is in the job.

use std::collections::{HashMap, VecDeque};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use estafet_btl::connection::{Call, LONGEST_MESSAGE};
use estafet_btl::manager::{Context, Peer, Wireup};
use estafet_btl::{Address, Failure, Identity, descriptors};
use estafet_progress::{TaskResult, notice};
use estafet_sys::{Uninherited, credentials_behind};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::mailbox::CONNECT;
use crate::segment::{MappedMailbox, Segment};
use crate::wakeup::{Notifier, Target, WakeupSocket};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(1));
/// How soon to try again after back-pressure, and after running out of descriptors.
const RETRY_SEND: Duration = Duration::from_millis(2);
const RETRY_ACCEPT: Duration = Duration::from_millis(100);

/// A peer's segment, for the transport to take a ring in.
pub struct Fetched {
    pub identity: Identity,
    pub name: String,
    /// As we see it, or zero if it lies outside our pid namespace.
    pub pid: u32,
    pub segment: Segment,
}

/// The socket of one call.
struct Handshake {
    socket: Uninherited,
    /// A message that has met back-pressure, and whether our segment goes with it.
    unsent: Option<(Vec<u8>, bool)>,
    /// What came with the last message, unless we had no room for it.
    received: Option<OwnedFd>,
    /// It is closed as soon as nothing is unsent.
    is_over: bool,
}

/// The shared-memory transport's part on the service thread.
pub struct SocketWireup {
    handshakes: HashMap<Call, Handshake>,
    /// The calls that may have something to read.
    ready: VecDeque<Call>,
    listener: Uninherited,
    /// Until then the listener is not watched, so that a lack of descriptors cannot make us spin.
    accept_after: Option<Instant>,
    has_reported_shortage: bool,
    wakeups: WakeupSocket,
    segment: Arc<Segment>,
    mailbox: MappedMailbox,
    notifier: Notifier,
    name: String,
}

/// The failure of a link for lack of resources here.
pub fn setup_failure(error: impl Into<io::Error>) -> Failure {
    let remedy = "check `ulimit -n`, `ulimit -v` and `ulimit -f` on this host";
    Failure::unreachable(format_args!("shared memory could not be set up: {}", error.into()), remedy)
}

fn socket_name(listener: Identity) -> SocketAddrUnix {
    SocketAddrUnix::new_abstract_name(format!("estafet-sm-{listener}").as_bytes()).expect("it is short")
}

fn new_socket() -> rustix::io::Result<Uninherited> {
    descriptors::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)).map(Into::into)
}

impl Handshake {
    fn new(socket: Uninherited) -> Self {
        Self { socket, unsent: None, received: None, is_over: false }
    }

    /// Sends what is unsent, unless this user has too many descriptors in flight. Any other error shows in a read.
    fn flush(&mut self, segment: &Segment) {
        let Some((message, with_segment)) = &self.unsent else { return };
        let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let rights = [segment.as_fd()];
        assert!(!with_segment || control.push(SendAncillaryMessage::ScmRights(&rights)));
        let sent = net::sendmsg(&self.socket, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL);
        if !matches!(sent, Err(Errno::AGAIN | Errno::TOOMANYREFS | Errno::NOBUFS | Errno::INTR)) {
            self.unsent = None;
        }
    }

    /// Reads one message, and returns its length, which is zero at the end.
    fn read(&mut self, into: &mut [u8]) -> rustix::io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let message = net::recvmsg(&self.socket, &mut [IoSliceMut::new(into)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        self.received = control.drain().find_map(|part| match part {
            RecvAncillaryMessage::ScmRights(mut rights) => rights.next(),
            _ => None,
        });
        Ok(message.bytes)
    }
}

impl SocketWireup {
    /// Starts to listen. `notifier` is that of the endpoint at `own`.
    pub fn new(own: &Address, segment: Arc<Segment>, notifier: Notifier) -> io::Result<Self> {
        let listener = new_socket()?;
        net::bind(&listener, &socket_name(own.token.identity()))?;
        net::listen(&listener, i32::MAX)?;
        Ok(Self {
            handshakes: HashMap::new(),
            ready: VecDeque::new(),
            listener,
            accept_after: None,
            has_reported_shortage: false,
            wakeups: WakeupSocket::bind(own.token.identity(), Target::ServiceThread)?,
            mailbox: segment.map_mailbox()?,
            segment,
            notifier,
            name: own.name.clone(),
        })
    }

    /// Lists the calls that are readable, and says whether the listener is.
    fn find_ready(&mut self) -> bool {
        let open = Vec::from_iter(self.handshakes.iter().filter(|(_, handshake)| !handshake.is_over));
        let sockets = open.iter().map(|(_, handshake)| &handshake.socket).chain([&self.listener]);
        let mut watched = Vec::from_iter(sockets.map(|socket| PollFd::new(socket, PollFlags::IN)));
        // After an interruption nothing is marked, and the service thread comes back at once.
        let _ = poll(&mut watched, Some(&Timespec::default()));
        let fired = open.iter().zip(&watched).filter(|(_, watched)| !watched.revents().is_empty());
        self.ready.extend(fired.map(|((call, _), _)| **call));
        self.accept_after.is_none() && watched.last().is_some_and(|listener| !listener.revents().is_empty())
    }

    fn accept(&mut self, context: &mut Context<Fetched>, now: Instant) {
        match descriptors::open(|| net::accept_with(&self.listener, FLAGS)) {
            Ok(socket) => _ = self.handshakes.insert(context.connections.accept(now), Handshake::new(socket.into())),
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
            Err(error) => {
                self.accept_after = Some(now + RETRY_ACCEPT);
                if !std::mem::replace(&mut self.has_reported_shortage, true) {
                    notice(&self.name, format_args!("a peer is waiting to connect, and {}", setup_failure(error)));
                }
            }
        }
    }
}

impl Wireup for SocketWireup {
    type Command = ();
    type Event = Fetched;

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let open = self.handshakes.values().filter(|handshake| !handshake.is_over).map(|it| it.socket.as_fd());
        let listener = self.accept_after.is_none().then(|| self.listener.as_fd());
        open.chain(listener).chain([self.wakeups.as_fd()]).collect()
    }

    fn receive(&mut self, context: &mut Context<Fetched>, now: Instant) -> bool {
        if self.ready.is_empty() && self.find_ready() {
            self.accept(context, now);
            return true;
        }
        let Some(call) = self.ready.pop_front() else { return false };
        let mut bytes = [0; LONGEST_MESSAGE];
        match self.handshakes.get_mut(&call).filter(|it| !it.is_over).map(|handshake| handshake.read(&mut bytes)) {
            None | Some(Err(Errno::AGAIN | Errno::INTR)) => {}
            Some(Ok(len @ 1..)) => context.connections.heard(call, &bytes[..len], now),
            Some(_) => {
                self.handshakes.remove(&call);
                context.connections.hung_up(call, now);
            }
        }
        true
    }

    fn open(&mut self, call: Call, peer: &Address, _: Instant) -> Result<(), Failure> {
        let socket = new_socket().map_err(setup_failure)?;
        match net::connect(&socket, &socket_name(peer.token.identity())) {
            // After a full backlog the socket reads as hung up, and the call is made again.
            Ok(()) | Err(Errno::AGAIN | Errno::INTR) => _ = self.handshakes.insert(call, Handshake::new(socket)),
            Err(Errno::CONNREFUSED) => {
                let why = "nobody listens at its shared-memory socket";
                return Err(Failure::unreachable(why, "see whether it has ended"));
            }
            Err(error) => return Err(setup_failure(error)),
        }
        Ok(())
    }

    fn send(&mut self, call: Call, message: Vec<u8>, is_trusted: bool, _: Instant) {
        if let Some(handshake) = self.handshakes.get_mut(&call) {
            handshake.unsent = Some((message, is_trusted));
            handshake.flush(&self.segment);
        }
    }

    fn establish(&mut self, context: &mut Context<Fetched>, call: Call, peer: Peer, _: Instant) -> Result<(), Failure> {
        let handshake = self.handshakes.get_mut(&call).expect("its last message has just been read");
        let descriptor = handshake.received.take().ok_or_else(|| setup_failure(Errno::MFILE))?;
        descriptors::keep_headroom(&descriptor);
        let segment = Segment::from_descriptor(descriptor).map_err(setup_failure)?;
        let pid = credentials_behind(handshake.socket.as_fd()).map_or(0, |(pid, _)| pid);
        context.post(Fetched { identity: peer.identity, name: peer.name, pid, segment });
        self.close(call);
        Ok(())
    }

    fn close(&mut self, call: Call) {
        match self.handshakes.get_mut(&call) {
            Some(handshake) if handshake.unsent.is_some() => handshake.is_over = true,
            _ => _ = self.handshakes.remove(&call),
        }
    }

    fn advice(&self, _: Identity) -> String {
        ". Check that it is not stopped, and has descriptors to spare (`ulimit -n`)".into()
    }

    fn tick(&mut self, context: &mut Context<Fetched>, now: Instant) -> TaskResult {
        self.accept_after.take_if(|after| *after <= now);
        self.handshakes.retain(|_, handshake| {
            handshake.flush(&self.segment);
            !handshake.is_over || handshake.unsent.is_some()
        });
        if context.has_posted() && self.mailbox.ring(CONNECT) {
            self.notifier.wake(Target::Poller);
        }
        let retry = self.handshakes.values().any(|handshake| handshake.unsent.is_some()).then_some(now + RETRY_SEND);
        TaskResult { needs_poll: self.wakeups.drain(), deadline: retry.into_iter().chain(self.accept_after).min() }
    }
}
