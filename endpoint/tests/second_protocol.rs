//! Two protocols that know nothing of each other share an endpoint, on the simulator.
#![expect(unsafe_code)]

use std::ops::Range;

use estafet_btl::sim::{Conditions, Network, SimBtl};
use estafet_btl::{Exposed, Flow, Frame, Full, Limits, Payload, PeerId, Rdma, Region, RegionMut, Transport};
use estafet_endpoint::{Endpoint, Header, HeaderReader, Op, Peers, Protocol, SendControl, Violation};

const LEN: usize = 3000;
const OTHER: PeerId = PeerId(0);

const PING: u8 = 0;
const PONG: u8 = 1;

/// Answers each data frame with its length, from the handler.
#[derive(Default)]
struct Echo {
    answers: Vec<u64>,
}

impl Protocol for Echo {
    fn owns(kind: u8) -> bool {
        matches!(kind, PING | PONG)
    }

    fn is_data(kind: u8) -> bool {
        kind == PING
    }

    fn on_data(&mut self, peers: &mut Peers, peer: PeerId, frame: Frame<'_>) -> Result<Flow, Violation> {
        peers.send_control(peer, Header::new(PONG, &[(frame.payload.len() + frame.rest) as u64]));
        Ok(Flow::Continue)
    }

    fn on_more(&mut self, _: &mut Peers, _: PeerId, kind: u8, _: &[u8]) -> Result<Flow, Violation> {
        assert_eq!(kind, PING);
        Ok(Flow::Continue)
    }

    fn on_control(
        &mut self,
        _: &mut Endpoint<impl Transport>,
        _: PeerId,
        _: u8,
        header: &[u8],
    ) -> Result<(), Violation> {
        self.answers.push(HeaderReader(header).word().ok_or("an empty answer")?);
        Ok(())
    }

    fn resume(&mut self, endpoint: &mut Endpoint<impl Transport>, peer: PeerId, op: Op) -> Result<(), Full> {
        endpoint.send(peer, &Header::new(PING, &[]), Payload::Bytes(&vec![0; op.id as usize]))
    }

    fn on_lost(&mut self, _: &mut Endpoint<impl Transport>, _: PeerId) {}
}

const ASK: u8 = 2;
const KEYS: u8 = 3;
const GET: Op = Op { kind: KEYS, id: 0 };
const PUT: Op = Op { kind: KEYS, id: 1 };

/// Asks for keys to a peer's two buffers, gets one, puts into the other, and flushes.
struct Swap {
    source: Vec<u8>,
    target: Vec<u8>,
    moved: usize,
    is_flushed: bool,
}

impl Swap {
    fn regions(&mut self) -> (Region, RegionMut) {
        // SAFETY: both vectors are left alone until the transfers have ended.
        unsafe { (Region::new(self.source.as_ptr(), LEN), RegionMut::new(self.target.as_mut_ptr(), LEN)) }
    }
}

impl Protocol for Swap {
    fn owns(kind: u8) -> bool {
        matches!(kind, ASK | KEYS)
    }

    fn is_data(_: u8) -> bool {
        false
    }

    fn on_data(&mut self, _: &mut Peers, _: PeerId, _: Frame<'_>) -> Result<Flow, Violation> {
        unreachable!("it has no data frames")
    }

    fn on_more(&mut self, _: &mut Peers, _: PeerId, _: u8, _: &[u8]) -> Result<Flow, Violation> {
        unreachable!("it has no data frames")
    }

    fn on_control(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        kind: u8,
        header: &[u8],
    ) -> Result<(), Violation> {
        let (source, target) = self.regions();
        if kind == ASK {
            let [from, into] =
                [Exposed::Readable(source), Exposed::Writable(target)].map(|it| endpoint.register(peer, it));
            endpoint.send_control(peer, Header::new(KEYS, &[]).with_key(from).with_key(into));
        } else {
            let [from, into] = [0, 16].map(|at| HeaderReader(&header[at..at + 16]).key().unwrap());
            endpoint.queue_rdma(peer, GET, 0, Rdma::Get(target, from));
            endpoint.queue_rdma(peer, PUT, 0, Rdma::Put(source, into));
        }
        Ok(())
    }

    fn on_rdma(
        &mut self,
        endpoint: &mut Endpoint<impl Transport>,
        peer: PeerId,
        _: Op,
        range: Range<usize>,
        moved: bool,
    ) {
        assert!(moved);
        self.moved += range.len();
        if self.moved == 2 * LEN {
            endpoint.flush_rdma(peer, PUT);
        }
    }

    fn on_flushed(&mut self, _: &mut Endpoint<impl Transport>, _: PeerId, op: Op) {
        self.is_flushed = op == PUT;
    }

    fn on_lost(&mut self, _: &mut Endpoint<impl Transport>, _: PeerId) {}
}

struct Node {
    endpoint: Endpoint<SimBtl>,
    echo: Echo,
    swap: Swap,
}

#[test]
fn each_protocol_replies_from_its_handler_and_one_puts_and_gets() {
    for seed in 0..200 {
        let conditions = Conditions { delay: 0.4, rails: 2, ..Conditions::ideal(Limits::new(200, 200, 700), 2) };
        let network = Network::new(seed, conditions);
        let [(first, to_first), (second, to_second)] = [(); 2].map(|()| network.endpoint());
        let mut nodes = [(first, to_second, 1), (second, to_first, 2)].map(|(transport, other, byte)| {
            let mut endpoint = Endpoint::new(transport, Some((&byte.to_string(), 0)));
            endpoint.add_peer(&other, None);
            let swap = Swap { source: vec![byte; LEN], target: vec![0; LEN], moved: 0, is_flushed: false };
            Node { endpoint, echo: Echo::default(), swap }
        });
        nodes[0].endpoint.connect(OTHER);
        nodes[0].endpoint.send_control(OTHER, Header::new(ASK, &[]));
        for len in 0..200 {
            nodes[0].endpoint.queue(OTHER, Op { kind: PING, id: len });
        }
        let mut polls = 0..100_000;
        while !nodes[0].swap.is_flushed || nodes[0].echo.answers.len() < 200 {
            assert!(polls.next().is_some(), "seed {seed} is stuck");
            for Node { endpoint, echo, swap } in &mut nodes {
                endpoint.poll(&mut (echo, swap));
            }
            assert!(!nodes[0].swap.is_flushed || nodes[1].swap.target == [1; LEN]);
        }
        assert_eq!(nodes[0].swap.target, [2; LEN]);
        assert!(nodes[0].echo.answers.iter().copied().eq(0..200));
        assert_eq!(nodes[0].endpoint.peers()[OTHER].name(), "node 1 of job 2");
    }
}
