//! Which adapter and port a rank uses.

use std::fs;
use std::sync::Arc;

use estafet_mca::Settings;
use estafet_sys::CpuSet;
use estafet_sys::Topology;
use estafet_sys::verbs::IBV_PORT_ACTIVE;

use crate::ibv::{Device, Port};
use crate::params::{IF_EXCLUDE, IF_INCLUDE};

/// Why an endpoint has no verbs.
#[derive(Debug)]
pub enum Unavailable {
    /// There is no active port, which needs no warning.
    NoDevice(String),
    /// There is one, and the user should be told why it is of no use.
    Unusable(String),
}

/// A port that is active.
pub struct ActivePort {
    pub device: Arc<Device>,
    pub number: u8,
    pub port: Port,
}

impl ActivePort {
    pub fn is_infiniband(&self) -> bool {
        const LINK_LAYER_ETHERNET: u8 = 2;
        self.port.link_layer != LINK_LAYER_ETHERNET
    }

    /// The CPUs beside its slot, if it has one.
    fn cpus(&self) -> Vec<usize> {
        let list = fs::read_to_string(self.device.directory.join("device/local_cpulist")).unwrap_or_default();
        CpuSet::parse(&list).iter().collect()
    }
}

/// The nearest of the ports that are active and allowed. InfiniBand goes before RoCE: a host that
/// has both mostly has its Ethernet for other things.
pub fn choose(settings: &Settings) -> Result<ActivePort, Unavailable> {
    // Most machines have none, and need not pay for loading the library and its providers.
    if fs::read_dir("/sys/class/infiniband").map_or(true, |mut entries| entries.next().is_none()) {
        return Err(Unavailable::NoDevice("this host has no RDMA device".into()));
    }
    let api = estafet_sys::verbs().map_err(|why| Unavailable::NoDevice(format!("{why}; install rdma-core")))?;
    let include = settings.get(&IF_INCLUDE);
    let exclude = settings.get(&IF_EXCLUDE);
    let lists = |list: &[String], name: &str| list.iter().any(|item| item.eq_ignore_ascii_case(name));
    let mut choices = Vec::new();
    let mut passed_over = Vec::new();
    let mut trouble = None;
    for (name, device) in Device::open_all(api, |name| !lists(&exclude, name)) {
        let Ok(device) = device.inspect_err(|error| trouble = Some(format!("{name}: {error}"))) else { continue };
        for number in 1..=device.limits.phys_port_cnt {
            let full = format!("{name}:{number}");
            let is_included = include.is_empty() || lists(&include, &name) || lists(&include, &full);
            match device.port(number).ok().filter(|port| port.state == IBV_PORT_ACTIVE) {
                Some(port) if is_included && !lists(&exclude, &full) => {
                    choices.push(ActivePort { device: Arc::clone(&device), number, port })
                }
                Some(_) => passed_over.push(format!("{full} is not allowed")),
                None => passed_over.push(format!("{full} is not active")),
            }
        }
    }
    let has_infiniband = choices.iter().any(ActivePort::is_infiniband);
    choices.retain(|choice| choice.is_infiniband() == has_infiniband);
    if choices.is_empty() {
        let why = format!(
            "no RDMA port can be used ({})",
            passed_over.into_iter().chain(trouble.clone()).collect::<Vec<_>>().join(", ")
        );
        return Err(if trouble.is_some() || !include.is_empty() {
            Unavailable::Unusable(why)
        } else {
            Unavailable::NoDevice(why)
        });
    }
    let topology = (choices.len() > 1).then(|| Topology::load(None)).flatten();
    let places: Vec<_> = choices.iter().map(ActivePort::cpus).collect();
    Ok(choices.swap_remove(nearest(topology.as_ref(), CpuSet::current().iter().next().unwrap_or(0), &places)))
}

/// Which of `places` is nearest to `cpu`, or the first of those that are.
fn nearest(topology: Option<&Topology>, cpu: usize, places: &[Vec<usize>]) -> usize {
    let distance = |place: &[usize]| match topology {
        Some(topology) => topology.distance(cpu, place).unwrap_or(usize::MAX),
        None => (!place.contains(&cpu)).into(),
    };
    (0..places.len()).min_by_key(|&index| distance(&places[index])).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_adapter_on_the_ranks_node_is_nearest_and_then_one_in_its_package() {
        let topology = Topology::load(Some(c"package:2 numa:2 core:2 pu:2")).expect("hwloc is installed");
        let places = ["", "12-15\n", "0-1,2,3\n", "8-11\n"].map(|list| Vec::from_iter(CpuSet::parse(list).iter()));
        assert_eq!([0, 5, 9, 15].map(|cpu| nearest(Some(&topology), cpu, &places)), [2, 2, 3, 1]);
        assert_eq!([0, 5].map(|cpu| nearest(None, cpu, &places)), [2, 0]);
    }
}
