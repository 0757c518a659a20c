//! Receiving, and which rings are polled. A poll costs nothing for peers that are quiet.
//!
//! ```text
//!                 doorbell                a frame, and room among the polled
//!   unpolled ─────────────────► signalled ───────────────────────────────────► polled
//!      ▲        found empty        │ ▲                                           │ idle, or we sleep
//!      └───────────────────────────┘ └───────────────── demoted ◄────────────────┘
//! ```
//!
//! The writer of a polled ring just writes. For any other, the reader has set the ring's *doorbell bit*, and the
//! writer rings that after each frame. The writer pays for no fence between its frame and its look at the bit, so it
//! can miss the bit while the frame is still in its store buffer. That is why a demoted ring is polled for a while
//! longer, and why [`Receivers::find_unsignalled`] looks at every ring twice a second.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use estafet_btl::{Armed, Flow, Frame, PeerId, Sink};

use crate::mailbox::{DISCONNECT, GROUPS, Mailbox, bit_of};
use crate::ring::{Buffer, Piece, Read, Reader, RingMemory};
use crate::wakeup::{Notifier, Target};

/// Hundreds of times longer than a store stays buffered.
const DEMOTION_TIME: Duration = Duration::from_micros(100);
const POLLS_PER_SWEEP: u32 = 1024;
/// So few rings cost too little to poll to be worth demoting.
const ALWAYS_POLLED: usize = 4;
const MOST_POLLED: usize = 32;
/// While the local ranks share CPUs. Each polled ring then costs a TLB miss after every context switch.
const MOST_POLLED_OVERSUBSCRIBED: usize = 8;
/// A poll takes at most this many pieces from one ring, so that no peer starves the others.
const PIECES_PER_TURN: usize = 64;

#[derive(Clone, Copy)]
enum PollState {
    Unpolled,
    Signalled,
    /// With the reader's position at the last sweep.
    Polled {
        swept_at: u32,
    },
    Demoted,
}

/// The ring from one peer.
pub struct Inbound {
    reader: Reader<RingMemory>,
    state: PollState,
    /// The peer is gone, and is lost as soon as its ring is empty.
    has_ended: bool,
    is_corrupt: bool,
    writer: Notifier,
}

impl Inbound {
    pub fn new(memory: RingMemory, writer: Notifier) -> Self {
        let state = PollState::Polled { swept_at: 0 };
        Self { reader: Reader::new(memory), state, has_ended: false, is_corrupt: false, writer }
    }

    pub fn memory(&self) -> &RingMemory {
        self.reader.memory()
    }

    pub fn memory_mut(&mut self) -> &mut RingMemory {
        self.reader.memory_mut()
    }

    /// See [`Reader::owned_buffers`].
    #[inline]
    pub fn owned_buffers(&mut self) -> &mut Vec<Buffer> {
        self.reader.owned_buffers()
    }

    pub fn into_memory(self) -> RingMemory {
        self.reader.into_memory()
    }

    /// Whether the peer has written nonsense into the ring.
    pub fn is_corrupt(&self) -> bool {
        self.is_corrupt
    }

    /// Hands `sink` one turn's worth of what has arrived.
    #[inline(never)]
    fn drain(&mut self, peer: PeerId, sink: &mut impl Sink, mailbox: &Mailbox) {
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
                Read::Corrupt => return self.report_corruption(mailbox),
                _ => break,
            }
        }
        self.give_back();
    }

    #[cold]
    fn report_corruption(&mut self, mailbox: &Mailbox) {
        self.is_corrupt = true;
        mailbox.ring(DISCONNECT);
    }

    #[inline(always)]
    fn give_back(&mut self) {
        if self.reader.give_back() {
            self.writer.wake(Target::Poller);
        }
    }
}

/// The rings from all peers.
pub struct Receivers {
    /// By peer.
    rings: Vec<Option<Box<Inbound>>>,
    /// The rings that the next poll looks at: all that are not [`PollState::Unpolled`].
    listed: Vec<PeerId>,
    is_oversubscribed: bool,
    polls: u32,
    last_demotion: Instant,
}

impl Receivers {
    pub fn new() -> Self {
        Self {
            rings: Vec::new(),
            listed: Vec::new(),
            is_oversubscribed: false,
            polls: 0,
            last_demotion: Instant::now(),
        }
    }

