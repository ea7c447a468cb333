//! Everything between requests and the workers: discovery, connections, and the way of a job's events to its client.
//!
//! The decisions about a job are made in `baton_routing`. This module feeds that core, and carries out what it says.
//! A job goes from [`Cluster::submit`] through `submitted_job` and `worker_set` to a [`WorkerLink`]. Its events come
//! back through `connection`, `worker_set` and `mailbox`.

mod abort;
mod adapters;
mod admin;
mod announced_pages;
mod cache_feed;
mod cache_subscription;
mod catalog;
mod connection;
mod foreign_link;
mod gauges;
mod grpc_link;
mod hold;
mod lineup;
mod link;
mod mailbox;
mod membership;
mod metrics;
mod model;
mod model_settings;
mod on_demand;
mod reachability;
mod recent;
mod releases;
mod rollout;
mod set_info;
mod submitted_job;
mod ticks;
mod training;
mod usage;
mod version;
mod version_metrics;
mod view;
mod worker;
mod worker_set;
mod worker_sets;

use std::sync::Arc;

pub use abort::Aborted;
use abort::Aborter;
use adapters::AdapterLoad;
pub use announced_pages::AnnouncedPages;
use baton_protocol::{AbortScope, AdminCall, Job, Role};
use baton_request::SubmitOptions;
use baton_routing::Refusal;
use baton_wire::{RecordError, Security};
pub use cache_feed::PageChanges;
pub use cache_subscription::{CacheEvent, CacheSubscription};
use catalog::Catalog;
use connection::Connector;
use foreign_link::ForeignLink;
use grpc_link::GrpcLink;
pub use grpc_link::version_id_of;
pub use hold::Arrival;
use hold::RouterAdmission;
pub use link::{
    AbortHandler, AdminCallError, Heartbeat, OpenLink, OrderQueue, ReportStream, WorkerDescription, WorkerLink,
};
pub use membership::{Discovery, StaticWorkers};
use metrics::RouterMetrics;
pub use model::ServedModel;
use model_settings::SettingsLoader;
use on_demand::OnDemandAdapters;
use prometheus_client::registry::Registry;
use reachability::Reachability;
use recent::RequestLog;
pub use recent::{FailoverView, RecentRequest, Refused};
use releases::Releases;
pub use releases::StoredRelease;
pub use rollout::{RolloutAction, RolloutChange, RolloutView, Rollouts, VersionView};
pub use submitted_job::SubmittedJob;
use submitted_job::Submitter;
use tokio_util::sync::CancellationToken;
pub use training::{TrainedModel, UpdateOutcome, UpdateRequest};
use training::{TrainingDesk, TrainingRecords};
pub use usage::{KeyUsage, UsageByKey};
pub use view::{AbsentModel, ClusterView, GroupView, PagesView, StorageView, TransferView, Unreachable, WorkerView};
use worker_sets::WorkerSets;

use crate::args::RoutingArgs;

/// The workers, as one service. It is cheap to clone, and only passes each call on to the part that owns the state.
#[derive(Clone)]
pub struct Cluster {
    sets: Arc<WorkerSets>,
    catalog: Arc<Catalog>,
    admission: Arc<RouterAdmission>,
    on_demand: Arc<OnDemandAdapters>,
    aborter: Arc<Aborter>,
    submitter: Arc<Submitter>,
    training: Arc<TrainingDesk>,
    reachability: Arc<Reachability>,
    metrics: Arc<RouterMetrics>,
    log: Arc<RequestLog>,
    /// This many workers make the cluster ready.
    needed_workers: usize,
}

impl Cluster {
    /// Starts following `discovery`, until the last clone and the last [`SubmittedJob`] are dropped.
    pub fn start(args: &RoutingArgs, security: Security, discovery: Discovery) -> Self {
        let engines = discovery.engines().cloned();
        let open_link = move |address: &str| {
            let foreign = engines.as_ref().and_then(|engines| ForeignLink::open(engines, address));
            foreign.map_or_else(|| GrpcLink::open(&security, address), Ok)
        };
        Self::with_links(args, Box::new(open_link), discovery)
    }

