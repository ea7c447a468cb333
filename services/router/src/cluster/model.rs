//! A model as the fronts see it.

use std::sync::Arc;

use baton_protocol::{Adapter, ModelInfo};
use baton_request::ModelText;

use super::offer::Offer;
use super::pool::Pool;

/// A base model or one of its adapters. Cheap to clone; resolve it anew for each request.
#[derive(Clone)]
pub struct ServedModel {
    pub(super) pool: Arc<Pool>,
    pub(super) adapter: Option<Adapter>,
    pub(super) offer: Arc<Offer>,
}

impl ServedModel {
    /// What clients call it.
    pub fn name(&self) -> &str {
        self.adapter.as_ref().map_or(&self.info().served_name, |adapter| &adapter.name)
    }

    /// The base model.
    pub fn info(&self) -> &ModelInfo {
        &self.offer.edition.model
    }

    pub fn text(&self) -> &Arc<ModelText> {
        &self.offer.edition.text
    }

    /// `submit` puts this in the job.
    pub fn adapter(&self) -> Option<&Adapter> {
        self.adapter.as_ref()
    }

    /// The longest prompt plus answer that both the context and a decode worker's pool can hold.
    pub fn max_length(&self) -> u32 {
        self.offer.max_length
    }

    /// What has taken the place of `adapter` on `old`, if `serving` has workers that can run a job prepared for it.
    pub(super) fn successor(old: &Pool, adapter: Option<&Adapter>, serving: &Arc<Pool>) -> Option<Self> {
        let offer = serving.offer();
        let current = match adapter {
            Some(adapter) => Some(offer.adapters.iter().find(|other| other.name == adapter.name)?),
            None => None,
        };
        let has_changed = !std::ptr::eq(old, &**serving) || current != adapter;
        let shape = |pool: &Pool| {
            let ModelInfo { vocab_size, hidden_size, .. } = pool.offer().edition.model;
            (pool.pairing.tokenizer.clone(), vocab_size, hidden_size)
        };
        let adapter = current.cloned();
        (has_changed && offer.accepting > 0 && shape(old) == shape(serving)).then(|| Self {
            pool: serving.clone(),
            adapter,
            offer,
        })
    }
}
