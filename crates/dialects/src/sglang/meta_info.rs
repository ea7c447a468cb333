//! SGLang's `meta_info`: everything about a choice but its text and ids.

use std::borrow::Cow;

use baton_protocol::{Logprobs, LogprobsWanted};
use baton_text::Tokenizer;
use schemars::JsonSchema;
use serde::Serialize;

use crate::answer::{Choice, Finish, Part, Timings};
use crate::http::choices::Stop;
use crate::http::lazy::Lazy;
use crate::http::logprobs::floored;

#[derive(Serialize, JsonSchema)]
pub struct MetaInfo<'a> {
    id: &'a str,
    /// Null until the choice ends.
    finish_reason: Option<FinishReason<'a>>,
    prompt_tokens: u32,
    completion_tokens: u32,
    cached_tokens: u32,
    #[serde(flatten)]
    logprobs: Option<Scores<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_token_entropy: Option<&'a [f32]>,
    /// Once the choice has ended: first the states of all prompt tokens, then one for each generated token that was run.
    #[serde(skip_serializing_if = "Option::is_none")]
    hidden_states: Option<Lazy<'a, HiddenStates<'a>>>,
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
    timings: Option<Timings>,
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
    Prompt(Lazy<'a, &'a [f32]>),
    Token(&'a [f32]),
}

/// A logprob, a token id, and with `return_text_in_logprobs` the token's text.
#[derive(Serialize, JsonSchema)]
struct Scored<'a>(Option<f32>, u32, Option<Cow<'a, str>>);

type Alternatives<'a> = Option<Lazy<'a, Option<Lazy<'a, Scored<'a>>>>>;

/// Input lists begin at `logprob_start_len`, and their first entry has no score.
#[derive(Serialize, JsonSchema)]
struct Scores<'a> {
    input_token_logprobs: Lazy<'a, Scored<'a>>,
    output_token_logprobs: Lazy<'a, Scored<'a>>,
    /// The mean of the input logprobs.
    normalized_prompt_logprob: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    input_top_logprobs: Alternatives<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_top_logprobs: Alternatives<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    input_token_ids_logprobs: Alternatives<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_token_ids_logprobs: Alternatives<'a>,
}

impl<'a> MetaInfo<'a> {
    /// `names` gives logprobs their text. `elapsed` is in seconds.
    pub fn of(id: &'a str, part: &'a Part, choice: &'a Choice, names: Option<&'a Tokenizer>, elapsed: f64) -> Self {
        let timings = part.summary.as_ref().map(|_| Timings::of(std::slice::from_ref(part)));
        let speculated = part.summary.as_ref().filter(|summary| summary.verify_steps > 0);
        Self {
            id,
            finish_reason: choice.finish.as_ref().map(|finish| FinishReason::of(finish, choice.generated)),
            prompt_tokens: part.prompt_tokens,
            completion_tokens: choice.generated,
            cached_tokens: part.prompt.cached_tokens,
            logprobs: part.report.logprobs.as_ref().map(|wanted| Scores::of(part, choice, wanted, names)),
            output_token_entropy: part.report.entropy.then_some(&choice.produced.entropy),
            // Repeating them in every event of a cumulative stream would be megabytes for each token.
            hidden_states: (part.report.hidden_states && choice.finish.is_some()).then(|| hidden_states(part, choice)),
            e2e_latency: choice.finish.as_ref().map(|_| elapsed),
            spec_verify_ct: speculated.map(|summary| summary.verify_steps),
            spec_accept_token_num: speculated.map(|summary| summary.accepted_tokens),
            timings,
        }
    }
}

impl<'a> FinishReason<'a> {
    fn of(finish: &'a Finish, length: u32) -> Self {
        match finish {
            Finish::EndOfSequence(id) | Finish::StopToken(id) => Self::Stop { matched: Stop::Id(*id) },
            Finish::StopText(text) => Self::Stop { matched: Stop::Text(text) },
            Finish::Length => Self::Length { length },
            Finish::Abort => Self::Abort { message: "Aborted", status_code: None, err_type: None },
        }
    }
}

fn hidden_states<'a>(part: &'a Part, choice: &'a Choice) -> Lazy<'a, HiddenStates<'a>> {
    let prompt = HiddenStates::Prompt(Lazy::new(part.prompt.hidden_states.iter().map(|state| &**state)));
    // The first token was drawn from the prompt's last state.
    let tokens = choice.produced.hidden_states.iter().skip(1).map(|state| HiddenStates::Token(state));
    Lazy::new([prompt].into_iter().chain(tokens))
}

/// The lists that a prompt and an output both have.
struct Lists<'a> {
    chosen: Lazy<'a, Scored<'a>>,
    top: Alternatives<'a>,
    asked: Alternatives<'a>,
}

impl<'a> Lists<'a> {
    fn of(
        positions: impl Iterator<Item = (u32, Option<&'a Logprobs>)> + Clone + 'a,
        wanted: &'a LogprobsWanted,
        names: Option<&'a Tokenizer>,
    ) -> Self {
        let entry =
            move |id, logprob: Option<f32>| Scored(logprob.map(floored), id, names.map(|names| names.token_text(id)));
        let entries = move |ids: &'a [u32], logprobs: &'a [f32]| {
            Lazy::new(ids.iter().zip(logprobs).map(move |(&id, &logprob)| entry(id, Some(logprob))))
        };
        let scores = positions.clone().map(|(_, scores)| scores);
        let top = scores.clone().map(move |scores| {
            scores.map(|it| Lazy::new(it.top.iter().map(move |&(id, logprob)| entry(id, Some(logprob)))))
        });
        let asked = scores.map(move |scores| scores.map(|it| entries(&wanted.ids, &it.ids)));
        Self {
            chosen: Lazy::new(positions.map(move |(id, scores)| entry(id, scores.map(|scores| scores.logprob)))),
            top: (wanted.top > 0).then(|| Lazy::new(top)),
            asked: (!wanted.ids.is_empty()).then(|| Lazy::new(asked)),
        }
    }
}

impl<'a> Scores<'a> {
    fn of(part: &'a Part, choice: &'a Choice, wanted: &'a LogprobsWanted, names: Option<&'a Tokenizer>) -> Self {
        let (first, scored) = part.scored_prompt();
        let unscored = part.prompt_ids.get(first - 1).filter(|_| part.report.prompt_logprobs.is_some());
        let scored = scored.map(|(id, scores)| (id, Some(scores)));
        let input = Lists::of(unscored.map(|&id| (id, None)).into_iter().chain(scored), wanted, names);
        let generated = choice.produced.ids.iter().copied().zip(choice.produced.logprobs.iter().map(Some));
        let output = Lists::of(generated, wanted, names);
        let prompt = &part.prompt.logprobs;
        let sum: f64 = prompt.iter().map(|scores| f64::from(floored(scores.logprob))).sum();
        Self {
            input_token_logprobs: input.chosen,
            output_token_logprobs: output.chosen,
            normalized_prompt_logprob: (!prompt.is_empty()).then(|| sum / prompt.len() as f64),
            input_top_logprobs: input.top,
            output_top_logprobs: output.top,
            input_token_ids_logprobs: input.asked,
            output_token_ids_logprobs: output.asked,
        }
    }
}
