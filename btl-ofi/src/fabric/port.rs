//! One endpoint, with its queue, its address vector and its buffers.

use std::collections::HashMap;
use std::ffi::c_void;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::sync::Arc;

use estafet_btl::{Armed, Rdma};
use estafet_mca::Settings;
use estafet_progress::Waker;
use estafet_sys::fabric::*;
use memmap2::{MmapOptions, MmapRaw};

use super::choice::choose;
use super::{Handle, Registrar, Registration, call, check, describe, library};

const RECEIVES: usize = 64;
/// Sends and RDMA under way.
const OPERATIONS: usize = 64;
/// A slot starts with a `fi_context2`, which belongs to the provider.
const CONTEXT_LEN: usize = 64;
const COMPLETIONS_PER_READ: usize = 16;
const LONGEST_NAME: usize = 256;

/// A buffer that holds a packet which has arrived. Give it back with [`Port::repost`].
pub struct Slot {
    index: usize,
    len: usize,
}

/// Why an operation has not begun.
pub enum Refused {
    /// Our own slots are all taken, which says nothing about this peer.
    NoSlot,
    ForNow,
    ForGood(String),
}

pub enum Completed<T> {
    Packet(Slot),
    /// An operation with this tag has ended, or has failed for this reason.
    Operation(T, Result<(), String>),
}

/// `T` is what an operation is known by.
pub struct Port<T> {
    /// In the order in which they are to be closed. The registrar may hold the endpoint.
    pub registrar: Registrar,
    endpoint: Arc<Handle<fid_ep>>,
    queue: Arc<Handle<fid_cq>>,
    vector: Arc<Handle<fid_av>>,
    fabric: Arc<Handle<fid_fabric>>,
    registration: Option<Registration>,
    /// The slots of the receives, and then those of the other operations.
    slots: MmapRaw,
    slot_len: usize,
    unposted: Vec<usize>,
    free: Vec<usize>,
    tags: Vec<Option<T>>,
    routes: HashMap<Vec<u8>, u64>,
    /// The queue's, or else one that never fires.
    wait: Result<RawFd, Waker>,
    longest_injected: usize,
    pub longest_rdma: usize,
    pub provider: String,
    pub name: Vec<u8>,
}

fn posted(code: isize) -> Result<(), Refused> {
    match code as i32 {
        0 => Ok(()),
        code if code == -libc::EAGAIN => Err(Refused::ForNow),
        code => Err(Refused::ForGood(describe(code))),
    }
}

impl<T> Port<T> {
    /// For packets of up to `longest` bytes.
    pub fn open(settings: &Settings, longest: usize) -> io::Result<Self> {
        let choice = choose(settings)?;
        let library = library()?;
        let none = null_mut::<c_void>();
        let info = choice.info;
        let slot_len = (CONTEXT_LEN + longest).next_multiple_of(CONTEXT_LEN);
        let slots = MmapRaw::from(MmapOptions::new().len((RECEIVES + OPERATIONS) * slot_len).map_anon()?);
        // SAFETY: each call is given open objects, and what its manual asks for.
        let mut port = unsafe {
            let fabric = Handle::open("fi_fabric", vec![], |it| library.fi_fabric((*info).fabric_attr, it, none))?;
            let domain =
                Handle::open("fi_domain", vec![fabric.clone()], |it| call!(fabric.raw, ops, domain, info, it, none))?;
            let open_queue = |wait_obj| {
                let mut attr = fi_cq_attr {
                    size: 4 * (RECEIVES + OPERATIONS),
                    format: FI_CQ_FORMAT_MSG,
                    wait_obj,
                    ..Default::default()
                };
                Handle::open("fi_cq_open", vec![domain.clone()], |it| {
                    call!(domain.raw, ops, cq_open, &raw mut attr, it, none)
                })
            };
            let queue = open_queue(FI_WAIT_FD).or_else(|_| open_queue(FI_WAIT_NONE))?;
            let mut attr = fi_av_attr { type_: (*(*info).domain_attr).av_type.max(FI_AV_MAP), ..Default::default() };
            let vector = Handle::open("fi_av_open", vec![domain.clone()], |it| {
                call!(domain.raw, ops, av_open, &raw mut attr, it, none)
            })?;
            let needs: Vec<Arc<dyn Send + Sync>> = vec![queue.clone(), vector.clone()];
            let endpoint = Handle::open("fi_endpoint", needs, |it| call!(domain.raw, ops, endpoint, info, it, none))?;
            check("fi_ep_bind", call!(endpoint.fid(), ops, bind, vector.fid(), 0))?;
            check("fi_ep_bind", call!(endpoint.fid(), ops, bind, queue.fid(), FI_SEND | FI_RECV))?;
            check("fi_enable", call!(endpoint.fid(), ops, control, FI_ENABLE as _, none))?;
            let mut name = vec![0u8; LONGEST_NAME];
            let mut len = LONGEST_NAME;
            let mut wait = -1;
            check("fi_getname", call!(endpoint.raw, cm, getname, name.as_mut_ptr().cast(), &raw mut len))?;
            name.truncate(len);
            let has_wait = call!(queue.fid(), ops, control, FI_GETWAIT as _, (&raw mut wait).cast()) == 0;
            let modes = (*(*info).domain_attr).mr_mode as u64;
            let key_len = (*(*info).domain_attr).mr_key_size;
            let bound = (modes & FI_MR_ENDPOINT != 0).then(|| Arc::clone(&endpoint));
            Self {
                registrar: Registrar { domain, endpoint: bound, modes, key_len },
                endpoint,
                queue,
                vector,
                fabric,
                registration: None,
                slots,
                slot_len,
                unposted: (0..RECEIVES).collect(),
                free: (RECEIVES..RECEIVES + OPERATIONS).collect(),
                tags: (0..RECEIVES + OPERATIONS).map(|_| None).collect(),
                routes: HashMap::new(),
                wait: if has_wait { Ok(wait) } else { Err(Waker::new()?) },
                longest_injected: (*(*info).tx_attr).inject_size,
                longest_rdma: (*(*info).ep_attr).max_msg_size,
                provider: choice.provider.clone(),
                name,
            }
        };
        if port.registrar.needs_local() {
            let start = port.slots.as_ptr().expose_provenance();
            port.registration = Some(port.registrar.open(start..start + port.slots.len(), FI_SEND | FI_RECV)?);
        }
        port.post_receives();
        Ok(port)
    }

