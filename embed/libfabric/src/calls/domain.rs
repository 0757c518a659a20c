//! Fabrics and domains, and two objects that programs expect and that have nothing to do here: event queues and
//! memory regions.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;
use std::time::Duration;

use estafet_sys::fabric::*;

use super::completions::{QueueObject, open_counter, open_queue};
use super::info::is_supported;
use super::object::{DomainObject, Object, attempt, head, int, ops, size, table};
use super::{endpoint, vector};
use crate::code::Code;

type FabricObject = Object<fid_fabric, u32>;

static FABRIC_BASE: fi_ops = ops!(fi_ops { close: FabricObject::close });
static FABRIC: fi_ops_fabric = ops!(fi_ops_fabric { domain: open_domain, eq_open: open_events, trywait: trywait });
static DOMAIN_BASE: fi_ops = ops!(fi_ops { close: DomainObject::close, bind: bind_events });
static DOMAIN: fi_ops_domain = ops!(fi_ops_domain {
    av_open: vector::open,
    cq_open: open_queue,
    cntr_open: open_counter,
    endpoint: endpoint::open
});
static REGIONS: fi_ops_mr = ops!(fi_ops_mr { reg: reg, regv: regv, regattr: regattr });
static REGION_BASE: fi_ops = ops!(fi_ops { close: Object::<fid_mr, ()>::close });
static EVENTS_BASE: fi_ops = ops!(fi_ops { close: Object::<fid_eq, ()>::close });
static EVENTS: fi_ops_eq = ops!(fi_ops_eq { read: read, readerr: readerr, sread: sread, strerror: strerror });

pub unsafe extern "C" fn open_fabric(
    attr: *mut fi_fabric_attr,
    into: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    // SAFETY: libfabric passes valid attributes, and `into` is writable.
    unsafe {
        let api_version = (*attr).api_version;
        let head = fid_fabric { fid: head(FI_CLASS_FABRIC, context, &FABRIC_BASE), ops: table(&FABRIC), api_version };
        int(Object::open(head, api_version, &Arc::new(api_version), into))
    }
}

unsafe extern "C" fn trywait(_: *mut fid_fabric, objects: *mut *mut fid, count: c_int) -> c_int {
    // SAFETY: `objects` has `count` open objects, and the class of each tells its type.
    attempt(|| unsafe {
        (0..count as isize).map(|index| *objects.offset(index)).try_for_each(|object| match (*object).fclass as u32 {
            FI_CLASS_CQ => QueueObject::at(object).inner.try_wait(),
            _ => Err(Code::INVALID),
        })
    })
}

unsafe extern "C" fn open_domain(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    into: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    let head =
        fid_domain { fid: head(FI_CLASS_DOMAIN, context, &DOMAIN_BASE), ops: table(&DOMAIN), mr: table(&REGIONS) };
    // SAFETY: `fabric` is an open fabric of ours, `info` is null or valid, and `into` is writable.
    unsafe {
        let fabric = &FabricObject::at(fabric).inner;
        let fits = info.as_ref().is_some_and(|info| is_supported(info));
        int(Code::INVALID.unless(fits).and_then(|()| Object::open(head, **fabric, fabric, into)))
    }
}

unsafe extern "C" fn bind_events(_: *mut fid, events: *mut fid, flags: u64) -> c_int {
    // SAFETY: `events` is an open object, and every object starts with a `fid`.
    let is_queue = unsafe { (*events).fclass } as u32 == FI_CLASS_EQ;
    attempt(|| Code::INVALID.unless(is_queue).and(Code::BAD_FLAGS.unless(flags == 0)))
}

/// Buffers need no registration, and no peer can reach one by a key.
unsafe fn open_region(domain: *mut fid, key: u64, flags: u64, into: *mut *mut fid_mr, context: *mut c_void) -> c_int {
    let head = fid_mr { fid: head(FI_CLASS_MR, context, &REGION_BASE), mem_desc: std::ptr::null_mut(), key };
    // SAFETY: `domain` is an open domain of ours, and `into` is writable.
    let open = |()| unsafe { Object::open(head, (), &DomainObject::at(domain).inner, into) };
    int(Code::BAD_FLAGS.unless(flags == 0).and_then(open))
}

unsafe extern "C" fn reg(
    domain: *mut fid,
    _: *const c_void,
    _: usize,
    _: u64,
    _: u64,
    key: u64,
    flags: u64,
    into: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `open_region` has the same requirements as this call.
    unsafe { open_region(domain, key, flags, into, context) }
}

unsafe extern "C" fn regv(
    domain: *mut fid,
    _: *const iovec,
    _: usize,
    _: u64,
    _: u64,
    key: u64,
    flags: u64,
    into: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `open_region` has the same requirements as this call.
    unsafe { open_region(domain, key, flags, into, context) }
}

unsafe extern "C" fn regattr(domain: *mut fid, attr: *const fi_mr_attr, flags: u64, into: *mut *mut fid_mr) -> c_int {
    // SAFETY: `attr` is valid, and the other arguments are as `open_region` requires.
    unsafe { open_region(domain, (*attr).requested_key, flags, into, (*attr).context) }
}

unsafe extern "C" fn open_events(
    fabric: *mut fid_fabric,
    attr: *mut fi_eq_attr,
    into: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    let head = fid_eq { fid: head(FI_CLASS_EQ, context, &EVENTS_BASE), ops: table(&EVENTS) };
    // SAFETY: `fabric` is an open fabric of ours, `attr` is null or valid, and `into` is writable.
    unsafe {
        let is_plain = |attr: &fi_eq_attr| attr.flags & !FI_AFFINITY == 0 && attr.wait_obj <= FI_WAIT_UNSPEC;
        let checked = Code::UNSUPPORTED.unless(attr.as_ref().is_some_and(is_plain));
        int(checked.and_then(|()| Object::open(head, (), &FabricObject::at(fabric).inner, into)))
    }
}

extern "C" fn read(_: *mut fid_eq, _: *mut u32, _: *mut c_void, _: usize, _: u64) -> isize {
    size(Err(Code::AGAIN))
}

extern "C" fn readerr(_: *mut fid_eq, _: *mut fi_eq_err_entry, _: u64) -> isize {
    size(Err(Code::AGAIN))
}

extern "C" fn sread(_: *mut fid_eq, _: *mut u32, _: *mut c_void, _: usize, milliseconds: c_int, _: u64) -> isize {
    // A signal ends it, as the manual says.
    let timeout = milliseconds.try_into().map_or(Duration::MAX, Duration::from_millis);
    let _ = rustix::event::poll(&mut [], timeout.try_into().ok().as_ref());
    size(Err(Code::AGAIN))
}

extern "C" fn strerror(_: *mut fid_eq, _: c_int, _: *const c_void, _: *mut c_char, _: usize) -> *const c_char {
    c"this provider has no events".as_ptr()
}
