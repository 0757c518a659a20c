//! The plug-ins for Open MPI.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::{SYSTEM_LIBRARIES, archive, c_compiler, place, scratch};
use crate::shell::{output, root, run};

const SERIES: [&str; 2] = ["4.1.", "5.0."];
const HEADERS_ADVICE: &str = "Most builds of Open MPI do not install them. Unpack the source of that very version, \
    run its `./configure` with the options that `ompi_info` shows under \"Configure command line\", and name that \
    directory with --mpi-source. There is no need to run make";

/// Which Open MPI to build for.
#[derive(clap::Args, Default)]
pub struct Choice {
    /// The compiler wrapper of the Open MPI to build for [default: mpicc.openmpi or mpicc]
    #[arg(long, value_name = "PATH")]
    pub mpicc: Option<PathBuf>,
    /// That Open MPI's configured source tree, if its internal headers are not installed
    #[arg(long, value_name = "DIR")]
    pub mpi_source: Option<PathBuf>,
    /// Or else the directories of the internal headers of a like build in the same series
    #[arg(long, value_name = "DIR", num_args = 1.., conflicts_with = "mpi_source")]
    pub mpi_include: Vec<PathBuf>,
}

/// An Open MPI to build for.
pub struct OpenMpi {
    /// The wrapper's flags for linking. We call the system's compiler, since the wrapper's own may be absent.
    libraries: String,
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
    pub fn find(Choice { mpicc, mpi_source: source, mpi_include }: Choice) -> Result<Option<Self>> {
        let on_path =
            || ["mpicc.openmpi", "mpicc"].map(PathBuf::from).into_iter().find(|mpicc| version_behind(mpicc).is_some());
        let Some(mpicc) = mpicc.or_else(on_path) else { return Ok(None) };
        let mpicc = if mpicc.components().count() > 1 { std::path::absolute(mpicc)? } else { mpicc };
        let version = version_behind(&mpicc).with_context(|| format!("{} is not Open MPI's mpicc", mpicc.display()))?;
        ensure!(
            SERIES.iter().any(|series| version.starts_with(series)),
            "{} is Open MPI {version}, and the plug-in is for 4.1 and 5.0",
            mpicc.display()
        );
        let (directory, flags) = match source {
            Some(tree) => (std::path::absolute(tree.join("ompi"))?, flags_of_source_tree(&tree)?),
            None => (root().into(), output(Command::new(&mpicc).arg("--showme:compile"))?),
        };
        // The host's headers are not ours to keep free of warnings.
        let given: Vec<_> = mpi_include.iter().map(std::path::absolute).collect::<Result<_, _>>()?;
        let usual = flags.split_whitespace().filter_map(|flag| flag.strip_prefix("-I")).filter(|_| given.is_empty());
        let includes = usual.map(String::from).chain(given.iter().map(|path| path.display().to_string()));
        let includes =
            includes.flat_map(|path| [format!("-isystem{path}"), format!("-isystem{path}/openmpi")]).collect();
        let mpi = Self { libraries: output(Command::new(&mpicc).arg("--showme:link"))?, version, directory, includes };
        mpi.check_headers(if given.is_empty() { 3 } else { 2 }).map(|()| Some(mpi))
    }

    /// The compiler, set up for a plug-in.
    fn compiler(&self) -> Command {
        let mut command = c_compiler();
        command.current_dir(&self.directory).args(&self.includes);
        command.arg("-idirafter").arg(root().join("embed/openmpi/missing"));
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
        // Open MPI's inline free lists need a 16-byte compare-and-swap.
        command.args(cfg!(target_arch = "x86_64").then_some("-mcx16")).arg("-Wl,--as-needed");
        command
    }

    /// That many `parts` of their version must be the library's.
    fn check_headers(&self, parts: usize) -> Result<()> {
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
            release.unwrap_or_default().split('.').take(parts).eq(found.split('.').take(parts)),
            "the headers are of Open MPI {found}, and mpicc is of {}. {HEADERS_ADVICE}",
            self.version
        );
        Ok(())
    }

    pub fn build_plug_ins(&self, prefix: &Path) -> Result<()> {
        let shim = root().join("embed/openmpi");
        let scratch = scratch()?;
        let is_4 = self.version.starts_with('4');
        let into = prefix.join(format!("lib/openmpi{}", &self.version[..1]));
        let build = |mut link: Command, name: &str| {
            link.args(self.libraries.split_whitespace());
            // That for 5 names only the library that 4 has too, and binds late, so that 4 can load it and be refused.
            link.args(["-lopen-pal", "-lopen-rte", "-fno-plt", "-Wl,-z,defs"].iter().filter(|_| is_4));
            run(link.args(SYSTEM_LIBRARIES).arg("-o").arg(scratch.join(name)))
                .and_then(|()| place(&scratch.join(name), &into.join(name)))
        };
        let sources = fs::read_dir(&shim)?.flatten().map(|entry| entry.path());
        let sources = sources.filter(|path| path.extension().is_some_and(|extension| extension == "c"));
        let mut pml = self.compiler();
        pml.arg("-flto").arg("-I").arg(&scratch).args(sources).arg(archive());
        // Threads that have been inside the engine may run its destructors when they end, so it is never unloaded.
        pml.args(["-Wl,--exclude-libs,ALL", "-Wl,--gc-sections", "-Wl,-z,nodelete"]);
        build(pml, "mca_pml_estafet.so")?;
        if is_4 {
            let mut schizo = self.compiler();
            schizo.arg(shim.join("mpirun/schizo.c"));
            build(schizo, "mca_schizo_estafet.so")?;
        }
        Ok(())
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
