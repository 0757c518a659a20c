//! librdmacm, for queue pairs that we manage ourselves.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use estafet_sys::CloseOnFork;
use estafet_sys::rdmacm::*;
use estafet_sys::verbs::{ibv_qp_attr, ibv_qp_state};
use nix::sys::socket::{SockaddrLike, SockaddrStorage};

use super::{Handle, check, text};

const RESOLVE_MILLISECONDS: i32 = 2000;
/// The status of a rejection that the other program has made, on InfiniBand and RoCE.
const REJECTED_BY_CONSUMER: i32 = 28;

pub struct Channel {
    api: &'static Rdmacm,
    handle: Handle<rdma_event_channel>,
    mark: Option<CloseOnFork>,
}

/// One end of one attempt at a connection, or a listener.
pub struct Id {
    handle: Handle<rdma_cm_id>,
    channel: Arc<Channel>,
}

/// What has happened to an id. Private data comes padded with zeros.
pub enum Event {
    AddressResolved,
    RouteResolved,
    Request(Id, Vec<u8>),
    /// The listener has accepted or rejected.
    Answer(Vec<u8>),
    Established,
    Ended(String),
}

/// What we say of our queue pair.
#[derive(Clone, Copy)]
pub struct ConnectionParams {
    pub qp_number: u32,
    pub reads: u8,
}

impl Channel {
    pub fn open() -> io::Result<Arc<Self>> {
        let api = estafet_sys::rdmacm().map_err(io::Error::other)?;
        // SAFETY: it takes no argument.
        let handle = Handle::new("rdma_create_event_channel", unsafe { api.rdma_create_event_channel() })?;
        let mut channel = Self { api, handle, mark: None };
        channel.mark = Some(CloseOnFork::new(channel.as_fd()));
        rustix::io::ioctl_fionbio(&channel, true)?;
        Ok(Arc::new(channel))
    }

    /// The next event, with the [name](Id::name) of its id.
    pub fn next_event(self: &Arc<Self>) -> Option<(usize, Event)> {
        let mut event = null_mut();
        // SAFETY: the event and its data live until the acknowledgement, and a request's id is new and ours.
        unsafe {
            check("rdma_get_cm_event", self.api.rdma_get_cm_event(self.handle.get(), &raw mut event)).ok()?;
            let rdma_cm_event { id, event: kind, status, ref param, .. } = *event;
            let data = || match param.conn.as_ref().private_data.cast::<u8>() {
                data if data.is_null() => Vec::new(),
                data => std::slice::from_raw_parts(data, param.conn.as_ref().private_data_len.into()).to_vec(),
            };
            let taken = match kind {
                RDMA_CM_EVENT_ADDR_RESOLVED => Event::AddressResolved,
                RDMA_CM_EVENT_ROUTE_RESOLVED => Event::RouteResolved,
                RDMA_CM_EVENT_CONNECT_REQUEST => Event::Request(
                    Id { handle: Handle(std::ptr::NonNull::new_unchecked(id)), channel: Arc::clone(self) },
                    data(),
                ),
                RDMA_CM_EVENT_CONNECT_RESPONSE => Event::Answer(data()),
                RDMA_CM_EVENT_REJECTED if status == REJECTED_BY_CONSUMER => Event::Answer(data()),
                RDMA_CM_EVENT_ESTABLISHED => Event::Established,
                _ => Event::Ended(format!("{} with status {status}", text(self.api.rdma_event_str(kind)))),
            };
            self.api.rdma_ack_cm_event(event);
            Some((id.addr(), taken))
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open for as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.handle.get()).fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.mark = None;
        // SAFETY: its ids have gone, since they held it.
        unsafe { self.api.rdma_destroy_event_channel(self.handle.get()) };
    }
}

impl Id {
    pub fn new(channel: &Arc<Channel>) -> io::Result<Self> {
        let mut id = null_mut();
        // SAFETY: the channel is open.
        check("rdma_create_id", unsafe {
            channel.api.rdma_create_id(channel.handle.get(), &raw mut id, null_mut(), RDMA_PS_TCP)
        })?;
        Ok(Self { handle: Handle::new("rdma_create_id", id)?, channel: Arc::clone(channel) })
    }

