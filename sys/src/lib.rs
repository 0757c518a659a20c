//! System libraries, loaded at run time, so that one binary starts where they are absent.
//!
//! The published bindings either link their library or no longer build. Ours are allow-listed output
//! of `bindgen`, which `cargo xtask bindings` makes anew.
#![expect(unsafe_code)]

pub mod arch;
mod cpus;
mod credentials;
mod fork;
mod sanitizer;
mod thread;
mod topology;

use std::sync::LazyLock;

pub use cpus::CpuSet;
pub use credentials::credentials_behind;
pub use fork::{CloseOnFork, Uninherited, forks};
pub use sanitizer::Sanitizer;
pub use thread::{lock, spawn_with_signals_blocked};
pub use topology::Topology;

macro_rules! library {
    ($(#[$doc:meta])* $module:ident, $api:ident, $file:literal) => {
        $(#[$doc])*
        #[allow(missing_docs, nonstandard_style, unsafe_op_in_unsafe_fn, clippy::all, clippy::undocumented_unsafe_blocks)]
        pub mod $module {
            include!(concat!("../generated/", stringify!($module), ".rs"));
        }

        /// The library of that name, or why it is unavailable. It is never unloaded.
        pub fn $module() -> Result<&'static $module::$api, &'static str> {
            static LOADED: LazyLock<Result<$module::$api, String>> = LazyLock::new(|| {
                // SAFETY: the number in its name promises the interface that the bindings describe.
                unsafe { $module::$api::new($file) }.map_err(|error| error.to_string())
            });
            LOADED.as_ref().map_err(String::as_str)
        }
    };
}

library!(
    /// libibverbs, of rdma-core.
    verbs, Verbs, "libibverbs.so.1"
);
library!(
    /// librdmacm, of rdma-core.
    rdmacm, Rdmacm, "librdmacm.so.1"
);
library!(
    /// libfabric, 1.17 or later. In a process that has one already, it is that one.
    fabric, Fabric, "libfabric.so.1"
);
library!(
    /// OpenPMIx, version 3 or later.
    pmix, Pmix, "libpmix.so.2"
);
library!(
    /// hwloc 2.
    hwloc, Hwloc, "libhwloc.so.15"
);
