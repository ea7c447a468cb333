//! Translates an answer to `baton.v1` messages.

use std::collections::VecDeque;
use std::mem::take;

use baton_protocol::{Logprobs, LogprobsWanted};
use baton_request::{Answer, FinishCause, PromptAnswer, TextWanted, VersionSpan};
use baton_wire::v1::{self, generate_response::MatchedStop};
use prost::Message;

use crate::usage::{TimingsMs, Usage};

/// A result that comes in pieces has about this much in each message. Most clients take up to 4 MiB.
const MESSAGE_BYTES: usize = 1 << 20;

/// How much one message about the prompt may hold. It always has a position, if one is left.
#[derive(Clone, Copy)]
pub struct PieceLimit {
    positions: usize,
    bytes: usize,
}

impl PieceLimit {
    const NONE: Self = Self { positions: usize::MAX, bytes: usize::MAX };

    pub fn of(output: &v1::Output) -> Self {
        let positions = output.prompt_positions_per_message as usize;
        Self {
            positions: if positions == 0 { usize::MAX } else { positions },
            bytes: if output.prompt_in_pieces { MESSAGE_BYTES } else { usize::MAX },
        }
    }
}

/// Moves what a choice has produced into a message.
pub fn choice_message(prompt: &mut PromptAnswer, index: usize) -> v1::GenerateResponse {
    let choice = &mut prompt.choices[index];
    let produced = &mut choice.produced;
    let (finish_reason, matched_stop) = match &choice.finish {
        None => (v1::FinishReason::Unspecified, None),
        Some(FinishCause::Length) => (v1::FinishReason::Length, None),
        Some(FinishCause::Abort) => (v1::FinishReason::Abort, None),
        Some(FinishCause::EndOfSequence(id) | FinishCause::StopToken(id)) => {
            (v1::FinishReason::Stop, Some(MatchedStop::StopTokenId(*id)))
        }
        Some(FinishCause::StopText(text)) => (v1::FinishReason::Stop, Some(MatchedStop::StopText(text.clone()))),
    };
    let scores = take(&mut produced.logprobs);
    let logprobs = token_logprobs(produced.ids.iter().copied().zip(&scores), &prompt.outputs.logprobs);
    let text = if prompt.outputs.text == TextWanted::Unwanted { String::new() } else { produced.text().into_owned() };
    let span = |VersionSpan { version, start, end }: &VersionSpan| v1::VersionSpan {
        version: version.to_string(),
        start: *start,
        end: *end,
    };
    v1::GenerateResponse {
        index: index as u32,
        weight_version: choice.spans.last().map_or(&prompt.version, |span| &span.version).to_string(),
        weight_versions: if choice.finish.is_some() { choice.spans.iter().map(span).collect() } else { Vec::new() },
        token_ids: take(&mut produced.ids),
        finish_reason: finish_reason.into(),
        matched_stop,
        logprobs,
        entropy: take(&mut produced.entropy),
        hidden_states: vectors(take(&mut produced.hidden_states)),
        routed_experts: take(&mut choice.routed_experts).into_iter().map(u32::from).collect(),
        text,
        ..Default::default()
    }
}

/// Gives nothing unless scores, hidden states or routed experts of the prompt were asked for.
pub fn prompt_results(answer: &mut Answer, limit: PieceLimit) -> VecDeque<v1::PromptResult> {
    let (prompt, mut pieces) = (&mut answer.prompts[0], VecDeque::new());
    let shape = answer.model.info.experts.filter(|_| prompt.outputs.routed_experts.are_given());
    if prompt.outputs.prompt_logprobs.is_none() && !prompt.outputs.hidden_states && shape.is_none() {
        return pieces;
    }
    let width = shape.map_or(0, |shape| shape.width());
    let mut experts = take(&mut prompt.result.routed_experts).into_iter().map(u32::from);
    let (mut start, scored) = prompt.scored_tokens();
    let mut logprobs = token_logprobs(scored, &prompt.outputs.prompt_logprobs).into_iter();
    prompt.result.logprobs = Vec::new();
    let mut states = vectors(take(&mut prompt.result.hidden_states)).into_iter();
    let position_bytes = first_bytes(logprobs.as_slice()) + first_bytes(states.as_slice()) + size_of::<u16>() * width;
    let positions = limit.positions.min(limit.bytes / position_bytes.max(1)).max(1);
    while pieces.is_empty() || logprobs.len() + states.len() + experts.len() > 0 {
        let result = v1::PromptResult {
            logprobs_start: start as u32,
            logprobs: logprobs.by_ref().take(positions).collect(),
            hidden_states: states.by_ref().take(positions).collect(),
            routed_experts: experts.by_ref().take(positions.saturating_mul(width).max(1)).collect(),
        };
        start += result.logprobs.len();
        pieces.push_back(result);
    }
    pieces
}

