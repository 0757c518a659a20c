//! The suite that every transport runs: `conformance_suite!(expression that makes a Pair)`.

use std::time::{Duration, Instant};

use estafet_progress::{ServiceThread, TICK};

use crate::{
    Address, Armed, Exposed, Failure, FailureKind, Flow, Frame, Identity, KINDS, Limits, MAX_HEADER, Pack, Payload,
    PeerId, Rdma, Region, RegionMut, Sink, Started, Transport,
};

/// Declares the tests. With `looped:` in front, only those that one endpoint can run against itself.
#[macro_export]
macro_rules! conformance_suite {
    (looped: $pair:expr) => {
        $crate::conformance_suite!(@each $pair;
            frames_of_every_size_arrive_whole_and_in_order
            a_full_link_refuses_cleanly_and_recovers
            a_frame_that_is_left_comes_again
            a_waiting_frame_forbids_sleep
            rdma_moves_exactly_the_bytes_named
            a_severed_peer_is_lost_with_the_reason_given
        );
    };
    (@each $pair:expr; $($case:ident)*) => {
        $(#[test] fn $case() { $crate::conformance::$case($pair) })*
    };
    ($pair:expr) => {
        $crate::conformance_suite!(looped: $pair);
        $crate::conformance_suite!(@each $pair;
            crossing_connects_make_one_link
            a_close_comes_after_the_last_frame
            a_death_comes_after_the_last_frame
            a_connect_to_nobody_fails
        );
    };
}

const WATCHDOG: Duration = Duration::from_secs(30);
/// Each end knows the other by this number.
const PEER: PeerId = PeerId(0);

/// A frame's kind, header and payload.
type Whole = (u8, Vec<u8>, Vec<u8>);

/// A sink that writes everything down, and checks the order of events.
#[derive(Default)]
struct Record {
    link: Option<(Identity, Limits)>,
    frames: Vec<Whole>,
    rest: usize,
    leave: bool,
    rdma_done: Option<(usize, bool)>,
    lost: Option<Failure>,
}

impl Sink for Record {
    fn connected(&mut self, identity: Identity, _: &str, limits: Limits) -> Option<PeerId> {
        assert!(self.link.replace((identity, limits)).is_none(), "connected twice");
        Some(PEER)
    }

    fn frame(&mut self, _: PeerId, frame: Frame<'_>) -> Flow {
        assert!(self.link.is_some() && self.lost.is_none() && self.rest == 0);
        if self.leave {
            return Flow::Leave;
        }
        self.frames.push((frame.kind, frame.header.to_vec(), frame.payload.to_vec()));
        self.rest = frame.rest;
        Flow::Continue
    }

    fn more(&mut self, _: PeerId, bytes: &[u8]) -> Flow {
        self.rest -= bytes.len();
        self.frames.last_mut().expect("a frame has begun").2.extend(bytes);
        Flow::Continue
    }

    fn landing(&mut self, _: PeerId) -> Option<RegionMut> {
        None
    }

    fn landed(&mut self, _: PeerId, _: usize) {
        unreachable!("no landing was given");
    }

    fn rdma_done(&mut self, ticket: usize, succeeded: bool) {
        self.rdma_done = Some((ticket, succeeded));
    }

    fn lost(&mut self, _: PeerId, failure: Failure) {
        assert!(self.lost.replace(failure).is_none(), "lost twice");
    }
}

struct End<T> {
    transport: T,
    address: Address,
    record: Record,
    service: Option<ServiceThread>,
    last_tick: Instant,
    has_put: bool,
    has_get: bool,
}

impl<T> End<T> {
    fn new((transport, address): (T, Address)) -> Self {
        let last_tick = Instant::now();
        Self { transport, address, record: Record::default(), service: None, last_tick, has_put: true, has_get: true }
    }
}

/// A sender and a receiver that have not met. Dropping a transport is its death.
pub struct Pair<T>(Vec<End<T>>);

impl<T: Transport> Pair<T> {
    /// Two endpoints.
    pub fn new(sender: (T, Address), receiver: (T, Address)) -> Self {
        Self([sender, receiver].map(End::new).into())
    }

    /// One endpoint in both roles.
    pub fn looped(transport: T, address: Address) -> Self {
        Self(vec![End::new((transport, address))])
    }

    /// Gives each end a service thread, which ends with it.
    pub fn with_services(mut self, services: [ServiceThread; 2]) -> Self {
        for (end, service) in self.0.iter_mut().zip(services) {
            end.service = Some(service);
        }
        self
    }

    /// Says that the transport's RDMA is PUT alone.
    pub fn without_get(mut self) -> Self {
        for end in &mut self.0 {
            end.has_get = false;
        }
        self
    }

    /// Says that the transport has no RDMA.
    pub fn without_rdma(mut self) -> Self {
        for end in &mut self.0 {
            end.has_put = false;
        }
        self.without_get()
    }

    fn sender(&mut self) -> &mut End<T> {
        &mut self.0[0]
    }

    fn receiver(&mut self) -> &mut End<T> {
        self.0.last_mut().expect("one end is left")
    }

    fn poll(&mut self) {
        for end in &mut self.0 {
            if end.last_tick.elapsed() >= TICK {
                end.last_tick = Instant::now();
                end.transport.tick();
            }
            end.transport.poll(&mut end.record);
        }
    }

    fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let began = Instant::now();
        while !done(self) {
            assert!(began.elapsed() < WATCHDOG, "stuck");
            self.poll();
        }
    }

    fn start_connect(&mut self, from: usize, to: &Address) {
        self.0[from].transport.connect(PEER, to).expect("the peer is in reach");
    }

    /// Only the sender knows its peer, so the receiver accepts an unknown one.
    fn connect(&mut self) -> Limits {
        let to = self.receiver().address.clone();
        self.start_connect(0, &to);
        self.until(|pair| pair.0.iter().all(|end| end.record.link.is_some()));
        assert_eq!(self.receiver().record.link.map(|link| link.0), Some(self.sender().address.token.identity()));
        self.sender().record.link.expect("it is up").1
    }

    fn try_send(&mut self, (kind, header, payload): &Whole) -> bool {
        let mut packer = Packer(payload);
        let packed = kind % 2 == 1;
        let body = if packed { Payload::Packed(payload.len(), &mut packer) } else { Payload::Bytes(payload) };
        let sent = self.sender().transport.send(PEER, *kind, header, body).is_ok();
        assert_eq!(packer.0.len(), if sent && packed { 0 } else { payload.len() });
        sent
    }

    fn send(&mut self, frame: &Whole) {
        self.until(|pair| pair.try_send(frame));
    }

    fn expect(&mut self, frames: &[Whole]) {
        self.until(|pair| pair.receiver().record.frames.len() >= frames.len() && pair.receiver().record.rest == 0);
        assert!(self.receiver().record.frames == frames, "the frames differ");
    }

    fn loss(&mut self, end: usize) -> Failure {
        self.until(|pair| pair.0[end].record.lost.is_some());
        self.0[end].record.lost.clone().expect("it is lost")
    }
}

