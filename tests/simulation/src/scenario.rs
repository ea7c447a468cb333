//! A seed picks a cluster, a load and the faults.

use std::sync::Arc;
use std::time::Duration;

use baton_kv::{CacheGroups, CacheKind};
use baton_protocol::{
    Job, JobChoice, LogprobsWanted, PauseMode, Role, SamplingParams, StepCost, Tenant, ThinkingAutomaton,
    ThinkingBudget, ThinkingState,
};
use baton_routing::{Disaggregate, Policy, RoutingSettings};
use baton_sched::{WorkerLimits, WritePolicy};
use baton_sim::model::{self, BROKEN_GRAMMAR, VOCABULARY};
use baton_sim::{ClientRecord, Fault, Hazards, PausePurpose, SimCluster, SimConfig, SimWorkerSpec, TrainerRound};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

const ADAPTERS: [u8; 2] = [1, 2];
/// The weights of releases have numbers from this one up, which the trainer's updates do not reach.
pub const FIRST_RELEASE: u8 = 16;
/// The workers of one rolling update are all replaced within this time.
const ROLLOUT_SPREAD: Duration = Duration::from_millis(200);
const TENANT_WEIGHTS: [f32; 4] = [1.0, 1.0, 4.0, 0.1];

pub struct Scenario {
    /// Every request and fault has been scheduled in it.
    pub cluster: SimCluster,
    /// Nothing is scheduled after this time.
    pub quiet_at: Duration,
    pub excuses: Excuses,
}

/// The conditions under which a request may be refused.
#[derive(Clone, Copy)]
pub struct Excuses {
    pub has_tight_queues: bool,
    /// Otherwise the first worker is never harmed, so a capable one always remains.
    pub may_lose_every_worker: bool,
    /// A pause aborts the requests that have begun.
    pub aborts: bool,
    /// A pause takes streams off their workers.
    pub retracts: bool,
}

impl Scenario {
    pub fn new(seed: u64) -> Self {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let longest = *pick(rng, &[12, 32, 96]);
        let may_lose_every_worker = rng.random_bool(0.35);
        let first_victim = usize::from(!may_lose_every_worker);
        let workers = rng.random_range(first_victim + 1..=5);
        let mut config = random_config(rng, workers, longest);
        let rollouts = prepare_rollouts(&mut SmallRng::seed_from_u64(!seed), &mut config);
        let has_tight_queues = config.workers[0].limits.max_waiting < 100;
        let mut cluster = SimCluster::new(config, seed);
        let (start, span) = (cluster.now(), Duration::from_millis(*pick(rng, &[5, 200, 2000])));

        let tenants = *pick(rng, &[&[0][..], &[0, 1], &[0, 0, 0, 0, 1], &[2, 3], &[0, 1, 2, 3], &[0, 1, 2, 3]]);
        let hang_ups = *pick(rng, &[0.0, 0.1, 0.5]);
        let extras = *pick(rng, &[0.0, 0.2, 0.6]);
        for _ in 0..rng.random_range(2..30) {
            let (time, job) = (start + span.mul_f64(rng.random()), random_job(rng, longest, extras, cluster.records()));
            let choice = job.choices.choose(rng).map(|choice| choice.index).filter(|_| rng.random());
            let tenant: usize = *pick(rng, tenants);
            let request =
                cluster.send(time, job, Tenant { name: tenant.to_string().into(), weight: TENANT_WEIGHTS[tenant] });
            if rng.random_bool(hang_ups) {
                cluster.hang_up(time + Duration::from_micros(rng.random_range(0..60_000)), request, choice);
            }
        }
        for _ in 0..*pick(rng, &[0, 0, 2, 8]) {
            let (worker, fault) = random_fault(rng, first_victim, workers);
            cluster.inject(start + span.mul_f64(1.5 * rng.random::<f64>()), worker, fault);
        }
        let quiet_at = start + span * 2 + ROLLOUT_SPREAD * 2;
        for release in 1..=rollouts {
            let (begin, spread) = (busy_moment(rng, &cluster), ROLLOUT_SPREAD / *pick(rng, &[1, 20, 100, 100]));
            for worker in first_victim..workers {
                let time = begin + spread.mul_f64(rng.random());
                cluster.inject(time, worker, Fault::Replace(FIRST_RELEASE + release));
                // A grace period may be cut short.
                if rng.random_bool(0.12) {
                    cluster.inject(time + spread.mul_f64(rng.random()) / 2, worker, Fault::Kill);
                }
            }
        }
        let rounds = Vec::from_iter((0..*pick(rng, &[0, 0, 0, 1, 2, 5])).map(|_| random_round(rng)));
        for &round in &rounds {
            cluster.train(busy_moment(rng, &cluster), round);
        }
        let uses =
            |mode| rounds.iter().any(|round| round.mode == mode || round.purpose == PausePurpose::SwitchTo(mode));
        let (aborts, retracts) = (uses(PauseMode::Abort), uses(PauseMode::Retract) || uses(PauseMode::Keep));
        let excuses = Excuses { has_tight_queues, may_lose_every_worker, aborts, retracts };
        Self { cluster, quiet_at, excuses }
    }
}

