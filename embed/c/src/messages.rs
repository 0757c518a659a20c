//! Sends, receives and probes.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use estafet_engine::api::Error;
use estafet_engine::{Claim, Mode, PeerId, Probe, Region, RegionMut, RequestId, Status};

use crate::endpoint::estafet_endpoint;
use crate::error::{ESTAFET_NO_MESSAGE, ESTAFET_OK, bad_argument, code, estafet_code, is_set, non_null};
use crate::types::{
    Callback, ESTAFET_ANY_SOURCE, ESTAFET_ANY_TAG, estafet_buffer, estafet_callback, estafet_envelope, estafet_status,
    is_memory,
};

/// A flag of sends: it ends only once a receive has matched it.
pub const ESTAFET_SEND_SYNCHRONOUS: u32 = 1;
/// A flag of `estafet_probe`: it waits for a message.
pub const ESTAFET_PROBE_WAIT: u32 = 1;
/// Another, for a caller that polls for itself: it only looks among the messages that have been taken in.
pub const ESTAFET_PROBE_PEEK: u32 = 2;

fn mode(flags: u32) -> Result<Mode, estafet_code> {
    Ok(if is_set(flags, ESTAFET_SEND_SYNCHRONOUS)? { Mode::Synchronous } else { Mode::Standard })
}

impl estafet_endpoint {
    #[inline(always)]
    fn peer(&self, peer: u32) -> Result<PeerId, estafet_code> {
        #[cold]
        fn unknown(peer: u32) -> estafet_code {
            bad_argument(format_args!("{peer} is no peer that estafet_find_peer has given"))
        }
        if self.engine.has_peer(PeerId(peer)) { Ok(PeerId(peer)) } else { Err(unknown(peer)) }
    }

    #[inline(always)]
    fn source(&self, peer: u32) -> Result<Option<PeerId>, estafet_code> {
        (peer != ESTAFET_ANY_SOURCE).then(|| self.peer(peer)).transpose()
    }

    /// Tells the caller how a blocking operation has ended.
    #[inline(always)]
    fn report(&self, status: Status, into: Option<&mut MaybeUninit<estafet_status>>) -> Result<(), estafet_code> {
        let status = estafet_status::from(status);
        if let Some(into) = into {
            into.write(status);
        }
        if status.code == ESTAFET_OK { Ok(()) } else { Err(self.explain(&status)) }
    }
}

/// A fast path: ends a standard send here and now, or does nothing at all and returns false, as it always does over
/// TCP. Then use `estafet_send` or `estafet_isend`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_inject(
    endpoint: Option<&estafet_endpoint>,
    peer: u32,
    envelope: estafet_envelope,
    data: *const c_void,
    len: usize,
) -> bool {
    let Some(endpoint) = endpoint.filter(|_| is_memory(data, len)) else { return false };
    // SAFETY: it is not used after this call.
    let region = unsafe { Region::new(data.cast(), len) };
    endpoint.engine.inject(PeerId(peer), envelope.info(), region.bytes())
}

/// Sends, and returns when that has ended. `status` may be null, and is left alone if the send has not begun.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_send(
    endpoint: Option<&estafet_endpoint>,
    peer: u32,
    envelope: estafet_envelope,
    buffer: *const estafet_buffer,
    flags: u32,
    status: Option<&mut MaybeUninit<estafet_status>>,
) -> estafet_code {
    code(|| {
        let endpoint = non_null(endpoint, "endpoint")?;
        let mode = mode(flags)?;
        let peer = endpoint.peer(peer)?;
        // SAFETY: `buffer` is null or valid, and its memory is left alone until this call returns.
        let buffer = unsafe { estafet_buffer::checked(buffer)?.to_send()? };
        let ended = endpoint.engine.send(&endpoint.host, peer, envelope.info(), buffer, mode);
        endpoint.report(ended.map_err(Error::from)?, status)
    })
}

/// Starts a send. Unless it returns an error, `callback` is told of its end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_isend(
    endpoint: Option<&estafet_endpoint>,
    peer: u32,
    envelope: estafet_envelope,
    buffer: *const estafet_buffer,
    flags: u32,
    callback: Option<NonNull<estafet_callback>>,
) -> estafet_code {
    // SAFETY: both pointers are null or valid until the operation ends, and the engine calls the closure under its lock.
    code(|| unsafe {
        let buffer = estafet_buffer::checked(buffer)?.to_send()?;
        let mode = mode(flags)?;
        let callback = Callback::checked(callback)?;
        let endpoint = non_null(endpoint, "endpoint")?;
        let peer = endpoint.peer(peer)?;
        endpoint
            .engine
            .start_send(peer, envelope.info(), buffer, mode, Some(callback), |request| callback.set_request(request));
        Ok(())
    })
}

/// A fast path: receives a short message that is here, or about to be, and returns its length. With a negative
/// result it has done nothing at all. Then use `estafet_recv`. The envelope has no wildcard.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_recv_now(
    endpoint: Option<&estafet_endpoint>,
    peer: u32,
    envelope: estafet_envelope,
    data: *mut c_void,
    len: usize,
) -> isize {
    let Some(endpoint) = endpoint.filter(|_| is_memory(data, len)) else { return -1 };
    // SAFETY: it is not used after this call.
    let into = unsafe { RegionMut::new(data.cast(), len) };
    endpoint.engine.receive_now(PeerId(peer), envelope.exact(), into).map_or(-1, |status| status.len as isize)
}

