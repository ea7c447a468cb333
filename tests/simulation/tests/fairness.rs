//! The two targets of fair queueing, on clusters of several shapes.

use std::time::Duration;

use baton_kv::CacheGroups;
use baton_protocol::{Job, JobChoice, Role, StepCost, Tenant};
use baton_routing::{Disaggregate, Ending, Policy, RoutingSettings};
use baton_sched::WorkerLimits;
use baton_sim::{ClientRecord, Hazards, SimCluster, SimConfig, SimWorkerSpec};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

/// About what a small model costs on a CPU.
const COST: StepCost = StepCost { step: 0.01, token: 1e-3, attention: 0.0 };
const CHUNK: usize = 512;

const ONE: &[Role] = &[Role::Both];
const TWO: &[Role] = &[Role::Both; 2];
const PAIR: &[Role] = &[Role::Prefill, Role::Decode];
const TWO_PAIRS: &[Role] = &[Role::Prefill, Role::Decode, Role::Prefill, Role::Decode];

/// The tokens of a prompt and of its answer.
type Shape = (usize, u32);
const CHAT: Shape = (128, 64);
const LONG_PROMPTS: Shape = (700, 8);
const LONG_ANSWERS: Shape = (32, 300);

#[derive(Clone, Copy, Debug)]
struct Setup {
    roles: &'static [Role],
    routers: usize,
    slots: usize,
    kv_tokens: usize,
}

/// Clusters that run out of slots first, of pages first, and, with default limits, mostly of time.
fn setups() -> impl Iterator<Item = Setup> {
    [(ONE, 1), (TWO, 2), (PAIR, 1), (TWO_PAIRS, 2)].into_iter().flat_map(|(roles, routers)| {
        [(16, 65_536), (128, 4096), (128, 131_072)].map(|(slots, kv_tokens)| Setup { roles, routers, slots, kv_tokens })
    })
}

/// A tenant that always has `clients` requests open for each worker that decodes, or a few more than one can run.
#[derive(Clone, Copy, Debug)]
struct Team {
    weight: f64,
    shape: Shape,
    clients: usize,
}

struct Run {
    cluster: SimCluster,
    rng: SmallRng,
    decoders: usize,
    /// More requests than a worker can run at once.
    plenty: usize,
    teams: Vec<Team>,
    /// Each request's team, unless it is the quiet tenant's, and the length of its prompt.
    requests: Vec<(Option<usize>, usize)>,
}

impl Run {
    fn new(Setup { roles, routers, slots, kv_tokens }: Setup, max_waiting: usize) -> Self {
        let limits = WorkerLimits {
            groups: CacheGroups::full(16),
            overlaps: false,
            max_running: slots,
            max_waiting,
            prefill_tokens: CHUNK,
            min_prefill_tokens: 32,
            mixed_prefill: Duration::from_millis(50),
            depth: 1,
            stages: 1,
            host_pages: 0,
            storage: None,
            drain: Duration::ZERO,
        };
        let pages = kv_tokens / 16;
        let worker = |&role| SimWorkerSpec::new(role, pages, limits, COST);
        let config = SimConfig {
            workers: roles.iter().map(worker).collect(),
            routers,
            routing: RoutingSettings {
                policy: Policy::PredictedTime,
                disaggregate: if roles[0] == Role::Both { Disaggregate::Auto } else { Disaggregate::Always },
                first_token_target: Duration::from_secs(2),
                token_gap_target: Duration::from_millis(100),
                groups: CacheGroups::full(16),
                page_bytes: 368_640,
            },
            balance: false,
            queue_timeout: Duration::from_secs(3600),
            latency: Duration::from_micros(100),
            restart_time: Duration::ZERO,
            hazards: Hazards { jitter: Duration::from_micros(100), ..Hazards::default() },
            check: false,
        };
        let decoders = roles.iter().filter(|&&role| role != Role::Prefill).count();
        let (cluster, rng) = (SimCluster::new(config, 1), SmallRng::seed_from_u64(1));
        Self { cluster, rng, decoders, plenty: slots.min(kv_tokens / 80) + 16, teams: Vec::new(), requests: Vec::new() }
    }

    fn join(&mut self, team: Team) {
        self.teams.push(team);
        (0..team.clients.min(self.plenty) * self.decoders).for_each(|_| self.send_next(self.teams.len() - 1));
    }

