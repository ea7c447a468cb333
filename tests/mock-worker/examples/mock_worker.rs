//! A worker that answers at once, to measure the router alone.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use baton_mock_worker::{Controls, Mock, worker_info};
use baton_text::TextFiles;
use baton_wire::internal::Role;
use baton_wire::{Etcd, EtcdArgs, Security};
use clap::Parser;
use tokio::net::TcpListener;

/// Registers in etcd as a worker, and answers every request with `max_tokens` made-up tokens
#[derive(Parser)]
struct Args {
    /// A model folder; only its tokenizer and chat template are read
    folder: PathBuf,
    #[arg(long, default_value = "both")]
    role: Role,
    #[arg(long, default_value = "mock")]
    served_model_name: String,
    /// The time between two tokens of a stream
    #[arg(long, default_value_t = 0)]
    token_gap_ms: u64,
    #[command(flatten)]
    etcd: EtcdArgs,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let mut info = worker_info(&args.served_model_name, args.role);
    info.address = listener.local_addr()?.to_string();
    let _registration = Etcd::new(&args.etcd)?.context("--etcd is required")?.register(&info, || ());
    let controls = Controls { pace: Duration::from_millis(args.token_gap_ms), ..Controls::default() };
    Ok(Mock::new(info, TextFiles::read(&args.folder)?, controls).serve(listener, Security::default()).await?)
}
