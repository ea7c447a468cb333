//! The jobs that have not ended, their deadlines, and the counters.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::job::{Job, Task};
use crate::{Counters, Event};

/// Saves, and separately loads, that may wait or run at once.
pub const MAX_JOBS: usize = 1024;

#[derive(Default)]
struct State {
    /// In order of arrival, with whether a thread has taken each.
    jobs: Vec<(Arc<Job>, bool)>,
    closed: bool,
}

pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
    pub counters: Mutex<Counters>,
    on_event: Box<dyn Fn(Event) + Send + Sync>,
}

impl Queue {
    pub fn new(on_event: Box<dyn Fn(Event) + Send + Sync>) -> Self {
        Self { state: Mutex::default(), changed: Condvar::new(), counters: Mutex::default(), on_event }
    }

    pub fn push(&self, job: Job) {
        let mut state = self.state.lock();
        if state.jobs.iter().filter(|(other, _)| other.task == job.task).count() < MAX_JOBS {
            state.jobs.push((Arc::new(job), false));
            self.changed.notify_all();
        } else {
            drop(state);
            self.end(&job, |counters| counters.refused += job.names.len() as u64);
        }
    }

    /// Waits for a job of this kind. `None` once the queue is closed.
    pub fn take(&self, task: Task) -> Option<Arc<Job>> {
        let mut state = self.state.lock();
        while !state.closed {
            if let Some((job, taken)) = state.jobs.iter_mut().find(|(job, taken)| job.task == task && !taken) {
                *taken = true;
                return Some(job.clone());
            }
            self.changed.wait(&mut state);
        }
        None
    }

    /// Ends a job unless it has ended. The counters include it by the time of its event.
    pub fn end(&self, job: &Job, count: impl FnOnce(&mut Counters)) {
        if let Some(event) = job.end() {
            let mut counters = self.counters.lock();
            count(&mut counters);
            if let Event::Loaded { pages, .. } = event {
                counters.hits += pages as u64;
                counters.misses += (job.names.len() - pages) as u64;
            }
            drop(counters);
            (self.on_event)(event);
        }
        self.state.lock().jobs.retain(|(other, _)| !std::ptr::eq(&**other, job));
        self.changed.notify_all();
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
                        Task::Load => counters.late += 1,
                        Task::Save => counters.errors += 1,
                    });
                    state = self.state.lock();
                }
            }
        }
    }

    /// Says whether every save ended in time.
    pub fn await_saves(&self, timeout: Duration) -> bool {
        let saving = |state: &mut State| state.jobs.iter().any(|(job, _)| job.task == Task::Save);
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, saving, timeout);
        !saving(&mut state)
    }

    /// Ends every job. Threads leave when their current call returns.
    pub fn close(&self) {
        let left = std::mem::replace(&mut *self.state.lock(), State { jobs: Vec::new(), closed: true });
        self.changed.notify_all();
        for (job, _) in left.jobs {
            self.end(&job, |_| {});
        }
    }
}
