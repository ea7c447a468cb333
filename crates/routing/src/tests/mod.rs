//! Short stories about one job, told through the dispatcher's inputs and actions.

mod groups;
mod halves;
mod weights;

use std::time::Duration;

use baton_protocol::{
    Assignment, AssignmentId, DraftStats, Event, Finish, Job, JobChoice, Load, Logprobs, LogprobsWanted, ModelInfo,
    Order, Outcome, Prefilled, PromptOutputs, Report, Role, Route, Token, WorkerInfo,
};
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::FailoverCause::{Draining, Overloaded, RoomFailed, WorkerLost};
use crate::placement::tests::{COST, settings};
use crate::*;

const TWO_PAIRS: [Role; 4] = [Role::Prefill, Role::Decode, Role::Prefill, Role::Decode];

/// An assignment, and the worker that it was sent to.
type Target = (WorkerId, AssignmentId);

/// The actions that the stories compare.
#[derive(Debug, PartialEq)]
enum Seen {
    Cancel(Target),
    CancelChoice(u32),
    Prompt,
    Token(u32),
    /// This has the digest.
    Weights(String),
    Failover(FailoverCause, WorkerId),
    End(Ending),
}

struct Story {
    router: Dispatcher,
    now: Duration,
    job: JobId,
    /// These three describe the latest attempt.
    main: Target,
    export: Option<Target>,
    assignment: Assignment,
    prompt: PromptResult,
    record: JobRecord,
}

fn job(prompt_tokens: u32, choices: u32) -> Job {
    let choices = (0..choices).map(|index| JobChoice { index, generated: Vec::new() }).collect();
    Job { prompt: (0..prompt_tokens).collect(), choices, max_tokens: 32, ..Job::default() }
}

fn scoring_job() -> Job {
    Job { prompt_logprobs: Some(LogprobsWanted::default()), ..job(100, 1) }
}

fn terms() -> JobTerms {
    JobTerms { queue_timeout: Duration::from_secs(60), ..JobTerms::default() }
}

fn room_failed() -> Outcome {
    Outcome::RoomFailed("no answer".into())
}

fn overloaded() -> Outcome {
    Outcome::Overloaded("full".into())
}

fn gave_up(attempts: u32) -> Ending {
    Ending::Failed(Refusal::Failed(format!("the request failed in {attempts} attempts, last with: worker_lost")))
}

impl Story {
    fn with_workers(roles: &[Role]) -> Self {
        let settings = RoutingSettings { disaggregate: Disaggregate::Always, ..settings() };
        let mut story = Self {
            router: Dispatcher::new(settings, None, StdRng::seed_from_u64(0)),
            now: Duration::ZERO,
            job: JobId(0),
            main: (WorkerId(u64::MAX), AssignmentId(u64::MAX)),
            export: None,
            assignment: Assignment::default(),
            prompt: PromptResult::default(),
            record: JobRecord::default(),
        };
        for &role in roles {
            story.join(role, "");
        }
        story
    }

    fn begin(roles: &[Role], job: Job) -> Self {
        let mut story = Self::with_workers(roles);
        assert_eq!(story.submit(job, terms()), []);
        story
    }

    /// A worker's name is the number of the id that it gets.
    fn join(&mut self, role: Role, arithmetic: &str) -> WorkerId {
        let number = self.router.fleet().workers().last().map_or(0, |worker| worker.id().0 + 1);
        let info = WorkerInfo {
            id: number.to_string(),
            arithmetic: arithmetic.into(),
            model: ModelInfo { max_length: 8192, ..ModelInfo::default() },
            kv_tokens: 65_536,
            max_running: 16,
            max_waiting: 16,
            ..WorkerInfo::default()
        };
        self.router.add_worker(&info, Load { role, cost: COST, ..Load::default() }, [0; 32])
    }

    fn submit(&mut self, job: Job, terms: JobTerms) -> Vec<Seen> {
        let job = RoutedJob::new(job, JobTerms { arrived: self.now, ..terms }, self.router.page_namer());
        self.job = self.router.submit(job, self.now);
        self.actions()
    }

