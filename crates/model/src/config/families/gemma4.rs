//! Describes Gemma 4, whose sliding and full layers have heads of different shapes.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::DecoderFamily;
use super::gemma::{FULL, SLIDING, rope_parameters, sandwich, sliding_layers, with_rope};
use super::settings::{attention_bias, slide};
use crate::Result;
use crate::config::{
    AttentionConfig, ConfigFields, DecoderConfig, FeedForwardConfig, HeadNorm, LayerInputsConfig, MixerConfig,
    MlpConfig, MoeConfig, Projections, ValueSource,
};

pub const FAMILIES: &[DecoderFamily] = &[DecoderFamily {
    model_type: "gemma4_text",
    class: "Gemma4",
    defaults: r#"{"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
                  "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
                  "max_position_embeddings": 131072, "tie_word_embeddings": true, "pad_token_id": 0,
                  "hidden_activation": "gelu_pytorch_tanh", "sliding_window": 512,
                  "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256,
                  "rope_parameters": null, "per_layer_config": null, "use_bidirectional_attention": null}"#,
    describe: gemma4,
}];

const DEFAULT_ROPES: &str = r#"{
    "sliding_attention": {"rope_theta": 10000},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000}
}"#;

fn gemma4(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    fields.unset(&["rope_scaling"])?;
    fields.only("use_bidirectional_attention", "vision")?;
    sandwich(fields, model)?;
    model.embedding_scale = (model.hidden as f32).sqrt();
    model.layer_scalars = true;
    model.layer_inputs = layer_inputs(fields, model.vocab)?;

    let last = model.layers.len() - 1;
    let slides = sliding_layers(fields, model, |layer| !(layer + 1).is_multiple_of(6) && layer != last)?;
    if slides[last] {
        return Err(fields.invalid("layer_types", "must end with full_attention"));
    }
    let shapes = head_shapes(fields, &slides)?;
    for ((layer, shape), &slides) in model.layers.iter_mut().zip(shapes).zip(&slides) {
        layer.mixer = Some(MixerConfig::Attention(attention(fields, shape, slides)?.into()));
    }
    slide(fields, model, |layer| slides[layer])?;
    attention_bias(fields, model)?;
    share_kv(fields, model, &slides)?;
    if fields.flag("enable_moe_block")? {
        add_experts(fields, model)?;
    }
    Ok(())
}

/// Returns the settings in which each layer differs from the model. They are published as those of the "global" layers,
/// and transformers saves them by layer.
fn head_shapes(fields: &ConfigFields, slides: &[bool]) -> Result<Vec<Map<String, Value>>> {
    let Some(listed) = fields.optional::<BTreeMap<String, Map<String, Value>>>("per_layer_config")? else {
        let mut global = Map::from_iter([("head_dim".to_owned(), fields.size("global_head_dim")?.into())]);
        // transformers ignores this count unless keys serve as values.
        let kv_heads = fields.optional_size("num_global_key_value_heads")?;
        if let (Some(kv_heads), true) = (kv_heads, fields.flag("attention_k_eq_v")?) {
            global.insert("num_key_value_heads".to_owned(), kv_heads.into());
        }
        return Ok(slides.iter().map(|&slides| if slides { Map::new() } else { global.clone() }).collect());
    };
    let mut shapes = vec![Map::new(); slides.len()];
    for (layer, changes) in listed {
        let is_shape = changes.keys().all(|key| key == "head_dim" || key == "num_key_value_heads");
        let shape = layer.parse().ok().and_then(|layer: usize| shapes.get_mut(layer)).filter(|_| is_shape);
        *shape.ok_or_else(|| fields.unsupported("per_layer_config"))? = changes;
    }
    Ok(shapes)
}

fn attention(fields: &ConfigFields, shape: Map<String, Value>, slides: bool) -> Result<AttentionConfig> {
    let mut own = shape.into_iter().fold(fields.clone(), |own, (key, value)| own.with(&key, value));
    if own.section("rope_parameters")?.is_none() {
        let ropes: Value = serde_json::from_str(DEFAULT_ROPES).expect("defaults are JSON literals");
        own = own.with("rope_parameters", ropes);
    }
    let layer_type = if slides { SLIDING } else { FULL };
    own.required_section("rope_parameters")?.required_section(layer_type)?.positive("rope_theta")?;
    let has_values = slides || !fields.flag("attention_k_eq_v")?;
    Ok(AttentionConfig {
        head_norm: Some(HeadNorm::Shared),
        values: if has_values { ValueSource::Normalized } else { ValueSource::NormalizedKeys },
        scale: 1.0,
        ..AttentionConfig::read(&with_rope(&own, rope_parameters(&own, layer_type)?))?
    })
}

/// The last layers store no KV. Each reads that of the latest layer of its type that does.
fn share_kv(fields: &ConfigFields, model: &mut DecoderConfig, slides: &[bool]) -> Result<()> {
    let key = "num_kv_shared_layers";
    let storing = slides.len().saturating_sub(fields.optional(key)?.unwrap_or(0));
    let mut sources = vec![None; storing];
    for layer in storing..slides.len() {
        let source = slides[..storing].iter().rposition(|&kind| kind == slides[layer]);
        let shape = |layer: usize| model.layers[layer].attention().map(|it| (it.kv_heads, it.head_dim));
        let source = source.filter(|&source| shape(source) == shape(layer));
        sources.push(Some(source.ok_or_else(|| fields.invalid(key, "leaves a layer with no KV of its own kind"))?));
    }
    model.each_attention(|layer, attention| attention.kv_from = sources[layer]);
    if fields.flag("use_double_wide_mlp")? {
        model.each_mlp(|layer, mlp| mlp.intermediate *= if layer < storing { 1 } else { 2 });
    }
    Ok(())
}

fn add_experts(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    let expert = MlpConfig {
        name: "experts",
        projections: Projections::LLAMA,
        intermediate: fields.size("moe_intermediate_size")?,
        activation: fields.activation("hidden_activation")?,
        bias: false,
    };
    let mut experts = MoeConfig::read_with(fields, fields.size("num_experts")?, "top_k_experts", expert)?;
    (experts.name, experts.router, experts.expert_scales) = ("", "router.proj", Some("router.per_expert_scale"));
    experts.routing.normalize = true;
    for layer in &mut model.layers {
        if let Some(FeedForwardConfig::Dense(mlp)) = layer.feed_forward {
            layer.feed_forward = Some(FeedForwardConfig::DenseAndMoe(mlp, experts.clone().into()));
        }
    }
    Ok(())
}

fn layer_inputs(fields: &ConfigFields, vocab: usize) -> Result<Option<LayerInputsConfig>> {
    if fields.optional("hidden_size_per_layer_input")?.unwrap_or(0_usize) == 0 {
        return Ok(None);
    }
    fields.only("vocab_size_per_layer_input", vocab)?;
    let image_token: u32 = fields.optional("pad_token_id")?.unwrap_or(0);
    if image_token as usize >= vocab {
        return Err(fields.invalid("pad_token_id", "is outside the vocabulary"));
    }
    let (width, activation) = (fields.size("hidden_size_per_layer_input")?, fields.activation("hidden_activation")?);
    Ok(Some(LayerInputsConfig { width, activation, image_token }))
}
