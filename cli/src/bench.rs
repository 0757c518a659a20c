//! `estafet bench`: IMB-MPI1 and the main part of IMB-RMA on the Rust API, with their names, flags and columns.
//!
//! | Module | Its job |
//! |---|---|
//! | `options` | The command line |
//! | `patterns`, `traffic` | The benchmarks, and the messages and checks of the point-to-point ones |
//! | `collectives`, `one_sided`, `pool` | The others; the buffers of all |
//! | `measure` | One job's ranks: repetitions, timings and progress |
//! | `sweep`, `relaunch`, `tuning` | Several jobs in turn, with parameters varied, and which values win |
//! | `results` | What is saved |
//! | `imb`, `comparison`, `plot` | What is shown |

mod collectives;
mod comparison;
mod imb;
mod measure;
mod one_sided;
mod options;
mod patterns;
mod plot;
mod pool;
mod relaunch;
mod results;
mod sweep;
mod traffic;
mod tuning;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use estafet_bootstrap::{apparent_place, is_launched};
use indicatif::{ProgressBar, ProgressStyle};
pub use options::{Options, with_long_flags};
use results::Results;

use crate::binding::Binding;
use crate::run::{Shape, run};
use crate::{Setup, print};

/// Compares saved results, or starts ranks, which come back here.
pub fn bench(setup: &Setup, options: &Options) -> Result<ExitCode> {
    let is_rank = options.compare.is_empty() && is_launched(&setup.settings);
    if !is_rank || apparent_place().is_some_and(|(rank, _)| rank == 0) {
        options.check_files()?;
    }
    if options.compare.is_empty() {
        options.lengths()?;
        if !is_rank && options.sweep.is_empty() {
            return launch(setup, options, &[]);
        }
    }
    let files = options.open_files()?;
    if !options.compare.is_empty() {
        let results = Results::load_all(&options.compare)?;
        print(&comparison::tables(&results))?;
        files.save(&results)?;
    } else if options.sweep.is_empty() || options.report_to.is_some() {
        let results = measure::job(setup, options, setup.builder().init()?, options.report_to.is_none())?;
        results.map_or(Ok(()), |results| files.save(&results))?;
    } else {
        return sweep::sweep(setup, options, &files, is_rank);
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs this very command as a job, with `more` arguments.
fn launch(setup: &Setup, options: &Options, more: &[OsString]) -> Result<ExitCode> {
    let mut words: Vec<_> = std::env::args_os().collect();
    let end = words.iter().position(|word| word == "--").unwrap_or(words.len());
    words[0] = std::env::current_exe()?.into();
    let shape = Shape { size: options.ranks.into(), binding: Binding::Core, hold: false };
    run(setup, shape, &[&words[..end], more, &words[end..]].concat())
}

/// It shows only on a terminal.
fn progress_bar(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {eta:>4} {msg}").expect("the template is sound");
    ProgressBar::new(steps as u64).with_style(style)
}
