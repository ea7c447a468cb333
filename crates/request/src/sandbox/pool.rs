//! A pool of children that are started when needed and used again, and the order in which tasks get them.
//!
//! Nobody knows beforehand which task is costly, so each starts as a brief one. If it goes on, it needs one of the long
//! slots, which are half as many as the children. If none is free, it is stopped, and starts again when one is. Costly
//! tasks thus never hold every child for longer than [`BRIEF`].

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use baton_protocol::Tenant;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::args::SandboxArgs;
use super::child::STACK_BYTES;
use super::process::{ChildProcess, TaskFailure, TaskLimits};
use super::task::{EncodedTask, SandboxTask, TaskKind};
use crate::error::{ApiError, ErrorKind};
use crate::fair_semaphore::{FairPermit, FairSemaphore};
use crate::memory::MemoryBudget;
use crate::model::ResolvedModel;

/// A task is brief until it has used this much processor time. It gets this much even after a hang-up, since replacing
/// its child would cost more.
const BRIEF: Duration = Duration::from_millis(200);
/// Every chat passes through here, so as many may wait as there may be connections.
const MAX_WAITING: usize = 16_384;
/// A task pays only for the memory that it takes beyond this, so an ordinary one runs even while the budget is short.
const UNPAID_BYTES: usize = 16 << 20;
/// A child never unloads a model, so it is replaced when it has this many.
const MAX_MODELS: usize = 16;

/// Counts tasks by their kind and outcome.
pub type TaskCounts = Family<[(&'static str, &'static str); 2], Counter>;

pub struct SandboxCall {
    pub task: EncodedTask,
    pub tenant: Tenant,
    pub model: Arc<ResolvedModel>,
    /// The source of the chat template that takes the place of the model's own.
    pub template: Option<Arc<str>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChildKind {
    WithTokenizer,
    WithoutTokenizer,
}

pub struct ChildPool {
    args: SandboxArgs,
    kind: ChildKind,
    /// A child is started only under one of these permits and while none is idle, so there are never more children than
    /// permits.
    slots: FairSemaphore,
    long_slots: FairSemaphore,
    /// The most recently used child is last.
    idle: Mutex<Vec<(LoadedChild, Instant)>>,
    memory: Arc<MemoryBudget>,
    counts: TaskCounts,
}

struct LoadedChild {
    process: ChildProcess,
    models: Vec<u64>,
}

impl ChildPool {
    pub fn start(args: SandboxArgs, kind: ChildKind, memory: Arc<MemoryBudget>, counts: TaskCounts) -> Arc<Self> {
        let [slots, long_slots] =
            [args.processes, args.processes / 2].map(|count| FairSemaphore::new(count, MAX_WAITING));
        let pool = Arc::new(Self { args, kind, slots, long_slots, idle: Mutex::default(), memory, counts });
        // Loading a tokenizer takes up to a second, so the children that have one are kept longer.
        let max_idle = Duration::from_secs(if kind == ChildKind::WithTokenizer { 300 } else { 30 });
        tokio::spawn(end_idle_children(Arc::downgrade(&pool), max_idle));
        pool
    }

    pub async fn run(self: &Arc<Self>, call: SandboxCall) -> Result<Vec<u8>, ApiError> {
        let call = Arc::new(call);
        // A text comes to the sandbox only if it is huge, so its task is known to be long, as a video's is.
        let (mut is_long, mut has_lost_child) = (matches!(call.task.kind, TaskKind::Text | TaskKind::Video), false);
        loop {
            let long_slot = if is_long { Some(self.long_slots.take(&call.tenant).await?) } else { None };
            let slot = self.slots.take(&call.tenant).await?;
            // The attempt outlives a hang-up, so that it can leave its child fit for the next task.
            let (sender, outcome) = oneshot::channel();
            let (pool, shared) = (self.clone(), call.clone());
            tokio::spawn(async move {
                let outcome = pool.attempt(&shared, long_slot, || sender.is_closed()).await;
                pool.count(&shared, &outcome);
                drop(slot);
                let _ = sender.send(outcome);
            });
            match outcome.await.unwrap_or(Err(TaskFailure::Panicked)) {
                Ok(reply) => return Ok(reply),
                Err(TaskFailure::Postponed) => is_long = true,
                Err(TaskFailure::Lost(error)) if !has_lost_child => {
                    tracing::warn!(%error, "a child process for preparing requests failed; trying a new one");
                    // Whatever ended this child has probably ended the idle ones too.
                    self.idle.lock().clear();
                    has_lost_child = true;
                }
                Err(failure) => return Err(self.refusal(&call.task, failure)),
            }
        }
    }

