//! One repetition of an IMB-RMA benchmark, in its non-aggregate mode: the operations and a flush, under shared locks.

use estafet::{Communicator, Op, Result, Window};

use super::Options;
use super::collectives::{count_wrong, fill};
use super::patterns::Benchmark::{self, *};
use super::pool::Pool;

pub struct OneSided<'a> {
    world: &'a Communicator,
    len: usize,
    /// It has a block for each origin.
    bytes: Window<u8>,
    /// For the accumulates. Each repetition adds one to every element.
    numbers: Window<u32>,
    buffers: Pool<u8>,
    ones: Vec<u32>,
    fetched: Vec<u32>,
    round: u32,
    /// The wrong bytes so far, if they are looked for.
    pub defects: Option<u64>,
}

impl<'a> OneSided<'a> {
    /// Every rank calls it, and then [`finish`](Self::finish).
    pub fn new(world: &'a Communicator, benchmark: Benchmark, len: usize, options: &Options) -> Result<Self> {
        let is_atomic = matches!(benchmark, Accumulate | GetAccumulate | FetchAndOp | CompareAndSwap);
        let (len, count) = if is_atomic { (0, len / size_of::<u32>()) } else { (len, 0) };
        let bytes = world.allocate_window(len * world.size())?;
        let numbers = world.allocate_window(count)?;
        let mut buffers = Pool::new(len, options.off_cache);
        for origin in 0..world.size() {
            let block = buffers.next();
            fill(block, origin, world.rank(), 0);
            bytes.write(origin * len, block);
        }
        world.barrier()?;
        bytes.lock_all()?;
        numbers.lock_all()?;
        let defects = options.check.then_some(0);
        Ok(Self {
            world,
            len,
            bytes,
            numbers,
            buffers,
            ones: vec![1; count],
            fetched: vec![0; count],
            round: 0,
            defects,
        })
    }

    pub fn repeat(&mut self, benchmark: Benchmark) -> Result<()> {
        let rank = self.world.rank();
        let size = self.world.size();
        let mut others = (1..size).map(|distance| (rank + distance) % size);
        match benchmark {
            UnidirPut | UnidirGet | Accumulate | GetAccumulate | FetchAndOp | CompareAndSwap if rank != 0 => {}
            UnidirPut | BidirPut | AllPutAll => {
                others.try_for_each(|to| self.put(to)).and_then(|()| self.bytes.flush(None))?
            }
            UnidirGet | BidirGet | AllGetAll => others.try_for_each(|from| self.get(from))?,
            _ => self.add_one(benchmark)?,
        }
        self.round = self.round.wrapping_add(1);
        Ok(())
    }

    fn put(&mut self, to: usize) -> Result<()> {
        let block = self.buffers.next();
        if self.defects.is_none() {
            return self.bytes.put(to, self.world.rank() * self.len, block);
        }
        fill(block, self.world.rank(), to, u64::from(self.round) + 1);
        self.bytes.put(to, self.world.rank() * self.len, block)?;
        self.bytes.flush(to)?;
        self.get_of_round(to, u64::from(self.round) + 1)
    }

    fn get(&mut self, from: usize) -> Result<()> {
        self.get_of_round(from, 0)
    }

    fn get_of_round(&mut self, from: usize, round: u64) -> Result<()> {
        let block = self.buffers.next();
        let Some(defects) = &mut self.defects else { return self.bytes.get(from, self.world.rank() * self.len, block) };
        block.fill(0);
        self.bytes.get(from, self.world.rank() * self.len, block)?;
        *defects += count_wrong(block, self.world.rank(), from, round);
        Ok(())
    }

    fn add_one(&mut self, benchmark: Benchmark) -> Result<()> {
        let Self { numbers, ones, fetched, round, .. } = self;
        match benchmark {
            Accumulate => {
                if self.defects.is_some() {
                    numbers.get(1, 0, fetched)?;
                }
                numbers.accumulate(1, 0, Op::Sum, ones)?;
                numbers.flush(1)?;
            }
            GetAccumulate => numbers.get_accumulate(1, 0, Op::Sum, ones, fetched)?,
            FetchAndOp => fetched[0] = numbers.fetch_and_op(1, 0, Op::Sum, 1)?,
            _ => fetched[0] = numbers.compare_and_swap(1, 0, *round, round.wrapping_add(1))?,
        }
        if let Some(defects) = &mut self.defects {
            *defects += (size_of::<u32>() * fetched.iter().filter(|&old| old != round).count()) as u64;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        self.bytes.unlock_all().and(self.numbers.unlock_all())?;
        self.bytes.free().and(self.numbers.free())
    }
}