fn pick<'a, T>(rng: &mut SmallRng, options: &'a [T]) -> &'a T {
    options.choose(rng).expect("there are options")
}

fn random_config(rng: &mut SmallRng, count: usize, longest: usize) -> SimConfig {
    let page_tokens = *pick(rng, &[1, 4, 4, 16]);
    let groups = random_groups(rng, page_tokens);
    let storage =
        *pick(rng, &[None, None, Some(WritePolicy::Through), Some(WritePolicy::Hot), Some(WritePolicy::Eviction)]);
    let max_waiting = *pick(rng, &[1000, 1000, 1000, 2]);
    let arithmetics = *pick(rng, &[1, 1, 3]);
    let least_pages =
        (1..).map(|pages| groups.pool_pages(pages * page_tokens)).find(|&pages| groups.longest(pages) >= longest);
    let least_pages = least_pages.expect("some pool is large enough");
    let worker = |index| {
        // At the least, a pool holds exactly one of the longest requests.
        let pages = least_pages * pick(rng, &[1, 1, 2, 8]);
        let prefill_tokens = *pick(rng, &[1, 5, 16, 64]);
        let cost = StepCost { step: 1e-3, token: *pick(rng, &[1e-4, 2e-3]), attention: 1e-7 };
        // A CPU, a GPU that queues a second step, and pipelines.
        let (depth, stages) = *pick(rng, &[(1, 1), (1, 1), (2, 1), (2, 1), (2, 2), (3, 3)]);
        SimWorkerSpec {
            role: *pick(rng, &[Role::Prefill, Role::Decode, Role::Both]),
            pages,
            limits: WorkerLimits {
                groups,
                host_pages: *pick(rng, &[0, 0, 0, 1, pages / 2, 4 * pages]),
                max_running: *pick(rng, &[1, 2, 16]),
                max_waiting,
                prefill_tokens,
                min_prefill_tokens: prefill_tokens.div_ceil(4),
                mixed_prefill: Duration::from_millis(*pick(rng, &[0, 2, 50])),
                depth,
                stages,
                overlaps: depth > stages && rng.random_bool(0.7),
                storage,
                drain: Duration::from_millis(*pick(rng, &[20, 25_000])),
            },
            cost,
            decode_cost: cost,
            speculates: rng.random_bool(0.3),
            has_drafter: rng.random_bool(0.5),
            arithmetic: rng.random_range(0..arithmetics),
            adapters: ADAPTERS.into_iter().filter(|_| index == 0 || rng.random_bool(0.7)).collect(),
            release: None,
            lockstep: None,
        }
    };
    SimConfig {
        workers: (0..count).map(worker).collect(),
        routers: rng.random_range(1..=2),
        routing: RoutingSettings {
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
            groups,
            page_bytes: 10_000,
        },
        balance: rng.random_bool(0.2),
        queue_timeout: Duration::from_secs(600),
        latency: Duration::from_micros(50),
        restart_time: Duration::from_millis(*pick(rng, &[10, 1000])),
        hazards: Hazards {
            jitter: Duration::from_micros(*pick(rng, &[100, 2000, 10_000])),
            slow: *pick(rng, &[0.0, 0.01, 0.05]),
            late: *pick(rng, &[0.0, 0.5]),
            duplicate: *pick(rng, &[0.0, 0.1]),
            loss: *pick(rng, &[0.0, 0.0, 0.02]),
            failed_step: *pick(rng, &[0.0, 0.0, 0.0, 0.003]),
        },
        check: true,
    }
}

fn random_groups(rng: &mut SmallRng, page_tokens: usize) -> CacheGroups {
    use CacheKind::{Full, State, Window};
    let (window, state) = (Window(*pick(rng, &[2, 5, 9, 33])), State { pages: rng.random_range(1..=2) });
    let kinds: [&[CacheKind]; 8] = [
        &[Full],
        &[Full],
        &[Full],
        &[window],
        &[Full, window, window],
        &[Full, state],
        &[Full, window, state],
        &[window, state],
    ];
    CacheGroups::new(kinds[rng.random_range(0..kinds.len())], page_tokens).expect("the groups are in order")
}

