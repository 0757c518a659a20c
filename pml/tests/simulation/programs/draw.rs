//! What a seed stands for.

use std::collections::BTreeMap;

use estafet_btl::Limits;
use estafet_btl::sim::Conditions;
use fastrand::Rng;

use super::faults::Plan;
use super::message::{Message, RECEIVE, SEND, Style};
use super::steps::Step;
use super::{Process, Run};
use crate::cluster::{Cluster, EAGER, settings};

fn size(seed: u64, rng: &mut Rng) -> usize {
    match seed {
        _ if seed % 150 == 2 => 1000,
        _ if seed.is_multiple_of(10) => 64,
        _ => rng.usize(1..8),
    }
}

fn conditions(rng: &mut Rng) -> Conditions {
    let limits = Limits::new(EAGER, rng.usize(30..400), rng.usize(100..4000));
    Conditions {
        limits,
        queue: rng.usize(1..6),
        rails: rng.usize(1..=4),
        delay: rng.f32() * 0.6,
        slowness: [0.0, 0.9][rng.usize(..2)],
        stall: [0.0, 0.05][rng.usize(..2)],
        refusal: rng.f32() * 0.4,
        detection_delay: [0, 10, 300][rng.usize(..3)],
        immediate_failure: rng.f32(),
        linger: rng.f32() * 0.9,
    }
}

impl Run {
    pub(super) fn draw(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let size = size(seed, &mut rng);
        let cluster = Cluster::unconnected(seed, size, conditions(&mut rng), || {
            let method = rng.choice(["auto", "auto", "auto", "copy", "put", "get"]).unwrap();
            let credit = rng.choice(["0", "400", "2000", "4m"]).unwrap();
            let limit = rng.choice(["0", "1000", "1g"]).unwrap();
            settings(&[("pml_rendezvous", method), ("pml_peer_credit", credit), ("pml_unexpected_limit", limit)])
        });

        // Much of the traffic is among a few ranks, so that queues grow deep and those ranks have many links.
        let mut rank = || if rng.bool() { rng.usize(..size) } else { rng.usize(..size.min(3)) };
        let routes: Vec<_> = (0..100 + 20 * size).map(|_| (rank(), rank())).collect();
        let faults = if seed.is_multiple_of(4) { 0 } else { rng.usize(1..=4) + size / 16 };
        let plan = Plan::draw(&mut rng, faults, &routes);
        let mut messages = Vec::new();
        for (n, &route) in routes.iter().enumerate() {
            // Nobody could tell whether a wildcard should still wait for a message that a fault may take.
            let styles = if plan.affects(route) { Style::NAMING_SOURCE } else { Style::ALL };
            messages.push(Message::draw(&mut rng, n, route, styles));
        }

        let ranks = programs(&mut rng, size, &messages);
        let mut run = Self { rng, cluster, messages, ranks, postings: Vec::new(), coverage: BTreeMap::new() };
        run.adopt(plan);
        run
    }
}

fn programs(rng: &mut Rng, size: usize, messages: &[Message]) -> Vec<Process> {
    let mut ranks: Vec<_> = (0..size).map(|_| Process::default()).collect();
    let mut finally = vec![Vec::new(); size];
    let blocking = rng.f32();
    for (n, message) in messages.iter().enumerate() {
        let cancelled = message.style == Style::Cancelled;
        ranks[message.from].program.push_back(Step::Send(n));
        let probing = !cancelled && rng.f32() < blocking / 3.0;
        ranks[message.to].program.push_back(if probing { Step::ProbeAndReceive(n) } else { Step::Receive(n) });
        for (end, rank) in [(SEND, message.from), (RECEIVE, message.to)] {
            let steps = cancelled.then_some(Step::Cancel(n, end)).into_iter().chain([Step::Wait(n, end)]);
            if rng.f32() < blocking && (end == RECEIVE || message.style.names_source()) {
                ranks[rank].program.extend(steps);
            } else {
                finally[rank].extend(steps);
            }
        }
    }
    for (process, last) in ranks.iter_mut().zip(finally) {
        process.program.extend(last.into_iter().chain([Step::BeginClose, Step::Drain, Step::Close]));
    }
    ranks
}
