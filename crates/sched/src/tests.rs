//! Short stories about one scheduler. `baton-sim` tests many of them together, under faults.

use std::time::Duration;

use baton_kv::{Namespace, PagePool};

use super::*;

pub const NOW: Duration = Duration::ZERO;
const ROOM: Room = Room { id: RoomId([1; 16]), tokens: 10 };

pub fn scheduler(pages: usize) -> Scheduler {
    let limits = Limits {
        page_tokens: 4,
        max_running: 4,
        max_waiting: 2,
        prefill_tokens: 8,
        mixed_prefill_tokens: 3,
        depth: 1,
        stages: 1,
        storage: None,
    };
    Scheduler::new(limits, PagePool::new(pages, pages))
}

/// A prompt of 11 tokens that starts at `first`.
pub fn spec(first: u32, route: Route) -> JobSpec {
    JobSpec {
        prompt: (first..first + 11).collect(),
        choices: vec![ChoiceSpec::default()],
        max_tokens: 2,
        stop_ids: Vec::new(),
        tenant: Default::default(),
        decoded_tokens: 0,
        priority: 0,
        root: Namespace::default().root(),
        media: Vec::new(),
        rows: 0..0,
        route,
        donor_tokens: 0,
        max_wait: Duration::from_secs(5),
    }
}

/// Runs one step, and gives each chunk's job, start and length.
pub fn step(scheduler: &mut Scheduler) -> Vec<(u64, usize, usize)> {
    let Some(step) = scheduler.plan(NOW) else { return Vec::new() };
    scheduler.record(&step.chunks.iter().map(|chunk| vec![7; chunk.draws]).collect::<Vec<_>>(), NOW);
    step.chunks.iter().map(|chunk| (chunk.job.0, chunk.start, chunk.tokens.len())).collect()
}

pub fn actions(scheduler: &mut Scheduler) -> Vec<Action> {
    std::iter::from_fn(|| scheduler.next_action()).collect()
}

pub fn endings(scheduler: &mut Scheduler) -> Vec<(u64, Outcome)> {
    let ending = |action| if let Action::Ended { job, outcome, .. } = action { Some((job.0, outcome)) } else { None };
    actions(scheduler).into_iter().filter_map(ending).collect()
}

fn begin_import(scheduler: &mut Scheduler, spec: JobSpec) -> (TransferId, usize) {
    scheduler.submit(JobId(9), spec, NOW);
    assert_eq!(step(scheduler), []);
    let Some(Action::Receive { transfer, pages, .. }) = actions(scheduler).pop() else { panic!("no offer was made") };
    (transfer, pages.len())
}

#[test]
fn a_prompt_that_has_pages_but_no_place_in_a_step_is_still_queued() {
    let mut scheduler = scheduler(16);
    scheduler.submit(JobId(1), JobSpec { max_tokens: 1, ..spec(0, Route::Local) }, NOW);
    scheduler.submit(JobId(2), JobSpec { max_tokens: 1, ..spec(100, Route::Local) }, NOW);
    scheduler.submit(JobId(3), spec(200, Route::Export(ROOM)), NOW);
    let mut now = NOW;
    while let Some(step) = scheduler.plan(now) {
        now += Duration::from_secs(1);
        scheduler.record(&step.chunks.iter().map(|chunk| vec![7; chunk.draws]).collect::<Vec<_>>(), now);
    }
    let times = actions(&mut scheduler).into_iter().filter_map(|action| match action {
        Action::Prefilled { report, .. } => Some((report.queued.as_secs(), report.prefill.as_secs())),
        _ => None,
    });
    assert_eq!(times.collect::<Vec<_>>(), [(0, 2), (1, 2)]);
    assert_eq!(scheduler.exports(), (0, 1));
}

#[test]
fn an_export_waits_for_the_offer_and_sends_each_chunk_as_it_is_computed() {
    let mut scheduler = scheduler(8);
    scheduler.submit(JobId(1), spec(0, Route::Export(ROOM)), NOW);
    assert_eq!((step(&mut scheduler), scheduler.pool().counts().in_use), (vec![], 0));

    let transfer = scheduler.offer(Offer { room: ROOM, first_page: 1 }, NOW).unwrap();
    assert_eq!(step(&mut scheduler), [(1, 0, 8)]);
    assert!(matches!(&actions(&mut scheduler)[..], [Action::Send { pages, .. }] if pages.len() == 1));
    assert_eq!(step(&mut scheduler), [(1, 8, 2)]);
    assert!(matches!(&actions(&mut scheduler)[..], [Action::Send { .. }, Action::Commit { .. }]));
    scheduler.sent(transfer, Ok(()), NOW);
    assert_eq!(endings(&mut scheduler), [(1, Outcome::Done)]);
    assert!(scheduler.offer(Offer { room: ROOM, first_page: 0 }, NOW).is_err(), "a closed room stays closed");
}

