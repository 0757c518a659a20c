//! The MPIs that are compared: where each comes from, and how it is started. All traffic stays on loopback.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;

use super::groups::Group;
use crate::packages::Conda;
use crate::shell::{output, prefix, root, target};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
pub enum Stack {
    /// The plug-in, in Debian's Open MPI
    Estafet,
    /// The same with progress_background
    Background,
    /// Debian's Open MPI as it comes
    Ob1,
    /// Open MPI 5 on UCX, from conda-forge
    Ucx,
    /// Intel MPI, from conda-forge
    Intel,
    /// Intel MPI on Estafet's provider
    Provider,
    /// Intel MPI on libfabric's own provider
    Libfabric,
    /// The plug-in, in Open MPI 5
    Estafet5,
    /// Open MPI 5 on its ob1
    Ob1Of5,
}

/// The MPI library of a stack.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Host {
    OpenMpi4,
    OpenMpi5,
    Intel,
}

/// Where the programs and plots go.
pub fn directory() -> PathBuf {
    target().join("compare")
}

impl Stack {
    pub fn title(self) -> &'static str {
        match self {
            Self::Estafet | Self::Estafet5 => "Estafet",
            Self::Background => "With background progress",
            Self::Ob1 | Self::Ob1Of5 => "ob1",
            Self::Ucx => "UCX",
            Self::Intel => "Intel MPI",
            Self::Provider => "On our provider",
            Self::Libfabric => "On libfabric's",
        }
    }

    fn host(self) -> Host {
        match self {
            Self::Estafet | Self::Background | Self::Ob1 => Host::OpenMpi4,
            Self::Ucx | Self::Estafet5 | Self::Ob1Of5 => Host::OpenMpi5,
            Self::Intel | Self::Provider | Self::Libfabric => Host::Intel,
        }
    }

    fn is_ours(self) -> bool {
        matches!(self, Self::Estafet | Self::Background | Self::Provider | Self::Estafet5)
    }

    fn program(self) -> PathBuf {
        directory().join(format!("bench-{self:?}"))
    }

    pub fn build(self) -> Result<()> {
        let elsewhere = match self.host() {
            Host::OpenMpi4 => None,
            Host::OpenMpi5 => Some(Conda::OpenMpi.prefix().map(|it| (it.clone(), it))?),
            // It comes without headers, and has MPICH's ABI.
            Host::Intel => Some((Conda::Mpich.prefix()?, Conda::Intel.prefix()?)),
        };
        let mut compiler = Command::new(if elsewhere.is_some() { "gcc" } else { "mpicc.openmpi" });
        let files = std::fs::read_dir(root().join("benches/mpi"))?.flatten().map(|entry| entry.path());
        compiler.args(files.filter(|path| path.extension().is_some_and(|it| it == "c")));
        compiler.args(["-O2", "-pthread", "-o"]).arg(self.program());
        match elsewhere.as_ref().map(|(headers, library)| (headers.display(), library.display())) {
            Some((headers, library)) => compiler
                .args([format!("-I{headers}/include"), format!("-L{library}/lib"), format!("-Wl,-rpath,{library}/lib")])
                .arg("-lmpi"),
            None => compiler.args(["-Wall", "-Wextra", "-Werror"]),
        };
        output(&mut compiler).map(drop)
    }

    pub fn launcher(self, group: Group) -> Command {
        let mut command = Command::new("timeout");
        command.current_dir(directory()).arg("300");
        if self.is_ours() {
            let btl = if group.is_tcp() { "self,tcp" } else { "self,sm" };
            let background = (self == Self::Background).to_string();
            command.arg(prefix().join("bin/estafet")).args(["exec", "--mca", "btl", btl]);
            command.args(["--mca", "btl_tcp_if_include", "lo", "--mca", "progress_background", &background]);
        }
        match self.host() {
            Host::OpenMpi4 | Host::OpenMpi5 => self.mpirun(group, &mut command),
            Host::Intel => self.mpiexec(group, &mut command),
        }
        command.args(["-n", &group.ranks().to_string()]).arg(self.program());
        command
    }

    fn mpirun(self, group: Group, command: &mut Command) {
        let local = if self.host() == Host::OpenMpi4 {
            // Open MPI 5 refuses this setting, and on one machine its launcher calls nobody.
            command.arg("mpirun.openmpi").env("OMPI_MCA_oob_tcp_if_include", "lo");
            "self,vader"
        } else {
            command.arg(target().join("conda/openmpi/bin/mpirun"));
            "self,sm"
        };
        let pick = |sm, tcp| if group.is_tcp() { tcp } else { sm };
        match self {
            Self::Ucx => command
                .envs([("UCX_TLS", pick("self,sm", "self,tcp")), ("UCX_NET_DEVICES", "lo")])
                .args("--mca pml ucx --mca btl self --mca pml_ucx_tls any --mca pml_ucx_devices any".split(' ')),
            Self::Ob1 | Self::Ob1Of5 => command.args(["--mca", "pml", "ob1", "--mca", "btl", pick(local, "self,tcp")]),
            _ => command.args(["--mca", "btl", local]),
        };
        let places = if group.ranks() > 2 { "--oversubscribe --bind-to none" } else { "--bind-to core" };
        command.args(["--allow-run-as-root", "--mca", "btl_tcp_if_include", "lo"]).args(places.split(' '));
        command.envs((group.shares_cores() && !self.is_ours()).then_some(("OMPI_MCA_mpi_yield_when_idle", "1")));
    }

    fn mpiexec(self, group: Group, command: &mut Command) {
        let home = target().join("conda/intel");
        let path = format!("{}/bin:{}", home.display(), std::env::var("PATH").unwrap_or_default());
        command.args(["mpiexec", "-iface", "lo"]).env("PATH", path).env("I_MPI_ROOT", &home);
        if self.is_ours() {
            return;
        }
        command.env("FI_PROVIDER_PATH", home.join("lib")).env("FI_TCP_IFACE", "lo");
        command.env("FI_PROVIDER", if self == Self::Libfabric && !group.is_tcp() { "shm" } else { "tcp" });
        if self == Self::Libfabric || group.is_tcp() {
            // Without that ratio, on Intel's processors, it hardly polls libfabric.
            command.envs([("I_MPI_FABRICS", "ofi"), ("I_MPI_SHM_SPIN_RATIO", "1")]);
        } else {
            command.env("I_MPI_FABRICS", "shm");
        }
        if group.shares_cores() {
            command.envs([("I_MPI_THREAD_YIELD", "2"), ("I_MPI_SPIN_COUNT", "1")]);
        }
    }
}
