//! What an endpoint publishes of its port, and the paths between two ports.

use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use estafet_btl::Address;
use serde::{Deserialize, Serialize};

use crate::port_selection::ActivePort;

/// The name of this transport, and of its entry in an address.
pub const NAME: &str = "verbs";
/// Of a port with more, only the best are tried.
const MOST_GIDS: usize = 16;
const SUBNET_PREFIX_BITS: u32 = 64;
/// An endpoint opens no more than this. A remote key has room for as many of the adapters' keys.
pub const MOST_PORTS: usize = 2;
/// Among a port's flags.
const IBV_QPF_GRH_REQUIRED: u8 = 1;

/// An entry of a GID table.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    /// RoCE v2, which routers pass on.
    pub is_v2: bool,
}

/// One port of an endpoint. This transport's entry in an address lists them, best first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortAddress {
    /// Such as `mlx5_0:1`.
    pub name: String,
    /// No port of its endpoint is faster, or as fast and nearer.
    pub is_preferred: bool,
    /// On InfiniBand.
    pub lid: Option<u16>,
    /// Whether a LID alone does not reach it, as with a virtual function.
    pub needs_gids: bool,
    pub gids: Vec<Gid>,
    /// The index that the user has chosen.
    pub forced: Option<u8>,
    pub listener: Listener,
}

/// Where an endpoint takes calls.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Listener {
    /// The number of its queue pair for datagrams.
    Datagrams(u32),
    /// Its rdmacm listeners.
    Listeners(Vec<SocketAddr>),
}

/// From one of our GIDs to one of a peer's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Path {
    pub from: Gid,
    pub to: Gid,
    pub lid: Option<u16>,
    /// Whether its packets carry GIDs. Within an InfiniBand subnet, LIDs are usually enough.
    pub is_global: bool,
}

impl Gid {
    pub fn ip(&self) -> IpAddr {
        self.address.to_canonical()
    }

    /// Those that can talk to each other have the same, and the least is the most likely to work.
    fn class(&self) -> (bool, bool, bool) {
        (!self.is_v2, self.address.is_unicast_link_local(), self.ip().is_ipv6())
    }
}

/// The number of leading bits that two addresses have in common.
pub fn closeness(one: Ipv6Addr, other: Ipv6Addr) -> u32 {
    (one.to_bits() ^ other.to_bits()).leading_zeros()
}

impl PortAddress {
    /// Its listener is still to be opened.
    pub fn new(choice: &ActivePort, forced: Option<u8>) -> Self {
        let ActivePort { device, number, port, .. } = choice;
        let types = device.directory.join(format!("ports/{number}/gid_attrs/types"));
        let gid = |index: u8| {
            let address = device.gid(*number, index)?.into();
            let is_v2 = std::fs::read_to_string(types.join(index.to_string())).is_ok_and(|kind| kind.contains("v2"));
            Some(Gid { index, address, is_v2 })
        };
        // The other entries of an InfiniBand port are aliases, for virtual functions.
        let last = if choice.is_infiniband() { 0 } else { (port.gid_tbl_len - 1).clamp(0, 255) as u8 };
        let mut gids: Vec<_> = forced.map_or(0..=last, |index| index..=index).filter_map(gid).collect();
        gids.sort_by_key(Gid::class);
        gids.truncate(MOST_GIDS);
        let name = choice.name();
        let lid = choice.is_infiniband().then_some(port.lid);
        let needs_gids = lid.is_none() || port.flags & IBV_QPF_GRH_REQUIRED != 0;
        Self { name, is_preferred: true, lid, needs_gids, gids, forced, listener: Listener::Listeners(Vec::new()) }
    }

    /// The paths to `other`, best first.
    pub fn paths(&self, other: &Self) -> Vec<Path> {
        let path =
            |from: Gid, to: Gid| Path { from, to, lid: other.lid, is_global: self.needs_gids || other.needs_gids };
        let pairs = self.gids.iter().flat_map(|&from| other.gids.iter().map(move |&to| path(from, to)));
        let fits = |path: &Path| match (self.lid, other.lid) {
            (None, None) => path.from.class() == path.to.class(),
            // Only the subnet manager knows a way through a router, and only rdmacm asks it.
            (Some(_), Some(_)) => closeness(path.from.address, path.to.address) >= SUBNET_PREFIX_BITS,
            _ => false,
        };
        let mut paths: Vec<_> = pairs.filter(fits).collect();
        paths.sort_by_key(|path| (path.from.class(), Reverse(closeness(path.from.address, path.to.address))));
        paths.truncate(MOST_GIDS);
        paths
    }
}

