//! Holds the jobs that have not ended, ends them at their deadlines, and keeps the counters.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::job::{StoreJob, StoreTask, StoreThread};
use crate::{StoreCounters, StoreEvent};

/// Loads have threads of their own, so that they never wait behind the one that writes.
pub const READERS: usize = 2;
/// How many jobs of each kind may wait or run at once.
const MAX_JOBS: usize = 1024;

#[derive(Default)]
struct QueueState {
    /// The jobs in order of arrival, each with whether a thread has taken it.
    jobs: Vec<(Arc<StoreJob>, bool)>,
    /// The loads that readers are busy with, which may have ended.
    reading: Vec<Arc<StoreJob>>,
    /// A call has timed out, and none has succeeded since.
    timed_out: bool,
    closed: bool,
}

impl QueueState {
    /// Whether a load would only wait for its deadline.
    fn hangs(&self) -> bool {
        self.timed_out || self.reading.iter().filter(|job| !job.is_running()).count() == READERS
    }
}

pub struct StoreQueue {
    state: Mutex<QueueState>,
    changed: Condvar,
    pub counters: Mutex<StoreCounters>,
    on_event: Box<dyn Fn(StoreEvent) + Send + Sync>,
}

impl StoreQueue {
    pub fn new(on_event: Box<dyn Fn(StoreEvent) + Send + Sync>) -> Self {
        Self { state: Mutex::default(), changed: Condvar::new(), counters: Mutex::default(), on_event }
    }

    pub fn push(&self, job: StoreJob) {
        let mut state = self.state.lock();
        let job = Arc::new(job);
        let alike = state.jobs.iter().filter(|(other, _)| other.task == job.task).count();
        let refused = alike >= MAX_JOBS || job.task.thread() == StoreThread::Reader && state.hangs();
        // A refused load still makes its first call if no other does. That is how storage is found to be back.
        if !refused || alike == 0 {
            state.jobs.push((job.clone(), false));
            self.changed.notify_all();
        }
        drop(state);
        if refused {
            self.announce(&job, |counters| counters.refused += job.names.len() as u64);
        }
    }

    pub fn cancel(&self, id: u64) {
        let job = self.state.lock().jobs.iter().map(|(job, _)| job).find(|job| job.id == id).cloned();
        if let Some(job) = job {
            self.end(&job, |_| {});
        }
    }

    /// Waits for a job for this kind of thread. Returns `None` once the queue is closed.
    pub fn take(&self, thread: StoreThread) -> Option<Arc<StoreJob>> {
        let mut state = self.state.lock();
        while !state.closed {
            if let Some((job, taken)) = state.jobs.iter_mut().find(|(job, taken)| job.task.thread() == thread && !taken)
            {
                *taken = true;
                let job = job.clone();
                if thread == StoreThread::Reader {
                    state.reading.push(job.clone());
                }
                return Some(job);
            }
            self.changed.wait(&mut state);
        }
        None
    }

    /// Ends the job that a thread took, and notes whether storage is hanging.
    pub fn finish(&self, job: &StoreJob, outcome: &io::Result<()>) {
        let mut state = self.state.lock();
        state.reading.retain(|other| !std::ptr::eq(&**other, job));
        state.timed_out =
            outcome.as_ref().is_err_and(|error| state.timed_out || error.kind() == io::ErrorKind::TimedOut);
        drop(state);
        self.counters.lock().errors += u64::from(outcome.is_err());
        self.end(job, |_| {});
    }

    fn end(&self, job: &StoreJob, count: impl FnOnce(&mut StoreCounters)) {
        self.announce(job, count);
        self.state.lock().jobs.retain(|(other, _)| !std::ptr::eq(&**other, job));
        self.changed.notify_all();
    }

    /// Gives a job's event unless it has ended. The counters include the job by then.
    fn announce(&self, job: &StoreJob, count: impl FnOnce(&mut StoreCounters)) {
        if let Some(event) = job.end() {
            let mut counters = self.counters.lock();
            count(&mut counters);
            if let StoreEvent::Loaded { pages, .. } = event {
                counters.hits += pages as u64;
                counters.misses += (job.names.len() - pages) as u64;
            }
            drop(counters);
            (self.on_event)(event);
        }
    }

    /// Ends jobs at their deadlines, until the queue is closed.
    pub fn watch(&self) {
        let mut state = self.state.lock();
        while !state.closed {
            match state.jobs.iter().map(|(job, _)| job).min_by_key(|job| job.deadline).cloned() {
                None => self.changed.wait(&mut state),
                Some(job) if job.deadline > Instant::now() => drop(self.changed.wait_until(&mut state, job.deadline)),
                Some(job) => {
                    drop(state);
                    self.end(&job, |counters| match job.task {
                        StoreTask::Find | StoreTask::Load => counters.late += 1,
                        StoreTask::Save | StoreTask::Touch => counters.errors += 1,
                    });
                    state = self.state.lock();
                }
            }
        }
    }

    /// Waits for the saves and touches, and says whether they all ended in time.
    pub fn await_saves(&self, timeout: Duration) -> bool {
        let saving =
            |state: &mut QueueState| state.jobs.iter().any(|(job, _)| job.task.thread() == StoreThread::Writer);
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, saving, timeout);
        !saving(&mut state)
    }

    /// Ends every job. Threads leave when their current call returns.
    pub fn close(&self) {
        let left = std::mem::replace(&mut *self.state.lock(), QueueState { closed: true, ..QueueState::default() });
        self.changed.notify_all();
        for (job, _) in left.jobs {
            self.end(&job, |_| {});
        }
    }
}
