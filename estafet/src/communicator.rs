//! Sends and receives.

use std::collections::HashSet;
use std::fmt;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use estafet_engine::api::{Result, Status};
use estafet_engine::{Context, Envelope, JobId, MatchInfo, Members, Mode, Pattern, Peer, PeerId, Rank};

use crate::blocking::{Source, Target};
use crate::channel::Channel;
use crate::endpoint::Endpoint;
use crate::group::{Group, Part};
use crate::layout::Layout;
use crate::request::Request;
use crate::team::Team;

/// In place of a rank: a message from any rank will do.
///
/// When one of the ranks that a communicator names dies, such receives fail with its error, since it may have been
/// their sender. If none is pending, the next one fails. Later ones wait as usual.
pub const ANY_SOURCE: Option<usize> = None;
/// In place of a tag: any tag will do.
pub const ANY_TAG: Option<u32> = None;

/// The ranks of a job or of a [part](Self::split) of it, and a context that keeps their messages apart from those of other
/// contexts.
///
/// Every rank calls a communicator's blocking collectives in the same order, one thread at a time, and likewise starts its
/// non-blocking ones. Once a collective has failed on a rank, all later ones of that kind fail there too.
#[derive(Clone)]
pub struct Communicator {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) group: Arc<Group>,
    rank: Rank,
    size: usize,
    pub(crate) context: Context,
    /// Its entry of the group's teams.
    pub(crate) team: OnceLock<Arc<Team>>,
    pub(crate) inbound: Channel,
    outbound: Channel,
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {}, context {})", self.rank(), self.size(), self.context.0)
    }
}

impl Communicator {
    pub(crate) fn new(endpoint: Arc<Endpoint>) -> Self {
        let place = endpoint.job().place();
        let group = Arc::new(Group::new(&place.job, place.size, Vec::new()));
        let rank = Rank(place.rank as u32);
        let size = place.size;
        let team = OnceLock::new();
        Self {
            endpoint,
            group,
            rank,
            size,
            context: Context(0),
            team,
            inbound: Channel::WORLD,
            outbound: Channel::WORLD,
        }
    }

    /// The one of a `part` of these ranks, in which this is `rank`.
    pub(crate) fn of_part(&self, part: Part, rank: usize) -> Self {
        let inbound = part.inbound;
        let size = part.members.len();
        let all =
            Self { rank: Rank(rank as u32), size, ..self.to(Group::of_part(&self.group.job, part), inbound, inbound) };
        all.declare_group();
        all
    }

    /// Has the deaths of other ranks than its own leave its receives alone.
    pub(crate) fn declare_group(&self) {
        let job = JobId::of(&self.group.job);
        let ranks = self
            .group
            .part
            .as_ref()
            .map(|part| HashSet::<u32>::from_iter(part.members.iter().map(|it| it.rank_in_job)));
        let is_member = Box::new(move |peer: &Peer| {
            peer.member().is_some_and(|it| it.job == job && ranks.as_ref().is_none_or(|ranks| ranks.contains(&it.rank)))
        });
        self.endpoint.engine.declare_group(self.inbound.scope(), Members { is_member, watched: Vec::new() });
    }

    pub(crate) fn on(&self, channel: Channel) -> Self {
        Self { inbound: channel, outbound: channel, ..self.clone() }
    }

    pub(crate) fn to(&self, group: Group, inbound: Channel, outbound: Channel) -> Self {
        Self { group: Arc::new(group), team: OnceLock::new(), inbound, outbound, ..self.clone() }
    }

    pub(crate) fn privately(&self) -> Self {
        Self { inbound: self.inbound.private(), outbound: self.outbound.private(), ..self.clone() }
    }

    /// This process's number in its job or its part, from zero.
    pub fn rank(&self) -> usize {
        self.rank.0 as usize
    }

    /// The number of ranks there.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The number of ranks that operations can name. Those of a [`Connection`](crate::Connection) are the other job's.
    pub fn remote_size(&self) -> usize {
        self.group.size()
    }

    /// The same ranks in another context. A message is received only in the context in which it was sent.
    pub fn with_context(&self, context: u32) -> Self {
        Self { context: Context(context), team: OnceLock::new(), ..self.clone() }
    }

