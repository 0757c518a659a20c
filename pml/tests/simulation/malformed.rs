//! A peer that sends nonsense can spoil its own traffic, and nothing else.

use estafet_btl::sim::Conditions;
use estafet_btl::{Failure, FailureKind, Flow, Frame, Identity, Limits, Payload, PeerId, RegionMut, Sink, Transport};
use estafet_pml::{Mode, Outcome};

use crate::cluster::{Cluster, MILD, Memory, info, pattern, peer, settings};

/// Collects the words of the victim's headers, so that the nonsense names real requests.
struct Recorder {
    words: Vec<u64>,
    cut_off: bool,
}

impl Sink for Recorder {
    fn frame(&mut self, _: PeerId, frame: Frame<'_>) -> Flow {
        self.words.extend(frame.header.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)));
        Flow::Continue
    }

    fn connected(&mut self, _: Identity, _: &str, _: Limits) -> Option<PeerId> {
        unreachable!("the link is up")
    }

    fn more(&mut self, _: PeerId, _: &[u8]) -> Flow {
        Flow::Continue
    }

    fn landing(&mut self, _: PeerId) -> Option<RegionMut> {
        None
    }

    fn landed(&mut self, _: PeerId, _: usize) {}
    fn rdma_done(&mut self, _: usize, _: bool) {}

    fn lost(&mut self, _: PeerId, _: Failure) {
        self.cut_off = true;
    }
}

#[test]
fn nonsense_never_reaches_outside_a_buffer_and_ends_in_an_error() {
    let mut severed = 0;
    for seed in 0..3000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut cluster = Cluster::new(seed, 2, Conditions { queue: 9, refusal: 1.0, ..MILD }, || settings(&[]));
        let source = Memory::empty(500);
        let mut targets = [Memory::empty(300), Memory::empty(300)];
        let mut requests = Vec::new();
        for packed in [false, true] {
            requests.push(cluster[0].send(peer(1), info(0, 1), source.source(packed), Mode::Standard, None));
            cluster.send(1, 0, 1, &source, Mode::Standard);
        }
        cluster.settle();
        for (target, packed) in targets.iter_mut().zip([false, true]) {
            requests.push(cluster[0].receive(Some(peer(1)), pattern(Some(1), 1), target.target(packed), None));
        }
        let words = vec![0, 0, 0, 1, 2, 3, 200, 299, 300, 301, 500, 501, u64::MAX, i64::MAX as u64];
        let mut recorded = Recorder { words, cut_off: false };
        recorded.words.extend(requests.iter().map(|request| request.to_bits()));
        for _ in 0..30 {
            cluster[0].poll();
            cluster[1].endpoint.transport_mut().poll(&mut recorded);
            if recorded.cut_off {
                break;
            }
            let frames = [
                (1, 2),
                (2, 3),
                (3, 2),
                (3, 2),
                (4, 1),
                (5, 4),
                (6, 4),
                (7, 5),
                (7, 7),
                (8, 3),
                (9, 2),
                (9, 2),
                (10, 1),
                (15, 2),
            ];
            let (kind, words) = rng.choice(frames).unwrap();
            let header: Vec<_> = (0..words).flat_map(|_| rng.choice(&recorded.words).unwrap().to_le_bytes()).collect();
            let len = if kind < 5 { rng.usize(..200) } else { 0 };
            let _ = cluster[1].endpoint.transport_mut().send(peer(0), kind, &header, Payload::Bytes(&vec![1; len]));
        }
        cluster.ranks[1] = None;
        for request in requests {
            assert_ne!(cluster.result(0, request).unwrap().outcome, Outcome::Cancelled, "seed {seed}");
        }
        for target in targets.iter_mut() {
            _ = target.reclaim();
        }
        severed += usize::from(cluster[0].failure(peer(1)).unwrap().kind == FailureKind::Protocol);
    }
    assert!(severed > 2900, "only {severed} were caught");
}
