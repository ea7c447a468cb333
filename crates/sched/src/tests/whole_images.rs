//! Images whose tokens attend to each other in both directions.

use std::ops::Range;
use std::sync::Arc;

use baton_kv::{CacheGroups, CacheKind, PagePool};
use baton_protocol::{Assignment, Job, Media, Outcome, Room};

use super::rig::*;
use crate::job::JobState;
use crate::pacing::StepBudget;
use crate::scheduler::Scheduler;
use crate::*;

const IMAGE_TOKEN: u32 = 9999;
const MOST_TOKENS: usize = 7;

fn seeing(groups: CacheGroups, pages: usize) -> WorkerModel {
    let whole_images = Some(WholeImages::new(IMAGE_TOKEN, MOST_TOKENS, groups, pages));
    WorkerModel { takes_images: true, whole_images, ..model() }
}

/// Each image's span also has a marker on either side of its run.
fn pictured(first: u32, length: u32, runs: &[Range<usize>]) -> Job {
    let mut job = Job { prompt: (first..first + length).collect(), ..job(0) };
    let mut prompt = job.prompt.to_vec();
    for run in runs {
        prompt[run.clone()].fill(IMAGE_TOKEN);
        let end = prompt.len().min(run.end + 1);
        job.media.push(Media { start: run.start as u32 - 1, length: (end + 1 - run.start) as u32, ..Media::default() });
    }
    Job { prompt: prompt.into(), ..job }
}

fn with_image(first: u32, length: u32, run: Range<usize>) -> Job {
    pictured(first, length, &[run])
}

fn submit_to(scheduler: &mut Scheduler, groups: CacheGroups, id: u64, job: Job) {
    let spec = JobSpec::check(local(job), &seeing(groups, scheduler.pool().capacity())).unwrap();
    scheduler.submit(JobState::new(WorkerJobId(id), address(id), Arc::new(spec), groups, NOW), NOW);
}

#[test]
fn a_chunk_stops_before_an_image_and_the_next_takes_all_of_it() {
    let mut scheduler = scheduler(16);
    submit_to(&mut scheduler, LIMITS.groups, 1, with_image(0, 11, 2..9));
    let small = StepBudget { prefill_tokens: 3, ..BUDGET };
    assert_eq!([(); 3].map(|()| step_within(&mut scheduler, small)), [[(1, 0, 2)], [(1, 2, 7)], [(1, 9, 2)]]);
}

#[test]
fn a_hit_that_ends_inside_an_image_is_followed_by_the_rest_of_it() {
    let mut scheduler = scheduler(16);
    submit_to(&mut scheduler, LIMITS.groups, 1, with_image(0, 11, 3..10));
    while !step(&mut scheduler).is_empty() {}
    submit_to(&mut scheduler, LIMITS.groups, 2, with_image(0, 11, 3..10));
    assert_eq!(step_within(&mut scheduler, StepBudget { prefill_tokens: 1, ..BUDGET }), [(2, 8, 2)]);
}

#[test]
fn short_prompts_cannot_keep_an_image_out_of_every_step() {
    let mut scheduler = scheduler(64);
    submit_to(&mut scheduler, LIMITS.groups, 1, with_image(0, 12, 2..9));
    assert_eq!(step(&mut scheduler), [(1, 0, 2)]);
    let short = |first: u32| local(Job { prompt: (first..first + 3).collect(), max_tokens: 1, ..job(0) });
    submit(&mut scheduler, 2, short(100));
    assert_eq!(step(&mut scheduler), [(2, 0, 3)]);
    submit(&mut scheduler, 3, short(200));
    assert_eq!(step(&mut scheduler), [(1, 2, 7)]);
}

