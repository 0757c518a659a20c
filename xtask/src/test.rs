//! `cargo xtask test`.

use anyhow::Result;

use crate::shell::{cargo, run, target};
use crate::{install, packages};

const PACKAGES: &[&str] =
    &["gcc", "libc6-dev", "openmpi-bin", "libopenmpi-dev", "netpipe-openmpi", "hpcc", "util-linux"];

pub fn test() -> Result<()> {
    packages::require(PACKAGES)?;
    run(&mut cargo("fmt --all --check"))?;
    run(&mut cargo("check --locked --workspace"))?;
    run(&mut cargo("clippy --locked --workspace --all-targets -- -D warnings"))?;
    run(cargo("doc --locked --workspace --no-deps --document-private-items").env("RUSTDOCFLAGS", "-D warnings"))?;
    install::install(&target().join("test-prefix"), Some("mpicc.openmpi".into()), None)?;
    run(&mut cargo("test --locked --workspace --no-fail-fast"))
}
