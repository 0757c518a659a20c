//! The tables of tagged and untagged messages, each of whose calls is one send or one receive.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;

use estafet_sys::fabric::*;

use super::object::{EndpointObject, size};
use crate::buffer::Buffer;
use crate::code::{Code, Result};
use crate::operation::SILENT;
use crate::receiving::{RECEIVE_FLAGS, Receive};
use crate::sending::{SEND_FLAGS, Send};

type Pointer = *mut c_void;
type Bytes = *const c_void;
const INJECTED: u64 = FI_INJECT | SILENT;
/// In place of a call's flags: the endpoint's own.
const DEFAULT_FLAGS: u64 = 1 << 62;

#[inline(always)]
unsafe fn send(
    ep: *mut fid_ep,
    buffer: Result<Buffer>,
    to: fi_addr_t,
    [tag, data]: [u64; 2],
    context: Pointer,
    flags: u64,
) -> isize {
    // SAFETY: libfabric reaches this table only through an open endpoint of ours.
    let endpoint = unsafe { &EndpointObject::at(ep).inner };
    let flags = flags | if flags & DEFAULT_FLAGS != 0 { endpoint.flags[0].load(Relaxed) } else { 0 };
    size(
        buffer
            .and_then(|buffer| endpoint.send(Send { buffer, to, tag, data, context: context.addr(), flags }))
            .map(|()| 0),
    )
}

#[inline(always)]
unsafe fn receive(
    ep: *mut fid_ep,
    buffer: Result<Buffer>,
    from: fi_addr_t,
    [tag, ignore]: [u64; 2],
    context: Pointer,
    flags: u64,
) -> isize {
    // SAFETY: libfabric reaches this table only through an open endpoint of ours.
    let endpoint = unsafe { &EndpointObject::at(ep).inner };
    let fitting = if flags & FI_MSG != 0 { u64::MAX } else { !FI_MULTI_RECV };
    let flags = flags | if flags & DEFAULT_FLAGS != 0 { endpoint.flags[1].load(Relaxed) & fitting } else { 0 };
    let start = |buffer| endpoint.receive(Receive { buffer, from, tag, ignore, context: context.addr(), flags });
    size(buffer.and_then(start).map(|()| 0))
}

/// The buffer of a call that takes `flags`, if those are all `known`.
#[inline(always)]
unsafe fn buffer_with(list: *const iovec, count: usize, flags: u64, known: u64) -> Result<Buffer> {
    Code::BAD_FLAGS.unless(flags & !known == 0)?;
    // SAFETY: `list` has `count` entries, except in a peek or a discard, which ignore it.
    if flags & (FI_PEEK | FI_DISCARD) != 0 { Ok(Buffer::empty()) } else { unsafe { Buffer::list(list, count) } }
}

macro_rules! table {
    ($table:ident: $type:ident; $($name:ident($($argument:tt: $kind:ty),*) $body:block)*) => {
        pub static $table: $type = {
            $(unsafe extern "C" fn $name($($argument: $kind),*) -> isize {
                // SAFETY: fi_msg(3) and fi_tagged(3) keep the descriptors valid for the call, and the buffers until it completes.
                unsafe { $body }
            })*
            $type { size: size_of::<$type>(), $($name: Some($name)),* }
        };
    };
}

table! {
    UNTAGGED: fi_ops_msg;
    recv(ep: *mut fid_ep, buf: Pointer, len: usize, _: Pointer, from: fi_addr_t, context: Pointer) {
        receive(ep, Buffer::one(buf, len), from, [0, 0], context, FI_MSG | DEFAULT_FLAGS)
    }
    recvv(ep: *mut fid_ep, iov: *const iovec, _: *mut Pointer, count: usize, from: fi_addr_t, context: Pointer) {
        receive(ep, Buffer::list(iov, count), from, [0, 0], context, FI_MSG | DEFAULT_FLAGS)
    }
    recvmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) {
        let buffer = buffer_with((*msg).msg_iov, (*msg).iov_count, flags, FI_RECV | FI_MSG | RECEIVE_FLAGS | FI_MULTI_RECV);
        receive(ep, buffer, (*msg).addr, [0, 0], (*msg).context, FI_MSG | flags)
    }
    send(ep: *mut fid_ep, buf: Bytes, len: usize, _: Pointer, to: fi_addr_t, context: Pointer) {
        self::send(ep, Buffer::one(buf, len), to, [0, 0], context, FI_MSG | DEFAULT_FLAGS)
    }
    sendv(ep: *mut fid_ep, iov: *const iovec, _: *mut Pointer, count: usize, to: fi_addr_t, context: Pointer) {
        self::send(ep, Buffer::list(iov, count), to, [0, 0], context, FI_MSG | DEFAULT_FLAGS)
    }
    sendmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) {
        let buffer = buffer_with((*msg).msg_iov, (*msg).iov_count, flags, FI_SEND | FI_MSG | SEND_FLAGS);
        self::send(ep, buffer, (*msg).addr, [0, (*msg).data], (*msg).context, FI_MSG | flags)
    }
    inject(ep: *mut fid_ep, buf: Bytes, len: usize, to: fi_addr_t) {
        self::send(ep, Buffer::one(buf, len), to, [0, 0], Pointer::default(), FI_MSG | INJECTED)
    }
    senddata(ep: *mut fid_ep, buf: Bytes, len: usize, _: Pointer, data: u64, to: fi_addr_t, context: Pointer) {
        self::send(ep, Buffer::one(buf, len), to, [0, data], context, FI_MSG | DEFAULT_FLAGS | FI_REMOTE_CQ_DATA)
    }
    injectdata(ep: *mut fid_ep, buf: Bytes, len: usize, data: u64, to: fi_addr_t) {
        self::send(ep, Buffer::one(buf, len), to, [0, data], Pointer::default(), FI_MSG | INJECTED | FI_REMOTE_CQ_DATA)
    }
}

