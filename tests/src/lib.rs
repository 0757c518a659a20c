//! What the tests share. They run what `cargo xtask test` has installed.

pub mod builds;
pub mod c;
pub mod costs;
mod hosts;
mod job;
pub mod launchers;
mod mpi;
mod process;
pub mod ranks;

use std::path::{Path, PathBuf};
use std::process::Command;

pub use hosts::{TWO_HOSTS, hosts_command, on_hosts};
pub use job::{Job, as_rank, case};
pub use mpi::{
    HIDE_EXIT, compile, compile_component, compile_with, mpirun, mpirun_across, mpirun_in, mpirun_on_each_network,
};
pub use process::{Ended, Running, Sandbox, finish, start, start_with};

/// The workspace.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this crate is in the workspace")
}

fn prepared(path: &str) -> PathBuf {
    let path = root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into())).join(path);
    assert!(path.exists(), "{} is missing; run `cargo xtask test`", path.display());
    path
}

/// Ends a test that needs what `cargo xtask test` has found missing, which then lists it as left out.
fn needs(what: &str) {
    assert!(!std::env::var("TEST_WITHOUT").is_ok_and(|missing| missing.contains(what)), "left out for lack of {what}");
}

/// Where Estafet is installed for the tests.
pub fn prefix() -> PathBuf {
    prepared("test-prefix")
}

/// A file of one of the packages that come from conda-forge, such as `openmpi/bin/mpirun`.
pub fn conda(path: &str) -> PathBuf {
    needs("Conda");
    prepared(&format!("conda/{path}"))
}

/// `command`, with its environment, as the arguments of `words`.
pub fn around(words: &[&str], command: &Command) -> Command {
    let mut outer = program(words[0]);
    outer.args(&words[1..]).arg(command.get_program()).args(command.get_args());
    outer.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    outer
}

/// Runs `launcher` as a parallel debugger would, and prints the table of its ranks.
pub fn under_gdb(launcher: &Command) -> Command {
    around(&["gdb", "-nx", "-batch", "-x", &root().join("tests/mpir.gdb").to_string_lossy(), "--args"], launcher)
}

/// Runs `command` as that many `ranks` of a Slurm cluster of its own, with that `plug_in`.
pub fn srun(plug_in: &str, ranks: usize, command: &Command) -> Command {
    let script = root().join("tests/slurm.sh");
    around(&["sh", &script.to_string_lossy(), "srun", "--mpi", plug_in, "-n", &ranks.to_string()], command)
}

/// The `estafet` command under `prefix`, deaf to the settings of whoever runs the tests.
pub fn estafet_in(prefix: &Path) -> Command {
    process::isolated(prefix.join("bin/estafet"))
}

/// The installed `estafet` command.
pub fn estafet() -> Command {
    estafet_in(&prefix())
}

/// Any other program, equally deaf.
pub fn program(name: impl AsRef<std::ffi::OsStr>) -> Command {
    process::isolated(name)
}

/// `len` bytes that depend on `seed`.
pub fn noise(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}
