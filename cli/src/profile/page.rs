//! A profile as one page of HTML, with no script and nothing to fetch. Its size does not grow with the job's.

use std::ops::Range;

use estafet_inspect::{Times, Volume};

use super::report::{Job, Profile, Rank};
use super::summary::{bytes, facts, percent, time_rows, title};

/// The room for labels to the left of a plot, and below it.
const LEFT: f64 = 56.0;
const BELOW: f64 = 38.0;
/// The same above it and to its right.
const EDGE: f64 = 14.0;
const MOST_TICKS: usize = 8;
/// The map's colours span this many powers of ten below its fullest cell.
const DECADES: f64 = 4.0;

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// A drawing whose coordinates run from 0 to 1, from the top left of its area.
struct Plot {
    width: f64,
    height: f64,
    shapes: String,
}

impl Plot {
    fn new(width: f64, height: f64) -> Self {
        let shapes = format!(r#"<rect class="area" width="{width}" height="{height}"/>"#);
        Self { width, height, shapes }
    }

    /// `look` is an attribute, and `tip` shows under the pointer.
    fn rectangle(&mut self, x: Range<f64>, y: Range<f64>, look: &str, tip: &str) {
        let (left, width) = (x.start * self.width, (x.end - x.start) * self.width);
        let (top, height) = (y.start * self.height, (y.end - y.start) * self.height);
        let place = format!(r#"x="{left:.2}" y="{top:.2}" width="{width:.2}" height="{height:.2}""#);
        self.shapes += &format!("<rect {place} {look}><title>{}</title></rect>", escape(tip));
    }

    fn label_below(&mut self, x: f64, text: &str) {
        self.shapes += &format!(
            r#"<text x="{:.1}" y="{}" text-anchor="middle">{text}</text>"#,
            x * self.width,
            self.height + 16.0
        );
    }

    fn label_left(&mut self, y: f64, text: &str) {
        self.shapes += &format!(r#"<text x="-6" y="{:.1}" text-anchor="end">{text}</text>"#, y * self.height + 4.0);
    }

    /// Labels shares from 0 at the bottom to `top`.
    fn scale_of_shares(&mut self, top: f64) {
        for step in 0..=4 {
            self.label_left(1.0 - f64::from(step) / 4.0, &format!("{:.0}%", 25.0 * top * f64::from(step)));
        }
    }

    fn finish(self, across: &str, down: &str) -> String {
        let Self { width, height, shapes } = self;
        let view = format!("-{LEFT} -{EDGE} {} {}", LEFT + width + 2.0 * EDGE, EDGE + height + BELOW);
        let across = format!(r#"<text x="{}" y="{}" text-anchor="middle">{across}</text>"#, width / 2.0, height + 34.0);
        let down = format!(
            r#"<text transform="rotate(-90)" x="-{}" y="-44" text-anchor="middle">{down}</text>"#,
            height / 2.0
        );
        format!(r#"<svg viewBox="{view}" shape-rendering="crispEdges" role="img">{shapes}{across}{down}</svg>"#)
    }
}

/// The runs of ranks that rows, columns and bars stand for.
#[derive(Clone, Copy)]
struct Cells {
    step: usize,
    size: usize,
}

impl Cells {
    fn span(self, cell: usize) -> Range<f64> {
        let count = self.size.div_ceil(self.step).max(1) as f64;
        cell as f64 / count..(cell + 1) as f64 / count
    }

    fn name(self, cell: usize) -> String {
        let first = cell * self.step;
        match self.step {
            1 => format!("rank {first}"),
            step => format!("ranks {first} to {}", (first + step).min(self.size).saturating_sub(1)),
        }
    }

    /// Round numbers of ranks, each with its place.
    fn ticks(self) -> impl Iterator<Item = (f64, String)> {
        let steps = (0..).flat_map(|power| [1, 2, 5].map(|digit| digit * 10usize.pow(power)));
        let step = steps.into_iter().find(|step| step * MOST_TICKS >= self.size).expect("they grow without end");
        let width = (self.size.div_ceil(self.step) * self.step) as f64;
        (0..self.size).step_by(step).map(move |rank| ((rank as f64 + 0.5) / width, rank.to_string()))
    }
}

fn times_table(job: &Job) -> String {
    let row = |(name, is_detail, times): (String, bool, Times)| {
        let [all, waiting, moving] = [times.total(), times.waiting, times.moving].map(|it| percent(job.share(it)));
        let class = if is_detail { r#" class="detail""# } else { "" };
        format!("<tr><th{class}>{}<td>{all}<td>{waiting}<td>{moving}", escape(&name))
    };
    let head =
        r#"<thead><tr><th><th>of the time<th class="waiting">waiting for a peer<th class="moving">moving data</thead>"#;
    format!(
        r#"<table class="times">{head}{}</table>"#,
        String::from_iter(time_rows(job, usize::MAX).into_iter().map(row))
    )
}

/// A run of ranks is shown by the one that waits least, so that a single late rank among thousands stays visible.
fn ranks_plot(job: &Job, cells: Cells) -> String {
    let shares = |rank: &Rank| [rank.in_mpi.moving, rank.in_mpi.waiting].map(|it| (it / rank.seconds).clamp(0.0, 1.0));
    let runs = job.ranks.chunk_by(|one, other| one.rank / cells.step == other.rank / cells.step);
    let shown =
        Vec::from_iter(runs.filter_map(|run| run.iter().min_by(|a, b| a.in_mpi.waiting.total_cmp(&b.in_mpi.waiting))));
    let highest = shown.iter().map(|rank| shares(rank).iter().sum()).fold(0.0, f64::max);
    let top = ((highest / 0.04).ceil() * 0.04).clamp(0.04, 1.0);
    let mut plot = Plot::new(980.0, 180.0);
    for rank in shown {
        let [moving, waiting] = shares(rank);
        let tip = format!("{}: {} waiting, {} moving data", rank.name, percent(waiting), percent(moving));
        let Range { start, end } = cells.span(rank.rank / cells.step);
        let x = start + (end - start) / 10.0..end - (end - start) / 10.0;
        let between = (1.0 - moving / top).max(0.0);
        plot.rectangle(x.clone(), between..1.0, r#"class="moving""#, &tip);
        plot.rectangle(x, (between - waiting / top).max(0.0)..between, r#"class="waiting""#, &tip);
    }
    cells.ticks().for_each(|(x, rank)| plot.label_below(x, &rank));
    plot.scale_of_shares(top);
    plot.finish("rank", "of its time")
}

fn map_plot(job: &Job, cells: Cells, most: u64) -> String {
    let mut plot = Plot::new(440.0, 440.0);
    for &(from, to, count) in &job.map.cells {
        let depth = 1.0 + ((count as f64 / most as f64).log10() / DECADES).max(-1.0);
        let look = format!(r#"fill="hsl(205 85% {:.0}%)""#, 86.0 - 64.0 * depth);
        let tip = format!("from {} to {}: {}", cells.name(from), cells.name(to), bytes(count));
        plot.rectangle(cells.span(to), cells.span(from), &look, &tip);
    }
    for (place, rank) in cells.ticks() {
        plot.label_below(place, &rank);
        plot.label_left(place, &rank);
    }
    plot.finish("receiver", "sender")
}

fn sizes_plot(job: &Job, what: &str, of: fn(Volume) -> u64) -> String {
    let all = of(job.sent()).max(1) as f64;
    let highest = job.sizes.iter().map(|&volume| of(volume) as f64 / all).fold(0.0, f64::max);
    let top = ((highest / 0.04).ceil() * 0.04).clamp(0.04, 1.0);
    let width = 1.0 / job.sizes.len() as f64;
    let mut plot = Plot::new(440.0, 190.0);
    for (bits, &volume) in job.sizes.iter().enumerate() {
        let least = bytes(bits.checked_sub(1).map_or(0, |shift| 1 << shift));
        let tip = format!("from {least} to under twice that: {} messages, {}", volume.messages, bytes(volume.bytes));
        let x = (bits as f64 + 0.1) * width..(bits as f64 + 0.9) * width;
        plot.rectangle(x, 1.0 - of(volume) as f64 / all / top..1.0, r#"class="moving""#, &tip);
        if bits % job.sizes.len().div_ceil(MOST_TICKS) == 0 {
            plot.label_below((bits as f64 + 0.5) * width, &least);
        }
    }
    plot.scale_of_shares(top);
    plot.finish("length of a message", what)
}

fn job_html(job: &Job) -> String {
    let cells = Cells { step: job.map.ranks_per_cell, size: job.size };
    let facts =
        String::from_iter(facts(job).into_iter().map(|(label, fact)| format!("<tr><th>{label}<td>{}", escape(&fact))));
    let (bars, squares) = match cells.step {
        1 => (String::new(), String::new()),
        step => (
            format!(" Each bar is the rank that waits least among {step}."),
            format!(" Each row and column is {step} ranks."),
        ),
    };
    let mut html = format!(
        "<h1>{}</h1>{}<table class=\"facts\">{facts}</table>\n<h2>Time in MPI, by rank</h2><p>Bars have <b class=\"waiting\">waiting \
         for a peer</b> above <b class=\"moving\">moving data</b>. A rank with a low bar holds the others up.{bars}</p>{}\n",
        escape(&title(job)),
        times_table(job),
        ranks_plot(job, cells)
    );
    if let Some(most) = job.map.cells.iter().map(|&(.., count)| count).max() {
        html += &format!(
            "<div class=\"pair\"><div><h2>Bytes from rank to rank</h2><p>The darkest is {}, and the lightest is ten \
             thousand times less.{squares} Collectives and windows in shared memory send no messages.</p>{}</div>\n\
             <div><h2>Message sizes</h2>{}{}</div></div>\n",
            bytes(most),
            map_plot(job, cells, most),
            sizes_plot(job, "of the messages", |volume| volume.messages),
            sizes_plot(job, "of the bytes", |volume| volume.bytes)
        );
    }
    html
}

pub fn html(profile: &Profile) -> String {
    format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\"><meta name=\"viewport\" content=\"width=device-width\">\n\
         <title>Estafet profile</title><style>\n{}</style>\n{}<p><code>{}</code><br>Estafet {}</p></html>\n",
        include_str!("page.css"),
        String::from_iter(profile.jobs.iter().map(job_html)),
        escape(&profile.command),
        escape(&profile.estafet)
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::report::tests::ring;

    #[test]
    fn a_page_of_ten_thousand_ranks_is_small_shows_the_late_one_and_keeps_text_as_text() {
        let page = html(&ring(10_000, 4321));
        assert!(page.len() < 200_000 && page.contains("<title>rank 4321 (pid 1 on &lt;b&gt;): 0.0% waiting"), "{page}");
        assert!(page.contains("mpirun a&amp;b") && !page.contains("<script") && !page.contains("http"));
    }
}
