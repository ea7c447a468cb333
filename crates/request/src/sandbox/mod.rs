//! Work whose cost cannot be known beforehand runs in child processes. There it has limits on processor time and
//! memory, a hang-up stops it, and its death kills nothing else.
//!
//! `task` is what the two sides say to each other, and `child` is the far side. `process` runs one task in one child
//! under its limits, and `pool` decides which task gets a child.

mod child;
mod memo;
mod pool;
mod process;
mod task;

use std::sync::Arc;
use std::time::Duration;

pub use child::run_child;
use clap::builder::RangedU64ValueParser;
pub use memo::Memo;
pub use pool::Job;
use pool::{Pool, TaskCounts};
pub use task::{ChatTask, Encoding, Question, RenderedChat, Task, read_reply};

use crate::cluster::Cluster;
use crate::front::ApiError;
use crate::memory::Budget;

/// The hidden command of the one binary that calls [`run_child`].
pub const CHILD_COMMAND: &str = "sandbox";

/// The limits of the child processes that render templates, compile grammars, decode images and tokenize huge texts.
#[derive(Clone, Debug, clap::Args)]
pub struct SandboxArgs {
    /// Most child processes for each of chat templates, grammars and images; they are started when needed
    #[arg(long = "sandbox-processes", env = "BATON_SANDBOX_PROCESSES", default_value_t = 4, value_name = "N",
          value_parser = RangedU64ValueParser::<usize>::new().range(2..=256))]
    pub processes: usize,
    /// Processor time that one grammar or one rendering of a chat template may take
    #[arg(long = "sandbox-cpu-ms", env = "BATON_SANDBOX_CPU_MS", default_value_t = 5000, value_name = "MS",
          value_parser = RangedU64ValueParser::<u64>::new().range(100..=60_000))]
    pub cpu_ms: u64,
    /// Memory that one grammar or one rendering of a chat template may take
    #[arg(long = "sandbox-memory-mib", env = "BATON_SANDBOX_MEMORY_MIB", default_value_t = 256, value_name = "MIB",
          value_parser = RangedU64ValueParser::<u64>::new().range(32..=1 << 16))]
    pub memory_mib: u64,
    /// The arguments with which this program becomes a child. A test program has others than `baton`.
    #[arg(skip = vec![CHILD_COMMAND.to_owned()])]
    pub child_arguments: Vec<String>,
}

/// Each kind of task has children of its own, so that no grammar or image delays a chat.
pub struct Sandbox {
    templates: Arc<Pool>,
    /// Only these children load a tokenizer, which takes up to a second. So they are kept longer.
    grammars: Arc<Pool>,
    images: Arc<Pool>,
}

impl Sandbox {
    /// Starts no process yet.
    pub fn new(args: &SandboxArgs, memory: &Arc<Budget>, cluster: &Cluster) -> Self {
        let counts = TaskCounts::default();
        cluster.register_metrics(|registry| {
            registry.register("sandbox_tasks", "Tasks given to child processes, by kind and outcome", counts.clone())
        });
        let pool = |with_tokenizer, idle_seconds| {
            Pool::start(args.clone(), with_tokenizer, Duration::from_secs(idle_seconds), memory.clone(), counts.clone())
        };
        Self { templates: pool(false, 30), grammars: pool(true, 300), images: pool(false, 30) }
    }

    /// Returns what [`read_reply`] reads. A job that costs too much is refused as invalid, with no field named.
    pub async fn run(&self, job: Job) -> Result<Vec<u8>, ApiError> {
        let pool = match job.question.kind {
            task::Kind::Template => &self.templates,
            task::Kind::Grammar | task::Kind::Text => &self.grammars,
            task::Kind::Image => &self.images,
        };
        pool.run(job).await
    }
}
