//! Which of a model's versions a request gets. Routers that see the same workers and the same release decide alike.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::release::{LiveVersion, Release, Standing};

/// Gives each version's part of the requests. The parts add up to 1, or are all 0 if no version may serve.
pub fn version_shares(release: &Release, live: &[LiveVersion]) -> Vec<f64> {
    let mut weights = decided_weights(release, live).unwrap_or_else(|| {
        let current = by_workers(release, live, |_, standing| standing != Standing::Retired);
        or_else(current, || by_workers(release, live, |_, _| true))
    });
    let total: f64 = weights.iter().sum();
    weights.iter_mut().filter(|weight| **weight > 0.0).for_each(|weight| *weight /= total);
    weights
}

/// Gives the position of the version for the requests that have this `affinity`.
///
/// This is weighted rendezvous hashing: when one version's share grows, requests move only to that version, so
/// conversations keep their version and their cached pages through a rollout.
pub fn choose_version(release: &Release, live: &[LiveVersion], affinity: u64) -> Option<usize> {
    let shares = version_shares(release, live);
    let only = |is_fit: fn(&LiveVersion) -> bool| {
        Vec::from_iter(live.iter().zip(&shares).map(|(version, &share)| if is_fit(version) { share } else { 0.0 }))
    };
    let has_room = |version: &LiveVersion| !version.is_paused && !version.is_full;
    let mut weights = Vec::new();
    // Many requests may have one affinity, and a promoted version may have few workers yet. Unless an admin has fixed
    // the shares, neither may fill one version's queues while another has room.
    if decided_weights(release, live).is_none() {
        let has_queue = live.iter().zip(&shares).any(|(version, &share)| share > 0.0 && version.is_full);
        weights = or_else(only(has_room), || by_workers(release, live, |version, _| has_queue && has_room(version)));
    }
    let weights = or_else(or_else(weights, || only(|version| !version.is_paused)), || shares.clone());
    let scores = live.iter().zip(weights).enumerate().filter(|(_, (_, weight))| *weight > 0.0);
    let scores = scores.map(|(position, (version, weight))| (position, -draw(version.id, affinity).ln() / weight));
    scores.min_by(|one, other| one.1.total_cmp(&other.1)).map(|(position, _)| position)
}

/// This is `None` unless a stable version takes requests. A canary could not carry its load, so without it the shares
/// follow the workers again.
fn decided_weights(release: &Release, live: &[LiveVersion]) -> Option<Vec<f64>> {
    let standing = |version: &LiveVersion| (version.accepting > 0).then(|| release.standing(version.id));
    let has = |wanted| live.iter().any(|version| standing(version) == Some(wanted));
    let percent = release.canary.as_ref().filter(|_| has(Standing::Canary)).map_or(0.0, |canary| canary.percent);
    let weight = |version| match standing(version) {
        Some(Standing::Stable) => 100.0 - percent,
        Some(Standing::Canary) => percent,
        _ => 0.0,
    };
    has(Standing::Stable).then(|| live.iter().map(weight).collect())
}

fn by_workers(release: &Release, live: &[LiveVersion], counts: impl Fn(&LiveVersion, Standing) -> bool) -> Vec<f64> {
    let weight = |version: &LiveVersion| match release.standing(version.id) {
        standing if standing != Standing::RolledBack && counts(version, standing) => version.accepting as f64,
        _ => 0.0,
    };
    live.iter().map(weight).collect()
}

fn or_else(weights: Vec<f64>, fallback: impl FnOnce() -> Vec<f64>) -> Vec<f64> {
    if weights.iter().any(|&weight| weight > 0.0) { weights } else { fallback() }
}

