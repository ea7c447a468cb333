//! Reads the CLIP encoder of LLaVA and Yi-VL, and the SigLIP encoder of SmolVLM.

use baton_media::Processor;

use super::settings::{EncoderKind, VisionConfig};
use crate::Result;
use crate::config::ConfigFields;

const CLIP_DEFAULTS: &str = r#"{"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "hidden_size": 768,
    "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}"#;
const SIGLIP_DEFAULTS: &str = r#"{"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "hidden_size": 1152,
    "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16}"#;

pub fn idefics(top: &ConfigFields, processor: Processor) -> Result<VisionConfig> {
    let fields = top.required_section("vision_config")?.with_defaults(SIGLIP_DEFAULTS);
    VisionConfig::clip(&fields, processor, EncoderKind::Idefics)
}

pub fn llava(top: &ConfigFields, processor: Processor) -> Result<VisionConfig> {
    let fields = top.required_section("vision_config")?.with_defaults(CLIP_DEFAULTS);
    fields.only("model_type", "clip_vision_model")?;
    let top = top.clone().with_defaults(
        r#"{"vision_feature_layer": -2, "projector_hidden_act": "gelu", "multimodal_projector_bias": true}"#,
    );
    top.only("vision_feature_select_strategy", "default")?;
    let encoder = EncoderKind::Llava {
        projector_activation: top.activation("projector_hidden_act")?,
        projector_bias: top.flag("multimodal_projector_bias")?,
        has_newline: top.required::<String>("model_type")? == "llava_next",
    };
    up_to_layer(VisionConfig::clip(&fields, processor, encoder)?, &top, "vision_feature_layer")
}

/// `tower` is the `config.json` in the encoder's own folder.
pub fn yi(top: &ConfigFields, tower: ConfigFields, processor: Processor) -> Result<VisionConfig> {
    let fields = tower.section("vision_config")?.unwrap_or(tower).with_defaults(CLIP_DEFAULTS);
    top.only("mm_vision_select_feature", "patch")?;
    top.unset(&["mm_use_im_start_end"])?;
    up_to_layer(VisionConfig::clip(&fields, processor, EncoderKind::Yi)?, top, "mm_vision_select_layer")
}

/// The setting is an index into the embeddings followed by each layer's output. A negative one counts from the end.
fn up_to_layer(stored: VisionConfig, top: &ConfigFields, key: &str) -> Result<VisionConfig> {
    let layers = match top.required::<isize>(key) {
        Ok(index @ 0..) if index.unsigned_abs() <= stored.layers => Some(index.unsigned_abs()),
        Ok(index @ ..0) => (stored.layers + 1).checked_add_signed(index),
        _ => None,
    };
    Ok(VisionConfig { layers: layers.ok_or_else(|| top.unsupported(key))?, ..stored })
}