    /// Call it last, while all registrations last. `ofi_rxm` 1.17 crashes if it meets a message while it closes, and
    /// takes in only a few for each poll.
    pub fn drain(&mut self) {
        let mut ended = Vec::new();
        for _ in 0..RECEIVES + OPERATIONS {
            self.poll(&mut ended);
        }
    }

    /// What its buffers pin.
    pub fn pinned(&self) -> usize {
        self.registration.as_ref().map_or(0, |_| self.slots.len())
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: it is the queue's, which is open.
        self.wait.as_ref().map_or_else(Waker::as_fd, |&raw| unsafe { BorrowedFd::borrow_raw(raw) })
    }

    pub fn arm(&mut self) -> Armed {
        // SAFETY: the objects are open.
        match self.wait.is_ok().then(|| unsafe { call!(self.fabric.raw, ops, trywait, &mut self.queue.fid(), 1) }) {
            Some(0) if self.unposted.is_empty() => Armed::Soundly,
            Some(code) if code == -libc::EAGAIN => Armed::Busy,
            _ => Armed::Briefly,
        }
    }

    /// The provider's number for the endpoint of that `name`.
    pub fn route(&mut self, name: &[u8]) -> Option<u64> {
        if let Some(&route) = self.routes.get(name) {
            return Some(route);
        }
        // The provider takes as many bytes as its format says, whatever the peer has sent.
        let mut padded = [0; 2 * LONGEST_NAME];
        let mut route = 0;
        padded[..LONGEST_NAME].get_mut(..name.len())?.copy_from_slice(name);
        // SAFETY: no address is longer than that.
        let count =
            unsafe { call!(self.vector.raw, ops, insert, padded.as_ptr().cast(), 1, &raw mut route, 0, null_mut()) };
        (count == 1).then(|| *self.routes.entry(name.into()).or_insert(route))
    }

    /// A slot's context and its buffer.
    fn slot(&self, index: usize) -> (*mut c_void, *mut u8) {
        let start = self.slots.as_mut_ptr().wrapping_add(index * self.slot_len);
        (start.cast(), start.wrapping_add(CONTEXT_LEN))
    }

    pub fn bytes(&self, slot: &Slot) -> &[u8] {
        // SAFETY: the provider has done with it until it is posted again, which takes the `Slot`.
        unsafe { std::slice::from_raw_parts(self.slot(slot.index).1, slot.len) }
    }

    pub fn repost(&mut self, slot: Slot) {
        self.unposted.push(slot.index);
        self.post_receives();
    }

    fn post_receives(&mut self) {
        while let Some((context, buffer)) = self.unposted.last().map(|&index| self.slot(index)) {
            let room = self.slot_len - CONTEXT_LEN;
            let descriptor = Registration::descriptor(self.registration.as_ref());
            // SAFETY: the slot is unused, and outlives the endpoint.
            if unsafe { call!(self.endpoint.raw, msg, recv, buffer.cast(), room, descriptor, u64::MAX, context) } != 0 {
                break;
            }
            self.unposted.pop();
        }
    }

    /// Runs `post` with a free slot, which then stays taken until its operation has ended.
    fn begin(&mut self, tag: T, post: impl FnOnce(&Self, *mut c_void, *mut u8) -> isize) -> Result<(), (T, Refused)> {
        let Some(&index) = self.free.last() else { return Err((tag, Refused::NoSlot)) };
        let (context, buffer) = self.slot(index);
        if let Err(refusal) = posted(post(self, context, buffer)) {
            return Err((tag, refusal));
        }
        self.free.pop();
        self.tags[index] = Some(tag);
        Ok(())
    }

