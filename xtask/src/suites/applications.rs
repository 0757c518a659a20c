//! LAMMPS, and OpenCoarrays' Fortran tests.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::launch::{Job, Pml, compare};
use super::{Extent, Network, directory};
use crate::packages::require;
use crate::shell::output;

/// The packaged example, and then enough steps to be worth timing.
const MELT: &str = "include /usr/share/lammps/examples/melt/in.melt\nrun 750\n";

/// The rows of thermodynamic output, and the seconds of the last run.
fn melt(job: &Job, pml: Pml) -> Result<(Vec<String>, f64)> {
    let log = job.expect(pml)?.stdout;
    let is_row = |line: &&str| {
        line.split_whitespace().filter(|word| word.parse::<f64>().is_ok()).count() == 6 && !line.contains('|')
    };
    let seconds = log.rsplit_once("Loop time of ").and_then(|(_, rest)| rest.split_once(' ')?.0.parse().ok());
    Ok((log.lines().filter(is_row).map(Into::into).collect(), seconds.context("LAMMPS gave no time")?))
}

/// The numbers must be equal. The times are only shown.
pub fn lammps(network: Network, extent: Extent) -> Result<()> {
    require(&["lammps", "lammps-examples"])?;
    let directory = directory("lammps")?;
    std::fs::write(directory.join("melt"), MELT)?;
    for ranks in [2, 8] {
        let words = ["-x", "OMP_NUM_THREADS=1", "lmp", "-log", "none", "-in", "melt"].map(Into::into).into();
        let job = Job { network, ranks, words, directory: directory.clone(), seconds: 300 };
        let mut times = [Vec::new(), Vec::new()];
        for _ in extent.pick(0..9) {
            let theirs = melt(&job, Pml::Ob1)?;
            let ours = melt(&job, Pml::Estafet)?;
            ensure!(ours.0.len() > 20 && ours.0 == theirs.0, "the numbers differ:\n{:#?}\n{:#?}", theirs.0, ours.0);
            for (times, time) in times.iter_mut().zip([theirs.1, ours.1]) {
                times.push(time);
            }
        }
        let [theirs, ours] = times.map(|mut times| {
            times.sort_by(f64::total_cmp);
            times[times.len() / 2]
        });
        println!("LAMMPS at {ranks} ranks: ob1's numbers, in a median {ours:.3} s against {theirs:.3} s");
    }
    Ok(())
}

pub fn coarrays(network: Network, extent: Extent) -> Result<()> {
    const PACKAGE: &str = "libcoarrays-openmpi-dev";
    require(&[PACKAGE])?;
    let files = output(Command::new("dpkg-query").args(["-L", PACKAGE]))?;
    let directory = directory("coarrays")?;
    let tests = extent.pick(files.lines().filter(|file| file.contains("-tests/")));
    let jobs = tests.map(|test| Job {
        network,
        ranks: 4,
        words: vec![test.into()],
        directory: directory.clone(),
        seconds: 20,
    });
    compare("OpenCoarrays", jobs, "test passed")
}
