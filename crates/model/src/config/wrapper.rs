//! Finds the decoder's settings in a multimodal checkpoint, which keeps them in a section of their own.

use super::text_encoder::ENCODER_FAMILIES;
use super::{ConfigFields, DecoderConfig, families};
use crate::{Error, Result, ensure};

struct Wrapper {
    model_type: &'static str,
    /// Its architecture is this, followed by `ForConditionalGeneration`.
    class: &'static str,
    /// transformers assumes these values for keys that `text_config` leaves out, before the family's own defaults.
    text_defaults: &'static str,
    /// The head is the embedding table unless the top of the configuration says otherwise.
    tied: bool,
}

/// A wrapper whose vision encoder is not implemented serves text alone.
const WRAPPERS: &[Wrapper] = &[
    Wrapper { model_type: "gemma3", class: "Gemma3", text_defaults: r#"{"model_type": "gemma3_text"}"#, tied: true },
    Wrapper { model_type: "gemma4", class: "Gemma4", text_defaults: r#"{"model_type": "gemma4_text"}"#, tied: true },
    Wrapper {
        model_type: "muse_glimmer",
        class: "MuseGlimmer",
        text_defaults: r#"{"model_type": "muse_glimmer_text"}"#,
        tied: false,
    },
    Wrapper { model_type: "idefics3", class: "Idefics3", text_defaults: r#"{"model_type": "llama"}"#, tied: false },
    Wrapper { model_type: "smolvlm", class: "SmolVLM", text_defaults: r#"{"model_type": "llama"}"#, tied: false },
    Wrapper { model_type: "llava", class: "Llava", text_defaults: r#"{"model_type": "llama"}"#, tied: false },
    Wrapper { model_type: "llava_next", class: "LlavaNext", text_defaults: r#"{"model_type": "llama"}"#, tied: false },
    Wrapper { model_type: "qwen3_asr", class: "Qwen3ASR", text_defaults: r#"{"model_type": "qwen3"}"#, tied: true },
    Wrapper {
        model_type: "minimax_m3_vl",
        class: "MiniMaxM3Sparse",
        text_defaults: r#"{"model_type": "minimax_m3_vl_text"}"#,
        tied: false,
    },
    Wrapper { model_type: "mistral3", class: "Mistral3", text_defaults: r#"{"model_type": "mistral"}"#, tied: true },
    Wrapper { model_type: "kimi_k25", class: "KimiK25", text_defaults: r#"{"model_type": "deepseek_v3"}"#, tied: true },
    Wrapper {
        model_type: "qwen2_vl",
        class: "Qwen2VL",
        text_defaults: r#"{"model_type": "qwen2_vl_text"}"#,
        tied: false,
    },
    Wrapper {
        model_type: "qwen2_5_vl",
        class: "Qwen2_5_VL",
        text_defaults: r#"{"model_type": "qwen2_5_vl_text"}"#,
        tied: false,
    },
    Wrapper {
        model_type: "qwen3_vl",
        class: "Qwen3VL",
        text_defaults: r#"{"model_type": "qwen3_vl_text"}"#,
        tied: false,
    },
    Wrapper {
        model_type: "qwen3_vl_moe",
        class: "Qwen3VLMoe",
        text_defaults: r#"{"model_type": "qwen3_vl_moe_text"}"#,
        tied: false,
    },
    Wrapper {
        model_type: "qwen3_5",
        class: "Qwen3_5",
        text_defaults: r#"{"model_type": "qwen3_5_text"}"#,
        tied: false,
    },
    Wrapper {
        model_type: "qwen3_5_moe",
        class: "Qwen3_5Moe",
        text_defaults: r#"{"model_type": "qwen3_5_moe_text"}"#,
        tied: false,
    },
    Wrapper { model_type: "qwen4", class: "Qwen4", text_defaults: r#"{"model_type": "qwen4_text"}"#, tied: false },
    Wrapper {
        model_type: "qwen4_exp",
        class: "Qwen4Exp",
        text_defaults: r#"{"model_type": "qwen4_exp_text"}"#,
        tied: false,
    },
    Wrapper {
        model_type: "qwen4_moe",
        class: "Qwen4Moe",
        text_defaults: r#"{"model_type": "qwen4_moe_text"}"#,
        tied: false,
    },
    Wrapper {
        model_type: "glm5_next",
        class: "Glm5Next",
        text_defaults: r#"{"model_type": "glm5_next_text"}"#,
        tied: false,
    },
];

/// Describes a checkpoint's decoder, and returns the settings that it was read from.
pub fn read_decoder(top: &ConfigFields, architectures: &[String]) -> Result<(ConfigFields, DecoderConfig)> {
    let model_type: String = top.required("model_type")?;
    if let Some(own) = families::OwnSpelling::find(&model_type, architectures) {
        let (respelled, unchecked) = own.apply(top, architectures)?;
        return Ok((top.clone(), describe(&respelled, &unchecked)?));
    }
    let Some(wrapper) = WRAPPERS.iter().find(|wrapper| wrapper.model_type == model_type) else {
        return Ok((top.clone(), describe(top, architectures)?));
    };
    if top.vision_tower_files().is_some() {
        // Yi-VL is a Llama at the top. A `text_config` has only the defaults with which transformers saved it again.
        let text = top.clone().with("model_type", "llama");
        return describe(&text, &[]).map(|decoder| (text, decoder));
    }
    for name in architectures {
        // transformers spells some classes with an underscore that their makers leave out.
        let generates = name.replace('_', "") == format!("{}ForConditionalGeneration", wrapper.class.replace('_', ""));
        ensure!(generates, Unsupported, "architecture {name:?} is not supported");
    }
    // Older Qwens keep the decoder's settings at the top, and some repeat the wrapper's type beside them.
    let is_flat = top.section("text_config")?.is_none() && top.has("num_hidden_layers");
    let mut text = match top.section("thinker_config")? {
        // Qwen3-ASR's maker keeps the settings one level down, and has its own name for Qwen3.
        Some(thinker) => thinker.required_section("text_config")?.without("model_type"),
        None if is_flat => top.clone(),
        None => top.required_section("text_config")?,
    };
    if text.optional::<String>("model_type")?.as_ref() == Some(&model_type) {
        text = text.without("model_type");
    }
    let text = text.with_defaults(wrapper.text_defaults);
    let mut decoder = describe(&text, &[])?;
    decoder.tied |= top.optional("tie_word_embeddings")?.unwrap_or(wrapper.tied);
    Ok((text, decoder))
}

fn describe(fields: &ConfigFields, architectures: &[String]) -> Result<DecoderConfig> {
    let model_type: String = fields.required("model_type")?;
    let Some(family) = families::find(&model_type) else {
        let name = architectures.first().unwrap_or(&model_type);
        let wrappers = WRAPPERS.iter().map(|wrapper| wrapper.model_type);
        let others = wrappers.chain(ENCODER_FAMILIES.map(|family| family.0));
        let known: Vec<_> = families::all().map(|family| family.model_type).chain(others).collect();
        return Err(Error::Unsupported(format!(
            "architecture {name:?} (model_type {model_type:?}) is not supported; the supported types are {}",
            known.join(", ")
        )));
    };
    family.read(fields, architectures)
}