/// Many prompts repeat part of an earlier request, or continue its answer. `extras` is the chance of each rarer feature.
fn random_job(rng: &mut SmallRng, longest: usize, extras: f64, earlier: &[ClientRecord]) -> Job {
    let length = rng.random_range(1..longest);
    let mut prompt = Vec::new();
    if let Some(ClientRecord { job, .. }) = earlier.choose(rng)
        && rng.random_bool(0.7)
    {
        prompt = [&job.prompt[..], &model::answer(job, 0, |_| 0)].concat();
    }
    prompt.resize_with(length, || rng.random_range(0..2));
    let (choices, max_tokens) =
        (*pick(rng, &[0, 1, 1, 1, 1, 2, 5]), rng.random_range(1..=(longest - length).min(40)) as u32);
    let presence_penalty = f32::from(rng.random_bool(extras));
    let grammar = *pick(rng, &["a", "a", "a", "a", "b", "b", "b", BROKEN_GRAMMAR]);
    let job = Job {
        prompt: prompt.into(),
        choices: (0..choices).map(|index| JobChoice { index, generated: Vec::new() }).collect(),
        sampling: Arc::new(SamplingParams { seed: rng.random(), presence_penalty, ..SamplingParams::default() }),
        max_tokens: if choices == 0 { 0 } else { max_tokens },
        min_tokens: if rng.random_bool(extras) { rng.random_range(0..=max_tokens) } else { 0 },
        stop_ids: (0..*pick(rng, &[0, 1, 8])).map(|_| rng.random_range(0..VOCABULARY)).collect(),
        grammar: rng.random_bool(extras).then(|| grammar.into()),
        prompt_logprobs: rng.random_bool(0.15).then(LogprobsWanted::default),
        prompt_logprobs_from: rng.random_range(0..=length as u32),
        hidden_states: rng.random_bool(0.05),
        embedding: choices == 0 && rng.random(),
        unnormalized: true,
        second_segment: None,
        priority: *pick(rng, &[0, 0, 0, -1, 1]),
        cache_salt: pick(rng, &["", "", "", "salt"]).to_string(),
        adapter: rng.random_bool(extras).then(|| model::adapter(*pick(rng, &ADAPTERS))),
        ..Job::default()
    };
    with_token_rules(job, extras)
}

/// May add bad words, and a thinking budget whose marks are common enough for short answers to meet them.
fn with_token_rules(mut job: Job, extras: f64) -> Job {
    let rng = &mut SmallRng::seed_from_u64(job.sampling.seed);
    if rng.random_bool(extras) {
        let mut word = |length| (0..length).map(|_| rng.random_range(0..VOCABULARY)).collect();
        job.bad_words = [1].into_iter().chain([2, 2, 3].repeat(30)).map(&mut word).collect();
    }
    if rng.random_bool(extras) {
        let state = |next: [u8; 2], is_reasoning, forced, banned| ThinkingState {
            next: next.into(),
            is_reasoning,
            forced,
            banned,
        };
        let states = vec![
            state([1, 0], false, None, (8..24).collect()),
            state([1, 2], true, Some(0), Vec::new()),
            state([0, 3], false, Some(1), Vec::new()),
            state([3, 3], false, None, Vec::new()),
        ];
        let automaton = Arc::new(ThinkingAutomaton { classes: (0..8).map(|id| (id, 1)).collect(), states });
        job.thinking_budget = Some(ThinkingBudget { tokens: rng.random_range(0..12), start: 0, automaton });
    }
    job
}

fn random_fault(rng: &mut SmallRng, first_victim: usize, workers: usize) -> (usize, Fault) {
    let (victim, anyone) = (rng.random_range(first_victim..workers), rng.random_range(0..workers));
    match rng.random_range(0..9) {
        0 => (victim, Fault::Kill),
        1 => (victim, Fault::Freeze(Duration::from_millis(rng.random_range(1..500)))),
        2 => (victim, Fault::Freeze(Duration::from_millis(rng.random_range(3001..12_000)))),
        3 => (victim, Fault::Cut),
        4 => (victim, Fault::Drain),
        5 => (victim, Fault::UnloadAdapter(*pick(rng, &ADAPTERS))),
        6 => (anyone, Fault::LoadAdapter(*pick(rng, &ADAPTERS))),
        7 => (anyone, Fault::SetRole(*pick(rng, &[Role::Prefill, Role::Decode, Role::Both]))),
        _ => (anyone, Fault::FlushCache),
    }
}

/// Picks how many rolling updates there will be, and sets the workers up so that streams are left without a worker.
fn prepare_rollouts(rng: &mut SmallRng, config: &mut SimConfig) -> u8 {
    let rollouts = *pick(rng, &[0, 0, 1, 1, 1, 2]);
    if rollouts > 0 && rng.random_bool(0.9) {
        for (index, worker) in config.workers.iter_mut().enumerate().skip(1) {
            worker.release = Some(FIRST_RELEASE);
            worker.limits.drain = Duration::from_millis(if index.is_multiple_of(2) { 25_000 } else { 3 });
        }
    }
    rollouts
}

/// A moment at which some request is likely to be under way.
fn busy_moment(rng: &mut SmallRng, cluster: &SimCluster) -> Duration {
    pick(rng, cluster.records()).sent + ROLLOUT_SPREAD.mul_f64(rng.random::<f64>() / 2.0)
}

fn random_round(rng: &mut SmallRng) -> TrainerRound {
    use PauseMode::{Abort, Keep, Retract, Wait};
    use PausePurpose::{Nothing, ReleasePages, SwitchTo, Update};
    let modes = [Abort, Wait, Retract, Keep, Keep, Keep];
    let (mode, other) = (*pick(rng, &modes), *pick(rng, &modes));
    let purpose = *pick(rng, &[Update, Update, Update, Update, Nothing, ReleasePages, SwitchTo(other)]);
    // The longest rest outlasts a job's wait for a worker.
    TrainerRound { mode, purpose, rest: Duration::from_millis(*pick(rng, &[0, 0, 0, 30, 3000])) }
}
