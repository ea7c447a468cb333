//! The role balancer against fixed splits, on 64 simulated workers, under a load that swings every minute between
//! long prompts and long answers.

use std::time::Duration;

use baton_bench::plan::{CostProfile, Simulated, Split, simulate};
use baton_bench::{LatencyTargets, LoadRequest, PromptBlock, ScheduledRequest, Workload};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

const WORKERS: u32 = 64;
const PHASE_SECONDS: f64 = 60.0;
/// Requests a second, prompt tokens and answer tokens. Each keeps about three quarters of the workers busy.
const PHASES: [(f64, u32, u32); 2] = [(20.0, 1024, 16), (36.0, 128, 192)];
/// Made up: a worker that prefills 450 tokens a second, and decodes 18 streams within the gap target.
const PROFILE: &str = r#"{"format": 1, "model": "made up", "max_length": 8192, "kv_tokens": 32768, "step": 0.025,
    "prefill": {"token": 0.002, "attention": 4e-7}, "decode": {"token": 0.0036, "attention": 2e-6}}"#;

fn swinging_load() -> Workload {
    let (mut rng, mut arrivals, mut at) = (StdRng::seed_from_u64(1), Vec::new(), 0.0);
    while at < 4.0 * PHASE_SECONDS {
        let (rate, tokens, output_tokens) = PHASES[(at / PHASE_SECONDS) as usize % 2];
        let request = LoadRequest { prompt: vec![PromptBlock { id: arrivals.len() as u64, tokens }], output_tokens };
        arrivals.push(ScheduledRequest { at: Duration::from_secs_f64(at), request });
        at -= (1.0 - rng.random::<f64>()).ln() / rate;
    }
    Workload { description: "swinging".into(), arrivals, clients: None, window: None }
}

fn main() -> anyhow::Result<()> {
    let (profile, load) = (CostProfile::parse(PROFILE)?, swinging_load());
    let targets = LatencyTargets { first_token_target_ms: 5000.0, token_gap_target_ms: 100.0 };
    let run = |prefill: u32, balance: bool| {
        let Simulated { report, role_changes: changes, .. } =
            simulate(&profile, &load, Split { prefill, decode: WORKERS - prefill, both: 0 }, targets, balance);
        // Over the load's own length, so that a split is not also charged for the time that its backlog takes.
        let goodput = report.goodput_per_s * report.seconds / (4.0 * PHASE_SECONDS);
        let kind = if balance { "balanced from" } else { "fixed at" };
        println!("{kind} {prefill} prefill workers: {goodput:.1} requests/s on target, {changes} role changes");
        goodput
    };
    println!("offered: {:.1} requests/s", load.arrivals.len() as f64 / (4.0 * PHASE_SECONDS));
    let balanced = run(WORKERS / 2, true);
    let fixed = (8..WORKERS).step_by(4).map(|prefill| run(prefill, false)).fold(0.0, f64::max);
    println!("balancer / best fixed split: {:.2}", balanced / fixed);
    Ok(())
}
