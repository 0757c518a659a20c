//! Random legal programs. Set `SIMULATION_SEEDS=FIRST..END` to replay a failure or to run more.
//!
//! All messages are drawn in one global order, and each rank takes its steps in that order, so no
//! program deadlocks. Each context is received in one way, so no wildcard steals a message.

use std::collections::VecDeque;
use std::time::Duration;

use estafet_btl::Limits;
use estafet_btl::sim::Conditions;
use estafet_pml::{Begun, Context, Envelope, Label, Mode, Outcome, Pattern, Rank, RequestId, SendBuffer, Status, Tag};
use fastrand::Rng;

use crate::cluster::{Cluster, EAGER, Endpoint, Mark, Memory, UNTOUCHED, noise, peer, settings};

/// How a context's messages are received. The number is the context.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Style {
    Exact,
    AnyTag,
    /// Both ends cancel. Each message has a tag of its own.
    Cancelled,
    AnySource,
    AnyBoth,
}

struct Message {
    from: usize,
    to: usize,
    style: Style,
    label: Label,
    len: usize,
    mode: Mode,
    /// The send, and the receive that was drawn with it.
    ends: [End; 2],
}

struct End {
    memory: Memory,
    packed: bool,
    request: Option<RequestId>,
    result: Option<(Status, Vec<u8>)>,
}

const SEND: usize = 0;
const RECEIVE: usize = 1;

/// Each names a message, and some name an end of it.
#[derive(Clone, Copy, Debug)]
enum Step {
    Send(usize),
    Receive(usize),
    ProbeAndReceive(usize),
    Cancel(usize, usize),
    Wait(usize, usize),
    Close,
    Leave,
}

struct Run {
    rng: Rng,
    cluster: Cluster,
    messages: Vec<Message>,
    programs: Vec<VecDeque<Step>>,
    victim: Option<usize>,
}

impl Style {
    fn names_source(self) -> bool {
        !matches!(self, Self::AnySource | Self::AnyBoth)
    }

    fn names_tag(self) -> bool {
        !matches!(self, Self::AnyTag | Self::AnyBoth)
    }
}

impl Message {
    fn draw(rng: &mut Rng, n: usize, size: usize, styles: &[Style]) -> Self {
        // Most traffic is among a few ranks, so that queues grow deep.
        let mut rank = || if rng.bool() { rng.usize(..size) } else { rng.usize(..size.min(3)) };
        let (from, to, style) = (rank(), rank(), *rng.choice(styles).unwrap());
        let tag = if style == Style::Cancelled { n as i64 } else { [0, 1, 2, 1 << 40][rng.usize(..4)] };
        let envelope = Envelope::new(Context(style as u32), Rank(from as u32), Tag(tag));
        let len = [0, rng.usize(..20), rng.usize(EAGER - 2..EAGER + 3), rng.usize(..3000)][rng.usize(..4)];
        let capacity = [len, len, len + 5, rng.usize(..=len)][rng.usize(..4)];
        let ends = [Memory::holding(noise(n, len)), Memory::empty(capacity)];
        let ends = ends.map(|memory| End { memory, packed: rng.u8(..4) == 0, request: None, result: None });
        let mode = if rng.u8(..4) == 0 { Mode::Synchronous } else { Mode::Standard };
        Self {
            from,
            to,
            style,
            label: Label { envelope, data: (rng.u8(..4) == 0).then_some(n as u64) },
            len,
            mode,
            ends,
        }
    }

    fn pattern(&self) -> (Option<estafet_btl::PeerId>, Pattern) {
        let (envelope, style) = (self.label.envelope, self.style);
        let (source, tag) =
            (style.names_source().then(|| envelope.source()), style.names_tag().then(|| envelope.tag()));
        (source.map(|_| peer(self.from)), Pattern::new(envelope.context(), source, tag))
    }

    fn outcome(&self, end: usize) -> Option<Outcome> {
        self.ends[end].result.as_ref().map(|(status, _)| status.outcome)
    }

    fn finish(&mut self, end: usize, status: Status) {
        if end == SEND && status.outcome == Outcome::Done && self.mode == Mode::Synchronous && self.style.names_source()
        {
            let receive = &self.ends[RECEIVE];
            assert!(receive.request.is_some() || receive.result.is_some(), "a synchronous send did not wait");
        }
        let contents = self.ends[end].memory.reclaim();
        assert!(self.ends[end].result.replace((status, contents)).is_none(), "completed twice");
    }
}

