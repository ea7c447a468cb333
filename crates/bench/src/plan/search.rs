//! Finds the fewest workers, and their best split, by simulating one cluster after another.

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::profile::MeasuredGroups;
use super::{CostProfile, Simulated, Split, simulate};
use crate::{BenchReport, Latency, LatencyTargets, LoadArgs, LoadKind, RequestTiming, Trace, Workload};

pub(super) const MAX_WORKERS: u32 = 512;
/// With more workers than this, evenly spaced splits are tried, and then those next to the best.
const SPLITS_TRIED: u32 = 12;
/// A load is steady once it has lasted this many TTFT targets. A cluster that is 4% short has by then built up a queue
/// that misses the target.
const STEADY_TARGETS: f64 = 30.0;
/// It must also have lasted this many whole requests, so that the streams have long reached their full number.
const STEADY_REQUESTS: u32 = 10;
/// The bounds on a load whose length the user left open.
const FEWEST_REQUESTS: u32 = 200;
const MOST_REQUESTS: u32 = 50_000;

/// What the simulator expects of one split.
#[derive(Clone, Debug, Serialize)]
pub struct Prediction {
    #[serde(flatten)]
    pub split: Split,
    /// The share of requests that meet both targets.
    pub attainment: f64,
    /// The share that are refused or get their first token late.
    pub late: f64,
    /// The share whose tokens then come too slowly.
    pub slow: f64,
    pub report: BenchReport,
}

#[derive(Serialize)]
pub(super) struct ClusterPlan {
    pub load: String,
    pub best: Split,
    /// What one worker of each role is, if its ranks hold whole experts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub groups: Option<MeasuredGroups>,
    /// Whether it reaches the attainment that was asked for.
    pub sufficient: bool,
    /// The targets that some of its requests miss, in words.
    pub misses: Vec<String>,
    /// These go by rising number of prefill workers. The last is of the same workers unsplit.
    pub predictions: Vec<Prediction>,
}

pub(super) struct Planner {
    profile: CostProfile,
    load: Workload,
    targets: LatencyTargets,
    needed: f64,
    /// How long arrivals must go on to show a steady state.
    steady_seconds: f64,
    progress: ProgressBar,
}

impl Planner {
    /// Unless `args` say how long the load is, it is made long enough to be steady.
    pub fn new(
        profile: CostProfile,
        args: &LoadArgs,
        trace: Option<&Trace>,
        targets: LatencyTargets,
        needed: f64,
    ) -> Result<Self> {
        let mut load = args.build(trace, Some(profile.max_length))?;
        profile.check_fits(&load)?;
        let lone_seconds = load.representative_requests().map(|request| profile.lone_seconds(&request)).sum::<f64>()
            / load.representative_requests().count() as f64;
        let steady_seconds =
            (STEADY_TARGETS * targets.first_token_target_ms / 1000.0).max(f64::from(STEADY_REQUESTS) * lone_seconds);
        if args.requests.is_none() && args.duration.is_none() && trace.is_none() && args.load != LoadKind::Mixed {
            let requests = match (&load.clients, args.rate) {
                // Clients all start at once, which must be a small part of the run.
                (Some(clients), _) => 2 * STEADY_REQUESTS * clients.count,
                (None, rate) => ((rate.unwrap_or_default() * steady_seconds).ceil() as u32).max(FEWEST_REQUESTS),
            };
            let args = LoadArgs { requests: Some(requests.min(MOST_REQUESTS)), ..args.clone() };
            load = args.build(None, None)?;
        }
        let style = ProgressStyle::with_template("{spinner} {elapsed}  simulated {pos} clusters; now {msg} workers")?;
        Ok(Self {
            profile,
            load,
            targets,
            needed,
            steady_seconds,
            progress: ProgressBar::no_length().with_style(style),
        })
    }

    /// Warns if the load is too short for queues to build.
    pub fn warning(&self) -> Option<String> {
        let seconds = self.load.arrivals.last()?.at.as_secs_f64();
        if self.load.window.is_some() || seconds >= self.steady_seconds / 2.0 {
            return None;
        }
        Some(format!(
            "the load lasts {seconds:.0} s, so this plan is for a burst; a steady rate needs about {:.0} s of it",
            self.steady_seconds
        ))
    }

