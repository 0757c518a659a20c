//! Blocking operations, which lend borrowed memory to the engine until they return.
//!
//! That is sound because the engine either refuses to start, or returns only when the request has
//! ended and has dropped its buffer, and because nothing may unwind in between.
#![expect(unsafe_code)]

use std::io::IoSlice;
use std::sync::Arc;

use bytemuck::Pod;
use estafet_engine::api::{Result, Status};
use estafet_engine::{
    Claim, Layout, MatchInfo, Mode, NoHost, Pack, Pattern, PeerId, ReceiveBuffer, Region, RegionMut, SendBuffer,
    Strided, StridedMut, Unpack,
};

use crate::dropped::without_unwinding;
use crate::endpoint::Endpoint;

pub(crate) enum Source<'a> {
    Bytes(&'a [u8]),
    /// The layout lies within the bytes.
    Strided(&'a [u8], Arc<Layout>),
    Vectored(&'a [IoSlice<'a>]),
    Packer(usize, &'a mut (dyn FnMut(&mut [u8]) + Send)),
}

pub(crate) enum Target<'a> {
    Bytes(&'a mut [u8]),
    /// The layout lies within the bytes.
    Strided(&'a mut [u8], Arc<Layout>),
    Vectored(Vec<&'a mut [u8]>),
    Unpacker(usize, &'a mut (dyn FnMut(&[u8]) + Send)),
}

pub(crate) const ONE_INSTANCE: &str = "one instance of a layout is no longer than memory";

/// # Safety
/// The region is not used once the borrow has ended.
#[inline(always)]
pub(crate) unsafe fn lend<T: Pod>(items: &[T]) -> Region {
    // SAFETY: the caller vouches for the lifetime, and a `Pod` has no padding.
    unsafe { Region::new(items.as_ptr().cast(), size_of_val(items)) }
}

/// # Safety
/// As for [`lend`].
#[inline(always)]
pub(crate) unsafe fn lend_mut<T: Pod>(items: &mut [T]) -> RegionMut {
    // SAFETY: the caller vouches for the lifetime, and any bytes make a `Pod`.
    unsafe { RegionMut::new(items.as_mut_ptr().cast(), size_of_val(items)) }
}

struct Closure<F>(F);

impl<F: FnMut(&mut [u8]) + Send> Pack for Closure<F> {
    fn pack(&mut self, into: &mut [u8]) {
        without_unwinding(|| self.0(into));
    }
}

impl<F: FnMut(&[u8]) + Send> Unpack for Closure<F> {
    fn unpack(&mut self, from: &[u8]) {
        without_unwinding(|| self.0(from));
    }
}

impl Endpoint {
    pub fn send(&self, to: PeerId, info: MatchInfo, source: Source<'_>, mode: Mode) -> Result<()> {
        let buffer = match source {
            // SAFETY: the request ends, or never begins, before the borrow does.
            Source::Bytes(bytes) => SendBuffer::Contiguous(unsafe { lend(bytes) }),
            Source::Strided(bytes, layout) => {
                // SAFETY: the layout lies within the borrow, which outlasts the request.
                unsafe { Strided::new(bytes.as_ptr(), 1, layout) }.expect(ONE_INSTANCE).into()
            }
            Source::Vectored(parts) => {
                // SAFETY: the request ends, or never begins, before the borrows do.
                let parts = parts.iter().map(|part| unsafe { lend(part) });
                Strided::from_parts(parts).expect("the parts add up to more than any message").into()
            }
            // SAFETY: only the lifetime changes, and the borrow outlasts the request.
            Source::Packer(len, pack) => SendBuffer::Packed(len, unsafe {
                std::mem::transmute::<Box<dyn Pack + '_>, Box<dyn Pack>>(Box::new(Closure(pack)))
            }),
        };
        let status = without_unwinding(|| self.engine.send(&NoHost, to, info, buffer, mode))?;
        self.check(status, 0).map(drop)
    }

    #[inline(always)]
    pub fn receive(&self, from: Option<PeerId>, pattern: Pattern, target: Target<'_>) -> Result<Status> {
        self.with_buffer(target, |buffer| {
            if let (Some(from), ReceiveBuffer::Contiguous(region)) = (from, &buffer)
                && let Some(status) = self.engine.receive_now(from, pattern, *region)
            {
                return Ok(status);
            }
            Ok(self.engine.receive(&NoHost, from, pattern, buffer)?)
        })
    }

    pub fn exchange(
        &self,
        to: PeerId,
        info: MatchInfo,
        data: &[u8],
        from: Option<PeerId>,
        pattern: Pattern,
        into: &mut [u8],
    ) -> Result<Status> {
        if self.engine.inject(to, info, data) {
            return self.receive(from, pattern, Target::Bytes(into));
        }
        // SAFETY: both requests end, or never begin, before the borrows do.
        let (source, target) = unsafe { (lend(data), lend_mut(into)) };
        let [sent, received] =
            without_unwinding(|| self.engine.exchange(&NoHost, (to, info, source), (from, pattern, target)))?;
        self.check(sent, 0).and(self.check(received, into.len()))
    }

    /// Takes the claim, unless it refuses to start.
    pub fn receive_claimed(&self, claim: &mut Option<Claim>, target: Target<'_>) -> Result<Status> {
        let take = || claim.take().expect("a message is received once");
        self.with_buffer(target, |buffer| Ok(self.engine.receive_claimed(&NoHost, take, buffer)?))
    }

    /// `receive` must not return while a request has the buffer.
    #[inline(always)]
    fn with_buffer(
        &self,
        target: Target<'_>,
        receive: impl FnOnce(ReceiveBuffer) -> Result<estafet_engine::Status>,
    ) -> Result<Status> {
        let buffer = match target {
            Target::Bytes(bytes) => {
                // SAFETY: the request ends, or never begins, before the borrow does.
                ReceiveBuffer::Contiguous(unsafe { lend_mut(bytes) })
            }
            Target::Strided(bytes, layout) => {
                // SAFETY: the layout lies within the borrow, which outlasts the request.
                ReceiveBuffer::Strided(unsafe { StridedMut::new(bytes.as_mut_ptr(), 1, layout) }.expect(ONE_INSTANCE))
            }
            Target::Vectored(parts) => {
                // SAFETY: the request ends, or never begins, before the borrows do.
                let parts = parts.into_iter().map(|part| unsafe { lend_mut(part) });
                ReceiveBuffer::Strided(
                    StridedMut::from_parts(parts).expect("parts that do not overlap fit into memory"),
                )
            }
            Target::Unpacker(capacity, unpack) => {
                // SAFETY: only the lifetime changes, and the borrow outlasts the request.
                let unpack =
                    unsafe { std::mem::transmute::<Box<dyn Unpack + '_>, Box<dyn Unpack>>(Box::new(Closure(unpack))) };
                ReceiveBuffer::Packed(capacity, unpack)
            }
        };
        let capacity = buffer.capacity();
        self.check(without_unwinding(|| receive(buffer))?, capacity)
    }
}
