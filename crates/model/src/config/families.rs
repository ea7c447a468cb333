//! Describes each decoder family by what sets it apart from Llama.

use baton_kernels::{Activation, ExpertScoring, Routing};

use super::{ConfigFields, DecoderConfig, HeadNorm, MlaShape, MoeConfig, NormStyle, Residual, SharedExpert, lfm2};
use crate::ensure;
use crate::{Error, Result};

struct DecoderFamily {
    model_type: &'static str,
    /// The names of its architectures begin with this.
    class: &'static str,
    /// transformers assumes these values for keys that a configuration leaves out. Only those that differ from Llama's
    /// are listed.
    defaults: &'static str,
    describe: fn(&ConfigFields, &mut DecoderConfig) -> Result<()>,
}

const LLAMA_DEFAULTS: &str = r#"{
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "max_position_embeddings": 2048, "hidden_act": "silu", "rms_norm_eps": 1e-6,
    "rope_theta": 10000, "partial_rotary_factor": 1
}"#;

const GLM_DEFAULTS: &str =
    r#"{"head_dim": 128, "partial_rotary_factor": 0.5, "attention_bias": true, "rms_norm_eps": 1.5625e-7}"#;

const FAMILIES: &[DecoderFamily] = &[
    DecoderFamily { model_type: "llama", class: "Llama", defaults: "{}", describe: llama },
    DecoderFamily {
        model_type: "mistral",
        class: "Mistral",
        defaults: r#"{"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
                      "sliding_window": 4096}"#,
        describe: mistral,
    },
    DecoderFamily { model_type: "qwen2", class: "Qwen2", defaults: "{}", describe: qwen2 },
    DecoderFamily { model_type: "qwen3", class: "Qwen3", defaults: r#"{"head_dim": 128}"#, describe: qwen3 },
    DecoderFamily {
        model_type: "gemma",
        class: "Gemma",
        defaults: r#"{"head_dim": 256, "tie_word_embeddings": true, "hidden_act": "gelu_pytorch_tanh"}"#,
        describe: gemma,
    },
    DecoderFamily {
        model_type: "gemma2",
        class: "Gemma2",
        defaults: r#"{"head_dim": 256, "tie_word_embeddings": true, "hidden_activation": "gelu_pytorch_tanh",
                      "query_pre_attn_scalar": 256, "sliding_window": 4096, "attn_logit_softcapping": 50,
                      "final_logit_softcapping": 30}"#,
        describe: gemma2,
    },
    DecoderFamily {
        model_type: "stablelm",
        class: "StableLm",
        defaults: r#"{"partial_rotary_factor": 0.25, "layer_norm_eps": 1e-5}"#,
        describe: stablelm,
    },
    DecoderFamily {
        model_type: "cohere",
        class: "Cohere",
        defaults: r#"{"rope_theta": 500000, "layer_norm_eps": 1e-5, "logit_scale": 0.0625,
                      "tie_word_embeddings": true}"#,
        describe: cohere,
    },
    DecoderFamily { model_type: "glm", class: "Glm", defaults: GLM_DEFAULTS, describe: glm },
    DecoderFamily { model_type: "glm4", class: "Glm4", defaults: GLM_DEFAULTS, describe: glm4 },
    DecoderFamily {
        model_type: "mixtral",
        class: "Mixtral",
        defaults: r#"{"rope_theta": 1000000, "rms_norm_eps": 1e-5}"#,
        describe: mixtral,
    },
    DecoderFamily {
        model_type: "qwen2_moe",
        class: "Qwen2Moe",
        defaults: r#"{"qkv_bias": true}"#,
        describe: qwen2_moe,
    },
    DecoderFamily { model_type: "qwen3_moe", class: "Qwen3Moe", defaults: "{}", describe: qwen3_moe },
    DecoderFamily {
        model_type: "deepseek_v2",
        class: "DeepseekV2",
        defaults: r#"{"topk_method": "greedy", "routed_scaling_factor": 1, "q_lora_rank": 1536}"#,
        describe: deepseek_v2,
    },
    DecoderFamily {
        model_type: "deepseek_v3",
        class: "DeepseekV3",
        defaults: r#"{"routed_scaling_factor": 2.5, "q_lora_rank": 1536, "norm_topk_prob": true,
                      "first_k_dense_replace": 3, "num_nextn_predict_layers": 1}"#,
        describe: deepseek_v3,
    },
    DecoderFamily { model_type: "lfm2", class: "Lfm2", defaults: lfm2::DEFAULTS, describe: lfm2::describe },
];

