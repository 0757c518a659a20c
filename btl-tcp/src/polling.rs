//! Which sockets are read.
//!
//! Epoll names those that have an event, once for each. The link that had traffic last is *hot*: it is read without
//! asking epoll, so that its next message takes one system call and not two. If it stays hot it leaves epoll, whose
//! accounting adds a tenth to the time of each message.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use estafet_btl::{Failure, PeerId};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use crate::link::{Links, Rail};
use crate::socket::Socket;

/// After this many reads in vain, a few hundred microseconds, a link is hot no more.
const HOT_READS: u32 = 1024;
/// After this many turns in a row with traffic, it leaves epoll. Leaving and returning cost two messages' time.
const STREAK: u32 = 16;
/// While another transport is busy, epoll is asked this often. That takes a hundredth of the time.
const EPOLL_EVERY: Duration = Duration::from_micros(25);
/// After this many polls with nothing for any transport, it is asked in every poll.
const IDLE_POLLS: u32 = 32;

#[derive(Clone, Copy)]
struct Hot {
    peer: PeerId,
    reads_left: u32,
    streak: u32,
    is_in_epoll: bool,
}

/// Finds the links that have something to do.
pub struct PollSet {
    epoll: OwnedFd,
    /// The links that get a turn in the next poll.
    pub active: Vec<PeerId>,
    hot: Option<Hot>,
    idle_polls: u32,
    next_epoll: Instant,
}

impl PollSet {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self { epoll, active: Vec::new(), hot: None, idle_polls: IDLE_POLLS, next_epoll: Instant::now() })
    }

    /// Says that some transport has had traffic. Unless it was this one, the next polls are spared most system calls.
    #[inline(always)]
    pub fn note_traffic(&mut self) {
        self.idle_polls = 0;
    }

    pub fn watch(&self, peer: PeerId, socket: &Socket) -> Result<(), Failure> {
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        epoll::add(&self.epoll, socket, EventData::new_u64(peer.0.into()), flags).map_err(|error| {
            let why = format!("its socket cannot be watched: {error}");
            Failure::unreachable(why, "raise fs.epoll.max_user_watches")
        })
    }

    /// Has the next poll give `peer` a turn.
    #[inline]
    pub fn activate(&mut self, links: &mut Links, peer: PeerId) {
        if links.get_mut(peer).is_some_and(|link| !std::mem::replace(&mut link.is_active, true)) {
            self.active.push(peer);
        }
    }

    /// A turn of `peer`'s has had traffic.
    #[inline]
    pub fn set_hot(&mut self, links: &mut Links, peer: PeerId) {
        if self.hot.is_some_and(|hot| hot.peer != peer) {
            self.clear_hot(links);
        }
        let hot = self.hot.get_or_insert(Hot { peer, reads_left: 0, streak: 0, is_in_epoll: true });
        hot.reads_left = HOT_READS;
        hot.streak = hot.streak.saturating_add(1);
        if let Some(link) = links.get_mut(peer).filter(|_| hot.streak == STREAK) {
            hot.is_in_epoll = epoll::delete(&self.epoll, &*link.rails[0].socket).is_err();
        }
    }

    /// Leaves all to epoll again.
    pub fn clear_hot(&mut self, links: &mut Links) {
        self.idle_polls = IDLE_POLLS;
        if let Some(Hot { peer, is_in_epoll: false, .. }) = self.hot.take()
            && let Some(link) = links.get_mut(peer)
            && let Err(failure) = self.watch(peer, &link.rails[0].socket)
        {
            links.sever(peer, failure);
        }
    }

    /// Activates the links that are worth a turn.
    #[inline]
    pub fn find_active(&mut self, links: &mut Links) {
        let has_others = links.len() > 1;
        let needs_epoll = match &mut self.hot {
            None => !self.active.is_empty() || self.is_epoll_due(),
            Some(Hot { peer, reads_left, is_in_epoll, .. }) => match links.get_mut(*peer) {
                // Only epoll tells when a full socket has room.
                Some(link) if *reads_left > 0 && (*is_in_epoll || !link.rails[0].outbound.blocked) => {
                    let peer = *peer;
                    *reads_left -= 1;
                    link.rails[0].inbound.readable = true;
                    let needs_epoll = link.rails[0].outbound.blocked || link.rails.len() > 1 || has_others;
                    self.activate(links, peer);
                    needs_epoll
                }
                _ => {
                    self.clear_hot(links);
                    true
                }
            },
        };
        if needs_epoll {
            self.ask_epoll(links);
        }
    }

    #[inline]
    fn is_epoll_due(&mut self) -> bool {
        if self.idle_polls >= IDLE_POLLS {
            return true;
        }
        self.idle_polls += 1;
        let now = Instant::now();
        let due = now >= self.next_epoll;
        if due {
            self.next_epoll = now + EPOLL_EVERY;
        }
        due
    }

    #[inline(never)]
    pub fn ask_epoll(&mut self, links: &mut Links) {
        let mut space = [MaybeUninit::uninit(); 64];
        // The only error is EINTR, and the events then stay.
        let Ok((ready, _)) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default())) else { return };
        for event in ready {
            let peer = PeerId({ event.data }.u64() as u32);
            let flags = event.flags;
            let Some(link) = links.get_mut(peer) else { continue };
            // The event does not say which rail it is about. Trying the others costs little beside bulk data.
            for Rail { inbound, outbound, .. } in &mut link.rails {
                inbound.ending |= flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
                inbound.readable |= inbound.ending || flags.contains(EventFlags::IN);
                outbound.blocked &= outbound.broken || !flags.contains(EventFlags::OUT);
            }
            if link.has_work() {
                self.activate(links, peer);
            }
        }
    }
}

impl AsFd for PollSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
