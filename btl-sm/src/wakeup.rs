//! Waking a peer, and telling whether it lives, through abstract datagram sockets.
//!
//! An endpoint binds two names: one wakes whoever sleeps on its engine, and one has its service thread poll. Anybody
//! on the host can send to them, which costs a poll and no more. The kernel frees both when the process ends.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use estafet_btl::{Identity, descriptors};
use estafet_sys::Uninherited;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

/// A drain ends after this many datagrams, so that a stranger cannot keep us in it.
const MOST_DRAINED: usize = 1024;

/// Which of an endpoint's sockets.
#[derive(Clone, Copy)]
pub enum Target {
    Poller,
    ServiceThread,
}

fn name(owner: Identity, target: Target) -> SocketAddrUnix {
    let suffix = match target {
        Target::Poller => "poller",
        Target::ServiceThread => "service",
    };
    SocketAddrUnix::new_abstract_name(format!("estafet-wake-{owner}-{suffix}").as_bytes()).expect("it is short")
}

fn socket() -> Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    descriptors::open(|| net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None))
}

/// One of this endpoint's two sockets.
pub struct WakeupSocket(Uninherited);

impl WakeupSocket {
    pub fn bind(owner: Identity, target: Target) -> Result<Self> {
        let socket = Uninherited::from(socket()?);
        net::bind(&socket, &name(owner, target))?;
        Ok(Self(socket))
    }

    /// Reads what has come, and says whether that was anything.
    pub fn drain(&self) -> bool {
        (0..MOST_DRAINED).take_while(|_| net::recv(&self.0, &mut [0u8; 1], RecvFlags::empty()).is_ok()).count() > 0
    }
}

impl AsFd for WakeupSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The means to wake one endpoint. All those of a process share one socket.
#[derive(Clone)]
pub struct Notifier {
    socket: Arc<OwnedFd>,
    owner: Identity,
}

impl Notifier {
    pub fn new(owner: Identity) -> Result<Self> {
        Ok(Self { socket: Arc::new(socket()?), owner })
    }

    /// One for another endpoint.
    pub fn to(&self, owner: Identity) -> Self {
        Self { socket: Arc::clone(&self.socket), owner }
    }

    #[cold]
    pub fn wake(&self, target: Target) {
        let name = name(self.owner, target);
        let send = |socket: &OwnedFd| net::sendto(socket, &[0], SendFlags::NOSIGNAL, &name);
        // Datagrams count against their sender until they are read, and a few hundred peers fill its buffer.
        // If a new socket fails too, the peer has datagrams waiting or is gone.
        if send(&self.socket) == Err(Errno::AGAIN) {
            let _ = socket().and_then(|fresh| send(&fresh));
        }
    }

    /// Whether the endpoint has been dropped, or its process has ended.
    pub fn is_gone(&self) -> bool {
        net::connect(&self.socket, &name(self.owner, Target::Poller)) == Err(Errno::CONNREFUSED)
    }
}

#[cfg(test)]
mod tests {
    use estafet_btl::Token;

    use super::*;

    #[test]
    fn each_of_many_peers_is_woken_though_none_reads_and_is_gone_with_its_socket() {
        let first = Notifier::new(Token::random().unwrap().identity()).unwrap();
        let wake_new_peer = |_| {
            let owner = Token::random().unwrap().identity();
            let socket = WakeupSocket::bind(owner, Target::Poller).unwrap();
            first.to(owner).wake(Target::Poller);
            (socket, first.to(owner))
        };
        for (socket, notifier) in Vec::from_iter((0..700).map(wake_new_peer)) {
            assert!(socket.drain() && !notifier.is_gone());
            drop(socket);
            assert!(notifier.is_gone());
        }
    }
}