    pub fn plan(&self, workers: Option<u32>) -> ClusterPlan {
        let predictions = workers.map_or_else(|| self.fewest(), |workers| self.splits(workers));
        self.progress.finish_and_clear();
        let Prediction { split, attainment, late, slow, .. } = *best(&predictions);
        let LatencyTargets { first_token_target_ms, token_gap_target_ms } = self.targets;
        let misses = [(late, "first-token", first_token_target_ms), (slow, "token-gap", token_gap_target_ms)];
        let misses = misses.into_iter().filter(|&(share, ..)| share > 0.0).map(|(share, target, ms)| {
            format!("{:.0}% of requests miss --{target}-target-ms {ms}", (100.0 * share).ceil())
        });
        let (load, sufficient) = (self.load.description.clone(), attainment >= self.needed);
        ClusterPlan {
            load,
            best: split,
            groups: self.profile.groups.clone(),
            sufficient,
            misses: misses.collect(),
            predictions,
        }
    }

    fn predict(&self, split: Split) -> Prediction {
        self.progress.set_message((split.prefill + split.decode + split.both).to_string());
        let Simulated { report, samples, .. } = simulate(&self.profile, &self.load, split, self.targets, false);
        self.progress.inc(1);
        let offered = report.requests_per_s + report.failed as f64 / report.seconds;
        let attainment = if offered > 0.0 { report.goodput_per_s / offered } else { 0.0 };
        let ended: Vec<&RequestTiming> = samples.iter().filter(|sample| sample.outcome.is_some()).collect();
        let missing = |meets: fn(&RequestTiming, LatencyTargets) -> bool| {
            ended.iter().filter(|sample| !meets(sample, self.targets)).count() as f64 / ended.len().max(1) as f64
        };
        let (late, slow) = (missing(RequestTiming::starts_in_time), missing(RequestTiming::streams_in_time));
        Prediction { split, attainment, late, slow, report }
    }

    fn splits(&self, workers: u32) -> Vec<Prediction> {
        let predict = |prefill: u32| self.predict(Split { prefill, decode: workers - prefill, both: 0 });
        let mut stride = (workers - 1).div_ceil(SPLITS_TRIED).max(1);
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
        tried.push(self.predict(Split { prefill: 0, decode: 0, both: workers }));
        tried
    }

