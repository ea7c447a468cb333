//! Reads Qwen's vision encoders, and the M-RoPE with which their decoders place an image's tokens.

use baton_media::Processor;

use super::settings::{EncoderKind, EncoderWindows, VisionConfig};
use crate::Result;
use crate::config::{ConfigFields, DecoderConfig, NormStyle, Rope};

const QWEN2_DEFAULTS: &str = r#"{"depth": 32, "embed_dim": 1280, "hidden_size": 3584, "hidden_act": "quick_gelu",
    "mlp_ratio": 4, "num_heads": 16, "patch_size": 14}"#;
const QWEN2_5_DEFAULTS: &str = r#"{"depth": 32, "hidden_size": 3584, "hidden_act": "silu", "intermediate_size": 3420,
    "num_heads": 16, "patch_size": 14, "window_size": 112, "out_hidden_size": 3584,
    "fullatt_block_indexes": [7, 15, 23, 31]}"#;
const QWEN3_DEFAULTS: &str = r#"{"depth": 27, "hidden_size": 1152, "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 4304, "num_heads": 16, "patch_size": 16, "out_hidden_size": 3584,
    "num_position_embeddings": 2304}"#;
/// No setting changes this.
const EPSILON: f32 = 1e-6;

/// How a head's pairs are shared out among time, row and column.
#[derive(Clone, Copy, PartialEq)]
enum Sections {
    Consecutive,
    Interleaved,
}

pub fn qwen2(
    top: &ConfigFields,
    text: &ConfigFields,
    decoder: &mut DecoderConfig,
    processor: Processor,
) -> Result<VisionConfig> {
    let fields = section(top, QWEN2_DEFAULTS, "hidden_size", decoder)?;
    share_pairs(text, decoder, Sections::Consecutive, [16, 24, 24])?;
    let intermediate = (fields.size("embed_dim")? as f64 * f64::from(fields.positive("mlp_ratio")?)) as usize;
    let kind = EncoderKind::Qwen2 { gated: false };
    encoder(&fields, "embed_dim", processor, kind, intermediate, NormStyle::layer(EPSILON))
}

pub fn qwen2_5(
    top: &ConfigFields,
    text: &ConfigFields,
    decoder: &mut DecoderConfig,
    processor: Processor,
) -> Result<VisionConfig> {
    let fields = section(top, QWEN2_5_DEFAULTS, "out_hidden_size", decoder)?;
    share_pairs(text, decoder, Sections::Consecutive, [16, 24, 24])?;
    let patches = processor.patches();
    let side = fields.size("window_size")? / patches.merged / patches.side * patches.merged;
    if side == 0 {
        return Err(fields.invalid("window_size", "is smaller than a token"));
    }
    let windows = Some(EncoderWindows { side, full_layers: fields.required("fullatt_block_indexes")? });
    let (kind, intermediate) = (EncoderKind::Qwen2 { gated: true }, fields.size("intermediate_size")?);
    Ok(VisionConfig {
        windows,
        ..encoder(&fields, "hidden_size", processor, kind, intermediate, NormStyle::rms(EPSILON))?
    })
}

pub fn qwen3(
    top: &ConfigFields,
    text: &ConfigFields,
    decoder: &mut DecoderConfig,
    processor: Processor,
) -> Result<VisionConfig> {
    const KEY: &str = "deepstack_visual_indexes";
    let fields = section(top, QWEN3_DEFAULTS, "out_hidden_size", decoder)?;
    share_pairs(text, decoder, Sections::Interleaved, [24, 20, 20])?;
    let vision = with_learned_positions(&fields, processor)?;
    let taps: Vec<usize> = fields.optional(KEY)?.unwrap_or_else(|| vec![8, 16, 24]);
    let are_layers = taps.is_sorted_by(|a, b| a < b) && taps.iter().all(|&layer| layer < vision.layers);
    if !are_layers || taps.len() >= decoder.layers.len() {
        return Err(fields.invalid(KEY, "must list layers of the encoder in order, and fewer than the decoder has"));
    }
    Ok(VisionConfig { taps, ..vision })
}

