//! The MPIs that are compared: where each comes from, and how it is started. All traffic stays on loopback.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;

use super::{Group, directory};
use crate::packages::Conda;
use crate::shell::{output, root, target};
use crate::test::prefix;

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
}

impl Stack {
    pub fn title(self) -> &'static str {
        ["Estafet", "With background progress", "ob1", "UCX", "Intel MPI"][self as usize]
    }

    fn program(self) -> PathBuf {
        directory().join(format!("bench-{self:?}"))
    }

    pub fn build(self) -> Result<()> {
        let elsewhere = match self {
            Self::Ucx => Some(Conda::OpenMpi.prefix().map(|it| (it.clone(), it))?),
            // It comes without headers, and has MPICH's ABI.
            Self::Intel => Some((Conda::Mpich.prefix()?, Conda::Intel.prefix()?)),
            _ => None,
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

    /// Where ranks or threads share a core, each peer has its option for yielding turned on.
    pub fn launcher(self, group: Group) -> Command {
        let (is_crowd, is_tcp, mut command) = (group.ranks() > 2, group == Group::Tcp, Command::new("timeout"));
        let yields = is_crowd || group == Group::Threads;
        let pick = |sm, tcp| if is_tcp { tcp } else { sm };
        let (ucx, intel) = (target().join("conda/openmpi"), target().join("conda/intel"));
        command.current_dir(directory()).arg("300");
        let options = match self {
            Self::Estafet | Self::Background => {
                command.arg(prefix().join("bin/estafet")).args(["exec", "--mca", "btl", pick("self,sm", "self,tcp")]);
                command.args([
                    "--mca",
                    "progress_background",
                    &(self == Self::Background).to_string(),
                    "mpirun.openmpi",
                ]);
                "--mca btl self,vader"
            }
            Self::Ob1 => {
                command.arg("mpirun.openmpi");
                pick("--mca pml ob1 --mca btl self,vader", "--mca pml ob1 --mca btl self,tcp")
            }
            Self::Ucx => {
                command
                    .arg(ucx.join("bin/mpirun"))
                    .env("UCX_TLS", pick("self,sm", "self,tcp"))
                    .env("UCX_NET_DEVICES", "lo");
                "--mca pml ucx --mca btl self --mca pml_ucx_tls any --mca pml_ucx_devices any"
            }
            Self::Intel => {
                let path = format!("{}/bin:{}", intel.display(), std::env::var("PATH").unwrap_or_default());
                command
                    .arg("mpiexec")
                    .env("PATH", path)
                    .env("I_MPI_ROOT", &intel)
                    .env("FI_PROVIDER_PATH", intel.join("lib"));
                command.envs([("I_MPI_FABRICS", pick("shm", "ofi")), ("FI_PROVIDER", "tcp"), ("FI_TCP_IFACE", "lo")]);
                // Without it, on Intel's processors, it hardly polls libfabric.
                command.envs(is_tcp.then_some(("I_MPI_SHM_SPIN_RATIO", "1")));
                command.envs([("I_MPI_THREAD_YIELD", "2"), ("I_MPI_SPIN_COUNT", "1")].into_iter().filter(|_| yields));
                "-iface lo"
            }
        };
        command.args(options.split(' ')).args(["-n", &group.ranks().to_string()]);
        if self != Self::Intel {
            command.args(["--allow-run-as-root", "--mca", "btl_tcp_if_include", "lo"]);
            // Open MPI 5 refuses that, and on one machine its launcher calls nobody.
            command.envs((self != Self::Ucx).then_some(("OMPI_MCA_oob_tcp_if_include", "lo")));
            command.args(if is_crowd { &["--oversubscribe", "--bind-to", "none"][..] } else { &["--bind-to", "core"] });
            command.envs((yields && self != Self::Estafet).then_some(("OMPI_MCA_mpi_yield_when_idle", "1")));
        }
        command.arg(self.program());
        command
    }
}
