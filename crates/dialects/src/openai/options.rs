//! The request fields that OpenAI's routes and vLLM's tokens route have in common.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use baton_protocol::LogprobsWanted;
use baton_request::{
    Alternatives, Answer, AnswerChoice, ApiError, Delivery, GenerationSettings, OutputsWanted, Prompt, Request,
    RequestItem, VersionSpan, check_batch, join_salts, require,
};
use baton_text::Truncation;
use schemars::JsonSchema;
use serde::Deserialize;

use super::constraints::Constraints;
use super::logprobs::TokenNames;
use super::thinking::{CustomParams, least_budget, nested_budgets};
use crate::caller::Caller;
use crate::json::{JsonDocument, refuse_fields};

/// What a request says about itself rather than about its tokens.
#[derive(Deserialize, JsonSchema)]
pub struct Envelope {
    /// A model or an adapter. Optional when one model is served.
    model: Option<String>,
    /// SGLang's way to name an adapter.
    lora_path: Option<String>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    /// Becomes the reply's id, by which the request can be aborted.
    request_id: Option<String>,
    /// SGLang's name for `request_id`.
    rid: Option<String>,
    /// Lower runs sooner.
    priority: Option<i32>,
    /// Requests share cached prefixes only if their salts are equal.
    cache_salt: Option<String>,
    /// A second salt.
    extra_key: Option<String>,
    /// Add the ids of the prompt and of each choice to the reply.
    return_token_ids: Option<bool>,
    return_prompt_token_ids: Option<bool>,
    /// Name tokens in logprobs as `token_id:N`.
    return_tokens_as_token_ids: Option<bool>,
    /// Say which version of the model gave each span of a choice's tokens.
    return_weight_versions: Option<bool>,
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct StreamOptions {
    /// End with an event that has the usage and no choices.
    include_usage: Option<bool>,
    /// With `include_usage`, put the usage so far in every event.
    continuous_usage_stats: Option<bool>,
}

refuse_fields! {
    /// For the routes whose replies have no choices, and so no place for these.
    UnsupportedChoiceOutputs: return_routed_experts, return_weight_versions,
}

/// What the request's envelope asks of the reply.
pub struct ReplyOptions {
    pub id: String,
    pub created: u64,
    pub stream: bool,
    pub final_usage: bool,
    pub continuous_usage: bool,
    pub token_ids: bool,
    pub prompt_token_ids: bool,
    pub tokens_as_ids: bool,
    pub version_spans: bool,
}

impl ReplyOptions {
    /// Gives them once the choice has ended, if they were asked for.
    pub fn spans<'a>(&self, choice: &'a AnswerChoice) -> Option<&'a [VersionSpan]> {
        (self.version_spans && choice.finish.is_some()).then_some(&choice.spans)
    }

    pub fn token_names<'a>(&self, answer: &'a Answer) -> TokenNames<'a> {
        TokenNames(if self.tokens_as_ids { None } else { answer.model.tokenizer.as_ref() })
    }
}

impl Envelope {
    pub fn into_request(
        self,
        caller: &Caller,
        id_prefix: &str,
        prompts: Vec<Prompt>,
        settings: GenerationSettings,
        mut outputs: OutputsWanted,
    ) -> Result<(Request, ReplyOptions), ApiError> {
        check_batch(prompts.len())?;
        let stream_options = self.stream_options.unwrap_or_default();
        let final_usage = stream_options.include_usage == Some(true);
        let token_ids = self.return_token_ids == Some(true);
        let reply = ReplyOptions {
            id: caller.request_id(self.request_id.or(self.rid), id_prefix)?,
            created: unix_time(),
            stream: self.stream == Some(true),
            final_usage,
            continuous_usage: final_usage && stream_options.continuous_usage_stats == Some(true),
            token_ids,
            prompt_token_ids: token_ids || self.return_prompt_token_ids == Some(true),
            tokens_as_ids: self.return_tokens_as_token_ids == Some(true),
            version_spans: self.return_weight_versions == Some(true),
        };
        outputs.prompt |= reply.prompt_token_ids;
        let (settings, outputs) = (Arc::new(settings), Arc::new(outputs));
        let cache_salt = join_salts(self.cache_salt.as_deref(), self.extra_key.as_deref())?;
        let priority = caller.priority(self.priority)?;
        let item = |prompt| RequestItem {
            id: reply.id.clone(),
            prompt,
            images: Vec::new(),
            videos: Vec::new(),
            audio: Vec::new(),
            settings: settings.clone(),
            outputs: outputs.clone(),
            truncation: Truncation::default(),
            priority,
            cache_salt: cache_salt.clone(),
        };
        let items = prompts.into_iter().map(item).collect();
        let model = self.lora_path.filter(|name| !name.is_empty()).or(self.model);
        let delivery = if reply.stream { Delivery::Incremental } else { Delivery::Whole };
        Ok((Request { model, items, delivery }, reply))
    }
}

