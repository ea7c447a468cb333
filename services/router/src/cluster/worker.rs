//! A worker that has described itself, and the way to call it.

use std::sync::Arc;
use std::time::Duration;

use baton_protocol::{AdminCall, AdminReply, Load, WorkerInfo};
use baton_routing::Refusal;
use tokio::time::timeout;

use super::link::{AdminCallError, SpoolFill, WorkerLink};
use super::model_settings::{ModelSettings, version_id};

const ADMIN_TIMEOUT: Duration = Duration::from_secs(10);
const ADAPTER_TIMEOUT: Duration = Duration::from_secs(120);
/// This bounds the reading of a checkpoint, and the wait for running requests to finish.
const TRAINING_TIMEOUT: Duration = Duration::from_secs(30 * 60);

pub struct RemoteWorker {
    pub info: WorkerInfo,
    pub settings: Arc<ModelSettings>,
    pub link: Arc<dyn WorkerLink>,
}

impl RemoteWorker {
    /// Gives the digest of the weights that it runs. A worker that cannot change them names them only in its pairing.
    pub fn digest<'a>(&'a self, load: &'a Load) -> &'a str {
        if load.weights.digest.is_empty() { &self.info.pairing.weights } else { &load.weights.digest }
    }

    pub fn version_id(&self, load: &Load) -> String {
        version_id(self.digest(load), &self.settings.key)
    }

    pub async fn call(&self, call: AdminCall) -> Result<AdminReply, Refusal> {
        if !self.info.capabilities.admin {
            return Err(self.invalid("it takes no admin calls"));
        }
        let limit = match &call {
            AdminCall::SetAdapter(_) => ADAPTER_TIMEOUT,
            AdminCall::Training(call) if call.is_slow() => TRAINING_TIMEOUT,
            _ => ADMIN_TIMEOUT,
        };
        self.answer(limit, self.link.administer(call)).await
    }

    pub async fn introduce_peers(&self, peers: Vec<String>) -> Result<bool, Refusal> {
        self.answer(ADMIN_TIMEOUT, self.link.introduce_peers(peers)).await
    }

    pub async fn fill_spool(&self, fill: SpoolFill) -> Result<Option<String>, Refusal> {
        self.answer(TRAINING_TIMEOUT, self.link.fill_spool(fill)).await
    }

    fn invalid(&self, reason: &str) -> Refusal {
        Refusal::Invalid { field: None, message: format!("worker {}: {reason}", self.info.id) }
    }

    async fn answer<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = Result<T, AdminCallError>>,
    ) -> Result<T, Refusal> {
        let id = &self.info.id;
        let Ok(reply) = timeout(limit, call).await else {
            return Err(Refusal::Unavailable(format!("worker {id} did not answer")));
        };
        reply.map_err(|error| match error {
            AdminCallError::Rejected(reason) => self.invalid(&reason),
            AdminCallError::Failed(reason) => Refusal::Failed(format!("worker {id}: {reason}")),
            AdminCallError::Unreachable(reason) => Refusal::Unavailable(format!("worker {id}: {reason}")),
        })
    }
}
