//! Connecting to all of a peer's addresses side by side, as in RFC 8305. The first at which the peer proves itself wins.
//!
//! The best path starts first, and the next when the others have failed or had a head start. A path that fails is
//! tried again: that also gives a peer behind a firewall the time to connect to us.

use std::fmt;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use estafet_btl::connection::{Call, Connections};
use estafet_btl::{Failure, WIRE_VERSION};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use crate::handshake::{HandshakeError, HandshakeSocket, Packet, Shortage};
use crate::keepalive::Keepalive;
use crate::paths::{MOST_PATHS, Path};
use crate::socket::Options;

/// For a path on which nothing answers, and for one on which the peer's kernel has.
const HEAD_START: Duration = Duration::from_millis(50);
const HEAD_START_CONNECTED: Duration = Duration::from_millis(500);
const PAUSES: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(1)];
/// The service thread comes by twice a second. A longer gap means that this rank was stopped, and does not count.
const STOPPED_FROM: Duration = Duration::from_millis(1500);
/// How long we go on when the network is not to blame.
const SHORT_TIMEOUT: Duration = Duration::from_secs(3);

/// Where to connect to.
#[derive(Default)]
pub struct Destination {
    pub paths: Vec<Path>,
    /// The peer shares our network namespace, so no firewall lies between.
    pub is_local: bool,
    /// Why there are no more paths.
    pub problems: Vec<String>,
    /// Waiting for the peer to connect to us makes sense.
    pub may_connect_to_us: bool,
}

/// What a connector needs of the wireup.
pub struct Resources<'a> {
    pub epoll: &'a OwnedFd,
    pub options: &'a Options,
    pub keepalive: &'a mut Keepalive,
    /// What we would need, if we are out of descriptors.
    pub shortage: &'a dyn Fn(&Keepalive) -> Shortage,
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    NoAnswer,
    HandshakeError(HandshakeError),
    NoDescriptorsHere(Shortage),
    NoDescriptorsThere(Shortage),
}

enum Stage {
    Unstarted,
    Paused { until: Instant },
    Connecting { socket: HandshakeSocket, since: Instant },
    SentHello { socket: HandshakeSocket, since: Instant },
}

struct Attempt {
    stage: Stage,
    outcome: Outcome,
}

pub struct Connector {
    call: Call,
    pub destination: Destination,
    pub hello: Vec<u8>,
    /// One for each path.
    attempts: Vec<Attempt>,
    began: Instant,
    last_tick: Instant,
}

/// Epoll's data for a call's socket, and the reverse.
pub fn data_of(call: Call, attempt: usize) -> EventData {
    EventData::new_u64(call.0 * MOST_PATHS as u64 + attempt as u64)
}

pub fn call_of(data: EventData) -> (Call, usize) {
    (Call(data.u64() / MOST_PATHS as u64), data.u64() as usize % MOST_PATHS)
}

impl Connector {
    pub fn new(call: Call, destination: Destination, now: Instant) -> Self {
        let attempts =
            destination.paths.iter().map(|_| Attempt { stage: Stage::Unstarted, outcome: Outcome::NoAnswer }).collect();
        Self { call, destination, hello: Vec::new(), attempts, began: now, last_tick: now }
    }

    /// Starts the attempts that are due. Returns when to come back, or the failure.
    pub fn tick(&mut self, resources: &mut Resources<'_>, now: Instant) -> Result<Option<Instant>, Failure> {
        let gap = now - std::mem::replace(&mut self.last_tick, now);
        if gap > STOPPED_FROM {
            self.began = now.min(self.began + gap);
        }
        let mut next_start = now;
        let mut due = Vec::new();
        for number in 0..self.attempts.len() {
            match self.attempts[number].stage {
                Stage::Unstarted if next_start <= now => self.start(number, resources, now),
                Stage::Paused { until } if until <= now => self.start(number, resources, now),
                _ => {}
            }
            match self.attempts[number].stage {
                Stage::Unstarted => due.push(next_start),
                Stage::Paused { until } => due.push(until),
                Stage::Connecting { since, .. } => next_start = next_start.max(since + HEAD_START),
                Stage::SentHello { since, .. } => next_start = next_start.max(since + HEAD_START_CONNECTED),
            }
        }
        // While a kernel has answered and its rank has not, that rank may be stopped in a debugger.
        if !self.attempts.iter().any(|attempt| matches!(attempt.stage, Stage::SentHello { .. })) {
            let deadline = self.began + self.timeout().min(resources.options.timeout);
            if now >= deadline {
                return Err(Failure::unreachable(&*self, self.remedy()));
            }
            due.push(deadline);
        }
        Ok(due.into_iter().min())
    }

    fn start(&mut self, number: usize, resources: &mut Resources<'_>, now: Instant) {
        let Path { from, to, .. } = self.destination.paths[number];
        let connecting = resources.options.connect(from, to).and_then(|socket| {
            let flags = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
            epoll::add(resources.epoll, &socket, data_of(self.call, number), flags).map(|()| socket)
        });
        match connecting {
            Ok(socket) => {
                self.attempts[number].stage = Stage::Connecting { socket: HandshakeSocket::new(socket), since: now }
            }
            Err(Errno::MFILE) => {
                self.fail_attempt(number, Outcome::NoDescriptorsHere((resources.shortage)(resources.keepalive)), now)
            }
            Err(error) => self.fail_attempt(number, Outcome::HandshakeError(HandshakeError::System(error)), now),
        }
    }

