//! `cargo xtask suites`: other people's tests and programs on Estafet, with ob1 as the reference.
//!
//! They come from the package registries when they are first needed, and stay under `target/suites`.

mod applications;
mod hosts;
mod launch;
mod mpich;
mod python;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::packages::Conda;
use crate::shell::{cargo_test, run, target};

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
    /// IMB-MPI1 under Intel MPI. This and the rest run over shared memory only
    Imb,
    Mpi4pyOnOpenMpi5,
    Mpi4pyOnMpich,
    Mpi4pyOnIntel,
    Fabtests,
}

/// What joins the ranks of a job.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Network {
    /// Shared memory
    Sm,
    /// TCP on loopback
    Tcp,
    /// Two hosts made of namespaces, which take ranks in turn: shared memory within, and TCP between
    Hosts,
}

fn directory(name: &str) -> Result<PathBuf> {
    let path = target().join("suites").join(name);
    std::fs::create_dir_all(&path)?;
    Ok(path)
}

/// Runs `chosen`, or all, against the tests' installation, over `networks`, or all.
pub fn suites(chosen: &[Suite], networks: &[Network]) -> Result<()> {
    let mut failed = Vec::new();
    for &network in if networks.is_empty() { Network::value_variants() } else { networks } {
        println!("over {network:?}:");
        for &suite in if chosen.is_empty() { Suite::value_variants() } else { chosen } {
            let result = match suite {
                Suite::Mpi4py => python::mpi4py(network),
                Suite::H5py => python::h5py(network),
                Suite::Mpich => mpich::suite(network),
                Suite::Lammps => applications::lammps(network),
                Suite::Coarrays => applications::coarrays(network),
                Suite::ColdStarts => cold_starts(network),
                _ if network != Network::Sm => Ok(()),
                Suite::Imb => hosts::imb(),
                Suite::Mpi4pyOnOpenMpi5 => hosts::mpi4py(Conda::OpenMpi),
                Suite::Mpi4pyOnMpich => hosts::mpi4py(Conda::Mpich),
                Suite::Mpi4pyOnIntel => hosts::mpi4py(Conda::Intel),
                Suite::Fabtests => hosts::fabtests(),
            };
            if let Err(error) = result {
                eprintln!("{suite:?} failed over {network:?}: {error:#}");
                failed.push((suite, network));
            }
        }
    }
    ensure!(failed.is_empty(), "these suites failed: {failed:?}");
    Ok(())
}

/// What is quick enough for `cargo xtask test`.
pub fn sample() -> Result<()> {
    [Network::Sm, Network::Hosts]
        .into_iter()
        .try_for_each(|network| python::mpi4py_sample(network).and(python::h5py(network)))
}

fn cold_starts(network: Network) -> Result<()> {
    let test = match network {
        Network::Sm => "from_a_cold_start",
        Network::Hosts => "make_a_cold_start",
        Network::Tcp => return Ok(()),
    };
    run(cargo_test("openmpi").arg(test).env("COLD_STARTS", "40"))
}
