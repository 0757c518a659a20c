//! Which of a peer's addresses to try, in what order, and which deserve a rail.

use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr};

use estafet_btl::Token;
use serde::{Deserialize, Serialize};

use crate::interfaces::{Attachment, Interfaces};

/// The name of this transport, and of its entry in an address.
pub const NAME: &str = "tcp";
pub const MOST_RAILS: usize = 64;
/// Of a host with more addresses, only the best are tried.
pub const MOST_PATHS: usize = 32;

/// This transport's entry in an address.
#[derive(Default, Serialize, Deserialize)]
pub struct Entry {
    /// Where the endpoint listens, each with its port.
    pub listeners: Vec<(Attachment, u16)>,
    /// Why it listens at no more.
    pub problem: Option<String>,
}

/// One way to a peer.
#[derive(Clone, Debug, PartialEq)]
pub struct Path {
    /// The kernel chooses, unless the user has named the interfaces, or it might take a forbidden one in the same subnet.
    pub from: Option<IpAddr>,
    pub to: SocketAddr,
    /// The peer's interface, and ours in the same subnet.
    interfaces: (String, Option<String>),
    speed: u32,
}

/// A peer, and ways to it.
pub struct Route {
    pub token: Token,
    pub paths: Vec<Path>,
}

/// The ways to `entry`, best first: loopback, then shared subnets by speed, then what must be routed.
pub fn rank(entry: &Entry, own: &Interfaces, is_local: bool) -> Vec<Path> {
    let path = |(listener, port): &(Attachment, u16)| {
        let to = listener.subnet.addr();
        let is_ours = own.allowed.iter().chain(&own.forbidden).any(|ours| ours.subnet.addr() == to);
        // Container and VM bridges have the same address on every host.
        (is_local || !(to.is_loopback() || is_ours)).then_some(())?;
        let sources = own.allowed.iter().filter(|ours| {
            let from = ours.subnet.addr();
            from.is_ipv4() == to.is_ipv4() && from.is_loopback() == to.is_loopback()
        });
        let source = sources.min_by_key(|ours| (!ours.subnet.contains(&to), Reverse(ours.speed)))?;
        Some(Path {
            from: (own.are_named || (!own.forbidden.is_empty() && source.subnet.contains(&to)))
                .then(|| source.subnet.addr()),
            to: SocketAddr::new(to, *port),
            interfaces: (listener.interface.clone(), source.subnet.contains(&to).then(|| source.interface.clone())),
            speed: listener.speed.min(source.speed),
        })
    };
    let mut paths: Vec<_> = entry.listeners.iter().filter_map(path).collect();
    paths.sort_by_key(|path| {
        let self_assigned = matches!(path.to.ip(), IpAddr::V4(ip) if ip.is_link_local());
        (
            !path.to.ip().is_loopback(),
            self_assigned,
            path.interfaces.1.is_none(),
            Reverse(path.speed),
            path.to.is_ipv6(),
        )
    });
    paths.truncate(MOST_PATHS);
    paths
}

/// A path for each rail beyond the first, which is on `first`. A slower interface would hold every
/// message up, so it gets none unless the user has named it.
pub fn rails(first: &Path, paths: &[Path], own: &Interfaces, links: usize) -> Vec<Path> {
    let mut used = vec![first];
    for path in paths.iter().filter(|_| !first.to.ip().is_loopback()) {
        let (theirs, ours) = &path.interfaces;
        let is_apart = used.iter().all(|other| other.interfaces.0 != *theirs && other.interfaces.1 != *ours);
        if is_apart && ours.is_some() && (own.are_named || (path.speed > 0 && path.speed >= first.speed)) {
            used.push(path);
        }
    }
    used.repeat(links).into_iter().take(MOST_RAILS).skip(1).cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attachments(list: &[(&str, &str, u32)]) -> Vec<Attachment> {
        let one = |&(name, subnet, speed): &(&str, &str, u32)| Attachment {
            interface: name.into(),
            subnet: subnet.parse().unwrap(),
            speed,
        };
        list.iter().map(one).collect()
    }

    fn targets(paths: &[Path]) -> Vec<String> {
        paths.iter().map(|path| path.to.ip().to_string()).collect()
    }

    #[test]
    fn the_fastest_shared_subnet_comes_first_and_only_its_equals_get_rails() {
        let host = |n: u8| {
            attachments(&[
                ("lo", "127.0.0.1/8", 0),
                ("docker0", "172.17.0.1/16", 100_000),
                ("wan", &format!("10.{n}.0.1/24"), 100_000),
                ("eth0", &format!("10.0.0.{n}/24"), 1000),
                ("ib0", &format!("fd00::{n}/64"), 100_000),
                ("ib0", &format!("10.0.1.{n}/24"), 100_000),
                ("ib1", &format!("10.0.2.{n}/24"), 100_000),
            ])
        };
        let mut own = Interfaces { allowed: host(1), forbidden: Vec::new(), are_named: false };
        let entry = Entry { listeners: host(2).into_iter().map(|listener| (listener, 9)).collect(), problem: None };
        let paths = rank(&entry, &own, false);
        assert_eq!(targets(&paths), ["10.0.1.2", "10.0.2.2", "fd00::2", "10.0.0.2", "10.2.0.1"]);
        assert_eq!(targets(&rails(&paths[0], &paths, &own, 2)), ["10.0.2.2", "10.0.1.2", "10.0.2.2"]);
        own.forbidden = attachments(&[("vpn", "10.8.0.1/24", 0)]);
        assert_eq!(rank(&entry, &own, false)[4].from, None);
        own.are_named = true;
        assert_eq!(targets(&rails(&paths[0], &paths, &own, 1)), ["10.0.2.2", "10.0.0.2"]);
        assert_eq!(targets(&rank(&entry, &own, true))[0], "127.0.0.1");
    }
}
