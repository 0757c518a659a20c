//! Which ports a rank may use, best first.
//!
//! InfiniBand goes before RoCE, since a host that has both mostly has its Ethernet for other things. Then the faster
//! goes first, and then the nearer. The ranks of a host take turns among ports that are equal in all that.

use std::cmp::Reverse;
use std::sync::Arc;
use std::{fmt, fs, io};

use estafet_mca::Settings;
use estafet_sys::verbs::IBV_PORT_ACTIVE;
use estafet_sys::{CpuSet, Topology};

use crate::ibv::{Device, Port};
use crate::params::{IF_EXCLUDE, IF_INCLUDE, MAX_PORTS};

/// Why an endpoint has no verbs.
#[derive(Debug)]
pub enum Unavailable {
    /// There is no active port, which needs no warning.
    NoDevice(String),
    /// There is one, and the user should be told why it is of no use.
    Unusable(String),
}

/// What makes one port better than another. The least is the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Merit {
    is_ethernet: bool,
    megabits: Reverse<u32>,
    /// From this rank's CPU.
    distance: usize,
}

impl Merit {
    /// Whether the two differ at most in their distance.
    pub fn is_as_fast_as(self, other: Self) -> bool {
        (self.is_ethernet, self.megabits) == (other.is_ethernet, other.megabits)
    }

    /// Why a port that comes after one of the merit `best` does so.
    pub fn shortcoming(self, best: Self) -> &'static str {
        match () {
            () if self.is_ethernet != best.is_ethernet => "InfiniBand goes before RoCE",
            () if self.megabits != best.megabits => "it is slower",
            () if self.distance != best.distance => "it is further from this CPU",
            () => "it is as good, and other ranks take it",
        }
    }
}

impl fmt::Display for Merit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_ethernet { "RoCE" } else { "InfiniBand" };
        write!(f, "{} Gb/s {kind}", f64::from(self.megabits.0) / 1000.0)
    }
}

/// A port that is active, and has all that this transport needs.
pub struct ActivePort {
    pub device: Arc<Device>,
    pub number: u8,
    pub port: Port,
    pub merit: Merit,
}

impl ActivePort {
    fn new(device: &Arc<Device>, number: u8, port: Port) -> Self {
        const LINK_LAYER_ETHERNET: u8 = 2;
        let merit = Merit {
            is_ethernet: port.link_layer == LINK_LAYER_ETHERNET,
            megabits: Reverse(megabits(port.active_width, port.active_speed)),
            distance: 0,
        };
        Self { device: Arc::clone(device), number, port, merit }
    }

    /// Such as `mlx5_0:1`.
    pub fn name(&self) -> String {
        format!("{}:{}", self.device.name, self.number)
    }

    pub fn is_infiniband(&self) -> bool {
        !self.merit.is_ethernet
    }

    /// The prefix of its subnet, on InfiniBand.
    pub fn subnet(&self) -> Option<[u8; 8]> {
        self.device.gid(self.number, 0).filter(|_| self.is_infiniband())?.first_chunk().copied()
    }

    /// The CPUs beside its slot, if it has one.
    fn cpus(&self) -> Vec<usize> {
        let list = fs::read_to_string(self.device.directory.join("device/local_cpulist")).unwrap_or_default();
        CpuSet::parse(&list).iter().collect()
    }
}

/// A link's speed, from the codes of ibv_query_port(3) for its lanes and for the speed of each.
fn megabits(width: u8, speed: u8) -> u32 {
    let lanes = [1, 4, 8, 12, 2].get(width.trailing_zeros() as usize).unwrap_or(&0);
    let each = [2500, 5000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000].get(speed.trailing_zeros() as usize);
    lanes * each.unwrap_or(&0)
}

/// A port, or a whole device, that is not a candidate.
pub struct PassedOver {
    pub name: String,
    /// The rest of a sentence that starts with the name.
    pub why: String,
    /// It is not that the port is down or left out, so the user may expect it to work.
    pub is_fault: bool,
}

impl PassedOver {
    pub fn fault(name: String, error: &io::Error) -> Self {
        Self { name, why: format!("cannot be used: {error}"), is_fault: true }
    }
}

/// All ports of this host.
#[derive(Default)]
pub struct Ports {
    /// Best first.
    pub candidates: Vec<ActivePort>,
    pub passed_over: Vec<PassedOver>,
}

/// Why no port of `device` will do.
fn lack(device: &Device) -> Option<&'static str> {
    match () {
        () if device.is_iwarp => Some("is iWARP, which has no datagrams"),
        () if device.limits.max_srq == 0 => Some("has no shared receive queue"),
        () => None,
    }
}

