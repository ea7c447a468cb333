//! Everything between the fronts and the workers: discovery, placement and failover.
//!
//! The decisions are made in `baton_routing`. This module feeds it, and carries out what it says.

mod abort;
mod adapters;
mod admin;
mod catalog;
mod edition;
mod flight;
mod gauges;
mod generation;
mod hold;
mod member;
mod membership;
mod metrics;
mod model;
mod names;
mod offer;
mod pool;
mod pulse;
mod recent;
mod session;
mod usage;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use adapters::Ledgers;
use baton_protocol::Job;
use baton_protocol::Tenant;
pub use baton_request::{ModelText, SubmitOptions};
use baton_routing::{JobEvent, JobSummary, PromptResult, Refusal};
use baton_wire::Security;
use catalog::Catalog;
use edition::Editions;
pub use generation::Generation;
pub use hold::Arrival;
use hold::Held;
pub use membership::{Discovery, StaticWorkers};
use metrics::Metrics;
pub use model::ServedModel;
use parking_lot::{Mutex, RwLock};
use pool::Pool;
use recent::Recent;
pub use recent::{Failover, RecentRequest, Refused};
use tokio_util::sync::{CancellationToken, DropGuard};
pub use usage::{KeyUsage, UsageByKey};
pub use view::{AbsentModel, ClusterView, PagesView, StorageView, TransferView, Unreachable, WorkerView};

use crate::RoutingArgs;

/// The workers, as one service. Cheap to clone.
#[derive(Clone)]
pub struct Cluster {
    shared: Arc<Shared>,
    _running: Arc<DropGuard>,
}

struct Shared {
    args: RoutingArgs,
    security: Security,
    /// How many workers make the cluster ready.
    expected: usize,
    became_ready: CancellationToken,
    /// Oldest first. Several share a name when their workers cannot pair.
    pools: RwLock<Vec<Arc<Pool>>>,
    editions: Editions,
    catalog: Catalog,
    held: Held,
    /// Why the list of workers is not being kept current.
    discovery_error: Mutex<Option<String>>,
    /// The ids of the workers that etcd lists.
    registered: Mutex<BTreeSet<String>>,
    /// By address, why there is no session.
    unreachable: Mutex<BTreeMap<String, String>>,
    ledgers: Ledgers,
    metrics: Metrics,
    recent: Recent,
    stop: CancellationToken,
}

impl Shared {
    /// For each name, the pool with the most workers that take jobs. A rolling change of weights switches over halfway.
    fn serving_pools(&self) -> Vec<Arc<Pool>> {
        let strength = |pool: &Pool| (pool.offer().accepting, pool.offer().workers);
        let mut serving: Vec<Arc<Pool>> = Vec::new();
        for pool in self.pools.read().iter().filter(|pool| pool.offer().workers > 0) {
            match serving.iter_mut().find(|other| other.name == pool.name) {
                Some(other) if strength(pool) > strength(other) => *other = pool.clone(),
                Some(_) => {}
                None => serving.push(pool.clone()),
            }
        }
        serving
    }

    /// Cordoned workers count, or a load balancer would cut off the call that takes the last one back.
    fn is_ready(&self) -> bool {
        let offers = self.serving_pools().into_iter().map(|pool| pool.offer());
        offers.map(|offer| offer.accepting + offer.cordoned).sum::<usize>() >= self.expected
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(task));
    }
}

impl Cluster {
    /// Starts following `discovery`, until the last clone and the last [`Generation`] are dropped.
    pub fn start(args: &RoutingArgs, security: Security, discovery: Discovery) -> Self {
        let (expected, became_ready) = discovery.readiness();
        let shared = Arc::new(Shared {
            args: args.clone(),
            security,
            expected,
            became_ready,
            pools: RwLock::default(),
            editions: Editions::default(),
            catalog: Catalog::default(),
            held: Held::default(),
            discovery_error: Mutex::default(),
            registered: Mutex::default(),
            unreachable: Mutex::default(),
            ledgers: Ledgers::default(),
            metrics: Metrics::new(),
            recent: Recent::default(),
            stop: CancellationToken::new(),
        });
        args.known_models.iter().for_each(|name| shared.remember(name, SystemTime::UNIX_EPOCH));
        shared.spawn(membership::follow(shared.clone(), discovery));
        shared.spawn(admin::keep_time(shared.clone()));
        Self { _running: Arc::new(shared.stop.clone().drop_guard()), shared }
    }

