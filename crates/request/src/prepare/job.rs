//! The last step of preparation: it checks every option against the model, and builds the job.

use baton_protocol::{Job, JobChoice, LogprobsWanted, ModelInfo};
use baton_text::{Constraint, NoCall, OutputOptions, StopTable};

use super::foreign;
use super::grammar::require_copies_fit;
use super::media::expand_media;
use super::outputs::{OutputFlags, routed_experts_from, set_logprobs_mode};
use super::pooled::is_unnormalized;
use super::tokenized::{CheckedGrammar, TokenizedPrompt};
use crate::answer::{AnswerFormat, Parsing};
use crate::batch::token_rule_bytes;
use crate::conversation::ReasoningText;
use crate::error::ApiError;
use crate::json::Alternatives;
use crate::model::ResolvedModel;
use crate::request::{OutputsWanted, TextWanted};
use crate::sampling::{SamplingOptions, check_ids};
use crate::{limits, require};

/// Returns each prompt's job, with the format of its answer. It also bounds what the prompts add up to.
pub fn validate_all(
    prompts: Vec<TokenizedPrompt>,
    model: &ResolvedModel,
    flags: OutputFlags,
) -> Result<Vec<(Job, AnswerFormat)>, ApiError> {
    let (mut sequences, mut copied_bytes, mut reported_numbers, mut experts) = (0, 0, 0, 0);
    let mut jobs: Vec<(Job, AnswerFormat)> = Vec::with_capacity(prompts.len());
    for prompt in prompts {
        let previous_text = jobs.last().and_then(|(_, format)| format.text.as_ref());
        let (job, format) = validate(prompt, model, flags, previous_text)?;
        let sampling = &format.settings.sampling;

        sequences += sampling.choices();
        require!(sequences <= limits::SEQUENCES, "n", "times the prompts is more than {}", limits::SEQUENCES);
        copied_bytes += job.grammar.as_deref().map_or(0, str::len) + sampling.copied_bytes() + token_rule_bytes(&job);
        require_copies_fit(copied_bytes)?;
        let numbers = format.outputs.numbers(job.prompt.len() as u32, job.max_tokens, &model.info);
        reported_numbers += sampling.choices() * numbers;
        require!(
            reported_numbers <= limits::REPORTED_NUMBERS,
            if job.hidden_states { "hidden_states" } else { "logprobs" },
            "the reply could hold more than {} numbers; ask for fewer, or for fewer tokens",
            limits::REPORTED_NUMBERS
        );
        experts += sampling.choices() * format.outputs.experts(job.prompt.len() + job.max_tokens as usize, &model.info);
        require!(
            experts <= limits::ROUTED_EXPERTS,
            "return_routed_experts",
            "the reply could hold more than {} experts; ask for fewer tokens or choices",
            limits::ROUTED_EXPERTS
        );
        jobs.push((job, format));
    }
    Ok(jobs)
}

fn validate(
    mut prompt: TokenizedPrompt,
    model: &ResolvedModel,
    flags: OutputFlags,
    previous_text: Option<&OutputOptions>,
) -> Result<(Job, AnswerFormat), ApiError> {
    let (settings, mut outputs, info) = (prompt.item.settings.clone(), prompt.item.outputs.clone(), &model.info);
    let sampling = &settings.sampling;
    sampling.check_counts()?;
    let params = sampling.params(info)?;
    check_logprobs(&outputs, info, flags.max_logprobs)?;
    let width = info.hidden_size;
    require!(outputs.dimensions.is_none_or(|wanted| wanted == width), "dimensions", "can only be the model's {width}");

    let media = expand_media(&mut prompt, model)?;
    let prompt_tokens = prompt.ids.len() as u32;
    let (min_tokens, max_tokens) =
        if outputs.pooled.is_some() { (0, 0) } else { sampling.length(prompt_tokens, model.max_length, info)? };
    require!(outputs.prompt_logprobs_from <= prompt_tokens + 1, "prompt_logprobs_start", "is past the prompt's end");

    let grammar = prompt.grammar.as_ref().map(|grammar| grammar.for_job(max_tokens)).transpose()?;
    let constraint = prompt.grammar.as_ref().and_then(CheckedGrammar::constraint);
    // Constrained content could look like a call, so calls are parsed only under a grammar that is meant to hold them.
    if let Some(parsing) = &mut prompt.parsing
        && !matches!(constraint, None | Some(Constraint::StructuralTag(_)))
    {
        parsing.tools.take_if(|_| !matches!(constraint, Some(Constraint::ToolCalls { .. })));
        // A grammar writes the marks of Baton's own formats, and knows nothing of a response template.
        (parsing.has_response_template, prompt.response) = (false, None);
    }
    let parsing = prompt.parsing.unwrap_or_default();
    let mut stop_ids = sampling.stop_ids(info, grammar.is_some())?;
    if grammar.is_none() && sampling.ignore_eos != Some(true) {
        let id = parsing.tools.and_then(|format| model.tokenizer.as_ref()?.special_id(format.stop_token()?));
        stop_ids.extend(id.filter(|id| *id < info.vocab_size && !info.eos_ids.contains(id)));
    }

    let choices = if max_tokens == 0 { 0 } else { sampling.choices() as u32 };
    let routed_experts_from = routed_experts_from(&mut outputs, prompt_tokens, info, flags)?;
    let mut job = Job {
        request_id: prompt.item.id,
        prompt: prompt.ids.into(),
        choices: (0..choices).map(|index| JobChoice { index, generated: Vec::new() }).collect(),
        sampling: params.into(),
        max_tokens,
        min_tokens,
        open_ended: (sampling.max_tokens.is_none() || sampling.max_tokens_gives_way)
            && prompt_tokens + max_tokens == model.max_length,
        stop_ids,
        bad_words: prompt.bad_words,
        thinking_budget: prompt.thinking_budget,
        grammar,
        output_logprobs: outputs.logprobs.clone(),
        prompt_logprobs: outputs.prompt_logprobs.clone(),
        prompt_logprobs_from: outputs.prompt_logprobs_from.min(prompt_tokens),
        scales_prompt_logprobs: false,
        entropy: outputs.entropy,
        routed_experts_from,
        hidden_states: outputs.hidden_states,
        embedding: outputs.pooled.is_some(),
        unnormalized: is_unnormalized(&outputs, info),
        second_segment: prompt.second_segment,
        priority: prompt.item.priority,
        cache_salt: prompt.item.cache_salt,
        media,
        foreign: None,
        // The cluster fills this in, since failover may move the job to a newer version of its adapter.
        adapter: None,
    };
    set_logprobs_mode(&mut job, sampling, &outputs, flags)?;
    if info.is_foreign {
        let requested = prompt.grammar.as_ref().and_then(|grammar| grammar.origin.grammar());
        job.foreign = Some(foreign::terms(&job, sampling, requested)?.into());
    }
    let mut text = None;
    if makes_text(outputs.text, sampling, model)? {
        let stops = stop_table(sampling.stops(), previous_text).with_regexes(prompt.stop_regexes);
        let options = text_options(sampling, stops, parsing, constraint);
        text = Some(OutputOptions { tool_types: prompt.tool_types, response: prompt.response, ..options });
    }
    let prompt_text = if outputs.prompt { prompt.text } else { None };
    Ok((job, AnswerFormat { text, parsing: prompt.parsing, prompt_text, settings, outputs }))
}

