//! `baton plan`: how many workers of each role a load needs, by simulating the cluster.

mod plot;
mod profile;
mod search;
mod simulate;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args, value_parser};

pub use profile::CostProfile;
pub use simulate::{Simulated, Split, simulate};

use self::profile::MeasuredGroups;
use self::search::{ClusterPlan, MAX_WORKERS, Planner, Prediction};

use crate::table::figure;
use crate::{LatencyTargets, LoadArgs};

#[derive(Args, Debug, Clone)]
#[command(group(ArgGroup::new("costs").required(true)))]
pub struct PlanArgs {
    /// An idle cluster with one worker or group that decodes, whose costs are measured first
    #[arg(group = "costs")]
    pub url: Option<String>,
    /// Costs that --save-profile wrote earlier
    #[arg(long, value_name = "FILE", group = "costs")]
    pub profile: Option<PathBuf>,
    /// Save the measured costs
    #[arg(long, value_name = "FILE", requires = "url")]
    pub save_profile: Option<PathBuf>,
    /// Sent as a bearer token
    #[arg(long, value_name = "KEY")]
    pub api_key: Option<String>,
    /// The key for the cluster view [default: the API key]
    #[arg(long, value_name = "KEY")]
    pub admin_key: Option<String>,
    /// Compare the splits of this many workers [default: the fewest that reach --attainment]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_WORKERS)))]
    pub workers: Option<u32>,
    /// The share of requests, in percent, that must meet both targets
    #[arg(long, default_value_t = 90, value_name = "PERCENT", value_parser = value_parser!(u8).range(1..=100))]
    pub attainment: u8,
    /// Print JSON in place of the table
    #[arg(long)]
    pub json: bool,
    /// Draw goodput against the split
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
    #[command(flatten)]
    pub load: LoadArgs,
    #[command(flatten)]
    pub targets: LatencyTargets,
}

/// Fails, after reporting, if it was to find a cluster that meets the targets and there is none.
pub async fn plan(args: PlanArgs) -> Result<()> {
    crate::files::check_outputs(args.save_profile.as_deref(), args.plot.as_deref())?;
    let trace = args.load.read_trace()?;
    let profile = match (&args.profile, &args.url) {
        (Some(path), _) => CostProfile::read(path)?,
        (None, url) => {
            let admin_key = args.admin_key.clone().or(args.api_key.clone());
            CostProfile::measure(url.as_deref().unwrap_or_default(), args.api_key.clone(), admin_key).await?
        }
    };
    if let Some(path) = &args.save_profile {
        crate::files::write(path, serde_json::to_string_pretty(&profile)?)?;
    }
    let planner = Planner::new(profile, &args.load, trace.as_ref(), args.targets, f64::from(args.attainment) / 100.0)?;
    if let Some(warning) = planner.warning() {
        eprintln!("warning: {warning}");
    }
    let plan = planner.plan(args.workers);

    let text = if args.json { serde_json::to_string_pretty(&plan)? } else { describe(&plan, args.attainment) };
    writeln!(std::io::stdout(), "{text}")?;
    if let Some(path) = &args.plot {
        crate::files::write(path, plot::draw(&plan.load, &plan.predictions)?)?;
    }
    ensure!(plan.sufficient || args.workers.is_some(), "no cluster meets the targets: {}", plan.misses.join(", and "));
    Ok(())
}

fn describe(plan: &ClusterPlan, attainment: u8) -> String {
    let mut text = format!("Load: {}\n", plan.load);
    if let Some(MeasuredGroups { prefill, decode }) = &plan.groups {
        text += &format!("A prefill worker is a whole {}, and any other a whole {}\n", prefill.device, decode.device);
    }
    text += "\n";
    text += "prefill  decode  both  goodput/s  on target  tokens/s  first token p99  token gap p99\n";
    for Prediction { split: Split { prefill, decode, both }, attainment, report, .. } in &plan.predictions {
        let p99 = |latency: Option<crate::Latency>| latency.map_or("-".into(), |it| figure(it.p99) + " ms");
        text += &format!(
            "{prefill:7}  {decode:6}  {both:4}  {:>9}  {:8.0}%  {:>8}  {:>15}  {:>13}\n",
            figure(report.goodput_per_s),
            100.0 * attainment,
            figure(report.output_tokens_per_s),
            p99(report.first_token_ms),
            p99(report.token_gap_ms),
        );
    }
    let workers = match plan.best {
        Split { both: 0, prefill, decode } => format!("{prefill} prefill and {decode} decode"),
        Split { both, .. } => format!("{both} unsplit (--role both)"),
    };
    let verdict = if plan.sufficient { "meet" } else { "do best, but do not meet" };
    text + &format!("\nThese workers {verdict} the targets for {attainment}% of requests: {workers}.")
}
