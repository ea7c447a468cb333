//! Decides what a job reports for trainers: the mode of its logprobs, and its routed experts.

use std::sync::Arc;

use baton_protocol::{Job, LogprobsMode, ModelInfo};

use crate::error::ApiError;
use crate::request::{ExpertsWanted, OutputsWanted};
use crate::sampling::SamplingOptions;
use crate::{limits, require};

/// What the router's flags say about outputs.
#[derive(Clone, Copy)]
pub struct OutputFlags {
    pub max_logprobs: u32,
    pub logprobs_mode: Option<LogprobsMode>,
    pub routed_experts: bool,
}

/// Sets the mode of a job that is complete otherwise. It stays raw wherever the mode would give the same numbers, so
/// that workers of earlier releases can still take the job.
pub(super) fn set_logprobs_mode(
    job: &mut Job,
    sampling: &SamplingOptions,
    outputs: &OutputsWanted,
    flags: OutputFlags,
) -> Result<(), ApiError> {
    let mode = outputs.logprobs_mode.or(flags.logprobs_mode).unwrap_or(outputs.usual_logprobs_mode);
    // A temperature can mean nothing else to a request that samples nothing. Without one, the model's default
    // temperature would distort the scores that evaluations ask for.
    let scores_answer = job.choices.is_empty() && job.prompt_logprobs.is_some() && sampling.temperature.is_some();
    let is_sampled = !job.choices.is_empty() && job.output_logprobs.is_some();
    if mode == LogprobsMode::Raw || !(scores_answer || is_sampled) {
        return Ok(());
    }
    let is_masked = job.grammar.is_some() || job.has_token_rules() || job.min_tokens > 0;
    require!(
        !(scores_answer && is_masked),
        "temperature",
        "cannot apply to the prompt's scores together with a constraint, bad words or a thinking budget"
    );
    let params = &job.sampling;
    let scored = job.prompt.len() - job.prompt_logprobs_from as usize;
    require!(
        !(scores_answer && params.needs_generated_tokens()) || scored <= limits::PENALIZED_SCORES,
        "temperature",
        "can apply to at most {} scores of the prompt together with penalties",
        limits::PENALIZED_SCORES
    );
    let is_adjusted = is_masked || !params.logit_bias.is_empty() || params.needs_generated_tokens();
    let is_filtered = mode == LogprobsMode::Processed && params.has_filters();
    if is_adjusted || is_filtered || ![0.0, 1.0].contains(&params.temperature) {
        Arc::make_mut(&mut job.sampling).logprobs_mode = mode;
        job.scales_prompt_logprobs = scores_answer;
    }
    Ok(())
}

/// Returns the position from which the job reports routed experts, and notes in `outputs` if a flag asks for them.
pub(super) fn routed_experts_from(
    outputs: &mut Arc<OutputsWanted>,
    prompt_tokens: u32,
    model: &ModelInfo,
    flags: OutputFlags,
) -> Result<Option<u32>, ApiError> {
    if outputs.routed_experts == ExpertsWanted::IfEnabled && flags.routed_experts && model.experts.is_some() {
        Arc::make_mut(outputs).routed_experts = ExpertsWanted::Enabled;
    }
    if !outputs.routed_experts.are_given() {
        return Ok(None);
    }
    require!(
        model.experts.is_some(),
        "return_routed_experts",
        "this model has no routed experts, or its workers run a release that does not report them"
    );
    require!(outputs.routed_experts_from <= prompt_tokens, "routed_experts_start_len", "is past the prompt's end");
    Ok(Some(outputs.routed_experts_from))
}
