//! Buffering beyond the window, for programs that count on it.
//!
//! A short standard send without credit is *starved*: it sends only its envelope, and waits. Many programs assume that
//! such a send returns at once, as it does on ob1, and would deadlock. So the receiver pulls the payload into a buffer
//! of its own as soon as the window has room.
//!
//! ```text
//!   sender                     receiver
//!     STARVED {length}    ──►    unexpected
//!                         ◄──    CREDIT, with all that it owes
//!                         ◄──    PULL, if there is room, or when the receiver is itself blocked and extends the window
//!     PULLED + payload    ──►    kept until its receive comes
//! ```
//!
//! A receiver that is merely slow extends nothing, so its memory stays within the window.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use estafet_btl::{Flow, Frame, Full, PeerId, Transport};
use estafet_endpoint::{Endpoint, Header, HeaderReader, Peers, SendControl};

use crate::buffer::ReceiveBuffer;
use crate::completions::Completion;
use crate::envelope::MatchInfo;
use crate::requests::{Requests, Work};
use crate::state::State;
use crate::status::RequestId;
use crate::transfer::{Receiving, Stage};
use crate::wire::{self, Control, Offer};

/// A rank that polls this often in vain, with an operation of its own pending, is blocked. It takes some 100 µs.
const POLLS_UNTIL_BLOCKED: u32 = 2048;
/// So is one with none, such as one that loops on a probe, after this many ticks.
const TICKS_UNTIL_BLOCKED: u32 = 16;
/// A sender that has been starved for this long tells the user.
pub const REPORT_AFTER: Duration = Duration::from_secs(10);

/// A message whose payload has been asked for.
struct Pull {
    len: usize,
    bytes: Vec<u8>,
    has_begun: bool,
    owner: Owner,
}

#[derive(Clone, Copy)]
enum Owner {
    /// It is among the unexpected or the claimed messages.
    Unmatched,
    Receive(RequestId),
    Discarded,
}

impl Pull {
    fn is_whole(&self) -> bool {
        self.has_begun && self.bytes.len() == self.len
    }
}

/// The latest starved send to one peer.
struct StarvedSend {
    id: RequestId,
    /// When a tick first saw it.
    since: Option<Instant>,
    has_reported: bool,
}

#[derive(Default)]
pub struct Pulls {
    /// Each peer's starved messages for which there has been no room, with their lengths. Some may be matched by now.
    waiting: BTreeMap<PeerId, VecDeque<(RequestId, usize)>>,
    pulls: HashMap<(PeerId, RequestId), Pull>,
    /// The send of each peer's latest `PULLED` frame.
    current: HashMap<PeerId, RequestId>,
    /// The polls that have found nothing since the last extension, and the ticks in a row before which there were any.
    idle_polls: u32,
    idle_ticks: u32,
    has_polled_since_tick: bool,
    starved_sends: BTreeMap<PeerId, StarvedSend>,
    sends: u64,
}

impl Pulls {
    /// How many sends have been starved.
    pub fn sends(&self) -> u64 {
        self.sends
    }

    pub fn is_empty(&self) -> bool {
        self.pulls.is_empty()
    }

    /// A peer whose payload has been asked for.
    pub fn any_peer(&self) -> Option<PeerId> {
        self.pulls.keys().next().map(|(peer, _)| *peer)
    }

    /// Notes a send that has gone without credit.
    pub fn note_starved_send(&mut self, peer: PeerId, id: RequestId) {
        let has_reported = self.starved_sends.get(&peer).is_some_and(|earlier| earlier.has_reported);
        self.starved_sends.insert(peer, StarvedSend { id, since: None, has_reported });
        self.sends += 1;
    }

    /// Takes in a `PULL`. `None` if it does not fit the send.
    pub fn on_pull<C: Completion>(
        requests: &mut Requests<C>,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        send: RequestId,
    ) -> Option<()> {
        let sending = requests.sending(peer, send)?;
        (sending.is_starved && matches!(sending.stage, Stage::Offered | Stage::Cancelling)).then_some(())?;
        sending.stage = Stage::Pulled;
        endpoint.queue_fragments(peer, wire::op(wire::PULLED, send), 0..sending.buffer.len());
        Some(())
    }

