//! Results, and their files. Every later release must read each `FORMAT` that has been written.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use estafet_mca::Settings;
use serde::{Deserialize, Serialize};

use crate::output::read_text;

const FORMAT: u32 = 1;
pub const MOST_RUNS: usize = 64;

#[derive(Serialize, Deserialize)]
pub struct Results {
    format: u32,
    pub runs: Vec<Run>,
}

/// The benchmarks under one set of parameters.
#[derive(Serialize, Deserialize)]
pub struct Run {
    /// What a comparison calls it. If it is empty, that is the name of its file.
    pub label: String,
    pub version: String,
    pub machine: Machine,
    pub parameters: BTreeMap<String, String>,
    pub tables: Vec<Table>,
}

#[derive(Serialize, Deserialize)]
pub struct Machine {
    pub host: String,
    pub cpu: String,
    pub kernel: String,
}

#[derive(Serialize, Deserialize)]
pub struct Table {
    pub benchmark: String,
    pub processes: usize,
    pub rows: Vec<Row>,
}

/// Times are microseconds for one message, or one collective.
#[derive(Default, Serialize, Deserialize)]
pub struct Row {
    /// Bytes, or the depth of a queue.
    pub size: usize,
    pub repetitions: usize,
    /// The fastest rank's time, and the mean of all.
    pub t_min: f64,
    pub t_avg: f64,
    /// The slowest rank's, in each sample.
    pub t_max: Vec<f64>,
    pub percentiles: Option<Percentiles>,
    pub defects: Option<u64>,
}

/// Of single repetitions at rank 0.
#[derive(Default, Serialize, Deserialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
}

impl Percentiles {
    pub fn of(mut times: Vec<f64>) -> Self {
        times.sort_by(f64::total_cmp);
        let [p50, p90, p99] = [50, 90, 99].map(|percent| times[times.len() * percent / 100]);
        Self { p50, p90, p99 }
    }
}

pub fn median(mut numbers: Vec<f64>) -> f64 {
    numbers.sort_by(f64::total_cmp);
    numbers.get(numbers.len() / 2).copied().unwrap_or(0.0)
}

impl Row {
    pub fn time(&self) -> f64 {
        median(self.t_max.clone())
    }

    /// Half of the range of the middle half of the samples, in percent of their median.
    pub fn noise(&self) -> f64 {
        let mut times = self.t_max.clone();
        times.sort_by(f64::total_cmp);
        50.0 * (times[times.len() * 3 / 4] - times[times.len() / 4]) / self.time()
    }
}

impl Run {
    /// On this machine, with no tables yet.
    pub fn here(settings: &Settings) -> Self {
        let system = rustix::system::uname();
        let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let [host, kernel, architecture] =
            [system.nodename(), system.release(), system.machine()].map(|text| text.to_string_lossy().into_owned());
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        Self {
            label: String::new(),
            version: env!("CARGO_PKG_VERSION").into(),
            machine: Machine { host, cpu: model.map_or(architecture, |(_, name)| name.into()), kernel },
            parameters: settings.iter().map(|setting| (setting.spec.name.into(), setting.value.to_string())).collect(),
            tables: Vec::new(),
        }
    }
}

impl Results {
    pub fn of(runs: Vec<Run>) -> Self {
        Self { format: FORMAT, runs }
    }

    pub fn load(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Any {
            format: u32,
        }
        let text = read_text(path)?;
        let name = path.display();
        let foreign = || format!("{name} does not hold results that `estafet bench --json` has saved");
        let Any { format } = serde_json::from_str(&text).with_context(foreign)?;
        ensure!(format <= FORMAT, "{name} has format {format}, and this release reads up to {FORMAT}; use a later one");
        let mut results: Self = serde_json::from_str(&text).with_context(foreign)?;
        let mut rows = results.runs.iter().flat_map(|run| &run.tables).flat_map(|table| &table.rows);
        let is_timed = |row: &Row| !row.t_max.is_empty() && row.t_max.iter().all(|time| (1e-6..1e12).contains(time));
        ensure!(rows.all(is_timed), "{name} has a row without plausible times");
        for run in results.runs.iter_mut().filter(|run| run.label.is_empty()) {
            run.label = path.file_stem().unwrap_or_default().to_string_lossy().into();
        }
        Ok(results)
    }

    pub fn load_all(paths: &[PathBuf]) -> Result<Self> {
        let mut runs = Vec::new();
        for path in paths {
            runs.extend(Self::load(path)?.runs);
            ensure!(runs.len() <= MOST_RUNS, "at most {MOST_RUNS} runs can be compared");
        }
        Ok(Self::of(runs))
    }

    pub fn to_json(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }

    pub fn to_csv(&self) -> Result<String> {
        // A spreadsheet would take these for the start of a formula.
        let text =
            |it: &str| if it.starts_with(['=', '+', '-', '@', '\t', '\r']) { format!("'{it}") } else { it.into() };
        let mut sheet = csv::Writer::from_writer(Vec::new());
        let titles = "run benchmark processes size repetitions t_min t_max t_avg noise p50 p90 p99 defects";
        sheet.write_record(titles.split(' '))?;
        for (run, table) in self.runs.iter().flat_map(|run| run.tables.iter().map(move |table| (run, table))) {
            for row in &table.rows {
                let percentile = |of: fn(&Percentiles) -> f64| row.percentiles.as_ref().map(of);
                let percentiles = (percentile(|it| it.p50), percentile(|it| it.p90), percentile(|it| it.p99));
                let place = (text(&run.label), text(&table.benchmark), table.processes, row.size, row.repetitions);
                sheet.serialize((place, (row.t_min, row.time(), row.t_avg, row.noise()), percentiles, row.defects))?;
            }
        }
        Ok(String::from_utf8(sheet.into_inner()?)?)
    }
}
