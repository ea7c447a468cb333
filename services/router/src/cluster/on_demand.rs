//! Loads an adapter when a request first names its folder, and evicts those that requests have stopped naming.
//!
//! Any client can cause this, so it is all bounded: one worker is asked about a name, away from its steps, and only an
//! adapter that exists takes a turn to be loaded.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use baton_protocol::MAX_ADAPTERS;
use baton_request::{AdapterFilter, SubmitOptions};
use baton_routing::{Presence, Refusal};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, join_all, try_join_all};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use super::adapters::{self, AdapterLoad, MAX_NAME_BYTES};
use super::catalog::Catalog;
use super::link::promptly;
use super::model::ServedModel;
use super::worker_set::WorkerSet;
use super::worker_sets::WorkerSets;
use crate::args::RoutingArgs;

/// This many names may be looked up or loaded at once, and a tenant may have begun a quarter of them.
const MAX_PENDING: usize = 256;
const MAX_PENDING_OF_TENANT: usize = MAX_PENDING / 4;
/// A load holds up the workers' steps, so the next one waits as long as it took, up to this.
const LONGEST_REST: Duration = Duration::from_secs(5);

type LoadOutcome = Shared<BoxFuture<'static, Result<(), Refusal>>>;

/// An adapter's name, and the served names of the models that it may be for.
#[derive(Clone, PartialEq, Eq, Hash)]
struct WantedAdapter {
    name: String,
    bases: Vec<String>,
}

#[derive(Default)]
struct AdapterUse {
    /// When a request last named the adapter, by [`adapters::clock`].
    last: u64,
    /// Each open request holds a clone.
    requests: Arc<()>,
}

impl AdapterUse {
    fn is_open(&self) -> bool {
        Arc::strong_count(&self.requests) > 1
    }
}

#[derive(Default)]
struct AdapterDemand {
    /// Each has the name of the tenant that began it.
    pending: HashMap<WantedAdapter, (String, LoadOutcome)>,
    uses: HashMap<String, AdapterUse>,
}

pub struct OnDemandAdapters {
    kept: usize,
    queue_timeout: Duration,
    sets: Arc<WorkerSets>,
    catalog: Arc<Catalog>,
    demand: Mutex<AdapterDemand>,
    /// Its holder loads, once the time in it has come.
    turn: tokio::sync::Mutex<Instant>,
}

impl OnDemandAdapters {
    pub fn new(args: &RoutingArgs, sets: Arc<WorkerSets>, catalog: Arc<Catalog>) -> Self {
        let (kept, queue_timeout) = (args.on_demand_adapters, args.queue_timeout_ms);
        Self { kept, queue_timeout, sets, catalog, demand: Mutex::default(), turn: Instant::now().into() }
    }

    /// Returns once the adapter that `model` names is loaded, or is known not to exist. Admission refuses the latter.
    pub async fn provide(
        self: &Arc<Self>,
        model: &str,
        is_allowed: &AdapterFilter<'_>,
        options: &mut SubmitOptions,
    ) -> Result<(), Refusal> {
        let Some(load) = self.begin(model, is_allowed, options)? else { return Ok(()) };
        let limit = options.queue_timeout_within(self.queue_timeout);
        let late = || format!("the adapter was not loaded within {} ms", limit.as_millis());
        timeout(limit, load).await.map_err(|_| Refusal::overloaded(&late(), Duration::from_secs(1)))?
    }

    /// Notes the use of an adapter, and gives the load to wait for, if there is one.
    fn begin(
        self: &Arc<Self>,
        model: &str,
        is_allowed: &AdapterFilter<'_>,
        options: &mut SubmitOptions,
    ) -> Result<Option<LoadOutcome>, Refusal> {
        if self.kept == 0 {
            return Ok(None);
        }
        let (name, mut bases) = self.read_name(model);
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            return Ok(None);
        }
        bases.retain(|base| is_allowed(name, &Vec::from_iter(base.base_names().cloned())));
        if bases.is_empty() {
            return Ok(None);
        }
        let wanted = WantedAdapter { name: name.into(), bases: bases.iter().map(|base| base.name().into()).collect() };

