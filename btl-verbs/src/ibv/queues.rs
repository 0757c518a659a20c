//! Completion queues and shared receive queues. Their data-path verbs are inline functions in C,
//! which call through the context's table, as we do.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use estafet_sys::CloseOnFork;
use estafet_sys::verbs::*;

use super::{Device, Handle, Slots, check, text};

/// The most completions that one poll takes, and receives that one call posts.
const BATCH: usize = 16;

/// A work completion. After an error, only its `wr_id`, `status`, `qp_num` and `vendor_err` count.
pub type Completion = ibv_wc;

/// Room for the completions of one poll.
pub struct Batch([MaybeUninit<Completion>; BATCH]);

impl Batch {
    #[inline(always)]
    pub fn new() -> Self {
        Self([const { MaybeUninit::uninit() }; BATCH])
    }
}

/// A completion queue, with a channel to sleep on.
pub struct Cq {
    pub(super) handle: Handle<ibv_cq>,
    channel: Handle<ibv_comp_channel>,
    mark: Option<CloseOnFork>,
    pub(super) device: Arc<Device>,
}

impl Cq {
    pub fn new(device: &Arc<Device>, entries: usize) -> io::Result<Arc<Self>> {
        let api = device.api;
        let context = device.context.get();
        // SAFETY: the context is open, and the channel is its own.
        let (handle, channel) = unsafe {
            let channel = Handle::new("ibv_create_comp_channel", api.ibv_create_comp_channel(context))?;
            let handle =
                Handle::new("ibv_create_cq", api.ibv_create_cq(context, entries as _, null_mut(), channel.get(), 0));
            (handle.inspect_err(|_| _ = api.ibv_destroy_comp_channel(channel.get()))?, channel)
        };
        let mut queue = Self { handle, channel, mark: None, device: Arc::clone(device) };
        queue.mark = Some(CloseOnFork::new(queue.as_fd()));
        rustix::io::ioctl_fionbio(&queue, true)?;
        Ok(Arc::new(queue))
    }

    /// The oldest completions. A queue that has overflowed has none, and raises an event.
    #[inline(always)]
    pub fn poll<'a>(&self, Batch(space): &'a mut Batch) -> &'a [Completion] {
        // SAFETY: every provider has this verb, and fills in as many as it says.
        unsafe {
            let poll = (*self.device.context.get()).ops.poll_cq.unwrap_unchecked();
            let count = poll(self.handle.get(), BATCH as _, space.as_mut_ptr().cast());
            space[..count.max(0) as usize].assume_init_ref()
        }
    }

    /// Has the descriptor fire for the next completion. It may not for those that are there already.
    pub fn arm(&self) -> io::Result<()> {
        // SAFETY: every provider has this verb.
        let result = unsafe { (*self.device.context.get()).ops.req_notify_cq.unwrap_unchecked()(self.handle.get(), 0) };
        check("ibv_req_notify_cq", result)
    }

    /// Empties the descriptor.
    pub fn take_events(&self) {
        let api = self.device.api;
        let mut queue = null_mut();
        let mut context = null_mut();
        // SAFETY: the channel has this one queue. An event that is not acknowledged would block its destruction.
        unsafe {
            while api.ibv_get_cq_event(self.channel.get(), &raw mut queue, &raw mut context) == 0 {
                api.ibv_ack_cq_events(queue, 1);
            }
        }
    }

    /// The error of a completion, in words.
    pub fn explain(&self, completion: &Completion) -> String {
        // SAFETY: it has a string for every number.
        let status = unsafe { text(self.device.api.ibv_wc_status_str(completion.status)) };
        format!("{status} (vendor error {:#x})", completion.vendor_err)
    }
}

impl AsFd for Cq {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open for as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.channel.get()).fd) }
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        self.mark = None;
        // SAFETY: its queue pairs have gone, since they held it.
        unsafe {
            self.device.api.ibv_destroy_cq(self.handle.get());
            self.device.api.ibv_destroy_comp_channel(self.channel.get());
        }
    }
}

/// A shared receive queue.
pub struct Srq {
    pub(super) handle: Handle<ibv_srq>,
    device: Arc<Device>,
}

impl Srq {
    pub fn new(device: &Arc<Device>, entries: usize) -> io::Result<Arc<Self>> {
        let attr = ibv_srq_attr { max_wr: entries as u32, max_sge: 1, srq_limit: 0 };
        let mut init = ibv_srq_init_attr { srq_context: null_mut(), attr };
        // SAFETY: the domain is open.
        let handle =
            Handle::new("ibv_create_srq", unsafe { device.api.ibv_create_srq(device.domain.get(), &raw mut init) })?;
        Ok(Arc::new(Self { handle, device: Arc::clone(device) }))
    }

    /// Posts `slots`, in chains. Each completes with its number.
    #[inline]
    pub fn post(&self, buffers: &Slots, slots: &[u32]) -> io::Result<()> {
        // SAFETY: every provider that makes such queues has this verb, and the chain is whole.
        post_receives(buffers, slots, |chain, bad| unsafe {
            (*self.device.context.get()).ops.post_srq_recv.unwrap_unchecked()(self.handle.get(), chain, bad)
        })
    }

    /// Asks for one event when fewer than `limit` receives are posted, if the adapter can give that.
    pub fn warn_below(&self, limit: usize) {
        let mut attr = ibv_srq_attr { srq_limit: limit as u32, ..Default::default() };
        // SAFETY: the queue is open.
        unsafe { self.device.api.ibv_modify_srq(self.handle.get(), &raw mut attr, IBV_SRQ_LIMIT as _) };
    }
}

#[inline(always)]
pub(super) fn post_receives(
    buffers: &Slots,
    slots: &[u32],
    post: impl Fn(*mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> libc::c_int,
) -> io::Result<()> {
    slots.chunks(BATCH).try_for_each(|slots| {
        let mut entries = [(ibv_recv_wr::default(), ibv_sge::default()); BATCH];
        let mut chain = null_mut();
        for ((request, span), &slot) in entries.iter_mut().zip(slots) {
            *span = buffers.span(slot, buffers.size);
            *request = ibv_recv_wr { wr_id: slot.into(), next: chain, sg_list: span, num_sge: 1 };
            chain = request;
        }
        check("posting receives", post(chain, &mut null_mut()))
    })
}

impl Drop for Srq {
    fn drop(&mut self) {
        // SAFETY: its queue pairs have gone, since they held it.
        unsafe { self.device.api.ibv_destroy_srq(self.handle.get()) };
    }
}
