//! Describes a drafter: a checkpoint's own multi-token-prediction (MTP) layer, or an EAGLE-3 head.

use super::wrapper::read_decoder;
use super::{AttentionConfig, ConfigFields, DecoderConfig, LayerConfig, Quantization};
use crate::{Result, ensure};

/// The key under which EAGLE-3 heads list the layers that they read.
const TAPS_KEY: &str = "eagle_aux_hidden_state_layer_ids";

#[derive(Clone, Debug)]
pub struct DrafterConfig {
    pub method: DraftMethod,
    /// The drafter's one decoder layer, described as a model of its own.
    pub layer: DecoderConfig,
    /// The drafter reads the model's residual stream where it enters these layers, in rising order. The number of the
    /// model's layers stands for the stream's end.
    pub taps: Vec<usize>,
    /// How many tokens its head scores.
    pub draft_vocab: usize,
    pub quantization: Option<Quantization>,
}

#[derive(Clone, Debug)]
pub enum DraftMethod {
    Mtp(MtpNames),
    /// With `norm_before_residual`, the layer's residual stream starts as the normalized state.
    Eagle3 {
        norm_before_residual: bool,
    },
}

/// Where a checkpoint keeps the parts of its MTP layer. The embedding and the head are the model's own.
#[derive(Clone, Debug)]
pub struct MtpNames {
    pub layer: String,
    pub token_norm: String,
    pub state_norm: String,
    pub projection: String,
    pub final_norm: String,
}

impl MtpNames {
    /// DeepSeek and GLM store it as one more layer. Of several, the first is used for the whole chain.
    pub fn after_last_layer(prefix: &str, layers: usize) -> Self {
        let layer = format!("{prefix}layers.{layers}");
        let [token_norm, state_norm, projection, final_norm] =
            ["enorm", "hnorm", "eh_proj", "shared_head.norm"].map(|part| format!("{layer}.{part}"));
        Self { layer, token_norm, state_norm, projection, final_norm }
    }

    /// Qwen stores it beside the decoder.
    pub fn beside_decoder() -> Self {
        let [layer, token_norm, state_norm, projection, final_norm] =
            ["layers.0", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"].map(|part| format!("mtp.{part}"));
        Self { layer, token_norm, state_norm, projection, final_norm }
    }
}

impl DrafterConfig {
    /// The MTP layer has the model's last attention, and its last experts or its first dense block.
    pub fn mtp(
        decoder: &DecoderConfig,
        quantization: Option<Quantization>,
        names: MtpNames,
        has_experts: bool,
    ) -> Self {
        let last = |has: fn(&LayerConfig) -> bool| decoder.layers.iter().rev().find(|layer| has(layer));
        let mixer = last(|layer| layer.attention().is_some()).and_then(|layer| layer.mixer.clone());
        let like = last(|layer| layer.experts().is_some()).filter(|_| has_experts).unwrap_or(&decoder.layers[0]);
        let layers = vec![LayerConfig { mixer, feed_forward: like.feed_forward.clone() }];
        let mut layer = DecoderConfig { layers, ..decoder.clone() };
        // An index could choose the key that a drafter skips, so this layer attends to all the others.
        layer.each_attention(|_, it| (it.window, it.index, it.skipped_keys) = (None, None, 1));
        Self {
            method: DraftMethod::Mtp(names),
            layer,
            taps: vec![decoder.layers.len()],
            draft_vocab: decoder.vocab,
            quantization,
        }
    }

    /// Tells a head's `config.json` from a model's. The EAGLE authors call theirs a Llama, with a draft vocabulary.
    pub fn is_head(top: &ConfigFields) -> bool {
        let architectures: Vec<String> = top.optional("architectures").ok().flatten().unwrap_or_default();
        top.has("speculators_model_type")
            || top.has("draft_vocab_size")
            || architectures.iter().any(|name| name.contains("Eagle3"))
    }