pub fn describe(fields: &ConfigFields, architectures: &[String]) -> Result<DecoderConfig> {
    let model_type: String = fields.required("model_type")?;
    let Some(family) = FAMILIES.iter().find(|family| family.model_type == model_type) else {
        let name = architectures.first().unwrap_or(&model_type);
        let known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).chain(super::vision::MODEL_TYPES).collect();
        return Err(Error::Unsupported(format!(
            "architecture {name:?} (model_type {model_type:?}) is not supported; the supported types are {}",
            known.join(", ")
        )));
    };
    let mut headless = false;
    for name in architectures {
        let task = name.strip_prefix(family.class);
        ensure!(matches!(task, Some("ForCausalLM" | "Model")), Unsupported, "architecture {name:?} is not supported");
        headless = task == Some("Model");
    }
    let fields = fields.clone().with_defaults(family.defaults).with_defaults(LLAMA_DEFAULTS);
    let mut model = DecoderConfig::read(&fields)?;
    (family.describe)(&fields, &mut model)?;
    model.has_head = model.tied || !headless;
    if let Some(kinds) = fields.optional::<Vec<String>>("layer_types")? {
        list_windows(&fields, &mut model, &kinds)?;
    }
    Ok(model)
}

fn llama(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    model.mlp_bias = fields.flag("mlp_bias")?;
    attention_bias(fields, model)
}

fn mistral(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    slide(fields, model, |_| true)
}

fn qwen2(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    model.qkv_bias = true;
    let full_layers = fields.optional("max_window_layers")?.unwrap_or(28);
    qwen_slide(fields, model, |layer| layer >= full_layers)
}

fn qwen3(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    qwen2(fields, model)?;
    model.head_norm = Some(HeadNorm::Shared);
    attention_bias(fields, model)
}

fn gemma(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    model.norm.offset = 1.0;
    model.embedding_scale = (model.hidden as f32).sqrt();
    // The first releases say "gelu" and were trained with the tanh form.
    if model.activation == Activation::Gelu {
        model.activation = Activation::GeluTanh;
    }
    attention_bias(fields, model)
}

fn gemma2(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    gemma(fields, model)?;
    model.activation = fields.activation("hidden_activation")?;
    model.residual = Residual::Sandwich {
        after_attention: "post_attention_layernorm",
        before_mlp: "pre_feedforward_layernorm",
        after_mlp: "post_feedforward_layernorm",
    };
    model.attention_scale = fields.positive("query_pre_attn_scalar")?.powf(-0.5);
    model.attention_cap = fields.optional_positive("attn_logit_softcapping")?;
    model.logit_cap = fields.optional_positive("final_logit_softcapping")?;
    slide(fields, model, |layer| layer % 2 == 0)
}

fn stablelm(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    model.norm = NormStyle::layer(fields.positive("layer_norm_eps")?);
    model.qkv_bias = fields.flag("use_qkv_bias")?;
    model.head_norm = fields.flag("qk_layernorm")?.then_some(HeadNorm::Listed);
    if fields.flag("use_parallel_residual")? {
        model.residual = Residual::Parallel;
    }
    Ok(())
}

