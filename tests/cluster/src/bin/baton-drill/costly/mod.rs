//! Costly legal requests from a seed, each sent to a split cluster beside another client's small ones.

mod bystander;
mod case;
mod client;
mod dialects;
mod kinds;
mod stage;
mod usage;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use bystander::Bystander;
use case::{Case, Manner};
use clap::Args;
use client::Outcome;
use futures::future::join_all;
use stage::Stage;
use tokio::time::{sleep, timeout};

#[derive(Args)]
pub struct CostlyArgs {
    /// Picks the requests [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// How many rounds to run. In each, every kind of request has a turn
    #[arg(long, default_value_t = 4)]
    rounds: usize,
    /// Run only the cases with these numbers
    #[arg(long, value_delimiter = ',', value_name = "NUMBERS")]
    only: Vec<usize>,
    /// A client hangs up once the cluster has spent this much processor time on its case
    #[arg(long, default_value_t = 10.0)]
    case_seconds: f64,
    /// The run fails if it takes longer than this by the clock
    #[arg(long, default_value_t = 1800)]
    cap_seconds: u64,
    /// A process is killed if it and its children hold more than this
    #[arg(long, default_value_t = 3072)]
    cap_mib: u64,
    /// The router's memory for requests. It may have this much resident beyond what it has when idle
    #[arg(long, default_value_t = 1024)]
    budget_mib: u64,
    /// The most of the router's processor time that a small request may wait for
    #[arg(long, default_value_t = 0.3)]
    router_seconds: f64,
    /// The same for a worker's
    #[arg(long, default_value_t = 0.5)]
    worker_seconds: f64,
    /// The most processor time that the cluster may use after a case's clients have gone
    #[arg(long, default_value_t = 1.0)]
    after_seconds: f64,
    /// Tensor-parallel ranks of each text worker
    #[arg(long, default_value_t = 1)]
    tp: usize,
}

/// Work that goes on for this many times its bound would spoil the later cases, so the run ends there.
const RUNAWAY: f64 = 10.0;
const REPLAY: &str = "to replay, give the --seed above, and the last case's number as --only";

const HEADINGS: [&str; 5] = ["router wait s", "worker wait s", "work after s", "router MiB", "worker MiB"];

/// One for each of [`HEADINGS`].
type Figures = [f64; HEADINGS.len()];

pub async fn run(args: CostlyArgs) {
    let seed = args.seed.unwrap_or_else(rand::random);
    println!("seed {seed}");
    let (text, images) = tokio::join!(Stage::for_text(&args), Stage::for_images(&args));
    let numbers = if args.only.is_empty() { (0..args.rounds * case::ROUND).collect() } else { args.only.clone() };
    let (mut worst, mut failures) = (BTreeMap::<&str, Figures>::new(), Vec::new());
    let cases = async {
        for number in numbers {
            let mut case = Case::generate(seed, number);
            let stage = if case.wish.images.is_empty() { &text } else { &images };
            let Case { name, dialect, protocol, wish, .. } = &case;
            let title = format!("{name} ({dialect:?}, {protocol:?}, stream {}, {:.2?})", wish.stream, wish.manner);
            println!("{number:>3} {title}");
            let (figures, faults) = play(&args, stage, &mut case).await;
            let row = worst.entry(case.kind).or_default();
            *row = std::array::from_fn(|index| row[index].max(figures[index]));
            let replay = format!("--seed {seed} --only {number}");
            failures.extend(faults.iter().map(|fault| format!("{replay}: {title}: {fault}")));
        }
    };
    if timeout(Duration::from_secs(args.cap_seconds), cases).await.is_err() {
        failures.push(format!("the run passed its cap of {} s", args.cap_seconds));
    }

    println!("\n{:<22}{}", "worst by kind", HEADINGS.map(|heading| format!("{heading:>15}")).concat());
    for (kind, figures) in worst {
        println!("{kind:<22}{}", figures.map(|figure| format!("{:>15}", rounded(figure))).concat());
    }
    assert!(failures.is_empty(), "to replay a case, add its flags:\n{}", failures.join("\n"));
    tokio::join!(text.cluster.finish(), images.cluster.finish());
}

/// Runs one case to the point where the cluster holds nothing, and gives its figures and what was wrong.
async fn play(args: &CostlyArgs, stage: &Stage, case: &mut Case) -> (Figures, Vec<String>) {
    let body = dialects::body(case, stage.shape);
    let wait = if let Manner::Leaves(seconds) = case.wish.manner { seconds } else { args.case_seconds };
    let (started, bystander) = (stage.seconds(), Bystander::start(stage));
    let (outcomes, clients) = (RefCell::new(Vec::new()), case.wish.clients.max(1));
    let sent = join_all((0..clients).map(async |_| {
        let outcome = client::send(&stage.cluster.router, case, body.clone()).await;
        outcomes.borrow_mut().push(outcome);
    }));
    tokio::select! {
        _ = sent => {}
        () = stage.passes(started + wait) => {}
    }
    let mut outcomes = outcomes.into_inner();
    outcomes.resize_with(clients, || Outcome::HungUp);

    let gone = stage.seconds();
    // Freeing what the request held could stall others too.
    sleep(Duration::from_millis(100)).await;
    let waits = tokio::select! {
        waits = async { (bystander.stop().await, stage.falls_quiet().await).0 } => waits,
        () = stage.passes(gone + RUNAWAY * args.after_seconds) => panic!("the work goes on without its client; {REPLAY}"),
    };
    let after = stage.seconds() - gone;
    assert!(stage.is_intact(), "a process died or panicked; {REPLAY}");
    stage.releases_everything().await;
    let worker_mib = stage.workers.map(usage::Family::take_peak_mib).into_iter().max().unwrap();
    let figures = [waits.router, waits.worker, after, stage.router.take_peak_mib() as f64, worker_mib as f64];
    println!("    {:?} {}", figures.map(rounded), outcomes[0]);

    let bounds =
        [args.router_seconds, args.worker_seconds, args.after_seconds, (stage.idle_mib + args.budget_mib) as f64];
    let passed = HEADINGS.iter().zip(figures).zip(bounds).filter(|((_, figure), bound)| figure > bound);
    let mut faults: Vec<_> =
        passed.map(|((what, figure), bound)| format!("{what} {figure:.2}, over {bound}")).collect();
    faults.extend(outcomes.iter().find(|outcome| matches!(outcome, Outcome::Wrong(_))).map(Outcome::to_string));
    faults.extend(waits.failure);
    (figures, faults)
}

fn rounded(figure: f64) -> f64 {
    (figure * 100.0).round() / 100.0
}
