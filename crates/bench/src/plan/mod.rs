//! `baton plan`: how many workers of each role a load needs, by simulating the cluster.

mod plot;
mod profile;
mod simulate;

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgGroup, Args, value_parser};
use serde::Serialize;

pub use profile::Profile;
pub use simulate::{Split, simulate};

use crate::table::figure;
use crate::{Load, LoadArgs, Report, Targets};

const MAX_WORKERS: u32 = 512;
/// With more workers than this, evenly spaced splits are tried, and then those next to the best.
const SPLITS_TRIED: u32 = 12;

#[derive(Args, Debug, Clone)]
#[command(group(ArgGroup::new("costs").required(true)))]
pub struct PlanArgs {
    /// An idle cluster with one worker that decodes, whose costs are measured first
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
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(2..=i64::from(MAX_WORKERS)))]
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
    pub targets: Targets,
}

/// What the simulator expects of one split.
#[derive(Clone, Debug, Serialize)]
pub struct Prediction {
    #[serde(flatten)]
    pub split: Split,
    /// The share of requests that meet both targets.
    pub attainment: f64,
    pub report: Report,
}

#[derive(Serialize)]
struct Plan {
    load: String,
    best: Split,
    /// Whether it reaches the attainment that was asked for.
    sufficient: bool,
    /// By rising number of prefill workers, and last the same workers unsplit.
    predictions: Vec<Prediction>,
}

pub async fn plan(args: PlanArgs) -> Result<()> {
    crate::check_outputs(args.save_profile.as_deref(), args.plot.as_deref())?;
    let trace = args.load.read_trace()?;
    let profile = match (&args.profile, &args.url) {
        (Some(path), _) => Profile::read(path)?,
        (None, url) => {
            let admin_key = args.admin_key.clone().or(args.api_key.clone());
            Profile::measure(url.as_deref().unwrap_or_default(), args.api_key.clone(), admin_key).await?
        }
    };
    if let Some(path) = &args.save_profile {
        crate::write(path, serde_json::to_string_pretty(&profile)?)?;
    }
    let load = args.load.build(trace.as_ref(), Some(profile.max_length))?;
    profile.check_fits(&load)?;
    let planner = Planner { profile, load, targets: args.targets, needed: f64::from(args.attainment) / 100.0 };
    let plan = planner.plan(args.workers);

    let text = if args.json { serde_json::to_string_pretty(&plan)? } else { describe(&plan, args.attainment) };
    writeln!(std::io::stdout(), "{text}")?;
    args.plot.map_or(Ok(()), |path| crate::write(&path, plot::draw(&plan.load, &plan.predictions)?))
}

struct Planner {
    profile: Profile,
    load: Load,
    targets: Targets,
    needed: f64,
}

impl Planner {
    fn plan(&self, workers: Option<u32>) -> Plan {
        let mut predictions = workers.map_or_else(|| self.fewest(), |workers| self.splits(workers));
        let Prediction { split, attainment, .. } = *best(&predictions);
        predictions.push(self.predict(Split { prefill: 0, decode: 0, both: split.prefill + split.decode }));
        Plan { load: self.load.description.clone(), best: split, sufficient: attainment >= self.needed, predictions }
    }

    fn predict(&self, split: Split) -> Prediction {
        let (report, _) = simulate(&self.profile, &self.load, split, self.targets, false);
        let offered = report.requests_per_s + report.failed as f64 / report.seconds;
        Prediction { split, attainment: if offered > 0.0 { report.goodput_per_s / offered } else { 0.0 }, report }
    }

    fn splits(&self, workers: u32) -> Vec<Prediction> {
        let predict = |prefill: u32| self.predict(Split { prefill, decode: workers - prefill, both: 0 });
        let mut stride = (workers - 1).div_ceil(SPLITS_TRIED);
        let mut tried: Vec<Prediction> = (1..workers).step_by(stride as usize).map(predict).collect();
        while stride > 1 {
            stride = stride.div_ceil(2);
            let centre = best(&tried).split.prefill;
            for prefill in [centre.saturating_sub(stride), centre + stride] {
                if (1..workers).contains(&prefill) && tried.iter().all(|it| it.split.prefill != prefill) {
                    tried.push(predict(prefill));
                }
            }
        }
        tried.sort_by_key(|prediction| prediction.split.prefill);
        tried
    }