impl Run {
    fn draw(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let size = if seed.is_multiple_of(10) { 64 } else { rng.usize(1..8) };
        let limits = Limits { eager: EAGER, fragment: rng.usize(30..400), rdma: rng.usize(100..4000) };
        let conditions = Conditions {
            delay: rng.f32() * 0.6,
            refusal: rng.f32() * 0.4,
            ..Conditions::ideal(limits, rng.usize(1..6))
        };
        let cluster = Cluster::new(seed, size, conditions, || {
            let method = rng.choice(["auto", "auto", "auto", "copy", "put", "get"]).unwrap();
            settings(&[
                ("pml_rendezvous", method),
                ("pml_peer_credit", rng.choice(["0", "400", "2000", "4m"]).unwrap()),
            ])
        });
        let victim = seed.is_multiple_of(3).then(|| rng.usize(..size));
        let styles = [Style::Exact, Style::AnyTag, Style::Cancelled, Style::AnySource, Style::AnyBoth];
        // With a death, nobody could tell how many messages a wildcard should still wait for.
        let styles = &styles[..if victim.is_some() { 3 } else { 5 }];
        let messages: Vec<_> = (0..100 + 20 * size).map(|n| Message::draw(&mut rng, n, size, styles)).collect();

        let (mut programs, mut finally) = (vec![VecDeque::new(); size], vec![Vec::new(); size]);
        let blocking = rng.f32();
        for (n, message) in messages.iter().enumerate() {
            let cancelled = message.style == Style::Cancelled;
            programs[message.from].push_back(Step::Send(n));
            let probing = !cancelled && rng.f32() < blocking / 3.0;
            programs[message.to].push_back(if probing { Step::ProbeAndReceive(n) } else { Step::Receive(n) });
            for (end, rank) in [(SEND, message.from), (RECEIVE, message.to)] {
                let steps = cancelled.then_some(Step::Cancel(n, end)).into_iter().chain([Step::Wait(n, end)]);
                if rng.f32() < blocking && (end == RECEIVE || message.style.names_source()) {
                    programs[rank].extend(steps);
                } else {
                    finally[rank].extend(steps);
                }
            }
        }
        for (program, last) in programs.iter_mut().zip(finally) {
            program.extend(last.into_iter().chain([Step::Close, Step::Leave]));
        }
        Self { rng, cluster, messages, programs, victim }
    }

    /// Says whether the step is over.
    fn attempt(rng: &mut Rng, pml: &mut Endpoint, messages: &mut [Message], step: Step) -> bool {
        match step {
            Step::Send(n) => {
                let message = &mut messages[n];
                let (to, label, mode) = (peer(message.to), message.label, message.mode);
                let buffer = message.ends[SEND].memory.source(message.ends[SEND].packed);
                match buffer {
                    SendBuffer::Contiguous(region)
                        if mode == Mode::Standard && pml.inject(to, label, region.bytes()) =>
                    {
                        message.finish(SEND, Status { label, len: message.len, outcome: Outcome::Done });
                    }
                    _ => {
                        message.ends[SEND].request =
                            Some(pml.send(to, label, buffer, mode, rng.bool().then_some(Mark(2 * n))))
                    }
                }
            }
            Step::Receive(n) => {
                let ((from, pattern), end) = (messages[n].pattern(), &mut messages[n].ends[RECEIVE]);
                let (region, completion) = (end.memory.region(), 2 * n + 1);
                let short_cut = from.and_then(|from| match rng.bool() {
                    true => pml.receive_now(from, pattern, region, false).map(Begun::Ended),
                    false => (!end.packed).then(|| pml.receive_soon(from, pattern, region, || Mark(completion))),
                });
                let buffer = end.memory.target(end.packed);
                match short_cut.unwrap_or_else(|| {
                    Begun::Pending(pml.receive(from, pattern, buffer, rng.bool().then_some(Mark(completion))))
                }) {
                    Begun::Ended(status) => messages[n].finish(RECEIVE, status),
                    Begun::Pending(request) => end.request = Some(request),
                }
            }
            Step::ProbeAndReceive(n) => {
                let ((from, pattern), end) = (messages[n].pattern(), &mut messages[n].ends[RECEIVE]);
                let Some(status) = pml.probe(from, pattern, true) else { return false };
                match pml.claim(pattern) {
                    Some(claim) => end.request = Some(pml.receive_claimed(claim, end.memory.target(end.packed), None)),
                    None => messages[n].finish(RECEIVE, status),
                }
            }
            Step::Cancel(n, end) => messages[n].ends[end].request.into_iter().for_each(|request| pml.cancel(request)),
            Step::Wait(n, end) => {
                if let Some(status) = messages[n].ends[end].request.and_then(|request| pml.take(request)) {
                    messages[n].finish(end, status);
                }
                return messages[n].ends[end].result.is_some();
            }
            Step::Close => pml.begin_close(),
            Step::Leave if !pml.is_drained() => return false,
            Step::Leave => assert_eq!(pml.close(), None),
        }
        true
    }

