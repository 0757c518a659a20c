//! Queue pairs, and the addresses of datagrams.

use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use estafet_btl::RemoteKey;
use estafet_sys::verbs::*;

use super::queues::post_receives;
use super::{Cq, Device, Handle, Slots, Span, Srq, check};

/// The most work requests that share a doorbell.
pub const LONGEST_LIST: usize = 16;

/// What a work request does.
#[derive(Clone, Copy)]
pub enum Operation<'a> {
    /// Sends both parts, which are copied before the call returns.
    Inline([&'a [u8]; 2]),
    Send(Span),
    Write(Span, RemoteKey),
    Read(Span, RemoteKey),
    /// Writes nothing. That takes no key and no receive, and the other adapter answers by itself.
    Probe,
    /// Sends to that queue pair, with this key.
    Datagram(Span, &'a Ah, u32, u32),
}

impl Operation<'_> {
    /// The work request, which points into `spans`.
    #[inline(always)]
    fn into_request(self, id: u64, signalled: bool, spans: &mut [Span; 2]) -> ibv_send_wr {
        let send_flags = if signalled { IBV_SEND_SIGNALED } else { 0 };
        let mut request = ibv_send_wr { wr_id: id, num_sge: 1, opcode: IBV_WR_SEND, send_flags, ..Default::default() };
        match self {
            Self::Inline(parts) => {
                *spans = parts.map(|part| Span {
                    addr: part.as_ptr().expose_provenance() as u64,
                    length: part.len() as u32,
                    lkey: 0,
                });
                // Some adapters take a span of no bytes for one of 2 GiB.
                request.num_sge = 2 - i32::from(parts[1].is_empty());
                request.send_flags = send_flags | IBV_SEND_INLINE;
            }
            Self::Send(span) => spans[0] = span,
            Self::Write(span, at) | Self::Read(span, at) => {
                let is_read = matches!(self, Self::Read(..));
                spans[0] = span;
                request.opcode = if is_read { IBV_WR_RDMA_READ } else { IBV_WR_RDMA_WRITE };
                request.wr.rdma =
                    ibv_send_wr__bindgen_ty_2__bindgen_ty_1 { remote_addr: at.address, rkey: at.key as u32 };
            }
            Self::Probe => (request.num_sge, request.opcode) = (0, IBV_WR_RDMA_WRITE),
            Self::Datagram(span, to, remote_qpn, remote_qkey) => {
                spans[0] = span;
                request.wr.ud =
                    ibv_send_wr__bindgen_ty_2__bindgen_ty_3 { ah: to.handle.get(), remote_qpn, remote_qkey };
            }
        }
        request.sg_list = spans.as_mut_ptr();
        request
    }
}

pub struct Qp {
    handle: Handle<ibv_qp>,
    queue: Arc<Cq>,
    _receives: Option<Arc<Srq>>,
    pub number: u32,
    pub most_inline: usize,
}

impl Qp {
    /// A reliable one.
    pub fn reliable(queue: &Arc<Cq>, receives: &Arc<Srq>, depth: usize, most_inline: usize) -> io::Result<Self> {
        let cap = ibv_qp_cap {
            max_send_wr: depth as u32,
            max_send_sge: 2,
            max_inline_data: most_inline as u32,
            ..Default::default()
        };
        Self::new(queue, Some(receives), IBV_QPT_RC, cap)
    }

    /// One for datagrams, with a receive queue of its own.
    pub fn unreliable(queue: &Arc<Cq>, depth: usize) -> io::Result<Self> {
        let depth = depth as u32;
        let cap =
            ibv_qp_cap { max_send_wr: depth, max_recv_wr: depth, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 };
        Self::new(queue, None, IBV_QPT_UD, cap)
    }

    fn new(queue: &Arc<Cq>, receives: Option<&Arc<Srq>>, qp_type: ibv_qp_type, cap: ibv_qp_cap) -> io::Result<Self> {
        let device = &queue.device;
        let cq = queue.handle.get();
        let srq = receives.map_or(null_mut(), |srq| srq.handle.get());
        let mut init = ibv_qp_init_attr { send_cq: cq, recv_cq: cq, srq, cap, qp_type, ..Default::default() };
        // SAFETY: the queues are open, and we hold them.
        unsafe {
            let handle =
                Handle::from_call("ibv_create_qp", || device.api.ibv_create_qp(device.domain.get(), &raw mut init))?;
            let number = (*handle.get()).qp_num;
            let most_inline = cap.max_inline_data.min(init.cap.max_inline_data) as usize;
            Ok(Self { handle, queue: Arc::clone(queue), _receives: receives.cloned(), number, most_inline })
        }
    }

    /// Moves it to the state in `attr`, with the other attributes that `mask` names.
    pub fn modify(&self, mut attr: ibv_qp_attr, mask: ibv_qp_attr_mask) -> io::Result<()> {
        // SAFETY: the queue pair lives until `self` is dropped.
        let result = unsafe {
            self.queue.device.api.ibv_modify_qp(self.handle.get(), &raw mut attr, (mask | IBV_QP_STATE) as _)
        };
        check("ibv_modify_qp", result)
    }

    /// Has it stop serving its peer, and flush its work requests.
    pub fn fail(&self) {
        // It is refused only by a device that has stopped altogether.
        let _ = self.modify(ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, 0);
    }

    /// The memory of a span is lent to the adapter until this, or a later request, has completed.
    #[inline(always)]
    pub fn post(&self, id: u64, operation: Operation<'_>, signalled: bool) -> io::Result<()> {
        let mut spans = [Span::default(); 2];
        self.post_chain(&mut operation.into_request(id, signalled, &mut spans))
    }

    /// Posts up to [`LONGEST_LIST`] requests with one doorbell. Only the last may be `signalled`.
    pub fn post_list<'a>(
        &self,
        list: impl ExactSizeIterator<Item = (u64, Operation<'a>)> + DoubleEndedIterator,
        signalled: bool,
    ) -> io::Result<()> {
        assert!((1..=LONGEST_LIST).contains(&list.len()));
        let mut entries = [(ibv_send_wr::default(), [Span::default(); 2]); LONGEST_LIST];
        let mut chain: *mut ibv_send_wr = null_mut();
        for ((request, spans), (id, operation)) in entries.iter_mut().zip(list.rev()) {
            *request = ibv_send_wr { next: chain, ..operation.into_request(id, signalled && chain.is_null(), spans) };
            chain = request;
        }
        self.post_chain(chain)
    }

    #[inline(always)]
    fn post_chain(&self, first: *mut ibv_send_wr) -> io::Result<()> {
        // SAFETY: every provider has this verb, and both callers pass a whole chain. It reads inline parts now, and the
        // adapter checks other spans against their keys.
        check("ibv_post_send", unsafe {
            let post = (*self.queue.device.context.get()).ops.post_send.unwrap_unchecked();
            post(self.handle.get(), first, &mut null_mut())
        })
    }

    /// For one with a receive queue of its own. Each slot completes with its number.
    pub fn post_receives(&self, buffers: &Slots, slots: &[u32]) -> io::Result<()> {
        // SAFETY: every provider has this verb, and the chain is whole.
        post_receives(buffers, slots, |chain, bad| unsafe {
            (*self.queue.device.context.get()).ops.post_recv.unwrap_unchecked()(self.handle.get(), chain, bad)
        })
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        // SAFETY: this is its only handle, and is being dropped. This waits for the acknowledgement of any event that has been read.
        unsafe { self.queue.device.api.ibv_destroy_qp(self.handle.get()) };
    }
}

/// Where a datagram goes. It must outlive its send.
pub struct Ah {
    handle: Handle<ibv_ah>,
    device: Arc<Device>,
}

impl Ah {
    /// On RoCE the kernel looks for the neighbour, which can take a second.
    pub fn new(device: &Arc<Device>, mut attr: ibv_ah_attr) -> io::Result<Self> {
        // SAFETY: the domain is open.
        let handle =
            Handle::new("ibv_create_ah", unsafe { device.api.ibv_create_ah(device.domain.get(), &raw mut attr) })?;
        Ok(Self { handle, device: Arc::clone(device) })
    }
}

impl Drop for Ah {
    fn drop(&mut self) {
        // SAFETY: this is its only handle, and is being dropped.
        unsafe { self.device.api.ibv_destroy_ah(self.handle.get()) };
    }
}
