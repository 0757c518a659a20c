//! The writing end of a ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use estafet_btl::{Full, Payload};
use estafet_sys::arch::{StreamingCopy, copy_to_shared};

use super::format::{
    BODY, BUFFERS, Buffer, COMPACT_BATCH, COMPACT_LEN, Control, LINE, Memory, Position, Trailer, WRITER_WAITS,
};

/// The writer asks for the slot this far ahead, which the reader's cache holds from the last lap.
const PREFETCH_SLOTS: u32 = 8;
/// Among short frames it also claims this many at a time with stores.
/// On AMD's processors that prefetch leaves a shared line shared, and
/// a store then waits for its line alone unless other such stores are right behind it. Between distant cores this
/// doubles the rate of short messages.
const CLAIMED_SLOTS: u32 = 8;
/// A packer fills this much at a time, to be streamed from there.
const BOUNCE_LEN: usize = 4 << 10;

/// Where a payload goes that does not fit into its slot, and with which stores.
#[derive(Clone, Copy)]
pub enum Placement {
    /// The data area, for a payload of a few lines.
    Short,
    /// The data area.
    Cached,
    /// The data area, past the caches.
    Streamed(StreamingCopy),
    /// An exchange buffer that this end owns.
    Exchange(Buffer),
}

/// The size of the pieces of a payload of `len`: two, so that the copies overlap, unless that gains less than
/// the transfer of one more slot costs.
#[inline(always)]
fn piece_for(len: usize) -> usize {
    (len / 2).clamp(16 << 10, 32 << 10).next_multiple_of(LINE)
}

/// Like [`Payload::take`], with streaming stores.
fn stream(kernel: StreamingCopy, payload: &mut Payload<'_>, into: &mut [u8]) {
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
    pub(super) memory: M,
    pub(super) at: Position,
    /// How far the reader had got when we last looked.
    pub(super) read: Position,
    /// How much of the data area it uses.
    reach: usize,
    /// From where it thinks of starting over.
    soft_reach: usize,
    /// How many of this ring's exchange buffers it has put into use.
    buffers_used: u8,
}

impl<M: Memory> Writer<M> {
    /// For fresh memory.
    pub fn new(memory: M) -> Self {
        let reach = memory.narrow_len();
        Self { memory, at: Position::default(), read: Position::default(), reach, soft_reach: reach, buffers_used: 0 }
    }

    /// Has it keep to a few pages while the reader keeps up.
    pub fn set_compact(&mut self, is_compact: bool) {
        self.soft_reach = if is_compact { COMPACT_LEN.min(self.reach) } else { self.reach };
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

    pub(crate) fn memory_mut(&mut self) -> &mut M {
        &mut self.memory
    }

    /// An exchange buffer that has never been used. Half of them wait until the ring is wide.
    pub fn fresh_buffer(&self) -> Option<Buffer> {
        (self.buffers_used < if self.is_wide() { BUFFERS } else { BUFFERS / 2 }).then_some(Buffer(self.buffers_used))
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
            return self.write_long(kind, header, payload, Placement::Short);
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
        if self.at.slots.is_multiple_of(CLAIMED_SLOTS) {
            self.claim_slots();
        }
        Ok(())
    }

    /// The same for a frame that does not fit into a slot.
    #[inline(always)]
    pub fn write_long(
        &mut self,
        kind: u8,
        header: &[u8],
        mut payload: Payload<'_>,
        placement: Placement,
    ) -> Result<(), Full> {
        let len = payload.remaining();
        let data_len = self.memory.data_len();
        let buffer = if let Placement::Exchange(buffer) = placement { Some(buffer) } else { None };
        // How far a piece takes us in the data area.
        let advance = |len| if buffer.is_some() { 0 } else { len };
        let piece = piece_for(len);
        let restarts = buffer.is_none() && self.at.offset(data_len) + len > self.soft_reach && self.restarts(len);
        let start = self.at.start(restarts, data_len);
        let end = start.after(if len <= piece { 1 } else { len.div_ceil(piece) as u32 }, advance(len));
        if !self.has_room(end) {
            self.look_for_room(end)?;
        }
        self.at = start;
        if buffer.is_some() && buffer == self.fresh_buffer() {
            self.buffers_used += 1;
        }
        let first = self.copy_piece(&mut payload, 0, piece, placement);
        let flags = if first < len { Control::MORE } else { 0 } | if restarts { Control::RESTARTS } else { 0 };
        // The reader is polling this line, so it is written last and all at once.
        self.publish(
            advance(first),
            #[inline(always)]
            |body| {
                body[..header.len()].copy_from_slice(header);
                Trailer { rest: len - first, buffer }.write(body);
                Control(Control::new(kind, header.len(), first).0 | flags)
            },
        );
        while let rest @ 1.. = payload.remaining() {
            let next = self.copy_piece(&mut payload, len - rest, piece, placement);
            self.publish(advance(next), |_| Control::new(0, 0, next));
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
            || (len + COMPACT_BATCH <= offset
                && self.look_for_room(self.at.after(0, self.memory.data_len().saturating_sub(COMPACT_BATCH))).is_ok())
    }

    #[cold]
    fn look_for_room(&mut self, end: Position) -> Result<(), Full> {
        // Acquire, with the Release in `Reader::give_back`: it has finished with what we overwrite.
        self.read = Position::from_word(self.memory.load_progress(Acquire));
        if self.has_room(end) { Ok(()) } else { Err(Full) }
    }

    #[inline(always)]
    fn copy_piece(&mut self, payload: &mut Payload<'_>, done: usize, piece: usize, placement: Placement) -> usize {
        let start = self.at.offset(self.memory.data_len());
        let len = piece.min(payload.remaining());
        let into = match placement {
            Placement::Exchange(buffer) => self.memory.buffer_mut(buffer, done..done + len),
            _ => self.memory.data_mut(start..start + len),
        };
        match (placement, payload) {
            (Placement::Streamed(kernel), payload) => stream(kernel, payload, into),
            (Placement::Cached | Placement::Exchange(_), Payload::Bytes(bytes)) => {
                copy_to_shared(bytes.split_off(..len).expect("a piece lies within its payload"), into);
            }
            (_, payload) => payload.take(into),
        }
        len
    }

    #[inline(always)]
    fn publish(&mut self, bytes: usize, fill: impl FnOnce(&mut [u8; BODY]) -> Control) {
        let at = self.at;
        let lap = Control::lap(self.at.slots, self.memory.slots());
        // Release, with the Acquire in `Reader::next_slot`.
        self.memory.fill_slot(
            at.slots,
            Release,
            #[inline(always)]
            |body| fill(body).0 | lap,
        );
        self.memory.prefetch(at.slots.wrapping_add(PREFETCH_SLOTS));
        self.at = at.after(1, bytes);
    }

    #[inline(never)]
    fn claim_slots(&mut self) {
        if self.has_room(self.at.after(CLAIMED_SLOTS, 0)) {
            for ahead in 0..CLAIMED_SLOTS {
                self.memory.claim(self.at.slots + ahead);
            }
        }
    }
}
