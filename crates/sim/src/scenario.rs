//! A seed picks a cluster, a load and the faults; the run is then held to Baton's promises.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use baton_protocol::{Role, StepCost, TenantId, TenantWeight};
use baton_routing::{Disaggregate, Policy, RoutingSettings};
use baton_sched::{Limits, WritePolicy};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::model::{self, VOCABULARY};
use crate::{Ask, Bug, Cluster, Config, End, Fault, Hazards, NodeSpec};

/// Longer than any freeze, and shorter than the timeouts that would hide a deadlock.
const HANG: Duration = Duration::from_secs(30);
/// The time that a cluster gets, after its last request, to let go of everything.
const SETTLE: Duration = Duration::from_secs(700);

/// How often the interesting things happened. A sweep in which one never does proves nothing about it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Coverage {
    pub answered: u64,
    pub cancelled: u64,
    pub refused: u64,
    /// Requests that lost a worker on three tries, and were taken for the cause.
    pub given_up: u64,
    pub retries: u64,
    pub preemptions: u64,
    /// Imports that gave their pages to another tenant.
    pub displaced: u64,
    pub pool_hits: u64,
    pub peer_hits: u64,
    pub storage_hits: u64,
    pub accepted_guesses: u64,
}

/// Runs one seed, adding to `coverage`. An error names the seed and the broken promise.
pub fn check_seed(seed: u64, bug: Option<Bug>, coverage: &mut Coverage) -> Result<(), String> {
    catch_unwind(AssertUnwindSafe(|| run(seed, bug, coverage))).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        format!("seed {seed}: {}", text.unwrap_or("a panic"))
    })
}

fn run(seed: u64, bug: Option<Bug>, coverage: &mut Coverage) {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let longest = *pick(rng, &[12, 32, 96]);
    let config = Config { bug, ..random_config(rng, longest) };
    let (places, tight_queues) = (config.nodes.len(), config.nodes.iter().any(|node| node.limits.max_waiting < 100));
    let mut cluster = Cluster::new(config, seed);
    let span = Duration::from_millis(*pick(rng, &[5, 200, 2000]));
    let moment = |rng: &mut SmallRng| span.mul_f64(rng.random());
    let start = cluster.now();

    let tenant = |id| TenantWeight::new(TenantId(id), [1.0, 1.0, 4.0, 0.1][id as usize]);
    let tenants: Vec<TenantWeight> =
        pick(rng, &[&[0][..], &[0, 1], &[0, 0, 0, 0, 1], &[2, 3], &[0, 1, 2, 3], &[0, 1, 2, 3]])
            .iter()
            .copied()
            .map(tenant)
            .collect();
    let hang_ups = *pick(rng, &[0.0, 0.1, 0.5]);
    for _ in 0..rng.random_range(2..30) {
        let (time, ask) = (start + moment(rng), random_ask(rng, longest, &tenants, cluster.asks()));
        let choice = (ask.choices > 0 && rng.random()).then(|| rng.random_range(0..ask.choices));
        let request = cluster.ask(time, ask);
        if rng.random_bool(hang_ups) {
            cluster.hang_up(time + Duration::from_micros(rng.random_range(0..60_000)), request, choice);
        }
    }
    for _ in 0..*pick(rng, &[0, 0, 2, 8]) {
        cluster.inject(start + moment(rng).mul_f64(1.5), random_fault(rng, places));
    }

    let quiet = start + span * 2;
    while cluster.now() < quiet || cluster.open_requests() > 0 {
        cluster.step();
        assert!(cluster.stalled_for() < HANG, "{} requests hang", cluster.open_requests());
        assert!(cluster.now() < quiet + SETTLE, "{} requests never end", cluster.open_requests());
    }
    let deadline = cluster.now() + SETTLE;
    while let Some(leftovers) = cluster.leftovers() {
        assert!(cluster.step() && cluster.now() < deadline, "after the last request, {leftovers}");
    }
    judge(&cluster, tight_queues, coverage);
}

fn judge(cluster: &Cluster, tight_queues: bool, coverage: &mut Coverage) {
    for (request, (ask, record)) in cluster.asks().iter().zip(cluster.records()).enumerate() {
        let (end, _) = record.end.expect("every request ends");
        for (choice, tokens) in (0..).zip(&record.tokens) {
            let (got, right): (Vec<u32>, _) = (tokens.iter().map(|(id, _)| *id).collect(), model::answer(ask, choice));
            let whole = end == End::Done && !record.stopped.contains(&choice);
            assert!(right.starts_with(&got), "request {request} got wrong tokens: {got:?}, not {right:?}");
            assert!(!whole || got == right, "request {request} lost tokens: {got:?}, not {right:?}");
        }
        *match end {
            End::Done => &mut coverage.answered,
            End::Cancelled => &mut coverage.cancelled,
            End::Refused if tight_queues && record.tokens.iter().all(Vec::is_empty) => &mut coverage.refused,
            End::GaveUp if record.workers_lost >= 2 => &mut coverage.given_up,
            _ => panic!("request {request} failed: {end:?}"),
        } += 1;
        coverage.displaced += u64::from(record.displaced);
        coverage.retries += u64::from(record.retries);
    }
    for counters in cluster.counters() {
        coverage.preemptions += counters.preemptions;
        coverage.pool_hits += counters.pool_hits;
        coverage.peer_hits += counters.peer_hits;
        coverage.storage_hits += counters.storage_hits;
        coverage.accepted_guesses += counters.accepted;
    }
}

