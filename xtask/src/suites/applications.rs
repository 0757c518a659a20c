//! LAMMPS, and OpenCoarrays' Fortran tests.

use std::process::Command;

use anyhow::{Result, ensure};

use super::launch::{Job, Pml, compare};
use super::{Network, directory};
use crate::packages::require;
use crate::shell::output;

/// The rows of thermodynamic output of the packaged example. It ends before the last bits of a sum, which depend on
/// the order of its terms, have grown into the digits that it prints.
fn melt(job: &Job, pml: Pml) -> Result<Vec<String>> {
    let is_row = |line: &&str| {
        line.split_whitespace().filter(|word| word.parse::<f64>().is_ok()).count() == 6 && !line.contains('|')
    };
    Ok(job.expect(pml)?.stdout.lines().filter(is_row).map(Into::into).collect())
}

pub fn lammps(network: Network) -> Result<()> {
    require(&["lammps", "lammps-examples"])?;
    for ranks in [2, 8] {
        let words = "-x OMP_NUM_THREADS=1 lmp -log none -in /usr/share/lammps/examples/melt/in.melt".split(' ');
        let words = words.map(Into::into).collect();
        let job = Job { network, ranks, words, directory: directory("lammps")?, seconds: 300 };
        let (theirs, ours) = (melt(&job, Pml::Ob1)?, melt(&job, Pml::Estafet)?);
        ensure!(ours.len() > 5 && ours == theirs, "the numbers differ:\n{theirs:#?}\n{ours:#?}");
        println!("LAMMPS at {ranks} ranks: ob1's numbers");
    }
    Ok(())
}

pub fn coarrays(network: Network) -> Result<()> {
    const PACKAGE: &str = "libcoarrays-openmpi-dev";
    require(&[PACKAGE])?;
    let files = output(Command::new("dpkg-query").args(["-L", PACKAGE]))?;
    let directory = directory("coarrays")?;
    // That one passes or fails by chance, on ob1 too.
    let tests = files.lines().filter(|file| file.contains("-tests/") && !file.ends_with("/increment_my_neighbor"));
    let jobs = tests.map(|test| Job {
        network,
        ranks: 4,
        words: vec![test.into()],
        directory: directory.clone(),
        seconds: 20,
    });
    compare("OpenCoarrays", jobs, "test passed")
}
