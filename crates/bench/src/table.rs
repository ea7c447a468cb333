//! Prints reports as a table, with one column for each.

use crate::{BenchReport, Latency};

type TableRow = (&'static str, fn(&BenchReport) -> String);

const ROWS: [TableRow; 13] = [
    ("", |r| r.label.clone()),
    ("model", |r| r.model.clone()),
    ("load", |r| r.load.clone()),
    ("seconds", |r| figure(r.seconds)),
    ("requests done / failed", |r| format!("{} / {}", r.completed, r.failed)),
    ("tokens in / cached / out", |r| format!("{} / {} / {}", r.prompt_tokens, r.cached_tokens, r.output_tokens)),
    ("first token p50 / p99 / max, ms", |r| percentiles(r.first_token_ms)),
    ("token gap p50 / p99 / max, ms", |r| percentiles(r.token_gap_ms)),
    ("time stalled", |r| format!("{:.1}%", 100.0 * r.stalled_share)),
    ("output tokens/s", |r| figure(r.output_tokens_per_s)),
    ("requests/s", |r| figure(r.requests_per_s)),
    ("goodput, requests/s", |r| figure(r.goodput_per_s)),
    ("targets first token / gap, ms", |r| {
        format!("{} / {}", r.targets.first_token_target_ms, r.targets.token_gap_target_ms)
    }),
];

/// Prints a number with about three significant digits.
pub(crate) fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&bound| value < bound && value != 0.0).count();
    format!("{value:.decimals$}")
}

fn percentiles(latency: Option<Latency>) -> String {
    latency.map_or("-".into(), |latency| [latency.p50, latency.p99, latency.max].map(figure).join(" / "))
}

pub(crate) fn render(reports: &[BenchReport]) -> String {
    let names = ROWS.map(|(name, _)| name.to_owned());
    let mut lines = vec![String::new(); ROWS.len()];
    for column in std::iter::once(names).chain(reports.iter().map(|report| ROWS.map(|(_, cell)| cell(report)))) {
        let width = column.iter().map(|cell| cell.chars().count()).max().unwrap_or(0) + 3;
        for (line, cell) in lines.iter_mut().zip(column) {
            *line += &format!("{cell:width$}");
        }
    }
    for report in reports {
        lines.extend(report.errors.iter().map(|(error, count)| format!("{}: {count} failed: {error}", report.label)));
    }
    lines.iter().map(|line| line.trim_end().replace(char::is_control, " ")).collect::<Vec<_>>().join("\n")
}
