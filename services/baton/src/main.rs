//! The one binary: its command line, and what each command needs from its process.

mod client;
mod doctor;
mod flags;
mod hub;
mod process;
mod router;
mod serve;
mod worker;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use baton_wire::{Telemetry, TelemetryArgs};
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};

use crate::flags::Strays;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Serves language models, with prompts and answers computed on separate workers
#[derive(Parser)]
#[command(name = "baton", version, after_help = "Every flag is also a variable: --kv-tokens is BATON_KV_TOKENS.")]
enum Cli {
    /// Run a router and its workers on this machine, with no etcd
    Serve(Box<serve::ServeArgs>),
    /// Run a router, which takes requests and finds its workers in etcd, or drives vLLM and SGLang
    Router(Box<router::RouterCommand>),
    /// Run a worker, which holds a model and registers in etcd
    Worker(Box<worker::WorkerCommand>),
    /// Talk to a served model in the terminal
    Chat(client::chat::ChatArgs),
    /// Run a file of requests in OpenAI's batch format
    Batch(Box<client::batch::BatchArgs>),
    /// Show a router's workers
    Status(client::status::StatusArgs),
    /// Show a model's versions, give a canary its share, promote it or roll it back
    Rollout(client::rollout::RolloutArgs),
    /// Check this machine, etcd, the transfer path from each worker, and whether a model loads
    Doctor(Box<doctor::DoctorArgs>),
    /// Measure any OpenAI-compatible server under load
    Bench(Box<baton_bench::BenchArgs>),
    /// Work out how many workers of each role a load needs
    Plan(Box<baton_bench::plan::PlanArgs>),
    /// Fetch a model from the hub unless it is cached, and print its folder
    Download(hub::DownloadArgs),
    /// One process of a worker with --tp or --pp
    #[command(hide = true)]
    Rank {
        /// The process id of that worker
        #[arg(long, hide = true)]
        parent: i32,
        #[command(flatten)]
        telemetry: TelemetryArgs,
    },
    /// The process in which a worker tests its GPU's kernels
    #[command(hide = true, name = baton_cuda::CHILD_COMMAND)]
    SelfTest,
    /// A process in which a router does work of unknown cost
    #[command(hide = true, name = baton_router::CHILD_COMMAND)]
    Sandbox,
}

impl Cli {
    /// Whether another process of Baton started this one.
    fn is_child(&self) -> bool {
        matches!(self, Self::Rank { .. })
            || matches!(self, Self::Worker(worker) if worker.parent.or(worker.rank_of).is_some())
    }
}

fn command() -> clap::Command {
    flags::with_variables(flags::with_config(Cli::command()))
}

fn main() -> ExitCode {
    let (given, harmless) = flags::parse(command());
    let cli = Cli::from_arg_matches(&given).unwrap_or_else(|error| error.exit());
    match cli {
        Cli::SelfTest => baton_engine::run_gpu_self_test(),
        Cli::Sandbox => baton_router::run_child(),
        // The allocator keeps huge pages out of its heap by turning them off for the whole process, but weights and KV
        // pages need them. A kernel that refuses only makes the worker slower.
        Cli::Worker(_) | Cli::Rank { .. } => _ = rustix::thread::disable_transparent_huge_pages(false),
        _ => {}
    }
    let is_supervised = matches!(&cli, Cli::Worker(worker) if worker.parent.is_some());
    let (name, given) = given.subcommand().expect("one is required");
    let outcome = tokio::runtime::Runtime::new().map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(run(cli, name, given, &harmless));
        // A read of the terminal, or a wait for a file lock, cannot be interrupted.
        runtime.shutdown_background();
        outcome
    });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let line = format!("{error:#}").replace('\n', " ");
    if is_supervised {
        serve::child::report_failure(&line);
    } else {
        eprintln!("error: {line}");
    }
    ExitCode::FAILURE
}

async fn run(cli: Cli, name: &str, given: &ArgMatches, harmless: &[String]) -> Result<()> {
    let _telemetry = match &cli {
        Cli::Serve(args) => Some(Telemetry::start(args.telemetry(), "baton-router")?),
        Cli::Router(args) => Some(Telemetry::start(&args.telemetry, "baton-router")?),
        Cli::Worker(args) => Some(Telemetry::start(&args.telemetry, "baton-worker")?),
        Cli::Batch(args) => Some(Telemetry::start(&args.telemetry, "baton-router")?),
        Cli::Rank { telemetry, .. } => Some(Telemetry::start(telemetry, "baton-worker")?),
        _ => None,
    };
    // A child's parent has the same environment, and has reported on it already.
    if !cli.is_child() {
        report_strays(name);
    }
    flags::report_harmless(harmless);
    process::raise_open_file_limit();
    match cli {
        Cli::Serve(args) => serve::run(*args, &command(), given, None, process::stop_on_signal()?).await,
        Cli::Router(args) => router::run(*args, process::stop_on_signal()?).await,
        Cli::Worker(args) => worker::run(*args, process::stop_on_signal()?).await,
        Cli::Chat(args) => client::chat::run(args).await,
        Cli::Batch(args) => client::batch::run(*args, &command(), given, process::stop_on_signal()?).await,
        Cli::Status(args) => client::status::run(args).await,
        Cli::Rollout(args) => client::rollout::run(args).await,
        Cli::Doctor(args) => doctor::run(*args).await,
        Cli::Bench(args) => baton_bench::run(*args).await,
        Cli::Plan(args) => baton_bench::plan::plan(*args).await,
        Cli::Rank { parent, .. } => {
            serve::child::end_with(parent)?;
            // A service manager signals every process at once, but ranks must outlast their worker's drain.
            let _ignored = process::stop_on_signal()?;
            baton_worker::run_rank()
        }
        Cli::Download(args) => hub::download(args).await,
        Cli::SelfTest | Cli::Sandbox => unreachable!("it needs no runtime, and has run"),
    }
}

fn report_strays(running: &str) {
    let text = |text: OsString| text.to_string_lossy().into_owned();
    let strays = Strays::find(&command(), running, std::env::vars_os().map(|(name, value)| (text(name), text(value))));
    strays.unknown.into_iter().for_each(process::warn);
    if !strays.elsewhere.is_empty() {
        tracing::info!("`baton {running}` does not read {}", strays.elsewhere.join(", "));
    }
}
