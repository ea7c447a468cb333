//! `POST /generate`.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use baton_protocol::LogprobsWanted;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::inputs::{Inputs, PerPrompt};
use super::meta_info::MetaInfo;
use super::sampling::SamplingParams;
use crate::answer::{Answer, Update};
use crate::front::{ApiError, require};
use crate::http::dialect::Dialect;
use crate::http::json::{Document, Prompts, refuse_fields};
use crate::http::lazy::Lazy;
use crate::http::writer::Writer;
use crate::request::{Caller, OneOrMany, Prompt, Report, Request, Text, limits};

#[derive(Deserialize, JsonSchema)]
pub struct GenerateFields {
    sampling_params: Option<OneOrMany<SamplingParams>>,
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
}

refuse_fields! {
    UnsupportedOutputs: max_thinking_tokens, return_flat_raw_output_top_logprobs, return_flat_raw_sampling_mask,
    return_flat_raw_top_logprobs, return_indexer_topk, return_routed_experts, return_sampling_mask,
    token_ids_logprob_rows, watermark,
}

/// One choice. A batch, or `n` above 1, gets a list of these.
#[derive(Serialize, JsonSchema)]
pub struct GenerateReply<'a> {
    /// Absent without a tokenizer.
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a str>,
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
    stream: bool,
    text_in_logprobs: bool,
    arrived: Instant,
}

impl Generate {
    fn is_list(&self, answer: &Answer) -> bool {
        self.inputs.is_batch || answer.parts[0].choices.len() > 1
    }

    fn reply<'a>(&'a self, answer: &'a Answer, update: Update) -> GenerateReply<'a> {
        let part = &answer.parts[update.part];
        let choice = &part.choices[update.choice];
        let names = answer.tokenizer().filter(|_| self.text_in_logprobs);
        let elapsed = self.arrived.elapsed().as_secs_f64();
        GenerateReply {
            text: answer.tokenizer().map(|_| choice.produced.text.as_str()),
            output_ids: &choice.produced.ids,
            prompt_token_ids: part.report.prompt.then_some(&part.prompt_ids),
            meta_info: MetaInfo::of(&self.inputs.ids[update.part], part, choice, names, elapsed),
            index: self.is_list(answer).then_some(part.first_index + update.choice),
        }
    }
}

impl Dialect for Generate {
    fn parse(document: Document, caller: &Caller) -> Result<(Request, Self), ApiError> {
        let (mut request, inputs) = Inputs::read(document, caller)?;
        let fields: GenerateFields = document.read()?;
        document.read::<UnsupportedOutputs>()?;
        let count = request.items.len();
        let params = fields.sampling_params.unwrap_or(OneOrMany::One(SamplingParams::default()));
        let params = PerPrompt::new("sampling_params", Some(params), count)?;
        let settings = params.try_map(|params| params.into_settings(document.memory).map(Arc::new))?;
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
            let start = u32::try_from(start).ok().filter(|_| logprobs.is_some());
            item.settings = settings.get(index).cloned().unwrap_or_default();
            let waits = fields.require_reasoning == Some(true) && item.settings.grammar.is_some();
            require!(!waits, "require_reasoning", "a constraint can follow reasoning only in a chat");
            item.report = Arc::new(Report {
                text: if text_in_logprobs { Text::Required("return_text_in_logprobs") } else { Text::IfPossible },
                prompt: fields.return_prompt_token_ids == Some(true),
                prompt_logprobs: start.and(logprobs.clone()),
                // As in SGLang, the token at the start is listed without a score.
                prompt_logprobs_from: start.map_or(0, |start| start + 1),
                logprobs,
                entropy: fields.return_entropy == Some(true),
                hidden_states: hidden_states.get(index) == Some(&true),
                ..Report::default()
            });
        }
        Ok((request, Self { inputs, stream: fields.stream == Some(true), text_in_logprobs, arrived: Instant::now() }))
    }

    fn spell(&self, field: &str) -> String {
        self.inputs.spell(field)
    }

    fn write_whole(&self, answer: &Answer, out: &mut Writer) -> io::Result<()> {
        let mut replies = answer.every_choice().map(|update| self.reply(answer, update));
        if self.is_list(answer) { out.json(&Lazy::new(replies)) } else { out.json(&replies.next()) }
    }

    fn streams(&self) -> bool {
        self.stream
    }

    fn write_update(&self, answer: &mut Answer, update: Update, events: &mut Writer) -> io::Result<()> {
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
