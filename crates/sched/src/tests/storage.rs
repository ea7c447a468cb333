//! What one scheduler asks of storage.

use baton_kv::{PageName, PagePool};
use baton_protocol::Job;

use super::rig::*;
use crate::scheduler::Scheduler;
use crate::*;

/// A scheduler, and a storage that keeps its entries in order of their last use.
struct Story {
    scheduler: Scheduler,
    entries: Vec<PageName>,
    written: usize,
    /// Answers nothing but a cancel.
    frozen: bool,
    jobs: u64,
}

impl Story {
    fn new(pages: usize, policy: WritePolicy) -> Self {
        let scheduler = Scheduler::new(WorkerLimits { storage: Some(policy), ..LIMITS }, PagePool::new(pages));
        Self { scheduler, entries: Vec::new(), written: 0, frozen: false, jobs: 0 }
    }

    fn touch(&mut self, name: PageName) -> bool {
        let found = self.entries.iter().position(|entry| *entry == name);
        found.inspect(|&index| self.entries[index..].rotate_left(1)).is_some()
    }

    fn answer(&mut self, action: WorkerAction) {
        match action {
            WorkerAction::Load { transfer, .. } => self.scheduler.received(transfer, moved(0), NOW),
            WorkerAction::Cancel { transfer, .. } => self.scheduler.saved(transfer, 0),
            WorkerAction::Save { transfer, pages } if !self.frozen => {
                for &(name, _) in &pages {
                    if !self.touch(name) {
                        self.entries.push(name);
                        self.written += 1;
                    }
                }
                self.scheduler.saved(transfer, pages.len());
            }
            WorkerAction::Touch { transfer, mut names } if !self.frozen => {
                names.retain(|&name| !self.touch(name));
                self.scheduler.touched(transfer, names);
            }
            _ => {}
        }
    }

    /// Runs a job for one token to its end, and gives the names of its prompt's pages.
    fn serve(&mut self, prompt: impl IntoIterator<Item = u32>) -> Vec<PageName> {
        let spec = local(Job { prompt: prompt.into_iter().collect(), max_tokens: 1, ..job(0) });
        self.jobs += 1;
        let mut job = state(self.jobs, spec.clone());
        job.name_pages(0);
        submit(&mut self.scheduler, self.jobs, spec);
        for _ in 0..50 {
            step(&mut self.scheduler);
            actions(&mut self.scheduler).into_iter().for_each(|action| self.answer(action));
        }
        assert_eq!((self.scheduler.jobs().all().len(), self.scheduler.counters().preemptions), (0, 0));
        job.sequences.remove(0).names
    }
}

#[test]
fn a_shared_prefix_stays_the_most_recently_used_and_is_written_again_if_lost() {
    let mut story = Story::new(64, WritePolicy::Through);
    let chat = |turn: u32| (0..12).chain(100 * turn..100 * turn + 5);
    for turn in 1..=3 {
        let names = story.serve(chat(turn));
        assert!(story.entries.iter().rev().take(4).eq(&names), "the first page is the last to go");
    }
    assert_eq!(story.written, 3 + 3);
    story.entries.clear();
    let names = story.serve(chat(4));
    assert!(story.entries.len() == 4 && names.iter().all(|name| story.entries.contains(name)));
    assert!(story.scheduler.is_idle() && story.scheduler.counters().dropped_pages == 0);
}

#[test]
fn a_touch_writes_nothing_that_the_policy_would_not() {
    let mut story = Story::new(64, WritePolicy::Hot);
    story.serve(0..13);
    assert_eq!(story.written, 0);
    story.serve((0..8).chain(50..55));
    assert_eq!(story.written, 2);
}

#[test]
fn writes_that_hang_keep_no_job_waiting_and_what_is_lost_is_counted() {
    for policy in [WritePolicy::Through, WritePolicy::Eviction] {
        let mut story = Story::new(16, policy);
        story.frozen = true;
        story.serve(0..49);
        assert!(story.scheduler.pool().counts().in_use > 0, "{policy:?}");
        story.serve(100..163);
        assert_eq!(story.scheduler.counters().dropped_pages, 12, "{policy:?}");
    }
}

#[test]
fn the_part_of_a_windowed_load_that_arrives_in_time_is_used() {
    use baton_kv::CacheKind::{Full, Window};
    let groups = baton_kv::CacheGroups::new(&[Full, Window(5)], 4).unwrap();
    let limits = WorkerLimits { groups, storage: Some(WritePolicy::Through), ..LIMITS };
    let mut scheduler = Scheduler::new(limits, PagePool::new(64));
    let spec = JobSpec::check(local(baton_protocol::Job { prompt: (0..41).collect(), ..job(0) }), &model()).unwrap();
    scheduler.submit(crate::job::JobState::new(WorkerJobId(1), address(1), spec.into(), groups, NOW), NOW);
    assert_eq!(step(&mut scheduler), []);
    let [WorkerAction::Find { transfer, names, .. }] = &actions(&mut scheduler)[..] else { panic!("no search") };
    scheduler.found(*transfer, &vec![true; names.len()], NOW);
    let [WorkerAction::Load { transfer, .. }] = &actions(&mut scheduler)[..] else { panic!("no load") };
    scheduler.received(*transfer, moved(13), NOW);
    assert_eq!(step(&mut scheduler), [(1, 24, 8)]);
}