    fn fail_attempt(&mut self, number: usize, outcome: Outcome, now: Instant) {
        let pause = (now - self.began).clamp(PAUSES[0], PAUSES[1]);
        let before = std::mem::replace(
            &mut self.attempts[number],
            Attempt { stage: Stage::Paused { until: now + pause }, outcome },
        );
        if let Stage::SentHello { socket, since } = before.stage {
            if socket.socket.failure.get().is_some() {
                self.attempts[number].outcome = Outcome::NoAnswer;
            } else if now - since > PAUSES[1] {
                // The time for which its rank was slow does not count.
                self.began = now.min(self.began + (now - since));
            }
        }
    }

    /// Acts on an event of one attempt's socket. If that has won, returns its socket and the peer's answer.
    pub fn on_event(
        &mut self,
        number: usize,
        connections: &Connections,
        keepalive: &mut Keepalive,
        now: Instant,
    ) -> Option<(HandshakeSocket, Vec<u8>)> {
        let stage = &mut self.attempts.get_mut(number)?.stage;
        let received = match stage {
            Stage::Unstarted | Stage::Paused { .. } => return None,
            Stage::Connecting { socket, .. } => socket.send(&Packet::Message(self.hello.clone())).map(|()| None),
            Stage::SentHello { socket, .. } => socket.receive(),
        };
        let outcome = match (received, std::mem::replace(stage, Stage::Unstarted)) {
            (Ok(None), Stage::Connecting { socket, .. }) => {
                keepalive.add(&socket.socket);
                *stage = Stage::SentHello { socket, since: now };
                // A program that speaks first has used up its event.
                return self.on_event(number, connections, keepalive, now);
            }
            (Ok(Some(Packet::Message(answer))), Stage::SentHello { socket, .. })
                if connections.is_answer(self.call, &answer) =>
            {
                return Some((socket, answer));
            }
            (received, before) => {
                *stage = before;
                match received {
                    Ok(None) | Err(HandshakeError::System(Errno::AGAIN)) => return None,
                    Ok(Some(Packet::Message(_))) => Outcome::HandshakeError(HandshakeError::Foreign),
                    Ok(Some(Packet::Shortage(shortage))) => Outcome::NoDescriptorsThere(shortage),
                    Err(error) => Outcome::HandshakeError(error),
                }
            }
        };
        self.fail_attempt(number, outcome, now);
        None
    }

    /// Whether a lack of descriptors here holds it up.
    pub fn lacks_descriptors(&self) -> bool {
        self.outcomes().any(|outcome| matches!(outcome, Outcome::NoDescriptorsHere(_)))
    }

    fn outcomes(&self) -> impl Iterator<Item = Outcome> {
        self.attempts.iter().map(|attempt| attempt.outcome)
    }

    fn is_refused_locally(&self) -> bool {
        let refused = Outcome::HandshakeError(HandshakeError::System(Errno::CONNREFUSED));
        self.destination.is_local && !self.attempts.is_empty() && self.outcomes().all(|outcome| outcome == refused)
    }

    fn timeout(&self) -> Duration {
        let is_final = |outcome| {
            matches!(
                outcome,
                Outcome::NoDescriptorsHere(_)
                    | Outcome::NoDescriptorsThere(_)
                    | Outcome::HandshakeError(HandshakeError::Version(_))
            )
        };
        let all_failed = !self.attempts.is_empty() && self.outcomes().all(|outcome| outcome != Outcome::NoAnswer);
        if self.is_refused_locally() || (self.attempts.is_empty() && !self.destination.may_connect_to_us) {
            Duration::ZERO
        } else if self.outcomes().any(is_final) || (self.destination.is_local && all_failed) {
            SHORT_TIMEOUT
        } else {
            Duration::MAX
        }
    }

    fn remedy(&self) -> &'static str {
        let particular = self.outcomes().find_map(|outcome| match outcome {
            Outcome::NoDescriptorsHere(_) | Outcome::NoDescriptorsThere(_) => {
                Some("raise the hard limit on descriptors (`ulimit -Hn`)")
            }
            Outcome::HandshakeError(HandshakeError::Version(_)) => Some("load the same Estafet on every host"),
            _ => None,
        });
        particular.unwrap_or(if self.is_refused_locally() {
            "look in its output for the reason why it has ended"
        } else if self.attempts.is_empty() {
            "allow a network that both hosts have (btl_tcp_if_include, _if_exclude), and a port for each rank"
        } else {
            "if it still runs, open the ports from btl_tcp_port_min_v4 on in the firewall, or name a network that \
             works in btl_tcp_if_include; mpi_preconnect_all gets through a one-way firewall"
        })
    }
}

/// What has come of each path.
impl fmt::Display for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tried =
            self.destination.paths.iter().zip(self.outcomes()).map(|(path, outcome)| format!("{}: {outcome}", path.to));
        write!(f, "by TCP, {}", tried.chain(self.destination.problems.iter().cloned()).collect::<Vec<_>>().join(", "))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let short = |f: &mut fmt::Formatter<'_>, who, &Shortage { limit, needed }| {
            write!(f, "{who} is out of descriptors (it may have {limit} and needs up to {needed})")
        };
        match self {
            Self::NoAnswer => write!(f, "no answer"),
            Self::HandshakeError(HandshakeError::HungUp) => write!(f, "hung up"),
            Self::HandshakeError(HandshakeError::Foreign) => write!(f, "another program answers"),
            Self::HandshakeError(HandshakeError::Version(theirs)) => {
                write!(f, "it speaks wire version {theirs} and this rank speaks {WIRE_VERSION}")
            }
            Self::HandshakeError(HandshakeError::System(error)) => {
                write!(f, "{}", nix::errno::Errno::from_raw(error.raw_os_error()).desc())
            }
            Self::NoDescriptorsHere(shortage) => short(f, "this rank", shortage),
            Self::NoDescriptorsThere(shortage) => short(f, "that rank", shortage),
        }
    }
}
