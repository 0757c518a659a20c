//! Finding out which MPI a launcher belongs to.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

/// Whether `program` is an MPI's own launcher, as opposed to a script, `srun` or an MPI program.
pub fn is_launcher(program: &OsStr) -> bool {
    let name = Path::new(program).file_name().unwrap_or_default().to_string_lossy();
    let stem = name.split('.').next().unwrap_or_default();
    ["mpirun", "mpiexec", "orterun"].contains(&stem) && !name.ends_with(".sh")
}

/// The version of Open MPI that `launcher` belongs to.
pub fn open_mpi_version(launcher: &OsStr) -> Result<String> {
    let output = Command::new(launcher).arg("--version").stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {launcher:?}; put your MPI on PATH"))?;
    let banner = String::from_utf8_lossy(&output.stdout);
    let first_line = banner.lines().next().unwrap_or_default();
    let version =
        ["(Open MPI) ", "(OpenRTE) "].iter().find_map(|name| Some(first_line.split_once(name)?.1.trim().into()));
    version.with_context(|| {
        format!(
            "{launcher:?} is not Open MPI's launcher (it says {first_line:?}), and there \
             is no plug-in for other MPIs; use Open MPI 4.1"
        )
    })
}
