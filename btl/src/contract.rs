//! The contract between an endpoint and a transport.
//!
//! A transport gives each peer one reliable, ordered channel of *frames*, and may offer RDMA beside
//! it. Nothing blocks. What happens to a peer reaches the [`Sink`] in this order:
//!
//! ```text
//!   connected, then any number of (frame, more*) and rdma_done, then lost
//! ```
//!
//! A peer that cannot be reached is `lost` without having been `connected`.

use std::ops::Range;

use estafet_datatype::{Region, RegionMut};
use estafet_progress::Armed;

use crate::address::{Address, Identity};
use crate::failure::Failure;

/// The longest header of a frame, in bytes.
pub const MAX_HEADER: usize = 56;
/// Frame kinds are below this.
pub const KINDS: u8 = 16;

/// An endpoint's number for one of its peers. They are handed out densely, from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub u32);

impl PeerId {
    /// For use as an index.
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What a link can carry, in bytes.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Limits {
    /// The longest message to send before it has been matched. A frame can hold this much.
    pub eager: usize,
    /// The payload of each frame of a long message. At least 1.
    pub fragment: usize,
    /// The most that one RDMA operation should move, and that is registered for one PUT. At least 1.
    pub rdma: usize,
    /// A frame that has been accepted may still be [staged](Transport::staged) in this process.
    pub stages: bool,
    /// [`Transport::inject`] may be called.
    #[doc(hidden)]
    pub injects: bool,
}

impl Limits {
    /// With these fields.
    pub const fn new(eager: usize, fragment: usize, rdma: usize) -> Self {
        Self { eager, fragment, rdma, stages: false, injects: true }
    }

    /// The same, for a link that stages frames.
    pub const fn staging(self) -> Self {
        Self { stages: true, injects: false, ..self }
    }

    /// The same, for a link that stages frames, but none that are injected.
    #[doc(hidden)]
    pub const fn staging_unless_injected(self) -> Self {
        Self { stages: true, injects: true, ..self }
    }
}

/// Produces a message's bytes in order.
pub trait Pack: Send {
    /// Fills all of `into` with the next bytes.
    fn pack(&mut self, into: &mut [u8]);
}

/// What follows a frame's header.
pub enum Payload<'a> {
    /// These bytes.
    Bytes(&'a [u8]),
    /// This many bytes from a packer, which is left alone if the frame is not accepted.
    Packed(usize, &'a mut dyn Pack),
}

impl Payload<'_> {
    /// No payload.
    pub const NONE: Self = Self::Bytes(&[]);

    /// The number of bytes not yet taken.
    #[inline(always)]
    pub fn remaining(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Packed(len, _) => *len,
        }
    }

    /// Takes the next `into.len()` bytes.
    #[inline(always)]
    pub fn take(&mut self, into: &mut [u8]) {
        match self {
            Self::Bytes(bytes) => {
                let (next, rest) = bytes.split_at(into.len());
                estafet_datatype::copy(next, into);
                *bytes = rest;
            }
            Self::Packed(len, packer) => {
                *len -= into.len();
                packer.pack(into);
            }
        }
    }

    /// Takes all that remains.
    #[cfg(any(test, feature = "testing"))]
    pub(crate) fn into_vec(mut self) -> Vec<u8> {
        let mut bytes = vec![0; self.remaining()];
        self.take(&mut bytes);
        bytes
    }
}

/// The start of a frame, borrowed from the transport. It will gain no field.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    /// Below [`KINDS`]. It means nothing to the transport.
    pub kind: u8,
    /// The whole header.
    pub header: &'a [u8],
    /// As much of the payload as has arrived.
    pub payload: &'a [u8],
    /// How many more bytes of payload will come, through [`Sink::more`] or [`Sink::landing`].
    pub rest: usize,
}

/// Back-pressure: nothing was sent. Try again after a poll; an armed transport wakes for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Full;

/// What a sink wants after being offered bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// They were taken.
    Continue,
    /// They were taken, and this peer's later frames are best left for the next poll.
    Stop,
    /// They were not taken: offer them again in the next poll.
    Leave,
}

/// What a peer needs to reach registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteKey {
    /// Where the bytes start, as the transport counts.
    pub address: u64,
    /// The transport's name for the registration.
    pub key: u64,
}

impl RemoteKey {
    /// The key to the bytes from `offset` on.
    pub fn at(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_add(offset as u64), ..self }
    }
}

/// Memory to register.
#[derive(Clone, Copy, Debug)]
pub enum Exposed {
    /// For the peer to GET from.
    Readable(Region),
    /// For the peer to PUT into.
    Writable(RegionMut),
}

/// One RDMA operation. The local region gives its length.
#[derive(Clone, Copy, Debug)]
pub enum Rdma {
    /// Read the peer's memory.
    Get(RegionMut, RemoteKey),
    /// Write the peer's memory. A frame sent after it has completed arrives after its bytes.
    Put(Region, RemoteKey),
}

