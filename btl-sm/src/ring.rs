//! The ring that carries frames one way between two processes.
//!
//! It has *slots* of one cache line, and a *data area*. A slot is a control word and 60 bytes,
//! which hold a frame's header and, if it fits, the payload. The reader polls the next slot's
//! control word, so a small message is one line, published by one store. A control word is never
//! payload, and every lap rewrites it, so one bit tells new from old.
//!
//! A longer payload lies in the data area, after the last one or at the start. It is published in
//! pieces, a slot each, so that the two copies overlap.
//!
//! At first the writer uses only the *narrow* start of the data area. Going through all of it
//! doubles the speed between near cores: a line has then left the reader's own cache by the time
//! that the writer wants it again. Ranks that share CPUs are *frugal* instead: they start over
//! early, since fresh pages and cold lines cost them more.
//!
//! The reader gives back room in batches, through a *progress* word that the writer reads only
//! when it has run out.

use std::ops::Range;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use estafet_btl::{Frame, Full, MAX_HEADER, Payload};

use crate::Kernel;

#[cfg(test)]
mod tests;

/// The size of a slot, and the unit of the data area.
pub const LINE: usize = 64;
/// What a slot holds beside its control word.
pub const BODY: usize = LINE - size_of::<u32>();
/// There is one slot for this many bytes of the narrow data area.
pub const BYTES_PER_SLOT: usize = 256;
/// No frame's payload is more than this fraction of the narrow data area. With what may be skipped at the
/// end and what the reader has not yet given back, it still fits into a ring that has been read.
pub const FRAMES_PER_RING: usize = 4;
/// The reader gives back this fraction of the ring at a time.
const BATCHES: u32 = 8;
/// The writer asks for the slot this far ahead, which the reader's cache holds from the last lap.
const PREFETCH_SLOTS: u32 = 8;
/// A spinning reader keeps asking for up to this much of the data area, so that a short payload
/// comes with its slot and not after it. Between distant cores that saves a fifth at 256 bytes.
const PREFETCH_LINES: usize = 8;
/// A frame of up to this size is shown whole, if each piece comes within this many looks. Taking it
/// in pieces costs its sink more than the overlap saves.
const GATHERED_LEN: usize = 8 << 10;
const GATHERING_LOOKS: u32 = 64;
/// A packer fills this much at a time, to be streamed from there.
const BOUNCE_LEN: usize = 4 << 10;
/// A frugal writer starts over from here on, if the reader is at most a frugal batch behind.
const FRUGAL_LEN: usize = 12 << 10;
const FRUGAL_BATCH: usize = 4 << 10;
/// In the progress word: the writer sleeps until it changes. Byte counts leave this bit free.
const WRITER_WAITS: u64 = 1 << 32;

/// What a ring is made of. Slot numbers wrap round.
pub trait Memory {
    /// The size of the data area, a power of two.
    fn data_len(&self) -> usize;
    /// The number of slots, a power of two.
    fn slots(&self) -> u32;
    /// How much of the data area is used at first.
    #[inline(always)]
    fn narrow_len(&self) -> usize {
        self.slots() as usize * BYTES_PER_SLOT
    }
    /// A slot to read.
    fn slot(&self, slot: u32) -> &impl Slot;
    /// Has `fill` write a free slot's bytes, and then stores the control word that it returns.
    fn fill_slot(&mut self, slot: u32, order: Ordering, fill: impl FnOnce(&mut [u8; BODY]) -> u32);
    /// Reads the progress word.
    fn load_progress(&self, order: Ordering) -> u64;
    /// Replaces the progress word.
    fn swap_progress(&self, progress: u64, order: Ordering) -> u64;
    /// Sets bits in the progress word.
    fn or_progress(&self, bits: u64, order: Ordering) -> u64;
    /// Published bytes of the data area, if `range` lies within it.
    fn data(&self, range: Range<usize>) -> Option<&[u8]>;
    /// Free bytes of the data area.
    fn data_mut(&mut self, range: Range<usize>) -> &mut [u8];
    /// Hints that a slot will be written soon.
    fn prefetch(&self, _slot: u32) {}
    /// Hints that a line of the data area will be read soon.
    fn prefetch_data(&self, _offset: usize) {}
}

