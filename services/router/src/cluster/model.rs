//! A model as requests see it.

use std::collections::BTreeSet;
use std::sync::Arc;

use baton_protocol::{Adapter, Job, ModelInfo};
use baton_request::ModelText;

use super::set_info::WorkerSetInfo;
use super::worker_set::WorkerSet;

/// A base model or one of its adapters. It is cheap to clone, but goes stale, so resolve it anew for each request.
#[derive(Clone)]
pub struct ServedModel {
    pub(super) set: Arc<WorkerSet>,
    pub(super) set_info: Arc<WorkerSetInfo>,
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
        &self.set_info.settings.model
    }

    pub fn text(&self) -> &Arc<ModelText> {
        &self.set_info.settings.text
    }

    pub fn adapter(&self) -> Option<&Adapter> {
        self.adapter.as_ref()
    }

    /// The digest of the base model's weights, followed by the start of the adapter's if this is one.
    pub fn weights_version(&self) -> String {
        let base = &self.set.pairing.weights;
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
        self.set_info.page_namer.names(&job, &self.set.pairing.weights)
    }

    /// The longest prompt plus answer that both the context and a decode worker's page pool can hold.
    pub fn max_length(&self) -> u32 {
        self.set_info.max_length
    }

    /// Says where to move a job that was prepared for `old` and `adapter`, once other workers or another version of the
    /// adapter serve that name. It is `None` if nothing has changed, or if `serving` could not run the job's tokens.
    pub(super) fn successor(old: &WorkerSet, adapter: Option<&Adapter>, serving: &Arc<WorkerSet>) -> Option<Self> {
        let set_info = serving.info();
        let current = match adapter {
            Some(adapter) => Some(set_info.adapter(&adapter.name)?.clone()),
            None => None,
        };
        let has_changed = !std::ptr::eq(old, &**serving) || current.as_ref() != adapter;
        let (before, after) = (&old.info().settings.model, &set_info.settings.model);
        let tokens_fit = old.pairing.tokenizer == serving.pairing.tokenizer
            && (before.vocab_size, before.hidden_size) == (after.vocab_size, after.hidden_size);
        if !has_changed || !tokens_fit || set_info.accepting == 0 {
            return None;
        }
        Some(Self { set: serving.clone(), set_info, adapter: current })
    }
}