impl Rdma {
    /// How many bytes it moves.
    #[expect(clippy::len_without_is_empty, reason = "no empty operation is started")]
    pub fn len(&self) -> usize {
        match self {
            Self::Get(into, _) => into.capacity(),
            Self::Put(from, _) => from.bytes().len(),
        }
    }

    /// The operation that moves only this `range` of them.
    pub fn part(self, range: Range<usize>) -> Self {
        let start = range.start;
        match self {
            Self::Get(into, key) => Self::Get(into.part(range), key.at(start)),
            Self::Put(from, key) => Self::Put(from.part(range), key.at(start)),
        }
    }
}

/// What became of an [`Rdma`] operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Started {
    /// The bytes have moved.
    Done,
    /// [`Sink::rdma_done`] will tell, unless the peer is lost first.
    Pending,
    /// Back-pressure, as with [`Full`].
    Full,
    /// It cannot be done: copy those bytes through frames.
    Refused,
}

/// A transport's proposal for moving a matched message. The default is to copy it all through frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Split {
    /// The receiver should GET this many bytes at the end.
    pub get: usize,
    /// The sender should PUT the others.
    pub put: bool,
    /// The transport wants to hear when the message has [arrived](Transport::arrived).
    pub is_timed: bool,
    /// The GET is to go in growing steps from the end, and the transport is to be asked again after each.
    #[doc(hidden)]
    pub is_provisional: bool,
}

impl Split {
    /// One that is not timed.
    pub const fn new(get: usize, put: bool) -> Self {
        Self { get, put, is_timed: false, is_provisional: false }
    }

    /// The same, but timed.
    pub const fn timed(self) -> Self {
        Self { is_timed: true, ..self }
    }

    /// A GET of all `len` bytes, unless the transport changes its mind on the way.
    #[doc(hidden)]
    pub const fn provisional_get(len: usize) -> Self {
        Self { is_provisional: true, ..Self::new(len, false) }
    }
}

/// What a transport has pinned, and how its registration cache has fared. Only the built-in ones have that cache.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pinning {
    /// Registrations that the cache had.
    pub hits: u64,
    /// Those that it had not.
    pub misses: u64,
    /// Those that it has ended to make room.
    pub evictions: u64,
    /// Those that could not be made.
    pub refusals: u64,
    /// What is pinned now, the transport's own queues included.
    pub bytes: u64,
}

impl std::iter::Sum for Pinning {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, it| Self {
            hits: sum.hits + it.hits,
            misses: sum.misses + it.misses,
            evictions: sum.evictions + it.evictions,
            refusals: sum.refusals + it.refusals,
            bytes: sum.bytes + it.bytes,
        })
    }
}

/// Moves bytes. Every `peer` has been passed to `connect`, or was named by [`Sink::connected`], and is not lost.
///
/// # Safety
/// A [`Region`] or [`RegionMut`] is a user's buffer, and has no lifetime. The buffer goes back to its user as soon as the
/// transport reports that it has done with it, and frames are trusted to come from the peer. So a transport must:
///
/// - let nothing touch a region after its registration, its RDMA operation or its [landing](Sink::landing) has ended,
///   or its peer has been reported lost, and nothing write one from two threads at once;
/// - tell the sink only of its own peers and tickets, and give it frames exactly as they were sent.
#[expect(unsafe_code)]
pub unsafe trait Transport {
    /// Connects to a peer, once. It may be connecting to us too. An error stands for [`Sink::lost`].
    fn connect(&mut self, peer: PeerId, address: &Address) -> Result<(), Failure>;

