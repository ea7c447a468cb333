//! Goodput and memory as the offered load grows past what the cluster can do.

use std::time::{Duration, Instant};

use baton_tests::{Ask, Cluster, Model, Process, Router, prompt};
use clap::Args;
use futures::future::join_all;
use tokio::time::sleep;
use tonic::Code;

const PROMPT_TOKENS: usize = 128;
const ANSWER_TOKENS: u32 = 32;
/// A request counts towards goodput if it meets both.
const FIRST_TOKEN_TARGET: Duration = Duration::from_secs(2);
const MEAN_GAP_TARGET: Duration = Duration::from_millis(100);
/// Half of the first-token target may be spent in a queue.
const ROUTER_FLAGS: [&str; 4] = ["--disaggregate", "always", "--queue-timeout-ms", "1000"];

#[derive(Args)]
pub struct OverloadArgs {
    /// How long each rate is offered
    #[arg(long, default_value_t = 15.0)]
    seconds: f64,
}

enum Outcome {
    Good,
    Late,
    Refused(Duration),
}

pub async fn run(args: OverloadArgs) {
    let cluster = Cluster::start(&Model::real(), &ROUTER_FLAGS).await;
    // The cache fills this pool during the first rates, so any later growth is a queue's.
    let (prefill, decode) = cluster.pair(&["--kv-tokens", "8192"]).await;
    let router = &cluster.router;
    let megabytes = || [&router.process, &prefill, &decode].map(Process::resident_bytes).iter().sum::<u64>() >> 20;

    let capacity = capacity(&cluster, [&prefill, &decode]).await;
    println!("capacity: {capacity:.2} requests/s of {PROMPT_TOKENS} + {ANSWER_TOKENS} tokens");
    println!("load  offered  good  late  refused  goodput/s  median refusal ms  MiB midway  MiB at end");
    for factor in [0.5, 1.0, 2.0, 10.0] {
        let (rate, started) = (factor * capacity, Instant::now());
        let arrivals = join_all((0..(rate * args.seconds) as u32).map(async |index| {
            sleep(Duration::from_secs_f64(f64::from(index) / rate)).await;
            request(router).await
        }));
        let midway = async {
            sleep(Duration::from_secs_f64(args.seconds / 2.0)).await;
            megabytes()
        };
        let (outcomes, midway) = tokio::join!(arrivals, midway);

        let good = outcomes.iter().filter(|outcome| matches!(outcome, Outcome::Good)).count();
        let mut refusals: Vec<u128> = outcomes.iter().filter_map(Outcome::refusal_ms).collect();
        refusals.sort();
        let (offered, refused) = (outcomes.len(), refusals.len());
        println!(
            "{factor:>3}x  {offered:>7}  {good:>4}  {:>4}  {refused:>7}  {:>9.2}  {:>17}  {midway:>10}  {:>10}",
            offered - good - refused,
            good as f64 / started.elapsed().as_secs_f64(),
            refusals.get(refused / 2).map_or("-".to_owned(), u128::to_string),
            megabytes(),
        );
    }
    cluster.finish().await;
}

impl Outcome {
    fn refusal_ms(&self) -> Option<u128> {
        if let Self::Refused(after) = self { Some(after.as_millis()) } else { None }
    }
}

fn cold_ask() -> Ask {
    Ask::new(prompt(rand::random(), PROMPT_TOKENS)).tokens(ANSWER_TOKENS)
}

/// Requests a second when a backlog keeps the workers busy, through a router that turns none of it away.
async fn capacity(cluster: &Cluster, workers: [&baton_tests::Worker; 2]) -> f64 {
    let patient = cluster.another_router(&ROUTER_FLAGS[..2]).await;
    join_all(workers.map(|worker| patient.sees(worker))).await;
    let backlog: Vec<Ask> = (0..64).map(|_| cold_ask()).collect();
    let started = Instant::now();
    patient.generate_all(&backlog).await;
    backlog.len() as f64 / started.elapsed().as_secs_f64()
}

async fn request(router: &Router) -> Outcome {
    let sent = Instant::now();
    let mut stream = match router.try_open(&cold_ask()).await {
        Ok(stream) => stream,
        Err(status) if status.code() == Code::ResourceExhausted => return Outcome::Refused(sent.elapsed()),
        Err(status) => panic!("a request failed: {status}"),
    };
    stream.read(1).await;
    let first_token = sent.elapsed();
    stream.finish().await;
    let mean_gap = (sent.elapsed() - first_token) / (ANSWER_TOKENS - 1);
    if first_token <= FIRST_TOKEN_TARGET && mean_gap <= MEAN_GAP_TARGET { Outcome::Good } else { Outcome::Late }
}