/// The reader's view of a slot.
pub trait Slot {
    /// Reads its control word.
    fn load_control(&self, order: Ordering) -> u32;
    /// Its bytes, once that has shown it to be published.
    fn body(&self) -> &[u8; BODY];
}

/// From the low bit: lap (1), more pieces follow (1), kind (4), header length (6), payload at the
/// start of the data area (1), payload length (19).
#[derive(Clone, Copy)]
struct Control(u32);

impl Control {
    const MORE: u32 = 2;
    const RESTARTS: u32 = 1 << 12;

    #[inline(always)]
    fn new(kind: u8, header_len: usize, len: usize) -> Self {
        Self(u32::from(kind) << 2 | (header_len as u32) << 6 | (len as u32) << 13)
    }

    /// The lap bit of the slot at `position`. It starts at 1, since fresh memory is zero.
    #[inline(always)]
    fn lap(position: u32, slots: u32) -> u32 {
        u32::from(position & slots == 0)
    }

    #[inline(always)]
    fn kind(self) -> u8 {
        (self.0 >> 2 & 0xf) as u8
    }

    #[inline(always)]
    fn header_len(self) -> usize {
        (self.0 >> 6 & 0x3f) as usize
    }

    #[inline(always)]
    fn len(self) -> usize {
        (self.0 >> 13) as usize
    }

    #[inline(always)]
    fn restarts(self) -> bool {
        self.0 & Self::RESTARTS != 0
    }

    /// The body then ends with the number of bytes that follow.
    #[inline(always)]
    fn has_more(self) -> bool {
        self.0 & Self::MORE != 0
    }
}

/// Counts of slots and of bytes, which wrap.
#[derive(Clone, Copy, Default, PartialEq)]
struct Position {
    slots: u32,
    bytes: u32,
}

impl Position {
    fn to_word(self) -> u64 {
        u64::from(self.slots) | u64::from(self.bytes) << 32
    }

    fn from_word(word: u64) -> Self {
        Self { slots: word as u32, bytes: ((word & !WRITER_WAITS) >> 32) as u32 }
    }

    fn after_batch(self, memory: &impl Memory, is_frugal: bool) -> Self {
        let bytes = memory.narrow_len() / BATCHES as usize;
        self.after(memory.slots() / BATCHES, if is_frugal { bytes.min(FRUGAL_BATCH) } else { bytes })
    }

    /// Where a payload lies: here, or if it `restarts`, at the start of the data area.
    #[inline(always)]
    fn start(self, restarts: bool, data_len: usize) -> Self {
        if restarts { self.after(0, data_len - self.offset(data_len)) } else { self }
    }

    #[inline(always)]
    fn offset(self, data_len: usize) -> usize {
        self.bytes as usize & (data_len - 1)
    }

    #[inline(always)]
    fn after(self, slots: u32, bytes: usize) -> Self {
        Self {
            slots: self.slots.wrapping_add(slots),
            bytes: self.bytes.wrapping_add(bytes.next_multiple_of(LINE) as u32),
        }
    }
}

/// The size of the pieces of a payload of `len`: small enough to overlap, large enough to copy fast.
#[inline(always)]
fn piece_for(len: usize, streams: bool) -> usize {
    // Each piece that is streamed ends with a fence.
    (len / 8).clamp(if streams { 4 << 10 } else { 2 << 10 }, 16 << 10).next_multiple_of(LINE)
}

/// Like [`Payload::take`], with streaming stores.
fn stream(kernel: Kernel, payload: &mut Payload<'_>, into: &mut [u8]) {
    if let Payload::Bytes(bytes) = payload {
        return kernel.copy(bytes.split_off(..into.len()).expect("a piece lies within its payload"), into);
    }
    let mut bounce = [0; BOUNCE_LEN];
    for into in into.chunks_mut(BOUNCE_LEN) {
        payload.take(&mut bounce[..into.len()]);
        kernel.copy(&bounce[..into.len()], into);
    }
}

/// The writing end.
pub struct Writer<M> {
    memory: M,
    at: Position,
    /// How far the reader had got when we last looked.
    read: Position,
    /// How much of the data area it uses.
    reach: usize,
    /// From where it thinks of starting over.
    soft_reach: usize,
}

