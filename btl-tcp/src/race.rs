//! One dial, at all of a peer's addresses side by side. The first at which the peer proves itself wins.
//!
//! The best path starts first, and the next when the others have failed or had a head start. A path
//! that fails is tried again: that also gives a peer behind a firewall the time to dial us.

use std::fmt;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use estafet_btl::connection::{Call, Connections};
use estafet_btl::{Failure, WIRE_VERSION};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use crate::greeting::{Line, Said, Shortage, Trouble};
use crate::liveness::Watch;
use crate::paths::{MOST_PATHS, Path};
use crate::socket::Options;

/// For a path on which nothing answers, and for one on which the peer's kernel has.
const HEAD_START: Duration = Duration::from_millis(50);
const HEAD_START_CONNECTED: Duration = Duration::from_millis(500);
const PAUSES: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(1)];
/// The service thread comes by twice a second. A longer gap means that this rank was stopped, and does not count.
const STOPPED_FROM: Duration = Duration::from_millis(1500);
/// How long we go on when the network is not to blame.
const SHORT_PATIENCE: Duration = Duration::from_secs(3);

/// What a dial is for.
#[derive(Default)]
pub struct Goal {
    pub paths: Vec<Path>,
    /// The peer shares our network namespace, so no firewall lies between.
    pub is_beside: bool,
    /// Why there are no more paths.
    pub excuses: Vec<String>,
    /// Waiting for the peer to dial us makes sense.
    pub may_call_back: bool,
}

/// What a race needs of the switchboard.
pub struct Track<'a> {
    pub epoll: &'a OwnedFd,
    pub options: &'a Options,
    pub watch: &'a mut Watch,
    /// What we would need, if we are out of descriptors.
    pub shortage: &'a dyn Fn(&Watch) -> Shortage,
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Silence,
    Trouble(Trouble),
    ShortHere(Shortage),
    ShortThere(Shortage),
}

enum Leg {
    Unstarted,
    Paused { until: Instant },
    Connecting { line: Line, since: Instant },
    SaidHello { line: Line, since: Instant },
}

struct Runner {
    leg: Leg,
    outcome: Outcome,
}

pub struct Race {
    call: Call,
    pub goal: Goal,
    pub hello: Vec<u8>,
    /// One for each path.
    runners: Vec<Runner>,
    began: Instant,
    last_tick: Instant,
}

/// Epoll's data for a call's socket, and the reverse.
pub fn data_of(call: Call, runner: usize) -> EventData {
    EventData::new_u64(call.0 * MOST_PATHS as u64 + runner as u64)
}

pub fn call_of(data: EventData) -> (Call, usize) {
    (Call(data.u64() / MOST_PATHS as u64), data.u64() as usize % MOST_PATHS)
}

impl Race {
    pub fn new(call: Call, goal: Goal, now: Instant) -> Self {
        let runners = goal.paths.iter().map(|_| Runner { leg: Leg::Unstarted, outcome: Outcome::Silence }).collect();
        Self { call, goal, hello: Vec::new(), runners, began: now, last_tick: now }
    }

    /// Starts the runners that are due. Returns when to come back, or the failure.
    pub fn tick(&mut self, track: &mut Track<'_>, now: Instant) -> Result<Option<Instant>, Failure> {
        let gap = now - std::mem::replace(&mut self.last_tick, now);
        if gap > STOPPED_FROM {
            self.began = now.min(self.began + gap);
        }
        let (mut next_start, mut due) = (now, Vec::new());
        for number in 0..self.runners.len() {
            match self.runners[number].leg {
                Leg::Unstarted if next_start <= now => self.start(number, track, now),
                Leg::Paused { until } if until <= now => self.start(number, track, now),
                _ => {}
            }
            match self.runners[number].leg {
                Leg::Unstarted => due.push(next_start),
                Leg::Paused { until } => due.push(until),
                Leg::Connecting { since, .. } => next_start = next_start.max(since + HEAD_START),
                Leg::SaidHello { since, .. } => next_start = next_start.max(since + HEAD_START_CONNECTED),
            }
        }
        // While a kernel has answered and its rank has not, that rank may be stopped in a debugger.
        if !self.runners.iter().any(|runner| matches!(runner.leg, Leg::SaidHello { .. })) {
            let deadline = self.began + self.patience().min(track.options.timeout);
            if now >= deadline {
                return Err(Failure::unreachable(&*self, self.remedy()));
            }
            due.push(deadline);
        }
        Ok(due.into_iter().min())
    }

    fn start(&mut self, number: usize, track: &mut Track<'_>, now: Instant) {
        let Path { from, to, .. } = self.goal.paths[number];
        let dialled = track.options.dial(from, to).and_then(|socket| {
            let flags = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
            epoll::add(track.epoll, &socket, data_of(self.call, number), flags).map(|()| socket)
        });
        match dialled {
            Ok(socket) => self.runners[number].leg = Leg::Connecting { line: Line::new(socket), since: now },
            Err(Errno::MFILE) => self.stumble(number, Outcome::ShortHere((track.shortage)(track.watch)), now),
            Err(error) => self.stumble(number, Outcome::Trouble(Trouble::System(error)), now),
        }
    }

