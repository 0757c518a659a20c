//! What makes an MPI load Estafet, and `estafet exec`.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use estafet_mca::{ENV_PREFIX, PREFIX_VARIABLE};

use crate::mpi::{Host, Kind, is_launcher};
use crate::shell::{Change, quote};
use crate::{Setup, layouts};

const OURS: &str = "estafet";
/// Open MPI's names for its own directory and the user's, which setting the path would replace.
const DEFAULT_COMPONENTS: &str = "SYSTEM_DEFAULT:USER_DEFAULT";

fn set(variable: &str, value: &str) -> Change {
    Change::Set(variable.into(), value.into())
}

/// The command that installs the plug-ins under `prefix`, and adds one for the Open MPI whose programs are in `bin`.
pub fn install_command(prefix: &Path, bin: Option<&Path>) -> String {
    let word = |path: &Path| quote(path).unwrap_or("PATH".into());
    // Debian's plain `mpicc` may be another MPI's.
    let mpicc = bin.map(|bin| Some(bin.join("mpicc.openmpi")).filter(|it| it.exists()).unwrap_or(bin.join("mpicc")));
    let mpicc = mpicc.map(|path| format!(" --mpicc {}", word(&path))).unwrap_or_default();
    let command = format!("cargo xtask install --prefix {}{mpicc}", word(prefix));
    // `cargo install --git` keeps its checkout.
    match Path::new(env!("CARGO_MANIFEST_DIR")).parent().filter(|source| source.join("xtask").exists()) {
        Some(source) => format!("`cd {} && {command}`", word(source)),
        None => format!("`{command}` in Estafet's source"),
    }
}

fn searchable(directory: PathBuf) -> Result<PathBuf> {
    env::join_paths([&directory])
        .with_context(|| format!("{} cannot be part of a search path", directory.display()))?;
    Ok(directory)
}

fn open_mpi(prefix: &Path, host: &Host, version: &str) -> Result<Vec<Change>> {
    let first = searchable(layouts::choose(prefix, host, version)?)?;
    let path =
        Change::Prepend { variable: "OMPI_MCA_mca_base_component_path", first, otherwise: Some(DEFAULT_COMPONENTS) };
    let mut changes = vec![set("OMPI_MCA_pml", OURS), path];
    if !version.starts_with('4') {
        // Its launcher would give PMIx that path too, and crashes on an empty value when it starts a remote daemon.
        changes.push(set("PMIX_MCA_mca_base_component_path", ":"));
        // It passes on only the variables that match.
        changes.push(set("PMIX_MCA_pmdl_ompi_include_envars", "OMPI_*,OPAL_*,ESTAFET_MCA_*,ESTAFET_PREFIX"));
    }
    Ok(changes)
}

/// `settings` are the host's own.
fn libfabric(prefix: &Path, host: &Host, settings: &[(&str, &str)]) -> Result<Vec<Change>> {
    let first = searchable(prefix.join("lib/libfabric"))?;
    let is_installed = first.join("libestafet-fi.so").exists();
    ensure!(is_installed, "{} holds no plug-in for {host}; run {}", prefix.display(), install_command(prefix, None));
    let ours = [set("FI_PROVIDER", OURS), Change::Prepend { variable: "FI_PROVIDER_PATH", first, otherwise: None }];
    Ok(ours.into_iter().chain(settings.iter().map(|(variable, value)| set(variable, value))).collect())
}

/// The changes that switch `host` to Estafet.
pub fn changes(setup: &Setup, host: &Host) -> Result<Vec<Change>> {
    let prefix = std::path::absolute(&setup.prefix)?;
    let mut changes = match &host.kind {
        Kind::OpenMpi(version) => open_mpi(&prefix, host, version)?,
        Kind::Mpich => {
            let mut settings = vec![("MPIR_CVAR_CH4_NETMOD", "ofi")];
            settings.extend(setup.chooses_local_transport().then_some(("MPIR_CVAR_NOLOCAL", "1")));
            libfabric(&prefix, host, &settings)?
        }
        Kind::Intel => {
            let fabrics = ("I_MPI_FABRICS", if setup.chooses_local_transport() { "ofi" } else { "shm:ofi" });
            // On Intel's processors its waits otherwise poll libfabric so rarely that a message takes 15 µs.
            let always_polls = ("I_MPI_SHM_SPIN_RATIO", "1");
            libfabric(&prefix, host, &[fabrics, ("I_MPI_OFI_PROVIDER", OURS), always_polls])?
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

/// `words`, with those changes. Anything but a launcher is taken to use the MPI of the `mpirun` on PATH.
pub fn command(setup: &Setup, words: &[OsString]) -> Result<Command> {
    let mut command = setup.command(words);
    // With this, the launcher of Open MPI 4.1 refuses another PML, even inside a script.
    command.env("ESTAFET_REQUIRED", "1");
    let is_launcher = is_launcher(&words[0]);
    check_options(if is_launcher { words } else { &[] })?;
    for change in changes(setup, &Host::of(if is_launcher { &words[0] } else { "mpirun".as_ref() })?)? {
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
    Ok(command)
}

/// Becomes that command.
pub fn exec(setup: &Setup, words: &[OsString]) -> Result<ExitCode> {
    Err(command(setup, words)?.exec()).with_context(|| format!("cannot run {:?}", words[0]))
}
