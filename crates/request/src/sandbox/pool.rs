//! Children that are started when needed and used again, and the order in which tasks get them.
//!
//! Nobody knows beforehand which task is costly, so each starts as a brief one. If it goes on, it needs one of the long
//! lanes, which are half of all. If none is free, it is stopped, and starts again when one is. Costly tasks thus never
//! hold every child for longer than [`BRIEF`].

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use baton_protocol::Tenant;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::SandboxArgs;
use super::child::STACK_BYTES;
use super::process::{Failure, Limits, Process};
use super::task::{self, Question, Task};
use crate::cluster::ServedModel;
use crate::front::{ApiError, Kind, Lane, Lanes};
use crate::memory::Budget;

/// In processor time. A hang-up also lets a task have this much, since replacing its child would cost more.
const BRIEF: Duration = Duration::from_millis(200);
/// Every chat passes through here, so this is as many as there may be connections.
const MAX_WAITING: usize = 16_384;
/// A task pays for what it takes beyond this, so an ordinary one runs even while the budget is short.
const UNPAID_BYTES: usize = 16 << 20;
/// A child never unloads a model. It is replaced when it has this many.
const MAX_MODELS: usize = 16;

/// By kind of task and outcome.
pub type TaskCounts = Family<[(&'static str, &'static str); 2], Counter>;

pub struct Job {
    pub question: Question,
    pub tenant: Tenant,
    pub model: ServedModel,
    /// The source of the chat template that takes the place of the model's own.
    pub template: Option<Arc<str>>,
}

pub struct Pool {
    args: SandboxArgs,
    with_tokenizer: bool,
    /// A child is started only under a lane and while none is idle, so there are never more children than lanes.
    lanes: Lanes,
    long_lanes: Lanes,
    /// The most recently used is last.
    idle: Mutex<Vec<(Child, Instant)>>,
    memory: Arc<Budget>,
    counts: TaskCounts,
}

struct Child {
    process: Process,
    models: Vec<u64>,
}

impl Pool {
    pub fn start(
        args: SandboxArgs,
        with_tokenizer: bool,
        max_idle: Duration,
        memory: Arc<Budget>,
        counts: TaskCounts,
    ) -> Arc<Self> {
        let [lanes, long_lanes] = [args.processes, args.processes / 2].map(|count| Lanes::new(count, MAX_WAITING));
        let pool = Arc::new(Self { args, with_tokenizer, lanes, long_lanes, idle: Mutex::default(), memory, counts });
        tokio::spawn(end_idle_children(Arc::downgrade(&pool), max_idle));
        pool
    }

    pub async fn run(self: &Arc<Self>, job: Job) -> Result<Vec<u8>, ApiError> {
        let job = Arc::new(job);
        // Only huge texts are sent here.
        let (mut is_long, mut has_lost_child) = (job.question.kind == task::Kind::Text, false);
        loop {
            let long_lane = if is_long { Some(self.long_lanes.take(&job.tenant).await?) } else { None };
            let lane = self.lanes.take(&job.tenant).await?;
            // The attempt outlives a hang-up, so that it can leave its child fit for the next task.
            let (sender, outcome) = oneshot::channel();
            let (pool, shared) = (self.clone(), job.clone());
            tokio::spawn(async move {
                let outcome = pool.attempt(&shared, long_lane, || sender.is_closed()).await;
                pool.count(&shared, &outcome);
                drop(lane);
                let _ = sender.send(outcome);
            });
            match outcome.await.unwrap_or(Err(Failure::Panicked)) {
                Ok(reply) => return Ok(reply),
                Err(Failure::Postponed) => is_long = true,
                Err(Failure::Lost(error)) if !has_lost_child => {
                    tracing::warn!(%error, "a child process for preparing requests failed; trying a new one");
                    // Whatever ended it has probably ended the others.
                    self.idle.lock().clear();
                    has_lost_child = true;
                }
                Err(failure) => return Err(self.refusal(&job.question, failure)),
            }
        }
    }

    async fn attempt(
        self: &Arc<Self>,
        job: &Arc<Job>,
        mut long_lane: Option<Lane>,
        is_abandoned: impl Fn() -> bool,
    ) -> Result<Vec<u8>, Failure> {
        let mut child = self.child_for(job).await?;
        // Not the request's own charge, since this memory is freed at another time than the request's.
        let memory = self.memory.open(job.tenant.clone());
        let watch = |processor_time, bytes| {
            memory.add((bytes as usize).saturating_sub(UNPAID_BYTES + memory.held())).map_err(Failure::Unpaid)?;
            if processor_time < BRIEF {
                return Ok(());
            }
            if long_lane.is_none() {
                self.start_spare(job);
                long_lane = self.long_lanes.try_take(&job.tenant);
            }
            match long_lane {
                _ if is_abandoned() => Err(Failure::Abandoned),
                None => Err(Failure::Postponed),
                Some(_) => Ok(()),
            }
        };
        let reply = child.process.ask(&job.question.frames, self.limits(job.question.shares), watch).await?;
        self.put_back(child);
        Ok(reply)
    }