    /// Sends `data`, and returns when it can be reused. A long message waits for its receive.
    #[inline]
    pub fn send<T: Pod>(&self, to: usize, tag: u32, data: &[T]) -> Result<()> {
        let (peer, info) = self.address(to, tag)?;
        let bytes = cast_slice(data);
        if self.endpoint.engine.inject(peer, info, bytes) {
            return Ok(());
        }
        self.endpoint.send(peer, info, Source::Bytes(bytes), Mode::Standard)
    }

    /// Like [`send`](Self::send), and returns only when a receive has matched the message.
    pub fn ssend<T: Pod>(&self, to: usize, tag: u32, data: &[T]) -> Result<()> {
        let (peer, info) = self.address(to, tag)?;
        self.endpoint.send(peer, info, Source::Bytes(cast_slice(data)), Mode::Synchronous)
    }

    /// Sends `parts`, one after another, as one message.
    pub fn send_vectored(&self, to: usize, tag: u32, parts: &[IoSlice<'_>]) -> Result<()> {
        let (peer, info) = self.address(to, tag)?;
        self.endpoint.send(peer, info, Source::Vectored(parts), Mode::Standard)
    }

    /// Sends the elements of `data` that `layout` names.
    pub fn send_strided<T: Pod>(&self, to: usize, tag: u32, data: &[T], layout: &Layout<T>) -> Result<()> {
        let (peer, info) = self.address(to, tag)?;
        self.endpoint.send(peer, info, Source::Strided(cast_slice(data), layout.within(data.len())), Mode::Standard)
    }

    /// Sends `len` bytes that `pack` produces: each call fills its slice with the next of them.
    ///
    /// `pack` runs on any thread that uses Estafet, and must not use Estafet itself.
    pub fn send_packed(&self, to: usize, tag: u32, len: usize, mut pack: impl FnMut(&mut [u8]) + Send) -> Result<()> {
        let (peer, info) = self.address(to, tag)?;
        self.endpoint.send(peer, info, Source::Packer(len, &mut pack), Mode::Standard)
    }

    /// Receives a message into the start of `into`. `from` is a rank or [`ANY_SOURCE`], and `tag` a tag or [`ANY_TAG`].
    #[inline]
    pub fn recv<T: Pod>(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
        into: &mut [T],
    ) -> Result<Status> {
        let (peer, pattern) = self.pattern(from.into(), tag.into())?;
        self.endpoint.receive(peer, pattern, Target::Bytes(cast_slice_mut(into)))
    }

    /// Receives a message into `parts`, one after another.
    pub fn recv_vectored(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
        parts: &mut [IoSliceMut<'_>],
    ) -> Result<Status> {
        let (peer, pattern) = self.pattern(from.into(), tag.into())?;
        self.endpoint.receive(peer, pattern, Target::Vectored(parts.iter_mut().map(|part| &mut **part).collect()))
    }

    /// Receives a message into the elements of `into` that `layout` names.
    pub fn recv_strided<T: Pod>(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
        into: &mut [T],
        layout: &Layout<T>,
    ) -> Result<Status> {
        let (peer, pattern) = self.pattern(from.into(), tag.into())?;
        let layout = layout.within(into.len());
        self.endpoint.receive(peer, pattern, Target::Strided(cast_slice_mut(into), layout))
    }

    /// Receives up to `capacity` bytes through `unpack`: each call gives it the next of them.
    ///
    /// `unpack` runs on any thread that uses Estafet, and must not use Estafet itself.
    pub fn recv_unpacked(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
        capacity: usize,
        mut unpack: impl FnMut(&[u8]) + Send,
    ) -> Result<Status> {
        let (peer, pattern) = self.pattern(from.into(), tag.into())?;
        self.endpoint.receive(peer, pattern, Target::Unpacker(capacity, &mut unpack))
    }

    /// Sends `data` and receives into `into` at the same time, so that ranks may call it on each other.
    pub fn sendrecv<T: Pod, U: Pod>(
        &self,
        to: usize,
        send_tag: u32,
        data: &[T],
        from: impl Into<Option<usize>>,
        receive_tag: impl Into<Option<u32>>,
        into: &mut [U],
    ) -> Result<Status> {
        let (to, info) = self.address(to, send_tag)?;
        let (from, pattern) = self.pattern(from.into(), receive_tag.into())?;
        self.endpoint.exchange(to, info, cast_slice(data), from, pattern, cast_slice_mut(into))
    }

    /// Starts a [`send`](Self::send).
    pub fn isend<T: Pod + Send>(&self, to: usize, tag: u32, data: Vec<T>) -> Result<Request<T>> {
        let (peer, info) = self.address(to, tag)?;
        Ok(Request::send(&self.endpoint, peer, info, data, None, Mode::Standard))
    }

    /// Starts an [`ssend`](Self::ssend).
    pub fn issend<T: Pod + Send>(&self, to: usize, tag: u32, data: Vec<T>) -> Result<Request<T>> {
        let (peer, info) = self.address(to, tag)?;
        Ok(Request::send(&self.endpoint, peer, info, data, None, Mode::Synchronous))
    }

    /// Starts a [`recv`](Self::recv) into the elements that `into` has. Its length does not change.
    pub fn irecv<T: Pod + Send>(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
        into: Vec<T>,
    ) -> Result<Request<T>> {
        let (peer, pattern) = self.pattern(from.into(), tag.into())?;
        Ok(Request::receive(&self.endpoint, peer, pattern, into, None))
    }

    /// Starts a [`send_strided`](Self::send_strided).
    pub fn isend_strided<T: Pod + Send>(
        &self,
        to: usize,
        tag: u32,
        data: Vec<T>,
        layout: &Layout<T>,
    ) -> Result<Request<T>> {
        let (peer, info) = self.address(to, tag)?;
        Ok(Request::send(&self.endpoint, peer, info, data, Some(layout), Mode::Standard))
    }

    /// Starts a [`recv_strided`](Self::recv_strided).
    pub fn irecv_strided<T: Pod + Send>(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
        into: Vec<T>,
        layout: &Layout<T>,
    ) -> Result<Request<T>> {
        let (peer, pattern) = self.pattern(from.into(), tag.into())?;
        Ok(Request::receive(&self.endpoint, peer, pattern, into, Some(layout)))
    }

    /// Moves messages and runs callbacks, a bounded number of each, without waiting. Says whether there were any.
    pub fn progress(&self) -> bool {
        self.endpoint.engine.poll()
    }

    /// For an event loop of your own: what becomes readable, after [`arm`](Self::arm), when there is work to do.
    /// Watch it level-triggered, from one thread, and never read it.
    ///
    /// ```
    /// use rustix::event::{PollFd, PollFlags, poll};
    /// let world = estafet::init().unwrap();
    /// let (tell, told) = std::sync::mpsc::channel();
    /// world.irecv(0, 1, vec![0u8]).unwrap().on_completion(move |result| tell.send(result).unwrap());
    /// world.send(0, 1, &[7u8]).unwrap();
    ///
    /// let mut watched = [PollFd::from_borrowed_fd(world.descriptor().unwrap(), PollFlags::IN)];
    /// let received = loop {
    ///     world.progress();
    ///     if let Ok(result) = told.try_recv() {
    ///         break result.unwrap().0;
    ///     }
    ///     poll(&mut watched, world.arm().map(|longest| longest.try_into().unwrap()).as_ref()).unwrap();
    /// };
    /// assert_eq!(received, [7]);
    /// ```
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.endpoint.engine.descriptor()
    }

    /// Call it before each sleep on the [`descriptor`](Self::descriptor), and [`progress`](Self::progress) after.
    /// Returns the longest that the sleep may last, which is zero if there is work already.
    #[must_use]
    pub fn arm(&self) -> Option<Duration> {
        self.endpoint.engine.arm()
    }

    /// Ends that sleep, or else the next, from any thread.
    pub fn wake(&self) {
        self.endpoint.engine.wake();
    }

    #[inline]
    fn address(&self, to: usize, tag: u32) -> Result<(PeerId, MatchInfo)> {
        let peer = self.group.peer(&self.endpoint, to)?;
        let channel = self.group.part.as_ref().map_or(self.outbound, |part| Channel::of_part(part.members[to].number));
        Ok((peer, Envelope::new(self.context, self.rank, channel.tag(tag)).into()))
    }

    #[inline]
    pub(crate) fn pattern(&self, from: Option<usize>, tag: Option<u32>) -> Result<(Option<PeerId>, Pattern)> {
        let peer = from.map(|rank| self.group.peer(&self.endpoint, rank)).transpose()?;
        let source = from.map(|rank| Rank(rank as u32));
        let ignore = if tag.is_some() { 0 } else { u32::MAX.into() };
        Ok((peer, Pattern::ignoring(self.context, source, self.inbound.tag(tag.unwrap_or(0)), ignore)))
    }
}