/// Gives a number between 0 and 1 that looks random, and depends only on the arguments.
fn draw(id: &str, affinity: u64) -> f64 {
    ((xxh3_64_with_seed(id.as_bytes(), affinity) >> 12) as f64 + 0.5) / (1u64 << 52) as f64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::Refusal;
    use crate::release::RolloutStep::{self, Hold, Promote, Reset, RollBack};

    /// The versions are `a`, `b` and `c`, with these numbers of workers.
    fn live(workers: &[usize]) -> Vec<LiveVersion<'static>> {
        let version = |(id, &accepting)| LiveVersion { id, name: id, accepting, ..LiveVersion::default() };
        ["a", "b", "c"].into_iter().zip(workers).map(version).collect()
    }

    fn canary(percent: f64) -> RolloutStep {
        RolloutStep::Canary { percent }
    }

    /// Takes each step with the workers that stand beside it.
    fn after(steps: &[(RolloutStep, Option<&str>, &[usize])]) -> Result<Release, Refusal> {
        let take = |release: Release, &(step, name, workers)| release.after(step, name, &live(workers));
        steps.iter().try_fold(Release::default(), take)
    }

    fn shares(release: &Release, workers: &[usize]) -> Vec<f64> {
        version_shares(release, &live(workers))
    }

    fn choices(release: &Release, live: &[LiveVersion]) -> Vec<usize> {
        (0..4000).map(|affinity| choose_version(release, live, affinity).unwrap()).collect()
    }

    #[test]
    fn requests_follow_the_shares_in_any_order_and_move_only_to_a_version_that_grows() {
        let (open, versions) = (Release::default(), live(&[1, 3, 4]));
        let before = choices(&open, &versions);
        for (position, expected) in [500, 1500, 2000].into_iter().enumerate() {
            assert!(before.iter().filter(|&&chosen| chosen == position).count().abs_diff(expected) < 100);
        }
        let reversed = Vec::from_iter(versions.into_iter().rev());
        assert!(choices(&open, &reversed).iter().zip(&before).all(|(ours, theirs)| *ours == 2 - theirs));
        let grown = choices(&open, &live(&[4, 3, 4]));
        assert!(grown != before && grown.iter().zip(&before).all(|(now, before)| now == before || *now == 0));
    }

    #[test]
    fn a_canary_gets_its_share_only_while_both_versions_have_workers() {
        let held = after(&[(Hold, None, &[3])]).unwrap();
        assert_eq!(shares(&held, &[3, 1]), [1.0, 0.0]);
        let trial = held.after(canary(25.0), None, &live(&[3, 1])).unwrap();
        assert_eq!(shares(&trial, &[3, 9, 9]), [0.75, 0.25, 0.0]);
        assert_eq!(shares(&trial, &[3, 0, 9]), [1.0, 0.0, 0.0]);
        // The stable version's workers are gone, as after an update in place.
        assert_eq!(shares(&trial, &[0, 1, 3]), [0.0, 0.25, 0.75]);
        assert_eq!(after(&[(canary(25.0), Some("b"), &[3, 1])]), Ok(trial));
    }

    #[test]
    fn a_promotion_leaves_later_versions_open_and_can_be_undone() {
        let promoted = after(&[(Hold, None, &[3]), (Promote, Some("b"), &[3, 1, 1])]).unwrap();
        assert_eq!(shares(&promoted, &[3, 1, 1]), [0.0, 1.0, 0.0]);
        assert_eq!(shares(&promoted, &[3, 0, 1]), [0.75, 0.0, 0.25]);
        let undone = promoted.after(RollBack, None, &live(&[3, 1, 1])).unwrap();
        assert_eq!(shares(&undone, &[3, 1, 1]), [1.0, 0.0, 0.0]);
        assert!(undone.after(RollBack, None, &live(&[3, 1, 1])).is_err(), "a second rollback must not undo more");

        let promoted = after(&[(Hold, None, &[3]), (Promote, None, &[3, 1])]).unwrap();
        assert_eq!(shares(&promoted, &[3, 1, 1]), [0.0, 0.5, 0.5]);
    }

    #[test]
    fn a_version_that_was_rolled_back_never_serves_until_a_step_names_it() {
        let release = after(&[(canary(50.0), Some("b"), &[3, 1]), (RollBack, None, &[3, 1])]).unwrap();
        assert_eq!(shares(&release, &[3, 1, 1]), [0.75, 0.0, 0.25]);
        assert_eq!(choose_version(&release, &live(&[0, 1]), 0), None);
        for (step, name, share) in [(canary(50.0), Some("b"), 0.5), (Promote, Some("b"), 1.0), (Reset, None, 0.25)] {
            assert_eq!(shares(&release.clone().after(step, name, &live(&[3, 1])).unwrap(), &[3, 1])[1], share);
        }
        // A canary that has crashed can be rolled back, and another version's rollback does not end a trial.
        let crashed = after(&[(canary(50.0), Some("b"), &[3, 1]), (RollBack, Some("b"), &[3])]);
        assert_eq!(crashed, Ok(release));
        let bystander = after(&[(canary(50.0), Some("b"), &[3, 1]), (RollBack, Some("c"), &[3, 1, 1])]).unwrap();
        assert_eq!(shares(&bystander, &[3, 1, 1]), [0.5, 0.5, 0.0]);
    }

    #[test]
    fn a_step_that_is_unclear_or_would_stop_the_model_is_refused() {
        for (step, name, workers, cause) in [
            (Hold, None, &[1, 1][..], "name the one"),
            (Promote, None, &[1, 1], "name the one"),
            (Promote, Some("b"), &[1, 0], "has no worker"),
            (Promote, Some("z"), &[1, 1], "no version `z`"),
            (canary(5.0), Some("a"), &[1], "one other version"),
            (canary(5.0), Some("a"), &[1, 1, 1], "one other version"),
            (canary(f64::NAN), Some("a"), &[1, 1], "from 0 to 100"),
            (RollBack, Some("a"), &[1, 0], "start one"),
        ] {
            let refusal = after(&[(step, name, workers)]).unwrap_err().to_string();
            assert!(refusal.contains(cause), "{step:?}: {refusal}");
        }
        let twins = Vec::from_iter(live(&[1, 1]).into_iter().map(|version| LiveVersion { name: "v1", ..version }));
        let promote = |name| Release::default().after(Promote, Some(name), &twins);
        assert!(promote("v1").unwrap_err().to_string().contains("v1 (a), v1 (b)"));
        assert!(promote("b").is_ok());
    }

    #[test]
    fn a_full_or_paused_version_is_passed_over_but_never_for_one_that_is_held_back() {
        let with_b = |is_full, is_paused| {
            let mut versions = live(&[1, 1]);
            (versions[1].is_full, versions[1].is_paused) = (is_full, is_paused);
            versions
        };
        let step = |step, name| after(&[(step, Some(name), &[1, 1])]).unwrap();
        for (release, if_full, if_paused) in [
            (Release::default(), 0, 0),
            (step(Promote, "b"), 0, 1),
            (step(Hold, "b"), 1, 1),
            (step(RollBack, "a"), 1, 1),
        ] {
            assert!(choices(&release, &with_b(true, false)).iter().all(|&chosen| chosen == if_full), "{release:?}");
            assert!(choices(&release, &with_b(false, true)).iter().all(|&chosen| chosen == if_paused), "{release:?}");
        }
    }
}
