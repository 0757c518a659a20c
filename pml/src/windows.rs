//! The receiver's side of a PUT. It registers a few *windows* of its buffer at a time, and asks for
//! each. So registration overlaps with transfer, and a message of any length pins only so much.
//! A window that cannot be registered is asked for without a key, and is copied.

use std::ops::Range;

use estafet_btl::{Exposed, PeerId, RemoteKey, Transport};

use crate::outbox::Chore;
use crate::wire::{Ack, Header};
use crate::{Completion, Core, Pml, RequestId};

/// One is being filled, and the others cover the time to register the next and to ask for it.
const DEPTH: usize = 4;

struct Window {
    range: Range<usize>,
    /// The bytes that have not been announced, by a `Fin` or a `Fragment`.
    missing: usize,
    key: Option<RemoteKey>,
}

#[derive(Default)]
pub struct Windows {
    open: Vec<Window>,
    /// What has not been asked for.
    rest: Option<Ack>,
}

impl Windows {
    /// For all that `ack` asks for.
    pub fn new(ack: Ack) -> Self {
        Self { open: Vec::new(), rest: Some(ack) }
    }

    /// Whether the peer may PUT at `offset`.
    pub fn is_open_at(&self, offset: usize) -> bool {
        self.open.iter().any(|window| window.key.is_some() && window.range.contains(&offset))
    }

    /// Whether `len` bytes at `offset`, out of all that are `expected`, leave each window its own.
    pub fn admit(&self, offset: usize, len: usize, expected: usize) -> bool {
        match self.open.iter().find(|window| window.range.contains(&offset)) {
            Some(window) => len <= window.missing.min(window.range.end - offset),
            None => {
                let unasked = self.rest.map_or(0, |rest| rest.end - rest.start);
                len + unasked + self.open.iter().map(|window| window.missing).sum::<usize>() <= expected
            }
        }
    }

    pub fn keys(self) -> impl Iterator<Item = RemoteKey> {
        self.open.into_iter().filter_map(|window| window.key)
    }
}

impl<C: Completion> Core<C> {
    /// Counts bytes of a matched receive that have been announced, and closes a window that they fill.
    pub(crate) fn count_in_window(&mut self, peer: PeerId, receive: RequestId, offset: usize, len: usize) {
        let windows = &mut self.requests.receiving(peer, receive).expect("the frame fits it").windows;
        let Some(at) = windows.open.iter().position(|window| window.range.contains(&offset)) else { return };
        windows.open[at].missing -= len;
        if windows.open[at].missing == 0 {
            let (key, goes_on) = (windows.open.swap_remove(at).key, windows.rest.is_some());
            self.retire(peer, key);
            self.chores.extend(goes_on.then_some(Chore::Ask(peer, receive)));
        }
    }
}

impl<T: Transport, C: Completion> Pml<T, C> {
    /// Opens windows as far as there is room, unless the receive has ended meanwhile.
    pub(crate) fn ask(&mut self, peer: PeerId, receive: RequestId) {
        while let Some(receiving) = self.core.requests.receiving(peer, receive)
            && let Some(rest) = receiving.windows.rest.take_if(|_| receiving.windows.open.len() < DEPTH)
        {
            let most = self.core.peers[peer.index()].detail().limits.rdma;
            let end = rest.end.min(rest.start.saturating_add(most));
            let region = receiving.buffer.region().expect("RDMA is planned for contiguous buffers");
            let key = self.transport.register(peer, Exposed::Writable(region.part(rest.start..end)));
            receiving.windows.open.push(Window { range: rest.start..end, missing: end - rest.start, key });
            receiving.windows.rest = (end < rest.end).then_some(Ack { settled: 0, start: end, ..rest });
            self.core.defer(peer, Header::Ack(Ack { end, key, ..rest }));
            // The first bytes are on their way while the next window is registered.
            self.flush_headers(peer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RequestId;

    #[test]
    fn bytes_count_only_for_the_window_that_they_lie_in() {
        let window = |range, missing| Window { range, missing, key: None };
        let rest = Ack { start: 200, end: 300, ..Ack::settling(RequestId::from_bits(0), 0) };
        let windows = Windows { open: vec![window(0..100, 100), window(100..200, 30)], rest: Some(rest) };
        // The last ten bytes are of a GET that was refused.
        let admits = |(offset, len)| windows.admit(offset, len, 240);
        assert!([(0, 100), (99, 1), (170, 30), (300, 10)].into_iter().all(admits));
        assert!(![(0, 101), (99, 2), (100, 31), (200, 100), (300, 11)].into_iter().any(admits));
    }
}
