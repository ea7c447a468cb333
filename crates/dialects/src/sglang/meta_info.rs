//! SGLang's `meta_info`: everything about a choice but its text and ids.

use std::borrow::Cow;

use baton_protocol::{Logprobs, LogprobsWanted};
use baton_request::{AnswerChoice, FinishCause, PromptAnswer, VersionSpan};
use baton_text::Tokenizer;
use schemars::JsonSchema;
use serde::Serialize;

use crate::json::LazyList;
use crate::openai::choices::Stop;
use crate::openai::logprobs::floored;
use crate::routed_experts::EncodedExperts;
use crate::usage::TimingsMs;

#[derive(Serialize, JsonSchema)]
pub struct MetaInfo<'a> {
    id: &'a str,
    /// Null until the choice ends.
    finish_reason: Option<FinishReason<'a>>,
    prompt_tokens: u32,
    completion_tokens: u32,
    cached_tokens: u32,
    /// The name of the version that gave the latest token.
    weight_version: &'a str,
    /// Once the choice has ended: the versions that gave its tokens, and the one that first computed the prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    weight_versions: Option<&'a [VersionSpan]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prefill_weight_versions: Option<&'a [VersionSpan]>,
    #[serde(flatten)]
    logprobs: Option<SglangScores<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_token_entropy: Option<&'a [f32]>,
    /// Once the choice has ended: first the states of all prompt tokens, then one for each generated token that was run.
    #[serde(skip_serializing_if = "Option::is_none")]
    hidden_states: Option<LazyList<'a, HiddenStates<'a>>>,
    /// Once the choice has ended: base64 of int32 values, of positions by layers by top-k.
    #[serde(skip_serializing_if = "Option::is_none")]
    routed_experts: Option<EncodedExperts<'a>>,
    /// In seconds, once the choice has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    e2e_latency: Option<f64>,
    /// With speculative decoding: the steps that checked draft tokens, and the tokens that they accepted.
    #[serde(skip_serializing_if = "Option::is_none")]
    spec_verify_ct: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    spec_accept_token_num: Option<u32>,
    /// Once all choices of the prompt have ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<TimingsMs>,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum FinishReason<'a> {
    Stop { matched: Stop<'a> },
    Length { length: u32 },
    Abort { message: &'static str, status_code: Option<u16>, err_type: Option<&'static str> },
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum HiddenStates<'a> {
    Prompt(LazyList<'a, &'a [f32]>),
    Token(&'a [f32]),
}

/// A logprob, a token id, and with `return_text_in_logprobs` the token's text.
#[derive(Serialize, JsonSchema)]
struct Scored<'a>(Option<f32>, u32, Option<Cow<'a, str>>);

type AlternativeLists<'a> = Option<LazyList<'a, Option<LazyList<'a, Scored<'a>>>>>;

/// Input lists begin at `logprob_start_len`, and their first entry has no score.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Scores")]
struct SglangScores<'a> {
    input_token_logprobs: LazyList<'a, Scored<'a>>,
    output_token_logprobs: LazyList<'a, Scored<'a>>,
    /// The mean of the input logprobs.
    normalized_prompt_logprob: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    input_top_logprobs: AlternativeLists<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_top_logprobs: AlternativeLists<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    input_token_ids_logprobs: AlternativeLists<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_token_ids_logprobs: AlternativeLists<'a>,
}

impl<'a> MetaInfo<'a> {
    /// `names` gives logprobs their text. `elapsed` is in seconds.
    pub fn of(
        id: &'a str,
        prompt: &'a PromptAnswer,
        choice: &'a AnswerChoice,
        routed_experts: Option<EncodedExperts<'a>>,
        names: Option<&'a Tokenizer>,
        elapsed: f64,
    ) -> Self {
        let timings = prompt.summary.as_ref().map(|_| TimingsMs::of(std::slice::from_ref(prompt)));
        let speculated = prompt.summary.as_ref().filter(|summary| summary.verify_steps > 0);
        Self {
            id,
            finish_reason: choice.finish.as_ref().map(|finish| FinishReason::of(finish, choice.generated)),
            prompt_tokens: prompt.token_count,
            completion_tokens: choice.generated,
            cached_tokens: prompt.result.cached_tokens,
            weight_version: choice.spans.last().map_or(&*prompt.version, |span| &*span.version),
            weight_versions: choice.finish.is_some().then_some(&choice.spans),
            prefill_weight_versions: choice.finish.is_some().then_some(prompt.span.as_slice()),
            logprobs: prompt.outputs.logprobs.as_ref().map(|wanted| SglangScores::of(prompt, choice, wanted, names)),
            output_token_entropy: prompt.outputs.entropy.then_some(&choice.produced.entropy),
            // Repeating the states in every event of a cumulative stream would take megabytes for each token.
            hidden_states: (prompt.outputs.hidden_states && choice.finish.is_some())
                .then(|| hidden_states(prompt, choice)),
            routed_experts,
            e2e_latency: choice.finish.as_ref().map(|_| elapsed),
            spec_verify_ct: speculated.map(|summary| summary.verify_steps),
            spec_accept_token_num: speculated.map(|summary| summary.accepted_tokens),
            timings,
        }
    }
}

