use super::*;
use crate::placement::tests::{demand, fleet, join, report, settings};
use crate::placement::{Disaggregate, Donor, Role};

const NOW: Duration = Duration::ZERO;
const TWO_PAIRS: [Role; 4] = [Role::Prefill, Role::Decode, Role::Prefill, Role::Decode];

struct Story {
    router: Dispatcher,
    job: JobId,
    attempt: Attempt,
}

impl Story {
    fn begin(roles: &[Role], demand: Demand) -> Self {
        let settings = Settings { disaggregate: Disaggregate::Always, ..settings() };
        let mut router = Dispatcher { fleet: fleet(settings, roles), ..Dispatcher::new(settings) };
        let choices: Vec<_> = (0..demand.choices).collect();
        let job = router.submit(demand, &choices, NOW).unwrap();
        let Some(Action::Start(attempt)) = router.next_action() else { panic!("no start") };
        Self { router, job, attempt }
    }

    /// Every action but `Start`, which replaces `attempt`.
    fn actions(&mut self) -> Vec<Action> {
        let mut others = Vec::new();
        while let Some(action) = self.router.next_action() {
            match action {
                Action::Start(attempt) => self.attempt = attempt,
                other => others.push(other),
            }
        }
        others
    }

    fn stream(&mut self, tokens: &[(u32, u32)]) {
        self.router.prefilled(self.attempt.leg.export());
        self.router.ended(self.attempt.leg.export(), Outcome::Done, NOW);
        self.router.prefilled(self.attempt.leg);
        for &(choice, token) in tokens {
            assert!(self.router.token(self.attempt.leg, choice, token, false));
        }
        self.actions();
    }

    fn end_main(&mut self, outcome: Outcome) -> Vec<Action> {
        self.router.ended(self.attempt.leg, outcome, NOW);
        self.actions()
    }

    fn lose(&mut self, worker: WorkerId) -> Vec<Action> {
        self.router.lose_worker(worker, NOW);
        self.actions()
    }

    fn tick(&mut self, millis: u64) -> Vec<Action> {
        self.router.tick(Duration::from_millis(millis));
        self.actions()
    }

    fn assert_ends(&self, actions: &[Action], end: End) {
        assert_eq!(actions.last(), Some(&Action::End(self.job, end)));
        assert_eq!(self.router.open_jobs(), 0);
        assert!(self.router.fleet.workers().iter().all(|worker| !worker.has_bookings()));
    }
}

#[test]
fn a_job_opens_only_when_both_legs_have_reported() {
    let mut story = Story::begin(&TWO_PAIRS, demand(1, 100));
    let leg = story.attempt.leg;
    assert_eq!(story.attempt.room_tokens, 99);
    story.router.prefilled(leg);
    assert!(story.router.token(leg, 0, 7, true));
    assert_eq!(story.end_main(Outcome::Done), []);
    story.router.prefilled(leg.export());
    let actions = story.actions();
    assert_eq!(actions[0], Action::Open(story.job));
    story.assert_ends(&actions, End::Done);
}

#[test]
fn a_lost_decode_worker_is_replaced_with_the_tokens_so_far() {
    let mut story = Story::begin(&TWO_PAIRS, demand(1, 100));
    story.stream(&[(0, 7), (0, 8)]);
    let old = story.attempt.clone();
    assert_eq!(story.lose(old.plan.main), [Action::Retry(story.job, Cause::WorkerLost, old.plan.main)]);
    assert_eq!((&story.attempt.choices[..], story.attempt.room_tokens), (&[(0, vec![7, 8])][..], 101));
    assert!(story.attempt.resumed);
    assert!(!story.router.token(old.leg, 0, 9, false), "a late token of the old attempt");
}

#[test]
fn only_unfinished_choices_resume() {
    let mut story = Story::begin(&TWO_PAIRS, Demand { choices: 4, ..demand(1, 100) });
    story.stream(&[(0, 1), (1, 2), (3, 3)]);
    assert!(story.router.token(story.attempt.leg, 0, 4, true));
    story.router.cancel_choice(story.job, 3);
    assert!(!story.router.token(story.attempt.leg, 3, 5, false));
    story.lose(story.attempt.plan.main);
    assert_eq!((story.attempt.choices, story.attempt.room_tokens), (vec![(1, vec![2]), (2, vec![])], 99));
}