    #[inline(always)]
    pub fn get(&self, peer: PeerId) -> Option<&Inbound> {
        self.rings.get(peer.index())?.as_deref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut Inbound> {
        self.rings.get_mut(peer.index())?.as_deref_mut()
    }

    pub fn insert(&mut self, peer: PeerId, mut ring: Inbound) {
        ring.reader.set_compact(self.is_oversubscribed);
        self.rings.resize_with(self.rings.len().max(peer.index() + 1), || None);
        self.rings[peer.index()] = Some(Box::new(ring));
        self.listed.push(peer);
    }

    pub fn remove(&mut self, peer: PeerId) -> Option<Box<Inbound>> {
        self.listed.retain(|&other| other != peer);
        self.rings.get_mut(peer.index())?.take()
    }

    /// When the local ranks share CPUs, only [`take_next`](Self::take_next) promotes a ring. So a rank whose waits are
    /// long has no polled ring, and can sleep soundly at once.
    pub fn set_oversubscribed(&mut self, is_oversubscribed: bool) {
        self.is_oversubscribed = is_oversubscribed;
        for ring in self.rings.iter_mut().flatten() {
            ring.reader.set_compact(is_oversubscribed);
        }
    }

    /// Notes that `peer` will write no more, and says whether all that it wrote has been delivered.
    /// If not, the doorbell's [`DISCONNECT`] bit is rung when it has.
    pub fn finish(&mut self, peer: PeerId) -> bool {
        let Some(ring) = self.get_mut(peer).filter(|ring| !ring.reader.is_empty()) else { return true };
        ring.has_ended = true;
        self.signal(peer);
        false
    }

    /// Has the next poll look at the ring of `peer`.
    fn signal(&mut self, peer: PeerId) {
        if let Some(ring) = self.get_mut(peer).filter(|ring| matches!(ring.state, PollState::Unpolled)) {
            ring.state = PollState::Signalled;
            self.listed.push(peer);
        }
    }

    /// The same for all peers whose doorbell bit is in `groups`.
    pub fn signal_groups(&mut self, mut groups: u64) {
        while groups != 0 {
            for index in (groups.trailing_zeros() as usize..self.rings.len()).step_by(GROUPS) {
                self.signal(PeerId(index as u32));
            }
            groups &= groups - 1;
        }
    }

    /// The doorbell bits of the unpolled rings that hold a frame.
    pub fn find_unsignalled(&self) -> u64 {
        let is_missed = |ring: &Inbound| matches!(ring.state, PollState::Unpolled) && !ring.reader.is_empty();
        let missed = (0..self.rings.len() as u32).map(PeerId).filter(|&peer| self.get(peer).is_some_and(is_missed));
        missed.fold(0, |bits, peer| bits | bit_of(peer))
    }

    /// Whether a poll would find nothing, and change nothing. If so, this counts as that poll.
    #[inline(always)]
    pub fn is_idle(&mut self) -> bool {
        for &peer in &self.listed {
            let Some(ring) = self.get(peer) else { continue };
            if !ring.reader.is_empty() || ring.has_ended || matches!(ring.state, PollState::Signalled) {
                return false;
            }
        }
        let polls = self.polls.wrapping_add(1);
        if polls.is_multiple_of(POLLS_PER_SWEEP) {
            return false;
        }
        self.polls = polls;
        true
    }

    /// Gives each listed ring its turn. Says whether any delivered anything.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl Sink, mailbox: &Mailbox) -> bool {
        let mut active = false;
        // Backwards, because a ring may leave the list.
        for at in (0..self.listed.len()).rev() {
            let peer = self.listed[at];
            let Some(ring) = self.get_mut(peer) else { continue };
            if !ring.reader.is_empty() {
                let before = ring.reader.position();
                ring.drain(peer, sink, mailbox);
                if ring.reader.position() != before {
                    active = true;
                    if !matches!(ring.state, PollState::Polled { .. }) && !self.is_oversubscribed {
                        self.promote(peer);
                    }
                }
            } else if ring.has_ended {
                mailbox.ring(DISCONNECT);
                active = true;
            } else if matches!(ring.state, PollState::Signalled) {
                ring.state = PollState::Unpolled;
                self.listed.swap_remove(at);
            }
        }
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(POLLS_PER_SWEEP) {
            self.sweep();
        }
        active
    }