pub fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

/// The extensions to OpenAI's sampling fields that are not part of `Sampling` itself.
#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "Scoring")]
pub struct ScoringFields {
    /// Score the prompt, with this many alternatives at each position.
    prompt_logprobs: Option<Alternatives>,
    /// Also score these ids wherever generated tokens are scored.
    logprob_token_ids: Option<Vec<u32>>,
    /// SGLang's name for `include_stop_str_in_output`.
    no_stop_trim: Option<bool>,
    /// Accepted only if it equals `n`.
    best_of: Option<u32>,
    add_special_tokens: Option<bool>,
    custom_params: Option<CustomParams>,
    /// SGLang's name for `thinking_token_budget`.
    max_thinking_tokens: Option<i64>,
}

refuse_fields! {
    /// Sampling options of OpenAI, vLLM and SGLang that we lack.
    UnsupportedSampling: allowed_token_ids, custom_logit_processor, images_config,
    logits_processors, mm_processor_kwargs, prompt_embeds, prompt_logprob_start, prompt_logprob_token_ids,
    repetition_detection, return_cached_tokens_details, return_flat_raw_output_top_logprobs,
    return_flat_raw_sampling_mask, return_hidden_states, return_input_ids_in_sglext, return_meta_info,
    return_output_ids_in_sglext, return_sampling_mask, return_spec_tokens_details,
    session_params, trace_decode_token_ids,
    truncate_prompt_tokens, use_beam_search, watermark, watermarking,
}

/// Reads the fields that decide the tokens. `logprobs` is the number of alternatives, if generated tokens are to be
/// scored.
pub fn read_settings(
    document: JsonDocument,
    logprobs: Option<Alternatives>,
) -> Result<(GenerationSettings, OutputsWanted), ApiError> {
    document.read::<UnsupportedSampling>()?;
    let scoring: ScoringFields = document.read()?;
    let mut settings = GenerationSettings {
        sampling: document.read()?,
        grammar: document.read::<Constraints>()?.into_grammar(document.memory)?,
        add_special_tokens: scoring.add_special_tokens,
    };
    let sampling = &mut settings.sampling;
    sampling.include_stop_str_in_output = sampling.include_stop_str_in_output.or(scoring.no_stop_trim);
    let budgets = [
        ("thinking_token_budget", sampling.thinking_token_budget),
        ("max_thinking_tokens", scoring.max_thinking_tokens),
        ("custom_params.thinking_budget", scoring.custom_params.unwrap_or_default().thinking_budget),
    ];
    sampling.thinking_token_budget = least_budget(budgets.into_iter().chain(nested_budgets(document)?))?;
    let best_of_is_n = scoring.best_of.is_none_or(|best_of| best_of == 1 || Some(best_of) == sampling.n);
    require!(best_of_is_n, "best_of", "is supported only when it equals `n`");

    let ids = scoring.logprob_token_ids.unwrap_or_default();
    let top = logprobs.map_or(0, |count| count.0);
    let outputs = OutputsWanted {
        logprobs: (logprobs.is_some() || !ids.is_empty()).then_some(LogprobsWanted { top, ids }),
        prompt_logprobs: scoring.prompt_logprobs.map(|Alternatives(top)| LogprobsWanted { top, ids: Vec::new() }),
        ..OutputsWanted::default()
    };
    Ok((settings, outputs))
}
