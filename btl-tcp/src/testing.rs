//! Ways past the listener, so that a fuzzer can feed the decoders through a socket pair.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use estafet_btl::{Address, Identity};
use estafet_mca::Settings;

pub use crate::handshake::{HandshakeError, HandshakeSocket, Packet, Shortage};
use crate::socket::Socket;
use crate::transport::TcpBtl;
use crate::wireup::Event;

fn socket(descriptor: OwnedFd) -> Socket {
    Socket::new(descriptor, SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))
}

/// A non-blocking stream socket as one whose handshake is under way.
pub fn handshake_socket(descriptor: OwnedFd) -> HandshakeSocket {
    HandshakeSocket::new(socket(descriptor))
}

/// A transport that has non-blocking stream sockets as the rails of a link to `peer`.
pub fn with_link(settings: &Settings, own: &mut Address, peer: Identity, rails: [OwnedFd; 2]) -> io::Result<TcpBtl> {
    let (transport, mut manager) = TcpBtl::with_manager(settings, own, 2)?;
    let [first, second] = rails.map(|rail| Arc::new(socket(rail)));
    manager.context().post(Event::Up(peer, "the fuzzer".into(), first, None));
    manager.context().post(Event::Rail(peer, second));
    Ok(transport)
}
