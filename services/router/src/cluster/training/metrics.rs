//! The router's series for updates and pauses.

use baton_routing::Refusal;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use super::update::UpdateOutcome;
use crate::cluster::metrics::{Labels, RouterMetrics};

pub struct TrainingMetrics {
    updates: Family<Labels, Counter>,
    phases: Family<Labels, Histogram, fn() -> Histogram>,
}

impl TrainingMetrics {
    pub fn new(metrics: &RouterMetrics) -> Self {
        let phases: fn() -> Histogram = || Histogram::new(exponential_buckets(0.001, 2.0, 21));
        let (updates, phases) = (Family::default(), Family::new_with_constructor(phases));
        metrics.register(|registry| {
            registry.register("weight_updates", "Updates of the weights through this router", updates.clone());
            registry.register("weight_update_phase_seconds", "Time in each phase of an update", phases.clone());
        });
        Self { updates, phases }
    }

    pub fn count_update(&self, model: &str, result: &Result<UpdateOutcome, Refusal>) {
        let with = |label, value: &str| vec![("model", model.to_owned()), (label, value.to_owned())];
        let outcome = match result {
            Ok(_) => "done",
            Err(Refusal::Invalid { .. }) => "refused",
            Err(_) => "failed",
        };
        self.updates.get_or_create(&with("outcome", outcome)).inc();
        for (phase, time) in ["prepare", "quiet", "commit"].into_iter().zip(result.iter().flat_map(|done| done.times)) {
            self.phases.get_or_create(&with("phase", phase)).observe(time.as_secs_f64());
        }
    }
}