    /// Sends a short packet with no completion, if the provider has room for it.
    pub fn inject(&mut self, route: u64, packet: &[u8]) -> bool {
        // SAFETY: it copies the bytes.
        packet.len() <= self.longest_injected
            && unsafe { call!(self.endpoint.raw, msg, inject, packet.as_ptr().cast(), packet.len(), route) } == 0
    }

    /// Sends a copy of `packet`. It ends when the peer has it, if it is to be `delivered`.
    pub fn send(&mut self, route: u64, packet: &[u8], delivered: bool, tag: T) -> Result<(), Refused> {
        assert!(CONTEXT_LEN + packet.len() <= self.slot_len, "a packet fits a slot");
        // SAFETY: the slot is unused, has room, and outlives the endpoint.
        let post = |this: &Self, context, buffer: *mut u8| unsafe {
            buffer.copy_from(packet.as_ptr(), packet.len());
            let part = iovec { iov_base: buffer.cast(), iov_len: packet.len() };
            let mut descriptor = Registration::descriptor(this.registration.as_ref());
            let message = fi_msg { msg_iov: &part, desc: &mut descriptor, iov_count: 1, addr: route, context, data: 0 };
            call!(
                this.endpoint.raw,
                msg,
                sendmsg,
                &message,
                FI_COMPLETION | if delivered { FI_DELIVERY_COMPLETE } else { 0 }
            )
        };
        self.begin(tag, post).map_err(|(_, refusal)| refusal)
    }

    /// Starts `operation`, whose local memory has this registration if it needs one.
    pub fn rdma(
        &mut self,
        route: u64,
        operation: Rdma,
        mut descriptor: Descriptor,
        tag: T,
    ) -> Result<(), (T, Refused)> {
        let (start, len, at) = match operation {
            Rdma::Get(into, at) => (into.start(), into.capacity(), at),
            Rdma::Put(from, at) => (from.bytes().as_ptr().cast_mut(), from.bytes().len(), at),
        };
        let near = iovec { iov_base: start.cast(), iov_len: len };
        let far = fi_rma_iov { addr: at.address, len, key: at.key };
        // SAFETY: a region may be used until its operation has ended.
        self.begin(tag, |this, context, _| unsafe {
            let desc = &raw mut descriptor.0;
            let endpoint = this.endpoint.raw;
            let message = fi_msg_rma {
                msg_iov: &near,
                desc,
                iov_count: 1,
                addr: route,
                rma_iov: &far,
                rma_iov_count: 1,
                context,
                data: 0,
            };
            match operation {
                Rdma::Get(..) => call!(endpoint, rma, readmsg, &message, FI_COMPLETION),
                // A frame that is sent after its end must find the bytes in place.
                Rdma::Put(..) => call!(endpoint, rma, writemsg, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE),
            }
        })
    }

    /// Drives the provider, and adds some of what has ended to `into`.
    pub fn poll(&mut self, into: &mut Vec<Completed<T>>) {
        self.post_receives();
        let mut entries = [fi_cq_msg_entry::default(); COMPLETIONS_PER_READ];
        // SAFETY: there is room for that many.
        let count = unsafe { call!(self.queue.raw, ops, read, entries.as_mut_ptr().cast(), COMPLETIONS_PER_READ) };
        for entry in &entries[..count.max(0) as usize] {
            into.extend(self.complete(entry.op_context, Ok(entry.len)));
        }
        // Later releases have a longer entry.
        let mut errors = [fi_cq_err_entry::default(); 2];
        // SAFETY: there is room for one.
        if count == -(FI_EAVAIL as isize) && unsafe { call!(self.queue.raw, ops, readerr, errors.as_mut_ptr(), 0) } > 0
        {
            into.extend(self.complete(errors[0].op_context, Err(describe(errors[0].err))));
        }
    }

    /// An injected packet has no context. Its loss shows as a gap among the numbers.
    fn complete(&mut self, context: *mut c_void, result: Result<usize, String>) -> Option<Completed<T>> {
        match (context.addr().checked_sub(self.slots.as_ptr().addr())? / self.slot_len, result) {
            (index @ ..RECEIVES, Ok(len)) => {
                Some(Completed::Packet(Slot { index, len: len.min(self.slot_len - CONTEXT_LEN) }))
            }
            (index @ ..RECEIVES, Err(_)) => {
                self.unposted.push(index);
                None
            }
            (index, result) => {
                let tag = self.tags.get_mut(index)?.take()?;
                self.free.push(index);
                Some(Completed::Operation(tag, result.map(drop)))
            }
        }
    }
}

/// What a provider knows a local registration by.
pub struct Descriptor(*mut c_void);

impl From<Option<&Registration>> for Descriptor {
    fn from(registration: Option<&Registration>) -> Self {
        Self(Registration::descriptor(registration))
    }
}
