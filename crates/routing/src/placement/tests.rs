//! Short stories about placement, and the fleets that other tests share.

use std::time::Duration;

use baton_protocol::{Adapter, CacheChanges, Load, Peer, Role, StepCost, TenantLoad, TenantWeight};

use super::*;
use crate::{Disaggregate, Policy, RoutingSettings, WorkerId};

pub const COST: StepCost = StepCost { step: 0.02, token: 1e-3, attention: 1e-8 };

pub fn settings() -> RoutingSettings {
    RoutingSettings {
        policy: Policy::PredictedTime,
        disaggregate: Disaggregate::Auto,
        first_token_target: Duration::from_secs(2),
        token_gap_target: Duration::from_millis(100),
        groups: Default::default(),
        page_bytes: 368_640,
    }
}

pub fn join(fleet: &mut Fleet, role: Role, change: impl FnOnce(&mut WorkerProfile)) -> WorkerId {
    let mut profile = WorkerProfile {
        peer: Peer { id: fleet.workers().len().to_string(), ..Peer::default() },
        max_length: 8192,
        kv_tokens: 65_536,
        max_running: 16,
        max_waiting: 16,
        ..WorkerProfile::default()
    };
    change(&mut profile);
    fleet.add(profile, Load { role, cost: COST, ..Load::default() })
}

pub fn fleet(settings: RoutingSettings, roles: &[Role]) -> Fleet {
    let mut fleet = Fleet::new(settings);
    for &role in roles {
        join(&mut fleet, role, |_| {});
    }
    fleet
}

/// Prompts with one `topic` share their prefix.
fn demand(topic: u64, prompt_tokens: u32) -> Demand {
    let names = (0..u64::from(prompt_tokens - 1) / 16).map(|page| topic << 32 | page).collect();
    let queue_timeout = Duration::from_secs(60);
    Demand { prompt_tokens, max_tokens: 32, choices: 1, names: vec![names], queue_timeout, ..Demand::default() }
}

pub fn report(fleet: &mut Fleet, worker: u64, change: impl FnOnce(&mut Load)) {
    let mut load = fleet.get(WorkerId(worker)).unwrap().load().clone();
    change(&mut load);
    fleet.update_load(WorkerId(worker), load);
}

fn cache(fleet: &mut Fleet, worker: u64, demand: &Demand) {
    fleet.update_cache(WorkerId(worker), &CacheChanges { added: demand.names[0].to_vec(), ..CacheChanges::default() });
}

fn placement(fleet: &Fleet, demand: &Demand) -> Placement {
    place(fleet, demand, &AttemptHistory::default()).unwrap()
}

/// Gives the main worker and the exporter.
fn route(fleet: &Fleet, demand: &Demand) -> (u64, Option<u64>) {
    let placement = placement(fleet, demand);
    (placement.main.0, placement.exporter.map(|worker| worker.0))
}

fn dispatch(fleet: &mut Fleet, demand: &Demand) -> LoadReservation {
    let placement = placement(fleet, demand);
    fleet.reserve(&placement, demand).0
}

fn with_mode(disaggregate: Disaggregate, roles: &[Role]) -> Fleet {
    fleet(RoutingSettings { disaggregate, ..settings() }, roles)
}

const SPLIT: [Role; 2] = [Role::Prefill, Role::Decode];

#[test]
fn always_and_never_decide_the_route() {
    assert_eq!(route(&with_mode(Disaggregate::Always, &SPLIT), &demand(1, 2)), (1, Some(0)));
    assert_eq!(route(&with_mode(Disaggregate::Always, &[Role::Both, Role::Decode]), &demand(1, 9)), (1, Some(0)));
    assert_eq!(route(&with_mode(Disaggregate::Always, &[Role::Both, Role::Prefill]), &demand(1, 9)), (0, Some(1)));
    assert_eq!(route(&with_mode(Disaggregate::Never, &SPLIT), &demand(1, 2000)), (1, None));
}

#[test]
fn a_prompt_waits_longer_for_its_holder_where_no_worker_can_fetch() {
    let mut fleet = Fleet::new(settings());
    for _ in 0..2 {
        join(&mut fleet, Role::Both, |profile| profile.capabilities.transfers = false);
    }
    cache(&mut fleet, 0, &demand(1, 1000));
    // Computing the prefix again would take a second.
    for (backlog, worker) in [(10_000, 0), (25_000, 1)] {
        report(&mut fleet, 0, |load| (load.waiting, load.prefill_backlog) = (1, backlog));
        assert_eq!(route(&fleet, &demand(1, 1100)), (worker, None));
    }
}