/// Receives, and returns when that has ended. `peer` is the one that the envelope's source stands for, or
/// `ESTAFET_ANY_SOURCE`. `status` may be null, and is left alone if the receive has not begun.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_recv(
    endpoint: Option<&estafet_endpoint>,
    peer: u32,
    envelope: estafet_envelope,
    buffer: *const estafet_buffer,
    status: Option<&mut MaybeUninit<estafet_status>>,
) -> estafet_code {
    code(|| {
        // SAFETY: `buffer` is null or valid, and its memory is left alone until this call returns.
        let (endpoint, buffer) = (non_null(endpoint, "endpoint")?, unsafe { estafet_buffer::checked(buffer) }?);
        // SAFETY: the memory is left alone until this call returns.
        if let (ESTAFET_ANY_TAG, Some(into)) = (envelope.tag, unsafe { buffer.region() })
            && peer != ESTAFET_ANY_SOURCE
            && let Some(ended) = endpoint.engine.receive_now(PeerId(peer), envelope.pattern(), into)
        {
            return endpoint.report(ended, status);
        }
        let from = endpoint.source(peer)?;
        // SAFETY: the memory is left alone until this call returns.
        let ended = endpoint.engine.receive(&endpoint.host, from, envelope.pattern(), unsafe { buffer.to_receive()? });
        endpoint.report(ended.map_err(Error::from)?, status)
    })
}

/// Starts a receive. Unless it returns an error, `callback` is told of its end, perhaps before it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_irecv(
    endpoint: Option<&estafet_endpoint>,
    peer: u32,
    envelope: estafet_envelope,
    buffer: *const estafet_buffer,
    callback: Option<NonNull<estafet_callback>>,
) -> estafet_code {
    // SAFETY: both pointers are null or valid until the receive ends.
    let (into, valid) = unsafe { (buffer.as_ref().and_then(|it| it.region()), Callback::new(callback)) };
    if let (Some(endpoint), Some(into), Some(callback)) = (endpoint, into, valid)
        && envelope.tag != ESTAFET_ANY_TAG
        // SAFETY: the engine calls the closure under its lock.
        && endpoint.engine.try_start_receive(PeerId(peer), envelope.exact(), into, callback, |it| unsafe { callback.set_request(it) })
    {
        return ESTAFET_OK;
    }
    // SAFETY: `irecv` has the same requirements as this function.
    unsafe { irecv(endpoint, peer, envelope, buffer, callback) }
}

#[inline(never)]
unsafe fn irecv(
    endpoint: Option<&estafet_endpoint>,
    peer: u32,
    envelope: estafet_envelope,
    buffer: *const estafet_buffer,
    callback: Option<NonNull<estafet_callback>>,
) -> estafet_code {
    // SAFETY: both pointers are null or valid until the operation ends, and the engine calls the closure under its lock.
    code(|| unsafe {
        let buffer = estafet_buffer::checked(buffer)?.to_receive()?;
        let callback = Callback::checked(callback)?;
        let endpoint = non_null(endpoint, "endpoint")?;
        let from = endpoint.source(peer)?;
        endpoint
            .engine
            .start_receive(from, envelope.pattern(), buffer, Some(callback), |request| callback.set_request(request));
        Ok(())
    })
}

/// Looks for the message that a receive would match. If `claim` is not null, that message is set aside for
/// `estafet_imrecv`, and nothing else can match it. `status` may be null, and is left alone if there is no message.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_probe(
    endpoint: Option<&estafet_endpoint>,
    peer: u32,
    envelope: estafet_envelope,
    flags: u32,
    claim: Option<&mut MaybeUninit<u64>>,
    status: Option<&mut MaybeUninit<estafet_status>>,
) -> estafet_code {
    code(|| {
        let endpoint = non_null(endpoint, "endpoint")?;
        let probe = Probe { from: endpoint.source(peer)?, pattern: envelope.pattern(), claims: claim.is_some() };
        let (found, claimed) = if flags == ESTAFET_PROBE_PEEK {
            endpoint.engine.peek(probe).ok_or(ESTAFET_NO_MESSAGE)?
        } else if is_set(flags, ESTAFET_PROBE_WAIT)? {
            endpoint.engine.probe(&endpoint.host, probe, None).map_err(Error::from)?
        } else {
            endpoint.engine.try_probe(&endpoint.host, probe).ok_or(ESTAFET_NO_MESSAGE)?
        };
        if let Some((into, Claim(claimed))) = claim.zip(claimed) {
            into.write(claimed as u64);
        }
        endpoint.report(found, status)
    })
}

/// Starts the one receive of a claimed message. With any other `claim`, it ends as cancelled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_imrecv(
    endpoint: Option<&estafet_endpoint>,
    claim: u64,
    buffer: *const estafet_buffer,
    callback: Option<NonNull<estafet_callback>>,
) -> estafet_code {
    // SAFETY: both pointers are null or valid until the operation ends, and the engine calls the closure under its lock.
    code(|| unsafe {
        let buffer = estafet_buffer::checked(buffer)?.to_receive()?;
        let callback = Callback::checked(callback)?;
        let endpoint = non_null(endpoint, "endpoint")?;
        endpoint.engine.start_claimed(Claim(claim as usize), buffer, callback, |request| callback.set_request(request));
        Ok(())
    })
}

/// A fast path: ends the `request` of a callback, if that is the oldest receive and its short message is here or about to be.
/// Its `record` is offered the success, or else its `run` is left to the next poll. With false it has done nothing at all.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_finish_now(endpoint: Option<&estafet_endpoint>, request: u64) -> bool {
    endpoint.is_some_and(|endpoint| endpoint.engine.finish_now(RequestId::from_bits(request)))
}

/// Cancels the `request` of a callback, unless it has been matched or has ended. That callback is told either way.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_cancel(endpoint: Option<&estafet_endpoint>, request: u64) -> estafet_code {
    code(|| non_null(endpoint, "endpoint").map(|it| it.engine.cancel(RequestId::from_bits(request))))
}