    /// Starts like [`start`](Self::start), but reaches workers through the links that `open_link` makes.
    pub fn with_links(args: &RoutingArgs, open_link: OpenLink, discovery: Discovery) -> Self {
        let metrics = Arc::new(RouterMetrics::new());
        let log = Arc::<RequestLog>::default();
        let reachability = Arc::<Reachability>::default();
        let sets = Arc::new(WorkerSets::new(args.clone(), metrics.clone(), Releases::new(discovery.etcd())));
        let catalog = Arc::new(Catalog::new(sets.clone(), metrics.clone(), args.known_models.clone()));
        let admission = Arc::new(RouterAdmission::new(args.clone(), catalog.clone(), metrics.clone(), log.clone()));
        let aborter = Arc::new(Aborter::new(sets.clone(), admission.clone()));
        let (expected_workers, became_ready) = discovery.readiness();
        let records = Arc::new(TrainingRecords::new(discovery.etcd()));
        let training = TrainingDesk::new(sets.clone(), catalog.clone(), records.clone(), &metrics);
        let connector = Connector {
            open_link,
            sets: sets.clone(),
            catalog: catalog.clone(),
            aborter: aborter.clone(),
            reachability: reachability.clone(),
            training: records.clone(),
            settings: SettingsLoader::default(),
            worker_timeout: args.worker_timeout_ms,
            expected_workers,
            became_ready,
        };
        let stop = CancellationToken::new();
        tokio::spawn(stop.clone().run_until_cancelled_owned(membership::follow(Arc::new(connector), discovery)));
        let kept = sets.clone();
        tokio::spawn(stop.clone().run_until_cancelled_owned(async move { kept.releases.keep_stored().await }));
        tokio::spawn(stop.clone().run_until_cancelled_owned(ticks::run(sets.clone(), catalog.clone())));
        tokio::spawn(stop.clone().run_until_cancelled_owned(async move { records.keep_stored().await }));
        let submitter =
            Submitter { args: args.clone(), sets: sets.clone(), log: log.clone(), _running: stop.drop_guard() };
        Self {
            admission,
            on_demand: Arc::new(OnDemandAdapters::new(args, sets.clone(), catalog.clone())),
            aborter,
            submitter: Arc::new(submitter),
            training,
            // A router that holds requests must get them even with no worker, or nothing would show the demand.
            needed_workers: if args.wait_for_workers { 0 } else { expected_workers },
            sets,
            catalog,
            reachability,
            metrics,
            log,
        }
    }

    pub fn ready(&self) -> bool {
        self.sets.usable_workers() >= self.needed_workers
    }

    /// Says what most likely keeps the cluster from being ready.
    pub fn unready_cause(&self) -> String {
        match (self.reachability.discovery_error(), self.reachability.errors().len()) {
            (Some(error), _) => format!("cannot reach etcd: {error}"),
            (None, 0) => "waiting for workers".into(),
            (None, count) => format!("cannot use {count} of the listed workers; `baton status` says why"),
        }
    }

    /// Lists each model that has a worker, followed by its adapters.
    pub fn models(&self) -> Vec<ServedModel> {
        self.sets.models()
    }

    /// Lists the models of `--known-models` that have no worker.
    pub fn declared_but_absent(&self) -> Vec<String> {
        self.catalog.declared_but_absent()
    }

    /// The name may be left out, or empty, while one base model is served.
    pub fn resolve(&self, name: Option<&str>) -> Result<ServedModel, Refusal> {
        self.catalog.resolve(name)
    }

    /// Resolves the name for a call that reaches no worker, in the version that `options` ask for.
    pub fn resolve_version(&self, name: Option<&str>, options: &SubmitOptions) -> Result<ServedModel, Refusal> {
        self.catalog.resolve_version(name, options)
    }

    /// Gives the base model that a request for `name` needs workers of, if that is known.
    pub fn base_of(&self, name: Option<&str>) -> Option<String> {
        self.catalog.base_of(name)
    }

    /// Resolves the request's model, but waits for a worker if the request may, and notes in `options` how long.
    pub async fn admit(&self, arrival: Arrival<'_>, options: &mut SubmitOptions) -> Result<ServedModel, Refusal> {
        options.unsubmitted = Some(self.aborter.track(options.tenant.clone(), arrival.request_ids));
        self.admission.admit(arrival, options).await
    }

    /// Whether some model has versions that would prepare a request differently.
    pub fn has_unlike_versions(&self) -> bool {
        let differ = |pair: &[ServedModel]| pair[0].version.settings.key != pair[1].version.settings.key;
        self.sets.lineups().iter().any(|lineup| lineup.versions.windows(2).any(differ))
    }

    /// Whether this version of the model has stopped taking requests.
    pub fn has_left(&self, model: &ServedModel) -> bool {
        !self.sets.lineup(&model.set.name).takes(&model.set, &model.version.key(), model.adapter())
    }

    /// Lists the rollout of `model`, or without one of every known model.
    pub fn rollouts(&self, model: Option<&str>) -> Result<Vec<RolloutView>, Refusal> {
        let models = match model.filter(|name| !name.is_empty()) {
            None => self.catalog.names(),
            name => vec![self.catalog.base_model(name)?],
        };
        Ok(rollout::list(&self.sets, models))
    }

    /// Takes the step for every router, or without etcd for this one.
    pub async fn change_rollout(&self, change: &RolloutChange) -> Result<RolloutView, Refusal> {
        rollout::change(&self.sets, self.catalog.base_model(change.model.as_deref())?, change).await
    }

    /// Places the job and sends it, or refuses it at once. The job gets the model's adapter.
    pub fn submit(&self, model: &ServedModel, job: Job, options: SubmitOptions) -> Result<SubmittedJob, Refusal> {
        SubmittedJob::begin(self.submitter.clone(), model.clone(), job, options)
    }

