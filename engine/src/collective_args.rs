//! The arguments of a collective, and whether they fit each other.

use estafet_coll::Reduction;
use estafet_datatype::{Region, RegionMut};

use crate::api::{Error, Result};
use crate::ranks::Ranks;

/// Inputs come before outputs, and a root comes last. A root of `None` stands for every rank. For the buffers that may
/// be the same bytes, see the methods of [`Team`](estafet_coll::Team).
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "they are MPI's words")]
pub enum Collective<'a> {
    Barrier,
    Bcast(RegionMut, usize),
    Reduce(&'a Reduction, Region, RegionMut, Option<usize>),
    ReduceScatter(&'a Reduction, Region, RegionMut),
    Gather(Region, RegionMut, Option<usize>),
    Gatherv(Region, &'a [RegionMut], Option<usize>),
    Scatter(Region, RegionMut, usize),
    Scatterv(&'a [Region], RegionMut, usize),
    Alltoall(Region, RegionMut),
    Alltoallv(&'a [Region], &'a [RegionMut]),
}

/// The collectives that have a non-blocking form.
#[expect(missing_docs, reason = "they are MPI's words")]
pub enum OwnedCollective {
    Barrier,
    Bcast(RegionMut, usize),
    Allreduce(Reduction, Region, RegionMut),
}

impl OwnedCollective {
    pub(crate) fn borrowed(&self) -> Collective<'_> {
        match *self {
            Self::Barrier => Collective::Barrier,
            Self::Bcast(data, root) => Collective::Bcast(data, root),
            Self::Allreduce(ref reduction, input, output) => Collective::Reduce(reduction, input, output, None),
        }
    }
}

#[inline(always)]
fn require(condition: bool, what: &str) -> Result<()> {
    #[cold]
    fn misuse(what: &str) -> Error {
        Error::Misuse(format!("a collective needs {what}; check the lengths of its buffers"))
    }
    if condition { Ok(()) } else { Err(misuse(what)) }
}

#[inline(always)]
fn require_elements(reduction: &Reduction, len: usize) -> Result<()> {
    let element = reduction.element_len();
    require(len == element || len.checked_rem(element) == Some(0), "whole elements")
}

impl Collective<'_> {
    /// The length of its longest buffer. Blocks of uneven lengths count as one.
    #[inline(always)]
    pub(crate) fn longest_buffer(self) -> usize {
        let read = |blocks: &[Region]| blocks.iter().map(|block| block.len()).sum::<usize>();
        let written = |blocks: &[RegionMut]| blocks.iter().map(|block| block.capacity()).sum::<usize>();
        match self {
            Self::Barrier => 0,
            Self::Bcast(data, _) => data.capacity(),
            Self::Reduce(_, input, output, _)
            | Self::ReduceScatter(_, input, output)
            | Self::Gather(input, output, _)
            | Self::Scatter(input, output, _)
            | Self::Alltoall(input, output) => input.len().max(output.capacity()),
            Self::Gatherv(own, all, _) => own.len().max(written(all)),
            Self::Scatterv(all, own, _) => read(all).max(own.capacity()),
            Self::Alltoallv(input, output) => read(input).max(written(output)),
        }
    }

    #[inline(always)]
    pub(crate) fn check(self, ranks: &Ranks) -> Result<()> {
        const BLOCKS: &str = "one block for each rank";
        let size = ranks.size();
        let is_root = |root: Option<usize>| match root {
            Some(root) if root >= size => Err(Error::no_such_rank(root, size)),
            _ => Ok(root.is_none_or(|root| root == ranks.own())),
        };
        let has_blocks = |all: usize, block: usize| block.checked_mul(size) == Some(all);
        match self {
            Self::Barrier => Ok(()),
            Self::Bcast(_, root) => is_root(Some(root)).map(drop),
            Self::Reduce(reduction, input, output, root) => {
                require(!is_root(root)? || input.len() == output.capacity(), "an output as long as its input")?;
                require_elements(reduction, input.len())
            }
            Self::ReduceScatter(reduction, input, output) => {
                require(has_blocks(input.len(), output.capacity()), BLOCKS)?;
                require_elements(reduction, output.capacity())
            }
            Self::Gather(_, all, root) => require(!is_root(root)? || all.capacity().is_multiple_of(size), BLOCKS),
            Self::Gatherv(_, all, root) => require(!is_root(root)? || all.len() == size, BLOCKS),
            Self::Scatter(all, _, root) => require(!is_root(Some(root))? || all.len().is_multiple_of(size), BLOCKS),
            Self::Scatterv(all, _, root) => require(!is_root(Some(root))? || all.len() == size, BLOCKS),
            Self::Alltoall(input, output) => {
                require(input.len().is_multiple_of(size) && output.capacity().is_multiple_of(size), BLOCKS)
            }
            Self::Alltoallv(input, output) => require(input.len() == size && output.len() == size, BLOCKS),
        }
    }
}
