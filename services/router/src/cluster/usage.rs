//! What each key has used of each model, since this router started.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use baton_protocol::Tenant;
use baton_routing::JobRecord;
use parking_lot::Mutex;
use prometheus_client::encoding::text::encode_registry;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::metrics::Labels;

/// This stands for the keys that were removed while their requests ran, so that only current keys have series.
const REMOVED_KEY: &str = "(removed)";
/// This stands for any name that a client gives and that no model has.
const UNKNOWN_MODEL: &str = "(unknown)";

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct KeyUsage {
    /// The key's name.
    pub key: String,
    /// An adapter counts under its base model.
    pub model: String,
    /// The prompts that have ended, by outcome.
    pub requests: BTreeMap<String, u64>,
    /// The prompts that were turned away for load or for the key's limits.
    pub refused_requests: u64,
    pub prompt_tokens: u64,
    /// The part of `prompt_tokens` that no worker had to compute.
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    pub refused_tokens: u64,
}

impl KeyUsage {
    /// Whether the row belongs to an entry of the key file.
    pub fn is_of_named_key(&self) -> bool {
        *self.key != *Tenant::default().name && !self.key.starts_with('(')
    }
}

#[derive(Default)]
pub struct UsageByKey(Mutex<UsageTable>);

#[derive(Default)]
struct UsageTable {
    /// The names of the keys that exist. It is `None` without a key file.
    names: Option<HashSet<Arc<str>>>,
    /// Each key has a row for each model.
    rows: BTreeMap<Arc<str>, Vec<KeyUsage>>,
}

impl UsageByKey {
    /// Forgets every other key.
    pub fn keep_only(&self, names: HashSet<Arc<str>>) {
        let mut table = self.0.lock();
        table.rows.retain(|name, _| names.contains(name) || **name == *REMOVED_KEY);
        table.names = Some(names);
    }

    pub(super) fn count(&self, base: Option<&str>, outcome: &str, record: &JobRecord) {
        let (mut table, model) = (self.0.lock(), base.unwrap_or(UNKNOWN_MODEL));
        let exists = table.names.as_ref().is_none_or(|names| names.contains(&record.tenant));
        let key = if exists { record.tenant.clone() } else { REMOVED_KEY.into() };
        let rows = table.rows.entry(key.clone()).or_default();
        let position = rows.iter().position(|row| row.model == model).unwrap_or_else(|| {
            rows.push(KeyUsage { key: key.to_string(), model: model.to_owned(), ..KeyUsage::default() });
            rows.len() - 1
        });
        let row = &mut rows[position];
        *row.requests.entry(outcome.to_owned()).or_default() += 1;
        row.refused_requests += u64::from(matches!(outcome, "rate_limited" | "overloaded" | "unavailable"));
        row.prompt_tokens += if record.used_prompt { record.prompt_tokens.into() } else { 0 };
        row.cached_tokens += u64::from(record.summary.cached_tokens);
        row.generated_tokens += u64::from(record.generated_tokens);
        row.refused_tokens = row.refused_tokens.saturating_add(record.refused_tokens);
    }

    /// The rows come in the order of the keys' names.
    pub fn rows(&self) -> Vec<KeyUsage> {
        self.0.lock().rows.values().flatten().cloned().collect()
    }

    /// Gives the series of the keys whose names pass `is_shown`, as OpenMetrics text.
    pub fn metrics(&self, is_shown: impl Fn(&str) -> bool) -> String {
        let mut registry = Registry::with_prefix("baton_key");
        let [requests, prompt, cached, generated, refused] = [
            ("requests", "A key's prompts that have ended, by outcome"),
            ("prompt_tokens", "Tokens of a key's prompts that workers took"),
            ("cached_tokens", "A key's prompt tokens that no worker had to compute"),
            ("generated_tokens", "Tokens generated for a key"),
            ("refused_tokens", "Tokens that a key asked for, and was refused for its limits or for load"),
        ]
        .map(|(name, help)| {
            let family = Family::<Labels, Counter>::default();
            registry.register(name, help, family.clone());
            family
        });
        for row in self.rows().into_iter().filter(|row| is_shown(&row.key)) {
            let labels = vec![("key", row.key), ("model", row.model)];
            prompt.get_or_create(&labels).inc_by(row.prompt_tokens);
            cached.get_or_create(&labels).inc_by(row.cached_tokens);
            generated.get_or_create(&labels).inc_by(row.generated_tokens);
            refused.get_or_create(&labels).inc_by(row.refused_tokens);
            for (outcome, count) in row.requests {
                requests.get_or_create(&[&labels[..], &[("outcome", outcome)]].concat()).inc_by(count);
            }
        }
        let mut text = String::new();
        encode_registry(&mut text, &registry).expect("writing to a string cannot fail");
        text
    }
}
