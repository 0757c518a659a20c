//! The tables of one run, laid out as IMB's, so that its parsers read them.

use super::Options;
use super::patterns::Benchmark::{self, *};
use super::results::{Row, Run};

pub const END: &str = "\n\n# All processes entering MPI_Finalize\n\n";

pub fn preamble(Run { version, machine, .. }: &Run) -> String {
    let rule = format!("#{}\n", "-".repeat(64));
    format!(
        "{rule}#    Estafet {version}, MPI-1 part\n{rule}# Machine               : {}\n# Release               : {}\n",
        machine.cpu, machine.kernel
    )
}

/// Each column's title and cell.
fn columns(benchmark: Benchmark, ranks: usize, row: &Row) -> Vec<(&'static str, String)> {
    let time = row.time();
    let fixed = |number: f64| format!("{number:.2}");
    let bandwidth = |messages: usize| ("Mbytes/sec", fixed((messages * row.size) as f64 / time));
    let rate = |messages: usize| ("Msg/sec", format!("{:.0}", messages as f64 * 1e6 / time));
    let spread = [("t_min[usec]", row.t_min), ("t_max[usec]", time), ("t_avg[usec]", row.t_avg)]
        .map(|(title, it)| (title, fixed(it)));
    let size = (if benchmark.has_depths() { "#depth" } else { "#bytes" }, row.size.to_string());
    let mut columns = Vec::from_iter((benchmark != Barrier).then_some(size));
    columns.push(("#repetitions", row.repetitions.to_string()));
    match benchmark {
        _ if benchmark.is_one_sided() && benchmark.is_for_a_pair() => {
            columns.extend([("t[usec]", format!("{time:.3}")), bandwidth(1)])
        }
        PingPong | PingPing => columns.extend([("t[usec]", fixed(time)), bandwidth(1)]),
        Sendrecv => columns.extend(spread.into_iter().chain([bandwidth(2)])),
        Exchange => columns.extend(spread.into_iter().chain([bandwidth(4)])),
        Uniband | MessageRate => columns.extend([bandwidth(ranks / 2), rate(ranks / 2)]),
        Biband => columns.extend([bandwidth(ranks / 2 * 2), rate(ranks / 2 * 2)]),
        FirstMessage | PostedDepth | UnexpectedDepth => columns.push(("t[usec]", format!("{time:.3}"))),
        _ => columns.extend(spread),
    }
    let percentiles =
        row.percentiles.iter().flat_map(|it| [("p50[usec]", it.p50), ("p90[usec]", it.p90), ("p99[usec]", it.p99)]);
    columns.extend(percentiles.map(|(title, time)| (title, fixed(time))));
    columns.extend(row.defects.map(|defects| ("defects", fixed(defects as f64))));
    columns
}

pub fn heading(benchmark: Benchmark, ranks: usize, all: usize, options: &Options) -> String {
    let blank = Row {
        percentiles: options.percentiles.then(Default::default),
        defects: options.check.then_some(0),
        ..Row::default()
    };
    let titles: String = columns(benchmark, ranks, &blank).iter().map(|(title, _)| format!("{title:>13}")).collect();
    let rule = format!("#{}\n", "-".repeat(titles.len() - 1));
    let waiting = if ranks < all {
        format!("# ( {} additional processes waiting in MPI_Barrier)\n", all - ranks)
    } else {
        String::new()
    };
    format!("\n{rule}# Benchmarking {benchmark} \n# #processes = {ranks} \n{waiting}{rule}{titles}\n")
}

pub fn line(benchmark: Benchmark, ranks: usize, row: &Row) -> String {
    columns(benchmark, ranks, row).iter().map(|(_, cell)| format!(" {cell:>12}")).chain(["\n".into()]).collect()
}
