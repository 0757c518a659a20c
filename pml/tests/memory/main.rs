//! What peers cost one rank's PML. `-- --nocapture` shows the figures.
//!
//! A rank's heap is what dropping it frees. The simulated transport keeps all its memory in the
//! network, which lives on, so none of that is counted. Nor is the allocator's own overhead.

mod counting;
#[path = "../common/node.rs"]
mod node;

use std::time::{Duration, Instant};

use estafet_btl::sim::{Conditions, InFlight, Network, SimBtl};
use estafet_btl::{Address, Limits, PeerId};
use estafet_mca::{Settings, Sources};
use estafet_pml::{Context, Envelope, MatchInfo, Mode, Outcome, Pattern, Rank, RequestId, Tag};

use counting::{Counting, freed_by, lend};
use node::Node;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const JOB: usize = 100_000;
/// Tables double as they grow, so these are as full as each other, and as one of `JOB` peers.
const SIZES: [usize; 3] = [JOB / 64, JOB / 32, JOB / 8];
const MOST_PER_NAMED_PEER: usize = 820;
const MOST_PER_CONNECTED_PEER: usize = 1200;
const LIMITS: Limits = Limits::new(1024, 8192, 1 << 20);
const LONG: usize = 4096;

/// Rank 0, which is measured, and the network of its peers.
struct Job {
    network: Network,
    settings: Settings,
    node: Node,
    address: Address,
    ranks: usize,
}

impl Job {
    fn new() -> Self {
        let network = Network::new(1, Conditions::ideal(LIMITS, 8));
        let settings = Settings::load(estafet_pml::params::ALL, &Sources::default()).unwrap();
        let (transport, address) = network.endpoint();
        Self { node: Node::new(transport, &settings), network, settings, address, ranks: 1 }
    }

    /// Has rank 0 add one more peer, whose address is like that of a host with verbs and several interfaces.
    fn name_peer(&mut self) -> (PeerId, SimBtl) {
        let name = format!("rank {} (pid 4711 on node{:04})", 10_000 + self.ranks % 90_000, self.ranks / 128);
        let (transport, mut address) = self.network.endpoint_called(name);
        address.host = "01234567-89ab-cdef-0123-456789abcdef\n".into();
        for (owner, len) in [("cpus", 16), ("sm", 0), ("verbs", 100), ("tcp", 75)] {
            address.add_entry(owner, vec![1; len]);
        }
        let published = address.to_bytes();
        assert!((290..310).contains(&published.len()), "{} bytes", published.len());
        self.ranks += 1;
        (self.node.add_peer(&Address::from_bytes(&published).unwrap()), transport)
    }

    fn name_peers(&mut self, count: usize) {
        for _ in 0..count {
            _ = self.name_peer();
        }
    }

    /// Adds peers, and exchanges a short and a long message with each, both ways. They must outlive the count.
    fn connect_peers(&mut self, count: usize) -> Vec<Node> {
        let connect = |_| {
            let (peer, transport) = self.name_peer();
            let mut other = Node::new(transport, &self.settings);
            let us = other.add_peer(&self.address);
            for len in [8, LONG] {
                pass([(&mut self.node, peer), (&mut other, us)], len);
                pass([(&mut other, us), (&mut self.node, peer)], len);
            }
            other
        };
        (0..count).map(connect).collect()
    }

    /// The bytes of heap that rank 0 holds.
    fn heap(self) -> usize {
        assert!(self.node.pml.holds_nothing());
        // Its peers are told now, and not while it is dropped.
        self.network.kill(0, InFlight::Delivered);
        freed_by(|| drop(self.node))
    }
}

/// Moves one message from the first endpoint to the second. Each comes with its number for the other.
fn pass([(sender, to), (receiver, from)]: [(&mut Node, PeerId); 2], len: usize) {
    let info = MatchInfo::from(Envelope::new(Context(0), Rank(0), Tag(0)));
    lend(len, |source, target| {
        let send = sender.send(to, info, source, Mode::Standard, None);
        let receive = receiver.receive(Some(from), Pattern::new(Context(0), None, None), target, None);
        while sender.poll() | receiver.poll() {}
        let outcome = |node: &mut Node, request: RequestId| node.take(request).map(|status| status.outcome);
        assert_eq!([outcome(sender, send), outcome(receiver, receive)], [Some(Outcome::Done); 2]);
    });
}

fn heap_with(named: usize, connected: usize) -> usize {
    let mut job = Job::new();
    job.name_peers(named);
    let _peers = job.connect_peers(connected);
    assert_eq!(job.node.counters().links, connected as u64);
    job.heap()
}

/// The bytes per peer, which must be the same at every size.
fn slope(what: &str, sizes: &[usize], heap: impl Fn(usize) -> usize) -> usize {
    let empty = heap(0);
    let each: Vec<_> = sizes.iter().map(|&peers| (heap(peers) - empty) / peers).collect();
    println!("bytes per {what} peer: {each:?} with {sizes:?} peers, and {empty} in all with none");
    let least = *each.iter().min().unwrap();
    let most = *each.iter().max().unwrap();
    assert!(most - least <= least / 50, "growth is not linear");
    most
}

#[test]
fn a_named_peer_costs_the_same_in_a_job_of_any_size() {
    let sizes = [&SIZES[..], &[JOB]].concat();
    assert!(slope("named", &sizes, |peers| heap_with(peers, 0)) <= MOST_PER_NAMED_PEER);
}

#[test]
fn a_connected_peer_costs_the_same_in_a_job_of_any_size() {
    assert!(slope("connected", &SIZES, |peers| heap_with(0, peers)) <= MOST_PER_CONNECTED_PEER);
}

#[test]
fn a_rank_that_names_a_whole_job_and_talks_to_some_pays_the_sum() {
    let connected = 1000;
    let heap = heap_with(JOB - connected, connected);
    println!("{heap} bytes with {JOB} peers, of which {connected} are connected");
    assert!(heap <= (JOB - connected) * MOST_PER_NAMED_PEER + connected * MOST_PER_CONNECTED_PEER);
}

/// The times are for the reader. No bound would hold on a busy machine.
#[test]
fn time_passes_and_a_rank_closes_with_a_whole_job_named() {
    fn quickest(rounds: usize, mut call: impl FnMut()) -> Duration {
        let time = |_| {
            let began = Instant::now();
            call();
            began.elapsed()
        };
        (0..rounds).map(time).min().unwrap()
    }
    let mut job = Job::new();
    let now = Instant::now();
    job.name_peers(JOB - 1000);
    let _peers = job.connect_peers(1000);
    let poll = quickest(20, || assert!(!job.node.poll()));
    let tick = quickest(20, || assert!(job.node.tick(now).is_empty()));
    job.node.begin_close();
    let close = quickest(1, || assert_eq!(job.node.close(), None));
    println!("with {JOB} peers, an idle poll takes {poll:?}, a tick {tick:?} and the close {close:?}");
    println!("{} bytes after the close", job.heap());
}
