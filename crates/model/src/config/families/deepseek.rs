//! Describes DeepSeek's families, whose attention and experts others have taken up.

use baton_kernels::ExpertScoring;

use super::DecoderFamily;
use super::settings::{interleave_rope, place_experts};
use crate::Result;
use crate::config::{ConfigFields, DecoderConfig, MlaShape, MlpConfig, MoeConfig, SharedExpert};

/// The norms inside MLA ignore `rms_norm_eps`.
const INNER_EPSILON: f32 = 1e-6;

const V3_DEFAULTS: &str = r#"{"routed_scaling_factor": 2.5, "q_lora_rank": 1536, "norm_topk_prob": true,
                              "first_k_dense_replace": 3, "num_nextn_predict_layers": 1}"#;

pub const FAMILIES: &[DecoderFamily] = &[
    DecoderFamily {
        model_type: "deepseek_v2",
        class: "DeepseekV2",
        defaults: r#"{"topk_method": "greedy", "routed_scaling_factor": 1, "q_lora_rank": 1536}"#,
        describe: deepseek_v2,
    },
    DecoderFamily { model_type: "deepseek_v3", class: "DeepseekV3", defaults: V3_DEFAULTS, describe: deepseek_v3 },
    DecoderFamily { model_type: "kimi_k2", class: "DeepseekV3", defaults: V3_DEFAULTS, describe: deepseek_v3 },
];

fn deepseek_v2(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    fields.only("scoring_func", "softmax")?;
    // DeepSeek's own code and transformers disagree on what it does.
    fields.unset(&["norm_topk_prob"])?;
    latent_attention(fields, model)?;
    let mut experts = shared_experts(fields)?;
    match fields.required::<String>("topk_method")?.as_str() {
        "greedy" => {}
        "group_limited_greedy" => experts.limit_to_groups(fields, 1)?,
        _ => return Err(fields.unsupported("topk_method")),
    }
    place_later_experts(fields, model, &experts)
}

pub fn deepseek_v3(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    latent_attention(fields, model)?;
    place_later_experts(fields, model, &balanced_experts(fields)?)
}

/// Turns each layer's attention into MLA.
pub fn latent_attention(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    fields.unset(&["attention_bias"])?;
    let mla = MlaShape {
        query_rank: fields.optional_size("q_lora_rank")?,
        kv_rank: fields.size("kv_lora_rank")?,
        plain_dim: fields.size("qk_nope_head_dim")?,
        value_dim: fields.size("v_head_dim")?,
        epsilon: INNER_EPSILON,
    };
    let head_dim = mla.plain_dim + fields.size("qk_rope_head_dim")?;
    model.each_attention(|_, attention| {
        let correction = attention.rope.as_ref().map_or(1.0, |rope| rope.score_correction);
        (attention.mla, attention.kv_heads, attention.head_dim) = (Some(mla), 1, head_dim);
        attention.scale = (head_dim as f32).powf(-0.5) * correction;
    });
    interleave_rope(model, fields.optional("rope_interleave")?.unwrap_or(true));
    Ok(())
}

/// Reads routed experts with softmax scores, and the shared ones beside them.
pub fn shared_experts(fields: &ConfigFields) -> Result<MoeConfig> {
    fields.unset(&["mlp_bias"])?;
    fields.only("moe_layer_freq", 1)?;
    let mut experts = MoeConfig::read(fields, ["n_routed_experts", "num_experts"], "moe_intermediate_size")?;
    experts.routing.scale = fields.positive("routed_scaling_factor")?;
    experts.shared = fields.optional_size("n_shared_experts")?.map(|count| SharedExpert {
        mlp: MlpConfig { name: "shared_experts", intermediate: count * experts.expert.intermediate, ..experts.expert },
        gated: false,
        beside: false,
    });
    Ok(experts)
}

/// Reads DeepSeek-V3's experts, which are chosen by sigmoid scores and a bias that balances their load.
pub fn balanced_experts(fields: &ConfigFields) -> Result<MoeConfig> {
    fields.only("scoring_func", "sigmoid")?;
    fields.only("topk_method", "noaux_tc")?;
    let mut experts = shared_experts(fields)?;
    experts.routing.scoring = ExpertScoring::Sigmoid;
    experts.selection_bias = Some("gate.e_score_correction_bias");
    experts.limit_to_groups(fields, 2)?;
    Ok(experts)
}

/// Gives experts to all but the first `first_k_dense_replace` layers.
pub fn place_later_experts(fields: &ConfigFields, model: &mut DecoderConfig, experts: &MoeConfig) -> Result<()> {
    let dense_layers = fields.optional("first_k_dense_replace")?.unwrap_or(0);
    place_experts(model, experts, |layer| layer >= dense_layers);
    Ok(())
}
