//! What waits for room on the link to one peer. Every poll revisits it, so nothing waits for traffic that may never
//! come. The three queues are served in turn, so bulk data never holds up a control frame or an envelope.

use std::collections::VecDeque;
use std::ops::Range;

use estafet_btl::Rdma;

use crate::header::Header;

/// A protocol's name for one of its operations. The endpoint hands it back when there is something to do for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Op {
    /// One of that protocol's frame kinds.
    pub kind: u8,
    /// Whatever the protocol likes.
    pub id: u64,
}

pub(crate) enum Control {
    Frame(Header),
    /// The operation waits until all before it has left this process.
    WhenSent(Op),
}

/// A range of an operation's bytes that this end has to move.
pub(crate) struct Transfer {
    pub op: Op,
    pub range: Range<usize>,
    /// For all of the range. Without it, the protocol sends the bytes in frames.
    pub rdma: Option<Rdma>,
}

#[derive(Default)]
pub(crate) struct Backlog {
    pub control: VecDeque<Control>,
    /// Operations whose first frames must leave in this order.
    pub pending: VecDeque<Op>,
    pub bulk: VecDeque<Transfer>,
    /// The transport may hold staged frames.
    pub is_staged: bool,
    /// The operations that wait for those, each with the end of its frames by the transport's count.
    pub unsent: VecDeque<(u64, Op)>,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.control.is_empty() && self.pending.is_empty() && self.bulk.is_empty() && !self.is_staged
    }
}

/// How much waits in all backlogs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backlogged {
    /// Control frames.
    pub control: usize,
    /// Operations whose first frame has not left.
    pub pending: usize,
    /// Ranges of bulk data.
    pub transfers: usize,
    /// RDMA operations that have started.
    pub rdma: usize,
}