impl<'a> FinishReason<'a> {
    fn of(finish: &'a FinishCause, length: u32) -> Self {
        match finish {
            FinishCause::EndOfSequence(id) | FinishCause::StopToken(id) => Self::Stop { matched: Stop::Id(*id) },
            FinishCause::StopText(text) => Self::Stop { matched: Stop::Text(text) },
            FinishCause::Length => Self::Length { length },
            FinishCause::Abort => Self::Abort { message: "Aborted", status_code: None, err_type: None },
        }
    }
}

fn hidden_states<'a>(prompt: &'a PromptAnswer, choice: &'a AnswerChoice) -> LazyList<'a, HiddenStates<'a>> {
    let of_prompt = HiddenStates::Prompt(LazyList::new(prompt.result.hidden_states.iter().map(|state| &**state)));
    // The first token was sampled from the prompt's last state, which is listed already.
    let tokens = choice.produced.hidden_states.iter().skip(1).map(|state| HiddenStates::Token(state));
    LazyList::new([of_prompt].into_iter().chain(tokens))
}

/// The lists that a prompt and an output both have.
struct ScoreLists<'a> {
    chosen: LazyList<'a, Scored<'a>>,
    top: AlternativeLists<'a>,
    asked: AlternativeLists<'a>,
}

impl<'a> ScoreLists<'a> {
    fn of(
        positions: impl Iterator<Item = (u32, Option<&'a Logprobs>)> + Clone + 'a,
        wanted: &'a LogprobsWanted,
        names: Option<&'a Tokenizer>,
    ) -> Self {
        let entry =
            move |id, logprob: Option<f32>| Scored(logprob.map(floored), id, names.map(|names| names.token_text(id)));
        let entries = move |ids: &'a [u32], logprobs: &'a [f32]| {
            LazyList::new(ids.iter().zip(logprobs).map(move |(&id, &logprob)| entry(id, Some(logprob))))
        };
        let scores = positions.clone().map(|(_, scores)| scores);
        let top = scores.clone().map(move |scores| {
            scores.map(|it| LazyList::new(it.top.iter().map(move |&(id, logprob)| entry(id, Some(logprob)))))
        });
        let asked = scores.map(move |scores| scores.map(|it| entries(&wanted.ids, &it.ids)));
        Self {
            chosen: LazyList::new(positions.map(move |(id, scores)| entry(id, scores.map(|scores| scores.logprob)))),
            top: (wanted.top > 0).then(|| LazyList::new(top)),
            asked: (!wanted.ids.is_empty()).then(|| LazyList::new(asked)),
        }
    }
}

impl<'a> SglangScores<'a> {
    fn of(
        prompt: &'a PromptAnswer,
        choice: &'a AnswerChoice,
        wanted: &'a LogprobsWanted,
        names: Option<&'a Tokenizer>,
    ) -> Self {
        let (first, scored) = prompt.scored_tokens();
        let unscored = if prompt.outputs.prompt_logprobs.is_some() { prompt.token_ids.get(first - 1) } else { None };
        let scored = scored.map(|(id, scores)| (id, Some(scores)));
        let input = ScoreLists::of(unscored.map(|&id| (id, None)).into_iter().chain(scored), wanted, names);
        let generated = choice.produced.ids.iter().copied().zip(choice.produced.logprobs.iter().map(Some));
        let output = ScoreLists::of(generated, wanted, names);
        let inputs = &prompt.result.logprobs;
        let sum: f64 = inputs.iter().map(|scores| f64::from(floored(scores.logprob))).sum();
        Self {
            input_token_logprobs: input.chosen,
            output_token_logprobs: output.chosen,
            normalized_prompt_logprob: (!inputs.is_empty()).then(|| sum / inputs.len() as f64),
            input_top_logprobs: input.top,
            output_top_logprobs: output.top,
            input_token_ids_logprobs: input.asked,
            output_token_ids_logprobs: output.asked,
        }
    }
}