        // Eviction takes this lock too, so an adapter that is found here stays.
        let mut demand = self.demand.lock();
        let load = match (demand.pending.get(&wanted), self.catalog.resolve(Some(name))) {
            (Some((_, load)), _) => Some(load.clone()),
            (None, Ok(served)) if served.adapter().is_some() => None,
            (None, Err(Refusal::NotFound(_))) => {
                let tenant = options.tenant.name.to_string();
                let of_tenant = demand.pending.values().filter(|(other, _)| *other == tenant).count();
                if demand.pending.len() >= MAX_PENDING || of_tenant >= MAX_PENDING_OF_TENANT {
                    let reason = "too many unknown model names are being looked up or loaded as adapters";
                    return Err(Refusal::overloaded(reason, Duration::from_secs(1)));
                }
                let load = self.spawn_load(wanted.clone(), bases);
                demand.pending.insert(wanted, (tenant, load.clone()));
                Some(load)
            }
            (None, _) => return Ok(None),
        };
        if !demand.uses.contains_key(name) {
            let sets = self.sets.all();
            let is_loaded = |name: &str| sets.iter().any(|set| set.registry.borrow().is_loaded(name));
            demand.uses.retain(|name, used| used.is_open() || is_loaded(name));
        }
        let used = demand.uses.entry(name.into()).or_default();
        used.last = adapters::clock();
        options.adapter_use = Some(used.requests.clone());
        Ok(load)
    }

    /// Splits `ADAPTER` or `MODEL:ADAPTER` into the adapter's name and the models that it may be for.
    fn read_name<'a>(&self, model: &'a str) -> (&'a str, Vec<ServedModel>) {
        let mut bases = self.sets.models();
        bases.retain(|base| base.adapter().is_none());
        for base in &bases {
            if let Some(name) = base.base_names().find_map(|base| model.strip_prefix(base.as_str())?.strip_prefix(':'))
            {
                return (name, vec![base.clone()]);
            }
        }
        (model, bases)
    }

    /// The load goes on if its requests leave, since stopping halfway would leave the workers apart.
    fn spawn_load(self: &Arc<Self>, wanted: WantedAdapter, bases: Vec<ServedModel>) -> LoadOutcome {
        let this = self.clone();
        let task = tokio::spawn(async move {
            let outcome = this.load(&wanted.name, &bases).await;
            this.demand.lock().pending.remove(&wanted);
            outcome
        });
        task.map(|ended| ended.unwrap_or_else(|error| Err(Refusal::Failed(error.to_string())))).boxed().shared()
    }

    async fn load(&self, name: &str, bases: &[ServedModel]) -> Result<(), Refusal> {
        let Some(base) = find_base(name, bases).await? else { return Ok(()) };
        let mut turn = self.turn.lock().await;
        sleep_until(*turn).await;
        // Another router, or a request that spelt the name otherwise, may have been first.
        if self.catalog.resolve(Some(name)).is_ok() {
            return Ok(());
        }
        let began = Instant::now();
        // A worker that misses an eviction is told again later.
        join_all(self.evict(&base.set)).await;
        let loaded = adapters::load(&self.sets, &base.set, name, name, AdapterLoad::OnDemand).await;
        *turn = Instant::now() + began.elapsed().min(LONGEST_REST);
        loaded
    }

    /// Makes room for one more adapter. Those with open requests stay, even if that passes the number to keep.
    fn evict(&self, set: &Arc<WorkerSet>) -> Vec<impl Future<Output = Result<(), Refusal>> + use<>> {
        let demand = self.demand.lock();
        let mut loaded: Vec<_> = set.registry.borrow().records().filter(|it| it.on_demand).cloned().collect();
        let others = set.info().adapters.iter().filter(|it| loaded.iter().all(|own| own.name != it.name)).count();
        let excess = (loaded.len() + 1).saturating_sub(self.kept.min(MAX_ADAPTERS.saturating_sub(others)));
        loaded.retain(|record| !demand.uses.get(&record.name).is_some_and(AdapterUse::is_open));
        // Of an adapter that only other routers use, this one knows just when it was loaded.
        loaded.sort_by_key(|record| demand.uses.get(&record.name).map_or(record.version, |used| used.last));
        loaded.iter().take(excess).map(|record| adapters::unload_from(set, &record.name)).collect()
    }
}

/// Picks the model whose workers have a folder of that name. Among several, the adapter's own settings decide.
async fn find_base<'a>(name: &str, bases: &'a [ServedModel]) -> Result<Option<&'a ServedModel>, Refusal> {
    let answers = try_join_all(bases.iter().map(|base| look_up(&base.set, name))).await?;
    let mut found: Vec<_> = bases.iter().zip(answers).filter_map(|(base, answer)| Some((base, answer?))).collect();
    if found.len() > 1 {
        found.retain(|(base, named)| base.info().source == *named || base.base_names().any(|other| other == named));
        if found.len() != 1 {
            let message = format!("several models could take the adapter `{name}`, so name it as MODEL:ADAPTER");
            return Err(Refusal::Invalid { field: Some("model"), message });
        }
    }
    Ok(found.pop().map(|(base, _)| base))
}

async fn look_up(set: &Arc<WorkerSet>, name: &str) -> Result<Option<String>, Refusal> {
    let member = adapters::accepting(set).into_iter().min_by_key(|member| member.presence != Presence::Present);
    let Some(member) = member else { return Ok(None) };
    let answer = promptly(member.worker.link.find_adapter(name)).await.flatten();
    answer.map_err(|error| Refusal::Unavailable(format!("cannot look for an adapter of that name: {error:#}")))
}
