//! Compiles the grammar that constrains each answer, whether the request gave it or its tools imply it.

use std::sync::Arc;

use baton_text::GrammarSpec;

use super::context::Preparation;
use super::tokenized::{CheckedGrammar, GrammarOrigin, TokenizedPrompt};
use crate::error::ApiError;
use crate::model::ResolvedModel;
use crate::request::RequestedGrammar;
use crate::sandbox::{EncodedTask, SandboxTask};
use crate::{limits, require};

/// Gives each constrained prompt its grammar, and returns the bytes that those add up to.
pub async fn compile_all(preparation: Preparation<'_>, prompts: &mut [TokenizedPrompt]) -> Result<usize, ApiError> {
    let mut bytes = 0;
    for index in 0..prompts.len() {
        let prompt = &prompts[index];
        if prompt.item.settings.grammar.is_none() && prompt.calls.is_none() {
            continue;
        }
        // The prompts of a batch usually share their settings, and then one grammar serves them all.
        let grammar = match prompts[..index].last() {
            Some(previous)
                if Arc::ptr_eq(&previous.item.settings, &prompt.item.settings) && prompt.parsing.is_none() =>
            {
                previous.grammar.clone()
            }
            _ => Box::pin(compile(preparation, &mut prompts[index])).await?,
        };
        bytes += grammar.as_ref().map_or(0, |grammar| grammar.tried.compiled.len());
        require_copies_fit(bytes)?;
        prompts[index].grammar = grammar;
    }
    Ok(bytes)
}

async fn compile(
    preparation: Preparation<'_>,
    prompt: &mut TokenizedPrompt,
) -> Result<Option<CheckedGrammar>, ApiError> {
    let (settings, calls, parsing) =
        (prompt.item.settings.clone(), prompt.calls.take(), prompt.parsing.unwrap_or_default());
    let encode = move |model: &ResolvedModel| {
        let given = settings.grammar.as_ref();
        let origin = match calls.zip(parsing.tools).and_then(|(calls, format)| calls.grammar(format, given)) {
            Some(grammar) => GrammarOrigin::Calls(Arc::new(grammar)),
            None => GrammarOrigin::Given(settings),
        };
        let Some(RequestedGrammar { field, spec }) = origin.grammar() else { return Ok(None) };
        model.tokenizer_for(field)?;
        let spec = GrammarSpec { reasoning: parsing.reasoning, ..spec.clone() };
        let task = EncodedTask::new(&SandboxTask::Compile { model: model.text.id, spec }, None);
        Ok(Some(GrammarTask { field, digest: task.digest(), task, origin }))
    };
    let Some(GrammarTask { field, digest, task, origin }) = preparation.run(preparation.bytes, encode).await? else {
        return Ok(None);
    };
    let tried = preparation.run_sandboxed_once(&preparation.preparer.grammars, field, digest, task).await?;
    Ok(Some(CheckedGrammar { origin, tried }))
}

/// A grammar that is ready for the sandbox. Making this takes time in proportion to the grammar's size.
struct GrammarTask {
    field: &'static str,
    digest: blake3::Hash,
    task: EncodedTask,
    origin: GrammarOrigin,
}

/// Each prompt of a batch gets its own copy of the grammar, the stops and the biases.
pub(super) fn require_copies_fit(bytes: usize) -> Result<(), ApiError> {
    let limit = limits::COPIED_BYTES >> 20;
    require!(
        bytes <= limits::COPIED_BYTES,
        "prompt",
        "too many prompts for constraints this large: their copies pass {limit} MiB"
    );
    Ok(())
}