    async fn child_for(&self, job: &Job) -> io::Result<Child> {
        let (text, info) = (job.model.text(), job.model.info());
        let idle = {
            let mut idle = self.idle.lock();
            let prepared = idle.iter().rposition(|(child, _)| child.models.contains(&text.id));
            prepared.map(|at| idle.remove(at)).or_else(|| idle.pop())
        };
        let mut child = match idle {
            Some((child, _)) => child,
            None => Child { process: Process::start(&self.args.child_arguments)?, models: Vec::new() },
        };
        if !child.models.contains(&text.id) {
            let files = text.files.files().filter(|(name, _)| self.with_tokenizer || *name != "tokenizer.json");
            let (files, mut frames): (Vec<_>, Vec<_>) = files.map(|(name, bytes)| (name.to_owned(), bytes)).unzip();
            let (vocab_size, eos_ids) = (info.vocab_size as usize, info.eos_ids.clone());
            let template = job.template.as_deref().map(String::from);
            let task = Task::Load { model: text.id, files, template, vocab_size, eos_ids }.to_json();
            frames.insert(0, &task);
            child.process.load(&frames).await?;
            child.models.push(text.id);
        }
        Ok(child)
    }

    fn put_back(&self, child: Child) {
        // What it has kept would count against the next task.
        if child.process.kept_bytes() < self.limits(1).bytes / 2 && child.models.len() < MAX_MODELS {
            self.idle.lock().push((child, Instant::now()));
        }
    }

    /// A long task keeps its child or gets it killed. Others should not then have to wait for a new one to load.
    fn start_spare(self: &Arc<Self>, job: &Arc<Job>) {
        let (pool, job) = (self.clone(), job.clone());
        tokio::spawn(async move {
            let Some(_lane) = pool.lanes.try_take(&job.tenant) else { return };
            if let Ok(child) = pool.child_for(&job).await {
                pool.put_back(child);
            }
        });
    }

    fn limits(&self, shares: u32) -> Limits {
        let processor_time = Duration::from_millis(self.args.cpu_ms) * shares;
        Limits { processor_time, bytes: (self.args.memory_mib << 20) * u64::from(shares) }
    }

    fn count(&self, job: &Job, outcome: &Result<Vec<u8>, Failure>) {
        let outcome = match outcome {
            Ok(_) => "done",
            Err(Failure::OutOfTime | Failure::OutOfMemory | Failure::Aborted | Failure::Panicked) => "too_costly",
            Err(Failure::Unpaid(_)) => "out_of_budget",
            Err(Failure::Abandoned) => "abandoned",
            Err(Failure::Postponed) => "postponed",
            Err(Failure::Lost(_)) => "lost",
        };
        self.counts.get_or_create(&[("task", job.question.kind.names().0), ("outcome", outcome)]).inc();
    }

    fn refusal(&self, question: &Question, failure: Failure) -> ApiError {
        let (work, Limits { processor_time, bytes }) = (question.kind.names().1, self.limits(question.shares));
        let memory = format!("{} MiB of memory (--sandbox-memory-mib)", bytes >> 20);
        let excess = match failure {
            Failure::OutOfTime => format!("takes more than {processor_time:?} of processor time (--sandbox-cpu-ms)"),
            Failure::OutOfMemory => format!("takes more than {memory}"),
            Failure::Aborted => format!("overflows a stack of {} MiB, or takes more than {memory}", STACK_BYTES >> 20),
            Failure::Unpaid(shortage) => return shortage.into(),
            Failure::Lost(error) => {
                return ApiError::new(Kind::Unavailable, format_args!("the process for {work} failed: {error}"));
            }
            Failure::Panicked | Failure::Abandoned | Failure::Postponed => "failed".into(),
        };
        ApiError::new(Kind::Invalid, format_args!("{work} {excess}"))
    }
}

async fn end_idle_children(pool: Weak<Pool>, max_idle: Duration) {
    loop {
        sleep(max_idle / 4).await;
        let Some(pool) = pool.upgrade() else { return };
        pool.idle.lock().retain(|(_, since)| since.elapsed() < max_idle);
    }
}
