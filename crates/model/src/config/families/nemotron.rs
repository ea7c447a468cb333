//! Describes Nemotron-H, in which each layer has one block: Mamba2, attention, or a feed-forward block without a gate.

use baton_kernels::ExpertScoring;

use super::DecoderFamily;
use super::settings::{only_silu, unbounded_steps};
use crate::Result;
use crate::config::{
    ConfigFields, DecoderConfig, ExpertLatent, FeedForwardConfig, LayerConfig, LinearAttentionConfig, LinearKeys,
    LinearKind, MOST_LAYERS, MixerConfig, MlpConfig, MoeConfig, NormNames, NormStyle, Projections, Recurrence,
    Residual, SharedExpert,
};

pub const FAMILIES: &[DecoderFamily] =
    &[DecoderFamily { model_type: "nemotron_h", class: "NemotronH", defaults: DEFAULTS, describe: nemotron_h }];

const DEFAULTS: &str = r#"{
    "vocab_size": 131072, "intermediate_size": 21504, "num_key_value_heads": 8, "head_dim": 128,
    "max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5, "mlp_hidden_act": "relu2", "mamba_hidden_act": "silu",
    "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "conv_kernel": 4,
    "use_conv_bias": true, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688, "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1,
    "norm_topk_prob": true
}"#;

/// A layer's one block has this name, whatever its kind.
const BLOCK: &str = "mixer";

fn nemotron_h(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    // transformers ignores these, so it would run another model than the one that was trained.
    fields.unset(&["attention_bias", "sliding_window", "block_configs"])?;
    fields.only("attention_head_dim", model.first_attention().head_dim)?;
    model.names = NormNames { input_norm: "norm", final_norm: "norm_f", ..model.names };
    model.embedding_name = "embeddings";
    model.norm = NormStyle::rms(fields.positive("layer_norm_epsilon")?);
    model.residual = Residual::Parallel;
    // MTP layers are not numbered after the others here.
    model.draft_layers = 0;
    model.each_attention(|_, attention| (attention.names.block, attention.rope) = (BLOCK, None));

    let attention = model.first_attention().clone();
    let mixing = |mixer| LayerConfig { mixer: Some(mixer), feed_forward: None };
    let feeding = |block| LayerConfig { mixer: None, feed_forward: Some(block) };
    let (key, kinds) = layer_kinds(fields)?;
    let layer = |kind: &String| match kind.as_str() {
        "M" | "mamba" | "linear_attention" => {
            Ok(mixing(MixerConfig::Recurrence(Recurrence::Linear(mamba(fields, attention.kv_heads)?))))
        }
        "*" | "attention" | "full_attention" => Ok(mixing(MixerConfig::Attention(attention.clone().into()))),
        "-" | "mlp" => Ok(feeding(FeedForwardConfig::Dense(mlp(fields, BLOCK, "intermediate_size")?))),
        "E" | "moe" => Ok(feeding(FeedForwardConfig::Moe(experts(fields)?.into()))),
        _ => Err(fields.unsupported(key)),
    };
    model.layers = kinds.iter().map(layer).collect::<Result<_>>()?;
    Ok(())
}

/// Returns the setting that gives the layers' kinds, and those. It overrides `num_hidden_layers`.
fn layer_kinds(fields: &ConfigFields) -> Result<(&'static str, Vec<String>)> {
    let (list, pattern) = (fields.spelling(["layers_block_type", "layer_types"]), "hybrid_override_pattern");
    let (key, kinds) = match fields.optional::<Vec<String>>(list)? {
        Some(kinds) => (list, kinds),
        None => (pattern, fields.required::<String>(pattern)?.chars().map(String::from).collect()),
    };
    if kinds.len() > MOST_LAYERS { Err(fields.invalid(key, "has too many layers")) } else { Ok((key, kinds)) }
}

/// Where a setting has two spellings, transformers takes the older.
fn mamba(fields: &ConfigFields, kv_heads: usize) -> Result<LinearAttentionConfig> {
    only_silu(fields, "mamba_hidden_act")?;
    unbounded_steps(fields, fields.spelling(["mamba_dt_limit", "time_step_limit"]))?;
    let keys = LinearKeys {
        heads: "mamba_num_heads",
        groups: fields.spelling(["mamba_n_groups", "n_groups"]),
        key_dim: "ssm_state_size",
        value_dim: "mamba_head_dim",
        taps: fields.spelling(["mamba_d_conv", "conv_kernel"]),
    };
    Ok(LinearAttentionConfig {
        convolution_bias: fields.flag(fields.spelling(["mamba_conv_bias", "use_conv_bias"]))?,
        projection_bias: fields.flag("use_bias")?,
        ..LinearAttentionConfig::read(fields, BLOCK, LinearKind::Mamba2, &keys, kv_heads)?
    })
}

fn mlp(fields: &ConfigFields, name: &'static str, size_key: &str) -> Result<MlpConfig> {
    let (activation, bias) = (fields.activation("mlp_hidden_act")?, fields.flag("mlp_bias")?);
    Ok(MlpConfig { name, projections: Projections::UNGATED, activation, bias, ..MlpConfig::read(fields, size_key)? })
}

fn experts(fields: &ConfigFields) -> Result<MoeConfig> {
    fields.only("n_shared_experts", 1)?;
    let shared = mlp(fields, "shared_experts", "moe_shared_expert_intermediate_size")?;
    let latent = |width| ExpertLatent { width, first: "fc1_latent_proj", last: "fc2_latent_proj", bias: shared.bias };
    let mut experts = MoeConfig {
        name: BLOCK,
        expert: MlpConfig { bias: false, ..mlp(fields, "experts", "moe_intermediate_size")? },
        selection_bias: Some("gate.e_score_correction_bias"),
        shared: Some(SharedExpert::new(shared)),
        latent: fields.optional_size("moe_latent_size")?.map(latent),
        ..MoeConfig::read(fields, ["num_local_experts", "n_routed_experts"], "moe_intermediate_size")?
    };
    experts.routing.scoring = ExpertScoring::Sigmoid;
    experts.routing.scale = fields.positive("routed_scaling_factor")?;
    experts.limit_to_groups(fields, 2)?;
    Ok(experts)
}
