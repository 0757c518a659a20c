//! The real algorithms on simulated ranks, which run in a random order. Every send waits for its receive.
#![expect(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use estafet_coll::{Custom, Fault, Host, Kind, Reduction, Runtime, StepWait, Team};
use estafet_datatype::{Element, Op, Region, RegionMut};
use estafet_shm::Arena;

/// A message's note, and the rounds that have led up to it.
type Request = Rc<Cell<Option<(Option<u64>, u32)>>>;

enum Posted {
    Send(Region, Option<u64>, u32, Request),
    Receive(RegionMut, Request),
}

#[derive(Default)]
struct Network {
    /// By sender, receiver and kind. A queue has only sends or only receives.
    queues: RefCell<HashMap<(u32, u32, u8), VecDeque<Posted>>>,
    dead: Cell<Option<u32>>,
    /// It changes whenever a rank gets anywhere.
    events: Cell<u64>,
}

struct Rank<'a> {
    network: &'a Network,
    rank: u32,
    host: Option<(u64, Arc<Arena>)>,
    rounds: Cell<u32>,
    bytes_sent: Cell<usize>,
}

impl Rank<'_> {
    fn post(&self, key: (u32, u32, u8), posted: Posted) {
        let mut queues = self.network.queues.borrow_mut();
        let queue = queues.entry(key).or_default();
        let is_send = |it: &Posted| matches!(it, Posted::Send(..));
        match (queue.pop_front_if(|other| is_send(other) != is_send(&posted)), posted) {
            (Some(Posted::Send(data, note, rounds, sent)), Posted::Receive(into, received))
            | (Some(Posted::Receive(into, received)), Posted::Send(data, note, rounds, sent)) => {
                into.copy_from(data);
                sent.set(Some((None, 0)));
                received.set(Some((note, rounds + 1)));
            }
            (_, posted) => queue.push_back(posted),
        }
        if queue.is_empty() {
            queues.remove(&key);
        }
    }

    async fn until(&self, other: u32, is_over: impl Fn() -> bool) {
        poll_fn(|_| if is_over() || self.network.dead.get() == Some(other) { Poll::Ready(()) } else { Poll::Pending })
            .await;
        self.network.events.update(|events| events + 1);
    }
}

impl Runtime for Rank<'_> {
    type Request = (u32, Request);

    fn send(&self, to: u32, kind: Kind, data: Region, note: Option<u64>) -> Self::Request {
        let request = Request::default();
        self.bytes_sent.update(|bytes| bytes + data.len());
        if self.network.dead.get() != Some(to) {
            self.post((self.rank, to, kind as u8), Posted::Send(data, note, self.rounds.get(), request.clone()));
        }
        (to, request)
    }

    fn receive(&self, from: u32, kind: Kind, into: RegionMut) -> Self::Request {
        let request = Request::default();
        if self.network.dead.get() != Some(from) {
            self.post((from, self.rank, kind as u8), Posted::Receive(into, request.clone()));
        }
        (from, request)
    }

    async fn finish(&self, (other, request): Self::Request, _: Kind) -> Result<Option<u64>, Fault> {
        self.until(other, || request.get().is_some()).await;
        let (note, rounds) = request.get().ok_or(Fault::Lost(other))?;
        self.rounds.update(|own| own.max(rounds));
        Ok(note)
    }

    fn host(&self) -> Option<Host> {
        self.host.clone().map(|(id, arena)| Host { id, arena })
    }

    fn owner_of(&self, rank: u32) -> Option<u64> {
        Some(rank.into())
    }

    fn spin(&self, _: u32, _: impl FnMut() -> bool) {}

    async fn wait(&self, wait: StepWait, _: Kind) {
        self.until(wait.rank(), || wait.is_over()).await;
    }

    fn wake(&self, _: u32) {}
}