    /// Unique among those that exist. The events of one that is dropped go with it.
    pub fn name(&self) -> usize {
        self.handle.get().addr()
    }

    /// Binds it, and returns the adapter and port that have this address.
    pub fn bind(&self, at: SocketAddr) -> io::Result<Option<(String, u8)>> {
        let api = self.channel.api;
        let id = self.handle.get();
        let at = SockaddrStorage::from(at);
        // SAFETY: it only reads the address. A bound id's context is open, if it has one.
        unsafe {
            check("rdma_bind_addr", api.rdma_bind_addr(id, at.as_ptr().cast_mut().cast()))?;
            Ok((*id).verbs.as_ref().map(|context| (text((*context.device).name.as_ptr()), (*id).port_num)))
        }
    }

    /// Returns the port.
    pub fn listen(&self) -> io::Result<u16> {
        let api = self.channel.api;
        let id = self.handle.get();
        // SAFETY: the id lives until `self` is dropped. The kernel lowers the backlog to its own limit.
        unsafe { check("rdma_listen", api.rdma_listen(id, i32::MAX)).map(|()| u16::from_be(api.rdma_get_src_port(id))) }
    }

    pub fn resolve_address(&self, from: SocketAddr, to: SocketAddr) -> io::Result<()> {
        let ends = [from, to].map(SockaddrStorage::from);
        let [from, to] = ends.each_ref().map(|end| end.as_ptr().cast_mut().cast());
        // SAFETY: it only reads the addresses.
        check("rdma_resolve_addr", unsafe {
            self.channel.api.rdma_resolve_addr(self.handle.get(), from, to, RESOLVE_MILLISECONDS)
        })
    }

    pub fn resolve_route(&self) -> io::Result<()> {
        // SAFETY: the id lives until `self` is dropped.
        check("rdma_resolve_route", unsafe {
            self.channel.api.rdma_resolve_route(self.handle.get(), RESOLVE_MILLISECONDS)
        })
    }

    /// At most 56 bytes go with it.
    pub fn connect(&self, terms: ConnectionParams, data: &[u8]) -> io::Result<()> {
        // SAFETY: it copies the data.
        check("rdma_connect", unsafe { self.channel.api.rdma_connect(self.handle.get(), &mut parameters(terms, data)) })
    }

    pub fn accept(&self, terms: ConnectionParams, data: &[u8]) -> io::Result<()> {
        // SAFETY: it copies the data.
        check("rdma_accept", unsafe { self.channel.api.rdma_accept(self.handle.get(), &mut parameters(terms, data)) })
    }

    pub fn reject(&self, data: &[u8]) -> io::Result<()> {
        // SAFETY: it copies the data.
        check("rdma_reject", unsafe {
            self.channel.api.rdma_reject(self.handle.get(), data.as_ptr().cast(), data.len() as u8)
        })
    }

    /// Tells the listener that our queue pair is ready.
    pub fn establish(&self) -> io::Result<()> {
        // SAFETY: the id lives until `self` is dropped.
        check("rdma_establish", unsafe { self.channel.api.rdma_establish(self.handle.get()) })
    }

    /// What a queue pair needs in order to enter `state` on this connection.
    pub fn attributes(&self, qp_state: ibv_qp_state) -> io::Result<ibv_qp_attr> {
        let mut attr = ibv_qp_attr { qp_state, ..Default::default() };
        let mut mask = 0;
        // SAFETY: it fills in both.
        check("rdma_init_qp_attr", unsafe {
            self.channel.api.rdma_init_qp_attr(self.handle.get(), &raw mut attr, &raw mut mask)
        })?;
        Ok(attr)
    }
}

fn parameters(ConnectionParams { qp_number, reads }: ConnectionParams, data: &[u8]) -> rdma_conn_param {
    rdma_conn_param {
        private_data: data.as_ptr().cast(),
        private_data_len: data.len() as u8,
        responder_resources: reads,
        initiator_depth: reads,
        flow_control: 0,
        retry_count: 7,
        rnr_retry_count: 7,
        srq: 1,
        qp_num: qp_number,
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: this is its only handle, and every event that was read has been acknowledged.
        unsafe { self.channel.api.rdma_destroy_id(self.handle.get()) };
    }
}
