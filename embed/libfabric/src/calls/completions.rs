//! The calls of completion queues and of counters.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::AsRawFd;

use estafet_sys::fabric::*;

use super::object::{DomainObject, Object, attempt, copy_text, deadline, head, int, ops, size, table, version};
use crate::code::{Code, Result};
use crate::counter::Counter;
use crate::driver::Driver;
use crate::queue::{Entry, ErrorEntry, Queue};

pub type QueueObject = Object<fid_cq, Queue>;
pub type CounterObject = Object<fid_cntr, Counter>;

const _: () = assert!(size_of::<Entry>() == size_of::<fi_cq_tagged_entry>());

static QUEUE_BASE: fi_ops = ops!(fi_ops { close: QueueObject::close, control: control_queue });
static QUEUE: fi_ops_cq = fi_ops_cq {
    size: size_of::<fi_ops_cq>(),
    read: Some(read),
    readfrom: Some(readfrom),
    readerr: Some(readerr),
    sread: Some(sread),
    sreadfrom: Some(sreadfrom),
    signal: Some(signal),
    strerror: Some(strerror),
};
static COUNTER_BASE: fi_ops = ops!(fi_ops { close: CounterObject::close });
static COUNTER: fi_ops_cntr = fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read: Some(value::<false>),
    readerr: Some(value::<true>),
    add: Some(add::<false>),
    adderr: Some(add::<true>),
    set: Some(set::<false>),
    seterr: Some(set::<true>),
    wait: Some(wait),
};

fn driver(wait: fi_wait_obj) -> Result<Driver> {
    Code::UNSUPPORTED.unless([FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_FD, FI_WAIT_YIELD].contains(&wait))?;
    Driver::new(wait != FI_WAIT_NONE)
}

pub unsafe extern "C" fn open_queue(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    into: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `domain` is an open domain of ours, `attr` is null or valid, and `into` is writable.
    let open = || unsafe {
        let attr = attr.as_mut().ok_or(Code::INVALID)?;
        let domain = &DomainObject::at(domain).inner;
        Code::BAD_FLAGS.unless(attr.flags & !FI_AFFINITY == 0)?;
        attr.format = attr.format.max(FI_CQ_FORMAT_CONTEXT);
        let entry_len = match attr.format {
            FI_CQ_FORMAT_CONTEXT => size_of::<usize>(),
            FI_CQ_FORMAT_MSG => size_of::<fi_cq_msg_entry>(),
            FI_CQ_FORMAT_DATA => size_of::<fi_cq_data_entry>(),
            FI_CQ_FORMAT_TAGGED => size_of::<fi_cq_tagged_entry>(),
            _ => return Err(Code::INVALID),
        };
        let head = fid_cq { fid: head(FI_CLASS_CQ, context, &QUEUE_BASE), ops: table(&QUEUE) };
        Object::open(head, Queue::new(driver(attr.wait_obj)?, entry_len, **domain), domain, into)
    };
    int(open())
}

unsafe extern "C" fn control_queue(cq: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: `cq` is an open queue of ours, and both commands pass room for an `int`.
    attempt(|| unsafe {
        Code::UNSUPPORTED.unless([FI_GETWAIT, FI_GETWAITOBJ].contains(&(command as u32)))?;
        let descriptor = QueueObject::at(cq).inner.driver.descriptor().map_err(|_| Code(libc::ENODATA))?;
        argument.cast::<c_int>().write(if command as u32 == FI_GETWAIT {
            descriptor.as_raw_fd()
        } else {
            FI_WAIT_FD as _
        });
        Ok(())
    })
}

unsafe extern "C" fn read(cq: *mut fid_cq, into: *mut c_void, most: usize) -> isize {
    // SAFETY: `cq` is an open queue of ours, and `into` has room for `most` entries. Each format is a prefix of `Entry`.
    unsafe {
        let queue = &QueueObject::at(cq).inner;
        size(queue.read(most, |index, entry| match queue.entry_len {
            len if len == size_of::<Entry>() => into.cast::<Entry>().add(index).write(*entry),
            len => into.add(index * len).copy_from(std::ptr::from_ref(entry).cast(), len),
        }))
    }
}

unsafe extern "C" fn readfrom(cq: *mut fid_cq, into: *mut c_void, most: usize, sources: *mut fi_addr_t) -> isize {
    // SAFETY: `read` has the same requirements, and `sources` is null or has room for `most` addresses.
    unsafe {
        let count = read(cq, into, most);
        for index in (0..count).filter(|_| !sources.is_null()) {
            sources.offset(index).write(fi_addr_t::MAX);
        }
        count
    }
}

unsafe extern "C" fn sread(
    cq: *mut fid_cq,
    into: *mut c_void,
    most: usize,
    condition: *const c_void,
    milliseconds: c_int,
) -> isize {
    // SAFETY: `sreadfrom` has the same requirements, and accepts null for the sources.
    unsafe { sreadfrom(cq, into, most, std::ptr::null_mut(), condition, milliseconds) }
}