#[test]
fn an_import_runs_only_the_last_prompt_token_for_each_choice() {
    let mut scheduler = scheduler(16);
    let choices = (0..3).map(|index| ChoiceSpec { index, generated: Vec::new() }).collect();
    let (transfer, pages) = begin_import(&mut scheduler, JobSpec { choices, ..spec(0, Route::Import(ROOM)) });
    scheduler.received(transfer, Ok(pages), NOW);
    assert_eq!(step(&mut scheduler), [(9, 10, 1)]);
    assert_eq!(step(&mut scheduler), [(9, 11, 1), (9, 10, 1), (9, 10, 1)]);
}

#[test]
fn a_short_commit_fails_the_room() {
    let mut scheduler = scheduler(8);
    let (transfer, pages) = begin_import(&mut scheduler, spec(0, Route::Import(ROOM)));
    scheduler.received(transfer, Ok(pages - 1), NOW);
    assert_eq!(endings(&mut scheduler), [(9, Outcome::RoomFailed("only 2 of 3 pages came".into()))]);
    assert_eq!(scheduler.pool().counts().free, 8);
}

#[test]
fn pages_of_other_arithmetic_are_never_cached() {
    for (foreign, cached) in [(false, 3), (true, 0)] {
        let mut scheduler = scheduler(8);
        let (transfer, pages) = begin_import(&mut scheduler, spec(0, Route::Import(ROOM)));
        if foreign {
            scheduler.mark_foreign(transfer);
        }
        scheduler.received(transfer, Ok(pages), NOW);
        while !step(&mut scheduler).is_empty() {}
        assert_eq!(scheduler.pool().counts().cached, cached);
    }
}

#[test]
fn an_export_that_imports_would_block_is_refused() {
    let mut scheduler = scheduler(5);
    begin_import(&mut scheduler, spec(0, Route::Import(ROOM)));
    let room = Room { id: RoomId([2; 16]), ..ROOM };
    scheduler.submit(JobId(10), spec(50, Route::Export(room)), NOW);
    scheduler.offer(Offer { room, first_page: 0 }, NOW).unwrap();
    step(&mut scheduler);
    assert!(matches!(&endings(&mut scheduler)[..], [(10, Outcome::RoomFailed(_))]));
}

#[test]
fn a_prompt_counts_against_its_exporter_only_once_its_importer_has_pages() {
    let mut scheduler = scheduler(8);
    scheduler.submit(JobId(1), spec(0, Route::Export(ROOM)), NOW);
    assert_eq!((scheduler.prefill_backlog(), scheduler.queued()), (0, 0));
    scheduler.offer(Offer { room: ROOM, first_page: 0 }, NOW).unwrap();
    assert_eq!((scheduler.prefill_backlog(), scheduler.queued()), (10, 1));
}

/// Runs a stream at priority 0 until it has outgrown the pages that `filling` leaves it. Gives the transfer of that job.
fn outgrow(filling: JobSpec) -> (Scheduler, TransferId) {
    let mut scheduler = scheduler(9);
    scheduler.submit(JobId(1), JobSpec { max_tokens: 24, ..spec(0, Route::Local) }, NOW);
    scheduler.submit(JobId(2), filling, NOW);
    while !step(&mut scheduler).is_empty() {}
    let receive = |action: &Action| if let Action::Receive { transfer, .. } = action { Some(*transfer) } else { None };
    let transfer = scheduler.outbox.actions.iter().find_map(receive).unwrap();
    (scheduler, transfer)
}

#[test]
fn a_less_urgent_job_that_is_being_filled_yields_to_a_stream() {
    let (import, fetch) = (spec(50, Route::Import(ROOM)), JobSpec { donor_tokens: 8, ..spec(50, Route::Local) });
    let refusal = (2, Outcome::Overloaded("a more urgent request needed its pages"));
    for (filling, ended) in [(import, vec![refusal]), (fetch, vec![])] {
        let (mut scheduler, transfer) = outgrow(JobSpec { priority: 1, ..filling });
        assert_eq!(endings(&mut scheduler), ended);
        assert_eq!(step(&mut scheduler), [], "the pages are not free before the fence");
        scheduler.received(transfer, Err("cancelled".into()), NOW);
        assert_eq!(step(&mut scheduler), [(1, 24, 1)]);
        assert_eq!(scheduler.jobs[&JobId(1)].tally.preemptions, 0);
    }
}

#[test]
fn a_stream_yields_to_an_import_as_urgent_as_itself_and_to_a_fence_that_does_not_come() {
    let (mut scheduler, _) = outgrow(spec(50, Route::Import(ROOM)));
    assert_eq!((endings(&mut scheduler), scheduler.jobs[&JobId(1)].tally.preemptions), (vec![], 1));

    let (mut scheduler, _) = outgrow(JobSpec { priority: 1, ..spec(50, Route::Import(ROOM)) });
    assert_eq!(scheduler.next_deadline(), Some(Duration::from_secs(1)));
    scheduler.expire(Duration::from_secs(1));
    step(&mut scheduler);
    assert_eq!((scheduler.next_deadline(), scheduler.jobs[&JobId(1)].tally.preemptions), (None, 1));
}

