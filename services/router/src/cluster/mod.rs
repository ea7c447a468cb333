//! Everything between the fronts and the workers: discovery, placement and failover.
#![allow(unused)]

mod events;
mod model;
mod pool;
mod view;

use std::pin::Pin;
use std::task::{Context, Poll};

use baton_wire::internal::{Job, Role};
use baton_wire::{Etcd, Security};
pub use events::{Event, PromptResult, Refusal, SubmitOptions, Summary, Timings};
pub use model::{ModelText, ServedModel};
pub use view::{ClusterView, PagesView, RecentRequest, TransferView, Unreachable, WorkerView};

use crate::RoutingArgs;

pub enum Discovery {
    Etcd(Box<Etcd>),
    Static(StaticWorkers),
}

/// Worker addresses that a supervisor adds and removes. Cheap to clone.
#[derive(Clone)]
pub struct StaticWorkers;

impl StaticWorkers {
    /// The cluster is ready while `expected` workers are.
    pub fn new(expected: usize) -> Self { Self }
    pub fn add(&self, address: std::net::SocketAddr) {}
    pub fn remove(&self, address: std::net::SocketAddr) {}
}

/// One job's events, with failover hidden inside. Dropping it cancels the job.
pub struct Generation;

impl Generation {
    /// Waits for the first event without taking it, so that a refusal by a worker can still become an HTTP status.
    pub async fn started(&mut self) -> Result<(), Refusal> { Ok(()) }
    /// An event that has already arrived, to send several tokens in one write.
    pub fn try_next(&mut self) -> Option<Event> { None }
    /// Stops one choice. Tokens of it that are already buffered still come. `Done` follows the last choice.
    pub fn cancel_choice(&self, choice: u32) {}
}

impl futures::Stream for Generation {
    type Item = Event;
    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Event>> { Poll::Ready(None) }
}

#[derive(Clone)]
pub struct Cluster;

impl Cluster {
    /// Starts following `discovery`, until the last clone is dropped.
    pub fn start(args: &RoutingArgs, security: Security, discovery: Discovery) -> Self { Self }
    pub fn ready(&self) -> bool { false }
    /// Each model that has a worker, followed by its adapters.
    pub fn models(&self) -> Vec<ServedModel> { Vec::new() }
    /// The name may be left out while one base model is served.
    pub fn resolve(&self, name: Option<&str>) -> Result<ServedModel, Refusal> { Err(Refusal::Unavailable("no worker".into())) }
    /// Places the job and sends it, or refuses it at once.
    pub fn submit(&self, model: &ServedModel, job: Job, options: SubmitOptions) -> Result<Generation, Refusal> { Ok(Generation) }
    /// Ends this router's jobs with that request id, and says how many there were.
    pub fn abort(&self, request_id: &str) -> usize { 0 }
    pub fn abort_all(&self) -> usize { 0 }
    pub async fn flush_cache(&self) -> Result<(), Refusal> { Ok(()) }
    pub async fn set_role(&self, worker_id: &str, role: Role) -> Result<(), Refusal> { Ok(()) }
    /// Loads it on every worker of the base `model`, or on none. `path` is relative to their adapter folder.
    pub async fn load_adapter(&self, model: Option<&str>, name: &str, path: &str) -> Result<(), Refusal> { Ok(()) }
    pub async fn unload_adapter(&self, name: &str) -> Result<(), Refusal> { Ok(()) }
    /// Asks every worker, and waits a second at most.
    pub async fn view(&self) -> ClusterView { ClusterView::default() }
    /// Newest first.
    pub fn recent_requests(&self) -> Vec<RecentRequest> { Vec::new() }
    /// Adds a front's own metrics. Their names get the prefix `baton_`.
    pub fn register_metrics(&self, register: impl FnOnce(&mut prometheus_client::registry::Registry)) {}
    /// The body of `/metrics`, of type `baton_wire::METRICS_CONTENT_TYPE`.
    pub fn metrics(&self) -> String { String::new() }
}
