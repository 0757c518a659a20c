//! Publishing through shared memory, in numbered steps.
//!
//! Each rank of a host writes only to its own block, and in every step. A step's *cell* has the step's number, the
//! collective and its root, and short data; longer data lies in one of a few buffers. Cells and buffers are used in
//! turn. A rank publishes a step only when it has read all that it wants of the one before, so that is also the
//! acknowledgement by which others may use their cells and buffers again.
//!
//! ```text
//!   control part:  sleepers, fault │ cell 0 │ cell 1 │ … │ cell 15        data part:  buffer 0 │ … │ buffer 3
//!   cell:          step │ kind, root, buffer, length │ up to 112 bytes
//! ```
#![expect(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use estafet_datatype::{Region, RegionMut};
use estafet_shm::{Arena, BLOCK_CONTROL_LEN, BLOCK_DATA_LEN, Block, Sleepers};
use estafet_sys::arch::copy_to_shared;

use crate::call::Call;
use crate::runtime::{Fault, Kind, RANK_BITS, Runtime};

const SLEEPERS: usize = 0;
const FAULT: usize = 8;
const CELL_LEN: usize = 128;
const CELLS: usize = BLOCK_CONTROL_LEN / CELL_LEN - 1;
const CELL_HEADER_LEN: usize = 16;
const INLINE_LEN: usize = CELL_LEN - CELL_HEADER_LEN;
const BUFFERS: usize = 4;
/// The most that one step carries.
pub const BUFFER_LEN: usize = BLOCK_DATA_LEN / BUFFERS;
/// In every cell of a rank that has failed, and will publish no more.
const FAILED: u64 = u64::MAX;
/// From this length on, a copy into a buffer is best made by whole cache lines.
const LONG_COPY: usize = 1 << 10;

#[inline(always)]
fn cell(step: u64) -> usize {
    CELL_LEN * (1 + step as usize % CELLS)
}

/// The ranks of a team on this host, in order.
struct Members {
    ranks: Vec<u32>,
    blocks: Vec<Block>,
    own: usize,
}

impl Members {
    /// The step that stands in a member's cell for `step`.
    #[inline(always)]
    fn published(&self, member: usize, step: u64) -> u64 {
        // Acquire, with the Release in `commit`.
        self.blocks[member].word(cell(step)).load(Acquire)
    }
}

/// A wait for one rank to publish a step.
#[derive(Clone)]
pub struct StepWait {
    members: Arc<Members>,
    member: usize,
    step: u64,
}

impl StepWait {
    /// That rank.
    pub fn rank(&self) -> u32 {
        self.members.ranks[self.member]
    }

    /// Whether it has.
    #[inline]
    pub fn is_over(&self) -> bool {
        self.members.published(self.member, self.step) >= self.step
    }

    /// See [`Sleepers::add`].
    pub fn ask_for_wakeup(&self) -> bool {
        Sleepers(self.members.blocks[self.member].word(SLEEPERS)).add(self.members.own)
    }

    /// All the ranks of this host that have not.
    pub fn missing(&self) -> impl Iterator<Item = u32> {
        let Members { ranks, own, .. } = &*self.members;
        let is_missing = move |&member: &usize| member != *own && self.members.published(member, self.step) < self.step;
        (0..ranks.len()).filter(is_missing).map(|member| ranks[member])
    }
}

/// This rank's end of its host's steps.
pub struct Steps {
    members: Arc<Members>,
    arena: Arc<Arena>,
    /// The last that this rank has published, and the last that all are known to have.
    step: u64,
    acknowledged: u64,
    /// What `acknowledged` must reach before each is written again.
    cell_free_at: [u64; CELLS],
    buffer_free_at: [u64; BUFFERS],
    next_buffer: usize,
}

impl Steps {
    /// `blocks` are those of `ranks`, and this rank's is the one at `own`.
    pub fn new(arena: Arc<Arena>, ranks: Vec<u32>, blocks: Vec<Block>, own: usize) -> Self {
        Self {
            members: Arc::new(Members { ranks, blocks, own }),
            arena,
            step: 0,
            acknowledged: 0,
            cell_free_at: [0; CELLS],
            buffer_free_at: [0; BUFFERS],
            next_buffer: 0,
        }
    }

