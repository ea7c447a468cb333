//! Pages, steps and handoffs on one scheduler.

use std::collections::VecDeque;
use std::time::Duration;

use baton_kv::PagePool;
use baton_protocol::{Assignment, Event, Job, Outcome, Peer, Prefilled, PrefixSource, Room, RoomId};

use super::rig::*;
use crate::scheduler::Scheduler;
use crate::*;

fn prefilled(scheduler: &mut Scheduler) -> impl Iterator<Item = Box<Prefilled>> + use<> {
    let report = |(_, event)| if let Event::Prefilled(report) = event { Some(report) } else { None };
    scheduler.outbox().take_events().into_iter().filter_map(report)
}

fn begin_import(scheduler: &mut Scheduler, assignment: Assignment) -> (TransferId, usize) {
    submit(scheduler, 9, assignment);
    assert_eq!(step(scheduler), []);
    let Some(WorkerAction::Receive { transfer, pages, .. }) = actions(scheduler).pop() else {
        panic!("no offer was made")
    };
    (transfer, pages.len())
}

#[test]
fn a_prompt_that_has_pages_but_no_place_in_a_step_is_still_queued() {
    let mut scheduler = scheduler(16);
    submit(&mut scheduler, 1, local(Job { max_tokens: 1, ..job(0) }));
    submit(&mut scheduler, 2, local(Job { max_tokens: 1, ..job(100) }));
    submit(&mut scheduler, 3, assigned(job(200), export(ROOM)));
    let mut now = NOW;
    while let Some(step) = scheduler.plan(BUDGET, now) {
        now += Duration::from_secs(1);
        scheduler.record(outputs(&step), now);
    }
    let times = prefilled(&mut scheduler).map(|report| (report.queue.as_secs(), report.prefill.as_secs()));
    assert_eq!(times.collect::<Vec<_>>(), [(0, 2), (1, 2)]);
    assert!(scheduler.jobs().waiting() == 1 && scheduler.jobs()[WorkerJobId(3)].awaits_offer());
}

#[test]
fn an_export_waits_for_the_offer_and_sends_each_chunk_as_it_is_computed() {
    let mut scheduler = scheduler(8);
    submit(&mut scheduler, 1, assigned(job(0), export(ROOM)));
    assert_eq!((step(&mut scheduler), scheduler.pool().counts().in_use), (vec![], 0));

    let transfer = scheduler.take_offer(offer(ROOM, 1), NOW).unwrap();
    assert_eq!(step(&mut scheduler), [(1, 0, 8)]);
    assert!(matches!(&actions(&mut scheduler)[..], [WorkerAction::Send { pages, .. }] if pages.len() == 1));
    assert_eq!(step(&mut scheduler), [(1, 8, 2)]);
    assert!(matches!(&actions(&mut scheduler)[..], [WorkerAction::Send { .. }, WorkerAction::Commit { .. }]));
    scheduler.sent(transfer, moved(0), NOW);
    assert_eq!(endings(&mut scheduler), [(1, Outcome::Done)]);
    assert!(scheduler.take_offer(offer(ROOM, 0), NOW).is_err(), "a closed room stays closed");
}

#[test]
fn an_import_runs_only_the_last_prompt_token_for_each_choice() {
    let mut scheduler = scheduler(16);
    let choices = choices(3);
    let (transfer, pages) = begin_import(&mut scheduler, assigned(Job { choices, ..job(0) }, import(ROOM)));
    scheduler.received(transfer, moved(pages), NOW);
    assert_eq!(step(&mut scheduler), [(9, 10, 1)]);
    assert_eq!(step(&mut scheduler), [(9, 11, 1), (9, 10, 1), (9, 10, 1)]);
}

#[test]
fn a_short_commit_fails_the_room() {
    let mut scheduler = scheduler(8);
    let (transfer, pages) = begin_import(&mut scheduler, assigned(job(0), import(ROOM)));
    scheduler.received(transfer, moved(pages - 1), NOW);
    assert_eq!(endings(&mut scheduler), [(9, Outcome::RoomFailed("only 2 of 3 pages came".into()))]);
    assert_eq!(scheduler.pool().counts().free, 8);
}

