//! `cargo xtask install`.

mod library;
mod openmpi;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
pub use openmpi::Choice;
use openmpi::OpenMpi;

use crate::shell::{cargo, run, target};

/// Where files are made before they are placed. The header is there too.
fn scratch() -> Result<PathBuf> {
    let path = target().join("install");
    fs::create_dir_all(&path)?;
    Ok(path)
}

fn c_compiler() -> Command {
    Command::new(std::env::var_os("CC").unwrap_or("cc".into()))
}

/// What the archive needs beside libc, which has held all but `-lm` only since glibc 2.34.
const SYSTEM_LIBRARIES: [&str; 5] = ["-lutil", "-lrt", "-pthread", "-lm", "-ldl"];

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

fn manual(prefix: &Path) -> Result<()> {
    let pages = scratch()?.join("man");
    fs::create_dir_all(&pages)?;
    run(Command::new(target().join("release/estafet")).arg("manual").arg(&pages))?;
    let into = prefix.join("share/man/man1");
    fs::read_dir(&pages)?.flatten().try_for_each(|page| place(&page.path(), &into.join(page.file_name())))
}

/// With a plug-in for each of `choices`.
pub fn install(prefix: &Path, choices: impl IntoIterator<Item = Choice>) -> Result<()> {
    let mpis: Vec<_> = choices.into_iter().filter_map(|it| OpenMpi::find(it).transpose()).collect::<Result<_>>()?;
    run(&mut cargo("build --locked --release -p estafet-cli -p estafet-c -p estafet-fi"))?;
    place(&target().join("release/estafet"), &prefix.join("bin/estafet"))?;
    place(&target().join("release/libestafet_fi.so"), &prefix.join("lib/libfabric/libestafet-fi.so"))?;
    library::install(prefix)?;
    manual(prefix)?;
    if mpis.is_empty() {
        eprintln!("no Open MPI was found, so there is no plug-in for it; install it and its headers, or give --mpicc");
    }
    mpis.iter().try_for_each(|mpi| mpi.build_plug_ins(prefix))
}
