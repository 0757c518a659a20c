//! libfabric's tables of functions.
//!
//! # Safety
//! Every function relies on the rules of libfabric's manual: an object is one that we have opened and is of the type that the call is
//! for, any other pointer leads to what its type says, and a buffer is left alone until its operation has ended. A
//! panic aborts; it never unwinds into C.
#![expect(unsafe_code)]

mod completions;
mod domain;
mod endpoint;
mod info;
mod messages;
mod object;
mod vector;

use std::sync::OnceLock;

use estafet_sys::fabric::fi_provider;
use object::version;

/// Where libfabric starts. It keeps its own state in what it is given.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    static PROVIDER: OnceLock<usize> = OnceLock::new();
    let Ok(library) = estafet_sys::fabric() else { return std::ptr::null_mut() };
    let number = |text: &str| text.parse().unwrap_or(0);
    let provider = || fi_provider {
        version: version(number(env!("CARGO_PKG_VERSION_MAJOR")), number(env!("CARGO_PKG_VERSION_MINOR"))),
        // A provider that is older than what a program asks for is skipped. What later releases have added is not
        // advertised, and they check the sizes of our tables.
        // SAFETY: it takes no pointer.
        fi_version: unsafe { library.fi_version() },
        name: info::NAME.as_ptr(),
        getinfo: Some(info::getinfo),
        fabric: Some(domain::open_fabric),
        ..Default::default()
    };
    std::ptr::with_exposed_provenance_mut(
        *PROVIDER.get_or_init(|| Box::into_raw(Box::new(provider())).expose_provenance()),
    )
}
