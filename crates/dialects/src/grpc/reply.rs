//! Translates an answer to `baton.v1` messages.

use std::collections::VecDeque;
use std::mem::take;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use baton_protocol::{Logprobs, LogprobsWanted};
use baton_request::{Answer, ChoiceUpdate, FinishCause, PromptAnswer, ResolvedModel, TextWanted};
use baton_wire::v1::{self, generate_response::MatchedStop};
use tonic::Status;

use super::error::grpc_status;
use crate::usage::{TimingsMs, Usage};

/// The stream of messages of one `Generate` call.
pub struct GenerateResponses {
    answer: Answer,
    /// One message about the prompt holds at most this many positions.
    piece: usize,
    /// The messages about the prompt that are still to be sent. The update in `held` waits behind them.
    pieces: VecDeque<v1::PromptResult>,
    held: Option<ChoiceUpdate>,
    is_first: bool,
}

impl GenerateResponses {
    /// If `piece` is 0, all the prompt's results go in one message.
    pub fn new(answer: Answer, piece: u32) -> Self {
        let piece = if piece == 0 { usize::MAX } else { piece as usize };
        Self { answer, piece, pieces: VecDeque::new(), held: None, is_first: true }
    }

    fn message(&mut self, update: ChoiceUpdate) -> v1::GenerateResponse {
        let is_first = take(&mut self.is_first);
        let prompt = &mut self.answer.prompts[0];
        let request_id = if is_first { prompt.id.clone() } else { String::new() };
        if is_first && (prompt.outputs.prompt_logprobs.is_some() || prompt.outputs.hidden_states) {
            self.pieces = prompt_results(prompt, self.piece);
        }
        if let Some(piece) = self.pieces.pop_front() {
            self.held = Some(update);
            return v1::GenerateResponse { request_id, prompt: Some(piece), ..Default::default() };
        }
        let choice = &mut prompt.choices[update.choice];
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
        let logprobs = token_logprobs(produced.ids.iter().copied().zip(&produced.logprobs), &prompt.outputs.logprobs);
        let text =
            if prompt.outputs.text == TextWanted::Unwanted { String::new() } else { produced.text().into_owned() };
        let mut message = v1::GenerateResponse {
            index: update.choice as u32,
            token_ids: take(&mut produced.ids),
            finish_reason: finish_reason.into(),
            matched_stop,
            logprobs,
            entropy: take(&mut produced.entropy),
            hidden_states: vectors(take(&mut produced.hidden_states)),
            text,
            request_id,
            ..Default::default()
        };
        self.answer.mark_sent(update);
        if self.answer.is_complete() {
            (message.usage, message.timings) = (Some(usage(&self.answer)), Some(timings(&self.answer)));
        }
        message
    }
}

impl futures::Stream for GenerateResponses {
    type Item = Result<v1::GenerateResponse, Status>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        let update = match self.held.take() {
            Some(update) => Some(Ok(update)),
            None => ready!(self.answer.poll_update(context)),
        };
        Poll::Ready(update.map(|update| match update {
            Ok(update) => Ok(self.message(update)),
            Err(error) => Err(grpc_status(error.respell(super::request::spell))),
        }))
    }
}

fn prompt_results(prompt: &mut PromptAnswer, piece: usize) -> VecDeque<v1::PromptResult> {
    let (mut start, scored) = prompt.scored_tokens();
    let mut logprobs = token_logprobs(scored, &prompt.outputs.prompt_logprobs).into_iter();
    prompt.result.logprobs = Vec::new();
    let mut states = vectors(take(&mut prompt.result.hidden_states)).into_iter();
    let mut pieces = VecDeque::new();
    while pieces.is_empty() || logprobs.len() + states.len() > 0 {
        let result = v1::PromptResult {
            logprobs_start: start as u32,
            logprobs: logprobs.by_ref().take(piece).collect(),
            hidden_states: states.by_ref().take(piece).collect(),
        };
        start += result.logprobs.len();
        pieces.push_back(result);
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

fn usage(answer: &Answer) -> v1::Usage {
    let usage = Usage::of(&answer.prompts);
    v1::Usage {
        prompt_tokens: usage.prompt_tokens as u32,
        completion_tokens: usage.completion_tokens as u32,
        cached_tokens: usage.prompt_tokens_details.cached_tokens as u32,
        verify_steps: usage.completion_tokens_details.verify_steps as u32,
        accepted_draft_tokens: usage.completion_tokens_details.accepted_draft_tokens as u32,
    }
}

fn timings(answer: &Answer) -> v1::Timings {
    let TimingsMs { queue_ms, prefill_ms, transfer_ms, other_ms, first_token_ms, decode_ms } =
        TimingsMs::of(&answer.prompts);
    v1::Timings { queue_ms, prefill_ms, transfer_ms, other_ms, first_token_ms, decode_ms }
}

pub fn embeddings(mut answer: Answer) -> v1::EmbedResponse {
    let states = answer.prompts.iter_mut().map(|prompt| prompt.result.embedding.take().unwrap_or_default()).collect();
    v1::EmbedResponse { embeddings: vectors(states), usage: Some(usage(&answer)) }
}

pub fn model_info(model: &ResolvedModel) -> v1::ModelInfo {
    let info = &model.info;
    let defaults = info.defaults;
    v1::ModelInfo {
        name: model.name.clone(),
        source: info.source.clone(),
        model_type: info.model_type.clone(),
        architectures: info.architectures.clone(),
        vocab_size: info.vocab_size,
        hidden_size: info.hidden_size,
        max_model_len: model.max_length,
        eos_token_ids: info.eos_ids.clone(),
        default_sampling: Some(v1::Sampling {
            temperature: defaults.temperature,
            top_k: defaults.top_k,
            top_p: defaults.top_p,
            min_p: defaults.min_p,
            repetition_penalty: defaults.repetition_penalty,
            frequency_penalty: defaults.frequency_penalty,
            presence_penalty: defaults.presence_penalty,
            max_tokens: defaults.max_tokens,
            ..Default::default()
        }),
        has_tokenizer: model.tokenizer.is_some(),
        base_model: if model.is_adapter { info.served_name.clone() } else { String::new() },
    }
}