    /// Doubles the workers until they suffice, and then bisects.
    fn fewest(&self) -> Vec<Prediction> {
        let suffices = |splits: &[Prediction]| best(splits).attainment >= self.needed;
        let (mut too_few, mut enough, mut splits) = (0, 1, self.splits(1));
        while !suffices(&splits) {
            if enough >= MAX_WORKERS {
                return splits;
            }
            let more = self.splits(2 * enough);
            if !suffices(&more) && !gains(&splits, &more) {
                return splits;
            }
            (too_few, enough, splits) = (enough, 2 * enough, more);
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

/// Attainment counts first, since a split that refuses most requests can still have a short run, and so a high rate.
fn best(predictions: &[Prediction]) -> &Prediction {
    let score = |it: &Prediction| (it.attainment, it.report.goodput_per_s, -it.late - it.slow);
    predictions.iter().fold(&predictions[0], |best, next| if score(next) > score(best) { next } else { best })
}

/// Whether more workers helped. They stop helping once a request runs as fast as it would alone.
fn gains(fewer: &[Prediction], more: &[Prediction]) -> bool {
    let [before, after] = [fewer, more].map(|splits| &splits.last().expect("the unsplit workers are there").report);
    let falls = |latency: fn(&BenchReport) -> Option<Latency>| {
        latency(before).zip(latency(after)).is_some_and(|(before, after)| after.mean < 0.98 * before.mean)
    };
    before.failed > 0
        || best(more).attainment > best(fewer).attainment
        || falls(|report| report.first_token_ms)
        || falls(|report| report.token_gap_ms)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::super::plot;
    use super::super::profile::MeasuredGroup;
    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        load: LoadArgs,
        #[command(flatten)]
        targets: LatencyTargets,
    }

    fn planner(flags: &str) -> Planner {
        let Flags { load, targets } = Flags::parse_from(["plan"].into_iter().chain(flags.split(' ')));
        let profile = r#"{"format": 1, "model": "m", "max_length": 4096, "kv_tokens": 65536, "step": 0.01,
            "prefill": {"token": 0.001, "attention": 0}, "decode": {"token": 0.004, "attention": 0}}"#;
        Planner::new(CostProfile::parse(profile).unwrap(), &load, None, targets, 0.9).unwrap()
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
    fn the_ranks_of_a_group_share_the_load_and_wait_for_each_other() {
        let mut planner = planner("--load poisson --rate 2 --requests 60 --prompt-tokens 400 --output-tokens 40");
        let gap = |planner: &Planner, both| {
            planner.predict(Split { prefill: 0, decode: 0, both }).report.token_gap_ms.unwrap().mean
        };
        let (one, four) = (gap(&planner, 1), gap(&planner, 4));
        let group = MeasuredGroup { device: "cpu/dp4".into(), ranks: 4 };
        planner.profile.groups = Some(MeasuredGroups { prefill: group.clone(), decode: group });
        let together = gap(&planner, 1);
        assert!(1.2 * four < together && together < one, "{four} ms apart, {together} together, {one} on one");
    }

    fn workers(split: Split) -> u32 {
        split.prefill + split.decode + split.both
    }

    #[test]
    fn the_plan_is_the_fewest_workers_and_its_best_split_leans_to_the_heavy_phase() {
        let best_split = |plan: &ClusterPlan| best(plan.predictions.split_last().unwrap().1).split;
        let prompts = planner("--load poisson --rate 4 --requests 120 --prompt-tokens 1000 --output-tokens 4");
        let plan = prompts.plan(None);
        assert!(plan.sufficient && best_split(&plan).prefill >= 3 * best_split(&plan).decode, "{:?}", plan.best);
        assert!(!prompts.plan(Some(workers(plan.best) - 1)).sufficient);

        let plan =
            planner("--load poisson --rate 4 --requests 120 --prompt-tokens 100 --output-tokens 200").plan(Some(4));
        assert!(plan.sufficient && best_split(&plan).decode >= 3 * best_split(&plan).prefill, "{:?}", plan.best);
    }

    #[test]
    fn a_rate_is_sized_for_its_steady_state_and_a_burst_is_called_one() {
        // Its prompts alone keep 4 workers busy.
        let load = "--load poisson --rate 20 --prompt-tokens 200 --output-tokens 2 --first-token-target-ms 1000";
        let (steady, burst) = (planner(load), planner(&format!("{load} --requests 8")));
        assert!(workers(steady.plan(None).best) > 4 && steady.warning().is_none());
        assert!(workers(burst.plan(None).best) < 4 && burst.warning().unwrap().contains("for a burst"));
    }

    #[test]
    fn workers_are_split_only_where_that_wins() {
        assert_eq!(planner("--requests 2").plan(None).best, Split { prefill: 0, decode: 0, both: 1 });
        let disturbed =
            "--load poisson --rate 4 --requests 120 --prompt-tokens 1000 --output-tokens 50 --token-gap-target-ms 30";
        assert_eq!(planner(disturbed).plan(Some(8)).best, Split { prefill: 5, decode: 3, both: 0 });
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
    fn a_target_that_no_cluster_meets_is_named_after_a_short_search() {
        for flag in ["--first-token-target-ms 5", "--token-gap-target-ms 5"] {
            let plan =
                planner(&format!("--load poisson --rate 1 --requests 40 --prompt-tokens 32 --output-tokens 16 {flag}"))
                    .plan(None);
            assert!(!plan.sufficient && workers(plan.best) <= 8, "{:?}", plan.best);
            assert_eq!(plan.misses, [format!("100% of requests miss {flag}")]);
        }
    }

    #[test]
    fn a_profile_of_a_later_format_or_with_no_speed_is_refused() {
        let good = serde_json::to_string(&planner("--requests 1").profile).unwrap();
        assert!(CostProfile::parse(&good.replace(r#""format":1"#, r#""format":3"#)).is_err());
        assert!(CostProfile::parse(&good.replace(r#""step":0.01"#, r#""step":-1"#)).is_err());
    }
}
