//! Connections on demand: one state machine for every transport. It does no I/O and reads no clock.
//!
//! ```text
//!          dial            Accept, or a valid Proof from the peer
//!   idle ───────► connecting ───────────────────────────────────► up ───► failed
//!     │            │    ▲ hung up on, or Crossed: pause and dial again       ▲
//!     │            └────┴──── refused, or out of attempts ───────────────────┘
//!     └─ a valid Proof from the peer ─► up
//! ```
//!
//! The transport reports what happens to each *call* (one socket's worth of handshake) and carries
//! out the [`Action`]s that result. Closing a link that is up is the transport's own business.
//!
//! When two dials cross, the first proof to be checked wins. If both proofs are already on their
//! way, the call of the lesser identity wins.
//!
//! A link that is up may gain *rails*: more calls for bulk data. A rail that fails is simply missing.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use crate::address::{Address, Identity, Token};
use crate::failure::Failure;
use crate::handshake::{Message, Nonce, Role, Transcript, nonce};

#[cfg(test)]
mod tests;

/// No handshake message is longer than this.
pub const LONGEST_MESSAGE: usize = 1024;
const LONGEST_NAME: usize = 200;
/// How long a caller has to prove itself, and how long a dial stays unanswered before we say so.
const ANSWER_TIME: Duration = Duration::from_secs(10);
const IDLE_AFTER: Duration = Duration::from_secs(1);
/// Callers that have not proved themselves yet. A member that loses its place dials again.
const MAX_UNAUTHENTICATED: usize = 256;
/// How often a dial may be hung up on. The pause doubles each time.
const ATTEMPTS: u32 = 10;
const FIRST_PAUSE: Duration = Duration::from_millis(5);

/// One attempt at a link, outgoing or incoming.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Call(pub u64);

/// What the transport must do. Those about one call are to be done in order.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// Open this call to that peer's listener.
    Dial(Call, Identity),
    /// Send these bytes as one message.
    Say(Call, Vec<u8>),
    /// Send these bytes with our offer. The other end has proved itself.
    Offer(Call, Identity, Vec<u8>),
    /// The call is now the link to this peer, of this name. Its offer came with the last message.
    Up(Call, Identity, String),
    /// The call is now a rail of the link to this peer.
    Rail(Call, Identity),
    /// Close the call.
    HangUp(Call),
    /// There will be no link to this peer.
    Fail(Identity, Failure),
    /// Tell the user this about a dial to that peer, and add what to check.
    Notice(Identity, String),
}

enum State {
    Connecting(Dial),
    Up,
    Failed(Failure),
}

struct Dial {
    token: Token,
    name: String,
    attempts: u32,
    stage: Stage,
    /// When to say that it is taking long, unless that has been said.
    notice_at: Option<Instant>,
}

#[derive(Clone, Copy)]
enum Stage {
    Paused { until: Instant },
    SentHello(Call),
    SentProof(Call),
}

/// A call of ours that is not up.
#[derive(Clone, Copy)]
struct Outgoing {
    peer: Identity,
    token: Token,
    rail: bool,
    /// Ours, until the listener has proved itself.
    nonce: Option<Nonce>,
}

/// A call that came in and has not proved itself.
struct Unauthenticated {
    since: Instant,
    challenged: Option<Transcript>,
}

/// An endpoint's connections in one transport.
pub struct Connections {
    token: Token,
    me: Identity,
    name: String,
    seed: Token,
    serial: u64,
    /// Idle peers have no entry.
    peers: HashMap<Identity, State>,
    /// Those of them that are connecting, so that a tick need not look at the others.
    connecting: HashSet<Identity>,
    outgoing: HashMap<Call, Outgoing>,
    /// Oldest first.
    unauthenticated: BTreeMap<Call, Unauthenticated>,
    actions: VecDeque<Action>,
}

impl Connections {
    /// For the endpoint at `own`. `seed` is random, and shown to nobody.
    pub fn new(own: &Address, seed: Token) -> Self {
        Self {
            token: own.token,
            me: own.token.identity(),
            name: own.name.chars().take(LONGEST_NAME).collect(),
            seed,
            serial: 0,
            peers: HashMap::new(),
            connecting: HashSet::new(),
            outgoing: HashMap::new(),
            unauthenticated: BTreeMap::new(),
            actions: VecDeque::new(),
        }
    }

    /// The next thing for the transport to do.
    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub(crate) fn has_actions(&self) -> bool {
        !self.actions.is_empty()
    }

    /// Asks for a link to the holder of `token`, if it is idle, and says whether it was.
    pub fn dial(&mut self, token: Token, name: &str, now: Instant) -> bool {
        let peer = token.identity();
        match self.peers.get(&peer) {
            None => {
                let stage = Stage::SentHello(self.send_hello(token, false));
                let dial = Dial { token, name: name.into(), attempts: 1, stage, notice_at: Some(now + ANSWER_TIME) };
                self.peers.insert(peer, State::Connecting(dial));
                self.connecting.insert(peer);
                return true;
            }
            // Its own call may have failed before anybody here had heard of it.
            Some(State::Failed(failure)) => self.actions.push_back(Action::Fail(peer, failure.clone())),
            Some(State::Connecting(_) | State::Up) => {}
        }
        false
    }

