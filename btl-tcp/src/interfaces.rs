//! This host's network interfaces, as far as the parameters allow them.

use std::io;
use std::net::IpAddr;

use estafet_mca::{Interface, Settings};
use ipnet::IpNet;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use serde::{Deserialize, Serialize};

use crate::params::{DISABLE_FAMILY, IF_EXCLUDE, IF_INCLUDE};

/// One address of one interface.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attachment {
    pub interface: String,
    /// The address, with the length of its subnet's prefix.
    pub subnet: IpNet,
    /// In Mbit/s, or zero if the driver does not say.
    pub speed: u32,
}

/// What this host has.
pub struct Interfaces {
    /// Those that the parameters allow.
    pub allowed: Vec<Attachment>,
    /// The others.
    pub forbidden: Vec<Attachment>,
    /// The user has named those that are allowed, so each is worth a rail.
    pub are_named: bool,
}

impl Interfaces {
    /// Those that are up. Link-local IPv6 addresses are left out: only their own host knows their scope.
    pub fn find(settings: &Settings) -> io::Result<Self> {
        let include = settings.get(&IF_INCLUDE);
        let exclude = settings.get(&IF_EXCLUDE);
        let found = nix::ifaddrs::getifaddrs()?
            .filter(|found| found.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING))
            .filter_map(|found| {
                let subnet = IpNet::with_netmask(ip(found.address?)?, ip(found.netmask?)?).ok()?;
                Some(Attachment { speed: speed(&found.interface_name), interface: found.interface_name, subnet })
            })
            .filter(|found| !matches!(found.subnet.addr(), IpAddr::V6(ip) if ip.is_unicast_link_local()));
        let (allowed, forbidden) = found.partition(|found| {
            let family = if found.subnet.addr().is_ipv4() { "4" } else { "6" };
            family != settings.get(&DISABLE_FAMILY)
                && (include.is_empty() || include.iter().any(|item| found.is(item, str::is_empty)))
                && !exclude.iter().any(|item| found.is(item, |rest| continues(item, rest)))
        });
        Ok(Self { allowed, forbidden, are_named: !include.is_empty() })
    }

    /// Why none is allowed.
    pub fn problem(&self) -> String {
        let names: Vec<_> = self.forbidden.iter().map(|it| format!("{} {}", it.interface, it.subnet)).collect();
        format!("btl_tcp_if_include and _if_exclude leave none of the interfaces that are up ({})", names.join(", "))
    }
}

impl Attachment {
    /// `may_follow` judges what the interface's name has beyond the one in `item`.
    fn is(&self, item: &Interface, may_follow: impl Fn(&str) -> bool) -> bool {
        match item {
            Interface::Within(subnet) => subnet.contains(&self.subnet.addr()),
            Interface::Named(name) => self
                .interface
                .split_at_checked(name.len())
                .is_some_and(|(start, rest)| start.eq_ignore_ascii_case(name) && may_follow(rest)),
        }
    }
}

/// `eth1` is continued by eth1.7, and not by eth10.
fn continues(item: &Interface, rest: &str) -> bool {
    let is_digit = |c: char| c.is_ascii_digit();
    !(item.to_string().ends_with(is_digit) && rest.starts_with(is_digit))
}

fn ip(address: SockaddrStorage) -> Option<IpAddr> {
    address.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
}

fn speed(interface: &str) -> u32 {
    let text = std::fs::read_to_string(format!("/sys/class/net/{interface}/speed"));
    text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
}
