//! The flags that limit the sandbox's child processes.

use clap::builder::RangedU64ValueParser;

/// The hidden subcommand of `baton` that calls [`run_child`](crate::run_child).
pub const CHILD_COMMAND: &str = "sandbox";

/// The limits of the child processes that render templates, compile grammars, decode media and tokenize huge texts.
#[derive(Clone, Debug, clap::Args)]
pub struct SandboxArgs {
    /// Most child processes for each of chat templates, grammars, images, and video with audio; they are started when needed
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
    /// The arguments with which this program becomes a child. A test program needs other ones than `baton` does.
    #[arg(skip = vec![CHILD_COMMAND.to_owned()])]
    pub child_arguments: Vec<String>,
}
