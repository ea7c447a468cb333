//! Moves workers between the prefill and decode roles as the load changes.
//!
//! It reads only what workers report, so all routers see the same thing. They pick the same workers, a change names
//! the epoch that it expects, and each router pauses after any change that it sees, so several routers act as one.

use std::time::Duration;

use baton_protocol::Role;

use crate::ids::WorkerId;
use crate::limits::{DEMAND_SMOOTHING, ROLE_CHANGE_DELAY, ROLE_CHANGE_PAUSE, ROLE_REVERSAL_PAUSE};
use crate::placement::{Fleet, WorkerState, commonest_weights};
use crate::settings::Disaggregate;

/// A role gets more workers only when its own are this busy.
const STRAINED: f64 = 0.8;
/// The giving role must end up at most this busy, as a share of how busy the other role was.
const MARGIN: f64 = 0.8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoleChange {
    pub worker: WorkerId,
    pub role: Role,
    /// The worker must refuse unless this is still its epoch.
    pub if_epoch: u64,
}

/// Workers of role `Both` are left alone, and each of the other roles keeps at least one. Only workers with the same
/// weights can relieve each other, so it looks at those with the commonest.
#[derive(Debug, Default)]
pub struct Balancer {
    /// How many workers' worth of prefill and of decode there is to do.
    prefill_demand: f64,
    decode_demand: f64,
    /// When the balancer last looked at the load.
    observed: Option<Duration>,
    /// Each worker's role at the last look.
    roles: Vec<(WorkerId, Role)>,
    /// The role that needs more workers, and since when it has.
    wanted: Option<(Duration, Role)>,
    /// When a worker last changed its role, and to which.
    changed: Option<(Duration, Role)>,
}

impl Balancer {
    /// Gives the changes to make now. It should be called several times a second.
    pub fn observe(&mut self, fleet: &Fleet, now: Duration) -> Vec<RoleChange> {
        self.note_changes(fleet, now);
        let active = fleet.workers().iter().filter(|worker| worker.takes_jobs());
        let digest = commonest_weights(active.clone()).map(|weights| &weights.digest);
        let members = |role| {
            let is_member = |worker: &&WorkerState| worker.role() == role && Some(&worker.weights().digest) == digest;
            active.clone().filter(is_member).collect::<Vec<_>>()
        };
        let (prefill, decode) = (members(Role::Prefill), members(Role::Decode));
        let elapsed = self.observed.replace(now).map_or(Duration::ZERO, |then| now.saturating_sub(then));
        let weight = 1.0 - (-elapsed.div_duration_f64(DEMAND_SMOOTHING)).exp();
        // With no prefill worker left, the prompts are on the decode workers.
        let decoders_prefill = prefill.is_empty() && fleet.settings().disaggregate != Disaggregate::Never;
        let computers = if decoders_prefill { &decode } else { &prefill };
        let prefill_now: f64 = computers.iter().map(|worker| prefill_demand(fleet, worker)).sum();
        // A worker that just became a prefill worker still has its streams.
        let decode_now: f64 = prefill.iter().chain(&decode).map(|worker| decode_demand(fleet, worker)).sum();
        self.prefill_demand += weight * (prefill_now - self.prefill_demand);
        self.decode_demand += weight * (decode_now - self.decode_demand);

        let to_prefill = surplus(self.prefill_demand, prefill.len(), self.decode_demand, decode.len());
        let to_decode = surplus(self.decode_demand, decode.len(), self.prefill_demand, prefill.len());
        // The average lags, so the present must agree with it.
        let (role, count, mut givers) = if to_prefill > 0 {
            (Role::Prefill, to_prefill.min(surplus(prefill_now, prefill.len(), decode_now, decode.len())), decode)
        } else {
            (Role::Decode, to_decode.min(surplus(decode_now, decode.len(), prefill_now, prefill.len())), prefill)
        };
        let pausing = |(then, last): (Duration, Role)| {
            now < then + if last == role { ROLE_CHANGE_PAUSE } else { ROLE_REVERSAL_PAUSE }
        };
        let since = match self.wanted {
            Some((since, wanted)) if wanted == role => since,
            _ => now,
        };
        self.wanted = (count > 0).then_some((since, role));
        if count == 0 || now < since + ROLE_CHANGE_DELAY || self.changed.is_some_and(pausing) {
            return Vec::new();
        }
        self.changed = Some((now, role));
        // Prefill workers gather at the low end of the ids, so the same few workers go back and forth.
        givers.sort_unstable_by_key(|worker| &worker.profile().peer.id);
        if role == Role::Decode {
            givers.reverse();
        }
        // The ranks of a group step together, so one that took prompts would hold up the streams of the others.
        givers.retain(|worker| worker.profile().capabilities.admin && worker.profile().group.is_none());
        let change =
            |worker: &&WorkerState| RoleChange { worker: worker.id(), role, if_epoch: worker.load().role_epoch };
        givers.iter().take(count).map(change).collect()
    }

