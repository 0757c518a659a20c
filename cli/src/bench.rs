//! `estafet bench`: ping-pong, with the sizes, repetitions and columns of the Intel MPI Benchmarks.

use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use estafet::World;
use estafet_bootstrap::Job;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{Setup, print};

const LONGEST_LOG2: u32 = 22;
const REPETITIONS: usize = 1000;
/// Long messages get fewer repetitions: this many bytes' worth.
const VOLUME: usize = 40 << 20;
/// Each row is the median of this many timings. The first ones also warm up.
const SAMPLES: usize = 7;
const TAG: u32 = 0;

/// Starts two ranks, which come back here.
pub fn bench(setup: &Setup) -> Result<ExitCode> {
    let Some(rank) = Job::launched_rank() else {
        return crate::run::run(setup, 2, &[std::env::current_exe()?.into(), "bench".into()]);
    };
    bind(rank).context("cannot bind a rank to a CPU")?;
    let given: Vec<_> = setup.given.iter().map(|(name, text)| (&name[..], &text[..])).collect();
    let world = estafet::init_with(&given)?;
    ensure!(world.size() >= 2, "the benchmark needs two ranks");
    if rank < 2 {
        table(&world)?;
    }
    world.close()?;
    Ok(ExitCode::SUCCESS)
}

fn bind(rank: usize) -> Result<()> {
    let (allowed, mut own) = (sched_getaffinity(None)?, CpuSet::new());
    own.set((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).cycle().nth(rank).context("no CPU is allowed")?);
    Ok(sched_setaffinity(None, &own)?)
}

fn table(world: &World) -> Result<()> {
    let show = |text: String| if world.rank() == 0 { print(&text).map(drop) } else { Ok(()) };
    let rule = format!("#{}\n", "-".repeat(51));
    show(format!("{rule}# Benchmarking PingPong\n# #processes = 2\n{rule}"))?;
    show(format!("{:>13}{:>13}{:>13}{:>13}\n", "#bytes", "#repetitions", "t[usec]", "Mbytes/sec"))?;
    for len in [0].into_iter().chain((0..=LONGEST_LOG2).map(|log2| 1 << log2)) {
        let repetitions = REPETITIONS.min(VOLUME / len.max(1));
        let micros = one_way_micros(world, len, repetitions)?;
        show(format!("{len:>13}{repetitions:>13}{micros:>13.2}{:>13.2}\n", len as f64 / micros))?;
    }
    Ok(())
}

fn one_way_micros(world: &World, len: usize, repetitions: usize) -> Result<f64> {
    let (rank, other) = (world.rank(), 1 - world.rank());
    let pattern = |rank: usize| (0..len).map(|at| (at % 251 + rank) as u8).collect::<Vec<_>>();
    let (outgoing, mut incoming, mut samples) = (pattern(rank), vec![0u8; len], [0.0; SAMPLES]);
    for sample in &mut samples {
        let began = Instant::now();
        for turn in 0..2 * repetitions {
            if turn % 2 == rank {
                world.send(other, TAG, &outgoing)?;
            } else {
                world.recv(other, TAG, &mut incoming)?;
            }
        }
        *sample = began.elapsed().as_secs_f64() * 1e6 / (2 * repetitions) as f64;
    }
    ensure!(incoming == pattern(other), "a message of {len} bytes arrived damaged");
    samples.sort_by(f64::total_cmp);
    Ok(samples[SAMPLES / 2])
}
