//! Finding out which MPI a launcher belongs to.

use std::ffi::OsStr;
use std::fmt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

/// An MPI that can host us.
pub enum Host {
    /// Of this version.
    OpenMpi(String),
    Mpich,
    Intel,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OpenMpi(version) => write!(f, "Open MPI {version}"),
            Self::Mpich => f.write_str("MPICH"),
            Self::Intel => f.write_str("Intel MPI"),
        }
    }
}

/// Whether `program` is an MPI's own launcher, as opposed to a script, `srun` or an MPI program.
pub fn is_launcher(program: &OsStr) -> bool {
    let name = Path::new(program).file_name().unwrap_or_default().to_string_lossy();
    let stem = name.split('.').next().unwrap_or_default();
    ["mpirun", "mpiexec", "orterun"].contains(&stem) && !name.ends_with(".sh")
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {:?}; put your MPI on PATH", command.get_program()))?;
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

impl Host {
    /// That of `launcher`.
    pub fn of(launcher: &OsStr) -> Result<Self> {
        let banner = output(Command::new(launcher).arg("--version"))?;
        let first_line = banner.lines().next().unwrap_or_default();
        if let Some((_, version)) = ["(Open MPI) ", "(OpenRTE) "].iter().find_map(|name| first_line.split_once(name)) {
            Ok(Self::OpenMpi(version.trim().into()))
        } else if first_line.starts_with("Intel(R) MPI") {
            Ok(Self::Intel)
        } else if first_line.starts_with("HYDRA") {
            check_device(launcher).map(|()| Self::Mpich)
        } else {
            bail!("{launcher:?} says {first_line:?}, and Estafet runs only under Open MPI, MPICH and Intel MPI")
        }
    }
}

/// MPICH's device is fixed when it is built, and the program that names it stands beside the launcher.
fn check_device(launcher: &OsStr) -> Result<()> {
    let found = which::which(launcher).with_context(|| format!("cannot find {launcher:?}"))?;
    let facts = output(&mut Command::new(found.canonicalize()?.with_file_name("mpichversion")))?;
    let device = facts.lines().find_map(|line| line.strip_prefix("MPICH Device:")).unwrap_or("unknown").trim();
    ensure!(
        device.starts_with("ch4:") && device.contains("ofi"),
        "the MPICH of {launcher:?} is built on {device}, and Estafet can run only under one that is built on libfabric; \
         use one that is configured --with-device=ch4:ofi, or Open MPI"
    );
    Ok(())
}
