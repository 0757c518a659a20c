//! The service thread's part: listeners, dials, handshakes, liveness, and the alarm of staged frames.
//!
//! Anybody can reach a listener. Until a caller has proved that it belongs to the job, it holds one
//! descriptor and one kilobyte, for a bounded time. Its source address plays no part.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use estafet_btl::connection::{Action, Call, Connections};
use estafet_btl::post::Back;
use estafet_btl::{Address, Failure, Identity, Token, descriptors};
use estafet_mca::Settings;
use estafet_progress::{Attended, Duty, notice};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventFlags};
use rustix::io::{Errno, fcntl_dupfd_cloexec};

use crate::greeting::{Line, Said, Shortage, Trouble};
use crate::interfaces::Interfaces;
use crate::listener::{Listener, listen};
use crate::liveness::Watch;
use crate::paths::{self, Entry, Path, Route};
use crate::race::{Goal, Race, Track, call_of, data_of};
use crate::socket::{Options, Socket};
use crate::{NAME, Staging, params};

/// Callers accepted in one go, so that handshakes under way keep their turn.
const ACCEPTS_PER_TURN: usize = 32;
const RETRY_ACCEPT: Duration = Duration::from_millis(100);
/// No call has this number. Its runners stand for the other descriptors.
const NO_CALL: Call = Call(0);
const BELL: usize = 0;
const LISTENER: usize = 1;
const ALARM: usize = 2;

/// What the transport asks for.
pub enum Order {
    Dial(Address),
    Rails(Route),
}

/// What the transport is told.
pub enum Event {
    Up(Identity, String, Arc<Socket>, Option<Route>),
    Rail(Identity, Arc<Socket>),
    Failed(Identity, Failure),
}

/// The TCP transport's duty on the service thread.
pub struct Switchboard {
    connections: Connections,
    /// The peers that we dial, with the call and the path on which each has answered.
    dialling: HashMap<Identity, (Address, Option<(Call, Path)>)>,
    /// Calls of ours that nobody has answered, with their peer unless they are for a rail.
    races: HashMap<Call, (Race, Option<Identity>)>,
    lines: HashMap<Call, Line>,
    watch: Watch,
    listeners: Vec<Listener>,
    accept_at: Option<Instant>,
    /// Given up for a moment when there is no other, to tell a caller so.
    reserve: Option<OwnedFd>,
    epoll: OwnedFd,
    pub(crate) post: Back<Order, Event>,
    staging: Staging,
    own: Address,
    interfaces: Interfaces,
    options: Options,
    links: usize,
    /// The sockets that this rank would have if it talked to all others.
    most_sockets: usize,
}

fn entry_of(address: &Address) -> Entry {
    let damaged = || Entry { doors: Vec::new(), excuse: Some("its address is damaged".into()) };
    address.entry(NAME).and_then(|entry| postcard::from_bytes(entry).ok()).unwrap_or_else(damaged)
}

fn shortage(most_sockets: usize, watch: &Watch) -> Shortage {
    let limit = descriptors::limit();
    // While two dials cross, a peer takes two.
    Shortage { limit, needed: limit.saturating_add((2 * most_sockets).saturating_sub(watch.count()).max(1) as u64) }
}

