//! The writing end of a ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use estafet_btl::{Full, MAX_HEADER, Payload};
use estafet_sys::arch::StreamingCopy;

use super::format::{BODY, COMPACT_BATCH, COMPACT_LEN, Control, LINE, Memory, Position, WRITER_WAITS};

/// The writer asks for the slot this far ahead, which the reader's cache holds from the last lap.
const PREFETCH_SLOTS: u32 = 8;
/// Among short frames it also claims this many at a time with stores.
/// On AMD's processors that prefetch leaves a shared line shared, and
/// a store then waits for its line alone unless other such stores are right behind it. Between distant cores this
/// doubles the rate of short messages.
const CLAIMED_SLOTS: u32 = 8;
/// A packer fills this much at a time, to be streamed from there.
const BOUNCE_LEN: usize = 4 << 10;

/// The size of the pieces of a payload of `len`: small enough to overlap, large enough to copy fast.
#[inline(always)]
fn piece_for(len: usize, streams: bool) -> usize {
    // Each piece that is streamed ends with a fence.
    (len / 8).clamp(if streams { 4 << 10 } else { 2 << 10 }, 16 << 10).next_multiple_of(LINE)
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
}

impl<M: Memory> Writer<M> {
    /// For fresh memory.
    pub fn new(memory: M) -> Self {
        let reach = memory.narrow_len();
        Self { memory, at: Position::default(), read: Position::default(), reach, soft_reach: reach }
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
        if self.at.slots.is_multiple_of(CLAIMED_SLOTS) {
            self.claim_slots();
        }
        Ok(())
    }

    /// The same for a frame that does not fit into a slot, streamed by `kernel` if there is one.
    #[inline(always)]
    pub fn write_long(
        &mut self,
        kind: u8,
        header: &[u8],
        mut payload: Payload<'_>,
        kernel: Option<StreamingCopy>,
    ) -> Result<(), Full> {
        let len = payload.remaining();
        let data_len = self.memory.data_len();
        let piece = piece_for(len, kernel.is_some());
        let restarts = self.at.offset(data_len) + len > self.soft_reach && self.restarts(len);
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
    fn copy_piece(&mut self, payload: &mut Payload<'_>, piece: usize, kernel: Option<StreamingCopy>) -> usize {
        let start = self.at.offset(self.memory.data_len());
        let len = piece.min(payload.remaining());
        let into = self.memory.data_mut(start..start + len);
        match kernel {
            Some(kernel) => stream(kernel, payload, into),
            None => payload.take(into),
        }
        len
    }

    #[inline(always)]
    fn publish(&mut self, bytes: usize, fill: impl FnOnce(&mut [u8; BODY]) -> Control) {
        let at = self.at;
        let lap = Control::lap(self.at.slots, self.memory.slots());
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

    #[inline(never)]
    fn claim_slots(&mut self) {
        if self.has_room(self.at.after(CLAIMED_SLOTS, 0)) {
            for ahead in 0..CLAIMED_SLOTS {
                self.memory.claim(self.at.slots + ahead);
            }
        }
    }
}
