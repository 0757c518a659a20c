//! Times against sizes, with a panel for each benchmark and a line for each run.

use anyhow::{Result, ensure};
use plotters::coord::Shift;
use plotters::prelude::*;

use super::comparison::{Panel, panels};
use super::results::Results;
use crate::output::printable;

const PANEL: (u32, u32) = (480, 360);
const MOST_PANELS: usize = 400;
/// Okabe and Ito's, which the colour-blind can tell apart.
const COLOURS: [(u8, u8, u8); 7] =
    [(213, 94, 0), (0, 114, 178), (0, 158, 115), (204, 121, 167), (230, 159, 0), (86, 180, 233), (0, 0, 0)];

pub fn svg(results: &Results) -> Result<String> {
    let mut panels = panels(results);
    // A logarithmic axis has no place for zero.
    for panel in panels.iter_mut() {
        _ = panel.rows.remove(&0);
    }
    panels.retain(|panel| panel.rows.len() > 1);
    ensure!(
        (1..=MOST_PANELS).contains(&panels.len()),
        "a plot needs 1 to {MOST_PANELS} tables with two sizes above zero"
    );
    let across = panels.len().min(2);
    let down = panels.len().div_ceil(2);
    let mut text = String::new();
    {
        let page =
            SVGBackend::with_string(&mut text, (PANEL.0 * across as u32, PANEL.1 * down as u32)).into_drawing_area();
        page.fill(&WHITE)?;
        page.split_evenly((down, across))
            .iter()
            .zip(&panels)
            .try_for_each(|(area, panel)| draw(area, panel, results))?;
        page.present()?;
    }
    Ok(text)
}

fn size_label(log2: &i32) -> String {
    format!("{}{}", 1 << (log2 % 10), ["", " Ki", " Mi", " Gi"].get(*log2 as usize / 10).unwrap_or(&" ?"))
}

fn draw(area: &DrawingArea<SVGBackend, Shift>, panel: &Panel, results: &Results) -> Result<()> {
    let line = |column: usize| {
        panel.rows.iter().filter_map(move |(&size, rows)| Some(((size as f64).log2(), rows[column]?.time())))
    };
    let points = || (0..results.runs.len()).flat_map(line);
    let span =
        |of: fn((f64, f64)) -> f64| points().map(of).fold(f64::MAX, f64::min)..points().map(of).fold(0.0, f64::max);
    let sizes = span(|it| it.0);
    let times = span(|it| it.1);
    let mut chart = ChartBuilder::on(area)
        .caption(format!("{}, {} ranks", panel.benchmark, panel.processes), ("sans-serif", 18))
        .margin(16)
        .x_label_area_size(40)
        .y_label_area_size(56)
        .build_cartesian_2d(
            sizes.start.floor()..sizes.end.ceil() + 0.01,
            (0.99 * 10f64.powf(times.start.log10().floor())..times.end * 1.5).log_scale(),
        )?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(("sans-serif", 14))
        .x_label_formatter(&|log2| if log2.fract() == 0.0 { size_label(&(*log2 as i32)) } else { String::new() })
        .y_label_formatter(&|time| format!("{}", *time as f32))
        .x_desc(if panel.benchmark.ends_with("Depth") { "depth" } else { "bytes" })
        .y_desc("µs (less is better)")
        .draw()?;
    // The first run is drawn last, on top.
    for (column, run) in results.runs.iter().enumerate().rev() {
        let (red, green, blue) = COLOURS[column % COLOURS.len()];
        let style = RGBColor(red, green, blue).stroke_width(2);
        let sample = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
        chart.draw_series(LineSeries::new(line(column), style))?.label(printable(&run.label)).legend(sample);
    }
    let mut legend = chart.configure_series_labels();
    Ok(legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 14)).background_style(WHITE).draw()?)
}
