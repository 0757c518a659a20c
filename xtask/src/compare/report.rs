//! Samples, sorted by the distance of the cores, as a table and as a plot.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail};
use serde_json::json;

use super::stacks::Stack;
use crate::shell::{output, prefix};

/// A cache line that takes longer than this many nanoseconds has left its cache.
const NEAR: f64 = 130.0;
const PLACES: [&str; 2] = ["near", "far"];

#[derive(Default)]
pub struct Samples {
    /// With their units, and whether the distance counts.
    cases: Vec<(String, String, bool)>,
    values: HashMap<(String, Stack, usize), Vec<f64>>,
}

impl Samples {
    pub fn is_empty(&self) -> bool {
        self.cases.is_empty()
    }

    /// Takes in what `benches/mpi/harness.c` prints.
    pub fn read(&mut self, stack: Stack, text: &str) -> Result<()> {
        for line in text.lines() {
            let [case, value, unit, distance] = line.split(' ').collect::<Vec<_>>()[..] else {
                bail!("{} has printed {line:?}", stack.title());
            };
            let distance: f64 = distance.parse()?;
            if self.cases.iter().all(|(known, ..)| known != case) {
                self.cases.push((case.into(), unit.replace("us", "µs"), distance > 0.0));
            }
            self.values.entry((case.into(), stack, (distance > NEAR).into())).or_default().push(value.parse()?);
        }
        Ok(())
    }

    fn median(&self, case: &str, stack: Stack, place: usize) -> Option<f64> {
        let mut values = self.values.get(&(case.into(), stack, place))?.clone();
        values.sort_by(f64::total_cmp);
        Some(values[values.len() / 2])
    }

    /// The distances that this machine has. One with under a tenth of the samples is noise in measuring the other.
    fn places(&self) -> Vec<usize> {
        let mut counts = [0; PLACES.len()];
        for ((case, _, place), values) in &self.values {
            if self.cases.iter().any(|(known, _, has_places)| known == case && *has_places) {
                counts[*place] += values.len();
            }
        }
        (0..PLACES.len()).filter(|&place| 10 * counts[place] >= counts.iter().sum()).collect()
    }

    /// In Markdown. On a machine with both, each cell is near / far. The best of a row is bold.
    pub fn table(&self, stacks: &[Stack]) -> String {
        let titles: String = stacks.iter().map(|stack| format!(" {} |", stack.title())).collect();
        let mut text = format!("| |{titles}\n|{}\n", "---|".repeat(stacks.len() + 1));
        let all_places = self.places();
        for (case, unit, has_places) in &self.cases {
            let sign = if unit.ends_with("/s") { -1.0 } else { 1.0 };
            let figure = |stack, place| {
                let Some(value) = self.median(case, stack, place) else { return "-".into() };
                let beats = |&other| self.median(case, other, place).is_some_and(|other| sign * value <= sign * other);
                let mark = if stacks.iter().all(beats) { "**" } else { "" };
                format!("{mark}{value:.*}{mark}", (2.0 - value.abs().log10().floor()).clamp(0.0, 3.0) as usize)
            };
            let places = if *has_places { &all_places[..] } else { &[0] };
            let cell = |stack| Vec::from_iter(places.iter().map(|&place| figure(stack, place))).join(" / ");
            let cells: String = stacks.iter().map(|&stack| format!(" {} |", cell(stack))).collect();
            text += &format!("| `{case}` ({unit}) |{cells}\n");
        }
        text
    }

    /// Draws the `touched` cases, through a file of results for `estafet bench`.
    pub fn plot(&self, stacks: &[Stack], svg: &Path) -> Result<()> {
        let places = self.places();
        let table = |stack, place: usize| {
            let row = |(case, ..): &(String, _, _)| {
                let size = case.strip_prefix("touched:")?.parse::<usize>().ok()?;
                let time = self.median(case, stack, place)?;
                Some(json!({"size": size, "repetitions": 0, "t_min": time, "t_avg": time, "t_max": [time]}))
            };
            let rows: Vec<_> = self.cases.iter().filter_map(row).collect();
            let cores = if places.len() > 1 { format!(", {} cores", PLACES[place]) } else { String::new() };
            json!({"benchmark": format!("One way, data touched{cores}"), "processes": 2, "rows": rows})
        };
        let run = |&stack: &Stack| {
            let machine = json!({"host": "", "cpu": "", "kernel": ""});
            let tables = Vec::from_iter(places.iter().map(|&place| table(stack, place)));
            json!({"label": stack.title(), "version": "", "machine": machine, "parameters": {}, "tables": tables})
        };
        let saved = svg.with_extension("json");
        std::fs::write(&saved, json!({"format": 1, "runs": Vec::from_iter(stacks.iter().map(run))}).to_string())?;
        output(
            Command::new(prefix().join("bin/estafet")).args(["bench", "--compare"]).arg(saved).arg("--svg").arg(svg),
        )?;
        println!("the plot is {}", svg.display());
        Ok(())
    }
}
