//! The service thread's part: handshakes, the device's events, and the beat of the heartbeat.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use estafet_btl::connection::{Action, Call, Connections};
use estafet_btl::post::Back;
use estafet_btl::{Address, Failure, Identity, Token};
use estafet_mca::Settings;
use estafet_progress::{Attended, Duty, notice};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use crate::adapter::Adapter;
use crate::card::Card;
use crate::courier::Courier;
use crate::ibv::{self, Qp};
use crate::rdmacm::Rdmacm;
use crate::udcm::Udcm;
use crate::{NAME, params};

/// Messages heard in one go, so that the other duties keep their turn.
const MESSAGES_PER_TURN: usize = 64;
/// A rank that polls refills its receive queue itself, and is not to be interrupted more often.
const REARM_AFTER: Duration = Duration::from_millis(5);
const SHORTEST_BEAT: Duration = Duration::from_millis(10);

/// What the transport is told.
pub enum Event {
    /// A connected queue pair, and whether we have dialled.
    Up(Identity, Arc<Qp>, bool),
    Failed(Identity, Failure),
    Device(ibv::Event),
    Beat,
}

/// A peer that we dial.
struct Dial {
    card: Card,
    deadline: Instant,
    /// The current attempt.
    attempt: Option<(Call, Arc<Qp>)>,
}

/// The verbs transport's duty on the service thread.
pub struct Switchboard {
    connections: Connections,
    dials: HashMap<Identity, Dial>,
    courier: Box<dyn Courier>,
    epoll: OwnedFd,
    post: Back<Address, Event>,
    adapter: Arc<Adapter>,
    card: Card,
    name: String,
    timeout: Duration,
    beat: Duration,
    next_beat: Option<Instant>,
    rearm_at: Option<Instant>,
}

