//! Fits what a request asks for to what its model does: generate, embed or classify.

use std::sync::Arc;

use baton_protocol::{ModelInfo, ModelTask};
use baton_text::Truncation;

use crate::error::ApiError;
use crate::model::ResolvedModel;
use crate::request::{OutputsWanted, PooledOutput, Prompt, RequestItem};
use crate::require;

/// Refuses what the model cannot give. This comes before a chat is rendered, since such a model has no template either.
pub fn check_task(item: &RequestItem, model: &ResolvedModel) -> Result<(), ApiError> {
    let (name, task) = (&model.name, &model.info.task);
    let refuse = |reason: &str| Err(ApiError::invalid("model", format_args!("{name} {reason}")));
    match (item.outputs.pooled, task) {
        // SGLang and gRPC give a prompt's hidden states through a request that generates nothing.
        (None, ModelTask::Embed) if item.settings.sampling.max_tokens == Some(0) && item.outputs.hidden_states => {}
        (None, ModelTask::Embed) => return refuse("cannot generate: it has no output head, so it only embeds"),
        (None, ModelTask::Classify(_)) => return refuse("cannot generate: it only classifies and scores"),
        (Some(PooledOutput::Embedding), ModelTask::Classify(_)) => {
            return refuse("gives no embeddings: it only classifies and scores");
        }
        (Some(PooledOutput::Labels), ModelTask::Generate | ModelTask::Embed) => {
            return refuse("has no classification head");
        }
        (Some(PooledOutput::Score), ModelTask::Classify(classifier)) if classifier.labels.len() > 1 => {
            return refuse(&format!("has {} labels, and a score needs a model with one", classifier.labels.len()));
        }
        _ => {}
    }
    let (longest, kept) = (model.max_length as usize, item.truncation.tokens);
    let fits = kept.is_none_or(|tokens| tokens <= longest || tokens == usize::MAX);
    require!(fits, "truncate_prompt_tokens", "is more than the {longest} tokens that the model takes");
    Ok(())
}

/// A model without a classification head scores a pair by the cosine of two embeddings. So each pair becomes its
/// document, after its query unless the pair before has the same.
pub fn embed_pairs_apart(items: Vec<RequestItem>, model: &ModelInfo) -> Vec<RequestItem> {
    if model.task.classifier().is_some() {
        return items;
    }
    let (mut apart, mut last_query) = (Vec::with_capacity(items.len()), None);
    for mut item in items {
        match std::mem::take(&mut item.prompt) {
            Prompt::Pair(query, document) => {
                let whole = item.truncation;
                let cut = |text: usize| Truncation { each_text: [whole.each_text[text], None], ..whole };
                if !last_query.replace(query.clone()).is_some_and(|last| Arc::ptr_eq(&last, &query)) {
                    let outputs = OutputsWanted { pooled: Some(PooledOutput::Query), ..OutputsWanted::default() };
                    let (prompt, outputs) = (Prompt::Text(query.to_string()), Arc::new(outputs));
                    apart.push(RequestItem { prompt, outputs, truncation: cut(0), ..item.clone() });
                }
                apart.push(RequestItem { prompt: Prompt::Text(document), truncation: cut(1), ..item });
            }
            prompt => apart.push(RequestItem { prompt, ..item }),
        }
    }
    apart
}

/// Tells whether the worker is to leave a prompt's vector at the length that it has.
pub fn is_unnormalized(outputs: &OutputsWanted, model: &ModelInfo) -> bool {
    match outputs.pooled {
        None => false,
        Some(_) if model.task.classifier().is_some() => true,
        Some(PooledOutput::Score | PooledOutput::Query) => false,
        Some(_) => !outputs.use_activation.unwrap_or(!model.unnormalized),
    }
}
