//! What the ranks of one job do: they run each benchmark, and rank 0 shows and keeps the times.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use estafet::Communicator;
use indicatif::ProgressBar;

use super::patterns::{Benchmark, barrier};
use super::results::{Percentiles, Results, Row, Run, Table, median};
use super::traffic::Traffic;
use super::{Options, imb, progress_bar};
use crate::{Setup, print};

/// Each row is the median of this many timings.
const SAMPLES: usize = 3;
/// A repetition of many short messages counts against the volume as if each had this many bytes.
const SHORTEST_FOR_VOLUME: usize = 512;
/// The context of the messages that keep the ranks in step.
const CONTROL: u32 = 1;

/// Returns the results at rank 0.
pub fn job(setup: &Setup, options: &Options) -> Result<Option<Results>> {
    let given: Vec<_> = setup.given.iter().map(|(name, text)| (&name[..], &text[..])).collect();
    let world = estafet::init_with(&given)?;
    let lengths = options.lengths()?;
    ensure!(
        world.size() >= 2,
        "the benchmarks need two ranks; ask the launcher for more, or set bootstrap_launcher to none to start them here"
    );
    let plan = plan(options, world.size());
    let is_shown = world.rank() == 0 && options.report_to.is_none();
    let rows = plan.iter().map(|(benchmark, _)| benchmark.sizes(&lengths).len()).sum();
    let bar = if is_shown { progress_bar(rows) } else { ProgressBar::hidden() };
    let show = |text: String| if is_shown { bar.suspend(|| print(&text)).map(drop) } else { Ok(()) };
    let mut run = Run::here(&setup.settings);
    show(imb::preamble(&run))?;
    for (benchmark, ranks) in plan {
        bar.set_message(format!("{benchmark:?} on {ranks} ranks"));
        show(imb::heading(benchmark, ranks, world.size(), options))?;
        let mut table = Table { benchmark: format!("{benchmark:?}"), processes: ranks, rows: Vec::new() };
        for size in benchmark.sizes(&lengths).into_iter().filter(|_| world.rank() < ranks) {
            let row = Measurement::new(&world, benchmark, ranks, size, options).row(options)?;
            show(imb::line(benchmark, ranks, &row))?;
            table.rows.push(row);
            bar.inc(1);
        }
        share(&world, world.size(), 0.0)?;
        run.tables.push(table);
    }
    bar.finish_and_clear();
    show(imb::END.into())?;
    let rank = world.rank();
    world.close()?;
    let defects: u64 = run.tables.iter().flat_map(|table| &table.rows).filter_map(|row| row.defects).sum();
    ensure!(rank > 0 || defects == 0, "{defects} bytes arrived damaged");
    Ok((rank == 0).then(|| Results::of(vec![run])))
}

/// Each benchmark with each number of ranks. A first message must come before any other.
fn plan(options: &Options, all: usize) -> Vec<(Benchmark, usize)> {
    let mut chosen =
        if options.benchmarks.is_empty() { Benchmark::value_variants() } else { &options.benchmarks }.to_vec();
    chosen.sort_by_key(|&benchmark| benchmark != Benchmark::FirstMessage);
    chosen.dedup();
    let doubled = std::iter::successors(Some(usize::from(options.npmin.max(2))), |ranks| Some(2 * ranks));
    let counts: Vec<_> = doubled.take_while(|&ranks| ranks < all).chain([all]).collect();
    let counts_of = |benchmark: Benchmark| match benchmark {
        Benchmark::FirstMessage => vec![all],
        _ if benchmark.is_for_a_pair() => vec![2],
        _ => counts.clone(),
    };
    chosen.into_iter().flat_map(|it| counts_of(it).into_iter().map(move |ranks| (it, ranks))).collect()
}

/// Gives each of the first `ranks` the values of them all, so it is a barrier too.
fn share(world: &Communicator, ranks: usize, value: f64) -> Result<Vec<f64>> {
    let control = world.with_context(CONTROL);
    let mut all = vec![value; ranks];
    if world.rank() == 0 {
        (1..ranks).try_for_each(|from| control.recv(from, ranks as u32, &mut all[from..=from]).map(drop))?;
        (1..ranks).try_for_each(|to| control.send(to, ranks as u32, &all))?;
    } else {
        control.send(0, ranks as u32, &[value])?;
        control.recv(0, ranks as u32, &mut all)?;
    }
    Ok(all)
}

