//! One load on one simulated cluster, reported as `baton bench` would report it.

use std::time::Duration;

use baton_kv::CacheGroups;
use baton_protocol::{Job, JobChoice, Role, StepCost, Tenant};
use baton_routing::{Disaggregate, Ending, Policy, RoutingSettings};
use baton_sched::WorkerLimits;
use baton_sim::{ClientRecord, Hazards, SimCluster, SimConfig, SimWorkerSpec};
use serde::Serialize;

use super::profile::{CostProfile, PAGE_TOKENS};
use crate::{BenchReport, LatencyTargets, LoadRequest, ReportedUsage, RequestTiming, Workload};

/// A group counts as one worker, whatever its ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Split {
    pub prefill: u32,
    pub decode: u32,
    pub both: u32,
}

pub struct Simulated {
    pub report: BenchReport,
    pub samples: Vec<RequestTiming>,
    pub role_changes: usize,
}

/// Routers and workers have their default settings.
pub fn simulate(
    profile: &CostProfile,
    load: &Workload,
    split: Split,
    targets: LatencyTargets,
    balance: bool,
) -> Simulated {
    let mut cluster = SimCluster::new(config(profile, split, targets, balance), 0);
    let start = cluster.now();
    let arrivals = load.arrivals.len();
    let (mut arrived, mut arrivals_ended, mut client_requests, mut from_client) = (0, 0, 0, Vec::new());
    let mut free_clients = load.clients.as_ref().map_or(0, |clients| clients.count);
    let mut ended = 0;
    loop {
        let now = cluster.now() - start;
        // Made only shortly before they are due: a long trace's prompts would not all fit in memory.
        while let Some(arrival) = load.arrivals.get(arrived).filter(|it| it.at <= now + Duration::from_secs(1)) {
            cluster.send(start + arrival.at, job(&arrival.request), Tenant::default());
            from_client.push((false, arrival.request.prompt_tokens()));
            arrived += 1;
        }
        let open = |clients: &&crate::Clients| clients.until.is_none_or(|until| now < until);
        if let Some(clients) = load.clients.as_ref().filter(open) {
            while free_clients > 0 && clients.requests.is_none_or(|requests| client_requests < requests) {
                let request = clients.request(client_requests);
                cluster.send(start + now, job(&request), Tenant::default());
                from_client.push((true, request.prompt_tokens()));
                (free_clients, client_requests) = (free_clients - 1, client_requests + 1);
            }
        }
        let rest_is_over = load.window.as_ref().map_or(ended == from_client.len(), |window| now >= window.end);
        if arrivals_ended == arrivals && rest_is_over {
            break;
        }
        cluster.step();
        for request in cluster.take_ended() {
            if from_client[request].0 {
                free_clients += 1
            } else {
                arrivals_ended += 1
            }
            ended += 1;
        }
    }
    let window = load.window.clone().unwrap_or(Duration::ZERO..cluster.now() - start);
    let sample = |(record, &(from_client, prompt_tokens)): (&ClientRecord, &(bool, u32))| RequestTiming {
        background: from_client && load.window.is_some(),
        ..sample(record, prompt_tokens, start)
    };
    let samples: Vec<RequestTiming> = cluster.records().iter().zip(&from_client).map(sample).collect();
    let report = BenchReport::new(&samples, window.start.as_secs_f64()..window.end.as_secs_f64(), targets);
    let (label, model, description) = ("simulated".into(), profile.model.clone(), load.description.clone());
    let report = BenchReport { label, model, load: description, ..report };
    Simulated { report, samples, role_changes: cluster.counters().map(|(_, shell)| shell.role_changes as usize).sum() }
}

fn config(profile: &CostProfile, split: Split, targets: LatencyTargets, balance: bool) -> SimConfig {
    let CostProfile { step, prefill, decode, .. } = *profile;
    let pages = (profile.kv_tokens / PAGE_TOKENS) as usize;
    let groups = CacheGroups::full(PAGE_TOKENS as usize);
    let limits = WorkerLimits {
        groups,
        max_running: 128,
        max_waiting: 1024,
        prefill_tokens: 512,
        min_prefill_tokens: 32,
        mixed_prefill: Duration::from_millis(50),
        depth: 1,
        stages: 1,
        overlaps: false,
        host_pages: 0,
        storage: None,
        drain: Duration::ZERO,
    };
    let cost = StepCost { step, token: prefill.token, attention: prefill.attention };
    let decode_cost = StepCost { token: decode.token, attention: decode.attention, ..cost };
    let [prefill_ranks, decode_ranks] = profile.ranks();
    let ranks_of = |(number, role)| {
        let ranks = if role == Role::Prefill { prefill_ranks } else { decode_ranks };
        let lockstep = (ranks > 1).then_some(number);
        vec![SimWorkerSpec { decode_cost, lockstep, ..SimWorkerSpec::new(role, pages, limits, cost) }; ranks as usize]
    };
    let roles = [(Role::Prefill, split.prefill), (Role::Decode, split.decode), (Role::Both, split.both)];
    SimConfig {
        workers: roles
            .into_iter()
            .flat_map(|(role, count)| vec![role; count as usize])
            .enumerate()
            .flat_map(ranks_of)
            .collect(),
        routers: 1,
        routing: RoutingSettings {
            policy: Policy::PredictedTime,
            disaggregate: Disaggregate::Auto,
            first_token_target: Duration::from_secs_f64(targets.first_token_target_ms / 1000.0),
            token_gap_target: Duration::from_secs_f64(targets.token_gap_target_ms / 1000.0),
            groups,
            // The profile counts the handoff as prefill.
            page_bytes: 1,
        },
        balance,
        queue_timeout: Duration::from_secs(300),
        latency: Duration::from_micros(100),
        restart_time: Duration::ZERO,
        hazards: Hazards::default(),
        check: false,
    }
}

fn job(request: &LoadRequest) -> Job {
    // Any run of tokens spells out its block's id, so different blocks share no page.
    let tokens = |block: &crate::PromptBlock| {
        let halves = [block.id as u32, (block.id >> 32) as u32];
        halves.into_iter().cycle().take(block.tokens as usize)
    };
    let prompt = request.prompt.iter().flat_map(tokens).collect();
    Job { prompt, choices: vec![JobChoice::default()], max_tokens: request.output_tokens, ..Job::default() }
}

fn sample(record: &ClientRecord, prompt_tokens: u32, start: Duration) -> RequestTiming {
    let chunks: Vec<f64> = record.tokens[0].iter().map(|&(_, time)| (time - start).as_secs_f64()).collect();
    let (cached_tokens, output_tokens) =
        (record.prompt.as_ref().map_or(0, |prompt| prompt.cached_tokens.into()), chunks.len() as u64);
    RequestTiming {
        sent: (record.sent - start).as_secs_f64(),
        usage: Some(ReportedUsage { prompt_tokens: prompt_tokens.into(), cached_tokens, output_tokens }),
        outcome: record
            .ending
            .as_ref()
            .map(|ending| if *ending == Ending::Done { Ok(()) } else { Err("refused".into()) }),
        background: false,
        chunks,
    }
}
