//! Registered memory.

use std::ffi::{c_uint, c_void};
use std::io;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, LazyLock};

use estafet_rcache::Access;
use estafet_sys::verbs::*;
use memmap2::{Advice, MmapOptions, MmapRaw};

use super::{Device, Handle, optional_function};

/// `IBV_ACCESS_RELAXED_ORDERING`. It is optional: a kernel or an adapter that lacks it registers all the same.
const RELAXED_ORDERING: c_uint = 1 << 20;

type Register = unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;

/// The only call that takes optional flags. libibverbs has it from release 28.
static REGISTER_WITH_OPTIONS: LazyLock<Option<Register>> = LazyLock::new(|| {
    // SAFETY: that is its type in `verbs.h`, and the library is never unloaded.
    optional_function(c"ibv_reg_mr_iova2").map(|it| unsafe { std::mem::transmute::<NonNull<c_void>, Register>(it) })
});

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
    /// With `is_relaxed`, the adapter may reorder its writes on the bus. A completion still follows them all.
    pub fn new(device: &Arc<Device>, range: Range<usize>, access: Access, is_relaxed: bool) -> io::Result<Self> {
        let flags = match access {
            Access::LocalRead => 0,
            Access::LocalWrite => IBV_ACCESS_LOCAL_WRITE,
            Access::RemoteRead => IBV_ACCESS_REMOTE_READ,
            Access::RemoteWrite => IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
        };
        let start = std::ptr::with_exposed_provenance_mut(range.start);
        let domain = device.domain.get();
        // SAFETY: the kernel checks the addresses. Only work requests, and peers with the key, touch them.
        unsafe {
            let made = match REGISTER_WITH_OPTIONS.filter(|_| is_relaxed) {
                Some(register) => register(domain, start, range.len(), range.start as u64, flags | RELAXED_ORDERING),
                None => device.api.ibv_reg_mr(domain, start, range.len(), flags as _),
            };
            let handle = Handle::new("ibv_reg_mr", made)?;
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

/// Buffers of one size that no peer can reach. Their user leaves a slot alone while it is posted.
pub struct Slots {
    registration: Mr,
    map: MmapRaw,
    pub size: usize,
    pub count: usize,
}

impl Slots {
    pub fn new(device: &Arc<Device>, count: usize, size: usize, is_relaxed: bool) -> io::Result<Self> {
        let map = MmapRaw::from(MmapOptions::new().len(count * size).map_anon()?);
        // The pages are ours alone, so a child can do without them. Old kernels would give it the pinned ones.
        map.advise(Advice::DontFork)?;
        let start = map.as_ptr().expose_provenance();
        let registration = Mr::new(device, start..start + map.len(), Access::LocalWrite, is_relaxed)?;
        Ok(Self { registration, map, size, count })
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
