//! What one scheduler keeps in its host tier. A page has 4 tokens.

use std::collections::{BTreeSet, HashMap};

use baton_kv::{PageId, PageName, PagePool};
use baton_protocol::Job;

use super::rig::*;
use crate::scheduler::Scheduler;
use crate::*;

const POOL_PAGES: usize = 8;

struct TierStory {
    scheduler: Scheduler,
    /// The actions that have not been answered.
    held: Vec<WorkerAction>,
    fails_copies: bool,
    hangs_saves: bool,
    /// The page from which storage got each entry.
    stored: HashMap<PageName, PageId>,
    /// What a router would have in its index.
    reported: BTreeSet<u64>,
    jobs: u64,
}

/// A prompt of 6 full pages and one token.
fn prompt(number: u32) -> Job {
    Job { prompt: (100 * number..100 * number + 25).collect(), max_tokens: 1, ..job(0) }
}

fn names(job: Job) -> Vec<PageName> {
    let mut job = state(0, local(job));
    job.name_pages(0);
    job.sequences.remove(0).names
}

impl TierStory {
    fn new(host_pages: usize, storage: Option<WritePolicy>) -> Self {
        let scheduler = Scheduler::new(WorkerLimits { host_pages, storage, ..LIMITS }, PagePool::new(POOL_PAGES));
        let (held, stored, reported) = Default::default();
        Self { scheduler, held, fails_copies: false, hangs_saves: false, stored, reported, jobs: 0 }
    }

    fn submit(&mut self, job: Job) {
        self.jobs += 1;
        submit(&mut self.scheduler, self.jobs, local(job));
    }

    fn answer(&mut self, action: WorkerAction) {
        match action {
            WorkerAction::Copy { transfer, pages } => {
                self.scheduler.copied(transfer, if self.fails_copies { 0 } else { pages.len() });
            }
            WorkerAction::Load { transfer, .. } => self.scheduler.received(transfer, moved(0), NOW),
            WorkerAction::Touch { transfer, .. } => self.scheduler.touched(transfer, Vec::new()),
            WorkerAction::Cancel { transfer, .. } => {
                self.held.retain(|held| !matches!(held, WorkerAction::Save { transfer: id, .. } if *id == transfer));
                self.scheduler.saved(transfer, 0);
            }
            WorkerAction::Save { transfer, pages } if !self.hangs_saves => {
                self.stored.extend(pages.iter().copied());
                self.scheduler.saved(transfer, pages.len());
            }
            WorkerAction::Save { .. } | WorkerAction::Send { .. } | WorkerAction::Commit { .. } => {
                self.held.push(action)
            }
            _ => {}
        }
    }

    fn run(&mut self) {
        for _ in 0..40 {
            step(&mut self.scheduler);
            actions(&mut self.scheduler).into_iter().for_each(|action| self.answer(action));
            let changes = self.scheduler.take_cache_changes();
            assert!(changes.removed.iter().all(|name| self.reported.remove(name)));
            assert!(changes.added.iter().all(|&name| self.reported.insert(name)));
            assert_eq!(self.reported, self.scheduler.cached_names().iter().map(PageName::short).collect());
        }
        assert_eq!(self.scheduler.jobs().all().len(), 0);
    }

    /// Runs a numbered prompt, and gives how many of its tokens were cached.
    fn serve(&mut self, number: u32) -> u64 {
        let before = self.scheduler.counters().pool_hits;
        self.submit(prompt(number));
        self.run();
        self.scheduler.counters().pool_hits - before
    }
}

#[test]
fn the_tier_adds_to_the_pool_and_loses_the_end_of_its_oldest_prefix_first() {
    // The tier is no larger than the pool, and between them they have room for 16 pages.
    let mut story = TierStory::new(POOL_PAGES, None);
    assert_eq!([1, 2, 1].map(|number| story.serve(number)), [0, 0, 24]);

    let mut story = TierStory::new(16, None);
    assert_eq!([1, 2, 3, 4].map(|number| story.serve(number)), [0; 4]);
    let kept =
        |number| names(prompt(number)).iter().map(|name| story.reported.contains(&name.short())).collect::<Vec<_>>();
    assert_eq!([2, 3, 4].map(kept), [[true; 6]; 3]);
    assert!(kept(1).is_sorted_by(|a, b| a >= b) && kept(1)[0] && !kept(1)[5], "{:?}", kept(1));
    let counts = story.scheduler.page_counts();
    assert_eq!((counts.total, counts.free + counts.cached), (24, 24));
}