impl<M: Memory> Writer<M> {
    /// For fresh memory.
    pub fn new(memory: M) -> Self {
        let reach = memory.narrow_len();
        Self { memory, at: Position::default(), read: Position::default(), reach, soft_reach: reach }
    }

    /// Has it keep to a few pages while the reader keeps up.
    pub fn set_frugal(&mut self, is_frugal: bool) {
        self.soft_reach = if is_frugal { FRUGAL_LEN.min(self.reach) } else { self.reach };
    }

    /// Whether it uses more than it did at first.
    pub fn is_wide(&self) -> bool {
        self.reach > self.memory.narrow_len()
    }

    /// Uses the whole data area from now on. Says whether that is a change.
    #[inline(always)]
    pub fn widen(&mut self) -> bool {
        self.soft_reach = self.memory.data_len();
        std::mem::replace(&mut self.reach, self.memory.data_len()) != self.reach
    }

    /// What it writes to.
    #[inline(always)]
    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// Changes with every frame.
    pub fn position(&self) -> u32 {
        self.at.slots
    }

    /// Publishes a whole frame, or does nothing.
    #[inline(always)]
    pub fn write(&mut self, kind: u8, header: &[u8], mut payload: Payload<'_>) -> Result<(), Full> {
        let len = payload.remaining();
        if header.len() + len > BODY {
            return self.write_long(kind, header, payload, None);
        }
        if self.at.slots.wrapping_sub(self.read.slots) >= self.memory.slots() {
            self.look_for_room(self.at.after(1, 0))?;
        }
        self.publish(
            0,
            #[inline(always)]
            |body| {
                let (head, tail) = body.split_at_mut(header.len());
                payload.take(&mut tail[..len]);
                head.copy_from_slice(header);
                Control::new(kind, header.len(), len)
            },
        );
        Ok(())
    }

    /// The same for a frame that does not fit into a slot, streamed by `kernel` if there is one.
    #[inline(always)]
    pub fn write_long(
        &mut self,
        kind: u8,
        header: &[u8],
        mut payload: Payload<'_>,
        kernel: Option<Kernel>,
    ) -> Result<(), Full> {
        let (len, data_len) = (payload.remaining(), self.memory.data_len());
        let (piece, restarts) =
            (piece_for(len, kernel.is_some()), self.at.offset(data_len) + len > self.soft_reach && self.restarts(len));
        let start = self.at.start(restarts, data_len);
        let end = start.after(if len <= piece { 1 } else { len.div_ceil(piece) as u32 }, len);
        if !self.has_room(end) {
            self.look_for_room(end)?;
        }
        self.at = start;
        let first = self.copy_piece(&mut payload, piece, kernel);
        let flags = if first < len { Control::MORE } else { 0 } | if restarts { Control::RESTARTS } else { 0 };
        // The reader is polling this line, so it is written last and all at once.
        self.publish(
            first,
            #[inline(always)]
            |body| {
                body[..header.len()].copy_from_slice(header);
                body[MAX_HEADER..].copy_from_slice(&((len - first) as u32).to_le_bytes());
                Control(Control::new(kind, header.len(), first).0 | flags)
            },
        );
        while payload.remaining() > 0 {
            let next = self.copy_piece(&mut payload, piece, kernel);
            self.publish(next, |_| Control::new(0, 0, next));
        }
        Ok(())
    }

    /// Asks to be woken when there is more room. Returns false if there is already.
    pub fn await_room(&mut self) -> bool {
        // Relaxed: it and the swap in `Reader::give_back` change one word, so one sees the other.
        Position::from_word(self.memory.or_progress(WRITER_WAITS, Relaxed)) == self.read
    }

    #[inline(always)]
    fn has_room(&self, end: Position) -> bool {
        end.slots.wrapping_sub(self.read.slots) <= self.memory.slots()
            && end.bytes.wrapping_sub(self.read.bytes) as usize <= self.memory.data_len()
    }

    #[cold]
    fn restarts(&mut self, len: usize) -> bool {
        let offset = self.at.offset(self.memory.data_len());
        offset + len > self.reach
            || (len + FRUGAL_BATCH <= offset
                && self.look_for_room(self.at.after(0, self.memory.data_len().saturating_sub(FRUGAL_BATCH))).is_ok())
    }