#[test]
fn a_lost_exporter_matters_only_while_something_of_it_is_missing() {
    for reads_prompt in [false, true] {
        let mut story = Story::begin(&TWO_PAIRS, Demand { reads_prompt, ..demand(1, 100) });
        let Attempt { leg, plan, .. } = story.attempt;
        story.router.prefilled(leg);
        story.router.token(leg, 0, 7, false);
        let actions = story.lose(plan.exporter.unwrap());
        if reads_prompt {
            assert_eq!(actions[0], Action::Cancel { worker: plan.main, leg, choice: None });
            assert_eq!(story.attempt.choices, [(0, vec![])], "the held token is forgotten");
        } else {
            assert_eq!(actions, [Action::Open(story.job)]);
        }
    }
}

#[test]
fn failed_rooms_lead_to_another_exporter_and_then_to_none() {
    let mut story = Story::begin(&TWO_PAIRS, demand(1, 100));
    let first = story.attempt.plan.exporter;
    let actions = story.end_main(Outcome::RoomFailed);
    assert_eq!(actions.last(), Some(&Action::Retry(story.job, Cause::RoomFailed, first.unwrap())));
    assert!(story.attempt.plan.exporter.is_some_and(|second| Some(second) != first));
    story.end_main(Outcome::RoomFailed);
    assert_eq!(story.attempt.plan.exporter, None);
}

#[test]
fn a_pair_whose_handoffs_keep_timing_out_is_left_alone_for_a_while() {
    for (seconds, splits) in [(1, true), (10, false)] {
        let mut story = Story::begin(&[Role::Prefill, Role::Decode], demand(1, 100));
        let is_next_split = |story: &mut Story| {
            story.router.submit(demand(1, 100), &[0], NOW).unwrap();
            story.actions();
            story.attempt.plan.exporter.is_some()
        };
        for _ in 0..3 {
            assert!(is_next_split(&mut story));
            story.router.ended(story.attempt.leg, Outcome::RoomFailed, Duration::from_secs(seconds));
        }
        assert_eq!(is_next_split(&mut story), splits);
        story.tick(40_000);
        assert!(is_next_split(&mut story));
    }
}

#[test]
fn a_poisonous_job_takes_three_workers_at_most() {
    let mut story = Story::begin(&[Role::Decode; 8], demand(1, 100));
    story.lose(story.attempt.plan.main);
    story.lose(story.attempt.plan.main);
    story.tick(1000);
    let actions = story.lose(story.attempt.plan.main);
    story.assert_ends(&actions, End::GaveUp(Cause::WorkerLost));
    assert_eq!(story.router.fleet.workers().len(), 5);
}

#[test]
fn a_job_that_advances_outlives_seven_workers() {
    let mut story = Story::begin(&[Role::Decode; 20], demand(1, 100));
    for token in 0..7 {
        story.stream(&[(0, token)]);
        story.lose(story.attempt.plan.main);
    }
    assert_eq!(story.attempt.choices, [(0, (0..7).collect())]);
    story.stream(&[(0, 7)]);
    let actions = story.lose(story.attempt.plan.main);
    story.assert_ends(&actions, End::GaveUp(Cause::WorkerLost));
}

#[test]
fn a_job_waits_briefly_for_a_worker_to_come_back() {
    for comes_back in [true, false] {
        let mut story = Story::begin(&[Role::Both], demand(1, 100));
        story.stream(&[(0, 7)]);
        story.lose(WorkerId(0));
        assert_eq!(story.tick(1900), []);
        if comes_back {
            let worker = join(&mut story.router.fleet, Role::Both, |_| {});
            story.tick(2000);
            assert_eq!(story.attempt.plan.main, worker);
        } else {
            let actions = story.tick(2000);
            story.assert_ends(&actions, End::Unplaced(Unplaced::NoWorker));
        }
    }
}

#[test]
fn a_stream_leaves_a_draining_worker_with_its_pages_once_it_has_somewhere_to_go() {
    let mut story = Story::begin(&[Role::Decode], demand(1, 110));
    story.stream(&[(0, 7), (0, 8)]);
    let (worker, leg) = (WorkerId(0), story.attempt.leg);
    report(&mut story.router.fleet, 0, |status| status.draining = true);
    assert_eq!(story.tick(100), []);
    join(&mut story.router.fleet, Role::Decode, |_| {});
    assert_eq!(story.tick(200), [Action::Cancel { worker, leg, choice: None }]);
    assert_eq!(story.tick(300), []);
    assert!(story.router.token(leg, 0, 9, false));
    assert_eq!(story.end_main(Outcome::Cancelled), [Action::Retry(story.job, Cause::Draining, worker)]);
    assert_eq!(story.attempt.plan.donor, Some(Donor { worker, tokens: 112 }));
    assert_eq!(story.attempt.choices, [(0, vec![7, 8, 9])]);
}