    /// Lengths vary by a quarter around the team's shape.
    fn send_next(&mut self, team: usize) {
        let Team { weight, shape: (prompt, answer), .. } = self.teams[team];
        let shape = (
            self.rng.random_range(prompt * 3 / 4..=prompt * 5 / 4),
            self.rng.random_range(answer * 3 / 4..=answer * 5 / 4),
        );
        self.send(Some(team), Tenant { name: team.to_string().into(), weight: weight as f32 }, shape);
    }

    fn send(&mut self, team: Option<usize>, tenant: Tenant, (length, max_tokens): Shape) -> usize {
        let prompt = vec![self.requests.len() as u32; length].into();
        self.requests.push((team, length));
        self.cluster.send(
            self.cluster.now(),
            Job { prompt, choices: vec![JobChoice::default()], max_tokens, ..Job::default() },
            tenant,
        )
    }

    /// A client that was refused gives up.
    fn step(&mut self) {
        self.cluster.step();
        for request in self.cluster.take_ended() {
            if let (Some(team), Some(Ending::Done)) =
                (self.requests[request].0, &self.cluster.records()[request].ending)
            {
                self.send_next(team);
            }
        }
    }

    fn wait(&mut self, seconds: f64) {
        let end = self.cluster.now() + Duration::from_secs_f64(seconds);
        while self.cluster.now() < end {
            self.step();
        }
    }

    /// The tokens of prompts and answers that each team's clients get in the next seconds.
    fn served(&mut self, seconds: f64) -> Vec<f64> {
        let start = self.cluster.now();
        self.wait(seconds);
        let mut served = vec![0.0; self.teams.len()];
        for (&(team, prompt), record) in self.requests.iter().zip(self.cluster.records()) {
            let (Some(team), Some(&(_, first))) = (team, record.tokens[0].first()) else { continue };
            let answer = record.tokens[0].iter().filter(|(_, time)| *time >= start).count();
            served[team] += (answer + if first >= start { prompt } else { 0 }) as f64;
        }
        served
    }

    /// How far the team that is furthest from its weight's share is from it, as a part of that share.
    fn share_error(&self, served: &[f64]) -> f64 {
        let each = served.iter().sum::<f64>() / self.teams.iter().map(|team| team.weight).sum::<f64>();
        let errors = self.teams.iter().zip(served).map(|(team, served)| (served / (each * team.weight) - 1.0).abs());
        errors.fold(0.0, f64::max)
    }

    fn quiet_first_token(&mut self, prompt: usize) -> f64 {
        let request = self.send(None, "quiet".into(), (prompt, 4));
        while self.cluster.records()[request].ending.is_none() {
            self.step();
        }
        let ClientRecord { sent, tokens, ending, .. } = &self.cluster.records()[request];
        assert!(*ending == Some(Ending::Done), "the quiet tenant's request ended with {ending:?}");
        (tokens[0][0].1 - *sent).as_secs_f64()
    }

    fn refused(&self) -> usize {
        self.cluster.records().iter().filter(|record| !matches!(record.ending, None | Some(Ending::Done))).count()
    }
}

fn team(weight: f64, shape: Shape) -> Team {
    Team { weight, shape, clients: usize::MAX }
}

#[test]
fn saturated_tenants_get_within_a_tenth_of_their_weights() {
    let mixes = [
        vec![team(3.0, CHAT), team(1.0, CHAT)],
        vec![team(1.0, LONG_PROMPTS), team(2.0, CHAT), team(4.0, LONG_ANSWERS)],
        vec![team(4.0, LONG_PROMPTS), team(1.0, LONG_ANSWERS)],
    ];
    let mut missed = Vec::new();
    for (setup, teams) in setups().flat_map(|setup| mixes.iter().map(move |teams| (setup, teams))) {
        let mut run = Run::new(setup, 1024);
        teams.iter().for_each(|&team| run.join(team));
        // The first team finds a decode worker idle, and a large one lends it minutes of prefill, which is not taken back.
        let lends_much = setup.roles[0] == Role::Prefill && setup.kv_tokens > 100_000;
        run.wait(if lends_much { 240.0 } else { 40.0 });
        // A small pool changes hands in lumps, which take longer to even out.
        let served = run.served(if setup.kv_tokens < 10_000 { 240.0 } else { 120.0 });
        let (error, preemptions) =
            (run.share_error(&served), run.cluster.counters().map(|(core, _)| core.preemptions).sum::<u64>());
        let line = format!("{setup:?} {served:?}: off by {error:.3}, with {preemptions} preemptions");
        println!("{line}");
        missed.extend((error > 0.1 || run.refused() > 0).then_some(line));
    }
    assert!(missed.is_empty(), "{missed:#?}");
}