/// The entries of a result differ in size only by the few bytes of their ids, so the first stands for all.
fn first_bytes(entries: &[impl Message]) -> usize {
    entries.first().map_or(0, Message::encoded_len)
}

/// The answer must be complete.
pub fn whole_generation(mut answer: Answer) -> v1::GenerateUnaryResponse {
    let (usage, timings) = (Some(usage(&answer)), Some(timings(&answer)));
    let result = prompt_results(&mut answer, PieceLimit::NONE).pop_front();
    let prompt = &mut answer.prompts[0];
    v1::GenerateUnaryResponse {
        choices: (0..prompt.choices.len()).map(|index| choice_message(prompt, index)).collect(),
        prompt: result,
        usage,
        timings,
        request_id: take(&mut prompt.id),
    }
}

pub fn embeddings(mut answer: Answer) -> v1::EmbedResponse {
    let states = answer.prompts.iter_mut().map(|prompt| prompt.result.embedding.take().unwrap_or_default()).collect();
    let weight_version = answer.version.to_string();
    v1::EmbedResponse { embeddings: vectors(states), usage: Some(usage(&answer)), weight_version }
}

pub fn embedding_pieces(whole: v1::EmbedResponse) -> Vec<v1::EmbedResponse> {
    let count = (MESSAGE_BYTES / first_bytes(&whole.embeddings).max(1)).max(1);
    let (mut left, mut pieces) = (whole.embeddings.into_iter(), Vec::new());
    while pieces.is_empty() || left.len() > 0 {
        let embeddings = left.by_ref().take(count).collect();
        let (usage, weight_version) = (whole.usage.filter(|_| left.len() == 0), whole.weight_version.clone());
        pieces.push(v1::EmbedResponse { embeddings, usage, weight_version });
    }
    pieces
}

fn token_logprobs<'a>(
    positions: impl Iterator<Item = (u32, &'a Logprobs)>,
    wanted: &Option<LogprobsWanted>,
) -> Vec<v1::TokenLogprobs> {
    let entry = |(token_id, logprob)| v1::Logprob { token_id, logprob };
    let asked = wanted.as_ref().map_or(&[][..], |wanted| &wanted.ids);
    let scored = positions.map(|(token_id, scores)| v1::TokenLogprobs {
        token_id,
        logprob: scores.logprob,
        rank: scores.rank,
        top: scores.top.iter().copied().map(entry).collect(),
        requested: asked.iter().copied().zip(scores.ids.iter().copied()).map(entry).collect(),
    });
    scored.collect()
}

fn vectors(states: Vec<Vec<f32>>) -> Vec<v1::Vector> {
    states.into_iter().map(|values| v1::Vector { values }).collect()
}

pub fn usage(answer: &Answer) -> v1::Usage {
    let usage = Usage::of(&answer.prompts);
    v1::Usage {
        prompt_tokens: usage.prompt_tokens as u32,
        completion_tokens: usage.completion_tokens as u32,
        cached_tokens: usage.prompt_tokens_details.cached_tokens as u32,
        verify_steps: usage.completion_tokens_details.verify_steps as u32,
        accepted_draft_tokens: usage.completion_tokens_details.accepted_draft_tokens as u32,
    }
}

pub fn timings(answer: &Answer) -> v1::Timings {
    let TimingsMs { queue_ms, prefill_ms, transfer_ms, other_ms, first_token_ms, decode_ms } =
        TimingsMs::of(&answer.prompts);
    v1::Timings { queue_ms, prefill_ms, transfer_ms, other_ms, first_token_ms, decode_ms }
}
