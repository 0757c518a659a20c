//! `cargo xtask verbs`: the tests in `tests/tests/verbs`, in a guest that `tests/rxe-vm` boots.

use anyhow::Result;

use crate::packages::require;
use crate::shell::{cargo, cargo_test, run};

pub const KERNELS: [&str; 2] = ["6.12", "6.1"];
/// What boots the guest, and what it takes from this machine's root.
pub const PACKAGES: &[&str] =
    &["busybox-static", "cpio", "ibverbs-providers", "kmod", "libibverbs-dev", "librdmacm1", "xz-utils"];
/// Unless libfabric's verbs is told that the job is small, it asks Soft-RoCE for too long a queue.
const SMALL: &str = "env FI_UNIVERSE_SIZE=16";

/// Cargo's setting that runs test programs in a guest.
fn runner(kernel: &str) -> String {
    format!("target.'cfg(all())'.runner = 'tests/rxe-vm --kernel {kernel} --timeout 3600 -- {SMALL}'")
}

/// The registration cache must find the faults of a kernel that has them.
pub fn old_kernel() -> Result<()> {
    require(PACKAGES)?;
    let mut command = cargo("test --locked -p estafet-rcache --lib --config");
    run(command.arg(runner("5.10")).args(["--", "--ignored", "linux_5_10"]))
}

/// `arguments` go to the test program. Its tests share the device and its counters, so they take turns.
pub fn verbs(kernel: &str, arguments: &[impl AsRef<str>]) -> Result<()> {
    require(PACKAGES)?;
    let mut command = cargo_test("verbs");
    command.args(["--features", "estafet-tests/guest", "--config", &runner(kernel)]);
    run(command.args(["--", "--test-threads=1"]).args(arguments.iter().map(AsRef::as_ref)))
}

/// All but those in modules called `long`.
pub fn quick() -> Result<()> {
    verbs(KERNELS[0], &["--skip", "long::"])
}
