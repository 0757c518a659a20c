//! The blocks that one rank lends to its communicators, one each.
//!
//! All lie in one segment, which grows and is mapped by chunks. So a new communicator seldom costs a system call, and
//! never a descriptor.
#![expect(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use estafet_datatype::RegionMut;

use crate::segment::{Locator, Mapping, Segment};

/// The bytes of a block that start as zeros, for words and short data. Those of many blocks share a page.
pub const BLOCK_CONTROL_LEN: usize = 17 * LINE_PAIR;
/// The bytes for longer data, which take memory only once they are used.
pub const BLOCK_DATA_LEN: usize = 128 << 10;

/// Processors fetch cache lines in pairs.
const LINE_PAIR: usize = 128;
/// Each control part comes after a word that counts how often the block has been given back.
const CONTROL_STRIDE: usize = LINE_PAIR + BLOCK_CONTROL_LEN;
const BLOCKS_PER_CHUNK: usize = 32;
const CONTROLS_LEN: usize = (BLOCKS_PER_CHUNK * CONTROL_STRIDE).next_multiple_of(64 << 10);
const CHUNK_LEN: usize = CONTROLS_LEN + BLOCKS_PER_CHUNK * BLOCK_DATA_LEN;
/// An allocation looks at this many of the blocks that have been given back.
const MOST_EXAMINED: usize = 4;

/// A block of this rank's or a peer's.
#[derive(Clone)]
pub struct Block {
    chunk: Arc<Mapping>,
    number: u16,
    /// How often it had been given back when this value was made.
    generation: u64,
}

impl Block {
    fn new(chunk: Arc<Mapping>, number: u16) -> Self {
        let block = Self { chunk, number, generation: 0 };
        // Relaxed: its owner keeps it at least until every peer has answered.
        Self { generation: block.generation_word().load(Relaxed), ..block }
    }

    /// Its number in its owner's arena.
    pub fn number(&self) -> u16 {
        self.number
    }

    #[inline(always)]
    fn index(&self) -> usize {
        usize::from(self.number) % BLOCKS_PER_CHUNK
    }

    #[inline(always)]
    fn control_start(&self) -> usize {
        self.index() * CONTROL_STRIDE + LINE_PAIR
    }

    fn generation_word(&self) -> &AtomicU64 {
        self.chunk.word(self.control_start() - LINE_PAIR)
    }

    /// The word at `offset` of its control part.
    #[inline(always)]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        self.chunk.word(self.control_start() + offset)
    }

    /// That `range` of its control part.
    ///
    /// # Safety
    /// As for [`Mapping::region`].
    #[inline(always)]
    pub unsafe fn control(&self, range: Range<usize>) -> RegionMut {
        // SAFETY: the caller vouches for it.
        unsafe { self.chunk.region(self.control_start()..self.control_start() + BLOCK_CONTROL_LEN) }.part(range)
    }

    /// That `range` of its data part.
    ///
    /// # Safety
    /// As for [`Mapping::region`].
    #[inline(always)]
    pub unsafe fn data(&self, range: Range<usize>) -> RegionMut {
        let start = CONTROLS_LEN + self.index() * BLOCK_DATA_LEN;
        // SAFETY: the caller vouches for it.
        unsafe { self.chunk.region(start..start + BLOCK_DATA_LEN) }.part(range)
    }

    fn is_given_back(&self) -> bool {
        // Acquire, with the Release in `give_back`: its owner has read all that it will.
        self.generation_word().load(Acquire) != self.generation
    }
}

#[derive(Default)]
struct State {
    segment: Option<Segment>,
    chunks: Vec<Arc<Mapping>>,
    /// The blocks that have ever been lent.
    count: usize,
    /// Those that have been given back, each with the blocks of the peers that may still read it.
    returned: VecDeque<(u16, Vec<Block>)>,
    /// Peers' chunks, by their owners and their numbers.
    foreign: HashMap<(u64, usize), Weak<Mapping>>,
}

/// One rank's blocks, and its mappings of its peers'.
pub struct Arena {
    owner: u64,
    state: Mutex<State>,
}

fn range_of(chunk: usize) -> Range<usize> {
    chunk * CHUNK_LEN..(chunk + 1) * CHUNK_LEN
}

impl Arena {
    /// It takes nothing until it is used. For `owner`, see [`Segment::create`].
    pub fn new(owner: u64) -> Self {
        Self { owner, state: Mutex::default() }
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A block of this rank's, and where peers find it.
    pub fn lend(&self) -> io::Result<(Block, Locator)> {
        let State { segment, chunks, count, returned, .. } = &mut *self.state();
        let segment = match segment {
            Some(segment) => segment,
            None => segment.insert(Segment::create(self.owner)?),
        };
        let block = |chunks: &[Arc<Mapping>], number| {
            Block::new(chunks[usize::from(number) / BLOCKS_PER_CHUNK].clone(), number)
        };
        for _ in 0..returned.len().min(MOST_EXAMINED) {
            if let Some((number, _)) = returned.pop_front_if(|(_, readers)| readers.iter().all(Block::is_given_back)) {
                let block = block(chunks, number);
                // Relaxed: peers learn of the block later, by a message.
                (0..BLOCK_CONTROL_LEN).step_by(8).for_each(|offset| block.word(offset).store(0, Relaxed));
                return Ok((block, segment.locator()));
            }
            returned.rotate_left(1);
        }
        let number = u16::try_from(*count).map_err(|_| io::ErrorKind::OutOfMemory)?;
        if *count == chunks.len() * BLOCKS_PER_CHUNK {
            let range = range_of(chunks.len());
            segment.grow(range.end)?;
            chunks.push(segment.map(range)?.into());
        }
        *count += 1;
        Ok((block(chunks, number), segment.locator()))
    }

    /// Gives back a block that this rank has done with. It is lent again once its `readers` have given back theirs.
    pub fn give_back(&self, block: &Block, readers: Vec<Block>) {
        // Release, with the Acquire in `is_given_back`.
        block.generation_word().fetch_add(1, Release);
        self.state().returned.push_back((block.number, readers));
    }

    /// The block of that `number` in the arena of `owner`.
    pub fn borrow(&self, owner: u64, locator: Locator, number: u16) -> io::Result<Block> {
        let chunk = usize::from(number) / BLOCKS_PER_CHUNK;
        let mut state = self.state();
        let known = state.foreign.entry((owner, chunk)).or_default();
        let mapping = match known.upgrade() {
            Some(mapping) => mapping,
            None => Segment::open(locator, owner)?.map(range_of(chunk))?.into(),
        };
        *known = Arc::downgrade(&mapping);
        Ok(Block::new(mapping, number))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_shared_and_is_lent_again_only_when_its_readers_have_gone() {
        let [one, other] = [1, 2].map(Arena::new);
        let [(first, at_one), (second, at_other)] = [&one, &other].map(|arena| arena.lend().unwrap());
        assert!(other.borrow(3, at_one, 0).is_err() && other.borrow(1, at_one, 999).is_err());
        let seen = other.borrow(1, at_one, first.number()).unwrap();
        first.word(8).store(7, Relaxed);
        one.give_back(&first, vec![one.borrow(2, at_other, second.number()).unwrap()]);
        assert_eq!((one.lend().unwrap().0.number(), seen.word(8).load(Relaxed)), (1, 7));
        other.give_back(&second, Vec::new());
        assert_eq!((one.lend().unwrap().0.number(), seen.word(8).load(Relaxed)), (0, 0));
    }
}
