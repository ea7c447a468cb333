//! Threads for work that grows with a request. Tenants take turns, and so do the requests of each.

use std::collections::VecDeque;
use std::io;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use baton_protocol::TenantId;
use baton_sched::{JobSpec, WorkerJobId};
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustc_hash::FxHashMap;

/// The lexer of a grammar recurses into its regexes. Only the pages that are touched cost memory.
const STACK_BYTES: usize = 64 << 20;

/// This is equal for the jobs of one client's request, such as the prompts of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestKey {
    pub tenant: TenantId,
    number: u64,
}

impl RequestKey {
    pub fn of(job: WorkerJobId, spec: &JobSpec) -> Self {
        // A router's keys are random, so they do not meet the small ids of jobs that have none.
        let number = if spec.assignment.request_key == 0 { job.0 } else { spec.assignment.request_key };
        Self { tenant: spec.tenant.id, number }
    }
}

/// A task is called again after each `Continue`, once other requests have had their turn.
type BackgroundTask = Box<dyn FnMut() -> ControlFlow<()> + Send>;

pub struct BackgroundThreads(Arc<SharedTasks>);

struct SharedTasks {
    queue: Mutex<TaskQueue>,
    wake: Condvar,
}

#[derive(Default)]
struct TaskQueue {
    /// The requests stand in the order of their turns. Each has at least one task.
    waiting: VecDeque<(RequestKey, VecDeque<BackgroundTask>)>,
    running: FxHashMap<RequestKey, usize>,
    /// The most threads that one request may have, and one tenant.
    request_share: usize,
    tenant_share: usize,
    last_tenant: TenantId,
    is_closed: bool,
}

impl TaskQueue {
    fn tasks_of(&mut self, request: RequestKey) -> &mut VecDeque<BackgroundTask> {
        let place = self.waiting.iter().position(|(key, _)| *key == request).unwrap_or_else(|| {
            self.waiting.push_back((request, VecDeque::new()));
            self.waiting.len() - 1
        });
        &mut self.waiting[place].1
    }

    fn next_turn(&self) -> Option<usize> {
        let turns = self.waiting.iter().enumerate().filter_map(|(place, (request, _))| {
            let of_tenant = self.running.iter().filter(|(other, _)| other.tenant == request.tenant);
            let threads: usize = of_tenant.map(|(_, count)| count).sum();
            let may_run = threads < self.tenant_share && self.running.get(request).unwrap_or(&0) < &self.request_share;
            may_run.then_some((threads, request.tenant <= self.last_tenant, request.tenant, place))
        });
        turns.min().map(|(.., place)| place)
    }

    fn take(&mut self) -> Option<(RequestKey, BackgroundTask)> {
        let (request, mut tasks) = self.waiting.remove(self.next_turn()?)?;
        let task = tasks.pop_front()?;
        if !tasks.is_empty() {
            self.waiting.push_back((request, tasks));
        }
        self.last_tenant = request.tenant;
        *self.running.entry(request).or_default() += 1;
        Some((request, task))
    }

    fn release(&mut self, request: RequestKey) {
        self.running.entry(request).and_modify(|count| *count -= 1);
        self.running.retain(|_, count| *count > 0);
    }
}

impl BackgroundThreads {
    /// One request gets a quarter of the threads, and at least one. One tenant leaves a quarter to the others.
    pub fn start(name: &str, threads: usize) -> io::Result<Self> {
        let queue = Mutex::new(TaskQueue {
            request_share: (threads / 4).max(1),
            tenant_share: threads - threads / 4,
            ..TaskQueue::default()
        });
        let background = Self(Arc::new(SharedTasks { queue, wake: Condvar::new() }));
        for _ in 0..threads {
            let shared = background.0.clone();
            std::thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(move || shared.serve())?;
        }
        Ok(background)
    }

    pub fn run(&self, request: RequestKey, task: impl FnMut() -> ControlFlow<()> + Send + 'static) {
        let mut queue = self.0.queue.lock();
        queue.tasks_of(request).push_back(Box::new(task));
        self.0.wake_if_due(&queue);
    }
}

impl SharedTasks {
    fn wake_if_due(&self, queue: &TaskQueue) {
        if queue.next_turn().is_some() {
            self.wake.notify_one();
        }
    }

    fn serve(&self) {
        let mut queue = self.queue.lock();
        while !queue.is_closed {
            let Some((request, mut task)) = queue.take() else {
                self.wake.wait(&mut queue);
                continue;
            };
            self.wake_if_due(&queue);
            if let Some(unfinished) = MutexGuard::unlocked(&mut queue, move || task().is_continue().then_some(task)) {
                queue.tasks_of(request).push_front(unfinished);
            }
            queue.release(request);
        }
    }
}

impl Drop for BackgroundThreads {
    fn drop(&mut self) {
        self.0.queue.lock().is_closed = true;
        self.0.wake.notify_all();
    }
}

/// Runs a library on a request's input, so that a panic fails only that request.
pub fn guarded<T, E: ToString>(work: impl FnOnce() -> Result<T, E>) -> Result<T, String> {
    let outcome = catch_unwind(AssertUnwindSafe(work)).map_err(|_| "the worker failed on this input")?;
    outcome.map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(60);

    fn key(tenant: u64, number: u64) -> RequestKey {
        RequestKey { tenant: TenantId(tenant), number }
    }

    #[test]
    fn neither_a_request_nor_a_tenant_can_take_every_thread() {
        let (background, gate) = (BackgroundThreads::start("test", 4).unwrap(), Arc::new(Mutex::new(())));
        let (_closed, (started, starts)) = (gate.lock(), mpsc::channel());
        for (tenant, request) in [(0, 1), (0, 1), (0, 1), (0, 2), (0, 3), (0, 4), (0, 5), (1, 6)] {
            let (gate, started) = (gate.clone(), started.clone());
            background.run(key(tenant, request), move || {
                _ = started.send(request);
                drop(gate.lock());
                ControlFlow::Break(())
            });
        }
        let mut running = [(); 4].map(|()| starts.recv_timeout(TIMEOUT).unwrap());
        running.sort_unstable();
        assert_eq!(running, [1, 2, 3, 6]);
    }

    #[test]
    fn tenants_take_turns_however_many_requests_each_has() {
        let mut queue = TaskQueue { request_share: 1, tenant_share: 1, ..TaskQueue::default() };
        for request in [key(7, 1), key(7, 2), key(7, 3), key(9, 4), key(9, 5)] {
            queue.tasks_of(request).push_back(Box::new(|| ControlFlow::Break(())));
        }
        let order = std::iter::from_fn(|| {
            let (request, _) = queue.take()?;
            queue.release(request);
            Some(request.number)
        });
        assert_eq!(Vec::from_iter(order), [1, 4, 2, 5, 3]);
    }

    #[test]
    fn a_task_that_never_ends_takes_turns_with_another_request() {
        let (background, (done, wait)) = (BackgroundThreads::start("test", 1).unwrap(), mpsc::channel());
        background.run(key(0, 1), || ControlFlow::Continue(()));
        background.run(key(0, 2), move || {
            done.send(()).unwrap();
            ControlFlow::Break(())
        });
        wait.recv_timeout(TIMEOUT).unwrap();
    }
}