    fn stumble(&mut self, number: usize, outcome: Outcome, now: Instant) {
        let pause = (now - self.began).clamp(PAUSES[0], PAUSES[1]);
        let before =
            std::mem::replace(&mut self.runners[number], Runner { leg: Leg::Paused { until: now + pause }, outcome });
        if let Leg::SaidHello { line, since } = before.leg {
            if line.socket.verdict.get().is_some() {
                self.runners[number].outcome = Outcome::Silence;
            } else if now - since > PAUSES[1] {
                // The time for which its rank was slow does not count.
                self.began = now.min(self.began + (now - since));
            }
        }
    }

    /// Acts on an event of one runner's socket. If that has won, returns its line and the peer's answer.
    pub fn hear(
        &mut self,
        number: usize,
        connections: &Connections,
        watch: &mut Watch,
        now: Instant,
    ) -> Option<(Line, Vec<u8>)> {
        let leg = &mut self.runners.get_mut(number)?.leg;
        let heard = match leg {
            Leg::Unstarted | Leg::Paused { .. } => return None,
            Leg::Connecting { line, .. } => line.say(&Said::Message(self.hello.clone())).map(|()| None),
            Leg::SaidHello { line, .. } => line.hear(),
        };
        let outcome = match (heard, std::mem::replace(leg, Leg::Unstarted)) {
            (Ok(None), Leg::Connecting { line, .. }) => {
                watch.add(&line.socket);
                *leg = Leg::SaidHello { line, since: now };
                // A program that speaks first has used up its event.
                return self.hear(number, connections, watch, now);
            }
            (Ok(Some(Said::Message(answer))), Leg::SaidHello { line, .. })
                if connections.is_answer(self.call, &answer) =>
            {
                return Some((line, answer));
            }
            (heard, before) => {
                *leg = before;
                match heard {
                    Ok(None) | Err(Trouble::System(Errno::AGAIN)) => return None,
                    Ok(Some(Said::Message(_))) => Outcome::Trouble(Trouble::Foreign),
                    Ok(Some(Said::Shortage(shortage))) => Outcome::ShortThere(shortage),
                    Err(trouble) => Outcome::Trouble(trouble),
                }
            }
        };
        self.stumble(number, outcome, now);
        None
    }

    /// Whether a lack of descriptors here holds it up.
    pub fn is_short(&self) -> bool {
        self.outcomes().any(|outcome| matches!(outcome, Outcome::ShortHere(_)))
    }

    fn outcomes(&self) -> impl Iterator<Item = Outcome> {
        self.runners.iter().map(|runner| runner.outcome)
    }

    fn is_refused_beside(&self) -> bool {
        let refused = Outcome::Trouble(Trouble::System(Errno::CONNREFUSED));
        self.goal.is_beside && !self.runners.is_empty() && self.outcomes().all(|outcome| outcome == refused)
    }

    fn patience(&self) -> Duration {
        let is_final = |outcome| {
            matches!(outcome, Outcome::ShortHere(_) | Outcome::ShortThere(_) | Outcome::Trouble(Trouble::Version(_)))
        };
        let all_failed = !self.runners.is_empty() && self.outcomes().all(|outcome| outcome != Outcome::Silence);
        if self.is_refused_beside() || (self.runners.is_empty() && !self.goal.may_call_back) {
            Duration::ZERO
        } else if self.outcomes().any(is_final) || (self.goal.is_beside && all_failed) {
            SHORT_PATIENCE
        } else {
            Duration::MAX
        }
    }

    fn remedy(&self) -> &'static str {
        let particular = self.outcomes().find_map(|outcome| match outcome {
            Outcome::ShortHere(_) | Outcome::ShortThere(_) => {
                Some("raise the hard limit on descriptors (`ulimit -Hn`)")
            }
            Outcome::Trouble(Trouble::Version(_)) => Some("load the same Estafet on every host"),
            _ => None,
        });
        particular.unwrap_or(if self.is_refused_beside() {
            "look in its output for the reason why it has ended"
        } else if self.runners.is_empty() {
            "allow a network that both hosts have (btl_tcp_if_include, _if_exclude), and a port for each rank"
        } else {
            "if it still runs, open the ports from btl_tcp_port_min_v4 on in the firewall, or name a network that \
             works in btl_tcp_if_include; mpi_preconnect_all gets through a one-way firewall"
        })
    }
}

/// What has come of each path.
impl fmt::Display for Race {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tried =
            self.goal.paths.iter().zip(self.outcomes()).map(|(path, outcome)| format!("{}: {outcome}", path.to));
        write!(f, "by TCP, {}", tried.chain(self.goal.excuses.iter().cloned()).collect::<Vec<_>>().join(", "))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let short = |f: &mut fmt::Formatter<'_>, who, &Shortage { limit, needed }| {
            write!(f, "{who} is out of descriptors (it may have {limit} and needs up to {needed})")
        };
        match self {
            Self::Silence => write!(f, "no answer"),
            Self::Trouble(Trouble::HungUp) => write!(f, "hung up"),
            Self::Trouble(Trouble::Foreign) => write!(f, "another program answers"),
            Self::Trouble(Trouble::Version(theirs)) => {
                write!(f, "it speaks wire version {theirs} and this rank speaks {WIRE_VERSION}")
            }
            Self::Trouble(Trouble::System(error)) => {
                write!(f, "{}", nix::errno::Errno::from_raw(error.raw_os_error()).desc())
            }
            Self::ShortHere(shortage) => short(f, "this rank", shortage),
            Self::ShortThere(shortage) => short(f, "that rank", shortage),
        }
    }
}