#[test]
fn a_resumed_stream_prefers_its_own_arithmetic() {
    let mut story = Story::begin(&[Role::Decode], demand(1, 100));
    story.stream(&[(0, 7)]);
    join(&mut story.router.fleet, Role::Decode, |profile| profile.arithmetic = 1);
    let alike = join(&mut story.router.fleet, Role::Prefill, |_| {});
    story.lose(WorkerId(0));
    assert_eq!((story.attempt.plan.main, story.attempt.plan.exporter), (alike, None));
}

#[test]
fn full_queues_refuse_a_new_job_but_only_delay_a_stream() {
    let mut story = Story::begin(&[Role::Decode; 3], demand(1, 100));
    story.end_main(Outcome::Overloaded);
    let actions = story.end_main(Outcome::Overloaded);
    story.assert_ends(&actions, End::Unplaced(Unplaced::Overloaded { wait: Duration::ZERO }));

    let mut story = Story::begin(&[Role::Decode; 2], demand(1, 100));
    story.stream(&[(0, 7)]);
    story.lose(story.attempt.plan.main);
    for _ in 0..10 {
        assert_eq!(story.end_main(Outcome::Overloaded), [Action::Retry(story.job, Cause::Overloaded, WorkerId(1))]);
        story.tick(1000);
    }
}

#[test]
fn an_invalid_job_is_not_retried_and_its_other_leg_is_cancelled() {
    let mut story = Story::begin(&TWO_PAIRS, demand(1, 100));
    let Attempt { leg, plan, .. } = story.attempt;
    let actions = story.end_main(Outcome::Invalid);
    assert_eq!(actions[0], Action::Cancel { worker: plan.exporter.unwrap(), leg: leg.export(), choice: None });
    story.assert_ends(&actions, End::Invalid);
}

#[test]
fn cancelling_stops_both_legs_once() {
    let mut story = Story::begin(&TWO_PAIRS, demand(1, 100));
    story.router.cancel(story.job);
    story.router.cancel(story.job);
    let actions = story.actions();
    assert_eq!(actions.len(), 3);
    story.assert_ends(&actions, End::Cancelled);
}

#[test]
fn a_worker_lost_after_the_last_token_changes_nothing() {
    let mut story = Story::begin(&TWO_PAIRS, demand(1, 100));
    story.stream(&[]);
    story.router.token(story.attempt.leg, 0, 7, true);
    let actions = story.lose(story.attempt.plan.main);
    story.assert_ends(&actions, End::Done);
}

#[test]
fn a_job_that_may_wait_for_a_worker_does_so_for_as_long_as_it_said() {
    for comes in [true, false] {
        let mut router = Dispatcher::new(settings());
        assert_eq!(router.submit(demand(1, 100), &[0], NOW), Err(Unplaced::NoWorker));
        let job = router.submit(Demand { worker_wait: Duration::from_secs(9), ..demand(1, 100) }, &[0], NOW).unwrap();
        router.tick(Duration::from_secs(8));
        assert_eq!((router.next_action(), router.unplaced().collect()), (None, vec![job]));
        if comes {
            join(&mut router.fleet, Role::Both, |_| {});
        }
        router.tick(Duration::from_secs(9));
        match router.next_action().unwrap() {
            Action::Start(attempt) => assert!(comes && attempt.patience == Duration::from_secs(51)),
            action => assert!(!comes && action == Action::End(job, End::Unplaced(Unplaced::NoWorker))),
        }
    }
}

#[test]
fn a_job_that_will_not_queue_gets_the_time_to_start_only_where_there_is_room() {
    let hurried = Demand { patience: Duration::ZERO, ..demand(1, 100) };
    let mut story = Story::begin(&[Role::Both], hurried.clone());
    assert_eq!(story.attempt.patience, Duration::from_secs(2));
    story.router.prefilled(story.attempt.leg);
    report(&mut story.router.fleet, 0, |status| status.running = 16);
    story.router.submit(hurried, &[0], NOW).unwrap();
    story.actions();
    assert_eq!(story.attempt.patience, Duration::from_millis(1));
}

#[test]
fn a_job_that_gives_its_pages_to_another_tenant_is_never_refused_for_it() {
    let mut story = Story::begin(&TWO_PAIRS, demand(1, 100));
    for round in 1..=4 {
        let (last, ended) = (story.attempt.leg, story.end_main(Outcome::Displaced));
        assert!(!ended.iter().chain(&story.tick(1000 * round)).any(|action| matches!(action, Action::End(..))));
        assert!(story.attempt.leg != last && story.attempt.plan.exporter.is_some());
    }
}