/// Runs `program` on ranks with these hosts, in an order that `seed` gives, and returns each one's result.
fn run<T>(hosts: &[Option<u64>], seed: u64, program: impl AsyncFn(&Rank<'_>) -> T) -> Vec<T> {
    let network = Network::default();
    let rank = |(rank, host): (usize, &Option<u64>)| Rank {
        network: &network,
        rank: rank as u32,
        host: host.map(|id| (2 * id, Arc::new(Arena::new(rank as u64)))),
        rounds: Cell::new(0),
        bytes_sent: Cell::new(0),
    };
    let ranks = Vec::from_iter(hosts.iter().enumerate().map(rank));
    let mut running = Vec::from_iter(ranks.iter().map(|rank| (rank.rank, Box::pin(program(rank)))));
    let mut results = Vec::new();
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut idle_turns = 0;
    while !running.is_empty() {
        let before = network.events.get();
        rng.shuffle(&mut running);
        running.retain_mut(|(rank, future)| {
            let is_delayed = idle_turns == 0 && rng.bool();
            if !is_delayed && let Poll::Ready(result) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                results.push((*rank, result));
                return false;
            }
            true
        });
        idle_turns = if network.events.get() == before { idle_turns + 1 } else { 0 };
        assert!(idle_turns < 10, "seed {seed} is stuck on hosts {hosts:?}");
    }
    results.sort_by_key(|(rank, _)| *rank);
    results.into_iter().map(|(_, result)| result).collect()
}

fn region<T>(items: &mut [T]) -> RegionMut {
    // SAFETY: each test leaves its vectors alone until the collective has ended.
    unsafe { RegionMut::new(items.as_mut_ptr().cast(), size_of_val(items)) }
}

/// What `from` has for `to`.
fn data(from: usize, to: usize, len: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed((from * 1000 + to) as u64);
    (0..len).map(|_| rng.u32(..)).collect()
}

/// Composes two affine maps of 16 bits, which is associative and not commutative.
fn compose(first: u32, second: u32) -> u32 {
    let [a, b, c, d] = [first >> 16, first, second >> 16, second].map(|half| half as u16);
    u32::from(a.wrapping_mul(c) | 1) << 16 | u32::from(b.wrapping_mul(c | 1).wrapping_add(d))
}

fn in_order() -> Reduction {
    let apply = |left: Region, right: RegionMut| {
        right.with_bytes(|right| {
            for (left, right) in left.bytes().as_chunks().0.iter().zip(right.as_chunks_mut().0) {
                *right = compose(u32::from_ne_bytes(*left), u32::from_ne_bytes(*right)).to_ne_bytes();
            }
        });
    };
    Reduction::Custom(Custom { element_len: 4, is_commutative: false, apply: Box::new(apply) })
}

async fn check_reductions(team: &mut Team, runtime: &Rank<'_>, size: usize, len: usize, root: usize, variant: usize) {
    let rank = runtime.rank as usize;
    let (reduction, apply): (_, fn(u32, u32) -> u32) = match variant % 2 {
        0 => (Reduction::Builtin(Op::Sum, Element::U32), u32::wrapping_add),
        _ => (in_order(), compose),
    };
    let input = |from, to| Vec::from_iter(data(from, to, len).into_iter().map(|number| number | 1 << 16));
    let total = |to| {
        let combine = |sum: Vec<u32>, term: Vec<u32>| sum.into_iter().zip(term).map(|(a, b)| apply(a, b)).collect();
        (0..size).map(|from| input(from, to)).reduce(combine).unwrap()
    };
    let is_in_place = variant / 2 % 2 == 1;
    let expected = total(0);
    for root in [None, Some(root)] {
        let (mut own, mut other) = (input(rank, 0), vec![0; len]);
        let from = region(&mut own).readable();
        let result = if is_in_place { &mut own } else { &mut other };
        let wants_result = root.is_none_or(|root| root == rank);
        let into = if wants_result { region(result) } else { RegionMut::EMPTY };
        team.reduce(runtime, &reduction, from, into, root).await.unwrap();
        assert!(!wants_result || *result == expected, "a reduction to {root:?}");
    }
    let (mut all, mut other) = (Vec::from_iter((0..size).flat_map(|to| input(rank, to))), vec![0; len]);
    let from = region(&mut all).readable();
    let result = if is_in_place { &mut all[..len] } else { &mut other[..] };
    team.reduce_scatter(runtime, &reduction, from, region(result)).await.unwrap();
    assert!(result == total(rank));
}

