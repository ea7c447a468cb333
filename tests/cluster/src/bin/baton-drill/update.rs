//! How long a stream stands still for an update of the weights, beside the time that loading them takes.

use std::path::Path;
use std::time::{Duration, Instant};

use baton_engine::{Checkpoint, Device, EngineOptions, KvCapacity};
use baton_tests::{Ask, Cluster, Model, Router, Stream, prompt};
use clap::Args;
use serde_json::json;
use tempfile::TempDir;

const TOKENS_BEFORE: usize = 8;
const TOKENS_AFTER: usize = 24;
/// The longest pause that is allowed, as a multiple of the time to load the weights.
const TARGET: f64 = 1.2;
const STEPS: [&str; 2] = ["even", "odd"];

#[derive(Args)]
pub struct UpdateArgs {
    /// The prompt's length
    #[arg(long, default_value_t = 512)]
    prompt_tokens: usize,
    /// How often to repeat each measurement
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// More flags for the workers, such as --weights-spool=DIR
    #[arg(last = true)]
    worker_flags: Vec<String>,
}

pub async fn run(args: UpdateArgs) {
    let (model, checkpoints) = (Model::real(), TempDir::new().unwrap());
    for (seed, step) in (1..).zip(STEPS) {
        baton_fixtures::retrained(&model.folder, &checkpoints.path().join(step), seed).unwrap();
    }
    let (cluster, folder) = (Cluster::split(&model).await, format!("--weights-dir={}", checkpoints.path().display()));
    let flags: Vec<&str> = args.worker_flags.iter().chain([&folder]).map(String::as_str).collect();
    let _workers = cluster.pair(&flags).await;

    let ask = Ask::new(prompt(1, args.prompt_tokens)).tokens((TOKENS_BEFORE + TOKENS_AFTER) as u32);
    let [mut loads, mut steady, mut kept, mut retracted] = [(); 4].map(|()| Vec::new());
    for _ in 0..args.rounds {
        loads.push(load_time(&checkpoints.path().join(STEPS[0])));
        steady.push(under_way(&cluster.router, &ask).await.longest_gap(Instant::now()).await);
        kept.push(gap_of_update(&cluster.router, &ask, "in_place", STEPS[0]).await);
        retracted.push(gap_of_update(&cluster.router, &ask, "retract", STEPS[1]).await);
    }
    let load = median("loading the weights into one engine", loads);
    median("longest gap, with no update", steady);
    let ratio = median("longest gap, with a pause that keeps the pages", kept) / load;
    median("longest gap, with a pause that retracts, and computes the prompt again", retracted);
    for phase in ["prepare", "quiet", "commit"] {
        let series = format!("baton_weight_update_phase_seconds_sum{{model=\"{}\",phase=\"{phase}\"", Model::NAME);
        let mean = cluster.router.metric(&series).await / (2.0 * f64::from(args.rounds));
        println!("the router's mean time to {phase}: {:.0} ms", 1000.0 * mean);
    }
    cluster.finish().await;
    println!("the pause is {ratio:.2} times the load, and the target is at most {TARGET}");
    assert!(ratio <= TARGET, "the target is missed");
}

/// Loads as a worker of this cluster does at its start: on one thread, into shared memory, from files in the kernel's cache.
fn load_time(folder: &Path) -> Duration {
    let options = EngineOptions {
        device: Device::Cpu,
        share_weights: true,
        kv: KvCapacity::Tokens(1024),
        ..EngineOptions::default()
    };
    let began = Instant::now();
    let _engine = baton_engine::load(&Checkpoint::open(folder).unwrap(), &options).unwrap();
    began.elapsed()
}

/// Pauses, updates and resumes as a trainer does, so that the checkpoint is read within the pause.
async fn gap_of_update(router: &Router, ask: &Ask, mode: &str, step: &str) -> Duration {
    let mut stream = under_way(router, ask).await;
    let update = async {
        router.post("/pause_generation", &json!({"mode": mode})).await.ok();
        router.post("/update_weights_from_disk", &json!({"model_path": step, "weight_version": step})).await.ok();
        router.post("/continue_generation", &json!({})).await.ok();
    };
    let ((), longest) = tokio::join!(update, stream.longest_gap(Instant::now()));
    let spans = &stream.so_far.choices[0].spans;
    assert!(spans.len() == 2 && spans[1].version == step, "the update missed the stream: {spans:?}");
    longest
}

async fn under_way(router: &Router, ask: &Ask) -> Stream {
    let mut stream = router.open(ask).await;
    stream.read(TOKENS_BEFORE).await;
    stream
}

/// Prints the times, and gives their median in seconds.
fn median(what: &str, mut times: Vec<Duration>) -> f64 {
    times.sort();
    let middle = times[times.len() / 2];
    println!("{what}: {} ms, of {:?}", middle.as_millis(), Vec::from_iter(times.iter().map(Duration::as_millis)));
    middle.as_secs_f64()
}
