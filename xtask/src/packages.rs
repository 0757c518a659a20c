//! The packages that tests need, from Debian and conda-forge.

use std::fs;
use std::path::{Path, PathBuf};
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

/// Runs `action` in `home`, with an apt state of its own there. `source` is a line of its list, in which
/// `$(REPO_URI)` is the mirror that apt uses.
pub fn apt_in(home: &Path, source: &str, action: &[&str]) -> Result<()> {
    let describe = ["indextargets", "--format", source, "Label: Debian", "Identifier: Packages"];
    let sources = output(Command::new("apt-get").args(describe))?;
    fs::create_dir_all(home.join("lists/partial"))?;
    fs::write(
        home.join("sources.list"),
        sources.lines().next().context("apt knows no Debian mirror; run `apt-get update`")?,
    )?;
    // With this machine's own list of what is installed, apt would want those versions.
    fs::write(home.join("status"), "")?;
    for action in [&["update"], action] {
        let mut apt = Command::new("apt-get");
        for (option, path) in [
            ("Etc::SourceList", "sources.list"),
            ("Etc::SourceParts", "none"),
            ("State::Lists", "lists"),
            ("State::Status", "status"),
            ("Cache", "."),
        ] {
            apt.arg("-o").arg(format!("Dir::{option}={}", home.join(path).display()));
        }
        output(apt.current_dir(home).args(action))?;
    }
    Ok(())
}

/// The files of that Debian `release`'s Open MPI and its headers, unpacked, with the libraries that Debian 12 lacks.
pub fn debian_open_mpi(release: &str) -> Result<PathBuf> {
    let home = target().join("debian").join(release);
    let headers = "libevent-dev libhwloc-dev libopenmpi-dev libpmix-dev openmpi-bin openmpi-common";
    let libraries = match release {
        "trixie" => {
            "ibverbs-providers libibverbs1 librdmacm1t64 \
             libc6 libevent-core-2.1-7t64 libevent-pthreads-2.1-7t64 libfabric1 libhwloc15 libopenmpi40 libpmix2t64 libucx0"
        }
        _ => "libopenmpi3 libpmix2",
    };
    if !home.join("usr").exists() {
        let action = Vec::from_iter(["download", headers, libraries].iter().flat_map(|names| names.split(' ')));
        apt_in(&home, &format!("deb $(REPO_URI) {release} main"), &action)?;
        let files = fs::read_dir(&home)?.flatten().map(|entry| entry.path());
        for package in files.filter(|path| path.extension().is_some_and(|it| it == "deb")) {
            output(Command::new("dpkg").arg("-x").arg(package).arg(&home))?;
        }
    }
    Ok(home)
}

/// That release of Open MPI from conda-forge.
pub fn conda_open_mpi(version: &str) -> Result<PathBuf> {
    from_conda_forge(&format!("openmpi-{version}"), &format!("openmpi={version}"), "bin/mpiexec")
}

/// The prefix of that `name`. Unless it has the file `sign`, `specs` are installed into it.
pub fn from_conda_forge(name: &str, specs: &str, sign: &str) -> Result<PathBuf> {
    let prefix = target().join("conda").join(name);
    if !prefix.join(sign).exists() {
        eprintln!("installing {specs} under {}", prefix.display());
        let mut create = Command::new("micromamba");
        output(create.args(["create", "-qy", "-c", "conda-forge", "-p"]).arg(&prefix).args(specs.split(' ')))
            .with_context(|| format!("cannot install {specs}; put micromamba on PATH"))?;
    }
    Ok(prefix)
}

/// An MPI that Debian 12 lacks.
#[derive(Clone, Copy, Debug)]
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
        from_conda_forge(name, specs, "bin/mpiexec")
    }
}