    /// Notices role changes that other routers or an operator made.
    fn note_changes(&mut self, fleet: &Fleet, now: Duration) {
        for &(id, before) in &self.roles {
            if let Some(worker) = fleet.get(id)
                && worker.role() != before
            {
                self.changed = Some((now, worker.role()));
                break;
            }
        }
        self.roles.clear();
        self.roles.extend(fleet.workers().iter().map(|worker| (worker.id(), worker.role())));
    }
}

/// Says how many of the givers should join the takers. Once those are strained, the two roles are made about equally
/// busy: relief for just the present demand would trail a rising one while the givers sat idle.
fn surplus(taker_demand: f64, takers: usize, giver_demand: f64, givers: usize) -> usize {
    let strain = |moved: usize| taker_demand / (takers + moved) as f64;
    let helps = |&moved: &usize| giver_demand / (givers - moved) as f64 <= MARGIN * strain(moved - 1);
    // Demand is only an estimate, and any at all strains a role with no worker.
    let most = if takers == 0 { (givers / 2).min(1) } else { 2 * givers / 3 };
    if strain(0) > STRAINED { (1..=most).take_while(helps).count() } else { 0 }
}

/// A worker counts as one if it is busy, plus one for each TTFT target that its queue would take.
fn prefill_demand(fleet: &Fleet, worker: &WorkerState) -> f64 {
    let load = worker.load();
    let queue = load.prefill_backlog as f64 * load.cost.token;
    f64::from(load.prefill_backlog > 0) + queue / fleet.settings().first_token_target.as_secs_f64()
}

/// A worker counts as the largest share that its streams take of its slots, its pages, or the ITL target. A full
/// decode worker counts for its queue too.
fn decode_demand(fleet: &Fleet, worker: &WorkerState) -> f64 {
    let (load, profile) = (worker.load(), worker.profile());
    // Jobs that wait for their prompt hold pages too, but they are the prefill workers' queue.
    let open = f64::from(load.running) + f64::from(load.waiting);
    let streams_share = f64::from(load.running) / (open - f64::from(load.queued)).max(1.0);
    let tokens = fleet.settings().groups.tokens_in(load.pages.in_use) as f64 * streams_share;
    let allowance = (fleet.settings().token_gap_target.as_secs_f64() - load.cost.step).max(load.cost.step);
    let gap = (load.cost.decode_step(load.running, tokens as u64) - load.cost.step) / allowance;
    let fullness =
        f64::max(f64::from(load.running) / f64::from(profile.max_running), tokens / profile.kv_tokens as f64);
    // A worker that has no space for its next job is full, even if the pages left over are many.
    let fullness = if load.queued > 0 && load.role == Role::Decode { fullness.max(streams_share) } else { fullness };
    let queued = if fullness > STRAINED && load.role == Role::Decode { open / f64::from(load.running) } else { 1.0 };
    gap.max(fullness) * queued
}

#[cfg(test)]
mod tests {
    use baton_protocol::GroupRank;

    use super::*;
    use crate::limits::TICK;
    use crate::placement::tests::{fleet, join, report, settings};

    /// Eight workers that share a load evenly, under some routers' balancers.
    struct Scene {
        fleet: Fleet,
        balancers: Vec<Balancer>,
        now: Duration,
    }

    impl Scene {
        fn new(routers: usize) -> Self {
            let roles = [[Role::Prefill; 4], [Role::Decode; 4]].concat();
            let balancers = (0..routers).map(|_| Balancer::default()).collect();
            Self { fleet: fleet(settings(), &roles), balancers, now: Duration::ZERO }
        }

        fn count(&self, role: Role) -> u32 {
            self.fleet.workers().iter().filter(|worker| worker.role() == role).count() as u32
        }

