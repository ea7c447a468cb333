//! Two tenants on one scheduler. The simulator measures their shares.

use baton_kv::PagePool;
use baton_protocol::{Assignment, Job, Outcome, Room, RoomId, Route, Tenant};

use super::rig::*;
use crate::pacing::StepBudget;
use crate::scheduler::Scheduler;
use crate::*;

const BUSY: (&str, f32) = ("busy", 1.0);
const QUIET: (&str, f32) = ("quiet", 1.0);

fn of((name, weight): (&str, f32), assignment: Assignment) -> Assignment {
    Assignment { tenant: Tenant { name: name.into(), weight }, ..assignment }
}

fn send(scheduler: &mut Scheduler, id: u64, tenant: (&str, f32), max_tokens: u32, route: Route) {
    submit(scheduler, id, of(tenant, assigned(Job { max_tokens, ..job(20 * id as u32) }, route)));
}

/// Four long streams of the busy tenant hold every slot, and two more of its jobs fill the queue.
fn crowded() -> Scheduler {
    let mut scheduler = scheduler(1000);
    (1..=6).for_each(|id| send(&mut scheduler, id, BUSY, 500, Route::Local));
    (0..30).for_each(|_| _ = step(&mut scheduler));
    assert_eq!((scheduler.jobs().running().count(), scheduler.jobs().queued()), (4, 2));
    scheduler
}

/// How many of the next steps each of the first jobs is in.
fn turns<const JOBS: usize>(scheduler: &mut Scheduler, steps: usize, decode_positions: usize) -> [usize; JOBS] {
    let chunks: Vec<_> =
        (0..steps).flat_map(|_| step_within(scheduler, StepBudget { decode_positions, ..BUDGET })).collect();
    std::array::from_fn(|index| chunks.iter().filter(|chunk| chunk.0 == index as u64 + 1).count())
}

fn room(id: u8) -> Room {
    Room { id: RoomId([id; 16]), tokens: 10 }
}

#[test]
fn a_quiet_tenant_gets_past_full_slots_and_a_full_queue() {
    let mut scheduler = crowded();
    send(&mut scheduler, 7, QUIET, 2, Route::Local);
    assert_eq!(step(&mut scheduler).last(), Some(&(7, 0, 8)));
    (0..2).for_each(|_| _ = step(&mut scheduler));
    assert_eq!(endings(&mut scheduler), [(7, Outcome::Done)]);
    assert_eq!(scheduler.counters().preemptions, 0);
}

#[test]
fn a_full_queue_sheds_from_the_tenant_with_the_most_waiting() {
    let mut scheduler = crowded();
    (7..=9).for_each(|id| send(&mut scheduler, id, QUIET, 500, Route::Local));
    assert_eq!(endings(&mut scheduler), [(6, Outcome::Overloaded("the queue is full".into()))]);
}

#[test]
fn streams_beyond_the_slots_take_turns_by_weight() {
    let mut scheduler = crowded();
    (7..=9).for_each(|id| send(&mut scheduler, id, (QUIET.0, 3.0), 500, Route::Local));
    (0..40).for_each(|_| _ = step(&mut scheduler));
    assert_eq!(turns(&mut scheduler, 40, usize::MAX), [10, 10, 10, 10, 0, 0, 40, 40, 40]);
}

#[test]
fn long_streams_take_turns_so_that_a_short_one_has_short_steps() {
    let mut scheduler = scheduler(1000);
    (1..=3).for_each(|id| send(&mut scheduler, id, BUSY, 500, Route::Local));
    (0..200).for_each(|_| _ = step(&mut scheduler));
    send(&mut scheduler, 4, BUSY, 500, Route::Local);
    (0..4).for_each(|_| _ = step(&mut scheduler));
    assert_eq!(turns(&mut scheduler, 30, 400), [10, 10, 10, 30]);
}

#[test]
fn a_tenants_long_stream_does_not_queue_behind_all_of_anothers() {
    let mut scheduler = scheduler(1000);
    (1..=4).for_each(|id| send(&mut scheduler, id, if id < 4 { BUSY } else { QUIET }, 500, Route::Local));
    (0..200).for_each(|_| _ = step(&mut scheduler));
    assert_eq!(turns(&mut scheduler, 30, 560), [10, 10, 10, 30]);
}

#[test]
fn draft_tokens_count_towards_the_positions_of_a_step() {
    let mut scheduler = scheduler(1000);
    send(&mut scheduler, 1, BUSY, 500, Route::Local);
    (0..100).for_each(|_| _ = step(&mut scheduler));
    let sequence = &mut scheduler.job_mut(WorkerJobId(1)).unwrap().sequences[0];
    sequence.draft = vec![1; 4];
    let budget = StepBudget { decode_positions: 3 * sequence.tokens.len(), ..BUDGET };
    assert_eq!(scheduler.plan(budget, NOW).unwrap().chunks[0].tokens.len(), 3);
}