    #[inline(always)]
    pub fn ranks(&self) -> &[u32] {
        &self.members.ranks
    }

    /// This rank's place among them.
    #[inline(always)]
    pub fn own(&self) -> usize {
        self.members.own
    }

    /// The places of the others, from the next one on, so that they do not all read from the same rank at once.
    #[inline(always)]
    pub fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (self.own() + 1..self.ranks().len()).chain(0..self.own())
    }

    #[inline(always)]
    fn own_word(&self, offset: usize) -> &AtomicU64 {
        self.members.blocks[self.own()].word(offset)
    }

    /// Where `member` has `len` bytes in `step`.
    #[inline(always)]
    fn place(&self, member: usize, step: u64, buffer: usize, len: usize) -> RegionMut {
        let block = &self.members.blocks[member];
        let inline = cell(step) + CELL_HEADER_LEN;
        // SAFETY: `self` holds the block for as long as an algorithm runs. Its owner writes there only before it publishes
        // the step and after all have acknowledged it, and others read only in between.
        unsafe {
            match len {
                0..=INLINE_LEN => block.control(inline..inline + len),
                _ => block.data(buffer * BUFFER_LEN..buffer * BUFFER_LEN + len),
            }
        }
    }

    /// The step in that cell, if `member` publishes `step` within a moment.
    #[inline(always)]
    fn reach_soon(&self, runtime: &impl Runtime, member: usize, step: u64) -> Option<u64> {
        let word = self.members.blocks[member].word(cell(step));
        // Acquire, with the Release in `commit`.
        let mut found = word.load(Acquire);
        if found < step {
            runtime.spin(
                self.ranks()[member],
                #[inline(always)]
                || {
                    found = word.load(Acquire);
                    found >= step
                },
            );
        }
        (step..FAILED).contains(&found).then_some(found)
    }

    /// Returns the step in that cell, or `None` with a fault.
    async fn reach(&self, call: &mut Call<'_, impl Runtime>, member: usize, step: u64) -> Option<u64> {
        if self.members.published(member, step) < step {
            call.runtime.wait(StepWait { members: Arc::clone(&self.members), member, step }, call.kind).await;
        }
        let found = self.members.published(member, step);
        if found < step || found == FAILED {
            // Relaxed: it has been stored before `FAILED`.
            let bits = self.members.blocks[member].word(FAULT).load(Relaxed);
            let rank = self.ranks()[member];
            call.fail(if found < step { Fault::Lost(rank) } else { Fault::from_bits(bits, rank, call.size) });
            return None;
        }
        Some(found)
    }

    /// Room for the `len` bytes of the next step. `None` means that there is a fault, here and in the other methods.
    #[inline(always)]
    pub fn reserve(
        &mut self,
        call: &mut Call<'_, impl Runtime>,
        len: usize,
    ) -> impl Future<Output = Option<RegionMut>> {
        #[inline(always)]
        async move {
            call.is_sound().then_some(())?;
            let step = self.step + 1;
            let buffer_free_at = if len > INLINE_LEN { self.buffer_free_at[self.next_buffer] } else { 0 };
            let needed = self.cell_free_at[step as usize % CELLS].max(buffer_free_at);
            if needed > self.acknowledged {
                // Asking for more than is needed spares the next steps this round.
                let wanted = needed.max(step.saturating_sub(CELLS as u64 / 2));
                for member in self.others() {
                    if self.reach_soon(call.runtime, member, wanted).is_none() {
                        self.reach(call, member, wanted).await?;
                    }
                }
                self.acknowledged = wanted;
            }
            Some(self.place(self.own(), step, self.next_buffer, len))
        }
    }

    /// Publishes the step that has been reserved. Unless it `is_read`, only its number is of use to others.
    #[inline(always)]
    pub fn commit(&mut self, call: &Call<'_, impl Runtime>, len: usize, is_read: bool) {
        self.step += 1;
        let header = signature(call) << 32 | (self.next_buffer as u64) << 24 | len as u64;
        self.cell_free_at[self.step as usize % CELLS] = if is_read { self.step + 1 } else { 0 };
        if len > INLINE_LEN {
            self.buffer_free_at[self.next_buffer] = self.step + 1;
            self.next_buffer = (self.next_buffer + 1) % BUFFERS;
        }
        self.own_word(cell(self.step) + 8).store(header, Relaxed);
        // Release, with the Acquire in `published`: the header and the data are seen, and our reads have ended.
        self.own_word(cell(self.step)).store(self.step, Release);
        self.wake_sleepers(call.runtime);
    }

    #[inline(always)]
    fn wake_sleepers(&self, runtime: &impl Runtime) {
        Sleepers(self.own_word(SLEEPERS)).wake(self.ranks().len(), |member| runtime.wake(self.ranks()[member]));
    }

    /// Publishes `data` as the next step, and returns the copy. Without data, nobody reads this rank's step.
    #[inline(always)]
    pub fn publish(
        &mut self,
        call: &mut Call<'_, impl Runtime>,
        data: Option<Region>,
    ) -> impl Future<Output = Option<Region>> {
        #[inline(always)]
        async move {
            let bytes = data.unwrap_or(Region::EMPTY);
            let room = self.reserve(call, bytes.len()).await?;
            fill(room, bytes);
            self.commit(call, bytes.len(), data.is_some());
            Some(room.readable())
        }
    }

    /// What `member` has published in the current step, which may be up to `most` bytes. It lasts until the next step.
    #[inline(always)]
    pub fn read(
        &self,
        call: &mut Call<'_, impl Runtime>,
        member: usize,
        most: usize,
    ) -> impl Future<Output = Option<Region>> {
        #[inline(always)]
        async move {
            let found = match self.reach_soon(call.runtime, member, self.step) {
                Some(found) => found,
                None => self.reach(call, member, self.step).await?,
            };
            // Relaxed: it has been stored before the step.
            let header = self.members.blocks[member].word(cell(self.step) + 8).load(Relaxed);
            let (rank, len) = (self.ranks()[member], header as usize & 0xff_ffff);
            if header >> 32 != signature(call) || found != self.step {
                let kind = Kind::from_number(header >> (32 + RANK_BITS)).unwrap_or(Kind::Setup);
                call.fail(Fault::Mismatch(rank, kind, (header >> 32) as u32 % (1 << RANK_BITS)));
                return None;
            }
            if len > most.min(BUFFER_LEN) {
                call.fail(Fault::Length(rank));
                return None;
            }
            Some(self.place(member, self.step, (header >> 24) as usize % BUFFERS, len).readable())
        }
    }

    /// The same for exactly `len` bytes.
    #[inline(always)]
    pub fn read_exact(
        &self,
        call: &mut Call<'_, impl Runtime>,
        member: usize,
        len: usize,
    ) -> impl Future<Output = Option<Region>> {
        #[inline(always)]
        async move {
            let data = self.read(call, member, len).await?;
            if data.len() != len {
                call.fail(Fault::Length(self.ranks()[member]));
                return None;
            }
            Some(data)
        }
    }

    /// Says that this rank has read the current step of every other.
    #[inline(always)]
    pub fn note_all_read(&mut self) {
        self.acknowledged = self.step;
    }

    /// Ends every wait for this rank, now and later, with `fault`.
    #[cold]
    pub fn abandon(&self, runtime: &impl Runtime, fault: Fault) {
        self.own_word(FAULT).store(fault.to_bits(), Relaxed);
        // Release, with the Acquire in `published`.
        (0..CELLS as u64).for_each(|step| self.own_word(cell(step)).store(FAILED, Release));
        self.wake_sleepers(runtime);
    }
}

impl Drop for Steps {
    fn drop(&mut self) {
        let readers = self.others().map(|member| self.members.blocks[member].clone()).collect();
        self.arena.give_back(&self.members.blocks[self.own()], readers);
    }
}

#[inline(always)]
fn signature(call: &Call<'_, impl Runtime>) -> u64 {
    (call.kind as u64) << RANK_BITS | u64::from(call.root % (1 << RANK_BITS))
}

/// Copies `from` into reserved `room` of the same length.
#[inline(always)]
pub fn fill(room: RegionMut, from: Region) {
    if from.len() >= LONG_COPY {
        room.with_bytes(|into| copy_to_shared(from.bytes(), into));
    } else {
        room.copy_from(from);
    }
}
