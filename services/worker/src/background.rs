//! Threads for work that grows with a request. Requests take turns, and none can occupy them all.

use std::collections::VecDeque;
use std::io;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use crate::request::RequestKey;

/// The lexer of a grammar recurses into its regexes. Only the pages that are touched cost memory.
const STACK_BYTES: usize = 64 << 20;

/// Called again after each `Continue`, once other requests have had their turn.
type Task = Box<dyn FnMut() -> ControlFlow<()> + Send>;

pub struct Background(Arc<Shared>);

struct Shared {
    queue: Mutex<Queue>,
    wake: Condvar,
}

#[derive(Default)]
struct Queue {
    /// In the order of their turns. Each request has at least one task.
    waiting: VecDeque<(RequestKey, VecDeque<Task>)>,
    running: FxHashMap<RequestKey, usize>,
    /// The most threads that one request may have.
    share: usize,
    is_closed: bool,
}

impl Queue {
    fn tasks_of(&mut self, request: RequestKey) -> &mut VecDeque<Task> {
        let place = self.waiting.iter().position(|(key, _)| *key == request).unwrap_or_else(|| {
            self.waiting.push_back((request, VecDeque::new()));
            self.waiting.len() - 1
        });
        &mut self.waiting[place].1
    }

    fn next_turn(&self) -> Option<usize> {
        self.waiting.iter().position(|(request, _)| self.running.get(request).is_none_or(|&count| count < self.share))
    }

    fn take(&mut self) -> Option<(RequestKey, Task)> {
        let (request, mut tasks) = self.waiting.remove(self.next_turn()?)?;
        let task = tasks.pop_front()?;
        if !tasks.is_empty() {
            self.waiting.push_back((request, tasks));
        }
        *self.running.entry(request).or_default() += 1;
        Some((request, task))
    }

    fn release(&mut self, request: RequestKey) {
        self.running.entry(request).and_modify(|count| *count -= 1);
        self.running.retain(|_, count| *count > 0);
    }
}

impl Background {
    /// One request gets a quarter of the threads, and at least one.
    pub fn start(name: &str, threads: usize) -> io::Result<Self> {
        let queue = Mutex::new(Queue { share: (threads / 4).max(1), ..Queue::default() });
        let background = Self(Arc::new(Shared { queue, wake: Condvar::new() }));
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

impl Shared {
    fn wake_if_due(&self, queue: &Queue) {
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

impl Drop for Background {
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

    const PATIENCE: Duration = Duration::from_secs(60);

    #[test]
    fn a_request_with_many_stuck_tasks_leaves_threads_for_others() {
        let (background, gate) = (Background::start("test", 4).unwrap(), Arc::new(Mutex::new(())));
        let (_closed, (started, starts)) = (gate.lock(), mpsc::channel());
        for request in [1, 1, 1, 1, 1, 2] {
            let (gate, started) = (gate.clone(), started.clone());
            background.run(RequestKey(request), move || {
                _ = started.send(request);
                drop(gate.lock());
                ControlFlow::Break(())
            });
        }
        assert_eq!([(); 2].map(|()| starts.recv_timeout(PATIENCE).unwrap()).iter().sum::<u64>(), 3);
    }

    #[test]
    fn a_task_that_never_ends_takes_turns_with_another_request() {
        let (background, (done, wait)) = (Background::start("test", 1).unwrap(), mpsc::channel());
        background.run(RequestKey(1), || ControlFlow::Continue(()));
        background.run(RequestKey(2), move || {
            done.send(()).unwrap();
            ControlFlow::Break(())
        });
        wait.recv_timeout(PATIENCE).unwrap();
    }
}
