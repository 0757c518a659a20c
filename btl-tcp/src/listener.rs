//! The sockets at which an endpoint listens: at most one for each version of IP.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use estafet_btl::descriptors;
use estafet_mca::Settings;
use estafet_sys::Uninherited;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::net::{self, sockopt};

use crate::interfaces::Interfaces;
use crate::params::PORTS;
use crate::paths::Entry;
use crate::socket::{FLAGS, Options, Socket};

/// Open MPI's default range, which says only that any port will do.
const ANY_PORT: [usize; 2] = [1024, 64511];

pub struct Listener {
    socket: Uninherited,
    /// If some interfaces are forbidden, the addresses at which a call may arrive.
    only_at: Option<Vec<IpAddr>>,
}

/// Opens what can be opened, and describes it. A rank without a listener can still connect to others.
pub fn listen(settings: &Settings, options: &Options, own: &Interfaces) -> (Vec<Listener>, Entry) {
    let mut listeners = Vec::new();
    let mut entry = Entry { listeners: Vec::new(), problem: own.allowed.is_empty().then(|| own.problem()) };
    for (any, params) in [IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()].into_iter().zip(&PORTS) {
        let attachments = own.allowed.iter().filter(|listener| listener.subnet.addr().is_ipv4() == any.is_ipv4());
        let addresses: Vec<_> = attachments.clone().map(|listener| listener.subnet.addr()).collect();
        let at = match addresses[..] {
            [] => continue,
            [only] => only,
            _ => any,
        };
        let range @ [first, count] = params.each_ref().map(|param| settings.get(param));
        let last = (first + count - 1).min(u16::MAX.into());
        let mut ports = if range == ANY_PORT { 0..=0 } else { first as u16..=last as u16 };
        let taken = |result: &Result<_>| matches!(result, Err(Errno::ADDRINUSE | Errno::ACCESS));
        match ports.find_map(|port| Some(bind(options, SocketAddr::new(at, port))).filter(|result| !taken(result))) {
            Some(Ok((socket, port))) => {
                entry.listeners.extend(attachments.map(|listener| (listener.clone(), port)));
                listeners.push(Listener {
                    socket: socket.into(),
                    only_at: (!own.forbidden.is_empty()).then_some(addresses),
                });
            }
            Some(Err(error)) => _ = entry.problem.get_or_insert(format!("listening at {at} failed: {error}")),
            None => {
                let [min, range] = params.each_ref().map(|param| param.spec.name);
                entry.problem.get_or_insert(format!("no port from {first} to {last} was free ({min}, {range})"));
            }
        }
    }
    (listeners, entry)
}

fn bind(options: &Options, at: SocketAddr) -> Result<(OwnedFd, u16)> {
    let socket = options.open(at.ip())?;
    // The connections of the last job may linger at a fixed port.
    sockopt::set_socket_reuseaddr(&socket, at.port() != 0)?;
    if at.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    net::bind(&socket, &at)?;
    net::listen(&socket, i32::MAX)?;
    let port = SocketAddr::try_from(net::getsockname(&socket)?)?.port();
    Ok((socket, port))
}

impl Listener {
    /// Takes the next call, and returns it unless it came by a forbidden interface.
    pub fn accept(&self) -> Result<Option<Socket>> {
        // The kernel looks for a free descriptor before it looks for a caller.
        if poll(&mut [PollFd::new(self, PollFlags::IN)], Some(&Timespec::default())) == Ok(0) {
            return Err(Errno::AGAIN);
        }
        let socket = descriptors::open(|| net::accept_with(self, FLAGS))?;
        let ends = net::getsockname(&socket).ok().zip(net::getpeername(&socket).ok().flatten());
        let ends = ends.and_then(|(here, there)| SocketAddr::try_from(here).ok().zip(there.try_into().ok()));
        let ends = ends.filter(|(here, _)| self.only_at.as_ref().is_none_or(|allowed| allowed.contains(&here.ip())));
        Ok(ends.map(|(_, there)| Socket::new(socket, there)))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
