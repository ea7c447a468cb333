//! The entry point for every dialect. [`RequestService::dispatch`] is the path of a request, from top to bottom.

use std::sync::Arc;
use std::time::Instant;

use baton_protocol::Job;
use baton_text::Formats;
use prometheus_client::registry::Registry;

use crate::allowance::{check_pins, reserve_requests, reserve_tokens, restrict_to_key};
use crate::answer::{Answer, AnswerFormat, PromptAnswer, charge_for_answer};
use crate::args::RequestArgs;
use crate::batch::JobBatch;
use crate::cluster::{AbortTarget, ClusterApi, Rejection};
use crate::conversion::Conversion;
use crate::error::{ApiError, ErrorKind};
use crate::handoff::{HandoffApi, HandoffLeg};
use crate::handoff_asked::HandoffAsked;
use crate::heavy_work::HeavyWork;
use crate::identity::{Access, Identity};
use crate::memory::{Charge, MemoryBudget};
use crate::model::ResolvedModel;
use crate::prepare::{Preparer, charge_for_preparing, prepare_jobs};
use crate::quota::QuotaReservation;
use crate::request::{Delivery, Request};
use crate::sandbox::SandboxArgs;
use crate::submit_options::SubmitOptions;
use crate::{limits, require};

pub struct RequestService {
    pub cluster: Arc<dyn ClusterApi>,
    /// The budget that every request opens its [`Charge`] with.
    pub memory: Arc<MemoryBudget>,
    /// `None` without `--accept-handoffs`.
    pub handoffs: Option<Arc<dyn HandoffApi>>,
    preparer: Preparer,
}

impl RequestService {
    pub fn new(cluster: Arc<dyn ClusterApi>, args: &RequestArgs, sandbox: &SandboxArgs) -> anyhow::Result<Self> {
        let memory = MemoryBudget::new(args.request_memory_bytes());
        Ok(Self { cluster, handoffs: None, preparer: Preparer::new(args, sandbox, &memory)?, memory })
    }

    pub fn register_metrics(&self, registry: &mut Registry) {
        self.memory.register(registry);
        self.preparer.sandbox.register(registry);
    }

    pub fn heavy_work(&self) -> &HeavyWork {
        &self.preparer.heavy_work
    }

    pub fn args(&self) -> &RequestArgs {
        &self.preparer.args
    }

    /// Validates a request that came as `bytes` bytes, reserves what it needs, and submits its jobs.
    pub async fn dispatch(
        &self,
        request: Request,
        identity: &Identity,
        mut options: SubmitOptions,
        bytes: usize,
    ) -> Result<Answer, ApiError> {
        // A prompt is prepared with one version's template and tokenizer. While others serve beside it, a copy is kept
        // until a worker has taken the job, in case that version's last worker leaves first.
        let may_need_spare = request.items.len() == 1
            && options.version.is_none()
            && options.handoff.is_none()
            && self.cluster.has_unlike_versions();
        let spare = may_need_spare.then(|| Box::new((request.clone(), options.clone())));
        options.has_spare = spare.is_some();
        let mut reserved = None;
        let mut answer = self.dispatch_once(request, identity, options, bytes, &mut reserved).await?;
        let Some(spare) = spare else { return Ok(answer) };
        let payment = answer.memory.spend_until_dropped(bytes)?;
        match answer.admitted().await {
            Err(error) if error.kind == ErrorKind::Unavailable && self.cluster.has_left(&answer.model) => {
                drop((answer, payment));
                let (request, options) = *spare;
                Box::pin(self.dispatch_once(request, identity, options, bytes, &mut reserved)).await
            }
            admitted => admitted.map(|()| answer),
        }
    }

