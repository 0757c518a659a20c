//! Simulated ranks, and buffers that show any misuse.
#![expect(unsafe_code)]

use std::time::{Duration, Instant};

use estafet_btl::sim::{Conditions, Network};
use estafet_btl::{Address, Limits, Pack, PeerId, Region, RegionMut};
use estafet_mca::{Assignment, Level, Settings, Sources};
use estafet_pml::{
    Context, Envelope, MatchInfo, Mode, Pattern, Rank, ReceiveBuffer, RequestId, SendBuffer, Status, Tag, Unpack,
};

use crate::node::Node;

pub const EAGER: usize = 200;
pub const MILD: Conditions = Conditions { rails: 2, delay: 0.2, ..Conditions::ideal(Limits::new(EAGER, 64, 500), 2) };
pub const UNTOUCHED: u8 = 0xee;
const GUARD: usize = 8;

pub fn settings(params: &[(&str, &str)]) -> Settings {
    let assignments =
        params.iter().map(|(name, text)| Assignment::new(name, text, Level::CommandLine, "test")).collect();
    Settings::load(estafet_pml::params::ALL, &Sources { assignments, ..Default::default() }).unwrap()
}

pub fn noise(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

/// Memory to lend, with guard bytes after it. It must outlive its request.
pub struct Memory {
    bytes: Vec<u8>,
    len: usize,
}

struct Reader(Region);
struct Writer(RegionMut);

impl Pack for Reader {
    fn pack(&mut self, into: &mut [u8]) {
        into.copy_from_slice(&self.0.bytes()[..into.len()]);
        self.0 = self.0.part(into.len()..self.0.bytes().len());
    }
}

impl Unpack for Writer {
    fn unpack(&mut self, from: &[u8]) {
        self.0.write(0, from);
        self.0 = self.0.part(from.len()..self.0.capacity());
    }
}

impl Memory {
    pub fn holding(mut bytes: Vec<u8>) -> Self {
        let len = bytes.len();
        bytes.extend([UNTOUCHED; GUARD]);
        Self { bytes, len }
    }

    pub fn empty(len: usize) -> Self {
        Self::holding(vec![UNTOUCHED; len])
    }

    pub fn source(&self, packed: bool) -> SendBuffer {
        // SAFETY: the tests keep each `Memory` until its request has completed.
        let region = unsafe { Region::new(self.bytes.as_ptr(), self.len) };
        if packed { SendBuffer::Packed(self.len, Box::new(Reader(region))) } else { SendBuffer::Contiguous(region) }
    }

    pub fn region(&mut self) -> RegionMut {
        // SAFETY: the tests keep each `Memory` until its request has completed.
        unsafe { RegionMut::new(self.bytes.as_mut_ptr(), self.len) }
    }

    pub fn target(&mut self, packed: bool) -> ReceiveBuffer {
        let region = self.region();
        if packed {
            ReceiveBuffer::Packed(self.len, Box::new(Writer(region)))
        } else {
            ReceiveBuffer::Contiguous(region)
        }
    }

    /// Takes the contents, and leaves the memory as if untouched, as a program would reuse it.
    pub fn reclaim(&mut self) -> Vec<u8> {
        assert_eq!(self.bytes[self.len..], [UNTOUCHED; GUARD], "written past the end");
        let contents = self.bytes[..self.len].to_vec();
        self.bytes.fill(UNTOUCHED);
        contents
    }

    pub fn is_untouched(&self) -> bool {
        self.bytes.iter().all(|&byte| byte == UNTOUCHED)
    }
}

/// A rank that is dead, closed or stopped is `None`.
pub struct Cluster {
    pub network: Network,
    pub addresses: Vec<Address>,
    pub ranks: Vec<Option<Node>>,
    pub notices: Vec<String>,
    now: Instant,
}

impl std::ops::Index<usize> for Cluster {
    type Output = Node;

    fn index(&self, rank: usize) -> &Node {
        self.ranks[rank].as_ref().unwrap()
    }
}

impl std::ops::IndexMut<usize> for Cluster {
    fn index_mut(&mut self, rank: usize) -> &mut Node {
        self.ranks[rank].as_mut().unwrap()
    }
}

pub fn info(source: usize, tag: i64) -> MatchInfo {
    Envelope::new(Context(0), Rank(source as u32), Tag(tag)).into()
}

pub fn pattern(source: Option<usize>, tag: i64) -> Pattern {
    Pattern::new(Context(0), source.map(|source| Rank(source as u32)), Some(Tag(tag)))
}

pub fn peer(rank: usize) -> PeerId {
    PeerId(rank as u32)
}

impl Cluster {
    /// No rank has added a peer.
    pub fn unconnected(seed: u64, size: usize, conditions: Conditions, mut settings: impl FnMut() -> Settings) -> Self {
        let network = Network::new(seed, conditions);
        let (transports, addresses): (Vec<_>, Vec<_>) = (0..size).map(|_| network.endpoint()).unzip();
        let ranks = transports.into_iter().map(|transport| Some(Node::new(transport, &settings()))).collect();
        Self { network, addresses, ranks, notices: Vec::new(), now: Instant::now() }
    }

    /// Each rank knows rank `n` as [`peer(n)`](peer).
    pub fn new(seed: u64, size: usize, conditions: Conditions, settings: impl FnMut() -> Settings) -> Self {
        let mut cluster = Self::unconnected(seed, size, conditions, settings);
        for rank in cluster.ranks.iter_mut().flatten() {
            for address in &cluster.addresses {
                rank.add_peer(address);
            }
        }
        cluster
    }

    pub fn mild(size: usize, params: &[(&str, &str)]) -> Self {
        Self::new(1, size, MILD, || settings(params))
    }

    pub fn pass(&mut self, time: Duration) {
        self.now += time;
        self.notices.extend(self.ranks.iter_mut().flatten().flat_map(|rank| rank.tick(self.now)));
    }

    /// Polls until nothing has happened for longer than any delay lasts.
    pub fn settle(&mut self) {
        let mut quiet = 0;
        while quiet < 30 {
            let active = self.ranks.iter_mut().flatten().fold(false, |active, rank| rank.poll() | active);
            quiet = if active { 0 } else { quiet + 1 };
        }
    }

    pub fn send(&mut self, from: usize, to: usize, tag: i64, memory: &Memory, mode: Mode) -> RequestId {
        self[from].send(peer(to), info(from, tag), memory.source(false), mode, None)
    }

    pub fn receive(&mut self, at: usize, from: Option<usize>, tag: i64, memory: &mut Memory) -> RequestId {
        self[at].receive(from.map(peer), pattern(from, tag), memory.target(false), None)
    }

    pub fn result(&mut self, rank: usize, request: RequestId) -> Option<Status> {
        self.settle();
        self[rank].take(request)
    }
}