    #[inline(always)]
    pub fn take_next<T>(&mut self, peer: PeerId, spins: u32, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        let ring = self.get_mut(peer)?;
        let taken = ring.reader.take_whole(spins, take)?;
        ring.give_back();
        if !matches!(ring.state, PollState::Polled { .. }) {
            self.promote(peer);
        }
        Some(taken)
    }

    fn most_polled(&self) -> usize {
        if self.is_oversubscribed { MOST_POLLED_OVERSUBSCRIBED } else { MOST_POLLED }
    }

    /// A ring that is not polled has delivered a frame.
    #[cold]
    fn promote(&mut self, peer: PeerId) {
        if self.listed.len() >= self.most_polled() {
            return;
        }
        self.signal(peer);
        let ring = self.get_mut(peer).expect("it has just delivered");
        // Relaxed: if this is seen late, the doorbell rings once more.
        ring.memory().doorbell_bit().store(0, Relaxed);
        ring.state = PollState::Polled { swept_at: ring.reader.position().wrapping_sub(1) };
    }

    /// Demotes the rings that have been idle since the last sweep.
    #[cold]
    fn sweep(&mut self) {
        if self.listed.len() > ALWAYS_POLLED {
            // New rings start as polled, however many there are.
            self.demote(self.is_oversubscribed && self.listed.len() > MOST_POLLED_OVERSUBSCRIBED);
        }
    }

    /// Ends the demotions that have lasted, and starts one for each polled ring that is idle, or for `all` of them.
    /// Says whether any is under way.
    fn demote(&mut self, all: bool) -> bool {
        let has_lasted = self.last_demotion.elapsed() >= DEMOTION_TIME;
        let mut has_started = false;
        let mut any = false;
        for &peer in &self.listed {
            let ring = self.rings[peer.index()].as_mut().expect("a listed ring exists");
            match ring.state {
                PollState::Demoted if has_lasted => ring.state = PollState::Signalled,
                PollState::Polled { swept_at } if all || ring.reader.position() == swept_at => {
                    // Relaxed: the demotion's length stands in for an ordering with the load in `Outbound::notify`.
                    ring.memory().doorbell_bit().store(bit_of(peer), Relaxed);
                    ring.state = PollState::Demoted;
                    has_started = true;
                }
                PollState::Polled { .. } => ring.state = PollState::Polled { swept_at: ring.reader.position() },
                _ => {}
            }
            any |= matches!(ring.state, PollState::Demoted);
        }
        if has_started {
            self.last_demotion = Instant::now();
        }
        any
    }

    /// Arranges to be woken by any frame.
    pub fn arm(&mut self, mailbox: &Mailbox) -> Armed {
        let is_demoting = self.demote(true);
        let is_quiet = |&peer: &PeerId| self.get(peer).is_some_and(|ring| ring.reader.is_empty() && !ring.has_ended);
        match mailbox.arm() && self.listed.iter().all(is_quiet) {
            false => Armed::Busy,
            true if is_demoting => Armed::Briefly,
            true => Armed::Soundly,
        }
    }
}

#[cfg(test)]
mod tests {
    use estafet_btl::{Payload, Token};

    use super::*;
    use crate::ring::RingSizes;

    #[test]
    fn a_frame_whose_writer_missed_the_doorbell_bit_is_found() {
        let (mut writer, reader) = crate::private_ring(RingSizes { narrow: 4096, wide: 4096 }).unwrap();
        let mut receivers = Receivers::new();
        let peer = PeerId(70);
        receivers.insert(peer, Inbound::new(reader.into_memory(), Notifier::new(Token([0; 16]).identity()).unwrap()));
        receivers.listed.clear();
        receivers.get_mut(peer).unwrap().state = PollState::Unpolled;
        assert_eq!(receivers.find_unsignalled(), 0);
        writer.write(0, &[], Payload::NONE).unwrap();
        receivers.signal_groups(receivers.find_unsignalled());
        assert_eq!(receivers.listed, [peer]);
    }
}
