//! Combinations of parameters' values, a job for each. They take turns, so that a machine's drift falls on all alike.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use estafet_engine::all_params;
use indicatif::ProgressBar;

use super::options::Files;
use super::relaunch::Relaunch;
use super::results::{MOST_RUNS, Results, Run};
use super::tuning::{self, Candidate, FEWEST_ROUNDS};
use super::{Options, comparison, launch, measure, progress_bar};
use crate::{Setup, print};

/// Parameters, each with a text.
type Combination = Vec<(String, String)>;

/// `words` are a parameter's name and its values, for one parameter after another.
fn combinations(words: &[String]) -> Result<Vec<Combination>> {
    let params = all_params();
    let is_name = |word: &String| params.iter().any(|spec| spec.name.eq_ignore_ascii_case(word));
    let mut all = vec![Combination::new()];
    for group in words.chunk_by(|_, next| !is_name(next)) {
        let (name, values) = group.split_first().expect("a chunk is not empty");
        ensure!(!values.is_empty(), "--sweep has no values for {name}");
        ensure!(all.len() * values.len() < MOST_RUNS, "a sweep must have fewer than {MOST_RUNS} combinations");
        let extend = |start: Combination| {
            values.iter().map(move |value| [&start[..], &[(name.clone(), value.clone())]].concat())
        };
        all = all.into_iter().flat_map(extend).collect();
    }
    Ok(all)
}

fn label(combination: &Combination) -> String {
    let parts = Vec::from_iter(combination.iter().map(|(name, text)| format!("{name}={text}")));
    if parts.is_empty() { "the present values".into() } else { parts.join(" ") }
}

/// Runs one job on this machine. `None` if that has failed, and has said why.
fn start_job(setup: &Setup, options: &Options, combination: &Combination) -> Result<Option<Results>> {
    let report = tempfile::NamedTempFile::new()?;
    let mut more: Vec<OsString> = vec!["--report-to".into(), report.path().into()];
    more.extend(combination.iter().flat_map(|(name, text)| ["--mca", name, text].map(Into::into)));
    (launch(setup, options, &more)? == ExitCode::SUCCESS).then(|| Results::load(report.path())).transpose()
}

/// What `combination`, which gives `tried`, changes in `setup`.
fn changes(setup: &Setup, tried: &Setup, combination: &Combination) -> Combination {
    let value = |setup: &Setup, name: &str| {
        setup
            .settings
            .iter()
            .find(|setting| setting.spec.name.eq_ignore_ascii_case(name))
            .map(|it| it.value.to_string())
    };
    combination.iter().filter(|(name, _)| value(setup, name) != value(tried, name)).cloned().collect()
}

/// If this process `is_rank` of a launcher's job, the ranks of that run each job among themselves.
pub fn sweep(setup: &Setup, options: &Options, files: &Files<'_>, is_rank: bool) -> Result<ExitCode> {
    let mut combinations = combinations(&options.sweep)?;
    if options.save_best.is_some() {
        ensure!(
            options.rounds >= FEWEST_ROUNDS,
            "--save-best needs at least {FEWEST_ROUNDS} --rounds to tell the noise"
        );
        combinations.insert(0, Combination::new());
    }
    let setups: Vec<_> = combinations.iter().map(|combination| setup.with_all(combination)).collect::<Result<_>>()?;
    let outer = is_rank.then(|| setup.builder().init()).transpose()?;
    let is_shown = outer.as_ref().is_none_or(|world| world.rank() == 0);
    let turns = combinations.len() * usize::from(options.rounds);
    let bar = if is_shown { progress_bar(turns) } else { ProgressBar::hidden() };
    let mut runs: Vec<Run> = Vec::new();
    let mut candidates: Vec<Candidate> = Vec::new();
    for turn in 0..turns {
        let index = turn % combinations.len();
        let (combination, tried) = (&combinations[index], &setups[index]);
        bar.set_message(label(combination));
        let results = match &outer {
            Some(outer) => {
                measure::job(tried, options, tried.builder().launcher(Relaunch::new(outer, turn)).init()?, false)?
            }
            None => match start_job(tried, options, combination)? {
                None => return Ok(ExitCode::FAILURE),
                results => results,
            },
        };
        for run in results.into_iter().flat_map(|results| results.runs) {
            let time = tuning::mean_time(&run);
            if let Some(first) = runs.get_mut(index) {
                add_samples(first, run);
                candidates[index].times.push(time);
            } else {
                runs.push(Run { label: label(combination), ..run });
                candidates.push(Candidate { changes: changes(setup, tried, combination), times: vec![time] });
            }
        }
        bar.inc(1);
    }
    bar.finish_and_clear();
    outer.map(|outer| outer.close()).transpose()?;
    if is_shown {
        let results = Results::of(runs);
        print(&comparison::tables(&results))?;
        files.save(&results)?;
        files.write(&options.save_best, || Ok(tuning::parameter_file(&candidates)))?;
    }
    Ok(ExitCode::SUCCESS)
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
