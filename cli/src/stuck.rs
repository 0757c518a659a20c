//! `estafet stuck`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use estafet_inspect::{Detail, Report, Survey, ask_all};

/// A rank that is running answers within milliseconds.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
/// The reports of 100,000 ranks take a few hundred megabytes.
const LONGEST_FILE: u64 = 4 << 30;
const FOREIGN: &str = "it is not what `estafet stuck --json` prints";
const WIDTH: usize = 110;

#[derive(clap::Args)]
pub struct Options {
    /// Show only the jobs that have one of these processes as a rank, or as their launcher
    #[arg(value_name = "PID")]
    pids: Vec<u32>,
    /// Show each rank by itself, with all that it has reported
    #[arg(long, conflicts_with = "json")]
    all: bool,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    /// Ask no rank, and put together what --json has printed on several hosts; a file may hold many such lines
    #[arg(long, value_name = "FILE", num_args = 1..)]
    merge: Vec<PathBuf>,
}

fn read(path: &Path) -> Result<Vec<Report>> {
    let file = File::open(path)?;
    let mut text = String::new();
    ensure!(file.metadata()?.len() <= LONGEST_FILE, "it is larger than the limit of 4 GiB");
    file.take(LONGEST_FILE).read_to_string(&mut text)?;
    let mut reports = Vec::new();
    for survey in serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter() {
        let survey: serde_json::Value = survey.context(FOREIGN)?;
        let version = survey["version"].as_u64().context(FOREIGN)?;
        ensure!(version <= Survey::VERSION.into(), "it has format version {version}; use a later Estafet");
        let Survey { jobs, .. } = serde_json::from_value(survey).context(FOREIGN)?;
        reports.extend(jobs.into_iter().flat_map(|job| job.ranks));
    }
    Ok(reports)
}

fn parent_of(pid: u32) -> Option<u32> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}

/// What to print.
pub fn stuck(Options { pids, all, json, merge }: &Options) -> Result<String> {
    let mut reports =
        if merge.is_empty() { ask_all(ANSWER_TIMEOUT).context("cannot ask the ranks")? } else { Vec::new() };
    for path in merge {
        reports.extend(read(path).with_context(|| format!("cannot read {}", path.display()))?);
    }
    let mut survey = Survey::new(reports);
    // The pids in a file are another host's.
    let lineage =
        |rank: &Report| std::iter::successors(Some(rank.pid), |&pid| parent_of(pid).filter(|_| merge.is_empty()));
    survey.jobs.retain(|job| pids.is_empty() || job.ranks.iter().flat_map(lineage).any(|pid| pids.contains(&pid)));
    if *json {
        return Ok(serde_json::to_string(&survey)? + "\n");
    }
    ensure!(merge.is_empty() || !survey.jobs.is_empty(), "those files hold no such job");
    ensure!(
        !survey.jobs.is_empty(),
        "found no {}rank on Estafet; run this as the job's user, on one of its hosts, and in its container if that has a \
         network of its own",
        if pids.is_empty() { "" } else { "such " }
    );
    let detail = if *all { Detail::Full } else { Detail::Grouped };
    let wrap = |text: &str| textwrap::fill(text, textwrap::Options::new(WIDTH).subsequent_indent("    "));
    let listings: Vec<_> = survey.jobs.iter().map(|job| job.listing(detail, wrap)).collect();
    // Names come from other processes and from files, and must not carry escape sequences to the terminal.
    Ok(listings.join("\n").replace(|c: char| c.is_control() && c != '\n', "?"))
}
