//! `cargo xtask test`, and the long tests that have tasks of their own.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::compare::{self, Group, Stack};
use crate::install::Choice;
use crate::machine::{Machine, Need};
use crate::packages::Conda;
use crate::shell::{cargo, cargo_test, prefix, root, run, target};
use crate::{install, packages, suites, verbs};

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
    "python3-h5py-mpi",
    "python3-venv",
    "strace",
    "tcsh",
    "util-linux",
    "vde-wirefilter",
];

/// The builds of Open MPI that the quick tests use besides Debian 12's and conda-forge's latest.
const QUICK_BUILDS: [&str; 2] = ["4.1.6", "5.0.0"];
const ALL_BUILDS: [&str; 8] = ["bullseye", "4.1.1", "4.1.6", "5.0.0", "5.0.6", "5.0.7", "trixie", "5.0.11"];

fn fetch_from_conda_forge() -> Result<()> {
    [Conda::OpenMpi, Conda::Mpich, Conda::Intel].into_iter().try_for_each(|mpi| mpi.prefix().map(drop))?;
    // Debian's Lmod cannot be installed beside its Environment Modules.
    packages::from_conda_forge("lmod", "lmod", "lmod")?;
    QUICK_BUILDS.into_iter().try_for_each(|version| packages::conda_open_mpi(version).map(drop))
}

/// Puts in place what every test needs.
pub fn prepare() -> Result<()> {
    packages::require(PACKAGES)?;
    fetch_from_conda_forge()?;
    install::install(&prefix(), Choice::default())
}

/// The tests of `tests/tests/hosts/builds.rs`, on those builds or on all.
pub fn builds(chosen: &[String]) -> Result<()> {
    let builds = if chosen.is_empty() { &ALL_BUILDS.map(String::from) } else { chosen };
    for build in builds {
        let is_version = build.starts_with(|first: char| first.is_ascii_digit());
        if is_version { packages::conda_open_mpi(build) } else { packages::debian_open_mpi(build) }?;
    }
    run(cargo_test("hosts").args(["builds::", "--", "--nocapture"]).env("TEST_BUILDS", builds.join(" ")))
}

/// Checks and builds the example of a transport in a crate that is not in the workspace.
fn build_outside_transport() -> Result<()> {
    // So that it builds with the versions that the workspace has.
    fs::copy(root().join("Cargo.lock"), root().join("examples/btl-unix/Cargo.lock"))?;
    ["fmt --check", "clippy --all-targets -- -D warnings", "test --no-run"]
        .into_iter()
        .try_for_each(in_outside_transport)
}

fn in_outside_transport(arguments: &str) -> Result<()> {
    let home = root().join("examples/btl-unix");
    run(cargo(arguments).current_dir(home).env("CARGO_TARGET_DIR", target().join("btl-unix")))
}

fn run_outside_transport() -> Result<()> {
    in_outside_transport("test")?;
    let mut job = Command::new("timeout");
    job.arg("60").arg(prefix().join("bin/estafet")).args(["run", "-n", "3", "--mca", "btl", "self,unix"]);
    run(job.args(["--mca", "btl_unix_eager_limit", "2k"]).arg(target().join("btl-unix/debug/btl-unix")))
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
    let tests = "-p estafet-pml -p estafet-coll -p estafet-osc --test simulation";
    let arguments = &format!("test --locked --release {tests} -- --nocapture");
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

fn check(machine: &Machine) -> Result<()> {
    run(&mut cargo("fmt --all --check"))?;
    // One crate builds libFuzzer, which is C++.
    let crates = if machine.allows("the fuzzer's checks", &[Need::Cxx]) { "" } else { " --exclude estafet-fuzz" };
    run(&mut cargo(&format!("check --locked --workspace{crates}")))?;
    run(&mut cargo(&format!("clippy --locked --workspace{crates} --all-targets --all-features -- -D warnings")))?;
    let doc = format!("doc --locked --workspace{crates} --no-deps --document-private-items");
    run(cargo(&doc).env("RUSTDOCFLAGS", "-D warnings"))
}

pub fn test() -> Result<()> {
    let machine = Machine::default();
    machine.find(Need::Cxx, packages::require(&["g++"]))?;
    std::thread::scope(|scope| {
        // The other packages arrive while the checks run.
        let fetching = scope.spawn(|| {
            machine.find(Need::Packages, packages::require(&[PACKAGES, verbs::PACKAGES].concat()))?;
            machine.find(Need::Conda, fetch_from_conda_forge())
        });
        check(&machine).and(fetching.join().expect("it has said why it panicked"))
    })?;
    machine.find_kernel_features()?;
    std::thread::scope(|scope| {
        // Link-time optimisation leaves a core idle.
        let building = scope.spawn(build_outside_transport);
        install::install(&prefix(), Choice::default()).and(building.join().expect("it has said why it panicked"))
    })?;

    let crates = if machine.has(Need::Cxx) { "" } else { " --exclude estafet-fuzz" };
    let mut tests = cargo(&format!("test --locked --workspace{crates} --no-fail-fast"));
    // The examples in the docs open endpoints too.
    machine.run_tests(tests.env("ESTAFET_MCA_btl_tcp_if_include", "lo"))?;
    run_outside_transport()?;
    readme_program()?;
    if machine.allows("a trial of `cargo xtask compare`", &[Need::Packages, Need::Conda, Need::Namespaces]) {
        compare::compare(&[Group::Overlap], &[Stack::Estafet], 0)?;
    }
    if machine.allows("verbs, in a guest", &[Need::Packages, Need::Conda]) {
        verbs::quick()?;
    }
    if machine.allows("the outside suites", &[Need::Packages, Need::Namespaces]) {
        suites::sample()?;
    }
    machine.list_what_was_left_out();
    Ok(())
}
