//! What is to be written to one socket.

use std::ops::Range;

use estafet_btl::{Payload, Region, RemoteKey};
use rustix::io::Errno;

use crate::buffers::{Buffer, Buffers, LINE};
use crate::socket::Socket;
use crate::wire::{self, PREFIX_LEN};

/// Staged bytes, and in their midst perhaps one chunk of a PUT, which is written from where it lies.
#[derive(Default)]
pub struct Outbound {
    stage: Buffer,
    /// How many bytes have left the stage, since the link began.
    written: u64,
    /// What is left of the chunk, and how many staged bytes go before it.
    chunk: Option<(Region, usize)>,
    /// The socket has no room, and will say when it has.
    pub blocked: bool,
    /// The socket will never have room. Reading it tells why.
    pub broken: bool,
}

/// Whether the kernel may keep a last, part-filled segment for a write that is sure to follow soon.
#[derive(Clone, Copy, PartialEq)]
pub enum Then {
    More,
    Push,
}

impl Outbound {
    #[inline(always)]
    pub fn staged(&self) -> usize {
        self.stage.len()
    }

    /// The same, counted from the start of the link.
    pub fn staged_range(&self) -> Range<u64> {
        self.written..self.written + self.staged() as u64
    }

    pub fn has_chunk(&self) -> bool {
        self.chunk.is_some()
    }

    /// Whether there is a chunk, and no frame after it.
    pub fn ends_with_chunk(&self) -> bool {
        self.chunk.is_some_and(|(_, before)| before == self.staged())
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.stage.is_empty() && self.chunk.is_none()
    }

    /// Stages a whole record.
    #[inline(always)]
    pub fn stage(&mut self, buffers: &mut Buffers, kind: u8, header: &[u8], mut payload: Payload<'_>) {
        self.begin(buffers, wire::prefix(kind, header.len(), 0, payload.remaining()), header);
        let stage = &mut self.stage.bytes;
        if let Payload::Bytes(bytes) = payload {
            return stage.extend_from_slice(bytes);
        }
        let start = stage.len();
        stage.resize(start + payload.remaining(), 0);
        payload.take(&mut stage[start..]);
    }

    /// Writes what is staged and then a record, whose payload is copied only as far as there is no
    /// room for it. There is no chunk. After [`Then::More`], something remains to be flushed.
    pub fn write_record(
        &mut self,
        socket: &Socket,
        buffers: &mut Buffers,
        head: (u8, &[u8]),
        payload: &[u8],
        then: Then,
    ) {
        self.begin_padded(buffers, head, payload);
        let offered = &payload[..payload.len() - usize::from(then == Then::More)];
        let written = self.write_with(socket, offered, then);
        self.stage.bytes.extend_from_slice(&payload[written..]);
        buffers.release(&mut self.stage);
    }

    /// Queues a `PUT`. There is no other chunk.
    pub fn begin_put(&mut self, buffers: &mut Buffers, chunk: Region, at: RemoteKey) {
        self.begin_padded(buffers, (wire::PUT, &wire::put_header(at)), chunk.bytes());
        self.chunk = Some((chunk, self.staged()));
    }

    /// Writes all that there is, as far as the socket allows.
    #[inline]
    pub fn write(&mut self, socket: &Socket, buffers: &mut Buffers, then: Then) {
        self.write_with(socket, &[], then);
        buffers.release(&mut self.stage);
    }

    #[inline(always)]
    fn begin(&mut self, buffers: &mut Buffers, prefix: [u8; PREFIX_LEN], header: &[u8]) {
        buffers.acquire(&mut self.stage);
        self.stage.bytes.extend_from_slice(&prefix);
        self.stage.bytes.extend_from_slice(header);
    }

    /// An idle socket copies a write to the start of a page. The padding puts the payload past the
    /// first cache line there, at the offset that it has in its own.
    fn begin_padded(&mut self, buffers: &mut Buffers, (kind, header): (u8, &[u8]), payload: &[u8]) {
        let unpadded = self.staged() + PREFIX_LEN + header.len();
        let past_first = LINE.saturating_sub(unpadded);
        let padding = past_first + payload.as_ptr().addr().wrapping_sub(unpadded + past_first) % LINE;
        self.begin(buffers, wire::prefix(kind, header.len(), padding, payload.len()), header);
        self.stage.bytes.extend(std::iter::repeat_n(0, padding));
    }

    /// Returns how much of `tail` it has written. There is no `tail` while there is a chunk.
    #[inline]
    fn write_with(&mut self, socket: &Socket, tail: &[u8], then: Then) -> usize {
        let staged = self.stage.queued();
        let parts = match &self.chunk {
            Some((chunk, before)) => [&staged[..*before], chunk.bytes(), &staged[*before..]],
            None => [staged, tail, &[]],
        };
        let [before, middle, after] = parts.map(<[u8]>::len);
        let result = socket.write(&parts, then == Then::More);
        let len = result.unwrap_or(0);
        self.blocked = len < before + middle + after;
        if result.is_err_and(|error| error != Errno::AGAIN) {
            self.broken = true;
            socket.end();
        }
        let of_middle = len.saturating_sub(before).min(middle);
        let rest = |(chunk, _): (Region, _)| (chunk.part(of_middle..middle), before.saturating_sub(len));
        self.chunk = self.chunk.filter(|_| of_middle < middle).map(rest);
        self.stage.consume(len - of_middle);
        self.written += (len - of_middle) as u64;
        self.stage.compact();
        of_middle
    }
}