impl Switchboard {
    pub(crate) fn new(
        settings: &Settings,
        own: &mut Address,
        ranks: usize,
        post: Back<Order, Event>,
        staging: Staging,
    ) -> io::Result<Self> {
        let (interfaces, options) = (Interfaces::find(settings)?, Options::new(settings));
        let (epoll, links) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, settings.get(&params::LINKS));
        let (listeners, entry) = listen(settings, &options, &interfaces);
        let watched = listeners.iter().map(|listener| (listener.as_fd(), LISTENER));
        for (descriptor, runner) in watched.chain([(post.bell(), BELL), (staging.as_fd(), ALARM)]) {
            epoll::add(&epoll, descriptor, data_of(NO_CALL, runner), EventFlags::IN | EventFlags::ET)?;
        }
        let (connections, reserve) = (Connections::new(own, Token::random()?), fcntl_dupfd_cloexec(&epoll, 0)?);
        own.add_entry(NAME, postcard::to_stdvec(&entry).expect("a vector takes any entry"));
        Ok(Self {
            connections,
            dialling: HashMap::new(),
            races: HashMap::new(),
            lines: HashMap::new(),
            watch: Watch::new(options.timeout),
            listeners,
            accept_at: None,
            reserve: Some(reserve),
            epoll,
            post,
            staging,
            own: own.clone(),
            interfaces,
            options,
            links,
            most_sockets: (ranks - 1) * links,
        })
    }

    fn goal(&self, address: &Address) -> Goal {
        let (entry, is_beside) = (entry_of(address), address.is_beside(&self.own));
        let paths = paths::rank(&entry, &self.interfaces, is_beside);
        let mut excuses: Vec<_> = entry.excuse.iter().map(|excuse| format!("at that rank {excuse}")).collect();
        if paths.is_empty() && !entry.doors.is_empty() {
            let doors: Vec<_> = entry.doors.iter().map(|(door, _)| door.subnet.to_string()).collect();
            excuses.push(format!("none of its addresses ({}) can be dialled from here", doors.join(", ")));
        }
        let own = entry_of(&self.own);
        let may_call_back = own.doors.iter().any(|(door, _)| is_beside || !door.subnet.addr().is_loopback());
        excuses.extend(own.excuse.map(|excuse| format!("at this rank {excuse}")));
        Goal { paths, is_beside, excuses, may_call_back }
    }

    fn obey(&mut self, order: Order, now: Instant) {
        match order {
            Order::Dial(address) => {
                if self.connections.dial(address.token, &address.name, now) {
                    self.dialling.insert(address.token.identity(), (address, None));
                }
            }
            Order::Rails(Route { token, paths }) => {
                for path in paths {
                    let (call, goal) =
                        (self.connections.dial_rail(token), Goal { paths: vec![path], ..Goal::default() });
                    self.races.insert(call, (Race::new(call, goal, now), None));
                }
            }
        }
    }

    /// The listeners are edge-triggered, so that a shortage cannot make us spin.
    fn accept(&mut self, now: Instant) {
        self.accept_at = None;
        for number in 0..self.listeners.len() {
            let drained = (0..ACCEPTS_PER_TURN).find_map(|_| self.accept_one(number, now).err());
            if drained != Some(Errno::AGAIN) {
                self.accept_at = Some(if drained.is_some() { now + RETRY_ACCEPT } else { now });
            }
        }
    }

    fn accept_one(&mut self, number: usize, now: Instant) -> Result<(), Errno> {
        match self.listeners[number].accept() {
            Ok(Some(socket)) => {
                let call = self.connections.accept(now);
                match epoll::add(&self.epoll, &socket, data_of(call, 0), EventFlags::IN | EventFlags::ET) {
                    Ok(()) => _ = self.lines.insert(call, Line::new(socket)),
                    Err(_) => self.connections.hung_up(call, now),
                }
            }
            Ok(None) | Err(Errno::CONNABORTED | Errno::INTR) => {}
            Err(Errno::MFILE) if self.connections.evict_stranger(now) => {}
            Err(Errno::MFILE) => self.turn_away(number)?,
            Err(error) => return Err(error),
        }
        self.act(now);
        Ok(())
    }

    fn turn_away(&mut self, number: usize) -> Result<(), Errno> {
        self.reserve = None;
        let said = Said::Shortage(shortage(self.most_sockets, &self.watch));
        let told = self.listeners[number].accept().map(|socket| _ = socket.map(|socket| Line::new(socket).say(&said)));
        self.reserve = fcntl_dupfd_cloexec(&self.epoll, 0).ok();
        told
    }

    fn hear(&mut self, call: Call, runner: usize, now: Instant) {
        if let Some((race, peer)) = self.races.get_mut(&call) {
            let Some((line, answer)) = race.hear(runner, &self.connections, &mut self.watch, now) else { return };
            if let Some((_, first)) = peer.and_then(|peer| self.dialling.get_mut(&peer)) {
                *first = Some((call, race.goal.paths[runner].clone()));
            }
            self.races.remove(&call);
            self.lines.insert(call, line);
            self.connections.heard(call, &answer, now);
            self.act(now);
        }
        while let Some(line) = self.lines.get_mut(&call) {
            match line.hear() {
                Ok(None) => return,
                Ok(Some(Said::Message(bytes))) => self.connections.heard(call, &bytes, now),
                other => {
                    if let Err(Trouble::Version(_)) = other {
                        // Any message shows ours.
                        let _ = line.say(&Said::Message(Vec::new()));
                    }
                    self.lines.remove(&call);
                    self.connections.hung_up(call, now);
                }
            }
            self.act(now);
        }
    }

    /// Carries out the state machine's actions.
    fn act(&mut self, now: Instant) {
        while let Some(action) = self.connections.next_action() {
            match action {
                Action::Dial(call, _) if self.races.contains_key(&call) => {}
                Action::Dial(call, peer) => {
                    let goal = self.goal(&self.dialling[&peer].0);
                    self.races.insert(call, (Race::new(call, goal, now), Some(peer)));
                }
                Action::Say(call, bytes) | Action::Offer(call, _, bytes) => match self.races.get_mut(&call) {
                    Some((race, _)) => race.hello = bytes,
                    // If this fails, reading the socket will.
                    None => _ = self.lines.get(&call).map(|line| line.say(&Said::Message(bytes))),
                },
                Action::Up(call, peer, name) => {
                    let spare = match self.dialling.remove(&peer) {
                        Some((address, Some((ours, first)))) if ours == call => self.spare(&address, &first),
                        _ => None,
                    };
                    let socket = self.hand_over(call);
                    self.post.tell(Event::Up(peer, name, socket, spare));
                }
                Action::Rail(call, peer) => {
                    let socket = self.hand_over(call);
                    self.post.tell(Event::Rail(peer, socket));
                }
                Action::HangUp(call) => _ = (self.races.remove(&call), self.lines.remove(&call)),
                Action::Fail(peer, failure) => {
                    self.dialling.remove(&peer);
                    self.post.tell(Event::Failed(peer, failure));
                }
                Action::Notice(peer, text) => {
                    let race = self.races.values().find(|(_, dialled)| *dialled == Some(peer));
                    let so_far = race.map_or(String::new(), |(race, _)| format!(" ({race})"));
                    let advice = "Check that it is not stopped, and that no firewall lies between";
                    notice(&self.own.name, format_args!("{text}{so_far}. {advice}"));
                }
            }
        }
    }

    fn spare(&self, address: &Address, first: &Path) -> Option<Route> {
        let paths = paths::rails(first, &self.goal(address).paths, &self.interfaces, self.links);
        (!paths.is_empty()).then_some(Route { token: address.token, paths })
    }

    fn hand_over(&mut self, call: Call) -> Arc<Socket> {
        let socket = self.lines.remove(&call).expect("a call comes up as it is heard").socket;
        // It fails only for one that was never added.
        let _ = epoll::delete(&self.epoll, &*socket);
        // One that we have dialled is watched already.
        if Arc::weak_count(&socket) == 0 {
            self.watch.add(&socket);
        }
        socket
    }

    /// Returns when to come back.
    fn run_races(&mut self, now: Instant) -> Option<Instant> {
        let shortage = |watch: &Watch| shortage(self.most_sockets, watch);
        let mut track =
            Track { epoll: &self.epoll, options: &self.options, watch: &mut self.watch, shortage: &shortage };
        let mut due = Vec::new();
        self.races.retain(|&call, (race, peer)| {
            let result = race.tick(&mut track, now).map(|next| due.extend(next));
            if race.is_short() {
                self.connections.evict_stranger(now);
            }
            match (&result, peer) {
                (Ok(()), _) => {}
                (Err(failure), Some(peer)) => self.connections.fail(*peer, failure.clone()),
                (Err(_), None) => self.connections.hung_up(call, now),
            }
            result.is_ok()
        });
        self.act(now);
        due.into_iter().min()
    }
}

impl Duty for Switchboard {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn attend(&mut self, now: Instant) -> Attended {
        let (mut space, mut overdue) = ([MaybeUninit::uninit(); 64], false);
        // The only error is EINTR, and the descriptor then stays readable.
        let ready = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default())).map(|(ready, _)| ready);
        for event in ready.iter().flat_map(|ready| ready.iter()) {
            match call_of(event.data) {
                (NO_CALL, LISTENER) => self.accept_at = Some(now),
                (NO_CALL, ALARM) => overdue = self.staging.is_overdue(),
                (NO_CALL, _) => {}
                (call, runner) => self.hear(call, runner, now),
            }
        }
        if self.accept_at.is_some_and(|at| at <= now) {
            self.accept(now);
        }
        while let Some(order) = self.post.next_order() {
            self.obey(order, now);
        }
        self.connections.tick(now);
        self.act(now);
        let deadlines = [self.run_races(now), self.connections.deadline(), self.watch.tick(now), self.accept_at];
        Attended { news: self.post.has_told() || overdue, deadline: deadlines.into_iter().flatten().min() }
    }
}
