//! The reading end of a ring.

use std::sync::atomic::Ordering::{Acquire, Release};

use estafet_btl::Frame;
use estafet_sys::arch::prefetch_for_read;

use super::format::{
    BODY, BUFFERS, Buffer, Control, FRAMES_PER_RING, LINE, Memory, Position, Slot, Trailer, WRITER_WAITS,
};

/// A spinning reader keeps asking for up to this much of the data area, so that a short payload
/// comes with its slot and not after it. Between distant cores that saves a fifth at 256 bytes.
const PREFETCH_LEN: usize = 8 * LINE;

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

/// A place in the ring, and in the payload of a frame.
#[derive(Clone, Copy)]
struct Cursor {
    at: Position,
    /// The exchange buffer that the frame lies in, and how far it has been read.
    buffer: Option<(Buffer, usize)>,
}

/// The frame of a slot that holds all of it.
#[inline(always)]
fn inline_frame(control: Control, body: &[u8; BODY]) -> Option<Frame<'_>> {
    let (header, payload) = body.get(..control.header_len() + control.len())?.split_at(control.header_len());
    (!control.has_more()).then_some(Frame { kind: control.kind(), header, payload, rest: 0 })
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
    /// The exchange buffer of the current frame, and how far it has been read.
    buffer: Option<(Buffer, usize)>,
    /// The exchange buffers that have been read, the latest last.
    owned: Vec<Buffer>,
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
            buffer: None,
            owned: Vec::with_capacity(2 * usize::from(BUFFERS)),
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

    pub(crate) fn memory_mut(&mut self) -> &mut M {
        &mut self.memory
    }

    /// The exchange buffers that this end has gained by reading, the latest last. The reverse ring's writer takes them.
    #[inline]
    pub fn owned_buffers(&mut self) -> &mut Vec<Buffer> {
        &mut self.owned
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
    fn next_slot(&self, mut spins: u32) -> Option<(Control, &[u8; BODY])> {
        let slot = self.memory.slot(self.at.slots);
        let lap = Control::lap(self.at.slots, self.memory.slots());
        loop {
            // Acquire, with the Release in `Writer::publish`.
            let control = slot.load_control(Acquire);
            if control & 1 == lap {
                return Some((Control(control), slot.body()));
            }
            spins = spins.checked_sub(1)?;
            std::hint::spin_loop();
            if self.last_payload <= PREFETCH_LEN {
                let next = self.at.offset(self.memory.data_len());
                for offset in (0..self.last_payload).step_by(LINE) {
                    self.memory.prefetch_data(next + offset);
                }
            }
        }
    }

    /// Shows `take` the next piece, which stays if it returns `None`.
    #[inline(always)]
    pub fn read<T>(&mut self, take: impl FnOnce(Piece<'_>) -> Option<T>) -> Read<T> {
        let Some((control, body)) = self.next_slot(0) else { return Read::Empty };
        let Some(frame) = inline_frame(control, body).filter(|_| self.rest == 0) else {
            return self.read_part(control, take);
        };
        let Some(taken) = take(Piece::First(frame)) else { return Read::Left };
        self.at = self.at.after(1, 0);
        Read::Taken(taken)
    }

    /// Like [`read`](Self::read), for a frame in one piece. Anything else stays. It looks again up to `spins` times.
    #[inline(always)]
    pub fn take_whole<T>(&mut self, spins: u32, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        (self.rest == 0).then_some(())?;
        let (control, body) = self.next_slot(spins).filter(|(control, _)| !control.has_more())?;
        let (frame, after) = self.first_piece(control, body)?;
        let taken = take(frame)?;
        self.last_payload = after.at.bytes.wrapping_sub(self.at.bytes) as usize;
        self.end_frame(after);
        Some(taken)
    }

    #[inline(always)]
    fn end_frame(&mut self, after: Cursor) {
        self.at = after.at;
        if let Some((buffer, _)) = after.buffer {
            self.owned.push(buffer);
        }
    }

    /// Reads a piece whose bytes lie outside its slot.
    #[inline(never)]
    fn read_part<T>(&mut self, control: Control, take: impl FnOnce(Piece<'_>) -> Option<T>) -> Read<T> {
        let parsed = if self.rest > 0 {
            let bytes = self.bytes(Cursor { at: self.at, buffer: self.buffer }, control.len());
            bytes
                .zip(self.rest.checked_sub(control.len()))
                .map(|((bytes, after), rest)| (Piece::More(bytes), after, rest))
        } else {
            let first = self.first_piece(control, self.memory.slot(self.at.slots).body());
            first.map(|(frame, after)| (Piece::First(frame), after, frame.rest))
        };
        let Some((piece, after, rest)) = parsed else { return Read::Corrupt };
        if rest > 0 {
            // If the writer is ahead, the next slot arrives during this copy.
            prefetch_for_read(self.memory.slot(after.at.slots));
        }
        let Some(taken) = take(piece) else { return Read::Left };
        self.rest = rest;
        self.buffer = after.buffer;
        self.end_frame(Cursor { buffer: after.buffer.filter(|_| rest == 0), ..after });
        Read::Taken(taken)
    }

    /// The start of a frame, and where that leaves us.
    #[inline(always)]
    fn first_piece<'a>(&'a self, control: Control, body: &'a [u8; BODY]) -> Option<(Frame<'a>, Cursor)> {
        let kind = control.kind();
        let len = control.len();
        if let Some(frame) = inline_frame(control, body) {
            return Some((frame, Cursor { at: self.at.after(1, 0), buffer: None }));
        }
        let header = body.get(..control.header_len())?;
        let Trailer { rest, buffer } = Trailer::read(body);
        let is_ours = buffer.is_some_and(|buffer| self.owned.contains(&buffer));
        let fits = len + rest <= self.memory.narrow_len() / FRAMES_PER_RING;
        (fits && !is_ours && control.has_more() == (rest > 0)).then_some(())?;
        let (payload, after) = self.bytes(self.start(control, buffer), len)?;
        Some((Frame { kind, header, payload, rest }, after))
    }

    /// Where the payload of the next frame begins.
    #[inline(always)]
    fn start(&self, control: Control, buffer: Option<Buffer>) -> Cursor {
        Cursor {
            at: self.at.start(control.restarts(), self.memory.data_len()),
            buffer: buffer.map(|buffer| (buffer, 0)),
        }
    }

    /// The `len` bytes at `from`, which one slot has published, and where they leave us.
    #[inline(always)]
    fn bytes(&self, from: Cursor, len: usize) -> Option<(&[u8], Cursor)> {
        let span = |start| start..start + len;
        Some(match from.buffer {
            Some((buffer, done)) => {
                let after = Cursor { at: from.at.after(1, 0), buffer: Some((buffer, done + len)) };
                (self.memory.buffer(buffer, span(done))?, after)
            }
            None => {
                let bytes = self.memory.data(span(from.at.offset(self.memory.data_len())))?;
                (bytes, Cursor { at: from.at.after(1, len), buffer: None })
            }
        })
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
