//! `baton bench`: puts a load on any OpenAI-compatible server and reports what its clients saw.

mod client;
mod driver;
mod files;
mod load;
mod load_args;
pub mod plan;
mod plot;
mod report;
mod table;
mod trace;
mod words;

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};

pub use self::client::client_for;
use self::files::{check_outputs, write};
pub use self::load::{Clients, LoadRequest, PromptBlock, ScheduledRequest, Workload};
pub use self::load_args::{LoadArgs, LoadKind};
pub use self::report::{BenchReport, Latency, LatencyTargets, ReportedUsage, RequestTiming};
pub use self::trace::Trace;

#[derive(Args, Debug, Clone)]
pub struct BenchArgs {
    /// The server, such as http://127.0.0.1:8000; leave it out to only compare saved runs
    #[arg(required_unless_present = "compare")]
    pub url: Option<String>,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long)]
    pub model: Option<String>,
    /// Sent as a bearer token
    #[arg(long, value_name = "KEY")]
    pub api_key: Option<String>,
    /// The sequence length that a trace is scaled to [default: what the server reports]
    #[arg(long, value_name = "N")]
    pub max_model_len: Option<u32>,
    /// Send the same words in every run, so that a cache can hit; otherwise each run has its own
    #[arg(long)]
    pub reuse_prompts: bool,
    /// Count a request as failed after this long
    #[arg(long, default_value_t = 600, value_name = "SECONDS", value_parser = value_parser!(u32).range(1..))]
    pub request_timeout_seconds: u32,
    /// Print JSON in place of the table
    #[arg(long)]
    pub json: bool,
    /// Save this run as JSON
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// This run's name in tables and plots [default: the URL]
    #[arg(long)]
    pub label: Option<String>,
    /// Saved runs to show beside this one
    #[arg(long, value_name = "FILES", value_delimiter = ',')]
    pub compare: Vec<PathBuf>,
    /// Draw the runs side by side
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
    #[command(flatten)]
    pub load: LoadArgs,
    #[command(flatten)]
    pub targets: LatencyTargets,
}

/// Fails, after reporting, if no request succeeded.
pub async fn run(args: BenchArgs) -> Result<()> {
    let mut reports = args.compare.iter().map(|path| BenchReport::read(path)).collect::<Result<Vec<_>>>()?;
    check_outputs(args.output.as_deref(), args.plot.as_deref())?;
    let measured = match &args.url {
        Some(url) => Some(measure(url, &args).await?),
        None => None,
    };
    reports.extend(measured.clone());
    let shown = match &measured {
        _ if !args.json => table::render(&reports),
        Some(report) => serde_json::to_string_pretty(report)?,
        None => serde_json::to_string_pretty(&reports)?,
    };
    let printed = writeln!(std::io::stdout(), "{shown}");
    if let Some((path, report)) = args.output.as_ref().zip(measured.as_ref()) {
        write(path, serde_json::to_string_pretty(report)?)?;
    }
    if let Some(path) = &args.plot {
        write(path, plot::draw(&reports)?)?;
    }
    ensure!(measured.is_none_or(|report| report.completed > 0), "no request succeeded");
    Ok(printed?)
}

/// Runs the load against `url`. An interrupt ends it early, with the figures so far.
pub async fn measure(url: &str, args: &BenchArgs) -> Result<BenchReport> {
    let trace = args.load.read_trace()?;
    let salt = if args.reuse_prompts { args.load.seed } else { rand::random() };
    let timeout = Duration::from_secs(args.request_timeout_seconds.into());
    let server = client::ServerClient::connect(url, args.model.clone(), args.api_key.clone(), timeout).await?;
    let load = args.load.build(trace.as_ref(), args.max_model_len.or(server.max_length))?;
    let (timings, window) = driver::drive(&server, &load, salt).await?;
    let mut report = BenchReport::new(&timings, window, args.targets);
    report.label = args.label.clone().unwrap_or_else(|| server.name());
    (report.model, report.load) = (server.model, load.description);
    Ok(report)
}
