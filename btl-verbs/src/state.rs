//! What an endpoint holds, and opening it.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use estafet_btl::Address;
use estafet_btl::manager::{ConnectionManager, Handle};
use estafet_mca::Settings;
use estafet_progress::ServiceTask;
use estafet_rcache::{Budget, Lease};
use rustc_hash::FxHashMap;
use slab::Slab;

use crate::adapter::{Adapter, SLOT_OVERHEAD};
use crate::address::PortAddress;
use crate::ibv::Slots;
use crate::link::Link;
use crate::port_selection::{self, ActivePort, Unavailable};
use crate::wireup::VerbsWireup;
use crate::{params, wire};

/// What the sink has yet to be told. Each is about the queue pair of its number.
#[derive(Clone, Copy)]
pub enum Report {
    Received { qp: u32, slot: u32, len: u32 },
    RdmaDone { qp: u32, ticket: usize },
    Drained { qp: u32 },
}

/// One endpoint's queue pairs.
pub struct VerbsBtl {
    /// They go first, and with them all that the adapter could still do to the buffers.
    pub(crate) links: Slab<Link>,
    /// Indices of links. That of a peer is good from when it is up until it is lost.
    pub(crate) by_peer: Vec<usize>,
    pub(crate) by_qp: FxHashMap<u32, usize>,
    pub(crate) reports: VecDeque<Report>,
    pub(crate) inbound: Slots,
    /// Those of `inbound` that are neither posted nor in `reports`.
    pub(crate) spent_slots: Vec<u32>,
    pub(crate) outbound: Slots,
    pub(crate) free_slots: Vec<u32>,
    pub(crate) ready_len: usize,
    /// The requests of all links that are not known to have completed.
    pub(crate) outstanding: usize,
    pub(crate) exposed: Slab<Lease>,
    /// Offers that were too large to register.
    pub(crate) unoffered: u64,
    /// The last event of our port, unless it has recovered.
    pub(crate) port_event: Option<String>,
    pub(crate) eager_limit: usize,
    pub(crate) is_armed: bool,
    pub(crate) is_closed: bool,
    pub(crate) manager: Handle<VerbsWireup>,
    pub(crate) adapter: Arc<Adapter>,
}

impl VerbsBtl {
    /// Opens the nearest port, and says so in `own`. The task belongs on the service thread.
    pub fn open(settings: &Settings, own: &mut Address) -> Result<(Self, Box<dyn ServiceTask>), Unavailable> {
        let choice = port_selection::choose(settings)?;
        Self::open_port(settings, own, &choice).map_err(|error| {
            let mut why = format!("{}:{} cannot be used: {error}", choice.device.name, choice.number);
            if error.kind() == io::ErrorKind::OutOfMemory {
                let limit = Budget::new(settings).bytes >> 10;
                why += &format!(", and `ulimit -l` and rcache_size_limit let it pin {limit} KiB");
            }
            Unavailable::Unusable(why)
        })
    }

    fn open_port(
        settings: &Settings,
        own: &mut Address,
        choice: &ActivePort,
    ) -> io::Result<(Self, Box<dyn ServiceTask>)> {
        let adapter = Arc::new(Adapter::open(settings, choice)?);
        let sizes = adapter.sizes;
        let inbound = Slots::new(&adapter.device, sizes.receives, sizes.slot)?;
        adapter.receives.post(&inbound, &(0..sizes.receives as u32).collect::<Vec<_>>())?;
        let mut outbound = Slots::new(&adapter.device, sizes.sends + 1, sizes.slot)?;
        let ready = wire::ready(sizes.slot - SLOT_OVERHEAD, &own.name);
        outbound.bytes_mut(sizes.sends as u32, ready.len()).copy_from_slice(&ready);
        let address = PortAddress::new(choice, settings.get(&params::GID_INDEX).map(|index| index as u8));
        // There is no room for a name in the handshake. It comes with the link's first frame.
        let (manager, handle) = ConnectionManager::new(VerbsWireup::new(settings, own, &adapter, address)?, own, "")?;
        let transport = Self {
            links: Slab::new(),
            by_peer: Vec::new(),
            by_qp: FxHashMap::default(),
            reports: VecDeque::new(),
            inbound,
            spent_slots: Vec::new(),
            outbound,
            free_slots: (0..sizes.sends as u32).collect(),
            ready_len: ready.len(),
            outstanding: 0,
            exposed: Slab::new(),
            unoffered: 0,
            port_event: None,
            eager_limit: settings.get(&params::EAGER_LIMIT),
            is_armed: false,
            is_closed: false,
            manager: handle,
            adapter,
        };
        Ok((transport, Box::new(manager)))
    }

    /// What an armed transport wakes. Watch it edge-triggered.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.adapter.queue.as_fd()
    }
}
