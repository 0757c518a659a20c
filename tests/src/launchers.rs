//! Other people's launchers. Each runs on the first of two hosts that are made for it.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{TWO_HOSTS, around, conda, finish, on_hosts, program, root};

/// A launcher, as the start of a shell command that ends in `-n RANKS PROGRAM`.
#[derive(Clone, Debug)]
pub struct Launcher(pub String);

impl Launcher {
    /// Debian's Open MPI 4, which speaks PMIx.
    pub fn open_mpi_4() -> Self {
        Self("mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none --mca if_base_do_not_resolve 1".into())
    }

    /// Open MPI 5, which does too.
    pub fn open_mpi_5() -> Self {
        Self(format!("{} --allow-run-as-root --oversubscribe --bind-to none", conda("openmpi/bin/mpirun").display()))
    }

    /// MPICH's, which speaks PMI-1.
    pub fn hydra() -> Self {
        Self("mpiexec.hydra -iface lo".into())
    }

    /// Those three.
    pub fn all() -> [Self; 3] {
        [Self::open_mpi_4(), Self::open_mpi_5(), Self::hydra()]
    }

    /// Runs `command` as that many `ranks`.
    pub fn start(&self, ranks: usize, command: &Command) -> Command {
        script(&format!("{} -n {ranks} \"$@\"", self.0), command)
    }
}

/// Runs a shell's `script` on such a host, with `command` as its arguments.
pub fn script(script: &str, command: &Command) -> Command {
    on_hosts(TWO_HOSTS, &around(&["sh", "-c", script, "sh"], command))
}

/// An MPI from conda-forge.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "they have their own names")]
pub enum Mpi {
    OpenMpi5,
    Mpich,
    Intel,
}

impl Mpi {
    /// Its installation.
    pub fn home(self) -> PathBuf {
        conda(["openmpi", "mpich", "intel"][self as usize])
    }

    /// Compiles `tests/mpi/NAME.c` into `directory`. Intel's package has no headers, and MPICH's ABI.
    pub fn compile(self, name: &str, directory: &Path) -> PathBuf {
        let headers = if self == Self::Intel { Self::Mpich } else { self }.home();
        let home = self.home();
        let mut compiler = program("cc");
        let built = directory.join(format!("{name}-{self:?}"));
        compiler.args(["-O1", "-g", "-pthread", "-isystem"]).arg(headers.join("include"));
        compiler.arg(root().join(format!("tests/mpi/{name}.c"))).arg("-L").arg(home.join("lib"));
        finish(compiler.arg(format!("-Wl,-rpath,{}/lib", home.display())).args(["-lmpi", "-o"]).arg(&built)).ok();
        built
    }

    /// What a shell does before its launcher. It makes a remote shell too, which drops the environment as ssh does.
    pub fn setup(self) -> String {
        let home = self.home().display().to_string();
        let hosts = root().join("tests/hosts.sh").display().to_string();
        let shell = format!("exec env -i PATH=$PATH HOME=$HOME TMPDIR=/run sh {hosts} shell \"$@\"");
        let shell = format!("#!/bin/sh\nwhile [ \"${{1#-}}\" != \"$1\" ]; do shift; done\n{shell}");
        format!("export PATH={home}/bin:$PATH I_MPI_ROOT={home}; echo '{shell}' > /run/shell; chmod +x /run/shell")
    }

    /// Its launcher, with the options that it always needs here.
    pub fn launcher(self) -> String {
        match self {
            Self::OpenMpi5 => Launcher::open_mpi_5().0,
            _ => format!("{}/bin/mpiexec", self.home().display()),
        }
    }

    /// Those that put two ranks on each host.
    pub fn across_hosts(self) -> &'static str {
        match self {
            Self::OpenMpi5 => {
                "--prtemca plm_ssh_agent /run/shell --leave-session-attached --host a:2,b:2 --map-by node"
            }
            Self::Mpich => "-launcher rsh -launcher-exec /run/shell -iface e0 -hosts a:2,b:2",
            Self::Intel => "-bootstrap rsh -bootstrap-exec /run/shell -iface e0 -hosts a,b -ppn 2",
        }
    }
}
