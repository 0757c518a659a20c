//! Ways past the listener, so that a fuzzer can feed the decoders through a socket pair.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use estafet_btl::Identity;

use crate::Switchboard;
pub use crate::greeting::{Line, Said, Shortage, Trouble};
use crate::socket::Socket;
use crate::switchboard::Event;

fn socket(descriptor: OwnedFd) -> Socket {
    Socket::new(descriptor, SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))
}

/// A non-blocking stream socket as a line whose handshake is under way.
pub fn line(descriptor: OwnedFd) -> Line {
    Line::new(socket(descriptor))
}

impl Switchboard {
    /// Hands the transport non-blocking stream sockets as the rails of a link to `peer`.
    pub fn adopt(&mut self, peer: Identity, [first, second]: [OwnedFd; 2]) {
        self.post.tell(Event::Up(peer, "the fuzzer".into(), Arc::new(socket(first)), None));
        self.post.tell(Event::Rail(peer, Arc::new(socket(second))));
    }
}
