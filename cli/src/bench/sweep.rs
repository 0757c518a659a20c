//! One parameter's values, a job for each. They take turns, so that a machine's drift falls on all alike.

use std::process::ExitCode;

use anyhow::Result;

use super::results::{Results, Run};
use super::{Options, launch, progress_bar};
use crate::Setup;

/// `None` if a job has failed, and has said why.
pub fn sweep(setup: &Setup, options: &Options) -> Result<Option<Results>> {
    let (name, values) = options.sweep.split_first().expect("it takes two words or more");
    let setups: Vec<_> = values.iter().map(|value| setup.with(name, value)).collect::<Result<_>>()?;
    options.lengths()?;
    let report = tempfile::NamedTempFile::new()?;
    let bar = progress_bar(values.len() * usize::from(options.rounds));
    let mut runs: Vec<Run> = Vec::new();
    for (index, value) in (0..options.rounds).flat_map(|_| values.iter().enumerate()) {
        let label = format!("{name}={value}");
        bar.set_message(label.clone());
        let more = ["--report-to".into(), report.path().into(), "--mca".into(), name.into(), value.into()];
        if launch(&setups[index], options, &more)? != ExitCode::SUCCESS {
            return Ok(None);
        }
        for run in Results::load(report.path())?.runs {
            match runs.get_mut(index) {
                Some(first) => add_samples(first, run),
                None => runs.push(Run { label: label.clone(), ..run }),
            }
        }
        bar.inc(1);
    }
    bar.finish_and_clear();
    Ok(Some(Results::of(runs)))
}

/// The other times become means over the rounds.
fn add_samples(first: &mut Run, later: Run) {
    let rows = first.tables.iter_mut().flat_map(|table| &mut table.rows);
    for (row, later) in rows.zip(later.tables.into_iter().flat_map(|table| table.rows)) {
        row.t_max.extend(&later.t_max);
        let weight = later.t_max.len() as f64 / row.t_max.len() as f64;
        let blend = |mean: &mut f64, time: f64| *mean += weight * (time - *mean);
        blend(&mut row.t_min, later.t_min);
        blend(&mut row.t_avg, later.t_avg);
        if let Some((means, times)) = row.percentiles.as_mut().zip(later.percentiles) {
            blend(&mut means.p50, times.p50);
            blend(&mut means.p90, times.p90);
            blend(&mut means.p99, times.p99);
        }
    }
}
