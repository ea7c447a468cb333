//! Describes MiniMax-M2.

use baton_kernels::ExpertScoring;

use super::DecoderFamily;
use super::settings::{by_layer, head_norm, place_experts};
use crate::Result;
use crate::config::{ConfigFields, DecoderConfig, HeadNorm, MoeConfig, Projections};

pub const FAMILIES: &[DecoderFamily] = &[DecoderFamily {
    model_type: "minimax_m2",
    class: "MiniMaxM2",
    defaults: r#"{"head_dim": 128, "num_key_value_heads": 8, "rope_theta": 5000000, "num_experts_per_tok": 8,
                  "max_position_embeddings": 196608}"#,
    describe: minimax_m2,
}];

fn minimax_m2(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    // The published configurations state these, and transformers assumes them.
    fields.only("use_qk_norm", true)?;
    fields.only("qk_norm_type", "per_layer")?;
    fields.only("scoring_func", "sigmoid")?;
    fields.only("use_routing_bias", true)?;
    fields.only("shared_intermediate_size", 0)?;
    fields.unset(&["sliding_window"])?;
    if by_layer::<u8>(fields, "attn_type_list", model)?.is_some_and(|kinds| kinds.iter().any(|&kind| kind != 1)) {
        return Err(fields.unsupported("attn_type_list"));
    }
    head_norm(model, Some(HeadNorm::Across));

    let mut experts = MoeConfig::read(fields, ["num_local_experts", "num_experts"], "intermediate_size")?;
    (experts.name, experts.expert.projections) = ("block_sparse_moe", Projections::NUMBERED);
    (experts.routing.scoring, experts.routing.normalize) = (ExpertScoring::Sigmoid, true);
    experts.selection_bias = Some("e_score_correction_bias");
    place_experts(model, &experts, |_| true);
    Ok(())
}
