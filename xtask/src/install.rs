//! `cargo xtask install`.

pub mod layouts;
mod library;
mod openmpi;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
pub use layouts::Choice;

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

/// Makes `link` a symbolic link to its neighbour `name`.
fn link(name: &str, link: &Path) -> Result<()> {
    let staged = link.with_file_name(".estafet-install");
    let linked = std::os::unix::fs::symlink(name, &staged).and_then(|()| fs::rename(&staged, link));
    linked.with_context(|| format!("cannot write {}", link.display()))
}

/// The manual pages and the shells' completions.
fn manual(prefix: &Path) -> Result<()> {
    let pages = tempfile::tempdir()?;
    run(Command::new(target().join("release/estafet")).arg("manual").arg(pages.path()))?;
    fs::read_dir(&pages)?.flatten().try_for_each(|file| {
        let into = match file.file_name().to_string_lossy().as_ref() {
            "estafet.bash" => "bash-completion/completions/estafet".into(),
            "estafet.fish" => "fish/vendor_completions.d/estafet.fish".into(),
            "_estafet" => "zsh/site-functions/_estafet".into(),
            page => format!("man/man1/{page}"),
        };
        place(&file.path(), &prefix.join("share").join(into))
    })
}

/// With a plug-in for each table of layouts, and one for `open_mpi` if none of those fits it.
pub fn install(prefix: &Path, open_mpi: Choice) -> Result<()> {
    let prefix = &std::path::absolute(prefix)?;
    run(&mut cargo("build --locked --release -p estafet-cli -p estafet-c -p estafet-fi"))?;
    place(&target().join("release/estafet"), &prefix.join("bin/estafet"))?;
    place(&target().join("release/libestafet_fi.so"), &prefix.join("lib/libfabric/libestafet-fi.so"))?;
    library::install(prefix)?;
    manual(prefix)?;
    let shipped = layouts::shipped()?;
    std::thread::scope(|scope| {
        let builds = Vec::from_iter(shipped.iter().map(|table| scope.spawn(|| openmpi::install(prefix, table))));
        builds.into_iter().try_for_each(|build| build.join().expect("it has said why it panicked"))
    })?;
    open_mpi.table(prefix, &shipped)?.map_or(Ok(()), |table| openmpi::install(prefix, &table))
}