impl Ports {
    /// As the rank of this number on its host sees them.
    pub fn find(settings: &Settings, local_rank: usize) -> Result<Self, Unavailable> {
        // Most machines have none, and need not pay for loading the library and its providers.
        if fs::read_dir("/sys/class/infiniband").map_or(true, |mut entries| entries.next().is_none()) {
            return Err(Unavailable::NoDevice("this host has no RDMA device".into()));
        }
        let api = estafet_sys::verbs().map_err(|why| Unavailable::NoDevice(format!("{why}; install rdma-core")))?;
        let include = settings.get(&IF_INCLUDE);
        let exclude = settings.get(&IF_EXCLUDE);
        let lists = |list: &[String], name: &str| list.iter().any(|item| item.eq_ignore_ascii_case(name));
        let mut ports = Self::default();
        for (name, device) in Device::open_all(api, |name| !lists(&exclude, name)) {
            let is_allowed = |port: &str| {
                (include.is_empty() || lists(&include, &name) || lists(&include, port)) && !lists(&exclude, port)
            };
            match device {
                Ok(device) => ports.add(&device, is_allowed),
                Err(error) => ports.passed_over.push(PassedOver::fault(name, &error)),
            }
        }
        let topology = (ports.candidates.len() > 1).then(|| Topology::load(None)).flatten();
        let cpu = CpuSet::current().iter().next().unwrap_or(0);
        for candidate in &mut ports.candidates {
            candidate.merit.distance = distance(topology.as_ref(), cpu, &candidate.cpus());
        }
        let turn = if settings.get(&MAX_PORTS) > 1 { local_rank } else { 0 };
        sort(&mut ports.candidates, |candidate| candidate.merit, turn);
        Ok(ports)
    }

    fn add(&mut self, device: &Arc<Device>, is_allowed: impl Fn(&str) -> bool) {
        for number in 1..=device.limits.phys_port_cnt {
            let name = format!("{}:{number}", device.name);
            let port = device.port(number).ok().filter(|port| port.state == IBV_PORT_ACTIVE);
            let (why, is_fault) = match (port, lack(device)) {
                (None, _) => ("is not active", false),
                _ if !is_allowed(&name) => ("is not allowed", false),
                (_, Some(lack)) => (lack, true),
                (Some(port), None) => {
                    self.candidates.push(ActivePort::new(device, number, port));
                    continue;
                }
            };
            self.passed_over.push(PassedOver { name, why: why.into(), is_fault });
        }
    }

    /// Why there is no verbs, when every port has been passed over.
    pub fn into_unavailable(self, settings: &Settings) -> Unavailable {
        let reasons = Vec::from_iter(self.passed_over.iter().map(|it| format!("{} {}", it.name, it.why)));
        let why = format!("no RDMA port can be used ({})", reasons.join(", "));
        if self.passed_over.iter().any(|it| it.is_fault) || !settings.get(&IF_INCLUDE).is_empty() {
            Unavailable::Unusable(why)
        } else {
            Unavailable::NoDevice(why)
        }
    }
}

fn distance(topology: Option<&Topology>, cpu: usize, place: &[usize]) -> usize {
    match topology {
        Some(topology) => topology.distance(cpu, place).unwrap_or(usize::MAX),
        None => (!place.contains(&cpu)).into(),
    }
}

/// Puts the best first, and among those the one whose turn `local_rank` is. That of rank 0 follows it, so that all ranks
/// have a port in common even if each is cabled to a fabric of its own.
fn sort<T>(ports: &mut [T], merit: impl Fn(&T) -> Merit, local_rank: usize) {
    ports.sort_by_key(&merit);
    let Some(best) = ports.first().map(&merit) else { return };
    let equal = ports.iter().filter(|port| merit(port) == best).count();
    // Launchers often deal ranks out to the sockets in turn, so that those near one group of ports are this far apart.
    let groups = ports.iter().filter(|port| merit(port).is_as_fast_as(best)).count() / equal;
    ports[..=local_rank / groups % equal].rotate_right(1);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_adapter_on_the_ranks_node_is_nearest_and_then_one_in_its_package() {
        let topology = Topology::load(Some(c"package:2 numa:2 core:2 pu:2")).expect("libhwloc was not found");
        let places = ["", "12-15\n", "0-1,2,3\n", "8-11\n"].map(|list| Vec::from_iter(CpuSet::parse(list).iter()));
        let nearest = |topology, cpu| (0..places.len()).min_by_key(|&at| distance(topology, cpu, &places[at])).unwrap();
        assert_eq!([0, 5, 9, 15].map(|cpu| nearest(Some(&topology), cpu)), [2, 2, 3, 1]);
        assert_eq!([0, 5].map(|cpu| nearest(None, cpu)), [2, 0]);
    }

    #[test]
    fn speed_goes_before_distance_and_ranks_take_turns_among_equals() {
        let first = |ports: &[(bool, u32, usize)], local_rank| {
            let merit = |&at: &usize| {
                let (is_ethernet, megabits, distance) = ports[at];
                Merit { is_ethernet, megabits: Reverse(megabits), distance }
            };
            let mut order = Vec::from_iter(0..ports.len());
            sort(&mut order, merit, local_rank);
            order[0]
        };
        assert_eq!(first(&[(true, megabits(1, 32), 0), (true, megabits(2, 64), 9)], 0), 1);
        assert_eq!(first(&[(true, 400, 0), (false, 100, 9)], 0), 1);
        assert_eq!([0, 1, 2].map(|rank| first(&[(false, 100, 0); 2], rank)), [0, 1, 0]);
        let two_on_each_socket = [(false, 100, 9), (false, 100, 9), (false, 100, 0), (false, 100, 0)];
        assert_eq!([1, 3, 5, 7].map(|rank| first(&two_on_each_socket, rank)), [2, 3, 2, 3]);
    }
}
