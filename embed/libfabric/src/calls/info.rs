//! What we advertise, and whether that is what a program asks for.

use std::ffi::{CStr, c_char, c_int};

use estafet_sys::fabric::*;

use super::object::{attempt, version};
use crate::buffer::MOST_PARTS;
use crate::code::Code;
use crate::endpoint::SYNCHRONOUS;
use crate::receiving::RECEIVE_FLAGS;
use crate::sending::{LONGEST_INJECTED, SEND_FLAGS};

pub const NAME: &CStr = c"estafet";
/// What an endpoint may have as its own flags, for each direction.
pub const OP_FLAGS: [u64; 2] = [SEND_FLAGS & !FI_REMOTE_CQ_DATA, RECEIVE_FLAGS | FI_MULTI_RECV];

const KINDS: u64 = FI_MSG | FI_TAGGED;
const BOTH_WAYS: u64 = FI_SEND | FI_RECV;
/// Those that are there whether or not they are asked for.
const ALWAYS_OFFERED: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const OF_RECEIVES: u64 = FI_RECV | FI_DIRECTED_RECV | FI_MULTI_RECV;
const CAPABILITIES: u64 = KINDS | BOTH_WAYS | ALWAYS_OFFERED | OF_RECEIVES;
/// The top bit marks a protocol that is a provider's own.
const PROTOCOL: u32 = 1 << 31 | 0xe57a;
/// Queues grow as needed. This is what we promise, and the most objects of a kind.
const DEPTH: usize = 1 << 20;
const MOST_OBJECTS: usize = 1 << 10;
/// The manual's way to say that any bit of a tag may be ignored.
const ANY_TAG_FORMAT: u64 = 0xaaaa_aaaa_aaaa_aaaa;
/// Before 1.5, a provider had to name one of two modes of registration.
const MR_BASIC: c_int = 1;
const MR_SCALABLE: c_int = 2;
const LONGEST_ERROR_TEXT: usize = 4096;
/// As a flag of `fi_getinfo`: the node and the service are the caller's own.
const FI_SOURCE: u64 = 1 << 57;

/// What an endpoint can do, if `asked` for that.
pub fn capabilities(asked: u64) -> u64 {
    let or_all = |set: u64| if asked & set == 0 { set } else { asked & set };
    let all = if asked == 0 { CAPABILITIES } else { asked | or_all(KINDS) | or_all(BOTH_WAYS) | ALWAYS_OFFERED };
    if all & FI_RECV == 0 { all & !OF_RECEIVES } else { all }
}

unsafe fn is_ours(name: *const c_char) -> bool {
    // SAFETY: a name in an `fi_info` is null or ends in NUL.
    name.is_null() || unsafe { CStr::from_ptr(name) } == NAME
}

/// Whether we can be what `asked` describes. Any order that concerns RMA holds, as there is none.
pub unsafe fn is_supported(asked: &fi_info) -> bool {
    let has = |caps: u64| caps & !CAPABILITIES == 0;
    // SAFETY: each pointer in an `fi_info` is null or leads to its structure.
    unsafe {
        has(asked.caps)
            && asked.addr_format == 0
            && asked.src_addr.is_null()
            && asked.tx_attr.as_ref().is_none_or(|it| {
                has(it.caps)
                    && it.op_flags & !OP_FLAGS[0] == 0
                    && it.comp_order == FI_ORDER_NONE
                    && it.inject_size <= LONGEST_INJECTED
                    && it.size <= DEPTH
                    && it.iov_limit.max(it.rma_iov_limit) <= MOST_PARTS
            })
            && asked.rx_attr.as_ref().is_none_or(|it| {
                has(it.caps)
                    && it.op_flags & !OP_FLAGS[1] == 0
                    && it.comp_order == FI_ORDER_NONE
                    && it.size <= DEPTH
                    && it.iov_limit <= MOST_PARTS
            })
            && asked.ep_attr.as_ref().is_none_or(|it| {
                [FI_EP_UNSPEC, FI_EP_RDM].contains(&it.type_)
                    && [0, PROTOCOL].contains(&it.protocol)
                    && it.protocol_version <= estafet_engine::WIRE_VERSION.into()
                    && it.max_msg_size <= isize::MAX as usize
                    && it.tx_ctx_cnt.max(it.rx_ctx_cnt) <= 1
                    && it.auth_key_size == 0
            })
            && asked.domain_attr.as_ref().is_none_or(|it| {
                is_ours(it.name)
                    && has(it.caps)
                    && it.data_progress != FI_PROGRESS_AUTO
                    && it.av_type <= FI_AV_TABLE
                    && it.cq_data_size.max(it.mr_key_size) <= size_of::<u64>()
                    && it.mr_iov_limit <= MOST_PARTS
                    && it.max_err_data <= LONGEST_ERROR_TEXT
                    && it.max_ep_tx_ctx.max(it.max_ep_rx_ctx) <= 1
                    && it.max_ep_stx_ctx.max(it.max_ep_srx_ctx) == 0
                    && it.cq_cnt.max(it.ep_cnt).max(it.cntr_cnt).max(it.tx_ctx_cnt).max(it.rx_ctx_cnt) <= MOST_OBJECTS
                    && it.auth_key_size == 0
            })
            && asked.fabric_attr.as_ref().is_none_or(|it| is_ours(it.name))
    }
}

