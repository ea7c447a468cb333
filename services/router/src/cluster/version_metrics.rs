//! The counts and times by which a canary is compared with the version beside it.

use std::collections::VecDeque;

use baton_routing::JobRecord;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

/// This many versions of each model keep their series.
const MAX_VERSIONS: usize = 16;
/// A trainer makes thousands of versions, so they all count under this name.
const UPDATED_IN_PLACE: &str = "(updated)";

type VersionLabels = Vec<(&'static str, String)>;

pub struct VersionMetrics {
    outcomes: &'static [&'static str],
    requests: Family<VersionLabels, Counter>,
    generated_tokens: Family<VersionLabels, Counter>,
    first_token: Family<VersionLabels, Histogram, fn() -> Histogram>,
    /// The labels that have series. The latest to be used comes first.
    recent: Mutex<VecDeque<VersionLabels>>,
}

impl VersionMetrics {
    pub fn new(registry: &mut Registry, outcomes: &'static [&'static str]) -> Self {
        let metrics = Self {
            outcomes,
            requests: Family::default(),
            generated_tokens: Family::default(),
            first_token: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 20))),
            recent: Mutex::default(),
        };
        let registry = registry.sub_registry_with_prefix("version");
        registry.register("requests", "A version's prompts that have ended, by outcome", metrics.requests.clone());
        registry.register("generated_tokens", "Tokens of those prompts", metrics.generated_tokens.clone());
        registry.register("first_token_seconds", "Their time to the first token", metrics.first_token.clone());
        metrics
    }

    pub fn count(&self, model: &str, version: &str, is_updated: bool, outcome: &str, record: &JobRecord) {
        let version = if is_updated { UPDATED_IN_PLACE } else { version };
        let labels: VersionLabels = vec![("model", model.to_owned()), ("version", version.to_owned())];
        let with = |labels: &VersionLabels, outcome: &str| [&labels[..], &[("outcome", outcome.to_owned())]].concat();
        // The lock is held to the end, so that no series is made again just after it was removed.
        let mut recent = self.recent.lock();
        if let Some(position) = recent.iter().position(|known| *known == labels) {
            recent.remove(position);
        } else {
            // A first failure must show as an increase.
            self.outcomes.iter().for_each(|outcome| drop(self.requests.get_or_create_owned(&with(&labels, outcome))));
            let of_model = recent.iter().enumerate().filter(|(_, known)| known[0] == labels[0]);
            let oldest = of_model.map(|(position, _)| position).nth(MAX_VERSIONS - 1);
            if let Some(oldest) = oldest.and_then(|position| recent.remove(position)) {
                self.outcomes.iter().for_each(|outcome| _ = self.requests.remove(&with(&oldest, outcome)));
                self.generated_tokens.remove(&oldest);
                self.first_token.remove(&oldest);
            }
        }
        self.requests.get_or_create(&with(&labels, outcome)).inc();
        self.generated_tokens.get_or_create(&labels).inc_by(record.generated_tokens.into());
        if record.generated_tokens > 0 {
            self.first_token.get_or_create(&labels).observe(record.summary.timings.first_token.as_secs_f64());
        }
        recent.push_front(labels);
    }
}

#[cfg(test)]
mod tests {
    use prometheus_client::encoding::text::encode;

    use super::*;

    #[test]
    fn the_series_stay_bounded_and_keep_the_versions_in_use() {
        let mut registry = Registry::default();
        let metrics = VersionMetrics::new(&mut registry, &["done", "failed"]);
        let record = JobRecord { generated_tokens: 1, ..JobRecord::default() };
        metrics.count("other", "v0", false, "done", &record);
        for number in 0..1000 {
            metrics.count("m", "stable", false, "done", &record);
            metrics.count("m", &format!("canary-{number}"), false, "failed", &record);
            metrics.count("m", &format!("step-{number}"), true, "done", &record);
        }
        let mut text = String::new();
        encode(&mut text, &registry).unwrap();
        let series = |name: &str| text.lines().filter(|line| line.starts_with(name)).count();
        assert_eq!(series("version_requests_total"), 2 * (MAX_VERSIONS + 1));
        assert_eq!(series("version_generated_tokens_total"), MAX_VERSIONS + 1);
        assert_eq!(series("version_first_token_seconds_count"), MAX_VERSIONS + 1);
        for version in ["stable", UPDATED_IN_PLACE] {
            assert!(text.contains(&format!(r#"{{model="m",version="{version}",outcome="done"}} 1000"#)), "{text}");
        }
    }
}