/// The ports in `address`, unless its entry is damaged.
pub fn ports_of(address: &Address) -> Option<Vec<PortAddress>> {
    let ports: Vec<PortAddress> = postcard::from_bytes(address.entry(NAME)?).ok()?;
    (1..=MOST_PORTS).contains(&ports.len()).then_some(ports)
}

/// The pairs of one of our ports and one of a peer's, in the order in which to try them. Among equals, ports of one
/// name come first, since a site cables those to the same fabric.
pub fn port_pairs(ours: &[PortAddress], theirs: &[PortAddress]) -> Vec<[usize; 2]> {
    let mut pairs = Vec::from_iter((0..ours.len()).flat_map(|from| (0..theirs.len()).map(move |to| [from, to])));
    pairs.sort_by_key(|&[from, to]| {
        let (from, to) = (&ours[from], &theirs[to]);
        (Reverse(u8::from(from.is_preferred) + u8::from(to.is_preferred)), from.name != to.name)
    });
    pairs
}

impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind =
            |gid: &Gid| self.lid.map_or(format!("RoCE v{}", 1 + u8::from(gid.is_v2)), |lid| format!("LID {lid}"));
        let gids: Vec<_> =
            self.gids.iter().map(|gid| format!("GID {} = {}, {}", gid.index, gid.ip(), kind(gid))).collect();
        match (self.forced, gids.join("; ")) {
            (Some(index), list) if list.is_empty() => {
                write!(f, "{} (GID {index}, as forced, which is empty)", self.name)
            }
            (Some(_), list) => write!(f, "{} ({list}, as forced)", self.name),
            (None, list) => write!(f, "{} ({list})", self.name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(lid: Option<u16>, gids: &[(&str, bool)]) -> PortAddress {
        let gid = |(index, (address, is_v2)): (usize, &(&str, bool))| Gid {
            index: index as u8,
            address: address.parse().unwrap(),
            is_v2: *is_v2,
        };
        let gids = gids.iter().enumerate().map(gid).collect();
        PortAddress {
            name: String::new(),
            is_preferred: true,
            lid,
            needs_gids: lid.is_none(),
            gids,
            forced: None,
            listener: Listener::Datagrams(0),
        }
    }

    #[test]
    fn roce_prefers_v2_and_a_shared_routable_subnet() {
        let ours = address(
            None,
            &[("fe80::1", false), ("fe80::1", true), ("::ffff:10.1.0.1", true), ("::ffff:10.2.0.1", true)],
        );
        let theirs = address(
            None,
            &[("fe80::2", false), ("::ffff:10.2.0.2", false), ("::ffff:10.2.0.2", true), ("fd00::2", true)],
        );
        let paths = ours.paths(&theirs);
        assert!(paths.iter().all(|path| path.is_global));
        assert_eq!(
            paths.iter().map(|path| (path.from.index, path.to.index)).collect::<Vec<_>>(),
            [(3, 2), (2, 2), (0, 0)]
        );
    }

    #[test]
    fn preferred_ports_are_paired_first_and_then_those_of_one_name() {
        let port = |name: &str, is_preferred| PortAddress { name: name.into(), is_preferred, ..address(None, &[]) };
        let [ours, theirs] = [["a", "b"], ["b", "a"]].map(|names| names.map(|name| port(name, true)));
        assert_eq!(port_pairs(&ours, &theirs), [[0, 1], [1, 0], [0, 0], [1, 1]]);
        let [ours, theirs] = [["a", "b"], ["b", "a"]].map(|[near, far]| [port(near, true), port(far, false)]);
        assert_eq!(port_pairs(&ours, &theirs), [[0, 0], [0, 1], [1, 0], [1, 1]]);
    }

    #[test]
    fn infiniband_uses_lids_within_a_subnet_and_never_meets_roce() {
        let [ours, near, far] =
            [(1, "fe80::1"), (2, "fe80::2"), (3, "fec0::3")].map(|(lid, gid)| address(Some(lid), &[(gid, false)]));
        let path = |other| ours.paths(other).first().map(|path| (path.lid, path.is_global));
        assert_eq!([path(&near), path(&far)], [Some((Some(2), false)), None]);
        assert_eq!(path(&address(None, &[("fe80::2", false)])), None);
        let virtual_function = PortAddress { needs_gids: true, ..near.clone() };
        assert!(ours.paths(&virtual_function)[0].is_global && virtual_function.paths(&ours)[0].is_global);
    }
}