#[test]
fn pages_of_other_arithmetic_are_never_cached() {
    for (foreign, cached) in [(false, 3), (true, 0)] {
        let mut scheduler = scheduler(8);
        let (transfer, pages) = begin_import(&mut scheduler, assigned(job(0), import(ROOM)));
        if foreign {
            scheduler.mark_foreign(transfer);
        }
        scheduler.received(transfer, moved(pages), NOW);
        while !step(&mut scheduler).is_empty() {}
        assert_eq!(scheduler.pool().counts().cached, cached);
    }
}

#[test]
fn an_export_that_imports_would_block_is_refused() {
    let mut scheduler = scheduler(5);
    begin_import(&mut scheduler, assigned(job(0), import(ROOM)));
    let room = Room { id: RoomId([2; 16]), ..ROOM };
    submit(&mut scheduler, 10, assigned(job(50), export(room)));
    scheduler.take_offer(offer(room, 0), NOW).unwrap();
    step(&mut scheduler);
    assert!(matches!(&endings(&mut scheduler)[..], [(10, Outcome::RoomFailed(_))]));
}

#[test]
fn a_prompt_counts_against_its_exporter_only_once_its_importer_has_pages() {
    let mut scheduler = scheduler(8);
    submit(&mut scheduler, 1, assigned(job(0), export(ROOM)));
    assert_eq!((scheduler.jobs().prefill_backlog(), scheduler.jobs().queued()), (0, 0));
    scheduler.take_offer(offer(ROOM, 0), NOW).unwrap();
    assert_eq!((scheduler.jobs().prefill_backlog(), scheduler.jobs().queued()), (10, 1));
}

/// Runs a stream at priority 0 until it has outgrown the pages that `filling` leaves it. Gives the transfer of that job.
fn outgrow(filling: Assignment) -> (Scheduler, TransferId) {
    let mut scheduler = scheduler(9);
    submit(&mut scheduler, 1, local(Job { max_tokens: 24, ..job(0) }));
    submit(&mut scheduler, 2, filling);
    while !step(&mut scheduler).is_empty() {}
    let receive = |action| if let WorkerAction::Receive { transfer, .. } = action { Some(transfer) } else { None };
    let transfer = actions(&mut scheduler).into_iter().find_map(receive).unwrap();
    (scheduler, transfer)
}

#[test]
fn a_less_urgent_job_that_is_being_filled_yields_to_a_stream() {
    let unhurried = Job { priority: 1, ..job(50) };
    let prefix_source = Some(PrefixSource { peer: Peer::default(), tokens: 8 });
    let (import, fetch) = (assigned(unhurried.clone(), import(ROOM)), Assignment { prefix_source, ..local(unhurried) });
    let refusal = (2, Outcome::Overloaded("a more urgent request needed its pages".into()));
    for (filling, ended) in [(import, vec![refusal]), (fetch, vec![])] {
        let (mut scheduler, transfer) = outgrow(filling);
        assert_eq!(endings(&mut scheduler), ended);
        assert_eq!(step(&mut scheduler), [], "the pages are not free before the fence");
        scheduler.received(transfer, Err("cancelled".into()), NOW);
        assert_eq!(step(&mut scheduler), [(1, 24, 1)]);
        assert_eq!(scheduler.jobs()[WorkerJobId(1)].preemptions, 0);
    }
}

#[test]
fn a_stream_yields_to_an_import_as_urgent_as_itself_and_to_a_fence_that_does_not_come() {
    let (mut scheduler, _) = outgrow(assigned(job(50), import(ROOM)));
    assert_eq!((endings(&mut scheduler), scheduler.jobs()[WorkerJobId(1)].preemptions), (vec![], 1));

    let (mut scheduler, _) = outgrow(assigned(Job { priority: 1, ..job(50) }, import(ROOM)));
    assert_eq!(scheduler.next_deadline(), Some(Duration::from_secs(1)));
    scheduler.expire(Duration::from_secs(1));
    step(&mut scheduler);
    assert_eq!((scheduler.next_deadline(), scheduler.jobs()[WorkerJobId(1)].preemptions), (None, 1));
}

