//! Describes the text encoders, BERT and its relatives, whose tokens attend in both directions.

use baton_kernels::Activation;

use super::{ConfigFields, DecoderConfig, NormStyle};
use crate::{Result, ensure};

/// Each `model_type` comes with the start of its class names.
pub const ENCODER_FAMILIES: [(&str, &str); 3] =
    [("bert", "Bert"), ("roberta", "Roberta"), ("xlm-roberta", "XLMRoberta")];

/// The heads that predict masked tokens are left out, so such a checkpoint embeds.
const TASKS: [&str; 4] = ["Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification"];

const BERT_DEFAULTS: &str = r#"{
    "vocab_size": 30522, "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
    "num_attention_heads": 12, "max_position_embeddings": 512, "hidden_act": "gelu", "layer_norm_eps": 1e-12,
    "type_vocab_size": 2
}"#;
const ROBERTA_DEFAULTS: &str = r#"{"vocab_size": 50265, "pad_token_id": 1}"#;
/// A decoder's description needs these, and an encoder uses none of them.
const UNUSED_DEFAULTS: &str = r#"{"rms_norm_eps": 1, "rope_theta": 10000, "partial_rotary_factor": 1}"#;

/// What an encoder has beyond the sizes that it shares with decoders.
#[derive(Clone, Copy, Debug)]
pub struct TextEncoderConfig {
    pub heads: usize,
    pub intermediate: usize,
    pub activation: Activation,
    pub token_types: usize,
    /// The table of position embeddings has this many rows.
    pub positions: usize,
    /// RoBERTa gives padding the position that equals its id, and numbers the other tokens from the next one on.
    pub padding: Option<u32>,
    /// These are the two projections of a classification head. `{}` stands for the encoder's prefix.
    pub head_names: [&'static str; 2],
}

impl TextEncoderConfig {
    /// Returns `None` for a checkpoint that is no encoder.
    pub(super) fn read(top: &ConfigFields, architectures: &[String]) -> Result<Option<(Self, DecoderConfig)>> {
        let model_type: String = top.required("model_type")?;
        let Some((_, class)) = ENCODER_FAMILIES.into_iter().find(|family| family.0 == model_type) else {
            return Ok(None);
        };
        for name in architectures {
            let is_known = name.strip_prefix(class).is_some_and(|task| TASKS.contains(&task));
            ensure!(is_known, Unsupported, "architecture {name:?} is not supported");
        }
        let is_roberta = model_type != "bert";
        let fields = top.clone().with_defaults(if is_roberta { ROBERTA_DEFAULTS } else { "{}" });
        let fields = fields.with_defaults(BERT_DEFAULTS).with_defaults(UNUSED_DEFAULTS);
        fields.unset(&["is_decoder", "pruned_heads"])?;
        fields.only("position_embedding_type", "absolute")?;

        let encoder = Self {
            heads: fields.size("num_attention_heads")?,
            intermediate: fields.size("intermediate_size")?,
            activation: fields.activation("hidden_act")?,
            token_types: fields.size("type_vocab_size")?,
            positions: fields.size("max_position_embeddings")?,
            padding: is_roberta.then(|| fields.required("pad_token_id")).transpose()?,
            head_names: match is_roberta {
                true => ["classifier.dense", "classifier.out_proj"],
                false => ["{}pooler.dense", "classifier"],
            },
        };
        if !fields.size("hidden_size")?.is_multiple_of(encoder.heads) {
            return Err(fields.invalid("num_attention_heads", "must divide hidden_size"));
        }
        let max_length = encoder.positions.saturating_sub(encoder.first_position() as usize);
        if max_length == 0 {
            return Err(fields.invalid("pad_token_id", "leaves no position for a token"));
        }
        let norm = NormStyle::layer(fields.positive("layer_norm_eps")?);
        Ok(Some((encoder, DecoderConfig { max_length, norm, has_head: false, ..DecoderConfig::read(&fields)? })))
    }

    pub fn first_position(&self) -> u32 {
        self.padding.map_or(0, |id| id.saturating_add(1))
    }
}
