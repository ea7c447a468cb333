//! How long a stream stands still when its decode worker is lost.

use std::time::{Duration, Instant};

use baton_tests::{Ask, Cluster, Model, Worker, prompt};
use clap::Args;

const TOKENS_BEFORE: usize = 32;
const TOKENS_AFTER: usize = 16;

type Fault = fn(&Worker);

#[derive(Args)]
pub struct PauseArgs {
    /// The prompt's length
    #[arg(long, default_value_t = 512)]
    prompt_tokens: usize,
    /// How often to repeat each fault
    #[arg(long, default_value_t = 3)]
    rounds: u64,
}

pub async fn run(args: PauseArgs) {
    let cluster = Cluster::split(&Model::real()).await;
    let (_prefill, first) = cluster.pair(&[]).await;
    let decoders = [first, cluster.worker("decode", &[]).await];

    let started = Instant::now();
    cluster.router.open(&Ask::new(prompt(0, args.prompt_tokens + TOKENS_BEFORE))).await.read(1).await;
    println!("computing the prompt and {TOKENS_BEFORE} tokens from nothing: {} ms", started.elapsed().as_millis());

    let faults: [(&str, Fault); 2] = [("kill", |worker| worker.kill()), ("freeze", |worker| worker.freeze())];
    for (name, fault) in faults {
        let mut pauses = Vec::new();
        for round in 0..args.rounds {
            let ask = Ask::new(prompt(1, args.prompt_tokens)).salted(&format!("{name} {round}"));
            pauses.push(longest_gap(&cluster, &decoders, ask, fault).await.as_millis());
        }
        println!("pause after a {name}: {pauses:?} ms");
    }
    cluster.finish().await;
}

async fn longest_gap(cluster: &Cluster, decoders: &[Worker; 2], ask: Ask, fault: Fault) -> Duration {
    let router = &cluster.router;
    router.settle().await;
    let mut stream = router.open(&ask.tokens((TOKENS_BEFORE + TOKENS_AFTER) as u32)).await;
    stream.read(1).await;
    let victim = &decoders[usize::from(router.figure(&decoders[0], "/running").await == 0)];
    stream.read(TOKENS_BEFORE).await;

    let failovers = router.failovers().await;
    let since = Instant::now();
    fault(victim);
    let longest = stream.longest_gap(since).await;
    assert!(router.failovers().await > failovers, "the fault missed the stream");
    cluster.restart(victim).await;
    longest
}