#[test]
fn streams_go_on_while_a_request_waits_for_a_copy() {
    let mut story = TierStory::new(32, None);
    let short = |first: u32, max_tokens| Job { prompt: (first..first + 9).collect(), max_tokens, ..job(0) };
    story.submit(short(900, 1));
    story.run();
    story.serve(1);
    story.serve(2);
    story.submit(Job { prompt: [1].into(), max_tokens: 4, ..job(0) });
    while step(&mut story.scheduler).is_empty() {
        actions(&mut story.scheduler).into_iter().for_each(|action| story.answer(action));
    }
    story.submit(short(900, 1));
    assert_eq!([(); 2].map(|()| step(&mut story.scheduler)), [[(4, 1, 1)], [(4, 2, 1)]]);
    story.run();
    assert_eq!((story.scheduler.counters().pool_hits, story.scheduler.counters().preemptions), (8, 0));
}

#[test]
fn a_flush_empties_the_tier_and_voids_the_copies_under_way() {
    let mut story = TierStory::new(32, None);
    story.serve(1);
    story.serve(2);
    story.submit(prompt(1));
    assert!(step(&mut story.scheduler).is_empty());
    story.scheduler.flush_cache();
    actions(&mut story.scheduler).into_iter().for_each(|action| story.answer(action));
    assert_eq!(story.scheduler.cached_names(), []);
    story.run();
    assert_eq!(story.scheduler.page_counts().free, 40 - 6);
    assert_eq!((story.scheduler.counters().pool_hits, story.serve(2)), (0, 0));
}

#[test]
fn a_copy_that_fails_is_a_miss_and_is_not_tried_again() {
    let mut story = TierStory::new(32, None);
    (1..=3).for_each(|number| assert_eq!(story.serve(number), 0));
    story.fails_copies = true;
    assert_eq!(story.serve(1), 0);
    assert!(story.scheduler.is_idle());
}

#[test]
fn a_peer_gets_a_prefix_from_the_tier() {
    let mut story = TierStory::new(32, None);
    (1..=3).for_each(|number| assert_eq!(story.serve(number), 0));
    story.scheduler.take_offer(Offer { wanted: Wanted::Prefix(names(prompt(1))), first_page: 1 }, NOW).unwrap();
    story.run();
    let [WorkerAction::Send { transfer, pages }, WorkerAction::Commit { .. }] = &story.held[..] else {
        panic!("{:?}", story.held)
    };
    assert_eq!(pages, story.scheduler.pool().pin(&names(prompt(1))[1..]).pages());
    assert_eq!(pages.len(), 5);
    story.scheduler.sent(*transfer, moved(5), NOW);
    assert_eq!(story.serve(3), 24);
}

#[test]
fn each_write_policy_takes_the_pool_and_the_tier_as_one_cache() {
    let mut story = TierStory::new(32, Some(WritePolicy::Through));
    story.hangs_saves = true;
    (1..=3).for_each(|number| assert_eq!(story.serve(number), 0));
    story.hangs_saves = false;
    std::mem::take(&mut story.held).into_iter().for_each(|action| story.answer(action));
    story.run();
    assert_eq!((story.stored.len(), story.scheduler.counters().dropped_pages), (18, 0));
    assert!(story.stored.values().any(|page| page.index() >= POOL_PAGES), "slow writes are made from the tier");

    let mut story = TierStory::new(32, Some(WritePolicy::Hot));
    assert_eq!(([1, 2, 3].map(|number| story.serve(number)), story.stored.len()), ([0; 3], 0));
    assert_eq!((story.serve(1), story.stored.len()), (24, 6));

    let mut story = TierStory::new(64, Some(WritePolicy::Eviction));
    assert_eq!(([1, 2, 3].map(|number| story.serve(number)), story.stored.len()), ([0; 3], 0));
    (4..=16).for_each(|number| assert_eq!(story.serve(number), 0));
    assert!(
        names(prompt(1)).iter().all(|name| story.stored.contains_key(name) && !story.reported.contains(&name.short()))
    );
    assert!(names(prompt(13)).iter().all(|name| !story.stored.contains_key(name)));
    story.scheduler.stop();
    (0..3).for_each(|_| story.run());
    assert_eq!((story.stored.len(), story.scheduler.counters().dropped_pages), (16 * 6, 0));
}