fn pick<'a, T>(rng: &mut SmallRng, options: &'a [T]) -> &'a T {
    options.choose(rng).expect("there are options")
}

fn random_config(rng: &mut SmallRng, longest: usize) -> Config {
    let page_tokens = *pick(rng, &[1, 4, 4, 16]);
    let storage =
        *pick(rng, &[None, None, Some(WritePolicy::Through), Some(WritePolicy::Hot), Some(WritePolicy::Eviction)]);
    let max_waiting = *pick(rng, &[1000, 1000, 1000, 2]);
    let count = rng.random_range(2..=5);
    let node = |_| {
        // At the least, a pool holds exactly one of the longest requests.
        let resident_pages = longest.div_ceil(page_tokens) * pick(rng, &[1, 1, 2, 8]);
        let prefill_tokens = *pick(rng, &[1, 5, 16, 64]);
        let cost = StepCost { step: 1e-3, token: *pick(rng, &[1e-4, 2e-3]), attention: 1e-7 };
        // A CPU, a GPU that queues a second step, and pipelines.
        let (depth, stages) = *pick(rng, &[(1, 1), (1, 1), (2, 1), (2, 2), (3, 3)]);
        NodeSpec {
            role: *pick(rng, &[Role::Prefill, Role::Decode, Role::Both]),
            pages: resident_pages * pick(rng, &[1, 1, 3]),
            resident_pages,
            limits: Limits {
                page_tokens,
                max_running: *pick(rng, &[1, 2, 16]),
                max_waiting,
                prefill_tokens,
                mixed_prefill_tokens: prefill_tokens.div_ceil(2),
                depth,
                stages,
                storage,
            },
            cost,
            decode_cost: cost,
            speculates: rng.random_bool(0.3),
        }
    };
    Config {
        nodes: (0..count).map(node).collect(),
        routers: rng.random_range(1..=2),
        settings: RoutingSettings {
            policy: *pick(
                rng,
                &[Policy::PredictedTime, Policy::RoundRobin, Policy::ShortestQueue, Policy::FewestTokens],
            ),
            disaggregate: *pick(
                rng,
                &[Disaggregate::Always, Disaggregate::Always, Disaggregate::Auto, Disaggregate::Never],
            ),
            first_token_target: Duration::from_millis(500),
            token_gap_target: Duration::from_millis(10),
            page_tokens: page_tokens as u32,
            page_bytes: 10_000,
        },
        balance: rng.random_bool(0.2),
        patience: Duration::from_secs(600),
        latency: Duration::from_micros(50),
        restart_time: Duration::from_millis(*pick(rng, &[10, 1000])),
        hazards: Hazards {
            jitter: Duration::from_micros(*pick(rng, &[100, 2000, 10_000])),
            slow: *pick(rng, &[0.0, 0.01, 0.05]),
            late: *pick(rng, &[0.0, 0.5]),
            duplicate: *pick(rng, &[0.0, 0.1]),
            loss: *pick(rng, &[0.0, 0.0, 0.02]),
        },
        check: true,
        bug: None,
    }
}

/// Many prompts repeat part of an earlier request, or continue its answer.
fn random_ask(rng: &mut SmallRng, longest: usize, tenants: &[TenantWeight], earlier: &[Ask]) -> Ask {
    let length = rng.random_range(1..longest);
    let base = earlier.choose(rng).filter(|_| rng.random_bool(0.7));
    let mut prompt = base.map(|ask| [&ask.prompt[..], &model::answer(ask, 0)].concat()).unwrap_or_default();
    prompt.resize_with(length, || rng.random_range(0..2));
    Ask {
        prompt: prompt.into(),
        choices: *pick(rng, &[0, 1, 1, 1, 1, 2, 5]),
        max_tokens: rng.random_range(1..=(longest - length).min(40)) as u32,
        stop_ids: (0..*pick(rng, &[0, 1, 8])).map(|_| rng.random_range(0..VOCABULARY)).collect(),
        read_from: rng.random_bool(0.2).then(|| rng.random_range(0..length)),
        seed: rng.random(),
        salt: *pick(rng, &[0, 0, 0, 1]),
        tenant: *pick(rng, tenants),
        priority: *pick(rng, &[0, 0, 0, -1, 1]),
    }
}

/// The first worker is never harmed, so a capable one always remains.
fn random_fault(rng: &mut SmallRng, places: usize) -> Fault {
    let (victim, anyone) = (rng.random_range(1..places), rng.random_range(0..places));
    match rng.random_range(0..7) {
        0 => Fault::Kill(victim),
        1 => Fault::Freeze(victim, Duration::from_millis(rng.random_range(1..500))),
        2 => Fault::Freeze(victim, Duration::from_millis(rng.random_range(3001..12_000))),
        3 => Fault::Cut(victim),
        4 => Fault::Drain(victim),
        5 => Fault::SetRole(anyone, *pick(rng, &[Role::Prefill, Role::Decode, Role::Both])),
        _ => Fault::Flush(anyone),
    }
}
