//! What the ranks of one job do: they run each benchmark, and rank 0 shows and keeps the times.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use estafet::{Communicator, World};
use indicatif::ProgressBar;

use super::collectives::Collectives;
use super::one_sided::OneSided;
use super::patterns::Benchmark;
use super::results::{Percentiles, Results, Row, Run, Table, median};
use super::traffic::Traffic;
use super::{Options, imb, progress_bar};
use crate::{Setup, print};

/// Each row is the median of this many timings.
const SAMPLES: usize = 3;
/// A repetition of many short messages counts against the volume as if each had this many bytes.
const SHORTEST_FOR_VOLUME: usize = 512;

/// Returns the results at rank 0, which prints them as they come if it `shows_tables`.
pub fn job(setup: &Setup, options: &Options, world: World, shows_tables: bool) -> Result<Option<Results>> {
    let lengths = options.lengths()?;
    ensure!(
        world.size() >= 2,
        "the benchmarks need two ranks; ask the launcher for more, or set bootstrap_launcher to none to start them here"
    );
    let plan = plan(options, world.size());
    let is_shown = world.rank() == 0 && shows_tables;
    let rows = plan.iter().map(|(benchmark, _)| benchmark.sizes(&lengths).len()).sum();
    let bar = if is_shown { progress_bar(rows) } else { ProgressBar::hidden() };
    let show = |text: String| if is_shown { bar.suspend(|| print(&text)).map(drop) } else { Ok(()) };
    let mut run = Run::here(&setup.settings);
    show(imb::preamble(&run))?;
    for (benchmark, ranks) in plan {
        bar.set_message(format!("{benchmark} on {ranks} ranks"));
        show(imb::heading(benchmark, ranks, world.size(), options))?;
        let mut table = Table { benchmark: benchmark.to_string(), processes: ranks, rows: Vec::new() };
        let active = if ranks == world.size() {
            Some(world.clone())
        } else {
            world.split((world.rank() < ranks).then_some(0), 0)?
        };
        for (active, size) in
            active.iter().flat_map(|active| benchmark.sizes(&lengths).into_iter().map(move |size| (active, size)))
        {
            let row = Measurement::new(active, benchmark, size, options)?.row(options)?;
            show(imb::line(benchmark, ranks, &row))?;
            table.rows.push(row);
            bar.inc(1);
        }
        world.barrier()?;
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
    let mut chosen = options.benchmarks.clone();
    if chosen.is_empty() {
        chosen.extend(Benchmark::value_variants().iter().filter(|benchmark| benchmark.is_one_sided() == options.rma));
    }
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

enum Load<'a> {
    Messages(Traffic<'a>),
    Collectives(Collectives<'a>),
    OneSided(Box<OneSided<'a>>),
}

struct Measurement<'a> {
    world: &'a Communicator,
    benchmark: Benchmark,
    size: usize,
    load: Load<'a>,
}

impl<'a> Measurement<'a> {
    fn new(world: &'a Communicator, benchmark: Benchmark, size: usize, options: &Options) -> Result<Self> {
        let load = if benchmark.is_one_sided() {
            Load::OneSided(OneSided::new(world, benchmark, size, options)?.into())
        } else if benchmark.is_collective() {
            Load::Collectives(Collectives::new(world, benchmark, size, options))
        } else {
            Load::Messages(Traffic::new(world, if benchmark.has_depths() { size_of::<u64>() } else { size }, options))
        };
        Ok(Self { world, benchmark, size, load })
    }

    /// Gives each rank the values of them all, so it is a barrier too.
    fn share(&self, value: f64) -> Result<Vec<f64>> {
        let mut all = vec![0.0; self.world.size()];
        self.world.allgather(&[value], &mut all)?;
        Ok(all)
    }

    /// This rank's microseconds for one message of the repetitions with those `numbers`.
    fn time(&mut self, numbers: std::ops::Range<usize>) -> Result<f64> {
        let benchmark = self.benchmark;
        let messages = numbers.len() * self.benchmark.messages(self.size);
        let mut began = Instant::now();
        let mut took = Duration::ZERO;
        for number in numbers {
            match &mut self.load {
                Load::Messages(traffic) => benchmark.repeat(traffic, self.size, number),
                Load::Collectives(collectives) => collectives.repeat(benchmark),
                Load::OneSided(one_sided) => one_sided.repeat(benchmark),
            }?;
            if benchmark.is_collective() {
                took += began.elapsed();
                self.world.barrier()?;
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
            repetitions = self.world.size() - 1;
            singles = self.singles(repetitions)?;
            samples = singles.iter().map(|&time| vec![time]).collect();
        } else {
            repetitions = self.count_repetitions(options)?;
            samples = (0..SAMPLES).map(|_| self.sample(repetitions)).collect::<Result<Vec<_>>>()?;
            singles = if options.percentiles { self.singles(repetitions)? } else { Vec::new() };
        }
        let defects = match &self.load {
            Load::Messages(traffic) => traffic.defects(),
            Load::Collectives(collectives) => collectives.defects,
            Load::OneSided(one_sided) => one_sided.defects,
        };
        let defects = defects.map(|own| self.share(own as f64)).transpose()?.map(|all| all.iter().sum::<f64>() as u64);
        if let Load::OneSided(one_sided) = self.load {
            one_sided.finish()?;
        }
        let middle = |of: fn(&[f64]) -> f64| median(samples.iter().map(|times| of(times)).collect());
        Ok(Row {
            size: self.size,
            repetitions,
            t_min: middle(|times| times.iter().copied().fold(f64::INFINITY, f64::min)),
            t_avg: middle(|times| times.iter().sum::<f64>() / times.len() as f64),
            t_max: samples.iter().map(|times| slowest(times)).collect(),
            percentiles: options.percentiles.then(|| Percentiles::of(singles)),
            defects,
        })
    }
}

fn slowest(times: &[f64]) -> f64 {
    times.iter().copied().fold(0.0, f64::max)
}
