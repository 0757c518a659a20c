//! The command line.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};

use super::patterns::Benchmark;
use super::results::Results;
use crate::output::{self, read_text};

const IMB_FLAGS: [&str; 6] = ["-npmin", "-msglog", "-msglen", "-iter", "-time", "-off_cache"];
/// Those that we do not have are refused by their whole names.
const OTHER_IMB_FLAGS: [&str; 9] =
    ["-include", "-exclude", "-input", "-mem", "-multi", "-map", "-iter_policy", "-root_shift", "-sync"];
const LONGEST_LOG2: u32 = 30;
const MOST_LENGTHS: usize = 10_000;

/// The flags that IMB has may start with one dash, as they do there.
#[derive(Args)]
pub struct Options {
    /// Which to run [default: all but the one-sided ones]
    #[arg(ignore_case = true)]
    pub benchmarks: Vec<Benchmark>,
    /// Run all the one-sided ones instead
    #[arg(long, conflicts_with = "benchmarks")]
    pub rma: bool,
    /// The number of ranks
    #[arg(short = 'n', long = "np", value_name = "N", default_value_t = 2, value_parser = value_parser!(u16).range(2..=crate::run::MOST_RANKS))]
    pub ranks: u16,
    /// The fewest ranks to use; the number is doubled until it is all of them
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u16).range(1..))]
    pub npmin: u16,
    /// The lengths: 0, and the powers of two with these exponents
    #[arg(long, value_name = "[MIN:]MAX", default_value = "0:22", value_parser = exponents)]
    msglog: (u32, u32),
    /// A file with the lengths, one on each line
    #[arg(long, value_name = "FILE", conflicts_with = "msglog")]
    msglen: Option<PathBuf>,
    /// The most repetitions, and the most MiB that they may move
    #[arg(long, value_name = "N[,MIB]", default_value = "1000,40", value_parser = repetitions)]
    pub iter: (usize, usize),
    /// The most seconds for each length
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = positive)]
    pub time: f64,
    /// Go through enough buffers to miss a cache of this size; -1 means 32
    #[arg(long = "off_cache", value_name = "MIB[,LINE]", allow_hyphen_values = true, value_parser = cache)]
    pub off_cache: Option<(usize, usize)>,
    /// Verify every byte, and count the wrong ones; the times then include that
    #[arg(long)]
    pub check: bool,
    /// Also time single repetitions, and show their percentiles
    #[arg(long)]
    pub percentiles: bool,
    /// Run with each of these values of a parameter in turn, and show them side by side; repeat it for the
    /// combinations of several
    #[arg(long, num_args = 2.., value_names = ["NAME", "VALUE"])]
    pub sweep: Vec<String>,
    /// How often a sweep goes through its values
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u16).range(1..))]
    pub rounds: u16,
    /// Run the sweep with the present values too, and write those that beat them as a parameter file
    #[arg(long, value_name = "FILE", requires = "sweep")]
    pub save_best: Option<PathBuf>,
    /// Show saved results side by side, and run nothing
    #[arg(long, num_args = 1.., value_name = "JSON", conflicts_with_all = ["sweep", "benchmarks"])]
    pub compare: Vec<PathBuf>,
    /// Save the results, with the machine and the parameters, for --compare; - is standard output
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Save them for a spreadsheet
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Plot them
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// This is one job of a sweep, which shows nothing and leaves its results here
    #[arg(long, hide = true)]
    pub report_to: Option<PathBuf>,
}

/// Gives IMB's flags the second dash that clap wants, if the command is `bench`.
pub fn with_long_flags(mut words: Vec<OsString>) -> Vec<OsString> {
    let command = (1..words.len()).step_by(3).find(|&at| words[at] != "--mca");
    if command.is_some_and(|at| words[at] == "bench") {
        for word in words.iter_mut().filter(|word| IMB_FLAGS.iter().chain(&OTHER_IMB_FLAGS).any(|flag| word == flag)) {
            *word = format!("-{}", word.display()).into();
        }
    }
    words
}

fn exponents(text: &str) -> Result<(u32, u32)> {
    let (min, max) = text.split_once(':').unwrap_or(("0", text));
    let min = min.parse()?;
    let max = max.parse()?;
    ensure!(min <= max && max <= LONGEST_LOG2, "the exponents must ascend, up to {LONGEST_LOG2}");
    Ok((min, max))
}

