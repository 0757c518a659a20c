//! The `estafet` command.

mod bench;
mod binding;
mod info;
mod mpi;
mod mpir;
mod run;
mod shell;
mod switch;

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, Subcommand};
use estafet::engine::{all_params, load_settings};
use estafet_mca::{Assignment, ENV_PREFIX, Level, PREFIX_VARIABLE, Settings, Sources};

/// The layer under MPI that moves messages.
#[derive(Parser)]
#[command(name = "estafet", version)]
struct Cli {
    #[command(flatten)]
    params: Params,
    #[command(subcommand)]
    action: Action,
}

#[derive(Args)]
struct Params {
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

#[derive(Args)]
struct Program {
    #[command(flatten)]
    params: Params,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Subcommand)]
enum Action {
    /// Run an MPI launcher, such as mpirun, with Estafet in place of its MPI's own transport
    Exec(Program),
    /// Print the settings that `exec` makes, for a shell or a modulefile
    Env {
        /// The syntax to print
        #[arg(long, value_enum, default_value_t)]
        format: shell::Format,
        /// The launcher of the MPI to switch
        #[arg(long, default_value = "mpirun")]
        launcher: OsString,
    },
    /// Start a program that uses Estafet's own API as a job on this machine
    Run {
        /// The number of ranks
        #[arg(short = 'n', long = "np", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
        ranks: u16,
        /// What each rank may run on
        #[arg(long, value_enum, default_value_t)]
        bind_to: binding::Binding,
        /// Stop the ranks as they start Estafet, print their pids for a debugger, and go on at SIGUSR1
        #[arg(long)]
        hold: bool,
        #[command(flatten)]
        program: Program,
    },
    /// Run benchmarks like IMB-MPI1's, here or under a launcher; tune a parameter, or compare saved results
    Bench {
        #[command(flatten)]
        options: Box<bench::Options>,
        #[command(flatten)]
        params: Params,
    },
    /// List the parameters, their values, and where each value came from
    Info {
        #[command(flatten)]
        params: Params,
        /// List only the parameters whose names contain this
        name: Option<String>,
    },
}

/// The parameters as the processes that we start will see them.
struct Setup {
    prefix: PathBuf,
    given: Vec<(String, String)>,
    settings: Settings,
}

impl Setup {
    fn new(params: [&Params; 2]) -> Result<Self> {
        Self::given(Params::pairs(params))
    }

    /// The same with one more `--mca`, which must name a parameter.
    fn with(&self, name: &str, text: &str) -> Result<Self> {
        let name = name.to_ascii_lowercase();
        let setup = Self::given([&self.given[..], &[(name.clone(), text.into())]].concat())?;
        let is_known = setup.settings.iter().any(|setting| setting.spec.name == name);
        ensure!(is_known, "{}", setup.settings.warnings().join("; "));
        Ok(setup)
    }

    fn given(given: Vec<(String, String)>) -> Result<Self> {
        Self::load(given, |sources| Ok(load_settings(sources)?))
    }

    fn load(given: Vec<(String, String)>, load: fn(&Sources) -> Result<Settings>) -> Result<Self> {
        let mut sources = Sources::from_environment();
        sources
            .assignments
            .extend(given.iter().map(|(name, text)| Assignment::new(name, text, Level::CommandLine, "--mca")));
        // A shell that another installation has switched must not lend us its plug-in.
        let prefix = sources.prefix.insert(own_prefix()?).clone();
        Ok(Self { prefix, given, settings: load(&sources)? })
    }

    /// A command whose environment carries the prefix and every `--mca`.
    fn command(&self, words: &[OsString]) -> Command {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).env(PREFIX_VARIABLE, &self.prefix);
        command.envs(self.given.iter().map(|(name, text)| (format!("{ENV_PREFIX}{name}"), text)));
        command
    }
}

/// A program may bring transports of its own, so only its ranks can check their names.
fn load_settings_but_btl(sources: &Sources) -> Result<Settings> {
    Ok(Settings::load(&Vec::from_iter(all_params().into_iter().filter(|spec| spec.name != "btl")), sources)?)
}

/// This program is `PREFIX/bin/estafet`.
fn own_prefix() -> Result<PathBuf> {
    let program = std::env::current_exe().context("cannot find this program's own path")?;
    Ok(program.ancestors().nth(2).unwrap_or(Path::new("/")).into())
}

/// A reader that has seen enough, such as `head`, is no error.
fn print(text: &str) -> Result<ExitCode> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error).context("cannot write the output"),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn act(Cli { params: early, action }: Cli) -> Result<ExitCode> {
    match action {
        Action::Exec(program) => switch::exec(&Setup::new([&early, &program.params])?, &program.command),
        Action::Env { format, launcher } => {
            print(&format.script(&switch::changes(&Setup::new([&early, &Params { mca: Vec::new() }])?, &launcher)?)?)
        }
        Action::Run { ranks, bind_to, hold, program } => {
            let setup = Setup::load(Params::pairs([&early, &program.params]), load_settings_but_btl)?;
            run::run(&setup, run::Shape { size: ranks.into(), binding: bind_to, hold }, &program.command)
        }
        Action::Bench { options, params } => bench::bench(&Setup::new([&early, &params])?, &options),
        Action::Info { params, name } => {
            print(&info::listing(&Setup::new([&early, &params])?.settings, name.as_deref())?)
        }
    }
}

fn main() -> ExitCode {
    act(Cli::parse_from(bench::with_long_flags(std::env::args_os().collect()))).unwrap_or_else(|error| {
        eprintln!("estafet: {error:#}");
        ExitCode::FAILURE
    })
}
