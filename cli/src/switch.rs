//! What makes an MPI load Estafet, and `estafet exec`.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use estafet_mca::{ENV_PREFIX, PREFIX_VARIABLE};

use crate::Setup;
use crate::mpi::{is_launcher, open_mpi_version};

const PML: &str = "OMPI_MCA_pml";
/// Open MPI's names for its own directory and the user's, which setting the path would replace.
const DEFAULT_COMPONENTS: &str = "SYSTEM_DEFAULT:USER_DEFAULT";

/// One change to the environment.
pub enum Change {
    Set(String, OsString),
    /// Puts `first` at the head of a list of paths, which starts as `otherwise` if it is not set.
    Prepend {
        variable: &'static str,
        first: PathBuf,
        otherwise: &'static str,
    },
}

/// The changes that switch `launcher`'s MPI to Estafet.
pub fn changes(setup: &Setup, launcher: &OsStr) -> Result<Vec<Change>> {
    let version = open_mpi_version(launcher)?;
    let prefix = std::path::absolute(&setup.prefix)?;
    let plug_ins = prefix.join(format!("lib/openmpi{}", version.split('.').next().unwrap_or_default()));
    ensure!(
        plug_ins.join("mca_pml_estafet.so").exists(),
        "{} holds no plug-in for Open MPI {version}; for Open MPI 4.1, make one with `cargo xtask install --prefix DIR \
         --mpicc PATH` and run DIR/bin/estafet",
        prefix.display()
    );
    env::join_paths([&plug_ins]).with_context(|| format!("{} cannot be part of a search path", plug_ins.display()))?;
    let mut changes = vec![
        Change::Set(PREFIX_VARIABLE.into(), prefix.clone().into()),
        Change::Set(PML.into(), "estafet".into()),
        Change::Prepend {
            variable: "OMPI_MCA_mca_base_component_path",
            first: plug_ins,
            otherwise: DEFAULT_COMPONENTS,
        },
    ];
    changes.extend(setup.given.iter().map(|(name, text)| Change::Set(format!("{ENV_PREFIX}{name}"), text.into())));
    Ok(changes)
}

/// Becomes `words`, with those changes. Anything but a launcher is taken to use the `mpirun` on PATH.
pub fn exec(setup: &Setup, words: &[OsString]) -> Result<ExitCode> {
    // The plug-in that mpirun loads makes the same check of its command line.
    let chosen = env::var(PML).unwrap_or_default();
    ensure!(
        ["", "estafet"].contains(&&chosen[..]),
        "{PML}={chosen} conflicts with Estafet; unset it, or leave out `estafet exec`"
    );
    let mut command = setup.command(words);
    for change in changes(setup, if is_launcher(&words[0]) { &words[0] } else { "mpirun".as_ref() })? {
        match change {
            Change::Set(variable, value) => command.env(variable, value),
            Change::Prepend { variable, first, otherwise } => {
                let rest = env::var_os(variable).filter(|list| !list.is_empty()).unwrap_or(otherwise.into());
                command.env(variable, [first.into(), rest].join(OsStr::new(":")))
            }
        };
    }
    Err(command.exec()).with_context(|| format!("cannot run {:?}", words[0]))
}
