//! What makes an MPI load Estafet, and `estafet exec`.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use estafet_mca::{ENV_PREFIX, PREFIX_VARIABLE};

use crate::Setup;
use crate::mpi::{Host, is_launcher};

const OURS: &str = "estafet";
/// Open MPI's names for its own directory and the user's, which setting the path would replace.
const DEFAULT_COMPONENTS: &str = "SYSTEM_DEFAULT:USER_DEFAULT";

/// One change to the environment.
pub enum Change {
    Set(String, OsString),
    /// Puts `first` at the head of a list of paths, which starts as `otherwise` if it is not set.
    Prepend {
        variable: &'static str,
        first: PathBuf,
        otherwise: Option<&'static str>,
    },
}

fn set(variable: &str, value: &str) -> Change {
    Change::Set(variable.into(), value.into())
}

/// The directory of a plug-in, if it is installed.
fn directory(prefix: &Path, plug_in: &str, host: &str, option: &str) -> Result<PathBuf> {
    let file = prefix.join("lib").join(plug_in);
    ensure!(
        file.exists(),
        "{} holds no plug-in for {host}; run `cargo xtask install --prefix DIR{option}` in Estafet's source, which builds \
         the plug-ins too, and use DIR/bin/estafet",
        prefix.display()
    );
    let directory = file.parent().expect("it is under the prefix");
    env::join_paths([directory]).with_context(|| format!("{} cannot be part of a search path", directory.display()))?;
    Ok(directory.into())
}

fn open_mpi(prefix: &Path, version: &str) -> Result<Vec<Change>> {
    let series = version.split('.').next().unwrap_or_default();
    let plug_in = format!("openmpi{series}/mca_pml_estafet.so");
    let host = format!("Open MPI {version}");
    let first = directory(prefix, &plug_in, &host, " --mpicc PATH")?;
    let path =
        Change::Prepend { variable: "OMPI_MCA_mca_base_component_path", first, otherwise: Some(DEFAULT_COMPONENTS) };
    let mut changes = vec![set("OMPI_MCA_pml", OURS), path];
    if series != "4" {
        // Its launcher would give PMIx that path too, and crashes on an empty value when it starts a remote daemon.
        changes.push(set("PMIX_MCA_mca_base_component_path", ":"));
        // It passes on only the variables that match.
        changes.push(set("PMIX_MCA_pmdl_ompi_include_envars", "OMPI_*,OPAL_*,ESTAFET_MCA_*,ESTAFET_PREFIX"));
    }
    Ok(changes)
}

/// `settings` are the host's own.
fn libfabric(prefix: &Path, host: &str, settings: &[(&str, &str)]) -> Result<Vec<Change>> {
    let first = directory(prefix, "libfabric/libestafet-fi.so", host, "")?;
    let ours = [set("FI_PROVIDER", OURS), Change::Prepend { variable: "FI_PROVIDER_PATH", first, otherwise: None }];
    Ok(ours.into_iter().chain(settings.iter().map(|(variable, value)| set(variable, value))).collect())
}

/// The changes that switch `launcher`'s MPI to Estafet.
pub fn changes(setup: &Setup, launcher: &OsStr) -> Result<Vec<Change>> {
    changes_for(setup, &Host::of(launcher)?)
}

/// The same for an MPI that is known.
pub fn changes_for(setup: &Setup, host: &Host) -> Result<Vec<Change>> {
    let prefix = std::path::absolute(&setup.prefix)?;
    let mut changes = match host {
        Host::OpenMpi(version) => open_mpi(&prefix, version)?,
        Host::Mpich => {
            let mut settings = vec![("MPIR_CVAR_CH4_NETMOD", "ofi")];
            settings.extend(setup.chooses_local_transport().then_some(("MPIR_CVAR_NOLOCAL", "1")));
            libfabric(&prefix, "MPICH", &settings)?
        }
        Host::Intel => {
            let fabrics = ("I_MPI_FABRICS", if setup.chooses_local_transport() { "ofi" } else { "shm:ofi" });
            // On Intel's processors its waits otherwise poll libfabric so rarely that a message takes 15 µs.
            let always_polls = ("I_MPI_SHM_SPIN_RATIO", "1");
            libfabric(&prefix, "Intel MPI", &[fabrics, ("I_MPI_OFI_PROVIDER", OURS), always_polls])?
        }
    };
    changes.insert(0, Change::Set(PREFIX_VARIABLE.into(), prefix.into()));
    changes.extend(setup.given.iter().map(|(name, text)| set(&format!("{ENV_PREFIX}{name}"), text)));
    Ok(changes)
}

/// Open MPI 5's launcher cannot load a plug-in that would make this check, as 4's does.
fn check_options(words: &[OsString]) -> Result<()> {
    for option in words.windows(3).filter(|it| ["--mca", "-mca", "--omca"].iter().any(|&flag| it[0] == flag)) {
        let pml = option[2].display();
        let advice = "remove it, or leave out `estafet exec`";
        ensure!(option[1] != "pml" || option[2] == OURS, "`--mca pml {pml}` conflicts with Estafet; {advice}");
    }
    Ok(())
}

/// Becomes `words`, with those changes. Anything but a launcher is taken to use the MPI of the `mpirun` on PATH.
pub fn exec(setup: &Setup, words: &[OsString]) -> Result<ExitCode> {
    let mut command = setup.command(words);
    let is_launcher = is_launcher(&words[0]);
    check_options(if is_launcher { words } else { &[] })?;
    for change in changes(setup, if is_launcher { &words[0] } else { "mpirun".as_ref() })? {
        match change {
            Change::Set(variable, value) => {
                let chosen = env::var(&variable).unwrap_or_default();
                ensure!(
                    value != OURS || ["", OURS].contains(&&chosen[..]),
                    "{variable}={chosen} conflicts with Estafet; unset it, or leave out `estafet exec`"
                );
                command.env(variable, value)
            }
            Change::Prepend { variable, first, otherwise } => {
                let rest = env::var_os(variable).filter(|list| !list.is_empty()).or(otherwise.map(Into::into));
                command.env(variable, Vec::from_iter([first.into()].into_iter().chain(rest)).join(OsStr::new(":")))
            }
        };
    }
    Err(command.exec()).with_context(|| format!("cannot run {:?}", words[0]))
}
