//! The ends of links, on libfabric's provider for TCP.

use estafet_btl::{FailureKind, Flow, Frame, Region, RegionMut};
use estafet_mca::{Assignment, Level, Sources};

use super::*;

const PEER: PeerId = PeerId(0);

#[derive(Default)]
struct Record {
    is_up: bool,
    frames: usize,
    lost: Option<Failure>,
}

impl Sink for Record {
    fn connected(&mut self, _: Identity, _: &str, _: Limits) -> Option<PeerId> {
        self.is_up = true;
        Some(PEER)
    }

    fn frame(&mut self, _: PeerId, _: Frame<'_>) -> Flow {
        self.frames += 1;
        Flow::Continue
    }

    fn more(&mut self, _: PeerId, _: &[u8]) -> Flow {
        unreachable!("frames come whole")
    }

    fn landing(&mut self, _: PeerId) -> Option<RegionMut> {
        None
    }

    fn landed(&mut self, _: PeerId, _: usize) {}

    fn rdma_done(&mut self, _: usize, _: bool) {}

    fn lost(&mut self, _: PeerId, failure: Failure) {
        self.lost = Some(failure);
    }
}

type End = (OfiBtl, Record);

/// The first has connecting_to the second.
fn pair() -> [End; 2] {
    let values = [("btl_ofi_provider_include", "tcp"), ("btl_ofi_domain_include", "lo"), ("btl_ofi_timeout", "2s")];
    let assignments = values.map(|(name, text)| Assignment::new(name, text, Level::CommandLine, "test")).into();
    let specs = [params::ALL, estafet_rcache::params::ALL].concat();
    let settings = Settings::load(&specs, &Sources { assignments, ..Default::default() }).unwrap();
    let mut addresses = ["a", "b"].map(|name| Address::local(name).unwrap());
    let mut ends = addresses.each_mut().map(|own| (OfiBtl::open(&settings, own).unwrap(), Record::default()));
    ends[0].0.connect(PEER, &addresses[1]).unwrap();
    ends
}

fn until(ends: &mut [End], mut done: impl FnMut(&mut [End]) -> bool) {
    let began = Instant::now();
    while !done(ends) {
        assert!(began.elapsed() < Duration::from_secs(20), "stuck");
        for (transport, record) in ends.iter_mut() {
            _ = transport.poll(record);
        }
    }
}

fn linked() -> [End; 2] {
    let mut ends = pair();
    until(&mut ends, |ends| ends.iter().all(|end| end.1.is_up));
    ends
}

fn loss(ends: &mut [End]) -> FailureKind {
    until(ends, |ends| ends[0].1.lost.is_some());
    ends[0].1.lost.as_ref().unwrap().kind
}

#[test]
fn a_peer_that_has_been_given_up_on_learns_of_it() {
    let mut ends = linked();
    let index = ends[1].0.index_of(PEER).unwrap();
    ends[1].0.break_link(index, Failure::died());
    assert_ne!(loss(&mut ends), FailureKind::Closed);
}

#[test]
fn a_dial_that_is_taken_and_never_answered_fails_when_its_peer_ends() {
    let mut ends = pair();
    let began = Instant::now();
    until(&mut ends, |ends| ends[1].0.close().is_none() && began.elapsed() > Duration::from_millis(500));
    let [caller, callee] = ends;
    drop(callee);
    assert_eq!(loss(&mut [caller]), FailureKind::Unreachable);
}

#[test]
fn a_failed_send_loses_nothing_that_has_arrived() {
    let mut ends = linked();
    let began = Instant::now();
    for _ in 0..WINDOW {
        assert!(ends[1].0.send(PEER, 1, &[], Payload::Bytes(&[7])).is_ok());
    }
    until(&mut ends[1..], |_| began.elapsed() > Duration::from_millis(500));
    let index = ends[0].0.index_of(PEER).unwrap();
    ends[0].0.break_link(index, Failure::died());
    loss(&mut ends);
    assert_eq!(ends[0].1.frames, WINDOW as usize);
}

#[test]
#[expect(unsafe_code)]
fn a_stalled_peer_is_not_lost_while_it_can_still_write_a_buffer() {
    const LEN: usize = 4 << 20;
    let mut ends = linked();
    let source = vec![7; LEN];
    let mut target = vec![0; LEN];
    // SAFETY: both are left alone until the link has ended.
    let (from, into) = unsafe { (Region::new(source.as_ptr(), LEN), RegionMut::new(target.as_mut_ptr(), LEN)) };
    let key = ends[0].0.register(PEER, Exposed::Writable(into)).unwrap();
    assert_eq!(ends[1].0.rdma(PEER, Rdma::Put(from, key), 0), Started::Pending);
    ends[0].0.sever(PEER, Failure::protocol("nonsense"));
    let began = Instant::now();
    until(&mut ends[..1], |_| began.elapsed() > Duration::from_secs(1));
    assert!(ends[0].1.lost.is_none());

    assert_eq!(loss(&mut ends), FailureKind::Protocol);
    ends[0].0.deregister(PEER, key);
    target.fill(0);
    until(&mut ends, |ends| ends[1].1.lost.is_some());
    assert!(!target.contains(&7));
}