/// The manual lets a provider ignore the condition.
unsafe extern "C" fn sreadfrom(
    cq: *mut fid_cq,
    into: *mut c_void,
    most: usize,
    sources: *mut fi_addr_t,
    _: *const c_void,
    milliseconds: c_int,
) -> isize {
    // SAFETY: libfabric reaches this table only through an open completion queue of ours.
    let queue = unsafe { &QueueObject::at(cq).inner };
    // SAFETY: the caller has room for `most` entries and sources.
    let take = || unsafe { readfrom(cq, into, most, sources) };
    let deadline = deadline(milliseconds);
    loop {
        match queue.wait(deadline).map(|it| (it, take())) {
            // Another reader has taken the entry.
            Ok((true, count)) if count == size(Err(Code::AGAIN)) => {}
            Ok((_, count)) => return count,
            Err(code) => return size(Err(code)),
        }
    }
}

/// It writes field by field, since the entry has grown from release to release.
unsafe extern "C" fn readerr(cq: *mut fid_cq, into: *mut fi_cq_err_entry, _: u64) -> isize {
    // SAFETY: `cq` is an open queue of ours, and `into` has the fields of the API version that it was opened with.
    unsafe {
        let queue = &QueueObject::at(cq).inner;
        size(queue.read_error(|entry, ErrorEntry { code: Code(code), overflow, text }| {
            into.cast::<Entry>().write(*entry);
            (*into).olen = *overflow;
            (*into).err = *code;
            (*into).prov_errno = *code;
            if queue.version >= version(1, 5) && (*into).err_data_size > 0 && !(*into).err_data.is_null() {
                (*into).err_data_size = copy_text(text.as_bytes(), (*into).err_data, (*into).err_data_size);
            } else {
                (*into).err_data = text.as_ptr().cast_mut().cast();
                if queue.version >= version(1, 5) {
                    (*into).err_data_size = 0;
                }
            }
            // Release 1.20 added the source address, which we report as unknown.
            if queue.version >= version(1, 20) {
                into.add(1).cast::<fi_addr_t>().write(fi_addr_t::MAX);
            }
        }))
    }
}

unsafe extern "C" fn signal(cq: *mut fid_cq) -> c_int {
    // SAFETY: libfabric reaches this table only through an open completion queue of ours.
    attempt(|| unsafe { QueueObject::at(cq) }.inner.signal())
}

unsafe extern "C" fn strerror(
    _: *mut fid_cq,
    code: c_int,
    text: *const c_void,
    into: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: `text` is null or the string that `readerr` gave, and `into` is null or has `room` bytes.
    unsafe {
        let plain = || estafet_sys::fabric().map_or(c"".as_ptr(), |library| library.fi_strerror(code));
        let text = if text.is_null() { plain() } else { text.cast() };
        if copy_text(CStr::from_ptr(text).to_bytes(), into.cast(), room) > 0 { into } else { text }
    }
}

pub unsafe extern "C" fn open_counter(
    domain: *mut fid_domain,
    attr: *mut fi_cntr_attr,
    into: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `domain` is an open domain of ours, `attr` is null or valid, and `into` is writable.
    let open = || unsafe {
        let attr = attr.as_ref().filter(|attr| attr.flags == 0).ok_or(Code::INVALID)?;
        Code::UNSUPPORTED.unless(attr.events == FI_CNTR_EVENTS_COMP && attr.wait_obj != FI_WAIT_FD)?;
        let head = fid_cntr { fid: head(FI_CLASS_CNTR, context, &COUNTER_BASE), ops: table(&COUNTER) };
        Object::open(head, Counter::new(driver(attr.wait_obj)?), &DomainObject::at(domain).inner, into)
    };
    int(open())
}

unsafe extern "C" fn value<const OF_FAILURES: bool>(counter: *mut fid_cntr) -> u64 {
    // SAFETY: libfabric reaches this table only through an open counter of ours.
    let counter = unsafe { &CounterObject::at(counter).inner };
    counter.driver.poll(|| true);
    counter.value(OF_FAILURES)
}

unsafe extern "C" fn add<const OF_FAILURES: bool>(counter: *mut fid_cntr, more: u64) -> c_int {
    // SAFETY: libfabric reaches this table only through an open counter of ours.
    unsafe { CounterObject::at(counter) }.inner.add(OF_FAILURES, more);
    0
}

unsafe extern "C" fn set<const OF_FAILURES: bool>(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: libfabric reaches this table only through an open counter of ours.
    unsafe { CounterObject::at(counter) }.inner.set(OF_FAILURES, value);
    0
}

unsafe extern "C" fn wait(counter: *mut fid_cntr, threshold: u64, milliseconds: c_int) -> c_int {
    // SAFETY: libfabric reaches this table only through an open counter of ours.
    attempt(|| unsafe { CounterObject::at(counter) }.inner.wait(threshold, deadline(milliseconds)))
}
