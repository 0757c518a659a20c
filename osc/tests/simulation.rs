//! Seeded random epochs on the simulator, against a plain model: an array for each rank, changed when a call is made.
#![expect(unsafe_code)]

use std::cell::RefCell;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use estafet_btl::sim::{Conditions, Network, SimBtl};
use estafet_btl::{Limits, PeerId};
use estafet_datatype::{Buffer, BufferMut, Element, LayoutBuilder, Op, RegionMut};
use estafet_endpoint::Endpoint;
use estafet_mca::{Assignment, Level, Settings, Sources};
use estafet_osc::{
    Epochs, Fault, LockKind, Memory, Messages, Operation, Origin, Osc, Place, Remote, Shape, Update, Window,
};
use estafet_pml::{Completion, Pml};
use fastrand::Rng;

const RANKS: usize = 3;
const CELLS: usize = 2000;
const CELL: usize = size_of::<u64>();

struct Unused;

impl Completion for Unused {}

struct Node {
    endpoint: Endpoint<SimBtl>,
    pml: Pml<Unused>,
    osc: Osc,
}

type Below<'a> = Messages<'a, SimBtl, Unused>;

impl Node {
    fn with<R>(&mut self, f: impl FnOnce(&mut Osc, &mut Below<'_>) -> R) -> R {
        f(&mut self.osc, &mut Messages { pml: &mut self.pml, endpoint: &mut self.endpoint })
    }

    fn poll(&mut self) {
        if !self.endpoint.poll(&mut self.pml) && self.pml.has_starved_senders() {
            self.pml.on_idle_poll(&mut self.endpoint, true);
        }
        self.with(|osc, below| osc.serve(below));
    }
}

#[derive(Clone)]
struct Model {
    cells: Vec<u64>,
    holders: Vec<LockKind>,
}

fn region(cells: &mut [u64]) -> RegionMut {
    // SAFETY: every buffer here is kept, and left alone, until its operation has ended.
    unsafe { RegionMut::new(cells.as_mut_ptr().cast(), size_of_val(cells)) }
}

async fn until(node: &RefCell<Node>, mut holds: impl FnMut(&mut Osc, &mut Below<'_>) -> bool) {
    poll_fn(|_| if node.borrow_mut().with(&mut holds) { Poll::Ready(()) } else { Poll::Pending }).await;
}

/// A call's buffers, and what the second must hold afterwards.
struct Call {
    _input: Vec<u64>,
    output: Vec<u64>,
    expected: Vec<u64>,
}

/// Starts a random call, and says whether it must end before the next may write.
fn start(rng: &mut Rng, node: &mut Node, remote: Remote, model: &mut [u64], kind: LockKind) -> (Call, bool) {
    let which = if kind == LockKind::Shared { 0 } else { rng.usize(0..5) };
    let count = if which == 4 { 1 } else { [1, 5, 300, 600][rng.usize(0..4)] };
    let step = if which == 4 { 1 } else { rng.usize(1..4) };
    let first = rng.usize(0..CELLS - count * step);
    let mut builder = LayoutBuilder::default();
    builder.blocks(0, count, (step * CELL) as isize, CELL).unwrap();
    let shape = if step == 1 { Shape::Contiguous(count * CELL) } else { Shape::Strided(1, builder.finish(0).into()) };
    let old = Vec::from_iter((0..count).map(|at| model[first + at * step]));
    let mut input = Vec::from_iter((0..count).map(|_| rng.u64(..)));
    // What a compare-and-swap expects.
    input.push(old[0] ^ rng.u64(0..2));
    let mut output = vec![0; if matches!(which, 1 | 2) { 0 } else { count }];
    for at in 0..count {
        model[first + at * step] = match which {
            1 => input[at],
            2 | 3 => old[at].wrapping_add(input[at]),
            4 if input[1] == old[0] => input[0],
            _ => old[at],
        };
    }
    let all = region(&mut input).readable();
    let from = Buffer::Contiguous(all.part(0..count * CELL));
    let into = region(&mut output);
    let update = Update::Builtin(Op::Sum, Element::U64);
    let operation = match which {
        0 => Operation::Get(BufferMut::Contiguous(into)),
        1 => Operation::Put(from),
        2 | 3 => Operation::Accumulate {
            update,
            element_len: CELL,
            from,
            result: (which == 3).then_some(BufferMut::Contiguous(into)),
        },
        _ => Operation::CompareAndSwap { new: all.part(0..CELL), expected: all.part(CELL..2 * CELL), result: into },
    };
    let place = Place { offset: (first * CELL) as isize, shape };
    node.with(|osc, below| osc.window(0).origin.start(below, remote, &place, count * CELL, &operation));
    (Call { _input: input, expected: old[..output.len()].into(), output }, which == 0)
}

/// Waits for the requests so far, after those of `add`, and returns their fault.
async fn complete(node: &RefCell<Node>, add: impl FnOnce(&mut Origin, &mut Below<'_>)) -> Option<Fault> {
    node.borrow_mut().with(|osc, below| add(&mut osc.window(0).origin, below));
    until(node, |osc, below| osc.has_completed(below, 0, None, u64::MAX)).await;
    node.borrow_mut().osc.window(0).origin.take_fault(None)
}

async fn run_epochs(mut rng: Rng, rank: usize, node: &RefCell<Node>, models: &RefCell<Vec<Model>>) {
    for _ in 0..12 {
        let target = (rank + rng.usize(1..RANKS)) % RANKS;
        let remote = Remote { rank: target as u32, peer: PeerId(target as u32 - u32::from(target > rank)), window: 0 };
        let kind = if rng.bool() { LockKind::Shared } else { LockKind::Exclusive };
        let grant = node.borrow_mut().with(|osc, below| osc.window(0).origin.lock(below, remote, kind, 0));
        until(node, |_, below| below.pml.take(grant).is_some()).await;
        models.borrow_mut()[target].holders.push(kind);
        assert!(
            matches!(&models.borrow()[target].holders[..], all if all.len() == 1 || !all.contains(&LockKind::Exclusive))
        );

        let mut calls = Vec::new();
        for _ in 0..rng.usize(0..30) {
            let (call, must_end) =
                start(&mut rng, &mut node.borrow_mut(), remote, &mut models.borrow_mut()[target].cells, kind);
            calls.push(call);
            if must_end || rng.u8(..8) == 0 {
                assert_eq!(complete(node, |origin, below| origin.flush(below, None)).await, None);
            }
        }
        // An origin that does not check the range is told by the target.
        let is_wild = rng.u8(..6) == 0;
        let mut wild = vec![1; rng.usize(2..CELLS)];
        let place = Place { offset: ((CELLS - 1) * CELL) as isize, shape: Shape::Contiguous(wild.len() * CELL) };
        let put = Operation::Put(Buffer::Contiguous(region(&mut wild).readable()));
        models.borrow_mut()[target].holders.pop();
        let fault = complete(node, |origin, below| {
            if is_wild {
                origin.start(below, remote, &place, wild.len() * CELL, &put);
            }
            origin.unlock(below, remote);
        });
        assert_eq!(fault.await, is_wild.then_some(Fault::Range(remote.rank)));
        assert!(calls.iter().all(|call| call.output == call.expected));
    }
}

#[test]
fn random_epochs_agree_with_the_model() {
    let seeds = std::env::var("SIMULATION_SEEDS").unwrap_or("0..60".into());
    let (first, end) = seeds.split_once("..").expect("SIMULATION_SEEDS is FIRST..END");
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let mut rng = Rng::with_seed(seed);
        let credit =
            Assignment::new("pml_peer_credit", ["1k", "64k"][seed as usize % 2], Level::CommandLine, "the test");
        let settings =
            Settings::load(estafet_pml::params::ALL, &Sources { assignments: vec![credit], ..Sources::default() })
                .unwrap();
        let network = Network::new(
            seed,
            Conditions { delay: 0.4, rails: 2, ..Conditions::ideal(Limits::new(200, 1000, 700), 4) },
        );
        let (transports, addresses): (Vec<_>, Vec<_>) = (0..RANKS).map(|_| network.endpoint()).unzip();
        let mut memories = vec![vec![0; CELLS]; RANKS];
        let nodes =
            Vec::from_iter(transports.into_iter().zip(&mut memories).enumerate().map(|(rank, (transport, memory))| {
                let mut node =
                    Node { endpoint: Endpoint::new(transport, None), pml: Pml::new(&settings), osc: Osc::default() };
                for other in (0..RANKS).filter(|&other| other != rank) {
                    node.endpoint.add_peer(&addresses[other], None);
                }
                let origin = Origin::new(rank as u32, RANKS);
                node.osc.add(Window::new(Memory::Given(region(memory)), origin, Arc::new(Epochs::new(RANKS)), 0, None));
                RefCell::new(node)
            }));
        let models = RefCell::new(vec![Model { cells: vec![0; CELLS], holders: Vec::new() }; RANKS]);
        let mut programs =
            Vec::from_iter((0..RANKS).map(|rank| Box::pin(run_epochs(rng.fork(), rank, &nodes[rank], &models))));
        let mut polls = 0..3_000_000;
        while !programs.is_empty() {
            assert!(polls.next().is_some(), "seed {seed} is stuck");
            nodes[rng.usize(..RANKS)].borrow_mut().poll();
            programs.retain_mut(|program| program.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        }
        assert!(models.borrow().iter().map(|model| &model.cells).eq(&memories), "seed {seed}");
    }
}
