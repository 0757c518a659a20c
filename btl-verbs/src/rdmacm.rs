//! The handshake through librdmacm, which finds each path by IP, as the fabric's manager would have it.
//!
//! A connection request has room for one message. So the listener rejects the first with its
//! challenge, and accepts the second, which brings the proof.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use estafet_btl::Token;
use estafet_btl::connection::{Call, Connections};
use estafet_sys::verbs::ibv_qp_attr;

use crate::adapter::Adapter;
use crate::address::{Listener, PortAddress, closeness};
use crate::connect_method::ConnectMethod;
use crate::ibv::Qp;
use crate::ibv::cm::{Channel, ConnectionParams, Event, Id};

const PAUSE: Duration = Duration::from_millis(250);
const MOST_LISTENERS: usize = 8;

/// Names a call across its two requests. It goes before each message.
type Tag = [u8; 4];

#[derive(Default)]
struct Handshake {
    tag: Tag,
    /// The request under way. That of a link stays, since dropping it would tell the peer that we have gone.
    id: Option<Id>,
    /// For a call of ours. The first is the one in use.
    paths: VecDeque<[SocketAddr; 2]>,
    request_data: Vec<u8>,
    qp_number: Option<u32>,
    is_connected: bool,
    retry: Option<Instant>,
    last_error: Option<String>,
}

pub struct Rdmacm {
    handshakes: HashMap<Call, Handshake>,
    by_id: HashMap<usize, Call>,
    by_tag: HashMap<Tag, Call>,
    first_tag: u32,
    listeners: Vec<(Id, SocketAddr)>,
    channel: Arc<Channel>,
    adapter: Arc<Adapter>,
}

/// Link-local addresses are left out: only their own host knows their scope.
fn local_addresses() -> io::Result<Vec<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|found| found.address);
    let ips = addresses.filter_map(|at| {
        at.as_sockaddr_in().map(|v4| v4.ip().into()).or(at.as_sockaddr_in6().map(|v6| v6.ip().into()))
    });
    Ok(ips
        .filter(|ip: &IpAddr| !ip.is_loopback() && !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()))
        .collect())
}

impl Rdmacm {
    /// Listens at the addresses of our port, and says so in `port`.
    pub fn open(adapter: &Arc<Adapter>, port: &mut PortAddress) -> io::Result<Self> {
        let channel = Channel::open()?;
        let mut listeners = Vec::new();
        let is_allowed = |ip: &IpAddr| port.lid.is_some() || port.gids.iter().any(|gid| gid.ip() == *ip);
        for ip in local_addresses()?.into_iter().filter(is_allowed) {
            let id = Id::new(&channel)?;
            let is_ours =
                id.bind(SocketAddr::new(ip, 0)).is_ok_and(|at| at == Some((adapter.device.name.clone(), adapter.port)));
            if is_ours && listeners.len() < MOST_LISTENERS {
                let at = SocketAddr::new(ip, id.listen()?);
                listeners.push((id, at));
            }
        }
        if listeners.is_empty() {
            return Err(io::Error::other(format!(
                "rdmacm finds no IP address on {port}; try btl_verbs_cpc_include=udcm"
            )));
        }
        port.listener = Listener::Listeners(listeners.iter().map(|(_, at)| *at).collect());
        let first_tag = Token::random()?.word() as u32;
        let (handshakes, by_id, by_tag) = Default::default();
        Ok(Self { handshakes, by_id, by_tag, first_tag, listeners, channel, adapter: Arc::clone(adapter) })
    }

    fn set_id(&mut self, call: Call, id: Option<Id>) {
        let Some(handshake) = self.handshakes.get_mut(&call) else { return };
        handshake.id.as_ref().map(|old| self.by_id.remove(&old.name()));
        self.by_id.extend(id.as_ref().map(|new| (new.name(), call)));
        handshake.id = id;
    }

    fn request(&mut self, call: Call, now: Instant) {
        let [from, to] = self.handshakes[&call].paths[0];
        match Id::new(&self.channel).and_then(|id| id.resolve_address(from, to).map(|()| id)) {
            Ok(id) => self.set_id(call, Some(id)),
            Err(error) => self.fail_attempt(call, error.to_string(), now),
        }
    }

    /// A call of ours is tried again, by its next path. For the rest, the queue pair will tell.
    fn fail_attempt(&mut self, call: Call, why: String, now: Instant) {
        self.set_id(call, None);
        match self.handshakes.get_mut(&call) {
            Some(handshake) if handshake.is_connected => self.close(call),
            Some(handshake) if !handshake.paths.is_empty() => {
                handshake.last_error = Some(format!("{}: {why}", handshake.paths[0][1]));
                handshake.retry = Some(now + PAUSE);
                handshake.paths.rotate_left(1);
            }
            _ => {}
        }
    }

    fn params(&self, handshake: &Handshake) -> ConnectionParams {
        ConnectionParams {
            qp_number: handshake.qp_number.expect("its queue pair has been made"),
            reads: self.adapter.reads,
        }
    }

