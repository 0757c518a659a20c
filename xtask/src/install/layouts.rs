//! Tables of the layouts of Open MPI's structures: reading those that are shipped, and making one from real headers.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::c_compiler;
use crate::packages::debian_open_mpi;
use crate::shell::{output, root};

const HEADERS_ADVICE: &str = "Most builds of Open MPI do not install them. Unpack the source of that very version, \
    run its `./configure` with the options that `ompi_info` shows under \"Configure command line\", and name that \
    directory with --mpi-source. There is no need to run make";

/// A C header of `#define` lines, and the directory under `lib` of the plug-in that is built from it.
pub struct Table {
    pub name: String,
    pub text: String,
}

fn shipped_directory() -> PathBuf {
    root().join("embed/openmpi/layouts").join(std::env::consts::ARCH)
}

/// Those for this architecture.
pub fn shipped() -> Result<Vec<Table>> {
    let files = fs::read_dir(shipped_directory()).into_iter().flatten().flatten().map(|entry| entry.path());
    let name = |path: &Path| path.file_stem().unwrap_or_default().to_string_lossy().into();
    files.map(|path| Ok(Table { name: name(&path), text: fs::read_to_string(path)? })).collect()
}

/// Open MPI's internal headers.
struct Headers {
    /// Where the compiler runs, and the directories to search from there.
    directory: PathBuf,
    includes: Vec<PathBuf>,
}

impl Headers {
    fn compile(&self, arguments: &[&str]) -> Result<String> {
        let abi = root().join("embed/openmpi/abi");
        let mut compiler = c_compiler();
        for path in &self.includes {
            // The host's headers are not ours to keep free of warnings.
            compiler.arg("-isystem").arg(path).arg("-isystem").arg(path.join("openmpi"));
        }
        compiler.current_dir(&self.directory).arg("-idirafter").arg(abi.join("missing"));
        output(compiler.args(["-O1", "-Wall", "-Wextra", "-Werror"]).args(arguments).arg(abi.join("probe.c")))
    }

    fn version(&self) -> Result<String> {
        let macros = self.compile(&["-E", "-dM"])?;
        let part = |name| macros.lines().find_map(|line| line.strip_prefix(&format!("#define OMPI_{name}_VERSION ")));
        Ok(["MAJOR", "MINOR", "RELEASE"].map(|name| part(name).unwrap_or("?")).join("."))
    }

    /// The lines of their table.
    fn definitions(&self) -> Result<String> {
        let assembly = self.compile(&["-S", "-o", "-"]).context("these headers lack something that Estafet uses")?;
        let entries = assembly.lines().filter_map(|line| line.strip_prefix("@@ ")?.split_once(' '));
        let line = |(name, value): (&str, &str)| match value.starts_with('-') {
            true => format!("#define {name} ({value})\n"),
            false => format!("#define {name} {value}\n"),
        };
        Ok(entries.map(line).collect())
    }
}

/// `cargo xtask layouts`: makes the shipped tables anew.
pub fn regenerate() -> Result<()> {
    let of_debian = |release| {
        let system = format!("{}-linux-gnu", std::env::consts::ARCH);
        let usr = debian_open_mpi(release)?.join("usr");
        let directories = ["lib/*/openmpi/include", "lib/*/pmix2/include", "include/*", "include"];
        let includes = directories.map(|directory| usr.join(directory.replace('*', &system))).into();
        anyhow::Ok(Headers { directory: root().into(), includes })
    };
    let four = of_debian("bookworm")?.definitions()?;
    ensure!(four == of_debian("bullseye")?.definitions()?, "Open MPI 4.1.0 and 4.1.4 need tables of their own");
    let mut five = of_debian("trixie")?;
    let later = five.definitions()?;

    // No package has the headers of an earlier 5.0. Of all that is used, they differ only in lacking this field.
    const COMMUNICATOR: &str = "ompi/communicator/communicator.h";
    let header = fs::read_to_string(five.includes[0].join("openmpi").join(COMMUNICATOR))?;
    let changed = tempfile::tempdir()?;
    fs::create_dir_all(changed.path().join("ompi/communicator"))?;
    // Its inline functions go on compiling with a field of no size.
    fs::write(changed.path().join(COMMUNICATOR), header.replace("*c_index_vec;", "c_index_vec[0];"))?;
    five.includes.insert(0, changed.path().into());

    fs::create_dir_all(shipped_directory())?;
    for (name, source, definitions) in [
        ("openmpi4", "4.1.0 and 4.1.4", four),
        ("openmpi5", "5.0.7", later),
        ("openmpi5-before-5.0.7", "5.0.7, less the field that came with it", five.definitions()?),
    ] {
        let notice = format!("/* Made by `cargo xtask layouts` from Debian's headers of Open MPI {source}. */\n");
        fs::write(shipped_directory().join(format!("{name}.h")), notice + &definitions)?;
    }
    Ok(())
}

