//! One-sided calls.
//!
//! Other ranks may write to a window at any time, so no reference into one is ever handed out. Each operation lends
//! its buffers to the engine, and returns only when they are free again.
#![expect(unsafe_code)]

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::slice::{from_mut, from_ref};
use std::sync::Arc;

use bytemuck::Pod;
use estafet_engine::api::{Error, Result};
use estafet_engine::{
    self as engine, Buffer, BufferMut, Destination, Flavor, LockKind, NoHost, Op, Operation, RegionMut, Shape, Update,
};

use crate::blocking::{lend, lend_mut};
use crate::communicator::Communicator;
use crate::dropped::{Callback, without_unwinding};
use crate::group::Member;
use crate::reduction::{Number, element_of};

/// Elements on each rank that the others read and write without that rank's help, also while it computes.
///
/// Operations need an access epoch on their target, as in MPI: between two [fences](Self::fence), under a
/// [lock](Self::lock), or after a [start](Self::start). Where accesses conflict, the elements get unspecified values.
///
/// ```
/// use estafet::{LockKind, Op};
/// let world = estafet::init().unwrap();
/// let counter = world.allocate_window::<u64>(1).unwrap();
/// counter.lock(0, LockKind::Shared).unwrap();
/// let ticket = counter.fetch_and_op(0, 0, Op::Sum, 1).unwrap();
/// counter.unlock(0).unwrap();
/// assert!(ticket < world.size() as u64);
/// counter.free().unwrap();
/// ```
///
/// If it is dropped without [`free`](Self::free), it stays open to the others until this rank closes.
pub struct Window<T> {
    window: engine::Window<Callback>,
    communicator: Communicator,
    /// Threads of one process must not copy to and from the same elements at once.
    element: PhantomData<Cell<T>>,
}

impl Communicator {
    /// Makes a window, in which this rank has `len` elements of zeros. Every rank calls it, as a blocking collective.
    pub fn allocate_window<T: Pod>(&self, len: usize) -> Result<Window<T>> {
        let Member { rank_in_job, number } = self.new_member();
        let mut first = [rank_in_job, number];
        self.bcast(0, &mut first)?;
        let series = Member { rank_in_job: first[0], number: first[1] }.series();
        let flavor = Flavor::Allocated(len.saturating_mul(size_of::<T>()));
        let group = Arc::clone(&self.team()?.group);
        let window = without_unwinding(|| engine::Window::create(&NoHost, group, series, flavor, 1, None))?;
        Ok(Window { window, communicator: self.clone(), element: PhantomData })
    }
}

impl<T: Pod> Window<T> {
    fn rank(&self, rank: usize) -> Result<u32> {
        if rank < self.window.size() { Ok(rank as u32) } else { Err(Error::no_such_rank(rank, self.window.size())) }
    }

    fn ranks(&self, ranks: &[usize]) -> Result<Vec<u32>> {
        ranks.iter().map(|&rank| self.rank(rank)).collect()
    }

    /// The buffers of `operation` are free when it returns, and nothing unwinds before.
    #[inline(always)]
    fn perform(&self, rank: usize, index: usize, count: usize, operation: Operation) -> Result<()> {
        let rank = self.rank(rank)?;
        let displacement = index.saturating_mul(size_of::<T>()).try_into().unwrap_or(isize::MAX);
        let destination =
            Destination { rank, displacement, offset: 0, shape: Shape::Contiguous(count * size_of::<T>()) };
        without_unwinding(|| {
            self.window.start(&NoHost, destination, &operation)?;
            self.window.finish(&NoHost, Some(rank), false)
        })
    }

    /// Writes `data` to the elements of `rank` from `index` on. They are there after a [flush](Self::flush), or at the end
    /// of the epoch.
    pub fn put(&self, rank: usize, index: usize, data: &[T]) -> Result<()> {
        // SAFETY: the operation has done with it before the borrow ends.
        self.perform(rank, index, data.len(), Operation::Put(Buffer::Contiguous(unsafe { lend(data) })))
    }

    /// Reads the elements of `rank` from `index` on.
    pub fn get(&self, rank: usize, index: usize, into: &mut [T]) -> Result<()> {
        // SAFETY: the operation has done with it before the borrow ends.
        self.perform(rank, index, into.len(), Operation::Get(BufferMut::Contiguous(unsafe { lend_mut(into) })))
    }

    fn update(&self, rank: usize, index: usize, update: Update, data: &[T], old: Option<&mut [T]>) -> Result<()> {
        // SAFETY: the operation has done with both before the borrows end.
        let (from, result) =
            unsafe { (Buffer::Contiguous(lend(data)), old.map(|old| BufferMut::Contiguous(lend_mut(old)))) };
        self.perform(
            rank,
            index,
            data.len(),
            Operation::Accumulate { update, element_len: size_of::<T>().max(1), from, result },
        )
    }