#[test]
fn drafts_cannot_keep_an_image_out_of_every_step() {
    let mut scheduler = scheduler(64);
    submit(&mut scheduler, 1, local(Job { prompt: vec![1, 2].into(), max_tokens: 40, ..job(0) }));
    submit_to(&mut scheduler, LIMITS.groups, 2, with_image(0, 12, 2..9));
    assert_eq!(step(&mut scheduler), [(1, 0, 2), (2, 0, 2)]);
    let mut drafting_step = || {
        scheduler.job_mut(WorkerJobId(1)).unwrap().sequences[0].draft = vec![0; 4];
        step(&mut scheduler)
    };
    assert_eq!(drafting_step(), [(1, 2, 5)]);
    assert_eq!(drafting_step(), [(1, 3, 2), (2, 2, 7)]);
}

#[test]
fn an_image_that_could_never_run_whole_is_refused() {
    let refusal = |assignment: Assignment| JobSpec::check(assignment, &seeing(LIMITS.groups, 64)).unwrap_err();
    assert!(refusal(local(with_image(0, 11, 1..9))).contains("an image has 8 tokens"));
    assert!(refusal(local(with_image(0, 11, 5..11))).contains("before the prompt's last token"));
    assert!(refusal(assigned(with_image(0, 11, 2..9), export(Room { tokens: 8, ..ROOM }))).contains("the room"));
}

/// The smallest pools hold one sequence and its image, and not a page more.
#[test]
fn no_chunk_ends_inside_an_image_and_every_job_finishes_in_a_crowded_pool() {
    let groups = CacheGroups::new(&[CacheKind::Full, CacheKind::Window(5), CacheKind::Window(5)], 4).unwrap();
    let (mut preemptions, mut starts_inside) = (0, 0);
    for seed in 1..=300_u64 {
        let mut state = seed;
        let mut below = |bound: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> 33) as usize % bound
        };
        let (length, max_tokens) = (24 + below(12), 1 + below(24));
        let fits = |pages: &usize| WholeImages::new(0, MOST_TOKENS, groups, *pages).kv_tokens >= length + max_tokens;
        let pages = (1..).find(fits).unwrap() + below(3) * below(16);
        let limits = WorkerLimits { groups, max_waiting: 8, depth: 1 + below(2), ..LIMITS };
        let mut scheduler = Scheduler::new(limits, PagePool::new(pages));
        let first = 1 + below(6);
        let runs = [first..first + 1 + below(MOST_TOKENS), 16..16 + MOST_TOKENS];
        for id in 0..6 {
            let job = pictured(100 * below(3) as u32, (length - below(2) * (length - 24)) as u32, &runs);
            let job = Job { max_tokens: max_tokens as u32, choices: choices(1 + below(2) as u32), ..job };
            submit_to(&mut scheduler, groups, id, job);
        }
        let is_inside = |position: usize| runs.iter().any(|run| run.start < position && position < run.end);
        let mut in_flight = std::collections::VecDeque::new();
        for _ in 0..2000 {
            let budget = StepBudget { prefill_tokens: 1 + below(8), mixed_prefill_tokens: 1 + below(3), ..BUDGET };
            let Some(step) = scheduler.plan(budget, NOW) else {
                let Some(oldest) = in_flight.pop_front() else { break };
                scheduler.record(outputs(&oldest), NOW);
                continue;
            };
            let chunks = chunks(&step);
            assert!(chunks.iter().all(|(_, start, count)| !is_inside(start + count)), "seed {seed}: {chunks:?}");
            let prompt_tokens: usize = chunks.iter().map(|chunk| chunk.2).filter(|&count| count > 1).sum();
            assert!(prompt_tokens <= limits.prefill_tokens, "seed {seed}: {chunks:?}");
            starts_inside += chunks.iter().filter(|chunk| is_inside(chunk.1)).count();
            in_flight.push_back(step);
        }
        let done = endings(&mut scheduler).into_iter().filter(|(_, outcome)| matches!(outcome, Outcome::Done));
        assert_eq!((done.count(), scheduler.pool().counts().in_use), (6, 0), "seed {seed}");
        preemptions += scheduler.counters().preemptions;
    }
    assert!(
        preemptions > 0 && starts_inside > 0,
        "{preemptions} preemptions, {starts_inside} chunks began in an image"
    );
}
