//! Several runs side by side.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::results::{Results, Row, Run};
use crate::output::printable;

const COLUMN: usize = 18;
/// That of a ratio, such as ` 1.25x`.
const RATIO: usize = 7;

/// One benchmark on one number of ranks: for each size, the row of each run that has it.
pub struct Panel<'a> {
    pub benchmark: String,
    pub processes: usize,
    pub rows: BTreeMap<usize, Vec<Option<&'a Row>>>,
}

/// In the order in which they first appear.
pub fn panels(results: &Results) -> Vec<Panel<'_>> {
    let mut panels = Vec::new();
    let mut places = HashMap::new();
    for (column, run) in results.runs.iter().enumerate() {
        for table in run.tables.iter().filter(|table| !table.rows.is_empty()) {
            let place = *places.entry((&table.benchmark, table.processes)).or_insert_with(|| {
                panels.push(Panel {
                    benchmark: printable(&table.benchmark),
                    processes: table.processes,
                    rows: BTreeMap::new(),
                });
                panels.len() - 1
            });
            for row in &table.rows {
                panels[place].rows.entry(row.size).or_insert_with(|| vec![None; results.runs.len()])[column] =
                    Some(row);
            }
        }
    }
    panels
}

pub fn tables(results: &Results) -> String {
    let mut text = String::from(
        "# t_max[usec] and its noise. A star marks a time that beats all others by more than both noises.\n\
         # After a later run's time comes its speed as a multiple of the first run's.\n",
    );
    for (number, run) in (1..).zip(&results.runs) {
        let about = [&run.label, &run.version, &run.machine.host].map(|text| printable(text));
        text += &format!("# [{number}] {} (version {} on {})\n", about[0], about[1], about[2]);
    }
    text += &differing_parameters(&results.runs);
    let title = |number| format!("{:>COLUMN$}  {:2$}", format!("[{number}]"), "", if number > 1 { RATIO } else { 0 });
    let titles: String = (1..=results.runs.len()).map(title).collect();
    for Panel { benchmark, processes, rows } in panels(results) {
        text += &format!(
            "\n# Benchmarking {benchmark}\n# #processes = {processes}\n{:>13}{}\n",
            "#size",
            titles.trim_end()
        );
        for (size, rows) in rows {
            let cells: String = (0..rows.len()).map(|column| cell(&rows, column) + &ratio(&rows, column)).collect();
            text += &format!("{size:>13}{}\n", cells.trim_end());
        }
    }
    text
}

/// A line for each parameter that is not the same in all runs that have it.
fn differing_parameters(runs: &[Run]) -> String {
    let names = BTreeSet::from_iter(runs.iter().flat_map(|run| run.parameters.keys()));
    let line = |name: &String| {
        let values = || (1..).zip(runs).filter_map(|(number, run)| Some((number, run.parameters.get(name)?)));
        let differs = BTreeSet::from_iter(values().map(|(_, value)| value)).len() > 1;
        let values = Vec::from_iter(values().map(|(number, value)| format!("[{number}] {}", printable(value))));
        differs.then(|| format!("# {} differs: {}\n", printable(name), values.join(", ")))
    };
    names.into_iter().filter_map(line).collect()
}

fn ratio(rows: &[Option<&Row>], column: usize) -> String {
    let ratio = rows[0].zip(rows[column]).map(|(first, row)| format!("{:.2}x", first.time() / row.time()));
    if column == 0 { String::new() } else { format!("{:>RATIO$}", ratio.unwrap_or_default()) }
}

fn cell(rows: &[Option<&Row>], column: usize) -> String {
    let Some(row) = rows[column] else { return format!("{:>COLUMN$}  ", "-") };
    let bound = |row: &Row, sign: f64| row.time() * (1.0 + sign * row.noise() / 100.0);
    let mut others = rows.iter().enumerate().filter_map(|(at, other)| other.filter(|_| at != column)).peekable();
    let has_noise = |row: &Row| row.t_max.len() >= 3;
    let leads = has_noise(row)
        && others.peek().is_some()
        && others.all(|other| has_noise(other) && bound(row, 1.0) < bound(other, -1.0));
    format!("{:>COLUMN$} {}", format!("{:.3} ±{:>2.0}%", row.time(), row.noise()), if leads { '*' } else { ' ' })
}
