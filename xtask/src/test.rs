//! `cargo xtask test`, and the long tests that have tasks of their own.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::compare::{self, Group, Stack};
use crate::install::Choice;
use crate::packages::Conda;
use crate::shell::{cargo, cargo_test, prefix, root, run, target};
use crate::suites::{Extent, Network, Suite, suites};
use crate::{install, packages, verbs};

const PACKAGES: &[&str] = &[
    "binutils",
    "environment-modules",
    "g++",
    "gdb",
    "hpcc",
    "iproute2",
    "libfabric-dev",
    "libopenmpi-dev",
    "mount",
    "mpich",
    "netpipe-openmpi",
    "nftables",
    "openmpi-bin",
    "pkgconf",
    "strace",
    "tcsh",
    "util-linux",
    "vde-wirefilter",
];

fn fetch() -> Result<()> {
    packages::require(PACKAGES)?;
    [Conda::OpenMpi, Conda::Mpich, Conda::Intel].into_iter().try_for_each(|mpi| mpi.prefix().map(drop))
}

/// Puts in place what every test needs.
pub fn prepare() -> Result<()> {
    fetch()?;
    let four = Choice { mpicc: Some("mpicc.openmpi".into()), ..Choice::default() };
    let mpicc = Some(Conda::OpenMpi.prefix()?.join("bin/mpicc"));
    let mpi_include = packages::open_mpi_5_headers()?;
    install::install(&prefix(), [four, Choice { mpicc, mpi_include, ..Choice::default() }])
}

/// The example of a transport in a crate that is not in the workspace.
fn outside_transport() -> Result<()> {
    let home = root().join("examples/btl-unix");
    let products = target().join("btl-unix");
    // So that it builds with the versions that the workspace has.
    fs::copy(root().join("Cargo.lock"), home.join("Cargo.lock"))?;
    for arguments in ["fmt --check", "clippy --all-targets -- -D warnings", "test"] {
        run(cargo(arguments).current_dir(&home).env("CARGO_TARGET_DIR", &products))?;
    }
    let mut job = Command::new("timeout");
    job.arg("60").arg(prefix().join("bin/estafet")).args(["run", "-n", "3", "--mca", "btl", "self,unix"]);
    run(job.args(["--mca", "btl_unix_eager_limit", "2k"]).arg(products.join("debug/btl-unix")))
}

/// The README's Rust program, built from its own lines of `Cargo.toml` and run as it says.
fn readme_program() -> Result<()> {
    let readme = fs::read_to_string(root().join("README.md"))?;
    let block = |language: &str| readme.split("```").find_map(|text| text.strip_prefix(language));
    let (dependencies, source) = block("toml\n").zip(block("rust\n")).context("the README has lost its example")?;
    let home = target().join("readme/program");
    fs::create_dir_all(home.join("src"))?;
    let checkout = target().join("readme/estafet");
    if !checkout.is_symlink() {
        std::os::unix::fs::symlink(root(), checkout)?;
    }
    let package = "[package]\nname = \"program\"\nedition = \"2024\"\n[workspace]\n[profile.dev]\ndebug = false\n";
    fs::write(home.join("Cargo.toml"), [package, dependencies].concat())?;
    fs::copy(root().join("Cargo.lock"), home.join("Cargo.lock"))?;
    let products = target().join("btl-unix");
    let build_and_run = |source: &str| {
        fs::write(home.join("src/main.rs"), source)?;
        run(cargo("build --quiet").current_dir(&home).env("CARGO_TARGET_DIR", &products))?;
        let mut job = Command::new("timeout");
        job.arg("60").arg(prefix().join("bin/estafet")).args(["run", "-n", "4"]).arg(products.join("debug/program"));
        anyhow::Ok(job.env("ESTAFET_MCA_btl_tcp_if_include", "lo").output()?)
    };
    let job = build_and_run(source)?;
    let received = String::from_utf8_lossy(&job.stdout).matches("has received [1.5, 2.5]").count();
    ensure!(job.status.success() && received == 3, "the README's program has failed: {job:?}");
    let job = build_and_run(&source.replace("1..world.size()", "1..=world.size()"))?;
    let is_readable = String::from_utf8_lossy(&job.stderr).contains("Error: there is no rank 4");
    ensure!(is_readable, "an error that `main` returns is not in words: {job:?}");
    Ok(())
}

/// The tests that need the feature of that `name`.
fn long(name: &str) -> Result<()> {
    run(cargo_test(name).args(["--features", &format!("estafet-tests/{name}")]))
}

pub fn archives() -> Result<()> {
    packages::from_conda_forge("old-glibc", "sysroot_linux-64=2.17", "x86_64-conda-linux-gnu/sysroot/usr")?;
    long("dist")
}

pub fn valgrind() -> Result<()> {
    packages::require(&["valgrind"]).and_then(|()| long("valgrind"))
}

pub fn simulate(seeds: &str) -> Result<()> {
    let arguments = "test --locked --release -p estafet-pml --test simulation every_message -- --nocapture";
    run(cargo(arguments).env("SIMULATION_SEEDS", seeds))
}

pub fn soak(minutes: u32) -> Result<()> {
    run(cargo_test("native").args(["soak::", "--", "--nocapture"]).env("SOAK_SECONDS", (60 * minutes).to_string()))
}

/// The tests under `srun`.
pub fn slurm() -> Result<()> {
    packages::require(&["slurm-client", "slurmctld", "slurmd"])?;
    long("slurm")
}

fn check() -> Result<()> {
    run(&mut cargo("fmt --all --check"))?;
    run(&mut cargo("check --locked --workspace"))?;
    run(&mut cargo("clippy --locked --workspace --all-targets --all-features -- -D warnings"))?;
    run(cargo("doc --locked --workspace --no-deps --document-private-items").env("RUSTDOCFLAGS", "-D warnings"))
}

pub fn test() -> Result<()> {
    // The checks build libFuzzer, and the other packages arrive while they run.
    packages::require(&["g++"])?;
    std::thread::scope(|scope| {
        let fetching = scope.spawn(fetch);
        check().and(fetching.join().expect("it has said why it panicked"))
    })?;
    prepare()?;
    compare::compare(&[Group::Overlap], &[Stack::Estafet], 0)?;
    // The examples in the docs open endpoints too.
    run(cargo("test --locked --workspace --no-fail-fast").env("ESTAFET_MCA_btl_tcp_if_include", "lo"))?;
    outside_transport()?;
    readme_program()?;
    verbs::quick()?;
    suites(&[], &[Network::Sm], Extent::Sample)?;
    suites(&[Suite::Mpi4py, Suite::H5py], &[Network::Hosts], Extent::Sample)
}
