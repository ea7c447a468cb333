//! Turns a family's entry and a configuration into the description of a decoder.

use serde_json::{Map, Value};

use super::settings::list_windows;
use crate::config::{ConfigFields, DecoderConfig};
use crate::{Result, ensure};

const LLAMA_DEFAULTS: &str = r#"{
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "max_position_embeddings": 2048, "hidden_act": "silu", "rms_norm_eps": 1e-6,
    "rope_theta": 10000, "partial_rotary_factor": 1
}"#;

/// A family whose defaults have one of these as null reads it by itself, in forms that other families refuse.
const OWN_SETTINGS: [&str; 5] =
    ["head_dim", "qk_rope_head_dim", "rope_parameters", "per_layer_config", "use_bidirectional_attention"];

pub struct DecoderFamily {
    pub model_type: &'static str,
    /// The names of its architectures begin with this.
    pub class: &'static str,
    /// transformers assumes these values for keys that a configuration leaves out. Only those that differ from Llama's
    /// are listed.
    pub defaults: &'static str,
    /// This is given a Llama of the configuration's sizes, and changes what differs.
    pub describe: fn(&ConfigFields, &mut DecoderConfig) -> Result<()>,
}

impl DecoderFamily {
    pub fn read(&self, fields: &ConfigFields, architectures: &[String]) -> Result<DecoderConfig> {
        let mut headless = false;
        for name in architectures {
            let task = name.strip_prefix(self.class);
            let is_known = matches!(task, Some("ForCausalLM" | "Model" | "ForSequenceClassification"));
            ensure!(is_known, Unsupported, "architecture {name:?} is not supported");
            headless = task == Some("Model");
        }
        let fields = fields.clone().with_defaults(self.defaults).with_defaults(LLAMA_DEFAULTS);
        let defaults: Map<String, Value> = serde_json::from_str(self.defaults).expect("defaults are JSON literals");
        let own = OWN_SETTINGS.into_iter().filter(|key| defaults.get(*key).is_some_and(Value::is_null));
        let mut model = DecoderConfig::read(&own.fold(fields.clone(), |common, key| common.with(key, Value::Null)))?;
        (self.describe)(&fields, &mut model)?;
        if let Some(original_length) = model.long_rope().map(|long| long.original_length) {
            model.max_length = original_length;
        }
        model.has_head = model.tied || !headless;
        list_windows(&fields, &mut model)?;
        let attends = model.layers.iter().any(|layer| layer.attention().is_some());
        ensure!(attends, Unsupported, "the model has no attention layer");
        Ok(model)
    }
}