    /// Sends the whole payload, which is within the eager limit, and returns its length.
    pub fn send_payload<C: Completion>(
        requests: &mut Requests<C>,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        send: RequestId,
    ) -> Result<usize, Full> {
        let is_async = requests.is_async;
        let buffer = &mut requests.sending(peer, send).expect("a send outlives its transfers").buffer;
        if is_async && buffer.has_callback() {
            return Err(Full);
        }
        let len = buffer.len();
        endpoint.send(peer, &Header::new(wire::PULLED, &[send.to_bits()]), buffer.payload(0..len))?;
        requests.complete_when_sent(endpoint, peer, send);
        Ok(len)
    }

    /// A starved message has just been stored as unexpected.
    pub fn on_starved<C: Completion>(
        &mut self,
        state: &mut State<C>,
        out: &mut impl SendControl,
        peer: PeerId,
        offer: Offer,
    ) {
        self.waiting.entry(peer).or_default().push_back((offer.send, offer.len));
        self.pull_what_fits(state, out, peer, false);
    }

    /// Pulls the oldest starved messages of `peer`, and sends it the credit that is left.
    fn pull_what_fits<C: Completion>(
        &mut self,
        state: &mut State<C>,
        out: &mut impl SendControl,
        peer: PeerId,
        may_extend: bool,
    ) {
        let Some(waiting) = self.waiting.get_mut(&peer) else { return };
        while let Some(&(send, len)) = waiting.front() {
            if state.matching.find_cancellable(peer, send).is_some() {
                while !state.credits.reserve(peer, len) {
                    if !(may_extend && state.credits.extend(peer, len)) {
                        return state.credits.repay(out, peer);
                    }
                }
                state.matching.forbid_cancel(peer, send);
                self.pulls
                    .insert((peer, send), Pull { len, bytes: Vec::new(), has_begun: false, owner: Owner::Unmatched });
                out.send_control(peer, Control::Pull(send).encode());
            }
            waiting.pop_front();
        }
        self.waiting.remove(&peer);
        state.credits.repay(out, peer);
    }

    /// Whether a sender may be waiting for this rank to extend its window.
    #[inline(always)]
    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Counts a poll of the program's that has found nothing, and says whether this rank is now taken to be blocked.
    pub fn count_idle_poll(&mut self, has_own_work: impl FnOnce() -> bool) -> bool {
        self.idle_polls += 1;
        self.has_polled_since_tick = true;
        if self.idle_polls < POLLS_UNTIL_BLOCKED && self.idle_ticks < TICKS_UNTIL_BLOCKED {
            return false;
        }
        self.idle_polls = 0;
        self.idle_ticks >= TICKS_UNTIL_BLOCKED || has_own_work()
    }

    /// This rank is blocked: extends the windows of the senders that wait. Says whether it has pulled anything.
    pub fn extend_windows<C: Completion>(&mut self, state: &mut State<C>, out: &mut impl SendControl) -> bool {
        let before = self.pulls.len();
        for peer in Vec::from_iter(self.waiting.keys().copied()) {
            self.pull_what_fits(state, out, peer, true);
        }
        self.pulls.len() > before
    }

    /// Returns the peers to which a send has been starved for too long, each once.
    pub fn tick<C: Completion>(&mut self, requests: &mut Requests<C>, now: Instant) -> Vec<PeerId> {
        self.idle_ticks =
            if std::mem::take(&mut self.has_polled_since_tick) { self.idle_ticks.saturating_add(1) } else { 0 };
        let mut overdue = Vec::new();
        self.starved_sends.retain(|&peer, starved| {
            let is_waiting = requests.sending(peer, starved.id).is_some_and(|send| send.stage == Stage::Offered);
            if is_waiting && !starved.has_reported && now - *starved.since.get_or_insert(now) >= REPORT_AFTER {
                starved.has_reported = true;
                overdue.push(peer);
            }
            is_waiting || starved.has_reported
        });
        overdue
    }

