//! Counts the weights of a model's matrices from its description. Norms, biases and taps are too few to matter.

use std::iter::Sum;

use super::{
    AttentionConfig, CompressedShape, EncoderKind, FeedForwardConfig, IndexScorer, LayerConfig, LinearKind,
    MixerConfig, MlpConfig, ModelConfig, MoeConfig, Recurrence, ValueSource, VisionConfig,
};

/// The kinds differ in which ways of quantizing apply to them. Floats cannot overflow, whatever a file claims.
#[derive(Clone, Copy, Debug, Default)]
pub struct WeightCount {
    pub projections: f64,
    /// This is the embedding table too, if the two are tied.
    pub head: f64,
    pub others: f64,
}

impl WeightCount {
    pub fn of(config: &ModelConfig) -> Self {
        let decoder = &config.decoder;
        let (hidden, layers, table) = (decoder.hidden, decoder.layers.len(), product([decoder.vocab, decoder.hidden]));
        if let Some(encoder) = &config.text_encoder {
            let projections = product([layers, hidden, 4 * hidden + 2 * encoder.intermediate]);
            return Self { projections, others: table + product([encoder.positions, hidden]), ..Self::default() };
        }
        let mut count: Self = decoder.layers.iter().map(|config| layer(config, hidden)).sum();
        count.head = if decoder.has_head { table } else { 0.0 };
        count.others += if decoder.has_head && decoder.tied { 0.0 } else { table };
        count.others += config.vision.as_ref().map_or(0.0, |config| vision(config, hidden));
        if let Some(streams) = decoder.streams {
            count.others += product([2 * layers, streams.projections(), decoder.residual_width()]);
        }
        if let Some(ngrams) = &decoder.ngrams {
            count.projections += product([ngrams.layers.len(), ngrams.width, decoder.residual_width() + hidden]);
            count.others += product([ngrams.layers.len(), ngrams.width, ngrams.rows]);
        }
        if let Some(inputs) = decoder.layer_inputs {
            count.projections += product([3 * layers, inputs.width, hidden]);
            count.others += product([layers, inputs.width, decoder.vocab]);
        }
        count
    }

    /// Counts the routed experts' weights, if `held` of a layer's experts are held.
    pub fn routed(config: &ModelConfig, held: impl Fn(usize) -> usize) -> f64 {
        let width = |experts: &MoeConfig| experts.latent.map_or(config.decoder.hidden, |latent| latent.width);
        let layers = config.decoder.layers.iter().filter_map(LayerConfig::experts);
        layers.map(|experts| held(experts.count) as f64 * mlp(&experts.expert, width(experts))).sum()
    }

    pub fn total(self) -> f64 {
        self.projections + self.head + self.others
    }
}

impl Sum for WeightCount {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), |sum, count| Self {
            projections: sum.projections + count.projections,
            head: sum.head + count.head,
            others: sum.others + count.others,
        })
    }
}

fn product<const N: usize>(sizes: [usize; N]) -> f64 {
    sizes.into_iter().map(|size| size as f64).product()
}

fn layer(config: &LayerConfig, hidden: usize) -> WeightCount {
    let mut count = config.experts().map_or_else(WeightCount::default, |config| experts(config, hidden));
    if let Some(FeedForwardConfig::Dense(dense) | FeedForwardConfig::DenseAndMoe(dense, _)) = &config.feed_forward {
        count.projections += mlp(dense, hidden);
    }
    count.projections += match &config.mixer {
        Some(MixerConfig::Attention(config)) => attention(config, hidden) + index(config, hidden),
        Some(MixerConfig::Recurrence(Recurrence::Convolution { .. })) => product([4, hidden, hidden]),
        Some(MixerConfig::Recurrence(Recurrence::Linear(linear))) => {
            let (heads, outputs) = (linear.heads, linear.heads.outputs());
            let gate_and_steps = match linear.kind {
                LinearKind::Kda { .. } => product([2, heads.key_dim, hidden + outputs]),
                _ => product([hidden, outputs + heads.count]),
            };
            product([hidden, heads.inputs() + outputs + heads.count]) + gate_and_steps
        }
        None => 0.0,
    };
    count
}

fn mlp(config: &MlpConfig, hidden: usize) -> f64 {
    product([config.projections.sides() + 1, config.intermediate, hidden])
}

fn experts(config: &MoeConfig, hidden: usize) -> WeightCount {
    let latent = config.latent.map(|latent| latent.width);
    WeightCount {
        projections: config.count as f64 * mlp(&config.expert, latent.unwrap_or(hidden))
            + config.shared.map_or(0.0, |shared| mlp(&shared.mlp, hidden))
            + product([2, latent.unwrap_or(0), hidden]),
        head: 0.0,
        others: product([config.count, hidden]),
    }
}

fn attention(config: &AttentionConfig, hidden: usize) -> f64 {
    let (queries, output) = (config.heads * config.head_dim, product([config.outputs(), hidden]));
    if let Some(CompressedShape { query_rank, output_rank, index, .. }) = config.compressed {
        let tails: usize = config.entry_shapes().iter().map(|shape| shape.tail_columns()).sum();
        let (index_heads, index_dim) = index.map_or((0, 0), |index| (index.heads, index.dim));
        let first = product([hidden, query_rank + config.head_dim + tails + index_heads]);
        let second = product([query_rank, queries + index_heads * index_dim]);
        return first + second + product([queries, output_rank]) + output;
    }
    let Some(mla) = config.mla else {
        let stored = if config.values == ValueSource::NormalizedKeys { 1 } else { 2 };
        let keys = if config.kv_from.is_some() { 0 } else { stored * config.kv_heads * config.head_dim };
        return product([hidden, queries + keys + config.gate.map_or(0, |_| queries)]) + output;
    };
    let query = mla.query_rank.map_or(product([hidden, queries]), |rank| product([rank, hidden + queries]));
    let expansion = product([mla.kv_rank, config.heads, mla.plain_dim + mla.value_dim]);
    query + product([hidden, config.cached_dims().0]) + expansion + output
}

fn index(config: &AttentionConfig, hidden: usize) -> f64 {
    match config.index.map(|index| index.scorer) {
        Some(IndexScorer::Weighted { heads, dim, .. }) => {
            let stored = config.index.map_or(0, |index| index.stored_heads().0);
            let query_rank = config.mla.and_then(|mla| mla.query_rank).unwrap_or(hidden);
            product([query_rank, heads, dim]) + product([hidden, stored * dim + heads])
        }
        Some(IndexScorer::Summed { heads, dim }) => product([hidden, heads + 1, dim]),
        Some(IndexScorer::ByKvHead { dim, .. }) => product([hidden, config.kv_heads + 1, dim]),
        Some(IndexScorer::Reused { .. }) | None => 0.0,
    }
}

/// This takes each projector for two layers that read four patches, which is what the larger ones are.
fn vision(config: &VisionConfig, decoder_hidden: usize) -> f64 {
    let is_gated = matches!(config.encoder, EncoderKind::Qwen2 { gated: true } | EncoderKind::Gemma4 { .. });
    let layer = 4 * config.hidden + (2 + usize::from(is_gated)) * config.intermediate;
    let projectors = product([1 + config.taps.len(), 4 * config.hidden, 4 * config.hidden + decoder_hidden]);
    product([config.layers, config.hidden, layer]) + projectors
}
