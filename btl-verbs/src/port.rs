//! The ports that an endpoint has opened, each with its buffers.

use std::io;
use std::sync::Arc;

use estafet_mca::Settings;
use estafet_rcache::Budget;

use crate::adapter::Adapter;
use crate::address::PortAddress;
use crate::connect_method::ConnectMethod;
use crate::ibv::Slots;
use crate::params;
use crate::port_selection::{ActivePort, PassedOver, Ports};
use crate::rdmacm::Rdmacm;
use crate::udcm::Udcm;

/// The transport's part of a port.
pub struct Port {
    pub inbound: Slots,
    /// Those of `inbound` that are neither posted nor waiting to be delivered.
    pub spent_slots: Vec<u32>,
    pub outbound: Slots,
    pub free_slots: Vec<u32>,
    pub links: usize,
    /// The requests of those links that are not known to have completed.
    pub outstanding: usize,
    /// Its last event, unless it has recovered.
    pub event: Option<String>,
    pub is_preferred: bool,
    pub adapter: Arc<Adapter>,
}

impl Port {
    /// Whether a flush of all requests would fill half of the completion queue. Each link then has one
    /// more at a time, signalled, so that stopped peers neither overrun the queue nor hold up the others.
    #[inline(always)]
    pub fn is_cq_half_full(&self) -> bool {
        self.outstanding >= self.adapter.sizes.completions / 2
    }
}

/// A port that takes calls.
pub struct OpenPort {
    pub port: Port,
    pub address: PortAddress,
    pub method: Box<dyn ConnectMethod>,
}

impl OpenPort {
    /// It may pin `budget` bytes.
    pub fn open(settings: &Settings, choice: &ActivePort, budget: usize) -> io::Result<Self> {
        let mut address = PortAddress::new(choice, settings.get(&params::GID_INDEX).map(|index| index as u8));
        let adapter = Arc::new(Adapter::open(settings, choice, &address, budget)?);
        let sizes = adapter.sizes;
        let slots = |count| Slots::new(&adapter.device, count, sizes.slot, settings.get(&params::RELAXED_ORDERING));
        let inbound = slots(sizes.receives)?;
        adapter.receives.post(&inbound, &Vec::from_iter(0..sizes.receives as u32))?;
        let outbound = slots(sizes.sends)?;
        let method: Box<dyn ConnectMethod> = match settings.get(&params::CPC) {
            "rdmacm" => Box::new(Rdmacm::open(&adapter, &mut address)?),
            _ => Box::new(Udcm::open(&adapter, &mut address)?),
        };
        let port = Port {
            inbound,
            spent_slots: Vec::new(),
            outbound,
            free_slots: (0..sizes.sends as u32).collect(),
            links: 0,
            outstanding: 0,
            event: None,
            is_preferred: true,
            adapter,
        };
        Ok(Self { port, address, method })
    }
}

/// Why `choice` has not opened.
pub fn refusal(settings: &Settings, choice: &ActivePort, error: &io::Error) -> PassedOver {
    let mut refusal = PassedOver::fault(choice.name(), error);
    if error.kind() == io::ErrorKind::OutOfMemory {
        let limit = Budget::new(settings).bytes >> 10;
        refusal.why += &format!(", and `ulimit -l` and rcache_size_limit let it pin {limit} KiB");
    }
    refusal
}

/// The candidates that may serve beside `first`, best first. One in another InfiniBand subnet reaches other peers.
/// A slower one in the same is never worth its buffers.
fn seconds<'a>(first: &ActivePort, others: &'a [ActivePort]) -> Vec<&'a ActivePort> {
    let is_elsewhere = |other: &ActivePort| first.subnet().zip(other.subnet()).is_some_and(|(one, two)| one != two);
    let mut seconds =
        Vec::from_iter(others.iter().filter(|it| is_elsewhere(it) || it.merit.is_as_fast_as(first.merit)));
    seconds.sort_by_key(|other| !is_elsewhere(other));
    seconds
}

/// Opens the best candidate that works, and a second if there is a use for it. Those that fail are added to the ports
/// that have been passed over.
pub fn open_best(settings: &Settings, Ports { candidates, passed_over }: &mut Ports) -> Vec<OpenPort> {
    let mut open = |choice: &ActivePort, budget| {
        let opened = OpenPort::open(settings, choice, budget);
        opened.inspect_err(|error| passed_over.push(refusal(settings, choice, error))).ok()
    };
    for (at, first) in candidates.iter().enumerate() {
        let others = if settings.get(&params::MAX_PORTS) > 1 { &candidates[at + 1..] } else { &[] };
        let seconds = seconds(first, others);
        let budget = Budget::new(settings).bytes / if seconds.is_empty() { 1 } else { 2 };
        let Some(main) = open(first, budget) else { continue };
        let second = seconds.into_iter().find_map(|choice| {
            // Each port reads its device's events for itself.
            let is_shared = Arc::ptr_eq(&choice.device, &first.device);
            let device = if is_shared { choice.device.reopen().ok()? } else { Arc::clone(&choice.device) };
            let mut second = open(&ActivePort { device, ..*choice }, budget)?;
            second.port.is_preferred = choice.merit == first.merit;
            second.address.is_preferred = second.port.is_preferred;
            Some(second)
        });
        return [main].into_iter().chain(second).collect();
    }
    Vec::new()
}
