//! Describes Granite, which is a Llama with four multipliers. Later ones add experts, and then Mamba2.

use super::DecoderFamily;
use super::llama::llama;
use super::settings::{linear_layers, only_silu, place_experts, place_recurrence, unbounded_steps};
use crate::Result;
use crate::config::{
    ConfigFields, DecoderConfig, LinearAttentionConfig, LinearKeys, LinearKind, MlpConfig, MoeConfig, Projections,
    Recurrence, SharedExpert,
};

pub const FAMILIES: &[DecoderFamily] = &[
    DecoderFamily { model_type: "granite", class: "Granite", defaults: "{}", describe: granite },
    DecoderFamily {
        model_type: "granitemoe",
        class: "GraniteMoe",
        defaults: r#"{"num_local_experts": 8, "num_experts_per_tok": 2}"#,
        describe: granite_moe,
    },
    DecoderFamily {
        model_type: "granitemoehybrid",
        class: "GraniteMoeHybrid",
        defaults: r#"{"num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024,
                      "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4,
                      "mamba_expand": 2, "mamba_conv_bias": true}"#,
        describe: granite_4,
    },
];

const PROJECTIONS: Projections = Projections::Fused { gate_up: "input_linear", down: "output_linear" };

const MAMBA_KEYS: LinearKeys = LinearKeys {
    heads: "mamba_n_heads",
    groups: "mamba_n_groups",
    key_dim: "mamba_d_state",
    value_dim: "mamba_d_head",
    taps: "mamba_d_conv",
};

fn granite(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    let multiplier = |key: &str| fields.optional_positive(key).map(|value| value.unwrap_or(1.0));
    model.embedding_scale = multiplier("embedding_multiplier")?;
    model.residual_scale = multiplier("residual_multiplier")?;
    model.logit_scale = multiplier("logits_scaling")?.recip();
    let scale = multiplier("attention_multiplier")?;
    model.each_attention(|_, attention| attention.scale = scale);
    llama(fields, model)
}

fn granite_moe(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    place_experts(model, &experts(fields)?, |_| true);
    granite(fields, model)
}

fn granite_4(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    fields.only("normalization_function", "rmsnorm")?;
    granite(fields, model)?;
    match fields.optional::<String>("position_embedding_type")?.as_deref() {
        Some("rope") => {}
        None | Some("nope") => model.each_attention(|_, attention| attention.rope = None),
        Some(_) => return Err(fields.unsupported("position_embedding_type")),
    }

    let shared = MlpConfig::read(fields, "shared_intermediate_size")?;
    let shared = MlpConfig { name: "shared_mlp", projections: PROJECTIONS, ..shared };
    if fields.required::<usize>("num_local_experts")? == 0 {
        model.each_mlp(|_, mlp| *mlp = shared);
    } else {
        let shared = Some(SharedExpert { beside: true, ..SharedExpert::new(shared) });
        place_experts(model, &MoeConfig { shared, ..experts(fields)? }, |_| true);
    }

    let is_linear = linear_layers(fields, model)?.ok_or_else(|| fields.invalid("layer_types", "is missing"))?;
    if is_linear.contains(&true) {
        let mamba = Recurrence::Linear(mamba(fields, model)?);
        place_recurrence(model, mamba, |layer| is_linear[layer]);
    }
    Ok(())
}

/// A softmax over the chosen experts alone is one over all of them, normalized again.
fn experts(fields: &ConfigFields) -> Result<MoeConfig> {
    let mut experts = MoeConfig::read(fields, ["num_local_experts"; 2], "intermediate_size")?;
    experts.routing.normalize = true;
    experts.expert = MlpConfig { name: "", projections: PROJECTIONS, ..experts.expert };
    Ok(MoeConfig { name: "block_sparse_moe", router: "router.layer", ..experts })
}

fn mamba(fields: &ConfigFields, model: &DecoderConfig) -> Result<LinearAttentionConfig> {
    only_silu(fields, "hidden_act")?;
    unbounded_steps(fields, "time_step_limit")?;
    let (width, heads) = (fields.size("mamba_expand")? * model.hidden, fields.size("mamba_n_heads")?);
    let is_implied = fields.only("mamba_d_head", "auto").is_ok();
    let fields = &if is_implied { fields.clone().with("mamba_d_head", width / heads) } else { fields.clone() };
    let kv_heads = model.first_attention().kv_heads;
    let mamba = LinearAttentionConfig::read(fields, "mamba", LinearKind::Mamba2, &MAMBA_KEYS, kv_heads)?;
    if mamba.heads.outputs() != width {
        return Err(fields.invalid("mamba_d_head", "times mamba_n_heads must be mamba_expand times hidden_size"));
    }
    let [convolution_bias, projection_bias] = [fields.flag("mamba_conv_bias")?, fields.flag("mamba_proj_bias")?];
    Ok(LinearAttentionConfig { convolution_bias, projection_bias, ..mamba })
}