    /// Reads a head in the flat layout of EAGLE and SpecForge, or in that of `speculators`. It has no taps yet unless it
    /// names them.
    pub fn eagle3(top: &ConfigFields) -> Result<Self> {
        top.only("speculators_model_type", "eagle3")?;
        top.unset(&["norm_before_fc", "fc_norm", "norm_output", "bias"])?;
        let is_speculators = top.has("speculators_model_type");
        let fields = if is_speculators { top.required_section("transformer_layer_config")? } else { top.clone() };
        let fields = fields.with_defaults(r#"{"model_type": "llama", "num_hidden_layers": 1}"#);
        fields.only("model_type", "llama").or_else(|_| fields.only("model_type", "qwen3"))?;
        fields.only("num_hidden_layers", 1)?;
        let (_, mut layer) = read_decoder(&fields, &[])?;
        layer.each_attention(|_, attention| (attention.inputs, attention.skipped_keys) = (2 * attention.inputs, 1));

        let mut taps: Vec<usize> = top.optional(TAPS_KEY)?.unwrap_or_default();
        if let Some(section) = top.section("eagle_config")? {
            for key in ["use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"] {
                section.only(key, true)?;
            }
            // SpecForge names the layers whose outputs are read, and `speculators` those whose inputs are.
            if let Some(outputs) = section.optional::<Vec<usize>>(TAPS_KEY)?.filter(|_| taps.is_empty()) {
                taps = outputs.into_iter().map(|layer| layer.saturating_add(1)).collect();
            }
        }
        let norm_before_residual = top.optional("norm_before_residual")?.unwrap_or(is_speculators);
        Ok(Self {
            method: DraftMethod::Eagle3 { norm_before_residual },
            draft_vocab: top.optional_size("draft_vocab_size")?.unwrap_or(layer.vocab),
            layer: DecoderConfig { tied: false, ..layer },
            taps,
            quantization: top.section("quantization_config")?.as_ref().map(Quantization::read).transpose()?,
        })
    }

    /// Fills in the usual taps, and refuses a head that was made for a model of another shape.
    pub fn fit_to(mut self, model: &DecoderConfig) -> Result<Self> {
        let (ours, layers) = (&self.layer, model.layers.len());
        let (vocab, model_vocab) = (ours.vocab, model.vocab);
        ensure!(vocab == model_vocab, Unsupported, "its vocab_size is {vocab}, and the model's is {model_vocab}");
        let (ours, model) = (ours.first_attention(), model.first_attention());
        let cells = |config: &AttentionConfig| match config.mla {
            Some(_) => "latent attention".to_owned(),
            None => format!("{} KV heads of {} dimensions", config.kv_heads, config.head_dim),
        };
        ensure!(
            (ours.kv_heads, ours.cached_dims()) == (model.kv_heads, model.cached_dims()),
            Unsupported,
            "its KV is kept in the model's pages, and does not fit them: it has {}, and the model has {}",
            cells(ours),
            cells(model)
        );
        if self.taps.is_empty() {
            self.taps = vec![2, layers / 2, layers.saturating_sub(3)];
        }
        let taps = &self.taps;
        ensure!(
            taps.is_sorted_by(|a, b| a < b) && taps.iter().all(|&tap| tap <= layers),
            Unsupported,
            "it reads the inputs of layers {taps:?}, which must rise and lie within the model's {layers}; see {TAPS_KEY}"
        );
        Ok(self)
    }

    /// Estimates what one draft token costs, as a share of what a token of the model costs.
    pub fn cost_share(&self, model: &DecoderConfig) -> f64 {
        // A layer has about 12 × hidden² weights that a token uses.
        let weights =
            |config: &DecoderConfig, vocab: usize| (12 * config.hidden * config.layers.len() + vocab) * config.hidden;
        weights(&self.layer, self.draft_vocab) as f64 / weights(model, model.vocab) as f64
    }
}