    /// Gives every action but the starts, which become the latest attempt.
    fn actions(&mut self) -> Vec<Seen> {
        let mut seen = Vec::new();
        while let Some(action) = self.router.next_action() {
            match action {
                RouterAction::Order { worker, assignment, order } => match order {
                    Order::Start(start) if matches!(start.route, Route::Export(..)) => {
                        self.export = Some((worker, assignment));
                    }
                    Order::Start(start) => {
                        (self.main, self.export, self.assignment) = ((worker, assignment), None, *start)
                    }
                    Order::Cancel { choice: None } => seen.push(Seen::Cancel((worker, assignment))),
                    Order::Cancel { choice: Some(choice) } => seen.push(Seen::CancelChoice(choice)),
                },
                RouterAction::Prompt(_, prompt) => {
                    self.prompt = *prompt;
                    seen.push(Seen::Prompt);
                }
                RouterAction::Token { token, .. } => seen.push(Seen::Token(token.id)),
                RouterAction::Weights(_, weights) => seen.push(Seen::Weights(weights.digest.clone())),
                RouterAction::Failover { failover, .. } => {
                    seen.push(Seen::Failover(failover.cause, WorkerId(failover.worker.parse().unwrap())));
                }
                RouterAction::End(_, ending, record) => {
                    self.record = *record;
                    seen.push(Seen::End(ending));
                }
                RouterAction::SetRole(_) => unreachable!("there is no balancer"),
            }
        }
        seen
    }

    fn event(&mut self, (worker, assignment): Target, event: Event) -> Vec<Seen> {
        self.router.report(worker, Report { events: vec![(assignment, event)], ..Report::default() }, self.now);
        self.actions()
    }

    fn prefilled(&mut self, target: Target) -> Vec<Seen> {
        self.event(target, Event::Prefilled(Box::default()))
    }

    fn token(&mut self, target: Target, choice: u32, id: u32, finish: Option<Finish>) -> Vec<Seen> {
        self.event(target, Event::Token(Token { choice, id, finish, ..Token::default() }))
    }

    fn stream(&mut self, tokens: &[(u32, u32)]) {
        if let Some(export) = self.export {
            self.prefilled(export);
            self.event(export, Event::Ended(Outcome::Done, DraftStats::default()));
        }
        self.prefilled(self.main);
        for &(choice, id) in tokens {
            assert_eq!(self.token(self.main, choice, id, None), [Seen::Token(id)]);
        }
    }

    fn end_main(&mut self, outcome: Outcome) -> Vec<Seen> {
        self.event(self.main, Event::Ended(outcome, DraftStats::default()))
    }

    fn change_load(&mut self, worker: WorkerId, change: impl FnOnce(&mut Load)) {
        let mut load = self.router.fleet().get(worker).unwrap().load().clone();
        change(&mut load);
        self.router.report(worker, Report { load: Some(load), ..Report::default() }, self.now);
    }

    fn lose(&mut self, worker: WorkerId) -> Vec<Seen> {
        self.router.remove_worker(worker, self.now);
        self.actions()
    }

    fn tick(&mut self, millis: u64) -> Vec<Seen> {
        self.now = Duration::from_millis(millis);
        self.router.tick(self.now);
        self.actions()
    }

    /// The index and tokens of each choice in the latest attempt.
    fn choices(&self) -> Vec<(u32, Vec<u32>)> {
        self.assignment.job.choices.iter().map(|choice| (choice.index, choice.generated.clone())).collect()
    }

    fn room_tokens(&self) -> usize {
        let Route::Import(room, _) = self.assignment.route else { panic!("the attempt is not disaggregated") };
        room.tokens
    }

    fn assert_ends(&self, actions: &[Seen], ending: Ending) {
        assert_eq!(actions.last(), Some(&Seen::End(ending)));
        assert_eq!(self.router.job_count(), 0);
        assert!(!self.router.fleet().workers().iter().any(WorkerState::has_reservations));
    }
}

#[test]
fn a_job_opens_only_when_both_assignments_have_reported() {
    let mut story = Story::begin(&TWO_PAIRS, job(100, 1));
    assert_eq!(story.room_tokens(), 99);
    assert_eq!(story.prefilled(story.main), []);
    assert_eq!(story.token(story.main, 0, 7, Some(Finish::Stop)), []);
    assert_eq!(story.end_main(Outcome::Done), []);
    let actions = story.prefilled(story.export.unwrap());
    assert_eq!(actions[..2], [Seen::Prompt, Seen::Token(7)]);
    story.assert_ends(&actions, Ending::Done);
}

