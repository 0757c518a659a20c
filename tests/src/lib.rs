//! What the tests share. They run what `cargo xtask test` has installed.

pub mod costs;
mod hosts;
mod job;
mod mpi;
mod process;
pub mod ranks;

use std::path::{Path, PathBuf};

pub use hosts::{TWO_HOSTS, on_hosts, rig};
pub use job::{Job, case};
pub use mpi::{compile, compile_component, compile_with, mpirun, mpirun_across, mpirun_in};
pub use process::{Ended, Running, Sandbox, finish, start};

/// The workspace.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this crate is in the workspace")
}

/// Where Estafet is installed for the tests.
pub fn prefix() -> PathBuf {
    let prefix = root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into())).join("test-prefix");
    assert!(prefix.exists(), "run `cargo xtask test`, or first `cargo xtask install --prefix {}`", prefix.display());
    prefix
}

/// The `estafet` command under `prefix`, deaf to the settings of whoever runs the tests.
pub fn estafet_in(prefix: &Path) -> std::process::Command {
    process::isolated(prefix.join("bin/estafet"))
}

/// The installed `estafet` command.
pub fn estafet() -> std::process::Command {
    estafet_in(&prefix())
}

/// Any other program, equally deaf.
pub fn program(name: impl AsRef<std::ffi::OsStr>) -> std::process::Command {
    process::isolated(name)
}

/// `len` bytes that depend on `seed`.
pub fn noise(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}
