//! Registered memory.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use estafet_rcache::{Access, Refusal};
use estafet_sys::verbs::*;
use memmap2::{Advice, MmapOptions, MmapRaw};

use super::{Device, Handle};

/// Bytes within a registration, as a work request names them.
pub type Span = ibv_sge;

/// A registration.
pub struct Mr {
    handle: Handle<ibv_mr>,
    device: Arc<Device>,
    local_key: u32,
    pub remote_key: u32,
}

impl Mr {
    fn new(device: &Arc<Device>, range: Range<usize>, access: Access) -> io::Result<Self> {
        let flags = match access {
            Access::LocalRead => 0,
            Access::LocalWrite => IBV_ACCESS_LOCAL_WRITE,
            Access::RemoteRead => IBV_ACCESS_REMOTE_READ,
            Access::RemoteWrite => IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
        };
        let start = std::ptr::with_exposed_provenance_mut(range.start);
        // SAFETY: the kernel checks the addresses. Only work requests, and peers with the key, touch them.
        unsafe {
            let handle =
                Handle::new("ibv_reg_mr", device.api.ibv_reg_mr(device.domain.get(), start, range.len(), flags as _))?;
            let ibv_mr { lkey, rkey, .. } = *handle.get();
            Ok(Self { handle, device: Arc::clone(device), local_key: lkey, remote_key: rkey })
        }
    }

    /// The adapter refuses a span that lies outside.
    #[inline(always)]
    pub fn span(&self, start: usize, len: usize) -> Span {
        Span { addr: start as u64, length: len as u32, lkey: self.local_key }
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        // SAFETY: this is its only handle, and is being dropped. A work request that still names it fails.
        unsafe { self.device.api.ibv_dereg_mr(self.handle.get()) };
    }
}

/// Registers the buffers of requests.
pub struct Registrar(pub Arc<Device>);

impl estafet_rcache::Registrar for Registrar {
    type Registration = Mr;

    fn register(&mut self, range: Range<usize>, access: Access) -> Result<Mr, Refusal> {
        Mr::new(&self.0, range, access).map_err(|error| match error.kind() {
            io::ErrorKind::OutOfMemory | io::ErrorKind::WouldBlock => Refusal::Exhausted,
            _ => Refusal::Unfit,
        })
    }
}

/// Buffers of one size that no peer can reach. Their user leaves a slot alone while it is posted.
pub struct Slots {
    registration: Mr,
    map: MmapRaw,
    pub size: usize,
    pub count: usize,
}

impl Slots {
    pub fn new(device: &Arc<Device>, count: usize, size: usize) -> io::Result<Self> {
        let map = MmapRaw::from(MmapOptions::new().len(count * size).map_anon()?);
        // The pages are ours alone, so a child can do without them. Old kernels would give it the pinned ones.
        map.advise(Advice::DontFork)?;
        let start = map.as_ptr().expose_provenance();
        Ok(Self { registration: Mr::new(device, start..start + map.len(), Access::LocalWrite)?, map, size, count })
    }

    #[inline(always)]
    fn start(&self, slot: u32, len: usize) -> *mut u8 {
        assert!((slot as usize) < self.count && len <= self.size);
        self.map.as_mut_ptr().wrapping_add(slot as usize * self.size)
    }

    #[inline(always)]
    pub fn span(&self, slot: u32, len: usize) -> Span {
        self.registration.span(self.start(slot, len).addr(), len)
    }

    /// The first `len` bytes of a slot whose receive has completed.
    #[inline(always)]
    pub fn bytes(&self, slot: u32, len: usize) -> &[u8] {
        // SAFETY: they lie in the mapping, and the adapter writes only to slots that are posted.
        unsafe { std::slice::from_raw_parts(self.start(slot, len), len) }
    }

    #[inline(always)]
    pub fn bytes_mut(&mut self, slot: u32, len: usize) -> &mut [u8] {
        // SAFETY: they lie in the mapping, and the adapter touches only slots that are posted.
        unsafe { std::slice::from_raw_parts_mut(self.start(slot, len), len) }
    }
}
