//! Fetching a peer's whole address, when its host had room only for a [compact](crate::CompactAddress) one.
//!
//! The compact address names a TCP listener of its own. Once the usual handshake has brought a link up there, each end
//! sends its address, without the token, and the link is dropped.
//!
//! ```text
//!   PART … PART, END  ◄──►  PART … PART, END
//!            RECEIVED  ◄──►  RECEIVED
//! ```

use std::collections::HashMap;
use std::io;
use std::os::fd::BorrowedFd;

use estafet_btl::{
    Address, Armed, Failure, FailureKind, Flow, Frame, Identity, Limits, Payload, PeerId, RegionMut, Sink, Token,
    Transport,
};
use estafet_btl_tcp::TcpBtl;
use estafet_endpoint::routes::Search;
use estafet_mca::Settings;
use estafet_progress::ServiceTask;

/// The entry of an address that says where the rest of it is to be had.
pub const NAME: &str = "lookup";
const PART: u8 = 0;
const END: u8 = 1;
const RECEIVED: u8 = 2;
const LONGEST_ADDRESS: usize = 128 << 10;

/// What is to be done on a link after the poll.
enum Reply {
    /// In parts of this size.
    Address(usize),
    Received,
    Drop,
}

/// The transport's sink. It numbers its peers for itself.
#[derive(Default)]
struct Exchanges {
    numbers: HashMap<Identity, PeerId>,
    /// By that number. The bytes are those of its address so far, until that has ended.
    peers: Vec<(Identity, Option<Vec<u8>>)>,
    replies: Vec<(PeerId, Reply)>,
    /// A peer that looks us up gives its own address too, and it is kept until it is needed.
    outcomes: HashMap<Identity, Result<Address, Failure>>,
}

impl Exchanges {
    fn number(&mut self, identity: Identity) -> PeerId {
        *self.numbers.entry(identity).or_insert_with(|| {
            self.peers.push((identity, Some(Vec::new())));
            PeerId(self.peers.len() as u32 - 1)
        })
    }

    fn end(&mut self, peer: PeerId, outcome: impl FnOnce(&[u8]) -> Result<Address, Failure>) {
        let (identity, bytes) = &mut self.peers[peer.index()];
        self.outcomes.extend(bytes.take().map(|bytes| (*identity, outcome(&bytes))));
    }
}

impl Sink for Exchanges {
    fn connected(&mut self, identity: Identity, _: &str, limits: Limits) -> Option<PeerId> {
        let peer = self.number(identity);
        self.replies.push((peer, Reply::Address(limits.fragment)));
        Some(peer)
    }

    fn frame(&mut self, peer: PeerId, frame: Frame<'_>) -> Flow {
        match frame.kind {
            PART => return self.more(peer, frame.payload),
            END => {
                self.end(peer, |bytes| Address::from_bytes(bytes).map_err(|_| Failure::protocol("a damaged address")));
                self.replies.push((peer, Reply::Received));
            }
            _ => self.replies.push((peer, Reply::Drop)),
        }
        Flow::Continue
    }

    fn more(&mut self, peer: PeerId, bytes: &[u8]) -> Flow {
        match &mut self.peers[peer.index()].1 {
            Some(address) if address.len() + bytes.len() <= LONGEST_ADDRESS => address.extend_from_slice(bytes),
            _ => self.replies.push((peer, Reply::Drop)),
        }
        Flow::Continue
    }

    fn landing(&mut self, _: PeerId) -> Option<RegionMut> {
        None
    }

    fn landed(&mut self, _: PeerId, _: usize) {}

    fn rdma_done(&mut self, _: usize, _: bool) {}

    fn lost(&mut self, peer: PeerId, failure: Failure) {
        self.replies.retain(|(other, _)| *other != peer);
        self.end(peer, |_| {
            Err(if failure.kind == FailureKind::Unreachable { failure } else { failure.before_any_link() })
        });
    }
}

pub struct Lookup {
    tcp: TcpBtl,
    own: Vec<u8>,
    exchanges: Exchanges,
    /// The searches that wait for an address.
    waiting: HashMap<Identity, (PeerId, Search)>,
    /// One of those may have its outcome.
    has_news: bool,
}

impl Lookup {
    /// Starts to hand out `own`, which is complete, and then adds to it where.
    pub fn open(settings: &Settings, own: &mut Address, ranks: usize) -> io::Result<(Self, Box<dyn ServiceTask>)> {
        let mut public = own.clone();
        public.token = Token([0; 16]);
        let mut listener = own.with_only(NAME, estafet_btl_tcp::NAME);
        let (tcp, task) = TcpBtl::open(settings, &mut listener, ranks)?;
        own.add_entry(NAME, listener.entry(estafet_btl_tcp::NAME).unwrap_or_default().into());
        let (exchanges, waiting, has_news) = Default::default();
        Ok((Self { tcp, own: public.to_bytes(), exchanges, waiting, has_news }, task))
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.tcp.descriptor()
    }

    /// Keeps `search` until the whole address of its peer is here.
    pub fn start(&mut self, peer: PeerId, search: Search) -> Result<(), Failure> {
        let identity = search.address.token.identity();
        if !self.exchanges.numbers.contains_key(&identity) {
            self.tcp
                .connect(self.exchanges.number(identity), &search.address.with_only(NAME, estafet_btl_tcp::NAME))?;
        }
        self.has_news |= self.exchanges.outcomes.contains_key(&identity);
        self.waiting.insert(identity, (peer, search));
        Ok(())
    }

    /// The peer has connected to us meanwhile.
    pub fn cancel(&mut self, identity: Identity) {
        self.waiting.remove(&identity);
    }

    /// Says whether anything has happened.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        self.tcp.poll(&mut self.exchanges) | self.has_news
    }

    /// Follows a poll in which something has. Returns each search that can go on, or with the reason why it cannot.
    #[cold]
    pub fn advance(&mut self) -> Vec<(PeerId, Search, Result<(), Failure>)> {
        self.has_news = false;
        for (peer, reply) in std::mem::take(&mut self.exchanges.replies) {
            let mut send = |kind, bytes| self.tcp.send(peer, kind, &[], Payload::Bytes(bytes)).is_ok();
            let stays = match reply {
                Reply::Address(len) => self.own.chunks(len).all(|part| send(PART, part)) && send(END, &[]),
                Reply::Received => send(RECEIVED, &[]),
                Reply::Drop => false,
            };
            self.tcp.flush();
            if !stays {
                self.tcp.sever(peer, Failure::protocol("no address"));
            }
        }
        let outcomes = &mut self.exchanges.outcomes;
        let answered = Vec::from_iter(self.waiting.extract_if(|identity, _| outcomes.contains_key(identity)));
        let resume = |(identity, (peer, mut search)): (Identity, (PeerId, Search))| {
            let outcome = outcomes.remove(&identity).expect("it has just been seen").map(|mut address| {
                address.token = search.address.token;
                search.address = address;
            });
            (peer, search, outcome)
        };
        answered.into_iter().map(resume).collect()
    }

    pub fn arm(&mut self) -> Armed {
        if self.has_news { Armed::Busy } else { self.tcp.arm() }
    }
}