fn check_logprobs(outputs: &OutputsWanted, model: &ModelInfo, limit: u32) -> Result<(), ApiError> {
    for (field, wanted) in [("logprobs", &outputs.logprobs), ("prompt_logprobs", &outputs.prompt_logprobs)] {
        let Some(LogprobsWanted { top, ids }) = wanted else { continue };
        let vocabulary = model.vocab_size;
        let count = if *top == Alternatives::ALL { vocabulary } else { *top };
        require!(count <= vocabulary, field, "must be at most {vocabulary}, the size of the vocabulary");
        require!(count <= limit, field, "asks for {count} alternatives, and --max-logprobs allows {limit}");
        check_ids("logprob_token_ids", ids.iter(), limits::SCORED_IDS, model)?;
    }
    Ok(())
}

/// Stops need the answer's text even if the reply does not show it.
fn makes_text(wanted: TextWanted, sampling: &SamplingOptions, model: &ResolvedModel) -> Result<bool, ApiError> {
    let needed_by = match wanted {
        TextWanted::Required(field) => field,
        _ if !sampling.stops().is_empty() => "stop",
        _ if !sampling.stop_patterns().is_empty() => "stop_regex",
        TextWanted::IfPossible => return Ok(model.tokenizer.is_some()),
        TextWanted::Unwanted => return Ok(false),
    };
    model.tokenizer_for(needed_by)?;
    Ok(true)
}

fn text_options(
    sampling: &SamplingOptions,
    stops: StopTable,
    parsing: Parsing,
    constraint: Option<&Constraint>,
) -> OutputOptions {
    let (grammar_counts_first_space, calls_or_json) = match constraint {
        None | Some(Constraint::ToolCalls { instead: NoCall::Text, .. }) => (false, None),
        Some(Constraint::ToolCalls { instead: NoCall::Json(_), tools, .. }) => {
            (true, Some(tools.iter().map(|tool| tool.name.clone()).collect()))
        }
        Some(_) => (true, None),
    };
    OutputOptions {
        keep_special: sampling.skip_special_tokens == Some(false),
        keep_first_space: grammar_counts_first_space || parsing.continues_message,
        stops,
        keep_stop: sampling.include_stop_str_in_output == Some(true),
        min_tokens: sampling.min_tokens.unwrap_or(0) as usize,
        // The headers of channels are never content, so such reasoning is parsed and then added to the content.
        reasoning: parsing
            .reasoning
            .filter(|it| parsing.reasoning_text != ReasoningText::InContent || it.format.has_channels()),
        tools: parsing.tools,
        calls_or_json,
        ..OutputOptions::default()
    }
}

/// The prompts of a batch usually have equal stops, and then they share one table.
fn stop_table(stops: &[String], previous: Option<&OutputOptions>) -> StopTable {
    match previous {
        Some(previous) if previous.stops.strings().eq(stops) => previous.stops.clone(),
        _ => stops.iter().collect(),
    }
}
