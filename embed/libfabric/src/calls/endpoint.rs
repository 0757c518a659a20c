//! Opening, binding and controlling an endpoint.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use estafet_sys::fabric::*;

use super::completions::{CounterObject, QueueObject};
use super::info::{OP_FLAGS, is_supported};
use super::messages::{TAGGED, UNTAGGED};
use super::object::{DomainObject, EndpointObject, Object, UnsupportedOps, attempt, copy_out, head, int, ops, table};
use super::vector::VectorObject;
use crate::code::{Code, Result};
use crate::endpoint::{DIRECTIONS, Endpoint};

static BASE: fi_ops = ops!(fi_ops { close: close, bind: bind, control: control });
static OWN: fi_ops_ep = ops!(fi_ops_ep { cancel: cancel, getopt: getopt, setopt: setopt });
static NAMES: fi_ops_cm = ops!(fi_ops_cm { getname: getname });
/// It is longer than the tables of RMA, atomics and collectives.
static UNSUPPORTED: UnsupportedOps<24> = UnsupportedOps::ALL;

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    into: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `domain` is an open domain of ours, `info` is null or valid, and `into` is writable.
    let open = || unsafe {
        let info = info.as_ref().filter(|info| is_supported(info)).ok_or(Code::INVALID)?;
        let flags = [info.tx_attr.as_ref().map(|it| it.op_flags), info.rx_attr.as_ref().map(|it| it.op_flags)];
        let endpoint = Endpoint::open(super::info::capabilities(info.caps), flags.map(Option::unwrap_or_default))?;
        let head = fid_ep {
            fid: head(FI_CLASS_EP, context, &BASE),
            ops: table(&OWN),
            cm: table(&NAMES),
            msg: table(&UNTAGGED),
            tagged: table(&TAGGED),
            rma: table(&UNSUPPORTED).cast(),
            atomic: table(&UNSUPPORTED).cast(),
            collective: table(&UNSUPPORTED).cast(),
        };
        Object::open(head, endpoint, &DomainObject::at(domain).inner, into)
    };
    int(open())
}

unsafe extern "C" fn close(ep: *mut fid) -> c_int {
    // SAFETY: `Object::open` has boxed this endpoint, and no call follows its close.
    unsafe { Box::from_raw(ep.cast::<EndpointObject>()) }.inner.close();
    0
}

fn fill<T>(place: &mut Option<Arc<T>>, object: &Arc<T>) -> Result<()> {
    Code::INVALID.unless(place.replace(Arc::clone(object)).is_none())
}

unsafe extern "C" fn bind(ep: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: both objects are open, and the class of `other` tells its type.
    attempt(|| unsafe {
        EndpointObject::at(ep).inner.bind(|bindings| {
            let named = bindings.reports.iter_mut().zip(DIRECTIONS).filter(|(_, direction)| flags & direction != 0);
            let mut named = named.map(|(reports, _)| reports);
            match (*other).fclass as u32 {
                FI_CLASS_AV => fill(&mut bindings.vector, &VectorObject::at(other).inner),
                FI_CLASS_CQ => {
                    Code::BAD_FLAGS.unless(flags & !(FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION) == 0)?;
                    named.try_for_each(|reports| {
                        reports.is_selective = flags & FI_SELECTIVE_COMPLETION != 0;
                        fill(&mut reports.queue, &QueueObject::at(other).inner)
                    })
                }
                // One for RMA has nothing to count.
                FI_CLASS_CNTR => {
                    named.try_for_each(|reports| fill(&mut reports.counter, &CounterObject::at(other).inner))
                }
                FI_CLASS_EQ => Ok(()),
                _ => Err(Code::INVALID),
            }
        })
    })
}

unsafe extern "C" fn control(ep: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: `ep` is an open endpoint of ours, and the flag commands pass a `uint64_t`.
    attempt(|| unsafe {
        let endpoint = &EndpointObject::at(ep).inner;
        match command as u32 {
            FI_ENABLE => endpoint.enable(),
            command @ (FI_GETOPSFLAG | FI_SETOPSFLAG) => {
                let flags = argument.cast::<u64>().as_mut().ok_or(Code::INVALID)?;
                let direction = *flags & (FI_SEND | FI_RECV);
                let side = DIRECTIONS.iter().position(|&it| it == direction).ok_or(Code::INVALID)?;
                if command == FI_GETOPSFLAG {
                    *flags = endpoint.flags[side].load(Relaxed);
                    return Ok(());
                }
                Code::BAD_FLAGS.unless(*flags & !direction & !OP_FLAGS[side] == 0)?;
                endpoint.flags[side].store(*flags & !direction, Relaxed);
                Ok(())
            }
            _ => Err(Code::UNSUPPORTED),
        }
    })
}

unsafe extern "C" fn cancel(ep: fid_t, context: *mut c_void) -> isize {
    // SAFETY: libfabric reaches this table only through an open endpoint of ours.
    unsafe { EndpointObject::at(ep) }.inner.cancel(context.addr());
    0
}

fn check_option(level: c_int, name: c_int) -> Result<()> {
    Code(libc::ENOPROTOOPT).unless([level, name] == [FI_OPT_ENDPOINT as c_int, FI_OPT_MIN_MULTI_RECV as c_int])
}

/// Sets `*len` to the length of `bytes`, whether or not they fit.
unsafe fn copy_option(bytes: &[u8], into: *mut c_void, len: *mut usize) -> Result<()> {
    // SAFETY: `len` is valid, and `into` is null or has `*len` bytes.
    Code(FI_ETOOSMALL as _).unless(unsafe { copy_out(bytes, into, len.replace(bytes.len())) } == bytes.len())
}

unsafe extern "C" fn getopt(ep: fid_t, level: c_int, name: c_int, value: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: `ep` is an open endpoint of ours, and `value` has `*len` bytes.
    attempt(|| unsafe {
        check_option(level, name)?;
        copy_option(&EndpointObject::at(ep).inner.least_room.load(Relaxed).to_ne_bytes(), value, len)
    })
}

unsafe extern "C" fn setopt(ep: fid_t, level: c_int, name: c_int, value: *const c_void, len: usize) -> c_int {
    // SAFETY: `ep` is an open endpoint of ours, and `value` has `len` bytes.
    attempt(|| unsafe {
        check_option(level, name)?;
        Code::INVALID.unless(len == size_of::<usize>())?;
        EndpointObject::at(ep).inner.least_room.store(value.cast::<usize>().read_unaligned(), Relaxed);
        Ok(())
    })
}

unsafe extern "C" fn getname(ep: fid_t, address: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: `ep` is an open endpoint of ours, and `address` has `*len` bytes.
    attempt(|| unsafe { copy_option(EndpointObject::at(ep).inner.name.bytes(), address, len) })
}