    fn take_request(
        &mut self,
        id: Id,
        data: &[u8],
        connections: &mut Connections,
        now: Instant,
    ) -> Option<(Call, Vec<u8>)> {
        let (&tag, request_data) = data.split_first_chunk()?;
        let call = *self.by_tag.entry(tag).or_insert_with(|| connections.accept(now));
        (!self.handshakes.entry(call).or_insert_with(|| Handshake { tag, ..Handshake::default() }).is_connected)
            .then_some(())?;
        self.set_id(call, Some(id));
        Some((call, request_data.to_vec()))
    }
}

impl ConnectMethod for Rdmacm {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    fn open(&mut self, call: Call, port: &PortAddress, qp_number: u32) -> bool {
        let Listener::Listeners(listeners) = &port.listener else { return false };
        let sources = self.listeners.iter().map(|(_, at)| SocketAddr::new(at.ip(), 0));
        let pairs = sources.flat_map(|from| listeners.iter().take(MOST_LISTENERS).map(move |&to| [from, to]));
        let mut paths: Vec<_> = pairs.filter(|[from, to]| from.is_ipv4() == to.is_ipv4()).collect();
        let as_v6 = |at: SocketAddr| match at.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        paths.sort_by_key(|&[from, to]| (from.is_ipv6(), Reverse(closeness(as_v6(from), as_v6(to)))));
        let tag = self.first_tag.wrapping_add(call.0 as u32).to_le_bytes();
        let has_path = !paths.is_empty();
        self.handshakes.extend(has_path.then(|| {
            (call, Handshake { tag, paths: paths.into(), qp_number: Some(qp_number), ..Handshake::default() })
        }));
        has_path
    }

    fn has(&self, call: Call) -> bool {
        self.handshakes.contains_key(&call)
    }

    fn send(&mut self, call: Call, message: Vec<u8>, now: Instant) {
        let Some(handshake) = self.handshakes.get_mut(&call) else { return };
        if !handshake.paths.is_empty() {
            handshake.request_data = [&handshake.tag[..], &message].concat();
            return self.request(call, now);
        }
        let handshake = &self.handshakes[&call];
        // An answer that cannot be given is one that the initiator does not get.
        let _ = handshake.id.as_ref().map(|id| {
            if handshake.is_connected { id.accept(self.params(handshake), &message) } else { id.reject(&message) }
        });
        if !handshake.is_connected {
            self.set_id(call, None);
        }
    }

    fn connect_qp(&mut self, call: Call, qp: &Qp) -> io::Result<()> {
        let handshake = self.handshakes.get_mut(&call).expect("the call is open");
        let id = handshake.id.as_ref().ok_or_else(|| io::Error::other("the peer has withdrawn its request"))?;
        self.adapter.connect(qp, |state| {
            let attr = id.attributes(state)?;
            let [max_rd_atomic, max_dest_rd_atomic] =
                [attr.max_rd_atomic, attr.max_dest_rd_atomic].map(|n| n.min(self.adapter.reads));
            Ok(ibv_qp_attr { max_rd_atomic, max_dest_rd_atomic, ..attr })
        })?;
        handshake.qp_number = Some(qp.number);
        handshake.is_connected = true;
        if handshake.paths.is_empty() { Ok(()) } else { id.establish() }
    }

    fn close(&mut self, call: Call) {
        self.set_id(call, None);
        self.handshakes
            .remove(&call)
            .filter(|handshake| handshake.paths.is_empty())
            .map(|handshake| self.by_tag.remove(&handshake.tag));
    }

    fn receive(&mut self, connections: &mut Connections, now: Instant) -> Option<(Call, Vec<u8>)> {
        loop {
            let (name, event) = self.channel.next_event()?;
            if let Event::Request(id, data) = event {
                match self.take_request(id, &data, connections, now) {
                    None => continue,
                    heard => return heard,
                }
            }
            let Some((&call, handshake)) = self.by_id.get(&name).map(|call| (call, &self.handshakes[call])) else {
                continue;
            };
            let id = handshake.id.as_ref().expect("it is found by its id");
            let result = match event {
                Event::AddressResolved => id.resolve_route(),
                Event::RouteResolved => id.connect(self.params(handshake), &handshake.request_data),
                Event::Answer(data) if !handshake.paths.is_empty() && !handshake.is_connected => {
                    return Some((call, data));
                }
                Event::Ended(why) => Err(io::Error::other(why)),
                _ => Ok(()),
            };
            result.unwrap_or_else(|error| self.fail_attempt(call, error.to_string(), now));
        }
    }

    fn tick(&mut self, now: Instant) -> Option<Instant> {
        let due = self
            .handshakes
            .iter_mut()
            .filter_map(|(&call, handshake)| handshake.retry.take_if(|due| *due <= now).map(|_| call));
        for call in due.collect::<Vec<_>>() {
            self.request(call, now);
        }
        self.handshakes.values().filter_map(|handshake| handshake.retry).min()
    }

    fn last_error(&self, call: Call) -> Option<&str> {
        self.handshakes.get(&call)?.last_error.as_deref()
    }
}
