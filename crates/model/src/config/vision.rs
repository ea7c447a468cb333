//! Reads the settings of the vision encoders that feed a decoder.

use std::collections::HashMap;
use std::path::Path;

use baton_kernels::Activation;
use baton_media::Processor;

use super::{ConfigFields, NormStyle};
use crate::{Error, Result};

const CLIP_DEFAULTS: &str = r#"{"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "hidden_size": 768,
    "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}"#;
const SIGLIP_DEFAULTS: &str = r#"{"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "hidden_size": 1152,
    "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16}"#;

#[derive(Clone, Debug)]
pub struct VisionConfig {
    pub processor: Processor,
    pub encoder: EncoderKind,
    pub hidden: usize,
    pub intermediate: usize,
    /// This many layers run, which may be fewer than the checkpoint has.
    pub layers: usize,
    pub heads: usize,
    pub norm: NormStyle,
    pub activation: Activation,
}

#[derive(Clone, Copy, Debug)]
pub enum EncoderKind {
    /// LLaVA has a class token and a norm before the layers, and a two-layer projector after them.
    Clip { projector_activation: Activation, projector_bias: bool },
    /// SmolVLM has a norm after the layers, and then projects each square of patches to one token.
    Siglip,
}

impl VisionConfig {
    /// Returns `None` for a model of text alone. Otherwise it also appends the preprocessing settings to `canonical`.
    pub(super) fn read(top: &ConfigFields, folder: &Path, canonical: &mut String) -> Result<Option<Self>> {
        let (class, defaults) = match top.required::<String>("model_type")?.as_str() {
            "idefics3" => ("Idefics3", SIGLIP_DEFAULTS),
            "llava" => ("Llava", CLIP_DEFAULTS),
            _ => return Ok(None),
        };
        let fields = top.required_section("vision_config")?.with_defaults(defaults);
        fields.only("num_channels", 3)?;
        let (hidden, heads) = (fields.size("hidden_size")?, fields.size("num_attention_heads")?);
        if hidden % heads != 0 {
            return Err(fields.invalid("num_attention_heads", "must divide hidden_size"));
        }
        let stored_layers = fields.size("num_hidden_layers")?;
        let (encoder, layers) =
            if class == "Llava" { clip(top, &fields, stored_layers)? } else { (EncoderKind::Siglip, stored_layers) };

        let mut files = HashMap::new();
        for name in baton_media::CONFIG_FILES {
            if let Some(file) = ConfigFields::read_optional(folder, name)? {
                let text = file.canonical();
                canonical.push_str(&text);
                files.insert(name, text);
            }
        }
        let processor = Processor::from_files(|name| files.get(name).map(String::as_bytes))
            .map_err(|error| Error::Unsupported(error.to_string()))?;
        let (intermediate, activation) = (fields.size("intermediate_size")?, fields.activation("hidden_act")?);
        let norm = NormStyle::layer(fields.positive("layer_norm_eps")?);
        Ok(processor.map(|processor| Self {
            processor,
            encoder,
            hidden,
            intermediate,
            layers,
            heads,
            norm,
            activation,
        }))
    }
}

fn clip(top: &ConfigFields, encoder: &ConfigFields, stored_layers: usize) -> Result<(EncoderKind, usize)> {
    encoder.only("model_type", "clip_vision_model")?;
    let top = top.clone().with_defaults(
        r#"{"vision_feature_layer": -2, "projector_hidden_act": "gelu", "multimodal_projector_bias": true}"#,
    );
    top.only("vision_feature_select_strategy", "default")?;
    // The setting is an index into the embeddings followed by each layer's output. A negative one counts from the end.
    let layers = match top.required::<isize>("vision_feature_layer") {
        Ok(index @ 0..) if index.unsigned_abs() <= stored_layers => Some(index.unsigned_abs()),
        Ok(index @ ..0) => (stored_layers + 1).checked_add_signed(index),
        _ => None,
    };
    let encoder = EncoderKind::Clip {
        projector_activation: top.activation("projector_hidden_act")?,
        projector_bias: top.flag("multimodal_projector_bias")?,
    };
    Ok((encoder, layers.ok_or_else(|| top.unsupported("vision_feature_layer"))?))
}
