//! A model as requests see it.

use std::collections::BTreeSet;
use std::sync::Arc;

use baton_protocol::{Adapter, Job, ModelInfo};
use baton_request::ModelText;

use super::set_info::WorkerSetInfo;
use super::version::ModelVersion;
use super::worker_set::WorkerSet;

/// One version of a base model, or of one of its adapters. It is cheap to clone, but goes stale, so resolve it anew for
/// each request.
#[derive(Clone)]
pub struct ServedModel {
    pub(super) set: Arc<WorkerSet>,
    pub(super) set_info: Arc<WorkerSetInfo>,
    pub(super) version: Arc<ModelVersion>,
    pub(super) adapter: Option<Adapter>,
}

impl ServedModel {
    /// The name by which clients ask for it.
    pub fn name(&self) -> &str {
        self.adapter.as_ref().map_or(&self.info().served_name, |adapter| &adapter.name)
    }

    /// An adapter has no aliases.
    pub fn aliases(&self) -> BTreeSet<String> {
        if self.adapter.is_some() { BTreeSet::new() } else { self.set_info.aliases.clone() }
    }

    /// The base model's served name and aliases.
    pub fn base_names(&self) -> impl Iterator<Item = &String> {
        [&self.info().served_name].into_iter().chain(&self.set_info.aliases)
    }

    /// This describes the base model, even for an adapter.
    pub fn info(&self) -> &ModelInfo {
        &self.version.settings.model
    }

    pub fn text(&self) -> &Arc<ModelText> {
        &self.version.settings.text
    }

    pub fn adapter(&self) -> Option<&Adapter> {
        self.adapter.as_ref()
    }

    /// What replies call its version: the label, or else the id.
    pub fn version_name(&self) -> &Arc<str> {
        &self.version.name
    }

    /// The digest of the base model's weights, followed by the start of the adapter's if this is one.
    pub fn weights_version(&self) -> String {
        let base = &self.version.weights.digest;
        match self.adapter.as_ref().and_then(|adapter| adapter.digest.first_chunk()) {
            Some(&start) => format!("{base}+{:032x}", u128::from_be_bytes(start)),
            None => base.clone(),
        }
    }

    pub fn page_tokens(&self) -> u32 {
        self.set.pairing.page_tokens
    }

    /// Gives, for each arithmetic, the short names of the pages that a cache could supply to this prompt.
    pub fn page_names(&self, prompt: Vec<u32>, cache_salt: String) -> Vec<Arc<[u64]>> {
        let job = Job { prompt: prompt.into(), cache_salt, adapter: self.adapter.clone(), ..Job::default() };
        self.set_info.page_namer.names(&job, &self.version.weights.digest)
    }

    /// The longest prompt plus answer that both the context and a decode worker's page pool can hold.
    pub fn max_length(&self) -> u32 {
        self.version.max_length
    }

    /// Gives this version of the adapter, or without a name of the base model. It is `None` if the version lacks it.
    pub(super) fn with_adapter(&self, name: Option<&str>) -> Option<Self> {
        let adapter = match name {
            Some(name) => Some(self.version.adapter(name)?.clone()),
            None => None,
        };
        Some(Self { adapter, ..self.clone() })
    }

    /// Whether a job that was prepared for `other` means the same tokens here.
    pub(super) fn takes_tokens_of(&self, other: &Self) -> bool {
        let sizes = |model: &Self| (model.info().vocab_size, model.info().hidden_size);
        self.set.pairing.tokenizer == other.set.pairing.tokenizer && sizes(self) == sizes(other)
    }
}
