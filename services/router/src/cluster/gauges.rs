//! The router's gauges, read afresh at each scrape so that a worker that left leaves no series behind.

use std::sync::atomic::AtomicU64;
use std::time::SystemTime;

use baton_protocol::{Load, Role};
use baton_routing::Dispatcher;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::catalog::Catalog;
use super::hold::HeldRequests;
use super::lineup::{Exclusion, Lineup};
use super::metrics::Labels;
use super::reachability::Reachability;
use super::worker_set::WorkerSet;
use super::worker_sets::WorkerSets;

type GaugeFamily = Family<Labels, Gauge<f64, AtomicU64>>;

pub fn read(sets: &WorkerSets, catalog: &Catalog, held: &HeldRequests, reachability: &Reachability) -> Registry {
    let mut scrape = Scrape::default();
    let all = sets.all();
    // A model that has no workers shows zeros.
    for name in catalog.names() {
        let (lineup, mut loads) = (sets.lineup(&name), Vec::new());
        let (mut open, mut waiting, mut indexed, mut refused) = (held.count(&name), held.count(&name), 0, 0);
        for set in all.iter().filter(|set| set.name == name) {
            open += set.read(Dispatcher::job_count);
            waiting += set.read(Dispatcher::unplaced_jobs);
            indexed += set.read(indexed_pages);
            for member in set.members() {
                match lineup.exclusion(&member) {
                    Some(Exclusion::Refused(_)) => refused += 1,
                    _ => loads.push(member.load),
                }
            }
        }
        for (series, help, value) in [
            ("baton_requests_open", "Prompts that this router has under way", open),
            ("baton_requests_held", "Prompts that wait on this router for a worker", waiting),
            ("baton_cache_index_pages", "Cached pages that this router knows of", indexed),
            ("baton_workers_refused", "Workers that cannot pair with those that serve their version", refused),
        ] {
            scrape.set(series, help, &vec![("model", name.clone())], value as f64);
        }
        scrape.add_versions(&name, &lineup);
        scrape.add_encoders(&name, &Vec::from_iter(loads.extract_if(.., |load| load.role == Role::Encoder)));
        scrape.add_roles(&name, &loads);
        let leading = lineup.leading(None);
        scrape.add_for_gateways(&name, leading.as_ref().map(|model| &*model.set), &loads, waiting);
    }
    let unreachable = reachability.errors().len() as f64;
    scrape.set("baton_workers_unreachable", "Listed workers that this router cannot use", &Labels::new(), unreachable);
    scrape.registry
}

fn indexed_pages(dispatcher: &Dispatcher) -> usize {
    dispatcher.fleet().workers().iter().map(|worker| worker.cache().pages()).sum()
}

#[derive(Default)]
struct Scrape {
    registry: Registry,
    families: Vec<(&'static str, GaugeFamily)>,
}

impl Scrape {
    fn set(&mut self, name: &'static str, help: &str, labels: &Labels, value: f64) {
        let known = self.families.iter().position(|(known, _)| *known == name);
        let position = known.unwrap_or_else(|| {
            let family = Family::default();
            self.registry.register(name, help, family.clone());
            self.families.push((name, family));
            self.families.len() - 1
        });
        self.families[position].1.get_or_create(labels).set(value);
    }

    fn add_versions(&mut self, name: &str, lineup: &Lineup) {
        for (model, share) in lineup.versions.iter().zip(lineup.shares()) {
            let version = &model.version;
            let labels = vec![
                ("model", name.to_owned()),
                ("version", version.name.to_string()),
                ("id", version.id.clone()),
                ("standing", lineup.release.standing(&version.id).label().to_owned()),
            ];
            self.set("baton_version_share", "A version's share of the requests, from 0 to 1", &labels, share);
            self.set("baton_version_workers", "Its workers that take requests", &labels, version.accepting as f64);
        }
    }

    fn add_roles(&mut self, name: &str, loads: &[Load]) {
        for role in [Role::Prefill, Role::Decode, Role::Both] {
            let labels = vec![("model", name.to_owned()), ("role", role.name().to_owned())];
            let mut gauge = |name, help, value: &dyn Fn(&Load) -> f64| {
                self.set(name, help, &labels, sum(loads, |load| load.role == role, value))
            };
            gauge("baton_workers", "Workers that take requests", &|load| (!load.draining).into());
            gauge("baton_workers_cordoned", "Workers that an admin call took out", &|load| load.cordoned.into());
            gauge("baton_requests_running", "Requests running on the role's workers", &|load| load.running.into());
            gauge("baton_requests_waiting", "Requests waiting on the role's workers", &|load| load.waiting.into());
            gauge("baton_prefill_backlog_tokens", "Prompt tokens yet to be computed", &|load| {
                load.prefill_backlog as f64
            });
        }
    }

    /// Encoders have series of their own, so that a sum over the roles still says whether a model can be served.
    fn add_encoders(&mut self, name: &str, loads: &[Load]) {
        let labels = vec![("model", name.to_owned())];
        let serving = sum(loads, |load| !load.draining, |_| 1.0);
        self.set("baton_encoders", "Encoders that take calls", &labels, serving);
        let calls = sum(loads, |_| true, |load| load.running.into());
        self.set("baton_encoder_calls_open", "Calls that the encoders are working on", &labels, calls);
    }

    /// Gateways see the cluster as one vLLM server. A disaggregated request counts once, on its decode worker.
    fn add_for_gateways(&mut self, name: &str, set: Option<&WorkerSet>, loads: &[Load], held: usize) {
        let splits = loads.iter().any(|load| load.role != Role::Prefill);
        let decoding = |value: &dyn Fn(&Load) -> f64| sum(loads, |load| !splits || load.role != Role::Prefill, value);
        let model = vec![("model_name", name.to_owned())];
        let pages = decoding(&|load| load.pages.total as f64);
        let used = decoding(&|load| load.pages.in_use as f64);
        let running = sum(loads, |_| true, |load| load.running.saturating_sub(load.running_exports).into());
        let waiting = sum(loads, |_| true, |load| load.waiting.saturating_sub(load.waiting_exports).into());
        self.set("vllm:num_requests_running", "Requests running", &model, running);
        self.set("vllm:num_requests_waiting", "Requests waiting", &model, waiting + held as f64);
        self.set("vllm:kv_cache_usage_perc", "The share of pages in use, from 0 to 1", &model, used / pages.max(1.0));
        let Some(set) = set else { return };
        let page_tokens = set.pairing.page_tokens;
        let sizes = [model, vec![("block_size", page_tokens.to_string()), ("num_gpu_blocks", pages.to_string())]];
        self.set("vllm:cache_config_info", "The size and number of pages", &sizes.concat(), 1.0);
        let adapters: Vec<_> = set.info().adapters.iter().map(|adapter| adapter.name.clone()).collect();
        if !adapters.is_empty() {
            let labels = vec![
                ("max_lora", adapters.len().to_string()),
                ("running_lora_adapters", adapters.join(",")),
                ("waiting_lora_adapters", String::new()),
            ];
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
            self.set("vllm:lora_requests_info", "The loaded adapters; the value is the time", &labels, now);
        }
    }
}

fn sum(loads: &[Load], counts: impl Fn(&Load) -> bool, value: impl Fn(&Load) -> f64) -> f64 {
    // An empty `sum` of floats would print as -0.
    loads.iter().filter(|load| counts(load)).fold(0.0, |sum, load| sum + value(load))
}
