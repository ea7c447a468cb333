//! Reads the generation config, which says how a model's answers are sampled and ended, and applies the operator's
//! overrides.

use std::ops::RangeInclusive;
use std::path::Path;

use baton_protocol::SamplingDefaults;
use serde_json::{Map, Value};

use super::families::OwnSpelling;
use super::{ConfigFields, ModelConfig, ModelOutline};
use crate::{Error, Result};

const FLAG: &str = "--override-generation-config";

const APPLIED: [&str; 14] = [
    "bad_words_ids",
    "do_sample",
    "eos_token_id",
    "frequency_penalty",
    "max_length",
    "max_new_tokens",
    "min_p",
    "presence_penalty",
    "repetition_penalty",
    "stop_strings",
    "suppress_tokens",
    "temperature",
    "top_k",
    "top_p",
];

/// These settings of transformers are not implemented. Each comes with the number at which it does nothing.
const NEUTRAL_AT: [(&str, u32); 13] = [
    ("encoder_no_repeat_ngram_size", 0),
    ("encoder_repetition_penalty", 1),
    ("epsilon_cutoff", 0),
    ("eta_cutoff", 0),
    ("guidance_scale", 1),
    ("min_length", 0),
    ("min_new_tokens", 0),
    ("no_repeat_ngram_size", 0),
    ("num_beam_groups", 1),
    ("num_beams", 1),
    ("num_return_sequences", 1),
    ("penalty_alpha", 0),
    ("typical_p", 1),
];

/// These settings are not implemented either, and do nothing while they are unset.
const NEUTRAL_UNSET: [&str; 12] = [
    "begin_suppress_tokens",
    "constraints",
    "dola_layers",
    "exponential_decay_length_penalty",
    "force_words_ids",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "max_time",
    "sequence_bias",
    "token_healing",
    "top_h",
    "watermarking_config",
];

/// transformers writes this for `max_length` when nobody chose one.
const UNCHOSEN_MAX_LENGTH: usize = 20;

/// This `top_p` keeps only the likeliest token, which is what 0 means to transformers.
const LEAST_TOP_P: f32 = 1e-9;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Generation {
    pub eos_ids: Vec<u32>,
    /// These tokens are never sampled.
    pub suppressed_ids: Vec<u32>,
    pub defaults: SamplingDefaults,
    /// The operator's bound on every answer. A checkpoint's own `max_new_tokens` is only a default.
    pub most_tokens: Option<u32>,
}

impl Generation {
    /// Lays `overrides` over the folder's generation config. `tokenizer_eos` is the id of the tokenizer's `eos_token`,
    /// and `special_id` looks up one of its special tokens.
    pub fn read(
        folder: &Path,
        overrides: &Map<String, Value>,
        tokenizer_eos: Option<u32>,
        special_id: impl Fn(&str) -> Option<u32>,
    ) -> Result<Self> {
        let ModelConfig { model_type, architectures, decoder, eos_ids, .. } = ModelConfig::read(folder)?;
        let outline = ModelOutline { model_type, architectures, vocab: decoder.vocab, hidden: decoder.hidden, eos_ids };
        Self::read_outlined(folder, &outline, decoder.max_length, overrides, tokenizer_eos, special_id)
    }

    /// Like [`read`](Self::read), for a model of any family. `context` is the length of its longest sequence.
    pub fn read_outlined(
        folder: &Path,
        outline: &ModelOutline,
        context: usize,
        overrides: &Map<String, Value>,
        tokenizer_eos: Option<u32>,
        special_id: impl Fn(&str) -> Option<u32>,
    ) -> Result<Self> {
        let given = ConfigFields::new(FLAG, overrides.clone());
        given.unset_except(is_known)?;
        // Older checkpoints keep these settings in `config.json`, where transformers then looks for them.
        let saved = ConfigFields::read_optional(folder, "generation_config.json")?;
        let saved = saved.map_or_else(|| ConfigFields::read(folder, "config.json"), Ok)?;
        let settings = GenerationSources { given, saved };
        settings.refuse_unimplemented().map_err(with_remedy)?;
        settings.warn_of_max_length(context)?;

        let mut eos_ids = settings.of("eos_token_id").token_ids("eos_token_id")?;
        let string_ids = settings.stop_string_ids(&special_id).map_err(with_remedy)?;
        eos_ids.extend(outline.eos_ids.iter().copied().chain(tokenizer_eos).chain(string_ids));
        let own = OwnSpelling::find(&outline.model_type, &outline.architectures);
        eos_ids.extend(own.iter().flat_map(|own| own.turn_ends).filter_map(|name| special_id(name)));
        let eos_ids = distinct_below(outline.vocab, eos_ids);

        let mut suppressed_ids = settings.of("suppress_tokens").token_ids("suppress_tokens")?;
        // transformers does not let a bad word keep an answer from ending.
        let bad_ids = settings.bad_word_ids().map_err(with_remedy)?;
        suppressed_ids.extend(bad_ids.into_iter().filter(|id| !eos_ids.contains(id)));
        Ok(Self {
            eos_ids,
            suppressed_ids: distinct_below(outline.vocab, suppressed_ids),
            defaults: settings.defaults().map_err(with_remedy)?,
            most_tokens: token_count(&settings.given)?,
        })
    }
}

