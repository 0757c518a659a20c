//! mpi4py's own tests, and parallel HDF5.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use super::launch::{Job, Pml};
use super::{Network, directory};
use crate::packages::require;
use crate::shell::{output, root, run};

const MPI4PY: &str = "4.1.2";
/// What that version runs and skips on ob1. More skips would hide failures.
const TESTS: usize = 2083;
const SKIPPED_ON_OB1: usize = 443;
const SYSTEM_PYTHON: &str = "/usr/bin/python3";

/// A directory with a virtual environment, and the source of mpi4py for the sake of its tests.
fn environment() -> Result<PathBuf> {
    require(&["python3-venv"])?;
    let home = directory("python")?;
    if !home.join(format!("mpi4py-{MPI4PY}")).exists() {
        let pip = || Command::new(home.join("bin/pip"));
        let package = format!("mpi4py=={MPI4PY}");
        output(Command::new(SYSTEM_PYTHON).args(["-m", "venv"]).arg(&home))?;
        output(pip().args(["install", "--upgrade", &package, "numpy", "setuptools", "wheel", "cython", "ruff"]))?;
        output(pip().current_dir(&home).args([
            "download",
            "--no-deps",
            "--no-build-isolation",
            "--no-binary",
            "mpi4py",
            &package,
        ]))?;
        output(Command::new("tar").current_dir(&home).args(["xf", &format!("mpi4py-{MPI4PY}.tar.gz")]))?;
    }
    Ok(home)
}

/// A Python that has it, and the directory that its tests run in.
pub fn mpi4py_and_source() -> Result<(PathBuf, PathBuf)> {
    let home = environment()?;
    Ok((home.join("bin/python"), home.join(format!("mpi4py-{MPI4PY}"))))
}

/// Runs the tests that `selection` picks. Returns how many each rank has run.
fn run_mpi4py(network: Network, ranks: usize, selection: &str) -> Result<usize> {
    let (python, directory) = mpi4py_and_source()?;
    let mut words = vec![python.into(), "test/main.py".into()];
    words.extend(selection.split(' ').map(Into::into));
    let output = Job { network, ranks, words, directory, seconds: 900 }.expect(Pml::Estafet)?;
    let ran = output.numbers_after("Ran ");
    let skipped = output.numbers_after("skipped=");
    println!("mpi4py: {ran:?} run, {skipped:?} skipped, with {} messages through Estafet", output.traffic().1);
    let is_whole = ran.len() == ranks && ran.iter().all(|&count| count == ran[0] && count > 0);
    ensure!(is_whole && skipped.iter().all(|&count| count <= SKIPPED_ON_OB1), "tests went missing");
    Ok(ran[0])
}

pub fn mpi4py_sample(network: Network) -> Result<()> {
    run_mpi4py(network, 2, "-i p2p -i request -i threads").map(drop)
}

pub fn mpi4py(network: Network) -> Result<()> {
    // Its spawn tests hang on ob1 as well, and between hosts one test needs a name server.
    let (ranks, selection, expected) =
        if network == Network::Hosts { (4, "-e spawn -x testJoin", TESTS - 1) } else { (2, "-e spawn", TESTS) };
    ensure!(run_mpi4py(network, ranks, selection)? == expected, "it should have run {expected} tests");
    Ok(())
}

pub fn h5py(network: Network) -> Result<()> {
    require(&["python3-h5py-mpi"])?;
    let script = root().join("tests/python/collective_io.py");
    for check in [&["check"][..], &["format", "--check"]] {
        run(Command::new(environment()?.join("bin/ruff")).args(check).args(["-q", "--no-cache"]).arg(&script))?;
    }
    let words = vec![SYSTEM_PYTHON.into(), script.into(), "grid.h5".into()];
    let output = Job { network, ranks: 4, words, directory: directory("h5py")?, seconds: 120 }.expect(Pml::Estafet)?;
    println!("h5py: written and read back, with {} messages through Estafet", output.traffic().1);
    Ok(())
}
