//! The parameters on the command line, and what they come to.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use estafet_engine::{BTL, all_params, load_settings, open_mpi};
use estafet_mca::{Assignment, ENV_PREFIX, Level, PREFIX_VARIABLE, Settings, Sources};

#[derive(clap::Args, Default)]
pub struct Params {
    /// Set a parameter; `estafet info` lists them
    #[arg(long, num_args = 2, value_names = ["NAME", "VALUE"], allow_hyphen_values = true)]
    mca: Vec<String>,
}

impl Params {
    fn pairs(params: [&Self; 2]) -> Vec<(String, String)> {
        let pairs = params.into_iter().flat_map(|params| params.mca.as_chunks().0);
        pairs.map(|[name, text]| (name.to_ascii_lowercase(), text.clone())).collect()
    }
}

/// The parameters as the processes that we start will see them.
pub struct Setup {
    pub prefix: PathBuf,
    pub given: Vec<(String, String)>,
    pub settings: Settings,
}

impl Setup {
    pub fn new(params: [&Params; 2]) -> Result<Self> {
        Self::given(Params::pairs(params))
    }

    /// As a rank under Open MPI sees them, with the `OMPI_MCA_*` variables.
    pub fn with_open_mpi(params: [&Params; 2]) -> Result<Self> {
        Self::load(Params::pairs(params), |sources| {
            let mut sources = sources.clone();
            open_mpi::add_environment(&mut sources);
            Ok(load_settings(&sources)?)
        })
    }

    /// For a program that may bring transports of its own, whose names only its ranks can check.
    pub fn for_any_btl(params: [&Params; 2]) -> Result<Self> {
        let specs = || Vec::from_iter(all_params().into_iter().filter(|spec| spec.name != "btl"));
        Self::load(Params::pairs(params), |sources| Ok(Settings::load(&specs(), sources)?))
    }

    /// The same with more `--mca`, each of which must name a parameter.
    pub fn with_all(&self, more: &[(String, String)]) -> Result<Self> {
        let more = Vec::from_iter(more.iter().map(|(name, text)| (name.to_ascii_lowercase(), text.clone())));
        let setup = Self::given([&self.given[..], &more].concat())?;
        let is_known = |(name, _): &(String, String)| setup.settings.iter().any(|setting| setting.spec.name == name);
        ensure!(more.iter().all(is_known), "{}", setup.settings.warnings().join("; "));
        Ok(setup)
    }

    fn given(given: Vec<(String, String)>) -> Result<Self> {
        Self::load(given, |sources| Ok(load_settings(sources)?))
    }

    fn load(given: Vec<(String, String)>, load: impl FnOnce(&Sources) -> Result<Settings>) -> Result<Self> {
        let mut sources = Sources::from_environment();
        sources
            .assignments
            .extend(given.iter().map(|(name, text)| Assignment::new(name, text, Level::CommandLine, "--mca")));
        // A shell that another installation has switched must not make us load that installation's plug-in.
        let prefix = sources.prefix.insert(own_prefix()?).clone();
        Ok(Self { prefix, given, settings: load(&sources)? })
    }

    /// For joining a job with every `--mca`.
    pub fn builder(&self) -> estafet::Builder {
        self.given.iter().fold(estafet::Builder::default(), |builder, (name, text)| builder.param(name, text))
    }

    /// Whether the `btl` parameter allows that transport.
    pub fn allows(&self, transport: &str) -> bool {
        self.settings.get(&BTL).allows(transport)
    }

    /// Whether `btl` names transports or rules out shared memory. Otherwise MPICH and Intel MPI keep their own shared
    /// memory, which is as fast as the provider's and has their collectives on top.
    pub fn chooses_local_transport(&self) -> bool {
        !self.settings.get(&BTL).required().is_empty() || !self.allows("sm")
    }

    /// A command whose environment carries the prefix and every `--mca`.
    pub fn command(&self, words: &[OsString]) -> Command {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).env(PREFIX_VARIABLE, &self.prefix);
        command.envs(self.given.iter().map(|(name, text)| (format!("{ENV_PREFIX}{name}"), text)));
        command
    }
}

/// This program is `PREFIX/bin/estafet`.
fn own_prefix() -> Result<PathBuf> {
    let program = std::env::current_exe().context("cannot find this program's own path")?;
    Ok(program.ancestors().nth(2).unwrap_or(Path::new("/")).into())
}