#[test]
fn the_prompts_outputs_and_times_are_joined_from_both_workers() {
    let mut story = Story::begin(&TWO_PAIRS, scoring_job());
    let (main, export, millis) = (story.main, story.export.unwrap(), Duration::from_millis);
    let outputs =
        |rank| PromptOutputs { logprobs: vec![Logprobs { rank, ..Default::default() }], ..Default::default() };
    let import = Prefilled { outputs: outputs(3), queue: millis(2), transfer: millis(4), ..Prefilled::default() };
    story.event(main, Event::Prefilled(Box::new(import)));
    story.event(export, Event::PromptOutputs(Box::new(outputs(1))));
    let computed = Prefilled {
        outputs: outputs(2),
        cached_tokens: 16,
        queue: millis(5),
        prefill: millis(30),
        ..Default::default()
    };
    story.event(export, Event::Prefilled(Box::new(computed)));
    assert_eq!(story.prompt.logprobs.iter().map(|scores| scores.rank).collect::<Vec<_>>(), [1, 2, 3]);

    story.tick(40);
    story.token(main, 0, 7, None);
    story.tick(50);
    story.token(main, 0, 8, Some(Finish::Stop));
    story.end_main(Outcome::Done);
    let timings = JobTimings {
        queue: millis(5),
        decode_queue: millis(2),
        prefill: millis(30),
        transfer: millis(4),
        other: millis(1),
        first_token: millis(40),
        decode: millis(10),
    };
    assert_eq!(story.record.summary, JobSummary { cached_tokens: 16, timings, ..JobSummary::default() });
    assert_eq!((&*story.record.prefill_worker, &*story.record.decode_worker), ("0", "1"));
}

#[test]
fn a_lost_decode_worker_is_replaced_with_the_tokens_so_far() {
    let mut story = Story::begin(&TWO_PAIRS, scoring_job());
    story.stream(&[(0, 7), (0, 8)]);
    let old = story.main;
    assert_eq!(story.lose(old.0), [Seen::Failover(WorkerLost, old.0)]);
    assert_eq!((story.choices(), story.room_tokens()), (vec![(0, vec![7, 8])], 101));
    assert_eq!((&story.assignment.job.prompt_logprobs, story.assignment.job.priority), (&None, -1));
    assert_eq!(story.token(old, 0, 9, None), [], "a late token of the old attempt");
}

#[test]
fn only_unfinished_choices_resume() {
    let mut story = Story::begin(&TWO_PAIRS, job(100, 4));
    story.stream(&[(0, 1), (1, 2), (3, 3)]);
    assert_eq!(story.token(story.main, 0, 4, Some(Finish::Stop)), [Seen::Token(4)]);
    story.router.cancel_choice(story.job, 3, story.now);
    assert_eq!(story.token(story.main, 3, 5, None), [Seen::CancelChoice(3)]);
    story.lose(story.main.0);
    assert_eq!((story.choices(), story.room_tokens()), (vec![(1, vec![2]), (2, vec![])], 99));
}

#[test]
fn a_lost_exporter_matters_only_while_something_of_it_is_missing() {
    for (job, wants_outputs) in [(job(100, 1), false), (scoring_job(), true)] {
        let mut story = Story::begin(&TWO_PAIRS, job);
        let main = story.main;
        story.prefilled(main);
        story.token(main, 0, 7, None);
        let actions = story.lose(story.export.unwrap().0);
        if wants_outputs {
            assert_eq!(actions[0], Seen::Cancel(main));
            assert_eq!(story.choices(), [(0, vec![])], "the held token is forgotten");
        } else {
            assert_eq!(actions, [Seen::Prompt, Seen::Token(7)]);
        }
    }
}

#[test]
fn failed_rooms_lead_to_another_exporter_and_then_to_none() {
    let mut story = Story::begin(&TWO_PAIRS, job(100, 1));
    let (first, _) = story.export.unwrap();
    assert_eq!(story.end_main(room_failed()).last(), Some(&Seen::Failover(RoomFailed, first)));
    assert!(story.export.is_some_and(|(second, _)| second != first));
    story.end_main(room_failed());
    assert_eq!(story.export, None);
}

#[test]
fn a_pair_whose_handoffs_keep_timing_out_is_left_alone_for_a_while() {
    for (seconds, splits) in [(1, true), (10, false)] {
        let mut story = Story::with_workers(&[Role::Prefill, Role::Decode]);
        let is_next_split = |story: &mut Story| {
            story.submit(job(100, 1), terms());
            story.export.is_some()
        };
        for _ in 0..3 {
            assert!(is_next_split(&mut story));
            story.now += Duration::from_secs(seconds);
            story.end_main(room_failed());
        }
        assert_eq!(is_next_split(&mut story), splits);
        story.tick(60_000);
        assert!(is_next_split(&mut story));
    }
}

