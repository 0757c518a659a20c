//! The requests, and the tags of all messages. Every message names its sender by its link.
//!
//! | Tag | From | Holds |
//! |---|---|---|
//! | `REQUEST` | An origin | A [`Header`], and then data of up to [`LONGEST_INLINE`] bytes |
//! | `DATA` | An origin | Longer data, right after its request |
//! | `REPLY` | A target | What has been fetched, if anything. Replies come in the order of their requests. |
//! | A [`Signal`]'s | Either | Nothing |
//!
//! A reply or a grant with a note tells of a fault, which may be that of an earlier request without a reply.
#![expect(unsafe_code)]

use estafet_btl::{PeerId, Transport};
use estafet_datatype::{Element, Layout, Region, RegionMut};
use estafet_endpoint::Endpoint;
use estafet_pml::{
    Completion, Context, Envelope, MatchInfo, Mode, Outcome, Pattern, Pml, Rank, ReceiveBuffer, RequestId, SendBuffer,
    Status, Tag,
};
use serde::{Deserialize, Serialize};

use crate::epochs::LockKind;
use crate::operation::{Fault, Place, Shape, Update};

/// Tags set these messages apart, in whatever context.
const CONTEXT: Context = Context(u32::MAX);
/// All tags lie within 2^40 above this one, far below those of any host.
const FIRST_TAG: i64 = i64::MIN + (1 << 41);
pub const REQUEST: Tag = Tag(FIRST_TAG);
pub const DATA: Tag = Tag(FIRST_TAG + 1);
pub const REPLY: Tag = Tag(FIRST_TAG + 2);

/// Data of up to this length travels in its request.
pub const LONGEST_INLINE: usize = 2 << 10;
/// A request with a layout of a few million irregular blocks.
pub const LONGEST_REQUEST: usize = 256 << 20;

/// A message without data, to one window.
#[derive(Clone, Copy, Debug)]
pub enum Signal {
    /// The target's lock is the origin's.
    Grant = 3,
    /// The target has opened an exposure epoch.
    Post,
    /// The origin has closed its access epoch.
    Complete,
}

impl Signal {
    /// For the receiver's window of that `number`.
    pub(crate) fn tag(self, number: u32) -> Tag {
        Tag(FIRST_TAG + (i64::from(number) << 8) + self as i64)
    }
}

/// What reports call a message with this tag, if it is a window's.
pub fn purpose_of(Tag(tag): Tag) -> Option<&'static str> {
    let purposes = [
        "a one-sided call",
        "a one-sided call",
        "a one-sided call",
        "MPI_Win_lock",
        "MPI_Win_post",
        "MPI_Win_complete",
    ];
    let offset = tag.checked_sub(FIRST_TAG).filter(|offset| (0..1 << 40).contains(offset))?;
    purposes.get(offset as usize % 256).copied()
}

#[derive(Serialize, Deserialize)]
pub struct WirePlace {
    offset: isize,
    /// Of bytes, or with a layout of instances.
    count: usize,
    layout: Vec<i64>,
}

impl WirePlace {
    pub fn new(place: &Place) -> Self {
        let mut words = Vec::new();
        let count = match &place.shape {
            Shape::Contiguous(len) => *len,
            Shape::Strided(count, layout) => {
                layout.encode(&mut words);
                *count
            }
        };
        Self { offset: place.offset, count, layout: words }
    }

    /// About how many bytes its layout takes in a request.
    pub fn layout_len(&self) -> usize {
        self.layout.len() * size_of::<i64>()
    }

    pub fn decode(&self) -> Option<Place> {
        let shape = match self.layout[..] {
            [] => Shape::Contiguous(self.count),
            _ => Shape::Strided(self.count, Layout::decode(&self.layout)?.into()),
        };
        Some(Place { offset: self.offset, shape })
    }
}

/// `P` is a [`WirePlace`], or a reference to one.
#[derive(Serialize, Deserialize)]
pub enum Request<P> {
    /// Of this many bytes.
    Put(P, usize),
    Get(P),
    /// Of `len` bytes, after the first `skip` of the place.
    Accumulate {
        place: P,
        skip: usize,
        len: usize,
        update: Update,
        element_len: usize,
        fetches: bool,
    },
    /// The data is the new element, and then the expected one.
    CompareAndSwap(P),
    Flush,
    /// The grant goes to the origin's window of this number.
    Lock(LockKind, u32),
    Unlock,
}

impl<P> Request<P> {
    /// The bytes that come with it, unless it is a compare-and-swap.
    pub fn data_len(&self) -> usize {
        match *self {
            Self::Accumulate { update: Update::Keep, .. } => 0,
            Self::Put(_, len) | Self::Accumulate { len, .. } => len,
            _ => 0,
        }
    }

