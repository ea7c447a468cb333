//! Draws reports as an SVG, with a panel for each figure and in it a bar for each run.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::BenchReport;
use crate::table::figure;

type PlotPanel = (&'static str, fn(&BenchReport) -> Option<f64>);

const PANELS: [PlotPanel; 8] = [
    ("Output tokens/s (more is better)", |r| Some(r.output_tokens_per_s)),
    ("Goodput, requests/s (more is better)", |r| Some(r.goodput_per_s)),
    ("First token p50, ms", |r| Some(r.first_token_ms?.p50)),
    ("First token p99, ms", |r| Some(r.first_token_ms?.p99)),
    ("Token gap p50, ms", |r| Some(r.token_gap_ms?.p50)),
    ("Token gap p99, ms", |r| Some(r.token_gap_ms?.p99)),
    ("Longest token gap, ms", |r| Some(r.token_gap_ms?.max)),
    ("Time stalled, %", |r| Some(100.0 * r.stalled_share)),
];

/// Okabe and Ito's palette, which readers with any colour vision can tell apart.
pub(crate) const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(86, 180, 233),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(213, 94, 0),
];
pub(crate) const FONT: &str = "sans-serif";
const LINE: i32 = 22;
const BAR_WIDTH: i32 = 230;
const VALUE_WIDTH: i32 = 70;
const CHAR_WIDTH: i32 = 7;
const MAX_LABEL_CHARS: usize = 32;

pub(crate) fn draw(reports: &[BenchReport]) -> Result<String> {
    let label_width = reports.iter().map(|r| label(r).chars().count() as i32).max().unwrap_or(0) * CHAR_WIDTH + LINE;
    let panel = (label_width + BAR_WIDTH + VALUE_WIDTH, LINE * (reports.len() as i32 + 2));
    let rows = PANELS.len() / 2;
    let mut svg = String::new();
    {
        let size = (2 * panel.0 as u32, (2 * LINE + rows as i32 * panel.1) as u32);
        let root = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        root.fill(&WHITE)?;
        let (heading, body) = root.split_vertically(2 * LINE);
        let mut loads: Vec<_> = reports.iter().map(|report| report.load.replace(char::is_control, " ")).collect();
        loads.dedup();
        heading.draw_text(&format!("Load: {}", loads.join("; ")), &text(20, HPos::Left), (LINE / 2, LINE))?;
        for (area, panel) in body.split_evenly((rows, 2)).iter().zip(PANELS) {
            draw_panel(area, panel, reports, label_width)?;
        }
        root.present()?;
    }
    Ok(svg)
}

fn draw_panel(
    area: &DrawingArea<SVGBackend, Shift>,
    (title, value): PlotPanel,
    reports: &[BenchReport],
    left: i32,
) -> Result<()> {
    area.draw_text(title, &text(17, HPos::Left), (left, LINE / 2))?;
    let longest = reports.iter().filter_map(value).fold(f64::MIN_POSITIVE, f64::max);
    for (index, report) in reports.iter().enumerate() {
        let middle = LINE * (index as i32 + 1) + LINE / 2;
        let right = left + (value(report).unwrap_or(0.0) / longest * f64::from(BAR_WIDTH)) as i32;
        area.draw_text(&label(report), &text(15, HPos::Right), (left - 6, middle))?;
        let colour = COLOURS[index % COLOURS.len()].filled();
        area.draw(&Rectangle::new([(left, middle - 8), (right.max(left + 1), middle + 8)], colour))?;
        area.draw_text(&value(report).map_or("-".into(), figure), &text(15, HPos::Left), (right + 6, middle))?;
    }
    Ok(())
}

fn label(report: &BenchReport) -> String {
    report.label.chars().filter(|c| !c.is_control()).take(MAX_LABEL_CHARS).collect()
}

fn text(size: u32, side: HPos) -> TextStyle<'static> {
    TextStyle::from((FONT, size).into_font()).pos(Pos::new(side, VPos::Center))
}
