//! Describes Qwen4's n-gram tables, through which the last few tokens reach the residual streams directly.

use baton_kernels::{NgramTables, RecurrentHeads};

use super::{ConfigFields, DecoderConfig, Recurrence};
use crate::Result;

/// The hashes' constants and the tables' sizes are tensors of the checkpoint, so no setting here decides them.
#[derive(Clone, Debug)]
pub struct NgramConfig {
    /// Each of these recurrent layers has tables of its own, and adds what it finds to its input.
    pub layers: Vec<usize>,
    /// The n-grams have from 2 to this many tokens. That is also the distance between the convolution's taps.
    pub longest: usize,
    pub heads_per_length: usize,
    /// This is the width of all heads together.
    pub width: usize,
    /// A head's table has about this many rows.
    pub rows: usize,
    pub taps: usize,
    /// No n-gram reaches back past this token.
    pub boundary: u32,
}

impl NgramConfig {
    /// Returns `None` if no layer has tables. The model's mixers and streams must have been described.
    pub(super) fn read(fields: &ConfigFields, model: &DecoderConfig) -> Result<Option<Self>> {
        let numbers: Vec<usize> = fields.optional("ple_layer_ids")?.unwrap_or_default();
        if numbers.is_empty() {
            return Ok(None);
        }
        let recurs = |layer: &usize| model.layers.get(*layer).is_some_and(|layer| layer.attention().is_none());
        let layers: Option<Vec<_>> = numbers.iter().map(|number| number.checked_sub(1).filter(recurs)).collect();
        let problem = "must list layers with linear attention, counting from 1";
        let mut layers = layers.ok_or_else(|| fields.invalid("ple_layer_ids", problem))?;
        layers.sort_unstable();
        layers.dedup();
        let (longest, heads_per_length) = (fields.size("ngram_size")?, fields.size("heads_per_ngram")?);
        if !(2..=NgramTables::MOST_TOKENS).contains(&longest) {
            return Err(fields.unsupported("ngram_size"));
        }
        if model.vocab > NgramTables::MOST_IDS {
            return Err(fields.unsupported("vocab_size"));
        }
        if !model.residual_width().is_multiple_of(model.cells()) {
            return Err(fields.invalid("num_key_value_heads", "must divide hc_count times hidden_size"));
        }
        let width = fields.optional_size("ple_embed_dim")?.unwrap_or(model.hidden);
        if !width.is_multiple_of((longest - 1) * heads_per_length) {
            return Err(fields.invalid("ple_embed_dim", "must be a multiple of the heads of all n-grams"));
        }
        let boundary = fields.token_ids("eos_token_id")?.first().copied();
        Ok(Some(Self {
            layers,
            longest,
            heads_per_length,
            width,
            rows: fields.required("ngram_vocab_size_base")?,
            taps: Recurrence::read_taps(fields, "ple_conv_kernel_size")?,
            boundary: boundary.ok_or_else(|| fields.invalid("eos_token_id", "is missing, and n-grams end at it"))?,
        }))
    }

    pub fn heads(&self) -> usize {
        (self.longest - 1) * self.heads_per_length
    }

    /// Returns how many tokens the convolution spans.
    pub fn span(&self) -> usize {
        (self.taps - 1) * self.longest + 1
    }

    /// Returns the floats that a layer's state has for a KV head with this many channels of the streams: first the
    /// convolution's, and then the latest tokens.
    pub fn head_floats(&self, channels: usize) -> usize {
        // The next layer's matrices follow.
        ((self.span() - 1) * channels + self.longest - 1).next_multiple_of(RecurrentHeads::ALIGNMENT)
    }
}
