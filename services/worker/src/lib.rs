//! A worker: the I/O around the core in `baton-sched`.
//!
//! One thread, `engine`, owns the core and runs the model; see `engine_loop.rs`. Everything else, such as the gRPC service
//! in `service.rs`, sends that thread an `EngineMessage`.

mod abort_relay;
mod adapter_folder;
mod adapters;
mod admin;
mod args;
mod attention_ranks;
mod background;
mod encoder_service;
mod encoders;
mod engine_loop;
mod grammar;
mod group;
mod held_weights;
mod host_tier;
mod images;
mod inbox;
mod known_peers;
mod lru;
mod machine;
mod mask_deadline;
mod metrics;
mod peers;
mod ports;
mod probe;
mod service;
mod serving;
mod setup;
mod shape;
mod slicing;
mod speculate;
mod status;
mod traces;
mod training;
mod transfers;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use baton_wire::Probes;
use tokio_util::sync::CancellationToken;

pub use args::{EngineArgs, ModelFolders, WorkerArgs};
pub use attention_ranks::run_attention_rank;
pub use baton_engine::host_memory_bytes;
pub use group::run_rank;
pub use held_weights::HeldWeights;
pub use machine::{advertised, cores};
pub use serving::ClusterAccess;
pub use setup::{chat_warnings, read_generation};
pub use shape::ShapeFlags;

use status::WorkerStatus;

/// Loads the model and serves until `stop`, then drains. `on_ready` gets the addresses that routers should use,
/// which are several only with `--dp-attention`, and the worker's health.
pub async fn run(
    args: WorkerArgs,
    folders: ModelFolders,
    access: ClusterAccess,
    on_ready: impl FnOnce(&[SocketAddr], Arc<dyn Probes>),
    stop: CancellationToken,
) -> Result<()> {
    let (args, secret) = (args.for_its_role()?, access.secret.clone());
    args.engine.shape()?;
    let open_group = args.group_hosts > 1 && secret.is_empty() && !args.host.is_loopback();
    anyhow::ensure!(!open_group, "--group-hosts needs --cluster-secret, which is what admits a host to the group");
    if args.engine.weights_spool.is_some() {
        let is_open = secret.is_empty() && !args.host.is_loopback();
        anyhow::ensure!(!is_open, "--weights-spool needs --cluster-secret, or anyone could fetch the weights");
        let has_own_worker = args.group_hosts == 1 || args.engine.dp_attention;
        anyhow::ensure!(
            has_own_worker,
            "--weights-spool cannot be used with --group-hosts, except with --dp-attention"
        );
    }
    if args.engine.dp_attention && args.group_index == 0 {
        return attention_ranks::lead(args, folders, secret, on_ready, stop).await;
    }
    let status = Arc::new(WorkerStatus::default());
    let _probes = ports::serve_probes(&args, status.clone()).await?;
    if args.group_index > 0 {
        let options = setup::engine_options(&args, &folders)?;
        status.follow();
        return tokio::task::spawn_blocking(move || group::follow(&args, &folders, options, &secret, &stop)).await?;
    }
    serving::serve(args, folders, access, status, None, on_ready, stop).await
}