#[test]
fn priority_orders_only_a_tenants_own_jobs() {
    let mut scheduler = Scheduler::new(WorkerLimits { max_waiting: 100, ..LIMITS }, PagePool::new(1000));
    for id in 1..=40 {
        let (tenant, priority) = if id <= 20 { (BUSY, i32::MIN) } else { (QUIET, 0) };
        let spec = of(tenant, local(Job { priority, max_tokens: 1, ..job(20 * id as u32) }));
        submit(&mut scheduler, id, spec);
    }
    while !step(&mut scheduler).is_empty() {}
    let urgent = endings(&mut scheduler)[..20].iter().filter(|(id, _)| *id <= 20).count();
    assert!((9..=11).contains(&urgent), "{urgent} of the first 20");
}

#[test]
fn one_job_with_a_choice_in_every_slot_lets_another_in() {
    let mut scheduler = scheduler(1000);
    let choices = choices(6);
    submit(&mut scheduler, 1, local(Job { choices, max_tokens: 500, ..job(0) }));
    (0..5).for_each(|_| _ = step(&mut scheduler));
    assert_eq!(step(&mut scheduler).len(), 4);
    submit(&mut scheduler, 2, local(job(50)));
    (0..6).for_each(|_| _ = step(&mut scheduler));
    assert_eq!(endings(&mut scheduler), [(2, Outcome::Done)]);
}

#[test]
fn a_quiet_tenant_takes_pages_from_the_youngest_stream_of_a_busy_one() {
    let mut scheduler = scheduler(20);
    (1..=3).for_each(|id| send(&mut scheduler, id, BUSY, 60, Route::Local));
    (0..14).for_each(|_| _ = step(&mut scheduler));
    assert_eq!((scheduler.jobs().running().count(), scheduler.counters().preemptions), (3, 0));
    send(&mut scheduler, 4, QUIET, 2, Route::Local);
    assert_eq!(Vec::from_iter(step(&mut scheduler).iter().map(|chunk| chunk.0)), [1, 2, 4]);
    while !step(&mut scheduler).is_empty() {}
    assert_eq!(endings(&mut scheduler), [4, 1, 2, 3].map(|id| (id, Outcome::Done)));
}

#[test]
fn an_import_gives_way_once_and_its_pages_wait_for_the_fence() {
    let mut scheduler = scheduler(9);
    (1..=3).for_each(|id| send(&mut scheduler, id, BUSY, 2, import(room(id as u8))));
    step(&mut scheduler);
    let Some(WorkerAction::Receive { transfer, .. }) = actions(&mut scheduler).pop() else {
        panic!("no offer was made")
    };
    send(&mut scheduler, 4, QUIET, 2, Route::Local);
    assert_eq!([step(&mut scheduler), step(&mut scheduler)], [[], []]);
    assert_eq!(endings(&mut scheduler), [(3, Outcome::Displaced)]);
    scheduler.received(transfer, Err("cancelled".into()), NOW);
    assert_eq!(step(&mut scheduler), [(4, 0, 8)]);
}

#[test]
fn steps_are_short_while_a_quiet_tenants_handoff_waits_for_its_other_end() {
    let mut scheduler = scheduler(100);
    (1..=2).for_each(|id| send(&mut scheduler, id, BUSY, 1, Route::Local));
    send(&mut scheduler, 3, QUIET, 2, export(room(3)));
    assert_eq!(step(&mut scheduler), [(1, 0, 3)]);
    let transfer = scheduler.take_offer(offer(room(3), 0), NOW).unwrap();
    assert_eq!([step(&mut scheduler), step(&mut scheduler)], [[(3, 0, 8)], [(3, 8, 2)]]);
    assert_eq!(step(&mut scheduler), [(1, 3, 3)]);
    scheduler.sent(transfer, moved(0), NOW);
    assert_eq!(step(&mut scheduler), [(1, 6, 4)]);
}

#[test]
fn overlapping_steps_pause_so_that_a_quiet_tenant_can_have_its_pages() {
    let mut scheduler = Scheduler::new(WorkerLimits { depth: 2, overlaps: true, ..LIMITS }, PagePool::new(64));
    let mut in_flight = std::collections::VecDeque::new();
    let mut turn = |scheduler: &mut Scheduler| {
        in_flight.extend(std::iter::from_fn(|| scheduler.plan(BUDGET, NOW)));
        let done = in_flight.pop_front().unwrap();
        scheduler.record(outputs(&done), NOW);
        done.chunks.iter().any(|chunk| chunk.sequence.0 == 2)
    };
    send(&mut scheduler, 1, BUSY, 240, Route::Local);
    (0..200).for_each(|_| _ = turn(&mut scheduler));
    submit(&mut scheduler, 2, of(QUIET, local(Job { prompt: (5000..5060).collect(), ..job(0) })));
    assert!((0..3).any(|_| turn(&mut scheduler)));
    assert_eq!(scheduler.counters().preemptions, 1);
}
