//! This transport's entry in a few bytes: as many of its addresses as fit, the most promising first.
//!
//! ```text
//!   port for IPv4 │ port for IPv6 │ for each: family and length of prefix (1), address (4 or 16) │ zeros
//! ```

use std::cmp::Reverse;
use std::collections::HashSet;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::interfaces::Attachment;
use crate::paths::Entry;

/// What is added to the length of a prefix, for each family.
const IPV4: u8 = 1;
const IPV6: u8 = 64;

/// Writes `entry` into `room`, which holds zeros.
pub fn shrink(entry: &[u8], room: &mut [u8]) {
    let Ok(Entry { listeners, .. }) = postcard::from_bytes(entry) else { return };
    let Some((ports, mut room)) = room.split_first_chunk_mut::<4>() else { return };
    // An interface's further addresses reach little that its first does not.
    let mut seen = HashSet::new();
    let with_order = |(Attachment { interface, subnet, speed }, port)| {
        let ip = subnet.addr();
        ((ip.is_loopback(), ip.is_ipv6(), !seen.insert((interface, ip.is_ipv6())), Reverse(speed)), subnet, port)
    };
    let mut listeners = Vec::from_iter(listeners.into_iter().map(with_order));
    listeners.sort_by_key(|&(order, ..)| order);
    for (_, subnet, port) in listeners {
        let (family, bytes) = match subnet.addr() {
            IpAddr::V4(ip) => (0, [&[IPV4 + subnet.prefix_len()], &ip.octets()[..]].concat()),
            IpAddr::V6(ip) => (1, [&[IPV6 + subnet.prefix_len()], &ip.octets()[..]].concat()),
        };
        if let Some(place) = room.split_off_mut(..bytes.len()) {
            place.copy_from_slice(&bytes);
            ports.as_chunks_mut().0[family] = port.to_le_bytes();
        }
    }
}

/// The entry and its first place, if it has any.
pub fn expand(bytes: &[u8]) -> Option<(Vec<u8>, IpAddr)> {
    let (&[a, b, c, d], mut rest) = bytes.split_first_chunk()?;
    let listener = || {
        let (prefix, ip, port) = match *rest.split_off_first()? {
            mark @ IPV6.. => (mark - IPV6, <[u8; 16]>::try_from(rest.split_off(..16)?).ok()?.into(), [c, d]),
            mark => (mark.checked_sub(IPV4)?, <[u8; 4]>::try_from(rest.split_off(..4)?).ok()?.into(), [a, b]),
        };
        let subnet = IpNet::new(ip, prefix).ok()?;
        Some((Attachment { interface: subnet.trunc().to_string(), subnet, speed: 0 }, u16::from_le_bytes(port)))
    };
    let listeners: Vec<_> = std::iter::from_fn(listener).collect();
    let first = listeners.first()?.0.subnet.addr();
    Some((postcard::to_stdvec(&Entry { listeners, problem: None }).expect("a vector takes any entry"), first))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn survivors(subnets: &[&str]) -> Vec<String> {
        let listener = |subnet: &&str| {
            let subnet: IpNet = subnet.parse().unwrap();
            (Attachment { interface: "e".into(), subnet, speed: 0 }, if subnet.addr().is_ipv4() { 4 } else { 6 })
        };
        let mut room = [0; 27];
        let entry = Entry { listeners: subnets.iter().map(listener).collect(), problem: None };
        shrink(&postcard::to_stdvec(&entry).unwrap(), &mut room);
        let entry: Entry = postcard::from_bytes(&expand(&room).unwrap().0).unwrap();
        entry.listeners.iter().map(|(listener, port)| format!("{} {port}", listener.subnet)).collect()
    }

    #[test]
    fn loopback_gives_way_to_the_others() {
        assert_eq!(survivors(&["127.0.0.1/8", "::1/128"]), ["127.0.0.1/8 4", "::1/128 6"]);
        assert_eq!(survivors(&["127.0.0.1/8", "fd00::1/64", "10.0.0.1/32"]), ["10.0.0.1/32 4", "fd00::1/64 6"]);
        assert_eq!(survivors(&["10.0.0.1/0"; 9]).len(), 4);
    }
}