/// With `is_uneven`, the `v` forms.
async fn check_movement(team: &mut Team, runtime: &Rank<'_>, size: usize, len: usize, root: usize, is_uneven: bool) {
    let rank = runtime.rank as usize;
    let block = |from: usize, to: usize| data(from, to, if is_uneven { len * ((from + 2 * to) % 3) / 2 } else { len });
    let mut outgoing = Vec::from_iter((0..size).map(|to| block(rank, to)));
    let mut flat = outgoing.concat();
    let sources = Vec::from_iter(outgoing.iter_mut().map(|block| region(block).readable()));
    let all_sources = region(&mut flat).readable();
    for (kind, to) in [(Kind::Gather, root), (Kind::Allgather, 0), (Kind::Alltoall, rank)] {
        let expected = Vec::from_iter((0..size).map(|from| block(from, to)));
        let mut arrived = vec![0u32; expected.concat().len()];
        let all = region(&mut arrived);
        let cut = |start: &mut usize, block: &Vec<u32>| {
            Some(all.part(std::mem::replace(start, *start + 4 * block.len())..*start))
        };
        let rooms = Vec::from_iter(expected.iter().scan(0, cut));
        match (kind, is_uneven) {
            (Kind::Gather, false) => team.gather(runtime, sources[to], all, root).await,
            (Kind::Gather, true) => team.gatherv(runtime, sources[to], &rooms, root).await,
            (Kind::Allgather, false) => team.allgather(runtime, sources[to], all).await,
            (Kind::Allgather, true) => team.allgatherv(runtime, sources[to], &rooms).await,
            (_, false) => team.alltoall(runtime, all_sources, all).await,
            (_, true) => team.alltoallv(runtime, &sources, &rooms).await,
        }
        .unwrap();
        assert!((kind == Kind::Gather && rank != root) || arrived == expected.concat(), "{kind:?}");
    }
    let mut own = vec![0; block(root, rank).len()];
    match is_uneven {
        false => team.scatter(runtime, all_sources, region(&mut own), root).await.unwrap(),
        true => team.scatterv(runtime, &sources, region(&mut own), root).await.unwrap(),
    }
    assert!(own == block(root, rank));
}

/// One host, a host each, or uneven hosts with their ranks in order or not.
fn draw_hosts(size: usize, rng: &mut fastrand::Rng) -> Vec<Option<u64>> {
    let mut hosts = Vec::from_iter((0..size).map(|_| Some(rng.u64(0..4)).filter(|_| rng.u8(..10) > 0)));
    match rng.u8(..5) {
        0 | 1 => hosts.fill(Some(1)),
        2 => hosts.fill(None),
        3 => hosts.sort(),
        _ => {}
    }
    hosts
}

#[test]
fn every_collective_agrees_with_a_naive_one() {
    for (seed, size) in (1..=17).chain([64]).flat_map(|size| [size; 4]).enumerate() {
        let hosts = draw_hosts(size, &mut fastrand::Rng::with_seed(seed as u64));
        let arrivals = Cell::new(0);
        run(&hosts, seed as u64, async |runtime| {
            let rank = runtime.rank as usize;
            let mut team = Team::new(rank, size);
            let mut rng = fastrand::Rng::with_seed(seed as u64);
            let longest = if size > 8 { 2100 / size * 8 } else { 20_000 };
            for (round, len) in [0, 1, rng.usize(2..70), rng.usize(70..600), longest].into_iter().enumerate() {
                let root = rng.usize(..size);
                check_reductions(&mut team, runtime, size, len, root, rng.usize(..)).await;
                check_movement(&mut team, runtime, size, len, root, rng.bool()).await;
                let mut own = data(rank, 0, 9 * len);
                team.bcast(runtime, region(&mut own), root).await.unwrap();
                assert!(own == data(root, 0, 9 * len));
                arrivals.update(|count| count + 1);
                team.barrier(runtime).await.unwrap();
                assert!(arrivals.get() >= (round + 1) * size);
            }
        });
    }
}

#[test]
fn a_sum_has_the_same_bits_on_every_rank_and_in_every_run() {
    for size in [2, 3, 7, 12, 21] {
        let hosts = draw_hosts(size, &mut fastrand::Rng::with_seed(size as u64));
        for len in [3, 2000, 150_000] {
            let sums = (0..3).flat_map(|seed| {
                run(&hosts, seed, async |runtime| {
                    let mut rng = fastrand::Rng::with_seed(runtime.rank.into());
                    let mut numbers = Vec::from_iter((0..len).map(|_| (rng.f32() - 0.5) * (1 << rng.u8(..30)) as f32));
                    let (all, sum) = (region(&mut numbers), Reduction::Builtin(Op::Sum, Element::F32));
                    Team::new(runtime.rank as usize, size)
                        .reduce(runtime, &sum, all.readable(), all, None)
                        .await
                        .unwrap();
                    numbers
                })
            });
            let sums = Vec::from_iter(sums);
            assert!(sums.iter().all(|sum| *sum == sums[0]), "{len} numbers on {hosts:?}");
        }
    }
}

