//! What requests need of the cluster. The router implements it over its workers, and tests over a script.

use std::sync::Arc;

use async_trait::async_trait;
use baton_protocol::{Job, Tenant};
use baton_routing::{JobEvent, Refusal};
use futures::Stream;

use crate::error::ApiError;
use crate::model::ResolvedModel;
use crate::request::Request;
use crate::submit_options::SubmitOptions;

pub type AdapterFilter<'a> = dyn Fn(&str, &[String]) -> bool + Send + Sync + 'a;

#[async_trait]
pub trait ClusterApi: Send + Sync {
    /// Lists each model that has a worker, followed by its adapters.
    fn models(&self) -> Vec<ResolvedModel>;

    /// Lists the names from `--known-models` that have no worker now.
    fn absent_models(&self) -> Vec<String>;

    /// Finds a model that has a worker. The name may be left out, or empty, while one base model is served.
    fn resolve(&self, name: Option<&str>) -> Result<ResolvedModel, Refusal>;

    /// Does the same in the version that `options` ask for, by its name, a worker or a session. It does not wait.
    fn resolve_version(&self, name: Option<&str>, _options: &SubmitOptions) -> Result<ResolvedModel, Refusal> {
        self.resolve(name)
    }

    /// Names the base model that `name` needs workers of, if that is known, even while it has none.
    fn base_of(&self, name: Option<&str>) -> Option<String>;

    /// Loads the adapter that `name` means, if the cluster loads adapters on demand and lacks this one. A name that
    /// means none is no error here. `is_allowed` gets an adapter's name and the names of its base model.
    async fn provide_adapter(
        &self,
        _name: &str,
        _is_allowed: &AdapterFilter<'_>,
        _options: &mut SubmitOptions,
    ) -> Result<(), Refusal> {
        Ok(())
    }

    /// Resolves the model of a request of `bytes` bytes. It waits for a worker if `options` allow that, and records in
    /// them how long it waited.
    async fn admit(
        &self,
        request: &Request,
        bytes: usize,
        options: &mut SubmitOptions,
    ) -> Result<ResolvedModel, Refusal>;

    /// Whether some model has versions that would prepare a request differently.
    fn has_unlike_versions(&self) -> bool {
        false
    }

    /// Whether the version that `model` describes has stopped taking requests.
    fn has_left(&self, _model: &ResolvedModel) -> bool {
        false
    }

    /// Places the job and sends it to workers, or refuses it at once.
    fn submit(&self, model: &ResolvedModel, job: Job, options: SubmitOptions) -> Result<Box<dyn JobStream>, Refusal>;

    /// Ends the jobs that `target` describes, whichever router holds them, and returns how many there were.
    async fn abort(&self, target: AbortTarget<'_>) -> Result<usize, ApiError>;

    /// Counts a request that was refused before any job of it was submitted.
    fn count_rejection(&self, rejection: Rejection);
}

/// One job's events, with failover hidden inside. Dropping the stream cancels the job.
pub trait JobStream: Stream<Item = JobEvent> + Send + Unpin {
    /// Stops one choice. Its tokens that are already on their way still arrive.
    fn cancel_choice(&self, choice: u32);

    /// Names the version that the event just given comes from, if that is not the version of the event before.
    fn take_new_version(&mut self) -> Option<Arc<str>> {
        None
    }
}

pub struct AbortTarget<'a> {
    pub request_ids: &'a [String],
    /// Matches every job, whatever its request id.
    pub all: bool,
    /// The name of the only tenant whose jobs may be ended. It is `None` for an admin key.
    pub owner: Option<&'a str>,
}

/// A request that never became a job, because it was invalid or past its key's limits.
pub struct Rejection<'a> {
    pub error: &'a ApiError,
    pub tenant: &'a Tenant,
    pub request_id: Option<&'a str>,
    /// The model's name as the client gave it.
    pub model: Option<&'a str>,
    /// The base model that this name means, if any.
    pub base: Option<&'a str>,
}