fn or<T: Default + PartialEq>(asked: T, ours: T) -> T {
    if asked == T::default() { ours } else { asked }
}

/// Fills in a new `info`. Later releases have more fields, which stay zero.
unsafe fn describe(info: &mut fi_info, api: u32, asked: &fi_info) {
    // SAFETY: libfabric has allocated each part of `info`, and frees the names.
    unsafe {
        let tx = asked.tx_attr.as_ref().copied().unwrap_or_default();
        let rx = asked.rx_attr.as_ref().copied().unwrap_or_default();
        let ep = asked.ep_attr.as_ref().copied().unwrap_or_default();
        let domain = asked.domain_attr.as_ref().copied().unwrap_or_default();
        // An MPI takes an injected message for sent, though it may still be in this process when that ends. And MPICH
        // crashes when it receives a claimed message into an iovec. So a rank is offered neither, unless it asks.
        // MPICH asks for FI_DELIVERY_COMPLETE for the sake of RMA, which we lack. It would make every send synchronous.
        let is_rank = estafet_bootstrap::apparent_place().is_some();
        let op_flags = if is_rank { tx.op_flags & !FI_DELIVERY_COMPLETE } else { tx.op_flags };
        info.caps = capabilities(asked.caps);
        info.tx_attr.write(fi_tx_attr {
            caps: info.caps & !OF_RECEIVES & !ALWAYS_OFFERED,
            // A program that names no level of completion learns here which one it gets.
            op_flags: if op_flags & (FI_TRANSMIT_COMPLETE | SYNCHRONOUS) == 0 {
                op_flags | FI_INJECT_COMPLETE
            } else {
                op_flags
            },
            msg_order: tx.msg_order | FI_ORDER_SAS,
            inject_size: if is_rank { tx.inject_size } else { LONGEST_INJECTED },
            rma_iov_limit: tx.rma_iov_limit,
            size: DEPTH,
            iov_limit: MOST_PARTS,
            ..Default::default()
        });
        info.rx_attr.write(fi_rx_attr {
            caps: info.caps & !FI_SEND & !ALWAYS_OFFERED,
            op_flags: rx.op_flags,
            msg_order: rx.msg_order | FI_ORDER_SAS,
            size: DEPTH,
            iov_limit: if is_rank { rx.iov_limit } else { MOST_PARTS },
            ..Default::default()
        });
        info.ep_attr.write(fi_ep_attr {
            type_: FI_EP_RDM,
            protocol: PROTOCOL,
            protocol_version: estafet_engine::WIRE_VERSION.into(),
            max_msg_size: isize::MAX as usize,
            max_order_raw_size: ep.max_order_raw_size,
            max_order_war_size: ep.max_order_war_size,
            max_order_waw_size: ep.max_order_waw_size,
            mem_tag_format: or(ep.mem_tag_format, ANY_TAG_FORMAT),
            tx_ctx_cnt: 1,
            rx_ctx_cnt: 1,
            ..Default::default()
        });
        info.domain_attr.write(fi_domain_attr {
            name: libc::strdup(NAME.as_ptr()),
            threading: or(domain.threading, FI_THREAD_SAFE),
            control_progress: or(domain.control_progress, FI_PROGRESS_MANUAL),
            data_progress: FI_PROGRESS_MANUAL,
            resource_mgmt: FI_RM_ENABLED,
            av_type: or(domain.av_type, FI_AV_TABLE),
            mr_mode: match domain.mr_mode {
                MR_BASIC => MR_BASIC,
                _ if api < version(1, 5) => MR_SCALABLE,
                _ => 0,
            },
            mr_key_size: size_of::<u64>(),
            mr_iov_limit: MOST_PARTS,
            mr_cnt: domain.mr_cnt,
            cq_data_size: size_of::<u64>(),
            cq_cnt: MOST_OBJECTS,
            ep_cnt: MOST_OBJECTS,
            cntr_cnt: MOST_OBJECTS,
            tx_ctx_cnt: MOST_OBJECTS,
            rx_ctx_cnt: MOST_OBJECTS,
            max_ep_tx_ctx: 1,
            max_ep_rx_ctx: 1,
            caps: ALWAYS_OFFERED,
            max_err_data: LONGEST_ERROR_TEXT,
            ..Default::default()
        });
        (*info.fabric_attr).name = libc::strdup(NAME.as_ptr());
    }
}

/// An address holds a secret, so none can be made from a `node` and a `service`. A service of the caller's own is
/// harmless, as peers learn the real address from `fi_getname`.
pub unsafe extern "C" fn getinfo(
    api: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    into: *mut *mut fi_info,
) -> c_int {
    // SAFETY: `hints` is null or valid, and `into` is writable. libfabric allocates the result at its own sizes.
    attempt(|| unsafe {
        let mut asked = hints.as_ref().copied().unwrap_or_default();
        if flags & FI_SOURCE != 0 {
            asked.src_addr = std::ptr::null_mut();
        }
        let has_no_address =
            node.is_null() && (service.is_null() || flags & FI_SOURCE != 0) && asked.dest_addr.is_null();
        Code(libc::ENODATA).unless(has_no_address && is_supported(&asked))?;
        let info = estafet_sys::fabric().ok().and_then(|library| library.fi_dupinfo(std::ptr::null()).as_mut());
        let info = info.ok_or(Code(libc::ENOMEM))?;
        describe(info, api, &asked);
        into.write(info);
        Ok(())
    })
}