struct Measurement<'a> {
    benchmark: Benchmark,
    size: usize,
    traffic: Traffic<'a>,
}

impl<'a> Measurement<'a> {
    fn new(world: &'a Communicator, benchmark: Benchmark, ranks: usize, size: usize, options: &Options) -> Self {
        let len = if benchmark.has_depths() { size_of::<u64>() } else { size };
        Self { benchmark, size, traffic: Traffic::new(world, ranks, len, options) }
    }

    fn share(&self, value: f64) -> Result<Vec<f64>> {
        share(self.traffic.world, self.traffic.size, value)
    }

    /// This rank's microseconds for one message of the repetitions with those `numbers`.
    fn time(&mut self, numbers: std::ops::Range<usize>) -> Result<f64> {
        let benchmark = self.benchmark;
        let messages = numbers.len() * self.benchmark.messages(self.size);
        let mut began = Instant::now();
        let mut took = Duration::ZERO;
        for number in numbers {
            benchmark.repeat(&mut self.traffic, self.size, number)?;
            if benchmark.is_collective() {
                took += began.elapsed();
                barrier(&self.traffic)?;
                began = Instant::now();
            }
        }
        Ok((took + began.elapsed()).as_secs_f64() * 1e6 / messages as f64)
    }

    /// Every rank's, from a common start.
    fn sample(&mut self, repetitions: usize) -> Result<Vec<f64>> {
        self.share(0.0)?;
        let mut times = self.time(0..repetitions).and_then(|time| self.share(time))?;
        if matches!(self.benchmark, Benchmark::Uniband | Benchmark::Biband) {
            // An odd rank has no partner.
            times.truncate(times.len() / 2 * 2);
        }
        Ok(times)
    }

    /// It warms up, too.
    fn count_repetitions(&mut self, options: &Options) -> Result<usize> {
        let messages = self.benchmark.messages(self.size);
        let volume = match self.benchmark {
            benchmark if benchmark.has_depths() => messages * SHORTEST_FOR_VOLUME,
            _ if messages <= 2 => self.size,
            _ => messages * self.size.max(SHORTEST_FOR_VOLUME),
        };
        let most = (options.iter.1 / volume.max(1)).clamp(1, options.iter.0);
        let seconds = slowest(&self.sample(1)?) * messages as f64 / 1e6;
        let repetitions = ((options.time / (SAMPLES as f64 * seconds)) as usize).clamp(1, most);
        self.sample(repetitions.div_ceil(4)).map(|_| repetitions)
    }

    fn singles(&mut self, repetitions: usize) -> Result<Vec<f64>> {
        (0..repetitions).map(|number| self.time(number..number + 1)).collect()
    }

    fn row(mut self, options: &Options) -> Result<Row> {
        let (repetitions, samples, singles);
        if self.benchmark == Benchmark::FirstMessage {
            repetitions = self.traffic.size - 1;
            singles = self.singles(repetitions)?;
            samples = singles.iter().map(|&time| vec![time]).collect();
        } else {
            repetitions = self.count_repetitions(options)?;
            samples = (0..SAMPLES).map(|_| self.sample(repetitions)).collect::<Result<Vec<_>>>()?;
            singles = if options.percentiles { self.singles(repetitions)? } else { Vec::new() };
        }
        let middle = |of: fn(&[f64]) -> f64| median(samples.iter().map(|times| of(times)).collect());
        Ok(Row {
            size: self.size,
            repetitions,
            t_min: middle(|times| times.iter().copied().fold(f64::INFINITY, f64::min)),
            t_avg: middle(|times| times.iter().sum::<f64>() / times.len() as f64),
            t_max: samples.iter().map(|times| slowest(times)).collect(),
            percentiles: options.percentiles.then(|| Percentiles::of(singles)),
            defects: self
                .traffic
                .defects()
                .map(|own| self.share(own as f64))
                .transpose()?
                .map(|all| all.iter().sum::<f64>() as u64),
        })
    }
}

fn slowest(times: &[f64]) -> f64 {
    times.iter().copied().fold(0.0, f64::max)
}
