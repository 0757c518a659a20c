//! The plug-ins for Open MPI.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::{archive, place, scratch};
use crate::shell::{output, root, run};

const SERIES: &str = "4.1.";
const HEADERS_ADVICE: &str = "Most builds of Open MPI do not install them. Unpack the source of that very version, \
    run its `./configure` with the options that `ompi_info` shows under \"Configure command line\", and name that \
    directory with --mpi-source. There is no need to run make";

/// An Open MPI to build for.
pub struct OpenMpi {
    mpicc: PathBuf,
    version: String,
    /// Where the compiler runs, and the flags that find the internal headers from there.
    directory: PathBuf,
    includes: Vec<String>,
}

fn version_behind(mpicc: &Path) -> Option<String> {
    let banner = output(Command::new(mpicc).arg("--showme:version")).ok()?;
    Some(banner.split_once("Open MPI ")?.1.split_whitespace().next()?.into())
}

impl OpenMpi {
    /// The one behind `mpicc`, or else the one on PATH, if there is one.
    pub fn find(mpicc: Option<PathBuf>, source: Option<PathBuf>) -> Result<Option<Self>> {
        let on_path =
            || ["mpicc.openmpi", "mpicc"].map(PathBuf::from).into_iter().find(|mpicc| version_behind(mpicc).is_some());
        let Some(mpicc) = mpicc.or_else(on_path) else { return Ok(None) };
        let mpicc = if mpicc.components().count() > 1 { std::path::absolute(mpicc)? } else { mpicc };
        let version = version_behind(&mpicc).with_context(|| format!("{} is not Open MPI's mpicc", mpicc.display()))?;
        ensure!(
            version.starts_with(SERIES),
            "{} is Open MPI {version}, and the plug-in is for {SERIES}x",
            mpicc.display()
        );
        let (directory, flags) = match source {
            Some(tree) => (std::path::absolute(tree.join("ompi"))?, flags_of_source_tree(&tree)?),
            None => (root().into(), output(Command::new(&mpicc).arg("--showme:compile"))?),
        };
        // The host's headers are not ours to keep free of warnings.
        let includes = flags.split_whitespace().filter_map(|flag| flag.strip_prefix("-I"));
        let includes =
            includes.flat_map(|path| [format!("-isystem{path}"), format!("-isystem{path}/openmpi")]).collect();
        let mpi = Self { mpicc, version, directory, includes };
        mpi.check_headers().map(|()| Some(mpi))
    }

    /// The compiler, set up for a plug-in.
    pub fn compiler(&self) -> Command {
        let mut command = Command::new(&self.mpicc);
        command.current_dir(&self.directory).args(&self.includes);
        // The wrapper's own -I would come before the flags above.
        command.env("OMPI_CPPFLAGS", "");
        command.args([
            "-std=gnu11",
            "-O2",
            "-g",
            "-Wall",
            "-Wextra",
            "-Werror",
            "-shared",
            "-fPIC",
            "-fvisibility=hidden",
        ]);
        // Open MPI's inline free lists need a 16-byte compare-and-swap, and lazy binding would hide its absence.
        command.args(cfg!(target_arch = "x86_64").then_some("-mcx16")).args([
            "-fno-plt",
            "-Wl,-z,defs",
            "-Wl,--as-needed",
        ]);
        command
    }

    fn check_headers(&self) -> Result<()> {
        let macros = output(self.compiler().args([
            "-E",
            "-dM",
            "-include",
            "ompi_config.h",
            "-include",
            "ompi/mca/pml/pml.h",
            "-xc",
            "/dev/null",
        ]));
        let macros = macros.with_context(|| {
            format!("cannot find the internal headers of Open MPI {}. {HEADERS_ADVICE}", self.version)
        })?;
        let part = |name| macros.lines().find_map(|line| line.strip_prefix(&format!("#define OMPI_{name}_VERSION ")));
        let found = ["MAJOR", "MINOR", "RELEASE"].map(|name| part(name).unwrap_or("?")).join(".");
        let release = self.version.split(char::is_alphabetic).next();
        ensure!(
            release == Some(&found),
            "the headers are of Open MPI {found}, and mpicc is of {}. {HEADERS_ADVICE}",
            self.version
        );
        Ok(())
    }

    pub fn build_plug_ins(&self, into: &Path) -> Result<()> {
        let (shim, scratch) = (root().join("embed/openmpi"), scratch()?);
        let sources = fs::read_dir(&shim)?.flatten().map(|entry| entry.path());
        let sources = sources.filter(|path| path.extension().is_some_and(|extension| extension == "c"));
        let (pml, schizo) = ("mca_pml_estafet.so", "mca_schizo_estafet.so");
        let mut link = self.compiler();
        link.arg("-flto").arg("-I").arg(&scratch).args(sources).arg(archive());
        // Threads that have been inside the engine may run its destructors when they end, so it is never unloaded.
        link.args([
            "-Wl,--exclude-libs,ALL",
            "-Wl,--gc-sections",
            "-Wl,-z,nodelete",
            "-lopen-pal",
            "-lopen-rte",
            "-lm",
        ]);
        run(link.arg("-o").arg(scratch.join(pml)))?;
        run(self
            .compiler()
            .arg(shim.join("mpirun/schizo.c"))
            .args(["-lopen-pal", "-lopen-rte", "-o"])
            .arg(scratch.join(schizo)))?;
        [pml, schizo].into_iter().try_for_each(|name| place(&scratch.join(name), &into.join(name)))
    }
}

/// The flags with which Open MPI would compile its own `ompi` directory.
fn flags_of_source_tree(tree: &Path) -> Result<String> {
    if !tree.join("opal/include/opal_config.h").exists() {
        bail!("{} is not a configured source tree of Open MPI. {HEADERS_ADVICE}", tree.display());
    }
    // `-o` keeps make from trying to regenerate anything.
    let rule = "estafet-flags: ; @echo $(DEFAULT_INCLUDES) $(CPPFLAGS)";
    output(Command::new("make").current_dir(tree.join("ompi")).args([
        "-s",
        "-o",
        "Makefile",
        "--eval",
        rule,
        "estafet-flags",
    ]))
}