    /// Asks for one more rail to the holder of `token`, whose link is up.
    #[doc(hidden)]
    pub fn dial_rail(&mut self, token: Token) -> Call {
        self.send_hello(token, true)
    }

    /// Whether `bytes` answer the hello of `call`, and come from its peer. A transport may say one
    /// hello at several addresses, and go on with the first at which this holds.
    #[doc(hidden)]
    pub fn is_answer(&self, call: Call, bytes: &[u8]) -> bool {
        let Some(message) = Message::from_bytes(bytes) else { return false };
        self.outgoing.get(&call).is_some_and(|outgoing| self.check_challenge(outgoing, &message).is_some())
    }

    /// Hangs up on the oldest caller that has had a second and has not said hello, to free its descriptor.
    #[doc(hidden)]
    pub fn evict_idle_caller(&mut self, now: Instant) -> bool {
        let mut idle =
            self.unauthenticated.extract_if(.., |_, it| it.challenged.is_none() && now >= it.since + IDLE_AFTER);
        idle.next().map(|(call, _)| self.actions.push_back(Action::HangUp(call))).is_some()
    }

    /// Somebody has connected to our listener.
    pub fn accept(&mut self, now: Instant) -> Call {
        if self.unauthenticated.len() >= MAX_UNAUTHENTICATED {
            self.actions.extend(self.unauthenticated.pop_first().map(|(oldest, _)| Action::HangUp(oldest)));
        }
        let call = self.new_call();
        self.unauthenticated.insert(call, Unauthenticated { since: now, challenged: None });
        call
    }

    /// A message has arrived on a call that is not up.
    pub fn heard(&mut self, call: Call, bytes: &[u8], now: Instant) {
        let understood = Message::from_bytes(bytes).and_then(|message| match self.outgoing.get(&call) {
            Some(&outgoing) => self.receive_as_initiator(call, outgoing, message),
            None => self.receive_as_listener(call, message),
        });
        if understood.is_none() {
            self.actions.push_back(Action::HangUp(call));
            self.hung_up(call, now);
        }
    }

    /// A call that is not up has ended.
    pub fn hung_up(&mut self, call: Call, now: Instant) {
        self.unauthenticated.remove(&call);
        let Some(Outgoing { peer, rail: false, .. }) = self.outgoing.remove(&call) else { return };
        let Some(State::Connecting(dial)) = self.peers.get_mut(&peer) else { return };
        if dial.attempts < ATTEMPTS {
            dial.stage = Stage::Paused { until: now + FIRST_PAUSE * (1 << dial.attempts) };
        } else {
            let why = format!("its listener did not complete the handshake in {ATTEMPTS} attempts");
            self.fail(peer, Failure::unreachable(why, "look at that rank's own messages, and its `ulimit -n`"));
        }
    }

    /// Gives up on `peer` for good: a dial cannot succeed, or its offer is no good.
    pub fn fail(&mut self, peer: Identity, failure: Failure) {
        self.enter(peer, State::Failed(failure.clone()));
        self.actions.push_back(Action::Fail(peer, failure));
    }

    /// Makes a peer whose link is up idle again, since both ends are closing that link by agreement.
    #[doc(hidden)]
    pub fn forget(&mut self, peer: Identity) {
        if matches!(self.peers.get(&peer), Some(State::Up)) {
            self.peers.remove(&peer);
        }
    }

    /// Does what is due.
    pub fn tick(&mut self, now: Instant) {
        while let Some(oldest) =
            self.unauthenticated.first_entry().filter(|oldest| oldest.get().since + ANSWER_TIME <= now)
        {
            self.actions.push_back(Action::HangUp(oldest.remove_entry().0));
        }
        for peer in Vec::from_iter(self.connecting.iter().copied()) {
            let Some(State::Connecting(dial)) = self.peers.get_mut(&peer) else { continue };
            if dial.notice_at.take_if(|when| *when <= now).is_some() {
                // It may be stopped in a debugger, which is no reason to give up.
                let text =
                    format!("{} has not answered a connection request in {ANSWER_TIME:?}; still waiting", dial.name);
                self.actions.push_back(Action::Notice(peer, text));
            }
            if matches!(dial.stage, Stage::Paused { until } if until <= now) {
                let token = dial.token;
                let call = self.send_hello(token, false);
                if let Some(State::Connecting(dial)) = self.peers.get_mut(&peer) {
                    dial.attempts += 1;
                    dial.stage = Stage::SentHello(call);
                }
            }
        }
    }

    /// When something will next be due.
    pub fn deadline(&self) -> Option<Instant> {
        let dials = self.connecting.iter().filter_map(|peer| match &self.peers[peer] {
            State::Connecting(Dial { stage: Stage::Paused { until }, .. }) => Some(*until),
            State::Connecting(dial) => dial.notice_at,
            State::Up | State::Failed(_) => None,
        });
        dials.chain(self.unauthenticated.first_key_value().map(|(_, oldest)| oldest.since + ANSWER_TIME)).min()
    }

