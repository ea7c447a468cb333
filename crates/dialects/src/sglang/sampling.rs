//! Translates SGLang's `sampling_params`.

use std::collections::BTreeMap;

use baton_request::{ApiError, Charge, GenerationSettings, OneOrMany, SamplingOptions};
use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::json::Unsupported;
use crate::openai::constraints::Constraints;
use crate::openai::thinking::{CustomParams, least_budget};

const DEFAULT_MAX_NEW_TOKENS: u32 = 128;

/// Sampling values that are left out come from the model's generation config.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
pub struct SglangSampling {
    /// 128 if left out; null is all that the context has room for; 0 only scores the prompt.
    #[serde(deserialize_with = "present")]
    max_new_tokens: Option<Option<u32>>,
    min_new_tokens: Option<u32>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<i64>,
    min_p: Option<f32>,
    frequency_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    repetition_penalty: Option<f32>,
    logit_bias: Option<BTreeMap<u32, f32>>,
    #[schemars(with = "Option<i64>")]
    sampling_seed: Option<i128>,
    n: Option<u32>,
    stop: Option<OneOrMany<String>>,
    stop_regex: Option<OneOrMany<String>>,
    stop_token_ids: Option<Vec<u32>>,
    ignore_eos: Option<bool>,
    /// Leave the stop that ended a choice in its text.
    no_stop_trim: Option<bool>,
    skip_special_tokens: Option<bool>,
    custom_params: Option<CustomParams>,
    json_schema: Option<Value>,
    regex: Option<String>,
    ebnf: Option<String>,
    structural_tag: Option<Value>,
    #[serde(rename = "spaces_between_special_tokens")]
    #[schemars(with = "Option<bool>")]
    _spaces_between_special_tokens: IgnoredAny,
    #[serde(rename = "stream_interval")]
    #[schemars(with = "Option<u32>")]
    _stream_interval: IgnoredAny,
    #[serde(rename = "beam_width")]
    #[schemars(skip)]
    _beam_width: Unsupported,
    #[serde(rename = "watermark")]
    #[schemars(skip)]
    _watermark: Unsupported,
}

/// Tells a null from an absent field, which serde otherwise reads alike.
fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Option<u32>>, D::Error> {
    Option::deserialize(deserializer).map(Some)
}

impl SglangSampling {
    pub fn into_settings(
        self,
        max_thinking_tokens: Option<i64>,
        memory: &Charge,
    ) -> Result<GenerationSettings, ApiError> {
        let constraints = Constraints {
            json_schema: self.json_schema,
            regex: self.regex,
            ebnf: self.ebnf,
            structural_tag: self.structural_tag,
            ..Constraints::default()
        };
        let sampling = SamplingOptions {
            temperature: self.temperature,
            top_p: self.top_p,
            top_k: self.top_k,
            min_p: self.min_p,
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
            repetition_penalty: self.repetition_penalty,
            logit_bias: self.logit_bias,
            seed: self.sampling_seed,
            n: self.n,
            max_tokens: self.max_new_tokens.flatten(),
            min_tokens: self.min_new_tokens,
            stop: self.stop,
            stop_regex: self.stop_regex,
            bad_words: None,
            thinking_token_budget: least_budget([
                ("max_thinking_tokens", max_thinking_tokens),
                (
                    "sampling_params.custom_params.thinking_budget",
                    self.custom_params.unwrap_or_default().thinking_budget,
                ),
            ])?,
            stop_token_ids: self.stop_token_ids,
            ignore_eos: self.ignore_eos,
            include_stop_str_in_output: self.no_stop_trim,
            skip_special_tokens: self.skip_special_tokens,
            default_max_tokens: self.max_new_tokens.is_none().then_some(DEFAULT_MAX_NEW_TOKENS),
            max_tokens_gives_way: false,
        };
        let grammar = constraints
            .into_grammar(memory)
            .map_err(|error| error.respell(|field| format!("sampling_params.{field}")))?;
        Ok(GenerationSettings { sampling, grammar, add_special_tokens: None })
    }
}
