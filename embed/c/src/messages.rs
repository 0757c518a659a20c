//! Sends, receives and probes.

use std::ffi::c_void;
use std::ptr::NonNull;

use estafet::engine::{Begun, Claim, Context, Mode, PeerId, Region, RegionMut, RequestId, Runnable, Status};

use crate::endpoint::estafet_endpoint;
use crate::types::{
    Callback, ESTAFET_ANY_TAG, estafet_buffer, estafet_callback, estafet_envelope, estafet_outcome, estafet_status,
    source_peer,
};

/// Tells the caller what to cancel. The engine's lock must be held: after that, the callback may be gone.
#[inline(always)]
unsafe fn name(callback: NonNull<estafet_callback>, request: RequestId) {
    // SAFETY: it lives until it has run, and it cannot run while the lock is held.
    unsafe { (*callback.as_ptr()).request = request.to_bits() };
}

fn mode(synchronous: bool) -> Mode {
    if synchronous { Mode::Synchronous } else { Mode::Standard }
}

#[inline(always)]
fn status_of<E>(waited: Result<Status, E>) -> estafet_status {
    waited.map_or(estafet_status::empty(estafet_outcome::ESTAFET_TOO_DEEP), Into::into)
}

/// Completes a standard send here and now, or does nothing and returns false.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_inject(
    endpoint: &estafet_endpoint,
    peer: u32,
    envelope: estafet_envelope,
    data: *const c_void,
    len: usize,
) -> bool {
    // SAFETY: it is not used after this call.
    let region = unsafe { Region::new(data.cast(), len) };
    endpoint.engine.inject(PeerId(peer), envelope.label().envelope, region.bytes())
}

/// Sends, and returns when that has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_send(
    endpoint: &estafet_endpoint,
    peer: u32,
    envelope: estafet_envelope,
    buffer: &estafet_buffer,
    synchronous: bool,
) -> estafet_status {
    // SAFETY: by the crate's rules.
    let buffer = unsafe { buffer.to_send() };
    status_of(endpoint.engine.send(&endpoint.host, PeerId(peer), envelope.label(), buffer, mode(synchronous)))
}

/// Starts a send.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_isend(
    endpoint: &estafet_endpoint,
    peer: u32,
    envelope: estafet_envelope,
    buffer: &estafet_buffer,
    synchronous: bool,
    callback: NonNull<estafet_callback>,
) {
    // SAFETY: by the crate's rules, and the lock is held.
    unsafe {
        let (buffer, completion) = (buffer.to_send(), Some(Callback(callback)));
        endpoint.engine.with(|pml| {
            name(callback, pml.send(PeerId(peer), envelope.label(), buffer, mode(synchronous), completion))
        });
    }
}

/// Receives a short message that is here, or about to be, and returns its length. With a negative
/// result it has done nothing: use `estafet_recv`. The envelope has no wildcard.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_recv_now(
    endpoint: &estafet_endpoint,
    peer: u32,
    envelope: estafet_envelope,
    data: *mut c_void,
    len: usize,
) -> isize {
    // SAFETY: it is not used after this call.
    let into = unsafe { RegionMut::new(data.cast(), len) };
    endpoint.engine.receive_now(PeerId(peer), envelope.exact(), into).map_or(-1, |status| status.len as isize)
}

/// Receives, and returns when that has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_recv(
    endpoint: &estafet_endpoint,
    peer: u32,
    envelope: estafet_envelope,
    buffer: &estafet_buffer,
) -> estafet_status {
    // SAFETY: by the crate's rules.
    if let (Some(peer), ESTAFET_ANY_TAG, Some(into)) = (source_peer(peer), envelope.tag, unsafe { buffer.region() })
        && let Some(status) = endpoint.engine.receive_now(peer, envelope.pattern(), into)
    {
        return status.into();
    }
    // SAFETY: by the crate's rules.
    let buffer = unsafe { buffer.to_receive() };
    status_of(endpoint.engine.receive(&endpoint.host, source_peer(peer), envelope.pattern(), buffer))
}

/// Starts a receive. If its message is here, the callback may run before this returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_irecv(
    endpoint: &estafet_endpoint,
    peer: u32,
    envelope: estafet_envelope,
    buffer: &estafet_buffer,
    callback: NonNull<estafet_callback>,
) {
    // SAFETY: by the crate's rules.
    if let (Some(from), Some(into)) = (source_peer(peer), unsafe { buffer.region() })
        && envelope.tag != ESTAFET_ANY_TAG
    {
        let ended = endpoint.engine.try_with(
            #[inline(always)]
            |pml| {
                Some(match pml.receive_soon(from, envelope.exact(), into, || Callback(callback)) {
                    Begun::Ended(status) => Some(status),
                    Begun::Pending(request) => {
                        // SAFETY: the lock is held.
                        unsafe { name(callback, request) };
                        None
                    }
                })
            },
        );
        if let Some(ended) = ended {
            return ended.into_iter().for_each(|status| Callback(callback).run(status));
        }
    }
    // SAFETY: by the crate's rules.
    unsafe { irecv(endpoint, peer, envelope, buffer, callback) }
}

#[inline(never)]
unsafe fn irecv(
    endpoint: &estafet_endpoint,
    peer: u32,
    envelope: estafet_envelope,
    buffer: &estafet_buffer,
    callback: NonNull<estafet_callback>,
) {
    // SAFETY: by the crate's rules, and the lock is held.
    unsafe {
        let (buffer, completion) = (buffer.to_receive(), Some(Callback(callback)));
        endpoint
            .engine
            .with(|pml| name(callback, pml.receive(source_peer(peer), envelope.pattern(), buffer, completion)));
    }
}

/// Looks for a message, or with `wait` waits for one. Returns true with its status, or with a
/// failure. If `claim` is not null, a message is set aside for `estafet_imrecv`.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_probe(
    endpoint: &estafet_endpoint,
    peer: u32,
    envelope: estafet_envelope,
    wait: bool,
    claim: Option<&mut usize>,
    status: &mut estafet_status,
) -> bool {
    let probed = endpoint.engine.probe(&endpoint.host, source_peer(peer), envelope.pattern(), wait, claim.is_some());
    let Some(probed) = probed.transpose() else { return false };
    if let (Some(claim), Ok((_, Some(claimed)))) = (claim, &probed) {
        *claim = claimed.0;
    }
    *status = status_of(probed.map(|(status, _)| status));
    true
}

/// Starts the one receive of a claimed message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_imrecv(
    endpoint: &estafet_endpoint,
    claim: usize,
    buffer: &estafet_buffer,
    callback: NonNull<estafet_callback>,
) {
    // SAFETY: by the crate's rules, and the lock is held.
    unsafe {
        let (buffer, completion) = (buffer.to_receive(), Some(Callback(callback)));
        endpoint.engine.with(|pml| name(callback, pml.receive_claimed(Claim(claim), buffer, completion)));
    }
}

/// Cancels a request unless it has been matched or is stale. Its callback runs either way.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_cancel(endpoint: &estafet_endpoint, request: u64) {
    endpoint.engine.with(|pml| pml.cancel(RequestId::from_bits(request)));
}

/// Drops the unexpected messages of a context that has ended.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_discard_context(endpoint: &estafet_endpoint, context: u32) {
    endpoint.engine.with(|pml| pml.discard_context(Context(context)));
}