#[test]
fn work_with_nothing_to_hand_over_is_not_split() {
    let fleet = with_mode(Disaggregate::Always, &SPLIT);
    assert_eq!(route(&fleet, &demand(1, 1)), (1, None));
    assert_eq!(route(&fleet, &Demand { max_tokens: 1, ..demand(1, 500) }), (0, None));
    assert_eq!(route(&fleet, &Demand { choices: 0, ..demand(1, 500) }), (0, None));
}

#[test]
fn auto_keeps_short_and_cached_prompts_on_the_decode_worker() {
    let mut fleet = fleet(settings(), &SPLIT);
    assert_eq!(route(&fleet, &demand(1, 30)), (1, None));
    assert_eq!(route(&fleet, &demand(1, 2000)), (1, Some(0)));
    cache(&mut fleet, 1, &demand(1, 2000));
    assert_eq!(route(&fleet, &demand(1, 2020)), (1, None));
}

#[test]
fn auto_splits_short_prompts_once_they_add_up_to_the_gap_target() {
    let mut fleet = fleet(settings(), &SPLIT);
    let _first = dispatch(&mut fleet, &demand(1, 50));
    assert_eq!(route(&fleet, &demand(2, 50)), (1, Some(0)));
}

#[test]
fn the_next_turn_fetches_the_last_answer_from_the_decode_worker() {
    let mut fleet = fleet(settings(), &[Role::Prefill, Role::Decode, Role::Decode]);
    cache(&mut fleet, 0, &demand(1, 500));
    cache(&mut fleet, 2, &demand(1, 1025));
    let placement = placement(&fleet, &demand(1, 1500));
    assert_eq!((placement.main, placement.exporter), (WorkerId(2), Some(WorkerId(0))));
    assert_eq!(
        (placement.prefix_source, placement.cached_tokens),
        (Some(PrefixHolder { worker: WorkerId(2), tokens: 1024 }), 1024)
    );

    report(&mut fleet, 0, |load| load.transfer_byte = Some(1e-6));
    assert_eq!(self::placement(&fleet, &demand(1, 1500)).prefix_source, None, "computing beats a slow link");
}

#[test]
fn even_a_short_answer_is_fetched_unless_that_takes_much_of_the_first_token_target() {
    for (target, cached_tokens) in [(Duration::from_secs(2), 512), (Duration::from_millis(20), 496)] {
        let mut fleet = fleet(RoutingSettings { first_token_target: target, ..settings() }, &SPLIT);
        cache(&mut fleet, 0, &demand(1, 500));
        cache(&mut fleet, 1, &demand(1, 520));
        let placement = placement(&fleet, &demand(1, 1500));
        assert_eq!((placement.exporter, placement.cached_tokens), (Some(WorkerId(0)), cached_tokens));
    }
}

#[test]
fn a_prompt_goes_to_its_cache_until_the_queue_there_is_too_long() {
    let mut fleet = fleet(settings(), &[Role::Both; 3]);
    cache(&mut fleet, 1, &demand(7, 2000));
    assert_eq!(route(&fleet, &demand(7, 2100)), (1, None));
    report(&mut fleet, 1, |load| load.prefill_backlog = 20_000);
    let placement = placement(&fleet, &demand(7, 2100));
    assert_ne!(placement.main, WorkerId(1));
    assert_eq!(placement.prefix_source.map(|source| source.worker), Some(WorkerId(1)));
}

#[test]
fn a_burst_is_spread_unless_it_shares_a_prefix() {
    let workers = |topics: [u64; 3]| {
        let mut fleet = fleet(settings(), &[Role::Both; 3]);
        topics.map(|topic| dispatch(&mut fleet, &demand(topic, 2000)).worker().0)
    };
    assert_eq!(workers([1, 2, 3]), [0, 1, 2]);
    assert_eq!(workers([1, 1, 1]), [0, 0, 0]);
}

#[test]
fn the_simple_policies_do_what_they_say() {
    let picks = |policy| {
        let mut fleet = fleet(RoutingSettings { policy, ..settings() }, &[Role::Both; 2]);
        report(&mut fleet, 0, |load| (load.running, load.pages.in_use) = (3, 6));
        report(&mut fleet, 1, |load| (load.running, load.pages.in_use) = (1, 312));
        [1, 2].map(|topic| dispatch(&mut fleet, &demand(topic, 100)).worker().0)
    };
    assert_eq!(picks(Policy::RoundRobin), [0, 1]);
    assert_eq!(picks(Policy::ShortestQueue), [1, 1]);
    assert_eq!(picks(Policy::FewestTokens), [0, 0]);
}

