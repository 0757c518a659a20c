//! The benchmarks: what one repetition of each sends. Collectives are patterns of point-to-point messages.

use clap::ValueEnum;
use estafet::Result;

use super::wire::Wire;

/// The messages that Uniband and Biband have in flight, within this many bytes: each needs a buffer of its own.
const WINDOW: usize = 64;
const WINDOW_BYTES: usize = 64 << 20;
const BURST: usize = 1024;
const LONGEST_IN_BURST: usize = 1024;
const DEPTHS: [usize; 6] = [1, 10, 100, 1000, 10_000, 100_000];
/// It is above every depth.
const SIGNAL: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[value(rename_all = "PascalCase")]
pub enum Benchmark {
    FirstMessage,
    PingPong,
    PingPing,
    Sendrecv,
    Exchange,
    Uniband,
    Biband,
    Barrier,
    Bcast,
    Gather,
    Scatter,
    Allgather,
    Alltoall,
    Reduce,
    Allreduce,
    MessageRate,
    PostedDepth,
    UnexpectedDepth,
}

use Benchmark::*;

impl Benchmark {
    pub fn is_for_a_pair(self) -> bool {
        matches!(self, PingPong | PingPing | MessageRate | PostedDepth | UnexpectedDepth)
    }

    /// Whether its sizes are the depths of a queue, and not lengths.
    pub fn has_depths(self) -> bool {
        matches!(self, PostedDepth | UnexpectedDepth)
    }

    /// The sizes that it runs, given the `lengths` that the user wants.
    pub fn sizes(self, lengths: &[usize]) -> Vec<usize> {
        match self {
            FirstMessage | Barrier => vec![0],
            PostedDepth | UnexpectedDepth => DEPTHS.into(),
            Reduce | Allreduce => {
                let whole = lengths.iter().filter(|len| !(1..size_of::<f32>()).contains(len));
                whole.map(|len| len - len % size_of::<f32>()).collect()
            }
            MessageRate => lengths.iter().copied().filter(|&len| len <= LONGEST_IN_BURST).collect(),
            _ => lengths.into(),
        }
    }

    /// How many messages one after another make a repetition. Times are shown for one of them.
    pub fn messages(self, size: usize) -> usize {
        match self {
            FirstMessage | PingPong => 2,
            Uniband | Biband => (WINDOW_BYTES / size.max(1)).clamp(1, WINDOW),
            MessageRate => BURST,
            PostedDepth | UnexpectedDepth => size,
            _ => 1,
        }
    }

    /// Whether its repetitions are timed one by one, with a barrier between them. They would overlap otherwise.
    pub fn is_collective(self) -> bool {
        matches!(self, Bcast | Gather | Scatter | Allgather | Alltoall | Reduce | Allreduce)
    }

    /// The repetition of that `number`.
    pub fn repeat(self, wire: &mut Wire, size: usize, number: usize) -> Result<()> {
        let (rank, ranks) = (wire.rank, wire.size);
        let around = |step: usize| ((rank + step) % ranks, (rank + ranks - step) % ranks);
        let ((right, left), mut others) = (around(1), (1..ranks).map(around));
        match self {
            FirstMessage => bounce(wire, number + 1),
            PingPong => bounce(wire, 1),
            PingPing | Sendrecv => wire.sendrecv(right, left),
            Exchange => {
                [left, right].into_iter().try_for_each(|to| wire.isend(to, 0))?;
                [left, right].into_iter().try_for_each(|from| wire.recv(from))?;
                wire.finish()
            }
            Uniband | Biband => window(wire, self.messages(size), self == Biband),
            Barrier => barrier(wire),
            Bcast => spread(wire),
            Gather if rank == 0 => others.try_for_each(|(from, _)| wire.irecv(from, 0)).and_then(|()| wire.finish()),
            Gather => wire.send(0),
            Scatter if rank == 0 => others.try_for_each(|(to, _)| wire.isend(to, 0)).and_then(|()| wire.finish()),
            Scatter => wire.recv(0),
            Allgather => others.try_for_each(|_| wire.sendrecv(right, left)),
            Alltoall => {
                others.try_for_each(|(to, from)| wire.irecv(from, 0).and_then(|()| wire.isend(to, 0)))?;
                wire.finish()
            }
            Reduce => reduce(wire),
            Allreduce if ranks.is_power_of_two() => {
                doublings(ranks).try_for_each(|bit| wire.sendrecv(rank ^ bit, rank ^ bit).map(|()| wire.add()))
            }
            Allreduce => reduce(wire).and_then(|()| spread(wire)),
            MessageRate => {
                (0..BURST).try_for_each(|_| if rank == 0 { wire.send(1) } else { wire.recv(0) })?;
                signal(wire, 1, 0)
            }
            PostedDepth | UnexpectedDepth => match_in_reverse(wire, size as u32, usize::from(self == PostedDepth)),
        }
    }
}

