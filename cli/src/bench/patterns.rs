//! The benchmarks: what one repetition of each sends. Collectives are patterns of point-to-point messages.

use clap::ValueEnum;
use estafet::Result;

use super::traffic::Traffic;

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
    pub fn repeat(self, traffic: &mut Traffic, size: usize, number: usize) -> Result<()> {
        let rank = traffic.rank;
        let ranks = traffic.size;
        let around = |step: usize| ((rank + step) % ranks, (rank + ranks - step) % ranks);
        let (right, left) = around(1);
        let mut others = (1..ranks).map(around);
        match self {
            FirstMessage => bounce(traffic, number + 1),
            PingPong => bounce(traffic, 1),
            PingPing | Sendrecv => traffic.sendrecv(right, left),
            Exchange => {
                [left, right].into_iter().try_for_each(|to| traffic.isend(to, 0))?;
                [left, right].into_iter().try_for_each(|from| traffic.recv(from))?;
                traffic.finish()
            }
            Uniband | Biband => window(traffic, self.messages(size), self == Biband),
            Barrier => barrier(traffic),
            Bcast => spread(traffic),
            Gather if rank == 0 => {
                others.try_for_each(|(from, _)| traffic.irecv(from, 0)).and_then(|()| traffic.finish())
            }
            Gather => traffic.send(0),
            Scatter if rank == 0 => others.try_for_each(|(to, _)| traffic.isend(to, 0)).and_then(|()| traffic.finish()),
            Scatter => traffic.recv(0),
            Allgather => others.try_for_each(|_| traffic.sendrecv(right, left)),
            Alltoall => {
                others.try_for_each(|(to, from)| traffic.irecv(from, 0).and_then(|()| traffic.isend(to, 0)))?;
                traffic.finish()
            }
            Reduce => reduce(traffic),
            Allreduce if ranks.is_power_of_two() => {
                doublings(ranks).try_for_each(|bit| traffic.sendrecv(rank ^ bit, rank ^ bit).map(|()| traffic.add()))
            }
            Allreduce => reduce(traffic).and_then(|()| spread(traffic)),
            MessageRate => {
                (0..BURST).try_for_each(|_| if rank == 0 { traffic.send(1) } else { traffic.recv(0) })?;
                signal(traffic, 1, 0)
            }
            PostedDepth | UnexpectedDepth => match_in_reverse(traffic, size as u32, usize::from(self == PostedDepth)),
        }
    }
}

fn doublings(below: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..below.next_power_of_two().ilog2()).map(|log2| 1 << log2)
}

/// An empty message, if this rank is one of its ends.
fn signal(traffic: &Traffic, from: usize, to: usize) -> Result<()> {
    match traffic.rank {
        rank if rank == from => traffic.world.send::<u8>(to, SIGNAL, &[]),
        rank if rank == to => traffic.world.recv::<u8>(from, SIGNAL, &mut []).map(drop),
        _ => Ok(()),
    }
}

pub fn barrier(traffic: &Traffic) -> Result<()> {
    let rank = traffic.rank;
    let ranks = traffic.size;
    let round = |step| {
        signal(traffic, rank, (rank + step) % ranks).and_then(|()| signal(traffic, (rank + ranks - step) % ranks, rank))
    };
    doublings(ranks).try_for_each(round)
}

/// From rank 0 to `other`, and back.
fn bounce(traffic: &mut Traffic, other: usize) -> Result<()> {
    match traffic.rank {
        0 => traffic.send(other).and_then(|()| traffic.recv(other)),
        rank if rank == other => traffic.recv(0).and_then(|()| traffic.send(0)),
        _ => Ok(()),
    }
}

/// Each rank of the first half streams to one of the second, which answers when it has all.
fn window(traffic: &mut Traffic, messages: usize, both_ways: bool) -> Result<()> {
    let rank = traffic.rank;
    let half = traffic.size / 2;
    if rank >= 2 * half {
        return Ok(());
    }
    let other = (rank + half) % (2 * half);
    let sends = rank < half;
    (0..messages).filter(|_| both_ways || !sends).try_for_each(|_| traffic.irecv(other, 0))?;
    (0..messages).filter(|_| both_ways || sends).try_for_each(|_| traffic.isend(other, 0))?;
    traffic.finish()?;
    signal(traffic, rank.max(other), rank.min(other))
}

/// A rank's parent and children in the binomial tree under rank 0, the child with the smallest subtree first.
fn tree(rank: usize, ranks: usize) -> (Option<usize>, impl DoubleEndedIterator<Item = usize>) {
    let bits = doublings(ranks).filter(move |bit| rank.is_multiple_of(2 * bit) && rank + bit < ranks);
    ((rank > 0).then(|| rank & (rank - 1)), bits.map(move |bit| rank + bit))
}

fn spread(traffic: &mut Traffic) -> Result<()> {
    let (parent, children) = tree(traffic.rank, traffic.size);
    parent.into_iter().try_for_each(|parent| traffic.recv(parent))?;
    children.rev().try_for_each(|child| if parent.is_some() { traffic.relay(child) } else { traffic.send(child) })
}

fn reduce(traffic: &mut Traffic) -> Result<()> {
    let (parent, mut children) = tree(traffic.rank, traffic.size);
    children.try_for_each(|child| traffic.recv(child).map(|()| traffic.add()))?;
    parent.into_iter().try_for_each(|parent| traffic.send(parent))
}

/// Rank 0 sends `depth` tags upwards and rank 1 receives them downwards. The rank `first` starts all of its own first.
fn match_in_reverse(traffic: &mut Traffic, depth: u32, first: usize) -> Result<()> {
    if traffic.rank != first {
        signal(traffic, first, 1 - first)?;
    }
    (0..depth)
        .try_for_each(|at| if traffic.rank == 0 { traffic.isend(1, at) } else { traffic.irecv(0, depth - 1 - at) })?;
    if traffic.rank == first {
        signal(traffic, first, 1 - first)?;
    }
    traffic.reverse_receives();
    traffic.finish()?;
    signal(traffic, 1, 0)
}
