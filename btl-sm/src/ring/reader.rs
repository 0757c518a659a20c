//! The reading end of a ring.

use std::sync::atomic::Ordering::{Acquire, Release};

use estafet_btl::{Frame, MAX_HEADER};

use super::format::{BODY, BYTES_PER_SLOT, Control, FRAMES_PER_RING, LINE, Memory, Position, Slot, WRITER_WAITS};

/// A spinning reader keeps asking for up to this much of the data area, so that a short payload
/// comes with its slot and not after it. Between distant cores that saves a fifth at 256 bytes.
const PREFETCH_LINES: usize = 8;
/// A frame of up to this size is shown whole, if each piece comes within this many looks. Taking it
/// in pieces costs its sink more than the overlap saves.
const GATHERED_LEN: usize = 8 << 10;
const GATHERING_LOOKS: u32 = 64;

/// What one slot announces.
pub enum Piece<'a> {
    /// The start of a frame.
    First(Frame<'a>),
    /// More of its payload.
    More(&'a [u8]),
}

/// What came of [`Reader::read`].
#[derive(Debug, PartialEq)]
pub enum Read<T> {
    /// The piece was consumed, with this result.
    Taken(T),
    /// The piece stays.
    Left,
    /// Nothing has been published.
    Empty,
    /// The slot makes no sense.
    Corrupt,
}

/// The reading end. It trusts nothing in the memory.
pub struct Reader<M> {
    memory: M,
    pub(super) at: Position,
    /// When either count gets here, what has been read is given back.
    pub(super) due: Position,
    /// What is still to come of the current frame.
    pub(super) rest: usize,
    /// How much of the data area the last whole frame took. The next is likely to take the same.
    last_payload: usize,
    is_compact: bool,
}

impl<M: Memory> Reader<M> {
    /// For memory that has not been read from.
    pub fn new(memory: M) -> Self {
        Self {
            at: Position::default(),
            due: Position::default().after_batch(&memory, false),
            rest: 0,
            last_payload: 0,
            is_compact: false,
            memory,
        }
    }

    /// Has it give back room in the small batches that a compact writer looks for.
    pub fn set_compact(&mut self, is_compact: bool) {
        self.is_compact = is_compact;
        self.due = self.at;
    }

    /// What it reads from.
    pub fn memory(&self) -> &M {
        &self.memory
    }

    pub(crate) fn into_memory(self) -> M {
        self.memory
    }

    /// Changes with every piece.
    pub fn position(&self) -> u32 {
        self.at.slots
    }

    /// Whether there is nothing to read.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.next_slot(0).is_none()
    }

    /// The next slot, if it is published now or after up to `spins` more looks.
    #[inline(always)]
    fn next_slot(&self, spins: u32) -> Option<(Control, &[u8; BODY])> {
        let next = self.at.offset(self.memory.data_len());
        let expected_lines = self.last_payload / LINE;
        let expected_lines = if expected_lines <= PREFETCH_LINES { expected_lines } else { 0 };
        self.look(
            self.at.slots,
            spins,
            #[inline(always)]
            || (0..expected_lines).for_each(|line| self.memory.prefetch_data(next + line * LINE)),
        )
    }

    #[inline(always)]
    fn look(&self, at: u32, mut spins: u32, meanwhile: impl Fn()) -> Option<(Control, &[u8; BODY])> {
        let slot = self.memory.slot(at);
        let lap = Control::lap(at, self.memory.slots());
        loop {
            // Acquire, with the Release in `Writer::publish`.
            let control = slot.load_control(Acquire);
            if control & 1 == lap {
                return Some((Control(control), slot.body()));
            }
            spins = spins.checked_sub(1)?;
            std::hint::spin_loop();
            meanwhile();
        }
    }

    /// Shows `take` the next piece, which stays if it returns `None`.
    #[inline(always)]
    pub fn read<T>(&mut self, take: impl FnOnce(Piece<'_>) -> Option<T>) -> Read<T> {
        let Some((control, body)) = self.next_slot(0) else { return Read::Empty };
        if self.rest > 0 || control.has_more() {
            return self.read_part(control, take);
        }
        let Some((frame, end)) = self.first_piece(control, body, 0) else { return Read::Corrupt };
        let Some(taken) = take(Piece::First(frame)) else { return Read::Left };
        self.at = end;
        Read::Taken(taken)
    }

    /// Like [`read`](Self::read), for a frame that it can show whole. Anything else stays. It looks again up to `spins` times.
    #[inline(always)]
    pub fn take_whole<T>(&mut self, spins: u32, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        (self.rest == 0).then_some(())?;
        let (control, body) = self.next_slot(spins)?;
        let (frame, end) = if control.has_more() {
            std::hint::cold_path();
            self.gather(control)?
        } else {
            self.first_piece(control, body, 0)?
        };
        let taken = take(frame)?;
        self.last_payload = end.bytes.wrapping_sub(self.at.bytes) as usize;
        self.at = end;
        Some(taken)
    }

    /// Reads a piece of a frame that has several.
    #[inline(never)]
    fn read_part<T>(&mut self, control: Control, take: impl FnOnce(Piece<'_>) -> Option<T>) -> Read<T> {
        let parsed = if self.rest > 0 {
            let bytes = self.data(self.at, control.len()).zip(self.rest.checked_sub(control.len()));
            bytes.map(|(bytes, rest)| (Piece::More(bytes), self.at.after(1, bytes.len()), rest))
        } else {
            let first = self.gather(control).or_else(|| self.first_of_several(control));
            first.map(|(frame, end)| (Piece::First(frame), end, frame.rest))
        };
        let Some((piece, end, rest)) = parsed else { return Read::Corrupt };
        let Some(taken) = take(piece) else { return Read::Left };
        self.at = end;
        self.rest = rest;
        Read::Taken(taken)
    }

    fn first_of_several(&self, control: Control) -> Option<(Frame<'_>, Position)> {
        let body = self.memory.slot(self.at.slots).body();
        self.first_piece(control, body, u32::from_le_bytes(std::array::from_fn(|at| body[MAX_HEADER + at])) as usize)
    }

    /// The whole of a short frame of several pieces. It fetches each while it waits for the next.
    #[inline(never)]
    fn gather(&self, control: Control) -> Option<(Frame<'_>, Position)> {
        let (first, _) = self.first_of_several(control)?;
        let piece = control.len();
        let data_len = self.memory.data_len();
        let start = self.at.start(control.restarts(), data_len);
        let len = piece + first.rest;
        (piece >= BYTES_PER_SLOT && len <= GATHERED_LEN).then_some(())?;
        let pieces = len.div_ceil(piece);
        for done in 1..pieces {
            let next = start.slots.wrapping_add(done as u32);
            let from = start.offset(data_len) + (done - 1) * piece;
            for offset in (from..from + piece).step_by(LINE) {
                self.memory.prefetch_data(offset);
            }
            self.look(next, GATHERING_LOOKS, || {})?;
        }
        Some((Frame { payload: self.data(start, len)?, rest: 0, ..first }, start.after(pieces as u32, len)))
    }

    /// The start of a frame of which `rest` bytes follow, and the position after it.
    #[inline(always)]
    fn first_piece<'a>(&'a self, control: Control, body: &'a [u8; BODY], rest: usize) -> Option<(Frame<'a>, Position)> {
        let kind = control.kind();
        let len = control.len();
        let data_len = self.memory.data_len();
        let (header, tail) = body.split_at_checked(control.header_len())?;
        if rest == 0 && len <= tail.len() {
            return Some((Frame { kind, header, payload: &tail[..len], rest }, self.at.after(1, 0)));
        }
        (len + rest <= self.memory.narrow_len() / FRAMES_PER_RING).then_some(())?;
        let start = self.at.start(control.restarts(), data_len);
        Some((Frame { kind, header, payload: self.data(start, len)?, rest }, start.after(1, len)))
    }

    #[inline(always)]
    fn data(&self, at: Position, len: usize) -> Option<&[u8]> {
        let start = at.offset(self.memory.data_len());
        self.memory.data(start..start + len)
    }

    /// Gives back what has been read, if that is a batch. Returns true if the writer must be woken.
    #[inline(always)]
    pub fn give_back(&mut self) -> bool {
        let reached = |at: u32, due: u32| at.wrapping_sub(due).cast_signed() >= 0;
        if !reached(self.at.slots, self.due.slots) && !reached(self.at.bytes, self.due.bytes) {
            return false;
        }
        std::hint::cold_path();
        self.due = self.at.after_batch(&self.memory, self.is_compact);
        // Release, with the Acquire in `Writer::look_for_room`.
        self.memory.swap_progress(self.at.to_word(), Release) & WRITER_WAITS != 0
    }
}