    /// A router that holds requests must get them even with no worker, or nothing would show the demand.
    pub fn ready(&self) -> bool {
        self.shared.args.wait_for_workers || self.shared.is_ready()
    }

    /// What most likely keeps the cluster from being ready.
    pub fn unready_cause(&self) -> String {
        if let Some(error) = &*self.shared.discovery_error.lock() {
            return format!("cannot reach etcd: {error}");
        }
        match self.shared.unreachable.lock().len() {
            0 => "waiting for workers".into(),
            count => format!("cannot use {count} of the listed workers; `baton status` says why"),
        }
    }

    /// Those of `--known-models` that have no worker.
    pub fn declared_but_absent(&self) -> Vec<String> {
        let serving = self.shared.serving_pools();
        let is_absent = |name: &String| self.shared.is_declared(name) && serving.iter().all(|pool| pool.name != *name);
        self.shared.catalog.names().into_iter().filter(is_absent).collect()
    }

    /// Each model that has a worker, followed by its adapters.
    pub fn models(&self) -> Vec<ServedModel> {
        let mut models = Vec::new();
        for pool in self.shared.serving_pools() {
            let offer = pool.offer();
            let adapters = [None].into_iter().chain(offer.adapters.iter().cloned().map(Some));
            models.extend(adapters.map(|adapter| ServedModel { pool: pool.clone(), adapter, offer: offer.clone() }));
        }
        models
    }

    /// The name may be left out, or empty, while one base model is served.
    pub fn resolve(&self, name: Option<&str>) -> Result<ServedModel, Refusal> {
        let other_name = || self.resolve_other_name(name?);
        self.resolve_own_name(name).or_else(|refusal| other_name().unwrap_or(Err(refusal)))
    }

    fn resolve_own_name(&self, name: Option<&str>) -> Result<ServedModel, Refusal> {
        let mut models = self.models();
        // A base model's name always means the base model.
        models.sort_by_key(|model| model.adapter.is_some());
        let names = |models: &[ServedModel]| models.iter().map(ServedModel::name).collect::<Vec<_>>().join(", ");
        let Some(name) = name.filter(|name| !name.is_empty()) else {
            if models.get(1).is_some_and(|second| second.adapter.is_none()) {
                let message = format!("several models are served, so name one of: {}", names(&models));
                return Err(Refusal::Invalid { field: Some("model"), message });
            }
            return models.into_iter().next().ok_or_else(Refusal::no_worker);
        };
        if let Some(position) = models.iter().position(|model| model.name() == name) {
            return Ok(models.swap_remove(position));
        }
        // A router that has no model yet cannot tell a wrong name, unless it was given the right ones.
        if (models.is_empty() && self.shared.args.known_models.is_empty()) || self.shared.base_of(Some(name)).is_some()
        {
            return Err(Refusal::no_worker());
        }
        Err(Refusal::NotFound(format!(
            "the model `{name:.200}` does not exist; this cluster serves: {}",
            names(&models)
        )))
    }

    /// The base model that a request for `name` needs workers of, if that is known.
    pub fn base_of(&self, name: Option<&str>) -> Option<String> {
        self.shared.base_of(name)
    }

    /// Places the job and sends it, or refuses it at once.
    pub fn submit(&self, model: &ServedModel, mut job: Job, options: SubmitOptions) -> Result<Generation, Refusal> {
        job.adapter = model.adapter.clone();
        Generation::begin(self, model, job, options)
    }

    /// Ends this router's jobs with that request id, and says how many there were.
    pub fn abort(&self, request_id: &str) -> usize {
        self.abort_where(|_, id| id == request_id)
    }

    pub fn abort_all(&self) -> usize {
        self.abort_where(|_, _| true)
    }

    fn abort_where(&self, matches: impl Fn(&Tenant, &str) -> bool) -> usize {
        let pools = self.shared.pools.read().clone();
        pools.iter().map(|pool| pool.abort(&matches)).sum::<usize>() + self.shared.held.abort(&matches)
    }
}
