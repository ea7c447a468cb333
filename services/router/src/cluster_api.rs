//! The router's [`Cluster`], as requests see it.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use baton_protocol::Job;
use baton_request::{
    AbortTarget, AdapterFilter, ApiError, ClusterApi, ErrorKind, JobStream, Rejection, Request, ResolvedModel,
    SubmitOptions, request_affinity,
};
use baton_routing::Refusal;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::cluster::{Arrival, Cluster, Refused, ServedModel, SubmittedJob};
use crate::front_args::FrontArgs;
use crate::published::CachePublisher;

/// How long an abort that has found all its ids here waits for other routers' requests with the same ids.
const OTHER_ROUTERS_WAIT: Duration = Duration::from_secs(1);
/// Passing an abort on to the other routers takes a call to every worker, so only this many are passed on at once.
const ABORTS_AT_ONCE: usize = 256;

pub struct ClusterAdapter {
    cluster: Cluster,
    tokens_only: bool,
    /// Without a key file all callers are one tenant, so nobody's aborts are confined.
    has_key_file: bool,
    aborts: Semaphore,
    pub publisher: Option<Arc<CachePublisher>>,
}

impl ClusterAdapter {
    pub fn new(cluster: Cluster, args: &FrontArgs) -> Self {
        let aborts = Semaphore::new(ABORTS_AT_ONCE);
        Self { cluster, tokens_only: args.tokens_only, has_key_file: args.keys.is_some(), publisher: None, aborts }
    }

    fn describe(&self, model: ServedModel) -> ResolvedModel {
        ResolvedModel {
            name: model.name().to_owned(),
            is_adapter: model.adapter().is_some(),
            info: model.info().clone(),
            weights_version: model.weights_version(),
            version: model.version_name().clone(),
            base_aliases: model.base_names().skip(1).cloned().collect(),
            max_length: model.max_length(),
            text: model.text().clone(),
            tokenizer: if self.tokens_only { None } else { model.text().tokenizer.clone() },
            handle: Box::new(model),
        }
    }

    async fn abort_everywhere(&self, target: AbortTarget<'_>) -> Result<usize, ApiError> {
        let owner = if self.has_key_file { target.owner } else { None };
        let here = self.cluster.abort_here(target.request_ids, target.all, owner);
        let permit = self.aborts.try_acquire();
        let elsewhere = match (&permit, here.found_all) {
            (Ok(_), false) => self.cluster.abort_elsewhere(&here).await?,
            (Err(_), false) => {
                let reason = "too many aborts are being passed on to other routers";
                return Err(ApiError::new(ErrorKind::Overloaded, reason));
            }
            // Another router seldom has the same ids, so neither a slow worker nor other aborts fail this one.
            (Ok(_), true) => {
                let passed_on = timeout(OTHER_ROUTERS_WAIT, self.cluster.abort_elsewhere(&here)).await;
                passed_on.ok().and_then(Result::ok).unwrap_or(0)
            }
            (Err(_), true) => 0,
        };
        Ok(here.prompts + elsewhere)
    }
}

pub fn served(model: &ResolvedModel) -> &ServedModel {
    model.handle.downcast_ref().expect("every resolved model comes from `describe`")
}

#[async_trait]
impl ClusterApi for ClusterAdapter {
    fn models(&self) -> Vec<ResolvedModel> {
        self.cluster.models().into_iter().map(|model| self.describe(model)).collect()
    }

    fn absent_models(&self) -> Vec<String> {
        self.cluster.declared_but_absent()
    }

    fn resolve(&self, name: Option<&str>) -> Result<ResolvedModel, Refusal> {
        Ok(self.describe(self.cluster.resolve(name)?))
    }

    fn resolve_version(&self, name: Option<&str>, options: &SubmitOptions) -> Result<ResolvedModel, Refusal> {
        Ok(self.describe(self.cluster.resolve_version(name, options)?))
    }

    fn base_of(&self, name: Option<&str>) -> Option<String> {
        self.cluster.base_of(name)
    }

    async fn provide_adapter(
        &self,
        name: &str,
        is_allowed: &AdapterFilter<'_>,
        options: &mut SubmitOptions,
    ) -> Result<(), Refusal> {
        self.cluster.on_demand().provide(name, is_allowed, options).await
    }

    async fn admit(
        &self,
        request: &Request,
        bytes: usize,
        options: &mut SubmitOptions,
    ) -> Result<ResolvedModel, Refusal> {
        options.affinity = Some(request_affinity(request, options.affinity));
        let request_ids = &Vec::from_iter(request.items.iter().map(|item| item.id.as_str()));
        let arrival = Arrival { model: request.model.as_deref(), request_ids, bytes };
        Ok(self.describe(self.cluster.admit(arrival, options).await?))
    }

    fn submit(&self, model: &ResolvedModel, job: Job, options: SubmitOptions) -> Result<Box<dyn JobStream>, Refusal> {
        match &self.publisher {
            Some(publisher) => publisher.submit(&self.cluster, served(model), job, options),
            None => Ok(Box::new(self.cluster.submit(served(model), job, options)?)),
        }
    }

    fn has_unlike_versions(&self) -> bool {
        self.cluster.has_unlike_versions()
    }

    fn has_left(&self, model: &ResolvedModel) -> bool {
        self.cluster.has_left(served(model))
    }

    async fn abort(&self, target: AbortTarget<'_>) -> Result<usize, ApiError> {
        self.abort_everywhere(target).await
    }

    fn count_rejection(&self, Rejection { error, tenant, request_id, model, base }: Rejection) {
        self.cluster.note_refusal(Refused {
            request_id: request_id.unwrap_or_default(),
            key: &tenant.name,
            model,
            base,
            outcome: if error.kind == ErrorKind::RateLimited { "rate_limited" } else { "invalid" },
            tokens: error.refused_tokens,
        });
    }
}

impl JobStream for SubmittedJob {
    fn cancel_choice(&self, choice: u32) {
        SubmittedJob::cancel_choice(self, choice);
    }

    fn take_new_version(&mut self) -> Option<Arc<str>> {
        SubmittedJob::take_new_version(self)
    }
}