/// An Open MPI that the shipped tables may not fit.
#[derive(clap::Args, Default)]
pub struct Choice {
    /// The compiler wrapper of an Open MPI to add a plug-in for, if none fits it [default: mpicc.openmpi or mpicc]
    #[arg(long, value_name = "PATH")]
    mpicc: Option<PathBuf>,
    /// That Open MPI's configured source tree, if its internal headers are not installed
    #[arg(long, value_name = "DIR")]
    mpi_source: Option<PathBuf>,
    /// Or else the directories of the internal headers of a like build in the same series
    #[arg(long, value_name = "DIR", num_args = 1.., conflicts_with = "mpi_source")]
    mpi_include: Vec<PathBuf>,
}

fn version_behind(mpicc: &Path) -> Option<String> {
    let banner = output(Command::new(mpicc).arg("--showme:version")).ok()?;
    Some(banner.split_once("Open MPI ")?.1.split_whitespace().next()?.into())
}

/// Whether the installation at `prefix` has a plug-in for the Open MPI behind `mpicc`.
fn is_served(prefix: &Path, mpicc: &Path) -> bool {
    let name = mpicc.file_name().unwrap_or_default().to_string_lossy().replace("mpicc", "mpirun");
    output(Command::new(prefix.join("bin/estafet")).args(["env", "--launcher"]).arg(mpicc.with_file_name(name))).is_ok()
}

impl Choice {
    /// Its table, unless it needs none besides those that are `shipped` and installed at `prefix`.
    pub fn table(&self, prefix: &Path, shipped: &[Table]) -> Result<Option<Table>> {
        let on_path =
            || ["mpicc.openmpi", "mpicc"].map(PathBuf::from).into_iter().find(|it| version_behind(it).is_some());
        let Some(mpicc) = self.mpicc.clone().or_else(on_path) else { return Ok(None) };
        let has_headers = self.mpi_source.is_some() || !self.mpi_include.is_empty();
        match self.table_of(&mpicc) {
            Ok(table) => Ok((!shipped.iter().any(|it| it.text.ends_with(&table.text))).then_some(table)),
            Err(_) if !has_headers && is_served(prefix, &mpicc) => Ok(None),
            Err(error) if self.mpicc.is_some() || has_headers => Err(error),
            Err(error) => {
                eprintln!("there is no plug-in for the Open MPI on PATH: {error:#}");
                Ok(None)
            }
        }
    }

    fn table_of(&self, mpicc: &Path) -> Result<Table> {
        let version = version_behind(mpicc).with_context(|| format!("{} is not Open MPI's mpicc", mpicc.display()))?;
        let is_supported = ["4.1.", "5.0."].iter().any(|series| version.starts_with(series));
        ensure!(is_supported, "{} is Open MPI {version}, and the plug-in is for 4.1 and 5.0", mpicc.display());
        let (directory, flags) = match &self.mpi_source {
            Some(tree) => (std::path::absolute(tree.join("ompi"))?, flags_of_source_tree(tree)?),
            None => (root().into(), output(Command::new(mpicc).arg("--showme:compile"))?),
        };
        let includes = match &self.mpi_include[..] {
            [] => flags.split_whitespace().filter_map(|flag| Some(flag.strip_prefix("-I")?.into())).collect(),
            given => given.iter().map(std::path::absolute).collect::<Result<_, _>>()?,
        };
        let headers = Headers { directory, includes };
        let missing = format!("cannot find the internal headers of Open MPI {version}. {HEADERS_ADVICE}");
        let found = headers.version().context(missing)?;
        let parts = if self.mpi_include.is_empty() { 3 } else { 2 };
        let release = version.split(char::is_alphabetic).next().unwrap_or_default();
        ensure!(
            release.split('.').take(parts).eq(found.split('.').take(parts)),
            "the headers are of Open MPI {found}, and mpicc is of {version}. {HEADERS_ADVICE}"
        );
        let text = headers.definitions()?;
        // Two builds of one release may each need a table.
        let mut digest = DefaultHasher::new();
        text.hash(&mut digest);
        Ok(Table { name: format!("openmpi-{version}-{:08x}", digest.finish() as u32), text })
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