#[test]
fn pins_win_over_cache_and_load() {
    let mut fleet = fleet(settings(), &[Role::Prefill, Role::Prefill, Role::Decode, Role::Decode]);
    cache(&mut fleet, 0, &demand(1, 2000));
    cache(&mut fleet, 2, &demand(1, 2000));
    let pinned = |prefill: Option<u64>, decode: Option<u64>| Demand {
        pins: PinnedWorkers { prefill: prefill.map(WorkerId), decode: decode.map(WorkerId) },
        ..demand(1, 2000)
    };
    assert_eq!(route(&fleet, &pinned(Some(1), Some(3))), (3, Some(1)));
    assert_eq!(route(&fleet, &pinned(Some(1), None)), (2, Some(1)));
    assert_eq!(route(&fleet, &pinned(None, Some(3))).0, 3);
    report(&mut fleet, 3, |load| load.draining = true);
    assert_eq!(place(&fleet, &pinned(None, Some(3)), &AttemptHistory::default()), Err(Unplaced::NoWorker));
}

#[test]
fn either_role_stands_in_for_the_other() {
    for (gone, left) in [(0, 1), (1, 0)] {
        let mut fleet = with_mode(Disaggregate::Always, &SPLIT);
        fleet.set_presence(WorkerId(gone), Presence::Quiet);
        assert_eq!(route(&fleet, &demand(1, 2000)), (left, None));
        fleet.remove(WorkerId(gone));
        assert_eq!(route(&fleet, &demand(1, 2000)), (left, None));
    }
}

#[test]
fn an_unlisted_worker_is_the_last_resort() {
    let mut fleet = fleet(settings(), &[Role::Both; 2]);
    cache(&mut fleet, 0, &demand(1, 2000));
    fleet.set_presence(WorkerId(0), Presence::Unlisted);
    assert_eq!(route(&fleet, &demand(1, 2000)), (1, None));
    fleet.remove(WorkerId(1));
    assert_eq!(route(&fleet, &demand(1, 2000)), (0, None));
}

#[test]
fn adapters_go_only_where_they_are_loaded() {
    let mut fleet = fleet(settings(), &[Role::Both; 2]);
    let adapter = Adapter { name: "poet".into(), digest: vec![5] };
    let demand = Demand { adapter: Some(adapter.clone()), ..demand(1, 100) };
    assert_eq!(place(&fleet, &demand, &AttemptHistory::default()), Err(Unplaced::NoWorker));
    report(&mut fleet, 1, |load| load.adapters = vec![adapter]);
    assert_eq!(route(&fleet, &demand), (1, None));
}

#[test]
fn token_rules_go_only_where_they_are_obeyed() {
    let (mut fleet, ruled) = (fleet(settings(), &[]), Demand { has_token_rules: true, ..demand(1, 100) });
    join(&mut fleet, Role::Both, |profile| profile.capabilities.token_rules = false);
    let refusal = place(&fleet, &ruled, &AttemptHistory::default());
    assert_eq!(refusal, Err(Unplaced::Outdated("bad_words and a thinking budget")));
    // A stream that has begun waits for a worker that can take it over.
    let resumed = AttemptHistory { admitted: true, ..AttemptHistory::default() };
    assert_eq!(place(&fleet, &ruled, &resumed), Err(Unplaced::NoWorker));
    assert_eq!(route(&fleet, &demand(1, 100)), (0, None));
    join(&mut fleet, Role::Prefill, |_| {});
    assert_eq!(route(&fleet, &ruled), (1, None));
}

#[test]
fn video_and_audio_are_kept_from_workers_that_would_take_them_for_images() {
    let (mut fleet, video) = (fleet(settings(), &[]), Demand { has_video_or_audio: true, ..demand(1, 100) });
    join(&mut fleet, Role::Both, |profile| profile.capabilities.video_and_audio = false);
    assert_eq!(place(&fleet, &video, &AttemptHistory::default()), Err(Unplaced::Outdated("video and audio")));
    assert!(place(&fleet, &demand(1, 100), &AttemptHistory::default()).is_ok());
}

#[test]
fn training_outputs_keep_both_halves_of_a_job_from_old_workers() {
    let (mut fleet, routed) =
        (fleet(settings(), &[]), Demand { training_output: Some("routed experts"), ..demand(1, 4000) });
    join(&mut fleet, Role::Prefill, |profile| profile.capabilities.training_outputs = false);
    assert_eq!(place(&fleet, &routed, &AttemptHistory::default()), Err(Unplaced::Outdated("routed experts")));
    join(&mut fleet, Role::Decode, |_| {});
    assert_eq!((route(&fleet, &demand(1, 4000)), route(&fleet, &routed)), ((1, Some(0)), (1, None)));
}

