//! Other people's launchers. Each runs on the first of two hosts that are made for it.

use std::process::Command;

use crate::{TWO_HOSTS, around, conda, on_hosts};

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