    /// Doubles the workers until they suffice, and then bisects.
    fn fewest(&self) -> Vec<Prediction> {
        let suffices = |splits: &[Prediction]| best(splits).attainment >= self.needed;
        let (mut too_few, mut enough, mut splits) = (1, 2, self.splits(2));
        while !suffices(&splits) {
            // Once each request can have workers of its own, more do not help.
            let clients = self.load.clients.as_ref().map_or(0, |clients| clients.count as usize);
            if enough >= MAX_WORKERS || enough as usize > 2 * (self.load.arrivals.len() + clients) {
                return splits;
            }
            (too_few, enough) = (enough, 2 * enough);
            splits = self.splits(enough);
        }
        while enough - too_few > 1 {
            let middle = too_few.midpoint(enough);
            match self.splits(middle) {
                fewer if suffices(&fewer) => (enough, splits) = (middle, fewer),
                _ => too_few = middle,
            }
        }
        splits
    }
}

/// Attainment first: a split that refuses most requests can still have a short run, and so a high rate.
fn best(predictions: &[Prediction]) -> &Prediction {
    let score = |prediction: &Prediction| (prediction.attainment, prediction.report.goodput_per_s);
    predictions.iter().fold(&predictions[0], |best, next| if score(next) > score(best) { next } else { best })
}

fn describe(plan: &Plan, attainment: u8) -> String {
    let mut text = format!("Load: {}\n\n", plan.load);
    text += "prefill  decode  both  goodput/s  on target  tokens/s  first token p99  token gap p99\n";
    for Prediction { split: Split { prefill, decode, both }, attainment, report } in &plan.predictions {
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
    let Split { prefill, decode, .. } = plan.best;
    if plan.predictions.iter().all(|prediction| prediction.attainment == 0.0) {
        return text + "\nNo split meets the targets for any request. More workers do not make a lone request faster.";
    }
    let verdict = if plan.sufficient { "meet" } else { "do best, but do not meet" };
    text + &format!(
        "\n{prefill} prefill and {decode} decode workers {verdict} the targets for {attainment}% of requests."
    )
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        load: LoadArgs,
        #[command(flatten)]
        targets: Targets,
    }

    fn planner(flags: &str) -> Planner {
        let Flags { load, targets } = Flags::parse_from(["plan"].into_iter().chain(flags.split(' ')));
        let profile = r#"{"format": 1, "model": "m", "max_length": 4096, "kv_tokens": 65536, "step": 0.01,
            "prefill": {"token": 0.001, "attention": 0}, "decode": {"token": 0.004, "attention": 0}}"#;
        Planner {
            profile: Profile::parse(profile).unwrap(),
            load: load.build(None, None).unwrap(),
            targets,
            needed: 0.9,
        }
    }

    #[test]
    fn a_lone_request_takes_what_its_profile_says() {
        let planner = planner("--prompt-tokens 500 --output-tokens 20 --requests 3");
        let report = planner.predict(Split { prefill: 1, decode: 1, both: 0 }).report;
        assert_eq!((report.completed, report.output_tokens), (3, 60));
        assert!((report.first_token_ms.unwrap().p50 - (10.0 + 499.0 + 14.0)).abs() < 2.0, "{report:?}");
        assert!((report.token_gap_ms.unwrap().p50 - 14.0).abs() < 0.1, "{report:?}");
    }

    #[test]
    fn the_plan_is_the_fewest_workers_and_leans_to_the_heavy_phase() {
        let prompts = planner("--load poisson --rate 4 --requests 120 --prompt-tokens 1000 --output-tokens 4");
        let Plan { best, sufficient, .. } = prompts.plan(None);
        assert!(sufficient && best.prefill >= 3 * best.decode, "{best:?}");
        assert!(!prompts.plan(Some(best.prefill + best.decode - 1)).sufficient);

        let answers = planner("--load poisson --rate 4 --requests 120 --prompt-tokens 100 --output-tokens 200");
        let Plan { best, sufficient, .. } = answers.plan(None);
        assert!(sufficient && best.decode >= 3 * best.prefill, "{best:?}");
    }

    #[test]
    fn the_plot_has_a_point_for_each_split() {
        for workers in [2, 5] {
            let plan = planner("--requests 2").plan(Some(workers));
            let svg = plot::draw(&plan.load, &plan.predictions).unwrap();
            assert_eq!(svg.matches(r#"r="3""#).count(), workers as usize - 1, "{svg}");
        }
    }

    #[test]
    fn a_target_that_no_cluster_meets_is_said_to_be_so() {
        assert!(!planner("--requests 2 --first-token-target-ms 5").plan(None).sufficient);
    }

    #[test]
    fn a_profile_of_a_later_format_or_with_no_speed_is_refused() {
        let good = serde_json::to_string(&planner("--requests 1").profile).unwrap();
        assert!(Profile::parse(&good.replace(r#""format":1"#, r#""format":2"#)).is_err());
        assert!(Profile::parse(&good.replace(r#""step":0.01"#, r#""step":-1"#)).is_err());
    }
}
