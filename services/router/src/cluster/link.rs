//! The one interface through which the router reaches a worker, whatever protocol that worker speaks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use baton_protocol::{AbortScope, AdminCall, AdminReply, AssignmentId, Load, Order, Report, WorkerInfo};
use baton_text::TextFiles;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use tokio::sync::mpsc;

const CALL_TIMEOUT: Duration = Duration::from_secs(5);

pub type OrderQueue = mpsc::UnboundedReceiver<(AssignmentId, Order)>;
pub type ReportStream = BoxStream<'static, anyhow::Result<Report>>;
/// Takes the id and the scope of another router's abort, and gives the request id of each prompt that it ended.
pub type AbortHandler = Box<dyn Fn(u64, AbortScope) -> Vec<String> + Send>;
/// Makes the link to the worker at an address that discovery lists. It should not wait for that worker.
pub type OpenLink = Box<dyn Fn(&str) -> anyhow::Result<Arc<dyn WorkerLink>> + Send + Sync>;

/// The router asks of a link only what the [`Capabilities`](baton_protocol::Capabilities) in its description allow. It
/// also puts a timeout on every call but [`text_files`](Self::text_files), whose length it cannot know.
#[async_trait]
pub trait WorkerLink: Send + Sync {
    /// This fails if the link cannot work with the worker, for example for its protocol version.
    async fn describe(&self) -> anyhow::Result<WorkerDescription>;

    /// Fetches the model's tokenizer and template files.
    async fn text_files(&self) -> anyhow::Result<TextFiles>;

    /// Passes on `orders` and gives the worker's reports. The first report must have a load, and reports must come at
    /// least twice a second. Once the stream is dropped, the worker must drop this connection's assignments.
    async fn connect(&self, orders: OrderQueue, heartbeat: Heartbeat) -> anyhow::Result<ReportStream>;

    /// Asks for the worker's load as it is now.
    async fn inspect(&self) -> anyhow::Result<Load>;

    async fn administer(&self, call: AdminCall) -> Result<AdminReply, AdminCallError>;

    /// Looks for `name` in the worker's adapter folder. If it is there, gives the base model that it names, if any.
    async fn find_adapter(&self, _name: &str) -> anyhow::Result<Option<String>> {
        Ok(None)
    }

    /// Names workers that it may take weights from, and says whether it has a spool to take them into.
    async fn introduce_peers(&self, _peers: Vec<String>) -> Result<bool, AdminCallError> {
        Ok(false)
    }

    /// Has the worker copy a checkpoint into its spool. Gives the digest, unless it cannot see the folder.
    async fn fill_spool(&self, _fill: SpoolFill) -> Result<Option<String>, AdminCallError> {
        Err(AdminCallError::Rejected("it has no spool".into()))
    }

    /// Has the worker pass an abort to every router that listens, and gives what their handlers gave.
    async fn relay_abort(&self, _id: u64, _scope: AbortScope) -> anyhow::Result<Vec<String>> {
        anyhow::bail!("it relays no aborts")
    }

    /// Begins to listen for the aborts that the worker relays. They go to `handler` while the result is polled.
    async fn listen_for_aborts(&self, _handler: AbortHandler) -> anyhow::Result<BoxFuture<'static, ()>> {
        anyhow::bail!("it relays no aborts")
    }
}

pub struct SpoolFill {
    /// The checkpoint's folder in storage, which is read only if no peer gives a copy.
    pub path: String,
    /// The first worker finds this out.
    pub digest: Option<String>,
    pub peers: Vec<String>,
}

pub struct WorkerDescription {
    pub info: WorkerInfo,
    /// Any encoding of the model's generation settings that is equal for workers whose requests are prepared alike.
    pub generation_settings: Vec<u8>,
}

#[derive(Debug)]
pub enum AdminCallError {
    /// The worker found the call wrong, and changed nothing.
    Rejected(String),
    Failed(String),
    /// The call or its reply was lost, so it may or may not have been carried out.
    Unreachable(String),
}

/// Shows that a worker is alive while a large report, or a slow network, keeps its next report from arriving in time.
/// Clones share it.
#[derive(Clone, Default)]
pub struct Heartbeat(Arc<AtomicBool>);

impl Heartbeat {
    pub fn beat(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Says whether there has been a beat since the last call.
    pub(super) fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}

/// Waits for the answer to a call that a healthy worker answers at once.
pub(super) async fn promptly<T>(answer: impl Future<Output = T>) -> anyhow::Result<T> {
    tokio::time::timeout(CALL_TIMEOUT, answer).await.context("it does not answer")
}
