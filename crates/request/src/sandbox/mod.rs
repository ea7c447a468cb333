//! Work whose cost cannot be known beforehand runs in child processes. There it has limits on processor time and
//! memory, a hang-up stops it, and its death kills nothing else.
//!
//! `task` is what the two sides say to each other, and `child` is the child's side. `process` runs one task in one
//! child under its limits, `pool` decides which task gets a child, and `memo` remembers results. `video` and
//! `audio` are a child's tasks that run a program in turn, through `ffmpeg`.

mod args;
mod audio;
mod child;
mod ffmpeg;
mod memo;
mod pool;
mod process;
mod task;
mod video;

use std::sync::Arc;

pub use args::{CHILD_COMMAND, SandboxArgs};
pub use child::run_child;
pub use ffmpeg::ffmpeg_version;
pub use memo::Memo;
pub use pool::SandboxCall;
use pool::{ChildKind, ChildPool, TaskCounts};
use prometheus_client::registry::Registry;
use task::TaskKind;
pub use task::{
    ChatTask, DecodedFile, DecodedVideo, EncodedTask, RenderedChat, SandboxTask, TextEncoding, VideoTask, read_reply,
};

use crate::error::ApiError;
use crate::memory::MemoryBudget;

/// Each kind of task has children of its own, so that no grammar or image delays a chat.
pub struct Sandbox {
    templates: Arc<ChildPool>,
    grammars: Arc<ChildPool>,
    images: Arc<ChildPool>,
    recordings: Arc<ChildPool>,
    counts: TaskCounts,
}

impl Sandbox {
    /// Starts no process yet. Each child is started by the first task that needs it.
    pub fn new(args: &SandboxArgs, memory: &Arc<MemoryBudget>) -> Self {
        let counts = TaskCounts::default();
        let pool = |kind| ChildPool::start(args.clone(), kind, memory.clone(), counts.clone());
        Self {
            templates: pool(ChildKind::WithoutTokenizer),
            grammars: pool(ChildKind::WithTokenizer),
            images: pool(ChildKind::WithoutTokenizer),
            recordings: pool(ChildKind::WithoutTokenizer),
            counts,
        }
    }

    pub fn register(&self, registry: &mut Registry) {
        registry.register("sandbox_tasks", "Tasks given to child processes, by kind and outcome", self.counts.clone());
    }

    /// Returns the bytes that [`read_reply`] takes. A task that costs too much is refused as invalid, naming no field.
    pub async fn run(&self, call: SandboxCall) -> Result<Vec<u8>, ApiError> {
        let pool = match call.task.kind {
            TaskKind::Template => &self.templates,
            TaskKind::Grammar | TaskKind::Text => &self.grammars,
            TaskKind::Image => &self.images,
            TaskKind::Video | TaskKind::Audio => &self.recordings,
        };
        pool.run(call).await
    }
}
