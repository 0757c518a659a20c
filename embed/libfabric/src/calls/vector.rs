//! The calls of an address vector.

use std::ffi::{c_char, c_int, c_void};

use estafet_engine::{CompactAddress, notice};
use estafet_sys::fabric::*;

use super::object::{DomainObject, Object, attempt, copy_out, copy_text, head, int, ops, table};
use crate::address_vector::AddressVector;
use crate::code::Code;

pub type VectorObject = Object<fid_av, AddressVector>;
type Raw = [u8; CompactAddress::LEN];

static BASE: fi_ops = ops!(fi_ops { close: VectorObject::close });
static OWN: fi_ops_av = ops!(fi_ops_av { insert: insert, remove: remove, lookup: lookup, straddr: straddr });

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_av_attr,
    into: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `domain` is an open domain of ours, `attr` is null or valid, and `into` is writable.
    let open = || unsafe {
        let attr = attr.as_mut().filter(|attr| attr.type_ <= FI_AV_TABLE).ok_or(Code::INVALID)?;
        // Not one that is shared between processes, or reports through an event queue.
        Code::UNSUPPORTED.unless(attr.name.is_null() && attr.rx_ctx_bits == 0 && attr.flags & !FI_SYMMETRIC == 0)?;
        if attr.type_ == FI_AV_UNSPEC {
            attr.type_ = FI_AV_TABLE;
        }
        let head = fid_av { fid: head(FI_CLASS_AV, context, &BASE), ops: table(&OWN) };
        Object::open(head, AddressVector::default(), &DomainObject::at(domain).inner, into)
    };
    int(open())
}

unsafe extern "C" fn insert(
    av: *mut fid_av,
    addresses: *const c_void,
    count: usize,
    indexes: *mut fi_addr_t,
    flags: u64,
    errors: *mut c_void,
) -> c_int {
    // SAFETY: `av` is an open vector of ours, and each array that is not null has `count` elements.
    let insert = |at: &usize| unsafe {
        let address = CompactAddress::from_bytes(addresses.cast::<Raw>().add(*at).read());
        let address = address.inspect_err(|why| notice("error", format_args!("a peer cannot be added: {why}")));
        let index = address.ok().map(|address| VectorObject::at(av).inner.insert(address));
        if !indexes.is_null() {
            indexes.add(*at).write(index.map_or(fi_addr_t::MAX, |index| index as _));
        }
        if flags & FI_SYNC_ERR != 0 {
            errors.cast::<c_int>().add(*at).write(if index.is_some() { 0 } else { libc::EINVAL });
        }
        index.is_some()
    };
    let has_all = count == 0 || !(addresses.is_null() || (flags & FI_SYNC_ERR != 0 && errors.is_null()));
    let checked = Code::BAD_FLAGS.unless(flags & !(FI_MORE | FI_SYNC_ERR) == 0).and(Code::INVALID.unless(has_all));
    int(checked.map(|()| (0..count).filter(insert).count()))
}

unsafe extern "C" fn remove(av: *mut fid_av, indexes: *mut fi_addr_t, count: usize, flags: u64) -> c_int {
    // SAFETY: `av` is an open vector of ours, and `indexes` has `count` elements.
    attempt(|| unsafe {
        Code::BAD_FLAGS.unless(flags == 0)?;
        (0..count).try_for_each(|at| VectorObject::at(av).inner.remove(indexes.add(at).read() as usize))
    })
}

unsafe extern "C" fn lookup(av: *mut fid_av, index: fi_addr_t, into: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: `av` is an open vector of ours, and `into` has `*len` bytes.
    attempt(|| unsafe {
        let address = VectorObject::at(av).inner.get(index as usize).ok_or(Code::INVALID)?;
        copy_out(address.bytes(), into, len.replace(CompactAddress::LEN));
        Ok(())
    })
}

/// It leaves out the secret.
unsafe extern "C" fn straddr(
    _: *mut fid_av,
    address: *const c_void,
    into: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: `address` is one of our addresses, and `into` has `*len` bytes.
    unsafe {
        let address = CompactAddress::from_bytes(address.cast::<Raw>().read());
        let text = address.map_or("estafet://damaged".into(), |address| format!("estafet://{}", address.identity()));
        copy_text(text.as_bytes(), into.cast(), len.replace(text.len() + 1));
    }
    into
}
