//! `cargo xtask compare`: the programs in `benches/mpi` on Estafet and on its peers, in turn.
//!
//! It prints the tables of `docs/performance.md`, and draws its plot.

mod groups;
mod report;
mod stacks;

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ValueEnum;
pub use groups::Group;
use report::Samples;
pub use stacks::Stack;
use stacks::directory;

use crate::shell::output;

fn stacks_of(group: Group) -> &'static [Stack] {
    match group {
        Group::Overlap => &[Stack::Estafet, Stack::Background, Stack::Ob1],
        Group::Bounds => &[Stack::Estafet],
        Group::Provider => &[Stack::Provider, Stack::Libfabric, Stack::Intel],
        Group::ProviderTcp => &[Stack::Provider, Stack::Libfabric],
        Group::OpenMpi5 => &[Stack::Estafet5, Stack::Ob1Of5],
        Group::Start2 | Group::Start16 | Group::Start128 => &[Stack::Estafet, Stack::Ob1],
        _ => &[Stack::Estafet, Stack::Ob1, Stack::Ucx, Stack::Intel],
    }
}

/// Gives each of `groups`, or of all, about that many `seconds`, on the stacks in `only`, or on all.
pub fn compare(groups: &[Group], only: &[Stack], seconds: u64) -> Result<()> {
    std::fs::create_dir_all(directory())?;
    for &group in if groups.is_empty() { Group::value_variants() } else { groups } {
        let stacks: Vec<_> =
            stacks_of(group).iter().copied().filter(|it| only.is_empty() || only.contains(it)).collect();
        if stacks.is_empty() {
            continue;
        }
        stacks.iter().try_for_each(|stack| stack.build())?;
        let began = Instant::now();
        let mut samples = Samples::default();
        while samples.is_empty() || began.elapsed() < Duration::from_secs(seconds) {
            for (stack, cases) in stacks.iter().flat_map(|stack| group.jobs().iter().map(move |cases| (stack, cases))) {
                samples.read(*stack, &output(stack.launcher(group).args(cases.split_whitespace()))?)?;
            }
        }
        println!("\n{group:?}\n\n{}", samples.table(&stacks));
        if group == Group::Sm {
            samples.plot(&stacks, &directory().join("shared-memory.svg"))?;
        }
    }
    Ok(())
}
