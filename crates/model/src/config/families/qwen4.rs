//! Describes Qwen4, which adds gated residual streams, a pooled index and n-gram tables to Qwen3.5.

use baton_kernels::{Activation, NgramTables};

use super::DecoderFamily;
use super::indexed::{pooled_index_dim, pooled_sparsity};
use super::qwen_hybrid::{mixers, shared_and_routed_experts};
use super::settings::only_silu;
use crate::Result;
use crate::config::{
    ConfigFields, DecoderConfig, IndexConfig, IndexScorer, LinearKind, MixerConfig, NgramConfig, NormNames, Recurrence,
    StreamsConfig,
};

const MOE_DEFAULTS: &str = r#"{
    "vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16, "head_dim": 256,
    "num_key_value_heads": 2, "max_position_embeddings": 32768, "num_experts": 512, "num_experts_per_tok": 10,
    "ngram_size": 3, "heads_per_ngram": 8, "ngram_vocab_size_base": 20000000, "ple_conv_kernel_size": 4
}"#;
const INDEX_DEFAULTS: &str = r#"{"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}"#;

pub const FAMILIES: &[DecoderFamily] = &[
    DecoderFamily {
        model_type: "qwen4_text",
        class: "Qwen4",
        defaults: r#"{"vocab_size": 248320, "hidden_size": 2048, "intermediate_size": 12288, "num_hidden_layers": 40,
                      "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "indexer_n_heads": 16,
                      "max_position_embeddings": 32768}"#,
        describe: qwen4,
    },
    DecoderFamily { model_type: "qwen4_exp_text", class: "Qwen4Exp", defaults: MOE_DEFAULTS, describe: qwen4_exp },
    DecoderFamily { model_type: "qwen4_moe_text", class: "Qwen4Moe", defaults: MOE_DEFAULTS, describe: qwen4_moe },
];

fn qwen4(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    // transformers has n-gram tables only in the families with experts.
    fields.unset(&["ple_layer_ids"])?;
    streams_and_mixers(&fields.clone().with_defaults(INDEX_DEFAULTS), model)
}

fn qwen4_moe(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    qwen4_exp(&fields.clone().with_defaults(INDEX_DEFAULTS).with_defaults(r#"{"indexer_n_heads": 4}"#), model)
}

fn qwen4_exp(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    // transformers ignores these.
    fields.unset(&["mlp_only_layers"])?;
    fields.only("decoder_sparse_step", 1)?;
    streams_and_mixers(fields, model)?;
    model.ngrams = ngrams(fields, model)?;
    shared_and_routed_experts(fields, model)
}

/// Returns `None` if no layer has tables. The model's mixers and streams must have been described.
fn ngrams(fields: &ConfigFields, model: &DecoderConfig) -> Result<Option<NgramConfig>> {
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
    Ok(Some(NgramConfig {
        layers,
        longest,
        heads_per_length,
        width,
        rows: fields.required("ngram_vocab_size_base")?,
        taps: Recurrence::read_taps(fields, "ple_conv_kernel_size")?,
        boundary: boundary.ok_or_else(|| fields.invalid("eos_token_id", "is missing, and n-grams end at it"))?,
    }))
}

fn streams_and_mixers(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    model.streams = Some(StreamsConfig::gated(&fields.clone().with_defaults(r#"{"hc_count": 4, "hc_lowrank": 320}"#))?);
    model.names = NormNames {
        input_norm: "attn_hyper_connection.hc_norm",
        mlp_norm: "mlp_hyper_connection.hc_norm",
        final_norm: "hyper_connection_mixer.hc_norm",
    };

    fields.only("indexer_kv_heads", 1)?;
    let (heads, dim) = (fields.size("indexer_n_heads")?, pooled_index_dim(fields, "indexer_head_dim", model)?);
    let sparsity = pooled_sparsity(fields, ["indexer_budget", "indexer_compress_ratio"], model)?;
    let index = IndexConfig { sparsity, scorer: IndexScorer::Summed { heads, dim } };
    model.each_attention(|_, attention| attention.index = Some(index));

    let gate = match fields.optional::<String>("output_gate_type")?.as_deref() {
        None => Activation::Silu,
        Some("sigmoid") => Activation::Sigmoid,
        Some(_) => only_silu(fields, "output_gate_type").map(|()| Activation::Silu)?,
    };
    mixers(&fields.clone().without("output_gate_type"), model, LinearKind::DeltaNet)?;
    for layer in &mut model.layers {
        if let Some(MixerConfig::Recurrence(Recurrence::Linear(delta_net))) = &mut layer.mixer {
            delta_net.gate = gate;
        }
    }
    Ok(())
}
