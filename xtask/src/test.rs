//! `cargo xtask test`.

use std::path::PathBuf;

use anyhow::Result;

use crate::shell::{cargo, run, target};
use crate::suites::{Extent, suites};
use crate::{install, packages};

const PACKAGES: &[&str] = &[
    "binutils",
    "environment-modules",
    "hpcc",
    "libopenmpi-dev",
    "mount",
    "mpich",
    "netpipe-openmpi",
    "openmpi-bin",
    "tcsh",
    "util-linux",
];

/// Where the tests find Estafet installed.
pub fn prefix() -> PathBuf {
    target().join("test-prefix")
}

/// Puts in place what every test needs.
pub fn prepare() -> Result<()> {
    packages::require(PACKAGES)?;
    install::install(&prefix(), Some("mpicc.openmpi".into()), None)
}

pub fn test() -> Result<()> {
    run(&mut cargo("fmt --all --check"))?;
    run(&mut cargo("check --locked --workspace"))?;
    run(&mut cargo("clippy --locked --workspace --all-targets -- -D warnings"))?;
    run(cargo("doc --locked --workspace --no-deps --document-private-items").env("RUSTDOCFLAGS", "-D warnings"))?;
    prepare()?;
    run(&mut cargo("test --locked --workspace --no-fail-fast"))?;
    suites(&[], Extent::Sample)
}
