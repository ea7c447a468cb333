//! Describes DBRX, which keeps its settings for attention and for experts in sections of their own.

use super::DecoderFamily;
use super::settings::place_experts;
use crate::Result;
use crate::config::{
    AttentionNames, ConfigFields, DecoderConfig, MlpConfig, MoeConfig, NormNames, NormStyle, Projections,
};

pub const FAMILIES: &[DecoderFamily] =
    &[DecoderFamily { model_type: "dbrx", class: "Dbrx", defaults: "{}", describe: dbrx }];

/// No setting changes this, which is PyTorch's default.
const EPSILON: f32 = 1e-5;

pub fn respell(fields: &ConfigFields) -> Result<ConfigFields> {
    let (attention, experts) = (fields.required_section("attn_config")?, fields.required_section("ffn_config")?);
    let own_theta = attention.optional_positive("rope_theta")?;
    // transformers 5 reads only the newer key, and vLLM prefers the older one.
    let newer_theta =
        fields.section("rope_parameters")?.map(|rope| rope.optional_positive("rope_theta")).transpose()?;
    if own_theta.zip(newer_theta.flatten()).is_some_and(|(own, newer)| own != newer) {
        return Err(
            attention.invalid("rope_theta", "differs from rope_parameters.rope_theta; give both the model's value")
        );
    }
    let sizes = [
        ("hidden_size", "d_model"),
        ("num_attention_heads", "n_heads"),
        ("num_hidden_layers", "n_layers"),
        ("max_position_embeddings", "max_seq_len"),
    ];
    let respelled = fields
        .with_sizes(fields, &sizes)?
        .with_sizes(&attention, &[("num_key_value_heads", "kv_n_heads")])?
        .with_sizes(&experts, &[("intermediate_size", "ffn_hidden_size")])?;
    Ok(if let Some(theta) = own_theta { respelled.with("rope_theta", theta) } else { respelled })
}

fn dbrx(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    (model.embedding_name, model.layers_name) = ("wte", "blocks");
    model.norm = NormStyle { bias: false, ..NormStyle::layer(EPSILON) };
    model.names =
        NormNames { input_norm: "norm_attn_norm.norm_1", mlp_norm: "norm_attn_norm.norm_2", final_norm: "norm_f" };
    let clip = fields.required_section("attn_config")?.optional_positive("clip_qkv")?;
    model.each_attention(|_, attention| {
        attention.names = AttentionNames { block: "norm_attn_norm.attn", output: "out_proj", ..attention.names };
        (attention.fused_qkv, attention.clip) = (Some("Wqkv"), clip);
    });

    let own = fields.required_section("ffn_config")?.with_defaults(r#"{"moe_normalize_expert_weights": 1}"#);
    let mut expert = MlpConfig::read(fields, "intermediate_size")?;
    expert.projections = Projections::Separate { gate: "w1", up: "v1", down: "w2" };
    if let Some(function) = own.section("ffn_act_fn")?.filter(|function| function.has("name")) {
        expert.activation = function.activation("name")?;
    }
    let mut experts = MoeConfig::read_with(&own, own.size("moe_num_experts")?, "moe_top_k", expert)?;
    (experts.name, experts.router, experts.expert.name) = ("ffn", "router.layer", "experts.mlp");
    // This is the order of a norm, and that of 1 is the sum.
    own.only("moe_normalize_expert_weights", 1)?;
    experts.routing.normalize = own.optional_size("moe_normalize_expert_weights")?.is_some();
    place_experts(model, &experts, |_| true);
    Ok(())
}
