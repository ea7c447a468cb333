//! Turns a request's thinking budget into the automaton that workers follow.

use std::sync::Arc;

use baton_protocol::{ThinkingAutomaton, ThinkingBudget, ThinkingState};
use baton_text::{Reasoning, ReasoningFormat, ReasoningRow, ReasoningTable};

use super::context::Preparation;
use super::tokenized::TokenizedPrompt;
use crate::error::ApiError;
use crate::heavy_work::BRIEF_BYTES;
use crate::model::ResolvedModel;
use crate::require;

const FIELD: &str = "thinking_token_budget";

/// Gives a budget to each prompt that asks for one, if its answer can have reasoning.
pub async fn plan_all(preparation: Preparation<'_>, prompts: &mut [TokenizedPrompt]) -> Result<(), ApiError> {
    for prompt in prompts {
        let Some(tokens) = prompt.item.settings.sampling.thinking_tokens()? else { continue };
        let Some(reasoning) = Box::pin(reasoning_after(preparation, prompt)).await? else { continue };
        let format = reasoning.format;
        let known = preparation.model.text.thinking_automata.lock().get(&format).cloned();
        let automaton = match known {
            Some(automaton) => automaton,
            None => preparation.run(BRIEF_BYTES, move |model| build(format, model)).await?,
        };
        prompt.thinking_budget =
            Some(ThinkingBudget { tokens, start: ReasoningTable::first_row(reasoning), automaton });
    }
    Ok(())
}

async fn reasoning_after(
    preparation: Preparation<'_>,
    prompt: &TokenizedPrompt,
) -> Result<Option<Reasoning>, ApiError> {
    let model = preparation.model;
    let format = preparation.preparer.formats(model).reasoning;
    let unknown = "needs to know how this model marks its reasoning; name the format with --reasoning-parser";
    if let Some(parsing) = prompt.parsing {
        let is_described = model.text.response_template.as_ref().is_some_and(|template| template.has_reasoning());
        require!(parsing.reasoning.is_some() || format.is_some() || !is_described, FIELD, "{unknown}");
        return Ok(parsing.reasoning);
    }
    model.tokenizer_for(FIELD)?;
    let format = format.ok_or_else(|| ApiError::invalid(FIELD, unknown))?;
    // Outside a chat, a grammar applies from the first token and leaves no room for reasoning.
    if prompt.item.settings.grammar.is_some() {
        return Ok(None);
    }
    let ids = prompt.ids.clone();
    let find = move |model: &ResolvedModel| Ok(format.after_raw(&model.tokenizer_for(FIELD)?.decode(&ids, false)));
    preparation.run(preparation.bytes, find).await
}

fn build(format: ReasoningFormat, model: &ResolvedModel) -> Result<Arc<ThinkingAutomaton>, ApiError> {
    let table = ReasoningTable::new(format, model.tokenizer_for(FIELD)?, model.info.vocab_size);
    let can_close = table.rows.iter().all(|row| !row.is_inside || row.closing.is_some());
    require!(can_close, FIELD, "this model has no tokens for the mark that ends reasoning in the format `{format}`");
    let state = |ReasoningRow { next, is_inside, closing, opening }| ThinkingState {
        next,
        is_reasoning: is_inside,
        forced: closing,
        banned: opening,
    };
    let states = table.rows.into_iter().map(state).collect();
    let automaton = Arc::new(ThinkingAutomaton { classes: table.classes, states });
    model.text.thinking_automata.lock().insert(format, automaton.clone());
    Ok(automaton)
}
