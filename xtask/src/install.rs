//! `cargo xtask install`.

mod library;
mod openmpi;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use openmpi::OpenMpi;

use crate::shell::{cargo, run, target};

/// Where files are made before they are placed. The header is there too.
fn scratch() -> Result<PathBuf> {
    let path = target().join("install");
    fs::create_dir_all(&path)?;
    Ok(path)
}

/// The C API, for static linking.
fn archive() -> PathBuf {
    target().join("release/libestafet_c.a")
}

/// By renaming, so that jobs which are running keep the file that they have.
fn place(from: &Path, to: &Path) -> Result<()> {
    let staged = to.with_file_name(".estafet-install");
    fs::create_dir_all(to.parent().context("a file has a directory")?)
        .and_then(|()| fs::copy(from, &staged))
        .and_then(|_| fs::rename(&staged, to))
        .with_context(|| format!("cannot write {}", to.display()))?;
    eprintln!("installed {}", to.display());
    Ok(())
}

pub fn install(prefix: &Path, mpicc: Option<PathBuf>, source: Option<PathBuf>) -> Result<()> {
    let mpi = OpenMpi::find(mpicc, source)?;
    run(&mut cargo("build --locked --release -p estafet-cli -p estafet-c"))?;
    place(&target().join("release/estafet"), &prefix.join("bin/estafet"))?;
    library::install(prefix)?;
    match mpi {
        Some(mpi) => mpi.build_plug_ins(&prefix.join("lib/openmpi4"))?,
        None => eprintln!(
            "no Open MPI was found, so there is no plug-in; install Open MPI 4.1 and its headers, or give --mpicc"
        ),
    }
    Ok(())
}