    /// Combines `data` into those elements, each atomically. One rank's updates keep their order.
    pub fn accumulate(&self, rank: usize, index: usize, op: Op, data: &[T]) -> Result<()>
    where
        T: Number,
    {
        self.update(rank, index, Update::Builtin(op, element_of::<T>()), data, None)
    }

    /// The same, and `old` gets the elements as they were.
    pub fn get_accumulate(&self, rank: usize, index: usize, op: Op, data: &[T], old: &mut [T]) -> Result<()>
    where
        T: Number,
    {
        self.update(rank, index, Update::Builtin(op, element_of::<T>()), data, Some(old))
    }

    /// The same for one element.
    pub fn fetch_and_op(&self, rank: usize, index: usize, op: Op, value: T) -> Result<T>
    where
        T: Number,
    {
        let mut old = T::zeroed();
        self.get_accumulate(rank, index, op, &[value], from_mut(&mut old)).map(|()| old)
    }

    /// Atomically replaces an element by `value`, and returns it as it was.
    pub fn swap(&self, rank: usize, index: usize, value: T) -> Result<T> {
        let mut old = T::zeroed();
        self.update(rank, index, Update::Replace, &[value], Some(from_mut(&mut old))).map(|()| old)
    }

    /// The same if it has the bytes of `expected`. It may have up to 16.
    pub fn compare_and_swap(&self, rank: usize, index: usize, expected: T, value: T) -> Result<T> {
        let mut old = T::zeroed();
        // SAFETY: the operation has done with all three before they are used again.
        let operation = unsafe {
            Operation::CompareAndSwap {
                new: lend(from_ref(&value)),
                expected: lend(from_ref(&expected)),
                result: lend_mut(from_mut(&mut old)),
            }
        };
        self.perform(rank, index, 1, operation).map(|()| old)
    }

    #[track_caller]
    fn own(&self, index: usize, count: usize) -> RegionMut {
        let bytes = |elements: usize| elements.saturating_mul(size_of::<T>());
        self.window.memory().part(bytes(index)..bytes(index.saturating_add(count)))
    }

    /// Copies this rank's own elements from `index` on. It needs no epoch.
    ///
    /// # Panics
    /// If there are too few. So does [`write`](Self::write).
    pub fn read(&self, index: usize, into: &mut [T]) {
        self.window.sync(&NoHost);
        let own = self.own(index, into.len());
        // SAFETY: the region is used only here.
        unsafe { lend_mut(into) }.copy_from(own.readable());
    }

    /// Sets this rank's own elements from `index` on.
    pub fn write(&self, index: usize, data: &[T]) {
        // SAFETY: the region is used only here.
        self.own(index, data.len()).copy_from(unsafe { lend(data) });
        self.window.sync(&NoHost);
    }

    /// Ends every rank's operations, and opens an epoch on all ranks. Every rank calls it.
    pub fn fence(&self) -> Result<()> {
        self.window.fence(&NoHost, false)
    }

    /// Opens an epoch on `rank`. Locks are granted in the order in which they are asked for.
    pub fn lock(&self, rank: usize, kind: LockKind) -> Result<()> {
        self.window.lock(&NoHost, self.rank(rank)?, kind, false)
    }

    /// Ends that epoch and its operations.
    pub fn unlock(&self, rank: usize) -> Result<()> {
        self.window.unlock(&NoHost, self.rank(rank)?)
    }

    /// Opens an epoch on all ranks, with shared locks.
    pub fn lock_all(&self) -> Result<()> {
        self.window.lock_all(&NoHost, false)
    }

    /// Ends that epoch and its operations.
    pub fn unlock_all(&self) -> Result<()> {
        self.window.unlock_all(&NoHost)
    }

    /// Returns when the operations so far on `rank`, or with `None` on all, are done there.
    pub fn flush(&self, rank: impl Into<Option<usize>>) -> Result<()> {
        self.window.finish(&NoHost, rank.into().map(|rank| self.rank(rank)).transpose()?, true)
    }

    /// Lets `origins` [`start`](Self::start) epochs on this rank.
    pub fn post(&self, origins: &[usize]) -> Result<()> {
        self.window.post(&NoHost, &self.ranks(origins)?, false)
    }

    /// Opens an epoch on `targets`, once they have [posted](Self::post).
    pub fn start(&self, targets: &[usize]) -> Result<()> {
        self.window.start_epoch(&NoHost, &self.ranks(targets)?, false)
    }

    /// Ends that epoch and its operations.
    pub fn complete(&self) -> Result<()> {
        self.window.complete_epoch(&NoHost)
    }

    /// Returns when the origins that this rank has posted to have [completed](Self::complete).
    pub fn wait(&self) -> Result<()> {
        self.window.end_exposure(&NoHost, true).map(drop)
    }

    /// Returns when every rank has called it, and gives the memory back.
    pub fn free(self) -> Result<()> {
        self.window.free(&NoHost)
    }
}

impl<T> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Window").field(&self.communicator).finish()
    }
}
