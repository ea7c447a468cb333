//! SGLang's generating route, `POST /generate`.

use std::borrow::Cow;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use baton_protocol::{LogprobsMode, LogprobsWanted};
use baton_request::{
    Answer, ApiError, ChoiceUpdate, Delivery, ExpertsWanted, OneOrMany, OutputsWanted, Prompt, Request, TextWanted,
    limits, require,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::inputs::{Inputs, PerPrompt};
use super::meta_info::MetaInfo;
use super::sampling::SglangSampling;
use crate::caller::Caller;
use crate::http::Dialect;
use crate::json::{JsonDocument, LazyList, Prompts, refuse_fields};
use crate::routed_experts::{EncodedExperts, ExpertFields};
use crate::writer::ReplyWriter;

#[derive(Deserialize, JsonSchema)]
pub struct GenerateFields {
    sampling_params: Option<OneOrMany<SglangSampling>>,
    /// Each event repeats all that its choice has so far.
    stream: Option<bool>,
    return_logprob: Option<OneOrMany<bool>>,
    /// The prompt position where input logprobs begin. -1, the default, gives none.
    logprob_start_len: Option<OneOrMany<i32>>,
    top_logprobs_num: Option<OneOrMany<u32>>,
    /// Also score these ids at each position.
    #[schemars(with = "Option<OneOrMany<Vec<u32>>>")]
    token_ids_logprob: Option<Prompts>,
    return_text_in_logprobs: Option<bool>,
    return_entropy: Option<bool>,
    return_hidden_states: Option<OneOrMany<bool>>,
    return_prompt_token_ids: Option<bool>,
    /// Under a constraint, only false: it applies from the first token.
    require_reasoning: Option<bool>,
    /// The reasoning is ended after this many tokens, so that the answer begins.
    max_thinking_tokens: Option<i64>,
}

refuse_fields! {
    UnsupportedOutputs: return_flat_raw_output_top_logprobs, return_flat_raw_sampling_mask,
    return_flat_raw_top_logprobs, return_indexer_topk, return_sampling_mask,
    token_ids_logprob_rows, watermark,
}

/// One choice. A batch, or `n` above 1, gets a list of these.
#[derive(Serialize, JsonSchema)]
pub struct GenerateReply<'a> {
    /// Absent without a tokenizer.
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<Cow<'a, str>>,
    output_ids: &'a [u32],
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
    meta_info: MetaInfo<'a>,
    /// The choice's place in the list.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
}

pub struct Generate {
    inputs: Inputs,
    text_in_logprobs: bool,
    arrived: Instant,
}

impl Generate {
    fn is_list(&self, answer: &Answer) -> bool {
        self.inputs.is_batch || answer.prompts[0].choices.len() > 1
    }

    fn reply<'a>(&'a self, answer: &'a Answer, update: ChoiceUpdate) -> GenerateReply<'a> {
        let prompt = &answer.prompts[update.prompt];
        let choice = &prompt.choices[update.choice];
        let names = if self.text_in_logprobs { answer.model.tokenizer.as_ref() } else { None };
        let elapsed = self.arrived.elapsed().as_secs_f64();
        let experts = EncodedExperts::for_sglang(answer, update);
        GenerateReply {
            text: answer.model.tokenizer.is_some().then(|| choice.produced.text()),
            output_ids: &choice.produced.ids,
            prompt_token_ids: prompt.outputs.prompt.then_some(&prompt.token_ids),
            meta_info: MetaInfo::of(&self.inputs.ids[update.prompt], prompt, choice, experts, names, elapsed),
            index: self.is_list(answer).then_some(prompt.first_index + update.choice),
        }
    }
}

impl Dialect for Generate {
    fn parse(document: JsonDocument, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let (mut request, inputs) = Inputs::read(document, caller)?;
        let fields: GenerateFields = document.read()?;
        document.read::<UnsupportedOutputs>()?;
        let experts: ExpertFields = document.read()?;
        let count = request.items.len();
        let params = fields.sampling_params.unwrap_or(OneOrMany::One(SglangSampling::default()));
        let params = PerPrompt::new("sampling_params", Some(params), count)?;
        let settings =
            params.try_map(|params| params.into_settings(fields.max_thinking_tokens, document.memory).map(Arc::new))?;
        let scored = PerPrompt::new("return_logprob", fields.return_logprob, count)?;
        let starts = PerPrompt::new("logprob_start_len", fields.logprob_start_len, count)?;
        let tops = PerPrompt::new("top_logprobs_num", fields.top_logprobs_num, count)?;
        let asked_ids = fields.token_ids_logprob.map(|ids| ids.0.try_map(scored_ids)).transpose()?;
        let asked_ids = PerPrompt::new("token_ids_logprob", asked_ids, count)?;
        let hidden_states = PerPrompt::new("return_hidden_states", fields.return_hidden_states, count)?;
        let text_in_logprobs = fields.return_text_in_logprobs == Some(true);

        for (index, item) in request.items.iter_mut().enumerate() {
            let logprobs = (scored.get(index) == Some(&true)).then(|| LogprobsWanted {
                top: tops.get(index).copied().unwrap_or(0),
                ids: asked_ids.get(index).cloned().unwrap_or_default(),
            });
            let start = starts.get(index).copied().unwrap_or(-1);
            require!(start >= -1, "logprob_start_len", "must be -1 or a position in the prompt");
            let start = if logprobs.is_some() { u32::try_from(start).ok() } else { None };
            item.settings = settings.get(index).cloned().unwrap_or_default();
            let waits = fields.require_reasoning == Some(true) && item.settings.grammar.is_some();
            require!(!waits, "require_reasoning", "a constraint can follow reasoning only in a chat");
            let mut outputs = OutputsWanted {
                text: if text_in_logprobs {
                    TextWanted::Required("return_text_in_logprobs")
                } else {
                    TextWanted::IfPossible
                },
                prompt: fields.return_prompt_token_ids == Some(true),
                prompt_logprobs: start.and(logprobs.clone()),
                // As in SGLang, the token at the start is listed without a score.
                prompt_logprobs_from: start.map_or(0, |start| start + 1),
                logprobs,
                entropy: fields.return_entropy == Some(true),
                hidden_states: hidden_states.get(index) == Some(&true),
                usual_logprobs_mode: LogprobsMode::Scaled,
                ..OutputsWanted::default()
            };
            experts.apply(&mut outputs, ExpertsWanted::Unwanted)?;
            item.outputs = Arc::new(outputs);
        }
        if fields.stream == Some(true) {
            request.delivery = Delivery::Cumulative;
        }
        Ok((request, Self { inputs, text_in_logprobs, arrived: Instant::now() }))
    }

    fn spell(&self, field: &str) -> String {
        self.inputs.spell(field)
    }

    fn write_whole(&self, answer: &Answer, out: &mut ReplyWriter) -> io::Result<()> {
        let mut replies = answer.every_choice().map(|update| self.reply(answer, update));
        if self.is_list(answer) { out.json(&LazyList::new(replies)) } else { out.json(&replies.next()) }
    }

    fn write_update(&mut self, answer: &Answer, update: ChoiceUpdate, events: &mut ReplyWriter) -> io::Result<()> {
        events.event(&self.reply(answer, update))
    }
}

fn scored_ids(ids: Prompt) -> Result<Vec<u32>, ApiError> {
    match ids {
        Prompt::Tokens(ids) if ids.len() <= limits::SCORED_IDS => Ok(ids),
        _ => Err(ApiError::invalid(
            "token_ids_logprob",
            format_args!("must be at most {} token ids", limits::SCORED_IDS),
        )),
    }
}
