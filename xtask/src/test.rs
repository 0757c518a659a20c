//! `cargo xtask test`.

use std::path::PathBuf;

use anyhow::Result;

use crate::compare::{self, Group, Stack};
use crate::shell::{cargo, run, target};
use crate::suites::{Extent, Network, Suite, suites};
use crate::{install, packages, verbs};

const PACKAGES: &[&str] = &[
    "binutils",
    "environment-modules",
    "hpcc",
    "iproute2",
    "libfabric-dev",
    "libopenmpi-dev",
    "mount",
    "mpich",
    "netpipe-openmpi",
    "nftables",
    "openmpi-bin",
    "strace",
    "tcsh",
    "util-linux",
    "vde-wirefilter",
    "vdeplug",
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
    run(&mut cargo("clippy --locked --workspace --all-targets --all-features -- -D warnings"))?;
    run(cargo("doc --locked --workspace --no-deps --document-private-items").env("RUSTDOCFLAGS", "-D warnings"))?;
    prepare()?;
    compare::compare(&[Group::Overlap], &[Stack::Estafet], 0)?;
    // The examples in the docs open endpoints too.
    run(cargo("test --locked --workspace --no-fail-fast").env("ESTAFET_MCA_btl_tcp_if_include", "lo"))?;
    verbs::quick()?;
    suites(&[], &[Network::Sm], Extent::Sample)?;
    suites(&[Suite::Mpi4py, Suite::H5py], &[Network::Hosts], Extent::Sample)
}