impl Switchboard {
    pub(crate) fn new(
        settings: &Settings,
        own: &mut Address,
        adapter: &Arc<Adapter>,
        mut card: Card,
        post: Back<Address, Event>,
    ) -> io::Result<Self> {
        let courier: Box<dyn Courier> = match settings.get(&params::CPC) {
            "rdmacm" => Box::new(Rdmacm::open(adapter, &mut card)?),
            _ => Box::new(Udcm::open(adapter, &mut card)?),
        };
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for descriptor in [courier.descriptor(), adapter.device.events(), post.bell()] {
            epoll::add(&epoll, descriptor, EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?;
        }
        // There is no room for a name in the handshake. It comes with the link's first frame.
        let connections = Connections::new(&Address::new(own.token, ""), Token::random()?);
        own.add_entry(NAME, postcard::to_stdvec(&card).expect("a vector takes any card"));
        Ok(Self {
            connections,
            dials: HashMap::new(),
            courier,
            epoll,
            post,
            adapter: Arc::clone(adapter),
            card,
            name: own.name.clone(),
            timeout: settings.get(&params::CONNECT_TIMEOUT),
            beat: settings.get(&params::HEARTBEAT).max(SHORTEST_BEAT),
            next_beat: None,
            rearm_at: Some(Instant::now()),
        })
    }

    fn dial(&mut self, address: &Address, now: Instant) {
        let peer = address.token.identity();
        match address.entry(NAME).and_then(|entry| postcard::from_bytes(entry).ok()) {
            Some(card) if self.connections.dial(address.token, &address.name, now) => {
                self.dials.insert(peer, Dial { card, deadline: now + self.timeout, attempt: None });
            }
            Some(_) => {}
            None => self.connections.fail(peer, Failure::protocol("a damaged address")),
        }
    }

    fn unreachable(&self, dial: &Dial, what: &str) -> Failure {
        let trouble = dial.attempt.as_ref().and_then(|(call, _)| self.courier.trouble(*call));
        let trouble = trouble.map_or(String::new(), |trouble| format!(" ({trouble})"));
        let why = format!("by verbs, from {} to {}: {what}{trouble}", self.card, dial.card);
        let remedy = "see whether it runs, and compare btl_verbs_gid_index, _pkey and _cpc_include on both hosts";
        Failure::unreachable(why, remedy)
    }

    fn shortage(&self, error: &io::Error) -> Failure {
        let why = format!("by verbs, {} cannot make a queue pair: {error}", self.adapter.name);
        Failure::unreachable(why, "check `ulimit -l`, and that the adapter can reach that host")
    }

    fn begin(&mut self, call: Call, peer: Identity) -> Result<(), Failure> {
        let qp = self.adapter.new_qp().map_err(|error| self.shortage(&error))?;
        let Some(dial) = self.dials.get_mut(&peer) else { return Ok(()) };
        if !self.courier.dial(call, &dial.card, qp.number) {
            return Err(
                self.unreachable(&self.dials[&peer], "they have no kind of address, or of connecting, in common")
            );
        }
        dial.attempt = Some((call, qp));
        Ok(())
    }

    fn finish(&mut self, call: Call, peer: Identity, now: Instant) -> io::Result<()> {
        let ours = self.dials.remove(&peer).and_then(|dial| dial.attempt).filter(|(ours, _)| *ours == call);
        let (has_dialled, qp) = (ours.is_some(), ours.map_or_else(|| self.adapter.new_qp(), |(_, qp)| Ok(qp))?);
        self.courier.join(call, &qp)?;
        self.post.tell(Event::Up(peer, qp, has_dialled));
        self.next_beat.get_or_insert(now + self.beat);
        Ok(())
    }

    /// Carries out the state machine's actions.
    fn act(&mut self, now: Instant) {
        let mut acceptance = None;
        while let Some(action) = self.connections.next_action() {
            match action {
                Action::Dial(call, peer) => {
                    self.begin(call, peer).unwrap_or_else(|why| self.connections.fail(peer, why))
                }
                // It waits until the transport knows of the queue pair, at which the dialler's first frame will arrive.
                Action::Offer(call, peer, bytes) if !self.is_ours(call, peer) => acceptance = Some(bytes),
                Action::Say(call, bytes) | Action::Offer(call, _, bytes) => self.courier.say(call, bytes, now),
                Action::Up(call, peer, _) => match (self.finish(call, peer, now), acceptance.take()) {
                    (Ok(()), acceptance) => acceptance.into_iter().for_each(|bytes| self.courier.say(call, bytes, now)),
                    (Err(error), _) => {
                        self.courier.hang_up(call);
                        self.connections.fail(peer, self.shortage(&error));
                    }
                },
                Action::HangUp(call) | Action::Rail(call, _) => self.courier.hang_up(call),
                Action::Fail(peer, failure) => {
                    self.dials.remove(&peer);
                    self.post.tell(Event::Failed(peer, failure));
                }
                Action::Notice(_, text) => {
                    notice(
                        &self.name,
                        format_args!("{text}. Check that it is not stopped, and that {} reaches it", self.card),
                    );
                }
            }
        }
    }

    fn is_ours(&self, call: Call, peer: Identity) -> bool {
        self.dials.get(&peer).and_then(|dial| dial.attempt.as_ref()).is_some_and(|(ours, _)| *ours == call)
    }

    /// Says whether the receive queue may be running low.
    fn watch_device(&mut self, now: Instant) -> bool {
        let mut is_low = false;
        while let Some(event) = self.adapter.device.next_event() {
            match event {
                ibv::Event::FewReceives => (is_low, self.rearm_at) = (true, Some(now + REARM_AFTER)),
                ibv::Event::Other => {}
                event => self.post.tell(Event::Device(event)),
            }
        }
        if self.rearm_at.take_if(|at| *at <= now).is_some() {
            self.adapter.receives.warn_below(self.adapter.sizes.receives / 4);
            // One that has run dry meanwhile raises no event.
            is_low = true;
        }
        is_low
    }
}

impl Duty for Switchboard {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn attend(&mut self, now: Instant) -> Attended {
        // It only quietens the descriptor: all three sources are asked in any case.
        let _ = epoll::wait(&self.epoll, &mut [MaybeUninit::uninit(); 4], Some(&Timespec::default()));
        let (is_low, mut heard) = (self.watch_device(now), 0);
        while heard < MESSAGES_PER_TURN
            && let Some((call, message)) = self.courier.collect(&mut self.connections, now)
        {
            self.connections.heard(call, &message, now);
            self.act(now);
            heard += 1;
        }
        while let Some(address) = self.post.next_order() {
            self.dial(&address, now);
        }
        let overdue = self.dials.iter().filter(|(_, dial)| dial.deadline <= now);
        let silence = format!("no answer in {:?} (btl_verbs_connect_timeout)", self.timeout);
        let failures: Vec<_> = overdue.map(|(&peer, dial)| (peer, self.unreachable(dial, &silence))).collect();
        failures.into_iter().for_each(|(peer, failure)| self.connections.fail(peer, failure));
        self.connections.tick(now);
        self.act(now);
        if let Some(next) = self.next_beat.as_mut().filter(|next| **next <= now) {
            *next = now + self.beat;
            self.post.tell(Event::Beat);
        }
        let more = (heard == MESSAGES_PER_TURN).then_some(now);
        let deadlines = [more, self.courier.tick(now), self.connections.deadline(), self.next_beat, self.rearm_at];
        let deadline = deadlines.into_iter().flatten().chain(self.dials.values().map(|dial| dial.deadline)).min();
        Attended { news: self.post.has_told() || is_low, deadline }
    }
}
