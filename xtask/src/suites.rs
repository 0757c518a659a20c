//! `cargo xtask suites`: other people's tests and programs on Estafet, with ob1 as the reference.
//!
//! They come from the package registries when they are first needed, and stay under `target/suites`.

mod applications;
mod launch;
mod mpich;
mod python;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::shell::{cargo, run, target};

/// A suite.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Suite {
    Mpi4py,
    H5py,
    Mpich,
    Lammps,
    Coarrays,
    /// Many more of the 64-rank starts that the quick tests make
    ColdStarts,
}

/// How much of each suite to run.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Sample,
    Whole,
}

impl Extent {
    /// Every tenth of `tests` in a sample.
    fn pick<T>(self, tests: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
        tests.into_iter().step_by(if self == Self::Sample { 10 } else { 1 })
    }
}

fn directory(name: &str) -> Result<PathBuf> {
    let path = target().join("suites").join(name);
    std::fs::create_dir_all(&path)?;
    Ok(path)
}

/// Runs `chosen`, or all, against the tests' installation.
pub fn suites(chosen: &[Suite], extent: Extent) -> Result<()> {
    let mut failed = Vec::new();
    for &suite in if chosen.is_empty() { Suite::value_variants() } else { chosen } {
        let result = match suite {
            Suite::Mpi4py => python::mpi4py(extent),
            Suite::H5py => python::h5py(),
            Suite::Mpich => mpich::suite(extent),
            Suite::Lammps => applications::lammps(extent),
            Suite::Coarrays => applications::coarrays(extent),
            Suite::ColdStarts if extent == Extent::Sample => Ok(()),
            Suite::ColdStarts => {
                run(cargo("test --locked -p estafet-tests --test openmpi cold_start").env("COLD_STARTS", "40"))
            }
        };
        if let Err(error) = result {
            eprintln!("{suite:?} failed: {error:#}");
            failed.push(suite);
        }
    }
    ensure!(failed.is_empty(), "these suites failed: {failed:?}");
    Ok(())
}