fn positive(text: &str) -> Result<f64> {
    Some(text.parse()?).filter(|number: &f64| *number > 0.0).context("it must be above zero")
}

/// IMB's third number is for benchmarks that we do not have.
fn repetitions(text: &str) -> Result<(usize, usize)> {
    let numbers = text.split(',').map(str::parse).collect::<Result<Vec<u32>, _>>()?;
    ensure!((1..=100_000_000).contains(&numbers[0]), "there must be 1 to 100,000,000 repetitions");
    Ok((numbers[0] as usize, (*numbers.get(1).unwrap_or(&40) as usize) << 20))
}

/// The bytes of the cache and of its lines.
fn cache(text: &str) -> Result<(usize, usize)> {
    let (size, line) = text.split_once(',').unwrap_or((text, "64"));
    let size = if size == "-1" { 32.0 } else { positive(size)? };
    let line = line.parse()?;
    ensure!(size <= 4096.0 && (1..=4096).contains(&line), "a cache has up to 4096 MiB, and a line 1 to 4096 bytes");
    Ok(((size * f64::from(1 << 20)) as usize, line))
}

impl Options {
    pub fn lengths(&self) -> Result<Vec<usize>> {
        let Some(path) = &self.msglen else {
            return Ok([0].into_iter().chain((self.msglog.0..=self.msglog.1).map(|log2| 1 << log2)).collect());
        };
        let length = |(number, line): (usize, &str)| {
            let scaled = |(suffix, log2)| Some((line.strip_suffix::<[char; 2]>(suffix)?, log2));
            let (digits, log2) = [(['k', 'K'], 10), (['m', 'M'], 20)].into_iter().find_map(scaled).unwrap_or((line, 0));
            let length =
                digits.parse().ok().filter(|&it: &usize| it <= 1 << (LONGEST_LOG2 - log2)).map(|it| it << log2);
            length.with_context(|| {
                format!("{}:{number}: this is not a length of up to 2^{LONGEST_LOG2} bytes", path.display())
            })
        };
        let text = read_text(path)?;
        let lines =
            (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
        let lengths: Vec<_> = lines.map(length).collect::<Result<_>>()?;
        ensure!(
            (1..=MOST_LENGTHS).contains(&lengths.len()),
            "{} must have 1 to {MOST_LENGTHS} lengths",
            path.display()
        );
        Ok(lengths)
    }

    fn files(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.json, &self.csv, &self.svg, &self.save_best].into_iter().flatten()
    }

    /// Fails if one of the files that were asked for could not be written.
    pub fn check_files(&self) -> Result<()> {
        ensure!(self.files().filter(|path| is_stdout(path)).count() <= 1, "only one file can go to standard output");
        self.files().filter(|path| !is_stdout(path)).try_for_each(|path| output::check_writable(path))
    }

    /// If one of those is standard output, the tables go to standard error from now on.
    pub fn open_files(&self) -> Result<Files<'_>> {
        let mut stdout = None;
        if self.files().any(|path| is_stdout(path)) {
            stdout = Some(File::from(std::io::stdout().as_fd().try_clone_to_owned()?));
            rustix::stdio::dup2_stdout(std::io::stderr())?;
        }
        Ok(Files { options: self, stdout })
    }
}

fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}

/// Where results are saved.
pub struct Files<'a> {
    options: &'a Options,
    stdout: Option<File>,
}

impl Files<'_> {
    pub fn write(&self, path: &Option<PathBuf>, render: impl FnOnce() -> Result<String>) -> Result<()> {
        match (path, self.stdout.as_ref()) {
            (Some(path), Some(mut stdout)) if is_stdout(path) => Ok(stdout.write_all(render()?.as_bytes())?),
            (Some(path), _) => output::write(path, &render()?),
            (None, _) => Ok(()),
        }
    }

    pub fn save(&self, results: &Results) -> Result<()> {
        let Options { report_to, json, csv, svg, .. } = self.options;
        if report_to.is_some() {
            return self.write(report_to, || results.to_json());
        }
        self.write(json, || results.to_json())?;
        self.write(csv, || results.to_csv())?;
        self.write(svg, || super::plot::svg(results))
    }
}
