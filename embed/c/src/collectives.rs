//! Collectives. Their buffers are contiguous.

use std::ffi::c_void;
use std::ptr::NonNull;

use estafet_engine::{Collective, OwnedCollective, Region, RegionMut};

use crate::error::{array, bad_argument, code, estafet_code, non_null};
use crate::reduction::estafet_reduction;
use crate::team::estafet_team;
use crate::types::{estafet_callback, is_memory};

/// Contiguous bytes. Those of an input are only read. A block that only the root uses may be empty on other ranks.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct estafet_block {
    pub data: *mut c_void,
    pub len: usize,
}

impl estafet_block {
    /// # Safety
    /// The bytes are valid, and are left alone while the region is in use.
    #[inline(always)]
    pub(crate) unsafe fn output(self) -> Result<RegionMut, estafet_code> {
        if !is_memory(self.data, self.len) {
            return Err(bad_argument("a block's `data` is null, or its `len` is longer than any memory"));
        }
        // SAFETY: that is this function's condition.
        Ok(unsafe { RegionMut::new(self.data.cast(), self.len) })
    }

    /// # Safety
    /// As for [`output`](Self::output).
    #[inline(always)]
    pub(crate) unsafe fn input(self) -> Result<Region, estafet_code> {
        // SAFETY: that is this function's condition, and nothing writes through the region.
        unsafe { self.output() }.map(RegionMut::readable)
    }
}

/// What `region` makes of each rank's block, or nothing on a rank that is not the `root`.
///
/// # Safety
/// `blocks` is null or has one for each rank, and they meet the condition of `region`.
unsafe fn of_each_rank<R>(
    team: &estafet_team,
    blocks: *const estafet_block,
    root: Option<u32>,
    region: unsafe fn(estafet_block) -> Result<R, estafet_code>,
) -> Result<Vec<R>, estafet_code> {
    let ranks = team.group.ranks();
    let count = if root.is_none_or(|root| root as usize == ranks.own()) { ranks.size() } else { 0 };
    // SAFETY: that is this function's condition.
    unsafe { array(blocks, count, "blocks")?.iter().map(|&block| region(block)).collect() }
}

/// Returns when every rank has called it.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_barrier(team: Option<&estafet_team>) -> estafet_code {
    code(|| non_null(team, "team")?.run(Collective::Barrier))
}

/// Gives every rank the `data` of `root`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_bcast(team: Option<&estafet_team>, data: estafet_block, root: u32) -> estafet_code {
    // SAFETY: each block is valid, and is left alone until the collective has ended.
    code(|| unsafe { non_null(team, "team")?.run(Collective::Bcast(data.output()?, root as usize)) })
}

/// Combines the ranks' `input` into `output` at `root`. The two are the same bytes, or do not overlap. The same ranks on
/// the same hosts with the same input get the same bits in every run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_reduce(
    team: Option<&estafet_team>,
    reduction: Option<&estafet_reduction>,
    input: estafet_block,
    output: estafet_block,
    root: u32,
) -> estafet_code {
    // SAFETY: each block is valid, and is left alone until the collective has ended.
    code(|| unsafe {
        let reduction = estafet_reduction::for_collective(reduction)?;
        non_null(team, "team")?.run(Collective::Reduce(
            &reduction,
            input.input()?,
            output.output()?,
            Some(root as usize),
        ))
    })
}

/// The same at every rank. All get the same bits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_allreduce(
    team: Option<&estafet_team>,
    reduction: Option<&estafet_reduction>,
    input: estafet_block,
    output: estafet_block,
) -> estafet_code {
    // SAFETY: each block is valid, and is left alone until the collective has ended.
    code(|| unsafe {
        let reduction = estafet_reduction::for_collective(reduction)?;
        non_null(team, "team")?.run(Collective::Reduce(&reduction, input.input()?, output.output()?, None))
    })
}

/// `input` has a block for each rank, which gets their combination in `output`. That may be the first block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_reduce_scatter_block(
    team: Option<&estafet_team>,
    reduction: Option<&estafet_reduction>,
    input: estafet_block,
    output: estafet_block,
) -> estafet_code {
    // SAFETY: each block is valid, and is left alone until the collective has ended.
    code(|| unsafe {
        let reduction = estafet_reduction::for_collective(reduction)?;
        non_null(team, "team")?.run(Collective::ReduceScatter(&reduction, input.input()?, output.output()?))
    })
}

/// Each rank's `own` goes to its place in `all` at `root`. The root's may be that very place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_gather(
    team: Option<&estafet_team>,
    own: estafet_block,
    all: estafet_block,
    root: u32,
) -> estafet_code {
    // SAFETY: each block is valid, and is left alone until the collective has ended.
    code(|| unsafe {
        non_null(team, "team")?.run(Collective::Gather(own.input()?, all.output()?, Some(root as usize)))
    })
}

