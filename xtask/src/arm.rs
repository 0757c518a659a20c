//! `cargo xtask arm`: a build for aarch64, tested under qemu-user. Emulation tests neither memory ordering nor speed.

use std::process::Command;

use anyhow::{Context, Result};

use crate::packages::{from_conda_forge, require};
use crate::shell::{cargo, output, run, target};

const TARGET: &str = "aarch64-unknown-linux-gnu";
const COMPILER: &str = "aarch64-linux-gnu-gcc";
/// With pages of 64 KiB, as many Arm clusters have.
const EMULATOR: &str = "qemu-aarch64 -p 65536 -L /usr/aarch64-linux-gnu";
const TESTED: [&str; 8] = ["btl", "btl-sm", "datatype", "endpoint", "inspect", "mca", "pml", "sys"];
/// The emulator has no CMA and no `mbind`.
const LEFT_OUT: [&str; 3] = ["cma::", "rdma_moves_exactly", "the_node_that_one_end_prefers"];

pub fn arm() -> Result<()> {
    require(&["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross", "qemu-user"])?;
    // No package has a standard library for this compiler, so it is built from its source.
    let banner = output(Command::new("rustc").arg("--version"))?;
    let version = banner.split(' ').nth(1).context("rustc has not named its version")?;
    let source = from_conda_forge(&format!("rust-src-{version}"), &format!("--no-deps rust-src={version}"), "lib")?;
    let cross = |arguments: &str| {
        let mut command = cargo(&format!("{arguments} --locked --target {TARGET} -Zbuild-std"));
        command
            .env("RUSTC_BOOTSTRAP", "1")
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", source.join("lib/rustlib/src/rust/library"));
        command.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", COMPILER);
        command.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", EMULATOR);
        command
    };
    run(&mut cross("build -p estafet-cli -p estafet-c -p estafet-fi"))?;
    let mut tests = cross("test --lib --test conformance --no-fail-fast");
    tests.args(TESTED.map(|name| format!("--package=estafet-{name}"))).arg("--");
    run(tests.args(LEFT_OUT.map(|name| format!("--skip={name}"))))?;

    // Separate processes over shared memory, with every byte checked. The launcher is this machine's own.
    for ranks in ["2", "3"] {
        let mut job = cargo("run --locked --quiet -- run --mca btl self,sm -n");
        job.args([ranks, "timeout", "600"]).args(EMULATOR.split(' ')).arg(target().join(TARGET).join("debug/estafet"));
        run(job.args("bench --check --iter 3 --msglog 0:18 PingPong Exchange".split(' ')))?;
    }
    Ok(())
}
