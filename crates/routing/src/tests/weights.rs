//! Stories in which workers differ in their weights, pause, or change their weights in place.

use std::sync::Arc;

use baton_protocol::{Pause, PauseMode, ServedWeights};

use super::*;
use crate::limits::PAUSE_WAIT;

const PAIR: [Role; 2] = [Role::Prefill, Role::Decode];

fn weights(digest: &str, continues: &[&str]) -> ServedWeights {
    ServedWeights {
        digest: digest.into(),
        continues: continues.iter().map(|&it| it.into()).collect(),
        ..ServedWeights::default()
    }
}

fn on(digest: &str) -> JobTerms {
    JobTerms { version: VersionKey::of(&weights(digest, &[])), ..terms() }
}

fn gone() -> Ending {
    Ending::Failed(Refusal::Unavailable("the weights that began this answer (a) are no longer served".into()))
}

impl Story {
    fn with_weights(roles: &[Role], digests: &[&str]) -> Self {
        let mut story = Self::with_workers(roles);
        for (worker, digest) in (0..).zip(digests) {
            story.change_load(WorkerId(worker), |load| load.weights = weights(digest, &[]));
        }
        story
    }

    /// A job on the weights "a" has given its client the token 7.
    fn streaming(roles: &[Role], digests: &[&str]) -> Self {
        let mut story = Self::with_weights(roles, digests);
        story.submit(job(100, 1), on("a"));
        story.stream(&[(0, 7)]);
        story
    }

    fn change_loads(&mut self, change: impl Fn(&mut Load)) -> Vec<Seen> {
        for worker in Vec::from_iter(self.router.fleet().workers().iter().map(WorkerState::id)) {
            self.change_load(worker, &change);
        }
        self.actions()
    }

    fn pause(&mut self, mode: Option<PauseMode>) -> Vec<Seen> {
        self.change_loads(|load| load.pause = mode.map(|mode| Pause { mode, is_quiet: true }))
    }

    fn workers(&self) -> (u64, Option<u64>) {
        (self.main.0.0, self.export.map(|(worker, _)| worker.0))
    }

    fn digest(&self) -> &str {
        &self.assignment.weights.as_ref().unwrap().digest
    }
}

#[test]
fn both_workers_of_an_attempt_are_of_the_jobs_version() {
    let mut story = Story::with_weights(&TWO_PAIRS, &["a", "b", "b", "a"]);
    for (digest, workers) in [("a", (3, Some(0))), ("a", (3, Some(0))), ("b", (1, Some(2)))] {
        story.submit(job(100, 1), on(digest));
        assert_eq!((story.workers(), story.digest()), (workers, digest));
    }
    story.submit(job(100, 1), JobTerms { pins: vec!["3".into()], ..on("b") });
    assert_eq!(story.workers(), (3, Some(0)));
    let actions = story.submit(job(100, 1), JobTerms { pins: vec!["0".into(), "1".into()], ..terms() });
    assert!(matches!(actions[..], [Seen::End(Ending::Failed(Refusal::Invalid { .. }))]));

    let other_template = VersionKey { settings: Some([1; 32]), ..on("a").version };
    story.submit(job(100, 1), JobTerms { version: other_template, ..terms() });
    assert_eq!(story.router.withdraw(RoutedJob::is_stranded).len(), 1);
}

#[test]
fn a_job_that_every_worker_of_its_version_turns_away_while_stopping_may_have_another_version() {
    let mut story = Story::with_weights(&[Role::Decode; 6], &["a"; 6]);
    story.submit(job(100, 1), on("a"));
    (0..6).for_each(|_| _ = story.end_main(Outcome::Draining));
    assert_eq!(story.router.withdraw(RoutedJob::is_stranded).len(), 1);
}

#[test]
fn a_stream_resumes_only_on_its_weights_and_ends_when_they_are_gone() {
    let mut story = Story::streaming(&[Role::Decode; 3], &["a", "b", "a"]);
    story.lose(WorkerId(0));
    assert_eq!((story.workers(), story.assignment.is_resumed), ((2, None), true));
    story.lose(WorkerId(2));
    assert_eq!(story.tick(1000), []);
    let actions = story.tick(2000);
    story.assert_ends(&actions, gone());
}

#[test]
fn the_last_holder_keeps_its_stream_while_it_drains_and_hands_it_to_one_that_appears() {
    let mut story = Story::streaming(&[Role::Decode; 2], &["a", "b"]);
    story.change_load(WorkerId(0), |load| load.draining = true);
    assert_eq!(story.tick(20_000), []);
    let heir = story.join(Role::Decode, "");
    story.change_load(heir, |load| load.weights = weights("a", &[]));
    assert_eq!(story.tick(20_100), [Seen::Cancel(story.main)]);
    story.end_main(Outcome::Cancelled);
    assert_eq!(story.main.0, heir);

    story.lose(heir);
    assert_eq!((story.workers(), story.assignment.prefix_source.is_some()), ((0, None), false));
    story.end_main(Outcome::Draining);
    let actions = story.tick(23_000);
    story.assert_ends(&actions, gone());
}

