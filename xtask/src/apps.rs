//! `cargo xtask apps`: packaged applications on ob1, UCX and Estafet in turn, all inside Debian's Open MPI.

mod cases;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
pub use cases::{Application, Size};
use clap::ValueEnum;

use crate::shell::{output, prefix, target};

#[derive(Clone, Copy, PartialEq)]
enum Stack {
    Ob1,
    Ucx,
    Estafet,
}

const STACKS: [Stack; 3] = [Stack::Ob1, Stack::Ucx, Stack::Estafet];

#[derive(clap::Args)]
pub struct Options {
    /// Which of them [default: all]
    applications: Vec<Application>,
    /// At which sizes [default: both]
    #[arg(long, value_delimiter = ',')]
    size: Vec<Size>,
    /// On how many ranks, each of which divides 8
    #[arg(long, value_delimiter = ',', default_value = "2,8")]
    ranks: Vec<usize>,
    /// How often each stack runs each case
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Take a profile of each case too, into target/apps
    #[arg(long)]
    profile: bool,
}

fn directory() -> PathBuf {
    target().join("apps")
}

/// `ours` are the words between `estafet` and the launcher.
fn launcher(stack: Stack, ranks: usize, ours: &[&str]) -> Result<Command> {
    let mut command = Command::new("timeout");
    command.current_dir(directory()).arg("300").envs([("OMP_NUM_THREADS", "1"), ("OPENBLAS_NUM_THREADS", "1")]);
    if stack == Stack::Estafet {
        command.arg(prefix().join("bin/estafet")).args(ours);
    }
    command
        .args("mpirun.openmpi --allow-run-as-root --mca oob_tcp_if_include lo --mca btl_tcp_if_include lo".split(' '));
    match stack {
        Stack::Ob1 => command.args(["--mca", "pml", "ob1"]),
        Stack::Ucx => command
            .env("UCX_TLS", "self,sm")
            .args("--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any".split(' ')),
        Stack::Estafet => &mut command,
    };
    // Open MPI then has its waiting ranks yield.
    let is_oversubscribed = ranks > std::thread::available_parallelism()?.get();
    command.args(if is_oversubscribed {
        &["--oversubscribe", "--bind-to", "none"][..]
    } else {
        &["--bind-to", "core"]
    });
    command.args(["-n", &ranks.to_string()]);
    Ok(command)
}

/// The median, and half of the range of the middle half as a share of that.
fn median_and_spread(mut times: Vec<f64>) -> (f64, f64) {
    times.sort_by(f64::total_cmp);
    let [low, median, high] = [1, 2, 3].map(|quarter| times[times.len() * quarter / 4]);
    (median, (high - low) / 2.0 / median)
}

/// One row of the table.
fn measure(application: Application, size: Size, ranks: usize, options: &Options, home: &Path) -> Result<String> {
    let words = application.prepare_case(size, ranks, home)?;
    let run = |stack, ours: &[&str]| application.read(&output(launcher(stack, ranks, ours)?.args(&words))?, home);
    let mut times = STACKS.map(|_| Vec::new());
    let mut expected = None;
    for round in 0..usize::from(options.rounds) {
        // Each stack takes its turn at going first.
        for at in (0..STACKS.len()).map(|step| (round + step) % STACKS.len()) {
            let (seconds, result) = run(STACKS[at], &["exec"])?;
            let expected = expected.get_or_insert_with(|| result.clone());
            ensure!(result == *expected, "{application:?} has given {result} in one run, and {expected} on ob1");
            times[at].push(seconds);
        }
    }
    if options.profile {
        run(Stack::Estafet, &["profile", "--output", &format!("{application:?}-{size:?}-{ranks}").to_lowercase()])?;
    }
    let figures @ [ob1, ucx, ours] = times.map(median_and_spread);
    let cells = String::from_iter(figures.map(|(median, spread)| format!(" {median:.3} ± {:.0}% |", 100.0 * spread)));
    Ok(format!("| {} | {ranks} |{cells} {:.2} |", application.title(size), ob1.0.min(ucx.0) / ours.0))
}

/// Prints a table in Markdown for each size.
pub fn apps(options: &Options) -> Result<()> {
    ensure!(options.ranks.iter().all(|ranks| [2, 4, 8].contains(ranks)), "the cases are made for 2, 4 or 8 ranks");
    let home = directory();
    std::fs::create_dir_all(&home)?;
    let applications =
        if options.applications.is_empty() { Application::value_variants() } else { &options.applications };
    applications.iter().try_for_each(|application| application.build(&home))?;
    for &size in if options.size.is_empty() { Size::value_variants() } else { &options.size } {
        println!(
            "\n{size:?}\n\n| Seconds | Ranks | ob1 | UCX | Estafet | Times as fast as the better |\n|---|---|---|---|---|---|"
        );
        for (&application, &ranks) in
            applications.iter().flat_map(|it| options.ranks.iter().map(move |ranks| (it, ranks)))
        {
            println!("{}", measure(application, size, ranks, options, &home)?);
        }
    }
    Ok(())
}
