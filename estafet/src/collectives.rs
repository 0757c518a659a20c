//! Blocking collectives, which lend borrowed memory to the engine until they return.
#![expect(unsafe_code)]

use bytemuck::Pod;
use estafet_engine::api::{Error, Result};
use estafet_engine::{Collective, Region, RegionMut};

use crate::blocking::{lend, lend_mut};
use crate::communicator::Communicator;
use crate::reduction::Reduction;

/// # Safety
/// As for [`lend`].
unsafe fn lend_each<T: Pod>(blocks: &[&[T]]) -> Vec<Region> {
    // SAFETY: the caller vouches for it.
    blocks.iter().map(|block| unsafe { lend(block) }).collect()
}

/// # Safety
/// As for [`lend`].
unsafe fn lend_each_mut<T: Pod>(blocks: &mut [&mut [T]]) -> Vec<RegionMut> {
    // SAFETY: the caller vouches for it.
    blocks.iter_mut().map(|block| unsafe { lend_mut(block) }).collect()
}

impl Communicator {
    /// On the `root`, or with `None` on every rank, `all` must have a block like `own` for each rank.
    #[inline(always)]
    fn require_blocks<T>(&self, root: Option<usize>, all: &[T], own: &[T]) -> Result<()> {
        if root.is_some_and(|root| root != self.rank()) || own.len().checked_mul(self.size()) == Some(all.len()) {
            return Ok(());
        }
        let lens = format!("{} blocks of {} elements, and has {} in all", self.size(), own.len(), all.len());
        Err(Error::Misuse(format!("a collective needs {lens}; check the lengths of its buffers")))
    }

    /// Returns when every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.run(Collective::Barrier)
    }

    /// Gives every rank the `data` of `root`.
    pub fn bcast<T: Pod>(&self, root: usize, data: &mut [T]) -> Result<()> {
        // SAFETY: the collective ends before the borrows do.
        self.run(unsafe { Collective::Bcast(lend_mut(data), root) })
    }

    /// Combines the ranks' `input`, element by element, into `output` at `root`. Here and below, what only the root uses may
    /// be empty on the other ranks.
    pub fn reduce<T: Pod>(
        &self,
        root: usize,
        how: impl Into<Reduction<T>>,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        let how = how.into().0;
        // SAFETY: the collective ends before the borrows do.
        self.run(unsafe { Collective::Reduce(&how, lend(input), lend_mut(output), Some(root)) })
    }

    /// The same at every rank.
    ///
    /// ```
    /// let world = estafet::init().unwrap();
    /// let mut ranks = [0];
    /// world.allreduce(estafet::Op::Sum, &[1], &mut ranks).unwrap();
    /// assert_eq!(ranks, [world.size()]);
    /// ```
    pub fn allreduce<T: Pod>(&self, how: impl Into<Reduction<T>>, input: &[T], output: &mut [T]) -> Result<()> {
        let how = how.into().0;
        // SAFETY: the collective ends before the borrows do.
        self.run(unsafe { Collective::Reduce(&how, lend(input), lend_mut(output), None) })
    }

    /// The same, where the result replaces the input.
    pub fn allreduce_in_place<T: Pod>(&self, how: impl Into<Reduction<T>>, data: &mut [T]) -> Result<()> {
        // SAFETY: the collective ends before the borrow does.
        let data = unsafe { lend_mut(data) };
        self.run(Collective::Reduce(&how.into().0, data.readable(), data, None))
    }

    /// `input` has a block for each rank, which gets their combination in `output`.
    pub fn reduce_scatter<T: Pod>(&self, how: impl Into<Reduction<T>>, input: &[T], output: &mut [T]) -> Result<()> {
        let how = how.into().0;
        // SAFETY: the collective ends before the borrows do.
        self.run(unsafe { Collective::ReduceScatter(&how, lend(input), lend_mut(output)) })
    }

    /// Each rank's `own` goes to its place in `all` at `root`.
    pub fn gather<T: Pod>(&self, root: usize, own: &[T], all: &mut [T]) -> Result<()> {
        self.require_blocks(Some(root), all, own)?;
        // SAFETY: the collective ends before the borrows do.
        self.run(unsafe { Collective::Gather(lend(own), lend_mut(all), Some(root)) })
    }

    /// The same for blocks of any lengths, of which `all` has one for each rank.
    pub fn gatherv<T: Pod>(&self, root: usize, own: &[T], all: &mut [&mut [T]]) -> Result<()> {
        // SAFETY: the collective ends before the borrows do.
        let all = unsafe { lend_each_mut(all) };
        // SAFETY: the collective ends before the borrows do.
        self.run(unsafe { Collective::Gatherv(lend(own), &all, Some(root)) })
    }

    /// [`gather`](Self::gather) at every rank.
    pub fn allgather<T: Pod>(&self, own: &[T], all: &mut [T]) -> Result<()> {
        self.require_blocks(None, all, own)?;
        // SAFETY: the collective ends before the borrows do.
        self.run(unsafe { Collective::Gather(lend(own), lend_mut(all), None) })
    }

    /// [`gatherv`](Self::gatherv) at every rank.
    pub fn allgatherv<T: Pod>(&self, own: &[T], all: &mut [&mut [T]]) -> Result<()> {
        // SAFETY: the collective ends before the borrows do.
        let all = unsafe { lend_each_mut(all) };
        // SAFETY: the collective ends before the borrows do.
        self.run(unsafe { Collective::Gatherv(lend(own), &all, None) })
    }

    /// Each rank gets its block of `all` at `root`.
    pub fn scatter<T: Pod>(&self, root: usize, all: &[T], own: &mut [T]) -> Result<()> {
        self.require_blocks(Some(root), all, own)?;
        // SAFETY: the collective ends before the borrows do.
        self.run(unsafe { Collective::Scatter(lend(all), lend_mut(own), root) })
    }

    /// The same for blocks of any lengths.
    pub fn scatterv<T: Pod>(&self, root: usize, all: &[&[T]], own: &mut [T]) -> Result<()> {
        // SAFETY: the collective ends before the borrows do.
        let all = unsafe { lend_each(all) };
        // SAFETY: the collective ends before the borrows do.
        self.run(unsafe { Collective::Scatterv(&all, lend_mut(own), root) })
    }

    /// Each rank gets its block of every rank's `input`.
    pub fn alltoall<T: Pod>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.require_blocks(None, output, &input[..input.len().div_ceil(self.size())])?;
        // SAFETY: the collective ends before the borrows do.
        self.run(unsafe { Collective::Alltoall(lend(input), lend_mut(output)) })
    }

    /// The same for blocks of any lengths.
    pub fn alltoallv<T: Pod>(&self, input: &[&[T]], output: &mut [&mut [T]]) -> Result<()> {
        // SAFETY: the collective ends before the borrows do.
        let (input, output) = unsafe { (lend_each(input), lend_each_mut(output)) };
        self.run(Collective::Alltoallv(&input, &output))
    }
}