    async fn attempt(
        self: &Arc<Self>,
        call: &Arc<SandboxCall>,
        mut long_slot: Option<FairPermit>,
        is_abandoned: impl Fn() -> bool,
    ) -> Result<Vec<u8>, TaskFailure> {
        let mut child = self.child_for(call).await?;
        // This is a charge of its own, because the child's memory is freed at another time than the request's.
        let memory = self.memory.open(call.tenant.clone());
        let watch = |processor_time, bytes| {
            memory.add((bytes as usize).saturating_sub(UNPAID_BYTES + memory.held())).map_err(TaskFailure::Unpaid)?;
            if processor_time < BRIEF {
                return Ok(());
            }
            if long_slot.is_none() {
                self.start_spare(call);
                long_slot = self.long_slots.try_take(&call.tenant);
            }
            match long_slot {
                _ if is_abandoned() => Err(TaskFailure::Abandoned),
                None => Err(TaskFailure::Postponed),
                Some(_) => Ok(()),
            }
        };
        let reply = child.process.ask(&call.task.frames, self.limits(&call.task), watch).await?;
        self.put_back(child);
        Ok(reply)
    }

    async fn child_for(&self, call: &SandboxCall) -> io::Result<LoadedChild> {
        let (text, info) = (&call.model.text, &call.model.info);
        let idle = {
            let mut idle = self.idle.lock();
            let prepared = idle.iter().rposition(|(child, _)| child.models.contains(&text.id));
            prepared.map(|at| idle.remove(at)).or_else(|| idle.pop())
        };
        let mut child = match idle {
            Some((child, _)) => child,
            None => LoadedChild { process: ChildProcess::start(&self.args.child_arguments)?, models: Vec::new() },
        };
        if !child.models.contains(&text.id) {
            let has_tokenizer = self.kind == ChildKind::WithTokenizer;
            let files = text.files.files().filter(|(name, _)| has_tokenizer || *name != "tokenizer.json");
            let (files, mut frames): (Vec<_>, Vec<_>) = files.map(|(name, bytes)| (name.to_owned(), bytes)).unzip();
            let (vocab_size, eos_ids) = (info.vocab_size as usize, info.eos_ids.clone());
            let template = call.template.as_deref().map(String::from);
            let task = SandboxTask::Load { model: text.id, files, template, vocab_size, eos_ids }.to_json();
            frames.insert(0, &task);
            child.process.load(&frames).await?;
            child.models.push(text.id);
        }
        Ok(child)
    }

    fn put_back(&self, child: LoadedChild) {
        // A child that has kept much memory is dropped, since that memory would count against the next task.
        if child.process.kept_bytes() < (self.args.memory_mib << 20) / 2 && child.models.len() < MAX_MODELS {
            self.idle.lock().push((child, Instant::now()));
        }
    }

    /// Starts another child, because a long task keeps its child or gets it killed, and others should not then wait for
    /// a new one to load.
    fn start_spare(self: &Arc<Self>, call: &Arc<SandboxCall>) {
        let (pool, call) = (self.clone(), call.clone());
        tokio::spawn(async move {
            let Some(_slot) = pool.slots.try_take(&call.tenant) else { return };
            if let Ok(child) = pool.child_for(&call).await {
                pool.put_back(child);
            }
        });
    }

    fn limits(&self, task: &EncodedTask) -> TaskLimits {
        let processor_time = Duration::from_millis(self.args.cpu_ms) * task.shares * task.kind.patience();
        TaskLimits { processor_time, bytes: (self.args.memory_mib << 20) * u64::from(task.shares) }
    }

    fn count(&self, call: &SandboxCall, outcome: &Result<Vec<u8>, TaskFailure>) {
        let outcome = match outcome {
            Ok(_) => "done",
            Err(TaskFailure::OutOfTime | TaskFailure::OutOfMemory | TaskFailure::Aborted | TaskFailure::Panicked) => {
                "too_costly"
            }
            Err(TaskFailure::Unpaid(_)) => "out_of_budget",
            Err(TaskFailure::Abandoned) => "abandoned",
            Err(TaskFailure::Postponed) => "postponed",
            Err(TaskFailure::Lost(_)) => "lost",
        };
        self.counts.get_or_create(&[("task", call.task.kind.label()), ("outcome", outcome)]).inc();
    }

    fn refusal(&self, task: &EncodedTask, failure: TaskFailure) -> ApiError {
        let (work, TaskLimits { processor_time, bytes }) = (task.kind.description(), self.limits(task));
        let memory = format!("{} MiB of memory (--sandbox-memory-mib)", bytes >> 20);
        let excess = match failure {
            TaskFailure::OutOfTime => {
                format!("takes more than {processor_time:?} of processor time (--sandbox-cpu-ms)")
            }
            TaskFailure::OutOfMemory => format!("takes more than {memory}"),
            TaskFailure::Aborted => {
                format!("overflows a stack of {} MiB, or takes more than {memory}", STACK_BYTES >> 20)
            }
            TaskFailure::Unpaid(shortage) => return shortage.into(),
            TaskFailure::Lost(error) => {
                return ApiError::new(ErrorKind::Unavailable, format_args!("the process for {work} failed: {error}"));
            }
            TaskFailure::Panicked | TaskFailure::Abandoned | TaskFailure::Postponed => "failed".into(),
        };
        ApiError::new(ErrorKind::Invalid, format_args!("{work} {excess}"))
    }
}

async fn end_idle_children(pool: Weak<ChildPool>, max_idle: Duration) {
    loop {
        sleep(max_idle / 4).await;
        let Some(pool) = pool.upgrade() else { return };
        pool.idle.lock().retain(|(_, since)| since.elapsed() < max_idle);
    }
}
