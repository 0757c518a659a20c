//! One direction of a link's frames. They arrive in order and in pieces, and a fault takes the youngest.

use std::collections::VecDeque;

use fastrand::Rng;

use crate::{Flow, Frame, PeerId, Sink};

struct QueuedFrame {
    kind: u8,
    header: Vec<u8>,
    payload: Vec<u8>,
    /// How much of the payload has been delivered, once the frame has begun.
    delivered: Option<usize>,
    /// How many more bytes it had before it was torn.
    missing: usize,
}

#[derive(Default)]
pub struct Channel {
    frames: VecDeque<QueuedFrame>,
    /// The sink has been given all that there is of a torn frame.
    is_truncated: bool,
    /// The sink has been shown a frame.
    pub has_delivered: bool,
}

impl Channel {
    pub fn len(&self) -> usize {
        self.frames.len()
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn is_mid_frame(&self) -> bool {
        self.is_truncated || self.frames.front().is_some_and(|frame| frame.delivered.is_some())
    }

    pub fn push(&mut self, kind: u8, header: &[u8], payload: Vec<u8>) {
        self.frames.push_back(QueuedFrame { kind, header: header.to_vec(), payload, delivered: None, missing: 0 });
    }

    /// Drops all but the oldest `kept` frames.
    pub fn truncate(&mut self, kept: usize) {
        self.is_truncated |= kept == 0 && self.is_mid_frame();
        self.frames.truncate(kept);
    }

    /// Drops some of the end of the youngest frame, if it has payload to come.
    pub fn tear(&mut self, rng: &mut Rng) {
        let Some(QueuedFrame { payload, delivered, missing, .. }) = self.frames.back_mut() else { return };
        let least = delivered.map_or(0, |delivered| delivered + 1);
        if least < payload.len() {
            let kept = rng.usize(least..payload.len());
            *missing += payload.len() - kept;
            payload.truncate(kept);
        }
    }

    /// Shows `take` the next frame, if it is whole and has not begun.
    pub fn take_whole<T>(&mut self, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        let next = self.frames.front().filter(|frame| frame.delivered.is_none() && frame.missing == 0)?;
        self.has_delivered = true;
        let taken = take(Frame { kind: next.kind, header: &next.header, payload: &next.payload, rest: 0 })?;
        self.frames.pop_front();
        Some(taken)
    }

    /// Offers `sink` a piece of the oldest frame, which must exist.
    pub fn deliver(&mut self, peer: PeerId, rng: &mut Rng, sink: &mut impl Sink) -> Flow {
        self.has_delivered = true;
        let QueuedFrame { kind, header, payload, delivered, missing } = &mut self.frames[0];
        let left = &payload[delivered.unwrap_or(0)..];
        let least = usize::from(delivered.is_some());
        let mut piece = if rng.bool() { left } else { &left[..rng.usize(least..=left.len())] };
        let flow = if delivered.is_none() {
            sink.frame(peer, Frame { kind: *kind, header, payload: piece, rest: left.len() - piece.len() + *missing })
        } else if let Some(landing) = rng.bool().then(|| sink.landing(peer)).flatten() {
            piece = &piece[..piece.len().min(landing.capacity())];
            landing.write(0, piece);
            sink.landed(peer, piece.len());
            Flow::Continue
        } else {
            sink.more(peer, piece)
        };
        if flow != Flow::Leave && *delivered.insert(delivered.unwrap_or(0) + piece.len()) == payload.len() {
            self.is_truncated = *missing > 0;
            self.frames.pop_front();
        }
        flow
    }
}