    pub fn has_reply(&self) -> bool {
        !matches!(self, Self::Put(..) | Self::Accumulate { fetches: false, .. } | Self::Lock(..))
    }

    /// Whether its elements are whole, and of the length that its update takes.
    pub fn is_consistent(&self) -> bool {
        let &Self::Accumulate { len, update, element_len, .. } = self else { return true };
        let builtin = if let Update::Builtin(_, element) = update { Some(Element::size(element)) } else { None };
        len.checked_rem(element_len) == Some(0) && builtin.is_none_or(|size| size == element_len)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Header<P> {
    /// The target's number for it.
    pub window: u32,
    /// The origin's rank there.
    pub origin: u32,
    pub request: Request<P>,
}

impl Fault {
    pub(crate) fn to_note(self) -> u64 {
        match self {
            Self::Range(_) => 0,
            Self::Lost(rank) => u64::from(rank) << 8 | 1,
            Self::Sync(_) | Self::Argument(_) => 2,
        }
    }

    /// That of an ended request with `rank`, in a window of that `size`.
    pub fn of(status: &Status, rank: u32, size: usize) -> Option<Self> {
        match (status.outcome, status.info.data) {
            (Outcome::Done, None) => None,
            (Outcome::Done, Some(0)) => Some(Self::Range(rank)),
            (Outcome::Done, Some(note)) if note % 256 == 1 && note >> 8 < size as u64 => {
                Some(Self::Lost((note >> 8) as u32))
            }
            (Outcome::Done | Outcome::Truncated, _) => Some(Self::Argument("the target has not understood a request")),
            _ => Some(Self::Lost(rank)),
        }
    }
}

/// The layers below.
pub struct Messages<'a, T, C> {
    /// It is driven by the endpoint's polls.
    pub pml: &'a mut Pml<C>,
    /// That endpoint.
    pub endpoint: &'a mut Endpoint<T>,
}

/// A send that has not ended yet, and its bytes if they are the protocol's own.
pub struct Sending {
    pub id: RequestId,
    pub bytes: Vec<u8>,
}

impl<T: Transport, C: Completion> Messages<'_, T, C> {
    fn info(tag: Tag, fault: Option<Fault>) -> MatchInfo {
        MatchInfo { envelope: Envelope::new(CONTEXT, Rank::OF_LINK, tag), data: fault.map(Fault::to_note) }
    }

    pub(crate) fn any_request() -> Pattern {
        Pattern::new(CONTEXT, None, Some(REQUEST))
    }

    pub(crate) fn send(&mut self, to: PeerId, tag: Tag, buffer: SendBuffer, fault: Option<Fault>) -> Option<Sending> {
        let info = Self::info(tag, fault);
        if let SendBuffer::Contiguous(region) = &buffer
            && self.pml.inject(self.endpoint, to, info, region.bytes())
        {
            return None;
        }
        Some(Sending { id: self.pml.send(self.endpoint, to, info, buffer, Mode::Standard, None), bytes: Vec::new() })
    }

    /// Sends the contents of `bytes`, and takes them unless the send has ended.
    pub(crate) fn send_own(
        &mut self,
        to: PeerId,
        tag: Tag,
        bytes: &mut Vec<u8>,
        fault: Option<Fault>,
    ) -> Option<Sending> {
        // SAFETY: the result keeps the vector's memory, and its holder keeps that until the request has ended.
        let region = unsafe { Region::new(bytes.as_ptr(), bytes.len()) };
        let sending = self.send(to, tag, SendBuffer::Contiguous(region), fault)?;
        Some(Sending { bytes: std::mem::take(bytes), ..sending })
    }

    pub(crate) fn receive(&mut self, from: PeerId, tag: Tag, buffer: ReceiveBuffer) -> RequestId {
        let pattern = Pattern::new(CONTEXT, Some(Rank(from.0)), Some(tag));
        self.pml.receive(self.endpoint, Some(from), pattern, buffer, None)
    }

    /// Starts the receive of a `signal` to this rank's window of that `number`.
    pub fn expect(&mut self, from: PeerId, signal: Signal, number: u32) -> RequestId {
        self.receive(from, signal.tag(number), ReceiveBuffer::Contiguous(RegionMut::EMPTY))
    }
}

/// The contents of `bytes`, as room for a receive.
///
/// # Safety
/// The vector is left alone while the region is in use.
pub unsafe fn room_in(bytes: &mut Vec<u8>, len: usize) -> RegionMut {
    bytes.resize(len, 0);
    // SAFETY: the caller vouches for it.
    unsafe { RegionMut::new(bytes.as_mut_ptr(), len) }
}