    /// Ends this router's jobs that have one of `ids`, or with `all` every one. With an `owner`, only that tenant's.
    pub fn abort_here(&self, ids: &[String], all: bool, owner: Option<&str>) -> Aborted {
        let scope = AbortScope { request_ids: ids.to_vec(), all, owner: owner.map(String::from) };
        self.aborter.abort_here(scope)
    }

    /// Has the other routers end the rest, and says how many prompts that was.
    pub async fn abort_elsewhere(&self, here: &Aborted) -> Result<usize, Refusal> {
        match self.aborter.abort_elsewhere(here).await {
            // Another router may well hold the request, so its client must not think that it has ended.
            None if self.submitter.args.wait_for_workers && here.prompts == 0 => Err(Refusal::Unavailable(
                "this router holds no such request, and no worker is up to pass the abort on to other routers".into(),
            )),
            prompts => Ok(prompts.unwrap_or(0)),
        }
    }

    /// Ends all of this router's jobs, and says how many there were.
    pub fn abort_all(&self) -> usize {
        self.abort_here(&[], true, None).prompts
    }

    /// Flushes the workers of `model`, or without one every worker.
    pub async fn flush_cache(&self, model: Option<&ServedModel>) -> Result<(), Refusal> {
        let mut members = self.sets.members();
        members.retain(|member| model.is_none_or(|model| model.set.name == member.set.name));
        admin::administer_all(&members, AdminCall::FlushCache).await
    }

    /// Follows the caches of the workers that serve `model` now.
    pub fn subscribe_to_cache(&self, model: &ServedModel) -> CacheSubscription {
        CacheSubscription::new(self.sets.clone(), model.set.clone())
    }

    pub async fn set_role(&self, worker_id: &str, role: Role) -> Result<(), Refusal> {
        admin::change_role(&admin::find_worker(&self.sets, worker_id)?, role, None).await
    }

    /// The worker keeps the state, so every router learns of it.
    pub async fn set_cordon(&self, worker_id: &str, cordoned: bool) -> Result<(), Refusal> {
        admin::administer(&admin::find_worker(&self.sets, worker_id)?, AdminCall::SetCordon(cordoned)).await?;
        tracing::info!(worker = worker_id, cordoned, "cordon changed");
        Ok(())
    }

    /// Loads the adapter on every worker of the base `model`, or on none. `path` is relative to their adapter folder.
    pub async fn load_adapter(&self, model: Option<&str>, name: &str, path: &str) -> Result<(), Refusal> {
        adapters::load(&self.sets, &self.resolve(model)?.set, name, path, AdapterLoad::Add).await
    }

    /// Loads the adapter in place of any other of that name, with no gap between the two.
    pub async fn replace_adapter(&self, model: Option<&str>, name: &str, path: &str) -> Result<(), Refusal> {
        adapters::load(&self.sets, &self.resolve(model)?.set, name, path, AdapterLoad::Replace).await
    }

    pub(crate) fn on_demand(&self) -> &Arc<OnDemandAdapters> {
        &self.on_demand
    }

    pub async fn unload_adapter(&self, name: &str) -> Result<(), Refusal> {
        adapters::unload(&self.sets, name).await
    }

    /// Gives the base model that a trainer's call names.
    pub fn training(&self, model: Option<&str>) -> Result<TrainedModel, Refusal> {
        self.training.model(model)
    }

    /// Asks every worker for its load, and waits a second at most.
    pub async fn view(&self) -> ClusterView {
        // An outage shows as `discovery_error`.
        let denial =
            self.sets.releases.records.view().error.clone().filter(|error| matches!(error, RecordError::Denied(_)));
        ClusterView {
            workers: view::workers(&self.sets).await,
            unreachable: view::unreachable(&self.reachability),
            absent_models: view::absent_models(&self.catalog, self.admission.held()),
            discovery_error: self.reachability.discovery_error(),
            rollouts: rollout::list(&self.sets, self.catalog.names()),
            rollout_error: denial.map(|error| error.to_string()),
            usage: self.usage().rows(),
            keys_error: None,
        }
    }

    /// Adds the metrics of another part of the router. Their names get the prefix `baton_`.
    pub fn register_metrics(&self, register: impl FnOnce(&mut Registry)) {
        self.metrics.register(register);
    }

    /// Gives every series, as OpenMetrics text.
    pub fn metrics(&self) -> String {
        self.metrics.encode(&gauges::read(&self.sets, &self.catalog, self.admission.held(), &self.reachability))
    }

    pub fn note_refusal(&self, refused: Refused) {
        self.log.note_refusal(refused);
    }

    pub fn usage(&self) -> &Arc<UsageByKey> {
        self.log.usage()
    }

    /// The newest request comes first.
    pub fn recent_requests(&self) -> Vec<RecentRequest> {
        self.log.recent()
    }
}
