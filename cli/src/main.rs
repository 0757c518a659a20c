//! The `estafet` command.

mod bench;
mod binding;
mod doctor;
mod info;
mod layouts;
mod mpi;
mod mpir;
mod output;
mod profile;
mod run;
mod setup;
mod shell;
mod stuck;
mod switch;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use setup::{Params, Setup};

const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (commit ", env!("ESTAFET_COMMIT"), ")");

/// The layer under MPI that moves messages
///
/// Estafet carries the messages of unmodified programs under Open MPI, MPICH and Intel MPI, over shared memory, TCP,
/// verbs and libfabric. Start with `estafet doctor`, and then put `estafet exec` before your mpirun.
///
/// Parameters come from --mca, then from variables ESTAFET_MCA_<name>, then from ~/.estafet/mca-params.conf, and then
/// from PREFIX/etc/estafet-mca-params.conf.
#[derive(Parser)]
#[command(name = "estafet", version = VERSION)]
struct Cli {
    #[command(flatten)]
    params: Params,
    #[command(subcommand)]
    action: Action,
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
    /// Run a job as `exec` does, and then show where its time in MPI has gone
    Profile {
        #[command(flatten)]
        params: Params,
        #[command(flatten)]
        options: profile::Options,
    },
    /// Print the settings that `exec` makes, for a shell or a modulefile
    Env {
        /// The syntax to print
        #[arg(long, value_enum, default_value_t)]
        format: shell::Format,
        /// The launcher of the MPI to switch
        #[arg(long, default_value = "mpirun")]
        launcher: OsString,
        #[command(flatten)]
        params: Params,
    },
    /// Start a program that uses Estafet's own API as a job on this machine
    Run {
        /// The number of ranks
        #[arg(short = 'n', long = "np", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=run::MOST_RANKS))]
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
    /// Run benchmarks like IMB-MPI1's, here or under a launcher; tune parameters, or compare saved results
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
        #[command(flatten)]
        options: info::Options,
    },
    /// Say who waits for whom, and why, in your jobs on this machine, without disturbing them
    Stuck(stuck::Options),
    /// Check this host's limits, devices and MPIs, or under a launcher the links between hosts, and say what to fix
    Doctor {
        #[command(flatten)]
        params: Params,
        #[command(flatten)]
        options: doctor::Options,
    },
    /// Write the manual pages and the shells' completions into a directory
    #[command(hide = true)]
    Manual { directory: PathBuf },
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
        Action::Profile { params, options } => profile::profile(&Setup::new([&early, &params])?, &options),
        Action::Env { format, launcher, params } => {
            let setup = Setup::new([&early, &params])?;
            let host = mpi::Host::of(&launcher)?;
            print(&format.script(&switch::changes(&setup, &host)?, &setup.prefix, &host)?)
        }
        Action::Run { ranks, bind_to, hold, program } => {
            let setup = Setup::for_any_btl([&early, &program.params])?;
            run::run(&setup, run::Shape { size: ranks.into(), binding: bind_to, hold }, &program.command)
        }
        Action::Bench { options, params } => bench::bench(&Setup::new([&early, &params])?, &options),
        Action::Info { params, options } => print(&info::listing(&Setup::with_open_mpi([&early, &params])?, &options)?),
        Action::Stuck(options) => print(&stuck::stuck(&options)?),
        Action::Doctor { params, options } => doctor::doctor(&Setup::new([&early, &params])?, &options),
        Action::Manual { directory } => {
            for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
                clap_complete::generate_to(shell, &mut Cli::command(), "estafet", &directory)?;
            }
            Ok(clap_mangen::generate_to(Cli::command(), directory).map(|()| ExitCode::SUCCESS)?)
        }
    }
}

fn main() -> ExitCode {
    act(Cli::parse_from(bench::with_long_flags(std::env::args_os().collect()))).unwrap_or_else(|error| {
        // One write, since every rank of `bench` or `doctor` may fail at once.
        let _ = std::io::stderr().write_all(format!("estafet: {error:#}\n").as_bytes());
        ExitCode::FAILURE
    })
}
