//! Random legal programs. Set `SIMULATION_SEEDS=FIRST..END` to replay a failure or to run more.
//!
//! All messages are drawn in one global order, and each rank takes its steps in that order, so no
//! program deadlocks. Each context is received in one way, so no wildcard steals a message.
//!
//! | Module | Its job |
//! |---|---|
//! | `draw`, `message` | The cluster, messages and programs of a seed |
//! | `faults` | Its faults, and when they strike |
//! | `schedule` | Whose turn it is, sleep, and the passing of time |
//! | `steps` | What a rank does in its turn |
//! | `checks` | Whether each request has ended as it should |

mod checks;
mod draw;
mod faults;
mod message;
mod schedule;
mod steps;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;

use estafet_btl::PeerId;
use estafet_btl::sim::{Fault, InFlight};
use fastrand::Rng;

use crate::cluster::Cluster;
use faults::InjectedFault;
use message::{Message, RECEIVE, SEND};
use steps::Step;

const DEFAULT_SEEDS: Range<u64> = 0..1000;

/// One seed's run.
struct Run {
    rng: Rng,
    cluster: Cluster,
    messages: Vec<Message>,
    ranks: Vec<Process>,
    /// The messages whose receives have been posted, in that order. A receive that was tried again is here again.
    postings: Vec<usize>,
    coverage: BTreeMap<Coverage, usize>,
}

/// A rank's program, and what has become of it.
#[derive(Default)]
struct Process {
    program: VecDeque<Step>,
    /// The ranks that it has added.
    peers: HashMap<usize, PeerId>,
    /// What may strike in any of its turns.
    due_faults: Vec<InjectedFault>,
    is_closing: bool,
    death: Option<InFlight>,
}

/// What a run can show, beside the network's faults.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Coverage {
    Network(Fault),
    ThousandRanks,
    SeveralDeaths,
    LongStop,
    /// The launcher told of a death that the rank had not noticed.
    ReportedDeath,
    /// A message came from a rank that had not been added.
    UnknownSender,
    /// A death failed a receive from any source.
    FailedWildcard,
    /// An injected message was received after its sender's death.
    DeliveredAfterDeath,
}

impl Coverage {
    fn all() -> impl Iterator<Item = Self> {
        use Coverage::*;
        let own =
            [ThousandRanks, SeveralDeaths, LongStop, ReportedDeath, UnknownSender, FailedWildcard, DeliveredAfterDeath];
        Fault::ALL.iter().copied().map(Network).chain(own)
    }
}

impl Run {
    fn note(&mut self, event: Coverage) {
        *self.coverage.entry(event).or_default() += 1;
    }

    fn of(seed: u64) -> Self {
        let mut run = Self::draw(seed);
        run.execute();
        run.verify();
        if run.ranks.iter().filter(|process| process.death.is_some()).count() > 1 {
            run.note(Coverage::SeveralDeaths);
        }
        if run.ranks.len() >= 1000 {
            run.note(Coverage::ThousandRanks);
        }
        run.coverage.extend(run.cluster.network.faults().into_iter().map(|(fault, n)| (Coverage::Network(fault), n)));
        run
    }
}

fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("SIMULATION_SEEDS").ok()?;
    let seeds = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    Some(seeds.expect("SIMULATION_SEEDS is FIRST..END"))
}

#[test]
fn every_message_arrives_once_in_order_and_whole_or_fails() {
    let seeds = chosen_seeds().unwrap_or(DEFAULT_SEEDS);
    let mut coverage = BTreeMap::<_, usize>::new();
    let mut messages = 0;
    for seed in seeds.clone() {
        let Ok(run) = std::panic::catch_unwind(|| Run::of(seed)) else {
            panic!("replay with SIMULATION_SEEDS={seed}..{}", seed + 1)
        };
        messages += run.messages.len();
        for (event, n) in run.coverage {
            *coverage.entry(event).or_default() += n;
        }
    }
    println!("seeds {seeds:?}: {messages} messages");
    for (event, n) in coverage.iter() {
        println!("{n:>12} {event:?}");
    }
    if seeds.start == DEFAULT_SEEDS.start && seeds.end >= DEFAULT_SEEDS.end {
        let unseen: Vec<_> = Coverage::all().filter(|event| !coverage.contains_key(event)).collect();
        assert!(unseen.is_empty(), "no seed has shown {unseen:?}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    let trace = |seed| {
        let mut run = Run::of(seed);
        let outcomes: Vec<_> = run.messages.iter().map(|it| [SEND, RECEIVE].map(|end| it.outcome(end))).collect();
        (run.rng.u64(..), run.coverage, outcomes)
    };
    for seed in 3..=10 {
        assert_eq!(trace(seed), trace(seed));
    }
}