table! {
    TAGGED: fi_ops_tagged;
    recv(ep: *mut fid_ep, buf: Pointer, len: usize, _: Pointer, from: fi_addr_t, tag: u64, ignore: u64, context: Pointer) {
        receive(ep, Buffer::one(buf, len), from, [tag, ignore], context, FI_TAGGED | DEFAULT_FLAGS)
    }
    recvv(
        ep: *mut fid_ep, iov: *const iovec, _: *mut Pointer, count: usize, from: fi_addr_t, tag: u64, ignore: u64,
        context: Pointer
    ) {
        receive(ep, Buffer::list(iov, count), from, [tag, ignore], context, FI_TAGGED | DEFAULT_FLAGS)
    }
    recvmsg(ep: *mut fid_ep, msg: *const fi_msg_tagged, flags: u64) {
        // Some hosts say that they expect data.
        let known = FI_RECV | FI_TAGGED | RECEIVE_FLAGS | FI_PEEK | FI_CLAIM | FI_DISCARD | FI_REMOTE_CQ_DATA;
        let buffer = buffer_with((*msg).msg_iov, (*msg).iov_count, flags, known);
        receive(ep, buffer, (*msg).addr, [(*msg).tag, (*msg).ignore], (*msg).context, FI_TAGGED | flags)
    }
    send(ep: *mut fid_ep, buf: Bytes, len: usize, _: Pointer, to: fi_addr_t, tag: u64, context: Pointer) {
        self::send(ep, Buffer::one(buf, len), to, [tag, 0], context, FI_TAGGED | DEFAULT_FLAGS)
    }
    sendv(ep: *mut fid_ep, iov: *const iovec, _: *mut Pointer, count: usize, to: fi_addr_t, tag: u64, context: Pointer) {
        self::send(ep, Buffer::list(iov, count), to, [tag, 0], context, FI_TAGGED | DEFAULT_FLAGS)
    }
    sendmsg(ep: *mut fid_ep, msg: *const fi_msg_tagged, flags: u64) {
        let buffer = buffer_with((*msg).msg_iov, (*msg).iov_count, flags, FI_SEND | FI_TAGGED | SEND_FLAGS);
        self::send(ep, buffer, (*msg).addr, [(*msg).tag, (*msg).data], (*msg).context, FI_TAGGED | flags)
    }
    inject(ep: *mut fid_ep, buf: Bytes, len: usize, to: fi_addr_t, tag: u64) {
        self::send(ep, Buffer::one(buf, len), to, [tag, 0], Pointer::default(), FI_TAGGED | INJECTED)
    }
    senddata(ep: *mut fid_ep, buf: Bytes, len: usize, _: Pointer, data: u64, to: fi_addr_t, tag: u64, context: Pointer) {
        self::send(ep, Buffer::one(buf, len), to, [tag, data], context, FI_TAGGED | DEFAULT_FLAGS | FI_REMOTE_CQ_DATA)
    }
    injectdata(ep: *mut fid_ep, buf: Bytes, len: usize, data: u64, to: fi_addr_t, tag: u64) {
        let flags = FI_TAGGED | INJECTED | FI_REMOTE_CQ_DATA;
        self::send(ep, Buffer::one(buf, len), to, [tag, data], Pointer::default(), flags)
    }
}
