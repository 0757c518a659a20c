//! The state of a send, and of a matched receive, that could not be finished at once.

use std::ops::Range;

use estafet_btl::{PeerId, RegionMut, RemoteKey};

use crate::buffer::{ReceiveBuffer, SendBuffer};
use crate::envelope::MatchInfo;
use crate::pipeline::Pipeline;
use crate::status::{Outcome, RequestId, Status};

/// When a send may complete (MPI 4.1, section 3.4).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// As soon as its buffer can be reused.
    Standard,
    /// When the peer's endpoint has all of it, matched or not. MPI has no such mode, but libfabric does.
    Acknowledged,
    /// Not before a receive has matched it.
    Synchronous,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// Its first frame has not left.
    Queued,
    /// The peer has its envelope.
    Offered,
    /// As `Offered`, and a `CANCEL` has followed.
    Cancelling,
    /// The peer has asked for ranges of it.
    Matched,
    /// The peer has asked for all of it ahead of a match.
    Pulled,
    /// Its last frame has been accepted, and is still in this process.
    Flushing,
}

pub struct Sending {
    pub peer: PeerId,
    pub info: MatchInfo,
    pub buffer: SendBuffer,
    pub mode: Mode,
    pub stage: Stage,
    /// It would have been eager if there had been credit.
    pub is_starved: bool,
    /// The peer's request, once that has asked for bytes.
    pub receive: Option<RequestId>,
    /// Bytes that no `ACK` has spoken of yet.
    pub unasked: usize,
    /// Where the last range that was asked for ends.
    pub asked_through: usize,
    /// Bytes that were asked for and have not left.
    pub moving: usize,
    /// Its buffer's registration, for GET.
    pub key: Option<RemoteKey>,
}

impl Sending {
    #[inline]
    pub fn new(peer: PeerId, info: MatchInfo, buffer: SendBuffer, mode: Mode) -> Self {
        Self {
            peer,
            info,
            unasked: buffer.len(),
            buffer,
            mode,
            stage: Stage::Queued,
            is_starved: false,
            receive: None,
            asked_through: 0,
            moving: 0,
            key: None,
        }
    }

    pub fn status(&self, outcome: Outcome) -> Status {
        Status { info: self.info, len: self.buffer.len(), outcome }
    }
}

pub struct Receiving {
    pub peer: PeerId,
    pub buffer: ReceiveBuffer,
    /// What it completes with.
    pub status: Status,
    /// The peer's request.
    pub send: RequestId,
    /// Bytes that the peer has yet to deliver, and that we have yet to fetch. They are counted apart,
    /// so that nothing a peer sends can end the request under a GET.
    pub expected: usize,
    pub fetching: usize,
    /// The bytes at the start for which no method has been chosen yet. They count among those to fetch.
    pub unplanned: usize,
    /// The sender's registration, for GET.
    pub key: Option<RemoteKey>,
    pub pipeline: Pipeline,
    /// The bytes of whose arrival the transport wants to be told.
    pub timed: usize,
}

impl Receiving {
    #[inline]
    pub fn new(peer: PeerId, info: MatchInfo, len: usize, buffer: ReceiveBuffer) -> Self {
        Self {
            peer,
            status: Status::of(info, len, buffer.capacity()),
            buffer,
            send: RequestId::NONE,
            expected: 0,
            fetching: 0,
            unplanned: 0,
            key: None,
            pipeline: Pipeline::default(),
            timed: 0,
        }
    }

    /// How many bytes the buffer takes.
    pub fn wanted(&self) -> usize {
        self.status.len.min(self.buffer.capacity())
    }

    /// Where the start of this `range` of the message belongs, if the buffer is direct and reaches there.
    pub fn landing(&self, range: &Range<usize>) -> Option<RegionMut> {
        let range = range.start..range.end.min(self.buffer.capacity());
        (self.buffer.is_direct() && !range.is_empty()).then(|| self.buffer.block(range))
    }
}