    /// Accepts a whole frame for a connected peer, or nothing. The payload is within the link's [`Limits`].
    /// The frame may be *staged* until a flush or a poll, or for a few milliseconds.
    fn send(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: Payload<'_>) -> Result<(), Full>;

    /// Like `send`, but it refuses a frame that it would stage.
    #[doc(hidden)]
    #[inline(always)]
    fn inject(&mut self, peer: PeerId, kind: u8, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        self.send(peer, kind, header, payload)
    }

    /// Sends on what is staged.
    #[inline(always)]
    fn flush(&mut self) {}

    /// For a link whose [`Limits`] say that it stages: which of the bytes, or frames, that it has accepted for `peer`
    /// would be lost if this process ended now. They are counted from the start of the link.
    /// A send completes only when its frames have left this range.
    fn staged(&mut self, peer: PeerId) -> Range<u64> {
        let _ = peer;
        0..0
    }

    /// Flushes, and hands `sink` a bounded share of what has happened. Says whether there was anything.
    fn poll(&mut self, sink: &mut impl Sink) -> bool
    where
        Self: Sized;

    /// A fast path past `poll`: shows `take` the next frame from `peer`, if all of it is there.
    /// If there is none, it may look again up to `spins` times. The frame stays if `take` returns `None`.
    /// Only the built-in transports are asked.
    #[doc(hidden)]
    #[inline(always)]
    fn take_next<T>(&mut self, peer: PeerId, spins: u32, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T>
    where
        Self: Sized,
    {
        let _ = (peer, spins, take);
        None
    }

    /// Whether a message of `len` contiguous bytes should be registered before it is matched, for `peer` to GET.
    fn is_worth_offering(&mut self, peer: PeerId, len: usize) -> bool {
        let _ = (peer, len);
        true
    }

    /// How best to move `len` contiguous bytes from `peer` to here.
    fn split(&mut self, peer: PeerId, len: usize) -> Split {
        let _ = (peer, len);
        Split::default()
    }

    /// All `len` bytes of a message whose split is timed are here.
    fn arrived(&mut self, peer: PeerId, len: usize) {
        let _ = (peer, len);
    }

    /// Lets `peer` reach `memory` until it is deregistered. `None` is no error: frames will do.
    fn register(&mut self, peer: PeerId, memory: Exposed) -> Option<RemoteKey> {
        let _ = (peer, memory);
        None
    }

    /// Ends a registration. Its peer may be lost.
    fn deregister(&mut self, peer: PeerId, key: RemoteKey) {
        let _ = (peer, key);
    }

    /// Starts `operation`. `ticket` comes back if it completes later.
    fn rdma(&mut self, peer: PeerId, operation: Rdma, ticket: usize) -> Started {
        let _ = (peer, operation, ticket);
        Started::Refused
    }

    /// Completes, as an [`Rdma`] operation does, when the bytes of every completed PUT to `peer` are in its memory.
    /// After [`Started::Refused`], the caller finds that out by a round trip of frames.
    fn flush_rdma(&mut self, peer: PeerId, ticket: usize) -> Started {
        let _ = (peer, ticket);
        Started::Refused
    }

    /// Says that a thread has begun to poll without pause, or has stopped.
    #[inline(always)]
    fn set_waiting(&mut self, waiting: bool) {
        let _ = waiting;
    }

    /// Has `peer` handle the frames that have been sent to it soon, even if its program is outside the library.
    fn wake(&mut self, peer: PeerId) {
        let _ = peer;
    }

    /// Somebody waits for `peer`. A transport that closes idle connections must now find out whether it still lives.
    #[doc(hidden)]
    fn check_liveness(&mut self, peer: PeerId) {
        let _ = peer;
    }

    /// Does periodic work, such as looking for peers that have died. It is called about twice a second, before a poll.
    fn tick(&mut self) {}

    /// A few words on the link to `peer`, such as its address, for `btl_base_verbose`. It may have just been lost.
    fn describe(&mut self, peer: PeerId) -> String {
        let _ = peer;
        String::new()
    }

    /// For the counters.
    #[doc(hidden)]
    fn pinning(&self) -> Pinning {
        Pinning::default()
    }

    /// Gives up on a connected peer. It delivers no more frames, and is `lost` with `failure` in due course.
    fn sever(&mut self, peer: PeerId, failure: Failure);

    /// Asks for the transport's descriptor to fire when a poll, or a refused send, could succeed.
    fn arm(&mut self) -> Armed;

    /// Undoes `arm`.
    fn disarm(&mut self);

    /// Tells the peers that we leave in good order. Nothing is registered or pending, and later polls
    /// find nothing. While it returns a peer, frames to that one would be lost with us: call it again.
    fn close(&mut self) -> Option<PeerId>;
}

/// Takes what a transport has to report. It cannot call back into the transport.
pub trait Sink {
    /// A link is up, perhaps one that only the peer has asked for. Returns that peer's number, or `None`
    /// to have the link dropped: the peer is lost, or another transport serves it.
    fn connected(&mut self, identity: Identity, name: &str, limits: Limits) -> Option<PeerId>;

    /// A frame begins.
    fn frame(&mut self, peer: PeerId, frame: Frame<'_>) -> Flow;

    /// The next bytes of the payload of `peer`'s current frame.
    fn more(&mut self, peer: PeerId, bytes: &[u8]) -> Flow;

    /// Where those next bytes belong, for a transport that can put them there itself. The region
    /// is good until the next call about this peer. With `None`, use `more`.
    fn landing(&mut self, peer: PeerId) -> Option<RegionMut>;

    /// The first `len` bytes of the landing have been written.
    fn landed(&mut self, peer: PeerId, len: usize);

    /// A pending operation has ended. If it did not succeed, that counts as [`Started::Refused`].
    fn rdma_done(&mut self, ticket: usize, succeeded: bool);

    /// `peer` is gone for good. All that it sent has been delivered, and neither it nor the
    /// transport will touch our memory on its behalf again.
    fn lost(&mut self, peer: PeerId, failure: Failure);
}
