//! Several runs side by side.

use std::collections::{BTreeMap, HashMap};

use super::results::{Results, Row};

const COLUMN: usize = 18;

/// One benchmark on one number of ranks: for each size, the row of each run that has it.
pub struct Panel<'a> {
    pub benchmark: String,
    pub processes: usize,
    pub rows: BTreeMap<usize, Vec<Option<&'a Row>>>,
}

/// Text from a file, less what a terminal or XML would take for a command.
pub fn printable(text: &str) -> String {
    text.chars()
        .take(80)
        .map(|it| if it.is_control() || matches!(it, '\u{fffe}' | '\u{ffff}') { ' ' } else { it })
        .collect()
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
        "# t_max[usec] and its noise. A star marks a time that beats all others by more than both noises.\n",
    );
    for (number, run) in (1..).zip(&results.runs) {
        let about = [&run.label, &run.version, &run.machine.host].map(|text| printable(text));
        text += &format!("# [{number}] {} (version {} on {})\n", about[0], about[1], about[2]);
    }
    let titles: String =
        (1..=results.runs.len()).map(|number| format!("{:>COLUMN$}  ", format!("[{number}]"))).collect();
    for Panel { benchmark, processes, rows } in panels(results) {
        text += &format!(
            "\n# Benchmarking {benchmark}\n# #processes = {processes}\n{:>13}{}\n",
            "#size",
            titles.trim_end()
        );
        for (size, rows) in rows {
            let cells: String = (0..rows.len()).map(|column| cell(&rows, column)).collect();
            text += &format!("{size:>13}{}\n", cells.trim_end());
        }
    }
    text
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
