//! What an endpoint holds, and opening it.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use estafet_btl::manager::{ConnectionManager, Handle};
use estafet_btl::{Address, Failure, Identity, PeerId};
use estafet_mca::Settings;
use estafet_progress::ServiceTask;
use estafet_rcache::Lease;
use estafet_sys::CpuSet;
use rustc_hash::FxHashMap;
use slab::Slab;

use crate::address::NAME;
use crate::burst::{Burst, Staged};
use crate::link::{Link, QpId};
use crate::params;
use crate::port::{OpenPort, Port, open_best};
use crate::port_selection::{Ports, Unavailable};
use crate::registrations::Registrations;
use crate::remote::Remote;
use crate::wireup::{Listening, VerbsWireup};

/// In place of the index of a link.
pub const NO_LINK: usize = usize::MAX;
/// Estimates of the sizes from which RDMA repays a look-up in the cache, which makes a system call, and a registration.
const MIN_RDMA_SIZE_WITH_CACHE: usize = 32 << 10;
const MIN_RDMA_SIZE_WITHOUT_CACHE: usize = 256 << 10;
const FEWEST_QUEUE_PAIRS: usize = 4;

/// What the sink has yet to be told, or what must wait its turn among that.
#[derive(Clone, Copy)]
pub enum Report {
    Received { slot: u32, len: u32 },
    RdmaDone { ticket: usize, succeeded: bool },
    Disconnected,
    Drained,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Life {
    Open,
    /// It says goodbye to each peer, and tells the sink nothing.
    Closing,
    Closed,
}

/// One endpoint's queue pairs.
pub struct VerbsBtl {
    /// They go first, and with them all that the adapters could still do to the buffers.
    pub(crate) links: Slab<Link>,
    /// By peer: the index of its main link, from when that is up until it is closed or lost.
    pub(crate) main_links: Vec<usize>,
    pub(crate) by_qp: FxHashMap<QpId, usize>,
    pub(crate) remotes: FxHashMap<PeerId, Box<Remote>>,
    pub(crate) by_identity: HashMap<Identity, PeerId>,
    pub(crate) reports: VecDeque<(QpId, Report)>,
    pub(crate) ports: Vec<Port>,
    pub(crate) burst: Burst,
    pub(crate) staged: Staged,
    /// Counts frames and transfers, to find the link that was used least recently.
    pub(crate) uses: u64,
    /// The links whose start or disconnection waits for something.
    pub(crate) unsettled: Vec<QpId>,
    /// How many more links are to be closed, to make room for others.
    pub(crate) evictions: usize,
    /// The peers without a link that somebody waits for, and those that have been given up.
    pub(crate) awaited: Vec<PeerId>,
    pub(crate) severed: Vec<(PeerId, Failure)>,
    /// The next poll should look at those lists.
    pub(crate) needs_upkeep: bool,
    /// By remote key, each with the number of times that it has been handed out.
    pub(crate) exposed: FxHashMap<u64, (Lease, usize)>,
    /// Offers that were too large to register.
    pub(crate) unoffered: u64,
    pub(crate) registrations: Arc<Registrations>,
    pub(crate) eager_limit: usize,
    pub(crate) min_rdma_size: usize,
    /// The most that one RDMA operation moves.
    pub(crate) piece: usize,
    pub(crate) life: Life,
    pub(crate) own: Address,
    pub(crate) manager: Handle<VerbsWireup>,
}

/// A rank's share of the queue pairs. An eighth is left for datagrams, the kernel and other programs.
fn most_queue_pairs(settings: &Settings, ports: &[Port], local_ranks: Option<usize>) -> usize {
    settings.get(&params::MAX_QUEUE_PAIRS).unwrap_or_else(|| {
        let of_adapter = ports.iter().map(|port| port.adapter.device.limits.max_qp as usize).min().unwrap_or(0);
        let ranks = local_ranks.unwrap_or_else(|| CpuSet::online().count()).max(1);
        (of_adapter / 8 * 7 / ranks).max(FEWEST_QUEUE_PAIRS)
    })
}

impl VerbsBtl {
    /// Opens the best ports, and says so in `own`. The task belongs on the service thread. The last argument is this
    /// rank's number on its host and how many ranks are there, as far as that is known.
    pub fn open(
        settings: &Settings,
        own: &mut Address,
        (local_rank, local_ranks): (Option<usize>, Option<usize>),
    ) -> Result<(Self, Box<dyn ServiceTask>), Unavailable> {
        let mut ports = Ports::find(settings, local_rank.unwrap_or(std::process::id() as usize))?;
        let opened = open_best(settings, &mut ports);
        if opened.is_empty() {
            return Err(ports.into_unavailable(settings));
        }
        Self::with_ports(settings, own, opened, local_ranks).map_err(|error| Unavailable::Unusable(error.to_string()))
    }

    fn with_ports(
        settings: &Settings,
        own: &mut Address,
        opened: Vec<OpenPort>,
        local_ranks: Option<usize>,
    ) -> io::Result<(Self, Box<dyn ServiceTask>)> {
        let split = |OpenPort { port, address, method }| {
            (Listening { adapter: Arc::clone(&port.adapter), method }, address, port)
        };
        let (listening, addresses, ports): (Vec<_>, Vec<_>, Vec<_>) = opened.into_iter().map(split).collect();
        let registrations = Arc::new(Registrations::new(settings, &ports)?);
        let entry = postcard::to_stdvec(&addresses).expect("a vector takes any address");
        let limit = most_queue_pairs(settings, &ports, local_ranks);
        let wireup = VerbsWireup::new(settings, listening, addresses, &registrations, limit);
        // There is no room for a name in the handshake. It comes with the link's first frame.
        let (manager, handle) = ConnectionManager::new(wireup, own, "")?;
        own.add_entry(NAME, entry);
        let min_rdma_size =
            if registrations.is_caching { MIN_RDMA_SIZE_WITH_CACHE } else { MIN_RDMA_SIZE_WITHOUT_CACHE };
        let transport = Self {
            links: Slab::new(),
            main_links: Vec::new(),
            by_qp: FxHashMap::default(),
            remotes: FxHashMap::default(),
            by_identity: HashMap::new(),
            reports: VecDeque::new(),
            burst: Burst::new(settings.get(&params::BURST_GAP)),
            staged: Staged::default(),
            uses: 0,
            unsettled: Vec::new(),
            evictions: 0,
            awaited: Vec::new(),
            severed: Vec::new(),
            needs_upkeep: false,
            exposed: FxHashMap::default(),
            unoffered: 0,
            registrations,
            eager_limit: settings.get(&params::EAGER_LIMIT),
            min_rdma_size: settings.get(&params::MIN_RDMA_SIZE).unwrap_or(min_rdma_size),
            piece: ports.iter().map(|port| port.adapter.sizes.piece).min().expect("a port is open"),
            ports,
            life: Life::Open,
            own: own.clone(),
            manager: handle,
        };
        Ok((transport, Box::new(manager)))
    }

    /// What an armed transport wakes. Watch them edge-triggered.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.ports.iter().map(|port| port.adapter.queue.as_fd())
    }

    /// The index of the main link to `peer`, or [`NO_LINK`].
    #[inline(always)]
    pub(crate) fn main_link(&self, peer: PeerId) -> usize {
        self.main_links.get(peer.index()).copied().unwrap_or(NO_LINK)
    }

    /// Notes that the link at `index` is in use.
    #[inline(always)]
    pub(crate) fn touch(&mut self, index: usize) {
        self.uses += 1;
        self.links[index].last_used = self.uses;
    }
}
