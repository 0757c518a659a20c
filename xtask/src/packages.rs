//! The packages that tests need, from Debian and conda-forge.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{output, run, target};

/// Installs those of `packages` that are missing, and says so.
pub fn require(packages: &[&str]) -> Result<()> {
    let installed = |package: &str| {
        output(Command::new("dpkg-query").args(["-W", "-f=${db:Status-Status}", package]))
            .is_ok_and(|s| s == "installed")
    };
    let missing: Vec<_> = packages.iter().copied().filter(|package| !installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("installing the missing system packages: {}", missing.join(" "));
    let is_root = output(Command::new("id").arg("-u"))?.trim() == "0";
    let apt = || {
        let mut command = Command::new(if is_root { "env" } else { "sudo" });
        command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-y", "-o", "DPkg::Lock::Timeout=300"]);
        command
    };
    run(apt().arg("update"))
        .and_then(|()| output(apt().args(["install", "--no-install-recommends"]).args(&missing)).map(drop))
        .with_context(|| format!("cannot install {}; the tests expect Debian 12", missing.join(" ")))
}

/// An MPI that Debian 12 lacks.
#[derive(Clone, Copy)]
pub enum Conda {
    OpenMpi,
    Mpich,
    Intel,
}

impl Conda {
    /// Where it is. It is installed when it is first needed.
    pub fn prefix(self) -> Result<PathBuf> {
        let (name, specs) =
            [("openmpi", "openmpi=5.0 ucx"), ("mpich", "mpich=5.0"), ("intel", "impi_rt")][self as usize];
        let prefix = target().join("conda").join(name);
        if !prefix.join("bin/mpiexec").exists() {
            eprintln!("installing {specs} under {}", prefix.display());
            let mut create = Command::new("micromamba");
            output(create.args(["create", "-qy", "-c", "conda-forge", "-p"]).arg(&prefix).args(specs.split(' ')))
                .with_context(|| format!("cannot install {specs}; put micromamba on PATH"))?;
        }
        Ok(prefix)
    }
}