#[test]
fn twin_prompts_compute_their_full_pages_once() {
    let mut scheduler = scheduler(16);
    (1..=2).for_each(|id| submit(&mut scheduler, id, local(job(0))));
    assert_eq!(step(&mut scheduler), [(1, 0, 8)]);
    assert_eq!(step(&mut scheduler), [(1, 8, 3), (2, 8, 3)]);
    assert_eq!(Vec::from_iter(prefilled(&mut scheduler).map(|report| report.cached_tokens)), [0, 8]);
}

#[test]
fn a_prompt_takes_small_bites_beside_a_stream() {
    let mut scheduler = scheduler(16);
    submit(&mut scheduler, 1, local(job(0)));
    (0..2).for_each(|_| _ = step(&mut scheduler));
    submit(&mut scheduler, 2, local(job(50)));
    assert_eq!(step(&mut scheduler), [(1, 11, 1), (2, 0, 3)]);
    assert_eq!(step(&mut scheduler), [(2, 3, 8)]);
}

#[test]
fn a_full_queue_sheds_its_least_urgent_job_and_deadlines_end_the_rest() {
    let mut scheduler = scheduler(4);
    for (id, priority) in [(1, -1), (2, 5), (3, 0), (4, 0)] {
        submit(&mut scheduler, id, local(Job { priority, ..job(20 * id as u32) }));
    }
    assert_eq!(endings(&mut scheduler), [(2, Outcome::Overloaded("the queue is full".into()))]);
    scheduler.expire(scheduler.next_deadline().unwrap());
    assert!(matches!(&endings(&mut scheduler)[..], [(3, Outcome::Overloaded(_)), (4, Outcome::Overloaded(_))]));
}

/// Keeps two steps in flight while four jobs start one after another. Gives the tokens of each chunk of each step, and
/// whether that step was queued behind another.
fn staggered_steps(stages: usize) -> Vec<(Vec<usize>, bool)> {
    let mut scheduler = Scheduler::new(WorkerLimits { depth: 2, stages, ..LIMITS }, PagePool::new(64));
    let (mut in_flight, mut steps) = (VecDeque::new(), Vec::new());
    for turn in 0..40 {
        if turn % 3 == 0 && turn < 12 {
            let spec = local(Job { max_tokens: 50, ..job(100 * turn) });
            submit(&mut scheduler, turn.into(), spec);
        }
        while let Some(step) = scheduler.plan(BUDGET, NOW) {
            steps.push((step.chunks.iter().map(|chunk| chunk.tokens.len()).collect(), !in_flight.is_empty()));
            in_flight.push_back(step);
        }
        let done = in_flight.pop_front().unwrap();
        scheduler.record(outputs(&done), NOW);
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

#[test]
fn a_decode_step_follows_the_one_in_flight_unless_a_sequence_needs_its_token_on_the_host() {
    for (presence_penalty, expected) in [(0.0, vec![None, Some(0), Some(0)]), (1.0, vec![None; 3])] {
        let limits = WorkerLimits { depth: 2, overlaps: true, ..LIMITS };
        let mut scheduler = Scheduler::new(limits, PagePool::new(64));
        let sampling = baton_protocol::SamplingParams { presence_penalty, ..Default::default() }.into();
        submit(&mut scheduler, 1, local(Job { max_tokens: 4, sampling, ..job(0) }));
        let (mut in_flight, mut follows) = (VecDeque::new(), Vec::new());
        while !scheduler.is_idle() {
            in_flight.extend(std::iter::from_fn(|| scheduler.plan(BUDGET, NOW)));
            let done = in_flight.pop_front().unwrap();
            follows.extend(done.chunks.iter().filter(|chunk| chunk.start >= 11).map(|chunk| chunk.follows));
            scheduler.record(outputs(&done), NOW);
        }
        assert_eq!(follows, expected);
    }
}

#[test]
fn steps_get_the_same_block_table_until_the_sequence_takes_a_page() {
    let mut scheduler = scheduler(64);
    submit(&mut scheduler, 1, local(Job { max_tokens: 12, ..job(0) }));
    let mut tables = Vec::new();
    while let Some(step) = scheduler.plan(BUDGET, NOW) {
        tables.push(step.chunks[0].tables[0].clone());
        scheduler.record(outputs(&step), NOW);
    }
    tables.dedup_by(|later, earlier| later.is_same(earlier));
    assert_eq!(Vec::from_iter(tables.iter().map(|table| table.pages.len())), [4, 5, 6]);
}
