//! The benchmarks: their sizes, and what one repetition of those with point-to-point messages sends.

use std::fmt;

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
    #[value(name = "Unidir_put")]
    UnidirPut,
    #[value(name = "Unidir_get")]
    UnidirGet,
    #[value(name = "Bidir_put")]
    BidirPut,
    #[value(name = "Bidir_get")]
    BidirGet,
    #[value(name = "All_put_all")]
    AllPutAll,
    #[value(name = "All_get_all")]
    AllGetAll,
    Accumulate,
    #[value(name = "Get_accumulate")]
    GetAccumulate,
    #[value(name = "Fetch_and_op")]
    FetchAndOp,
    #[value(name = "Compare_and_swap")]
    CompareAndSwap,
}

impl fmt::Display for Benchmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("none is hidden").get_name())
    }
}

use Benchmark::*;

impl Benchmark {
    pub fn is_for_a_pair(self) -> bool {
        matches!(self, PingPong | PingPing | MessageRate | PostedDepth | UnexpectedDepth)
            || (self.is_one_sided() && !matches!(self, AllPutAll | AllGetAll))
    }

    /// Whether it is one of IMB-RMA's.
    pub fn is_one_sided(self) -> bool {
        self as usize >= UnidirPut as usize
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
            FetchAndOp | CompareAndSwap => vec![size_of::<u32>()],
            Reduce | Allreduce | Accumulate | GetAccumulate => {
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
        let right = (rank + 1) % ranks;
        let left = (rank + ranks - 1) % ranks;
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
            Barrier => traffic.world.barrier(),
            MessageRate => {
                (0..BURST).try_for_each(|_| if rank == 0 { traffic.send(1) } else { traffic.recv(0) })?;
                signal(traffic, 1, 0)
            }
            PostedDepth | UnexpectedDepth => match_in_reverse(traffic, size as u32, usize::from(self == PostedDepth)),
            _ => unreachable!("{self} sends no messages of its own"),
        }
    }
}

/// An empty message, if this rank is one of its ends.
fn signal(traffic: &Traffic, from: usize, to: usize) -> Result<()> {
    match traffic.rank {
        rank if rank == from => traffic.world.send::<u8>(to, SIGNAL, &[]),
        rank if rank == to => traffic.world.recv::<u8>(from, SIGNAL, &mut []).map(drop),
        _ => Ok(()),
    }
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
