//! Which provider, and which of its domains.

use std::ffi::{CStr, c_char};
use std::io;
use std::ptr::{null, null_mut};

use estafet_mca::Settings;
use estafet_sys::fabric::*;

use super::library;
use crate::params;

const API_VERSION: u32 = 1 << 16 | 17;
/// The modes of registration that we can follow.
const MODES: u64 = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
/// Our own would be a circle, and the other does not leave its host.
const NEVER: [&str; 2] = ["estafet", "shm"];

/// A list of descriptions, each with all its parts.
pub struct Infos(*mut fi_info, &'static Fabric);

impl Drop for Infos {
    fn drop(&mut self) {
        // SAFETY: the library has allocated it.
        unsafe { self.1.fi_freeinfo(self.0) };
    }
}

/// One description, and the list that it is in.
pub struct Choice {
    pub info: *mut fi_info,
    pub provider: String,
    _list: Infos,
}

/// # Safety
/// `string` is null, or ends in NUL.
unsafe fn text(string: *const c_char) -> String {
    // SAFETY: it is not null, so it ends in NUL.
    unsafe { string.as_ref().map(|start| CStr::from_ptr(start)) }.unwrap_or_default().to_string_lossy().into()
}

/// The first that the parameters allow. A name in them stands for any layer of a provider, such as `verbs;ofi_rxm`.
pub fn choose(settings: &Settings) -> io::Result<Choice> {
    let library = library()?;
    let providers = settings.get(&params::PROVIDERS);
    let domains = settings.get(&params::DOMAINS);
    let is_among = |names: &[String], name: &str| names.iter().any(|it| it.eq_ignore_ascii_case(name));
    // SAFETY: the library allocates every part of a description, and ends a list with null.
    unsafe {
        let hints = Infos(library.fi_dupinfo(null()), library);
        let mut list = Infos(null_mut(), library);
        let wanted = hints.0.as_mut().ok_or(io::ErrorKind::OutOfMemory)?;
        wanted.caps = FI_MSG | FI_RMA;
        wanted.mode = FI_CONTEXT | FI_CONTEXT2;
        (*wanted.ep_attr).type_ = FI_EP_RDM;
        // So the delivery of a goodbye shows that every frame before it has arrived.
        (*wanted.tx_attr).msg_order = FI_ORDER_SAS;
        (*wanted.rx_attr).msg_order = FI_ORDER_SAS;
        (*wanted.domain_attr).mr_mode = MODES as _;
        (*wanted.domain_attr).threading = FI_THREAD_DOMAIN;
        (*wanted.domain_attr).resource_mgmt = FI_RM_ENABLED;
        // If it fails, the list stays empty.
        library.fi_getinfo(API_VERSION, null(), null(), 0, hints.0, &raw mut list.0);
        let mut info = list.0;
        let mut passed = Vec::new();
        while let Some(found) = info.as_ref() {
            let provider = text((*found.fabric_attr).prov_name);
            let domain = text((*found.domain_attr).name);
            let layers = || provider.split(';').chain([&provider[..]]);
            if !layers().any(|layer| NEVER.contains(&layer))
                && (providers.is_empty() || layers().any(|layer| is_among(&providers, layer)))
                && (domains.is_empty() || is_among(&domains, &domain))
            {
                return Ok(Choice { info, provider, _list: list });
            }
            passed.push(format!("{provider} on {domain}"));
            info = found.next;
        }
        passed.sort();
        passed.dedup();
        Err(io::Error::other(format!(
            "libfabric has no provider with reliable datagrams and RMA that btl_ofi_provider_include and \
             _domain_include allow (it has [{}])",
            passed.join(", ")
        )))
    }
}
