//! One peer's two rings, and the means to wake it and to reach its memory.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;

use estafet_btl::{Failure, Flow, Frame, Full, Payload, PeerId, Sink};
use estafet_progress::Waker;
use rustix::net::{Shutdown, shutdown};

use crate::attention::{Heat, Stall};
use crate::cma::Cma;
use crate::copying::Timings;
use crate::ring::{Piece, Read, Reader, Writer};
use crate::segment::{MailboxMemory, RingMemory};
use crate::socket;
use crate::switchboard::Shared;

/// A poll takes at most this many pieces from one ring, so that no peer starves the others.
const PIECES_PER_TURN: usize = 64;

/// The peer has written nonsense into its ring.
pub struct Corrupt;

/// The socket stays open as long as its owner may copy to or from the peer. So its end tells the
/// peer, as a death does, that its buffers are its own again.
pub struct Link {
    pub writer: Writer<RingMemory>,
    pub reader: Reader<RingMemory>,
    pub heat: Heat,
    /// The peer is gone, and is lost as soon as its ring is empty.
    pub ended: bool,
    pub stall: Option<Stall>,
    pub cma: Cma,
    pub timings: Timings,
    mailbox: MailboxMemory,
    waker: Waker,
    socket: Arc<OwnedFd>,
}

impl Link {
    /// Joins our ring with the peer's offer: its ring, mailbox, eventfd and, if it has one, pidfd.
    /// Also returns the pidfd, to be watched.
    pub fn new(
        socket: Arc<OwnedFd>,
        outbound: RingMemory,
        offer: Vec<OwnedFd>,
        own: &Shared,
    ) -> io::Result<(Self, Option<Arc<OwnedFd>>)> {
        let mut offer = offer.into_iter();
        let mut next = || offer.next().ok_or_else(|| io::Error::other("it handed over too few descriptors"));
        let (inbound, mailbox, waker) = (RingMemory::open(&next()?)?, MailboxMemory::open(&next()?)?, next()?.into());
        let process = next().ok().map(Arc::new);
        let cma = Cma::new(Arc::clone(&socket), process.clone(), &mailbox);
        own.node.into_iter().for_each(|node| inbound.prefer_node(node));
        let timings = Timings::new(own.mailbox.cache().zip(mailbox.cache()).is_some_and(|(ours, its)| ours != its));
        let (writer, reader) = (Writer::new(outbound), Reader::new(inbound));
        let heat = Heat::Hot { swept_at: 0 };
        Ok((Self { writer, reader, heat, ended: false, stall: None, cma, timings, mailbox, waker, socket }, process))
    }

    #[inline(always)]
    pub fn send(&mut self, kind: u8, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        self.writer.write(kind, header, payload)?;
        self.notify();
        Ok(())
    }

    /// Follows every frame.
    #[inline(always)]
    pub fn notify(&self) {
        // Only the processor may reorder the frame's last store and the load below, and only for a moment.
        // The reader makes up for it: see `attention`.
        compiler_fence(SeqCst);
        match self.writer.memory().attention().load(Relaxed) {
            0 => {}
            bit => self.ring_doorbell(bit),
        }
    }

    #[cold]
    fn ring_doorbell(&self, bit: u64) {
        if self.mailbox.ring(bit) {
            self.waker.wake();
        }
    }

    /// Hands `sink` one turn's worth of what has arrived.
    #[inline(never)]
    pub fn drain(&mut self, peer: PeerId, sink: &mut impl Sink) -> Result<(), Corrupt> {
        for _ in 0..PIECES_PER_TURN {
            let read = self.reader.read(
                #[inline(always)]
                |piece| {
                    let flow = match piece {
                        Piece::First(frame) => sink.frame(peer, frame),
                        Piece::More(bytes) => sink.more(peer, bytes),
                    };
                    (flow != Flow::Leave).then_some(flow)
                },
            );
            match read {
                Read::Taken(Flow::Continue) => self.give_back(),
                Read::Corrupt => return Err(Corrupt),
                _ => break,
            }
        }
        self.give_back();
        Ok(())
    }

    #[inline(always)]
    fn give_back(&mut self) {
        if self.reader.give_back() {
            self.waker.wake();
        }
    }

    #[inline(always)]
    pub fn take_whole<T>(&mut self, spins: u32, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        let taken = self.reader.take_whole(spins, take)?;
        self.give_back();
        Some(taken)
    }

    /// Asks the peer's service thread to empty our ring, because its program does not.
    pub fn nudge(&self) {
        // If this fails, a nudge is waiting already or the peer is gone.
        let _ = socket::send(&self.socket, &[0], &[]);
    }

    /// Tells the peer that we have done with it, and goes on listening for the end of its socket.
    pub fn hang_up(&self) {
        // It fails only if the socket has ended already.
        let _ = shutdown(&self.socket, Shutdown::Write);
    }

    pub fn set_frugal(&mut self, is_frugal: bool) {
        self.writer.set_frugal(is_frugal);
        self.reader.set_frugal(is_frugal);
    }

    pub fn is_polling(&self) -> bool {
        self.mailbox.is_polling()
    }

    /// Why a peer that has ended did so.
    pub fn fate(&self) -> Failure {
        if self.mailbox.is_closed() { Failure::closed() } else { Failure::died() }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // The switchboard, or a forked child, may hold the socket too.
        socket::end(&self.socket);
    }
}