/// No decode worker has a queue here, so only the prefill worker can keep the shares.
#[test]
fn answers_count_where_only_prefill_is_short() {
    let mut run = Run::new(Setup { roles: PAIR, routers: 1, slots: 128, kv_tokens: 131_072 }, 1024);
    [LONG_PROMPTS, (100, 60)].into_iter().for_each(|shape| run.join(Team { weight: 1.0, shape, clients: 40 }));
    run.wait(30.0);
    let served = run.served(120.0);
    assert!(run.share_error(&served) < 0.1, "{served:?}");
}

#[test]
fn a_quiet_tenants_first_token_takes_at_most_twice_its_idle_time_and_a_chunk() {
    let chunk = COST.predict((CHUNK as f64, 0.0));
    let mut missed = Vec::new();
    for (setup, shape) in setups().flat_map(|setup| [CHAT, LONG_PROMPTS, (32, 3000)].map(|shape| (setup, shape))) {
        let mut run = Run::new(setup, 1024);
        let idle = [16, 128, 600].map(|prompt| (prompt, run.quiet_first_token(prompt)));
        [2.0, 1.0].into_iter().for_each(|weight| run.join(team(weight, shape)));
        let mut worst: f64 = 0.0;
        for &(prompt, idle) in idle.iter().cycle().take(9) {
            let pause = run.rng.random_range(4.0..6.0);
            run.wait(pause);
            worst = worst.max(run.quiet_first_token(prompt) / (2.0 * idle + chunk));
        }
        let line = format!("{setup:?} {shape:?}: {worst:.2} of the bound, {} refused", run.refused());
        println!("{line}");
        missed.extend((worst > 1.0 || run.refused() > 0).then_some(line));
    }
    assert!(missed.is_empty(), "{missed:#?}");
}

#[test]
fn an_idle_share_is_lent_out_and_earns_no_credit() {
    for setup in setups().filter(|setup| setup.slots == 16) {
        let mut run = Run::new(setup, 1024);
        run.join(team(1.0, CHAT));
        run.wait(10.0);
        let alone = run.served(40.0)[0];

        // The second team has a stream open all along, but asks for far less than its share.
        let mut run = Run::new(setup, 1024);
        run.join(team(1.0, CHAT));
        run.join(Team { weight: 3.0, shape: CHAT, clients: 1 });
        run.wait(10.0);
        let lent = run.served(40.0);
        assert!(lent[0] > 0.8 * alone && lent[0] + lent[1] > 0.95 * alone, "{setup:?}: {lent:?} of {alone}");

        (0..run.plenty * run.decoders).for_each(|_| run.send_next(1));
        run.wait(2.0);
        let served = run.served(60.0);
        assert!(run.share_error(&served) < 0.1, "{setup:?}: {served:?}");
    }
}

#[test]
fn a_burst_on_an_idle_cluster_is_not_paid_back() {
    let mut run = Run::new(Setup { roles: PAIR, routers: 1, slots: 16, kv_tokens: 65_536 }, 1024);
    [team(1.0, LONG_PROMPTS), team(4.0, LONG_ANSWERS)].into_iter().for_each(|team| run.join(team));
    // By then the 16 prompts that found a free slot are done.
    run.wait(20.0);
    let served = run.served(40.0);
    assert!(served[0] > 0.8 * served[1] / 4.0, "{served:?}");
}

#[test]
fn queues_that_one_tenant_has_filled_refuse_only_that_tenant() {
    for setup in setups().filter(|setup| setup.slots == 16) {
        let mut run = Run::new(setup, 8);
        run.join(team(1.0, (32, 3000)));
        run.wait(1.0);
        assert!(run.refused() > 0);
        // They go to the routers in turn.
        (0..4).for_each(|_| _ = run.quiet_first_token(128));
    }
}
