//! Which sockets are looked at.
//!
//! Epoll names those that have news, once for each. The link that spoke last is *hot*: it is read
//! on the off chance, so that its next message takes one system call and not two. If it stays
//! hot it leaves epoll, whose bookkeeping adds a tenth to the time of each message.

use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use estafet_btl::{Failure, PeerId, Transport};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use crate::TcpBtl;
use crate::link::Rail;
use crate::socket::Socket;

/// After this many reads in vain, a few hundred microseconds, a link is hot no more.
const HOT_READS: u32 = 1024;
/// After this many turns in a row with traffic, it leaves epoll. Leaving and returning cost two messages' time.
const STREAK: u32 = 16;
/// While another transport is busy, quiet sockets are asked about this often. That takes a hundredth of the time.
const GLANCE_EVERY: Duration = Duration::from_micros(25);
/// After this many polls with nothing for any transport, they are asked about in every poll.
const IDLE_POLLS: u32 = 32;

#[derive(Clone, Copy)]
struct Hot {
    peer: PeerId,
    reads_left: u32,
    streak: u32,
    is_watched: bool,
}

/// The state of an endpoint's attention.
pub struct Attention {
    hot: Option<Hot>,
    idle_polls: u32,
    next_glance: Instant,
}

impl Attention {
    pub fn new() -> Self {
        Self { hot: None, idle_polls: IDLE_POLLS, next_glance: Instant::now() }
    }

    /// Whether to ask epoll in this poll.
    #[inline]
    fn is_glance_due(&mut self) -> bool {
        if self.idle_polls >= IDLE_POLLS {
            return true;
        }
        self.idle_polls += 1;
        let now = Instant::now();
        let due = now >= self.next_glance;
        if due {
            self.next_glance = now + GLANCE_EVERY;
        }
        due
    }
}

impl TcpBtl {
    /// Says that some transport has had traffic. Unless it was this one, the next polls are spared most system calls.
    #[inline(always)]
    pub fn stand_back(&mut self) {
        self.attention.idle_polls = 0;
    }

    pub(crate) fn watch(&self, peer: PeerId, socket: &Socket) -> Result<(), Failure> {
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        epoll::add(&self.epoll, socket, EventData::new_u64(peer.0.into()), flags).map_err(|error| {
            Failure::unreachable(
                format_args!("its socket cannot be watched: {error}"),
                "raise fs.epoll.max_user_watches",
            )
        })
    }

    /// Has the next poll give `peer` a turn.
    #[inline]
    pub(crate) fn enlist(&mut self, peer: PeerId) {
        if self.link(peer).is_some_and(|link| !std::mem::replace(&mut link.active, true)) {
            self.active.push(peer);
        }
    }

    /// A turn of `peer`'s has had traffic.
    #[inline]
    pub(crate) fn warm(&mut self, peer: PeerId) {
        if self.attention.hot.is_some_and(|hot| hot.peer != peer) {
            self.cool();
        }
        let hot = self.attention.hot.get_or_insert(Hot { peer, reads_left: 0, streak: 0, is_watched: true });
        (hot.reads_left, hot.streak) = (HOT_READS, hot.streak.saturating_add(1));
        if let Some(Some(link)) = self.links.get(peer.index()).filter(|_| hot.streak == STREAK) {
            hot.is_watched = epoll::delete(&self.epoll, &*link.rails[0].socket).is_err();
        }
    }

    /// Leaves all to epoll again.
    pub(crate) fn cool(&mut self) {
        self.attention.idle_polls = IDLE_POLLS;
        if let Some(Hot { peer, is_watched: false, .. }) = self.attention.hot.take()
            && let Some(Some(link)) = self.links.get(peer.index())
            && let Err(failure) = self.watch(peer, &link.rails[0].socket)
        {
            self.sever(peer, failure);
        }
    }

    /// Enlists the links that are worth a turn.
    #[inline]
    pub(crate) fn look_around(&mut self) {
        let needs_epoll = match &mut self.attention.hot {
            None => !self.active.is_empty() || self.attention.is_glance_due(),
            Some(Hot { peer, reads_left, is_watched, .. }) => match self.links.get_mut(peer.index()) {
                // Only epoll tells when a full socket has room.
                Some(Some(link)) if *reads_left > 0 && (*is_watched || !link.rails[0].outbound.blocked) => {
                    let (peer, first) = (*peer, &mut link.rails[0]);
                    (*reads_left, first.inbound.readable) = (*reads_left - 1, true);
                    let needs_epoll = first.outbound.blocked || link.rails.len() > 1 || self.linked > 1;
                    self.enlist(peer);
                    needs_epoll
                }
                _ => {
                    self.cool();
                    true
                }
            },
        };
        if needs_epoll {
            self.ask_epoll();
        }
    }

    #[inline(never)]
    pub(crate) fn ask_epoll(&mut self) {
        let mut space = [MaybeUninit::uninit(); 64];
        // The only error is EINTR, and the events then stay.
        let Ok((ready, _)) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default())) else { return };
        for event in ready {
            let (peer, flags) = (PeerId({ event.data }.u64() as u32), event.flags);
            let Some(link) = self.link(peer) else { continue };
            // The event does not say which rail it is about. Trying the others costs little beside bulk data.
            for Rail { inbound, outbound, .. } in &mut link.rails {
                inbound.ending |= flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
                inbound.readable |= inbound.ending || flags.contains(EventFlags::IN);
                outbound.blocked &= outbound.broken || !flags.contains(EventFlags::OUT);
            }
            if link.has_work() {
                self.enlist(peer);
            }
        }
    }
}