pub fn qwen3_5(
    top: &ConfigFields,
    text: &ConfigFields,
    decoder: &mut DecoderConfig,
    processor: Processor,
) -> Result<VisionConfig> {
    let fields = section(top, QWEN3_DEFAULTS, "out_hidden_size", decoder)?;
    fields.unset(&["deepstack_visual_indexes"])?;
    share_pairs(text, decoder, Sections::Interleaved, [11, 11, 10])?;
    with_learned_positions(&fields, processor)
}

/// Returns the encoder's settings, of which `output_key` gives the width of a token.
fn section(top: &ConfigFields, defaults: &str, output_key: &str, decoder: &DecoderConfig) -> Result<ConfigFields> {
    let fields = top.required_section("vision_config")?.with_defaults(defaults);
    let fields = fields.with_defaults(r#"{"spatial_merge_size": 2}"#);
    fields.only("in_channels", 3)?;
    fields.only("in_chans", 3)?;
    if fields.size(output_key)? != decoder.hidden {
        return Err(fields.invalid(output_key, "must be the decoder's hidden_size"));
    }
    Ok(fields)
}

fn with_learned_positions(fields: &ConfigFields, processor: Processor) -> Result<VisionConfig> {
    let positions = fields.size("num_position_embeddings")?;
    if positions.isqrt().pow(2) != positions {
        return Err(fields.unsupported("num_position_embeddings"));
    }
    let kind = EncoderKind::Qwen3 { position_side: positions.isqrt() };
    encoder(fields, "hidden_size", processor, kind, fields.size("intermediate_size")?, NormStyle::layer(EPSILON))
}

fn encoder(
    fields: &ConfigFields,
    hidden_key: &str,
    processor: Processor,
    kind: EncoderKind,
    intermediate: usize,
    norm: NormStyle,
) -> Result<VisionConfig> {
    for (key, of_processor) in
        [("patch_size", processor.patches().side), ("spatial_merge_size", processor.patches().merged)]
    {
        if fields.size(key)? != of_processor {
            return Err(fields.invalid(key, "differs from the image processor's"));
        }
    }
    let keys = [
        hidden_key,
        fields.spelling(["num_hidden_layers", "depth"]),
        fields.spelling(["num_attention_heads", "num_heads"]),
    ];
    let activation = fields.activation("hidden_act")?;
    let vision = VisionConfig::sized(fields, keys, processor, kind, intermediate, norm, activation)?;
    if !vision.head_dim().is_multiple_of(4) {
        return Err(fields.invalid(keys[2], "leaves heads that cannot rotate with both row and column"));
    }
    let mut theta = fields.optional_positive("rope_theta")?;
    if let Some(rope) = fields.section("rope_parameters")? {
        if !matches!(rope.optional::<String>("rope_type")?.as_deref(), None | Some("default" | "axial")) {
            return Err(rope.unsupported("rope_type"));
        }
        theta = rope.optional_positive("rope_theta")?.or(theta);
    }
    Ok(VisionConfig { rope: Some(Rope::axial(theta.unwrap_or(10_000.0), vision.head_dim())), ..vision })
}

/// Gives each rotating pair of the decoder its axis. `default` is transformers' `mrope_section` for the family.
fn share_pairs(text: &ConfigFields, decoder: &mut DecoderConfig, order: Sections, default: [usize; 3]) -> Result<()> {
    let section = text.section(text.spelling(["rope_scaling", "rope_parameters"]))?;
    let fields = section.as_ref().unwrap_or(text);
    // transformers takes the order from the family, and other servers take it from this setting.
    fields.only("mrope_interleaved", order == Sections::Interleaved)?;
    let counts: [usize; 3] = fields.optional("mrope_section")?.unwrap_or(default);
    let pairs = decoder.first_attention().rope.as_ref().map_or(0, |rope| rope.dims() / 2);
    let axes: Vec<usize> = match order {
        Sections::Interleaved => {
            (0..pairs).map(|pair| if pair / 3 < counts[pair % 3] { pair % 3 } else { 0 }).collect()
        }
        Sections::Consecutive if counts.into_iter().fold(0, usize::saturating_add) == pairs => {
            (0..3).flat_map(|axis| std::iter::repeat_n(axis, counts[axis])).collect()
        }
        Sections::Consecutive => return Err(fields.invalid("mrope_section", &format!("must add up to {pairs}"))),
    };
    decoder.each_attention(|_, attention| attention.rope.iter_mut().for_each(|rope| rope.axes = axes.clone()));
    Ok(())
}
