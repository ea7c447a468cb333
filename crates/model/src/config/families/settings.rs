//! Applies the settings that several families share.

use baton_kernels::Activation;
use serde_json::json;

use crate::Result;
use crate::config::{ConfigFields, DecoderConfig, FeedForwardConfig, HeadNorm, MixerConfig, MoeConfig, Recurrence};

/// Configurations have had each of these names for a layer with sparse attention.
pub const INDEXED_LAYER_TYPES: [&str; 3] = ["indexed_attention", "deepseek_sparse_attention", "minimax_m3_sparse"];

/// Gives all four of attention's projections a bias, if `attention_bias` is set.
pub fn attention_bias(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    let bias = fields.flag("attention_bias")?;
    model.each_attention(|_, attention| (attention.qkv_bias, attention.output_bias) = (bias, bias));
    Ok(())
}

pub fn qkv_bias(model: &mut DecoderConfig, bias: bool) {
    model.each_attention(|_, attention| attention.qkv_bias = bias);
}

pub fn head_norm(model: &mut DecoderConfig, norm: Option<HeadNorm>) {
    model.each_attention(|_, attention| attention.head_norm = norm);
}

/// Makes rotary pairs of neighbouring dimensions, or else of the two halves of a head.
pub fn interleave_rope(model: &mut DecoderConfig, interleaved: bool) {
    model.each_attention(|_, attention| attention.rope.iter_mut().for_each(|rope| rope.interleaved = interleaved));
}

/// Gives `sliding_window` to the layers that `slides` picks.
pub fn slide(fields: &ConfigFields, model: &mut DecoderConfig, slides: impl Fn(usize) -> bool) -> Result<()> {
    let window = fields.optional_size("sliding_window")?;
    model.each_attention(|layer, attention| attention.window = window.filter(|_| slides(layer)));
    Ok(())
}

/// Gives experts to the layers that `is_sparse` picks.
pub fn place_experts(model: &mut DecoderConfig, experts: &MoeConfig, is_sparse: impl Fn(usize) -> bool) {
    for (_, layer) in model.layers.iter_mut().enumerate().filter(|(index, _)| is_sparse(*index)) {
        layer.feed_forward = Some(FeedForwardConfig::Moe(experts.clone().into()));
    }
}

/// Replaces attention in the layers that `recurs` picks.
pub fn place_recurrence(model: &mut DecoderConfig, recurrence: Recurrence, recurs: impl Fn(usize) -> bool) {
    for (_, layer) in model.layers.iter_mut().enumerate().filter(|(index, _)| recurs(*index)) {
        layer.mixer = Some(MixerConfig::Recurrence(recurrence));
    }
}

/// Says for each layer whether `layer_types` gives it linear attention, in place of full or sparse attention.
pub fn linear_layers(fields: &ConfigFields, model: &DecoderConfig) -> Result<Option<Vec<bool>>> {
    let is_linear = |kind: &String| match kind.as_str() {
        "linear_attention" | "mamba" => Ok(true),
        // `list_windows` refuses the name of sparse attention for a layer that has no index.
        kind if ["full_attention", "attention"].contains(&kind) || INDEXED_LAYER_TYPES.contains(&kind) => Ok(false),
        _ => Err(fields.unsupported("layer_types")),
    };
    by_layer::<String>(fields, "layer_types", model)?.map(|kinds| kinds.iter().map(is_linear).collect()).transpose()
}

pub fn only_silu(fields: &ConfigFields, key: &str) -> Result<()> {
    if fields.activation(key).is_ok_and(|it| it == Activation::Silu) { Ok(()) } else { Err(fields.unsupported(key)) }
}

/// Refuses a limit on Mamba2's steps. transformers would apply it to prompts, and not while decoding.
pub fn unbounded_steps(fields: &ConfigFields, key: &str) -> Result<()> {
    // Some tools save infinity as the largest double.
    if matches!(fields.optional::<[f64; 2]>(key), Ok(Some([0.0, most])) if most >= f64::from(f32::MAX)) {
        return Ok(());
    }
    fields.only(key, json!([0, "Infinity"])).or_else(|_| fields.only(key, json!([0, {"__float__": "Infinity"}])))
}

/// Reads a list that has an entry for each layer.
pub fn by_layer<T: serde::de::DeserializeOwned>(
    fields: &ConfigFields,
    key: &str,
    model: &DecoderConfig,
) -> Result<Option<Vec<T>>> {
    match fields.optional::<Vec<T>>(key)? {
        Some(list) if list.len() != model.layers.len() => Err(fields.invalid(key, "must have an entry for each layer")),
        list => Ok(list),
    }
}

/// Newer configurations list each layer's kind of attention, which overrides the family's pattern.
pub fn list_windows(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    let Some(kinds) = by_layer::<String>(fields, "layer_types", model)? else { return Ok(()) };
    let mut windows = Vec::new();
    for (layer, kind) in model.layers.iter().zip(kinds) {
        windows.push(match kind.as_str() {
            _ if layer.attention().is_none() => None,
            _ if layer.attention().is_some_and(|it| it.compressed.is_some()) => return Ok(()),
            // Qwen4 and GLM-5.3-Flash are published with this name for their layers with an index.
            "full_attention" if layer.attention().and_then(|it| it.index).is_some_and(|it| it.sparsity.pooled) => None,
            kind if layer.attention().is_some_and(|attention| attention.index.is_some()) => {
                if !INDEXED_LAYER_TYPES.contains(&kind) {
                    return Err(fields.unsupported("layer_types"));
                }
                None
            }
            "full_attention" | "attention" => None,
            "sliding_attention" => fields.optional_size("sliding_window")?,
            _ => return Err(fields.unsupported("layer_types")),
        });
    }
    model.each_attention(|layer, attention| attention.window = windows[layer]);
    Ok(())
}
