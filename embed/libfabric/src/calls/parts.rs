//! The caller's buffers.

use std::collections::VecDeque;
use std::ffi::c_void;

use estafet::engine::{Pack, ReceiveBuffer, Region, RegionMut, SendBuffer, Unpack};
use estafet_sys::fabric::iovec;

use crate::operation::Operation;
use crate::{Code, Result};

pub const MOST_PARTS: usize = 64;

/// Memory that the engine may use until its operation has ended.
#[derive(Clone)]
pub struct Parts {
    start: *mut u8,
    /// Of them all.
    len: usize,
    /// If there are several, `start` is not used.
    several: Option<Box<Several>>,
}

#[derive(Clone)]
struct Several(VecDeque<(*mut u8, usize)>);

// SAFETY: it is lent to the endpoint, whichever thread drives that.
unsafe impl Send for Parts {}
// SAFETY: as above.
unsafe impl Send for Several {}

impl Several {
    /// Has `copy` move the next `len` bytes, part by part. It is given each with its place among those bytes.
    fn step(&mut self, len: usize, mut copy: impl FnMut(*mut u8, std::ops::Range<usize>)) {
        let mut done = 0;
        while let Some((start, left)) = self.0.front_mut().filter(|_| done < len) {
            let now = (len - done).min(*left);
            copy(*start, done..done + now);
            (*start, *left, done) = (start.wrapping_add(now), *left - now, done + now);
            self.0.pop_front_if(|(_, left)| *left == 0);
        }
    }
}

impl Pack for Several {
    fn pack(&mut self, into: &mut [u8]) {
        // SAFETY: that part has that many bytes left.
        self.step(into.len(), |part, range| unsafe { part.copy_to(into[range.clone()].as_mut_ptr(), range.len()) });
    }
}

impl Unpack for Several {
    fn unpack(&mut self, from: &[u8]) {
        // SAFETY: as above.
        self.step(from.len(), |part, range| unsafe { part.copy_from(from[range.clone()].as_ptr(), range.len()) });
    }
}

impl Parts {
    pub const NONE: Self = Self { start: std::ptr::null_mut(), len: 0, several: None };

    #[inline(always)]
    pub(super) unsafe fn one(start: *const c_void, len: usize) -> Result<Self> {
        Code::INVALID.unless(len == 0 || (!start.is_null() && len <= isize::MAX as usize))?;
        Ok(Self { start: start.cast_mut().cast(), len, several: None })
    }

    #[inline(always)]
    pub(super) unsafe fn list(list: *const iovec, count: usize) -> Result<Self> {
        Code::INVALID.unless(count == 0 || (!list.is_null() && count <= MOST_PARTS))?;
        // SAFETY: by the manual.
        let part = |index| unsafe { Self::one((*list.add(index)).iov_base, (*list.add(index)).iov_len) };
        if count == 1 { part(0) } else { Self::several((0..count).map(part).collect::<Result<_>>()?) }
    }

    fn several(mut parts: Vec<Self>) -> Result<Self> {
        parts.retain(|part| part.len > 0);
        if parts.len() <= 1 {
            return Ok(parts.pop().unwrap_or(Self::NONE));
        }
        let len = parts.iter().try_fold(0isize, |sum, part| sum.checked_add_unsigned(part.len)).ok_or(Code::INVALID)?;
        let several = Several(parts.iter().map(|part| (part.start, part.len)).collect());
        Ok(Self { len: len as usize, several: Some(Box::new(several)), ..Self::NONE })
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn address(&self) -> usize {
        self.start.addr()
    }

    /// Leaves out the start of a single part.
    pub fn skip(&mut self, len: usize) {
        (self.start, self.len) = (self.start.wrapping_add(len), self.len.saturating_sub(len));
    }

    pub fn shorten_to_nothing(&mut self) {
        self.len = 0;
    }

    /// Its bytes, if they are in one piece.
    #[inline(always)]
    pub fn region(&self) -> Option<Region> {
        // SAFETY: they are lent until the operation has ended.
        self.several.is_none().then(|| unsafe { Region::new(self.start, self.len) })
    }

    /// A copy, which `operation` keeps until it ends.
    pub fn copy_for(mut self, operation: &mut Operation) -> Self {
        let mut copy = self.region().map_or_else(|| vec![0; self.len], |region| region.bytes().to_vec());
        self.several.iter_mut().for_each(|several| several.pack(&mut copy));
        Self { start: operation.copy.insert(copy).as_mut_ptr(), len: self.len, several: None }
    }

    #[inline(always)]
    pub fn into_send(self) -> SendBuffer {
        match self.several {
            // SAFETY: as in `region`.
            None => SendBuffer::Contiguous(unsafe { Region::new(self.start, self.len) }),
            Some(several) => SendBuffer::Packed(self.len, several),
        }
    }

    #[inline(always)]
    pub fn into_receive(self) -> ReceiveBuffer {
        match self.several {
            // SAFETY: as in `region`.
            None => ReceiveBuffer::Contiguous(unsafe { RegionMut::new(self.start, self.len) }),
            Some(several) => ReceiveBuffer::Packed(self.len, several),
        }
    }
}
