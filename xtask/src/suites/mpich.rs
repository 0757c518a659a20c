//! MPICH's test suite, from Debian's source package, built against Open MPI.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::launch::{Job, compare};
use super::{Network, directory};
use crate::packages::{apt_in, require};
use crate::shell::output;

const LISTS: [&str; 8] = ["pt2pt", "threads/pt2pt", "comm", "coll", "threads/coll", "rma", "threads/rma", "spawn"];
const SECONDS: u32 = 20;
/// It starts Open MPI 129 times, one after another.
const SLOW: &str = "taskmanager";

pub fn make(directory: &Path) -> Command {
    let mut command = Command::new("make");
    command.current_dir(directory).args([
        "-k",
        "-j",
        &std::thread::available_parallelism().map_or(1, usize::from).to_string(),
    ]);
    command
}

pub fn source() -> Result<PathBuf> {
    require(&["dpkg-dev", "make"])?;
    let home = directory("mpich")?;
    let unpacked =
        || fs::read_dir(&home).ok()?.flatten().map(|entry| entry.path()).find(|path| path.join("test/mpi").exists());
    if unpacked().is_none() {
        apt_in(&home, "deb-src $(REPO_URI) $(CODENAME) main", &["source", "mpich"])?;
    }
    unpacked().context("the source package has no test/mpi")
}

fn configured() -> Result<PathBuf> {
    let tests = source()?.join("test/mpi");
    if !tests.join("Makefile").exists() {
        // Open MPI has dropped MPI-1's names for these.
        let custom = tests.join("dtpools/src/dtpools_custom.c");
        let rename =
            |text: String, name| text.replace(&format!("MPI_Type_{name}("), &format!("MPI_Type_create_{name}("));
        fs::write(&custom, ["hvector", "hindexed", "struct"].into_iter().fold(fs::read_to_string(&custom)?, rename))?;
        let mut configure = Command::new("./configure");
        configure.args([
            "CC=mpicc.openmpi",
            "CFLAGS=-O0",
            "MPICC=mpicc.openmpi",
            "MPIEXEC=mpiexec.openmpi",
            "--disable-fortran",
        ]);
        configure.args([
            "--disable-cxx",
            "--enable-strictmpi",
            "--enable-threads=multiple",
            "--disable-dependency-tracking",
        ]);
        output(configure.current_dir(&tests))?;
    }
    ["dtpools", "util"].into_iter().try_for_each(|part| output(&mut make(&tests.join(part))).map(drop))?;
    Ok(tests)
}

/// Each distinct `program ranks arg=…` of a list. Its other settings speak to MPICH alone.
fn jobs(network: Network, directory: &Path) -> Result<Vec<Job>> {
    let mut jobs = Vec::<Job>::new();
    // Lines with `mem=` need many gigabytes.
    for line in fs::read_to_string(directory.join("testlist"))?
        .lines()
        .filter(|line| !line.starts_with('#') && !line.contains("mem="))
    {
        let mut fields = line.split_whitespace();
        let (Some(program), Some(Ok(ranks))) = (fields.next(), fields.next().map(str::parse)) else { continue };
        let seconds = if program == SLOW { 6 * SECONDS } else { SECONDS };
        let words: Vec<_> = [program]
            .into_iter()
            .chain(fields.filter_map(|field| field.strip_prefix("arg=")))
            .map(Into::into)
            .collect();
        if !jobs.iter().any(|job| job.ranks == ranks && job.words == words) {
            jobs.push(Job { network, ranks, words, directory: directory.into(), seconds });
        }
    }
    Ok(jobs)
}

pub fn suite(network: Network) -> Result<()> {
    let tests = configured()?;
    let results = LISTS.map(|list| {
        let directory = tests.join(list);
        let jobs = jobs(network, &directory)?;
        // Programs that call MPI-4 do not build, and are left out.
        let _ = output(&mut make(&directory));
        compare(
            &format!("MPICH {list}"),
            jobs.into_iter().filter(|job| directory.join(&job.words[0]).exists()),
            "no errors",
        )
    });
    results.into_iter().collect()
}
