//! Describes LFM2, in which most layers have a short convolution in place of attention.

use baton_kernels::{Activation, ExpertScoring};

use super::DecoderFamily;
use super::settings::{by_layer, only_silu, place_experts, place_recurrence};
use crate::Result;
use crate::config::{
    AttentionNames, ConfigFields, DecoderConfig, HeadNorm, MlpConfig, MoeConfig, NormNames, NormStyle, Projections,
    Recurrence,
};

pub const FAMILIES: &[DecoderFamily] = &[
    DecoderFamily { model_type: "lfm2", class: "Lfm2", defaults: DEFAULTS, describe: lfm2 },
    DecoderFamily { model_type: "lfm2_moe", class: "Lfm2Moe", defaults: MOE_DEFAULTS, describe: lfm2_moe },
];

const DEFAULTS: &str = r#"{
    "vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_key_value_heads": 8,
    "max_position_embeddings": 128000, "rope_theta": 1000000, "norm_eps": 1e-5, "tie_word_embeddings": true,
    "conv_L_cache": 3, "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256
}"#;

const MOE_DEFAULTS: &str = r#"{
    "vocab_size": 65536, "hidden_size": 2048, "intermediate_size": 7168, "num_key_value_heads": 8,
    "max_position_embeddings": 128000, "rope_theta": 1000000, "norm_eps": 1e-5, "tie_word_embeddings": true,
    "conv_L_cache": 3, "num_dense_layers": 2, "num_experts": 32, "num_experts_per_tok": 4,
    "moe_intermediate_size": 1792, "use_expert_bias": true, "routed_scaling_factor": 1, "norm_topk_prob": true
}"#;

fn lfm2(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    // transformers ignores these, so it would run another model than the one that was trained.
    fields.only("block_use_swiglu", true)?;
    fields.only("use_pos_enc", true)?;
    model.names = NormNames { input_norm: "operator_norm", mlp_norm: "ffn_norm", final_norm: "embedding_norm" };
    model.norm = NormStyle::rms(fields.positive("norm_eps")?);
    model.each_attention(|_, attention| {
        attention.names = AttentionNames { head_norm: "layernorm", output: "out_proj", ..attention.names };
        attention.head_norm = Some(HeadNorm::Shared);
    });
    let feed_forward = MlpConfig {
        name: "feed_forward",
        projections: Projections::NUMBERED,
        intermediate: intermediate(fields)?,
        activation: Activation::Silu,
        bias: false,
    };
    model.each_mlp(|_, mlp| *mlp = feed_forward);
    model.tied = fields.flag(fields.spelling(["tie_embedding", "tie_word_embeddings"]))?;

    let taps = Recurrence::read_taps(fields, "conv_L_cache")?;
    if !model.hidden.is_multiple_of(model.first_attention().kv_heads) {
        return Err(fields.invalid("num_key_value_heads", "must divide hidden_size"));
    }
    let convolution = Recurrence::Convolution { taps, bias: fields.flag("conv_bias")? };
    let attends = attends(fields, model)?;
    place_recurrence(model, convolution, |layer| !attends[layer]);
    Ok(())
}

fn lfm2_moe(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    fields.unset(&["block_auto_adjust_ff_dim", "block_ff_dim"])?;
    only_silu(fields, "hidden_act")?;
    lfm2(fields, model)?;
    let mut experts = MoeConfig::read(fields, ["num_experts"; 2], "moe_intermediate_size")?;
    (experts.name, experts.expert.projections) = ("feed_forward", Projections::NUMBERED);
    experts.routing.scoring = ExpertScoring::Sigmoid;
    experts.routing.scale = fields.positive("routed_scaling_factor")?;
    experts.selection_bias = fields.flag("use_expert_bias")?.then_some("expert_bias");
    let dense_layers = fields.required("num_dense_layers")?;
    place_experts(model, &experts, |layer| layer >= dense_layers);
    Ok(())
}

/// The stated width is that of a block without a gate, unless `block_auto_adjust_ff_dim` is off.
fn intermediate(fields: &ConfigFields) -> Result<usize> {
    let stated = fields.size(fields.spelling(["block_ff_dim", "intermediate_size"]))?;
    if !fields.flag("block_auto_adjust_ff_dim")? {
        return Ok(stated);
    }
    let gated = 2 * stated / 3;
    // It is read in double precision, so that the product is cut where Python cuts it.
    let Some(multiplier) = fields.optional::<f64>("block_ffn_dim_multiplier")? else { return Ok(gated) };
    if !(0.0..=1024.0).contains(&multiplier) {
        return Err(fields.unsupported("block_ffn_dim_multiplier"));
    }
    Ok(((multiplier * gated as f64) as usize).next_multiple_of(fields.size("block_multiple_of")?))
}

/// Says for each layer whether it has attention. The first releases list those layers, and later ones every layer's kind.
fn attends(fields: &ConfigFields, model: &DecoderConfig) -> Result<Vec<bool>> {
    let Some(kinds) = by_layer::<String>(fields, "layer_types", model)? else {
        let listed: Option<Vec<usize>> = fields.optional("full_attn_idxs")?;
        return Ok((0..model.layers.len())
            .map(|layer| listed.as_ref().is_none_or(|listed| listed.contains(&layer)))
            .collect());
    };
    let attends = |kind: &String| match kind.as_str() {
        "full_attention" => Ok(true),
        "conv" => Ok(false),
        _ => Err(fields.unsupported("layer_types")),
    };
    kinds.iter().map(attends).collect()
}