fn cohere(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    model.norm = NormStyle { bias: false, ..NormStyle::layer(fields.positive("layer_norm_eps")?) };
    model.residual = Residual::Parallel;
    model.head_norm = fields.flag("use_qk_norm")?.then_some(HeadNorm::Stacked);
    model.rope.interleaved = true;
    model.logit_scale = fields.positive("logit_scale")?;
    attention_bias(fields, model)
}

fn glm(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    model.qkv_bias = fields.flag("attention_bias")?;
    model.rope.interleaved = true;
    model.fused_gate_up = true;
    Ok(())
}

fn glm4(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    model.residual = Residual::Sandwich {
        after_attention: "post_self_attn_layernorm",
        before_mlp: "post_attention_layernorm",
        after_mlp: "post_mlp_layernorm",
    };
    glm(fields, model)
}

fn mixtral(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    let mut experts = experts(fields, ["num_local_experts", "num_experts"], "intermediate_size", model.layers)?;
    experts.routing.normalize = true;
    (experts.block_name, experts.projection_names) = ("block_sparse_moe", ["w1", "w3", "w2"]);
    model.experts = Some(experts);
    mistral(fields, model)
}

fn qwen2_moe(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    // Versions of transformers disagree on which layers would slide.
    fields.unset(&["use_sliding_window"])?;
    model.qkv_bias = fields.flag("qkv_bias")?;
    let intermediate = fields.size("shared_expert_intermediate_size")?;
    let shared = Some(SharedExpert { name: "shared_expert", intermediate, gated: true });
    model.experts = Some(MoeConfig { shared, ..qwen_experts(fields, model.layers)? });
    Ok(())
}

fn qwen3_moe(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    model.head_norm = Some(HeadNorm::Shared);
    model.experts = Some(qwen_experts(fields, model.layers)?);
    attention_bias(fields, model)?;
    qwen_slide(fields, model, |_| true)
}

fn deepseek_v2(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    fields.only("scoring_func", "softmax")?;
    // DeepSeek's own code and transformers disagree on what it does.
    fields.unset(&["norm_topk_prob"])?;
    let mut experts = deepseek(fields, model)?;
    match fields.required::<String>("topk_method")?.as_str() {
        "greedy" => {}
        "group_limited_greedy" => limit_to_groups(fields, &mut experts, 1)?,
        _ => return Err(fields.unsupported("topk_method")),
    }
    model.experts = Some(experts);
    Ok(())
}

fn deepseek_v3(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    fields.only("scoring_func", "sigmoid")?;
    fields.only("topk_method", "noaux_tc")?;
    let mut experts = deepseek(fields, model)?;
    experts.routing.scoring = ExpertScoring::Sigmoid;
    experts.selection_bias = true;
    limit_to_groups(fields, &mut experts, 2)?;
    model.experts = Some(experts);
    Ok(())
}