#[test]
fn a_poisonous_job_takes_three_workers_at_most() {
    let mut story = Story::begin(&[Role::Decode; 8], job(100, 1));
    story.lose(story.main.0);
    story.lose(story.main.0);
    story.tick(1000);
    let actions = story.lose(story.main.0);
    story.assert_ends(&actions, gave_up(3));
    assert_eq!(story.router.fleet().workers().len(), 5);
}

#[test]
fn a_job_that_advances_outlives_seven_workers() {
    let mut story = Story::begin(&[Role::Decode; 20], job(100, 1));
    for token in 0..7 {
        story.stream(&[(0, token)]);
        story.lose(story.main.0);
    }
    assert_eq!(story.choices(), [(0, (0..7).collect())]);
    story.stream(&[(0, 7)]);
    let actions = story.lose(story.main.0);
    story.assert_ends(&actions, gave_up(8));
}

#[test]
fn a_job_waits_briefly_for_a_worker_to_come_back() {
    for comes_back in [true, false] {
        let mut story = Story::begin(&[Role::Both], job(100, 1));
        story.stream(&[(0, 7)]);
        story.lose(WorkerId(0));
        assert_eq!(story.tick(1900), []);
        if comes_back {
            let worker = story.join(Role::Both, "");
            story.tick(2000);
            assert_eq!(story.main.0, worker);
        } else {
            let actions = story.tick(2000);
            story.assert_ends(&actions, Ending::Failed(Refusal::no_worker()));
        }
    }
}

#[test]
fn a_stream_resumes_without_a_prefix_source_that_has_left() {
    let mut story = Story::begin(&[Role::Both], job(100, 1));
    story.stream(&[(0, 7)]);
    story.end_main(Outcome::Draining);
    story.lose(WorkerId(0));
    let worker = story.join(Role::Both, "");
    story.tick(100);
    assert_eq!((story.main.0, &story.assignment.prefix_source), (worker, &None));
}

#[test]
fn a_stream_leaves_a_draining_worker_with_its_pages_once_it_has_somewhere_to_go() {
    let mut story = Story::begin(&[Role::Decode], job(110, 1));
    story.stream(&[(0, 7), (0, 8)]);
    let old = story.main;
    story.change_load(old.0, |load| load.draining = true);
    assert_eq!(story.tick(100), []);
    story.join(Role::Decode, "");
    assert_eq!(story.tick(200), [Seen::Cancel(old)]);
    assert_eq!(story.tick(300), []);
    assert_eq!(story.token(old, 0, 9, None), [Seen::Token(9)]);
    assert_eq!(story.end_main(Outcome::Cancelled), [Seen::Failover(Draining, old.0)]);
    let source = story.assignment.prefix_source.as_ref().unwrap();
    assert_eq!((&*source.peer.id, source.tokens), ("0", 112));
    assert_eq!(story.choices(), [(0, vec![7, 8, 9])]);
}

#[test]
fn a_resumed_stream_prefers_its_own_arithmetic() {
    let mut story = Story::begin(&[Role::Decode], job(100, 1));
    story.stream(&[(0, 7)]);
    story.join(Role::Decode, "other");
    let alike = story.join(Role::Prefill, "");
    story.lose(WorkerId(0));
    assert_eq!((story.main.0, story.export), (alike, None));
}

#[test]
fn full_queues_refuse_a_new_job_but_only_delay_a_stream() {
    let mut story = Story::begin(&[Role::Decode; 3], job(100, 1));
    story.end_main(overloaded());
    let actions = story.end_main(overloaded());
    story.assert_ends(&actions, Ending::Failed(placement::Unplaced::Overloaded { wait: Duration::ZERO }.into()));
    assert_eq!((story.record.refused_tokens, story.record.used_prompt), (132, false));

    let mut story = Story::begin(&[Role::Decode; 2], job(100, 1));
    story.stream(&[(0, 7)]);
    story.lose(story.main.0);
    for second in 1..=10 {
        assert_eq!(story.end_main(overloaded()), [Seen::Failover(Overloaded, WorkerId(1))]);
        story.tick(1000 * second);
    }
}

#[test]
fn an_invalid_job_is_not_retried_and_its_other_assignment_is_cancelled() {
    let mut story = Story::begin(&TWO_PAIRS, job(100, 1));
    let actions = story.end_main(Outcome::Invalid("a bad grammar".into()));
    assert_eq!(actions[0], Seen::Cancel(story.export.unwrap()));
    story.assert_ends(&actions, Ending::Failed(Refusal::Invalid { field: None, message: "a bad grammar".into() }));
}

