//! Starts real etcd, routers and workers as processes, breaks them, and talks to them as a client would.
//!
//! ```text
//! let cluster = Cluster::start(&Model::tiny(), &["--disaggregate", "always"]).await;
//! let (prefill, decode) = cluster.pair(&["--kv-tokens", "4096"]).await;
//! let mut stream = cluster.router.open(&Ask::new(prompt(1, 100)).tokens(500)).await;
//! stream.read(5).await;
//! decode.kill();
//! let answer = stream.finish().await;
//! cluster.finish().await;
//! ```
//!
//! Everything here panics on the unexpected. A process ends when its handle is dropped, and prints its log if the
//! test is failing.

mod ask;
mod client;
mod cluster;
mod exchange;
mod model;
mod port;
mod process;
mod servers;

use std::time::Duration;

pub use ask::{Answer, Ask, Choice, Stream, prompt};
pub use client::{Client, Events, Reply};
pub use cluster::{Cluster, Router, Worker, single_worker, single_worker_answers};
pub use exchange::{Exchange, Http2, Protocol, grpc_body};
pub use model::Model;
pub use port::Port;
pub use process::{Host, Process, Program, crawl};
pub use servers::{Etcd, Redis};
use tokio::time::{sleep, timeout};

/// How long anything may take before it counts as a hang. It is no speed target: tests run on loaded machines.
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// Awaits `future`, and fails if that takes longer than [`TIMEOUT`].
pub async fn within<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(TIMEOUT, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Polls until `condition` holds.
pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    within(what, async {
        while !condition().await {
            sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
}
