//! The builds of Open MPI that `cargo xtask` has fetched: conda-forge's by their versions, and Debian's by its releases.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::launchers::script;
use crate::{conda, finish, prefix, prepared, program, root};

/// One of them.
pub struct Build {
    /// Such as `4.1.6` or `trixie`.
    pub name: String,
    /// A shell command that puts its programs on PATH.
    setup: String,
    /// What the compiler needs for it.
    flags: Vec<String>,
}

impl Build {
    /// The one of that `name`.
    pub fn named(name: &str) -> Self {
        let (setup, flags) = if name.starts_with(|first: char| first.is_ascii_digit()) {
            let home = conda(&format!("openmpi-{name}")).display().to_string();
            let flags =
                [format!("-isystem{home}/include"), format!("-Wl,-rpath,{home}/lib"), format!("{home}/lib/libmpi.so")];
            (format!("export PATH={home}/bin:$PATH"), flags.into())
        } else {
            // Its files go over this machine's, in the mount namespace of the test's hosts.
            let home = prepared(&format!("debian/{name}")).display().to_string();
            let own = format!("usr/lib/{}-linux-gnu/openmpi", std::env::consts::ARCH);
            let setup = format!(
                "mount -t overlay -o lowerdir={home}/usr:/usr overlay /usr; mount --bind {home}/{own} /{own}; \
                 mount --bind {home}/etc/openmpi /etc/openmpi; ln -s /usr/bin/mpirun.openmpi /run/mpirun; PATH=/run:$PATH"
            );
            // Every release has the same ABI.
            (setup, vec![format!("-isystem/{own}/include"), format!("/{own}/lib/libmpi.so")])
        };
        Self { name: name.into(), setup, flags }
    }

    /// Those that `TEST_BUILDS` names, or else the usual ones.
    pub fn all() -> Vec<Self> {
        std::env::var("TEST_BUILDS").unwrap_or("4.1.6 5.0.0".into()).split(' ').map(Self::named).collect()
    }

    /// Whether it can be given buffers in GPU memory.
    pub fn has_cuda(&self) -> bool {
        self.name.contains('.')
    }

    /// Compiles `tests/mpi/NAME.c` into `directory`.
    pub fn compile(&self, name: &str, directory: &Path, libraries: &[&Path]) -> PathBuf {
        let built = directory.join(format!("{name}-{}", self.name));
        let mut compiler = program("cc");
        compiler.args(["-O1", "-g", "-pthread"]).arg(root().join(format!("tests/mpi/{name}.c")));
        finish(compiler.args(&self.flags).args(libraries).args(["-lm", "-o"]).arg(&built)).ok();
        built
    }

    /// Runs a shell's `lines` with this build on PATH, and `$run` as its launcher under `estafet exec`.
    pub fn script(&self, lines: &str, words: &Command) -> Command {
        let exec = format!("{} exec --mca pml_show_counters 1", prefix().join("bin/estafet").display());
        let launcher = "mpirun --oversubscribe --bind-to none";
        let mut command = script(&format!("set -e; {}; run='{exec} {launcher}'; {lines}", self.setup), words);
        let set = ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_if_base_do_not_resolve"];
        command.envs(set.map(|variable| (variable, "1")));
        // One of the components of conda-forge's 4.1.1 cannot be loaded, and says so in every job.
        command.env("OMPI_MCA_mca_base_component_show_load_errors", "0");
        // Its component for windows would otherwise print errors where there is no RDMA device.
        command.env("OMPI_MCA_osc", "^ucx");
        command
    }
}
