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
    /// Estafet under `estafet profile`.
    Profiled,
}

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
    /// Time each case under `estafet profile` too, and keep its last profile in target/apps
    #[arg(long)]
    profile: bool,
}

fn directory() -> PathBuf {
    target().join("apps")
}

/// A profile gets that `name`.
fn launcher(stack: Stack, ranks: usize, name: &str) -> Result<Command> {
    let mut command = Command::new("timeout");
    command.current_dir(directory()).arg("300").envs([("OMP_NUM_THREADS", "1"), ("OPENBLAS_NUM_THREADS", "1")]);
    match stack {
        Stack::Estafet => command.arg(prefix().join("bin/estafet")).arg("exec"),
        Stack::Profiled => command.arg(prefix().join("bin/estafet")).args(["profile", "--output", name]),
        Stack::Ob1 | Stack::Ucx => &mut command,
    };
    command
        .args("mpirun.openmpi --allow-run-as-root --mca oob_tcp_if_include lo --mca btl_tcp_if_include lo".split(' '));
    match stack {
        Stack::Ob1 => command.args(["--mca", "pml", "ob1"]),
        Stack::Ucx => command
            .env("UCX_TLS", "self,sm")
            .args("--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any".split(' ')),
        Stack::Estafet | Stack::Profiled => &mut command,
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
    let name = format!("{application:?}-{size:?}-{ranks}").to_lowercase();
    let mut runs = [Stack::Ob1, Stack::Ucx, Stack::Estafet, Stack::Profiled].map(|stack| (stack, Vec::new()));
    let mut turns = Vec::from_iter(runs.iter_mut().filter(|(stack, _)| options.profile || *stack != Stack::Profiled));
    let mut expected = None;
    for _ in 0..options.rounds {
        for (stack, times) in &mut turns {
            let printed = output(launcher(*stack, ranks, &name)?.args(&words))?;
            let (seconds, result) = application.read(&printed, home)?;
            let expected = expected.get_or_insert_with(|| result.clone());
            ensure!(result == *expected, "{application:?} has given {result} in one run, and {expected} on ob1");
            times.push(seconds);
        }
        // Each stack takes its turn at going first.
        turns.rotate_left(1);
    }
    let [ob1, ucx, estafet, profiled] = runs.map(|(_, times)| times);
    let [ob1, ucx, estafet] = [ob1, ucx, estafet].map(median_and_spread);
    let cell = |(median, spread): (f64, f64)| format!(" {median:.3} ± {:.0}% |", 100.0 * spread);
    let compared = String::from_iter([ob1, ucx, estafet].map(cell));
    let profiled = if options.profile { cell(median_and_spread(profiled)) } else { String::new() };
    let gain = ob1.0.min(ucx.0) / estafet.0;
    Ok(format!("| {} | {ranks} |{compared} {gain:.2} |{profiled}", application.title(size)))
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
        let (column, rule) = if options.profile { (" Profiled |", "---|") } else { ("", "") };
        println!("\n{size:?}\n\n| Seconds | Ranks | ob1 | UCX | Estafet | Times as fast as the better |{column}");
        println!("|---|---|---|---|---|---|{rule}");
        for (&application, &ranks) in
            applications.iter().flat_map(|it| options.ranks.iter().map(move |ranks| (it, ranks)))
        {
            println!("{}", measure(application, size, ranks, options, &home)?);
        }
    }
    Ok(())
}
