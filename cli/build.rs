//! Finds the commit that `estafet --version` names.

use std::process::Command;

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().into())
}

fn main() {
    // The archive of the source has it in a file, and may be unpacked inside another project's checkout.
    let recorded = std::fs::read_to_string("../COMMIT").ok();
    let commit = recorded.or_else(|| git(&["rev-parse", "--short=12", "HEAD"])).unwrap_or("unknown".into());
    println!("cargo::rustc-env=ESTAFET_COMMIT={}", commit.trim());
    let log = git(&["rev-parse", "--git-path", "logs/HEAD"]).filter(|path| std::fs::exists(path).unwrap_or(false));
    println!("cargo::rerun-if-changed={}", log.unwrap_or("build.rs".into()));
}