        /// Gives the number of role changes.
        fn run(&mut self, seconds: u32, backlog: u64, streams: u32) -> usize {
            let mut changes = 0;
            for _ in 0..seconds * 10 {
                self.now += TICK;
                let (prefill, decode) = (self.count(Role::Prefill), self.count(Role::Decode));
                for id in 0..8 {
                    report(&mut self.fleet, id, |load| {
                        let decodes = load.role == Role::Decode;
                        load.prefill_backlog = if decodes { 0 } else { backlog / u64::from(prefill) };
                        load.running = if decodes { streams / decode } else { 0 };
                    });
                }
                let wanted: Vec<_> =
                    self.balancers.iter_mut().flat_map(|one| one.observe(&self.fleet, self.now)).collect();
                for change in wanted {
                    report(&mut self.fleet, change.worker.0, |load| {
                        if load.role_epoch == change.if_epoch {
                            (load.role, load.role_epoch) = (change.role, load.role_epoch + 1);
                            changes += 1;
                        }
                    });
                }
            }
            changes
        }
    }

    #[test]
    fn roles_follow_the_load_and_each_keeps_a_worker() {
        let mut scene = Scene::new(1);
        scene.run(30, 40_000, 2);
        assert_eq!(scene.count(Role::Decode), 1);
        scene.run(30, 0, 200);
        assert_eq!(scene.count(Role::Prefill), 1);
    }

    #[test]
    fn a_lost_prefill_role_is_filled_again() {
        let (mut fleet, mut balancer) = (fleet(settings(), &[Role::Decode; 3]), Balancer::default());
        report(&mut fleet, 2, |load| load.prefill_backlog = 500);
        let changes: Vec<_> = (0..30).flat_map(|tick| balancer.observe(&fleet, TICK * tick)).collect();
        assert_eq!(changes, [RoleChange { worker: WorkerId(0), role: Role::Prefill, if_epoch: 0 }]);
    }

    #[test]
    fn a_queue_on_the_decode_workers_counts_for_the_role_whose_work_holds_their_pages() {
        // Each decode worker has the pages for two long prompts, and twenty more wait.
        for (running, prefill_backlog, short) in [(2, 0, Role::Decode), (0, 48_000, Role::Prefill)] {
            let roles = [Role::Prefill, Role::Prefill, Role::Decode, Role::Decode];
            let (mut fleet, mut balancer) = (fleet(settings(), &roles), Balancer::default());
            for id in 0..2 {
                report(&mut fleet, id, |load| load.prefill_backlog = prefill_backlog);
                report(&mut fleet, id + 2, |load| {
                    (load.running, load.waiting, load.queued) = (running, 22 - running, 20);
                    load.pages.in_use = 3000;
                });
            }
            let changes = (0..30).flat_map(|tick| balancer.observe(&fleet, TICK * tick));
            assert_eq!(changes.map(|change| change.role).collect::<Vec<_>>(), [short]);
        }
    }

    #[test]
    fn the_ranks_of_a_group_keep_their_role() {
        let (mut fleet, mut balancer) = (fleet(settings(), &[]), Balancer::default());
        for group in [0, 1].map(|rank| Some(GroupRank { id: "g".into(), rank, ranks: 2 })).into_iter().chain([None]) {
            join(&mut fleet, Role::Decode, |profile| profile.group = group);
        }
        report(&mut fleet, 0, |load| load.prefill_backlog = 500);
        let changes: Vec<_> = (0..30).flat_map(|tick| balancer.observe(&fleet, TICK * tick)).collect();
        assert_eq!(changes, [RoleChange { worker: WorkerId(2), role: Role::Prefill, if_epoch: 0 }]);
    }

    #[test]
    fn a_steady_load_settles_for_good() {
        for (backlog, streams) in [(0, 0), (100, 30), (8_000, 40), (8_000, 100), (40_000, 300), (0, 60)] {
            let mut scene = Scene::new(1);
            scene.run(30, backlog, streams);
            assert_eq!(scene.run(120, backlog, streams), 0, "{backlog} tokens, {streams} streams");
        }
    }

    #[test]
    fn several_routers_change_no_more_than_one() {
        let story = |routers| {
            let mut scene = Scene::new(routers);
            (scene.run(30, 40_000, 20), scene.run(30, 0, 90), scene.count(Role::Prefill))
        };
        assert!(story(1).0 > 0);
        assert_eq!(story(3), story(1));
    }

    #[test]
    fn a_load_that_flickers_cannot_make_roles_flap() {
        let mut scene = Scene::new(2);
        let changes: usize = (0..30).map(|_| scene.run(1, 40_000, 0) + scene.run(1, 0, 200)).sum();
        assert_eq!(changes, 0);
    }
}