struct GenerationSources {
    given: ConfigFields,
    saved: ConfigFields,
}

impl GenerationSources {
    /// Returns the source that decides a key. A null from the operator unsets what the checkpoint says.
    fn of(&self, key: &str) -> &ConfigFields {
        if self.given.has(key) { &self.given } else { &self.saved }
    }

    fn refuse_unimplemented(&self) -> Result<()> {
        NEUTRAL_AT.into_iter().try_for_each(|(key, neutral)| self.of(key).only(key, neutral))?;
        NEUTRAL_UNSET.into_iter().try_for_each(|key| self.of(key).unset(&[key]))
    }

    /// Many checkpoints carry a `max_length` from their training, and neither vLLM nor SGLang applies it.
    fn warn_of_max_length(&self, context: usize) -> Result<()> {
        let is_replaced = token_count(self.of("max_new_tokens"))?.is_some();
        if let Some(length) = self.of("max_length").optional::<usize>("max_length")?
            && length < context
            && length != UNCHOSEN_MAX_LENGTH
            && !is_replaced
        {
            tracing::warn!("the generation config's max_length of {length} is not applied; --max-model-len sets one");
        }
        Ok(())
    }

    fn stop_string_ids(&self, special_id: impl Fn(&str) -> Option<u32>) -> Result<Vec<u32>> {
        let fields = self.of("stop_strings");
        let id = |text: &String| special_id(text).ok_or_else(|| fields.unsupported("stop_strings"));
        fields.one_or_many("stop_strings")?.iter().map(id).collect()
    }

    fn bad_word_ids(&self) -> Result<Vec<u32>> {
        let fields = self.of("bad_words_ids");
        let words = fields.optional::<Vec<[u32; 1]>>("bad_words_ids").map_err(|_| fields.unsupported("bad_words_ids"));
        Ok(words?.unwrap_or_default().concat())
    }

    /// The ranges are those that a request must keep to, so that no default can make every request fail.
    fn defaults(&self) -> Result<SamplingDefaults> {
        let temperature = self.number("temperature", 0.0..=f32::MAX)?;
        // An operator who gives a temperature wants it used, whatever the checkpoint says of sampling.
        let decider = if self.given.has("temperature") { &self.given } else { self.of("do_sample") };
        let is_greedy = decider.optional("do_sample")? == Some(false);
        Ok(SamplingDefaults {
            temperature: if is_greedy { Some(0.0) } else { temperature },
            // Both 0 and -1 mean no limit.
            top_k: self.of("top_k").optional::<i32>("top_k")?.map(|top_k| top_k.max(0).unsigned_abs()),
            top_p: self.number("top_p", 0.0..=1.0)?.map(|top_p| top_p.max(LEAST_TOP_P)),
            min_p: self.number("min_p", 0.0..=1.0)?,
            repetition_penalty: self.number("repetition_penalty", 0.01..=100.0)?,
            frequency_penalty: self.number("frequency_penalty", -2.0..=2.0)?,
            presence_penalty: self.number("presence_penalty", -2.0..=2.0)?,
            max_tokens: token_count(self.of("max_new_tokens"))?,
        })
    }

    fn number(&self, key: &str, range: RangeInclusive<f32>) -> Result<Option<f32>> {
        match self.of(key).optional(key)? {
            Some(value) if !range.contains(&value) => Err(self.of(key).unsupported(key)),
            value => Ok(value),
        }
    }
}

fn is_known(key: &str) -> bool {
    APPLIED.contains(&key) || NEUTRAL_UNSET.contains(&key) || NEUTRAL_AT.iter().any(|(name, _)| *name == key)
}

fn token_count(fields: &ConfigFields) -> Result<Option<u32>> {
    match fields.optional("max_new_tokens")? {
        Some(0) => Err(fields.unsupported("max_new_tokens")),
        count => Ok(count),
    }
}

fn with_remedy(error: Error) -> Error {
    Error::Unsupported(format!("{error}; to serve without it, set it to null in {FLAG}"))
}

/// Keeps the order, since a grammar ends with the first stop id.
fn distinct_below(vocab: usize, mut ids: Vec<u32>) -> Vec<u32> {
    let mut seen = std::collections::HashSet::new();
    ids.retain(|id| (*id as usize) < vocab && seen.insert(*id));
    ids
}
