//! `cargo xtask fuzz`.

use std::fs;

use anyhow::Result;

use crate::shell::{cargo, output, run, target};

const SAMPLES: u64 = 200;

/// Runs each target for that long. Its corpus, and any input that fails, stay under `target/fuzz`.
pub fn fuzz(seconds: u32) -> Result<()> {
    if output(&mut cargo("fuzz --version")).is_err() {
        run(&mut cargo("install --locked cargo-fuzz"))?;
    }
    let home = target().join("fuzz");
    run(cargo("run --locked -p estafet-fuzz --example samples").arg(&home).arg(SAMPLES.to_string()))?;
    for name in ["handshake", "frames", "layouts"] {
        // Sanitizers need a nightly compiler. The targets guard their buffers themselves.
        let mut command = cargo("fuzz run --sanitizer none --debug-assertions --features libfuzzer-sys");
        command.arg(name).arg(home.join(name)).args(["--", &format!("-max_total_time={seconds}")]);
        run(command.arg(format!("-artifact_prefix={}/", home.display())))?;
    }
    // It is made even when it is not used.
    Ok(fs::remove_dir_all(crate::shell::root().join("fuzz/artifacts"))?)
}
