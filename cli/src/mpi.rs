//! Finding out which MPI a launcher belongs to.

use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

/// An MPI that can host us.
pub struct Host {
    pub kind: Kind,
    /// The directory of its programs.
    pub bin: PathBuf,
}

pub enum Kind {
    /// Of this version.
    OpenMpi(String),
    Mpich,
    Intel,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::OpenMpi(version) => write!(f, "Open MPI {version}"),
            Kind::Mpich => f.write_str("MPICH"),
            Kind::Intel => f.write_str("Intel MPI"),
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
        let mut bin = which::which(launcher).with_context(|| format!("cannot find {launcher:?}"))?.canonicalize()?;
        bin.pop();
        let open_mpi = ["(Open MPI) ", "(OpenRTE) "].iter().find_map(|name| first_line.split_once(name));
        let kind = if let Some((_, version)) = open_mpi {
            Kind::OpenMpi(version.trim().into())
        } else if first_line.starts_with("Intel(R) MPI") {
            Kind::Intel
        } else if first_line.starts_with("HYDRA") {
            check_device(launcher, &bin).map(|()| Kind::Mpich)?
        } else {
            bail!("{launcher:?} says {first_line:?}, and Estafet runs only under Open MPI, MPICH and Intel MPI")
        };
        Ok(Self { kind, bin })
    }

    /// The shared libraries that an Open MPI's programs load, as the dynamic linker finds them.
    pub fn open_mpi_libraries(&self) -> Result<Vec<PathBuf>> {
        // A site's launcher may be a wrapper in a directory of its own.
        let program = Some(self.bin.join("ompi_info")).filter(|path| path.exists()).unwrap_or("ompi_info".into());
        let listing = output(Command::new(program).arg("--version").env("LD_TRACE_LOADED_OBJECTS", "1"))?;
        Ok(listing.lines().filter_map(|line| Some(line.split_once(" => ")?.1.rsplit_once(" (")?.0.into())).collect())
    }

    /// The library that its programs link.
    pub fn library(&self) -> Result<PathBuf> {
        let candidates = match self.kind {
            Kind::OpenMpi(_) => self.open_mpi_libraries()?,
            _ => ["lib", "lib/release", "lib64"].map(|it| self.bin.with_file_name(it).join("libmpi.so.12")).into(),
        };
        let found = candidates.into_iter().find(|path| is_named(path, "libmpi.so") && path.exists());
        found.with_context(|| format!("{self} has no shared libmpi, so it can load no plug-in; use a build that has"))
    }
}

/// Whether the name of a library starts so.
pub fn is_named(library: &Path, start: &str) -> bool {
    library.file_name().is_some_and(|name| name.to_string_lossy().starts_with(start))
}

/// MPICH's device is fixed when it is built, and the program that names it stands beside the launcher.
fn check_device(launcher: &OsStr, bin: &Path) -> Result<()> {
    let facts = output(&mut Command::new(bin.join("mpichversion")))?;
    let device = facts.lines().find_map(|line| line.strip_prefix("MPICH Device:")).unwrap_or("unknown").trim();
    ensure!(
        device.starts_with("ch4:") && device.contains("ofi"),
        "the MPICH of {launcher:?} is built on {device}, and Estafet can run only under one that is built on libfabric; \
         use one that is configured --with-device=ch4:ofi, or Open MPI"
    );
    Ok(())
}