/// The same, where `all` is an array with a block for each rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_gatherv(
    team: Option<&estafet_team>,
    own: estafet_block,
    all: *const estafet_block,
    root: u32,
) -> estafet_code {
    // SAFETY: each block is valid, and is left alone until the collective has ended.
    code(|| unsafe {
        let team = non_null(team, "team")?;
        let all = of_each_rank(team, all, Some(root), estafet_block::output)?;
        team.run(Collective::Gatherv(own.input()?, &all, Some(root as usize)))
    })
}

/// `estafet_gather` at every rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_allgather(
    team: Option<&estafet_team>,
    own: estafet_block,
    all: estafet_block,
) -> estafet_code {
    // SAFETY: each block is valid, and is left alone until the collective has ended.
    code(|| unsafe { non_null(team, "team")?.run(Collective::Gather(own.input()?, all.output()?, None)) })
}

/// `estafet_gatherv` at every rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_allgatherv(
    team: Option<&estafet_team>,
    own: estafet_block,
    all: *const estafet_block,
) -> estafet_code {
    // SAFETY: each block is valid, and is left alone until the collective has ended.
    code(|| unsafe {
        let team = non_null(team, "team")?;
        let all = of_each_rank(team, all, None, estafet_block::output)?;
        team.run(Collective::Gatherv(own.input()?, &all, None))
    })
}

/// Each rank gets its part of `all` at `root`. The root's `own` may be that very part.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_scatter(
    team: Option<&estafet_team>,
    all: estafet_block,
    own: estafet_block,
    root: u32,
) -> estafet_code {
    // SAFETY: each block is valid, and is left alone until the collective has ended.
    code(|| unsafe { non_null(team, "team")?.run(Collective::Scatter(all.input()?, own.output()?, root as usize)) })
}

/// The same, where `all` is an array with a block for each rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_scatterv(
    team: Option<&estafet_team>,
    all: *const estafet_block,
    own: estafet_block,
    root: u32,
) -> estafet_code {
    // SAFETY: each block is valid, and is left alone until the collective has ended.
    code(|| unsafe {
        let team = non_null(team, "team")?;
        let all = of_each_rank(team, all, Some(root), estafet_block::input)?;
        team.run(Collective::Scatterv(&all, own.output()?, root as usize))
    })
}

/// Each rank gets its part of every rank's `input`. That does not overlap `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_alltoall(
    team: Option<&estafet_team>,
    input: estafet_block,
    output: estafet_block,
) -> estafet_code {
    // SAFETY: each block is valid, and is left alone until the collective has ended.
    code(|| unsafe { non_null(team, "team")?.run(Collective::Alltoall(input.input()?, output.output()?)) })
}

/// The same, where both are arrays with a block for each rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_alltoallv(
    team: Option<&estafet_team>,
    input: *const estafet_block,
    output: *const estafet_block,
) -> estafet_code {
    // SAFETY: each block is valid, and is left alone until the collective has ended.
    code(|| unsafe {
        let team = non_null(team, "team")?;
        let input = of_each_rank(team, input, None, estafet_block::input)?;
        team.run(Collective::Alltoallv(&input, &of_each_rank(team, output, None, estafet_block::output)?))
    })
}

/// Starts a barrier, and never waits. Unless it returns an error, the `run` of `callback` is told of its end, perhaps
/// before it returns. After a failure, `run` finds the text in `estafet_last_error`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_ibarrier(
    team: Option<&estafet_team>,
    callback: Option<NonNull<estafet_callback>>,
) -> estafet_code {
    // SAFETY: `callback` is null, or valid until it has run.
    code(|| unsafe { non_null(team, "team")?.start(OwnedCollective::Barrier, callback) })
}

/// Starts a broadcast, likewise.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_ibcast(
    team: Option<&estafet_team>,
    data: estafet_block,
    root: u32,
    callback: Option<NonNull<estafet_callback>>,
) -> estafet_code {
    // SAFETY: each block is valid, and is left alone until the collective has ended.
    code(|| unsafe { non_null(team, "team")?.start(OwnedCollective::Bcast(data.output()?, root as usize), callback) })
}

/// Starts an `estafet_allreduce`, likewise. `reduction` is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_iallreduce(
    team: Option<&estafet_team>,
    reduction: Option<&estafet_reduction>,
    input: estafet_block,
    output: estafet_block,
    callback: Option<NonNull<estafet_callback>>,
) -> estafet_code {
    // SAFETY: each block is valid, and is left alone until the collective has ended.
    code(|| unsafe {
        let reduction = estafet_reduction::for_collective(reduction)?;
        non_null(team, "team")?.start(OwnedCollective::Allreduce(reduction, input.input()?, output.output()?), callback)
    })
}