fn doublings(below: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..below.next_power_of_two().ilog2()).map(|log2| 1 << log2)
}

/// An empty message, if this rank is one of its ends.
fn signal(wire: &Wire, from: usize, to: usize) -> Result<()> {
    match wire.rank {
        rank if rank == from => wire.world.send::<u8>(to, SIGNAL, &[]),
        rank if rank == to => wire.world.recv::<u8>(from, SIGNAL, &mut []).map(drop),
        _ => Ok(()),
    }
}

pub fn barrier(wire: &Wire) -> Result<()> {
    let (rank, ranks) = (wire.rank, wire.size);
    let round = |step| {
        signal(wire, rank, (rank + step) % ranks).and_then(|()| signal(wire, (rank + ranks - step) % ranks, rank))
    };
    doublings(ranks).try_for_each(round)
}

/// From rank 0 to `other`, and back.
fn bounce(wire: &mut Wire, other: usize) -> Result<()> {
    match wire.rank {
        0 => wire.send(other).and_then(|()| wire.recv(other)),
        rank if rank == other => wire.recv(0).and_then(|()| wire.send(0)),
        _ => Ok(()),
    }
}

/// Each rank of the first half streams to one of the second, which answers when it has all.
fn window(wire: &mut Wire, messages: usize, both_ways: bool) -> Result<()> {
    let (rank, half) = (wire.rank, wire.size / 2);
    if rank >= 2 * half {
        return Ok(());
    }
    let (other, sends) = ((rank + half) % (2 * half), rank < half);
    (0..messages).filter(|_| both_ways || !sends).try_for_each(|_| wire.irecv(other, 0))?;
    (0..messages).filter(|_| both_ways || sends).try_for_each(|_| wire.isend(other, 0))?;
    wire.finish()?;
    signal(wire, rank.max(other), rank.min(other))
}

/// A rank's parent and children in the binomial tree under rank 0, the child with the smallest subtree first.
fn tree(rank: usize, ranks: usize) -> (Option<usize>, impl DoubleEndedIterator<Item = usize>) {
    let bits = doublings(ranks).filter(move |bit| rank.is_multiple_of(2 * bit) && rank + bit < ranks);
    ((rank > 0).then(|| rank & (rank - 1)), bits.map(move |bit| rank + bit))
}

fn spread(wire: &mut Wire) -> Result<()> {
    let (parent, children) = tree(wire.rank, wire.size);
    parent.into_iter().try_for_each(|parent| wire.recv(parent))?;
    children.rev().try_for_each(|child| if parent.is_some() { wire.relay(child) } else { wire.send(child) })
}

fn reduce(wire: &mut Wire) -> Result<()> {
    let (parent, mut children) = tree(wire.rank, wire.size);
    children.try_for_each(|child| wire.recv(child).map(|()| wire.add()))?;
    parent.into_iter().try_for_each(|parent| wire.send(parent))
}

/// Rank 0 sends `depth` tags upwards and rank 1 receives them downwards. The rank `first` starts all of its own first.
fn match_in_reverse(wire: &mut Wire, depth: u32, first: usize) -> Result<()> {
    if wire.rank != first {
        signal(wire, first, 1 - first)?;
    }
    (0..depth).try_for_each(|at| if wire.rank == 0 { wire.isend(1, at) } else { wire.irecv(0, depth - 1 - at) })?;
    if wire.rank == first {
        signal(wire, first, 1 - first)?;
    }
    wire.reverse_receives();
    wire.finish()?;
    signal(wire, 1, 0)
}