/// Sets up MLA, and returns the MoE settings that DeepSeek-V2 and V3 have in common.
fn deepseek(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<MoeConfig> {
    fields.unset(&["attention_bias", "mlp_bias"])?;
    fields.only("moe_layer_freq", 1)?;
    let mla = MlaShape {
        query_rank: fields.optional_size("q_lora_rank")?,
        kv_rank: fields.size("kv_lora_rank")?,
        plain_dim: fields.size("qk_nope_head_dim")?,
        value_dim: fields.size("v_head_dim")?,
    };
    model.mla = Some(mla);
    model.kv_heads = 1;
    model.head_dim = mla.plain_dim + model.rope.dims();
    model.attention_scale = (model.head_dim as f32).powf(-0.5) * model.rope.score_correction;
    model.rope.interleaved = fields.optional("rope_interleave")?.unwrap_or(true);

    let mut experts = experts(fields, ["n_routed_experts", "num_experts"], "moe_intermediate_size", model.layers)?;
    experts.routing.scale = fields.positive("routed_scaling_factor")?;
    experts.shared = fields.optional_size("n_shared_experts")?.map(|count| SharedExpert {
        name: "shared_experts",
        intermediate: count * experts.intermediate,
        gated: false,
    });
    let dense_layers = fields.optional("first_k_dense_replace")?.unwrap_or(0);
    experts.sparse = (0..model.layers).map(|layer| layer >= dense_layers).collect();
    Ok(experts)
}

fn attention_bias(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    model.qkv_bias = fields.flag("attention_bias")?;
    model.output_bias = model.qkv_bias;
    Ok(())
}

fn slide(fields: &ConfigFields, model: &mut DecoderConfig, slides: impl Fn(usize) -> bool) -> Result<()> {
    let window = fields.optional_size("sliding_window")?;
    model.windows = (0..model.layers).map(|layer| if slides(layer) { window } else { None }).collect();
    Ok(())
}

fn qwen_slide(fields: &ConfigFields, model: &mut DecoderConfig, slides: impl Fn(usize) -> bool) -> Result<()> {
    if fields.flag("use_sliding_window")? { slide(fields, model, slides) } else { Ok(()) }
}

/// Newer configurations list each layer's kind of attention, which overrides the family's pattern.
fn list_windows(fields: &ConfigFields, model: &mut DecoderConfig, kinds: &[String]) -> Result<()> {
    if kinds.len() != model.layers {
        return Err(fields.invalid("layer_types", "must have an entry for each layer"));
    }
    for ((window, recurrence), kind) in model.windows.iter_mut().zip(&model.recurrences).zip(kinds) {
        *window = match kind.as_str() {
            _ if recurrence.is_some() => None,
            "full_attention" => None,
            "sliding_attention" => fields.optional_size("sliding_window")?,
            _ => return Err(fields.unsupported("layer_types")),
        };
    }
    Ok(())
}

/// Reads MoE settings with softmax routing in every layer and no shared expert.
fn experts(fields: &ConfigFields, count_keys: [&str; 2], size_key: &str, layers: usize) -> Result<MoeConfig> {
    let (count, top_k) = (fields.size(fields.spelling(count_keys))?, fields.size("num_experts_per_tok")?);
    if top_k > count {
        return Err(fields.invalid("num_experts_per_tok", "is more than the number of experts"));
    }
    let routing = Routing {
        scoring: ExpertScoring::Softmax,
        top_k,
        bias: None,
        groups: 1,
        top_groups: 1,
        group_score_experts: 1,
        normalize: fields.flag("norm_topk_prob")?,
        scale: 1.0,
    };
    Ok(MoeConfig {
        count,
        intermediate: fields.size(size_key)?,
        routing,
        selection_bias: false,
        shared: None,
        sparse: vec![true; layers],
        block_name: "mlp",
        projection_names: ["gate_proj", "up_proj", "down_proj"],
    })
}

fn qwen_experts(fields: &ConfigFields, layers: usize) -> Result<MoeConfig> {
    let step = fields.optional_size("decoder_sparse_step")?.unwrap_or(1);
    let dense: Vec<usize> = fields.optional("mlp_only_layers")?.unwrap_or_default();
    let sparse = (0..layers).map(|layer| (layer + 1) % step == 0 && !dense.contains(&layer)).collect();
    Ok(MoeConfig { sparse, ..experts(fields, ["num_experts", "num_local_experts"], "moe_intermediate_size", layers)? })
}

fn limit_to_groups(fields: &ConfigFields, experts: &mut MoeConfig, group_score_experts: usize) -> Result<()> {
    let (groups, top_groups) = (fields.size("n_group")?, fields.size("topk_group")?);
    let group_size = experts.count / groups;
    if !experts.count.is_multiple_of(groups) || group_size < group_score_experts {
        return Err(fields.invalid("n_group", "does not divide the experts into groups"));
    }
    if top_groups > groups || top_groups * group_size < experts.routing.top_k {
        return Err(fields.invalid("topk_group", "does not fit n_group and num_experts_per_tok"));
    }
    experts.routing = Routing { groups, top_groups, group_score_experts, ..experts.routing };
    Ok(())
}