#[test]
fn what_can_never_fit_or_would_wait_too_long_is_refused() {
    let mut fleet = fleet(settings(), &[Role::Both]);
    let first = AttemptHistory::default();
    assert_eq!(placement(&fleet, &demand(1, 8160)).max_tokens, 32);
    assert_eq!(place(&fleet, &demand(1, 8161), &first), Err(Unplaced::TooLong { longest: 8192 }));

    report(&mut fleet, 0, |load| load.prefill_backlog = 70_000);
    assert_eq!(place(&fleet, &demand(1, 10), &first), Err(Unplaced::Overloaded { wait: Duration::from_secs(70) }));
    report(&mut fleet, 0, |load| (load.prefill_backlog, load.running, load.waiting) = (0, 16, 16));
    assert!(matches!(place(&fleet, &demand(1, 10), &first), Err(Unplaced::Overloaded { .. })));
    assert!(place(&fleet, &Demand { priority: -1, ..demand(1, 10) }, &first).is_ok());
    assert!(place(&fleet, &demand(1, 10), &AttemptHistory { admitted: true, ..first }).is_ok());
}

#[test]
fn another_tenants_backlog_refuses_nobody_else_whichever_router_sent_it() {
    let mut fleet = fleet(settings(), &[Role::Both]);
    let (busy, first) = (TenantWeight::named("busy", 1.0), AttemptHistory::default());
    report(&mut fleet, 0, |load| {
        (load.running, load.waiting, load.prefill_backlog) = (16, 16, 70_000);
        load.tenants = vec![TenantLoad { tenant: busy, jobs: 32, prefill_backlog: 70_000 }];
    });
    let refusal = Err(Unplaced::Overloaded { wait: Duration::from_secs(70) });
    assert_eq!(place(&fleet, &Demand { tenant: busy, ..demand(1, 10) }, &first), refusal);

    // Beside an equal, the second tenant's own 2 s of prefill take 4.
    let _reservation = dispatch(&mut fleet, &demand(2, 2000));
    let patient = |seconds| Demand { queue_timeout: Duration::from_secs(seconds), ..demand(3, 10) };
    assert!(place(&fleet, &patient(5), &first).is_ok());
    assert!(matches!(place(&fleet, &patient(3), &first), Err(Unplaced::Overloaded { wait }) if wait.as_secs() == 4));
}

#[test]
fn a_request_takes_one_place_in_the_queue_however_many_choices_it_has() {
    let mut fleet = fleet(settings(), &[Role::Both]);
    let _reservation = dispatch(&mut fleet, &Demand { choices: 128, ..demand(1, 10) });
    assert_eq!(route(&fleet, &demand(2, 10)), (0, None));
}

#[test]
fn a_prompt_that_cannot_wait_leaves_its_cache_for_an_idle_worker() {
    for policy in [Policy::PredictedTime, Policy::RoundRobin, Policy::ShortestQueue, Policy::FewestTokens] {
        let hurried = Demand { queue_timeout: Duration::from_millis(10), ..demand(1, 2000) };
        for (roles, disaggregate, expected) in [
            (&[Role::Both, Role::Both][..], Disaggregate::Auto, (1, None)),
            (&[Role::Prefill, Role::Prefill, Role::Decode], Disaggregate::Always, (2, Some(1))),
        ] {
            let mut fleet = fleet(RoutingSettings { policy, disaggregate, ..settings() }, roles);
            cache(&mut fleet, 0, &hurried);
            report(&mut fleet, 0, |load| load.prefill_backlog = 20);
            assert_eq!(route(&fleet, &hurried), expected, "{policy:?}");
        }
    }
}

#[test]
fn a_handoff_stays_within_one_arithmetic_while_its_workers_keep_up() {
    let mut fleet = with_mode(Disaggregate::Always, &[]);
    for (role, arithmetic) in [(Role::Prefill, 0), (Role::Prefill, 1), (Role::Decode, 2), (Role::Decode, 1)] {
        join(&mut fleet, role, |profile| profile.arithmetic = arithmetic);
    }
    report(&mut fleet, 1, |load| load.prefill_backlog = 1000);
    report(&mut fleet, 3, |load| load.running = 15);
    assert_eq!(route(&fleet, &demand(1, 500)), (3, Some(1)));
    report(&mut fleet, 1, |load| load.prefill_backlog = 3000);
    assert_eq!(route(&fleet, &demand(1, 500)), (3, Some(0)));
    report(&mut fleet, 3, |load| load.running = 16);
    assert_eq!(route(&fleet, &demand(1, 500)), (2, Some(0)));
}

#[test]
fn a_worker_that_cannot_transfer_pages_neither_pairs_nor_fetches_nor_is_fetched_from() {
    for lacking in [0, 1] {
        let mut fleet = with_mode(Disaggregate::Always, &[]);
        for (position, role) in SPLIT.into_iter().enumerate() {
            join(&mut fleet, role, |profile| profile.capabilities.transfers = position != lacking);
        }
        cache(&mut fleet, 0, &demand(1, 2000));
        assert_eq!(route(&fleet, &demand(1, 2100)), (1, None));
        assert_eq!(placement(&fleet, &demand(1, 2100)).prefix_source, None);
    }
}