    fn execute(&mut self) {
        let death = self.rng.usize(..self.messages.len() * 3);
        let (mut steps, mut stalled) = (0, 0);
        while let Some(rank) =
            self.rng.choice((0..self.programs.len()).filter(|&r| !self.programs[r].is_empty()).collect::<Vec<_>>())
        {
            let (pml, program) = (&mut self.cluster[rank], &mut self.programs[rank]);
            let advanced = Self::attempt(&mut self.rng, pml, &mut self.messages, program[0]);
            if advanced {
                program.pop_front();
                (steps, stalled) = (steps + 1, 0);
            }
            if !program.is_empty() && (!advanced || self.rng.bool()) {
                let active = if self.rng.u8(..8) == 0 { pml.visit() } else { pml.poll() };
                stalled = if active { 0 } else { stalled + 1 };
            }
            while let Some((Mark(end), status)) = pml.pop_completion() {
                self.messages[end / 2].finish(end % 2, status);
            }
            if program.is_empty() {
                // A message may be arriving in pieces at the very end, but only one that both ends cancelled.
                let straggler =
                    |m: &Message| m.to == rank && m.style == Style::Cancelled && m.outcome(SEND) == Some(Outcome::Done);
                assert!(pml.holds_nothing() || self.messages.iter().any(straggler), "rank {rank} leaks");
                self.cluster.ranks[rank] = None;
            }
            if let Some(victim) = self.victim.filter(|_| steps >= death) {
                self.cluster.ranks[victim] = None;
                self.programs[victim].clear();
            }
            if stalled % 500 == 499 {
                self.cluster.pass(Duration::from_millis(500));
            }
            assert!(stalled < 50_000, "stuck at {:?}", self.programs.iter().map(VecDeque::front).collect::<Vec<_>>());
        }
        assert_eq!(self.cluster.network.registrations(), 0);
    }

    fn verify(&self) {
        let mut received = vec![false; self.messages.len()];
        for (n, message) in self.messages.iter().enumerate() {
            let bereaved = self.victim.is_some_and(|victim| victim == message.from || victim == message.to);
            let (sent, got) = (message.outcome(SEND), message.outcome(RECEIVE));
            let delivered = matches!(got, Some(Outcome::Done | Outcome::Truncated));
            for end in message.ends.iter().filter(|end| end.result.is_some()) {
                assert!(end.memory.is_untouched(), "message {n}: a buffer was written after its request had ended");
            }
            if delivered {
                self.verify_delivery(n, &mut received);
            }
            let fair = match message.style {
                _ if bereaved => true,
                Style::Cancelled if delivered => sent == Some(Outcome::Done),
                Style::Cancelled => {
                    sent != Some(Outcome::Done) || (message.mode == Mode::Standard && message.len <= EAGER)
                }
                _ => delivered && sent == Some(Outcome::Done),
            };
            assert!(fair, "message {n}: {:?} ended as {sent:?} and {got:?}", message.style);
        }
    }

    /// The receive drawn with message `n` holds the oldest message from its source that it could match.
    fn verify_delivery(&self, n: usize, received: &mut [bool]) {
        let (drawn, (status, contents)) = (&self.messages[n], self.messages[n].ends[RECEIVE].result.as_ref().unwrap());
        let eligible = |&m: &usize| {
            let Message { to, label: Label { envelope, .. }, .. } = self.messages[m];
            let from_there = to == drawn.to && envelope.source() == status.label.envelope.source();
            !received[m] && from_there && drawn.pattern().1.matches(envelope)
        };
        let m = if drawn.style.names_source() { n } else { (0..received.len()).find(eligible).expect("it was sent") };
        received[m] = true;
        let (label, len) = (self.messages[m].label, self.messages[m].len);
        let outcome = if len > contents.len() { Outcome::Truncated } else { Outcome::Done };
        assert_eq!(*status, Status { label, len, outcome }, "receive {n}");
        let mut expected = noise(m, len);
        expected.resize(contents.len(), UNTOUCHED);
        assert!(*contents == expected, "receive {n} has the wrong bytes");
    }
}

#[test]
fn every_message_arrives_once_in_order_and_whole_or_fails() {
    let seeds = std::env::var("SIMULATION_SEEDS").unwrap_or("0..300".into());
    let (first, end) = seeds.split_once("..").expect("SIMULATION_SEEDS is FIRST..END");
    for seed in first.parse().unwrap()..end.parse::<u64>().unwrap() {
        let outcome = std::panic::catch_unwind(|| {
            let mut run = Run::draw(seed);
            run.execute();
            run.verify();
        });
        assert!(outcome.is_ok(), "replay with SIMULATION_SEEDS={seed}..{}", seed + 1);
    }
}

#[test]
fn a_seed_replays_exactly() {
    let outcomes = || {
        let mut run = Run::draw(3);
        run.execute();
        (
            run.rng.u64(..),
            run.messages.iter().map(|message| [SEND, RECEIVE].map(|end| message.outcome(end))).collect::<Vec<_>>(),
        )
    };
    assert_eq!(outcomes(), outcomes());
}
