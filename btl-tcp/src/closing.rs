//! Closing. A socket that is closed while its peer still writes is reset, and what it had not
//! delivered is lost. So it stays open until the other kernel has acknowledged the goodbye.

use estafet_btl::{Payload, PeerId};
use rustix::io::Errno;

use crate::buffers::{Buffers, CAPACITY};
use crate::link::{Link, Rail};
use crate::outbound::Then;
use crate::wire::GOODBYE;

/// The first rails of the links that have been closed. On the others, all has landed already.
#[derive(Default)]
pub struct Closing(Vec<(PeerId, Rail)>);

impl Closing {
    pub fn begin(&mut self, peer: PeerId, mut link: Link, buffers: &mut Buffers) {
        let mut rail = link.rails.swap_remove(0);
        rail.outbound.stage(buffers, GOODBYE, &[], Payload::NONE);
        self.0.push((peer, rail));
    }

    pub fn is_over(&self) -> bool {
        self.0.is_empty()
    }

    /// Moves each on, and returns a peer whose close is not over.
    pub fn advance(&mut self, buffers: &mut Buffers) -> Option<PeerId> {
        let mut unread = Vec::with_capacity(CAPACITY);
        self.0.retain_mut(|(_, Rail { socket, outbound, .. })| {
            if !outbound.is_empty() {
                outbound.write(socket, buffers, Then::Push);
            }
            // A peer that is closing too may be waiting for room.
            unread.clear();
            let is_open = matches!(socket.read(&mut unread), Ok(1..) | Err(Errno::AGAIN));
            is_open && !(outbound.is_empty() && socket.is_acknowledged())
        });
        self.0.first().map(|(peer, _)| *peer)
    }
}