#[test]
fn cancelling_stops_both_assignments_once() {
    let mut story = Story::begin(&TWO_PAIRS, job(100, 1));
    story.router.cancel(story.job, story.now);
    story.router.cancel(story.job, story.now);
    let actions = story.actions();
    assert_eq!(actions.len(), 3);
    story.assert_ends(&actions, Ending::Cancelled);
    assert!(story.record.used_prompt);
}

#[test]
fn a_worker_lost_after_the_last_token_changes_nothing() {
    let mut story = Story::begin(&TWO_PAIRS, job(100, 1));
    story.stream(&[]);
    story.token(story.main, 0, 7, Some(Finish::Stop));
    let actions = story.lose(story.main.0);
    story.assert_ends(&actions, Ending::Done);
}

#[test]
fn a_job_that_may_wait_for_a_worker_does_so_for_as_long_as_it_said() {
    let no_worker = || [Seen::End(Ending::Failed(Refusal::no_worker()))];
    for comes in [true, false] {
        let mut story = Story::begin(&[], job(100, 1));
        story.submit(job(100, 1), JobTerms { worker_wait: Duration::from_secs(9), ..terms() });
        assert_eq!(story.tick(2000), no_worker(), "the first job waits only the grace");
        assert_eq!((story.tick(8000), story.router.unplaced_jobs()), (vec![], 1));
        if comes {
            story.join(Role::Both, "");
            assert_eq!((story.tick(9000), story.assignment.queue_timeout), (vec![], Duration::from_secs(51)));
        } else {
            assert_eq!(story.tick(9000), no_worker());
        }
    }
}

#[test]
fn a_pinned_job_does_not_wait_for_its_worker() {
    let mut story = Story::with_workers(&[Role::Both]);
    story.change_load(WorkerId(0), |load| load.draining = true);
    let actions = story.submit(job(100, 1), JobTerms { pins: vec!["0".into()], ..terms() });
    story.assert_ends(&actions, Ending::Failed(Refusal::no_worker()));
}

#[test]
fn a_withdrawn_job_keeps_its_record_in_another_dispatcher() {
    let mut old = Story::begin(&[Role::Both], job(100, 1));
    old.lose(WorkerId(0));
    let (_, mut job) = old.router.withdraw(|_| true).remove(0);
    assert_eq!((old.tick(5000), old.router.job_count()), (vec![], 0));

    let mut new = Story::with_workers(&[Role::Both]);
    job.redirect(None, VersionKey::default(), new.router.page_namer());
    let id = new.router.submit(job, old.now);
    new.router.cancel(id, old.now);
    new.actions();
    assert_eq!((new.record.summary.failovers, new.record.summary.timings.queue), (1, old.now));
    assert_eq!(new.assignment.queue_timeout, Duration::from_secs(55));
}

#[test]
fn a_job_that_will_not_queue_gets_the_time_to_start_only_where_there_is_space() {
    let mut story = Story::with_workers(&[Role::Both]);
    story.submit(job(100, 1), JobTerms::default());
    assert_eq!(story.assignment.queue_timeout, Duration::from_secs(2));
    story.prefilled(story.main);
    story.change_load(WorkerId(0), |load| load.running = 16);
    story.submit(job(100, 1), JobTerms::default());
    assert_eq!(story.assignment.queue_timeout, Duration::from_millis(1));
}

#[test]
fn a_job_that_gives_its_pages_to_another_tenant_is_never_refused_for_it() {
    let mut story = Story::begin(&TWO_PAIRS, job(100, 1));
    for round in 1..=4 {
        let (last, ended) = (story.main, story.end_main(Outcome::Displaced));
        assert!(!ended.iter().chain(&story.tick(1000 * round)).any(|action| matches!(action, Seen::End(_))));
        assert!(story.main.1 != last.1 && story.export.is_some());
    }
}

#[cfg(feature = "planted-bugs")]
#[test]
fn a_planted_bug_changes_what_is_resumed() {
    planted::plant(Some(planted::RouterBug::ForgetsLastToken));
    let mut story = Story::begin(&TWO_PAIRS, job(100, 1));
    story.stream(&[(0, 7), (0, 8)]);
    story.lose(story.main.0);
    assert_eq!(story.choices(), [(0, vec![7])]);
}