#[test]
fn a_death_fails_the_collective_on_every_survivor() {
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let size = rng.usize(2..24);
        let (hosts, victim, after) = (draw_hosts(size, &mut rng), rng.u32(..size as u32), rng.usize(..3));
        let len = [1, 30_000][rng.usize(..2)];
        let outcomes = run(&hosts, seed, async |runtime| {
            let mut team = Team::new(runtime.rank as usize, size);
            let mut numbers = vec![1u32; len];
            let (all, sum) = (region(&mut numbers), Reduction::Builtin(Op::Sum, Element::U32));
            let mut outcome = Ok(());
            for round in 0..after + 2 {
                if runtime.rank == victim && round == after {
                    runtime.network.dead.set(Some(victim));
                    return Err(Fault::Lost(victim));
                }
                outcome = team.reduce(runtime, &sum, all.readable(), all, None).await;
            }
            outcome
        });
        assert!(outcomes.iter().all(|outcome| *outcome == Err(Fault::Lost(victim))), "seed {seed}: {outcomes:?}");
    }
}

#[test]
fn a_rank_that_waits_sees_another_collective_or_another_root() {
    let outcomes = run(&[Some(1); 2], 1, async |runtime| {
        let mut team = Team::new(runtime.rank as usize, 2);
        if runtime.rank == 0 { team.barrier(runtime).await } else { team.bcast(runtime, RegionMut::EMPTY, 1).await }
    });
    assert_eq!(outcomes[0], Err(Fault::Mismatch(1, Kind::Bcast, 1)));
    let outcomes = run(&[Some(1); 2], 1, async |runtime| {
        let rank = runtime.rank as usize;
        Team::new(rank, 2).scatterv(runtime, &[], RegionMut::EMPTY, 1 - rank).await
    });
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(Fault::Mismatch(_, Kind::Scatterv, _)))));
}

/// The most rounds of messages that have led up to any rank's end, and the most bytes that any has sent.
fn cost(hosts: &[Option<u64>], len: usize, collective: Kind) -> (u32, usize) {
    let costs = run(hosts, 1, async |runtime| {
        let (rank, size) = (runtime.rank as usize, hosts.len());
        let mut team = if hosts[0].is_some() { Team::new(rank, size) } else { Team::without_shared_memory(rank, size) };
        if hosts[0].is_some() {
            team.barrier(runtime).await.unwrap();
            runtime.rounds.set(0);
            runtime.bytes_sent.set(0);
        }
        let mut bytes = vec![0u8; len];
        let (all, or) = (region(&mut bytes), Reduction::Builtin(Op::BitOr, Element::U8));
        match collective {
            Kind::Barrier => team.barrier(runtime).await.unwrap(),
            Kind::Bcast => team.bcast(runtime, all, 5).await.unwrap(),
            Kind::Allgather => team.allgather(runtime, all.readable().part(0..len / size), all).await.unwrap(),
            Kind::Alltoall => team.alltoall(runtime, all.readable(), region(&mut vec![0u8; len])).await.unwrap(),
            _ => team.reduce(runtime, &or, all.readable(), all, None).await.unwrap(),
        }
        (runtime.rounds.get(), runtime.bytes_sent.get())
    });
    costs.into_iter().fold((0, 0), |most, cost| (most.0.max(cost.0), most.1.max(cost.1)))
}

#[test]
fn rounds_and_bytes_grow_no_faster_than_the_logarithm_of_a_job() {
    assert_eq!(cost(&vec![None; 100_000], 8, Kind::Allreduce), (18, 17 * 8));
    assert_eq!(cost(&vec![None; 10_000], 0, Kind::Barrier), (14, 0));
    assert_eq!(cost(&vec![None; 10_000], 8, Kind::Bcast), (13, 14 * 8));
    assert_eq!(cost(&[None; 500], 500 * 8, Kind::Allgather), (9, 499 * 8));
    assert_eq!(cost(&[None; 500], 500 * 8, Kind::Alltoall).0, 9);
    for collective in [Kind::Allreduce, Kind::Bcast] {
        assert!(cost(&[None; 64], 1 << 20, collective).1 <= 2 << 20);
    }
    // Only one rank of each host sends.
    let full_hosts = Vec::from_iter((0..256).map(|rank| Some(rank / 128)));
    assert_eq!(cost(&full_hosts, 8, Kind::Allreduce), (1, 8));
}
