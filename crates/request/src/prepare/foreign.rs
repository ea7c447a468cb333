//! Fits a request to a model that foreign engines serve, and refuses by name what they cannot be asked for.

use baton_protocol::{ForeignGrammar, ForeignTerms, Job, LogprobsMode};
use baton_text::Constraint;

use super::tokenized::TokenizedPrompt;
use crate::error::ApiError;
use crate::request::{RequestItem, RequestedGrammar};
use crate::sampling::SamplingOptions;

/// This comes first, so that nothing is fetched or compiled for a request that cannot run.
pub fn check_prompt(prompt: &TokenizedPrompt) -> Result<(), ApiError> {
    let RequestItem { settings, outputs, images, videos, audio, .. } = &prompt.item;
    let scores_ids = [&outputs.logprobs, &outputs.prompt_logprobs].into_iter().flatten().any(|it| !it.ids.is_empty());
    refuse_any([
        (!images.is_empty(), "images", "images"),
        (!videos.is_empty(), "videos", "videos"),
        (!audio.is_empty(), "audio_clips", "clips of audio"),
        (outputs.pooled.is_some(), "model", "embeddings and scores"),
        (outputs.hidden_states, "hidden_states", "hidden states"),
        (outputs.routed_experts.are_given(), "return_routed_experts", "routed experts"),
        (outputs.entropy, "entropy", "entropies"),
        (scores_ids, "logprob_token_ids", "logprobs of chosen tokens"),
        (!settings.sampling.banned_words().is_empty(), "bad_words", "bad words"),
        (settings.sampling.thinking_tokens()?.is_some(), "thinking_token_budget", "thinking budgets"),
    ])
}

pub fn terms(
    job: &Job,
    sampling: &SamplingOptions,
    grammar: Option<&RequestedGrammar>,
) -> Result<ForeignTerms, ApiError> {
    refuse_any([
        (job.scales_prompt_logprobs, "logprobs_mode", "scores of the prompt after temperature"),
        (job.sampling.logprobs_mode == LogprobsMode::Processed, "logprobs_mode", "logprobs after top-k and top-p"),
    ])?;
    let has_seed = sampling.seed.is_some_and(|seed| seed != -1);
    Ok(ForeignTerms { has_seed, grammar: grammar.map(translate).transpose()? })
}

fn translate(RequestedGrammar { field, spec }: &RequestedGrammar) -> Result<ForeignGrammar, ApiError> {
    let grammar = match &spec.constraint {
        Constraint::JsonSchema(schema) => ForeignGrammar::JsonSchema(schema.to_string()),
        Constraint::JsonObject => ForeignGrammar::JsonSchema(r#"{"type":"object"}"#.into()),
        Constraint::Regex(pattern) => ForeignGrammar::Regex(pattern.clone()),
        Constraint::Choice(choices) => {
            let choices = Vec::from_iter(choices.iter().map(|choice| escaped(choice)));
            ForeignGrammar::Regex(format!("({})", choices.join("|")))
        }
        Constraint::Grammar(text) => ForeignGrammar::Ebnf(text.clone()),
        Constraint::StructuralTag(tag) => ForeignGrammar::StructuralTag(tag.to_string()),
        Constraint::ToolCalls { .. } => return Err(refusal("tool_choice", "forced, strict and limited tool calls")),
    };
    refuse_any([
        (spec.whitespace.is_some(), "whitespace_pattern", "rules for whitespace"),
        (
            spec.reasoning.is_some(),
            *field,
            "constraints after reasoning, which the chat template may let you turn off,",
        ),
    ])?;
    Ok(grammar)
}

/// The engines' dialects of regex agree on these marks, and some refuse a backslash before any other.
fn escaped(text: &str) -> String {
    text.chars()
        .flat_map(|letter| r"\.+*?()|[]{}^$".contains(letter).then_some('\\').into_iter().chain([letter]))
        .collect()
}

fn refuse_any<const N: usize>(parts: [(bool, &str, &str); N]) -> Result<(), ApiError> {
    parts.into_iter().find(|(is_asked, ..)| *is_asked).map_or(Ok(()), |(_, field, what)| Err(refusal(field, what)))
}

fn refusal(field: &str, what: &str) -> ApiError {
    ApiError::invalid(field, format_args!("{what} need Baton's own workers, and vLLM or SGLang serves this model"))
}