#[test]
fn twin_prompts_compute_their_full_pages_once() {
    let mut scheduler = scheduler(16);
    (1..=2).for_each(|id| scheduler.submit(JobId(id), spec(0, Route::Local), NOW));
    assert_eq!(step(&mut scheduler), [(1, 0, 8)]);
    assert_eq!(step(&mut scheduler), [(1, 8, 3), (2, 8, 3)]);
    let cached = |action| if let Action::Prefilled { report, .. } = action { Some(report.cached_tokens) } else { None };
    assert_eq!(actions(&mut scheduler).into_iter().filter_map(cached).collect::<Vec<_>>(), [0, 8]);
}

#[test]
fn a_prompt_takes_small_bites_beside_a_stream() {
    let mut scheduler = scheduler(16);
    scheduler.submit(JobId(1), spec(0, Route::Local), NOW);
    (0..2).for_each(|_| _ = step(&mut scheduler));
    scheduler.submit(JobId(2), spec(50, Route::Local), NOW);
    assert_eq!(step(&mut scheduler), [(1, 11, 1), (2, 0, 3)]);
    assert_eq!(step(&mut scheduler), [(2, 3, 8)]);
}

#[test]
fn a_full_queue_sheds_its_least_urgent_job_and_deadlines_end_the_rest() {
    let mut scheduler = scheduler(4);
    for (id, priority) in [(1, -1), (2, 5), (3, 0), (4, 0)] {
        scheduler.submit(JobId(id), JobSpec { priority, ..spec(20 * id as u32, Route::Local) }, NOW);
    }
    assert_eq!(endings(&mut scheduler), [(2, Outcome::Overloaded("the queue is full"))]);
    scheduler.expire(scheduler.next_deadline().unwrap());
    assert!(matches!(&endings(&mut scheduler)[..], [(3, Outcome::Overloaded(_)), (4, Outcome::Overloaded(_))]));
}

#[test]
fn what_can_never_fit_is_refused_at_entry() {
    let mut scheduler = scheduler(3);
    scheduler.submit(JobId(1), spec(0, Route::Local), NOW);
    let refusal = Outcome::Invalid("it needs KV for 13 tokens, and this worker holds 12".into());
    assert_eq!(endings(&mut scheduler), [(1, refusal)]);
}

#[test]
fn a_paused_job_sits_out_while_the_others_go_on() {
    let mut scheduler = scheduler(16);
    (1..=2).for_each(|id| scheduler.submit(JobId(id), JobSpec { max_tokens: 9, ..spec(0, Route::Local) }, NOW));
    (0..2).for_each(|_| _ = step(&mut scheduler));
    scheduler.set_paused(JobId(1), true);
    assert_eq!(step(&mut scheduler), [(2, 11, 1)]);
    scheduler.set_paused(JobId(1), false);
    assert_eq!(step(&mut scheduler), [(1, 11, 1), (2, 12, 1)]);
}

/// Keeps two steps in flight while four jobs start one after another. Gives the tokens of each chunk of each step, and
/// whether that step was queued behind another.
fn staggered_steps(stages: usize) -> Vec<(Vec<usize>, bool)> {
    let mut scheduler = scheduler(64);
    (scheduler.limits.depth, scheduler.limits.stages) = (2, stages);
    let (mut in_flight, mut steps) = (VecDeque::new(), Vec::new());
    for turn in 0..40 {
        if turn % 3 == 0 && turn < 12 {
            let spec = JobSpec { max_tokens: 50, ..spec(100 * turn, Route::Local) };
            scheduler.submit(JobId(turn.into()), spec, NOW);
        }
        while let Some(step) = scheduler.plan(NOW) {
            steps.push((step.chunks.iter().map(|chunk| chunk.tokens.len()).collect(), !in_flight.is_empty()));
            in_flight.push_back(step);
        }
        let done = in_flight.pop_front().unwrap();
        scheduler.record(&done.chunks.iter().map(|chunk| vec![7; chunk.draws]).collect::<Vec<_>>(), NOW);
    }
    steps
}

#[test]
fn on_one_device_a_decode_step_holds_every_sequence_however_they_started() {
    let steps = staggered_steps(1);
    assert_eq!(steps[..2], [(vec![8], false), (vec![3], true)], "the chunks of a prompt still overlap");
    assert!(steps[2..].iter().all(|(chunks, _)| chunks[0] == 1), "a prompt never has a step to itself: {steps:?}");
    assert!(steps[20..].iter().all(|(chunks, _)| *chunks == [1; 4]), "{steps:?}");
}

#[test]
fn in_a_pipeline_each_stage_decodes_its_share_of_the_sequences() {
    let steps = staggered_steps(2);
    assert!(steps[25..].iter().all(|step| *step == (vec![1; 2], true)), "{steps:?}");
}