#[test]
fn a_stream_that_loses_its_worker_finishes_on_one_that_the_pause_still_waits_for() {
    let mut story = Story::streaming(&[Role::Decode; 3], &["a"; 3]);
    story.pause(Some(PauseMode::Wait));
    story.change_load(WorkerId(1), |load| load.pause = Some(Pause { mode: PauseMode::Wait, is_quiet: false }));
    story.lose(WorkerId(0));
    assert_eq!(story.workers(), (1, None));
    story.submit(job(100, 1), on("a"));
    assert_eq!(story.router.paused_jobs(), 1);
}

#[test]
fn a_new_job_outwaits_a_pause_and_follows_the_update() {
    let mut story = Story::with_weights(&PAIR, &["a", "a"]);
    story.pause(Some(PauseMode::Wait));
    assert_eq!(story.submit(job(100, 1), on("a")), []);
    assert_eq!(story.tick(500_000), []);
    assert_eq!((story.router.paused_jobs(), story.router.unplaced_jobs()), (1, 0));
    assert!(story.router.withdraw(|_| true).is_empty());
    story.change_loads(|load| load.weights = weights("b", &[]));

    story.now += Duration::from_secs(1);
    story.change_load(WorkerId(0), |load| load.pause = None);
    story.tick(501_100);
    assert_eq!(story.router.paused_jobs(), 1, "the first worker to resume does not get every job");
    story.pause(None);
    assert_eq!((story.workers(), story.digest()), ((1, Some(0)), "b"));
    assert_eq!(story.assignment.queue_timeout, terms().queue_timeout);
}

#[test]
fn the_wait_for_a_pause_is_bounded_in_time_and_in_jobs() {
    let mut story = Story::with_weights(&[Role::Both], &["a"]);
    story.pause(Some(PauseMode::Keep));
    (0..32).for_each(|_| assert_eq!(story.submit(job(10, 1), on("a")), []));
    let actions = story.submit(job(10, 1), on("a"));
    assert!(matches!(actions[..], [Seen::End(Ending::Failed(Refusal::Overloaded { .. }))]));
    let actions = story.tick(PAUSE_WAIT.as_millis() as u64);
    let message = "the model has been paused for more than 600 s";
    story.assert_ends(&actions, Ending::Failed(Refusal::Unavailable(message.into())));
}

#[test]
fn a_retracted_stream_goes_through_prefill_again_only_if_the_new_weights_continue_it() {
    let retracted = |continues: &[&str]| {
        let mut story = Story::streaming(&PAIR, &["a", "a"]);
        assert_eq!(story.end_main(Outcome::Retracted), []);
        story.pause(Some(PauseMode::Retract));
        story.change_loads(|load| load.weights = weights("b", continues));
        story.pause(None);
        story
    };
    let mut story = retracted(&["a"]);
    assert_eq!((story.digest(), story.room_tokens(), story.choices()), ("b", 100, vec![(0, vec![7])]));
    story.stream(&[]);
    assert_eq!(story.token(story.main, 0, 8, Some(Finish::Stop)), [Seen::Weights("b".into()), Seen::Token(8)]);
    story.end_main(Outcome::Done);
    assert_eq!((story.prompt.weights.digest.as_str(), story.record.summary.failovers), ("a", 0));

    let mut story = retracted(&[]);
    let actions = story.tick(2000);
    story.assert_ends(&actions, gone());
}

#[test]
fn an_abort_also_ends_the_streams_that_an_earlier_pause_retracted() {
    let mut story = Story::streaming(&PAIR, &["a", "a"]);
    story.end_main(Outcome::Retracted);
    story.pause(Some(PauseMode::Retract));
    let actions = story.pause(Some(PauseMode::Abort));
    story.assert_ends(&actions, Ending::Aborted);
}

#[test]
fn a_kept_stream_is_told_of_its_new_weights_and_a_job_that_has_not_opened_starts_again() {
    let changed = || Event::Weights(Arc::new(weights("b", &["a"])));
    let mut story = Story::streaming(&PAIR, &["a", "a"]);
    assert_eq!(story.event(story.main, changed()), []);
    assert_eq!(story.token(story.main, 0, 8, None), [Seen::Weights("b".into()), Seen::Token(8)]);
    assert_eq!(story.token(story.main, 0, 9, None), [Seen::Token(9)]);

    let mut story = Story::with_weights(&PAIR, &["a", "a"]);
    story.submit(job(100, 1), on("a"));
    story.prefilled(story.main);
    story.token(story.main, 0, 7, None);
    assert_eq!(story.event(story.main, changed()).len(), 2, "both assignments are cancelled");
    story.change_loads(|load| load.weights = weights("b", &["a"]));
    story.tick(1000);
    assert_eq!((story.digest(), story.choices()), ("b", vec![(0, vec![])]));
}
