//! The one binary: its command line, and what each command needs from its process.

mod client;
mod doctor;
mod flags;
mod hub;
mod process;
mod router;
mod serve;
mod worker;

use std::process::ExitCode;

use anyhow::Result;
use baton_wire::{Telemetry, TelemetryArgs};
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};
use tokio_util::sync::CancellationToken;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Serves language models, with prompts and answers computed on separate workers
#[derive(Parser)]
#[command(name = "baton", version, after_help = "Every flag is also a variable: --kv-tokens is BATON_KV_TOKENS.")]
enum Cli {
    /// Run a router and its workers on this machine, with no etcd
    Serve(Box<serve::ServeArgs>),
    /// Run a router, which takes requests and finds its workers in etcd
    Router(Box<router::RouterCommand>),
    /// Run a worker, which holds a model and registers in etcd
    Worker(Box<worker::WorkerCommand>),
    /// Talk to a served model in the terminal
    Chat(client::chat::ChatArgs),
    /// Show a router's workers
    Status(client::status::StatusArgs),
    /// Check this machine, etcd and the transfer path from each worker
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
    },
}

fn command() -> clap::Command {
    flags::with_variables(Cli::command())
}

fn main() -> ExitCode {
    let given = command().get_matches();
    let cli = Cli::from_arg_matches(&given).unwrap_or_else(|error| error.exit());
    let is_child = matches!(&cli, Cli::Worker(worker) if worker.parent.is_some());
    let outcome = tokio::runtime::Runtime::new().map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(run(cli, given.subcommand().expect("one is required").1));
        // A read of the terminal, or a wait for a file lock, cannot be interrupted.
        runtime.shutdown_background();
        outcome
    });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let line = format!("{error:#}").replace('\n', " ");
    if is_child {
        serve::child::report_failure(&line);
    } else {
        eprintln!("error: {line}");
    }
    ExitCode::FAILURE
}

async fn run(cli: Cli, given: &ArgMatches) -> Result<()> {
    match cli {
        Cli::Serve(args) => {
            let (_telemetry, stop) = become_server(args.telemetry(), "baton-router")?;
            serve::run(*args, given, stop).await
        }
        Cli::Router(args) => {
            let (_telemetry, stop) = become_server(&args.telemetry, "baton-router")?;
            router::run(*args, stop).await
        }
        Cli::Worker(args) => {
            let (_telemetry, stop) = become_server(&args.telemetry, "baton-worker")?;
            worker::run(*args, stop).await
        }
        Cli::Chat(args) => client::chat::run(args).await,
        Cli::Status(args) => client::status::run(args).await,
        Cli::Doctor(args) => doctor::run(*args).await,
        Cli::Bench(args) => {
            process::raise_open_file_limit();
            baton_bench::run(*args).await
        }
        Cli::Plan(args) => baton_bench::plan::plan(*args).await,
        Cli::Rank { parent } => {
            serve::child::end_with(parent)?;
            // A service manager signals every process at once, but ranks must outlast their worker's drain.
            let _ignored = process::stop_on_signal()?;
            baton_worker::run_rank()
        }
        Cli::Download(args) => hub::download(args).await,
    }
}

fn become_server(telemetry: &TelemetryArgs, service: &'static str) -> Result<(Telemetry, CancellationToken)> {
    let telemetry = Telemetry::start(telemetry, service)?;
    process::raise_open_file_limit();
    Ok((telemetry, process::stop_on_signal()?))
}