    fn new_call(&mut self) -> Call {
        self.serial += 1;
        Call(self.serial)
    }

    fn send_hello(&mut self, token: Token, rail: bool) -> Call {
        let call = self.new_call();
        let peer = token.identity();
        let nonce = nonce(&self.seed, call.0);
        self.outgoing.insert(call, Outgoing { peer, token, rail, nonce: Some(nonce) });
        let hello = Message::Hello { from: self.me, to: peer, nonce, rail };
        self.actions.extend([Action::Dial(call, peer), Action::Say(call, hello.to_bytes())]);
        call
    }

    /// Leaves the connecting state, and drops our own call if it is still under way.
    fn enter(&mut self, peer: Identity, state: State) {
        self.connecting.remove(&peer);
        if let Some(State::Connecting(dial)) = self.peers.insert(peer, state)
            && let Stage::SentHello(call) | Stage::SentProof(call) = dial.stage
            && self.outgoing.remove(&call).is_some()
        {
            self.actions.push_back(Action::HangUp(call));
        }
    }

    fn check_challenge(&self, outgoing: &Outgoing, message: &Message) -> Option<Transcript> {
        let (&Outgoing { peer, token, rail, nonce: ours }, Message::Challenge { nonce, proof }) = (outgoing, message)
        else {
            return None;
        };
        let transcript = Transcript { initiator: self.me, listener: peer, nonces: [ours?, *nonce], rail };
        transcript.verify(Role::Listener, &token, proof).then_some(transcript)
    }

    /// `None` ends the call.
    fn receive_as_initiator(&mut self, call: Call, outgoing: Outgoing, message: Message) -> Option<()> {
        let peer = outgoing.peer;
        if outgoing.nonce.is_some() {
            let proof = self.check_challenge(&outgoing, &message)?.prove(Role::Initiator, &outgoing.token);
            self.outgoing.insert(call, Outgoing { nonce: None, ..outgoing });
            if let Some(State::Connecting(dial)) = self.peers.get_mut(&peer) {
                dial.stage = Stage::SentProof(call);
            }
            self.actions.push_back(Action::Offer(
                call,
                peer,
                Message::Proof { name: self.name.clone(), proof }.to_bytes(),
            ));
            return Some(());
        }
        match (self.peers.get_mut(&peer)?, message) {
            (State::Connecting(dial), Message::Accept) => {
                self.actions.push_back(Action::Up(call, peer, std::mem::take(&mut dial.name)));
                self.outgoing.remove(&call);
                self.enter(peer, State::Up);
            }
            (State::Up, Message::Accept) => {
                self.outgoing.remove(&call);
                self.actions.push_back(Action::Rail(call, peer));
            }
            (State::Connecting(_), Message::Refuse) => {
                let why = "it has already given up on this rank";
                self.fail(peer, Failure::unreachable(why, "see that rank's error for the reason"));
            }
            // After `Crossed`, the peer's proof is on its way to our listener.
            _ => return None,
        }
        Some(())
    }

    /// `None` ends the call.
    fn receive_as_listener(&mut self, call: Call, message: Message) -> Option<()> {
        let caller = self.unauthenticated.get_mut(&call)?;
        match (caller.challenged, message) {
            (None, Message::Hello { from, to, nonce: theirs, rail }) if to == self.me && from != self.me => {
                let ours = nonce(&self.seed, call.0);
                let transcript = Transcript { initiator: from, listener: to, nonces: [theirs, ours], rail };
                caller.challenged = Some(transcript);
                let challenge =
                    Message::Challenge { nonce: ours, proof: transcript.prove(Role::Listener, &self.token) };
                self.actions.push_back(Action::Say(call, challenge.to_bytes()));
            }
            (Some(transcript), Message::Proof { name, proof }) => {
                transcript.verify(Role::Initiator, &self.token, &proof).then_some(())?;
                self.unauthenticated.remove(&call);
                self.admit(call, transcript, name);
            }
            _ => return None,
        }
        Some(())
    }

    fn admit(&mut self, call: Call, Transcript { initiator: peer, rail, .. }: Transcript, name: String) {
        let refusal = match self.peers.get(&peer) {
            Some(State::Up) if rail => {
                let accept = Action::Offer(call, peer, Message::Accept.to_bytes());
                return self.actions.extend([accept, Action::Rail(call, peer)]);
            }
            _ if rail => Message::Refuse,
            Some(State::Failed(_)) => Message::Refuse,
            Some(State::Up) => Message::Crossed,
            Some(State::Connecting(Dial { stage: Stage::SentProof(_), .. })) if self.me < peer => Message::Crossed,
            _ => {
                self.enter(peer, State::Up);
                self.actions
                    .extend([Action::Offer(call, peer, Message::Accept.to_bytes()), Action::Up(call, peer, name)]);
                return;
            }
        };
        self.actions.extend([Action::Say(call, refusal.to_bytes()), Action::HangUp(call)]);
    }
}