    /// Whether the payload of a starved message has been asked for.
    pub fn contains(&self, peer: PeerId, send: RequestId) -> bool {
        self.pulls.contains_key(&(peer, send))
    }

    /// Starts the receive of such a message.
    pub fn receive<C: Completion>(
        &mut self,
        state: &mut State<C>,
        out: &mut impl SendControl,
        (peer, send): (PeerId, RequestId),
        info: MatchInfo,
        buffer: ReceiveBuffer,
        completion: Option<C>,
    ) -> RequestId {
        let pull = self.pulls.get_mut(&(peer, send)).expect("it has been asked for");
        // No `FRAG` can end a receive that has bytes to fetch.
        let receiving = Receiving { fetching: pull.len.max(1), ..Receiving::new(peer, info, pull.len, buffer) };
        let id = state.requests.insert(completion, |_| Work::Receiving(receiving));
        pull.owner = Owner::Receive(id);
        self.finish_if_whole(state, out, peer, send);
        id
    }

    /// Drops such a message, now or when it has come.
    pub fn discard<C: Completion>(
        &mut self,
        state: &mut State<C>,
        out: &mut impl SendControl,
        peer: PeerId,
        send: RequestId,
    ) {
        self.pulls.get_mut(&(peer, send)).expect("it has been asked for").owner = Owner::Discarded;
        self.finish_if_whole(state, out, peer, send);
    }

    /// Takes in the start of a `PULLED` frame. `None` if it has not been asked for.
    pub fn on_payload<C: Completion>(
        &mut self,
        state: &mut State<C>,
        peers: &mut Peers,
        peer: PeerId,
        frame: Frame<'_>,
    ) -> Option<Flow> {
        let send = RequestId::from_bits(HeaderReader(frame.header).word()?);
        self.pulls.get(&(peer, send)).filter(|pull| !pull.has_begun && pull.len == frame.payload.len() + frame.rest)?;
        self.current.insert(peer, send);
        Some(self.on_more(state, peers, peer, frame.payload))
    }

    /// Takes in the next bytes of that frame.
    pub fn on_more<C: Completion>(
        &mut self,
        state: &mut State<C>,
        peers: &mut Peers,
        peer: PeerId,
        bytes: &[u8],
    ) -> Flow {
        let send = self.current[&peer];
        let pull = self.pulls.get_mut(&(peer, send)).expect("it stays until it is whole");
        if let Owner::Receive(id) = pull.owner
            && state.requests.is_async
            && state.requests.receiving(peer, id).is_some_and(|receiving| receiving.buffer.has_callback())
        {
            return Flow::Leave;
        }
        pull.has_begun = true;
        pull.bytes.reserve_exact(pull.len - pull.bytes.len());
        pull.bytes.extend_from_slice(bytes);
        self.finish_if_whole(state, peers, peer, send);
        Flow::Continue
    }

    fn finish_if_whole<C: Completion>(
        &mut self,
        state: &mut State<C>,
        out: &mut impl SendControl,
        peer: PeerId,
        send: RequestId,
    ) {
        let pull = &self.pulls[&(peer, send)];
        match pull.owner {
            _ if !pull.is_whole() => return,
            Owner::Unmatched => return,
            Owner::Receive(id) => {
                let receiving = state.requests.receiving(peer, id).expect("it waits for this");
                receiving.buffer.write(0, &pull.bytes);
                let status = receiving.status;
                state.requests.complete(id, status);
            }
            Owner::Discarded => {}
        }
        state.credits.release(out, peer, pull.len);
        self.pulls.remove(&(peer, send));
    }

    /// Forgets what a lost peer has not sent. What it has can still be received.
    pub fn on_lost<C: Completion>(&mut self, state: &mut State<C>, peers: &mut Peers, peer: PeerId) {
        self.waiting.remove(&peer);
        self.current.remove(&peer);
        self.starved_sends.remove(&peer);
        for (_, pull) in self.pulls.extract_if(|(from, _), pull| *from == peer && !pull.is_whole()) {
            state.credits.release(peers, peer, pull.len);
        }
    }
}
