//! Runs an operation's tasks on threads that spin briefly between operations, and sleep when there are none.

use std::cell::{Cell, UnsafeCell};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use baton_kernels::{Error, Result};
use parking_lot::Mutex;

use crate::cores::{CoreShare, CoreUse};

/// An idle thread spins for this long, which bridges the gap between two steps.
const SPIN_TIME: Duration = Duration::from_micros(300);
/// A spinning thread yields only after this long. In the short gaps between a step's operations, giving up the core
/// would cost a whole time slice.
const YIELD_AFTER: Duration = Duration::from_micros(50);
const SPINS_PER_CLOCK_READ: usize = 50;

type ThreadTask<'a> = &'a (dyn Fn(usize) + Sync);

struct ThreadPoolState {
    /// This is the task function and the number of tasks. Only a thread that holds an unfinished task reads it.
    operation: UnsafeCell<(ThreadTask<'static>, usize)>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    /// This many threads may work, counting the caller.
    allowed: AtomicUsize,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    closing: AtomicBool,
}

// SAFETY: `operation` is written only while no task is unfinished, and read only while one is.
unsafe impl Sync for ThreadPoolState {}

impl ThreadPoolState {
    fn work(&self) {
        while let Ok(left) = self.unclaimed.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)) {
            // SAFETY: this thread holds a task, so `run` has set the operation and is still waiting.
            let (task, count) = unsafe { *self.operation.get() };
            if catch_unwind(AssertUnwindSafe(|| task(count - left))).is_err() {
                self.panicked.store(true, SeqCst);
            }
            self.unfinished.fetch_sub(1, SeqCst);
        }
    }

    fn serve(&self, index: usize) {
        let is_allowed = || index < self.allowed.load(SeqCst);
        let wanted = || is_allowed() && self.unclaimed.load(SeqCst) > 0 || self.closing.load(SeqCst);
        while !self.closing.load(SeqCst) {
            if is_allowed() {
                self.work();
            }
            if !spin_until(|| wanted() || !is_allowed()) || !is_allowed() {
                self.sleepers.fetch_add(1, SeqCst);
                while !wanted() {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }
}

/// Spins until `done`, or returns false after [`SPIN_TIME`]. Yielding lets a thread with real work have the core when
/// there are too few.
fn spin_until(done: impl Fn() -> bool) -> bool {
    let mut started = None;
    loop {
        for _ in 0..SPINS_PER_CLOCK_READ {
            if done() {
                return true;
            }
            std::hint::spin_loop();
        }
        let waited = started.get_or_insert_with(Instant::now).elapsed();
        if waited > SPIN_TIME {
            return false;
        }
        if waited > YIELD_AFTER {
            thread::yield_now();
        }
    }
}

/// The caller works too, and waits only for tasks that another thread has claimed. A helper that gets no CPU time
/// therefore delays nothing.
pub struct ThreadPool {
    shared: Arc<ThreadPoolState>,
    helpers: Vec<JoinHandle<()>>,
    progress: Arc<AtomicU64>,
    /// If this is set, each operation takes as many threads as the other engines leave cores.
    core_share: Option<CoreShare>,
    /// The cell also keeps the pool from being `Sync`, so neither other threads nor tasks can start an operation.
    work: Cell<CoreUse>,
}

impl ThreadPool {
    pub fn new(threads: usize) -> Result<Self> {
        let shared = Arc::new(ThreadPoolState {
            operation: UnsafeCell::new((&|_| (), 0)),
            unclaimed: AtomicUsize::new(0),
            unfinished: AtomicUsize::new(0),
            allowed: AtomicUsize::new(threads),
            sleepers: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            closing: AtomicBool::new(false),
        });
        let mut pool = Self {
            shared,
            helpers: Vec::new(),
            progress: Arc::default(),
            core_share: None,
            work: Cell::new(CoreUse::Prompts),
        };
        for index in 1..threads {
            let shared = pool.shared.clone();
            let helper = thread::Builder::new().name(format!("kernel-{index}")).spawn(move || shared.serve(index));
            pool.helpers
                .push(helper.map_err(|error| Error::Device(format!("cannot start {threads} threads: {error}")))?);
        }
        Ok(pool)
    }

    pub fn with_core_share(core_share: CoreShare) -> Result<Self> {
        let mut pool = Self::new(core_share.cores())?;
        pool.core_share = Some(core_share);
        Ok(pool)
    }

    /// Returns how many threads the last operation was allowed.
    pub fn threads(&self) -> usize {
        self.shared.allowed.load(SeqCst)
    }

    /// Returns how many threads it has, counting the caller.
    pub fn most_threads(&self) -> usize {
        self.helpers.len() + 1
    }

    pub fn begin_step(&self, work: CoreUse) {
        self.work.set(work);
        self.claim_cores();
    }

    pub fn end_step(&self) {
        if let Some(core_share) = &self.core_share {
            core_share.rest();
        }
    }

    fn claim_cores(&self) {
        let Some(core_share) = &self.core_share else { return };
        let allowed = core_share.claim(self.work.get());
        if allowed != self.threads() {
            self.shared.allowed.store(allowed, SeqCst);
        }
    }

    /// Tasks raise this after each large piece of their work. With small pieces, threads would contend for it.
    pub fn progress(&self) -> &Arc<AtomicU64> {
        &self.progress
    }

    /// Runs tasks `0..count`, each once, starting them in order.
    pub fn run(&self, count: usize, task: ThreadTask) {
        self.claim_cores();
        if count <= 1 || self.threads() == 1 {
            return (0..count).for_each(task);
        }
        let shared = &*self.shared;
        // SAFETY: no task is unfinished, so nobody reads the operation, and this call outlasts every use of `task`.
        unsafe { *shared.operation.get() = (std::mem::transmute::<ThreadTask, ThreadTask<'static>>(task), count) };
        shared.unfinished.store(count, SeqCst);
        shared.unclaimed.store(count, SeqCst);
        let (allowed, barred) = self.helpers.split_at(self.threads() - 1);
        if shared.sleepers.load(SeqCst) > barred.len() {
            allowed.iter().for_each(|helper| helper.thread().unpark());
        }
        shared.work();
        while !spin_until(|| shared.unfinished.load(SeqCst) == 0) {
            thread::sleep(SPIN_TIME / 10);
        }
        assert!(!shared.panicked.swap(false, SeqCst), "a kernel panicked");
    }

    /// Covers `0..count` with a few ranges for each thread, none much shorter than `least`.
    pub fn run_ranges(&self, count: usize, least: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
        let most = if self.threads() == 1 { 1 } else { 4 * self.threads() };
        let tasks = (count / least.max(1)).clamp(1, most);
        self.run(tasks, &|index| task(share(count, tasks, index)));
    }

    /// Runs a task for each item, which it may change.
    pub fn run_each<T: Send>(&self, items: impl Iterator<Item = T>, task: impl Fn(usize, &mut T) + Sync) {
        let items: Vec<_> = items.map(Mutex::new).collect();
        self.run(items.len(), &|index| task(index, &mut items[index].lock()));
    }
}

/// Cuts `0..count` into nearly equal `parts`, and returns part `index`.
pub fn share(count: usize, parts: usize, index: usize) -> Range<usize> {
    count * index / parts..count * (index + 1) / parts
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            let _ = helper.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_with_more_threads_than_cores() {
        let pool = ThreadPool::new(9).unwrap();
        for count in (0..2000).map(|round| round % 23) {
            let mut runs = vec![0; count];
            pool.run_each(runs.iter_mut(), |index, runs| **runs += index + 1);
            assert_eq!(runs, (1..=count).collect::<Vec<_>>());
        }
    }

    #[test]
    fn idle_helpers_sleep_and_wake_for_work() {
        let pool = ThreadPool::new(3).unwrap();
        let deadline = Instant::now() + Duration::from_secs(60);
        let wait_for = |counter: &AtomicUsize, value: usize| {
            while counter.load(SeqCst) != value {
                assert!(Instant::now() < deadline, "the count never reached {value}");
                thread::yield_now();
            }
        };
        wait_for(&pool.shared.sleepers, 2);
        let started = AtomicUsize::new(0);
        pool.run(3, &|_| {
            started.fetch_add(1, SeqCst);
            wait_for(&started, 3);
        });
        wait_for(&pool.shared.sleepers, 2);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let pool = ThreadPool::new(2).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, &|index| assert_ne!(index, 5)))).is_err());
        pool.run(8, &|_| ());
    }
}
