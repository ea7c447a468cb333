//! Draws goodput against the split, as an SVG.

use anyhow::Result;
use plotters::prelude::*;

use super::Prediction;
use crate::plot::{COLOURS, FONT};

/// The last prediction is of the same workers unsplit.
pub(super) fn draw(load: &str, predictions: &[Prediction]) -> Result<String> {
    let (splits, unsplit): (Vec<_>, Vec<_>) = predictions.iter().partition(|it| it.split.both == 0);
    let workers = unsplit.first().map_or(0, |it| it.split.both);
    let highest = predictions.iter().map(|it| it.report.goodput_per_s).fold(1e-3, f64::max);
    let mut svg = String::new();
    {
        let root = SVGBackend::with_string(&mut svg, (720, 420)).into_drawing_area();
        root.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&root)
            .caption(format!("Simulated: {workers} workers, {load}"), (FONT, 20))
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(60)
            .build_cartesian_2d(0..workers, 0.0..1.25 * highest)?;
        let mut mesh = chart.configure_mesh();
        mesh.x_desc("Prefill workers")
            .y_desc("Goodput, requests/s")
            .label_style((FONT, 15))
            .light_line_style(TRANSPARENT)
            .draw()?;
        let points = splits.iter().map(|it| (it.split.prefill, it.report.goodput_per_s)).collect();
        let level = unsplit.iter().flat_map(|it| [0, workers].map(|x| (x, it.report.goodput_per_s))).collect();
        let lines: [(_, Vec<_>, _, _); 2] =
            [("split", points, COLOURS[0], 3), ("every worker does both", level, COLOURS[2], 0)];
        for (name, points, colour, dot) in lines {
            let series = chart.draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(dot))?;
            series.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2)));
        }
        chart.configure_series_labels().position(SeriesLabelPosition::UpperRight).label_font((FONT, 15)).draw()?;
        root.present()?;
    }
    Ok(svg)
}