    #[cold]
    fn look_for_room(&mut self, end: Position) -> Result<(), Full> {
        // Acquire, with the Release in `Reader::give_back`: it has finished with what we overwrite.
        self.read = Position::from_word(self.memory.load_progress(Acquire));
        if self.has_room(end) { Ok(()) } else { Err(Full) }
    }

    #[inline(always)]
    fn copy_piece(&mut self, payload: &mut Payload<'_>, piece: usize, kernel: Option<Kernel>) -> usize {
        let (start, len) = (self.at.offset(self.memory.data_len()), piece.min(payload.remaining()));
        let into = self.memory.data_mut(start..start + len);
        match kernel {
            Some(kernel) => stream(kernel, payload, into),
            None => payload.take(into),
        }
        len
    }

    #[inline(always)]
    fn publish(&mut self, bytes: usize, fill: impl FnOnce(&mut [u8; BODY]) -> Control) {
        let (at, lap) = (self.at, Control::lap(self.at.slots, self.memory.slots()));
        // Release, with the Acquire in `Reader::look`.
        self.memory.fill_slot(
            at.slots,
            Release,
            #[inline(always)]
            |body| fill(body).0 | lap,
        );
        self.memory.prefetch(at.slots.wrapping_add(PREFETCH_SLOTS));
        self.at = at.after(1, bytes);
    }
}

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
    at: Position,
    /// When either count gets here, what has been read is given back.
    due: Position,
    /// What is still to come of the current frame.
    rest: usize,
    /// How much of the data area the last whole frame took. The next is likely to take the same.
    last_payload: usize,
    is_frugal: bool,
}

impl<M: Memory> Reader<M> {
    /// For memory that has not been read from.
    pub fn new(memory: M) -> Self {
        Self {
            at: Position::default(),
            due: Position::default().after_batch(&memory, false),
            rest: 0,
            last_payload: 0,
            is_frugal: false,
            memory,
        }
    }

    /// Has it give back room in the small batches that a frugal writer looks for.
    pub fn set_frugal(&mut self, is_frugal: bool) {
        (self.is_frugal, self.due) = (is_frugal, self.at);
    }

    /// What it reads from.
    pub fn memory(&self) -> &M {
        &self.memory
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
        let (next, expected_lines) = (self.at.offset(self.memory.data_len()), self.last_payload / LINE);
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
        let (slot, lap) = (self.memory.slot(at), Control::lap(at, self.memory.slots()));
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
        (self.at, self.rest) = (end, rest);
        Read::Taken(taken)
    }

    fn first_of_several(&self, control: Control) -> Option<(Frame<'_>, Position)> {
        let body = self.memory.slot(self.at.slots).body();
        self.first_piece(control, body, u32::from_le_bytes(std::array::from_fn(|at| body[MAX_HEADER + at])) as usize)
    }

    /// The whole of a short frame of several pieces. It fetches each while it waits for the next.
    #[inline(never)]
    fn gather(&self, control: Control) -> Option<(Frame<'_>, Position)> {
        let ((first, _), piece, data_len) = (self.first_of_several(control)?, control.len(), self.memory.data_len());
        let (start, len) = (self.at.start(control.restarts(), data_len), piece + first.rest);
        (piece >= BYTES_PER_SLOT && len <= GATHERED_LEN).then_some(())?;
        let pieces = len.div_ceil(piece);
        for done in 1..pieces {
            let (next, from) = (start.slots.wrapping_add(done as u32), start.offset(data_len) + (done - 1) * piece);
            (from..from + piece).step_by(LINE).for_each(|offset| self.memory.prefetch_data(offset));
            self.look(next, GATHERING_LOOKS, || {})?;
        }
        Some((Frame { payload: self.data(start, len)?, rest: 0, ..first }, start.after(pieces as u32, len)))
    }

    /// The start of a frame of which `rest` bytes follow, and the position after it.
    #[inline(always)]
    fn first_piece<'a>(&'a self, control: Control, body: &'a [u8; BODY], rest: usize) -> Option<(Frame<'a>, Position)> {
        let (kind, len, data_len) = (control.kind(), control.len(), self.memory.data_len());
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
        self.due = self.at.after_batch(&self.memory, self.is_frugal);
        // Release, with the Acquire in `Writer::look_for_room`.
        self.memory.swap_progress(self.at.to_word(), Release) & WRITER_WAITS != 0
    }
}
