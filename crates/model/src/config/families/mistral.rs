//! Describes Mistral's families.

use super::DecoderFamily;
use super::deepseek::{latent_attention, place_later_experts, shared_experts};
use super::settings::{place_experts, slide};
use crate::Result;
use crate::config::{ConfigFields, DecoderConfig, MoeConfig, Projections};

pub const FAMILIES: &[DecoderFamily] = &[
    DecoderFamily {
        model_type: "mistral",
        class: "Mistral",
        defaults: r#"{"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
                      "sliding_window": 4096}"#,
        describe: mistral,
    },
    DecoderFamily {
        model_type: "mixtral",
        class: "Mixtral",
        defaults: r#"{"rope_theta": 1000000, "rms_norm_eps": 1e-5}"#,
        describe: mixtral,
    },
    DecoderFamily {
        model_type: "ministral3",
        class: "Ministral3",
        defaults: r#"{"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
                      "max_position_embeddings": 262144}"#,
        describe: ministral3,
    },
    DecoderFamily {
        model_type: "mistral4",
        class: "Mistral4",
        defaults: r#"{"q_lora_rank": 1024, "n_shared_experts": 1, "routed_scaling_factor": 1, "n_group": 1,
                      "topk_group": 1, "norm_topk_prob": true, "max_position_embeddings": 1048576}"#,
        describe: mistral4,
    },
];

fn mistral(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    slide(fields, model, |_| true)
}

fn mixtral(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    let mut experts = MoeConfig::read(fields, ["num_local_experts", "num_experts"], "intermediate_size")?;
    experts.routing.normalize = true;
    (experts.name, experts.expert.projections) = ("block_sparse_moe", Projections::NUMBERED);
    place_experts(model, &experts, |_| true);
    mistral(fields, model)
}

fn ministral3(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    // Without the section transformers would assume one model's YaRN settings, which no other model shares.
    fields.required_section(fields.spelling(["rope_parameters", "rope_scaling"]))?;
    mistral(fields, model)
}

fn mistral4(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    fields.required_section(fields.spelling(["rope_parameters", "rope_scaling"]))?;
    fields.unset(&["sliding_window"])?;
    latent_attention(fields, model)?;
    let mut experts = shared_experts(fields)?;
    experts.limit_to_groups(fields, 2)?;
    place_later_experts(fields, model, &experts)
}
