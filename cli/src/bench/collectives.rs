//! One repetition of a collective, with rank 0 as the root, and the check of its result.

use bytemuck::{cast_slice, cast_slice_mut};
use estafet::{Communicator, Op, Result};

use super::Options;
use super::patterns::Benchmark::{self, *};
use super::pool::Pool;

pub struct Collectives<'a> {
    world: &'a Communicator,
    /// Of one rank's block, in bytes.
    len: usize,
    inputs: Pool<f32>,
    outputs: Pool<f32>,
    round: u64,
    /// The wrong bytes so far, if they are looked for.
    pub defects: Option<u64>,
}

/// The bytes that one rank has for another in a round.
pub fn fill(bytes: &mut [u8], from: usize, to: usize, round: u64) {
    fastrand::Rng::with_seed((from as u64) << 48 | (to as u64) << 32 | round).fill(bytes);
}

pub fn count_wrong(bytes: &[u8], from: usize, to: usize, round: u64) -> u64 {
    let mut expected = vec![0; bytes.len()];
    fill(&mut expected, from, to, round);
    bytes.iter().zip(expected).filter(|&(&byte, expected)| byte != expected).count() as u64
}

/// How many blocks a rank's input and output have.
fn blocks(benchmark: Benchmark, world: &Communicator) -> (usize, usize) {
    let at_root = if world.rank() == 0 { world.size() } else { 0 };
    match benchmark {
        Bcast => (at_root.min(1), 1 - at_root.min(1)),
        Gather => (1, at_root),
        Scatter => (at_root, 1),
        Allgather => (1, world.size()),
        Alltoall => (world.size(), world.size()),
        Reduce => (1, at_root.min(1)),
        _ => (1, 1),
    }
}

impl<'a> Collectives<'a> {
    pub fn new(world: &'a Communicator, benchmark: Benchmark, len: usize, options: &Options) -> Self {
        let pool = |blocks: usize| Pool::new((blocks * len).div_ceil(size_of::<f32>()), options.off_cache);
        let (inputs, outputs) = blocks(benchmark, world);
        Self { world, len, inputs: pool(inputs), outputs: pool(outputs), round: 0, defects: options.check.then_some(0) }
    }

    pub fn repeat(&mut self, benchmark: Benchmark) -> Result<()> {
        self.round += 1;
        if matches!(benchmark, Reduce | Allreduce) { self.reduce(benchmark) } else { self.move_blocks(benchmark) }
    }

    fn move_blocks(&mut self, benchmark: Benchmark) -> Result<()> {
        let &mut Self { world, len, round, .. } = self;
        let (inputs, outputs) = blocks(benchmark, world);
        let input: &mut [u8] = &mut cast_slice_mut(self.inputs.next())[..inputs * len];
        let output: &mut [u8] = &mut cast_slice_mut(self.outputs.next())[..outputs * len];
        if self.defects.is_some() {
            for (to, block) in input.chunks_mut(len.max(1)).enumerate() {
                fill(block, world.rank(), to, round);
            }
        }
        match benchmark {
            Bcast => world.bcast(0, if world.rank() == 0 { input } else { output }),
            Gather => world.gather(0, input, output),
            Scatter => world.scatter(0, input, output),
            Allgather => world.allgather(input, output),
            _ => world.alltoall(input, output),
        }?;
        if let Some(defects) = &mut self.defects {
            let to = if matches!(benchmark, Scatter | Alltoall) { world.rank() } else { 0 };
            *defects += output
                .chunks(len.max(1))
                .enumerate()
                .map(|(from, block)| count_wrong(block, from, to, round))
                .sum::<u64>();
        }
        Ok(())
    }

    fn reduce(&mut self, benchmark: Benchmark) -> Result<()> {
        let &mut Self { world, round, .. } = self;
        let input = self.inputs.next();
        let output = self.outputs.next();
        // Sums of such small whole numbers are exact.
        let term = |at: usize| (at + round as usize) % 100;
        if self.defects.is_some() {
            for (at, number) in input.iter_mut().enumerate() {
                *number = (term(at) + world.rank() % 2) as f32;
            }
        }
        if benchmark == Reduce {
            world.reduce(0, Op::Sum, input, output)
        } else {
            world.allreduce(Op::Sum, input, output)
        }?;
        if let Some(defects) = &mut self.defects {
            let sums = (0..output.len()).map(|at| (term(at) * world.size() + world.size() / 2) as f32);
            let expected = Vec::from_iter(sums);
            let pairs = cast_slice::<_, u8>(output).iter().zip(cast_slice::<_, u8>(&expected));
            *defects += pairs.filter(|(byte, expected)| byte != expected).count() as u64;
        }
        Ok(())
    }
}
