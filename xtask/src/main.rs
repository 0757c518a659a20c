//! `cargo xtask`: what Cargo alone cannot do.

mod apps;
mod arm;
mod bindings;
mod compare;
mod dist;
mod fuzz;
mod install;
mod machine;
mod packages;
mod shell;
mod suites;
mod test;
mod verbs;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

/// Installs and tests Estafet.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build the command, the C library and the plug-ins, and put them under a prefix
    Install {
        /// Where bin/, include/ and lib/ go
        #[arg(long, value_name = "DIR")]
        prefix: PathBuf,
        #[command(flatten)]
        open_mpi: install::Choice,
    },
    /// Make a tarball of such a prefix, and an archive of the source that builds offline, in target/dist
    Dist {
        #[command(flatten)]
        open_mpi: install::Choice,
        /// Then install from each, and by `cargo install --git`, and run jobs as an ordinary user; this needs root
        #[arg(long)]
        test: bool,
    },
    /// Install the system packages that are missing, then run every check and every quick test. Unless CI is set, it
    /// leaves out what this machine does not allow, and lists that
    Test,
    /// Only install those packages, and Estafet where the tests find it
    Prepare,
    /// Run the long suites from outside: mpi4py, MPICH's tests, and real applications
    Suites {
        /// Which of them [default: all]
        suites: Vec<suites::Suite>,
        /// What joins the ranks [default: each in turn]
        #[arg(long)]
        over: Vec<suites::Network>,
    },
    /// Run all tests of verbs, in a guest with Soft-RoCE
    Verbs {
        /// Only those whose names contain one of these
        filters: Vec<String>,
        /// The guest's kernel
        #[arg(long, default_values = verbs::KERNELS, value_parser = verbs::KERNELS)]
        kernel: Vec<String>,
    },
    /// Run random programs on the simulated cluster, about 200 a second
    Simulate {
        /// Their seeds
        #[arg(long, value_name = "FIRST..END", default_value = "0..60000")]
        seeds: String,
    },
    /// Keep a job of threads and mixed transports busy, and watch its memory and descriptors
    Soak {
        /// For how long
        #[arg(long, default_value_t = 20)]
        minutes: u32,
    },
    /// Run the C API, the provider and the plug-in under valgrind
    Valgrind,
    /// Run the tests under Slurm, which need root
    Slurm,
    /// Measure Estafet beside other MPIs, on a machine that does nothing else meanwhile
    Compare {
        /// Which tables [default: all]
        groups: Vec<compare::Group>,
        /// Which stacks [default: all]
        #[arg(long, value_delimiter = ',')]
        only: Vec<compare::Stack>,
        /// For about how long, each table
        #[arg(long, default_value_t = 120)]
        seconds: u64,
    },
    /// Time real applications beside ob1 and UCX, on a machine that does nothing else meanwhile
    Apps(apps::Options),
    /// Make the bindings to system libraries anew
    Bindings,
    /// Make the tables of Open MPI's layouts anew
    Layouts,
    /// Run MPI programs on Debian's builds of Open MPI and on conda-forge's
    Builds {
        /// Such as 4.1.6 or trixie [default: Debian's, and conda-forge's first and last of each layout]
        builds: Vec<String>,
    },
    /// Build for aarch64, and run the unit and shared-memory tests under qemu-user
    Arm,
    /// Fuzz the decoders of the handshake, of frames and of layouts
    Fuzz {
        /// For how long, each
        #[arg(long, default_value_t = 300)]
        seconds: u32,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Install { prefix, open_mpi } => install::install(&prefix, open_mpi),
        Task::Dist { open_mpi, test } => {
            test.then(test::prepare).transpose()?;
            dist::dist(open_mpi)?;
            test.then(test::archives).transpose().map(drop)
        }
        Task::Simulate { seeds } => test::simulate(&seeds),
        Task::Soak { minutes } => test::prepare().and_then(|()| test::soak(minutes)),
        Task::Valgrind => test::prepare().and_then(|()| test::valgrind()),
        Task::Prepare => test::prepare(),
        Task::Test => test::test(),
        Task::Suites { suites, over } => test::prepare().and_then(|()| suites::suites(&suites, &over)),
        Task::Verbs { filters, kernel } => {
            test::prepare()?;
            if filters.is_empty() {
                verbs::old_kernel()?;
            }
            kernel.iter().try_for_each(|kernel| verbs::verbs(kernel, &filters))
        }
        Task::Compare { groups, only, seconds } => {
            test::prepare().and_then(|()| compare::compare(&groups, &only, seconds))
        }
        Task::Apps(options) => test::prepare().and_then(|()| apps::apps(&options)),
        Task::Slurm => test::prepare().and_then(|()| test::slurm()),
        Task::Bindings => bindings::bindings(),
        Task::Layouts => install::layouts::regenerate(),
        Task::Builds { builds } => test::prepare().and_then(|()| test::builds(&builds)),
        Task::Arm => arm::arm(),
        Task::Fuzz { seconds } => fuzz::fuzz(seconds),
    }
}