    /// `reserved` carries the key's reservation from one try to the next, so that the request counts once.
    async fn dispatch_once(
        &self,
        mut request: Request,
        identity: &Identity,
        mut options: SubmitOptions,
        bytes: usize,
        reserved: &mut Option<Arc<QuotaReservation>>,
    ) -> Result<Answer, ApiError> {
        let (cluster, delivery) = (&*self.cluster, request.delivery);
        let (first_id, given_name) = (request.items.first().map(|item| item.id.clone()), request.model.clone());
        let accepted = async {
            // Refuse what can be refused cheaply, before the request waits or anything is tokenized.
            check_pins(&options, identity)?;
            charge_for_preparing(&request.items, &options.memory)?;
            if let Some(name) = &request.model {
                let is_allowed = |name: &str, bases: &[String]| identity.models.allows_adapter(name, bases.iter());
                cluster.provide_adapter(name, &is_allowed, &mut options).await.map_err(ApiError::of_model)?;
            }
            restrict_to_key(&mut request, identity, cluster)?;
            let reservation = match reserved.take() {
                Some(earlier) => earlier,
                None => Arc::new(reserve_requests(&request, identity)?),
            };
            *reserved = Some(reservation.clone());
            options.reservation = Some(reservation.clone());

            // Validate each prompt into a job, against the model that will run it.
            let admitted = cluster.admit(&request, bytes, &mut options).await;
            let model = Arc::new(identity.models.hide_other_models(cluster, request.model.as_deref(), admitted)?);
            let preparation = self.preparer.begin(&model, &identity.tenant, &options.memory, bytes);
            let mut jobs = prepare_jobs(preparation, request.items).await?;
            identity.models.check_allowed(cluster, request.model.as_deref(), &model)?;

            // Reserve the key's tokens, and the memory that the answer will take.
            reserve_tokens(&mut jobs, identity, &reservation)?;
            charge_for_answer(&jobs, &model, delivery, &options.memory)?;
            Ok((model, jobs))
        };
        let count =
            |error: &ApiError| self.count_rejection(identity, error, first_id.as_deref(), given_name.as_deref());
        let (model, jobs) = accepted.await.inspect_err(count)?;
        let (mut jobs, mut formats): (Vec<_>, Vec<_>) = jobs.into_iter().unzip();

        // A gateway may have split the request between this router and another.
        let mut handoff = None;
        if let (Some(asked), Some(handoffs)) = (options.handoff.take(), &self.handoffs) {
            let leg =
                handoffs.begin_leg(&asked, &model, &jobs, &options, self.heavy_work()).await.inspect_err(count)?;
            if let (HandoffAsked::Room(_), HandoffLeg::Prefill(_)) = (&*asked, &leg) {
                jobs.iter_mut().zip(&mut formats).for_each(|(job, format)| cut_to_prefill(job, format));
            }
            handoff = Some(leg);
        }

        // Submit the first jobs. The cluster counts their refusals itself.
        options.gathered = delivery == Delivery::Whole;
        let prompts = PromptAnswer::for_jobs(&jobs, formats, &model, delivery);
        let memory = options.memory.clone();
        let mut batch = JobBatch::new(self.cluster.clone(), model.clone(), jobs, options);
        batch.imports.extend(handoff.iter().flat_map(HandoffLeg::imports).cloned());
        batch.submit_first().await?;
        let mut answer = Answer::new(model, prompts, batch, delivery, memory);
        answer.handoff = handoff;
        Ok(answer)
    }

    /// Finds a model among those that the caller may use, in the version that `options` ask for.
    pub fn resolve(
        &self,
        identity: &Identity,
        name: Option<&str>,
        options: &SubmitOptions,
    ) -> Result<ResolvedModel, ApiError> {
        check_pins(options, identity)?;
        let cluster = &*self.cluster;
        let name = identity.models.choose(cluster, name)?;
        let model = cluster.resolve_version(name.as_deref(), options).map_err(ApiError::of_model)?;
        identity.models.check_allowed(cluster, name.as_deref(), &model)?;
        Ok(model)
    }

    /// Tells how the model marks reasoning and tool calls, taking flags and replaced templates into account.
    pub fn formats(&self, model: &ResolvedModel) -> Formats {
        self.preparer.formats(model)
    }

    /// Admits a call that only converts `prompts` texts or lists of ids.
    pub fn begin_conversion<'a>(
        &'a self,
        identity: &'a Identity,
        name: Option<&str>,
        options: &SubmitOptions,
        prompts: usize,
        memory: &'a Charge,
    ) -> Result<Conversion<'a>, ApiError> {
        let model = Arc::new(self.resolve(identity, name, options)?);
        let reservation = identity.quota.admit(prompts as u64, Instant::now()).map_err(ApiError::from);
        let reservation = reservation.inspect_err(|error| self.count_rejection(identity, error, None, name))?;
        Ok(Conversion { model, preparer: &self.preparer, tenant: &identity.tenant, memory, _reservation: reservation })
    }

    /// Ends the requests with these ids, or with `all` every request, and returns how many prompts were running.
    pub async fn abort(&self, ids: &[String], all: bool, identity: &Identity) -> Result<usize, ApiError> {
        identity.access.require(if all { Access::Admin } else { Access::Client })?;
        require!(ids.len() <= limits::PROMPTS, "request_ids", "has more than {} ids", limits::PROMPTS);
        let possible: Vec<_> = ids.iter().filter(|id| id.len() <= limits::REQUEST_ID_BYTES).cloned().collect();
        let owner = if identity.access == Access::Admin { None } else { identity.name() };
        self.cluster.abort(AbortTarget { request_ids: &possible, all, owner }).await
    }

    /// Counts a request that was refused before it reached the cluster, so that usage and recent requests show it.
    /// A refusal for the router's own load or failure is left out.
    pub fn count_rejection(&self, identity: &Identity, error: &ApiError, id: Option<&str>, model: Option<&str>) {
        use ErrorKind::{Forbidden, Invalid, NotFound, RateLimited, TooLarge};
        if !matches!(error.kind, Invalid | Forbidden | NotFound | TooLarge | RateLimited) {
            return;
        }
        let base = identity.models.base_of(&*self.cluster, model);
        let rejection = Rejection { error, tenant: &identity.tenant, request_id: id, model, base: base.as_deref() };
        self.cluster.count_rejection(rejection);
    }
}

/// SGLang's gateways send the prefill leg the whole budget of tokens, and put its prompt logprobs before the decode
/// leg's. Here the decode leg gives them all.
fn cut_to_prefill(job: &mut Job, format: &mut AnswerFormat) {
    (job.max_tokens, job.min_tokens, job.open_ended) = (job.max_tokens.min(1), job.min_tokens.min(1), false);
    if job.prompt_logprobs.take().is_some() {
        Arc::make_mut(&mut format.outputs).prompt_logprobs = None;
    }
}
