//! A request's sampling options and stop conditions, and their validation.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use baton_protocol::{LogprobsMode, ModelInfo, SamplingParams};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::error::{ApiError, too_long};
use crate::json::OneOrMany;
use crate::{limits, require};

/// Below this, dividing by the temperature overflows, and greedy is what was meant.
const GREEDY_BELOW: f32 = 1e-5;
const MAX_BIAS: f32 = 1e9;

/// Sampling values that are left out come from the model's generation config.
// The fields have the names of OpenAI and vLLM, whose bodies are read straight into this struct. SGLang and gRPC
// convert to it. The doc comments here are the text of /openapi.json.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[schemars(rename = "Sampling")]
pub struct SamplingOptions {
    /// 0 is greedy.
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    /// 0 and -1 keep every token.
    pub top_k: Option<i64>,
    pub min_p: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub repetition_penalty: Option<f32>,
    /// Added to the logits of these token ids.
    pub logit_bias: Option<BTreeMap<u32, f32>>,
    /// Equal seeds give equal answers. -1 is no seed.
    #[schemars(with = "Option<i64>")]
    pub seed: Option<i128>,
    /// How many choices to draw for each prompt.
    pub n: Option<u32>,
    pub max_tokens: Option<u32>,
    /// No stop applies before this many tokens.
    pub min_tokens: Option<u32>,
    pub stop: Option<OneOrMany<String>>,
    /// A choice ends as soon as its text has a match of one of these.
    pub stop_regex: Option<OneOrMany<String>>,
    pub stop_token_ids: Option<Vec<u32>>,
    /// The tokens of these words are never generated in a row.
    pub bad_words: Option<Vec<String>>,
    /// The reasoning is ended after this many tokens, so that the answer begins. -1 is no limit.
    pub thinking_token_budget: Option<i64>,
    pub ignore_eos: Option<bool>,
    /// Leave the stop that ended a choice in its text.
    pub include_stop_str_in_output: Option<bool>,
    pub skip_special_tokens: Option<bool>,
    /// The dialect's value for an absent `max_tokens`. Unlike a stated one, it gives way to the context's end.
    #[serde(skip)]
    pub default_max_tokens: Option<u32>,
    /// Set if a stated `max_tokens` also gives way to the context's end, instead of being refused.
    #[serde(skip)]
    pub max_tokens_gives_way: bool,
}

impl SamplingOptions {
    pub fn stops(&self) -> &[String] {
        self.stop.as_ref().map_or(&[], OneOrMany::as_slice)
    }

    pub(crate) fn stop_patterns(&self) -> &[String] {
        match self.stop_regex.as_ref().map_or(&[][..], OneOrMany::as_slice) {
            [only] if only.is_empty() => &[],
            patterns => patterns,
        }
    }

    pub(crate) fn banned_words(&self) -> &[String] {
        self.bad_words.as_deref().unwrap_or_default()
    }

    pub(crate) fn thinking_tokens(&self) -> Result<Option<u32>, ApiError> {
        let Some(tokens) = self.thinking_token_budget.filter(|&tokens| tokens != -1) else { return Ok(None) };
        require!(tokens >= 0, "thinking_token_budget", "must be 0 or more, or -1 for no limit");
        Ok(Some(tokens.try_into().unwrap_or(u32::MAX)))
    }

    pub fn choices(&self) -> usize {
        self.n.unwrap_or(1) as usize
    }

    /// Gives the bytes that each prompt of a batch takes a copy of.
    pub(crate) fn copied_bytes(&self) -> usize {
        self.logit_bias.as_ref().map_or(0, BTreeMap::len) * size_of::<(u32, f32)>()
    }

    pub(crate) fn check_counts(&self) -> Result<(), ApiError> {
        require!((1..=limits::CHOICES).contains(&self.choices()), "n", "must be between 1 and {}", limits::CHOICES);
        require!(self.stops().len() <= limits::STOPS, "stop", "has more than {} strings", limits::STOPS);
        let fits = |stop: &String| (1..=limits::STOP_BYTES).contains(&stop.len());
        require!(self.stops().iter().all(fits), "stop", "each string must have 1 to {} bytes", limits::STOP_BYTES);
        Ok(())
    }

