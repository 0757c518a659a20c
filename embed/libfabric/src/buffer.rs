//! The caller's buffers.
#![expect(unsafe_code)]

use std::ffi::c_void;

use estafet_engine::{ReceiveBuffer, Region, RegionMut, SendBuffer, Strided, StridedMut};
use estafet_sys::fabric::iovec;

use crate::code::{Code, Result};

pub const MOST_PARTS: usize = 64;
const CHECKED: &str = "`several` has checked the lengths and the addresses";

/// Memory that the engine may use until its operation has ended.
pub enum Buffer {
    One(RegionMut),
    Several(Vec<RegionMut>),
}

impl Buffer {
    pub fn empty() -> Self {
        // SAFETY: it has no bytes.
        Self::One(unsafe { RegionMut::new(std::ptr::null_mut(), 0) })
    }

    /// # Safety
    /// The bytes are valid, and left alone, until the operation has ended. Only a receive writes to them.
    #[inline(always)]
    pub unsafe fn one(start: *const c_void, len: usize) -> Result<Self> {
        Code::INVALID.unless(len == 0 || (!start.is_null() && len <= isize::MAX as usize))?;
        // SAFETY: that is this function's condition.
        Ok(Self::One(unsafe { RegionMut::new(start.cast_mut().cast(), len) }))
    }

    /// # Safety
    /// `list` is null or has `count` parts, and each is as [`one`](Self::one) needs it.
    #[inline(always)]
    pub unsafe fn list(list: *const iovec, count: usize) -> Result<Self> {
        Code::INVALID.unless(count == 0 || (!list.is_null() && count <= MOST_PARTS))?;
        // SAFETY: the index is below `count`.
        let part = |index| unsafe { Self::one((*list.add(index)).iov_base, (*list.add(index)).iov_len) };
        if count == 1 { part(0) } else { Self::several((0..count).map(part).collect::<Result<_>>()?) }
    }

    fn several(parts: Vec<Self>) -> Result<Self> {
        let parts = Vec::from_iter(parts.iter().filter_map(Self::region).filter(|part| part.capacity() > 0));
        parts.iter().try_fold(0isize, |sum, part| sum.checked_add_unsigned(part.capacity())).ok_or(Code::INVALID)?;
        Code::INVALID.unless(parts.iter().all(|part| part.start().addr() <= isize::MAX as usize - part.capacity()))?;
        Ok(match parts[..] {
            [] => Self::empty(),
            [only] => Self::One(only),
            _ => Self::Several(parts),
        })
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        match self {
            Self::One(region) => region.capacity(),
            Self::Several(parts) => parts.iter().map(|part| part.capacity()).sum(),
        }
    }

    /// Its bytes, if they are in one piece.
    #[inline(always)]
    pub fn region(&self) -> Option<RegionMut> {
        if let Self::One(region) = self { Some(*region) } else { None }
    }

    /// A copy of its bytes, and the send of that copy, which must be kept unchanged until the send has ended.
    pub fn copy(&self) -> (Vec<u8>, SendBuffer) {
        let parts = match self {
            Self::One(region) => std::slice::from_ref(region),
            Self::Several(parts) => parts,
        };
        let mut copy = Vec::with_capacity(self.len());
        for part in parts {
            copy.extend_from_slice(part.readable().bytes());
        }
        // SAFETY: the one caller puts the vector into the send's operation, which lives until the send has ended.
        let region = unsafe { Region::new(copy.as_ptr(), copy.len()) };
        (copy, SendBuffer::Contiguous(region))
    }

    #[inline(always)]
    pub fn into_send(self) -> SendBuffer {
        match self {
            Self::One(region) => SendBuffer::Contiguous(region.readable()),
            Self::Several(parts) => {
                Strided::from_parts(parts.into_iter().map(RegionMut::readable)).expect(CHECKED).into()
            }
        }
    }

    #[inline(always)]
    pub fn into_receive(self) -> ReceiveBuffer {
        match self {
            Self::One(region) => ReceiveBuffer::Contiguous(region),
            Self::Several(parts) => ReceiveBuffer::Strided(StridedMut::from_parts(parts).expect(CHECKED)),
        }
    }
}