struct Packer<'a>(&'a [u8]);

impl Pack for Packer<'_> {
    fn pack(&mut self, into: &mut [u8]) {
        into.copy_from_slice(self.0.split_off(..into.len()).expect("no more is asked for than there is"));
    }
}

fn noise(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

fn frame(n: usize, len: usize) -> Whole {
    (n as u8 % KINDS, noise(!n, n % (MAX_HEADER + 1)), noise(n, len))
}

/// Every short length and long ones up to the limit, some taken by the short cut.
pub fn frames_of_every_size_arrive_whole_and_in_order<T: Transport>(mut pair: Pair<T>) {
    let limits = pair.connect();
    let longest = limits.eager.max(limits.fragment);
    let lengths = (0..3000).map(|n| n % 130).chain((0..=200).map(|n| longest * n / 200));
    let frames: Vec<_> = lengths.enumerate().map(|(n, len)| frame(n, len)).collect();
    for frame in &frames {
        pair.send(frame);
        let End { transport, record, .. } = pair.receiver();
        let take = |frame: Frame<'_>| (frame.kind < 4).then(|| (frame.rest, record.frame(PEER, frame)));
        if let Some((rest, _)) = transport.take_next(PEER, 0, take) {
            assert_eq!(rest, 0);
        }
    }
    pair.expect(&frames);
}

/// A sender that outruns its receiver is told so, and loses nothing.
pub fn a_full_link_refuses_cleanly_and_recovers<T: Transport>(mut pair: Pair<T>) {
    let limits = pair.connect();
    let mut sent = Vec::new();
    for len in [0, limits.fragment, 100] {
        while pair.try_send(&frame(sent.len(), len)) {
            sent.push(frame(sent.len(), len));
            assert!(sent.len() < 1 << 20, "the link never fills");
        }
        sent.push(frame(sent.len(), len));
        pair.send(&sent[sent.len() - 1]);
        pair.expect(&sent);
    }
}

/// [`Flow::Leave`] consumes nothing.
pub fn a_frame_that_is_left_comes_again<T: Transport>(mut pair: Pair<T>) {
    pair.connect();
    pair.receiver().record.leave = true;
    pair.send(&frame(1, 200));
    for _ in 0..100 {
        pair.poll();
    }
    pair.receiver().record.leave = false;
    pair.expect(&[frame(1, 200)]);
}

/// Arming does not overlook what has arrived already.
pub fn a_waiting_frame_forbids_sleep<T: Transport>(mut pair: Pair<T>) {
    pair.connect();
    let mut sent = Vec::new();
    for n in 0..3 {
        for _ in 0..n {
            pair.receiver().transport.arm();
            pair.receiver().transport.disarm();
        }
        sent.push(frame(n, 8));
        pair.send(&sent[n]);
        pair.sender().transport.flush();
        let began = Instant::now();
        // It may be on its way at first.
        while (pair.receiver().transport.arm(), pair.receiver().transport.disarm()).0 != Armed::Busy {
            assert!(began.elapsed() < WATCHDOG, "it would sleep on a frame");
        }
        pair.expect(&sent);
    }
}

/// PUT and GET, as far as the transport has them, at an offset.
#[expect(unsafe_code)]
pub fn rdma_moves_exactly_the_bytes_named<T: Transport>(mut pair: Pair<T>) {
    const LEN: usize = 100_000;
    pair.connect();
    for put in [true, false] {
        let source = noise(7, LEN);
        let mut target = vec![0; LEN];
        // SAFETY: both vectors are left alone until the operation has ended.
        let (from, into) = unsafe { (Region::new(source.as_ptr(), LEN), RegionMut::new(target.as_mut_ptr(), LEN)) };
        let exposed = if put { Exposed::Writable(into) } else { Exposed::Readable(from) };
        let key = pair.receiver().transport.register(PEER, exposed);
        assert_eq!(key.is_some(), if put { pair.receiver().has_put } else { pair.receiver().has_get });
        let Some(key) = key else { continue };
        let range = 13..LEN - 17;
        let operation = if put {
            Rdma::Put(from.part(range.clone()), key.at(13))
        } else {
            Rdma::Get(into.part(range.clone()), key.at(13))
        };
        let mut started = Started::Full;
        pair.until(|pair| {
            started = pair.sender().transport.rdma(PEER, operation, 5);
            started != Started::Full
        });
        assert_ne!(started, Started::Refused);
        pair.until(|pair| started == Started::Done || pair.sender().record.rdma_done.take() == Some((5, true)));
        // Only a frame that follows it shows that a PUT has arrived.
        pair.send(&frame(1, 0));
        pair.expect(&[frame(1, 0)]);
        pair.receiver().record.frames.clear();
        pair.receiver().transport.deregister(PEER, key);
        assert!(target[range.clone()] == source[range.clone()]);
        assert!(target[..range.start].iter().chain(&target[range.end..]).all(|&byte| byte == 0));
    }
}

/// For a transport whose keys confine a peer: RDMA in the wrong direction, or one byte beyond either
/// end, moves nothing. Returns how the offender's link ends each time.
#[expect(unsafe_code)]
pub fn access_violations<T: Transport>(pair: impl Fn() -> Pair<T>) -> [Failure; 4] {
    const LEN: usize = 100;
    [(true, false, 0), (false, true, 0), (true, true, 1), (false, false, usize::MAX)].map(|(writable, put, offset)| {
        let mut ours = noise(1, LEN);
        let mut theirs = noise(2, 3 * LEN);
        let mut pair = pair();
        pair.connect();
        let near = ours.as_mut_ptr();
        let far = theirs[LEN..].as_mut_ptr();
        // SAFETY: both vectors are left alone until the link has ended.
        let [near, far] = [near, far].map(|start| unsafe { (Region::new(start, LEN), RegionMut::new(start, LEN)) });
        let exposed = if writable { Exposed::Writable(far.1) } else { Exposed::Readable(far.0) };
        let key = pair.receiver().transport.register(PEER, exposed).expect("it has RDMA").at(offset);
        let operation = if put { Rdma::Put(near.0, key) } else { Rdma::Get(near.1, key) };
        assert_eq!(pair.sender().transport.rdma(PEER, operation, 5), Started::Pending);
        let [failure, _] = [0, 1].map(|end| pair.loss(end));
        assert!(pair.sender().record.rdma_done.is_none() && ours == noise(1, LEN) && theirs == noise(2, 3 * LEN));
        failure
    })
}

/// Both ends learn of it.
pub fn a_severed_peer_is_lost_with_the_reason_given<T: Transport>(mut pair: Pair<T>) {
    pair.connect();
    pair.sender().transport.sever(PEER, Failure::protocol("nonsense"));
    assert_eq!(pair.loss(0), Failure::protocol("nonsense"));
    assert_ne!(pair.loss(pair.0.len() - 1).kind, FailureKind::Closed);
}

/// Both ends connect at once.
pub fn crossing_connects_make_one_link<T: Transport>(mut pair: Pair<T>) {
    let addresses = [pair.sender().address.clone(), pair.receiver().address.clone()];
    for end in 0..2 {
        pair.start_connect(end, &addresses[1 - end]);
    }
    pair.until(|pair| pair.0.iter().all(|end| end.record.link.is_some()));
    for _ in 0..2 {
        pair.send(&frame(1, 10));
        pair.expect(&[frame(1, 10)]);
        pair.0.reverse();
    }
}

fn failure_after_last_frames<T: Transport>(mut pair: Pair<T>, close: bool) -> FailureKind {
    pair.connect();
    pair.receiver().record.leave = true;
    let frames = [frame(1, 8), frame(2, 250)];
    for frame in frames.iter() {
        pair.send(frame);
    }
    if close {
        pair.until(|pair| pair.sender().transport.close().is_none());
    } else {
        // What has not left by then dies with its sender.
        let began = Instant::now();
        pair.until(|_| began.elapsed() > Duration::from_millis(300));
    }
    pair.0.remove(0);
    pair.receiver().record.leave = false;
    let failure = pair.loss(0);
    pair.expect(&frames);
    failure.kind
}

/// What a closed peer sent still arrives.
pub fn a_close_comes_after_the_last_frame<T: Transport>(pair: Pair<T>) {
    assert_eq!(failure_after_last_frames(pair, true), FailureKind::Closed);
}

/// So does what a dead one sent.
pub fn a_death_comes_after_the_last_frame<T: Transport>(pair: Pair<T>) {
    assert_eq!(failure_after_last_frames(pair, false), FailureKind::Died);
}

/// A peer that ended before anybody connected to it.
pub fn a_connect_to_nobody_fails<T: Transport>(mut pair: Pair<T>) {
    let gone = pair.0.remove(1).address.clone();
    pair.start_connect(0, &gone);
    assert_eq!(pair.loss(0).kind, FailureKind::Unreachable);
}
