//! `cargo xtask dist`.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::install::{Choice, install};
use crate::shell::{cargo, output, root, run, target};

const NAME: &str = concat!("estafet-", env!("CARGO_PKG_VERSION"));

/// Turns the directory `name` in `home` into an archive.
fn pack(home: &Path, name: &str) -> Result<()> {
    let archive = format!("{name}.tar.gz");
    let neutral = ["--owner=0", "--group=0", "--mode=go=rX", "--sort=name"];
    run(Command::new("tar").current_dir(home).args(neutral).args(["--remove-files", "-czf", &archive, name]))?;
    eprintln!("made {}", home.join(archive).display());
    Ok(())
}

/// The files that git knows, as they are now, and every crate that they need.
fn source(tree: &Path) -> Result<()> {
    let files = output(Command::new("git").current_dir(root()).args(["ls-files", "-z"]))?;
    fs::create_dir_all(tree)?;
    run(Command::new("cp").current_dir(root()).args(["--parents", "-t"]).arg(tree).args(files.split_terminator('\0')))?;
    fs::write(
        tree.join("COMMIT"),
        output(Command::new("git").current_dir(root()).args(["rev-parse", "--short=12", "HEAD"]))?,
    )?;
    let config = tree.join(".cargo/config.toml");
    let replacement = output(cargo("vendor --locked --respect-source-config vendor").current_dir(tree))?;
    Ok(fs::write(&config, format!("{}\n{replacement}", fs::read_to_string(&config)?))?)
}

pub fn dist(open_mpi: Choice) -> Result<()> {
    let home = target().join("dist");
    let binary = format!("{NAME}-{}-linux", std::env::consts::ARCH);
    if home.exists() {
        fs::remove_dir_all(&home)?;
    }
    install(&home.join(&binary), open_mpi)?;
    let manual = home.join(&binary).join("share/doc/estafet");
    let texts = ["README.md", "CHANGELOG.md", "LICENSE-APACHE", "LICENSE-MIT", "docs"];
    fs::create_dir_all(&manual)?;
    run(Command::new("cp").current_dir(root()).arg("-r").args(texts).arg(manual))?;
    pack(&home, &binary)?;
    let name = format!("{NAME}-source");
    source(&home.join(&name)).context("the archive of the source is made from a git checkout")?;
    pack(&home, &name)
}
