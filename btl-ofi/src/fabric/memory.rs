//! Registration, in the modes that the provider demands.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use estafet_btl::RemoteKey;
use estafet_rcache::{Access, Refusal};
use estafet_sys::fabric::*;

use super::{Handle, call, check};

/// Registers memory in one domain.
#[derive(Clone)]
pub struct Registrar {
    pub(super) domain: Arc<Handle<fid_domain>>,
    /// The one to bind regions to, if the provider wants that.
    pub(super) endpoint: Option<Arc<Handle<fid_ep>>>,
    pub(super) modes: u64,
    pub(super) key_len: usize,
}

/// Dropping it ends it.
pub struct Registration {
    region: Arc<Handle<fid_mr>>,
    /// What a peer subtracts from an address.
    base: usize,
}

impl Registration {
    pub fn key(&self, address: usize) -> RemoteKey {
        // SAFETY: the region stays open for as long as its handle lives.
        RemoteKey { address: (address - self.base) as u64, key: unsafe { (*self.region.raw).key } }
    }

    pub(super) fn descriptor(this: Option<&Self>) -> *mut std::ffi::c_void {
        // SAFETY: the region stays open for as long as its handle lives.
        this.map_or(null_mut(), |this| unsafe { (*this.region.raw).mem_desc })
    }
}

impl Registrar {
    /// Whether even the buffers of our own operations must be registered.
    pub fn needs_local(&self) -> bool {
        self.modes & FI_MR_LOCAL != 0
    }

    pub(super) fn open(&self, range: Range<usize>, access: u64) -> io::Result<Registration> {
        // Where we choose the keys, a stranger should not guess them. One that is taken is refused, and the message
        // is copied.
        let key = RandomState::new().hash_one(range.start) >> (64 - 8 * self.key_len.clamp(1, 8));
        let start = std::ptr::with_exposed_provenance(range.start);
        // SAFETY: registering touches no byte. The objects are open.
        unsafe {
            let register =
                |into| call!(self.domain.raw, mr, reg, start, range.len(), access, 0, key, 0, into, null_mut());
            let region = Handle::open("fi_mr_reg", vec![self.domain.clone()], register)?;
            if let Some(endpoint) = &self.endpoint {
                check("fi_mr_bind", call!(region.fid(), ops, bind, endpoint.fid(), 0))?;
                check("fi_mr_enable", call!(region.fid(), ops, control, FI_ENABLE as _, null_mut()))?;
            }
            Ok(Registration { region, base: if self.modes & FI_MR_VIRT_ADDR != 0 { 0 } else { range.start } })
        }
    }
}

impl estafet_rcache::Registrar for Registrar {
    type Registration = Registration;

    fn register(&mut self, range: Range<usize>, access: Access) -> Result<Registration, Refusal> {
        let access = match access {
            Access::LocalRead => FI_WRITE,
            Access::LocalWrite => FI_READ,
            Access::RemoteRead => FI_REMOTE_READ,
            Access::RemoteWrite => FI_REMOTE_WRITE,
        };
        // Providers do not agree on a code for having run out.
        self.open(range, access).map_err(|_| Refusal::Exhausted)
    }
}