    /// Checks each option that decides how a token is sampled, and fills in the model's defaults.
    pub(crate) fn params(&self, model: &ModelInfo) -> Result<SamplingParams, ApiError> {
        let defaults = model.defaults;
        let temperature = self.temperature.or(defaults.temperature).unwrap_or(1.0);
        require!(temperature >= 0.0 && temperature.is_finite(), "temperature", "must be 0 or more");
        let top_p = self.top_p.or(defaults.top_p).unwrap_or(1.0);
        require!(top_p > 0.0 && top_p <= 1.0, "top_p", "must be above 0 and at most 1");
        let top_k = self.top_k.or(defaults.top_k.map(i64::from)).unwrap_or(0);
        require!(top_k >= -1, "top_k", "must be positive, or 0 or -1 for all tokens");
        let repetition_penalty = self.repetition_penalty.or(defaults.repetition_penalty).unwrap_or(1.0);
        let frequency_penalty = self.frequency_penalty.or(defaults.frequency_penalty).unwrap_or(0.0);
        let presence_penalty = self.presence_penalty.or(defaults.presence_penalty).unwrap_or(0.0);
        Ok(SamplingParams {
            temperature: if temperature < GREEDY_BELOW { 0.0 } else { temperature },
            top_k: u32::try_from(top_k).ok().filter(|&top_k| top_k < model.vocab_size).unwrap_or(0),
            top_p,
            min_p: within("min_p", self.min_p.or(defaults.min_p).unwrap_or(0.0), 0.0..=1.0)?,
            frequency_penalty: within("frequency_penalty", frequency_penalty, -2.0..=2.0)?,
            presence_penalty: within("presence_penalty", presence_penalty, -2.0..=2.0)?,
            repetition_penalty: within("repetition_penalty", repetition_penalty, 0.01..=100.0)?,
            seed: self.fixed_seed()?,
            logit_bias: self.biases(model)?.into_iter().chain(self.suppressions(model)).collect(),
            // The mode is decided once the rest of the job is known.
            logprobs_mode: LogprobsMode::Raw,
        })
    }

    /// The seed is fixed here, so that a worker which takes over the job samples the same tokens.
    fn fixed_seed(&self) -> Result<u64, ApiError> {
        let Some(seed) = self.seed.filter(|&seed| seed != -1) else { return Ok(rand::random()) };
        require!((i128::from(i64::MIN)..=i128::from(u64::MAX)).contains(&seed), "seed", "must fit in 64 bits");
        Ok(seed as u64)
    }

    fn biases(&self, model: &ModelInfo) -> Result<Vec<(u32, f32)>, ApiError> {
        let Some(biases) = &self.logit_bias else { return Ok(Vec::new()) };
        check_ids("logit_bias", biases.keys(), limits::BIASED_IDS, model)?;
        let bias = |(&id, &bias)| Ok((id, within("logit_bias", bias, -MAX_BIAS..=MAX_BIAS)?));
        biases.iter().map(bias).collect()
    }

    /// The model's suppressed tokens get a bias and not a ban, so that a grammar which allows nothing else can still go
    /// on.
    fn suppressions(&self, model: &ModelInfo) -> impl Iterator<Item = (u32, f32)> {
        let is_unbiased = |id: &&u32| self.logit_bias.as_ref().is_none_or(|biases| !biases.contains_key(*id));
        model.suppressed_ids.iter().filter(is_unbiased).map(|&id| (id, -MAX_BIAS))
    }

    /// A grammar ends by sampling the model's stop id, so `ignore_eos` cannot apply under one.
    pub(crate) fn stop_ids(&self, model: &ModelInfo, has_grammar: bool) -> Result<Vec<u32>, ApiError> {
        let requested = self.stop_token_ids.as_deref().unwrap_or_default();
        check_ids("stop_token_ids", requested.iter(), limits::STOP_IDS, model)?;
        let ignore_eos = self.ignore_eos == Some(true) && !has_grammar;
        Ok([requested, if ignore_eos { &[] } else { &model.eos_ids }].concat())
    }

    /// Gives the least and the most tokens that a choice may have.
    pub(crate) fn length(&self, prompt: u32, context: u32, model: &ModelInfo) -> Result<(u32, u32), ApiError> {
        let available = context - prompt;
        let defaults = [self.default_max_tokens, model.defaults.max_tokens];
        let most = self.max_tokens.unwrap_or_else(|| defaults.into_iter().flatten().fold(available, u32::min).max(1));
        let most = if self.max_tokens_gives_way { most.min(available.max(1)) } else { most };
        let most = most.min(model.most_tokens.unwrap_or(most));
        if most > available {
            let excess = format_args!("the prompt has {prompt} and {most} more were requested");
            return Err(too_long("max_tokens", context as usize, excess));
        }
        let least = self.min_tokens.unwrap_or(0);
        require!(least <= most, "min_tokens", "is more than the {most} tokens that may be generated");
        Ok((least, most))
    }
}

fn within(field: &str, value: f32, range: RangeInclusive<f32>) -> Result<f32, ApiError> {
    require!(range.contains(&value), field, "must be between {} and {}", range.start(), range.end());
    Ok(value)
}

pub(crate) fn check_ids<'a>(
    field: &str,
    mut ids: impl ExactSizeIterator<Item = &'a u32>,
    limit: usize,
    model: &ModelInfo,
) -> Result<(), ApiError> {
    require!(ids.len() <= limit, field, "has more than {limit} token ids");
    match ids.find(|&&id| id >= model.vocab_size) {
        Some(id) => Err(ApiError::invalid(field, format_args!("token id {id} is not below {}", model.vocab_size))),
        None => Ok(()),
    }
}
